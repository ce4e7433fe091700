"""A line of text that is sent whole on Enter, however slow the connection."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import ipywidgets

_SECONDS_TO_WAIT_FOR_TEXT = 10.0
_SECONDS_TO_WAIT_FOR_CORRECTION = 0.5


class MessageBox(ipywidgets.Text):
    """A text box that calls `send(text, replaces)` on Enter.

    A browser reports Enter at once, but holds typed text back until the kernel has answered the last of it. So this box
    gets its text in one piece, which comes right after Enter, or when the box loses focus. If Enter finds a draft from
    such a time, the draft is sent. Should newer text then follow, that is sent with `replaces=True`.
    """

    value: str

    def __init__(self, send: Callable[[str, bool], None], **options: Any) -> None:
        super().__init__(continuous_update=False, **options)
        self._send_text = send
        self._expect_text(seconds=0)
        with warnings.catch_warnings():  # its stated successor would also send when the box loses focus
            warnings.simplefilter("ignore", DeprecationWarning)
            self.on_submit(self._entered)

    def submit(self, _widget: object = None) -> bool:
        """Send the text and return True. If there is none, wait for text that may be on its way."""
        sent = self._send_if_any(replaces=False)
        self._expect_text(0 if sent else _SECONDS_TO_WAIT_FOR_TEXT)
        return sent

    def set_state(self, sync_data: dict[str, Any]) -> None:
        """Take what the browser sent. ipywidgets calls this."""
        super().set_state(sync_data)
        if "value" in sync_data and time.monotonic() < self._expected_until:
            replaces = self._replaces
            self._expect_text(seconds=0)
            self._send_if_any(replaces)

    def _entered(self, _widget: object) -> None:
        if self.submit():
            self._expect_text(_SECONDS_TO_WAIT_FOR_CORRECTION, replaces=True)

    def _expect_text(self, seconds: float, replaces: bool = False) -> None:
        """Arrange to send any text that comes within so many seconds."""
        self._expected_until = time.monotonic() + seconds
        self._replaces = replaces

    def _send_if_any(self, replaces: bool) -> bool:
        text = self.value.strip()
        if text:
            self.value = ""
            self._send_text(text, replaces)
        return bool(text)
