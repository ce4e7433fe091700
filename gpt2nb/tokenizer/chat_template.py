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

_DEFAULTS = "{# gpt2nb: how this model is asked. #}\n", "{# gpt2nb: end. #}\n"
"""What stands around the parts that `with_defaults` adds. Like any comment, each takes its line break with it."""
_ADDED = re.compile("(?s)" + ".*?".join(map(re.escape, _DEFAULTS)))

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
    return (
        f"{OURS}"
        f"{{%- set labels = {{'system': '', 'user': {_literal(user)}, 'assistant': {_literal(bot)}}} -%}}\n"
        f"{{{{- {_literal(opening)} -}}}}\n"
        "{%- for each in messages -%}\n"
        f"    {{{{- labels[each.role] ~ each.content ~ {_literal(ending)} -}}}}\n"
        "{%- endfor -%}\n"
        f"{{{{- {_literal(bot.rstrip(' '))} if add_generation_prompt else '' -}}}}\n"
    )


def with_defaults(
    source: str, persona: str, tools: Sequence[Mapping[str, Any]], thinking: bool, lead: str, keeps_history: bool
) -> str:
    """Return a template that asks a model as gpt2nb does, unless its caller says otherwise.

    `lead` is the start of the reply that is written for a model that is not to reason.
    """
    has_persona = "messages and messages[0].role == 'system'"
    before = []
    if not keeps_history:
        before.append(
            f"{{%- if add_generation_prompt and messages | length > 2 -%}}\n"
            f"    {{%- set messages = (messages[:1] if {has_persona} else []) + messages[-1:] -%}}\n{{%- endif -%}}\n"
        )
    if persona:
        system = _literal([{"role": "system", "content": persona}])
        before.append(_default("messages", f"{system} + messages", when=f"not ({has_persona})"))
    if tools:
        before.append(_default("tools", _literal(list(tools)), when="tools is not defined or tools is none"))
    if thinking:
        is_unset = " and ".join(f"{name} is not defined" for name in _THINKING_SWITCHES)
        settings = "".join(f"    {{%- set {name} = true -%}}\n" for name in _THINKING_SWITCHES)
        before.append(f"{{%- if {is_unset} -%}}\n{settings}{{%- endif -%}}\n")
    start, end = _DEFAULTS
    if before:
        source = start + "".join(before) + end + source
    if lead:
        is_wanted = " and not ".join(["add_generation_prompt", "tools", *_THINKING_SWITCHES])
        after = f"{{%- if {is_wanted} -%}}{{{{- {_literal(lead)} -}}}}{{%- endif -%}}\n"
        source = source.removesuffix("\n") + start + after + end  # Jinja drops a line break at the very end
    return source


def without_defaults(source: str) -> str:
    """Undo `with_defaults`. gpt2nb reads the defaults from the model's config, where a later run can change them."""
    return _ADDED.sub("", source)


def _default(name: str, value: str, when: str) -> str:
    return f"{{%- if {when} -%}}\n    {{%- set {name} = {value} -%}}\n{{%- endif -%}}\n"


def _literal(value: object) -> str:
    """Write a JSON value as Jinja reads it."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
