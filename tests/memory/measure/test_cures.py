"""The first advice is applied as written, and the cell must then fit and still do its job."""

import re
from dataclasses import replace

import cells
import more_cells
import pytest
import torch

CELLS = [*cells.CELLS, *(pytest.param(each, marks=pytest.mark.slow) for each in more_cells.CELLS)]


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    """Let a cell go on past its budget however slow this machine is."""
    monkeypatch.setattr("gpt2nb.memory.measure.budget._MOST_SECONDS", float("inf"))


def cure(cell, at_once=False):
    """Check that the advice cures the cell. Return the profiles from before and after."""
    before, result = cell.run(at_once=at_once)
    assert result is None and before.failed_at
    first = before.advice[0]
    assert re.search(cell.says, f"{first.line.text} {first}")
    assert first.enough != bool(first.along_with)

    after, result = cell.run(cell.followed(before.advice))
    assert result is not None and not after.failed_at
    torch.testing.assert_close(result, cell.untracked(), rtol=1e-3, atol=1e-4)
    return before, after


@pytest.mark.parametrize("cell", CELLS, ids=lambda cell: cell.name)
def test_the_first_advice_cures_the_cell_and_foretells_its_peak(cell):
    before, after = cure(cell)
    number, unit = re.search(r"about ([\d.]+) (\w+)", before.advice[0].verdict).groups()
    foretold = float(number) * {"KiB": 2**10, "MiB": 2**20}[unit]
    assert abs(foretold - after.peak) < 0.2 * cell.mebibytes * 2**20
    assert after.advice == []


@pytest.mark.slow
@pytest.mark.parametrize("cell", cells.CELLS, ids=lambda cell: cell.name)
def test_it_does_so_when_the_cell_stops_at_once_as_on_a_full_device(cell):
    cure(cell, at_once=True)


@pytest.mark.slow
def test_distilgpt2_from_transformers_as_loaded():
    setup = """
    from transformers import AutoModelForCausalLM
    from gpt2nb.model.hub import fetch
    model, ids = AutoModelForCausalLM.from_pretrained(fetch("distilgpt2")), torch.randint(50_000, (8, 128))
    """
    cell = replace(CELLS[0], setup=setup, mebibytes=1100, says="batch of 8 ")
    before, _ = cell.run()
    assert before.advice[0].kind == "micro-batch" and before.advice[0].enough
    assert cell.run(cell.followed(before.advice))[1] is not None
