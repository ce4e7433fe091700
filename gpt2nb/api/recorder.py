"""Receiving a run's events in the caller: they go to the run's folder, the dashboard and the user's callback."""

import threading
from collections.abc import Callable

from ..errors import Error, notice
from ..events import Event
from ..runs.folder import RunFolder
from ..widgets.view import View

OnEvent = Callable[[Event], object]


class EventRecorder:
    def __init__(self, on_event: OnEvent | None) -> None:
        if on_event is not None and not callable(on_event):
            raise Error(f"on_event must be a function that takes an event, not {type(on_event).__name__}.")
        self.events: list[Event] = []
        self.started = threading.Event()
        """Set once the workers have sent an event, and so can save if they are stopped."""
        self.stop = threading.Event()
        """Set to ask the workers to save and end."""
        self._on_event = on_event
        self._callback_error: BaseException | None = None

    def record(self, folder: RunFolder, attempt: str, view: View, event: Event) -> None:
        """Store and show one event. `attempt` is this call's claim on the folder."""
        self.started.set()
        self.events.append(event)
        if folder.is_held_by(attempt):
            folder.append_history(self.events)
        view.add(event)
        if event.kind == "notice":
            notice(event.text or "")
        self._call_back(event)

    def idle(self, view: View) -> None:
        """Keep the view alive while no event comes."""
        if self.stop.is_set() and not view.stopping:
            view.say_stopping()
        view.tick()

    def raise_callback_error(self) -> None:
        """Raise what the user's callback raised, unless that was only its request to stop."""
        if self._callback_error and not isinstance(self._callback_error, KeyboardInterrupt):
            raise self._callback_error

    def _call_back(self, event: Event) -> None:
        if self._on_event is None or self._callback_error is not None:
            return
        try:
            self._on_event(event)
        except BaseException as error:  # the work so far is saved before it is raised
            self._callback_error = error
            self.stop.set()
