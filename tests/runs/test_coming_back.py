"""A module comes back exactly as it was trained, or is refused before the first step."""

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch import nn

import gpt2nb

pytestmark = pytest.mark.filterwarnings("ignore:Training made", "ignore::FutureWarning", "ignore::DeprecationWarning")
X = torch.randn(21, 3, generator=torch.Generator().manual_seed(0))
POINTS = list(zip(X, X.sum(1, keepdim=True)))
IDS = [(torch.tensor([index % 5, 1, 2]), torch.tensor([index % 5 / 2])) for index in range(20)]


def error(net, batch):
    return (net(batch[0]) - batch[1]).abs().mean()


def train(net, data=POINTS, loss=error, out=None, **settings):
    usual = {"steps": 6, "lr": 0.05, "validation": data, "workers": 0, "device": "cpu", "progress": False}
    return gpt2nb.train(net, data, loss, out, **usual | settings)


def assert_comes_back(run, data=POINTS, loss=error):
    found = loss(run.last, torch.utils.data.default_collate(data)).item()
    assert found == pytest.approx(run.validation_losses[6], rel=1e-5)
    assert found != pytest.approx(run.validation_losses[0], rel=1e-3)


def new_head(net):
    net.classifier = nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 1))


def new_activation(net):
    net.bert.pooler.activation = nn.ReLU()


def hooked(net):
    net.classifier.register_forward_hook(lambda layer, inputs, output: 2 * output)


@pytest.mark.parametrize("change", [new_head, new_activation, hooked])
def test_a_transformers_model_keeps_what_was_changed_in_it(change):
    from transformers import BertConfig, BertForSequenceClassification

    def loss(net, batch):
        return F.mse_loss(net(batch[0]).logits, batch[1])

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    torch.manual_seed(0)
    change(net := BertForSequenceClassification(BertConfig(vocab_size=5, num_labels=1, **sizes)))
    run = train(net, IDS, loss)
    assert_comes_back(run, IDS, loss)
    assert train(net, IDS, loss, run.out, resume=True).resumed_from == 6
    if change is new_head:
        with pytest.raises(gpt2nb.Error, match="Pass one"):
            gpt2nb.open_run(run.out, type(net)).model  # noqa: B018


@pytest.mark.parametrize(
    ("norm", "workers"), [(nn.utils.weight_norm, 0), (nn.utils.parametrizations.weight_norm, 1)], ids=["hook", "new"]
)
def test_weight_norm(norm, workers):
    assert_comes_back(train(norm(nn.Linear(3, 1)), workers=workers))


class Remembering(nn.Linear):
    """Each training step changes its extra state and three kinds of buffer."""

    def __init__(self):
        super().__init__(3, 1)
        nn.init.ones_(self.weight), nn.init.zeros_(self.bias)
        self.notes = {"calls": 0, 7: (torch.zeros(1), None)}
        self.register_buffer("private", torch.zeros(1), persistent=False)
        self.register_buffer("growing", torch.zeros(0))
        self.register_buffer("late", None)

    def forward(self, x):
        if self.training:
            self.notes = {"calls": self.notes["calls"] + 1, 7: (self.notes[7][0] + 0.1, None)}
            self.private += 0.2
            self.growing = torch.cat([self.growing, x[:1, 0]])
            self.late = x.mean() if self.late is None else self.late
        remembered = self.notes["calls"] + self.notes[7][0] + self.private + self.growing.sum() + (self.late or 0)
        return super().forward(x) + remembered

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_extra_state_and_every_kind_of_buffer_come_back_and_resume():
    train(Remembering(), out="run", on_event=tiny.stop_at(3))
    run, calm = train(Remembering(), out="run", resume=True), train(Remembering(), out="calm")
    assert_comes_back(run)
    assert run.resumed_from == 3 and run.losses == calm.losses
    assert run.last.notes["calls"] == 6 and type(run.last.notes[7]) is tuple


def normalised():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


@pytest.mark.parametrize("sizes", [{"batch_size": 4}, {"batch_size": 7, "micro_batch": 3}], ids=str)
def test_batch_norm_is_never_given_one_row(sizes):
    assert_comes_back(train(normalised(), **sizes))


def test_batch_norm_is_not_given_smaller_batches_when_memory_runs_out():
    def loss(net, batch):
        if len(batch[0]) > 4:
            raise MemoryError
        return error(net, batch)

    with pytest.raises(gpt2nb.OutOfMemory, match="Batch norm.*micro_batch=4"):
        train(normalised(), loss=loss, batch_size=8)
    assert len(train(normalised(), loss=loss, batch_size=8, micro_batch=4).losses) == 6


def test_sparse_gradients_and_complex_weights_train():
    assert_comes_back(train(nn.EmbeddingBag(5, 1, sparse=True), IDS), IDS)
    waves = [(x.cfloat(), y) for x, y in POINTS]
    assert_comes_back(train(nn.Linear(3, 1, dtype=torch.cfloat), waves, optimizer=torch.optim.AdamW), waves)


def with_extra_state(value):
    net = Remembering()
    net.notes["other"] = value
    return net


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: nn.LazyLinear(1), {}, "Call it on one batch first"),
        (lambda: torch.jit.script(nn.Linear(3, 1)), {}, "Train the plain module"),
        (lambda: nn.Sequential(torch.jit.script(nn.Linear(3, 1))), {}, "Train the plain module"),
        (lambda: nn.Linear(3, 1, dtype=torch.cfloat), {}, "optimizer=torch.optim.AdamW"),
        (lambda: nn.Linear(3, 1), {"optimizer": torch.optim.SparseAdam}, "optimizer=torch.optim.Adam"),
        (lambda: with_extra_state(range(3)), {}, "extra state holds a range"),
    ],
)
def test_what_cannot_be_trained_or_stored_is_refused_before_the_first_step(make, settings, message):
    with pytest.raises(gpt2nb.Error, match=message):
        train(make(), on_event=pytest.fail, **settings)


def test_frozen_blocks_get_no_adapter():
    start = tiny.model()
    start.module.blocks[0].requires_grad_(False)
    tiny.finetune(start=start, lora=2, on_event=tiny.stop_at(3))
    run = tiny.finetune(start=start, lora=2)
    assert run.resumed_from == 3
    for model in (run.model, gpt2nb.load(run.save_adapter("adapter"))):
        unchanged = [torch.equal(*map(tiny.flat, pair)) for pair in zip(start.module.blocks, model.module.blocks)]
        assert unchanged == [True, False]
