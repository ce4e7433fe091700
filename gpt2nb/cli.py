"""The command line: gpt2nb demo | finetune | generate | chat | plan | doctor | fetch | lab."""

import argparse
import ast
import io
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from importlib import util
from pathlib import Path
from typing import Any

import gpt2nb

from .errors import Error, Notice
from .settings import NAMES, SWITCHES

_SAMPLING = (
    "max_new_tokens",
    "min_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "seed",
)
# Options that are on or off, and options that stay text even if they look like a number.
_SWITCHES = (*SWITCHES, "thinking")
_WORDS = ("prompt", "persona", "optimizer", "head", "device", "precision", "freeze", "quantize", "out", "encoding",
          "machine")  # fmt: skip
_FOR_FILES = ("encoding", "sheet")
_FOR_TEXT = ("column", "separator", "template", "speaker")
_FOR_DIALOGUES = ("response", "bot", "system")
_MODEL = "distilgpt2"
_WORKSHOP_MODELS = (_MODEL, "gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
_DEMO_MINUTES = 3
_EXIT_INTERRUPTED = 130  # as shells report Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    options = vars(_parser().parse_args(argv))
    command = options.pop("command")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model can write what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="replace")
    with warnings.catch_warnings():
        warnings.showwarning = partial(_show_warning, warnings.showwarning)
        try:
            return command(**options) or 0
        except Error as error:
            print(f"Error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt as interrupt:
            print(interrupt, file=sys.stderr)  # from a run, it says what was kept
            return _EXIT_INTERRUPTED


def _show_warning(usual: Callable[..., None], message: Any, category: type[Warning], *rest: Any) -> None:
    """Print gpt2nb's own notices as one plain line, and other warnings as usual."""
    if category is Notice:
        print(f"Note: {message}", file=sys.stderr)
    else:
        usual(message, category, *rest)


def demo(**settings: Any) -> None:
    """Fine-tune distilgpt2 on Python's own manual, and show a sample before and after."""
    print(gpt2nb.detect(), end="\n\n", flush=True)
    if "steps" not in settings:
        settings.setdefault("minutes", _DEMO_MINUTES)
    run = gpt2nb.finetune(_MODEL, gpt2nb.python_manual(), batch_size=4, context=128, prompt="When a", **settings)
    history = run._history
    losses = run.validation_losses
    for when, sample in (("Before", history.samples[0]), ("After", history.sample)):
        assert sample is not None
        score = f", validation loss {losses[sample.step]:.3f}" if sample.step in losses else ""
        print(f"\n{when}{score}:\n{sample.prompt or ''}{sample.text}")
    _say_where(run)


def finetune(file: str, model: str, **settings: Any) -> None:
    """Fine-tune a model on a file, folder or glob of text or dialogues. The same command again resumes."""
    data, validation = _read(file, settings)
    run = gpt2nb.finetune(model, data, validation=validation, **settings)
    print(run)
    sample = run._history.sample
    if sample:
        print(f"\nA sample:\n{sample.prompt or ''}{sample.text}")
    _say_where(run)


def _read(file: str, settings: dict[str, Any]) -> tuple[object, object]:
    """Take the reading options out of `settings`. Return the data as read with them, and the validation data."""
    from .data.dialogues import holds_dialogues
    from .data.loading import with_own_validation

    reader: Callable[..., Any] = gpt2nb.read
    names = [*_FOR_TEXT, *_FOR_FILES]
    for_text = [name for name in _FOR_TEXT if name in settings]
    for_dialogues = [name for name in _FOR_DIALOGUES if name in settings]
    if for_text and for_dialogues:
        raise Error(f"--{for_text[0]} is for text, and --{for_dialogues[0]} is for dialogues. Leave one out.")
    if for_dialogues:
        reader = gpt2nb.read_dialogues
        names = [*_FOR_DIALOGUES, *_FOR_FILES]
        if "response" in settings:  # without it, --prompt is what samples start with
            names.append("prompt")
    options = {name: settings.pop(name) for name in names if name in settings}
    for name in options.keys() & {"prompt", "response", "template", "system"}:
        options[name] = _unescaped(options[name])
    validation = settings.pop("validation", None)
    if not options:
        return file, validation
    if options.keys() <= set(_FOR_FILES) and (settings.get("head") == "double" or holds_dialogues(file, **options)):
        reader = gpt2nb.read_dialogues
    source: object = file
    if validation is None:
        source, validation = with_own_validation(file)
    return reader(source, **options), validation


def _say_where(run: "gpt2nb.Run") -> None:
    if run.description.identity.chats:
        print(f'\nTo talk with it: gpt2nb chat "{run.out}"')
        return
    print(f'\nTo write more: gpt2nb generate --model "{run.out}" "Your prompt"')


def generate(prompt: str, model: str, samples: int | None = None, **options: Any) -> None:
    """Continue a prompt with a model's name, a saved model or a run's folder."""
    from .runtime.backends import needs_worker

    loaded = gpt2nb.load(model)
    if samples is not None or needs_worker(options.get("device")):
        texts = loaded.generate(prompt, samples=1 if samples is None else samples, **options)
        print("\n---\n".join(prompt + text for text in texts))
        return
    pieces = loaded.stream(prompt, **options)
    print(prompt, end="")
    for piece in pieces:
        print(piece, end="", flush=True)
    print()


def chat(model: str, **options: Any) -> None:
    """Talk with a model, a saved model or a run's folder. /reset forgets the conversation, and /quit or Ctrl-D ends."""
    from .generation.chat import Conversation

    loaded = gpt2nb.load(model)
    conversation = Conversation(options.pop("persona", None))
    is_typed = sys.stdin.isatty()
    if is_typed:
        print(f"Talking with {loaded.name}. /reset forgets the conversation, and /quit ends it.")
    while True:
        try:
            message = input("you: " if is_typed else "").strip()
        except EOFError:
            return
        if message == "/quit":
            return
        if message == "/reset":
            conversation.reset()
        elif message:
            print("bot: " if is_typed else "", end="")
            with suppress(KeyboardInterrupt):  # which ends this reply, and leaves it out of the conversation
                for piece in loaded.stream_reply(conversation, message, **options):
                    print(piece, end="", flush=True)
            print(flush=True)


def plan(model: str, **settings: Any) -> int:
    """Forecast a run's memory. The exit code is 1 if it does not fit."""
    forecast = gpt2nb.plan(model, **settings)
    print(forecast)
    return 0 if forecast.fits else 1


def doctor(run: bool = False, device: str | None = None) -> int:
    """Say what this machine offers, and how to mend what cannot be used. The exit code is 1 if anything is wrong."""
    from .api.selftest import versions

    runtime = gpt2nb.detect()
    print(runtime, end="\n\n", flush=True)
    if not run:
        print(versions())
        return 1 if runtime.fix else 0
    report = gpt2nb.selftest(device)
    print(report)
    return 0 if report.ok else 1


def fetch(models: Sequence[str]) -> None:
    """Download models now, to work offline later. By default, those that the notebooks use."""
    from .model import hub

    for name in models or _WORKSHOP_MODELS:
        print(f"{name}: {hub.fetch(name)}", flush=True)
    if not models:
        try:
            print(f"DialoGPT-small: {hub.fetch('microsoft/DialoGPT-small')}")
        except Error:
            print("DialoGPT-small cannot be downloaded here, so the chatbot notebook will use distilgpt2.")


def lab(folder: str, copy_only: bool = False, jupyter: Sequence[str] = ()) -> int:
    """Copy the notebooks to a folder, keeping any that are there, and open JupyterLab."""
    target = Path(folder).expanduser()
    shipped = Path(__file__).parent / "notebooks"
    if not shipped.is_dir():  # in a checkout, they are beside the package
        shipped = Path(__file__).parents[1] / "notebooks"
    try:
        target.mkdir(parents=True, exist_ok=True)
        for notebook in sorted(shipped.glob("*.ipynb")):
            copy = target / notebook.name
            if copy.exists():
                print(f"kept   {copy}", flush=True)
            else:
                shutil.copyfile(notebook, copy)
                print(f"copied {copy}", flush=True)
    except OSError as error:
        raise Error(f"Could not copy the notebooks to {target}: {error}. Name another folder.") from error
    if copy_only:
        return 0
    if not util.find_spec("jupyterlab"):
        raise Error("JupyterLab is not installed. Run `pip install jupyterlab`, and then this again.")
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *jupyter], cwd=target) as server:
        while True:
            try:
                return server.wait()
            except KeyboardInterrupt:  # the server got it too, and asks whether to stop
                continue


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpt2nb", description="Fine-tune a model on a TPU, a GPU or a laptop.")
    parser.add_argument("--version", action="version", version=gpt2nb.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[..., Any], names: Iterable[str] = ()) -> argparse.ArgumentParser:
        """Add a command that is named after its function, with an option for each name."""
        sub = commands.add_parser(
            function.__name__,
            help=function.__doc__,
            description=function.__doc__,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        sub.set_defaults(command=function)
        for name in names:
            _add_option(sub, name)
        return sub

    command(demo, ["minutes", "steps", "validation", "device", "out"])

    sub = command(finetune, ["out", "column", "encoding", *NAMES])
    sub.add_argument("file")
    sub.add_argument("--model", default=_MODEL, help="a name or a folder (default: %(default)s)")
    sub.add_argument("--separator", type=_unescaped, help=r'the text between records, such as "\n" or "\n---\n"')
    sub.add_argument("--sheet", help="the sheet of a workbook to read")
    sub.add_argument("--template", help=r'builds each record from columns, such as "{title}\n\n{lyrics}"')
    sub.add_argument("--speaker", help="the person in a chat export whose messages are learned, as plain text")
    sub.add_argument("--response", help="the column or template of the replies; --prompt then is that of the prompts")
    sub.add_argument("--bot", help="the speaker whose turns are learned")
    sub.add_argument("--system", help="the system prompt of each dialogue that has none")

    sub = command(generate, [*_SAMPLING, "samples", "device", "precision"])
    sub.add_argument("prompt", nargs="?", default="")
    sub.add_argument("--model", default=_MODEL, help="a name, a folder or a run (default: %(default)s)")
    sub.add_argument("--stop", action="append", type=_unescaped)

    sub = command(chat, [*_SAMPLING, "persona", "thinking", "best_of", "device", "precision"])
    sub.add_argument("model")

    sub = command(plan, ["machine", *NAMES])
    sub.add_argument("model")
    sub.add_argument("--naive", action="store_true")

    sub = command(doctor, ["device"])
    sub.add_argument("--run", action="store_true", help="also train a tiny model, and compare it with the CPU")

    command(fetch).add_argument("models", nargs="*", default=[])

    sub = command(lab)
    sub.add_argument("folder", nargs="?", default="gpt2nb-notebooks")
    sub.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    sub.add_argument("--jupyter", nargs=argparse.REMAINDER, help="all that follows goes to JupyterLab")
    return parser


def _add_option(parser: argparse.ArgumentParser, name: str) -> None:
    flag = "--" + name.replace("_", "-")
    if name == "speakers":
        parser.add_argument(flag, nargs=2)
    elif name in _SWITCHES:
        parser.add_argument(flag, action=argparse.BooleanOptionalAction)
    elif name in _WORDS:
        parser.add_argument(flag)
    else:
        parser.add_argument(flag, type=_number_or_text)


def _number_or_text(text: str) -> Any:
    """Return a number if the text reads as one. The setting's own check says what is wrong with anything else."""
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
    return value if isinstance(value, int | float) else text


def _unescaped(text: str) -> str:
    """Turn the escapes for a newline and a tab, which a shell passes on as typed, into those characters."""
    return text.replace("\\n", "\n").replace("\\t", "\t")
