"""A conversation with a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ipywidgets

from ..display import html_text
from ..generation.chat import Conversation
from ..generation.sampling import Sampling
from .message_box import BUBBLE, VIEW_CLASS, MessageBox
from .pieces import Panel, Writer, busy, language_model, streamed

_SHOWN_EXCHANGES = 100
_NOT_FOR_SAMPLING = ("device", "thinking", "tools", "history")
_USER_BUBBLE = f"align-self:flex-end;background:#8c6bd644;{BUBBLE}"
_MODEL_BUBBLE = f"align-self:flex-start;background:#8882;{BUBBLE}"
_CUT_SHORT = "This reply was cut short."
_NOT_ANSWERED = "Not answered, and the model will not read this message."


def chat(model: object, *, persona: str | Sequence[str] | None = None, best_of: int = 1, **options: Any) -> Panel:
    """Talk with a model or a run. The options are those of `model.chat`; the conversation is the widget's own."""
    for_sampling = {name: value for name, value in options.items() if name not in _NOT_FOR_SAMPLING}
    Sampling.of(for_sampling)  # to refuse a bad option now
    options = {"best_of": best_of, "precision": "fp16", **options}
    return ChatPanel(language_model(model), Conversation(persona), options)


@dataclass
class _Exchange:
    """A message and its reply so far, as they are shown."""

    message: str
    reply: str = ""
    is_answered: bool = False
    remark: str = ""
    """Why the reply is missing or not whole."""

    def html(self) -> str:
        html = _bubble(self.message, _USER_BUBBLE)
        if self.reply or not self.remark:
            html += _bubble(self.reply or "…", _MODEL_BUBBLE)
        if self.remark:
            html += f'<div style="opacity:.7;font-size:.9em">{self.remark}</div>'
        return html


def _bubble(text: str, style: str) -> str:
    return f'<div dir="auto" style="{style}">{html_text(text)}</div>'


class ChatPanel(Panel):
    label = "chat"

    def __init__(self, model: Writer, conversation: Conversation, options: dict[str, Any]) -> None:
        self._model = model
        self._options = options
        self._exchanges: list[_Exchange] = []
        self.conversation = conversation
        about = html_text(" ".join(conversation.persona))
        heading = ipywidgets.HTML(f'<b>{html_text(model.name)}</b> <span style="opacity:.7">{about}</span>')
        self.bubbles = ipywidgets.HTML()
        self.messages = ipywidgets.HTML()
        self.message = MessageBox(self._reply_to, layout=ipywidgets.Layout(flex="1 1 auto"))
        self.reset_button = ipywidgets.Button(description="Reset", layout={"width": "80px"})
        row = ipywidgets.HBox([self.message, self.reset_button])
        window = _window(self.bubbles, self.message.waiting)
        super().__init__([heading, window, self.messages, row], layout=ipywidgets.Layout(max_width="640px"))
        self.add_class(VIEW_CLASS)
        self.reset_button.on_click(self._reset)

    def _show(self) -> None:
        html = "".join(exchange.html() for exchange in self._exchanges[-_SHOWN_EXCHANGES:])
        self.bubbles.value = f'<div style="display:flex;flex-direction:column;line-height:1.4">{html}</div>'

    def _reply_to(self, messages: list[str]) -> None:
        """Answer each message in turn. If that fails or is stopped, every message stays, with any reply so far."""
        new = [_Exchange(message) for message in messages]
        self._exchanges += new
        with busy(self.reset_button, self.messages):
            self._show()
            for exchange in new:
                pieces = self._model.stream_reply(self.conversation, exchange.message, **self._options)
                streamed(pieces, partial(self._show_reply, exchange))
                exchange.is_answered = True
        for exchange in new:
            if not exchange.is_answered:
                exchange.remark = _CUT_SHORT if exchange.reply else _NOT_ANSWERED
        self._keep_what_is_shown()
        self._show()

    def _show_reply(self, exchange: _Exchange, reply: str) -> None:
        exchange.reply = reply.rstrip()
        self._show()

    def _keep_what_is_shown(self) -> None:
        """Make the conversation of the exchanges that have a reply, so that the model also reads one that was cut."""
        kept = [exchange for exchange in self._exchanges if exchange.is_answered or exchange.reply]
        self.conversation.turns = [turn for exchange in kept for turn in (exchange.message, exchange.reply)]

    def _reset(self, _button: object) -> None:
        self.conversation.reset()
        self._exchanges = []
        self.messages.value = ""
        self._show()


def _window(*parts: ipywidgets.HTML) -> ipywidgets.Box:
    """Return a frame around the parts. A reversed column stays scrolled to its end, with no script."""
    content = ipywidgets.VBox(parts, layout=ipywidgets.Layout(flex="0 0 auto"))
    layout = ipywidgets.Layout(flex_flow="column-reverse", height="274px", overflow="auto", padding="6px 8px")
    layout.border = "1px solid #8886"
    return ipywidgets.Box([content], layout=layout)
