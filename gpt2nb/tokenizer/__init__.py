"""A model's tokenizer, as its own files declare it, on both the 0.x and the 1.x line of `tokenizers`."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from ..errors import Error
from ..files import Content, damaged, json_content
from . import files as tokenizer_files
from .chat_template import OURS, ChatTemplate
from .files import CONFIG, DEFINITION, END_OF_TEXT, GENERATION, Declared, Files, added_token, vocabulary_of

IGNORED = -100
"""The label of a position that adds nothing to the loss."""
CUT = "\ufffd"
"""What a part of a character decodes to."""

# GPT-2's vocabulary spells a printable byte as itself, and gives each other byte a letter from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_LETTERS = {byte: chr(byte) for byte in _VISIBLE} | {byte: chr(256 + index) for index, byte in enumerate(_HIDDEN)}
_LONGEST_CHARACTER = 4  # bytes
_USUAL_ENDS = (END_OF_TEXT, "</s>")


def spelled(text: str) -> str:
    """Spell `text` as GPT-2's vocabulary does, with one visible letter for each byte."""
    return "".join(_LETTERS[byte] for byte in text.encode())


def shared_length(rows: Sequence[Sequence[int]]) -> int:
    """Count the ids with which all rows start."""
    differing = (place for place, ids in enumerate(zip(*rows)) if len(set(ids)) > 1)
    return next(differing, min(map(len, rows)))


class Tokenizer:
    """Turns text into ids and back. It is immutable.

    It keeps the files that it came from and saves those, because tokenizers 1.x would write a newer format, which
    the 0.x line that transformers uses cannot read.
    """

    def __init__(self, definition: str, files: Files | None = None) -> None:
        self._definition = definition
        self._files = files or {}

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer":
        try:
            tokenizer = cls(*tokenizer_files.read_folder(folder))
            tokenizer.eos_id  # noqa: B018 - builds the engine, so that damage shows now
        except Error:
            raise
        except Exception as error:  # tokenizers raises plain Exception
            raise damaged(f"The tokenizer in {folder}", error) from error
        return tokenizer

    @classmethod
    def of_bytes(cls, merges: Sequence[Sequence[str]] = ()) -> "Tokenizer":
        """Make a tokenizer with one token for each byte, each pair of `spelled` tokens in `merges`, and the end."""
        tokens = dict.fromkeys([*_LETTERS.values(), *map("".join, merges), END_OF_TEXT])
        vocabulary = {text: index for index, text in enumerate(tokens)}
        added = {END_OF_TEXT: vocabulary[END_OF_TEXT]}
        return cls(tokenizer_files.byte_level(vocabulary, [" ".join(pair) for pair in merges], added))

    @cached_property
    def _declared(self) -> Declared:
        return Declared.by(self._files)

    @cached_property
    def _amendments(self) -> dict[str, Any]:
        return tokenizer_files.amendments(json.loads(self._definition), self._declared)

    def _amended(self) -> dict[str, Any]:
        return json.loads(self._definition) | self._amendments

    @cached_property
    def _engine(self) -> Any:
        import tokenizers

        # A saved tokenizer may remember the truncation and padding of its last call.
        engine = tokenizers.Tokenizer.from_str(json.dumps(self._amended() | {"truncation": None, "padding": None}))
        return engine.compile() if hasattr(engine, "compile") else engine  # only tokenizers 1.x compiles

    # The special tokens

    def _first_id(self, *texts: str | None) -> int | None:
        """Return the id of the first of `texts` that is a token."""
        ids = (self._engine.token_to_id(text) for text in texts if text)
        return next((int(each) for each in ids if each is not None), None)

    @cached_property
    def eos_id(self) -> int:
        """The id that ends documents and turns."""
        roles = self._declared.roles
        found = self._first_id(roles.get("eos"), *_USUAL_ENDS, roles.get("sep"), "[SEP]")
        if found is None:
            raise Error(f'This tokenizer has no token to end a text with. Name one as "eos_token" in its {CONFIG}.')
        return found

    @cached_property
    def bos_id(self) -> int | None:
        """The id that the model expects before every text, if there is one. GPT-2 has none."""
        roles = self._declared.roles
        bos = self._first_id(roles.get("bos"))
        inserted = self._engine.encode_batch([""], add_special_tokens=True)[0].ids
        if inserted and (not roles or inserted[0] in (bos, self._first_id(roles.get("cls")))):
            return int(inserted[0])
        return bos if self._declared.options.get("add_bos_token") is True else None

    @property
    def start_id(self) -> int:
        """The id that a document is read after."""
        return self.eos_id if self.bos_id is None else self.bos_id

    @property
    def pad_id(self) -> int | None:
        """The id that other libraries pad with. gpt2nb masks padding by its position, and needs none."""
        return self._first_id(self._declared.roles.get("pad"))

    @cached_property
    def end_ids(self) -> tuple[int, ...]:
        """The ids that end generation: EOS, those in `generation_config.json`, and the one that closes a reply."""
        others = list(self._declared.end_ids)
        if self.chat_template:
            with suppress(Error):  # `chat` reports a template that fails
                exchange = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply"}]
                after = self.chat_template.render(exchange).rpartition("Reply")[2]
                others += self.encode(after.strip())[:1]
        # Many a config still has GPT-2's 50256, where its own tokenizer has an ordinary word.
        others = [each for each in others if each in self.added_tokens.values()]
        return tuple(dict.fromkeys([self.eos_id, *others]))

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        """The model's own chat template. One that `save` wrote does not count: it only repeats our turn format."""
        source = self._declared.chat_template
        if not source or source.startswith(OURS):
            return None
        return ChatTemplate(source, {"eos": self.decode([self.eos_id]), **self._declared.roles})

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The strings that always become one id."""
        return {token["content"]: token["id"] for token in self._amended().get("added_tokens") or []}

    @cached_property
    def special_tokens(self) -> set[str]:
        """The added tokens that the tokenizer's files mark as special. They give structure, and are not text."""
        return {token["content"] for token in self._amended().get("added_tokens") or [] if token.get("special")}

    # What stored tokens and runs are known by

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._definition.encode()).hexdigest()

    @cached_property
    def peculiarities(self) -> list[str]:
        """The settings outside `tokenizer.json` that change a corpus's ids. OpenAI's tokenizer has none."""
        is_usual = not self._amendments and self.start_id == self.eos_id == self._first_id(*_USUAL_ENDS)
        return [] if is_usual else [json.dumps([self._amendments, self.start_id, self.eos_id])]

    @cached_property
    def vocabulary_fingerprint(self) -> str:
        """A hash of the tokens alone, which does not depend on how the files were written."""
        tokens = {*vocabulary_of(json.loads(self._definition)), *self.added_tokens}
        return hashlib.sha256(json.dumps(sorted(tokens)).encode()).hexdigest()

    def __len__(self) -> int:
        return int(self._engine.get_vocab_size())

    # Text to ids

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`. Special and added tokens are one id each."""
        if not isinstance(text, str):
            raise Error(f"Only a string can be tokenized, not {type(text).__name__}.")
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text, computed on all cores."""
        encode = getattr(self._engine, "encode_batch_fast", self._engine.encode_batch)
        try:
            return [encoding.ids for encoding in encode(list(texts), add_special_tokens=False)]
        except (TypeError, UnicodeError) as error:
            raise Error(
                "The text holds half of a surrogate pair, which is no character. "
                'Remove it with text.encode("utf-8", "ignore").decode().'
            ) from error

    def opened(self, ids: Sequence[int]) -> list[int]:
        """Return `ids` as the start of a text: after the `bos_id`, if the model expects one."""
        return list(ids) if self.bos_id is None or list(ids[:1]) == [self.bos_id] else [self.bos_id, *ids]

    # Ids to text

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, special tokens included."""
        return str(self._engine.decode([int(each) for each in ids], skip_special_tokens=False))

    def continuation(self, ids: Iterable[int]) -> str:
        """Return the text that `ids` add after other tokens. Many tokenizers' `decode` drops a leading space."""
        return self.decode([self.eos_id, *ids])[self._eos_length :]

    @cached_property
    def _eos_length(self) -> int:
        return len(self.decode([self.eos_id]))

    @cached_property
    def spaced_ids(self) -> list[int]:
        """The tokens that begin with a space."""
        return [each for each in range(len(self)) if self.continuation([each]).startswith(" ")]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return the text of each id. They join to `decode(ids)`: a character that spans several goes to the last."""
        pieces = []
        start = 0  # the first id after the last whole character
        given = 0  # how much of the text since `start` earlier pieces hold
        for end in range(1, len(ids) + 1):
            decode = self.continuation if start else self.decode
            text = decode(ids[start:end])
            following = ids[end : end + _LONGEST_CHARACTER]
            # U+FFFD may also be in the text itself. It is half a character only if the following ids change it.
            is_cut = text.endswith(CUT) and any(
                text + self.continuation(following[:more]) != decode([*ids[start:end], *following[:more]])
                for more in range(1, len(following) + 1)
            )
            if is_cut:
                pieces.append(text.rstrip(CUT)[given:])
                given += len(pieces[-1])
            else:
                pieces.append(text[given:])
                start = end
                given = 0
        return pieces

    # Changing and saving

    def with_tokens(self, tokens: Iterable[str]) -> "Tokenizer":
        """Return a tokenizer in which each of `tokens` is one id. Those that already are keep their ids."""
        new = [token for token in dict.fromkeys(tokens) if not self._is_one_token(token)]
        if not new:
            return self
        definition = self._amended()
        known = vocabulary_of(definition)
        unused = count(len(self))
        entries = [added_token(text, known[text] if text in known else next(unused)) for text in new]
        definition["added_tokens"] = [*(definition.get("added_tokens") or []), *entries]
        return Tokenizer(json.dumps(definition), tokenizer_files.with_added(self._files, entries))

    def with_added_tokens_renamed(self, names: Mapping[str, str]) -> "Tokenizer":
        """Return a tokenizer whose added tokens have these new names. Their ids may change."""
        definition = self._amended()
        known = vocabulary_of(definition)
        unused = count(len(known))
        entries = []
        for entry in definition["added_tokens"]:
            name = names[entry["content"]]
            entries.append(entry | {"content": name, "id": known[name] if name in known else next(unused)})
        return Tokenizer(json.dumps(definition | {"added_tokens": entries, "post_processor": None}))

    def _is_one_token(self, text: str) -> bool:
        ids = self.encode(text)
        return text in self.added_tokens or (len(ids) == 1 and self.decode(ids).strip() == text.strip())

    def files(self) -> dict[str, Content]:
        """Return the files that transformers needs for this tokenizer, by name."""
        files: dict[str, Content] = {DEFINITION: [self._definition.encode()], CONFIG: json_content(self._config())}
        return files | {name: [content] for name, content in tokenizer_files.without_paths(self._files).items()}

    def config_for_others(self) -> dict[str, Any]:
        """Return a `tokenizer_config.json` with which transformers can batch, and in which no template hides ours."""
        config: dict[str, Any] = json.loads(b"".join(self.files()[CONFIG]).decode("utf-8-sig"))
        if self.chat_template:  # llama.cpp's converter would prefer it to the file of its own
            config.pop("chat_template", None)
        if self.pad_id is None:
            config["pad_token"] = self.decode([self.eos_id])
        return config

    def with_ends_of(self, base: Path) -> "Tokenizer":
        """Return an adapter's tokenizer with the end tokens of its base model, unless it names its own."""
        if GENERATION in self._files or not (base / GENERATION).is_file():
            return self
        return Tokenizer(self._definition, {**self._files, GENERATION: (base / GENERATION).read_bytes()})

    def _config(self) -> dict[str, str]:
        """Return a `tokenizer_config.json` for a folder that came without one.

        transformers rebuilds any `GPT2Tokenizer` as OpenAI's kind, so only a tokenizer of that kind gets that class.
        """
        eos = self.decode([self.eos_id])
        stage = json.loads(self._definition).get("pre_tokenizer") or {}
        if stage.get("type") == "ByteLevel" and not stage["add_prefix_space"] and self.bos_id is None:
            return {"tokenizer_class": "GPT2Tokenizer", "bos_token": eos, "eos_token": eos, "unk_token": eos}
        roles = {"bos": self.decode([self.start_id]), "eos": eos, **self._declared.roles}
        return {"tokenizer_class": "PreTrainedTokenizerFast"} | {f"{role}_token": roles[role] for role in roles}

    def __reduce__(self) -> tuple[type, tuple[str, Files]]:
        return Tokenizer, (self._definition, self._files)
