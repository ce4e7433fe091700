"""A saved model's card: what the model does, how it was trained, and how to use it."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path

from ..model.config import Config
from ..model.folder import BASE, CARD
from ..model.hub import HubModel

_SEAL = "\n<!-- gpt2nb wrote this card, and will not replace it once it is edited. {} -->\n"
_SEAL_DIGITS = 16
_PRIVATE_ROWS = re.compile(r"(?m)^\| (data|started from|speakers) \|.*\n")
"""Rows of earlier releases' cards that name files or people. A model that is saved again must not pass them on."""

# The card's examples
_IN_GPT2NB = """```python
import gpt2nb

model = gpt2nb.load(name)
print(model.{call})
```"""
_IN_TRANSFORMERS = """```python
from transformers import pipeline

print(pipeline("text-generation", name)({prompt}))
```"""
_IN_PEFT = """```python
from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained(name)
```"""
_IN_PEFT_WITH_OWN_BASE = f"""The base model is inside this folder, so for peft `name` must be the folder's path.

```python
from peft import PeftModel
from transformers import AutoModelForCausalLM

base = AutoModelForCausalLM.from_pretrained(f"{{name}}/{BASE}")
model = PeftModel.from_pretrained(base, name)
```"""


def card(config: Config, base: HubModel | None, training: str, chats: bool, is_adapter: bool) -> str:
    """Return the text of a model card. `training` is its table of settings and figures."""
    header = ["---", f"library_name: {'peft' if is_adapter else 'transformers'}", "pipeline_tag: text-generation"]
    if base:
        header.append(f"base_model: {json.dumps(base.name)}")
    header += ["tags: [gpt2nb]", "---"]

    what = "chatbot" if chats else "language model"
    if config.labels:
        what = "classifier"
    if is_adapter:
        what = "LoRA adapter"
    parts = ["\n".join(header), f"# A {what} {'trained' if training else 'saved'} with gpt2nb"]
    if purpose := _purpose(config):
        parts += ["## What it does", *purpose]
    if training:
        parts += ["## Training", _PRIVATE_ROWS.sub("", training)]

    parts += ["## Use", "`name` is this folder, or its name on the Hugging Face Hub."]
    call = 'chat("Hello")' if chats else 'generate("Once")'
    parts.append(_IN_GPT2NB.format(call='probabilities("Hello")' if config.labels else call))
    if config.segments:
        parts.append("It was trained with segment embeddings, which transformers' pipeline does not supply.")
    elif is_adapter:
        parts.append(_IN_PEFT if base else _IN_PEFT_WITH_OWN_BASE)
    else:
        parts.append(_IN_TRANSFORMERS.format(prompt='[{"role": "user", "content": "Hello"}]' if chats else '"Once"'))
    return _sealed("\n\n".join(parts) + "\n")


def _purpose(config: Config) -> list[str]:
    """Return a paragraph for each thing that is known of what the model does, and how it is asked."""
    parts = []
    if config.labels:
        parts.append(f"It answers a text with one of these {len(config.labels):,} labels:")
        parts.append("\n".join(f"- {_as_code(label)}" for label in config.labels))
    if config.instruction:
        parts.append(f"It was taught on questions of this form: {_as_code(config.instruction)}")
    if config.persona:
        parts.append(f"Unless it is given another, its system prompt is: {_as_code(config.persona)}")
    if config.thinking:
        parts.append("It reasons before it answers.")
    if config.single_turn:
        parts.append("It answers each message alone, and reads no earlier turns.")
    return parts


def _as_code(text: str) -> str:
    """Return a text as one line of Markdown's code, in which nothing is markup."""
    line = "\\n".join(text.splitlines())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    padding = " " if "`" in line else ""
    return f"{fence}{padding}{line}{padding}{fence}"


def as_cell(value: object) -> str:
    """Return `value` for a cell of a Markdown table, with entities for all that could be markup."""
    return re.sub(r"[^\w .,'-]|_", lambda found: f"&#{ord(found[0])};", str(value))


def _sealed(card: str) -> str:
    """Return `card` with a hash of itself at the end, by which an edit shows."""
    return card + _SEAL.format(hashlib.sha256(card.encode()).hexdigest()[:_SEAL_DIGITS])


def own_card(folder: Path) -> str | None:
    """Return the card in `folder` without its seal, or None unless gpt2nb wrote it and nobody has edited it."""
    with suppress(OSError, ValueError):
        text = (folder / CARD).read_text("utf-8")
        card = text.rpartition(_SEAL.partition("{}")[0])[0]
        return card if _sealed(card) == text else None
    return None
