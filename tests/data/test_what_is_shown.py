"""Examples as the model will see them, and notices about what looks wrong."""

import json
import re

import pytest

from gpt2nb.api.previews import preview
from gpt2nb.batching.rows import make_rows
from gpt2nb.batching.split import choose_held_out
from gpt2nb.batching.tokens import tokenize
from gpt2nb.batching.turn_format import TurnFormat
from gpt2nb.data.corpus import read
from gpt2nb.data.dialogues import read_dialogues
from gpt2nb.data.loading import load_data, report_markers
from gpt2nb.tokenizer import IGNORED

pytestmark = pytest.mark.filterwarnings("error::gpt2nb.errors.Notice")


def shown(displayed):
    return re.findall(r"example  (.*)", repr(displayed))


def trained(examples, tokenizer):
    """The first row of real training data as text, with brackets around the tokens that are targets."""
    batch = examples.batch([0], [0], fixed=False)
    ids, targets = batch.ids[0].tolist(), batch.targets[0].tolist()
    ids += [] if targets[-1] == IGNORED else targets[-1:]
    pieces = [(tokenizer.decode([each]), target != IGNORED) for each, target in zip(ids, [IGNORED, *targets])]
    return "".join(f"[[{text}]]" if is_target else text for text, is_target in pieces).replace("]][[", "")


def test_the_example_of_a_corpus_is_what_is_trained_on(tokenizer):
    corpus = read(["a wet dog"])
    tokens = tokenize(corpus, tokenizer)
    rows = make_rows(tokens, 32)
    assert shown(preview(corpus, rows, tokenizer)) == [trained(rows, tokenizer)]


@pytest.mark.parametrize("replies_only", [True, False])
@pytest.mark.parametrize("speakers", [(), ("U: ", "B: ")])
def test_the_example_of_a_dialogue_is_what_is_trained_on(tokenizer, speakers, replies_only):
    dialogues = read_dialogues(["System: Be kind", "User: hi", "Bot: hello", "User: tea?", "Bot: yes", "User: bye"])
    rows = make_rows(list(dialogues), 64, None, TurnFormat(tokenizer, speakers), replies_only)
    (text,) = shown(preview(dialogues, rows, tokenizer))
    assert text.replace("]][[", "") == trained(rows, tokenizer)


def test_data_shows_two_examples_and_its_text_stays_text(tokenizer):
    corpus, dialogues = read(["<b>one", "two", "three"]), read_dialogues([["<b>a", "b"], ["c", "d"], ["e", "f"]])
    assert shown(corpus) == ["<|endoftext|>[[<b>one<|endoftext|>]]", "<|endoftext|>[[two<|endoftext|>]]"]
    assert shown(dialogues) == ["<b>a<|endoftext|>[[b<|endoftext|>]]", "c<|endoftext|>[[d<|endoftext|>]]"]
    first = preview(dialogues, make_rows(list(dialogues), 64, turns=TurnFormat(tokenizer)), tokenizer)
    for each, marked in (corpus, "&lt;b&gt;one"), (dialogues, "b"), (first, "b"):
        assert re.search(f"<mark[^>]*>{marked}<span[^>]*>&lt;\\|endoftext\\|&gt;</span></mark>", each._repr_html_())
        assert "&lt;b&gt;" in each._repr_html_()


def test_markers_that_the_tokenizer_does_not_know_are_reported(save, told, tokenizer):
    path = save("a.txt", "<|begin|>a hymn [SEP] to toast<|endoftext|>\n")
    notice = told(read, path)[1]
    assert "does not know '<|begin|>', '[SEP]'," in notice and "add_tokens" in notice and "separator=" in notice
    corpus, _ = load_data(path, None, dialogues=False)
    assert "does not know '[SEP]'," in told(report_markers, corpus, tokenizer.with_tokens(["<|begin|>"]))[1]
    report_markers(corpus, tokenizer.with_tokens(["<|begin|>", "[SEP]"]))
    assert "'<|user|>'" in told(report_markers, read_dialogues([["<|user|>hi", "yo"]]), tokenizer)[1]


@pytest.mark.parametrize("name", ["text", "Title", "tweet_text"])
def test_a_column_name_above_one_record_a_line_is_reported(save, told, name):
    path = save("a.txt", f"{name}\nFog, again\nThe last bus\n")
    assert f"pass column={name!r}" in told(read, path, separator="\n")[1]
    assert list(read(path, column=name)) == ["Fog, again", "The last bus"]


@pytest.mark.parametrize(
    ("reader", "name", "content", "options"),
    [
        (read, "a.txt", "caf\ufffd\nna\ufffdve", {"separator": "\n"}),
        (read, "a.csv", "text\ncaf\ufffd\nna\ufffdve", {}),
        (read, "a.json", json.dumps(["caf\ufffd", "na\ufffdve"], ensure_ascii=False), {"separator": "f"}),
        (read_dialogues, "a.csv", "prompt,response\ncaf\ufffd,na\ufffdve", {}),
        (read_dialogues, "a.txt", "Ana: caf\ufffd\nBen: na\ufffdve", {}),
    ],
)
def test_odd_characters_are_counted_once(save, told, reader, name, content, options):
    assert "kept 2 replacement characters" in told(reader, save(name, content), **options)[1]


def test_a_text_too_short_to_validate_on_is_reported(told, tokenizer):
    tokens = tokenize(read(["just a few words"]), tokenizer)
    spans, notice = told(choose_held_out, tokens, None, 0)
    assert spans == [] and "only 5 tokens, too few to hold any out" in notice
    assert choose_held_out(tokens, 0.0, 0) == []
