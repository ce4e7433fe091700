"""Will it fit? Controls over `plan` and `profile`."""

from typing import Any

import ipywidgets

from ..display import html_text
from ..errors import Error
from ..memory.machines import MACHINES, machine_key
from ..memory.parts import bars
from ..memory.planner import Plan, describe, plan
from ..memory.profiler import measure
from ..model.config import PUBLISHED
from ..settings import PLANNED, Settings, as_arguments
from .charts import FIRST, SECOND, Chart, Series, unit_for
from .pieces import Panel, busy, column, control, problem, wrapping_row
from .svg import svg


def planner(model: object = "gpt2", *, machine: str | None = None, **settings: Any) -> Panel:
    """Try settings against a machine's memory. The arguments are `plan`'s, and give the controls their first values."""
    return PlannerPanel(model, machine, settings)


class PlannerPanel(Panel):
    """`plan` is the forecast for the controls as they stand."""

    label = "planner"

    def __init__(self, model: object, machine: str | None, settings: dict[str, Any]) -> None:
        name, config = describe(model)
        asked = Settings.of({"context": config.n_positions, **settings})
        self.plan = plan(model, machine=machine, **asked.changed())
        untuned = {"micro_batch": self.plan.settings["batch_size"], "recompute": 0, "precision": None}
        first = vars(asked) | self.plan.settings | untuned | asked.changed()
        name = model if isinstance(model, str) else name
        self._models = {each: each for each in PUBLISHED} | {name: model}
        machines = {"this machine": ""} | {runtime.name: key for key, runtime in MACHINES.items()}
        powers, Dropdown, Steps = [2**k for k in range(13)], ipywidgets.Dropdown, ipywidgets.SelectionSlider

        def among(setting: str, values: list[Any]) -> dict[str, Any]:
            return {"options": sorted({*values, first[setting]}), "value": first[setting]}

        precisions = [("automatic", ""), *((each, each) for each in ("fp32", "bf16", "fp16"))]
        ranks = [("off", ""), *((f"rank {rank}", rank) for rank in sorted({4, 8, 16, 64, first["lora"] or 8}))]
        contexts = [each for each in (32, 64, 128, 256, 384, 512, 768, 1024) if each <= config.n_positions]
        self.controls = {
            "model": control(Dropdown, "model", options=list(self._models), value=name),
            "machine": control(Dropdown, "device", options=list(machines.items()), value=machine_key(machine) or ""),
            "precision": control(Dropdown, "precision", options=precisions, value=first["precision"] or ""),
            "batch_size": control(Steps, "batch", **among("batch_size", powers[:9])),
            "context": control(Steps, "context", **among("context", contexts)),
            "optimizer": control(Dropdown, "optimizer", options=["adamw", "adafactor"], value=first["optimizer"]),
            "micro_batch": control(Steps, "micro-batch", **among("micro_batch", powers[:9])),
            "loss_chunk": control(Steps, "loss chunk", **among("loss_chunk", powers[5:])),
            "lora": control(Dropdown, "LoRA", options=ranks, value=first["lora"] or ""),
            "recompute": control(ipywidgets.IntSlider, "recompute", max=config.n_layer, value=first["recompute"]),
            "step_in_backward": control(ipywidgets.Checkbox, "step in backward", value=first["step_in_backward"]),
        }
        self._others = {name: value for name, value in asked.changed().items() if name not in self.controls}
        self.make_it_fit = ipywidgets.Button(description="Make it fit", button_style="primary")
        self.measure = ipywidgets.Button(description="Measure", tooltip="Run two real steps on this machine")
        self.verdict, self.messages, self.call = ipywidgets.HTML(), ipywidgets.HTML(), ipywidgets.HTML()
        self.bars, self.curve = ipywidgets.HTML(layout=column(400)), ipywidgets.HTML(layout=column(400))
        self._settling = False
        rows = [wrapping_row(*self.controls.values()), wrapping_row(self.make_it_fit, self.measure, self.verdict)]
        super().__init__([*rows, self.messages, wrapping_row(self.bars, self.curve), self.call])
        for each in self.controls.values():
            each.observe(self._redraw, "value")
        self.make_it_fit.on_click(self._make_it_fit)
        self.measure.on_click(self._measure)
        self._redraw()

    def _plan(self, **changes: Any) -> Plan:
        values: dict[str, Any] = {
            name: None if each.value == "" else each.value for name, each in self.controls.items()
        }
        if values["step_in_backward"]:  # which cannot accumulate
            values["micro_batch"] = None
        values |= self._others | changes
        return plan(self._models[values.pop("model")], **values)

    def _redraw(self, _change: object = None) -> None:
        if self._settling:
            return
        model = self._models[self.controls["model"].value]
        self.controls["recompute"].max = describe(model)[1].n_layer
        self.controls["micro_batch"].disabled = self.controls["step_in_backward"].value
        self.messages.value = ""
        try:
            self.plan = chosen = self._plan()
        except Error as error:
            self.verdict.value, self.messages.value = "", problem(error)
            self.bars.value = self.curve.value = self.call.value = ""
            return
        self.verdict.value = f'<b style="margin-left:8px">{"✓" if chosen.fits else "✗"} {chosen.verdict()}</b>'
        self._rows = {"these settings": chosen.parts, "naive recipe": chosen.naive().parts}
        self.bars.value = bars(self._rows, chosen.limit) + _small(chosen.work.backend.forecast_caveat)
        self.curve.value = svg(_curve(chosen), 480, 220)
        named = repr(model) if isinstance(model, str) else "model"
        call = f"run = gpt2nb.finetune({named}, data, {as_arguments(chosen.settings)})"
        style = "white-space:pre-wrap;user-select:all;line-height:1.4;padding:8px;max-width:960px;background:#8882"
        self.call.value = f'<pre style="{style};word-break:normal">{html_text(call)}</pre>'

    def _make_it_fit(self, _button: object) -> None:
        with busy(self.make_it_fit, self.messages):
            best, change = self._plan(**dict.fromkeys(PLANNED)), dict[str, Any]()
            if not best.fits:
                offered = (each for each in best.alternatives if each.keys() <= self.controls.keys())
                if not (change := next(offered, {})):
                    best.require_fit()
                best = best.changed(change)
            self._set({name: value for name, value in best.settings.items() if name in PLANNED} | change)
            if change:
                self.messages.value = _small(f"That took {as_arguments(change)}, which changes what is learned.")

    def _set(self, values: dict[str, Any]) -> None:
        self._settling = True
        try:
            for name, value in values.items():
                widget = self.controls[name]
                if isinstance(widget, ipywidgets.SelectionSlider) and value not in widget.options:
                    widget.options = sorted({*widget.options, value})
                widget.value = value
        finally:
            self._settling = False
        self._redraw()

    def _measure(self, _button: object) -> None:
        with busy(self.measure, self.messages):
            # Another machine's precision may be one that this one can only emulate, very slowly.
            elsewhere = self.controls["machine"].value
            here = self._plan(machine=None, precision=None) if elsewhere else self._plan()
            self.messages.value = "Running two steps in a worker…"
            found = measure(here)
            tensors = found.parts | {"runtime": max(0, found.device_peak - found.peak)}
            rows = {"forecast for this machine": here.parts} if elsewhere else {}
            rows = {"these settings": self.plan.parts, **rows, "measured on this machine": tensors} | self._rows
            self.messages.value, self.bars.value = "", bars(rows, self.plan.limit) + _small(" ".join(found.notes))


def _curve(chosen: Plan) -> Chart:
    contexts = [max(1, chosen.work.config.n_positions * eighths // 8) for eighths in range(9)]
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
