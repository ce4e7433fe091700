"""What is saved beside a model or an adapter for others to use: how to ask it, and a card."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ..batching.templated import TemplateFormat, template_for
from ..display import shortened
from ..errors import Error, notice
from ..events import History
from ..files import Content, Name, json_content
from ..generation.asker import Asker
from ..model.adapters import Published, adapter_files, is_same_base
from ..model.base import CausalModel
from ..model.config import Config
from ..model.folder import BASE, CARD, CONFIG, WEIGHT_FILES, read_config, save_folder
from ..model.hub import HubModel, fetch
from ..model.reading import frozen_base_file
from ..runs.description import SEEN, Description
from ..runs.folder import owning_run
from ..settings import DIALOGUE
from ..tokenizer import Tokenizer
from ..tokenizer.chat_template import with_defaults
from ..tokenizer.files import CONFIG as SETTINGS
from ..tokenizer.files import GENERATION, TEMPLATE
from .model_card import as_cell, card, own_card

_BASE_MODEL = re.compile(r'(?m)^base_model: (".*")$')
_TRAINING = re.compile(r"(?s)## Training\n\n(.*?)\n\n## ")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FILE_ENDINGS = {
    ".gguf": "Then run python llama.cpp/convert_hf_to_gguf.py {folder} --outfile {folder}.gguf. "
    "docs/models.md has the steps to llama.cpp and Ollama.",
    ".onnx": "docs/models.md has the steps from there to ONNX.",
    ".zip": "Then pack that with shutil.make_archive({folder!r}, 'zip', {folder!r}).",
    **dict.fromkeys((".safetensors", ".pt", ".pth", ".bin", ".ckpt"), "Its weights are then in model.safetensors."),
}
"""For each ending of a model's file, how to get such a file."""


@dataclass(frozen=True)
class Provenance:
    """Where a model came from. It holds no name of a file or folder, and no training text."""

    base: HubModel | None = None
    training: str = ""
    """The card's table of settings and losses, in Markdown."""
    chats: bool = False

    @classmethod
    def of_run(cls, description: Description, history: History, step: int) -> "Provenance":
        """Describe a run as it was at `step`."""
        identity = description.identity
        left_out = ("speakers",) if identity.chats else DIALOGUE
        rows: dict[str, object] = {"steps": step}
        for name, value in description.settings.items():
            if value is not None and name not in left_out:
                rows[name] = value
        if "precision" in description.plan:
            rows["precision"] = description.plan["precision"]
        losses = {"training": history.steps, "validation": history.validations}
        for what, events in losses.items() if description.settings["objective"] != "grpo" else ():
            finite = [each for each in events if each.loss is not None and math.isfinite(each.loss)]
            so_far = [each for each in finite if each.step <= step]
            for event in so_far[:1] + so_far[-1:]:
                rows[f"{what} loss at step {event.step}"] = f"{event.loss:.3f}"
        with_metrics = [each for each in history.validations if each.metrics and each.step <= step]
        for event in with_metrics[:1] + with_metrics[-1:]:
            for name, value in (event.metrics or {}).items():
                rows[f"validation {name} at step {event.step}"] = f"{value:.3f}"
        if SEEN in description.rows:
            rows["validation replies that it was trained on"] = description.rows[SEEN]
        table = ["| | |", "|---|---|", *(f"| {name} | {as_cell(value)} |" for name, value in rows.items())]
        base = HubModel(**identity.base) if identity.base else None
        return cls(base, "\n".join(table), identity.chats)

    @classmethod
    def of_folder(cls, folder: Path) -> "Provenance":
        """Read our own card in `folder`, so that loading a model and saving it again loses none of the card."""
        text = own_card(folder) or ""
        base = _BASE_MODEL.search(text)
        training = _TRAINING.search(text)
        return cls(
            base=HubModel(json.loads(base[1])) if base else None,
            training=training[1] if training else "",
            chats="model.chat(" in text,
        )


def saved_dtype(name: object, module: CausalModel) -> torch.dtype:
    """Return the type that `save` was asked for, or refuse one that cannot hold the weights."""
    if name is None:
        return torch.float32
    if not isinstance(name, str) or name not in _DTYPES:
        raise Error(f"dtype must be 'fp32', 'bf16' or 'fp16', not {name!r:.80}.")
    limit = torch.finfo(_DTYPES[name]).max
    for key, weight in module.stored_weights().items():
        if weight.is_floating_point() and max(weight.max(), -weight.min()) > limit:
            raise Error(f"{key} has values beyond {limit:,.0f}, the largest in {name}. Pass dtype='bf16'.")
    return _DTYPES[name]


def destination(folder: Name) -> Path:
    """Return the path to save to, or raise an error if `folder` is no path or lies within a run."""
    if not isinstance(folder, str | os.PathLike) or not str(folder).strip():
        raise Error(f"save needs the path of a folder, such as 'my-model', not {folder!r:.80}.")
    path = Path(folder).expanduser()
    if path.suffix.lower() in _FILE_ENDINGS and not path.is_dir():
        raise Error(
            f"{path.name} names a file, and a model is saved as a folder. Save it to {path.stem!r}. "
            + _FILE_ENDINGS[path.suffix.lower()].format(folder=path.stem)
        )
    if run := owning_run(path):
        raise Error(f"{path} belongs to the run in {run}, whose files are left alone. Save to another folder.")
    return path


def companions(
    folder: Path, config: Config, tokenizer: Tokenizer, provenance: Provenance, is_adapter: bool = False
) -> dict[str, Content]:
    """Return the files, by name, that go into `folder` beside a model, so that others ask it as it was taught."""
    asker = Asker.of(config, tokenizer)
    chats = provenance.chats or asker.turns.tells_speakers_apart or config.longest_reply > 0
    files = {GENERATION: json_content(_generation_defaults(asker))}
    if chats:
        files |= {TEMPLATE: [_template(asker).encode()], SETTINGS: json_content(_tokenizer_config(asker))}
    if config.persona:
        notice(
            f"The system prompt that the model was taught with goes into {folder.name}, as its default, so whoever "
            f"gets that folder can read it: {shortened(config.persona)!r}"
        )
    if (folder / CARD).exists() and own_card(folder) is None:
        notice(f"{folder / CARD} is not a card as gpt2nb wrote it, so it is left alone.")
    else:
        files[CARD] = [card(config, provenance.base, provenance.training, chats, is_adapter).encode()]
    return files


def write_adapter(
    folder: Path,
    trained: Mapping[str, Tensor],
    rank: int,
    base: Path,
    config: Config,
    provenance: Provenance,
    is_from_hub: bool,
) -> None:
    """Save the `trained` tensors as an adapter. Unless the Hub has the model in `base`, a copy of it goes too.

    `is_from_hub` says that the run itself fetched its model, so that the weights need no comparing.
    """
    tokenizer = Tokenizer.from_folder(base)
    hub = provenance.base
    copied: dict[str, Content] = {}
    if hub and (published := _on_the_hub(hub, None if is_from_hub else base)):
        files = adapter_files(trained, config, rank, hub.name, hub.revision, Published.of(published, base))
    else:
        # peft takes only a path from the working folder. This one tells nothing of where the adapter was saved.
        files = adapter_files(trained, config, rank, f"./{folder.resolve().name}/{BASE}", None)
        copied = {f"{BASE}/{name}": content for name, content in _copy_of(base, tokenizer).items()}
        provenance = replace(provenance, base=None)
        notice(
            f"The Hub does not have the model that this adapter was trained on, so {folder.name}/{BASE} holds a whole "
            "copy of that, with all that it has learned."
        )
    beside = companions(folder, config, tokenizer, provenance, is_adapter=True)
    save_folder(folder, copied | tokenizer.files() | beside | files, "LoRA")


def _copy_of(base: Path, tokenizer: Tokenizer) -> dict[str, Content]:
    """Return the files of a run's frozen model, in a form that transformers opens."""
    config = read_config(base)
    weights, dtype = frozen_base_file(base)
    stored = config.to_json(tokenizer) | {"dtype": dtype}
    return {WEIGHT_FILES[0]: weights, CONFIG: json_content(stored), **tokenizer.files()}


def _on_the_hub(model: HubModel, base: Path | None) -> Path | None:
    """Return the folder of `model` if peft would find the run's model under its name. Any `base` is compared."""
    if model.subfolder:  # an adapter's config cannot name one
        return None
    try:
        folder = fetch(model, weights=base is not None)
        return folder if base is None or is_same_base(base, folder) else None
    except Error:
        return None


def _generation_defaults(asker: Asker) -> Mapping[str, object]:
    tokenizer = asker.turns.tokenizer
    ours = asker.sampling
    ends = tokenizer.end_ids
    sampling = {"temperature": ours.temperature, "top_k": ours.top_k} if ours.temperature else {}
    return {
        "do_sample": bool(sampling),
        **sampling,
        "max_new_tokens": ours.max_new_tokens,
        "bos_token_id": tokenizer.start_id,
        "eos_token_id": ends if len(ends) > 1 else ends[0],
        "pad_token_id": tokenizer.eos_id if tokenizer.pad_id is None else tokenizer.pad_id,
    }


def _template(asker: Asker) -> str:
    """Return the chat template with which other programs ask the model as `asker` does."""
    turns = asker.turns
    source = turns.template.source if isinstance(turns, TemplateFormat) else template_for(turns)
    lead = turns.tokenizer.continuation(asker.lead)
    return with_defaults(source, asker.persona, asker.tools, bool(turns.thinking), lead, asker.keeps_history)


def _tokenizer_config(asker: Asker) -> Mapping[str, object]:
    """Return the tokenizer's settings. The pipeline drops special tokens, so it is told if those mark reasoning."""
    tokenizer = asker.turns.tokenizer
    config = tokenizer.config_for_others()
    marks = asker.turns.marks
    if not asker.reasons or not any(token in marks.closing for token in tokenizer.special_tokens):
        return config
    opening = re.escape(marks.opening)
    ends = "|".join(re.escape(tokenizer.decode([each])) for each in tokenizer.end_ids)
    fields = {
        "thinking": {"open": marks.opening, "close": marks.closing},
        "content": {"close_pattern": f"(?:{ends}).*"},
    }
    start = rf"(?={opening}\s*\Z)|(?<!{opening}\s*)\Z"  # the prompt's end, or the block that it opens there
    return {
        "response_template": {"defaults": {"role": "assistant"}, "start_anchor_pattern": start, "fields": fields}
    } | config
