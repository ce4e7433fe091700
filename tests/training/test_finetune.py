"""What is learned: the loop against a plain one, and each technique against the loop."""

import math
from pathlib import Path

import families
import pytest
import tiny
import torch
import torch.nn.functional as F

import gpt2nb
from gpt2nb.batching.batches import Order
from gpt2nb.batching.rows import make_rows
from gpt2nb.batching.split import choose_held_out, the_rest
from gpt2nb.batching.tokens import tokenize
from gpt2nb.generation import cpu_kernels
from gpt2nb.runs.state import TrainState
from gpt2nb.training import updates
from gpt2nb.training.optimizers import Adafactor
from gpt2nb.training.schedule import lr_factor


@pytest.mark.parametrize(("name", "beta1"), [("adamw", 0.9), ("deflated", 0.5)])  # the model is too thin to deflate
def test_the_loop_equals_a_plain_one_when_lengths_differ(name, beta1):
    lean = {"micro_batch": 1, "loss_chunk": 5, "recompute": 1}
    run = tiny.finetune(data=tiny.RECORDS, validation=0, clip=0.5, context=48, optimizer=name, **lean)
    assert len(set(tiny.field(run, "tokens"))) > 2
    net, tokens = tiny.module(), tokenize(gpt2nb.read(tiny.RECORDS), tiny.tokenizer())
    groups = [{"params": [p for p in net.parameters() if p.dim() == d], "weight_decay": 0.01 * (d - 1)} for d in (1, 2)]
    optimizer, rows = torch.optim.AdamW(groups, betas=(beta1, 0.999)), make_rows(tokens, 48)
    for step, event in enumerate(each for each in run.history if each["kind"] == "step"):
        batch = rows.batch(chosen := Order(rows, 4, seed=0).rows(step), chosen, fixed=True)
        loss = F.cross_entropy(net(batch.ids).logits.flatten(0, 1), batch.targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        assert (event["loss"], event["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
        for group in optimizer.param_groups:
            group["lr"] = event["lr"]
        optimizer.step()
    assert (tiny.flat(run.last) - tiny.flat(net)).norm() < 0.01 * (tiny.flat(net) - tiny.flat(tiny.module())).norm()


@pytest.mark.parametrize("base", [{}, {"lora": 2}, {"optimizer": "adafactor"}], ids=str)
@pytest.mark.parametrize(
    "technique", [{"micro_batch": 3}, {"loss_chunk": 7}, {"recompute": 2}, {"step_in_backward": True}], ids=str
)
def test_a_technique_leaves_the_result_unchanged(base, technique):
    plain, lean = (tiny.finetune(data=tiny.RECORDS, clip=0, **base, **more) for more in ({}, technique))
    assert lean.out != plain.out and lean.settings.items() >= technique.items()
    torch.testing.assert_close(lean.losses, plain.losses, rtol=1e-4, atol=0)
    if "optimizer" not in base:  # Adafactor turns the rounding noise in the keys' bias, which has no effect, into steps
        tiny.assert_same_run(lean, plain)


def test_recomputation_replays_dropout():
    tiny.assert_same_run(tiny.finetune(dropout=0.2, recompute=2), plain := tiny.finetune(dropout=0.2))
    assert plain.losses != tiny.finetune().losses


@pytest.mark.parametrize("shape", [(6, 4), (5,)])
def test_adafactor_equals_transformers(shape):
    from transformers.optimization import Adafactor as Theirs

    mine = torch.randn(shape)
    theirs = mine.clone().requires_grad_()
    ours, peer = Adafactor({"w": mine}, 0.0, False), Theirs([theirs], 0.01, scale_parameter=False, relative_step=False)
    for step in range(5):
        theirs.grad = torch.randn(shape) * 10**step
        ours.step({"w": theirs.grad.clone()}, 0.01, divisor=torch.ones(()), skip=torch.zeros(()))
        peer.step()
    torch.testing.assert_close(mine, theirs.detach())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("more", [{}, {"lora": 2, "recompute": 1}], ids=str)
def test_half_precision_follows_fp32(precision, more):
    half, full = tiny.finetune(precision=precision, **more), tiny.finetune(**more)
    assert half.losses != full.losses
    for name in ("loss", "grad_norm"):
        torch.testing.assert_close(tiny.field(half, name), tiny.field(full, name), rtol=0.03, atol=0)


def test_an_overflowing_step_changes_nothing(monkeypatch):
    usual = tiny.finetune("usual", precision="fp16")
    monkeypatch.setattr(updates, "_FIRST_SCALE", 2.0**24)
    torch.testing.assert_close(tiny.finetune("overflowing", precision="fp16").losses, usual.losses, rtol=1e-3, atol=0)


def test_repeated_nan_stops_the_run_and_keeps_the_last_good_checkpoint():
    calls = iter(range(1000))

    def loss(net, x):
        return net(x).square().mean() * (math.nan if next(calls) >= 3 else 1)

    options = {"steps": 20, "save_every": 1, "validation": 0, "workers": 0, "device": "cpu", "progress": False}
    with pytest.raises(gpt2nb.Error, match="NaN or infinite 5 times"), pytest.warns(gpt2nb.Notice, match="skipped"):
        gpt2nb.train(net := torch.nn.Linear(2, 1), torch.randn(32, 2), loss, "run", **options)
    assert max(Path("run/checkpoints").iterdir()).name == "step-000003"
    assert tiny.flat(gpt2nb.open_run("run", net).last).isfinite().all()


def test_a_model_tuned_on_records_starts_and_ends_them():
    run = tiny.finetune(
        data=["red fox" if len(each) % 2 else "an owl" for each in tiny.RECORDS], steps=120, lr=1e-2, validation=0
    )
    assert set(run.model.generate("", samples=30, temperature=0.5, seed=0)) == {"red fox", "an owl"}


@pytest.mark.parametrize("records", [True, False])
def test_validation_never_overlaps_training(records):
    tokens = tokenize(gpt2nb.read(tiny.RECORDS if records else tiny.TEXT), tiny.tokenizer())
    validation = choose_held_out(tokens, 0.2, seed=0)
    training = the_rest(tokens, validation)
    predicted = [index for start, end in training + validation for index in range(start, end)]
    assert sorted(predicted) == list(range(len(tokens.ids) - 1))
    assert sum(end - start for start, end in validation) == pytest.approx(0.2 * len(predicted), rel=0.25)
    assert not records or {edge for span in validation for edge in span} <= set(tokens.starts)


def test_the_schedule_warms_up_and_decays():
    rates = [lr_factor(TrainState(100, None, step), 0.05) for step in range(100)]
    assert rates[:5] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1])
    assert rates[5:] == sorted(rates[5:], reverse=True) and rates[-1] == pytest.approx(0.1, abs=0.001)


@pytest.mark.parametrize("seed", range(3))
def test_the_prompt_for_samples_has_whole_words(seed):
    words = ["θάλασσα", "άνεμος", "κύματα"]
    Path("sea.txt").write_text(" ".join(words * 40), "utf-8")
    run = tiny.finetune(data="sea.txt", prompt=True, steps=1, seed=seed, context=64)
    assert tiny.field(run, "prompt", "sample")[0].split()[0] in words


@pytest.mark.parametrize("settings", [{}, {"lora": 2}, {"shortlist": True, "recompute": 1}], ids=str)
@pytest.mark.parametrize("data", [tiny.TEXT, tiny.DIALOGUES], ids=["text", "dialogues"])
def test_samples_from_the_faster_kernels_are_the_plain_ones(monkeypatch, data, settings):
    options = {"data": data, "prompt": "the", "steps": 2, "validation": 0, **settings}
    plain = tiny.finetune("plain", **options)
    monkeypatch.setattr(cpu_kernels, "_SMALL_MATRIX", 0)
    faster = tiny.finetune("faster", **options)
    assert len(tiny.field(plain, "text", "sample")) == 2
    assert tiny.field(faster, "text", "sample") == tiny.field(plain, "text", "sample")
    assert tiny.field(faster, "loss") == tiny.field(plain, "loss")


def test_the_faster_kernels_for_16_bits_write_samples_with_the_adapter(monkeypatch):
    start = families.folder("llama", dtype=torch.bfloat16)
    options = {"start": start, "lora": 4, "lr": 0.03, "prompt": "the", "validation": 0}
    monkeypatch.setattr(cpu_kernels, "_SMALL_MATRIX", 0)
    before, after = tiny.field(tiny.finetune(**options), "text", "sample")
    assert after != before  # with one seed, the base model would write the same again


def test_samples_do_not_change_training():
    sampled = tiny.finetune(dropout=0.1, eval_every=2, prompt="the")
    assert len(tiny.field(sampled, "text", "sample")) == 4
    assert sampled.losses == tiny.finetune(dropout=0.1, eval_every=2).losses


@pytest.mark.parametrize("workers", [0, 1])
def test_the_given_model_and_the_callers_rng_state_are_left_alone(workers):
    model = tiny.model()
    state = torch.get_rng_state()
    run = tiny.finetune(start=model, workers=workers, lora=2, dropout=0.1)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(tiny.flat(model), tiny.flat(tiny.model()))
    assert not torch.equal(tiny.flat(model), tiny.flat(run.model))
    assert run.model.module.state_dict().keys() == model.module.state_dict().keys()


def test_a_file_shorter_than_the_context_trains_and_an_empty_one_is_named():
    Path("short.txt").write_text("one line", "utf-8")
    Path("empty.txt").write_text("\n", "utf-8")
    losses = gpt2nb.finetune(tiny.model(), "short.txt", lr=0.01, workers=0, progress=False).losses
    assert losses[-1] < losses[0]
    with pytest.raises(gpt2nb.Error, match="empty.txt.* is empty"):
        tiny.finetune(data="empty.txt")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batchsize": 2}, "Did you mean 'batch_size'"),
        ({"learning_rate": 1}, "Here it is 'lr'"),
        ({"steps": 2, "minutes": 1}, "just one"),
        ({"context": 65}, "more than the 64"),
        ({"memory": "lots"}, "such as '6GiB'"),
        ({"patience": 2, "validation": 0}, "no validation data"),
        ({"candidates": 3}, "for dialogues"),
        ({"step_in_backward": True, "workers": 2}, "workers=1"),
        ({"step_in_backward": True, "micro_batch": 1}, "cannot accumulate"),
        ({"step_in_backward": True, "precision": "fp16"}, "overflows"),
        ({"step_in_backward": True, "clip": 1}, "cannot clip"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, message):
    with pytest.raises(gpt2nb.Error, match=message):
        tiny.finetune(**settings)
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_distilgpt2_learns_shakespeare(shared_data):
    options = {"steps": 6, "batch_size": 2, "context": 64, "validation": 0.001, "prompt": False}
    losses = gpt2nb.finetune("distilgpt2", shared_data / "tinyshakespeare.txt", **options).validation_losses
    assert losses[6] < losses[0] - 0.2
