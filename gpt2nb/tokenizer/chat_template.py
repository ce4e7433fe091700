"""Chat templates, which are Jinja programs: running a model's own in a sandbox, and writing ours for transformers."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time
from functools import cache
from typing import Any, NoReturn

from ..errors import Error

OURS = "{#- The turn format of gpt2nb. -#}\n"

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # templates differ in the name
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


@dataclass(frozen=True)
class ChatTemplate:
    """A model's chat template, with the special tokens that it may refer to."""

    source: str
    roles: Mapping[str, str]
    """The text of each special token, by its role: "eos", "bos", "pad" and so on."""

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        thinking: bool | None = None,
        today: date | None = None,
    ) -> str:
        """Lay out messages. Unless the last is the assistant's, the text ends where its reply would begin."""
        now = datetime.combine(today, time()) if today else datetime.now()
        variables: dict[str, object] = {f"{role}_token": text for role, text in self.roles.items()}
        variables |= {"tools": list(tools) or None, "documents": None, "strftime_now": now.strftime}
        if thinking is not None:
            variables |= dict.fromkeys(_THINKING_SWITCHES, thinking)
        asks_for_reply = bool(messages) and messages[-1]["role"] != "assistant"
        try:
            return _compiled(self.source).render(messages=messages, add_generation_prompt=asks_for_reply, **variables)
        except Exception as error:  # a program can raise anything
            raise Error(
                f"The model's chat template failed: {error}. Change the dialogue to suit it, or fine-tune with a turn "
                "format of your own, such as speakers=('User: ', 'Bot: ')."
            ) from error


@cache
def _compiled(source: str) -> Any:
    """Compile a template, with the options and helpers that transformers gives it."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    jinja.globals.update(raise_exception=_refuse)
    # transformers' own tag marks the replies and adds no text, like an empty `with`.
    return jinja.from_string(_GENERATION_TAG.sub(r"\1with\2", source))


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def template_of(opening: str, speakers: Sequence[str], ending: str) -> str:
    """Return our turn format as a template. The strings go in as literals, so none of their text is run."""
    user, bot = speakers or ("", "")

    def literal(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    return (
        f"{OURS}"
        f"{{%- set labels = {{'system': '', 'user': {literal(user)}, 'assistant': {literal(bot)}}} -%}}\n"
        f"{{{{- {literal(opening)} -}}}}\n"
        "{%- for each in messages -%}\n"
        f"    {{{{- labels[each.role] ~ each.content ~ {literal(ending)} -}}}}\n"
        "{%- endfor -%}\n"
        f"{{{{- {literal(bot.rstrip(' '))} if add_generation_prompt else '' -}}}}\n"
    )
