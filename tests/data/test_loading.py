"""What training asks of its data."""

import pytest

import gpt2nb
from gpt2nb.batching.split import choose_held_out, dialogues_in, the_rest
from gpt2nb.data.corpus import Corpus
from gpt2nb.data.dialogues import Dialogues, read_dialogues
from gpt2nb.data.loading import load_data
from gpt2nb.errors import Notice

pytestmark = pytest.mark.filterwarnings("error::gpt2nb.errors.Notice")


def test_the_data_shows_its_kind_and_validation_follows(save):
    data, validation = load_data(["a poem"], ["another"], dialogues=False)
    assert isinstance(data, Corpus) and list(validation) == ["another"]
    with pytest.warns(Notice, match="a.jsonl holds 2 dialogues, so the model learns to chat"):
        data, validation = load_data(save("a.jsonl", '["hi", "yo"]\n' * 2), [["so", "yes"]], dialogues=False)
    assert isinstance(data, Dialogues) and validation[0].turns == ("so", "yes")
    play = save("play.txt", "ANA: Hello.\nBEN: Go.\nCY: Stay.\n")
    assert isinstance(load_data(play, None, dialogues=False)[0], Corpus)
    data, validation = load_data(play, 0.5, dialogues=True)
    assert (data[0].turns, validation) == (("Hello.", "Go.", "Stay."), 0.5)


def test_rows_that_grow_from_one_dialogue_are_held_out_together():
    talks = [[f"{talk} {turn}" for turn in range(5)] for talk in "abcd"]
    rows = [{"context": talk[:end], "response": talk[end]} for talk in talks for end in range(1, 5)]
    dialogues = read_dialogues(rows)
    held_out = choose_held_out(dialogues, 0.25, seed=0)
    training, validation = (list(dialogues_in(dialogues, each)) for each in (the_rest(dialogues, held_out), held_out))
    assert (len(training), len(validation)) == (12, 4)
    assert len({each.turns[0] for each in validation}) == 1


def test_letters_that_are_all_days_apart_stay_one_dialogue():
    rows = [{"from": "AB"[day % 2], "text": f"letter {day}", "date": f"2020-01-{day + 10}"} for day in range(4)]
    assert [len(each.turns) for each in gpt2nb.read_dialogues(rows)] == [4]
