"""The text part of a model that also sees or hears."""

import json
import re
from contextlib import suppress
from itertools import combinations
from typing import Any

from .building import is_causal, on_meta, their_config

IN_A_NAME = re.compile(r"\b(language|text)_model\.")
"""What the names of its weights have, beside the names that they would have in a model for text alone."""


def text_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a `config.json` that describes the language model."""
    if not isinstance(stored.get("text_config"), dict):
        return stored
    return stored["text_config"] | {key: stored[key] for key in stored if key == "tie_word_embeddings"}


def as_text_alone(text: dict[str, Any]) -> dict[str, Any] | None:
    """Describe a text part that has no language model of its own as the family that its name derives from.

    Text has the same position on each of an image's axes, so their rotations are the ordinary ones. The proof at load
    compares the result with the text part's own code.
    """
    words = str(text.get("model_type")).split("_")
    names = ("_".join(kept) for count in reversed(range(1, len(words))) for kept in combinations(words, count))
    kind = next((name for name in names if name.startswith(words[0]) and is_causal(name)), None)
    if kind is None:
        return None
    rope = their_config(json.dumps(text)).rope_parameters
    one_axis = {key: value for key, value in rope.items() if not key.startswith("mrope") and key != "type"}
    kept = {key: value for key, value in text.items() if key != "rope_scaling"}
    return kept | {"model_type": kind, "rope_parameters": one_axis}


def text_body(stored: dict[str, Any]) -> str:
    """Name the text part's body in the model that transformers opens for a published `config.json`.

    Return "" if that model is for text alone.
    """
    if text_config(stored) is stored:
        return ""
    auto_class = "AutoModelForCausalLM" if is_causal(stored["model_type"]) else "AutoModelForImageTextToText"
    with suppress(ImportError):  # another part may need a package that is not installed
        model = on_meta(their_config(json.dumps(stored)), auto_class=auto_class)
        embedding = model.get_input_embeddings()
        path = next(name for name, each in model.named_modules() if each is embedding)
        return path.rpartition(".")[0] if IN_A_NAME.search(path) else ""
    return "model.language_model"
