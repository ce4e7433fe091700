"""A line of text that is sent whole on Enter, however slow the connection."""

import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import ipywidgets

_WAIT_FOR_TEXT, _WAIT_FOR_CORRECTION = 10.0, 0.5  # seconds


class MessageBox(ipywidgets.Text):
    """A browser reports Enter at once, but holds typed text back until the kernel has answered the last of it.

    So this box gets its text in one piece, which comes right after Enter, or when the box loses focus. If Enter finds a
    draft from such a time, that is sent; should newer text then follow, it is sent with `replaces=True`.
    """

    value: str

    def __init__(self, send: Callable[[str, bool], None], **options: Any) -> None:
        super().__init__(continuous_update=False, **options)
        self._send_text, self._expected_until, self._replaces = send, -math.inf, False
        with warnings.catch_warnings():  # its stated successor would also send when the box loses focus
            warnings.simplefilter("ignore", DeprecationWarning)
            self.on_submit(self._entered)

    def submit(self, _widget: object = None) -> bool:
        """Send the text if there is some, and otherwise the one that may be on its way."""
        sent = self._send_now(replaces=False)
        self._expected_until, self._replaces = -math.inf if sent else time.monotonic() + _WAIT_FOR_TEXT, False
        return sent

    def set_state(self, sync_data: dict[str, Any]) -> None:
        """ipywidgets calls this with what the browser sent."""
        super().set_state(sync_data)
        if "value" in sync_data and time.monotonic() < self._expected_until:
            self._expected_until = -math.inf
            self._send_now(self._replaces)

    def _entered(self, _widget: object) -> None:
        if self.submit():
            self._expected_until, self._replaces = time.monotonic() + _WAIT_FOR_CORRECTION, True

    def _send_now(self, replaces: bool) -> bool:
        if text := self.value.strip():
            self.value = ""
            self._send_text(text, replaces)
        return bool(text)
