"""torch.compile, for real on the CPU, and what happens when it is wrong, slow or broken."""

import families
import pytest
import tiny
import torch
from torch._dynamo.utils import counters

import gpt2nb
from gpt2nb.model import fusing, products
from gpt2nb.model.fusing import Fuser
from gpt2nb.model.quantize import Matrix


@pytest.fixture
def always_faster(monkeypatch):
    """A tiny model gains nothing by compiling, so the clock is left out."""
    monkeypatch.setattr(fusing, "seconds_of", lambda function, *_: float(function.__name__ != "call"))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::gpt2nb.Notice")
@pytest.mark.parametrize("kind", ["gpt2", "qwen3"])
def test_a_compiled_run_learns_the_same_with_one_program_for_all_blocks_and_lengths(kind, always_faster):
    start = (
        tiny.model(n_layer=3) if kind == "gpt2" else families.folder(kind, dtype=torch.bfloat16, intermediate_size=32)
    )
    options = {"start": start, "data": tiny.DIALOGUES, "context": 64, "batch_size": 3, "validation": 0, "recompute": 1}
    options |= {"dropout": 0.1} if kind == "gpt2" else {"lora": 2, "quantize": "nf4"}
    torch._dynamo.reset()
    counters.clear()
    compiled = tiny.finetune("compiled", compile=True, **options)
    plain = tiny.finetune("plain", **options)
    assert compiled.settings["compile"] and not plain.settings["compile"]
    assert len(set(tiny.field(compiled, "tokens"))) > 3
    assert 2 <= counters["stats"]["unique_graphs"] <= (2 if kind == "gpt2" else 5)  # a block, the loss, and 3 matrices
    for name in ("loss", "grad_norm"):
        assert tiny.field(compiled, name) == pytest.approx(tiny.field(plain, name), rel=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::gpt2nb.Notice")
def test_one_row_is_multiplied_by_the_codes_themselves(always_faster):
    matrix = Matrix(torch.randn(48, 128)).quantized("nf4")
    x = torch.randn(1, 128)
    with fusing.fusing(Fuser()):
        found = products.frozen_product(x, matrix)
    torch.testing.assert_close(found, x @ matrix.widened(slice(None)).t(), atol=1e-4, rtol=0)


def wrong(function):
    return lambda *arguments: torch.utils._pytree.tree_map(lambda each: 1.1 * each, function(*arguments))


def broken(function):
    def call(*arguments):
        raise RuntimeError("no working C++ compiler\nand a long story")

    return call


def broken_for_new_shapes(function):
    shapes = []

    def call(*arguments):
        shapes.append(arguments[1].shape)
        if shapes[-1] != shapes[0]:
            raise RuntimeError("out of tricks")
        return function(*arguments)

    return call


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        (wrong, "gave another result"),
        (lambda function: function, "was no faster"),
        (broken, r"Compiling failed.*no working C\+\+ compiler$"),
        (broken_for_new_shapes, "Compiling failed.*out of tricks"),
    ],
)
def test_what_does_not_prove_itself_goes_on_plainly(compiler, message, monkeypatch, always_faster):
    monkeypatch.setattr(Fuser, "compile", lambda self, function: compiler(function))
    options = {"data": tiny.DIALOGUES, "context": 64, "recompute": 1}
    with pytest.warns(gpt2nb.Notice, match=message):
        run = tiny.finetune("tried", compile=True, **options)
    tiny.assert_same_run(run, tiny.finetune("plain", **options))


def test_the_planner_compiles_only_where_the_run_repays_it():
    def compiles(machine="colab-t4", **settings):
        return gpt2nb.plan("gpt2-large", machine=machine, lora=16, **settings).job.settings.compile

    assert compiles(steps=5000) and compiles(minutes=60) and compiles(steps=5, compile=True)
    assert not any([compiles(), compiles(steps=50), compiles(minutes=2), compiles(steps=5000, compile=False)])
    assert not compiles("tpu-v5e", steps=5000)
