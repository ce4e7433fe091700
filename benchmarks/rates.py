"""Is the default learning rate right for any model? It is set against a third of it, and three times it.

Each trial is 30 steps of 4 x 128 tokens of tinyshakespeare, judged on 2,048 tokens from all through its last tenth.
`--shrink 10` divides every matrix by ten and multiplies the norms to match, which leaves a GPT-2's output as it was.
"""

from dataclasses import replace

import torch
from common import arguments, corpus, header, introduce, quiet_run, row, verdict

import gpt2nb

MODELS = [
    "distilgpt2",
    "gpt2",
    "gpt2-medium",
    "EleutherAI/pythia-70m",
    "EleutherAI/pythia-160m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
ALLOWED = 0.04  # by which another rate may be better
PASSAGES, PASSAGE_CHARACTERS = 16, 400
SETTINGS = {"steps": 30, "eval_every": 30, "batch_size": 4, "context": 128, "workers": 0, "precision": None}


@torch.no_grad()
def shrunk(name: str, factor: float) -> gpt2nb.LanguageModel:
    """Return a GPT-2 that computes the same with smaller matrices. Its residual stream shrinks with them."""
    model = gpt2nb.load(name)
    for key, weight in model.module.named_parameters():
        if ".ln_" in key:
            weight *= factor
        elif weight.dim() == 2 or "c_proj" in key:
            weight /= factor
    epsilon = model.module.config.layer_norm_epsilon / factor**2
    model.module.config = replace(model.module.config, layer_norm_epsilon=epsilon)
    for layer in model.module.modules():
        if isinstance(layer, torch.nn.LayerNorm):
            layer.eps = epsilon
    return model


if __name__ == "__main__":
    options = arguments(
        __doc__,
        models=",".join(MODELS),
        ranks="0,16",
        optimizer="",
        quantize="",
        shrink=1.0,
        seed=0,
        text=corpus("tinyshakespeare.txt"),
    )
    introduce()
    text = options.text.read_text("utf-8")
    cut = len(text) * 9 // 10
    starts = range(cut, len(text), (len(text) - cut) // PASSAGES + 1)
    held_out = ["\n".join(text[start : start + PASSAGE_CHARACTERS] for start in starts)]
    given = {"optimizer": options.optimizer or None, "quantize": options.quantize or None, "seed": options.seed}
    header("Model", "LoRA", "Default rate", "Base", "A third", "Default", "Three times", "")
    for name in options.models.split(","):
        model = name if options.shrink == 1 else shrunk(name, options.shrink)
        for rank in map(int, options.ranks.split(",")):
            settings = SETTINGS | given | {"lora": rank or None, "validation": held_out}
            default = quiet_run(model, [text[:cut]], **settings)
            rate = default.settings["lr"]
            lower, higher = (quiet_run(model, [text[:cut]], lr=lr, **settings) for lr in (rate / 3, rate * 3))
            base = default.validation_losses[0]
            losses = [run.validation_losses[SETTINGS["steps"]] for run in (lower, default, higher)]
            met = losses[1] < base and losses[1] <= min(losses) + ALLOWED
            row(name, rank or "", f"{rate:.1e}", *(f"{loss:.3f}" for loss in (base, *losses)), verdict(met))
