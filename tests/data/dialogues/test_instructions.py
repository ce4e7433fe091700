"""Instruction records, templates, and naming the columns of a dialogue. All samples are model-written."""

import csv
import io
import json

import pytest

from gpt2nb.data.corpus import read
from gpt2nb.data.dialogues import holds_dialogues, read_dialogues
from gpt2nb.data.turns import Dialogue
from gpt2nb.errors import Error

pytestmark = pytest.mark.filterwarnings("error::gpt2nb.errors.Notice")

SONGS = [
    {"title": "Low Tide", "lyrics": "mud and gulls\nand one red boat", "year": 1999},
    {"title": "Attic", "lyrics": "dust on the trunk", "year": 2004},
]
PAIRS = [("is the bakery open ?", "not on mondays ."), ("hello", "good morning"), ("any bread left ?", "just rye .")]
PAIRS += [("shall we call or chat ?", "chat")]


def table(rows, delimiter=","):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    return file.getvalue()


WRITERS = {
    "a.json": json.dumps,
    "wrapped.json": lambda rows: json.dumps({"data": rows}),
    "a.jsonl": lambda rows: "\n".join(map(json.dumps, rows)),
    "a.csv": table,
    "a.tsv": lambda rows: table(rows, "\t"),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    ("first", "second", "answer", "optional"),
    [
        ("instruction", "input", "output", "input"),
        ("Instruction", "Input", "Response", "Input"),
        ("instruction", "context", "response", "context"),
        ("context", "question", "answer", "context"),
        ("question", "input", "output", "input"),
        ("instruction", "question", "answer", "instruction"),
    ],
)
def test_every_field_of_an_instruction_record_is_in_its_two_turns(save, name, first, second, answer, optional):
    whole = {answer: "Two geese.", second: "One goose.", first: "Double it."}
    path = save(name, WRITERS[name]([whole, whole | {optional: ""}]))
    alone = "One goose." if optional == first else "Double it."
    expected = [Dialogue(("Double it.\n\nOne goose.", "Two geese."), (), (1,)), Dialogue((alone, "Two geese."))]
    assert list(read_dialogues(path)) == expected
    assert holds_dialogues(path)


def test_a_system_prompt_and_a_history_are_read_but_not_learned():
    record = {"instruction": "And nine?", "output": 81, "system": "Square it.", "history": [["Three?", "9"]]}
    assert list(read_dialogues([record])) == [Dialogue(("Three?", "9", "And nine?", "81"), ("Square it.",), (3,))]


def test_a_prompt_and_its_completion_can_be_lists_of_messages():
    said = [("system", "Be brief"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
    messages = [{"role": role, "content": text} for role, text in said]
    found = read_dialogues([{"prompt": messages[:4], "completion": messages[4:]}])
    assert list(found) == [Dialogue(("a", "b", "c", "d"), ("Be brief",), (3,))]


@pytest.mark.parametrize("answer", ['["oak", "ash"]', '{"text": "oak", "count": 2}'])
def test_an_answer_in_json_is_learned_as_it_was_typed(answer):
    assert read_dialogues([{"question": "Which trees?", "answer": answer}])[0].turns == ("Which trees?", answer)


@pytest.mark.parametrize("columns", [{}, {"prompt": "question", "response": "answer"}])
def test_the_first_skipped_record_is_named(told, columns):
    rows = [{"question": f"Why {number}?", "answer": "" if number in (7, 9) else "So."} for number in range(1, 13)]
    found, notice = told(read_dialogues, rows, **columns)
    assert len(found) == 10 and "skipped 2 dialogues without a reply or a prompt, first in record 7." in notice


def test_an_unused_field_is_named_however_late_or_deep_it_comes(told):
    rows = [{"question": "Why?", "answer": "So.", "id": "q-1"}] * 300
    rows += [rows[0] | {"why": "a longer reason", "extra": {"tips": ["read it twice"]}}]
    assert "left out 'why', 'extra.tips'." in told(read_dialogues, rows)[1]
    assert "left out 'question', 'why', 'extra.tips'." in told(read, rows, column="answer")[1]
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "aside": "let me see"}]
    assert "left out 'aside'." in told(read_dialogues, [{"messages": messages}])[1]


def test_records_with_a_finished_text_stay_text(told):
    rows = [{"instruction": "Say hi.", "output": "Hi there.", "text": "Task: Say hi. Reply: Hi there."}]
    corpus, notice = told(read, rows)
    assert list(corpus) == [rows[0]["text"]] and "'instruction', 'output'" in notice and not holds_dialogues(rows)


@pytest.mark.parametrize("name", WRITERS)
def test_a_template_builds_each_record(save, name):
    corpus = read(save(name, WRITERS[name](SONGS)), template="{Title} {{{2}}}\n\n{lyrics}")
    assert list(corpus) == ["Low Tide {1999}\n\nmud and gulls\nand one red boat", "Attic {2004}\n\ndust on the trunk"]


def test_a_template_reaches_inner_keys_and_skips_empty_rows(told):
    rows = [{"song": SONGS[1]}, {"song": {"title": "", "lyrics": None}}, {"song": {"title": "Hum"}}]
    corpus, notice = told(read, rows, template="{song.title}: {lyrics}")
    assert list(corpus) == ["Attic: dust on the trunk", "Hum:"] and "skipped 1 record without text" in notice


@pytest.mark.parametrize(
    ("prompt", "response", "asked"),
    [
        ("setup", "Punch line", "Knock?"),
        (1, -1, "Knock?"),
        ("Tell a {topic} joke. {1}", "{2}", "Tell a door joke. Knock?"),
    ],
)
def test_prompt_and_response_take_names_positions_or_templates(save, told, prompt, response, asked):
    for source in (
        save("a.csv", "topic,setup,punch_line\ndoor,Knock?,Not now.\n"),
        [{"topic": "door", "setup": "Knock?", "punch_line": "Not now."}],
    ):
        found, notice = told(read_dialogues, source, prompt=prompt, response=response)
        assert list(found) == [Dialogue((asked, "Not now."))]
        is_in_doubt = prompt == 1 and not isinstance(source, list)  # positions do not vouch for a header
        assert ("as the header" in notice) == is_in_doubt
        assert ("left out 'topic'" in notice) == (asked == "Knock?")


def test_positions_can_swap_a_pair(save, told):
    for source in save("a.csv", "english,french\ncat,chat\ndog,chien\n"), [("cat", "chat"), ("dog", "chien")]:
        found, _ = told(read_dialogues, source, prompt=1, response=0)
        assert [each.turns for each in found] == [("chat", "cat"), ("chien", "dog")]


@pytest.mark.parametrize(
    ("reader", "options", "message"),
    [
        (read, {"template": "{titel}"}, "no column 'titel'. Did you mean 'title'.*'title', 'lyrics', 'year'"),
        (read, {"template": "title"}, "columns in braces"),
        (read, {"template": "{title}", "column": "lyrics"}, "in place of column="),
        (read_dialogues, {"prompt": "name", "response": 1}, "no column 'name'.*'title', 'lyrics', 'year'"),
        (read_dialogues, {"prompt": 0, "response": 3}, "no column '3'"),
        (read_dialogues, {"prompt": "title"}, "Pass both"),
        (read_dialogues, {}, "Name its columns with prompt= and response="),
    ],
)
def test_an_unknown_name_lists_those_that_exist(reader, options, message):
    with pytest.raises(Error, match=message):
        reader(SONGS, **options)


@pytest.mark.parametrize("first", range(2))
@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.txt", "\t"), ("a.csv", ";")])
def test_two_columns_without_a_header_are_prompt_and_response(save, told, name, delimiter, first):
    path = save(name, "".join(delimiter.join(pair) + "\n" for pair in PAIRS[first:]))
    found, notice = told(read_dialogues, path)
    assert [each.turns for each in found] == PAIRS[first:] and "found no header" in notice


@pytest.mark.parametrize(("title", "end"), [("Shop talk\n\n", "\n"), ("Shop talk\t\n", "\n"), ("", "\t\n")])
def test_pairs_as_spreadsheets_save_them(save, told, title, end):
    path = save("a.tsv", title + "".join("\t".join(pair) + end for pair in PAIRS[:3]))
    assert [each.turns for each in told(read_dialogues, path)[0]] == PAIRS[:3]


def test_bare_pairs_are_recognised_but_a_text_with_its_label_is_not(save):
    assert holds_dialogues(save("a.tsv", "is the bakery open ?\tnot on mondays .\nany bread left ?\tjust some rye .\n"))
    assert not holds_dialogues(save("b.tsv", "very good\tThe crust was crisp and the crumb was soft!\n" * 3))
