"""`replay`, and what `evaluate` says was forgotten."""

import re

import families
import pytest
import tiny
import torch
import torch.nn.functional as F

import gpt2nb
from gpt2nb.api import trainer
from gpt2nb.batching.replay import OwnRows
from gpt2nb.generation.kv_cache import KVCache
from gpt2nb.generation.own_text import own_rows
from gpt2nb.model.loss import chunked_loss
from gpt2nb.model.output import Head
from gpt2nb.runs.folder import RunFolder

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


def written_by(model, count, length, width=64, at_once=16):
    return [each for _, each in own_rows(model.module, model.tokenizer, count, length, width, 0, at_once)]


def test_the_replayed_ids_and_shares_are_the_models_own_distribution():
    """Half characters, which this model draws often, would not survive being made text."""
    model = tiny.model()
    rows = OwnRows.joined([each.row for each in written_by(model, 20, 50)])
    assert rows.ids.shape == (20, 50) and len(rows.targets.unique()) > 200
    odds = model.module(rows.ids).logits.log_softmax(2)
    entropy = -(odds.exp() * odds).sum(2).mean().item()
    assert -odds.gather(2, rows.targets[..., None]).mean().item() == pytest.approx(entropy, abs=0.04)
    assert -(odds.gather(2, rows.soft_ids) * rows.shares).sum(2).mean().item() == pytest.approx(entropy, abs=0.04)
    torch.testing.assert_close(rows.shares[..., :-1], odds.exp().gather(2, rows.soft_ids[..., :-1]))


def test_a_row_is_the_same_however_many_are_written_at_once(knows_animals):
    alone, together = (written_by(knows_animals, 5, 12, at_once=count) for count in (1, 4))
    assert [each.row.targets.tolist() for each in alone] == [each.row.targets.tolist() for each in together]


def test_the_loss_of_soft_targets_is_the_plain_cross_entropy():
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 8, generator=generator).requires_grad_() for rows in (10, 30))
    ids = torch.randint(30, (10, 4), generator=generator)
    shares = torch.rand(10, 4, generator=generator).softmax(1) * (torch.arange(10) > 2)[:, None]
    ours = chunked_loss(hidden, Head(weight), ids[:, 0], 3, soft=(ids, shares))
    plain = F.cross_entropy(hidden @ weight.T, torch.zeros(10, 30).scatter_add(1, ids, shares), reduction="sum")
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(loss, [hidden, weight]) for loss in (ours, plain)))


def test_a_chat_model_replays_whole_exchanges_and_learns_only_the_answers():
    folder = families.folder("llama", families.TEMPLATE)
    run = tiny.finetune(data=tiny.DIALOGUES, start=folder, context=None, replay=0.25, steps=3)
    rows = RunFolder(run.out).read_replay()
    assert len(rows.ids) == 3
    for ids, targets in zip(rows.ids, rows.targets):
        prompt = run.model.tokenizer.decode(ids[: int((targets >= 0).nonzero()[0]) + 1].tolist())
        assert re.fullmatch(r"(?s).*<\|open\|>user\n.+<\|close\|>\n<\|open\|>assistant\n", prompt)


@pytest.mark.parametrize("data", [tiny.TEXT, tiny.DIALOGUES], ids=["text", "dialogues"])
def test_it_needs_no_other_setting(data):
    run = gpt2nb.finetune(tiny.model(), data, replay=0.2, workers=0, device="cpu", progress=False)
    assert run.history[-1]["text"] == "finished" and run.settings["batch_size"] >= 2


def test_a_start_token_without_an_embedding_can_be_replayed():
    folder = families.folder("llama", vocab_size=256, pad_token_id=None, eos_token_id=None)
    with pytest.warns(gpt2nb.Notice, match="no embedding"):
        assert len(tiny.finetune(start=folder, replay=0.25, steps=2).losses) == 2


def test_writing_the_rows_keeps_to_the_budget(monkeypatch):
    """Its keys and values are far wider than the model."""
    folder = families.folder("llama", head_dim=4096, num_key_value_heads=4)
    options = {"batch_size": 4, "context": 128, "replay": 0.25, "device": "cpu", "workers": 0}
    parts = gpt2nb.plan(folder, **options, micro_batch=1).parts
    held = []
    start = KVCache.start

    def measured(cache, *arguments):
        logits = start(cache, *arguments)
        held.append(sum(store.nbytes for layer in cache._layers for store in layer.stores))
        return logits

    monkeypatch.setattr(KVCache, "start", measured)
    monkeypatch.setattr(trainer, "run_on", lambda *_, **__: 1 / 0)  # training itself is not wanted
    with pytest.raises(ZeroDivisionError):
        tiny.finetune(start=folder, steps=16, memory=sum(parts.values()), **options)
    assert sum(held) > sum(parts.values()) - parts["weights"] - parts["runtime"] > max(held)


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
        (stopped.out / "replay.safetensors").unlink()
    run = tiny.finetune("run", replay=0.25, micro_batch=1)
    assert run.resumed_from == 3 and len(RunFolder(run.out).read_replay().ids) == 6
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
