"""Replaying a decoding step from a CUDA graph.

Decoding on a GPU waits for Python, which launches hundreds of tiny kernels a token. A graph launches them at once.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from ..model.base import CausalModel

Step = Callable[[Tensor], Tensor]


class GraphedStep:
    """Calls `step` once, records it, and from then on replays the recording if that gave the same result.

    `step` must take the same shapes each time, and do no harm if it is run twice on one input. A result holds until
    the next call.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._chosen: Step | None = None

    @staticmethod
    def suits(module: CausalModel) -> bool:
        asks_the_host = module.config.has_experts or any(table.weight.is_cpu for table in module.tables)
        return module.device.type == "cuda" and not has_hooks(module) and not asks_the_host

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._chosen:
            result = self._chosen(inputs)
            # After an overflow, the step itself guards the block in question, and is recorded again.
            if self._chosen is self._step or result.sum().isfinite():
                return result
        wanted = self._step(inputs)
        self._chosen = self._step
        try:
            replay = record(self._step, inputs)
            if torch.allclose(replay(inputs), wanted, rtol=1e-4, atol=1e-3):
                self._chosen = replay
        except RuntimeError:  # something in the step cannot be recorded
            pass
        return wanted


def has_hooks(module: nn.Module) -> bool:
    """Return True if any part of `module` has a forward hook. A replay runs no Python, so it would skip them."""
    everywhere = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(everywhere) or any(each._forward_hooks or each._forward_pre_hooks for each in module.modules())


def record(step: Step, example: Tensor) -> Step:
    """Record `step` as a CUDA graph, and return a function that replays it on new inputs."""
    inputs = example.clone()
    graph = torch.cuda.CUDAGraph()
    stream = _side_stream(example.device)
    stream.wait_stream(torch.cuda.current_stream(example.device))
    with torch.cuda.stream(stream):
        step(inputs)  # libraries set themselves up for a stream on first use, which cannot be recorded
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = step(inputs)
    torch.cuda.current_stream(example.device).wait_stream(stream)

    def replay(new: Tensor) -> Tensor:
        inputs.copy_(new)
        graph.replay()
        return outputs

    return replay


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream to record on. It is always the same one, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)
