"""Six training loops as people write them by hand, with nothing wrong in them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

ROWS = 64


@dataclass
class Loop:
    weights: list
    loss: object
    """From a batch's inputs and labels."""
    inputs: torch.Tensor
    optimizer: object = None
    moments: int = 0
    micro_batches: int = 1

    def __post_init__(self):
        self.labels = torch.randint(10, (len(self.inputs),))

    def batch(self, index):
        rows = ROWS // self.micro_batches
        return self.inputs[index * rows : (index + 1) * rows], self.labels[index * rows : (index + 1) * rows]

    def run(self, steps=3):
        for step in range(steps):
            for part in range(self.micro_batches):
                loss = self.loss(*self.batch(step * self.micro_batches + part))
                loss.backward()
            if self.optimizer:
                self.optimizer.step()
                self.optimizer.zero_grad()
                continue
            with torch.no_grad():
                for weight in self.weights:
                    weight -= 0.1 * weight.grad
                    weight.grad = None


def of(net, inputs, optimizer=torch.optim.Adam, moments=2, last=lambda output: output, **options):
    weights = list(net.parameters())
    return Loop(weights, lambda x, y: F.cross_entropy(last(net(x)), y), inputs, optimizer(weights), moments, **options)


def mlp(**options):
    net = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    return of(net, torch.randn(4096, 256), **options)


def conv_net():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU()]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 9 * 9, 10))
    return of(net, torch.randn(512, 3, 24, 24), lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9), 1)


def lstm():
    return of(nn.LSTM(32, 64, 2, batch_first=True), torch.randn(512, 20, 32), last=lambda output: output[0][:, -1])


def transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    net = nn.Sequential(nn.Embedding(100, 64), nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    return of(net, torch.randint(100, (512, 16)), torch.optim.AdamW, last=lambda output: output.mean(1))


def by_hand():
    first = torch.randn(256, 1024, requires_grad=True)
    second = torch.randn(1024, 10, requires_grad=True)
    return Loop([first, second], lambda x, y: F.cross_entropy((x @ first).tanh() @ second, y), torch.randn(4096, 256))


def accumulation():
    return mlp(micro_batches=4)


LOOPS = [mlp, conv_net, lstm, transformer, by_hand, accumulation]
