"""The optimizer "deflated"."""

import math

import pytest
import tiny
import torch

from gpt2nb.training import optimizers
from gpt2nb.training.optimizers import DeflatedAdamW, deflate


def wide():
    return tiny.model(n_embd=64, n_layer=1)


def deflated(matrix):
    deflate(copy := matrix.clone())
    return copy


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("shape", [(300, 500), (500, 300)])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_it_equals_damping_by_an_exact_basis(shape, scale):
    matrix = random(*shape)
    sums = [matrix[:, first : shape[1] // 32 * 32 : 32].sum(1) for first in range(32)]
    basis, _ = torch.linalg.qr(torch.stack(sums, 1))
    wanted = matrix - 0.9 * basis @ basis.T @ matrix
    torch.testing.assert_close(deflated(scale * matrix) / scale, wanted, atol=1e-3, rtol=0)


def test_strong_directions_shrink_and_the_others_stay():
    noise = random(400, 600)
    matrix = noise + random(400, 3) @ random(3, 600)
    before, after = torch.linalg.svdvals(matrix), torch.linalg.svdvals(deflated(matrix))
    assert (after[:3] < 0.3 * before[:3]).all() and after[3:].norm() > 0.9 * before[3:].norm()


def test_the_gradient_of_a_few_tokens_keeps_its_direction_and_its_empty_rows():
    matrix = random(100, 2) @ random(2, 200)
    matrix[50:] = 0
    torch.testing.assert_close(deflated(matrix), 0.1 * matrix, atol=1e-4, rtol=0)
    assert not deflated(matrix)[50:].any() and not deflated(0 * matrix).any()


@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_changes_nothing(fused):
    weight = random(64, 64)
    optimizer = DeflatedAdamW({"w": weight}, 0.01, fused)
    optimizer.step({"w": torch.full((64, 64), math.inf)}, 0.1, divisor=torch.ones(()), skip=torch.ones(()))
    assert torch.equal(weight, random(64, 64)) and not any(each.any() for each in optimizer.state.values())


@pytest.mark.parametrize("how", [{"micro_batch": 3}, {"step_in_backward": True}], ids=str)
def test_it_is_the_same_however_the_step_is_cut_up(how):
    tiny.assert_same_run(
        tiny.finetune(start=wide(), clip=0, optimizer="deflated", **how),
        tiny.finetune(start=wide(), clip=0, optimizer="deflated"),
        wide(),
    )


def test_finetune_deflates_each_wide_matrix(monkeypatch):
    shapes = []
    monkeypatch.setattr(
        optimizers, "deflate", lambda *alike: tiny.is_planning() or shapes.extend(x.shape for x in alike)
    )
    tiny.finetune(start=wide(), steps=1, optimizer="deflated")
    assert sorted(shapes) == sorted(each.shape for each in wide().module.parameters() if each.dim() == 2)


def test_matrices_are_deflated_together_as_they_are_alone():
    matrices = [torch.randn(20_000, columns, generator=torch.Generator().manual_seed(0)) for columns in (64, 100)]
    alone = [deflated(each) for each in matrices]
    deflate(*matrices)
    torch.testing.assert_close(matrices, alone, atol=1e-4, rtol=0)
