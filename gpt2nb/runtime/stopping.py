"""Turning an interrupt, or a scheduler's SIGTERM, into a request to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stopping_gently(stop: threading.Event, can_save: Callable[[], bool]) -> Iterator[None]:
    """Set `stop` at the first interrupt or SIGTERM, and let the signal take its usual course when the block has ended.

    A second interrupt, or one that comes before there is anything to save, ends the work at once.
    """
    if threading.current_thread() is not threading.main_thread():  # only that thread can handle signals
        yield
        return
    interrupted = threading.Event()
    terminated = threading.Event()

    def interrupt(*_: object) -> None:
        interrupted.set()
        if stop.is_set() or not can_save():
            raise KeyboardInterrupt
        stop.set()

    def terminate(*_: object) -> None:
        terminated.set()
        stop.set()

    old_interrupt = signal.signal(signal.SIGINT, interrupt)
    old_terminate = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:  # None stands for a handler that was not installed from Python
        signal.signal(signal.SIGINT, signal.default_int_handler if old_interrupt is None else old_interrupt)
        signal.signal(signal.SIGTERM, signal.SIG_DFL if old_terminate is None else old_terminate)
        if terminated.is_set():
            signal.raise_signal(signal.SIGTERM)
    if interrupted.is_set():
        raise KeyboardInterrupt
