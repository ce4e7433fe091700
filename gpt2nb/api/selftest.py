"""`selftest`, which checks that this machine's accelerator computes what its CPU does. It downloads nothing."""

import platform
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..display import Card, Shown, duration, size
from ..errors import Error, Notice, stoppable
from ..memory.forecast.planner import plan
from ..model.config import Config
from ..model.gpt2 import GPT2
from ..runs.folder import RunFolder
from ..runtime.backends import Backend, needs_worker
from ..runtime.hardware.choice import choose_backend
from ..runtime.hardware.detect import detect
from ..runtime.tpu_free import backward_would_claim_tpu
from ..runtime.worker import own_random_state
from ..tensorfile import TensorFile
from ..tokenizer import Tokenizer
from .finetune import finetune
from .gpu_trials import trials
from .language_model import LanguageModel
from .run import Run

_CONFIG = Config(n_layer=1, n_embd=64, n_head=2, n_positions=64)  # with GPT-2's vocabulary, where long sums go wrong
_TEXT = [" ".join(f"{number} times {number % 7} is {number * (number % 7)}." for number in range(60))]
_PROMPTS = ["3 times", "12"]
_SETTINGS: dict[str, Any] = {"batch_size": 8, "context": 32, "lr": 1e-3}
_STEPS = 2  # of the first run, and again after resuming
_TOLERANCES = {"fp32": (1e-3, 5e-3), "bf16": (1e-2, 5e-2), "fp16": (1e-2, 5e-2)}  # of the loss, and of the gradient
_MOST_PEAK = 1.15  # times the forecast
_LONGEST_ERROR = 300  # characters
_PACKAGES = ("torch-xla", "torch-tpu", "libtpu", "tokenizers", "huggingface_hub", "ipywidgets", "jupyterlab")


class Check(NamedTuple):
    name: str
    ok: bool
    found: str


@dataclass(frozen=True, repr=False)
class SelfTest(Shown):
    """The result of `selftest`. What it shows holds no user name and no path, so it can go into a bug report."""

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


@stoppable()
def selftest(device: str | None = None) -> SelfTest:
    """Train a tiny model on the accelerator, through real workers, and compare it with the CPU.

    That takes a minute. A GPU takes a few more, to try and time each of its fast paths.
    """
    began = time.monotonic()
    backend = choose_backend(device, None)
    checks = []
    found = detect()
    if device is None and found.fix:
        checks.append(Check("accelerator", False, found.reason))
    with tempfile.TemporaryDirectory(prefix="gpt2nb-") as folder, own_random_state(), warnings.catch_warnings():
        warnings.simplefilter("ignore", Notice)
        trial = _Checks(backend, device, Path(folder))
        for name, check in trial.checks().items():
            try:
                checks.append(Check(name, *check()))
            except (Error, RuntimeError) as error:
                checks.append(_failed(name, error))
        if backend.runtime.kind == "cuda":
            checks += _fast_paths(backend)
    title = f"{backend.workers} x {backend.label}" if backend.workers > 1 else backend.label
    return SelfTest(f"{title} ({backend.runtime.platform}, {backend.name})", checks, time.monotonic() - began)


def _failed(name: str, error: Exception) -> Check:
    last_line = str(error).strip().splitlines()[-1]
    return Check(name, False, _without_paths(last_line))


def _fast_paths(backend: Backend) -> list[Check]:
    try:
        found = trials(backend, backend.runtime.precision)
    except (Error, RuntimeError) as error:
        return [_failed("fast paths", error)]
    return [Check(name, ok, _without_paths(text)) for name, (ok, text) in found.items()]


def versions() -> str:
    """List the versions that a bug report needs, in one line."""
    parts = [
        f"gpt2nb {sys.modules['gpt2nb'].__version__}",
        f"Python {platform.python_version()}",
        platform.system(),
        f"torch {torch.__version__}",  # which, unlike its package's version, names the build
    ]
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            parts.append(f"{name} {metadata.version(name)}")
    return ", ".join(parts)


def _without_paths(text: str) -> str:
    text = text.replace(str(Path.home()), "/")
    return re.sub(r"(?<![\w)])(?:[A-Za-z]:\\|[/\\])[^\s'\",]+", "<path>", text)[:_LONGEST_ERROR]


class _Checks:
    """The checks, on one tiny model. Each returns whether it passed, and what it found."""

    def __init__(self, backend: Backend, device: str | None, folder: Path) -> None:
        self.backend = backend
        self.device = device
        self.folder = folder
        module = GPT2(_CONFIG).randomise()
        with torch.no_grad():  # as in GPT-2, whose logits lie far from 0, and whose tokens are far from equally likely
            module.output_weight.mul_(8).add_(0.5)
            module.transformer.ln_f.bias.fill_(-1)
        self.model = LanguageModel(module, Tokenizer.of_bytes(), "self-test")
        self.runs: dict[str, Run] = {}

    def checks(self) -> dict[str, Callable[[], tuple[bool, str]]]:
        """Return the checks by name, in the order in which they must run."""
        usual = self.backend.runtime.precision
        return {
            "training in fp32": partial(self.training, "fp32", _STEPS),
            f"training in {usual}": partial(self.training, usual, _STEPS),  # on a CPU, the same entry again
            "saving and resuming": partial(self.training, usual, 2 * _STEPS),
            "generating": self.generating,
            "memory": partial(self.memory, usual),
        }

    def training(self, precision: str, steps: int) -> tuple[bool, str]:
        """Train on the device and on the CPU, and compare. With more steps than before, both runs resume."""
        common = {**_SETTINGS, "steps": steps, "prompt": False, "progress": False}
        run = finetune(self.model, _TEXT, self.folder / precision, device=self.device, precision=precision, **common)
        on_cpu: dict[str, Any] = {"device": "cpu", "precision": "fp32"}
        on_cpu["workers"] = 1 if backward_would_claim_tpu() else 0  # starting a worker takes seconds
        plain = finetune(self.model, _TEXT, self.folder / "plain", **on_cpu, **common)
        self.runs[precision] = run
        loss = _relative_error(_losses(run), _losses(plain))
        gradient = max(map(_relative_error, _gradients(run), _gradients(plain)))
        loss_tolerance, gradient_tolerance = _TOLERANCES[precision]
        ok = loss <= loss_tolerance and gradient <= gradient_tolerance and run.resumed_from == steps - _STEPS
        return ok, f"losses differ from the CPU's by {loss:.1e}, and gradients by {gradient:.1e}"

    def generating(self) -> tuple[bool, str]:
        device = self.backend.name if needs_worker(self.backend.name) else self.backend.runtime.kind
        options: dict[str, Any] = {"max_new_tokens": 12, "seed": 0}
        texts = self.model.generate(_PROMPTS, device=device, **options)
        wanted = self.model.generate(_PROMPTS, device="cpu", **options)
        if texts != wanted:
            return False, f"{texts!a}, not {wanted!a}"
        return True, "the same text as on the CPU"

    def memory(self, precision: str) -> tuple[bool, str]:
        """Check that the forecast was not too low, which loses runs. One that is too high only wastes room."""
        if precision not in self.runs:
            return False, "there was no run to measure"
        forecast = plan(self.model, device=self.device, precision=precision, **_SETTINGS).peak
        peak = self.runs[precision].peak_memory
        return 0 < peak <= _MOST_PEAK * forecast, f"{size(peak)} at the peak, and {size(forecast)} forecast"


def _losses(run: Run) -> torch.Tensor:
    return torch.tensor([*run.losses, *run.validation_losses.values()])


def _gradients(run: Run) -> list[torch.Tensor]:
    """Return the norm of each step's gradient, and AdamW's running mean of the gradient for each matrix."""
    norms = torch.tensor([event["grad_norm"] for event in run.history if event["kind"] == "step"])
    file = RunFolder(run.out).checkpoints.listed()[0].optimizer_file
    state = TensorFile(file) if file else {}
    means = (state[name] for name in sorted(state) if name.endswith(".mean"))
    return [norms, *(each for each in means if each.dim() > 1)]


def _relative_error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    if found.shape != wanted.shape:
        return torch.inf
    return float(((found - wanted).norm() / wanted.norm()).nan_to_num(torch.inf))
