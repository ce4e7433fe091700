"""Setting a test aside with `Dialogues.split`. The table is model-written."""

import pytest

import gpt2nb


def table(labels="ab"):
    """Each of 20 texts stands three times, in two spellings and with differing labels."""
    texts = [form.format(n) for n in range(20) for form in ("Room {} is cold", "Room {} is cold", "room  {} is COLD")]
    rows = [{"text": text, "label": labels[index % len(labels)]} for index, text in enumerate(texts)]
    return gpt2nb.read_dialogues(rows, prompt="text", response="label")


def rooms(dialogues):
    return {each.turns[0].split()[1] for each in dialogues}


@pytest.mark.parametrize(("size", "count"), [(0.2, 4), (7, 7), (0.001, 1)])
def test_repeated_questions_stay_on_one_side(size, count):
    training, test = table().split(size)
    assert len(rooms(test)) == count and rooms(training).isdisjoint(rooms(test))
    assert len(training) + len(test) == 60 and training.reading == test.reading == table().reading


def test_the_seed_moves_the_test_and_mended_labels_do_not():
    assert rooms(table("xyz").split()[1]) == rooms(table().split()[1]) != rooms(table().split(seed=1)[1])


@pytest.mark.parametrize(
    ("size", "message"),
    [(20, "none to train on"), (0, "a share"), (1.5, "a share"), ("5", "a share"), (True, "a share")],
)
def test_a_size_that_cannot_be_met_is_refused(size, message):
    with pytest.raises(gpt2nb.Error, match=message):
        table().split(size)
