"""What one or several models make of a text: surprise, the next token, attention, and each layer's guess."""

from collections.abc import Callable
from functools import partial

import ipywidgets
import torch

from ..display import html_text
from ..errors import Error
from ..generation.inside import Inspection
from ..generation.sampling import Sampling
from . import shading
from .pieces import Panel, Writer, busy, column, control, language_model, wrapping_row

_CANDIDATES = 10


def inspector(*models: object, text: str = "") -> Panel:
    """Look inside models or runs, side by side, such as inspector(base, run, text="Once upon a")."""
    if not models:
        raise Error("The inspector needs one or more models or runs. Pass gpt2nb.load(name).")
    if not isinstance(text, str):
        raise Error(f"text must be one string, not {type(text).__name__}.")
    return InspectorPanel([language_model(each) for each in models], text)


class InspectorPanel(Panel):
    label = "inspector"

    def __init__(self, models: list[Writer], text: str) -> None:
        layout = ipywidgets.Layout(flex="1 1 300px")
        self.text = ipywidgets.Textarea(text, placeholder="Any text", rows=2, continuous_update=False, layout=layout)
        self.button, self.messages = ipywidgets.Button(description="Inspect", button_style="primary"), ipywidgets.HTML()
        self.columns = [_Column(model, self._write_on) for model in models]
        self._inspected: str | None = None
        Whole, Real = ipywidgets.IntSlider, ipywidgets.FloatSlider
        self.sampling = {
            "temperature": control(Real, "temperature", value=1, max=2, step=0.05),
            "top_k": control(Whole, "top-k (0: all)", value=0, max=100),
            "top_p": control(Real, "top-p", value=1, min=0.05, max=1, step=0.05),
        }
        self.layer, self.head = control(Whole, "layer", max=0), control(Whole, "head", max=0)
        self.sliders = {**self.sampling, "layer": self.layer, "head": self.head}
        super().__init__(
            [
                wrapping_row(self.text, self.button),
                self.messages,
                _heading("Surprise", "The stronger the shade and the line, the less the token was expected."),
                wrapping_row(*(each.surprise for each in self.columns)),
                _heading("The next token", "Click one to write on."),
                wrapping_row(*self.sampling.values()),
                wrapping_row(*(each.next_token for each in self.columns)),
                _heading("Attention", "What percentage each row's token takes from each column's."),
                wrapping_row(self.layer, self.head),
                wrapping_row(*(each.attention for each in self.columns)),
                _heading("Each layer's best guess", "Were it the last layer. The stronger the shade, the surer."),
                wrapping_row(*(each.guesses for each in self.columns)),
            ]
        )
        self.text.observe(self._text_changed, "value")
        self.button.on_click(self._text_changed)
        for slider in self.sampling.values():
            slider.observe(self._show_chances, "value")
        for slider in (self.layer, self.head):
            slider.observe(self._show_attention, "value")
        self._inspect(text)

    def _text_changed(self, _change: object) -> None:
        if self.text.value != self._inspected:
            self._inspect(self.text.value)

    def _write_on(self, picked: "_Column", token: int) -> None:
        """The model that was picked from goes on from its ids, since the token may be only part of a character."""
        ids = [*picked.ids, token]
        text = picked.model.tokenizer.decode(ids)
        self._inspect(text, {picked: ids})
        self.text.value = text

    def _inspect(self, text: str, known: "dict[_Column, list[int]] | None" = None) -> None:
        with busy(self.button, self.messages):
            for each in self.columns:
                each.read((known or {}).get(each) or each.model.tokenizer.encode(text))
            self._inspected = text
            shapes = [each.found.attention.shape for each in self.columns if each.found]
            self.layer.max = max(shape[0] for shape in shapes) - 1
            self.head.max = max(shape[1] for shape in shapes) - 1
            self._show_chances()
            self._show_attention()

    def _show_chances(self, _change: object = None) -> None:
        sampling = Sampling.of({name: slider.value for name, slider in self.sampling.items()})
        for each in self.columns:
            each.show_chances(sampling)

    def _show_attention(self, _change: object = None) -> None:
        for each in self.columns:
            each.show_attention(self.layer.value, self.head.value)


class _Column:
    """One model's part of each section."""

    def __init__(self, model: Writer, write_on: Callable[["_Column", int], None]) -> None:
        self.model, self._write_on = model, write_on
        self.ids: list[int] = []
        self.found: Inspection | None = None
        self._candidates: list[int] = []
        self._name = f"<div><b>{html_text(model.name)}</b></div>"
        self.surprise, self.attention, self.guesses = (ipywidgets.HTML(layout=column()) for _ in range(3))
        size = ipywidgets.Layout(width="130px", height=f"{shading.ROW_HEIGHT - 2}px", margin="1px", padding="0")
        size.display, size.align_items, size.justify_content = "flex", "center", "center"
        self.buttons = [ipywidgets.Button(layout=size) for _ in range(_CANDIDATES)]
        self.bars = ipywidgets.HTML(layout=ipywidgets.Layout(flex="1 1 0", margin="0 6px"))
        choices = ipywidgets.HBox([ipywidgets.VBox(self.buttons), self.bars])
        self.next_token = ipywidgets.VBox([ipywidgets.HTML(self._name), choices], layout=column())
        for rank, button in enumerate(self.buttons):
            button.on_click(partial(self._pick, rank))

    def read(self, ids: list[int]) -> None:
        """The only place where the model runs."""
        tokenizer = self.model.tokenizer
        self.ids, self.found = ids, (found := self.model.inspect(ids or [tokenizer.start_id]))
        self._candidates = found.logits.topk(min(_CANDIDATES, len(found.logits))).indices.tolist()
        self.surprise.value = self._name + shading.surprise_text(found.pieces, found.losses)
        self.guesses.value = self._name + shading.guess_table(found.pieces, found.guesses)
        for button, token in zip(self.buttons, self._candidates):
            button.description = shading.label(tokenizer.continuation([token]))

    def show_chances(self, sampling: Sampling) -> None:
        if found := self.found:
            tokens, chances = sampling.distribution(found.logits, found.ids, 0, self.model.tokenizer.end_ids)
            by_token = torch.zeros(len(found.logits)).index_put((tokens,), chances)
            self.bars.value = shading.bars(by_token[self._candidates].tolist())

    def show_attention(self, layer: int, head: int) -> None:
        if found := self.found:
            layers, heads = found.attention.shape[:2]
            if layer < layers and head < heads:
                self.attention.value = self._name + shading.attention_grid(found.pieces, found.attention[layer, head])
            else:
                self.attention.value = f"{self._name}Its last layer is {layers - 1}, and its last head {heads - 1}."

    def _pick(self, rank: int, _button: object) -> None:
        if rank < len(self._candidates):
            self._write_on(self, self._candidates[rank])


def _heading(title: str, hint: str) -> ipywidgets.HTML:
    style = "border-top:1px solid #8886;margin-top:6px;max-width:980px"
    return ipywidgets.HTML(f'<div style="{style}"><b>{title}.</b> <span style="opacity:.7">{hint}</span></div>')
