"""DPO, rewards and second stages, each against the plain computation. All samples are model-written."""

import copy
import json
import math
import shutil
from pathlib import Path

import families
import pytest
import tiny
import torch
import torch.nn.functional as F

import gpt2nb
from gpt2nb.api import trainer
from gpt2nb.batching.replay import OwnRows
from gpt2nb.batching.turn_format import Reply
from gpt2nb.data.dialogues.prompts import read_prompts
from gpt2nb.tensorfile import TensorFile
from gpt2nb.training import reinforcement
from gpt2nb.widgets.charts import loss_chart

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.Notice")

PAIRS = [
    {"prompt": f"{'is it ' * (number % 3)}a {animal}?", "chosen": f"yes, {animal}!", "rejected": "no" + "." * number}
    for number, animal in enumerate(tiny.ANIMALS)
]
PROMPTS = [each["prompt"] for each in PAIRS]
ONE_STEP = {"steps": 1, "validation": 0, "batch_size": 6, "clip": 0, "optimizer": "adamw", "precision": "fp32"}
ELSEWHERE = [
    pytest.param({"workers": 2}, marks=pytest.mark.slow, id="two workers"),
    pytest.param({"device": "xla", "workers": 2}, marks=pytest.mark.xla, id="xla"),
    pytest.param({"device": "torchtpu", "workers": 2}, marks=pytest.mark.torchtpu, id="torchtpu"),
]


def letters(answer, expected):
    return sum(map(str.isalpha, answer))


def dpo(out=None, data=PAIRS, start=None, **settings):
    return tiny.finetune(out, data, start, **{"objective": "dpo", "context": 64, "validation": 0} | settings)


def rewarded(out=None, data=PROMPTS, start=None, **settings):
    usual = {"reward": letters, "samples": 3, "max_new_tokens": 5, "context": 64, "validation": 0}
    return tiny.finetune(out, data, start, **usual | settings)


def start_of(kind):
    return tiny.model() if kind == "gpt2" else gpt2nb.load(families.folder(kind, families.TEMPLATE))


def log_probs(module, prompt, reply):
    logits = module(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return -F.cross_entropy(logits, torch.tensor(reply), reduction="none")


def laid_out(model, pair):
    asker = model.asker()
    history = asker.history((), [pair["prompt"]])
    replies = [Reply({"role": "assistant", "content": pair[name]}) for name in ("chosen", "rejected")]
    return asker.turns.flatten(asker.turns.prompt(history))[0], [asker.turns.reply(history, r).ids for r in replies]


def last_gradients(run, before=None):
    """The last step's gradients, from AdamW's running means after it and before it."""
    state = TensorFile(max(run.out.glob("checkpoints/*/optimizer.safetensors")))
    means = {name.removesuffix(".mean"): state[name] for name in state if name.endswith(".mean")}
    return {name: (mean - 0.9 * 0.1 * (before or {}).get(name, 0)) / 0.1 for name, mean in means.items()}


def assert_gradients(found, module):
    wanted = {name: each.grad for name, each in module.named_parameters()}
    ours, theirs = (torch.cat([each[name].flatten() for name in found]) for each in (found, wanted))
    assert theirs.norm() > 0 and (ours - theirs).norm() < 2e-3 * theirs.norm()


def second_step(train, **settings):
    """Return a run of two steps, the model between them, and the second's gradients, at which the two models differ."""
    first = train("run", **ONE_STEP | settings)
    between, gradients = copy.deepcopy(first.last.module), last_gradients(first)
    run = train("run", **ONE_STEP | settings | {"steps": 2})
    return run, between, last_gradients(run, gradients)


def check_dpo(kind, **settings):
    start = start_of(kind)
    context = {"context": 64 if kind == "gpt2" else 128}
    run, module, gradients = second_step(
        dpo, start=start, beta=0.5, anchor=0.3, replay=0.25, batch_size=8, **context | settings
    )
    losses, chosen = [], []
    for prompt, replies in (laid_out(start, pair) for pair in PAIRS):
        now = [log_probs(module, prompt, each) for each in replies]
        gains = [own.sum() - log_probs(start.module, prompt, each).sum().detach() for own, each in zip(now, replies)]
        losses.append(-F.logsigmoid(0.5 * (gains[0] - gains[1])))
        chosen.append(-F.logsigmoid(0.5 * gains[0]))
    own = OwnRows(**TensorFile(run.out / "replay.safetensors"))
    replayed = -(module(own.ids).logits.log_softmax(2).gather(2, own.soft_ids) * own.shares).sum() / own.shares.sum()
    loss = torch.stack(losses).mean()
    (loss + 0.3 * torch.stack(chosen).mean() + replayed).backward()
    assert run.losses[1] == pytest.approx(loss.item(), rel=1e-3)
    assert_gradients(gradients, module)


@pytest.mark.parametrize(("kind", "micro_batch"), [("gpt2", 4), ("mistral", 6), ("lfm2", 2), ("gemma2", 3)])
def test_dpo_equals_the_plain_computation(kind, micro_batch):
    check_dpo(kind, micro_batch=micro_batch, loss_chunk=16, recompute=1)


@pytest.mark.parametrize("where", ELSEWHERE)
def test_dpo_equals_the_plain_computation_elsewhere(where):
    check_dpo("gpt2", micro_batch=2, **where)


@pytest.mark.slow
def test_dpo_equals_trl():
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from transformers import AutoTokenizer

    template = families.TEMPLATE.replace("<|close|>\n{% endfor", "<|close|>{% endfor")  # trl learns all after a reply
    folder = families.folder("llama", template)
    run, module, gradients = second_step(dpo, start=folder, context=128, beta=0.5, anchor=0, replay=0)
    model = families.theirs(folder)
    model.load_state_dict(module.state_dict(), strict=False)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{key: [{"role": roles[key], "content": pair[key]}] for key in roles} for pair in PAIRS]
    config = trl.DPOConfig("out", use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], beta=0.5)
    data = {"train_dataset": Dataset.from_list(rows), "processing_class": AutoTokenizer.from_pretrained(folder)}
    trainer = trl.DPOTrainer(model, families.theirs(folder), config, **data)
    loss = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    assert run.losses[1] == pytest.approx(loss.item(), rel=1e-4)
    assert_gradients(gradients, model)


def check_reward(kind, monkeypatch, **settings):
    """The replies are those that one worker draws, which every other arrangement must draw too."""
    start = start_of(kind)
    usual = {"start": start, "beta": 0.5, "resume": True, "lr": 0.01, "context": 64 if kind == "gpt2" else 128}
    drawn = []
    draw = reinforcement.draw

    def spy(module, tokenizer, prompts, *rest):
        replies = draw(module, tokenizer, prompts, *rest)
        drawn.extend(zip([each.ids for each in prompts], replies))
        return replies

    with monkeypatch.context() as patch:
        patch.setattr(reinforcement, "draw", spy)
        run, module, gradients = second_step(rewarded, **usual)
    if settings:
        shutil.rmtree("run")
        run, module, gradients = second_step(rewarded, **usual | settings)

    losses = []
    for first in range(18, 36, 3):
        group = drawn[first : first + 3]
        texts = [start.tokenizer.decode(each for each in r if each not in start.tokenizer.end_ids) for _, r in group]
        rewards = torch.tensor([float(letters(text, None)) for text in texts])
        for (prompt, reply), advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4)):
            now = log_probs(module, prompt, reply)
            drift = log_probs(start.module, prompt, reply).detach() - now
            losses.append(-advantage * (now - now.detach()).exp() + 0.5 * (drift.exp() - drift - 1))
    loss = torch.cat(losses).mean()
    loss.backward()
    assert run.losses[1] == pytest.approx(loss.item(), abs=1e-4)
    assert_gradients(gradients, module)


@pytest.mark.parametrize(("kind", "settings"), [("gpt2", {"micro_batch": 4}), ("llama", {}), ("lfm2", {})], ids=str)
def test_a_reward_step_equals_the_plain_computation(kind, settings, monkeypatch):
    check_reward(kind, monkeypatch, **settings)


@pytest.mark.parametrize("where", ELSEWHERE)
def test_a_reward_step_equals_the_plain_computation_elsewhere(where, monkeypatch):
    check_reward("gpt2", monkeypatch, micro_batch=2, **where)


@pytest.mark.xla
def test_a_tpu_refuses_a_reward_for_a_model_with_a_cache_of_its_own():
    with pytest.raises(gpt2nb.Error, match="reward=.*'lfm2'.*TPU"):
        rewarded(start=start_of("lfm2"), device="xla", workers=1, context=128)


@pytest.mark.parametrize("train", [dpo, rewarded])
@pytest.mark.parametrize("settings", [{}, {"lora": 2}, {"lora": 2, "quantize": "int8"}], ids=str)
def test_a_run_that_was_stopped_equals_an_undisturbed_one(train, settings):
    usual = {"steps": 4, "lr": 0.02, "resume": True, **settings}
    whole = train("whole", **usual)
    train("parts", on_event=tiny.stop_at(2), **usual)
    resumed = train("parts", **usual)
    assert resumed.resumed_from == 2 and resumed.losses == pytest.approx(whole.losses, abs=1e-5)


@pytest.mark.parametrize(("train", "is_searched"), [(dpo, True), (rewarded, False)])
def test_samples_are_searched_for_copies_only_if_the_data_has_replies(train, is_searched, monkeypatch):
    subjects = []
    watching = trainer.watching

    def noting(shown, subject, history):
        subjects.append(subject)
        return watching(shown, subject, history)

    monkeypatch.setattr(trainer, "watching", noting)
    train(steps=1)
    assert [each.data is not None for each in subjects] == [is_searched]


def test_under_lora_the_reference_is_the_model_without_its_adapter():
    same = {"lora": 2, "steps": 3, "lr": 0.05}
    free, held = (rewarded(beta=beta, **same).losses for beta in (0, 1))
    assert held[0] == pytest.approx(free[0], abs=1e-6) and held[1] > free[1] + 1e-4


def test_the_preferred_reply_comes_to_win():
    more = [pair | {"prompt": "so, " + pair["prompt"]} for pair in PAIRS]
    run = dpo("run", steps=60, lr=0.01, replay=0, validation=more, eval_every=30)
    wins = [each["preferred wins"] for each in tiny.field(run, "metrics", "validation")]
    assert wins[0] < 0.5 and wins[-1] > 0.6 and "preferred wins" in repr(run)
    result = run.evaluate(max_new_tokens=4)
    assert [result.before["preferred_wins"], result.after["preferred_wins"]] == pytest.approx([wins[0], wins[-1]])
    assert "preferred wins" in result._repr_html_() and result.forgotten > 0
    assert result.after["loss"] < result.before["loss"]
    with pytest.raises(gpt2nb.Error, match="the data has changed"):
        dpo("run", [pair | {"rejected": "never"} for pair in PAIRS], steps=60, lr=0.01, validation=more)


def test_the_reward_rises_and_picks_the_model():
    run = rewarded("run", steps=30, lr=0.01, samples=6, validation=["an elk?", "a bee?"], eval_every=10, prompt=True)
    held_out = {each["step"]: each["metrics"]["reward"] for each in run.history if each["kind"] == "validation"}
    assert max(held_out.values()) > held_out[0] + 1
    assert f"step {max(held_out, key=held_out.get)}" in repr(run) and "held-out reward" in repr(run)
    chart = loss_chart(run._history)
    assert chart.y_label == "reward" and list(chart.lines[1].y) == list(held_out.values())
    assert "Best of late" in run._history.sample.text and "Worst of late" in run._history.sample.text
    result = run.evaluate()
    assert result.after["score"] == sum(letters(each["after"], None) for each in result.examples) / 2
    assert list(result.after) == ["score"] and "expected" not in result._repr_html_()
    assert "pass it as score=" in repr(gpt2nb.open_run("run").evaluate(PROMPTS, base=False))


def test_a_reward_resumes_only_when_it_is_told_to():
    assert rewarded(steps=1).out != rewarded(steps=1).out
    rewarded("run", steps=1)
    with pytest.raises(gpt2nb.Error, match="pass resume=True"):
        rewarded("run", steps=2)
    with pytest.raises(gpt2nb.Error, match="needs the folder"):
        rewarded(resume=True)
    assert rewarded("run", steps=2, resume=True).resumed_from == 1


def test_a_reward_that_fails_is_shown_with_its_answer_and_its_line():
    def divides(answer, expected):
        return 1 / (len(answer) - len(answer))

    with pytest.raises(gpt2nb.Error, match=r"(?s)reward\(.*, None\) raised ZeroDivisionError.*line \d+: return 1 / "):
        rewarded(reward=divides)
    for value in (None, "good", math.nan, [1, 2]):
        with pytest.raises(gpt2nb.Error, match=r"(?s)must return a finite number.*line \d+"):
            rewarded(reward=lambda answer, expected, value=value: value)


def test_a_reward_that_never_varies_is_said_to_teach_nothing():
    seen = set()
    with pytest.warns(gpt2nb.Notice, match="teaches nothing"):
        rewarded(data=[["a?", "1"], ["b?", "2"]], reward=lambda _, expected: seen.add(expected) or int(expected))
    assert seen == {"1", "2"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": "dpo", "data": [["a?", "b"], ["c?", "d"]]}, "pairs of replies"),
        ({"objective": "dpo", "reward": letters}, "Give just one"),
        ({"objective": "dpo", "samples": 4}, "samples is a setting of reward="),
        ({"objective": "dpo", "beta": 0}, "constant"),
        ({"reward": letters, "replay": 0.2}, "beta keeps"),
        ({"objective": "grpo"}, "Pass it, as reward="),
        ({"beta": 0.1}, "beta is a setting of objective='dpo' and of reward="),
        ({"reward": 3}, "must be a function"),
        ({"reward": letters, "max_new_tokens": 60}, "half"),
        ({"reward": letters, "data": [{"colour": "red", "size": 3}]}, "has no prompt"),
    ],
)
def test_what_is_refused(settings, message):
    with pytest.raises(gpt2nb.Error, match=message):
        tiny.finetune(**{"data": PAIRS} | settings)


def test_preferences_without_an_objective_name_it():
    with pytest.warns(gpt2nb.Notice, match="6 rejected answers.*objective='dpo'"):
        tiny.finetune(data=PAIRS, steps=1)


def test_prompts_are_read_with_or_without_answers():
    chat = [{"role": "system", "content": "Be kind"}, {"role": "user", "content": "Tea?"}]
    Path("lines.txt").write_text("Tea?\n\nMilk?\n", "utf-8")
    Path("table.csv").write_text("question\nTea?\nMilk?\n", "utf-8")
    Path("records.jsonl").write_text(json.dumps({"prompt": chat, "solution": 4}), "utf-8")
    for source in ("lines.txt", "table.csv", ["Tea?", "Milk?"], [{"prompt": "Tea?"}, {"prompt": "Milk?"}]):
        assert [each.turns for each in read_prompts(source)] == [("Tea?", ""), ("Milk?", "")]
    for source, expected in (("records.jsonl", "4"), ([chat], ""), ([{"messages": chat}], "")):
        assert [(each.persona, each.turns) for each in read_prompts(source)] == [(("Be kind",), ("Tea?", expected))]


def test_replies_that_never_end_their_reasoning_are_reported():
    template = families.TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    with pytest.warns(gpt2nb.Notice, match="past its reasoning.*Raise max_new_tokens"):
        rewarded(start=families.folder("llama", template), context=128, steps=1)
