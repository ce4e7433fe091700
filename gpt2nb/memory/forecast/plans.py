"""A `Plan`: a job with the settings that the search chose, its forecast, and what follows from that."""

import math
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from ...display import Card, Shown, counted, size
from ...errors import Error, OutOfMemory, stoppable
from ...model.meta import shapes_of
from ...model.reading import bytes_on_the_way
from ...runs.disks import Retention
from ...runtime.backends import Backend
from ...settings import as_arguments
from ...training.job import Job
from ..parts import bars, sizes_apart
from .changes import QUANTIZING_COSTS, Change, leaner_changes, techniques, with_change
from .forecast import Forecaster, passing, process_size
from .naive import NAIVE_OPTIONS
from .search import USABLE, limits, search
from .timing import about, rates_of

_SYSTEMS_SHARE = 0.2  # of a laptop's memory, which cannot be swapped out
_FREE_DRIVE = 15 * 10**9
_SAVES_TIME = -0.1  # a technique that saves no memory is listed if it changes a step's time by this share
_WORTH_SUGGESTING = 1.25  # times as fast
COARSE = (
    "This model's step cannot be traced, so its forecast is coarse: the weights are exact, and the rest is scaled from "
    "a GPT-2's. If memory runs out, the run falls back on leaner settings."
)
_SHORTLIST_PRICE = "That changes what is learned: at equal steps, distilgpt2's validation loss moved by up to 0.03."


class Price(NamedTuple):
    """What a technique changes."""

    bytes: int
    time: float | None
    """As a share of a step's time without it."""


@dataclass(frozen=True, repr=False, eq=False)
class Plan(Shown):
    """A forecast for one worker. Sizes are in bytes. docs/memory.md lists the members that are public."""

    job: Job
    forecaster: Forecaster

    @classmethod
    def of(cls, job: Job, forecaster: Forecaster | None = None) -> "Plan":
        """Plan a job with the fastest settings that fit, or with the leanest if none do."""
        forecaster = forecaster or Forecaster.of(job)
        return cls(search(job, forecaster), forecaster)

    def changed(self, change: Change) -> "Plan":
        """Plan anew, as if the user had made this change."""
        return Plan.of(with_change(self.job, change), self.forecaster)

    @property
    def backend(self) -> Backend:
        return self.job.backend

    @property
    def settings(self) -> Change:
        """Keyword arguments for `finetune` or `train`: those given, and those chosen."""
        names = [name for name in ("batch_size", "context", "precision") if name not in self.job.refused]
        chosen = {name: getattr(self.job.settings, name) for name in names}
        # Whether compiling pays is left to the run, which knows its length.
        planned = {name: value for name, value in self.job.planned.items() if name != "compile"}
        if not planned.get("selective"):
            planned.pop("selective", None)
        return self.job.given.changed() | chosen | planned

    # Memory

    @cached_property
    def parts(self) -> dict[str, int]:
        return self.forecaster.parts(self.job)

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    @property
    def limit(self) -> int:
        """The `memory` budget, or what is free."""
        return limits(self.job.given, self.backend).most

    @property
    def host(self) -> int:
        """What the workers take of the host's memory. A device's weights pass through it."""
        per_worker = self.peak if self._in_host_memory else process_size(self.backend) + self._weights_on_the_way
        return per_worker * self.backend.local_workers

    @property
    def _weights_on_the_way(self) -> int:
        """The most weights that wait on the host. Low-precision matrices go to the device one at a time."""
        sizes = self.job.architecture
        if sizes is None or not sizes.held.is_low_precision:
            return self.parts["weights"]
        return bytes_on_the_way(sizes.held)

    @property
    def download(self) -> int:
        """The size of a language model's files, which a model from the Hub takes in the cache."""
        if self.job.architecture is None:
            return 0
        config = self.job.architecture.config
        return shapes_of(config.wide()).total * getattr(torch, config.dtype).itemsize

    @property
    def disk(self) -> int:
        """The most that the run's folder takes, with two full checkpoints and the best model."""
        sizes = self.job.checkpoint_sizes()
        if self.job.make_optimizer:
            sizes = replace(sizes, optimizer=self.parts["optimizer"])
        return Retention().bytes_needed(sizes)

    @property
    def unmeasured(self) -> int:
        """What the device's own gauge will leave out."""
        return passing(self.parts) if self.backend.gauge_misses_activations else 0

    @property
    def fits(self) -> bool:
        return self.peak <= self.limit and self.host <= self._host_limit

    @property
    def has_margin(self) -> bool:
        """Whether it would still fit if the forecast were as low as it may be."""
        return self.fits and self.peak <= limits(self.job.given, self.backend).aim

    @property
    def fits_by_swapping(self) -> bool:
        """Whether only a laptop's other programs are in the way, which its system can compress or swap out."""
        runtime = self.backend.runtime
        if runtime.host.limited or runtime.platform != "local" or self.peak > (self.job.given.memory or math.inf):
            return False
        on_device = self.peak <= (runtime.memory if self._in_host_memory else self.limit)
        return on_device and self.host <= (1 - _SYSTEMS_SHARE) * runtime.host.memory

    def require_fit(self) -> None:
        if not self.fits and not self.fits_by_swapping:
            raise OutOfMemory(f"{self.title} on {self.backend.label}. {self.verdict()} {self.advice()}")

    @property
    def _in_host_memory(self) -> bool:
        return self.backend.runtime.kind in ("cpu", "mps")

    @property
    def _host_limit(self) -> int:
        return int(self.backend.runtime.host.free * USABLE)

    # Time

    @cached_property
    def step_seconds(self) -> float | None:
        """The time of a step, or None for a device whose rates are neither published nor quick to measure."""
        rates = rates_of(self.backend)
        return rates.seconds(self.forecaster.cost(self.job), self.job.settings.precision) if rates else None

    @property
    def seconds(self) -> float | None:
        """The time of all the steps, if the run's length is known. Validating and saving come on top."""
        if self.job.given.minutes:
            return 60 * self.job.given.minutes
        # A language model is planned without its data, so only the user can have said how many steps it takes.
        steps = self.job.settings.steps if self.job.items else self.job.given.steps
        return steps * self.step_seconds if steps and self.step_seconds else None

    # Other settings

    @cached_property
    @stoppable()
    def alternatives(self) -> list[Change]:
        """If it does not fit, changes that would, the mildest first. Most change what is learned."""
        if self.fits:
            return []
        found: list[Change] = []
        for ladder in leaner_changes(self.job):
            for change in filter(None, ladder):
                if any(change.items() >= milder.items() for milder in found):
                    break
                if self._fits_with(change):
                    found.append(change)
                    break
        return found

    def _fits_with(self, change: Change) -> bool:
        try:
            return self.changed(change).fits
        except Error:  # the change conflicts with the settings that were given
            return False

    @stoppable()
    def prices(self) -> dict[str, Price]:
        """Return what each technique that saves memory or time changes, with the other settings as they are."""
        held = {**self.job.planned, "precision": self.job.settings.precision}
        prices = {}
        for name, (without_it, with_it) in techniques(self.job).items():
            try:
                before = self.changed(held | without_it)
                after = self.changed(held | with_it)
            except Error:  # it conflicts with the other settings
                continue
            time = after.step_seconds / before.step_seconds - 1 if after.step_seconds and before.step_seconds else None
            if after.peak < before.peak or (time or 0) < _SAVES_TIME:
                prices[name] = Price(after.peak - before.peak, time)
        return prices

    # In words

    @property
    def title(self) -> str:
        return title_of(self.job)

    def verdict(self) -> str:
        if self.peak > self.limit:
            needed, there = sizes_apart(self.peak, self.limit)
            return f"Does not fit: needs {needed}, and there is {there}."
        if not self.fits:
            needed, free = sizes_apart(self.host, self._host_limit)
            return f"Does not fit: needs {needed} of the host's memory, and {free} is free."
        caveat = "" if self.has_margin else " That leaves less than the forecast may be off by."
        return f"Fits: {size(self.peak)} of {size(self.limit)}.{caveat}"

    def advice(self) -> str:
        """Say what to do about a plan that does not fit."""
        lines = [as_arguments(change) for change in self.alternatives]
        if lines:
            kinds = dict.fromkeys(change["quantize"] for change in self.alternatives if change.get("quantize"))
            costs = "".join(f"\n{QUANTIZING_COSTS[kind]}" for kind in kinds)
            return "\n    ".join(["Any one of these would fit:", *lines]) + costs
        return "Close other programs." if self.fits_by_swapping else "Choose a smaller model."

    def timing(self) -> str:
        """Say how long it takes, and where that figure comes from."""
        rates = rates_of(self.backend)
        if not rates or not self.step_seconds:
            return "not known for this device"
        whole = f", and {about(self.seconds)} in all" if self.seconds else ""
        source = "by this machine's measured rates" if rates.measured else "unmeasured: from published rates"
        return f"about {about(self.step_seconds)} a step{whole} ({source})"

    def caveats(self) -> list[str]:
        """List the reasons why the forecast may be off."""
        notes = [self.backend.forecast_caveat, self.batch_norm_warning()]
        if self.forecaster.is_coarse(self.job):
            notes.append(COARSE)
        tracer = self.forecaster.module_tracer
        if tracer and self.backend.runtime.kind != "cpu":
            notes.append("The step was traced with the CPU's operators, and this device's may keep other tensors.")
        if tracer and tracer.examples.vary:
            notes.append("Items differ in size, so this is for the largest among a sample of them.")
        return list(filter(None, notes))

    def batch_norm_warning(self) -> str:
        rows = self.job.settings.micro_batch
        share = self.backend.share(self.job.settings.batch_size)
        if not self.job.has_batch_norm or rows >= min(share, len(self.job.training)):
            return ""
        return f"Batch norm will see {rows} items at a time and not {share}, which changes what is learned."

    def _quicker(self) -> str:
        """Suggest a shortlist and frozen embeddings, where they would save much of a CPU's time."""
        job = self.job
        if job.architecture is None or self.backend.runtime.kind != "cpu":
            return ""
        if job.naive_options or job.architecture.config.untrained or job.settings.shortlist:
            return ""
        change: Change = {"shortlist": True}
        if job.settings.trains_embeddings:
            change["freeze"] = "embeddings"
        try:
            after = self.changed(change).step_seconds
        except Error:  # its output layer takes no shortlist
            return ""
        before = self.step_seconds
        if not before or not after or before < _WORTH_SUGGESTING * after:
            return ""
        return f"With {as_arguments(change)}, a step would take about {about(after)}. {_SHORTLIST_PRICE}"

    def _notes(self) -> list[str]:
        backend = self.backend
        notes = ["" if self.fits else self.advice(), *self.caveats()]
        if self.job.given.batch_size is None:
            notes.append(backend.batch_advice(self.job.settings.batch_size))
        if backend.runtime.platform == "colab" and self.disk > _FREE_DRIVE:
            notes.append("A free Google Drive has 15 GB, so a run there will keep fewer or lighter checkpoints.")
        elif backend.runtime.present and self.disk > shutil.disk_usage(Path.cwd()).free:
            notes.append("This disk has less than that free, so a run here will keep fewer or lighter checkpoints.")
        return list(filter(None, [*notes, self._quicker()]))

    @stoppable()
    def _card(self) -> Card:
        rows = [("verdict", self.verdict()), ("how", _how(self.job))]
        rows += [(part, size(count)) for part, count in self.parts.items()]
        if self.host != self.peak:
            rows.append(("host memory", size(self.host)))
        files = f" for the run, beside {size(self.download)} of the model's own files" if self.download else ""
        rows += [("disk", size(self.disk) + files), ("time", self.timing())]
        return Card(f"{self.title}, on {self.backend.label}", rows, self._notes())

    def _repr_html_(self) -> str:
        return self._card().html(bars({"": self.parts}, self.limit))


def title_of(job: Job) -> str:
    """Name the job's model and the size of its batch."""
    settings = job.settings
    if job.architecture is None:
        return f"{job.name}, batches of {settings.batch_size:,}"
    title = f"{job.name}, {settings.batch_size} x {settings.context:,} tokens"
    naive_options = job.naive_options
    if len(naive_options) == len(NAIVE_OPTIONS):
        return f"{title}, naive"
    return f"{title}, naive {' and '.join(sorted(naive_options))}" if naive_options else title


def _how(job: Job) -> str:
    """List the settings that decide the job's memory."""
    settings = job.settings
    has_chunks = "loss_chunk" in job.planned and "logits" not in job.naive_options
    held = job.architecture.held if job.architecture else None
    words = [
        settings.precision,
        "your optimizer" if job.make_optimizer else settings.optimizer,
        "step in backward" if settings.step_in_backward else "",
        f"micro-batch {settings.micro_batch}",
        f"LoRA of rank {settings.lora}" if settings.lora else "",
        f"frozen weights in {held.quantize or held.dtype}" if held and held.is_low_precision else "",
        "embeddings frozen" if settings.freeze else "",
        "shortlist" if settings.shortlist else "",
        f"loss in chunks of {settings.loss_chunk:,}" if has_chunks else "",
        f"{counted(settings.recompute, 'block')} recomputed" if settings.recompute else "",
        f"{counted(settings.selective, 'block')} recomputed but for their products" if settings.selective else "",
        "compiled" if settings.compile else "",
    ]
    return ", ".join(filter(None, words))
