"""Tiny models and texts, for testing logic. The texts are model-written."""

import json
import random
from functools import cache
from pathlib import Path

import torch
from torch._guards import active_fake_mode

import gpt2nb
from gpt2nb.model.config import Config
from gpt2nb.model.gpt2 import GPT2
from gpt2nb.tensorfile import TensorFile
from gpt2nb.tokenizer import Tokenizer

ROOT = Path(__file__).parents[1]
_words = random.Random(0)
ANIMALS = ["owl", "fox", "heron", "cat", "badger", "newt"]
RECORDS = [
    f"the {_words.choice(ANIMALS)} {_words.choice(['sees', 'hears', 'waits for'])} {_words.choice(ANIMALS)}"
    + " again" * _words.randrange(3)
    for _ in range(40)
]
TEXT = [". ".join(RECORDS)]
DIALOGUES = [
    [f"a {a}?", f"yes, {a}!", f"and {b}?", f"no {b} here" + "." * i][: 2 if (i + j) % 4 == 0 else 4]
    for i, a in enumerate(ANIMALS)
    for j, b in enumerate(ANIMALS[:3])
]


@cache
def tokenizer():
    return Tokenizer.of_bytes()


def module(seed=0, **changes):
    """Its biases and norms are drawn too, so that leaving one out shows."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 64, "vocab_size": 257}
        net = GPT2(Config(**sizes | changes)).randomise(seed)
        for each in net.parameters():
            each += 0.05 * torch.randn_like(each)
    return net.eval()


def model(seed=0, **changes):
    return gpt2nb.LanguageModel(module(seed, **changes), tokenizer(), "tiny")


def finetune(out=None, data=TEXT, start=None, **settings):
    """In this process unless `workers` is given, since starting one takes seconds."""
    usual = {"workers": 0, "device": "cpu", "batch_size": 4, "context": 32, "lr": 3e-3, "prompt": False}
    length = {} if settings.keys() & {"minutes", "epochs"} else {"steps": 6}
    return gpt2nb.finetune(start or model(), data, out, **{"progress": False, **usual, **length, **settings})


def is_planning():
    """Whether the step that is running is the planner's trace, which a test that spies on steps must let pass."""
    return active_fake_mode() is not None


def stop_at(step):
    def on_event(event):
        if event.kind == "step" and event.step == step - 1:  # it is heard in the step after
            raise KeyboardInterrupt

    return on_event


def say(chat, *messages):
    """Send messages to a chat widget at once, as its box in the browser would."""
    log = chat.message.sent
    log.value += "".join(json.dumps([f"{len(log.value)}-{index}", each]) + "\n" for index, each in enumerate(messages))


def field(run, name, kind="step"):
    return [each[name] for each in run.history if each["kind"] == kind]


def flat(net):
    return torch.cat([each.detach().flatten() for each in getattr(net, "module", net).parameters()])


def mean_gradient(run):
    """AdamW's running mean of every gradient, from the last checkpoint."""
    state = TensorFile(max(run.out.glob("checkpoints/*/optimizer.safetensors")))
    return torch.cat([torch.zeros(0), *(state[name].flatten() for name in sorted(state) if name.endswith(".mean"))])


def assert_same_run(run, reference, start=None, tolerance=1e-4):
    """Adam hides a wrong divisor, so gradients count as well as weights."""
    for name, kind in (("loss", "step"), ("grad_norm", "step"), ("loss", "validation")):
        torch.testing.assert_close(field(run, name, kind), field(reference, name, kind), rtol=tolerance, atol=0)
    assert field(run, "tokens") == field(reference, "tokens")
    assert field(run, "tokens", "validation") == field(reference, "tokens", "validation")
    gradient, wanted = mean_gradient(run), mean_gradient(reference)  # the norms above, and here the direction
    assert (gradient - wanted).norm() <= tolerance * wanted.norm()
    weights, wanted = flat(run.last), flat(reference.last)
    before = flat(start or model())
    moved = (wanted - before).norm() if before.shape == wanted.shape else wanted.norm() / 100
    assert moved > 0 and (weights - wanted).norm() < 0.01 * moved
