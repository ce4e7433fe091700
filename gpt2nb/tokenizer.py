"""GPT-2's byte-level BPE, on both the 0.x and the 1.x line of `tokenizers`."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from .errors import Error
from .files import Content, json_content

END_OF_TEXT = "<|endoftext|>"
IGNORED = -100
"""The label of a position that adds nothing to the loss."""

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_LETTERS = {byte: chr(byte) for byte in _VISIBLE} | {byte: chr(256 + index) for index, byte in enumerate(_HIDDEN)}
_LONGEST_CHARACTER = 4  # bytes


def spelled(text: str) -> str:
    """As in GPT-2's vocabulary, where each byte is a visible letter."""
    return "".join(_LETTERS[byte] for byte in text.encode())


class Tokenizer:
    """Text to ids and back. Immutable.

    It keeps the `tokenizer.json` that it came from and saves that, because tokenizers 1.x would write a newer format,
    which the 0.x line that transformers uses cannot read.
    """

    def __init__(self, definition: str) -> None:
        self._definition = definition

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer":
        """Read `tokenizer.json`, or else `vocab.json` with `merges.txt`."""
        try:
            if (folder / "tokenizer.json").exists():
                tokenizer = cls((folder / "tokenizer.json").read_text("utf-8-sig"))
            elif (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
                tokenizer = cls._from_vocabulary(folder)
            else:
                raise Error(
                    f"{folder} has no tokenizer. Put tokenizer.json there, or vocab.json and merges.txt; "
                    "in transformers, tokenizer.save_pretrained(folder) writes them."
                )
            tokenizer.eos_id  # noqa: B018 - builds the engine, so that damage shows now
        except Error:
            raise
        except Exception as error:  # tokenizers raises plain Exception
            raise Error(f"The tokenizer in {folder} is damaged: {error}. Copy or download it again.") from error
        return tokenizer

    @classmethod
    def _from_vocabulary(cls, folder: Path) -> "Tokenizer":
        vocabulary = json.loads((folder / "vocab.json").read_text("utf-8-sig"))
        lines = (folder / "merges.txt").read_text("utf-8-sig").split("\n")
        added = {END_OF_TEXT: vocabulary[END_OF_TEXT]} if END_OF_TEXT in vocabulary else {}
        if (path := folder / "added_tokens.json").exists():
            added |= json.loads(path.read_text("utf-8-sig"))
        return cls._byte_level(vocabulary, [line for line in lines if line and not line.startswith("#version")], added)

    @classmethod
    def of_bytes(cls, merges: Sequence[Sequence[str]] = ()) -> "Tokenizer":
        """One token for each byte, one for each pair of `spelled` tokens in `merges`, and the end of text."""
        tokens = dict.fromkeys([*_LETTERS.values(), *map("".join, merges), END_OF_TEXT])
        vocabulary = {text: index for index, text in enumerate(tokens)}
        return cls._byte_level(vocabulary, [" ".join(pair) for pair in merges], {END_OF_TEXT: vocabulary[END_OF_TEXT]})

    @classmethod
    def _byte_level(cls, vocabulary: dict[str, int], merges: list[str], added: dict[str, int]) -> "Tokenizer":
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        definition = {
            "version": "1.0",
            "added_tokens": [_added_token(text, added[text]) for text in sorted(added, key=added.__getitem__)],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
        }
        return cls(json.dumps(definition))

    @cached_property
    def _engine(self) -> Any:
        import tokenizers

        # A saved tokenizer may remember the truncation and padding of its last call.
        definition = json.loads(self._definition) | {"truncation": None, "padding": None}
        engine = tokenizers.Tokenizer.from_str(json.dumps(definition))
        return engine.compile() if hasattr(engine, "compile") else engine

    @cached_property
    def eos_id(self) -> int:
        """The id that starts and ends documents and turns."""
        for text in (END_OF_TEXT, "</s>"):
            if (found := self._engine.token_to_id(text)) is not None:
                return int(found)
        raise Error(f"This tokenizer has no {END_OF_TEXT} token, so it is not GPT-2's. Use the model's own tokenizer.")

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._definition.encode()).hexdigest()

    @cached_property
    def vocabulary_fingerprint(self) -> str:
        """The same for tokenizers that have the same tokens, however their files were written."""
        tokens = {*map(str, json.loads(self._definition)["model"]["vocab"]), *self.added_tokens}
        return hashlib.sha256(json.dumps(sorted(tokens)).encode()).hexdigest()

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The strings that always become one id."""
        return {token["content"]: token["id"] for token in json.loads(self._definition).get("added_tokens") or []}

    def __len__(self) -> int:
        return int(self._engine.get_vocab_size())

    def encode(self, text: str) -> list[int]:
        """The ids of `text`. `<|endoftext|>` and added tokens are one id each."""
        if not isinstance(text, str):
            raise Error(f"Only a string can be tokenized, not {type(text).__name__}.")
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, computed on all cores."""
        encode = getattr(self._engine, "encode_batch_fast", self._engine.encode_batch)
        try:
            return [encoding.ids for encoding in encode(list(texts), add_special_tokens=False)]
        except (TypeError, UnicodeError) as error:
            raise Error(
                "The text holds half of a surrogate pair, which is no character. "
                'Remove it with text.encode("utf-8", "ignore").decode().'
            ) from error

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, special tokens included."""
        return str(self._engine.decode([int(each) for each in ids], skip_special_tokens=False))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The text of each id. They join to `decode(ids)`: a character that spans several goes to the last of them."""
        pieces, start, given = [], 0, 0
        for end in range(1, len(ids) + 1):
            text = self.decode(ids[start:end])
            after = ids[end : end + _LONGEST_CHARACTER]
            is_cut = text.endswith("\ufffd") and text + self.decode(after) != self.decode([*ids[start:end], *after])
            pieces.append(text[given:-1] if is_cut else text[given:])
            start, given = (start, len(text) - 1) if is_cut else (end, 0)
        return pieces

    def with_tokens(self, tokens: Iterable[str]) -> "Tokenizer":
        """A tokenizer in which each of `tokens` is one id. Those that already are stay as they are."""
        new = [token for token in dict.fromkeys(tokens) if len(self.encode(token)) > 1]
        if not new:
            return self
        definition = json.loads(self._definition)
        definition["added_tokens"] += [_added_token(text, len(self) + index) for index, text in enumerate(new)]
        return Tokenizer(json.dumps(definition))

    def files(self) -> dict[str, Content]:
        """The files that transformers needs for this tokenizer, by name."""
        eos = self.decode([self.eos_id])
        config = {"tokenizer_class": "GPT2Tokenizer", "bos_token": eos, "eos_token": eos, "unk_token": eos}
        return {"tokenizer.json": [self._definition.encode()], "tokenizer_config.json": json_content(config)}

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Tokenizer, (self._definition,)


def _added_token(text: str, token_id: int) -> dict[str, object]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": text, "special": text == END_OF_TEXT, **flags}
