"""A prompt, sampling controls, and what one or several models make of them."""

import random
from functools import partial
from typing import Any

import ipywidgets
from ipywidgets import FloatSlider, IntSlider

from ..data.copying import Copying
from ..data.corpus import read
from ..data.loading import Data
from ..display import html_text
from ..generation.sampling import Sampling
from .pieces import Panel, Writer, busy, column, control, headings, language_model, streamed, text_box, wrapping_row

_NOT_CHECKED = "Not checked for copied text. To check, pass the training data as data=."


def playground(model: object, *others: object, prompt: str = "", data: Any = None) -> Panel:
    """Stream text from models or runs, side by side, such as playground(base, run).

    What they copy from `data` is marked. A model fresh from `finetune` knows its own data, and others do not.
    """
    given = [model, *others]
    models = [language_model(each) for each in given]
    if data is not None and not isinstance(data, Data):
        data = read(data)
    return PlaygroundPanel(models, headings(given), prompt, data)


class PlaygroundPanel(Panel):
    label = "playground"

    def __init__(self, models: list[Writer], names: list[str], prompt: str, data: Data | None) -> None:
        self._models = models
        self._names = names
        self._data = data
        self._texts = [""] * len(models)
        layout = ipywidgets.Layout(width="auto", max_width="980px")
        self.prompt = ipywidgets.Textarea(prompt, placeholder="The start of a text, or nothing", rows=2, layout=layout)
        self.prompt.continuous_update = False  # or on a slow connection, a click overtakes the last keys
        usual = Sampling()
        self.controls = {
            "max_new_tokens": control(IntSlider, "new tokens", value=60, min=5, max=400, step=5),
            "temperature": control(FloatSlider, "temperature", value=usual.temperature, max=2, step=0.05),
            "top_k": control(IntSlider, "top-k", value=usual.top_k, max=200),
            "top_p": control(FloatSlider, "top-p", value=1, min=0.05, max=1, step=0.05),
            "repetition_penalty": control(FloatSlider, "repeat penalty", value=1, min=1, max=2, step=0.05),
        }
        self.seed = control(ipywidgets.IntText, "seed (0: any)", value=0)
        self.write = ipywidgets.Button(description="Write", button_style="primary")
        self.messages = ipywidgets.HTML()
        self.outputs = [ipywidgets.HTML(layout=column()) for _ in models]
        controls = wrapping_row(*self.controls.values(), self.seed)
        super().__init__([self.prompt, controls, self.write, self.messages, wrapping_row(*self.outputs)])
        self.write.on_click(self._write)
        self._clear()

    def _clear(self) -> None:
        for index in range(len(self._models)):
            self._show(index, "")

    def _show(self, index: int, text: str, copying: Copying | None = None, remark: str = "") -> None:
        """Show one model's text after the prompt."""
        self._texts[index] = text
        prompt = self.prompt.value
        if not prompt and not text:
            prompt = " "  # so that an empty box keeps its height
        box = text_box(text, prompt, copying, remark)
        self.outputs[index].value = f"<b>{html_text(self._names[index])}</b>{box}"

    def _mark_copies(self, index: int) -> None:
        """Mark what one model's text copies from the data, or say that there is no data to look in."""
        text = self._texts[index]
        data = self._models[index].trained_on if self._data is None else self._data
        if data is None:
            self._show(index, text, remark=_NOT_CHECKED)
        else:
            self._show(index, text, data.copied(text))

    def _write(self, _button: object) -> None:
        options = {name: each.value for name, each in self.controls.items()}
        options["seed"] = abs(self.seed.value) or random.SystemRandom().randrange(2**31)  # the same for each model
        with busy(self.write, self.messages):
            self._clear()
            for index, model in enumerate(self._models):
                pieces = model.stream(self.prompt.value, precision="fp16", **options)
                try:
                    streamed(pieces, partial(self._show, index))
                finally:  # a stopped text stays, so it is checked too
                    self._mark_copies(index)
