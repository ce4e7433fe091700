"""The one place that shortens the notebooks' runs. Their first cell puts it in place if GPT2NB_QUICK is set."""

from typing import Any

from .finetune import finetune as full_finetune
from .run import Run

_STEPS, _LEAST_LR, _VALIDATION = 3, 5e-4, 0.002
_AT_MOST = {"batch_size": 4, "context": 32, "candidates": 2}


def finetune(*arguments: Any, **settings: Any) -> Run:
    """`finetune` for a few small steps, which are large enough to show in the loss, and with no samples."""
    if settings.get("head") == "double":
        settings.setdefault("candidates", _AT_MOST["candidates"])
    settings |= {name: min(settings[name], most) for name, most in _AT_MOST.items() if settings.get(name)}
    if settings.get("lr"):
        settings["lr"] = max(settings["lr"], _LEAST_LR)
    if not settings.get("patience"):  # which ends the run by itself
        two_validations = 2 * (settings.get("eval_every") or 0)
        settings |= {"steps": max(_STEPS, two_validations), "minutes": None, "epochs": None}
    settings.setdefault("validation", _VALIDATION)
    settings["prompt"] = False
    return full_finetune(*arguments, **settings)
