"""Small parts that several views share."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

import ipywidgets
from IPython.display import display

from ..data.copying import Copying
from ..data.loading import Data
from ..display import html_text, note_html
from ..errors import Error, Notice
from ..generation.chat import Conversation
from ..generation.inside import Inspection
from ..tokenizer import Tokenizer

RELOAD_HINT = "If this does not respond, as after reloading the page or restarting the kernel, run its cell again."

_SECONDS_BETWEEN_PIECES = 0.05


@runtime_checkable
class Writer(Protocol):
    """What views need of a `LanguageModel`, which is in the layer above."""

    name: str
    tokenizer: Tokenizer
    trained_on: Data | None

    def inspect(self, ids: list[int]) -> Inspection: ...

    def stream(self, prompt: str, **options: Any) -> Iterator[str]: ...

    def stream_reply(self, conversation: Conversation, message: str, **options: Any) -> Iterator[str]: ...


def language_model(given: object) -> Writer:
    """Return the model itself, or a run's best model."""
    model = given if isinstance(given, Writer) else getattr(given, "model", None)
    if not isinstance(model, Writer):
        raise Error(f"This widget needs a model or a run, not {type(given).__name__}. Pass gpt2nb.load(name).")
    return model


def headings(given: Sequence[object]) -> list[str]:
    """Return a different heading for each model or run. Namesakes get their place in the call, and a run its folder."""
    names = [language_model(each).name for each in given]
    if len(set(names)) == len(names):
        return names
    found = []
    for number, (name, source) in enumerate(zip(names, given), 1):
        folder = getattr(source, "out", None)
        found.append(f"{number}. {name} ({folder.name})" if folder else f"{number}. {name}")
    return found


def scrolled_to_end(html: str, style: str) -> str:
    """Return a box that shows the end of its content. A reversed column does that with no script."""
    box = "display:flex;flex-direction:column-reverse;overflow-y:auto"
    text = "white-space:pre-wrap;overflow-wrap:anywhere"
    return f'<div style="{box};{style}"><div dir="auto" style="{text}">{html}</div></div>'


def text_box(text: str, prompt: str = "", copying: Copying | None = None, remark: str = "") -> str:
    """Return HTML of what a model wrote after its prompt, with what it copied marked, or else with a remark."""
    before = f'<span style="opacity:.6">{html_text(prompt)}</span>'
    body = copying.marked() if copying else html_text(text)
    body = body.rstrip("\n")  # or the end that is shown might be empty lines alone
    box = scrolled_to_end(before + body, "padding:8px 10px;background:#8881;border-radius:6px;max-height:260px")
    below = copying.headline() if copying else html_text(remark)
    return f'<div style="line-height:1.45">{box}<div style="opacity:.7;font-size:.9em">{below}</div></div>'


def problem(error: BaseException) -> str:
    """Return an error's message as HTML."""
    return note_html(str(error) or type(error).__name__, "#D55E00")


@contextmanager
def busy(button: ipywidgets.Button, messages: ipywidgets.HTML) -> Iterator[None]:
    """Disable a button while its work runs, and show any notice or exception, which else reaches only a log."""
    button.disabled = True
    messages.value = ""
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
        notices = dict.fromkeys(str(each.message) for each in caught if issubclass(each.category, Notice))
        messages.value += "".join(map(note_html, notices))
    except KeyboardInterrupt:
        messages.value = note_html("Stopped. What is shown is kept, and you can try again.")
    except Exception as error:
        messages.value = problem(error)
    finally:
        button.disabled = False


def streamed(pieces: Iterator[str], show: Callable[[str], None]) -> None:
    """Show the text as it grows, though not faster than a browser can follow. However it ends, all of it is shown."""
    text = ""
    shown_at = 0.0
    try:
        for piece in pieces:
            text += piece
            if time.monotonic() - shown_at > _SECONDS_BETWEEN_PIECES:
                show(text)
                shown_at = time.monotonic()
    finally:
        show(text)


def control(kind: type, label: str, **options: object) -> ipywidgets.Widget:
    """Make a slider, menu or box of the one size that they all have, so that they line up."""
    layout = ipywidgets.Layout(width="310px", height="28px", margin="2px")
    return kind(description=label, style={"description_width": "96px"}, layout=layout, **options)


def wrapping_row(*children: ipywidgets.Widget) -> ipywidgets.Box:
    return ipywidgets.Box(children, layout=ipywidgets.Layout(flex_flow="row wrap", max_width="1000px"))


def column(least_pixels: int = 320) -> ipywidgets.Layout:
    """Return the layout for one of several things that stand side by side where there is room."""
    return ipywidgets.Layout(flex=f"1 1 {least_pixels}px", margin="2px 10px 2px 2px", min_width="0")


def table_column() -> ipywidgets.Layout:
    """Return that layout for a table, which takes the width that it needs. It scrolls if a whole row is too narrow."""
    layout = column()
    layout.flex = "1 1 auto"
    layout.overflow = "auto"
    return layout


def hint(text: str) -> dict[str, str]:
    """Return an output to go under a widget. It stays legible when the widget has lost its kernel."""
    return {"text/plain": text, "text/html": f'<div style="opacity:.6;font-size:.85em">{html_text(text)}</div>'}


def widget_output(widget: ipywidgets.Widget, text: str) -> dict[str, object]:
    """Return the output that shows a widget, in ipywidgets 7 and 8 alike. A saved notebook keeps only `text`."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": view, "text/plain": text}


class Panel(ipywidgets.VBox):
    """The box that holds an interactive view."""

    label = "view"

    def __repr__(self) -> str:
        return f"Interactive {self.label}: run this cell to use it."

    def _ipython_display_(self) -> None:
        display(widget_output(self, repr(self)), raw=True)
        display(hint(RELOAD_HINT), raw=True)
