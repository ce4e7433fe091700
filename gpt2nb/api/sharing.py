"""Folders to give to others: a model card, generation defaults and a chat template, beside a model or an adapter."""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from ..data.templated import TemplateFormat, template_for, turn_format
from ..data.turn_format import TurnFormat
from ..errors import Error, notice
from ..events import History
from ..files import Content, Name, file_content, json_content
from ..generation.sampling import Sampling
from ..model.adapters import adapter_files, is_same_base
from ..model.folder import BASE, CARD, CONFIG, WEIGHT_FILES, read_config, save_folder
from ..model.hub import HubModel, fetch
from ..runs.description import Description
from ..runs.folder import owning_run
from ..settings import DIALOGUE
from ..tokenizer import Tokenizer
from ..tokenizer_files import CONFIG as TOKENIZER_CONFIG
from ..tokenizer_files import GENERATION, TEMPLATE

_SEAL = "\n<!-- gpt2nb wrote this card, and will not replace it once it is edited. {} -->\n"
_TRAINING = re.compile(r"(?s)## Training\n\n(.*?)\n\n## ")
_PRIVATE_ROWS = re.compile(r"(?m)^\| (data|started from|speakers) \|.*\n")
"""What the cards of earlier releases hold, and a model that was loaded with one must not pass on."""


@dataclass(frozen=True)
class Provenance:
    """Where a model came from. It holds no name of a file or folder, and no training text."""

    base: HubModel | None = None
    training: str = ""
    """As the card tells it."""
    chats: bool = False

    @classmethod
    def of_run(cls, description: Description, history: History, step: int) -> "Provenance":
        identity = description.identity
        left_out = ("speakers",) if identity.chats else DIALOGUE
        rows: dict[str, object] = {"steps": step}
        for name, value in description.settings.items():
            if value is not None and name not in left_out:
                rows[name] = value
        if "precision" in description.plan:
            rows["precision"] = description.plan["precision"]
        for what, events in (("training", history.steps), ("validation", history.validations)):
            losses = [
                each for each in events if each.step <= step and each.loss is not None and math.isfinite(each.loss)
            ]
            rows |= {f"{what} loss at step {each.step}": f"{each.loss:.3f}" for each in (*losses[:1], *losses[-1:])}
        table = ["| | |", "|---|---|", *(f"| {name} | {_as_text(value)} |" for name, value in rows.items())]
        return cls(HubModel(**identity.base) if identity.base else None, "\n".join(table), identity.chats)

    @classmethod
    def of_folder(cls, folder: Path) -> "Provenance":
        """What our own card there says, so that loading and saving again loses none of it."""
        card = _own_card(folder) or ""
        base, training = re.search(r'(?m)^base_model: (".*")$', card), _TRAINING.search(card)
        return cls(
            HubModel(json.loads(base[1])) if base else None, training[1] if training else "", "model.chat(" in card
        )


def destination(folder: Name) -> Path:
    if not isinstance(folder, str | os.PathLike) or not str(folder).strip():
        raise Error(f"save needs the path of a folder, such as 'my-model', not {folder!r:.80}.")
    path = Path(folder).expanduser()
    if run := owning_run(path):
        raise Error(f"{path} belongs to the run in {run}, whose files are left alone. Save to another folder.")
    return path


def companions(folder: Path, turns: TurnFormat, provenance: Provenance, is_adapter: bool = False) -> dict[str, Content]:
    """The files, by name, that go into `folder` beside a model whose dialogues are laid out as `turns`."""
    has_own_template = isinstance(turns, TemplateFormat)
    chats = provenance.chats or has_own_template or bool(turns.speakers or turns.segments)
    files = _without_paths(turns.tokenizer)
    files[GENERATION] = json_content(_generation_defaults(turns.tokenizer))
    if chats and not has_own_template:
        files[TEMPLATE] = [template_for(turns).encode()]
    if (folder / CARD).exists() and _own_card(folder) is None:
        notice(f"{folder / CARD} is not a card as gpt2nb wrote it, so it is left alone.")
    else:
        files[CARD] = [_sealed(_card(provenance, chats, bool(turns.segments), is_adapter)).encode()]
    return files


def write_adapter(folder: Path, trained: Mapping[str, Tensor], rank: int, base: Path, provenance: Provenance) -> None:
    """An adapter is of no use without the very model in `base`. Unless the Hub has that, a copy goes with it."""
    config, tokenizer, hub = read_config(base), Tokenizer.from_folder(base), provenance.base
    copied: dict[str, Content] = {}
    if hub and _hub_has(hub, base):
        files = adapter_files(trained, config, rank, hub.name, hub.revision)
    else:
        # peft takes only a path from the working folder. This one tells nothing of where the adapter was saved.
        files = adapter_files(trained, config, rank, f"./{folder.resolve().name}/{BASE}", None)
        copied = {f"{BASE}/{name}": file_content(base / name) for name in (WEIGHT_FILES[0], *tokenizer.files(), CONFIG)}
        copied |= {f"{BASE}/{name}": content for name, content in _without_paths(tokenizer).items()}
        provenance = replace(provenance, base=None)
    beside = companions(folder, turn_format(tokenizer, config.speakers, config.segments), provenance, is_adapter=True)
    save_folder(folder, copied | tokenizer.files() | beside | files, "LoRA")


def _without_paths(tokenizer: Tokenizer) -> dict[str, Content]:
    """Return the tokenizer's config as a file to write instead, if transformers noted in it where it was read from."""
    config = json.loads(b"".join(tokenizer.files()[TOKENIZER_CONFIG]))
    paths = [key for key, value in config.items() if key.endswith(("name_or_path", "_file")) and value]
    if not paths:
        return {}
    return {TOKENIZER_CONFIG: json_content({key: value for key, value in config.items() if key not in paths})}


def _hub_has(model: HubModel, base: Path) -> bool:
    with suppress(Error):  # peft can be told of no subfolder
        return not model.subfolder and is_same_base(base, fetch(model))
    return False


def _generation_defaults(tokenizer: Tokenizer) -> Mapping[str, object]:
    ours, ends = Sampling(), tokenizer.end_ids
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
    header = [f"library_name: {'peft' if is_adapter else 'transformers'}", "pipeline_tag: text-generation"]
    header += [f"base_model: {json.dumps(provenance.base.name)}"] if provenance.base else []
    what = "LoRA adapter" if is_adapter else "chatbot" if chats else "language model"
    ours, theirs = (
        ('chat("Hello")', '[{"role": "user", "content": "Hello"}]') if chats else ('generate("Once")', '"Once"')
    )
    parts = [
        "\n".join(["---", *header, "tags: [gpt2nb]", "---"]),
        f"# A {what} {'trained' if provenance.training else 'saved'} with gpt2nb",
        *(["## Training", _PRIVATE_ROWS.sub("", provenance.training)] if provenance.training else []),
        "## Use",
        "`name` is this folder, or its name on the Hugging Face Hub.",
        f"```python\nimport gpt2nb\n\nmodel = gpt2nb.load(name)\nprint(model.{ours})\n```",
    ]
    if has_segments:
        parts.append("It was trained with segment embeddings, which transformers' pipeline does not supply.")
    elif is_adapter and not provenance.base:
        parts.append("The base model is inside this folder, so for peft `name` must be the folder's path.")
        parts.append(
            "```python\nfrom peft import PeftModel\nfrom transformers import AutoModelForCausalLM\n\n"
            f'base = AutoModelForCausalLM.from_pretrained(f"{{name}}/{BASE}")\n'
            "model = PeftModel.from_pretrained(base, name)\n```"
        )
    elif is_adapter:
        parts.append(
            "```python\nfrom peft import AutoPeftModelForCausalLM\n\n"
            "model = AutoPeftModelForCausalLM.from_pretrained(name)\n```"
        )
    else:
        parts.append(
            f'```python\nfrom transformers import pipeline\n\nprint(pipeline("text-generation", name)({theirs}))\n```'
        )
    return "\n\n".join(parts) + "\n"


def _as_text(value: object) -> str:
    """In a cell of a Markdown table. Entities leave a name no way to be markup."""
    return re.sub(r"[^\w .,'-]|_", lambda found: f"&#{ord(found[0])};", str(value))


def _sealed(card: str) -> str:
    return card + _SEAL.format(hashlib.sha256(card.encode()).hexdigest()[:16])


def _own_card(folder: Path) -> str | None:
    with suppress(OSError, ValueError):
        text = (folder / CARD).read_text("utf-8")
        card = text.rpartition(_SEAL.partition("{}")[0])[0]
        return card if _sealed(card) == text else None
    return None
