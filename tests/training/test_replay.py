"""`replay`, and what `evaluate` says was forgotten."""

import json

import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.generation.decode import own_rows

DIGITS = [" ".join(str(number * 7919 % 1000) for number in range(300))]


@pytest.fixture(scope="module")
def knows_animals(tmp_path_factory):
    run = tiny.finetune(tmp_path_factory.mktemp("animals"), tiny.RECORDS, steps=80, lr=0.01, validation=0)
    return run.model


def test_it_forgets_less_and_evaluate_shows_that(knows_animals):
    options = {"data": DIGITS, "start": knows_animals, "steps": 20}
    plain = tiny.finetune("plain", **options)
    replayed = tiny.finetune("replayed", replay=0.25, **options)
    before = knows_animals.perplexity(tiny.RECORDS)
    assert replayed.model.perplexity(tiny.RECORDS) - before < (plain.model.perplexity(tiny.RECORDS) - before) / 2
    assert replayed.validation_losses[20] < replayed.validation_losses[0] - 1
    found = [each.evaluate(max_new_tokens=2) for each in (replayed, plain)]
    assert 0 < found[0].forgotten < found[1].forgotten / 2 and f"{found[1].forgotten:+.2f}" in repr(found[1])


def test_another_base_does_not_change_what_the_run_forgot():
    run = tiny.finetune()
    own, other, again = (run.evaluate(base=base, max_new_tokens=2).forgotten for base in (None, tiny.model(1), None))
    assert own == again != other


def test_the_replayed_ids_are_those_that_the_model_drew():
    """Half characters, which this model draws often, would not survive being made text."""
    model = tiny.model()
    rows = [row for _, row in own_rows(model.module, model.tokenizer, 20, 50, seed=0)]
    assert len(rows) == 20 and {len(row) for row in rows} == {51}
    ids = torch.tensor(rows)
    odds = model.module(ids[:, :-1]).logits.log_softmax(2)
    entropy = -(odds.exp() * odds).sum(2).mean().item()
    assert -odds.gather(2, ids[:, 1:, None]).mean().item() == pytest.approx(entropy, abs=0.04)
    assert len(ids.unique()) > 200


@pytest.mark.parametrize("data", [tiny.TEXT, tiny.DIALOGUES], ids=["text", "dialogues"])
def test_its_share_is_of_the_learned_tokens_and_an_epoch_still_reads_all_the_data(data):
    options = {"data": data, "epochs": 1, "validation": 0, "context": 64}
    plain = sum(tiny.field(tiny.finetune("plain", **options), "tokens"))
    mixed = sum(tiny.field(tiny.finetune("mixed", replay=0.2, **options), "tokens"))
    assert 1 - plain / mixed == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("lost", [False, True])
def test_resuming_is_exact(lost):
    stopped = tiny.finetune("run", replay=0.25, on_event=tiny.stop_at(3))
    if lost:
        (stopped.out / "replay.json").unlink()
    run = tiny.finetune("run", replay=0.25, micro_batch=1)
    assert run.resumed_from == 3 and len(json.loads((run.out / "replay.json").read_bytes())) == 6
    tiny.assert_same_run(run, tiny.finetune("calm", replay=0.25))
    with pytest.raises(gpt2nb.Error, match="replay was 0.25, not 0.5"):
        tiny.finetune("run", replay=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=pytest.mark.xla)])
def test_two_workers_learn_what_one_does(device):
    options = {"data": tiny.DIALOGUES, "context": 64, "replay": 0.25, "steps": 3}
    tiny.assert_same_run(tiny.finetune("two", workers=2, device=device, **options), tiny.finetune("one", **options))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"batch_size": 1}, "2 or more"), ({"data": tiny.DIALOGUES, "head": "double"}, "ranking head")],
)
def test_what_cannot_replay_is_refused(settings, message):
    with pytest.raises(gpt2nb.Error, match=message):
        tiny.finetune(replay=0.2, **settings)
