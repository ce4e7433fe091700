"""The files of a tokenizer: each layout as one `tokenizer.json`, and what the files beside that declare."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import Error

END_OF_TEXT = "<|endoftext|>"
DEFINITION, CONFIG, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
GENERATION = "generation_config.json"
SETTINGS = (CONFIG, "special_tokens_map.json", "added_tokens.json", TEMPLATE, GENERATION)
VOCABULARIES = ("vocab.json", "merges.txt", "vocab.txt")
"""What stands for `tokenizer.json` in older folders."""

_BERT_TOKENS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ROLES = ("bos", "eos", *_BERT_TOKENS)

Files = Mapping[str, bytes]


@dataclass(frozen=True)
class Declared:
    """What the files beside `tokenizer.json` say."""

    roles: dict[str, str]
    """The text of the "eos" token and its kin."""
    special: list[str]
    added: dict[int, dict[str, Any]]
    end_ids: list[int]
    chat_template: str
    options: dict[str, Any]

    @classmethod
    def by(cls, files: Files) -> "Declared":
        config, mapped, added, generation = (_json(files, name) for name in SETTINGS if name != TEMPLATE)
        # As in transformers, the older map counts only beside a config that does not list the added tokens.
        options = config if "added_tokens_decoder" in config else config | mapped
        named = {role: _text(options[f"{role}_token"]) for role in _ROLES if options.get(f"{role}_token")}
        is_bert = "vocab.txt" in files or str(options.get("tokenizer_class")).startswith("Bert")
        roles = _BERT_TOKENS | named if is_bert else named
        others = options.get("extra_special_tokens") or options.get("additional_special_tokens") or []
        others = others.values() if isinstance(others, dict) else others
        entries = {index: added_token(text, index) for text, index in added.items()}
        for index, entry in config.get("added_tokens_decoder", {}).items():
            entries[int(index)] = added_token(entry["content"], int(index)) | entry
        ends = generation.get("eos_token_id", [])
        return cls(
            roles,
            [*roles.values(), *map(_text, others)],
            entries,
            ends if isinstance(ends, list) else [ends],
            files[TEMPLATE].decode("utf-8-sig") if TEMPLATE in files else _default_template(config),
            options,
        )


def read_folder(folder: Path) -> tuple[str, Files]:
    """The text of `tokenizer.json`, which is made if the folder has none, and the other files as they are."""
    files = {name: (folder / name).read_bytes() for name in (*SETTINGS, *VOCABULARIES) if (folder / name).is_file()}
    if (folder / DEFINITION).exists():
        return (folder / DEFINITION).read_text("utf-8-sig"), files
    if "vocab.json" in files and "merges.txt" in files:
        vocabulary = _json(files, "vocab.json")
        merges = [line for line in _lines(folder / "merges.txt") if line and not line.startswith("#version")]
        added = {END_OF_TEXT: vocabulary[END_OF_TEXT]} if END_OF_TEXT in vocabulary else {}
        return byte_level(vocabulary, merges, added | _json(files, "added_tokens.json")), files
    if "vocab.txt" in files:
        return _word_pieces(_lines(folder / "vocab.txt"), Declared.by(files)), files
    raise Error(
        f"{folder} has no tokenizer that gpt2nb reads: tokenizer.json, vocab.json with merges.txt, or vocab.txt. "
        "From any other kind, such as a sentencepiece model, transformers writes the first: "
        "AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
    )


def byte_level(vocabulary: dict[str, int], merges: list[str], added: dict[str, int]) -> str:
    """GPT-2's kind. Stored runs are known by this text, so it must not change."""
    stage = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    definition = {
        "version": "1.0",
        "added_tokens": [added_token(text, added[text]) for text in sorted(added, key=added.__getitem__)],
        "pre_tokenizer": stage,
        "decoder": stage,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
    return json.dumps(definition)


def _word_pieces(tokens: list[str], declared: Declared) -> str:
    """BERT's kind."""
    vocabulary, roles = {text: index for index, text in enumerate(tokens)}, declared.roles
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": declared.options.get("tokenize_chinese_chars", True),
            "strip_accents": declared.options.get("strip_accents"),
            "lowercase": declared.options.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            **{role: [roles[role], vocabulary[roles[role]]] for role in ("sep", "cls")},
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": roles["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    }
    return json.dumps(definition)


def added_token(text: str, token_id: int) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": text, "special": text == END_OF_TEXT, **flags}


def vocabulary_of(definition: Mapping[str, Any]) -> dict[str, int]:
    """Without the added tokens. A unigram model lists its tokens, each with a score."""
    tokens = definition["model"]["vocab"]
    return tokens if isinstance(tokens, dict) else {text: index for index, (text, _) in enumerate(tokens)}


def amendments(definition: Mapping[str, Any], declared: Declared) -> dict[str, Any]:
    """The parts of `tokenizer.json` that the other files overrule."""
    changed: dict[str, Any] = {}
    own, vocabulary = definition.get("added_tokens") or [], vocabulary_of(definition)
    wanted = {text: added_token(text, vocabulary[text]) for text in declared.special if text in vocabulary}
    wanted |= {entry["content"]: entry for entry in declared.added.values()}
    if missing := wanted.keys() - {entry["content"] for entry in own}:
        changed["added_tokens"] = sorted([*own, *map(wanted.__getitem__, missing)], key=lambda entry: entry["id"])
    stage, space = definition.get("pre_tokenizer") or {}, declared.options.get("add_prefix_space")
    if stage.get("type") == "ByteLevel" and isinstance(space, bool) and stage["add_prefix_space"] != space:
        changed["pre_tokenizer"] = stage | {"add_prefix_space": space}
    return changed


def with_added(files: Files, entries: list[dict[str, Any]]) -> Files:
    """Where a file lists the added tokens, transformers believes that and not `tokenizer.json`."""
    changed, config = dict(files), _json(files, CONFIG)
    if "added_tokens_decoder" in config:
        for entry in entries:
            config["added_tokens_decoder"][str(entry["id"])] = {key: entry[key] for key in entry if key != "id"}
        changed[CONFIG] = json.dumps(config, indent=1).encode()
    if "added_tokens.json" in files:
        added = _json(files, "added_tokens.json") | {entry["content"]: entry["id"] for entry in entries}
        changed["added_tokens.json"] = json.dumps(added, indent=1).encode()
    return changed


def _json(files: Files, name: str) -> dict[str, Any]:
    return dict(json.loads(files[name].decode("utf-8-sig"))) if name in files else {}


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8-sig").removesuffix("\n").split("\n")


def _text(token: str | Mapping[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _default_template(config: Mapping[str, Any]) -> str:
    found = config.get("chat_template") or ""
    return found if isinstance(found, str) else {each["name"]: each["template"] for each in found}.get("default", "")
