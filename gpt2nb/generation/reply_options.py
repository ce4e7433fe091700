"""What the options of `chat` and `ask` mean: a turn format, with reasoning on or off, and a way of sampling."""

from datetime import date
from typing import Any

from ..batching.templated import turn_format
from ..batching.turn_format import ChatHistory, TurnFormat
from ..errors import Error, notice
from ..model.config import Config
from ..tokenizer import Tokenizer
from .sampling import Sampling

_REPLY_WITH_REASONING = 1024  # tokens at most, by default


def reply_options(
    config: Config, tokenizer: Tokenizer, thinking: bool | None, options: dict[str, Any]
) -> tuple[TurnFormat, Sampling]:
    """Return the turn format and the sampling that a model's replies get."""
    if "enable_thinking" in options:
        raise Error("There is no option 'enable_thinking'. Here it is 'thinking'.")
    turns = format_for(config, tokenizer, thinking)
    may_reason = config.thinking or turns.takes_reasoning
    if may_reason and thinking is not False and options.get("max_new_tokens") is None:
        options = options | {"max_new_tokens": _REPLY_WITH_REASONING}
    return turns, Sampling.of(options)


def format_for(
    config: Config, tokenizer: Tokenizer, thinking: bool | None = None, day: date | None = None
) -> TurnFormat:
    """Return a model's turn format with reasoning on, off or as it is, and warn if it has no such switch."""
    if thinking is None:
        return turn_format(tokenizer, config.speakers, config.segments, config.thinking or None, day)
    if not isinstance(thinking, bool):
        raise Error(f"thinking must be True or False, not {thinking!r}.")
    wanted = turn_format(tokenizer, config.speakers, config.segments, thinking, day)
    other = turn_format(tokenizer, config.speakers, config.segments, not thinking, day)
    question = ChatHistory.of((), ["Hello"])
    if wanted.prompt(question) == other.prompt(question) and thinking != wanted.takes_reasoning:
        notice(f"thinking={thinking} has no effect, since this model's turn format has no such switch.")
    return wanted
