"""The shortlist, frozen embeddings, and bf16 on a CPU."""

from functools import partial

import numpy as np
import psutil
import pytest
import tiny
import torch
import torch.nn.functional as F

import gpt2nb
from gpt2nb.batching.rows import make_rows
from gpt2nb.batching.tokens import tokenize
from gpt2nb.memory.forecast import timing
from gpt2nb.training.shortlist import SIZE, Draw, Shortlist, sampled_loss

VOCABULARY = 12000
large = partial(tiny.model, vocab_size=VOCABULARY)


@pytest.fixture(scope="module")
def shortlist():
    tokens = tokenize(gpt2nb.read(tiny.TEXT), tiny.tokenizer())
    return Shortlist(make_rows(tokens, 32), VOCABULARY)


def test_a_draw_has_the_datas_tokens_and_each_other_as_often_as_its_boost_says(shortlist):
    draws = [shortlist.draw(0, step) for step in range(300)]
    assert all(len(each.ids.unique()) == SIZE for each in draws)
    assert set(tiny.tokenizer().encode("the owl sees")) <= set.intersection(*(set(d.ids.tolist()) for d in draws))
    stood_for = sum(np.bincount(each.ids, each.boosts.exp(), VOCABULARY) for each in draws) / len(draws)
    assert stood_for.min() > 0.3 and np.allclose(stood_for.reshape(12, -1).mean(1), 1, atol=0.02)
    assert torch.equal(shortlist.draw(0, 7).ids, draws[7].ids) and not torch.equal(
        shortlist.draw(1, 7).ids, draws[7].ids
    )


def test_the_sampled_loss_is_exact_on_all_tokens_and_near_on_a_draw(shortlist):
    torch.manual_seed(0)
    hidden, weight = torch.randn(50, 16, requires_grad=True), (0.2 * torch.randn(VOCABULARY, 16) + 3).requires_grad_()
    targets = torch.randint(VOCABULARY, (50,)).index_fill(0, torch.tensor([3, 4]), -100)

    def with_gradients(loss):
        return loss, *torch.autograd.grad(loss, (hidden, weight))

    exact = with_gradients(F.cross_entropy(hidden @ weight.t(), targets, reduction="sum"))
    everything = Draw(torch.arange(VOCABULARY), torch.zeros(VOCABULARY))
    found = with_gradients(sampled_loss(hidden, targets, everything, weight.__getitem__))
    torch.testing.assert_close(found, exact, atol=1e-4, rtol=1e-4)
    estimates = [sampled_loss(hidden, targets, shortlist.draw(0, step), weight.__getitem__) for step in range(20)]
    assert torch.stack(estimates).mean().item() == pytest.approx(exact[0].item(), rel=1e-3)


@pytest.mark.parametrize("more", [pytest.param({}, marks=pytest.mark.slow), {"freeze": "embeddings"}], ids=str)
def test_a_shortlist_learns_the_same_on_any_workers_and_resumes_exactly(more):
    options = {"start": large(), "data": tiny.RECORDS, "batch_size": 5, "shortlist": True, **more}
    calm, exact = tiny.finetune(**options), tiny.finetune(**options | {"shortlist": False})
    tiny.assert_same_run(tiny.finetune(workers=0 if more else 2, micro_batch=2, **options), calm, large())
    tiny.finetune("run", on_event=tiny.stop_at(3), **options)
    assert torch.equal(tiny.flat(tiny.finetune("run", **options).last), tiny.flat(calm.last))
    assert calm.validation_losses[0] == exact.validation_losses[0] and calm.losses[0] != exact.losses[0]
    gained, wanted = (run.validation_losses[0] - run.validation_losses[6] for run in (calm, exact))
    assert gained > 0.8 * wanted > 0


@pytest.mark.parametrize("more", [{"lora": 2}, {"step_in_backward": True}, {"precision": "fp16"}, {"head": "double"}])
def test_a_shortlist_follows_the_exact_loss_beside_other_techniques(more):
    options = {"start": large(), "data": gpt2nb.read_dialogues(tiny.DIALOGUES), "steps": 3, **more}
    runs = [tiny.finetune(shortlist=each, **options) for each in (True, False)]
    torch.testing.assert_close(*(run.losses for run in runs), rtol=0.01, atol=0)
    torch.testing.assert_close(*(tiny.field(run, "grad_norm") for run in runs), rtol=0.05, atol=0)


def test_a_small_vocabulary_is_scored_whole():
    assert tiny.finetune(shortlist=True).losses == tiny.finetune().losses


@pytest.mark.parametrize("more", [{}, {"shortlist": True}], ids=str)
def test_frozen_embeddings_stay_but_for_added_tokens(more):
    start = large() if more else tiny.model()
    (added,) = start.add_tokens("<owl>")
    options = {"start": start, "data": [tiny.TEXT[0].replace("owl", "<owl>")], "freeze": "embeddings", **more}
    tiny.finetune("run", on_event=tiny.stop_at(3), **options)
    run, before = tiny.finetune("run", **options), dict(start.module.named_parameters())
    moved = {name: each != before[name] for name, each in run.last.module.named_parameters()}
    assert moved.pop("transformer.wte.weight").any(1).nonzero().tolist() == [[added]]
    assert not moved.pop("transformer.wpe.weight").any() and all(each.any() for each in moved.values())
    assert len(tiny.mean_gradient(run)) == sum(each.numel() for each in moved.values()) + 32
    assert torch.equal(tiny.flat(run.last), tiny.flat(tiny.finetune("calm", **options).last))


def test_a_second_heads_marks_learn_beside_frozen_embeddings():
    options = {"data": gpt2nb.read_dialogues(tiny.DIALOGUES), "head": "double", "freeze": "embeddings"}
    first, second = (tiny.finetune(steps=steps, **options).last.module for steps in (1, 3))
    assert (first.output_weight != second.output_weight).any(1).nonzero().flatten().tolist() == [257, 258, 259]


@pytest.mark.parametrize("setting", [{"shortlist": True}, {"freeze": "embeddings"}], ids=str)
def test_neither_can_change_within_a_run_or_go_to_train(setting):
    (name,) = setting
    for out, first, second in (("on", setting, {}), ("off", {}, setting)):
        tiny.finetune(out, steps=1, **first)
        with pytest.raises(gpt2nb.Error, match=f"{name} was"):
            tiny.finetune(out, steps=1, **second)
    with pytest.raises(gpt2nb.Error, match=name):
        gpt2nb.train(torch.nn.Linear(1, 1), torch.ones(4, 1), lambda net, x: net(x).sum(), **setting)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "more", [{"shortlist": True}, {"freeze": "embeddings"}, {"shortlist": True, "lora": 4}], ids=str
)
def test_the_forecast_holds(more, precision):
    model = large(n_embd=128, n_positions=256)
    settings = {"batch_size": 2, "context": 256, "device": "cpu", "workers": 0, "precision": precision, **more}
    forecast, found = gpt2nb.plan(model, **settings), gpt2nb.profile(model, **settings)
    assert forecast.peak - forecast.parts["runtime"] == pytest.approx(found.peak, rel=0.05)


@pytest.mark.slow
def test_the_planner_suggests_both_with_their_price_and_chooses_neither():
    forecast = gpt2nb.plan("distilgpt2", machine="binder", batch_size=4, context=128)
    assert "With shortlist=True, freeze='embeddings'" in repr(forecast) and "changes what is learned" in repr(forecast)
    assert not forecast.settings.keys() & {"shortlist", "freeze"}
    prices = forecast.prices()
    assert prices["shortlist=True"].time < -0.2 and prices["freeze='embeddings'"].bytes < -2.5 * 50257 * 768 * 4
    assert "shortlist" not in repr(gpt2nb.plan("gpt2-xl", machine="binder"))


@pytest.mark.skipif(not timing.has_bf16(), reason="needs a CPU with bf16")
def test_bf16_on_ever_new_shapes_takes_bounded_memory():
    def growth(worker):
        worker.set_precision("bf16")
        weight, resident = torch.ones(256, 256).bfloat16(), []
        for rows in range(40, 640):
            torch.ones(rows, 256).bfloat16() @ weight
            resident.append(psutil.Process().memory_info().rss)
        return resident[-1] - resident[100]

    assert gpt2nb.launch(growth, device="cpu", workers=1)[0] < 40 * 2**20
