"""A line of text that is sent whole on Enter, however slow the connection.

The browser owns the box, and the kernel never writes to it. ipywidgets' own text box cannot do that: only the kernel
can clear it, which races with the typing, and the browser drops all but the latest change while the kernel is busy.
So the box is a plain input. Sending adds a line to a hidden text area, and the latest state of that has every line.

A busy kernel hears of a message only later. Until it gives a receipt, the browser itself shows the message as waiting.
"""

import json
from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets
from traitlets import Unicode

BUBBLE = "max-width:80%;margin:3px 0;padding:6px 10px;border-radius:10px;overflow-wrap:anywhere;white-space:pre-wrap"

VIEW_CLASS = "gpt2nb-chat"
"""The class of the widget that holds both a `MessageBox` and its `waiting`."""

_CLASS = "gpt2nb-message"
_WAITING_BUBBLE = f"{BUBBLE};width:fit-content;margin-left:auto;border:1px dashed #8c6bd6;opacity:.7"
_SEND = f"""
const box = this.closest('.{_CLASS}'), input = box.querySelector('input'), log = box.querySelector('textarea');
if (input.value.trim()) {{
  const key = Date.now() + '-' + Math.random();
  const bubble = document.createElement('div');
  bubble.textContent = input.value;
  bubble.dir = 'auto';
  bubble.title = 'Waiting to be sent';
  bubble.style.cssText = '{_WAITING_BUBBLE}';
  box.closest('.{VIEW_CLASS}').querySelector('[data-waiting]').append(bubble);
  new MutationObserver((_, observer) => {{
    if (box.querySelector('[data-received~="' + key + '"]')) {{
      bubble.remove();
      observer.disconnect();
    }}
  }}).observe(box, {{childList: true, subtree: true}});
  log.value += JSON.stringify([key, input.value]) + '\\n';
  log.dispatchEvent(new Event('change', {{bubbles: true}}));
  input.value = '';
}}
input.focus();
"""
# Enter also confirms a word in an input method, as for Japanese. The notebook must take no key for a shortcut.
_ON_KEY = (
    f"event.stopPropagation(); if (event.key === 'Enter' && !event.isComposing && event.keyCode !== 229) {{{_SEND}}}"
)
_INPUT_STYLE = (
    "flex:1 1 auto;min-width:0;height:28px;box-sizing:border-box;padding:0 8px;font:inherit;color:inherit;"
    "background:none;border:1px solid #888a;border-radius:4px"
)
_FORM = (
    f'<div style="display:flex;gap:4px"><input aria-label="Message" placeholder="Say something" style="{_INPUT_STYLE}" '
    f'onkeydown="{escape(_ON_KEY)}">'
    f'<button class="jupyter-button mod-primary" style="width:80px" onclick="{escape(_SEND)}">Send</button></div>'
)


class _Log(ipywidgets.Textarea):
    value = Unicode().tag(sync=True, echo_update=False)  # an echo of an older state would undo newer lines


class MessageBox(ipywidgets.VBox):
    """Calls `send(messages)` with what has been sent since its last call, in order.

    `waiting` is the widget in which the browser shows the messages that the kernel has yet to hear of.
    """

    def __init__(self, send: Callable[[list[str]], None], **options: Any) -> None:
        self._send_messages = send
        self._seen: set[str] = set()
        self.sent = _Log(layout={"display": "none"})
        self.waiting = ipywidgets.HTML('<div data-waiting style="line-height:1.4"></div>')
        self._receipts = ipywidgets.HTML(layout={"display": "none"})
        super().__init__([ipywidgets.HTML(_FORM), self.sent, self._receipts], **options)
        self.add_class(_CLASS)
        self.sent.observe(self._read_log, "value")

    def _read_log(self, _change: object) -> None:
        lines = dict(json.loads(line) for line in self.sent.value.split("\n") if line)
        new = [text.strip() for key, text in lines.items() if key not in self._seen]
        self._seen.update(lines)
        self._receipts.value = f'<span data-received="{escape(" ".join(lines))}"></span>'
        self._send_messages(new)
