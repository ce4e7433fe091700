"""Seeded properties of the readers: what is written comes back, wherever the pieces of a file happen to end."""

import csv
import io
import json
import unicodedata
import warnings
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2nb.data import corpus
from gpt2nb.data.corpus import read
from gpt2nb.data.dialogues import holds_dialogues, read_dialogues
from gpt2nb.data.read import decoding
from gpt2nb.errors import Error

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.errors.Notice")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

texts = st.text("ab1 \n\t,;|\"'\\{}[]/é한語🤗\u2028", max_size=20).map(lambda text: f"{text}x{text}".strip())
records = st.lists(texts, min_size=1, max_size=6)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
line_ends = st.sampled_from(["\n", "\r\n", "\r"])
pieces = st.integers(4, 40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


def reread(path, text, encoding, line_end, piece, **options):
    path.write_bytes(text.replace("\n", line_end).encode(encoding))
    with patch.object(decoding, "PIECE", piece), patch.object(corpus, "BLOCK", piece):
        return list(read(path, **options))


@seeded
@given(texts, encodings, line_ends, pieces, st.sampled_from(["NFC", "NFD"]))
def test_plain_text_comes_back(folder, text, encoding, line_end, piece, form):
    assert reread(folder / "a.txt", unicodedata.normalize(form, text), encoding, line_end, piece) == [text]


@seeded
@given(records, encodings, line_ends, pieces, st.sampled_from(["\n---\n", "<|endoftext|>", "%%"]))
def test_separated_records_come_back(folder, items, encoding, line_end, piece, separator):
    items = ["\n".join(line.rstrip(" \t") for line in item.split("\n")) for item in items]
    assert reread(folder / "a.txt", separator.join(items), encoding, line_end, piece, separator=separator) == items


@seeded
@given(
    records, encodings, line_ends, pieces, st.sampled_from(",;\t|"), st.permutations(["id", "text", "note"]), st.data()
)
def test_tables_come_back(folder, items, encoding, line_end, piece, delimiter, columns, data):
    columns = [column for column in columns if column == "text" or data.draw(st.booleans())]
    quoting = data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]))
    file = io.StringIO()
    writer = csv.DictWriter(file, columns, "", "ignore", delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writeheader()
    writer.writerows({"id": number, "text": item, "note": item[::-1]} for number, item in enumerate(items))
    assert reread(folder / "a.csv", file.getvalue(), encoding, line_end, piece) == items


@seeded
@given(records, encodings, line_ends, pieces, st.booleans(), st.sampled_from([None, 1]), st.sampled_from("alw"))
def test_json_comes_back(folder, items, encoding, line_end, piece, escaped, indent, layout):
    rows = [{"text": item, "score": -1.5e-7, "tags": [True, None]} for item in items]
    values = {"a": [rows], "l": rows, "w": [{"data": rows}]}[layout]
    text = "\n".join(json.dumps(value, ensure_ascii=escaped, indent=indent) for value in values)
    assert reread(folder / "a.json", text, encoding, line_end, piece) == items


@seeded
@given(st.lists(st.lists(texts, min_size=2, max_size=4), min_size=1, max_size=3), st.booleans(), st.booleans(), pieces)
def test_dialogues_come_back(folder, dialogues, roles, as_lines, piece):
    def messages(turns):
        return [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]

    values = [{"messages": messages(turns)} if roles else turns for turns in dialogues]
    (folder / "a.json").write_bytes(("\n".join(map(json.dumps, values)) if as_lines else json.dumps(values)).encode())
    with patch.object(decoding, "PIECE", piece):
        assert [list(dialogue.turns) for dialogue in read_dialogues(folder / "a.json")] == dialogues


NAMES = ["text", "title", "body", "id", "Notes", "instruction", "input", "output", "context", "question", "answer"]
NAMES += ["prompt", "response", "system", "speaker", "role", "history", "date", "Answer", "What did you think?"]


@settings(seeded, max_examples=400)
@given(
    st.lists(st.sampled_from(NAMES), min_size=1, max_size=5, unique=True),
    st.sampled_from(["a.csv", "a.jsonl", "a.parquet", None]),
    st.data(),
)
def test_each_prose_cell_is_trained_on_or_its_column_is_named(folder, columns, name, data):
    kinds = st.sampled_from(["prose at {}", "much longer prose, at {}, goes on"])
    kinds = [kinds if column in ("speaker", "role") else kinds | st.sampled_from(["", "7"]) for column in columns]
    count = data.draw(st.integers(1, 4))
    rows = [
        {c: data.draw(kind).format(f"r{r}c{i}.") for i, (c, kind) in enumerate(zip(columns, kinds))}
        for r in range(count)
    ]
    source = folder / name if name else rows
    if name == "a.csv":
        with source.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([columns, *(row.values() for row in rows)])
    elif name == "a.jsonl":
        source.write_bytes("\n".join(map(json.dumps, rows)).encode())
    elif name:
        pytest.importorskip("pyarrow.parquet").write_table(
            pytest.importorskip("pyarrow").Table.from_pylist(rows), source
        )
    readings = [(read, {}), (read, {"column": 0}), (read, {"template": "{0}/{-1}"})]
    for reader, options in [*readings, (read_dialogues, {}), (read_dialogues, {"prompt": 0, "response": -1})]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                found = reader(source, **options)
            except Error:
                continue
        trained = " ".join(found if reader is read else (" ".join(each.turns + each.persona) for each in found))
        notice = "".join(str(each.message) for each in caught)
        named = "".join(line for line in notice.splitlines() if "left out" in line)
        headless = "found no header" in notice
        for row in rows:
            for index, (column, cell) in enumerate(row.items()):
                if "prose" in cell and cell not in trained and repr(str(index) if headless else column) not in named:
                    # What remains is who speaks and when, and whole dialogues that were counted as skipped.
                    assert reader is read_dialogues and (
                        column in ("speaker", "role", "date") or "without a reply" in notice
                    )


KEYS = ["text", "messages", "role", "content", "response", "context", "context/0", "prompt"]
KEYS += ["utterances", "history", "candidates", "data", "columns", "instruction", "output", "from", "date", "type"]
SCRAPS = [*(f'"{key}"' for key in KEYS), *KEYS, *'{}[],;:"\t\n\n 1é\0', "null", "User: ", "Bot: ", "```", "sep=", "//"]
values = st.recursive(
    st.sampled_from([None, 1, 2.5, True, "", "user", "assistant", "Ana: hi\nBen: yo", "some words here", '["a"']),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=12,
)
contents = st.one_of(
    st.binary(max_size=40),
    st.lists(st.sampled_from(SCRAPS), max_size=30).map(lambda scraps: "".join(scraps).encode()),
    values.map(lambda value: json.dumps(value).encode()),
)


def assert_read_or_refused(source):
    assert holds_dialogues(source) in (True, False)
    for reader in read, read_dialogues:
        try:
            found = reader(source)
        except Error:
            continue
        assert len(found) == len(list(found)) > 0
        assert found.name in repr(found)


@settings(seeded, max_examples=300)
@given(contents, st.sampled_from(["a.txt", "a.csv", "a.json"]))
def test_any_file_is_read_or_refused(folder, content, name):
    (folder / name).write_bytes(content)
    assert_read_or_refused(folder / name)


@seeded
@given(st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(KEYS), values, max_size=3))
def test_any_object_is_read_or_refused(value):
    assert_read_or_refused(value)
