"""Training steps with transformers, at context 1,024: as it comes, and tuned as well as we know how."""

import torch
from common import manual
from racing import step_done
from transformers import GPT2Config, GPT2LMHeadModel

from gpt2nb.model.config import PUBLISHED
from gpt2nb.model.hub import fetch
from gpt2nb.runtime.hardware.host import resident_peak
from gpt2nb.tokenizer import Tokenizer

TUNED = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "activation_function": "gelu_pytorch_tanh"}


def transformers_steps(name: str, batch: int, tuned: bool, checkpointing: bool, steps: int, bf16: bool = False) -> int:
    """The resident peak. Tuned means no dropout, no cache, the fused GELU, SDPA, fused AdamW and micro-batches of 1."""
    sizes = {key: getattr(PUBLISHED[name], key) for key in ("n_layer", "n_embd", "n_head")}
    config = GPT2Config(**sizes, **(TUNED | {"use_cache": False, "attn_implementation": "sdpa"} if tuned else {}))
    # Real weights where there are some, as their tiny probabilities change the speed of x86 arithmetic.
    model = (
        GPT2LMHeadModel.from_pretrained(name, config=config) if name == "gpt2" else GPT2LMHeadModel(config)
    ).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=tuned or None)
    for rows in _tokens(steps, batch):
        for part in rows.split(1 if tuned else batch):
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                loss = model(part, labels=part).loss
            (loss * len(part) / batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step_done()
    return resident_peak()


def _tokens(steps: int, batch: int) -> torch.Tensor:
    ids = Tokenizer.from_folder(fetch("gpt2", weights=False)).encode(manual())
    return torch.tensor(ids[: steps * batch * 1024]).view(steps, batch, 1024)
