"""The models and batches that t4.py counts and gpu.py times, and each side's step. They need no network.

Only the sizes are the published models'. The peer is transformers, with peft under LoRA, as tuned for such a card: no
dropout, no cache in training, SDPA, frozen weights in 16 bits, autocast, a loss scaler, clipping and fused AdamW.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peers import TUNED
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from gpt2nb.memory.forecast.random_job import RandomRows
from gpt2nb.runtime.worker import HALF_TYPES
from gpt2nb.training.objectives import Objective
from gpt2nb.training.step import Stepper

RANK = 16
BATCH = 8
PROMPT = 256  # tokens
NEW_TOKENS = 128


def _qwen3(width: int, inner: int, layers: int, heads: int, tied: bool) -> dict[str, Any]:
    sizes = {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }
    usual = {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
    return {"model_type": "qwen3", "dtype": "bfloat16", "tie_word_embeddings": tied} | usual | sizes


_SMOLLM2 = {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5}
_SMOLLM2 |= {"num_hidden_layers": 32, "vocab_size": 49152, "max_position_embeddings": 8192}
MODELS: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024},
    "SmolLM2-360M": {"model_type": "llama", "dtype": "bfloat16", "tie_word_embeddings": True} | _SMOLLM2,
    "Qwen3-1.7B": _qwen3(2048, 6144, 28, 16, tied=True),
    "Qwen3-4B": _qwen3(2560, 9728, 36, 32, tied=True),
    "Qwen3-8B": _qwen3(4096, 12288, 36, 32, tied=False),
}


class Row(NamedTuple):
    model: str
    lora: int | None = None
    quantize: str | None = None

    @property
    def title(self) -> str:
        return f"{self.model}, {self.quantize or '16 bits' if self.lora else 'whole'}"

    @property
    def depth_key(self) -> str:
        return "n_layer" if self.model == "gpt2" else "num_hidden_layers"

    @property
    def layers(self) -> int:
        return MODELS[self.model][self.depth_key]

    @property
    def widths(self) -> tuple[int, ...]:
        """The tokens in a row: a short dialogue's, the default, and a long row's."""
        return 64, 256, 1024 if self.model == "gpt2" else 2048

    def config(self, layers: int | None = None) -> dict[str, Any]:
        return MODELS[self.model] | {self.depth_key: layers or self.layers}

    def folder(self, parent: str, layers: int | None = None) -> Path:
        """Write a folder with the model's config alone, which is all that planning needs."""
        path = Path(parent, f"{self.model}-{layers or self.layers}")
        path.mkdir(exist_ok=True)
        (path / "config.json").write_text(json.dumps(self.config(layers)), "utf-8")
        return path


ROWS = [Row("gpt2"), Row("SmolLM2-360M")]
ROWS += [Row(f"Qwen3-{size}", RANK, bits) for size in ("1.7B", "4B", "8B") for bits in (None, "int8", "nf4")]


def chosen_rows(only: str) -> list[Row]:
    """Return the rows whose titles hold any of these words, which are separated by semicolons."""
    return [each for each in ROWS if any(word in each.title for word in only.split(";"))]


def our_step(stepper: Stepper, width: int) -> Callable[[], object]:
    objective: Objective = stepper.objective
    rows = RandomRows(objective.module.config, width, 2)
    return lambda: stepper.step(rows, range(BATCH), 1e-5, 0).wait()


def their_model(row: Row, dtype: torch.dtype, layers: int | None = None) -> Any:
    """Build the peer's model on the current default device."""
    config = AutoConfig.for_model(**row.config(layers) | (TUNED if row.model == "gpt2" else {}))
    return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")


def ready_to_train(model: Any, row: Row, checkpointing: bool) -> Any:
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()
    if row.lora:
        model = get_peft_model(model, LoraConfig(r=row.lora, lora_alpha=row.lora, target_modules="all-linear"))
    return model.train()


def their_step(model: Any, width: int, micro_batch: int, precision: str) -> Callable[[], object]:
    weights = [each for each in model.parameters() if each.requires_grad]
    device = weights[0].device
    optimizer = torch.optim.AdamW(weights, lr=1e-5, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")

    def step() -> object:
        total = 0
        for ids in torch.randint(1000, (BATCH, width), device=device).split(micro_batch):
            with torch.autocast(device.type, HALF_TYPES[precision]):
                loss = model(ids, labels=ids, use_cache=False).loss * len(ids) / BATCH
            scaler.scale(loss).backward()
            total = total + loss.detach()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return total.item()

    return step
