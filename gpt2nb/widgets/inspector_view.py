"""What one or several models make of a text: surprise, the next token, attention, and each layer's guess."""

from collections.abc import Callable, Sequence
from functools import partial

import ipywidgets
import torch
from ipywidgets import FloatSlider, IntSlider

from ..display import html_text
from ..errors import Error, stoppable
from ..generation.inside import Inspection, piece_after
from ..generation.sampling import Sampling
from ..tokenizer import CUT
from . import shading
from .pieces import Panel, Writer, busy, column, control, headings, language_model, table_column, wrapping_row

_CANDIDATES = 10


@stoppable()
def inspector(*models: object, text: str = "") -> Panel:
    """Look inside models or runs, side by side, such as inspector(base, run, text="Once upon a")."""
    if not models:
        raise Error("The inspector needs one or more models or runs. Pass gpt2nb.load(name).")
    if not isinstance(text, str):
        raise Error(f"text must be one string, not {type(text).__name__}.")
    return InspectorPanel([language_model(each) for each in models], headings(models), text)


class InspectorPanel(Panel):
    label = "inspector"

    def __init__(self, models: list[Writer], names: list[str], text: str) -> None:
        layout = ipywidgets.Layout(flex="1 1 300px")
        self.text = ipywidgets.Textarea(text, placeholder="Any text", rows=2, continuous_update=False, layout=layout)
        self.button = ipywidgets.Button(description="Inspect", button_style="primary")
        self.messages = ipywidgets.HTML()
        self.columns = [_ModelColumn(model, name, self._write_on) for model, name in zip(models, names)]
        self._inspected: str | None = None
        self.sampling = {
            "temperature": control(FloatSlider, "temperature", value=1, max=2, step=0.05),
            "top_k": control(IntSlider, "top-k (0: all)", value=0, max=100),
            "top_p": control(FloatSlider, "top-p", value=1, min=0.05, max=1, step=0.05),
        }
        self.layer = control(IntSlider, "layer", max=0)
        self.head = control(IntSlider, "head", max=0)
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
            slider.observe(self._show_probabilities, "value")
        for slider in (self.layer, self.head):
            slider.observe(self._show_attention, "value")
        self._inspect(text)

    def _text_changed(self, _change: object) -> None:
        if self.text.value != self._inspected:
            self._inspect(self.text.value)

    def _write_on(self, picked: "_ModelColumn", token: int) -> None:
        """Add a token to the text. Its own model reads on from ids, since a token may be part of a character."""
        ids = [*picked.ids, token]
        text = picked.model.tokenizer.decode(ids)
        self._inspect(text.rstrip(CUT), picked, ids)  # without half a character
        self.text.value = text.rstrip(CUT)

    def _inspect(self, text: str, picked: "_ModelColumn | None" = None, picked_ids: Sequence[int] = ()) -> None:
        with busy(self.button, self.messages):
            for view in self.columns:
                ids = list(picked_ids) if view is picked else view.model.tokenizer.encode(text)
                view.read(ids)
            self._inspected = text
            shapes = [each.found.attention.shape for each in self.columns if each.found]  # (layers, heads, ...)
            self.layer.max = max(shape[0] for shape in shapes) - 1
            self.head.max = max(shape[1] for shape in shapes) - 1
            self._show_probabilities()
            self._show_attention()

    def _show_probabilities(self, _change: object = None) -> None:
        sampling = Sampling.of({name: slider.value for name, slider in self.sampling.items()})
        for view in self.columns:
            view.show_probabilities(sampling)

    def _show_attention(self, _change: object = None) -> None:
        for view in self.columns:
            view.show_attention(self.layer.value, self.head.value)


class _ModelColumn:
    """One model's part of each section."""

    def __init__(self, model: Writer, name: str, write_on: Callable[["_ModelColumn", int], None]) -> None:
        self.model = model
        self._write_on = write_on
        self.ids: list[int] = []
        self.found: Inspection | None = None
        self._candidates: list[int] = []
        self._name = f"<div><b>{html_text(name)}</b></div>"
        self.surprise = ipywidgets.HTML(layout=column())
        self.attention = ipywidgets.HTML(layout=table_column())
        self.guesses = ipywidgets.HTML(layout=table_column())
        size = ipywidgets.Layout(width="130px", height=f"{shading.ROW_HEIGHT - 2}px", margin="1px", padding="0")
        size.display = "flex"
        size.align_items = size.justify_content = "center"
        self.buttons = [ipywidgets.Button(layout=size) for _ in range(_CANDIDATES)]
        self.bars = ipywidgets.HTML(layout=ipywidgets.Layout(flex="1 1 0", margin="0 6px"))
        choices = ipywidgets.HBox([ipywidgets.VBox(self.buttons), self.bars])
        self.next_token = ipywidgets.VBox([ipywidgets.HTML(self._name), choices], layout=column())
        for rank, button in enumerate(self.buttons):
            button.on_click(partial(self._pick, rank))

    def read(self, ids: list[int]) -> None:
        """Run the model on the tokens. Sliders only redraw what this finds."""
        tokenizer = self.model.tokenizer
        found = self.model.inspect(ids or [tokenizer.start_id])
        self.ids = ids
        self.found = found
        self._candidates = found.logits.topk(min(_CANDIDATES, len(found.logits))).indices.tolist()
        self.surprise.value = self._name + _what_is_left_out(found) + shading.surprise_text(found.pieces, found.losses)
        self.guesses.value = self._name + shading.guess_table(found.pieces, found.guesses)
        for button, token in zip(self.buttons, self._candidates):
            piece = piece_after(tokenizer, found.ids, token)
            is_part = not piece.strip() and CUT in tokenizer.continuation([token])
            button.description = f"… (token {token})" if is_part else shading.label(piece)

    def show_probabilities(self, sampling: Sampling) -> None:
        found = self.found
        if found is None:
            return
        tokens, probabilities = sampling.distribution(found.logits, found.ids, 0, self.model.tokenizer.end_ids)
        by_token = torch.zeros(len(found.logits)).index_put((tokens,), probabilities)
        self.bars.value = shading.bars(by_token[self._candidates].tolist())

    def show_attention(self, layer: int, head: int) -> None:
        found = self.found
        if found is None:
            return
        layers, heads = found.attention.shape[:2]
        if layer < layers and head < heads:
            self.attention.value = self._name + shading.attention_grid(found.pieces, found.attention[layer, head])
        else:
            self.attention.value = f"{self._name}Its last layer is {layers - 1}, and its last head {heads - 1}."

    def _pick(self, rank: int, _button: object) -> None:
        if rank < len(self._candidates):
            self._write_on(self, self._candidates[rank])


def _what_is_left_out(found: Inspection) -> str:
    """Return a caption for a text that is too long to inspect whole."""
    shown = f"the last {len(found.ids):,} of {found.length:,} tokens"
    if found.is_read_further_back:
        return shading.caption(f"Only {shown} are inspected. For the next token, the model reads further back.")
    if len(found.ids) < found.length:
        return shading.caption(f"Only {shown} were read, as in generate.")
    return ""


def _heading(title: str, hint: str) -> ipywidgets.HTML:
    style = "border-top:1px solid #8886;margin-top:6px;max-width:980px"
    return ipywidgets.HTML(f'<div style="{style}"><b>{title}.</b> <span style="opacity:.7">{hint}</span></div>')
