"""What is saved beside a model or an adapter for others to use: a card, generation defaults and a chat template."""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ..batching.templated import TemplateFormat, template_for, turn_format
from ..batching.turn_format import TurnFormat
from ..errors import Error, notice
from ..events import History
from ..files import Content, Name, file_content, json_content
from ..generation.sampling import Sampling
from ..model.adapters import Published, adapter_files, is_same_base
from ..model.base import CausalModel
from ..model.folder import BASE, CARD, CONFIG, WEIGHT_FILES, read_config, save_folder
from ..model.hub import HubModel, fetch
from ..model.reading import frozen_base_file
from ..runs.description import Description
from ..runs.folder import owning_run
from ..settings import DIALOGUE
from ..tokenizer import Tokenizer
from ..tokenizer.files import GENERATION, TEMPLATE

_SEAL = "\n<!-- gpt2nb wrote this card, and will not replace it once it is edited. {} -->\n"
_SEAL_DIGITS = 16
_BASE_MODEL = re.compile(r'(?m)^base_model: (".*")$')
_TRAINING = re.compile(r"(?s)## Training\n\n(.*?)\n\n## ")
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
        for what, events in (("training", history.steps), ("validation", history.validations)):
            finite = [each for each in events if each.loss is not None and math.isfinite(each.loss)]
            so_far = [each for each in finite if each.step <= step]
            for event in so_far[:1] + so_far[-1:]:
                rows[f"{what} loss at step {event.step}"] = f"{event.loss:.3f}"
        table = ["| | |", "|---|---|", *(f"| {name} | {_as_text(value)} |" for name, value in rows.items())]
        base = HubModel(**identity.base) if identity.base else None
        return cls(base, "\n".join(table), identity.chats)

    @classmethod
    def of_folder(cls, folder: Path) -> "Provenance":
        """Read our own card in `folder`, so that loading a model and saving it again loses none of the card."""
        card = _own_card(folder) or ""
        base = _BASE_MODEL.search(card)
        training = _TRAINING.search(card)
        return cls(
            base=HubModel(json.loads(base[1])) if base else None,
            training=training[1] if training else "",
            chats="model.chat(" in card,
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


def companions(folder: Path, turns: TurnFormat, provenance: Provenance, is_adapter: bool = False) -> dict[str, Content]:
    """Return the files, by name, that go into `folder` beside a model whose dialogues are laid out as `turns`."""
    has_own_template = isinstance(turns, TemplateFormat)
    chats = provenance.chats or has_own_template or bool(turns.speakers or turns.segments)
    files = {GENERATION: json_content(_generation_defaults(turns.tokenizer))}
    if chats and not has_own_template:
        files[TEMPLATE] = [template_for(turns).encode()]
    if (folder / CARD).exists() and _own_card(folder) is None:
        notice(f"{folder / CARD} is not a card as gpt2nb wrote it, so it is left alone.")
    else:
        files[CARD] = [_sealed(_card(provenance, chats, bool(turns.segments), is_adapter)).encode()]
    return files


def write_adapter(
    folder: Path, trained: Mapping[str, Tensor], rank: int, base: Path, provenance: Provenance, is_from_hub: bool
) -> None:
    """Save the `trained` tensors as an adapter. Unless the Hub has the model in `base`, a copy of it goes too.

    `is_from_hub` says that the run itself fetched its model, so that the weights need no comparing.
    """
    config = read_config(base)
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
    beside = companions(folder, turn_format(tokenizer, config.speakers, config.segments), provenance, is_adapter=True)
    save_folder(folder, copied | tokenizer.files() | beside | files, "LoRA")


def _copy_of(base: Path, tokenizer: Tokenizer) -> dict[str, Content]:
    """Return the files of a run's frozen model, in a form that transformers opens."""
    config = read_config(base)
    files = {name: file_content(base / name) for name in (WEIGHT_FILES[0], CONFIG)} | tokenizer.files()
    if config.is_low_precision or config.kind != "gpt2":
        weights, dtype = frozen_base_file(base)
        files |= {WEIGHT_FILES[0]: weights, CONFIG: json_content(config.to_json(tokenizer) | {"dtype": dtype})}
    return files


def _on_the_hub(model: HubModel, base: Path | None) -> Path | None:
    """Return the folder of `model` if peft would find the run's model under its name. Any `base` is compared."""
    if model.subfolder:  # an adapter's config cannot name one
        return None
    try:
        folder = fetch(model, weights=base is not None)
        return folder if base is None or is_same_base(base, folder) else None
    except Error:
        return None


def _generation_defaults(tokenizer: Tokenizer) -> Mapping[str, object]:
    ours = Sampling()
    ends = tokenizer.end_ids
    return {
        "do_sample": True,
        "temperature": ours.temperature,
        "top_k": ours.top_k,
        "max_new_tokens": ours.max_new_tokens,
        "bos_token_id": tokenizer.start_id,
        "eos_token_id": ends if len(ends) > 1 else ends[0],
        "pad_token_id": tokenizer.eos_id if tokenizer.pad_id is None else tokenizer.pad_id,
    }


def _card(provenance: Provenance, chats: bool, has_segments: bool, is_adapter: bool) -> str:
    """Return the text of a model card."""
    header = ["---", f"library_name: {'peft' if is_adapter else 'transformers'}", "pipeline_tag: text-generation"]
    if provenance.base:
        header.append(f"base_model: {json.dumps(provenance.base.name)}")
    header += ["tags: [gpt2nb]", "---"]

    what = "chatbot" if chats else "language model"
    if is_adapter:
        what = "LoRA adapter"
    parts = ["\n".join(header), f"# A {what} {'trained' if provenance.training else 'saved'} with gpt2nb"]
    if provenance.training:
        parts += ["## Training", _PRIVATE_ROWS.sub("", provenance.training)]

    parts += ["## Use", "`name` is this folder, or its name on the Hugging Face Hub."]
    parts.append(_IN_GPT2NB.format(call='chat("Hello")' if chats else 'generate("Once")'))
    if has_segments:
        parts.append("It was trained with segment embeddings, which transformers' pipeline does not supply.")
    elif is_adapter:
        parts.append(_IN_PEFT if provenance.base else _IN_PEFT_WITH_OWN_BASE)
    else:
        parts.append(_IN_TRANSFORMERS.format(prompt='[{"role": "user", "content": "Hello"}]' if chats else '"Once"'))
    return "\n\n".join(parts) + "\n"


def _as_text(value: object) -> str:
    """Return `value` for a cell of a Markdown table, with entities for all that could be markup."""
    return re.sub(r"[^\w .,'-]|_", lambda found: f"&#{ord(found[0])};", str(value))


def _sealed(card: str) -> str:
    """Return `card` with a hash of itself at the end, by which an edit shows."""
    return card + _SEAL.format(hashlib.sha256(card.encode()).hexdigest()[:_SEAL_DIGITS])


def _own_card(folder: Path) -> str | None:
    """Return the card in `folder` without its seal, or None unless gpt2nb wrote it and nobody has edited it."""
    with suppress(OSError, ValueError):
        text = (folder / CARD).read_text("utf-8")
        card = text.rpartition(_SEAL.partition("{}")[0])[0]
        return card if _sealed(card) == text else None
    return None
