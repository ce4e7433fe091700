"""Whole steps, validation and generation on the `meta` device, whose tensors are fakes that have no values.

It stands in for a GPU: a tensor left on the CPU is an error, and every operation and read-back is counted.
"""

from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import gpt2nb
from gpt2nb.batching.distractors import Distractors
from gpt2nb.batching.rows import make_rows
from gpt2nb.batching.tokens import tokenize
from gpt2nb.batching.turn_format import TurnFormat
from gpt2nb.generation import kv_cache
from gpt2nb.generation.decode import Prompt, write
from gpt2nb.generation.sampling import Sampling
from gpt2nb.model import loss, products
from gpt2nb.model.config import PUBLISHED
from gpt2nb.runtime.worker import HALF_TYPES, Worker
from gpt2nb.settings import Settings
from gpt2nb.training import objectives
from gpt2nb.training.defaults import resolve
from gpt2nb.training.job import Adaptation, ready_to_train
from gpt2nb.training.objectives import next_token_objective
from gpt2nb.training.optimizers import OPTIMIZERS
from gpt2nb.training.step import Stepper

aten = torch.ops.aten
PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.reads, self.products = 0, 0, []
        self.longest_sum = 0  # in batched products

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if not any(each.is_meta for each in tensors):
            return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            self.reads += 1
            return 0
        if func is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            self.reads += 1
            values = torch.ones(args[0].shape)
            return values.index_fill_(-1, torch.tensor(0), 0)  # as a step's result: not skipped
        assert func is aten.copy_.default or all(each.is_meta or not each.dim() for each in tensors), (
            f"CPU tensor in {func}"
        )
        self.kernels += not func.is_view and func is not aten._unsafe_view.default
        if func in (aten.mm.default, aten.addmm.default, aten.addmm_.default):
            assert args[-1].dtype == args[-2].dtype, func
            self.products.append((len(args[-2]), *args[-1].shape, args[-1].dtype))
        if func is aten.bmm.default:
            self.longest_sum = max(self.longest_sum, args[1].shape[1])
        return func(*args, **kwargs)


class Autocast(TorchFunctionMode):
    """torch has none for this device."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.addmm, F.linear, torch.Tensor.matmul, F.scaled_dot_product_attention):
            args = tree_map_only(torch.Tensor, lambda x: x.to(self.dtype) if x.is_floating_point() else x, args)
        if func is F.scaled_dot_product_attention and args[3] is None:  # one kernel, as on a GPU
            return aten._scaled_dot_product_efficient_attention(*args[:4], True, args[4], **kwargs)[0]
        return func(*args, **(kwargs or {}))


class MetaWorker(Worker):
    def __init__(self):
        super().__init__(0, 1, torch.device("meta"))

    def seed(self, seed):
        self.seed_host(seed)

    @contextmanager
    def autocast(self, precision):
        dtype = HALF_TYPES.get(precision, torch.float32)
        with pytest.MonkeyPatch.context() as patch, Autocast(dtype):
            for module in (loss, products, objectives, kv_cache):
                patch.setattr(module, "compute_dtype", lambda _: dtype)
            yield

    def recomputed(self, block, contexts=None):
        def call(*args):
            return torch.utils.checkpoint.checkpoint(
                block, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), self.autocast(self.precision))
            )

        return call

    def set_precision(self, precision):
        self.precision = precision


def prepared(config, **given):
    if config.head == "double":
        dialogues, turns = gpt2nb.read_dialogues(tiny.DIALOGUES), TurnFormat(tiny.tokenizer(), (), (1, 2, 3))
        rows = make_rows(dialogues, 64, None, turns, True, Distractors(dialogues, 2, 0))
    else:
        tokens = tokenize(gpt2nb.read(tiny.TEXT * 3), tiny.tokenizer())
        rows = make_rows(tokens, given.get("context", 64))
    settings, worker = resolve(Settings(**{"batch_size": 4, **given}), len(rows)), MetaWorker()
    with torch.device("meta"):
        module = tiny.GPT2(config)
    return Stepper(worker, ready_to_train(worker, module, Adaptation(settings), next_token_objective), settings), rows


@PRECISIONS
@pytest.mark.parametrize(
    ("head", "technique"),
    [
        ("lm", {"micro_batch": 3, "loss_chunk": 50, "dropout": 0.1}),
        ("lm", {"lora": 2, "recompute": 1}),
        ("lm", {"optimizer": "adafactor"}),
        ("lm", {"step_in_backward": True}),
        ("lm", {"shortlist": True, "freeze": "embeddings"}),
        ("double", {}),
    ],
    ids=str,
)
def test_a_step_and_a_validation_stay_on_the_device(precision, head, technique):
    if precision == "fp16" and "step_in_backward" in technique:
        precision = "fp32"  # it is refused
    config = replace(tiny.module().config, head=head, vocab_size=5000 if "shortlist" in technique else 257)
    stepper, rows = prepared(config, precision=precision, **technique)
    with Watch() as watch:
        assert stepper.step(rows, range(4), 1e-3, 0).figures["tokens"] == 1
    assert watch.reads == 1 and {each[-1] for each in watch.products} == {HALF_TYPES.get(precision, torch.float32)}
    with Watch() as watch:
        assert "loss" in stepper.evaluate(rows)
    assert watch.reads == -(-len(rows) // stepper.settings.micro_batch)


@PRECISIONS
def test_generation_stays_on_the_device_with_static_shapes_and_one_read_a_token(precision):
    module, shapes = tiny.module().to("meta"), []
    with MetaWorker().autocast(precision), Watch() as watch:
        for _ in write(module, tiny.tokenizer(), [Prompt([1, 2, 3]), Prompt([4])], Sampling(6, temperature=0)):
            shapes += [watch.products] if watch.products else []
            watch.products = []
    assert watch.reads == len(shapes) == 6 and all(each == shapes[1] for each in shapes[1:])


def test_a_tensor_left_on_the_cpu_is_caught(monkeypatch):
    stepper, rows = prepared(tiny.module().config)
    monkeypatch.setattr(MetaWorker, "numbers", lambda self, values: torch.tensor(values).float())
    with Watch(), pytest.raises(AssertionError, match="CPU tensor"):
        stepper.step(rows, range(4), 1e-3, 0)


@PRECISIONS
def test_a_gpt2_step_is_few_operations_and_its_products_suit_every_gpu(precision):
    stepper, rows = prepared(PUBLISHED["gpt2"], precision=precision, batch_size=8, context=256, loss_chunk=2048)
    with Watch() as watch:
        stepper.step(rows, range(8), 1e-3, 0).wait()
    assert watch.kernels <= 900 and watch.reads == 1
    assert max(inner for _, inner, _, _ in watch.products) <= 16384
    assert precision == "fp32" or all(size % 64 == 0 for *sizes, _ in watch.products for size in sizes)


@pytest.mark.parametrize("optimizer", list(OPTIMIZERS))
def test_no_optimizer_makes_a_long_sum_or_many_launches(optimizer):
    stepper, rows = prepared(PUBLISHED["gpt2"], precision="fp32", batch_size=8, context=256, optimizer=optimizer)
    with Watch() as watch:
        stepper.step(rows, range(8), 1e-3, 0).wait()
    assert max(watch.longest_sum, *(inner for _, inner, _, _ in watch.products)) <= 16384
    assert optimizer == "adafactor" or watch.kernels <= 1400
