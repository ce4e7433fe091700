"""`plan`: the fastest settings that fit, among those that leave the result unchanged."""

import math
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..display import Card, Shown, counted, size
from ..errors import Error, OutOfMemory
from ..model.config import Config
from ..model.hub import config_of
from ..runs.disks import Retention
from ..runtime.backends import Backend
from ..runtime.choice import choose_backend
from ..runtime.host import tunable_allocator
from ..settings import CONTEXT, PLANNED, Settings, as_arguments, resolve
from .forecast import Workload, forecast, process_size, sizes
from .machines import named_machine
from .naive import HABITS, habits
from .parts import bars
from .search import fastest

_MARGIN = 0.97  # of the free memory. A budget is taken as it is given.
_SYSTEMS_SHARE = 0.2  # of a laptop's memory, which cannot be swapped out
_FREE_DRIVE = 15 * 10**9
_PLENTY = 10**6  # examples, where the data is not known

Change = dict[str, Any]
"""Settings by name."""


@dataclass(frozen=True, repr=False)
class Plan(Shown):
    """A forecast for one worker. Sizes are in bytes. docs/memory.md lists the members that are public."""

    parts: dict[str, int]
    limit: int
    """The `memory` budget, or what is free."""
    name: str
    work: Workload
    given: Settings

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.limit and self.host <= self._host_limit

    @property
    def settings(self) -> Change:
        """Keyword arguments for `finetune`: those given, and those chosen."""
        chosen = ("batch_size", "context", "precision", *PLANNED)
        return self.given.changed() | {name: getattr(self.work.settings, name) for name in chosen}

    @property
    def host(self) -> int:
        """What the workers take of the host's memory. A device's weights pass through it."""
        backend = self.work.backend
        each = self.peak if self._in_host_memory else process_size(backend) + self.parts["weights"]
        return each * backend.local_workers

    @property
    def disk(self) -> int:
        """The most that the run's folder takes, with two full checkpoints and the best model."""
        settings = self.work.settings
        return Retention().bytes_needed(sizes(self.work.config, settings.lora, settings.optimizer))

    @cached_property
    def alternatives(self) -> list[Change]:
        """If it does not fit, changes that would, the mildest first. Most change what is learned."""
        found: list[Change] = []
        for change in () if self.fits else self._changes():
            has_a_milder = any(change.items() >= each.items() for each in found)
            if not has_a_milder and self._fits_with(change):
                found.append(change)
        return found

    # For the trainer and the widgets

    @property
    def fits_by_swapping(self) -> bool:
        """Whether only a laptop's other programs are in the way, which its system can compress or swap out."""
        runtime = self.work.backend.runtime
        if runtime.host.limited or runtime.platform != "local" or self.peak > (self.given.memory or math.inf):
            return False
        on_device = self.peak <= (runtime.memory if self._in_host_memory else self.limit)
        return on_device and self.host <= (1 - _SYSTEMS_SHARE) * runtime.host.memory

    def require_fit(self) -> None:
        if not self.fits and not self.fits_by_swapping:
            raise OutOfMemory(f"{self.title} on {self.work.backend.label}. {self.verdict()} {self.advice()}")

    @property
    def unmeasured(self) -> int:
        """What the device's own gauge will leave out."""
        return self.parts["activations"] + self.parts["loss"] if self.work.backend.gauge_misses_activations else 0

    def changed(self, change: Change) -> "Plan":
        work = self.work
        given = replace(self.given, **{"batch_size": work.settings.batch_size, **change})
        backend = replace(work.backend, workers=change.get("workers", work.backend.workers))
        width = min(work.width, change.get("context", work.width))
        return make_plan(self.name, work.config, given, backend, width=width, naive=work.naive)

    def naive(self) -> "Plan":
        """The same model, batch and precision, with none of the techniques."""
        work = self.work
        plain = Settings(batch_size=work.settings.batch_size, context=work.width, precision=work.settings.precision)
        return make_plan(self.name, replace(work.config, head="lm"), plain, work.backend, naive=habits(True))

    def peak_at(self, context: int) -> int:
        return sum(forecast(replace(self.work, width=context), *self.work.settings.planned.values()).values())

    @property
    def title(self) -> str:
        settings, naive = self.work.settings, self.work.naive
        title = f"{self.name}, {settings.batch_size} x {settings.context:,} tokens"
        if len(naive) == len(HABITS):
            return f"{title}, naive"
        return f"{title}, naive {' and '.join(sorted(naive))}" if naive else title

    def verdict(self) -> str:
        if self.peak > self.limit:
            return f"Does not fit: needs {size(self.peak)}, and there is {size(self.limit)}."
        if not self.fits:
            return f"Does not fit: needs {size(self.host)} of the host's memory, and {size(self._host_limit)} is free."
        return f"Fits: {size(self.peak)} of {size(self.limit)}."

    def advice(self) -> str:
        lines = [as_arguments(change) for change in self.alternatives]
        if lines:
            return "\n    ".join(["Any one of these would fit:", *lines])
        return "Close other programs." if self.fits_by_swapping else "Choose a smaller model."

    @property
    def _in_host_memory(self) -> bool:
        return self.work.backend.runtime.kind in ("cpu", "mps")

    @property
    def _host_limit(self) -> int:
        return int(self.work.backend.runtime.host.free * _MARGIN)

    def _fits_with(self, change: Change) -> bool:
        try:
            return self.changed(change).fits
        except Error:  # these settings conflict with those given
            return False

    def _changes(self) -> Iterator[Change]:
        given, work = self.given, self.work
        replanned = {name: None for name in PLANNED if getattr(given, name) is not None}
        alone: Change = {"workers": 1} if work.backend.workers > 1 and not work.backend.joined else {}
        one_row: Change = {"batch_size": 1} if work.settings.batch_size != 1 else {}
        in_backward = {"step_in_backward": True, **alone}
        leaner: list[Change] = [
            {},
            {"memory": None},
            alone,
            {"optimizer": "adafactor"},
            in_backward,
            in_backward | one_row,
            {"optimizer": "adafactor"} | in_backward | one_row,
            {"lora": 8},
        ]
        for each in leaner:
            if change := {name: value for name, value in (replanned | each).items() if getattr(given, name) != value}:
                yield change
        for extra in ({}, {"lora": 8}):
            shorter = ({**replanned, **extra, "context": n} for n in (512, 256, 128, 64) if n < work.width)
            yield from [change for change in shorter if self._fits_with(change)][:1]

    def _notes(self) -> list[str]:
        backend = self.work.backend
        notes = ["" if self.fits else self.advice(), backend.forecast_caveat]
        if self.given.batch_size is None:
            notes.append(backend.batch_advice(self.work.settings.batch_size))
        if backend.runtime.platform == "colab" and self.disk > _FREE_DRIVE:
            notes.append("A free Google Drive has 15 GB, so a run there will keep fewer or lighter checkpoints.")
        elif backend.runtime.present and self.disk > shutil.disk_usage(Path.cwd()).free:
            notes.append("This disk has less than that free, so a run here will keep fewer or lighter checkpoints.")
        return list(filter(None, notes))

    def _techniques(self) -> str:
        settings = self.work.settings
        words = [
            settings.precision,
            settings.optimizer,
            f"LoRA of rank {settings.lora}" if settings.lora else "",
            "step in backward" if settings.step_in_backward else "",
            f"micro-batch {settings.micro_batch}",
            "" if "logits" in self.work.naive else f"loss in chunks of {settings.loss_chunk:,}",
            f"{counted(settings.recompute, 'block')} recomputed" if settings.recompute else "",
        ]
        return ", ".join(filter(None, words))

    def _card(self) -> Card:
        rows = [("verdict", self.verdict()), ("how", self._techniques())]
        rows += [(part, size(count)) for part, count in self.parts.items()]
        if self.host != self.peak:
            rows.append(("host memory", size(self.host)))
        rows.append(("disk", size(self.disk)))
        return Card(f"{self.title}, on {self.work.backend.label}", rows, self._notes())

    def _repr_html_(self) -> str:
        return self._card().html(bars({"": self.parts}, self.limit))


def plan(
    model: object, *, machine: str | None = None, naive: bool | str | Collection[str] = False, **settings: Any
) -> Plan:
    """Forecast the memory that `finetune` would take with these settings, here or on a named machine.

    `model` is a name, a folder or a `LanguageModel`. No weights are read.
    """
    given = Settings.of(settings)
    name, config = describe(model)
    backend = choose_backend(given.device, given.workers, named_machine(machine))
    return make_plan(name, replace(config, head=given.head), given, backend, naive=habits(naive))


def describe(model: Any) -> tuple[str, Config]:
    """A model's short name and its sizes."""
    if isinstance(config := getattr(getattr(model, "module", None), "config", None), Config):
        return model.name, config
    config = config_of(model)
    return Path(model).resolve().name, config


def make_plan(
    name: str,
    config: Config,
    given: Settings,
    backend: Backend,
    *,
    width: int | None = None,
    naive: frozenset[str] = frozenset(),
    at_most: float = math.inf,
) -> Plan:
    """If nothing fits, the plan is the leanest there is."""
    if naive and config.head == "double":
        raise Error("The naive recipe has one head only. Leave `head` out.")
    context = checked_context(given.context or min(CONTEXT, config.n_positions), config)
    settings = resolve(replace(given, context=context), _PLENTY, backend.workers, backend.precisions)
    free = int(backend.free * _MARGIN)
    limit = min(given.memory or free, at_most)
    if backend.runtime.present:  # for a named machine, a budget may stand for a larger card of its kind
        limit = min(limit, free)
    work = Workload(config, settings, backend, width or context, naive)
    choice = fastest(work, given, limit)
    work = replace(work, settings=replace(settings, **choice._asdict()))
    parts = forecast(work, *choice)
    if backend.uses_host_allocator and not backend.inline and tunable_allocator() and not naive:
        roomy = forecast(faster := replace(work, keep_freed=True), *choice)
        holes = roomy["runtime"] - parts["runtime"]
        if sum(parts.values()) * 17 // 16 + 4 * holes <= limit:  # they are hard to foresee
            work, parts = faster, roomy
    return Plan(parts, int(limit), name, work, given)


def checked_context(context: int, config: Config) -> int:
    if context > config.n_positions:
        raise Error(
            f"context={context:,} is more than the {config.n_positions:,} tokens that this model reads. Lower it."
        )
    return context
