"""Runs that held out different parts of the same data are not comparable."""

import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.runs.comparison import entries, why_incomparable

OTHER_DATA = ["the runs were not validated on the same data"]


@pytest.mark.filterwarnings("ignore::gpt2nb.Notice")
@pytest.mark.parametrize(("validation", "reasons"), [(0.2, OTHER_DATA), (["the owl waits"], [])])
def test_another_seed_matters_only_if_it_chooses_what_is_held_out(validation, reasons):
    runs = [tiny.finetune(start=tiny.model(seed), steps=1, validation=validation, seed=seed) for seed in (0, 1)]
    assert why_incomparable(entries(runs)) == reasons


@pytest.mark.parametrize(("share", "reasons"), [(0.2, OTHER_DATA), (0, [])])
def test_train_holds_out_by_the_seed(share, reasons):
    net = torch.nn.Linear(1, 1)
    options = {"steps": 1, "validation": share, "workers": 0, "device": "cpu", "progress": False}
    data = torch.arange(20.0)[:, None]
    runs = [gpt2nb.train(net, data, lambda net, x: net(x).square().mean(), seed=seed, **options) for seed in (0, 1)]
    assert why_incomparable(entries(runs)) == reasons
