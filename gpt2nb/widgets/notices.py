"""Showing gpt2nb's notices as notes in a notebook, where a warning is red and begins with the path of a file."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from ..display import note_html
from ..errors import Notice


def show_notices_as_notes() -> None:
    """Change only how a `Notice` looks. It stays a warning, which the usual filters can hide or raise."""
    if getattr(warnings.showwarning, "func", None) is not _show:
        warnings.showwarning = partial(_show, warnings.showwarning)


def _show(usual: Callable[..., None], message: Any, category: type[Warning], *rest: Any, **options: Any) -> None:
    from IPython.display import display

    if issubclass(category, Notice):
        display({"text/plain": f"Note: {message}", "text/html": note_html(str(message))}, raw=True)
    else:
        usual(message, category, *rest, **options)
