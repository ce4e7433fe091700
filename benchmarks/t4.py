"""A T4's work for gpt2nb and for transformers with peft, counted on fake tensors. Every time here is simulated.

Each side runs its own code, with tensors that say that they are on a CUDA card. The planner's rules count each
operator, and its published rates for a T4 turn that into seconds. A model is counted at depths of one and two blocks,
from which its whole depth follows. gpt2nb has the settings that it plans for `colab-t4`. The peer is counted with
checkpointing at the largest micro-batch that fits, and in the fastest of all its settings that fit. Its quantised rows
are counted as if bitsandbytes widened each matrix in one ideal kernel, and multiplied one row by the codes directly.
"""

import tempfile
from collections import Counter as Tally
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from common import MiB, arguments, header, row
from counting import Counter, cost_of, field
from counting_compiled import CountingFuser
from gpu_rows import BATCH, NEW_TOKENS, PROMPT, Row, chosen_rows, our_step, ready_to_train, their_model, their_step
from torch import nn

import gpt2nb
from gpt2nb.generation.kv_cache import Feed, KVCache
from gpt2nb.generation.uploading import Form, forms, uploaded
from gpt2nb.memory.forecast.fakes import fake_copy
from gpt2nb.memory.forecast.machines import MACHINES
from gpt2nb.memory.forecast.recording import FakeWorker, on_fake_tensors
from gpt2nb.memory.forecast.search import USABLE
from gpt2nb.memory.forecast.timing import published_rates
from gpt2nb.model.folder import read_config
from gpt2nb.model.meta import meta_model
from gpt2nb.training import job as jobs
from gpt2nb.training.recomputing import PLAIN, RECOMPUTED, SELECTIVE, modes_of
from gpt2nb.training.step import Stepper

T4 = published_rates("T4")
FREE = USABLE * MACHINES["colab-t4"].free
CONTEXT = 500 * MiB  # what CUDA itself takes
BYTES_A_WEIGHT = {None: 2, "int8": 1, "nf4": 4.127 / 8}
FOLDER = tempfile.TemporaryDirectory()


def seconds(counts: np.ndarray, is_a_graph: bool = False) -> float:
    """Return the simulated time. A CUDA graph is launched whole."""
    return (T4._replace(launch=0) if is_a_graph else T4).seconds(cost_of(counts), "fp16")


def at_depth(count: Callable[[int], np.ndarray], layers: int) -> np.ndarray:
    one = count(1)
    return one + (layers - 1) * (count(2) - one)


# Training


def our_training(case: Row, width: int, fuser: CountingFuser | None) -> tuple[np.ndarray, Any] | None:
    given = {"lora": case.lora, "quantize": case.quantize, "batch_size": BATCH, "context": width}
    plan = gpt2nb.plan(case.folder(FOLDER.name), machine="colab-t4", compile=bool(fuser), **given)
    if not plan.fits:
        return None
    job = plan.job

    def count(*first_mode: str) -> np.ndarray:
        """Count a step of a plain block, after any block in that mode."""
        modes = Tally(first_mode)
        settings = replace(job.settings, recompute=modes[RECOMPUTED], selective=modes[SELECTIVE])
        held = job.adaptation.held(read_config(case.folder(FOLDER.name, 1 + len(first_mode))))
        meta = meta_model(replace(held, dtype="float16") if case.lora else held)  # as `hold_in_fp16` leaves it
        meta.fuse_norms()
        counter = fuser.counter if fuser else Counter()
        with on_fake_tensors():
            worker = FakeWorker(counter.as_on_device)
            objective = jobs.ready_to_train(worker, fake_copy(meta), jobs.Adaptation(settings), job.objective)
            stepper = Stepper(worker, objective, settings)
            stepper.fuser = fuser
            with counter.counting() as counts:
                our_step(stepper, width)()
        return counts

    blocks = Tally(modes_of(job.settings, case.layers))
    blocks[PLAIN] -= 1
    one = count()
    return one + sum(number * (count(mode) - one) for mode, number in blocks.items() if number), plan


def as_bitsandbytes(model: nn.Module, bits: str | None, counter: Counter) -> float:
    """Charge each frozen matrix in the blocks for its widening, and return the bytes of all weights."""
    total = sum(each.nbytes for each in model.parameters())

    def charge(layer: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        codes = layer.weight.numel() * BYTES_A_WEIGHT[bits]
        if output.numel() == layer.out_features:
            counter.add(operands=codes - layer.weight.nbytes, thin=codes - layer.weight.nbytes)
            return
        widen = lambda *_: counter.add(operators=1, moved=codes + layer.weight.nbytes)  # noqa: E731
        widen()
        if output.requires_grad:
            output.register_hook(widen)

    for name, layer in model.named_modules():
        if bits and type(layer) is nn.Linear and ".layers." in name and "lora_" not in name:
            layer.register_forward_hook(charge)
            total -= layer.weight.numel() * (2 - BYTES_A_WEIGHT[bits])
    return total


@cache
def their_training(case: Row, width: int, micro_batch: int, checkpointing: bool) -> np.ndarray | None:
    """Count the peer's step, or return None if it does not fit."""

    def count(layers: int) -> np.ndarray:
        with torch.device("meta"):
            meta = their_model(case, torch.float16 if case.lora else torch.float32, layers)
            meta = ready_to_train(meta, case, checkpointing)
        counter = Counter()
        with on_fake_tensors():
            model = fake_copy(meta)
            weights = as_bitsandbytes(model, case.quantize, counter)
            step = their_step(model, width, micro_batch, "fp16")
            with counter.counting():  # the first step makes the optimizer's state
                step()
            with counter.counting() as counts:
                step()
        counts[-1] += weights
        return counts

    counts = at_depth(count, case.layers)
    return counts if CONTEXT + 1.02 * field(counts, "peak") <= FREE else None


def fastest(case: Row, width: int, *checkpointing: bool) -> np.ndarray | None:
    found = []
    for choice in checkpointing:
        fitting = (their_training(case, width, micro_batch, choice) for micro_batch in (8, 4, 2, 1))
        found.append(next((each for each in fitting if each is not None), None))
    return min((each for each in found if each is not None), key=seconds, default=None)


def described(counts: np.ndarray) -> list[str]:
    products = field(counts, "products")
    shares = (field(counts, kind) / products for kind in ("fp32_products", "misaligned"))
    work = f"{field(counts, 'operators'):,.0f}", f"{field(counts, 'moved') / 1e9:.1f}", f"{products / 1e12:.2f}"
    return [f"{seconds(counts):.3f}", *work, *(f"{each:.1%}" for each in shares), f"{field(counts, 'reads'):.0f}"]


def training(cases: list[Row], widths: str, fuser: CountingFuser | None) -> None:
    titles = "Seconds", "Kernels", "GB outside products", "TFLOP", "In fp32", "Misaligned", "Reads"
    header("Training", "Side", *titles, "Of checkpointed peer's time", "Of its best", "The planner's seconds")
    for case in cases:
        for width in (each for each in case.widths if not widths or str(each) in widths.split(",")):
            title = f"{case.title}, {BATCH} x {width:,}"
            peers = {"peer, checkpointed": fastest(case, width, True), "peer, best": fastest(case, width, False, True)}
            for side, counts in peers.items():
                row(title, side, *(["does not fit"] if counts is None else described(counts)))
            for each in dict.fromkeys([None, fuser]):
                found = our_training(case, width, each)
                side = "gpt2nb, compiled" if each else "gpt2nb"
                if found is None:
                    row(title, side, "does not fit")
                    continue
                counts, plan = found
                ratios = ("" if peer is None else f"{seconds(counts) / seconds(peer):.2f}" for peer in peers.values())
                how = "/".join(str(plan.job.planned[name]) for name in ("micro_batch", "recompute", "selective"))
                row(title, f"{side} ({how})", *described(counts), *ratios, f"{plan.step_seconds:.3f}")


# Generating. Each count is of reading the prompt, and then of one token.


def our_generating(case: Row, rows: int, form: Form, fuser: CountingFuser | None) -> np.ndarray:
    def count(layers: int) -> np.ndarray:
        module = our_model(case, layers)
        blanks = {name: torch.empty_like(each, device="cpu") for name, each in module.state_dict().items()}
        module.load_state_dict(blanks, assign=True)
        counter = fuser.counter if fuser else Counter()
        tokens = NEW_TOKENS if fuser else 0
        with uploaded(module.eval(), torch.device("meta"), form, tokens, fuser) as twin, on_fake_tensors():
            for layer in twin.modules():
                for table in (layer._parameters, layer._buffers):
                    held = {name: each for name, each in table.items() if each is not None}
                    table.update({name: torch.empty_like(each, device="cpu") for name, each in held.items()})
            with torch.no_grad(), counter.counting() as reading:
                keys = KVCache(twin, [PROMPT] * rows, NEW_TOKENS, fixed=True)
                keys.start([Feed((0,) * PROMPT, ())] * rows)
            with torch.no_grad(), counter.counting() as decoding:
                keys.feed([Feed((0,), ())] * rows)
        return np.stack([reading, decoding])

    return at_depth(count, case.layers)


def our_model(case: Row, layers: int | None = None) -> Any:
    """Return a meta model as `load` gives it beside a T4."""
    config = read_config(case.folder(FOLDER.name, layers))
    return meta_model(replace(config, quantize=case.quantize or "") if case.lora else config.wide())


def their_generating(case: Row, rows: int) -> np.ndarray:
    def count(layers: int) -> np.ndarray:
        with torch.device("meta"):
            meta = their_model(case, torch.float32 if case.model == "gpt2" else torch.float16, layers).eval()
        counter = Counter()
        with on_fake_tensors(), torch.no_grad():
            model = fake_copy(meta)
            as_bitsandbytes(model, case.quantize, counter)
            with counter.counting() as reading:
                keys = model(torch.zeros(rows, PROMPT, dtype=torch.long), logits_to_keep=1).past_key_values
            with counter.counting() as decoding:
                model(torch.zeros(rows, 1, dtype=torch.long), past_key_values=keys)
        return np.stack([reading, decoding])

    return at_depth(count, case.layers)


def generating(cases: list[Row], fuser: CountingFuser | None) -> None:
    header("Generating", "Side", "Prompt, ms", "Token, ms", "Kernels", "GB a token", "Of the 16-bit weights' bytes")
    for case in cases:
        whole = our_model(case)
        in_16_bits = 2 * sum(each.numel() for each in our_model(case._replace(quantize=None)).parameters())
        fitting = [each for each in forms(whole, torch.float16) if each.room_for(whole) < FREE - CONTEXT]
        if not fitting or fitting[0].tables_on_host:
            row(case.title, "does not fit")
            continue
        for rows in (1, 16):
            sides = {"peer": their_generating(case, rows), "gpt2nb": our_generating(case, rows, fitting[0], None)}
            if case.quantize and fuser:
                sides["gpt2nb, codes compiled"] = our_generating(case, rows, Form(torch.float16), fuser)
            for side, (reading, decoding) in sides.items():
                moved = field(decoding, "moved") + field(decoding, "operands")
                times = seconds(reading), seconds(decoding, is_a_graph=side != "peer")
                work = f"{field(decoding, 'operators'):,.0f}", f"{moved / rows / 1e9:.2f}"
                shown = (f"{1000 * each:.1f}" for each in times)
                row(f"{case.title}, batch {rows}", side, *shown, *work, f"{moved / rows / in_16_bits:.2f}")


if __name__ == "__main__":
    options = arguments(__doc__, only="", widths="", parts="training,generating,compiled")
    compiler = CountingFuser(triton="triton" in options.parts) if "compiled" in options.parts else None
    print(f"Simulated for a T4, with torch {torch.__version__}\n")
    if "training" in options.parts:
        training(chosen_rows(options.only), options.widths, compiler)
        print()
    if "generating" in options.parts:
        generating(chosen_rows(options.only), compiler)
    if compiler and compiler.triton_kernels:
        print(f"\nTriton compiled all {compiler.triton_kernels} kernels for compute capability 7.5.")
