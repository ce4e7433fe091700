"""A program whose runs are stored in format 3. The files beside it are what it stored when it was stopped midway.

Never write them anew, and change no call here: they stand for what users have. The texts are model-written.
"""

import torch

import gpt2nb

USUAL = {"workers": 0, "device": "cpu", "progress": False, "steps": 6, "batch_size": 2}


def finetune(model, data, **settings):
    return lambda out, **more: gpt2nb.finetune(model, data, out, **USUAL | settings | more)


def network():
    module = torch.nn.Linear(3, 1)
    module.load_state_dict({"weight": torch.tensor([[-1.0, 0.5, 2.0]]), "bias": torch.zeros(1)})
    return module


def loss(module, batch):
    x, y = batch
    return torch.nn.functional.mse_loss(module(x), y)


def train(out, **more):
    x = (torch.arange(63) * 7 % 16 / 8).reshape(21, 3)
    data = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))
    return gpt2nb.train(network(), data, loss, out, **USUAL | {"lr": 0.1} | more)


CALLS = {
    "text": finetune("start", "text.txt"),
    "replay": finetune("start", "text.txt", replay=0.5, lr=0.01),
    "memorize": finetune("llama", "dialogues.jsonl", lora=2, memorize=True, lr=0.01),
    "train": train,
}
