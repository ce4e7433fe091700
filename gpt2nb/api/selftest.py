"""`selftest`: does this machine's accelerator compute what its CPU does? It downloads nothing."""

import platform
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..display import Card, Shown, duration, size
from ..errors import Error, Notice
from ..memory.planner import plan
from ..model.config import Config
from ..model.gpt2 import GPT2
from ..runs.folder import RunFolder
from ..runtime.backends import Backend, needs_worker
from ..runtime.choice import choose_backend
from ..runtime.detect import detect
from ..runtime.tpu_free import backward_would_claim_tpu
from ..runtime.worker import own_random_state
from ..tensorfile import TensorFile
from ..tokenizer import Tokenizer
from .finetune import finetune
from .language_model import LanguageModel
from .run import Run

_CONFIG = Config(n_layer=1, n_embd=64, n_head=2, n_positions=64)  # with GPT-2's vocabulary, where long sums go wrong
_TEXT = [" ".join(f"{number} times {number % 7} is {number * (number % 7)}." for number in range(60))]
_SETTINGS: dict[str, Any] = {"batch_size": 8, "context": 32, "lr": 1e-3}
_STEPS, _MORE_STEPS = 2, 4
_TOLERANCES = {"fp32": (1e-3, 5e-3), "bf16": (1e-2, 5e-2), "fp16": (1e-2, 5e-2)}  # of the loss, and of the gradient
_PACKAGES = ("torch-xla", "torch-tpu", "libtpu", "tokenizers", "huggingface_hub", "ipywidgets", "jupyterlab")


class Check(NamedTuple):
    name: str
    ok: bool
    found: str


@dataclass(frozen=True, repr=False)
class SelfTest(Shown):
    """What it shows holds no user name and no path, so it can go into a bug report."""

    title: str
    checks: list[Check]
    seconds: float

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    def _card(self) -> Card:
        rows = [(check.name, f"{'ok' if check.ok else 'FAILED'}: {check.found}") for check in self.checks]
        verdict = "passed" if self.ok else "FAILED"
        return Card(f"Self-test on {self.title}: {verdict} in {duration(self.seconds)}", rows, [versions()])


def selftest(device: str | None = None) -> SelfTest:
    """Train a tiny model on the accelerator, through real workers, and compare it with the CPU. It takes a minute."""
    began, checks = time.monotonic(), []
    backend = choose_backend(device, None)
    if device is None and (found := detect()).fix:
        checks.append(Check("accelerator", False, found.reason))
    with tempfile.TemporaryDirectory(prefix="gpt2nb-") as folder, own_random_state(), warnings.catch_warnings():
        warnings.simplefilter("ignore", Notice)
        trial = _Trial(backend, device, Path(folder))
        for name, check in trial.checks():
            try:
                checks.append(Check(name, *check()))
            except (Error, RuntimeError) as error:
                checks.append(Check(name, False, _without_paths(str(error).strip().splitlines()[-1])))
    title = f"{backend.workers} x {backend.label}" if backend.workers > 1 else backend.label
    return SelfTest(f"{title} ({backend.runtime.platform}, {backend.name})", checks, time.monotonic() - began)


def versions() -> str:
    installed = [f"{name} {each.version}" for name in _PACKAGES for each in list(metadata.distributions(name=name))[:1]]
    return ", ".join(
        [
            f"gpt2nb {sys.modules['gpt2nb'].__version__}",
            f"Python {platform.python_version()}",
            platform.system(),
            f"torch {torch.__version__}",  # which, unlike its package's version, names the build
            *installed,
        ]
    )


def _without_paths(text: str) -> str:
    text = text.replace(str(Path.home()), "/")
    return re.sub(r"(?<![\w)])(?:[A-Za-z]:\\|[/\\])[^\s'\",]+", "<path>", text)[:300]


class _Trial:
    def __init__(self, backend: Backend, device: str | None, folder: Path) -> None:
        self.backend, self.device, self.folder = backend, device, folder
        module = GPT2(_CONFIG).randomise()
        with torch.no_grad():  # as in GPT-2, whose logits lie far from 0, and whose tokens are far from equally likely
            module.output_weight.mul_(8).add_(0.5)
            module.transformer.ln_f.bias.fill_(-1)
        self.model = LanguageModel(module, Tokenizer.of_bytes(), "self-test")
        self.runs: dict[str, Run] = {}

    def checks(self) -> Iterator[tuple[str, Callable[[], tuple[bool, str]]]]:
        usual = self.backend.runtime.precision
        for precision in dict.fromkeys(["fp32", usual]):
            yield f"training in {precision}", lambda precision=precision: self.training(precision, _STEPS)  # type: ignore[misc]
        yield "saving and resuming", lambda: self.training(usual, _MORE_STEPS)
        yield "generating", self.generating
        yield "memory", lambda: self.memory(usual)

    def training(self, precision: str, steps: int) -> tuple[bool, str]:
        """With more steps than before, both sides go on from their checkpoints."""
        common = {**_SETTINGS, "steps": steps, "prompt": False, "progress": False}
        run = finetune(self.model, _TEXT, self.folder / precision, device=self.device, precision=precision, **common)
        on_cpu: dict[str, Any] = {"device": "cpu", "precision": "fp32"}
        on_cpu["workers"] = 1 if backward_would_claim_tpu() else 0  # starting a worker takes seconds
        plain = finetune(self.model, _TEXT, self.folder / "plain", **on_cpu, **common)
        self.runs[precision] = run
        loss = _gap(*(torch.tensor([*each.losses, *each.validation_losses.values()]) for each in (run, plain)))
        gradient = max(map(_gap, _gradients(run), _gradients(plain)))
        loss_tolerance, gradient_tolerance = _TOLERANCES[precision]
        ok = loss <= loss_tolerance and gradient <= gradient_tolerance and run.resumed_from == steps - _STEPS
        return ok, f"losses differ from the CPU's by {loss:.1e}, and gradients by {gradient:.1e}"

    def generating(self) -> tuple[bool, str]:
        device = self.backend.name if needs_worker(self.backend.name) else self.backend.runtime.kind
        options: dict[str, Any] = {"max_new_tokens": 12, "seed": 0}
        texts, wanted = (self.model.generate(["3 times", "12"], device=each, **options) for each in (device, "cpu"))
        return texts == wanted, "the same text as on the CPU" if texts == wanted else f"{texts!a}, not {wanted!a}"

    def memory(self, precision: str) -> tuple[bool, str]:
        """A forecast that is too high wastes room, but only one that is too low loses runs."""
        if precision not in self.runs:
            return False, "there was no run to measure"
        forecast = plan(self.model, device=self.device, precision=precision, **_SETTINGS).peak
        peak = self.runs[precision].peak_memory
        return 0 < peak <= 1.15 * forecast, f"{size(peak)} at the peak, and {size(forecast)} forecast"


def _gradients(run: Run) -> list[torch.Tensor]:
    """The norm of each step's gradient, and AdamW's running mean of the gradient for each matrix."""
    norms = torch.tensor([event["grad_norm"] for event in run.history if event["kind"] == "step"])
    file = RunFolder(run.out).checkpoints.listed()[0].optimizer_file
    state = TensorFile(file) if file else {}
    means = (state[name] for name in sorted(state) if name.endswith(".mean"))
    return [norms, *(each for each in means if each.dim() > 1)]


def _gap(found: torch.Tensor, wanted: torch.Tensor) -> float:
    if found.shape != wanted.shape:
        return torch.inf
    return float(((found - wanted).norm() / wanted.norm()).nan_to_num(torch.inf))
