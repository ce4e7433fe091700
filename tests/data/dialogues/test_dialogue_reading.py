"""`read_dialogues` on each format, and recognising dialogues in a bare path."""

import gzip
import json
import pickle
from contextlib import nullcontext

import pytest

from gpt2nb.data.dialogues import holds_dialogues, read_dialogues
from gpt2nb.data.read import decoding
from gpt2nb.data.turns import Dialogue
from gpt2nb.errors import Error, Notice

pytestmark = pytest.mark.filterwarnings("error::gpt2nb.errors.Notice")

TURNS = ("Un café", "¿Con leche?", "Sí, gracias", "Ya va")
ROLES = ("user", "assistant") * 2
MESSAGES = [{"role": role, "content": turn} for role, turn in zip(ROLES, TURNS)]
UTTERANCES = [
    {"history": TURNS[:1], "candidates": ["no", TURNS[1], TURNS[1]]},
    {"history": TURNS[:3], "candidates": [TURNS[3]]},
]
PERSONA_CHAT = {"personality": ["i brew"], "utterances": UTTERANCES}
ANYONE, BOT, LAST = Dialogue(TURNS, (), (1, 2, 3)), Dialogue(TURNS, (), (1, 3)), Dialogue(TURNS, (), (3,))
PERSONAL = Dialogue(TURNS, ("i brew",), (1, 3), {1: ("no",)})


def transcript(names, form="{}: {}\n"):
    return "".join(form.format(name, turn) for name, turn in zip(names * 2, TURNS))


def lines(value):
    return (json.dumps(value, ensure_ascii=False) + "\n") * 2


SHARE_GPT = [{"from": name, "value": turn} for name, turn in zip(("human", "gpt") * 2, TURNS)]
ROWS = "".join(f"{number};{role};{turn}\n" for number in (1, 2) for role, turn in zip(ROLES, TURNS))
TABLE = ",Response,context,context/0,context/1,context/2\n" + '0,Ya va,"Sí, gracias",¿Con leche?,Un café,\n' * 2
FORMATS = {
    "lists.jsonl": (lines(TURNS), ANYONE),
    "lists.json": (json.dumps([TURNS] * 2, indent=1), ANYONE),
    "keyed.jsonl": (lines({"id": 1, "Dialog": TURNS}), ANYONE),
    "messages.jsonl": (lines({"messages": MESSAGES}), BOT),
    "bare.jsonl": (lines(MESSAGES), BOT),
    "wrapped.json": (json.dumps({"conversations": [{"messages": MESSAGES}] * 2}), BOT),
    "sharegpt.json": (json.dumps([{"conversations": SHARE_GPT}] * 2), BOT),
    "persona.json": (json.dumps({"train": [PERSONA_CHAT] * 2}), PERSONAL),
    "table.csv": (TABLE, LAST),
    "rows.csv": ("dialogue_id;role;text\n" + ROWS, BOT),
    "cells.tsv": ("id\tmessages\n" + f"1\t{json.dumps(MESSAGES)}\n" * 2, BOT),
    "names.txt": ("\n".join([transcript(["Ana", "Dr. Ben"])] * 2), ANYONE),
    "timed.txt": ("\n".join([transcript(["Ana", "Ben"], "[9:15] {}: {}\n")] * 2), ANYONE),
    "roles.txt": ("---\n".join([transcript(["User", "Bot"])] * 2), BOT),
    "spaced.md": ("\n".join([transcript(["Human", "AI"], "**{}:** {}\n\n")] * 2), BOT),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_read_and_recognised(tmp_path, name, encoding):
    content, expected = FORMATS[name]
    path = tmp_path / f"{name}.gz"
    path.write_bytes(gzip.compress(content.replace("\n", "\r\n").encode(encoding)))
    with pytest.warns(Notice, match="not UTF-8") if encoding == "cp1252" and not content.isascii() else nullcontext():
        dialogues = read_dialogues(path)
    assert (list(dialogues), dialogues.name) == ([expected] * 2, name.partition(".")[0])
    assert holds_dialogues(str(path))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ([TURNS], ANYONE),
        (iter([TURNS]), ANYONE),
        ([ANYONE], ANYONE),
        (MESSAGES, BOT),
        ({"messages": MESSAGES}, BOT),
        (PERSONA_CHAT, PERSONAL),
        ([transcript(["Ana", "Ben"])], ANYONE),
        (transcript(["User", "Bot"]).splitlines(), BOT),
        ([{"response": TURNS[3], "context": TURNS[:3]}], LAST),
        ({"prompt": ["a"], "response": ["b"]}, Dialogue(("a", "b"))),
        ([[{"speaker": "USER", "text": "a"}, {"speaker": "SYSTEM", "text": "b"}]], Dialogue(("a", "b"))),
    ],
)
def test_objects_in_memory(source, expected):
    assert list(read_dialogues(source)) == [expected]


def test_the_tutorials_dataframe_runs_newest_first():
    pandas = pytest.importorskip("pandas")
    columns = ["response", "context", *(f"context/{index}" for index in range(12))]
    frame = pandas.DataFrame([[f"t{13 - index}" for index in range(14)], ["b", "a"] + [None] * 12], columns=columns)
    long, short = read_dialogues(frame[sorted(columns)])
    assert (long.turns, long.replies, short.turns) == (tuple(f"t{index}" for index in range(14)), (13,), ("a", "b"))
    assert holds_dialogues(frame)


@pytest.mark.parametrize("gap", ["", None])
def test_an_empty_context_joins_no_history_to_the_response(gap):
    row = {"response": "c", "context": gap, "context/0": "b", "context/1": "a"}
    assert list(read_dialogues([row])) == [Dialogue(("a", "b", "c"), (), (2,))]


def test_roles_are_sorted_out_and_reported():
    said = [("system", "Be brief"), ("assistant", "Hi"), ("user", "a"), ("User", "b"), ("assistant", None)]
    said += [("tool", "42"), ("assistant", [{"type": "text", "text": "c"}, {"type": "image"}]), ("user", "bye")]
    with pytest.warns(Notice) as caught:
        found = read_dialogues([[{"role": role, "content": text} for role, text in said], MESSAGES[:1], []])
    steps = {2: ({"role": "tool", "content": "42"},)}
    assert list(found) == [Dialogue(("Hi", "a\nb", "c", "bye"), ("Be brief",), (2,), tool_steps=steps)]
    (notice,) = caught
    for part in "1 turn without text", "joined 1 turn", "2 dialogues without", "1 message part":
        assert part in str(notice.message) and part in repr(found)


def test_json_lines_can_be_named_txt(tmp_path):
    (tmp_path / "a.txt").write_bytes(lines(TURNS).encode())
    with pytest.warns(Notice, match="read as JSON"):
        assert list(read_dialogues(tmp_path / "a.txt")) == [ANYONE] * 2


def test_a_blank_turn_does_not_swap_the_speakers():
    with pytest.warns(Notice, match="1 turn without text"):
        assert read_dialogues([["a", " ", "b", "c"]])[0].turns == ("a\nb", "c")


def test_persona_chat_histories_that_do_not_grow_stay_apart():
    utterances = [UTTERANCES[0], {"history": TURNS[2:3], "candidates": ["no", TURNS[3]]}]
    assert [each.turns for each in read_dialogues([{"utterances": utterances}])] == [TURNS[:2], TURNS[2:]]


def test_a_turn_of_a_transcript_can_have_several_lines(tmp_path):
    reply = "At 10:30, see\nhttps://example.invalid\n\nHere is your order: tea"
    (tmp_path / "a.txt").write_bytes(f"My chats\n\nAna: When?\nBen:\n{reply}\nAna:ok\n".encode())
    with pytest.warns(Notice, match="skipped 1 line that no speaker says, such as 'My chats'"):
        assert [each.turns for each in read_dialogues(tmp_path / "a.txt")] == [("When?", reply, "ok")]


def test_dialogues_are_a_sequence_that_displays_and_pickles():
    dialogues = read_dialogues([TURNS, PERSONA_CHAT])
    assert read_dialogues(dialogues) is dialogues
    assert (len(dialogues), dialogues[-1], list(dialogues[:1])) == (2, PERSONAL, [ANYONE])
    assert list(pickle.loads(pickle.dumps(dialogues))) == [ANYONE, PERSONAL]
    assert "2 dialogues, 8 turns, 5 to learn" in repr(dialogues) and "¿Con leche?" in dialogues._repr_html_()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "a.jsonl is empty"),
        ("a.jsonl", '["alone"]\n["too"]', "skipped 2 dialogues without a reply"),
        ("a.jsonl", '{"text": "prose"}', "Record 1 of a.jsonl is not a dialogue: it has 'text'"),
        ("a.jsonl", '[{"role": "user", "words": "a"}]\n' * 2, "Each needs 'role' and 'content'"),
        ("a.csv", "response,context/0\nsure thing,hello there\n", "it has 'response', 'context/0'"),
        ("a.json", "[[[1]]]", "where a turn's text should be"),
        ("a.txt", "Just some prose.\nAnd more.", "a.txt is not a transcript"),
        ("a.txt", "%PDF-1.4", "is a PDF"),
    ],
)
def test_bad_files_are_refused_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content.encode())
    with pytest.raises(Error, match=message):
        read_dialogues(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("play.txt", "ANA: Hello.\nBEN: Go.\n(He leaves.)\nANA: Wait.\nBEN: No.\n"),
        ("cast.txt", "ANA: Hello.\nBEN: Go.\nCY: Stay.\n" * 3),
        ("verse.txt", "ANA:\nHello.\n\nBEN:\nGo.\n\n" * 3),
        ("poems.txt", "Title: Rain\nAuthor: Ana\nTitle: Sun\nAuthor: Ben\n"),
        ("quotes.csv", "author,text\nAna,Life is short\nBen,Art is long\n"),
        ("strings.json", '["one poem", "another poem"]'),
        ("records.jsonl", '{"text": "a poem"}\n'),
        ("broken.json", "[{"),
        ("empty.txt", ""),
        ("binary.txt", "%PDF-"),
    ],
)
def test_other_files_are_not_taken_for_dialogues(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert not holds_dialogues(tmp_path / name)


def test_a_glance_is_safe_and_short(tmp_path, monkeypatch):
    once = iter([TURNS])
    assert not any(map(holds_dialogues, [once, None, 3, [], list(TURNS), str(tmp_path / "missing.txt")]))
    assert next(once) == TURNS and holds_dialogues([TURNS])
    monkeypatch.setattr(decoding, "PIECE", 200)
    for content in json.dumps({"train": [PERSONA_CHAT] * 50}), lines({"messages": MESSAGES}) * 50:
        (tmp_path / "a.json").write_bytes(content.encode() + b"\xff never read")
        assert holds_dialogues(tmp_path / "a.json")


def test_the_outside_corpora(shared_data):
    recognised = {path.name for path in shared_data.glob("*.*") if holds_dialogues(path)}
    assert recognised == {"coffee_orders.jsonl", "spanish_dialogues.jsonl", "personachat_example.json"}
    coffee, (persona,), spanish = (read_dialogues(shared_data / name) for name in sorted(recognised))
    assert (len(coffee), sum(len(each.replies) for each in coffee)) == (1500, 2809)
    assert (len(spanish), spanish[0].turns[0]) == (13, "Buenos días, ¿cómo estás?")
    assert (len(persona.persona), persona.replies) == (4, (1, 3, 5))
    assert [len(wrong) for wrong in persona.distractors.values()] == [19] * 3
