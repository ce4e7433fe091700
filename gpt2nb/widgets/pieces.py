"""Small parts that several views share."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

import ipywidgets
from IPython.display import display

from ..data.copying import Copying
from ..data.loading import Data
from ..display import html_text
from ..errors import Error
from ..generation.chat import Conversation
from ..generation.inside import Inspection
from ..tokenizer import Tokenizer

RELOAD_HINT = "If this does not respond, as after reloading the page or restarting the kernel, run its cell again."

_SECONDS_BETWEEN_PIECES = 0.05
_SCROLLS = "max-height:260px;overflow-y:auto"


@runtime_checkable
class Writer(Protocol):
    """What views need of a `LanguageModel`, which is in the layer above."""

    name: str
    tokenizer: Tokenizer
    trained_on: Data | None

    def inspect(self, ids: list[int]) -> Inspection: ...

    def stream(self, prompt: str, **options: Any) -> Iterator[str]: ...

    def stream_reply(self, conversation: Conversation, message: str, **options: Any) -> Iterator[str]: ...


def text_box(text: str, before: str = "", copying: Copying | None = None) -> str:
    """What a model wrote, after its prompt, with what it copied marked."""
    prompt = f'<span style="opacity:.6">{html_text(before)}</span>'
    body = copying.marked() if copying else html_text(text)
    note = f'<div style="opacity:.7;font-size:.9em">{copying.headline()}</div>' if copying else ""
    style = "white-space:pre-wrap;overflow-wrap:anywhere;padding:8px 10px;background:#8881;border-radius:6px"
    return f'<div style="line-height:1.45"><div style="{style};{_SCROLLS}">{prompt}{body}</div>{note}</div>'


def problem(error: BaseException) -> str:
    style = "white-space:pre-wrap;line-height:1.45;padding:4px 10px;border-left:4px solid #D55E00"
    return f'<div style="{style}">{html_text(str(error) or type(error).__name__)}</div>'


@contextmanager
def busy(button: ipywidgets.Button, messages: ipywidgets.HTML) -> Iterator[None]:
    """An exception in a callback would reach only the browser's log, so it is shown here."""
    button.disabled, messages.value = True, ""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        messages.value = problem(error)
    finally:
        button.disabled = False


def streamed(pieces: Iterator[str], show: Callable[[str], None]) -> str:
    """Show the text as it grows, though not faster than a browser can follow."""
    text, shown_at = "", 0.0
    for piece in pieces:
        text += piece
        if time.monotonic() - shown_at > _SECONDS_BETWEEN_PIECES:
            show(text)
            shown_at = time.monotonic()
    return text


def language_model(given: object) -> Writer:
    """The model itself, or a run's best."""
    model = given if isinstance(given, Writer) else getattr(given, "model", None)
    if not isinstance(model, Writer):
        raise Error(f"This widget needs a model or a run, not {type(given).__name__}. Pass gpt2nb.load(name).")
    return model


def control(kind: type, label: str, **options: object) -> ipywidgets.Widget:
    layout = ipywidgets.Layout(width="310px", height="28px", margin="2px")
    return kind(description=label, style={"description_width": "96px"}, layout=layout, **options)


def wrapping_row(*children: ipywidgets.Widget) -> ipywidgets.Box:
    return ipywidgets.Box(children, layout=ipywidgets.Layout(flex_flow="row wrap", max_width="1000px"))


def column(least: int = 320) -> ipywidgets.Layout:
    """For one of several things that stand side by side where there is room."""
    return ipywidgets.Layout(flex=f"1 1 {least}px", margin="2px 10px 2px 2px", min_width="0")


def hint(text: str) -> dict[str, str]:
    """An output of its own, to go under a widget. It stays legible when the widget has lost its kernel."""
    return {"text/plain": text, "text/html": f'<div style="opacity:.6;font-size:.85em">{html_text(text)}</div>'}


class Panel(ipywidgets.VBox):
    """A box whose text form, which is all that a saved notebook keeps of it, says what it is."""

    label = "view"

    def __repr__(self) -> str:
        return f"Interactive {self.label}: run this cell to use it."

    def _ipython_display_(self) -> None:
        if hasattr(super(), "_ipython_display_"):  # ipywidgets 7
            super()._ipython_display_()
        else:
            display(self._repr_mimebundle_(), raw=True)
        display(hint(RELOAD_HINT), raw=True)
