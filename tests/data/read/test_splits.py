"""Folders of splits, what `save_to_disk` wrote, and the types of a dataset. All samples are model-written."""

import json
import shutil
import sys

import pytest

from gpt2nb import cli, read, read_dialogues
from gpt2nb.data.loading import load_data
from gpt2nb.errors import Error

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.errors.Notice")


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


@pytest.fixture
def folder_of(save, tmp_path):
    """Makes a folder in which each file holds its own name."""

    def folder_of(*names):
        for name in names:
            save(f"set/{name}", json.dumps({"text": name}) + "\n")
        return tmp_path / "set"

    return folder_of


def loaded(source):
    data, validation = load_data(source, None, dialogues=False)
    return list(data), validation and list(validation)


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "valid.jsonl", "test.jsonl"),
        ("bread_Training.json", "bread-dev.json", "bread.eval.json"),
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
        ("train/test kitchen.jsonl", "val/a.jsonl", "testing/a.jsonl"),
        ("training_data/train1.jsonl", "training_data/val1.jsonl", "training_data/test1.jsonl"),
    ],
)
def test_only_train_is_learned_and_validation_validates(folder_of, told, tmp_path, names):
    folder = folder_of(*names)
    for source in folder, shutil.make_archive(tmp_path / "packed", "zip", folder):
        found, notice = told(loaded, source)
        assert found == ([names[0]], [names[1]]) and notice.endswith("read the split 'train', and left out 'test'.")
    corpus, notice = told(read, folder)
    assert list(corpus) == [names[0]] and "'test'" in notice and "'validation'" in notice
    assert load_data(folder, 0.5, dialogues=False)[1] == 0.5


def test_the_command_line_reads_both_splits_with_its_options(folder_of):
    given = cli._read(str(folder_of("train.jsonl", "dev.jsonl")), {"template": "> {text}"})
    data, validation = load_data(*given, dialogues=False)
    assert (list(data), list(validation)) == (["> train.jsonl"], ["> dev.jsonl"])


def test_splits_of_dialogues(save):
    for split in "train", "validation":
        folder = save(f"set/{split}.csv", f"question,answer\nWhich?,{split}\n").parent
    assert [part[0].turns[1] for part in loaded(folder)] == ["train", "validation"]


def test_files_of_no_split_are_named(folder_of, told):
    found, notice = told(loaded, folder_of("train.jsonl", "test.jsonl", "sample.jsonl"))
    assert found == (["train.jsonl"], None) and "left out 'sample.jsonl', whose names give no split" in notice


def test_one_telling_name_makes_no_splits(folder_of, told):
    names = ["contest.json", "night train.json", "trainers.json"]
    assert told(loaded, folder_of(*names)) == ((names, None), "")


def test_a_folder_in_doubt_is_refused_and_a_glob_reads_it_all(folder_of, told):
    folder = folder_of("night train.json", "the test.json", "a.json", "b.json", "c.json")
    with pytest.raises(Error, match="named as splits of a dataset, but most files are not.*a glob"):
        read(folder)
    corpus, notice = told(read, f"{folder}/**/*")
    assert len(corpus) == 5 and "reads 'the test.json' with the rest" in notice


def test_folders_that_happen_to_be_called_dev_and_test_are_read_and_named(folder_of, told):
    corpus, notice = told(read, folder_of("dev/a.json", "general/a.json", "test/a.json"))
    assert len(corpus) == 3 and "reads 'dev/a.json', 'test/a.json' with the rest" in notice


def test_splits_without_train_are_refused(folder_of):
    with pytest.raises(Error, match="no split 'train', only 'validation', 'test'"):
        read(folder_of("dev.json", "test.json"))


def test_what_save_to_disk_wrote_opens(datasets, tmp_path, told, monkeypatch):
    texts = ["The ovens go on at four.", "The van leaves at six.", "We close at noon."]
    dataset = datasets.Dataset.from_dict({"text": texts})
    dataset.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.load_from_disk(tmp_path / "one").map(lambda row: {"text": "cached beside the shards"})
    assert told(loaded, tmp_path / "one") == ((texts, None), "")
    splits = {"train": dataset.select([0]), "validation": dataset.select([1]), "spare": dataset.select([2])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "all")
    (tmp_path / "all" / "more.txt").write_text("Not part of it.", "utf-8")
    found, notice = told(loaded, tmp_path / "all")
    assert "skipped 1 file beside the saved dataset ('more.txt')" in notice
    assert found == (texts[:1], texts[1:2]) and "left out 'spare'" in notice
    with monkeypatch.context() as patch, pytest.raises(Error, match="pip install pyarrow"):
        patch.setitem(sys.modules, "pyarrow", None)
        read(tmp_path / "one")
    next((tmp_path / "one").glob("data-*")).unlink()
    with pytest.raises(Error, match="is not whole"):
        read(tmp_path / "one")


def test_a_class_label_is_learned_by_its_name(datasets, tmp_path):
    mood = datasets.ClassLabel(names=["sour", "glad"])
    features = datasets.Features(text=datasets.Value("string"), label=mood, moods=datasets.Sequence(mood))
    columns = {"text": ["fresh at last", "stale again", "not rated"], "label": [1, 0, -1], "moods": [[1, 0], [0], []]}
    dataset = datasets.Dataset.from_dict(columns, features)
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    for source in dataset, dataset.to_iterable_dataset(), tmp_path / "saved", tmp_path / "a.parquet":
        assert [each.turns for each in read_dialogues(source)] == [("fresh at last", "glad"), ("stale again", "sour")]
        assert list(read(source, column="moods")) == ["glad\nsour", "sour"]


def test_a_whole_number_stays_whole_beside_a_gap():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"text": ["a", "b", "c"], "stars": [5, None, 3], "price": [2.0, None, 2.5]})
    assert [each.turns[1] for each in read_dialogues(frame, prompt="text", response="stars")] == ["5", "3"]
    assert (list(read(frame["stars"])), list(read(frame, column="price"))) == (["5", "3"], ["2.0", "2.5"])
    assert frame["stars"].dtype == float
