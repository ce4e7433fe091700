"""Each remedy that a reader's message offers works when it is tried. All samples are model-written."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from gpt2nb import read, read_dialogues
from gpt2nb.data.read import decoding
from gpt2nb.errors import Error

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.errors.Notice")

TEA = [{"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Please."}]
CHAT = json.dumps({"messages": TEA})
PAIR = {"question": "Is it far?", "answer": "A mile or so.", "extra": {"hint": "ask at the inn"}}
WIDE = "id,text\n1,Hello, world\n"
CAFE = "Ещё чаю?".encode("cp1251")


def said(told, reader, *arguments, **options):
    """The reader's error, or else its notice."""
    try:
        return told(reader, *arguments, **options)[1]
    except Error as error:
        return str(error)


def texts(data):
    return [each if isinstance(each, str) else each.turns for each in data]


# A reader, a file, its options and the offer; then what changes when the offer is taken, and the result.
REMEDIES = {
    "column": (
        (read, "a.json", json.dumps([PAIR]), {}, "column= with one of 'question', 'answer', 'extra.hint'"),
        ({"column": "extra.hint"}, ["ask at the inn"]),
    ),
    "another column": (
        (read, "a.csv", "by,verse\nIda,rain on the roof\n", {}, "Pass column= for another"),
        ({"column": "by"}, ["Ida"]),
    ),
    "template": (
        (read, "a.json", json.dumps([PAIR]), {"column": "answer"}, r"pass template='{answer}\n{question}'"),
        ({"template": "{answer}\n{question}"}, ["A mile or so.\nIs it far?"]),
    ),
    "as the answer": (
        (read, "a.csv", "text,mood\nSun!,glad\n", {}, "read_dialogues with prompt='{text}', response='{mood}'"),
        ({"reader": read_dialogues, "prompt": "{text}", "response": "{mood}"}, [("Sun!", "glad")]),
    ),
    "in the prompt": (
        (read_dialogues, "a.json", json.dumps([PAIR]), {}, r"prompt='{question}\n\n{extra.hint}', response="),
        (
            {"prompt": "{question}\n\n{extra.hint}", "response": "answer"},
            [("Is it far?\n\nask at the inn", "A mile or so.")],
        ),
    ),
    "name the columns": (
        (read_dialogues, "a.json", '[{"riddle": "Why?", "punch": "So."}]', {}, "Name its columns with prompt="),
        ({"prompt": "riddle", "response": "punch"}, [("Why?", "So.")]),
    ),
    "prompt too": (
        (read_dialogues, "a.csv", "riddle,punch\nWhy?,So.\n", {"response": "punch"}, "Pass prompt= too"),
        ({"prompt": "riddle", "response": "punch"}, [("Why?", "So.")]),
    ),
    "read_dialogues": (
        (read, "a.jsonl", CHAT, {}, "holds the text. If the rows are conversations or instructions, use read_dial"),
        ({"reader": read_dialogues}, [("Tea?", "Please.")]),
    ),
    "read_dialogues for lists": (
        (read, "a.json", '[["a", "b"]]', {}, "for conversations, use read_dialogues"),
        ({"reader": read_dialogues}, [("a", "b")]),
    ),
    "read for prose": ((read_dialogues, "a.txt", "Some prose.", {}, "use read"), ({"reader": read}, ["Some prose."])),
    "read for records": (
        (read_dialogues, "a.json", '[{"text": "Some prose."}]', {}, "use read"),
        ({"reader": read}, ["Some prose."]),
    ),
    "first line": ((read, "a.txt", "text\nFog\n", {}, "pass column='text'"), ({"column": "text"}, ["Fog"])),
    "a header after all": (
        (read, "a.csv", "2024,verse\n1,rain on the roof\n", {}, "If '2024,verse' is one, name a column of it"),
        ({"column": "verse"}, ["rain on the roof"]),
    ),
    "names above": (
        (read, "a.csv", "line,ligne\ndog,chien\n", {"column": 0}, "put names above it and use those"),
        ({"content": "en,fr\nline,ligne\ndog,chien\n", "column": "en"}, ["line", "dog"]),
    ),
    "quote the cell": (
        (read, "a.csv", WIDE, {}, "in double quotes"),
        ({"content": 'id,text\n1,"Hello, world"\n'}, ["Hello, world"]),
    ),
    "whole lines": (
        (read, "a.csv", WIDE, {}, "name the file .txt and pass separator="),
        ({"name": "a.txt", "separator": "\n"}, ["id,text", "1,Hello, world"]),
    ),
    "close the quote": (
        (read, "a.csv", 'id,text\n1,"a 5" nail\n2,"b\n', {}, "double each quote inside it"),
        ({"content": 'id,text\n1,"a 5"" nail"\n2,"b"\n'}, ['a 5" nail', "b"]),
    ),
    "a wrong guess": (
        (read, "a.txt", CAFE, {}, "looks wrong, pass encoding="),
        ({"encoding": "cp1251"}, ["Ещё чаю?"]),
    ),
    "a wrong encoding": (
        (read, "a.txt", CAFE, {"encoding": "utf-8"}, 'as in encoding="cp1251"'),
        ({"encoding": "cp1251"}, ["Ещё чаю?"]),
    ),
    "leave out bot": (
        (read_dialogues, "a.json", '{"utterances": [{"history": ["a"], "candidates": ["b"]}]}', {"bot": "x"}, "leave"),
        ({}, [("a", "b")]),
    ),
    "another speaker": (
        (read_dialogues, "a.txt", "Ida: a\nAnna: b\n", {"bot": "Ann"}, "Did you mean 'Anna'"),
        ({"bot": "Anna"}, [("a", "b")]),
    ),
    "the lines of one prompt": (
        (read_dialogues, "a.json", '[{"prompt": ["a", "b"], "response": "c"}]', {}, "pass prompt='{prompt}' with"),
        ({"prompt": "{prompt}", "response": "response"}, [("a\nb", "c")]),
    ),
    "role and content": (
        (read_dialogues, "a.json", json.dumps([TEA]).replace("content", "words"), {}, "needs 'role' and 'content'"),
        ({"content": json.dumps([TEA])}, [("Tea?", "Please.")]),
    ),
    "markers": (
        (read, "a.txt", "<s>a</s><s>b</s>", {}, "Remove them and pass separator="),
        ({"content": "a\nb", "separator": "\n"}, ["a", "b"]),
    ),
}


@pytest.mark.parametrize("case", REMEDIES)
def test_a_remedy_works(save, told, case):
    (reader, name, content, options, offer), (change, expected) = REMEDIES[case]
    assert offer in said(told, reader, save(name, content), **options)
    change = dict(change)
    path = save(change.pop("name", name), change.pop("content", content))
    assert texts(change.pop("reader", reader)(path, **change)) == expected


def test_no_remedy_is_offered_where_none_would_work(save, told):
    aside = {"messages": [TEA[0], TEA[1] | {"aside": "said with a smile"}], "topic": "hot drinks"}
    assert said(told, read_dialogues, [aside]).endswith("left out 'aside', 'topic'.")
    save("book/2.txt", "two")
    assert "column=" not in said(told, read, save("book/1.txt", "Title\none").parent)


def test_the_glob_that_is_offered_finds_the_files(save, told):
    folder = save("code [1]/src/a.py", "pass").parents[1]
    pattern = re.search("a glob such as '(.*)'", said(told, read, folder))[1]
    assert list(read(pattern)) == ["pass"]


def test_what_to_pass_instead_of_a_string(save, told):
    path = save("a.txt", "Fog")
    assert "pass Path objects" in said(told, read, [str(path)]) and list(read([Path(path)])) == ["Fog"]
    assert "pass text in a list" in said(told, read, "Fog again") and list(read(["Fog again"])) == ["Fog again"]


def test_what_to_take_out_of_a_file(save, told, tmp_path):
    lists = {"old": [{"text": "a"}], "new": [{"text": "b"}]}
    assert "Load it, and pass the one" in said(told, read, save("a.json", json.dumps(lists)))
    assert list(read(lists["new"])) == ["b"]
    archive = shutil.make_archive(tmp_path / "a", "gztar", save("book/1.txt", "one").parent)
    assert "unpack an archive and pass the folder" in said(told, read, archive)
    with tarfile.open(archive) as file:
        save("unpacked/1.txt", file.extractfile("./1.txt").read())
    assert list(read(tmp_path / "unpacked")) == ["one"]


def test_a_text_too_long_for_a_record_reads_without_a_separator(save, told, monkeypatch):
    monkeypatch.setattr(decoding, "RECORD_LIMIT", 10)
    path = save("a.txt", "x" * 99)
    assert "read without separator=" in said(told, read, path, separator="\n")
    assert list(read(path)) == ["x" * 99]
