"""`plan`: the fastest settings that fit, among those that leave the result unchanged."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from ..display import counted
from ..errors import Error
from ..model.config import Config
from ..model.hub import config_of
from ..runs.disks import Sizes
from ..runtime.backends import Backend
from ..runtime.choice import choose_backend
from ..runtime.hardware import Runtime
from ..runtime.host import tunable_allocator
from ..settings import CONTEXT, PLANNED, Resolved, Settings, as_arguments, resolve
from ..training.module_job import ModuleJob, module_job
from ..training.objectives import Loss
from ..training.text_job import text_sizes
from .bf16 import bf16_pays
from .costs import Cost, text_step_cost
from .forecast import Workload, forecast
from .machines import named_machine
from .module_plan import plan_module
from .naive import HABITS, habits
from .plans import Change, Plan, limits
from .search import fastest
from .timing import about
from .tracing import Tracer

_PLENTY = 10**6  # examples, where the data is not known
_WORTH_SUGGESTING = 1.25  # times as fast
_PRICE = "That changes what is learned: at equal steps, distilgpt2's validation loss moved by up to 0.03."
_NOT_OF_THE_STEP = ("out", "on_event", "progress")  # arguments of `train`


@dataclass(frozen=True, repr=False)
class TextPlan(Plan):
    """For `finetune`, from a formula. Of a model other than GPT-2, one block is traced."""

    work: Workload

    chosen = ("batch_size", "context", "precision", *PLANNED)

    @property
    def backend(self) -> Backend:
        return self.work.backend

    @property
    def resolved(self) -> Resolved:
        return self.work.settings

    @property
    def steps(self) -> int | None:
        return self.given.steps

    @property
    def sizes(self) -> Sizes:
        return text_sizes(self.work.config, self.resolved)

    @property
    def cost(self) -> Cost:
        return text_step_cost(self.work)

    def techniques(self) -> dict[str, tuple[Change, Change]]:
        settings, layers = self.resolved, self.work.config.n_layer
        chunk, blocks, rank = min(settings.loss_chunk, 128), settings.recompute or layers, settings.lora or 8
        tokens = settings.micro_batch * self.work.width
        return {
            **super().techniques(),
            f"loss_chunk={chunk}": ({"loss_chunk": max(tokens, chunk)}, {"loss_chunk": chunk}),
            f"recompute={blocks}": ({"recompute": 0}, {"recompute": blocks}),
            f"lora={rank}": ({"lora": None}, {"lora": rank}),
            "freeze='embeddings'": ({"freeze": None}, {"freeze": "embeddings"}),
            "shortlist=True": ({"shortlist": False}, {"shortlist": True}),
        }

    def changed(self, change: Change) -> "TextPlan":
        work = self.work
        given = replace(self.given, **{"batch_size": work.settings.batch_size, **change})
        backend = replace(work.backend, workers=change.get("workers", work.backend.workers))
        width = min(work.width, change.get("context", work.width))
        return make_plan(self.name, work.config, given, backend, width=width, naive=work.naive)

    def naive(self) -> "TextPlan":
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

    def _changes(self) -> Iterator[Change]:
        yield from super()._changes()
        yield self._replanned | {"freeze": "embeddings"}
        yield self._replanned | {"lora": 8}
        for extra in ({}, {"lora": 8}):
            shorter = ({**self._replanned, **extra, "context": n} for n in (512, 256, 128, 64) if n < self.work.width)
            yield from [change for change in shorter if self._fits_with(change)][:1]

    def _notes(self) -> list[str]:
        return [*super()._notes(), *filter(None, [self.quicker()])]

    def quicker(self) -> str:
        """The suggestion of a shortlist and frozen embeddings, where they would save much of a CPU's time."""
        config = self.work.config
        if self.backend.runtime.kind != "cpu" or self.work.naive or config.untrained or self.resolved.shortlist:
            return ""
        change = {"shortlist": True} | ({"freeze": "embeddings"} if self.resolved.trains_embeddings else {})
        before, after = self.step_seconds, self.changed(change).step_seconds
        if not before or not after or before < _WORTH_SUGGESTING * after:
            return ""
        return f"With {as_arguments(change)}, a step would take about {about(after)}. {_PRICE}"

    def _how(self) -> list[str]:
        settings = self.resolved
        return [
            *super()._how(),
            f"LoRA of rank {settings.lora}" if settings.lora else "",
            "embeddings frozen" if settings.freeze else "",
            "shortlist" if settings.shortlist else "",
            "" if "logits" in self.work.naive else f"loss in chunks of {settings.loss_chunk:,}",
            f"{counted(settings.recompute, 'block')} recomputed" if settings.recompute else "",
        ]


def plan(
    model: object,
    dataset: Any = None,
    loss: Loss | None = None,
    *,
    machine: str | None = None,
    naive: bool | str | Collection[str] = False,
    **settings: Any,
) -> Plan:
    """Forecast the memory and time that training would take with these settings, here or on a named machine.

    For `finetune`, `model` is a name, a folder or a `LanguageModel`, and no weights are read. For `train`, pass what
    that takes. A step is then traced on tensors that have no memory, so the module may be on the "meta" device.
    """
    if call := module_call(model, dataset, loss, naive, settings, named_machine(machine)):
        return plan_module(Tracer(call), call.given, call.backend)
    given = Settings.of(settings)
    name, config = describe(model)
    backend = choose_backend(given.device, given.workers, named_machine(machine))
    return make_plan(name, with_head(config, given.head), given, backend, naive=habits(naive))


def module_call(
    model: object, dataset: Any, loss: Loss | None, naive: object, settings: Change, machine: Runtime | None = None
) -> ModuleJob | None:
    """The arguments as `train` would take them, or None if they are meant for `finetune`."""
    if not isinstance(model, nn.Module):
        if dataset is not None or loss is not None:
            raise Error(
                f"A dataset and a loss go with a torch.nn.Module, not a {type(model).__name__}. "
                "For GPT-2, leave them out and pass batch_size= and context=."
            )
        return None
    if dataset is None or loss is None:
        raise Error(
            f"A {type(model).__name__}'s memory depends on its batches. Pass a dataset and a loss, as to train."
        )
    if naive:
        raise Error("naive is a recipe for GPT-2. Leave it out: your module runs as you wrote it.")
    of_the_step = {name: value for name, value in settings.items() if name not in _NOT_OF_THE_STEP}
    return module_job(model, dataset, loss, machine, **of_the_step)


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
) -> TextPlan:
    """If nothing fits, the plan is the leanest there is. On a CPU it takes bf16 where that is faster and has room."""
    plain = _fastest_plan(name, config, given, backend, width, naive, at_most)
    if given.precision or naive or not bf16_pays(plain.work):
        return plain
    half = _fastest_plan(name, config, replace(given, precision="bf16"), backend, width, naive, at_most)
    has_room = half.has_margin and half.peak <= at_most and half.resolved.recompute <= plain.resolved.recompute
    return replace(half, given=given) if has_room and bf16_pays(half.work) else plain


def _fastest_plan(
    name: str,
    config: Config,
    given: Settings,
    backend: Backend,
    width: int | None,
    naive: frozenset[str],
    at_most: float,
) -> TextPlan:
    if naive and config.head == "double":
        raise Error("The naive recipe has one head only. Leave `head` out.")
    if "logits" in naive and given.shortlist:
        raise Error("The naive recipe scores every token. Leave `shortlist` out.")
    context = checked_context(given.context or min(CONTEXT, config.n_positions), config)
    settings = resolve(replace(given, context=context), _PLENTY, backend.workers, backend.precisions)
    limit, target = (min(each, at_most) for each in limits(given, backend))
    work = Workload(config, settings, backend, width or context, naive)
    choice = fastest(work, given, target)
    work = replace(work, settings=replace(settings, **choice._asdict()))
    parts = forecast(work, *choice)
    # Gradients that come and go would leave holes of every size, which no forecast can follow.
    steady = not naive and not settings.step_in_backward
    if backend.uses_host_allocator and not backend.inline and tunable_allocator() and steady:
        roomy = forecast(faster := replace(work, keep_freed=True), *choice)
        holes = roomy["runtime"] - parts["runtime"]
        if sum(parts.values()) * 17 // 16 + 4 * holes <= limit:  # they are hard to foresee
            work, parts = faster, roomy
    return TextPlan(parts, int(limit), name, given, work)


def with_head(config: Config, head: str) -> Config:
    if head != "lm" and config.kind != "gpt2":
        raise Error(f"head={head!r} is for GPT-2, and this is a {config.kind!r} model. Leave `head` out.")
    return replace(config, head=head)


def checked_context(context: int, config: Config) -> int:
    if context > config.n_positions:
        raise Error(
            f"context={context:,} is more than the {config.n_positions:,} tokens that this model reads. Lower it."
        )
    return context
