"""The measure of what a sample copies, against a search by brute force."""

import re
from itertools import combinations
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2nb.data import corpus
from gpt2nb.data.corpus import read
from gpt2nb.data.dialogues import read_dialogues
from gpt2nb.errors import Error

POEM = "The owl sat late on the garden wall\nand counted the <stars> for $5 each"
WORD = re.compile(r"語|[^ \n\t語]+")


def brute_force(text, documents, least):
    """For each word of the text, whether it is copied."""
    records = [WORD.findall(each) for document in documents for each in (document, document.partition("\n")[2])]
    words, documents = WORD.findall(text), [WORD.findall(document) for document in documents]
    flags = [False] * len(words)
    for start in range(len(words) - least + 1):
        run = words[start : start + least]
        if any(document[at : at + least] == run for document in documents for at in range(len(document))):
            flags[start : start + least] = [True] * least
    lines = [WORD.findall(line) for line in text.split("\n")]
    for first, last in combinations(range(len(lines) + 1), 2):
        start, end = (sum(map(len, lines[:line])) for line in (first, last))
        if words[start:end] in records:
            flags[start:end] = [True] * (end - start)
    return flags


scraps = st.sampled_from(["a ", "a ", "b ", "a", "\n", " \t", "é ", "語", "abcde ", "axcye ", "b" * 30])
texts = st.lists(scraps, max_size=25).map("".join)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.lists(texts.filter(str.strip), min_size=1, max_size=4), texts, st.integers(1, 5), st.integers(1, 60), st.data()
)
def test_it_agrees_with_brute_force(documents, text, least, block, data):
    text += data.draw(st.sampled_from(documents))[data.draw(st.integers(0, 9)) :]
    with patch.object(corpus, "BLOCK", block):
        found = read(documents).copied(text, least)
    flags = brute_force(text, documents, least)
    assert [any(start <= word.start() < end for start, end in found.spans) for word in WORD.finditer(text)] == flags
    assert found.share == (sum(flags) / len(flags) if flags else 0)


def test_spans_and_share():
    text = "So: sat late on the garden wall and  counted sheep"
    found = read([POEM]).copied(text)
    assert [text[start:end] for start, end in found.spans] == ["sat late on the garden wall and  counted"]
    assert (found.text, found.share) == (text, 0.8)
    assert read([POEM]).copied(text, min_words=9).spans == ()


def test_a_short_record_counts_only_whole():
    titles = read(["Blue Moon", "Red Sky at Night"])
    assert [titles.copied(text).share for text in (" Blue Moon\n", "Red Sky", "A Blue Moon", "")] == [1, 0, 0, 0]
    assert titles.copied("Blue Moon\nGreen Sun").spans == ((0, 9),)


def test_a_short_record_is_found_under_a_title():
    titled, bare = read(["Frost\n\nwhite grass\nno birds", "Noon\n\nhot tin"]), read(["white grass\nno birds"])
    sample = "Winter\n\nwhite grass\nno birds"
    assert titled.copied(sample).spans == bare.copied(sample).spans == ((8, 28),)
    assert [titled.copied(text).share for text in ("hot tin", "Noon", "white grass")] == [1, 0, 0]


def test_dialogues_compare_turn_by_turn():
    dialogues = read_dialogues([["Hello there", "Good day"]])
    assert [dialogues.copied(text).share for text in ("Good day", "there Good")] == [1, 0]


def test_it_shows_the_spans():
    found = read([POEM]).copied(f"<i> {POEM}")
    assert repr(found).startswith("94% is copied from the training data, in 1 span\n  'The owl")
    html = found._repr_html_()
    assert html.count("<mark") == 1 and "&lt;i&gt; <mark" in html and "&lt;stars&gt; for <span>$</span>5" in html
    assert repr(read([POEM]).copied("new")) == "Nothing is copied from the training data"


@pytest.mark.parametrize(("text", "least", "message"), [(["a"], 8, "one string"), ("a", 0, "min_words")])
def test_bad_arguments_are_explained(text, least, message):
    with pytest.raises(Error, match=message):
        read([POEM]).copied(text, least)
