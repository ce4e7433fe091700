"""A conversation with a model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import ipywidgets

from ..display import html_text, note_html
from ..generation.chat import Conversation
from ..generation.sampling import Sampling
from .message_box import MessageBox
from .pieces import Panel, Writer, busy, language_model, streamed

_SHOWN_TURNS = 200
_NOT_FOR_SAMPLING = ("device", "thinking", "tools", "history")
_BUBBLE = "max-width:80%;margin:3px 0;padding:6px 10px;border-radius:10px;overflow-wrap:anywhere;white-space:pre-wrap"
_USER_BUBBLE = f"align-self:flex-end;background:#8c6bd644;{_BUBBLE}"
_MODEL_BUBBLE = f"align-self:flex-start;background:#8882;{_BUBBLE}"


def chat(model: object, *, persona: str | Sequence[str] | None = None, best_of: int = 1, **options: Any) -> Panel:
    """Talk with a model or a run. The options are those of `model.chat`; the conversation is the widget's own."""
    for_sampling = {name: value for name, value in options.items() if name not in _NOT_FOR_SAMPLING}
    Sampling.of(for_sampling)  # to refuse a bad option now
    options = {"best_of": best_of, "precision": "fp16", **options}
    return ChatPanel(language_model(model), Conversation(persona), options)


class ChatPanel(Panel):
    label = "chat"

    def __init__(self, model: Writer, conversation: Conversation, options: dict[str, Any]) -> None:
        self._model = model
        self._options = options
        self.conversation = conversation
        self.bubbles = ipywidgets.HTML()
        self.messages = ipywidgets.HTML()
        self.message = MessageBox(self._reply_to, layout=ipywidgets.Layout(flex="1 1 auto"))
        self.reset_button = ipywidgets.Button(description="Reset", layout={"width": "80px"})
        row = ipywidgets.HBox([self.message, self.reset_button])
        super().__init__([self.bubbles, self.messages, row], layout=ipywidgets.Layout(max_width="640px"))
        self.reset_button.on_click(self._reset)
        self._show()

    def _show(self, *pending: str) -> None:
        """Draw the conversation, and after it any turns that are not part of it yet."""
        bubbles = ""
        for index, turn in enumerate([*self.conversation.turns[-_SHOWN_TURNS:], *pending]):
            style = _MODEL_BUBBLE if index % 2 else _USER_BUBBLE
            bubbles += f'<div dir="auto" style="{style}">{html_text(turn or "…")}</div>'
        about = html_text(" ".join(self.conversation.persona))
        # A reversed column stays scrolled to its end, with no script.
        self.bubbles.value = (
            f'<b>{html_text(self._model.name)}</b> <span style="opacity:.7">{about}</span>'
            '<div style="display:flex;flex-direction:column-reverse;height:260px;overflow-y:auto;padding:6px 10px;'
            'line-height:1.4;border:1px solid #8886;border-radius:8px">'
            f'<div style="display:flex;flex-direction:column">{bubbles}</div></div>'
        )

    def _reply_to(self, messages: list[str]) -> None:
        """Answer each message in turn. If that fails or is stopped, show those that have no answer."""
        waiting = list(messages)
        with busy(self.reset_button, self.messages):
            while waiting:
                self._show_waiting(waiting, "")
                pieces = self._model.stream_reply(self.conversation, waiting[0], **self._options)
                streamed(pieces, partial(self._show_waiting, waiting))
                del waiting[0]
        self.messages.value += "".join(note_html(f"Not answered: {each}") for each in waiting)
        self._show()

    def _show_waiting(self, waiting: list[str], reply: str) -> None:
        """Draw the first waiting message with its reply so far, and the others with none."""
        self._show(waiting[0], reply, *(turn for message in waiting[1:] for turn in (message, "")))

    def _reset(self, _button: object) -> None:
        self.conversation.reset()
        self.messages.value = ""
        self._show()
