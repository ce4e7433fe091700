"""A prompt, sampling controls, and what one or several models make of them."""

import random
from functools import partial
from typing import Any

import ipywidgets
from ipywidgets import FloatSlider, IntSlider

from ..data.corpus import read
from ..data.loading import Data
from ..display import html_text
from ..generation.sampling import Sampling
from .pieces import Panel, Writer, busy, column, control, language_model, streamed, text_box, wrapping_row


def playground(model: object, *others: object, prompt: str = "", data: Any = None) -> Panel:
    """Stream text from models or runs, side by side, such as playground(base, run).

    What they copy from `data` is marked. A model fresh from `finetune` knows its own data.
    """
    models = [language_model(each) for each in (model, *others)]
    if data is not None and not isinstance(data, Data):
        data = read(data)
    return PlaygroundPanel(models, prompt, data)


class PlaygroundPanel(Panel):
    label = "playground"

    def __init__(self, models: list[Writer], prompt: str, data: Data | None) -> None:
        self._models = models
        self._data = data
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

    def _show(self, index: int, text: str, data: Data | None = None) -> None:
        """Show one model's text, and mark what it copied from `data`."""
        prompt = self.prompt.value
        if not prompt and not text:
            prompt = " "  # so that an empty box keeps its height
        copying = None if data is None else data.copied(text)
        box = text_box(text, prompt, copying)
        self.outputs[index].value = f"<b>{html_text(self._models[index].name)}</b>{box}"

    def _write(self, _button: object) -> None:
        options = {name: each.value for name, each in self.controls.items()}
        options["seed"] = abs(self.seed.value) or random.SystemRandom().randrange(2**31)  # the same for each model
        with busy(self.write, self.messages):
            self._clear()
            for index, model in enumerate(self._models):
                pieces = model.stream(self.prompt.value, precision="fp16", **options)
                text = streamed(pieces, partial(self._show, index))
                self._show(index, text, model.trained_on if self._data is None else self._data)
