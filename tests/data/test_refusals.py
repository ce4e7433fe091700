"""What `read` must refuse, and how it says so."""

import gzip
import json
import zipfile

import pytest

from gpt2nb.data.corpus import read
from gpt2nb.data.read import decoding, json_records
from gpt2nb.errors import Error

REFUSED = [
    ("a.txt", "", "a.txt is empty"),
    ("a.txt", "\ufeff \r\n", "a.txt is empty"),
    ("a.csv", "id,text\n", "a.csv is empty"),
    ("a.json", "[]", "a.json is empty"),
    ("a.txt", "%PDF-1.7\n", "a.txt is a PDF"),
    ("a.txt", "{\\rtf1 hello}", "Rich Text"),
    ("a.doc", b"\xd0\xcf\x11\xe0\xa1\xb1", "a.doc is a binary file, not text. Save a document"),
    ("a.bin", bytes(range(256)), "a.bin is a binary file"),
    ("a.txt", bytes(500), "a.txt is a binary file"),
    ("a.txt.gz", gzip.compress(b"words " * 99)[:-9], "damaged or cut short"),
    ("a.txt", "café\n".encode() * 3 + b"caf\xe9 noir\n", "Line 4 of a.txt is not valid utf-8"),
    ("a.csv", "id,text\n1,fine\n2,Hello, world\n", "Line 3 of a.csv has 3 cells"),
    ("a.csv", 'id,text\n1,"open\n2,more\n', "row on line 2 of a.csv do not pair up"),
    ("a.jsonl", '{"text": "a"}\n\n{"text": b}\n', "line 3 of a.jsonl is not valid"),
    ("a.json", '[{"text": "a"},', "cut short"),
    ("a.json", '[\n"a"\n]\n["b"]', "More follows the array that ends on line 3"),
    ("a.json", '{"a": [{"text": "x"}], "b": [{"text": "y"}]}', "several lists: 'a', 'b'"),
    ("a.json", "[" * 100_000, "nests deeper than Python can follow"),
    ("a.jsonl", '["hi", "hello"]\n["so", "yes"]\n', "use read_dialogues"),
    ("a.jsonl", '{"messages": [{"role": "user", "content": "hi"}]}', "use read_dialogues"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_bad_files_are_refused_by_name(save, name, content, message):
    with pytest.raises(Error, match=message):
        read(save(name, content))


def test_a_zip_that_is_no_document_is_refused_by_name(tmp_path):
    pytest.importorskip("docx")
    with zipfile.ZipFile(tmp_path / "a.docx", "w") as archive:
        archive.writestr("word/document.xml", "<w/>")
    with pytest.raises(Error, match="a.docx is no Word document"):
        read(tmp_path / "a.docx")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "x" * 999),
        ("a.csv", "text\n" + "x" * 999),
        ("a.jsonl", '"a"\n"b"\n"' + "x" * 999),
        ("a.json", json.dumps({"text": "x" * 999})),
    ],
    ids=["text", "table", "lines", "object"],
)
def test_an_overlong_record_is_refused(save, monkeypatch, name, content):
    monkeypatch.setattr(decoding, "RECORD_LIMIT", 100)
    monkeypatch.setattr(json_records, "VALUE_LIMIT", 100)
    monkeypatch.setattr(decoding, "PIECE", 64)
    with pytest.raises(Error, match="longer than the limit of 100 characters"):
        read(save(name, content), separator="\n")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("peoms.txt", {}, "no file peoms.txt. Did you mean 'poems.txt'"),
        ("*.csv", {}, "No file matches"),
        ("Once upon a time", {}, "pass text in a list"),
        ("a line\n" * 999, {}, "pass text in a list"),
        ("https://example.invalid/a.txt", {}, "Download it first"),
        ("", {}, "not a path"),
        ("code", {}, r"use a glob such as 'code/\*\*/\*.py'"),
        (None, {}, "Cannot read from NoneType"),
        (b"text", {}, "Cannot read from bytes"),
        ([], {}, "The data is empty"),
        (["a", b"b"], {}, "Record 2 of the data is of type bytes"),
        ("poems.txt", {"separator": ""}, "The separator must be"),
        ("poems.txt", {"column": ["a"]}, "one column"),
        ("poems.txt", {"encoding": "hex"}, "not a text encoding"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_arguments_are_explained(save, tmp_path, monkeypatch, source, options, message):
    save("poems.txt", "a poem"), save("code/a.py", "pass")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Error, match=message):
        read(source, **options)
