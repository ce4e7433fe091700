"""Reading a tokenizer's files: any layout becomes one `tokenizer.json`, which the files beside it may amend."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import Error
from .chat_template import without_defaults

END_OF_TEXT = "<|endoftext|>"
DEFINITION = "tokenizer.json"
CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
GENERATION = "generation_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"
SETTINGS = (CONFIG, _SPECIAL_TOKENS, _ADDED_TOKENS, TEMPLATE, GENERATION)
VOCABULARIES = ("vocab.json", "merges.txt", "vocab.txt")
"""What stands for `tokenizer.json` in older folders."""

_BERT_TOKENS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ROLES = ("bos", "eos", *_BERT_TOKENS)

Files = Mapping[str, bytes]


@dataclass(frozen=True)
class Declared:
    """What the files beside `tokenizer.json` say."""

    roles: dict[str, str]
    """The text of each special token, by its role: "eos", "bos", "pad" and so on."""
    special: list[str]
    added: dict[int, dict[str, Any]]
    """The added tokens by id, as `tokenizer.json` would list them."""
    end_ids: list[int]
    chat_template: str
    options: dict[str, Any]

    @classmethod
    def by(cls, files: Files) -> "Declared":
        config = _json(files, CONFIG)
        older_map = _json(files, _SPECIAL_TOKENS)
        # As in transformers, the older map counts only beside a config that does not list the added tokens.
        options = config if "added_tokens_decoder" in config else config | older_map

        roles = {role: _text(options[f"{role}_token"]) for role in _ROLES if options.get(f"{role}_token")}
        if "vocab.txt" in files or str(options.get("tokenizer_class")).startswith("Bert"):
            roles = _BERT_TOKENS | roles
        others = options.get("extra_special_tokens") or options.get("additional_special_tokens") or []
        if isinstance(others, dict):
            others = others.values()

        added = {index: added_token(text, index) for text, index in _json(files, _ADDED_TOKENS).items()}
        for index, entry in config.get("added_tokens_decoder", {}).items():
            added[int(index)] = added_token(entry["content"], int(index)) | entry

        ends = _json(files, GENERATION).get("eos_token_id", [])
        return cls(
            roles=roles,
            special=[*roles.values(), *map(_text, others)],
            added=added,
            end_ids=ends if isinstance(ends, list) else [ends],
            chat_template=files[TEMPLATE].decode("utf-8-sig") if TEMPLATE in files else _default_template(config),
            options=options,
        )


def read_folder(folder: Path) -> tuple[str, Files]:
    """Return the text of `tokenizer.json`, which is made if the folder has none, and the other files."""
    files = {name: (folder / name).read_bytes() for name in (*SETTINGS, *VOCABULARIES) if (folder / name).is_file()}
    if TEMPLATE in files:
        files[TEMPLATE] = without_defaults(files[TEMPLATE].decode()).encode()
    if (folder / DEFINITION).exists():
        return (folder / DEFINITION).read_text("utf-8-sig"), files
    if "vocab.json" in files and "merges.txt" in files:
        vocabulary = _json(files, "vocab.json")
        merges = [line for line in _lines(folder / "merges.txt") if line and not line.startswith("#version")]
        added = {END_OF_TEXT: vocabulary[END_OF_TEXT]} if END_OF_TEXT in vocabulary else {}
        return byte_level(vocabulary, merges, added | _json(files, _ADDED_TOKENS)), files
    if "vocab.txt" in files:
        return _word_pieces(_lines(folder / "vocab.txt"), Declared.by(files)), files
    raise Error(
        f"{folder} has no tokenizer that gpt2nb reads: tokenizer.json, vocab.json with merges.txt, or vocab.txt. "
        "From any other kind, such as a sentencepiece model, transformers writes the first: "
        "AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
    )


def byte_level(vocabulary: dict[str, int], merges: list[str], added: dict[str, int]) -> str:
    """Return the `tokenizer.json` of a byte-level BPE. Stored runs are known by this text, so it must not change."""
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
    """Return the `tokenizer.json` of BERT's WordPiece."""
    vocabulary = {text: index for index, text in enumerate(tokens)}
    roles = declared.roles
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
    """Return each token's id, without the added tokens. A unigram model lists its tokens, each with a score."""
    tokens = definition["model"]["vocab"]
    return tokens if isinstance(tokens, dict) else {text: index for index, (text, _) in enumerate(tokens)}


def amendments(definition: Mapping[str, Any], declared: Declared) -> dict[str, Any]:
    """Return new values for the parts of `tokenizer.json` that the other files overrule."""
    changed: dict[str, Any] = {}
    vocabulary = vocabulary_of(definition)
    wanted = {text: added_token(text, vocabulary[text]) for text in declared.special if text in vocabulary}
    wanted |= {entry["content"]: entry for entry in declared.added.values()}
    listed = definition.get("added_tokens") or []
    missing = [wanted[text] for text in wanted.keys() - {entry["content"] for entry in listed}]
    if missing:
        changed["added_tokens"] = sorted([*listed, *missing], key=lambda entry: entry["id"])

    stage = definition.get("pre_tokenizer") or {}
    space = declared.options.get("add_prefix_space")
    if stage.get("type") == "ByteLevel" and isinstance(space, bool) and stage["add_prefix_space"] != space:
        changed["pre_tokenizer"] = stage | {"add_prefix_space": space}
    return changed


def with_added(files: Files, entries: list[dict[str, Any]]) -> Files:
    """Return `files` with `entries` in each list of added tokens. transformers trusts those over `tokenizer.json`."""
    changed = dict(files)
    config = _json(files, CONFIG)
    if "added_tokens_decoder" in config:
        for entry in entries:
            config["added_tokens_decoder"][str(entry["id"])] = {key: entry[key] for key in entry if key != "id"}
        changed[CONFIG] = json.dumps(config, indent=1).encode()
    if _ADDED_TOKENS in files:
        added = _json(files, _ADDED_TOKENS) | {entry["content"]: entry["id"] for entry in entries}
        changed[_ADDED_TOKENS] = json.dumps(added, indent=1).encode()
    return changed


def without_paths(files: Files) -> Files:
    """Return `files` without the notes that transformers leaves in a config of where it was read from."""
    config = _json(files, CONFIG)
    kept = {key: value for key, value in config.items() if not (value and key.endswith(("name_or_path", "_file")))}
    return files if kept == config else {**files, CONFIG: json.dumps(kept, indent=1).encode()}


def _json(files: Files, name: str) -> dict[str, Any]:
    return dict(json.loads(files[name].decode("utf-8-sig"))) if name in files else {}


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8-sig").removesuffix("\n").split("\n")


def _text(token: str | Mapping[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _default_template(config: Mapping[str, Any]) -> str:
    """Return the config's chat template or, of several that have names, the default."""
    found = config.get("chat_template") or ""
    return found if isinstance(found, str) else {each["name"]: each["template"] for each in found}.get("default", "")
