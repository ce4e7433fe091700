"""Hugging Face datasets, Parquet, JavaScript and subtitles. All samples are model-written."""

import json
import sys

import pytest

from gpt2nb.data.corpus import read
from gpt2nb.data.dialogues import read_dialogues
from gpt2nb.data.loading import load_data
from gpt2nb.data.turns import Dialogue
from gpt2nb.errors import Error

pytestmark = pytest.mark.filterwarnings("error::gpt2nb.errors.Notice")

TEXTS = ["the hens are out", "snow on\nthe bins"]
ASK, ANSWER = {"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Please."}
TEA = [Dialogue(("Tea?", "Please."))] * 2
ROWS = {
    "text": ([{"text": text} for text in TEXTS], TEXTS),
    "messages": ([{"messages": [ASK, ANSWER]}] * 2, TEA),
    "strings": ([{"prompt": "Tea?", "completion": "Please."}] * 2, TEA),
    "lists": ([{"prompt": [ASK], "completion": [ANSWER]}] * 2, TEA),
}


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


@pytest.fixture
def parquet(save):
    def parquet(name, rows):
        path = save(name, b"")
        pytest.importorskip("pyarrow.parquet").write_table(sys.modules["pyarrow"].Table.from_pylist(rows), path)
        return path

    return parquet


@pytest.mark.parametrize("kind", ROWS)
def test_a_dataset_works_wherever_a_file_does(datasets, kind):
    rows, expected = ROWS[kind]
    dataset = datasets.Dataset.from_list(rows)
    stream = datasets.IterableDataset.from_generator(lambda: iter(rows))
    for source in dataset, dataset.with_format("pandas"), stream, datasets.DatasetDict(train=dataset):
        data, validation = load_data(source, source, dialogues=False)
        assert list(data) == list(validation) == expected


def test_the_splits_of_a_dataset(datasets, told):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("test", "train", "validation")}
    corpus, notice = told(read, datasets.DatasetDict(splits))
    assert list(corpus) == ["train"] and "left out 'test', 'validation'." in notice
    (data, validation), notice = told(load_data, datasets.DatasetDict(splits), None, dialogues=False)
    assert (list(data), list(validation)) == (["train"], ["validation"]) and "left out 'test'." in notice
    assert told(load_data, datasets.DatasetDict(splits), 0.5, dialogues=False)[0][1] == 0.5
    with pytest.raises(Error, match="no split 'train', only 'a', 'b'"):
        read(datasets.DatasetDict(a=splits["test"], b=splits["test"]))


@pytest.mark.parametrize("kind", ROWS)
def test_a_parquet_folder_gives_its_rows_and_not_its_readme(parquet, save, told, kind):
    rows, expected = ROWS[kind]
    parquet("set/data/part-10.parquet", rows[1:]), parquet("set/data/part-2.PARQUET", rows[:1])
    save("set/dataset_infos.json", '{"text": "about the set"}')
    folder = save("set/README.md", "# A dataset card").parent
    found, notice = told(read if kind == "text" else read_dialogues, folder)
    assert list(found) == expected and "'README.md'" in notice and "beside the data" in notice


def test_a_readme_among_other_texts_is_text(save):
    save("book/README.md", "about")
    assert list(read(save("book/one.md", "chapter").parent)) == ["about", "chapter"]


def test_parquet_that_cannot_be_read_is_explained(parquet, save, monkeypatch):
    path = parquet("a.parquet", ROWS["text"][0])
    with pytest.raises(Error, match="cut.parquet is no Parquet file, or is damaged"):
        read(save("cut.parquet", path.read_bytes()[:-20]))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(Error, match="pip install pyarrow"):
        read(path)


@pytest.mark.parametrize("name", ["posts.js", "posts.json"])
@pytest.mark.parametrize("form", ["window.archive.posts.part0 = {}", "const posts = {};\n", "export var a={}"])
def test_json_behind_an_assignment_is_json(save, told, name, form):
    rows = [{"post": {"id": "7", "full_text": text}} for text in TEXTS]
    assert list(told(read, save(name, form.format(json.dumps(rows, indent=1))))[0]) == TEXTS


@pytest.mark.parametrize(
    ("name", "code"), [("a.js", 'let a = ["x"];\nrun(a);\n'), ("a.js", "let a = [{x: 1}]"), ("a.py", 'a = ["x"]\n')]
)
def test_a_program_stays_text(save, told, name, code):
    corpus, notice = told(read, save(name, code))
    assert list(corpus) == [code] and ("read as plain text" in notice) == (name == "a.js")


SRT = "1\n00:00:01,000 --> 00:00:02,500\n<i>Mind the step.</i>\n\n2\n00:00:03,000 --> 00:00:04,000\nRoom\n12\n\n"
SRT += "3\n00:00:05,000 --> 00:00:06,000\n1984\n"
VTT = "WEBVTT\n\nintro\n00:01.000 --> 00:02.500 align:start\n<v Ida>Mind the step.\n\nNOTE check\nthis\n\n"
VTT += "00:03.000 --> 00:04.000\nRoom\n12\n\n00:05.000 --> 00:06.000\n1984\n"


@pytest.mark.parametrize(
    ("name", "content"), [("a.srt", SRT), ("a.txt", SRT), ("a.vtt", VTT)], ids=["srt", "txt", "vtt"]
)
def test_subtitles_lose_their_numbers_and_times(save, told, name, content):
    corpus, notice = told(read, save(name, content.replace("\n", " \r\n")))
    assert list(corpus) == ["Mind the step.", "Room\n12", "1984"]
    assert "removed the numbers, times and styles of 3 subtitles" in notice
