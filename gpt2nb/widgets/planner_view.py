"""Will it fit? Controls over `plan` and `profile`."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import ipywidgets

from ..display import FIGURE, Cell, html_table, html_text, size
from ..errors import Error, stoppable
from ..memory.forecast.changes import QUANTIZING_COSTS, Change, with_change
from ..memory.forecast.machines import MACHINES, machine_key
from ..memory.forecast.naive import parse_naive
from ..memory.forecast.planner import job_for
from ..memory.forecast.plans import Plan
from ..memory.forecast.random_job import random_job, with_width
from ..memory.forecast.timing import about
from ..memory.measure.references import variables_of
from ..memory.parts import bars
from ..memory.profiler import measure
from ..model.config import PUBLISHED
from ..runtime.hardware.machine import Runtime
from ..settings import PLANNED, QUANTIZATIONS, Settings, as_arguments
from ..training.job import Architecture, Job
from ..training.objectives import Loss
from ..training.optimizers import OPTIMIZERS
from .calls import training_call
from .charts import FIRST, SECOND, Chart, Series, blocks_chart, unit_for
from .pieces import Panel, busy, column, control, problem, wrapping_row
from .svg import svg

_USUAL_WINDOW = 1024  # newer models read far more than anyone fine-tunes at
_CONTEXTS = (32, 64, 128, 256, 384, 512, 768, 1024, 2048, 4096, 8192)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_CHUNKS = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_RANKS = (4, 8, 16, 64)
_ORDER = ("model", "machine", "precision", "batch_size", "context", "optimizer", "micro_batch", "loss_chunk", "lora",
          "quantize", "recompute", "selective", "step_in_backward")  # fmt: skip
_CURVE_SEGMENTS = 8
_OFF = ""  # a menu's value for a setting that is left out


def planner(
    model: object = "gpt2",
    dataset: Any = None,
    loss: Loss | None = None,
    *,
    machine: str | None = None,
    **settings: Any,
) -> Panel:
    """Try settings against a machine's memory. The arguments are `plan`'s, and give the controls their first values."""
    given = {id(each) for each in (model, dataset, loss, *settings.values())}
    variables = variables_of(sys._getframe(1))
    names = {id(value): name for name, value in variables.items() if id(value) in given}
    return PlannerPanel(model, dataset, loss, machine, settings, names)


class PlannerPanel(Panel):
    """`plan` is the forecast for the controls, as they last stood without a conflict.

    `names` has the user's variable for each argument, by the argument's id.
    """

    label = "planner"

    @stoppable()
    def __init__(
        self,
        model: object,
        dataset: Any,
        loss: Loss | None,
        machine: str | None,
        settings: Change,
        names: dict[int, str],
    ) -> None:
        job = job_for(model, dataset, loss, machine, False, settings)
        if job.architecture and not job.given.context:
            context = min(job.architecture.config.n_positions, _USUAL_WINDOW)
            job = job_for(model, dataset, loss, machine, False, settings | {"context": context})
        self.plan = Plan.of(job)
        self._name = model if isinstance(model, str) else job.name
        self._models = {name: name for name in PUBLISHED} | {self._name: model}
        self._dataset = dataset
        self._loss = loss
        self._settings = settings
        self._names = names
        self._is_quiet = False
        self._taken: Change = {}  # what "Make it fit" has changed that alters what is learned

        self.controls = _controls(self.plan, machine, list(self._models), self._name)
        asked = settings | job.given.changed()
        self._without_a_control = {name: value for name, value in asked.items() if name not in self.controls}
        self.make_it_fit = ipywidgets.Button(description="Make it fit", button_style="primary")
        self.measure = ipywidgets.Button(description="Measure", tooltip="Run two real steps on this machine")
        self.verdict = ipywidgets.HTML()
        self.messages = ipywidgets.HTML()
        self.bars = ipywidgets.HTML()
        self.prices = ipywidgets.HTML()
        self.curve = ipywidgets.HTML(layout=column(400))
        self.call = ipywidgets.HTML()
        figures = ipywidgets.VBox([self.bars, self.prices], layout=column(400))
        super().__init__(
            [
                wrapping_row(*self.controls.values()),
                wrapping_row(self.make_it_fit, self.measure, self.verdict),
                self.messages,
                wrapping_row(figures, self.curve),
                self.call,
            ]
        )

        for widget in self.controls.values():
            widget.observe(self._redraw, "value")
        self.make_it_fit.on_click(self._make_it_fit)
        self.measure.on_click(self._measure)
        self._redraw()
        self._prepare_for_moves()

    def _prepare_for_moves(self) -> None:
        """Do now what would make a slider's first move slow."""
        if sizes := self.plan.job.architecture:
            for rows in (1, 2):  # written-out attention has one trace for a single row, and another for several
                job = with_change(self.plan.job, {"batch_size": rows * self.plan.backend.workers, "micro_batch": rows})
                self.plan.forecaster.peak(_naive_plan(job, sizes).job)
        gc.collect()  # which tracing has made due, and which takes longer than a drawing

    @property
    def _model(self) -> object:
        return self._models[self.controls["model"].value if "model" in self.controls else self._name]

    def _plan(self, **changes: Any) -> Plan:
        """Plan for the controls as they stand, but for these changes."""
        values = {name: None if widget.value == _OFF else widget.value for name, widget in self.controls.items()}
        if not (values.get("lora") and values.get("selective")):
            values.pop("selective", None)
        if values.get("step_in_backward"):  # which cannot accumulate
            values["micro_batch"] = None
        settings = values | self._without_a_control | changes
        settings.pop("model", None)
        machine = settings.pop("machine")
        return Plan.of(job_for(self._model, self._dataset, self._loss, machine, False, settings), self.plan.forecaster)

    def _redraw(self, _change: object = None) -> None:
        if self._is_quiet:
            return
        self.messages.value = self._reminder()
        try:
            self.plan = self._plan()
        except Error as error:
            self.messages.value = problem(error)
            for output in (self.verdict, self.bars, self.prices, self.curve, self.call):
                output.value = ""
            return
        self._limit_sliders()
        self.verdict.value = f'<b style="margin-left:8px">{_verdict(self.plan)}</b>'
        self._draw_bars({}, self.plan.caveats())
        self.prices.value = _prices(self.plan)
        self.curve.value = svg(_chart(self.plan), 480, 220)
        style = "white-space:pre-wrap;user-select:all;line-height:1.4;padding:8px;max-width:960px;background:#8882"
        call = training_call(self.plan, self._model, self._dataset, self._loss, self._settings, self._names)
        self.call.value = f'<pre style="{style};word-break:normal">{html_text(call)}</pre>'

    def _draw_bars(self, measured: dict[str, dict[str, int]], notes: list[str]) -> None:
        rows = {"these settings": self.plan.parts, **measured}
        if sizes := self.plan.job.architecture:
            rows["naive recipe"] = _naive_plan(self.plan.job, sizes).parts
        self.bars.value = bars(rows, self.plan.limit) + _small(" ".join(notes))

    def _limit_sliders(self) -> None:
        """End the micro-batch's slider at a worker's share of the batch, and those of recomputing at the last block."""
        job = self.plan.job
        share = job.backend.share(job.settings.batch_size)
        smaller = [rows for rows in _BATCH_SIZES if rows < share]
        options = tuple(sorted({*smaller, share, job.settings.micro_batch}))
        slider = self.controls["micro_batch"]
        with self._quietly(), slider.hold_sync():
            if slider.options != options:
                slider.options = options
            slider.value = job.settings.micro_batch
            slider.disabled = job.settings.step_in_backward or share == 1
            if job.architecture:
                for name in ("recompute", "selective"):
                    self.controls[name].max = job.architecture.config.n_layer
                self.controls["selective"].disabled = not job.settings.lora

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        """Controls that are moved in this block cause no drawing."""
        self._is_quiet = True
        try:
            yield
        finally:
            self._is_quiet = False

    @contextmanager
    def _working(self, button: ipywidgets.Button) -> Iterator[None]:
        """Do a button's work, and keep the reminder among whatever it has to say."""
        with busy(button, self.messages):
            yield
        if self._reminder() not in self.messages.value:
            self.messages.value += self._reminder()

    def _make_it_fit(self, _button: object) -> None:
        """Move the controls to the planner's choice. If that does not fit, take the mildest change that does."""
        with self._working(self.make_it_fit):
            best = self._plan(**dict.fromkeys(PLANNED))
            offered = [change for change in best.alternatives if change.keys() <= self.controls.keys()]
            if not offered:
                best.require_fit()
                self._set(best.job.planned)
                return
            change = next((change for change in offered if best.changed(change).has_margin), offered[0])
            self._taken |= change
            self._set(best.changed(change).job.planned | change)

    def _reminder(self) -> str:
        """Return HTML that names the changes of "Make it fit" which alter what is learned, as long as they stand."""
        standing = {name: value for name, value in self._taken.items() if self.controls[name].value == value}
        standing = {name: value for name, value in standing.items() if name not in PLANNED}
        if not standing:
            return ""
        cost = QUANTIZING_COSTS.get(standing.get("quantize", ""), "")
        return _small(f"Making it fit took {as_arguments(standing)}, which changes what is learned. {cost}")

    def _set(self, values: Change) -> None:
        with self._quietly():
            for name in filter(self.controls.__contains__, values):
                value = values[name]
                widget = self.controls[name]
                with widget.hold_sync():
                    if isinstance(widget, ipywidgets.SelectionSlider) and value not in widget.options:
                        widget.options = sorted({*widget.options, value})
                    widget.value = value
        self._redraw()

    def _measure(self, _button: object) -> None:
        with self._working(self.measure):
            here = self._plan()  # which raises again if the controls conflict
            self._draw_bars({}, here.caveats())
            rows = {}
            if self.controls["machine"].value:  # whose precision this one may only emulate, very slowly
                here = self._plan(machine=None, precision=None)
                rows["forecast for this machine"] = here.parts
            self.messages.value = "Running two steps in a worker…"
            found = measure(here)
            rows["measured on this machine"] = found.parts | {"runtime": max(0, found.device_peak - found.peak)}
            self._draw_bars(rows, [f"Under the profiler, a step took {about(found.seconds)} here.", *found.notes])
            self.messages.value = ""


def _verdict(plan: Plan) -> str:
    """Say what `finetune` would do with the plan: train, train with a notice, or refuse."""
    if plan.fits:
        return f"✓ {plan.verdict()}"
    if plan.fits_by_swapping:
        return f"⚠ {plan.verdict()} It will train, but the system must swap."
    return f"✗ {plan.verdict()}"


def _controls(plan: Plan, machine: str | None, models: list[str], model: str) -> dict[str, ipywidgets.Widget]:
    """Make the controls. They start with what was asked for, and with no saving that was not."""
    job = plan.job
    untuned: Change = {"micro_batch": job.settings.batch_size, "recompute": 0, "selective": 0, "precision": None}
    first = vars(job.given) | plan.settings | untuned | job.given.changed()
    machines = [("this machine", _OFF), *((_label(runtime), key) for key, runtime in MACHINES.items())]
    precisions = [("automatic", _OFF), *((name, name) for name in ("fp32", "bf16", "fp16"))]
    controls = {
        "machine": _menu("device", machines, machine_key(machine)),
        "precision": _menu("precision", precisions, first["precision"]),
        "batch_size": _slider("batch", _BATCH_SIZES, first["batch_size"]),
        "micro_batch": _slider("micro-batch", _BATCH_SIZES, first["micro_batch"]),
    }
    if not job.make_optimizer:
        optimizers = [("automatic", _OFF), *((name, name) for name in OPTIMIZERS)]
        controls["optimizer"] = _menu("optimizer", optimizers, job.given.optimizer)
        controls["step_in_backward"] = control(ipywidgets.Checkbox, "step in backward", value=first["step_in_backward"])

    if sizes := job.architecture:
        contexts = tuple(context for context in _CONTEXTS if context <= sizes.config.n_positions)
        ranks = sorted({*_RANKS, first["lora"] or _RANKS[0]})
        bits = [("off", _OFF), *((kind, kind) for kind in QUANTIZATIONS)]
        controls |= {
            "model": _menu("model", models, model),
            "context": _slider("context", contexts, first["context"]),
            "loss_chunk": _slider("loss chunk", _CHUNKS, first["loss_chunk"]),
            "lora": _menu("LoRA", [("off", _OFF), *((f"rank {rank}", rank) for rank in ranks)], first["lora"]),
            "quantize": _menu("quantise", bits, first["quantize"]),
            "recompute": control(ipywidgets.IntSlider, "recompute", max=sizes.config.n_layer, value=first["recompute"]),
            "selective": control(ipywidgets.IntSlider, "selective", max=sizes.config.n_layer, value=first["selective"]),
        }
    else:  # a module is traced anew for each size, which is too slow to follow a slider while it is dragged
        controls["batch_size"].continuous_update = False
        controls["micro_batch"].continuous_update = False
    return {name: controls[name] for name in _ORDER if name in controls}


def _label(runtime: Runtime) -> str:
    return runtime.name if runtime.devices == 1 else f"{runtime.name} x {runtime.devices}"


def _menu(label: str, options: list[Any], first: object) -> ipywidgets.Widget:
    return control(ipywidgets.Dropdown, label, options=options, value=first or _OFF)


def _slider(label: str, values: tuple[int, ...], first: int) -> ipywidgets.Widget:
    return control(ipywidgets.SelectionSlider, label, options=sorted({*values, first}), value=first)


def _naive_plan(job: Job, sizes: Architecture) -> Plan:
    """Plan the same model, batch and precision with none of the techniques."""
    plain = Settings(batch_size=job.settings.batch_size, context=sizes.width, precision=job.settings.precision)
    return Plan.of(
        random_job(job.name, replace(sizes.config, head="lm"), plain, job.backend, naive_options=parse_naive(True))
    )


def _chart(plan: Plan) -> Chart:
    """Chart a module's memory by block, or a language model's peak against its context, beside the naive recipe's."""
    job = plan.job
    if plan.forecaster.module_tracer:
        traced = plan.forecaster.module_tracer.profile(job)
        return blocks_chart(traced, max(sum(parts.values()) for parts in traced.blocks.values()))

    sizes = job.architecture
    assert sizes
    longest = min(sizes.config.n_positions, max(_USUAL_WINDOW, sizes.width))
    contexts = [max(1, longest * point // _CURVE_SEGMENTS) for point in range(_CURVE_SEGMENTS + 1)]
    naive_job = _naive_plan(job, sizes).job
    ours = [plan.forecaster.peak(with_width(job, context)) for context in contexts]
    naive = [plan.forecaster.peak(with_width(naive_job, context)) for context in contexts]

    # The naive line may leave the chart, or it would flatten the other.
    top = max(min(naive[-1], 2.5 * plan.limit), ours[-1], 1.1 * plan.limit)
    unit_name, unit = unit_for(top)
    chart = Chart("context (tokens)", f"peak memory ({unit_name})", limit=plan.limit / unit, top=top / unit)
    chart.lines.append(Series("these settings", FIRST, contexts, [peak / unit for peak in ours]))
    chart.lines.append(Series("naive recipe", SECOND, contexts, [peak / unit for peak in naive]))
    chart.cursor = job.settings.context
    return chart


def _prices(plan: Plan) -> str:
    """Return HTML of the time of a step, and of a table of what each saving costs."""
    rows = [("saving, against not using it", "memory", "time")]
    for name, price in plan.prices().items():
        sign = "−" if price.bytes < 0 else "+"
        time = "" if price.time is None else f"{round(100 * price.time):+d}%".replace("-", "−")
        rows.append((name, sign + size(abs(price.bytes)), time))
    cells = [[Cell(html_text(name)), Cell(saved, FIGURE), Cell(time, FIGURE)] for name, saved, time in rows]
    table = html_table(cells, "font-size:.92em;margin-top:4px") if rows[1:] else ""
    return f'<div style="line-height:1.5"><b>Time:</b> {html_text(plan.timing())}{table}</div>'


def _small(text: str) -> str:
    return f'<div style="opacity:.75;line-height:1.4">{html_text(text)}</div>'
