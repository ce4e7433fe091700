"""Counting what torch.compile makes of our functions for a T4, without one.

Each function goes through the library's own call of the compiler, on tensors that are never written. Its graphs are
then lowered for a CUDA device, of which torch is told a T4's properties. The fused kernels are counted in place of
being run, and with `triton` they are also compiled for that card.
"""

import copy
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from counting import Counter
from torch import Tensor, nn
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from gpt2nb.model.fusing import Fuser
from gpt2nb.model.products import widening_product

_T4 = SimpleNamespace(name="Tesla T4", major=7, minor=5, multi_processor_count=40, warp_size=32, gcnArchName="")
vars(_T4).update(regs_per_multiprocessor=65536, max_threads_per_multi_processor=1024, max_threads_per_block=1024)
vars(_T4).update(total_memory=15 * 2**30, L2_cache_size=4 * 2**20, shared_memory_per_block=48 * 1024)
_PRODUCTS = re.compile(r"\b(mm|addmm|bmm|widening_product)\b|attention")
_KERNEL = re.compile(r"async_compile\.triton\('(\w+)', '''(.*?)'''", re.DOTALL)


@dataclass
class Program:
    """One compiled graph."""

    kernels: int = 0
    moved: int = 0
    products: list[tuple[Any, Any, Any]] = field(default_factory=list)
    """Each product's operator and arguments, with meta tensors. The compiler leaves these to the libraries."""

    def count(self, counter: Counter) -> None:
        counter.add(operators=self.kernels, moved=self.moved)
        for operator, *arguments in self.products:
            args, kwargs = tree_map_only(Tensor, partial(_like, device="cpu"), arguments)
            (widening_product if "widening" in str(operator) else operator)(*args, **kwargs)


def _like(value: Any, device: str, hinted: bool = True) -> Any:
    """Return an unwritten tensor like `value`, or a symbol's present number."""
    number: Callable[[Any], Any] = optimization_hint if hinted else lambda each: each
    if not isinstance(value, Tensor):
        return number(value) if isinstance(value, torch.SymInt) else value
    sizes = [[number(each) for each in sizes] for sizes in (value.shape, value.stride())]
    return torch.empty_strided(*sizes, dtype=value.dtype, device=device)


@contextmanager
def _with_a_t4() -> Iterator[None]:
    answers = {"get_device_properties": _T4, "get_device_capability": (7, 5), "current_device": 0}
    with ExitStack() as stack:
        for name, answer in answers.items():
            for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
                if hasattr(owner, name):
                    stack.enter_context(mock.patch.object(owner, name, return_value=answer))
        stack.enter_context(mock.patch("torch._inductor.scheduler.has_triton", return_value=True))
        stack.enter_context(mock.patch("torch.utils._triton.triton_hash_with_backend", return_value="t4"))
        stack.enter_context(mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"))
        stack.enter_context(config.patch(compile_threads=1, use_static_cuda_launcher=False))
        yield


class CountingFuser(Fuser):
    """Takes every compiled function as proved, and counts it in place of running it."""

    def __init__(self, triton: bool = False) -> None:
        super().__init__()
        self.counter = Counter()
        self.triton_kernels = 0
        self._compiles_triton = triton
        self._programs: dict[Hashable, list[Program]] = {}

    def call(self, function: Callable[..., Any], trial: Any, kind: Hashable, arguments: tuple[Any, ...]) -> Any:
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]
        case = function, kind, tuple((each.shape, each.dtype) for each in tensors)
        if case not in self._programs:
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                unwritten = copy.deepcopy(arguments, _unwritten_copies(arguments))
                self._programs[case] = self._compiled_programs(function, trial, unwritten)
        programs = self._programs[case]
        if isinstance(arguments[0], nn.Module):
            weights = [each for each in arguments[0].parameters() if each.requires_grad]
            return _CountedBlock.apply(self.counter, programs, arguments[1], *weights)
        programs[0].count(self.counter)
        before = dict(self.counter.totals)
        result = function(*arguments)  # for its shapes
        self.counter.totals = before
        return result

    def _compiled_programs(self, function: Callable[..., Any], trial: Any, arguments: tuple[Any, ...]) -> list[Program]:
        """Return the forward pass, and any backward pass."""
        programs: list[Program] = []

        def counted(graph: torch.fx.GraphModule, _: object, is_backward: bool = False, **__: object) -> Any:
            outputs = [node and getattr(node, "meta", {}).get("val") for node in graph.graph.output_node().args[0]]
            programs.append(self._lowered(graph, is_backward))
            run = lambda _: tree_map(partial(_like, device="cpu"), outputs)  # noqa: E731
            run._boxed_call = True
            return run

        torch._dynamo.reset()
        compiled = self.compile(function, backend=partial(compile_fx.compile_fx, inner_compile=counted))
        with _function_modes_off(), config.patch(force_disable_caches=True):
            trial(compiled, arguments) if isinstance(arguments[0], nn.Module) else compiled(*arguments)
        return programs

    def _lowered(self, graph: torch.fx.GraphModule, is_backward: bool) -> Program:
        graph = copy.copy(graph)
        given = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        mode = next(each.fake_mode for each in given if isinstance(each, FakeTensor))
        for node in graph.graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", torch.device("cuda", 0))
        with _with_a_t4(), V.set_fake_mode(mode), torch.no_grad():
            with mode:
                inputs = [_like(each, "cuda:0", hinted=False) for each in given]
            compile_fx.fake_tensor_prop(graph, inputs)
            compile_fx.record_original_output_strides(graph)
            compile_fx._recursive_post_grad_passes(graph, is_inference=False)
            lowering = GraphLowering(graph, inputs, shape_env=mode.shape_env, is_backward=is_backward)
            with DebugContext(), V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
                lowering.run(*inputs)
                if self._compiles_triton:
                    self._compile_triton(lowering.codegen()[0].value)
                else:
                    lowering._update_scheduler()
                return _program_of(lowering)

    def _compile_triton(self, code: str) -> None:
        for name, source in _KERNEL.findall(code):
            kernel = getattr(PyCodeCache.load(source), name)
            assert kernel._precompile_config(kernel.configs[0]).kernel.asm["cubin"]
            self.triton_kernels += 1


def _program_of(lowering: GraphLowering) -> Program:
    program = Program()
    for node in lowering.graph.nodes:
        if node.op == "call_function" and _PRODUCTS.search(str(node.target)):
            values = torch.fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
            with _disable_current_modes():
                program.products.append((node.target, *tree_map(partial(_like, device="meta"), values)))
    for node in lowering.scheduler.nodes:
        origin = str(getattr(getattr(node.node, "fx_node", None), "target", ""))
        moved = 0 if node.is_extern() and _PRODUCTS.search(origin) else node.get_read_write_buffers_sizes()
        program.kernels += moved > 0
        program.moved += moved
    return program


@contextmanager
def _function_modes_off() -> Iterator[None]:
    modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with torch._C._EnableTorchFunction():
            yield
    finally:
        for mode in reversed(modes):
            torch.overrides._push_mode(mode)


def _unwritten_copies(arguments: tuple[Any, ...]) -> dict[int, Tensor]:
    """Return a real tensor for each fake one in the arguments, by its id."""
    copies = {}
    for leaf in tree_leaves(arguments):
        tensors = [*leaf.parameters(), *leaf.buffers()] if isinstance(leaf, nn.Module) else [leaf]
        for each in filter(torch.is_tensor, tensors):
            real = _like(each, "cpu").requires_grad_(each.requires_grad)
            copies[id(each)] = nn.Parameter(real, each.requires_grad) if isinstance(each, nn.Parameter) else real
    return copies


class _CountedBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, counter: Counter, programs: list[Program], x: Tensor, *weights: Tensor) -> Tensor:
        programs[0].count(counter)
        ctx.count = partial(programs[1].count, counter)
        ctx.save_for_backward(x, *weights)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # for which a recomputed block runs again
        ctx.count()
        return None, None, *map(torch.empty_like, saved)
