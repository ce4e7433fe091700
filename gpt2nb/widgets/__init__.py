"""Interactive views. They use core widgets only, and draw from the cell's own thread, as Colab requires."""

import importlib
from typing import TYPE_CHECKING, Any

from ..errors import stoppable

if TYPE_CHECKING:
    from .chat_view import chat
    from .compare_view import compare
    from .inspector_view import inspector
    from .planner_view import planner
    from .playground_view import playground
    from .profiler_view import profiler

__all__ = ["chat", "compare", "inspector", "planner", "playground", "profiler"]


def __getattr__(name: str) -> Any:
    """Import a view on first use, so that a run in a terminal loads neither ipywidgets nor matplotlib."""
    if name not in __all__:
        raise AttributeError(f"module 'gpt2nb.widgets' has no attribute {name!r}")
    with stoppable():
        return getattr(importlib.import_module(f".{name}_view", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
