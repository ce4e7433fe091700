"""Tokenizing in chunks gives the ids of the whole, and the cache keeps them safe."""

import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2nb.batching import tokens
from gpt2nb.batching.tokens import tokenize
from gpt2nb.data import corpus
from gpt2nb.data.cache import cache_folder
from gpt2nb.data.corpus import read
from gpt2nb.data.read import decoding
from gpt2nb.errors import Error
from gpt2nb.tokenizer import Tokenizer

EOS, END = 50256, "<|endoftext|>"
TEXTS = ["One small poem", "and<|endoftext|>another"]
SCRAPS = [
    *" \n\n\t,.'-1é語。🤗\x85\x1c",
    "  ",
    "word",
    "it's",
    "'ll",
    "<|endoftext|>",
    "<new turn>",
    " " * 50,
    "=" * 50,
]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPT2NB_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def tokenizers(tokenizer):
    definition = json.loads(tokenizer.files()["tokenizer.json"][0])
    definition["pre_tokenizer"]["add_prefix_space"] = True
    return [tokenizer, tokenizer.with_tokens(["<new turn>"]), Tokenizer(json.dumps(definition))]


def whole(documents, tokenizer):
    return [EOS, *(each for document in documents for each in [*tokenizer.encode(document), EOS])]


def entries():
    return sorted(cache_folder().glob("*/*.tokens"))


def test_the_layout_of_ids_and_starts(tokenizer):
    calls = []
    found = tokenize(read(TEXTS), tokenizer, lambda *call: calls.append(call))
    assert found.ids.tolist() == whole(TEXTS, tokenizer)
    assert (found.starts.tolist(), found.starts.dtype) == ([0, 4, 8], np.int64)
    assert isinstance(found.ids, np.memmap) and not found.ids.flags.writeable
    assert calls == [(0, 39), (39, 39)]


@pytest.mark.parametrize("block", [1, 7, 1000])
def test_a_documents_own_markers_go_wherever_a_block_ends(tokenizer, block):
    text = f"one {END} two " * 20 + "three"
    with patch.object(tokens, "CHUNK", 10), patch.object(corpus, "BLOCK", block):
        found = tokenize(read([f"{END}{text}{END}\n", f"{END}four{END}"]), tokenizer)
    assert found.ids.tolist() == whole([text, "four"], tokenizer)


documents = st.lists(st.sampled_from(SCRAPS), min_size=1, max_size=80).map("".join).filter(str.strip)
documents = documents.filter(lambda text: END not in (text.strip()[: len(END)], text.strip()[-len(END) :]))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(documents, min_size=1, max_size=3), st.integers(1, 20), st.integers(1, 200), st.integers(0, 2))
def test_chunks_give_the_ids_of_the_whole(tokenizers, texts, chunk, block, which):
    shutil.rmtree(cache_folder(), ignore_errors=True)
    with patch.object(tokens, "CHUNK", chunk), patch.object(corpus, "BLOCK", block):
        found = tokenize(read(texts), tokenizers[which])
    assert found.ids.tolist() == whole(texts, tokenizers[which])
    assert np.diff(found.starts).tolist() == [len(tokenizers[which].encode(text)) + 1 for text in texts]


@pytest.mark.parametrize("boundary", range(100, 115))
def test_endoftext_is_one_id_across_a_read_boundary(tokenizer, tmp_path, monkeypatch, boundary):
    for module, name in (decoding, "PIECE"), (corpus, "BLOCK"), (tokens, "CHUNK"):
        monkeypatch.setattr(module, name, boundary)
    text = "word " * 20 + "<|endoftext|>" + "more " * 40
    (tmp_path / "a.txt").write_bytes(text.encode())
    ids = tokenize(read(tmp_path / "a.txt"), tokenizer).ids.tolist()
    assert ids == whole([text], tokenizer) and ids.count(EOS) == 3


@pytest.mark.parametrize("unit", ["word ", "語ではない。", "a,b", "GATTACA"])
def test_one_long_line_reaches_the_tokenizer_in_small_pieces(tokenizer, monkeypatch, unit):
    for module, name, value in (corpus, "BLOCK", 500), (tokens, "CHUNK", 100), (tokens, "LONGEST_WORD", 300):
        monkeypatch.setattr(module, name, value)
    with patch.object(Tokenizer, "encode_batch", autospec=True, side_effect=Tokenizer.encode_batch) as spy:
        ids = tokenize(read([unit * 1000]), tokenizer).ids.tolist()
    assert max(len(text) for call in spy.call_args_list for text in call.args[1]) < 400
    assert ids == whole([unit * 1000], tokenizer)


def test_tinyshakespeare_has_the_published_counts(tokenizer, shared_data):
    (text,) = found = read(shared_data / "tinyshakespeare.txt")
    cut = int(len(text) * 0.9)
    parts = tokenize(read([text[:cut], text[cut:]]), tokenizer)
    assert (np.diff(parts.starts) - 1).tolist() == [301_966, 36_059]
    assert len(tokenize(found, tokenizer).ids) == 301_966 + 36_059 + 2


def test_the_cache_is_keyed_by_content_and_tokenizer(tokenizers, tmp_path):
    plain, extended, _ = tokenizers
    (tmp_path / "a.txt").write_bytes("\r\n".join(TEXTS).encode("utf-16"))
    first = tokenize(read(TEXTS), plain)
    again = tokenize(read(tmp_path / "a.txt", separator="\n"), plain, lambda *_: pytest.fail("tokenized twice"))
    assert np.array_equal(again.ids, first.ids) and len(entries()) == 1
    assert np.array_equal(tokenize(read(TEXTS), extended).ids, first.ids) and len(entries()) == 2
    assert not np.array_equal(tokenize(read(TEXTS[::-1]), plain).ids, first.ids)


def test_ids_past_16_bits_survive(tokenizer, monkeypatch):
    monkeypatch.setattr(Tokenizer, "__len__", lambda self: 70_000)
    monkeypatch.setattr(Tokenizer, "encode_batch", lambda self, texts: [[69_999]])
    assert tokenize(read(["a"]), tokenizer).ids.tolist() == [EOS, 69_999, EOS]


def test_tokens_pickle_as_a_path(tokenizer):
    found = tokenize(read(["word " * 5000]), tokenizer)
    pickled = pickle.dumps(found)
    assert len(pickled) < 1000
    assert np.array_equal(pickle.loads(pickled).ids, found.ids)
    del found
    shutil.rmtree(cache_folder())
    with pytest.raises(Error, match="went away"):
        pickle.loads(pickled)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-5], lambda data: b"\1" + data[1:], lambda data: bytes(len(data))],
    ids=["emptied", "cut", "changed", "zeroed"],
)
@pytest.mark.parametrize("file", ["*.tokens", "*.json"])
def test_a_damaged_entry_is_rebuilt(tokenizer, damage, file):
    tokenize(read(TEXTS), tokenizer)
    (entry,) = cache_folder().glob(f"*/{file}")
    entry.write_bytes(damage(entry.read_bytes()))
    assert tokenize(read(TEXTS), tokenizer).ids.tolist() == whole(TEXTS, tokenizer)


def test_an_interrupt_leaves_nothing_and_a_crash_is_swept_up(tokenizer):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tokenize(read(TEXTS), tokenizer, interrupt)
    assert list(cache_folder().glob("*/*")) == []
    old, fresh = (cache_folder() / "v1" / f"{name}.partial" for name in ("old", "fresh"))
    old.touch(), fresh.touch(), os.utime(old, (0, 0))
    tokenize(read(TEXTS), tokenizer)
    assert fresh.exists() and not old.exists()


def test_writers_can_race(tokenizer):
    texts = ["word " * 5000]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: tokenize(read(texts), tokenizer).ids.tolist(), range(4)))
    assert results == [whole(texts, tokenizer)] * 4 and len(entries()) == 1


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps each user's cache folder private itself")
def test_other_users_cannot_read_the_cache(tokenizer):
    tokenize(read(TEXTS), tokenizer)
    (entry,) = entries()
    assert [path.stat().st_mode & 0o077 for path in (entry, entry.parent, cache_folder())] == [0, 0, 0]
    entry.parent.chmod(0o755)  # as older releases left it
    tokenize(read(TEXTS), tokenizer, lambda *_: pytest.fail("tokenized twice"))
    assert entry.parent.stat().st_mode & 0o077 == 0


def test_an_unusable_cache_folder_is_explained(tokenizer):
    cache_folder().touch()
    with pytest.raises(Error, match="set the environment variable GPT2NB_CACHE"):
        tokenize(read(TEXTS), tokenizer)


def test_the_default_folder_is_the_users(monkeypatch, tmp_path):
    monkeypatch.delenv("GPT2NB_CACHE")
    for variable in "XDG_CACHE_HOME", "LOCALAPPDATA":
        monkeypatch.setenv(variable, str(tmp_path))
    assert cache_folder() == tmp_path / "gpt2nb"
