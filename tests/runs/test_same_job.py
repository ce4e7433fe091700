"""A call never gets another job's run: `train` resumes when it is told to, and `finetune` knows its inputs."""

import importlib
import json
import shutil
from functools import partial
from pathlib import Path

import families
import pytest
import tiny
import torch
import torch.nn.functional as F
from torch import nn

import gpt2nb
from gpt2nb.tensorfile import TensorFile

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.Notice")
QUIET = {"steps": 2, "workers": 0, "device": "cpu", "progress": False}
X = torch.randn(400, 4, generator=torch.Generator().manual_seed(0))
DATA = torch.utils.data.TensorDataset(X, (X[:, 0] > 0).long())


def line(outputs=2):
    torch.manual_seed(0)
    return nn.Linear(4, outputs)


def entropy(net, batch, scale=1.0):
    return scale * F.cross_entropy(net(batch[0]), batch[1])


def train(out=None, loss=entropy, net=None, data=DATA, **settings):
    return gpt2nb.train(net or line(), data, loss, out, **QUIET | settings)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def with_a_hook(limit, net, batch):
    logits = net(batch[0])
    if logits.requires_grad:
        logits.register_hook(lambda gradient: gradient.clamp(-limit, limit))
    return F.cross_entropy(logits, batch[1])


def test_without_out_every_call_trains_in_a_new_folder():
    first, again, edited = (train(loss=partial(with_a_hook, limit), lr=0.1) for limit in (1, 1, 0))
    assert len({first.out, again.out, edited.out}) == 3 and again.resumed_from == 0
    assert first.losses == again.losses != edited.losses


def test_a_folder_that_holds_a_run_is_refused_with_both_remedies_and_left_alone():
    train("run")
    before = contents("run")
    with pytest.raises(gpt2nb.Error, match="resume=True.*another `out`"):
        train("run")
    assert contents("run") == before
    with pytest.raises(gpt2nb.Error, match="Pass it as `out`"):
        train(resume=True)


def test_resume_starts_a_run_goes_on_with_it_or_returns_it():
    assert train("run", resume=True, steps=6, on_event=tiny.stop_at(3)).resumed_from == 0
    with pytest.warns(gpt2nb.Notice, match="with your code and data as they are now"):
        run = train("run", resume=True, steps=6)
    assert run.resumed_from == 3 and run.losses == train(steps=6).losses
    assert train("run", resume=True, steps=6, on_event=pytest.fail).losses == run.losses


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"lr": 0.5}, "lr was"),
        (lambda: {"net": line(3)}, "the model has changed"),
        (lambda: {"data": list(DATA)[:50]}, "400 items, not 50"),
        (lambda: {"optimizer": partial(torch.optim.SGD, lr=1e-4)}, "optimizer was"),
    ],
)
def test_resume_refuses_what_is_known_to_differ(change, message):
    train("run")
    with pytest.raises(gpt2nb.Error, match=message):
        train("run", resume=True, **change())


def accuracy(scale, net, batch):
    return {"accuracy": scale * (net(batch[0]).argmax(1) == batch[1]).float().mean()}


@pytest.mark.parametrize("edited", ["metric", "loss"])
def test_a_resumed_run_compares_its_best_weights_by_the_code_as_it_is_now(edited):
    def call(scale, steps):
        by_metric = {"metrics": partial(accuracy, scale), "best": "accuracy"}
        own = by_metric if edited == "metric" else {"loss": partial(entropy, scale=1 / scale)}
        return train("run", resume=True, steps=steps, lr=0.05, **own)

    call(100, steps=2)
    for run in (call(1, steps=100), gpt2nb.open_run("run", line())):
        assert accuracy(1, run.model, DATA.tensors)["accuracy"] > 0.9 and "best checkpoint  step 2," not in repr(run)


def test_the_best_weights_stay_the_best_after_an_edit_if_they_are():
    first = train("run", resume=True, steps=50, lr=0.05)

    def unlearning(net, batch):
        return entropy(net, batch, scale=-0.1 if net.training else 0.1)

    run = train("run", unlearning, resume=True, steps=90, lr=0.05)
    assert torch.equal(run.model.weight, first.model.weight) and not torch.equal(run.last.weight, first.model.weight)
    assert min(run.validation_losses.values()) == pytest.approx(min(first.validation_losses.values()) / 10)


def test_a_metric_that_is_nan_in_some_batches_is_the_mean_of_the_others():
    def recall(net, batch):
        return {"recall": (net(batch[0]).argmax(1)[batch[1] == 1] == 1).float().mean()}

    rare = torch.utils.data.TensorDataset(X, (X[:, 0] > 1.3).long())
    options = {"metrics": recall, "best": "recall", "steps": 60, "lr": 0.1, "eval_every": 20, "patience": 2}
    with pytest.warns(gpt2nb.Notice, match="'recall' was NaN in some batches"):
        run = train(data=rare, validation=rare, **options)
    values = [each["recall"] for each in tiny.field(run, "metrics", "validation")]
    assert len(run.losses) == 60 and 0 <= min(values) < max(values) and any(tiny.field(run, "best", "validation"))
    never = train(**options | {"metrics": lambda net, batch: {"recall": torch.nan}})
    assert len(never.losses) == 60


def running_out(loss):
    def within_memory(net, batch):
        if len(batch[0]) > 8:
            raise MemoryError
        return loss(net, batch)

    return within_memory


def contrastive(net, batch):
    vectors = net(batch[0])
    return F.cross_entropy(vectors @ vectors.T, torch.arange(len(vectors)))


def test_running_out_of_memory_cuts_a_batch_only_if_its_loss_is_that_of_its_halves():
    assert train(loss=running_out(entropy), batch_size=32).losses == pytest.approx(train(batch_size=32).losses)
    with pytest.raises(gpt2nb.OutOfMemory, match="not that of its halves.*pass micro_batch="):
        train(loss=running_out(contrastive), batch_size=32)
    assert len(train(loss=running_out(contrastive), batch_size=32, micro_batch=8).losses) == 2


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_weight_that_got_no_gradient_is_left_alone_as_in_torch(workers):
    def loss(net, batch):
        """Only one item uses the rare layer, so at most one worker does in a step."""
        total = net["used"](batch[0]).square().sum()
        rare = batch[0][batch[1] == 0]
        return total + net["rare"](rare).square().sum() if len(rare) else total, len(batch[0])

    net = nn.ModuleDict({name: line() for name in ("used", "rare", "unused")})
    data = torch.utils.data.TensorDataset(X[:8], torch.arange(8))
    options = {"lr": 0.1, "weight_decay": 0.5, "steps": 4, "batch_size": 4, "validation": 0, "clip": 0}
    run = train(None, loss, net, data, workers=workers, **options)
    assert torch.equal(run.model["unused"].weight, net["unused"].weight)
    state = TensorFile(max(run.out.glob("checkpoints/*/optimizer.safetensors")))
    assert [int(state[f"{name}.weight.step"]) for name in net] == [4, 2, 0]


@pytest.mark.parametrize("start", [str, gpt2nb.load], ids=["folder", "loaded"])
def test_an_edited_chat_template_is_another_run(start):
    folder = families.folder("llama", families.TEMPLATE)
    options = {"data": tiny.DIALOGUES, "context": 128, "steps": 1}
    first, named = (tiny.finetune(out, start=start(folder), **options) for out in (None, "named"))
    families.edit_json(folder / "tokenizer_config.json", chat_template=families.TEMPLATE.replace("brief", "kind"))
    assert tiny.finetune(start=start(folder), **options).out != first.out
    with pytest.raises(gpt2nb.Error, match="chat template"):
        tiny.finetune(named.out, start=start(folder), **options)


def test_a_first_stage_that_was_redone_is_another_model():
    tiny.finetune("one", steps=1)
    tiny.finetune("two", start="one", steps=1)
    shutil.rmtree("one")
    tiny.finetune("one", tiny.RECORDS, steps=1)
    with pytest.raises(gpt2nb.Error, match="holds a different run: the model"):
        tiny.finetune("two", start="one", steps=1)


@pytest.mark.parametrize("call", ["finetune", "train"])
def test_a_call_that_loses_a_race_for_a_folder_never_gets_the_winners_run(call, monkeypatch):
    module = importlib.import_module(f"gpt2nb.api.{call}")
    usual = module.Trainer
    ours = partial(tiny.finetune, "run") if call == "finetune" else partial(train, "run")
    theirs = partial(ours, tiny.RECORDS if call == "finetune" else partial(entropy, scale=2))

    def after_another_kernel(*arguments, **options):
        monkeypatch.setattr(module, "Trainer", usual)
        theirs()
        return usual(*arguments, **options)

    monkeypatch.setattr(module, "Trainer", after_another_kernel)
    with pytest.raises(gpt2nb.Error, match="holds a"):
        ours()


def test_a_new_run_is_format_3():
    assert json.loads((train().out / "run.json").read_bytes())["gpt2nb"] == {"format": 3}
