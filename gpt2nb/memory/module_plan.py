"""The plan for `train`: the largest micro-batch whose traced step fits."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from ..errors import Error
from ..model.config import Config
from ..model.state import has_batch_norm
from ..runs.disks import Sizes
from ..runtime.backends import Backend
from ..settings import Resolved, Settings, resolve
from .costs import Cost
from .forecast import Workload, runtime_size
from .measured import Profile
from .plans import Change, Plan, limits
from .search import even_splits
from .tracing import Tracer


@dataclass(frozen=True, repr=False)
class ModulePlan(Plan):
    tracer: Tracer
    _backend: Backend
    _resolved: Resolved

    chosen = ("batch_size", "precision", "micro_batch")

    @property
    def backend(self) -> Backend:
        return self._backend

    @property
    def resolved(self) -> Resolved:
        return self._resolved

    @property
    def steps(self) -> int | None:
        return self.resolved.steps

    @property
    def traced(self) -> Profile:
        return self.tracer.step(self.resolved).profile

    @property
    def sizes(self) -> Sizes:
        stored = replace(self.tracer.call, settings=self.resolved).checkpoint_sizes()
        return replace(stored, optimizer=self.parts["optimizer"]) if self._own_optimizer else stored

    @property
    def cost(self) -> Cost:
        step = self.tracer.step(self.resolved)
        rows = self.backend.share(min(self.resolved.batch_size, len(self.tracer.examples)))
        return step.passes.times(rows / self.resolved.micro_batch).plus(step.update)

    @property
    def title(self) -> str:
        return f"{self.name}, batches of {self.resolved.batch_size:,}"

    @property
    def batch_norm_warning(self) -> str:
        rows, share = self.resolved.micro_batch, self.backend.share(self.resolved.batch_size)
        if rows >= min(share, len(self.tracer.examples)) or not _has_batch_norm(self.tracer):
            return ""
        return f"Batch norm will see {rows} items at a time and not {share}, which changes what is learned."

    def changed(self, change: Change) -> "ModulePlan":
        if self._own_optimizer and (change.get("optimizer") or change.get("step_in_backward")):
            raise Error("That is a setting of gpt2nb's own optimizers. Leave it out, or leave out your optimizer.")
        given = replace(self.given, **{"batch_size": self.resolved.batch_size, **change})
        backend = replace(self.backend, workers=change.get("workers", self.backend.workers))
        return plan_module(self.tracer, given, backend)

    def caveats(self) -> list[str]:
        notes = [*super().caveats(), self.batch_norm_warning]
        if self.backend.runtime.kind != "cpu":
            notes.append("The step was traced with the CPU's operators, and this device's may keep other tensors.")
        if self.tracer.examples.vary:
            notes.append("Items differ in size, so this is for the largest among a sample of them.")
        return notes

    @property
    def _own_optimizer(self) -> bool:
        return self.tracer.call.optimizer is not None

    def _how(self) -> list[str]:
        own = {self.resolved.optimizer: "your optimizer"} if self._own_optimizer else {}
        return [own.get(word, word) for word in super()._how()]


def plan_module(tracer: Tracer, given: Settings, backend: Backend) -> ModulePlan:
    """If nothing fits, the plan is the leanest there is."""
    settings = resolve(given, len(tracer.examples), backend.workers, backend.precisions)
    share = backend.share(min(settings.batch_size, len(tracer.examples)))
    limit, target = limits(given, backend)

    def plan_for(rows: int) -> ModulePlan:
        resolved = replace(settings, micro_batch=rows)
        parts = dict(tracer.step(resolved).profile.parts)
        parts["optimizer"] += parts["gradients"] * backend.gradient_copies
        parts["runtime"] = _runtime(tracer, resolved, backend, parts)
        return ModulePlan(parts, limit, type(tracer.call.module).__name__, given, tracer, backend, resolved)

    whole = plan_for(min(given.micro_batch or share, share))
    if whole.peak <= target or given.micro_batch or given.step_in_backward:
        return whole
    least = min(2, share) if _has_batch_norm(tracer) else 1  # one item has no variance
    sizes = [rows for rows in even_splits(share, at_most=share) if rows >= least]
    too_large = bisect_left(sizes, True, key=lambda rows: plan_for(rows).peak > target)
    return plan_for(sizes[max(too_large - 1, 0)])


def _runtime(tracer: Tracer, settings: Resolved, backend: Backend, parts: dict[str, int]) -> int:
    """As for GPT-2 but for the terms of its embedding. A worker on the CPU also has a copy of the dataset."""
    work = Workload(
        Config(), replace(settings, precision="fp32"), backend, width=1, keep_freed=not tracer.call.given.memory
    )
    dataset = tracer.examples.bytes_held if backend.runtime.kind == "cpu" else 0
    return runtime_size(work, sum(parts.values()), parts["activations"] + parts["loss"]) + dataset


def _has_batch_norm(tracer: Tracer) -> bool:
    return has_batch_norm(tracer.call.module)
