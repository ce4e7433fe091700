"""A `Plan`: what follows from a forecast, whether that came from GPT-2's formula or from tracing a module."""

import math
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from ..display import Card, Shown, size
from ..errors import Error, OutOfMemory
from ..runs.disks import Retention, Sizes
from ..runtime.backends import Backend
from ..settings import PLANNED, Resolved, Settings, as_arguments
from .costs import Cost
from .forecast import process_size
from .parts import bars, fine_size
from .timing import about, rates_of

_USABLE = 0.97  # of the free memory. A budget is taken as it is given.
_DOUBT, _DOUBT_UNMEASURED = 0.04, 0.08  # the share of the limit that is left free, in case the forecast is low
_SYSTEMS_SHARE = 0.2  # of a laptop's memory, which cannot be swapped out
_FREE_DRIVE = 15 * 10**9
_SAVES_TIME = -0.1

Change = dict[str, Any]
"""Settings by name."""


class Price(NamedTuple):
    """What a technique changes."""

    bytes: int
    time: float | None
    """As a share of a step's time without it."""


def limits(given: Settings, backend: Backend) -> tuple[int, int]:
    """The most that a plan may take, and the less that the planner aims for."""
    free = int(backend.free * _USABLE)
    limit = given.memory or free
    if backend.runtime.present:  # for a named machine, a budget may stand for a larger card of its kind
        limit = min(limit, free)
    if backend.forecast_caveat:
        return limit, int(limit * (1 - _DOUBT_UNMEASURED))
    return limit, limit if limit == given.memory else int(limit * (1 - _DOUBT))


@dataclass(frozen=True, repr=False)
class Plan(Shown, ABC):
    """A forecast for one worker. Sizes are in bytes. docs/memory.md lists the members that are public."""

    parts: dict[str, int]
    limit: int
    """The `memory` budget, or what is free."""
    name: str
    given: Settings

    chosen: ClassVar[tuple[str, ...]]
    """The settings that it fills in."""

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.limit and self.host <= self._host_limit

    @property
    def settings(self) -> Change:
        """Keyword arguments for `finetune` or `train`: those given, and those chosen."""
        return self.given.changed() | {name: getattr(self.resolved, name) for name in self.chosen}

    @property
    def host(self) -> int:
        """What the workers take of the host's memory. A device's weights pass through it."""
        each = self.peak if self._in_host_memory else process_size(self.backend) + self.parts["weights"]
        return each * self.backend.local_workers

    @property
    def disk(self) -> int:
        """The most that the run's folder takes, with two full checkpoints and the best model."""
        return Retention().bytes_needed(self.sizes)

    @cached_property
    def step_seconds(self) -> float | None:
        """None for a device whose rates are neither published nor quick to measure."""
        rates = rates_of(self.backend, self.resolved.precision)
        return rates.seconds(self.cost) if rates else None

    @property
    def seconds(self) -> float | None:
        """Of all the steps, if the run's length is known. Validating and saving come on top."""
        if self.given.minutes:
            return 60 * self.given.minutes
        return self.steps * self.step_seconds if self.steps and self.step_seconds else None

    @cached_property
    def alternatives(self) -> list[Change]:
        """If it does not fit, changes that would, the mildest first. Most change what is learned."""
        found: list[Change] = []
        for each in () if self.fits else self._changes():
            change = {name: value for name, value in each.items() if getattr(self.given, name) != value}
            has_a_milder = any(change.items() >= each.items() for each in found)
            if change and not has_a_milder and self._fits_with(change):
                found.append(change)
        return found

    # What each kind of forecast gives

    @property
    @abstractmethod
    def backend(self) -> Backend: ...

    @property
    @abstractmethod
    def resolved(self) -> Resolved: ...

    @property
    @abstractmethod
    def steps(self) -> int | None: ...

    @property
    @abstractmethod
    def sizes(self) -> Sizes: ...

    @property
    @abstractmethod
    def cost(self) -> Cost:
        """One worker's work in a step."""

    @property
    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def changed(self, change: Change) -> "Plan": ...

    # For the trainer and the widgets

    @property
    def has_margin(self) -> bool:
        """Whether it would still fit if the forecast were as low as it may be."""
        return self.fits and self.peak <= limits(self.given, self.backend)[1]

    @property
    def fits_by_swapping(self) -> bool:
        """Whether only a laptop's other programs are in the way, which its system can compress or swap out."""
        runtime = self.backend.runtime
        if runtime.host.limited or runtime.platform != "local" or self.peak > (self.given.memory or math.inf):
            return False
        on_device = self.peak <= (runtime.memory if self._in_host_memory else self.limit)
        return on_device and self.host <= (1 - _SYSTEMS_SHARE) * runtime.host.memory

    def require_fit(self) -> None:
        if not self.fits and not self.fits_by_swapping:
            raise OutOfMemory(f"{self.title} on {self.backend.label}. {self.verdict()} {self.advice()}")

    @property
    def unmeasured(self) -> int:
        """What the device's own gauge will leave out."""
        return self.parts["activations"] + self.parts["loss"] if self.backend.gauge_misses_activations else 0

    def techniques(self) -> dict[str, tuple[Change, Change]]:
        """The settings without each way of saving memory, and with it."""
        share, rows = self.backend.share(self.resolved.batch_size), self.resolved.micro_batch
        rows = rows if rows < share else math.ceil(share / 2)
        whole: Change = {"micro_batch": share, "step_in_backward": False}
        return {
            f"micro_batch={rows}": (whole, whole | {"micro_batch": rows}),
            "step_in_backward=True": (whole, whole | {"step_in_backward": True}),
            "optimizer='adafactor'": ({"optimizer": "adamw"}, {"optimizer": "adafactor"}),
        }

    def prices(self) -> dict[str, Price]:
        """What each technique changes, with the other settings as they are."""
        held = {name: getattr(self.resolved, name) for name in self.chosen if name in (*PLANNED, "precision")}
        prices = {}
        for name, changes in self.techniques().items():
            with suppress(Error):  # it conflicts with the other settings
                before, after = (self.changed(held | each) for each in changes)
                time = (
                    after.step_seconds / before.step_seconds - 1 if after.step_seconds and before.step_seconds else None
                )
                prices[name] = Price(after.peak - before.peak, time)
        return {name: price for name, price in prices.items() if price.bytes < 0 or (price.time or 0) < _SAVES_TIME}

    def verdict(self) -> str:
        if self.peak > self.limit:
            return f"Does not fit: needs {size(self.peak)}, and there is {size(self.limit)}."
        if not self.fits:
            return f"Does not fit: needs {size(self.host)} of the host's memory, and {size(self._host_limit)} is free."
        doubt = "" if self.has_margin else " That leaves less than the forecast may be off by."
        return f"Fits: {size(self.peak)} of {size(self.limit)}.{doubt}"

    def advice(self) -> str:
        lines = [as_arguments(change) for change in self.alternatives]
        if lines:
            return "\n    ".join(["Any one of these would fit:", *lines])
        return "Close other programs." if self.fits_by_swapping else "Choose a smaller model."

    def timing(self) -> str:
        """How long it takes, and where that figure comes from."""
        rates = rates_of(self.backend, self.resolved.precision)
        if not rates or not self.step_seconds:
            return "not known for this device"
        whole = f", and {about(self.seconds)} in all" if self.seconds else ""
        source = "by this machine's measured rates" if rates.measured else "unmeasured: from published rates"
        return f"about {about(self.step_seconds)} a step{whole} ({source})"

    def caveats(self) -> list[str]:
        return [self.backend.forecast_caveat]

    @property
    def _in_host_memory(self) -> bool:
        return self.backend.runtime.kind in ("cpu", "mps")

    @property
    def _host_limit(self) -> int:
        return int(self.backend.runtime.host.free * _USABLE)

    @property
    def _replanned(self) -> Change:
        return {name: None for name in PLANNED if getattr(self.given, name) is not None}

    def _fits_with(self, change: Change) -> bool:
        try:
            return self.changed(change).fits
        except Error:  # these settings conflict with those given
            return False

    def _changes(self) -> Iterator[Change]:
        alone: Change = {"workers": 1} if self.backend.workers > 1 and not self.backend.joined else {}
        one_row: Change = {"batch_size": 1} if self.resolved.batch_size != 1 else {}
        in_backward = {"step_in_backward": True, **alone}
        leaner: list[Change] = [
            {},
            {"memory": None},
            alone,
            {"optimizer": "adafactor"},
            in_backward,
            in_backward | one_row,
            {"optimizer": "adafactor"} | in_backward | one_row,
        ]
        return (self._replanned | each for each in leaner)

    def _notes(self) -> list[str]:
        backend = self.backend
        notes = ["" if self.fits else self.advice(), *self.caveats()]
        if self.given.batch_size is None:
            notes.append(backend.batch_advice(self.resolved.batch_size))
        if backend.runtime.platform == "colab" and self.disk > _FREE_DRIVE:
            notes.append("A free Google Drive has 15 GB, so a run there will keep fewer or lighter checkpoints.")
        elif backend.runtime.present and self.disk > shutil.disk_usage(Path.cwd()).free:
            notes.append("This disk has less than that free, so a run here will keep fewer or lighter checkpoints.")
        return list(filter(None, notes))

    def _how(self) -> list[str]:
        settings = self.resolved
        in_backward = "step in backward" if settings.step_in_backward else ""
        return [settings.precision, settings.optimizer, in_backward, f"micro-batch {settings.micro_batch}"]

    def _card(self) -> Card:
        rows = [("verdict", self.verdict()), ("how", ", ".join(filter(None, self._how())))]
        rows += [(part, fine_size(count)) for part, count in self.parts.items()]
        if self.host != self.peak:
            rows.append(("host memory", size(self.host)))
        rows += [("disk", size(self.disk)), ("time", self.timing())]
        return Card(f"{self.title}, on {self.backend.label}", rows, self._notes())

    def _repr_html_(self) -> str:
        return self._card().html(bars({"": self.parts}, self.limit))
