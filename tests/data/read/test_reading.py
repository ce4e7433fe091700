"""`read`: every source and format, as people save them."""

import bz2
import codecs
import gzip
import json
import lzma
import os
import pickle
import re
import subprocess
import sys
import unicodedata
import warnings

import pytest
from legacy_texts import POLISH
from legacy_texts import TEXTS as LEGACY_TEXTS

from gpt2nb.data import corpus as corpus_module
from gpt2nb.data.corpus import read
from gpt2nb.data.read import decoding
from gpt2nb.errors import Error, Notice

TEXTS = ["Roses are red, café is “brown”", 'She said "no"; he left', "  One line\n\n    and another"]
CELLS = ['"' + text.replace('"', '""') + '"' for text in TEXTS]
ROWS = "".join(f"{number},{cell}\n" for number, cell in enumerate(CELLS))
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
FILES = {
    "a.txt": "\n---\n".join(TEXTS),
    "a.csv": "id,text\n" + ROWS,
    "a.tsv": "text\tid\n" + "".join(f"{cell}\t1\n" for cell in CELLS),
    "a.json": json.dumps(RECORDS, indent=1, ensure_ascii=False),
    "a.jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
}
SAVED = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cp1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "nfd": lambda text: unicodedata.normalize("NFD", text).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


def heard(source, **options):
    """The documents, and the text of the one warning if there was one."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        documents = list(read(source, **options))
    assert [(each.category, each.filename) for each in caught] in ([], [(Notice, __file__)])
    return documents, str(caught[0].message) if caught else ""


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_the_same_however_it_was_saved(save, name, how):
    documents, notice = heard(save(name, SAVED[how](FILES[name])), separator="\n---\n" if name == "a.txt" else None)
    assert documents == TEXTS
    assert bool(notice) == (how in ("utf-16 unmarked", "cp1252", "nfd"))


@pytest.mark.parametrize(
    ("content", "notice"),
    [
        ("ID; Text \n" + "".join(f"1;{cell}\n" for cell in CELLS), ""),
        ("sep=|\nid|text\n" + "".join(f"1|{cell}\n" for cell in CELLS), ""),
        ("id, text\n" + "".join(f"1, {cell}\n" for cell in CELLS), ""),
        ("id,text,\n" + "".join(f"1,{cell},\n" for cell in CELLS), ""),
        (",text\n" + ROWS, ""),
        (",0\n" + ROWS, "took the text from column '0'"),
        ("```csv\nid,text\n" + ROWS + "```\n", ""),
        ("My poems\n\nid,text\n" + ROWS, "skipped 1 row above the header, such as 'My poems'"),
        ("Lyrics,\nid,text\n" + ROWS, "above the header"),
        ("Made by,Ana\nOn,2024-05-01\nid,text\n" + ROWS, "skipped 2 rows above the header"),
        ("My poems\n\ntext\n" + "\n".join(CELLS), "above the header"),
        ("id,text\n\n,\n   \n" + ROWS, "skipped 3 blank rows"),
        ("id,text\n7,\n" + ROWS, "skipped 1 record without text"),
        ("id,text\n" + ROWS + "id,text\n", "skipped 1 repeated header"),
        ("no,verse\n" + ROWS, "took the text from column 'verse'"),
        ("Timestamp,What did you think of the whole event?\n" + ROWS, "took the text from column 'What did"),
        ("2024,text\n" + ROWS, "left out '2024'"),
        ("ｉｄ,ｔｅｘｔ\n" + ROWS, ""),
        ("text,\n" + "".join(f"{cell},7\n" for cell in CELLS), "left out 'unnamed 1'"),
        ("My poems\n,text\n" + ROWS, "skipped 1 row above the header"),
        (",What did you think of the whole event?\n" + ROWS, "took the text from column 'What did"),
        ("My poems\n" + ROWS, "such as 'My poems'"),
        (ROWS, "found no header"),
        ("\n".join(CELLS), "found no header"),
    ],
)
def test_tables_as_spreadsheets_save_them(save, content, notice):
    documents, said = heard(save("a.csv", content))
    assert documents == TEXTS
    assert notice in said if notice else not said


@pytest.mark.parametrize("header", ["", "text\n", "Title\n"])
@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world", "Goodbye, moon"],
        ["A line.", "Well, name, please", "Oh, no, never"],
        ["No comma", "One, comma", "Two, commas, here; yes"],
        ['"Go," she said', '"Unclosed', "It cost 1,000 pounds"],
    ],
)
def test_text_after_a_comma_stays_in_a_one_column_table(save, header, lines):
    assert heard(save("a.csv", header + "\n".join(lines)))[0] == lines


def test_a_tsv_without_quoting_keeps_its_quotes(save):
    lines = ['"Go" she said', '"Never closed', "plain", 'a 5" nail']
    documents, notice = heard(save("a.tsv", "id\ttext\n" + "".join(f"1\t{line}\n" for line in lines)))
    assert documents == lines
    assert "kept the quotes as typed in 2 rows" in notice


def test_a_cell_can_be_long(save):
    assert heard(save("a.csv", "id,text\n1," + "word " * 50_000 + "end")) == (["word " * 50_000 + "end"], "")


def test_a_cell_that_may_be_cut_is_reported(save):
    assert "check line 3" in heard(save("a.csv", "id,text,tag\n1,Hi,a\n2,Hello, world,\n3,Bye,b\n"))[1]


@pytest.mark.parametrize(
    "value",
    [
        TEXTS,
        {"version": 2, "data": RECORDS},
        {"train": RECORDS, "test": RECORDS[:1]},
        {"text": TEXTS, "id": [1, 2, 3]},
        {"text": dict(enumerate(TEXTS)), "id": {0: 1, 1: 2, 2: 3}},
        {"columns": ["text"], "index": [0, 1, 2], "data": [[text] for text in TEXTS]},
        dict(enumerate(RECORDS)),
        [{"tweet": {"id": 1, "full_text": text}} for text in TEXTS],
        [{"Text": TEXTS[0]}, {"text": TEXTS[1]}, {"id": 2}, {"text": None}, None, {"TEXT": TEXTS[2]}],
        [{"text": text.split("\n")} for text in TEXTS],
    ],
)
def test_shapes_of_json(save, value):
    assert heard(save("a.json", json.dumps(value)))[0] == TEXTS
    assert heard(value)[0] == TEXTS


def test_json_as_people_type_it(save):
    content = '// poems\n[\n {"text": 3.10},\n {"text": "half \\ud83d"},\n {"text": NaN},\n]\n'
    documents, notice = heard(save("a.json", content))
    assert documents == ["3.10", "half \ufffd"]
    assert "1 broken character" in notice and "1 record without text" in notice


def test_one_json_object_is_a_record_if_it_has_a_text():
    assert heard({"body": "a whole short poem", "tags": ["x", "y"]})[0] == ["a whole short poem"]
    assert heard({"message": "OK", "data": RECORDS})[0] == TEXTS


def test_accents_are_joined_all_through_a_long_text(save):
    text = "éệ한a" * 2000
    assert heard(save("a.txt", unicodedata.normalize("NFD", text)))[0] == [text]


def test_json_lines_can_lie_far_apart(save):
    assert heard(save("a.jsonl", FILES["a.jsonl"].replace("\n", " \n" * 200))) == (TEXTS, "")


def test_the_first_line_overrules_a_misleading_suffix(save):
    assert heard(save("lines.txt", FILES["a.jsonl"]))[0] == TEXTS
    assert heard(save("excel.txt", FILES["a.tsv"].encode("utf-16")))[0] == TEXTS
    assert heard(save("table.txt", "id,verse\n" + ROWS), column="Verse") == (TEXTS, "")


def test_the_text_column_is_named_or_obvious(save):
    path = save("a.csv", "question,answer\nWhat is the time?,It is half past six.\n")
    with pytest.raises(Error, match="Pass column= with one of 'question', 'answer'"):
        read(path)
    with pytest.raises(Error, match="Did you mean 'answer'"):
        read(path, column="anwser")
    documents, notice = heard(path, column="ANSWER")
    assert (documents, notice.partition(". To")[0]) == (
        ["It is half past six."],
        "a.csv: left out 'question'",
    )
    doubt = "a.csv: took 'question', 'answer' as the header. If that row is data, put names above it and use those.\n"
    assert heard(path, column=1) == (documents, doubt + notice)
    assert heard([{"url": "https://a.example/b", "by": "Ana", "said": "it was a fine day"}])[0] == ["it was a fine day"]


@pytest.mark.parametrize(
    ("content", "separator", "expected"),
    [
        ("a\n\n b \nc", "\n", ["a", "b", "c"]),
        ("a\nb\n  \n\n\n  c\nd\n", "\n\n", ["a\nb", "  c\nd"]),
        ("---\na --- b\n--- \n---\nc\n---", "\n---\n", ["a --- b", "c"]),
        ("a<|endoftext|>\nb<|endoftext|>\n", "<|endoftext|>", ["a", "b"]),
        ("a\x0cb\u2028c\nd", "\r\n", ["a\x0cb\u2028c", "d"]),
    ],
)
def test_separators(save, content, separator, expected):
    assert heard(save("a.txt", content), separator=separator)[0] == expected


def test_a_separator_that_never_occurs_is_reported(save):
    assert "the separator '{x}' does not occur" in heard(save("a.txt", "a\nb"), separator="{x}")[1]


def test_a_continuous_text_is_kept_to_the_letter(save):
    text = "\n  # Title \n\nLine\t\n\n"
    corpus = read(save("My book.MD.gz", gzip.compress(text.encode())))
    assert (list(corpus), len(corpus), corpus.name, corpus.records) == ([text], 1, "My book", False)
    assert read(corpus) is corpus
    assert heard(corpus, separator="\n\n")[0] == ["# Title", "Line"]


def test_folders_globs_and_lists_of_paths(save, tmp_path):
    two, ten = save("b [1]/2.txt", "two"), save("b [1]/10.txt", "ten")
    for name, content in {"in/x.md": "x", ".ipynb_checkpoints/2.txt": "two", "c.png": "", "d.txt": "%PDF-1"}.items():
        save(f"b [1]/{name}", content)
    save("b [1]/e.txt", "\n")
    documents, notice = heard(str(two.parent))
    assert documents == ["two", "ten", "x"]
    assert all(part in notice for part in ("'.png'", "d.txt: skipped, not being text", "e.txt: skipped, being empty"))
    assert heard(str(tmp_path / "**" / "[0-9]*.txt")) == (["two", "ten"], "")
    assert heard([ten, two]) == (["ten", "two"], "")
    assert heard(two.parent.glob("[0-9]*")) == (["two", "ten"], "")
    assert read([ten, two]).records
    assert "pass Path objects" in heard([str(ten)])[1]


def test_iterables_are_taken_as_given_and_can_be_gone_through_again():
    corpus = read(text for text in [" a\r\n", "b\0"])
    assert list(corpus) == list(corpus) == list(pickle.loads(pickle.dumps(corpus))) == [" a\r\n", "b\0"]
    assert (corpus.name, corpus.records) == ("text", True)
    assert heard({"b", "a"}) == (["a", "b"], "")


def test_dataframes_and_their_gaps():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"id": range(4), "text": [*TEXTS, None], "when": pandas.Timestamp("2024-01-01")})
    documents, notice = heard(frame)
    assert documents == TEXTS and "left out 'when'" in notice
    for source in frame[["id", "text"]], frame["text"], frame["text"].astype("string"), frame["text"].to_numpy():
        assert heard(source) == (TEXTS, "the data: skipped 1 record without text.")


def test_a_large_corpus_lives_in_the_cache_and_outlasts_its_file(save, monkeypatch, tmp_path):
    monkeypatch.setattr(corpus_module, "IN_MEMORY", 10)
    monkeypatch.setenv("GPT2NB_CACHE", str(tmp_path / "cache"))
    path = save("a.csv", "id,text\n\n" + ROWS)
    first = heard(path)
    (entry,) = (tmp_path / "cache").rglob("*.text")
    written = entry.stat().st_ino
    assert heard(path) == first == (TEXTS, "a.csv: skipped 1 blank row.")
    assert entry.stat().st_ino == written
    entry.write_bytes(entry.read_bytes().replace(b"Roses", b"Noses"))
    assert heard(path) == first
    assert heard(path, column="id")[0] == ["0", "1", "2"]
    corpus = read(save("a.csv", "id,text\n" + ROWS.replace("red", "wet")))
    path.unlink()
    assert next(iter(corpus)).startswith("Roses are wet")
    assert list(read(iter(TEXTS))) == TEXTS


def test_a_corpus_shows_its_size_a_preview_and_what_was_skipped(save):
    with pytest.warns(Notice):
        corpus = read(save("a.csv", "id,text\n\n1,<b>bold</b>\n2,plain\n"))
    assert all(part in repr(corpus) for part in ("2 records", "'text'", "<b>bold</b>", "skipped 1 blank row"))
    assert "&lt;b&gt;bold" in corpus._repr_html_()


@pytest.mark.parametrize(("encoding", "text"), LEGACY_TEXTS, ids=[encoding for encoding, _ in LEGACY_TEXTS])
def test_legacy_code_pages_are_guessed_and_named(save, encoding, text):
    path = save("a.txt", text.encode(encoding))
    documents, notice = heard(path)
    named = re.search(r"not UTF-8, so read as ([\w-]+)", notice)[1]
    assert documents == [text] == [path.read_bytes().decode(named)]
    assert heard(path, encoding=encoding) == ([text], "")
    assert heard(save("b.txt", text)) == ([text], "")


@pytest.mark.parametrize("encoding", ["cp1250", "utf-8"])
@pytest.mark.parametrize("space", ["\n", " "])
def test_the_first_accent_can_come_after_megabytes(save, encoding, space):
    text = f"The ferry leaves at nine.{space}" * 90_000 + POLISH
    assert heard(save("a.txt", text.encode(encoding)))[0] == [text]


def test_a_given_encoding_wins_over_valid_utf8(save):
    assert heard(save("a.txt", "café"), encoding="cp1252") == (["cafÃ©"], "")


@pytest.mark.parametrize("padding", range(60, 66))
@pytest.mark.parametrize("ending", ["é", "é and on"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_can_come_late_and_on_a_boundary(save, monkeypatch, padding, ending, encoding):
    monkeypatch.setattr(decoding, "PIECE", 32)
    text = "a" * padding + ending
    assert heard(save("a.txt", text.encode(encoding)))[0] == [text]


@pytest.mark.parametrize(
    "text", ["It cost £5 – “a bargain”", "Ça a été déjà créé à Noël", "Die Straße ist „groß“. " + "Grüße! " * 20]
)
def test_western_text_that_is_dense_with_accents_is_read(save, text):
    documents, notice = heard(save("a.txt", text.encode("cp1252")))
    assert documents == [text] and "not UTF-8" in notice


def test_odd_characters_are_reported(save):
    documents, notice = heard(save("a.txt", "one two\0 three\xa0four \ufefffive"))
    assert documents == ["one two three\xa0four five"]
    assert all(part in notice for part in ("removed 1 NUL", "kept 1 no-break space", "1 stray byte-order mark"))


def test_reading_does_not_depend_on_the_locale(save):
    code = "import sys; from gpt2nb.data.corpus import read; print(ascii(list(read(sys.argv[1]))))"
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = subprocess.check_output([sys.executable, "-c", code, save("a.csv", FILES["a.csv"])], env=environment)
    assert output.decode().strip() == ascii(TEXTS)


def test_alice_reads_cleanly(shared_data):
    (text,), notice = heard(shared_data / "alice.txt")
    assert text == (shared_data / "alice.txt").read_text("utf-8-sig")
    assert text.startswith("Project Gutenberg’s Alice’s") and "\r" not in text and not notice
