"""Validation loss on tinyshakespeare at equal tokens, by optimizer and learning rate, and LoRA beside peft's.

distilgpt2 trains at batch 4 x 128 on the first 90% of the text, and is scored on the start of the rest.
"""

import torch
from common import arguments, corpus, header, introduce, quiet_run, row

import gpt2nb
from gpt2nb.batching.batches import Order
from gpt2nb.batching.rows import Rows, make_rows
from gpt2nb.batching.tokens import tokenize
from gpt2nb.runs.state import TrainState
from gpt2nb.settings import Settings
from gpt2nb.training.defaults import resolve
from gpt2nb.training.schedule import lr_factor

SHAPE = {"batch_size": 4, "context": 128}
SWEEP = {
    "AdamW": ({"optimizer": "adamw"}, (5e-5, 1e-4, 3e-4)),
    "Adafactor": ({"optimizer": "adafactor"}, (1e-4, 3e-4, 1e-3)),
    "LoRA, rank 8": ({"lora": 8}, (1e-3, 3e-3, 1e-2)),
}


def peft_loss(training: str, validation: str, steps: int) -> tuple[float, float]:
    """The same batches, schedule and adapted matrices as gpt2nb's LoRA."""
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2LMHeadModel

    torch.manual_seed(0)
    adapters = LoraConfig(r=8, lora_alpha=8, target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True)
    model = get_peft_model(GPT2LMHeadModel.from_pretrained("distilgpt2"), adapters).eval()  # eval: no dropout
    settings, tokenizer = resolve(Settings(lora=8, lr=1e-3, **SHAPE), 1), gpt2nb.load("distilgpt2").tokenizer
    streams = (tokenize(gpt2nb.read([text]), tokenizer) for text in (training, validation))
    rows, held = (make_rows(tokens, SHAPE["context"]) for tokens in streams)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, order = torch.optim.AdamW(trained, weight_decay=settings.weight_decay), Order(rows, 4, settings.seed)

    def losses(windows: Rows, chosen: list[int]) -> torch.Tensor:
        batch = windows.batch(chosen, chosen, False)
        logits, targets = model(batch.ids).logits.flatten(0, 1), batch.targets.flatten()
        return torch.nn.functional.cross_entropy(logits, targets, reduction="none")[targets >= 0]

    for step in range(steps):
        optimizer.param_groups[0]["lr"] = settings.lr * lr_factor(TrainState(steps, None, step), settings.warmup)
        losses(rows, order.rows(step)).mean().backward()
        torch.nn.utils.clip_grad_norm_(trained, settings.clip)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return settings.lr, float(torch.cat([losses(held, [index]) for index in range(len(held))]).mean())


if __name__ == "__main__":
    options = arguments(__doc__, text=corpus("tinyshakespeare.txt"), steps=40, only="")
    introduce("peft")
    text = options.text.read_text("utf-8")
    training, validation = text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :][:8000]
    header("Method", "Learning rate", "Validation loss before", "After")
    for label, (settings, rates) in SWEEP.items():
        for lr in rates if options.only in label else ():
            more = {"validation": [validation], "steps": options.steps, "eval_every": options.steps, "lr": lr}
            losses = quiet_run("distilgpt2", [training], **SHAPE, **settings, **more).validation_losses
            row(label, f"{lr:g}", f"{losses[0]:.3f}", f"{losses[options.steps]:.3f}")
    if options.only in "peft":
        lr, loss = peft_loss(training, validation, options.steps)
        row("peft's LoRA, rank 8", f"{lr:g}", "", f"{loss:.3f}")
