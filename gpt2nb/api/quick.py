"""The one place that shortens the notebooks' runs. Their first cell puts it in place if GPT2NB_QUICK is set."""

from typing import Any

from .finetune import finetune as full_finetune
from .run import Run

_STEPS = 3
_LEAST_LR = 5e-4
_VALIDATION = 0.002
_AT_MOST = {"batch_size": 4, "context": 32, "candidates": 2}


def finetune(*arguments: Any, **settings: Any) -> Run:
    """Call `finetune` for a few small steps, which are large enough to show in the loss, and with no samples."""
    if settings.get("head") == "double":
        settings.setdefault("candidates", _AT_MOST["candidates"])
    for name, most in _AT_MOST.items():
        if settings.get(name):
            settings[name] = min(settings[name], most)
    if settings.get("lr"):
        settings["lr"] = max(settings["lr"], _LEAST_LR)
    if not settings.get("patience"):  # a run with patience ends by itself
        two_validations = 2 * (settings.get("eval_every") or 0)
        settings |= {"steps": max(_STEPS, two_validations), "minutes": None, "epochs": None}
    settings.setdefault("validation", _VALIDATION)
    settings["prompt"] = False
    return full_finetune(*arguments, **settings)
