"""Will it fit? Controls over `plan` and `profile`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ipywidgets
from torch.utils.data import default_collate

from ..display import html_text
from ..errors import Error
from ..memory.machines import MACHINES, machine_key, named_machine
from ..memory.module_plan import ModulePlan, plan_module
from ..memory.parts import bars, fine_size
from ..memory.planner import TextPlan, describe, module_call, plan
from ..memory.plans import Change, Plan
from ..memory.profiler import measure
from ..memory.timing import about
from ..memory.tracing import Tracer
from ..model.config import PUBLISHED
from ..runtime.choice import choose_backend
from ..settings import PLANNED, Settings, as_arguments
from ..training.module_job import ModuleJob
from ..training.objectives import Loss
from ..training.optimizers import OPTIMIZERS
from .charts import FIRST, SECOND, Chart, Series, blocks_chart, unit_for
from .pieces import Panel, busy, column, control, problem, wrapping_row
from .svg import svg

_USUAL_WINDOW = 1024  # newer models read far more than anyone fine-tunes at
_POWERS = [2**k for k in range(13)]


def planner(
    model: object = "gpt2",
    dataset: Any = None,
    loss: Loss | None = None,
    *,
    machine: str | None = None,
    **settings: Any,
) -> Panel:
    """Try settings against a machine's memory. The arguments are `plan`'s, and give the controls their first values."""
    call = module_call(model, dataset, loss, False, settings, named_machine(machine))
    return ModulePlanner(call, machine) if call else TextPlanner(model, machine, settings)


class PlannerPanel(Panel):
    """`plan` is the forecast for the controls, as they last stood without a conflict."""

    label = "planner"

    def __init__(self, controls: dict[str, ipywidgets.Widget], asked: Settings) -> None:
        self.controls = controls
        self._others = {name: value for name, value in asked.changed().items() if name not in controls}
        self.make_it_fit = ipywidgets.Button(description="Make it fit", button_style="primary")
        self.measure = ipywidgets.Button(description="Measure", tooltip="Run two real steps on this machine")
        self.verdict, self.messages, self.call = ipywidgets.HTML(), ipywidgets.HTML(), ipywidgets.HTML()
        self.bars, self.prices, self.curve = ipywidgets.HTML(), ipywidgets.HTML(), ipywidgets.HTML(layout=column(400))
        self._settling = False
        rows = [wrapping_row(*controls.values()), wrapping_row(self.make_it_fit, self.measure, self.verdict)]
        figures = ipywidgets.VBox([self.bars, self.prices], layout=column(400))
        super().__init__([*rows, self.messages, wrapping_row(figures, self.curve), self.call])
        for each in controls.values():
            each.observe(self._redraw, "value")
        self.make_it_fit.on_click(self._make_it_fit)
        self.measure.on_click(self._measure)
        self._redraw()

    def _forecast(self, values: Change) -> Plan:
        raise NotImplementedError

    def _comparisons(self) -> dict[str, dict[str, int]]:
        """More bars, below that of `plan`."""
        return {}

    def _chart(self) -> Chart:
        raise NotImplementedError

    def _call(self) -> str:
        raise NotImplementedError

    def _plan(self, **changes: Any) -> Plan:
        values: Change = {name: None if each.value == "" else each.value for name, each in self.controls.items()}
        if values.get("step_in_backward"):  # which cannot accumulate
            values["micro_batch"] = None
        return self._forecast(values | self._others | changes)

    def _redraw(self, _change: object = None) -> None:
        if self._settling:
            return
        self.messages.value = ""
        try:
            self.plan = chosen = self._plan()
        except Error as error:
            self.verdict.value, self.messages.value = "", problem(error)
            self.bars.value = self.prices.value = self.curve.value = self.call.value = ""
            return
        self._follow_the_plan()
        self.verdict.value = f'<b style="margin-left:8px">{"✓" if chosen.fits else "✗"} {chosen.verdict()}</b>'
        self._draw_bars({}, chosen.caveats())
        self.prices.value = _prices(chosen)
        self.curve.value = svg(self._chart(), 480, 220)
        style = "white-space:pre-wrap;user-select:all;line-height:1.4;padding:8px;max-width:960px;background:#8882"
        self.call.value = f'<pre style="{style};word-break:normal">{html_text(self._call())}</pre>'

    def _draw_bars(self, measured: dict[str, dict[str, int]], notes: list[str]) -> None:
        rows = {"these settings": self.plan.parts, **measured, **self._comparisons()}
        self.bars.value = bars(rows, self.plan.limit) + _small(" ".join(notes))

    def _follow_the_plan(self) -> None:
        """A micro-batch is at most a worker's share of the batch, so its slider ends there."""
        settings, slider = self.plan.resolved, self.controls["micro_batch"]
        share = self.plan.backend.share(settings.batch_size)
        options = tuple(sorted({*(each for each in _POWERS if each < share), share, settings.micro_batch}))
        with self._quietly(), slider.hold_sync():
            if slider.options != options:
                slider.options = options
            slider.value, slider.disabled = settings.micro_batch, settings.step_in_backward or share == 1

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        """Controls that are moved in this block cause no drawing."""
        self._settling = True
        try:
            yield
        finally:
            self._settling = False

    def _make_it_fit(self, _button: object) -> None:
        with busy(self.make_it_fit, self.messages):
            best, change = self._plan(**dict.fromkeys(PLANNED)), Change()
            if not best.fits:
                offered = [each for each in best.alternatives if each.keys() <= self.controls.keys()]
                if not (change := min(offered, key=lambda each: not best.changed(each).has_margin, default={})):
                    best.require_fit()
                best = best.changed(change)
            self._set({name: value for name, value in best.settings.items() if name in PLANNED} | change)
            if change:
                self.messages.value = _small(f"That took {as_arguments(change)}, which changes what is learned.")

    def _set(self, values: Change) -> None:
        with self._quietly():
            for name, value in values.items():
                widget = self.controls[name]
                with widget.hold_sync():
                    if isinstance(widget, ipywidgets.SelectionSlider) and value not in widget.options:
                        widget.options = sorted({*widget.options, value})
                    widget.value = value
        self._redraw()

    def _measure(self, _button: object) -> None:
        with busy(self.measure, self.messages):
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


class TextPlanner(PlannerPanel):
    plan: TextPlan

    def __init__(self, model: object, machine: str | None, settings: Change) -> None:
        name, config = describe(model)
        asked = Settings.of({"context": min(config.n_positions, _USUAL_WINDOW), **settings})
        first = _first_values(plan(model, machine=machine, **asked.changed()))
        name = model if isinstance(model, str) else name
        self._models = {each: each for each in PUBLISHED} | {name: model}
        ranks = [("off", ""), *((f"rank {rank}", rank) for rank in sorted({4, 8, 16, 64, first["lora"] or 8}))]
        contexts = [each for each in (32, 64, 128, 256, 384, 512, 768, 1024) if each <= config.n_positions]
        controls = _controls(first, machine) | {
            "model": control(ipywidgets.Dropdown, "model", options=list(self._models), value=name),
            "context": _slider("context", contexts, first["context"]),
            "loss_chunk": _slider("loss chunk", _POWERS[5:], first["loss_chunk"]),
            "lora": control(ipywidgets.Dropdown, "LoRA", options=ranks, value=first["lora"] or ""),
            "recompute": control(ipywidgets.IntSlider, "recompute", max=config.n_layer, value=first["recompute"]),
        }
        order = ["model", "machine", "precision", "batch_size", "context", "optimizer", "micro_batch", "loss_chunk"]
        super().__init__({name: controls[name] for name in (*order, "lora", "recompute", "step_in_backward")}, asked)

    def _forecast(self, values: Change) -> Plan:
        return plan(self._models[values.pop("model")], **values)

    def _follow_the_plan(self) -> None:
        super()._follow_the_plan()
        with self._quietly():
            self.controls["recompute"].max = self.plan.work.config.n_layer

    def _comparisons(self) -> dict[str, dict[str, int]]:
        return {"naive recipe": self.plan.naive().parts}

    def _chart(self) -> Chart:
        return _curve(self.plan)

    def _call(self) -> str:
        model = self._models[self.controls["model"].value]
        named = repr(model) if isinstance(model, str) else "model"
        return f"run = gpt2nb.finetune({named}, data, {as_arguments(self.plan.settings)})"


class ModulePlanner(PlannerPanel):
    plan: ModulePlan

    def __init__(self, call: ModuleJob, machine: str | None) -> None:
        self._tracer = Tracer(call)
        controls = _controls(_first_values(self._forecast({"machine": machine, **call.given.changed()})), machine)
        for name in ("batch_size", "micro_batch"):  # each new size takes a trace
            controls[name].continuous_update = False
        if call.optimizer:
            del controls["optimizer"], controls["step_in_backward"]
        super().__init__(controls, call.given)

    def _forecast(self, values: Change) -> Plan:
        machine, given = named_machine(values.pop("machine")), Settings.of(values)
        return plan_module(self._tracer, given, choose_backend(given.device, given.workers, machine))

    def _chart(self) -> Chart:
        traced = self.plan.traced
        return blocks_chart(traced, max(sum(parts.values()) for parts in traced.blocks.values()))

    def _call(self) -> str:
        call, settings = self._tracer.call, self.plan.settings
        own: Change = {"collate": None if call.collate is default_collate else call.collate}
        own |= {"optimizer": call.optimizer, "schedule": call.schedule}
        own |= {"metrics": call.metrics}
        if not isinstance(settings.get("validation"), float | None):
            own["validation"] = settings.pop("validation")
        named = "".join(f"{name}={name}, " for name, value in own.items() if value is not None)
        return f"run = gpt2nb.train(module, dataset, loss, {named}{as_arguments(settings)})"


def _first_values(first: Plan) -> Change:
    """What was asked for, and no saving that was not."""
    untuned = {"micro_batch": first.resolved.batch_size, "recompute": 0, "precision": None}
    return vars(first.given) | first.settings | untuned | first.given.changed()


def _controls(first: Change, machine: str | None) -> dict[str, ipywidgets.Widget]:
    """Those that every model has."""
    machines = [("this machine", ""), *((runtime.name, key) for key, runtime in MACHINES.items())]
    precisions = [("automatic", ""), *((each, each) for each in ("fp32", "bf16", "fp16"))]
    return {
        "machine": control(ipywidgets.Dropdown, "device", options=machines, value=machine_key(machine) or ""),
        "precision": control(ipywidgets.Dropdown, "precision", options=precisions, value=first["precision"] or ""),
        "optimizer": control(ipywidgets.Dropdown, "optimizer", options=list(OPTIMIZERS), value=first["optimizer"]),
        "batch_size": _slider("batch", _POWERS[:9], first["batch_size"]),
        "micro_batch": _slider("micro-batch", _POWERS[:9], first["micro_batch"]),
        "step_in_backward": control(ipywidgets.Checkbox, "step in backward", value=first["step_in_backward"]),
    }


def _slider(label: str, values: list[int], first: int) -> ipywidgets.Widget:
    return control(ipywidgets.SelectionSlider, label, options=sorted({*values, first}), value=first)


def _prices(chosen: Plan) -> str:
    """The time of a step, and a table of what each saving costs."""
    rows = [("saving, against not using it", "memory", "time")]
    for name, price in chosen.prices().items():
        time = "" if price.time is None else f"{round(100 * price.time):+d}%".replace("-", "−")
        rows.append((name, f"{'−' if price.bytes < 0 else '+'}{fine_size(abs(price.bytes))}", time))
    number = '<td style="text-align:right;padding-left:18px;white-space:nowrap">'
    cells = "".join(
        f"<tr><td>{html_text(name)}</td>{number}{saved}</td>{number}{time}</td></tr>" for name, saved, time in rows
    )
    table = f'<table style="font-size:.92em;margin-top:4px">{cells}</table>' if rows[1:] else ""
    return f'<div style="line-height:1.5"><b>Time:</b> {html_text(chosen.timing())}{table}</div>'


def _curve(chosen: TextPlan) -> Chart:
    longest = min(chosen.work.config.n_positions, max(_USUAL_WINDOW, chosen.work.width))
    contexts = [max(1, longest * eighths // 8) for eighths in range(9)]
    ours, naive = ([each.peak_at(context) for context in contexts] for each in (chosen, chosen.naive()))
    top = max(min(naive[-1], 2.5 * chosen.limit), ours[-1], 1.1 * chosen.limit)
    name, unit = unit_for(top)
    chart = Chart("context (tokens)", f"peak memory ({name})", limit=chosen.limit / unit, top=top / unit)
    for label, colour, peaks in (("these settings", FIRST, ours), ("naive recipe", SECOND, naive)):
        chart.lines.append(Series(label, colour, contexts, [peak / unit for peak in peaks]))
    chart.cursor = chosen.settings["context"]
    return chart


def _small(text: str) -> str:
    return f'<div style="opacity:.75;line-height:1.4">{html_text(text)}</div>'
