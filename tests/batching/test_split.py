"""What is held out. The texts are model-written."""

import json
import random
import re

import numpy as np
import pytest
import tiny

import gpt2nb
from gpt2nb.batching.split import choose_held_out, dialogues_in
from gpt2nb.data.turns import Dialogue
from gpt2nb.training import objectives


@pytest.fixture
def split_of(monkeypatch):
    """Fine-tunes for an epoch, and gives the text that was trained on and the text that was validated on."""
    learned, call = {True: [], False: []}, objectives.NextToken.__call__

    def watched(self, batch, *args):
        if not tiny.is_planning() and (self.module.training or not learned[True]):  # the first validation alone
            learned[self.module.training] += [tiny.tokenizer().decode(row[row >= 0]) for row in batch.targets]
        return call(self, batch, *args)

    def train(data, **settings):
        tiny.finetune(data=data, **{"epochs": 1, "batch_size": 64, "context": 64} | settings)
        return "|".join(learned[True]), "|".join(learned[False])

    monkeypatch.setattr(objectives.NextToken, "__call__", watched)
    return train


@pytest.mark.parametrize("seed", range(3))
def test_pieces_from_all_through_a_text_are_held_out(split_of, seed):
    draw = random.Random(0)
    _, validation = split_of(
        ["".join(draw.choice(letter + " ") for letter in "abcdefghZ" for _ in range(900))], seed=seed
    )
    assert all(letter in validation for letter in "abcdefgh") and validation.count("Z") < 0.1 * len(validation)


@pytest.mark.parametrize("seed", range(3))
def test_records_are_held_out_by_size(split_of, seed):
    letters = random.Random(0).choices("xyz ", k=8000)
    training, validation = split_of(["".join(letters), *(f"note {n} of the week" for n in range(30))], seed=seed)
    assert 0.07 < len(validation) / len(training) < 0.15


@pytest.mark.parametrize("seed", range(3))
def test_dialogues_are_held_out_by_size(split_of, seed):
    long_one = [f"long {n}" for n in range(600)]
    training, validation = split_of([long_one, ["hi", "yo"], ["so", "no"]], seed=seed)
    assert 0.05 < len(validation) / len(training) < 0.2
    replies = f"{training}|{validation}".replace("<|endoftext|>", "|").split("|")
    assert sorted(filter(None, replies)) == sorted([*long_one[1:], "yo", "no"])


@pytest.mark.parametrize("as_dialogues", [False, True])
def test_equal_records_stay_together(split_of, as_dialogues):
    names = [f"<{n}>" for n in range(40)] * 6
    random.Random(0).shuffle(names)
    training, validation = split_of([["who?", name] for name in names] if as_dialogues else names)
    held = {name for name in names if name in validation}
    assert 3 <= len(held) <= 5 and not any(name in training for name in held)


@pytest.mark.parametrize("different", [1, 5])
def test_copies_of_a_few_records_are_all_trained_on(different):
    with pytest.warns(gpt2nb.Notice, match=f"only {different} example"):
        assert tiny.finetune(data=[f"line {n}" for n in range(different)] * 30).validation_losses == {}


def test_rows_that_grow_from_one_dialogue_stay_together_in_any_order(split_of):
    talks = [[f"<{talk}.{turn}>" for turn in range(5)] for talk in range(40)]
    rows = [{"context": talk[:end], "response": talk[end]} for talk in talks for end in range(1, 5)]
    random.Random(0).shuffle(rows)
    sides = [set(re.findall(r"<(\d+)\.", side)) for side in split_of(rows)]
    assert len(sides[1]) > 2 and not sides[0] & sides[1]


@pytest.mark.parametrize("seed", range(3))
def test_long_histories_with_one_reply_are_held_out_whole(split_of, seed):
    rows = [{"context": [f"{talk}.{turn}" for turn in range(39)], "response": f"<{talk}>"} for talk in range(8)]
    assert [len(re.findall(r"<\d>", side)) for side in split_of(rows, seed=seed)] == [7, 1]


def test_a_run_resumes_with_the_split_that_it_began_with(monkeypatch):
    whole = tiny.finetune("whole", tiny.RECORDS)
    paused = tiny.finetune("paused", tiny.RECORDS, on_event=tiny.stop_at(3))
    assert json.loads(json.loads((paused.out / "run.json").read_text("utf-8"))["rows"]["held_out"])
    monkeypatch.setattr("gpt2nb.api.prepare.choose_held_out", lambda *_: [(0, 100)])
    assert tiny.finetune("paused", tiny.RECORDS).validation_losses == whole.validation_losses
    assert tiny.finetune("new", tiny.RECORDS).validation_losses != whole.validation_losses


def test_any_records_are_split_into_two_sides_that_cover_them():
    from gpt2nb.batching.split import choose_held_out, the_rest
    from gpt2nb.batching.tokens import tokenize

    for seed in range(60):
        draw = random.Random(seed)
        sizes = [int(draw.paretovariate(0.8)) for _ in range(draw.randint(2, 80))]
        records = [f"{n}" + "".join(draw.choices("abcdef", k=min(size, 5000))) for n, size in enumerate(sizes)]
        tokens, share = tokenize(gpt2nb.read(records), tiny.tokenizer()), draw.choice([0.01, 0.1, 0.5, 0.95])
        held_out = choose_held_out(tokens, share, seed)
        rest = the_rest(tokens, held_out)
        covered = np.concatenate([np.arange(*span) for span in sorted(held_out + rest)])
        assert held_out and rest and covered.tolist() == list(range(len(tokens.ids) - 1))
        size = sum(end - start for start, end in held_out)
        assert size <= max(1.5 * share * len(covered) + 32, 2 * min(map(len, records)))


def held_out_dialogues(turns):
    dialogues = list(gpt2nb.read_dialogues(turns))
    return list(dialogues_in(dialogues, choose_held_out(dialogues, None, 0)))


@pytest.mark.parametrize("junk", [0, 3, 12])
def test_a_shared_greeting_does_not_make_all_chats_one(junk):
    chats = [["Hey", "Good morning!", f"question {index}", f"answer {index}"] for index in range(300)]
    held = held_out_dialogues([*chats, chats[0][:2], *([f"zzz{index}", "?"] for index in range(junk))])
    assert 25 <= sum(len(each.turns) == 4 for each in held) <= 35


def test_a_table_of_one_long_conversation_is_cut_into_pieces():
    rows = [Dialogue(tuple(f"line {index + offset}" for offset in range(3)), replies=(2,)) for index in range(600)]
    assert 30 <= len(list(dialogues_in(rows, choose_held_out(rows, None, 0)))) <= 120
