"""`plan`: the fastest settings that fit, among those that leave the result unchanged."""

import math
import shutil
from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..display import Card, Shown, counted, size
from ..errors import Error, OutOfMemory
from ..model.config import Config
from ..model.hub import config_of
from ..runtime.host import tunable_allocator
from ..runtime.target import Target, choose_target
from ..settings import CONTEXT, PLANNED, Settings, as_arguments
from ..training.checkpoints import Retention
from ..training.updates import settled
from .forecast import Workload, forecast, process_size, sizes
from .machines import named_machine
from .naive import habits
from .parts import bars

_MARGIN = 0.97  # of the free memory. A budget is taken as it is given.
_FREE_DRIVE = 15 * 10**9
_PLENTY = 10**6  # examples, where the data is not known


@dataclass(frozen=True)
class _Speeds:
    """A rough model of a device's time: enough to rank settings."""

    most_tokens: int
    """A larger micro-batch is no faster."""
    tokens_of_overhead: int
    chunks: tuple[int, ...]

    def cost(self, tokens: int, chunk: int, recomputed_share: float) -> float:
        overhead = self.tokens_of_overhead
        return 1 + overhead / tokens + 0.3 * overhead / min(chunk, tokens) + 0.25 * recomputed_share


_CPU, _ACCELERATOR = _Speeds(1024, 48, (512, 256, 128, 64, 32)), _Speeds(16384, 512, (4096, 2048, 1024, 512, 256, 128))


@dataclass(frozen=True, repr=False)
class Plan(Shown):
    """A forecast for one worker. Sizes are in bytes."""

    parts: dict[str, int]
    limit: int
    """The `memory` budget, or what is free."""
    _name: str
    _work: Workload
    _asked: Settings

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.limit and self.host <= self._host_limit

    @property
    def settings(self) -> dict[str, Any]:
        """Keyword arguments for `finetune`: those given, and those chosen."""
        chosen = ("batch_size", "context", "precision", *PLANNED)
        return self._asked.changed() | {name: getattr(self._work.settings, name) for name in chosen}

    @property
    def host(self) -> int:
        """What the workers take of the host's memory. A device's weights pass through it."""
        target = self._work.target
        each = self.peak if target.runtime.kind in ("cpu", "mps") else process_size(target) + self.parts["weights"]
        return each * target.local_workers

    @property
    def disk(self) -> int:
        """The most that the run's folder takes, with two full checkpoints and the best model."""
        settings = self._work.settings
        return Retention().bytes_needed(sizes(self._work.config, settings.lora, settings.optimizer))

    @cached_property
    def alternatives(self) -> list[dict[str, Any]]:
        """If it does not fit, changes that would, the mildest first. Most change what is learned."""
        if self.fits:
            return []
        found: list[dict[str, Any]] = []
        for change in self._changes():
            if not any(change.items() >= each.items() for each in found):
                try:
                    if self._with(change).fits:
                        found.append(change)
                except Error:  # these settings conflict with those given
                    continue
        return found

    def _with(self, change: dict[str, Any]) -> "Plan":
        work = self._work
        settings = replace(self._asked, **{"batch_size": work.settings.batch_size, **change})
        target = replace(work.target, workers=change.get("workers", work.target.workers))
        width = min(work.width, change.get("context", work.width))
        return make_plan(self._name, work.config, settings, target, width=width, naive=work.naive)

    def _naive(self) -> "Plan":
        """The same model, batch and precision, with none of the techniques."""
        work = self._work
        plain = Settings(batch_size=work.settings.batch_size, context=work.width, precision=work.settings.precision)
        return make_plan(self._name, replace(work.config, head="lm"), plain, work.target, naive=habits(True))

    def _peak_at(self, context: int) -> int:
        planned = (getattr(self._work.settings, name) for name in PLANNED)
        return sum(forecast(replace(self._work, width=context), *planned).values())

    def _changes(self) -> Iterator[dict[str, Any]]:
        asked, work = self._asked, self._work
        free = {name: None for name in PLANNED if getattr(asked, name) is not None}
        one: dict[str, Any] = {"workers": 1} if work.target.workers > 1 and not work.target.joined else {}
        in_backward = {"step_in_backward": True, **one, **({"batch_size": 1} if work.settings.batch_size != 1 else {})}
        leaner: list[dict[str, Any]] = [{}, {"memory": None} if asked.memory else {}, one]
        leaner += [{"optimizer": "adafactor"}, {"step_in_backward": True, **one}, in_backward]
        leaner += [{"optimizer": "adafactor", **in_backward}, {"lora": 8}]
        for change in leaner:
            if change := {name: value for name, value in (free | change).items() if getattr(asked, name) != value}:
                yield change
        for extra in ({}, {"lora": 8}):
            shorter = ({**free, **extra, "context": n} for n in (512, 256, 128, 64) if n < work.width)
            yield from [change for change in shorter if self._with(change).fits][:1]

    @property
    def _host_limit(self) -> int:
        return int(self._work.target.runtime.host.free * _MARGIN)

    @property
    def _title(self) -> str:
        settings = self._work.settings
        naive = f", naive {' and '.join(sorted(self._work.naive))}" if self._work.naive else ""
        naive = ", naive" if len(self._work.naive) == 3 else naive
        return f"{self._name}, {settings.batch_size} x {settings.context:,} tokens{naive}"

    def _verdict(self) -> str:
        if self.peak > self.limit:
            return f"Does not fit: needs {size(self.peak)}, and there is {size(self.limit)}."
        if not self.fits:
            return f"Does not fit: needs {size(self.host)} of the host's memory, and {size(self._host_limit)} is free."
        return f"Fits: {size(self.peak)} of {size(self.limit)}."

    def _advice(self) -> str:
        lines = [as_arguments(change) for change in self.alternatives]
        return "\n    ".join(["Any one of these would fit:", *lines]) if lines else "Choose a smaller model."

    def _require_fit(self) -> None:
        if not self.fits:
            where = self._work.target.name
            raise OutOfMemory(f"{self._title} on {where}. {self._verdict()} {self._advice()}")

    def _caveat(self) -> str:
        measured = self._work.target.runtime.kind == "cpu" and self._work.target.backend == "eager"
        return "" if measured else "This forecast has not been measured on such hardware, only on CPUs without XLA."

    def _notes(self) -> list[str]:
        target, notes = self._work.target, [] if self.fits else [self._advice()]
        notes += filter(None, [self._caveat()])
        if target.runtime.platform == "colab" and self.disk > _FREE_DRIVE:
            notes.append("A free Google Drive has 15 GB, so a run there will keep fewer or lighter checkpoints.")
        elif target.runtime.present and self.disk > shutil.disk_usage(Path.cwd()).free:
            notes.append("This disk has less than that free, so a run here will keep fewer or lighter checkpoints.")
        return notes

    def _recipe(self) -> str:
        settings = self._work.settings
        words = [str(settings.precision), settings.optimizer, f"LoRA of rank {settings.lora}" if settings.lora else ""]
        words += ["step in backward"] * settings.step_in_backward
        words += [f"micro-batch {settings.micro_batch}"]
        words += [f"loss in chunks of {settings.loss_chunk:,}"] * ("logits" not in self._work.naive)
        words += [f"{counted(settings.recompute, 'block')} recomputed"] if settings.recompute else []
        return ", ".join(filter(None, words))

    def _card(self) -> Card:
        rows = [("verdict", self._verdict()), ("how", self._recipe())]
        rows += [(part, size(count)) for part, count in self.parts.items()]
        rows += [("host memory", size(self.host))] * (self.host != self.peak) + [("disk", size(self.disk))]
        return Card(f"{self._title}, on {self._work.target.name}", rows, self._notes())

    def _repr_html_(self) -> str:
        return self._card().html(bars({"": self.parts}, self.limit))


def plan(
    model: Any, *, machine: str | None = None, naive: bool | str | Collection[str] = False, **settings: Any
) -> Plan:
    """Forecast the memory that `finetune` would take with these settings, here or on a named machine.

    `model` is a name, a folder or a `LanguageModel`. No weights are read.
    """
    asked = Settings.of(settings)
    name, config = describe(model)
    target = choose_target(asked.device, asked.workers, named_machine(machine))
    return make_plan(name, replace(config, head=asked.head), asked, target, naive=habits(naive))


def describe(model: Any) -> tuple[str, Config]:
    """A model's short name and its sizes."""
    if isinstance(config := getattr(getattr(model, "module", None), "config", None), Config):
        return model.name, config
    config = config_of(model)
    return Path(model).resolve().name, config


def make_plan(
    name: str,
    config: Config,
    asked: Settings,
    target: Target,
    *,
    width: int | None = None,
    naive: frozenset[str] = frozenset(),
    at_most: int | None = None,
) -> Plan:
    """If nothing fits, the plan is the leanest there is."""
    settings = settled(asked, _PLENTY, target)
    settings = replace(settings, context=checked_context(asked.context or min(CONTEXT, config.n_positions), config))
    if naive and config.head == "double":
        raise Error("The naive recipe has one head only. Leave `head` out.")
    free = int(target.free * _MARGIN)
    # For a named machine, a budget may stand for a larger card of its kind.
    limit = min(asked.memory or free, free if target.runtime.present else math.inf, at_most or math.inf)
    work = Workload(config, settings, target, width or settings.context or 1, naive)
    rows, chunk, recompute = _fastest(work, limit)
    work = replace(work, settings=replace(settings, micro_batch=rows, loss_chunk=chunk, recompute=recompute))
    parts = forecast(work, rows, chunk, recompute)
    if target.allocator_is_ours and tunable_allocator() and not naive:
        roomy = forecast(faster := replace(work, keep_freed=True), rows, chunk, recompute)
        holes = roomy["runtime"] - parts["runtime"]
        if sum(parts.values()) * 17 // 16 + 4 * holes <= limit:  # they are hard to foresee
            work, parts = faster, roomy
    return Plan(parts, int(limit), name, work, asked)


def checked_context(context: int, config: Config) -> int:
    if context > config.n_positions:
        raise Error(
            f"context={context:,} is more than the {config.n_positions:,} tokens that this model reads. Lower it."
        )
    return context


def _fastest(work: Workload, limit: float) -> tuple[int, int, int]:
    """The rows of a micro-batch, the loss chunk, and the blocks to recompute."""
    settings, layers = work.settings, work.config.n_layer
    speeds = _CPU if work.target.runtime.kind == "cpu" else _ACCELERATOR
    share = work.target.share(settings.batch_size)
    if settings.micro_batch or settings.step_in_backward or work.naive:
        micro_batches = [min(settings.micro_batch or share, share)]
    else:  # those that split the share evenly, no more than a dozen or so
        most = min(share, max(1, speeds.most_tokens // work.width))
        micro_batches = sorted({math.ceil(share / math.ceil(share / max(1, most * 2**-k // 1))) for k in range(16)})
    depths = range(1 if work.naive else layers + 1) if settings.recompute is None else [min(settings.recompute, layers)]
    chunks = [settings.loss_chunk] if settings.loss_chunk else speeds.chunks
    fitting = []
    for rows in micro_batches:
        for chunk in chunks:

            def fits(depth: int, rows: int = rows, chunk: int = chunk) -> bool:
                return sum(forecast(work, rows, chunk, depth).values()) <= limit

            if (least := 0 if fits(depths[0]) else bisect_left(depths, True, key=fits)) < len(depths):
                cost = speeds.cost(rows * work.width, chunk, depths[least] / layers)
                fitting.append((cost, rows, chunk, depths[least]))
    return min(fitting)[1:] if fitting else (micro_batches[0], chunks[0 if work.naive else -1], depths[-1])
