"""The forecast beside measurements: within 5% of the tensors' peak and 15% of the resident peak, and under budget.

The budgets are for torch's CPU build, whose runtime is smaller.
"""

from common import MiB, arguments, header, introduce, row, verdict

import gpt2nb
from gpt2nb.settings import as_arguments

IN_BACKWARD = {"step_in_backward": True}
CASES = [
    ("distilgpt2", 1, 32, {}),
    ("distilgpt2", 4, 128, {}),
    ("distilgpt2", 3, 200, {"micro_batch": 2, "loss_chunk": 100}),
    ("distilgpt2", 1, 1024, {}),
    ("distilgpt2", 1, 1024, {"memory": "1.75GiB"}),
    ("distilgpt2", 4, 256, {"memory": "1.7GiB"}),
    ("distilgpt2", 2, 256, {"recompute": 3}),
    ("distilgpt2", 2, 256, {"optimizer": "adafactor"}),
    ("distilgpt2", 2, 256, {"lora": 8}),
    ("distilgpt2", 4, 128, {"lora": 64, "recompute": 6, "loss_chunk": 64}),
    ("distilgpt2", 1, 1024, {"lora": 8, "memory": "0.9GiB"}),
    ("distilgpt2", 2, 256, IN_BACKWARD),
    ("distilgpt2", 1, 512, {**IN_BACKWARD, "optimizer": "adafactor", "memory": "0.95GiB"}),
    ("distilgpt2", 1, 512, {"dropout": 0.1}),
    ("distilgpt2", 2, 256, {"dropout": 0.1, "recompute": 6, "lora": 4}),
    ("distilgpt2", 2, 256, {"head": "double"}),
    ("distilgpt2", 4, 64, {"workers": 2}),
    ("distilgpt2", 1, 8, {"precision": "bf16"}),
    ("distilgpt2", 4, 256, {"precision": "bf16"}),
    ("distilgpt2", 4, 256, {"shortlist": True}),
    ("distilgpt2", 4, 128, {"shortlist": True, "freeze": "embeddings", "precision": "bf16"}),
    ("distilgpt2", 2, 256, {"naive": True}),
    ("distilgpt2", 1, 1024, {"naive": ["cache", "attention"]}),
    ("distilgpt2", 1, 512, {"naive": ["logits"]}),
    ("gpt2", 2, 256, {}),
    ("gpt2", 1, 768, {"memory": "2.4GiB"}),
    ("gpt2", 1, 512, {"lora": 16}),
    ("gpt2-medium", 1, 128, {"optimizer": "adafactor"}),
    ("gpt2-large", 1, 64, {"lora": 8, "recompute": 20}),
]

if __name__ == "__main__":
    options = arguments(__doc__, only="")
    introduce()
    header("Case", "Tensors, MiB", "Forecast's error", "Resident, MiB", "Forecast's error", "Budget, MiB")
    tensor_errors, resident_errors, within = [], [], []
    for name, batch, context, more in CASES:
        label = f"{name}, {batch} x {context} {as_arguments(more)}"
        if options.only not in label:
            continue
        settings = {"batch_size": batch, "context": context, "device": "cpu", "precision": "fp32", **more}
        forecast, found = gpt2nb.plan(name, **settings), gpt2nb.profile(name, **settings)
        tensor_errors.append((forecast.peak - forecast.parts["runtime"]) / found.peak - 1)
        resident_errors.append(forecast.peak / found.device_peak - 1)
        within.append(found.device_peak <= forecast.limit)
        tensors, resident = (f"{found.peak / MiB:.0f}", f"{tensor_errors[-1]:+.1%}"), f"{found.device_peak / MiB:.0f}"
        row(label, *tensors, resident, f"{resident_errors[-1]:+.1%}", forecast.limit // MiB if "memory" in more else "")
    for what, errors, target in (("tensors", tensor_errors, 0.05), ("resident", resident_errors, 0.15)):
        print(f"\n{what}: {min(errors):+.1%} to {max(errors):+.1%}, {verdict(max(map(abs, errors)) <= target)}")
    print(f"\nunder budget: {verdict(all(within))}")
