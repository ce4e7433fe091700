"""Plans beside measurements: a step's time within 30%, and a traced module's tensors within 5%, in under 5 s.

On a busy machine, pass --clock cpu with OMP_NUM_THREADS=1.
"""

import statistics
import tempfile
import time

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from common import MiB, arguments, header, introduce, manual, quiet_run, row, verdict
from torch import nn
from torch.utils.data import TensorDataset

import gpt2nb
from gpt2nb.settings import as_arguments

SETTINGS = [
    ("distilgpt2", 1, 32, {}),
    ("distilgpt2", 4, 64, {}),
    ("distilgpt2", 1, 512, {}),
    ("distilgpt2", 4, 32, {"micro_batch": 1}),
    ("distilgpt2", 2, 128, {"recompute": 6, "loss_chunk": 32}),
    ("distilgpt2", 2, 64, {"optimizer": "adafactor"}),
    ("distilgpt2", 2, 128, {"lora": 8}),
    ("distilgpt2", 1, 128, {"step_in_backward": True}),
    ("distilgpt2", 1, 256, {"dropout": 0.1}),
    ("distilgpt2", 4, 128, {"shortlist": True, "freeze": "embeddings"}),
    ("gpt2", 1, 128, {}),
]


def classify(net, batch):
    return F.cross_entropy(net(batch[0]), batch[1])


def labelled(inputs):
    return TensorDataset(inputs, torch.randint(10, (len(inputs),)))


def mlp():
    net = nn.Sequential(nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10))
    return net, labelled(torch.randn(1024, 784)), classify, 256


def convolutional():
    def stage(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    net = nn.Sequential(stage(3, 32), stage(32, 64), stage(64, 128), nn.Flatten(), nn.Linear(2048, 10))
    return net, labelled(torch.randn(256, 3, 32, 32)), classify, 64


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(5000, 128), nn.LSTM(128, 256, 2, batch_first=True)
        self.head = nn.Linear(256, 10)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0][:, -1])


def lstm():
    return Reader(), labelled(torch.randint(5000, (128, 100))), classify, 32


def t5(**sizes):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 256, "d_ff": 1024, "num_heads": 4, "num_layers": 4} | sizes
    net = T5ForConditionalGeneration(T5Config(decoder_start_token_id=0, **sizes))
    items = [{"input_ids": ids, "labels": ids[:32]} for ids in torch.randint(32000, (16, 64), device="cpu")]
    return net, items, lambda net, batch: net(**batch).loss, 4


class Stopwatch:
    """An `on_event` that keeps each step's time: by the clock, and on the worker's core."""

    def __init__(self):
        self.walls, self.used = [], []

    def __call__(self, event):
        if event.kind == "step":
            self.walls.append(event.step_seconds)
            self.used.append(max(sum(each.cpu_times()[:2]) for each in psutil.Process().children()))

    def median(self, clock):
        """Without the first step."""
        return statistics.median(self.walls[1:] if clock == "wall" else np.diff(self.used))


def timed_plan(clock, *call, **settings):
    now = time.perf_counter if clock == "wall" else time.process_time
    began = now()
    return gpt2nb.plan(*call, **settings), now() - began


def times(steps, clock):
    header("Case", "Measured, s", "Estimate, s", "Error")
    errors = []
    for name, batch, context, more in SETTINGS:
        settings = {"batch_size": batch, "context": context, "steps": steps, "precision": "fp32", **more}
        estimate = gpt2nb.plan(name, device="cpu", **settings).step_seconds
        quiet_run(name, [manual()], validation=0, on_event=(watch := Stopwatch()), **settings)
        measured = watch.median(clock)
        errors.append(estimate / measured - 1)
        label = f"{name}, {batch} x {context} {as_arguments(more)}".strip()
        row(label, f"{measured:.2f}", f"{estimate:.2f}", f"{errors[-1]:+.0%}")
    print(f"\ntime: {min(errors):+.0%} to {max(errors):+.0%}, {verdict(max(map(abs, errors)) <= 0.3)}\n")


def modules(steps, clock):
    header("Module", "Tensors, MiB", "Error", "Resident, MiB", "Error", "Step, s", "Error", "Tracing, s")
    errors, seconds = [], []
    for make in (mlp, convolutional, lstm, t5):
        *call, batch = make()
        settings = {"batch_size": batch, "steps": steps, "validation": 0, "device": "cpu"}
        (forecast, took), found = timed_plan(clock, *call, **settings), gpt2nb.profile(*call, **settings)
        with tempfile.TemporaryDirectory() as out:
            run = gpt2nb.train(*call, out, on_event=(watch := Stopwatch()), progress=False, **settings)
        errors.append((forecast.peak - forecast.parts["runtime"]) / found.peak - 1)
        seconds.append(took)
        tensors = f"{found.peak / MiB:.0f}", f"{errors[-1]:+.1%}"
        resident = f"{run.peak_memory / MiB:.0f}", f"{forecast.peak / run.peak_memory - 1:+.0%}"
        step = f"{watch.median(clock):.2f}", f"{forecast.step_seconds / watch.median(clock) - 1:+.0%}"
        row(f"{make.__name__}, batch {batch}", *tensors, *resident, *step, f"{took:.1f}")
    print(f"\ntensors: {verdict(max(map(abs, errors)) <= 0.05)}; tracing: {verdict(max(seconds) < 5)}")
    with torch.device("meta"):
        *call, batch = t5(d_model=1024, d_ff=65536, d_kv=128, num_heads=128, num_layers=24)
    forecast, took = timed_plan(clock, *call, batch_size=batch, micro_batch=batch, device="cpu")
    print(f"t5-11b's sizes on meta, in {took:.1f} s. {forecast.verdict()}")


if __name__ == "__main__":
    options = arguments(__doc__, only="", steps=8, clock="wall")
    introduce("transformers")
    for part in (times, modules):
        if options.only in part.__name__:
            part(options.steps, options.clock)
