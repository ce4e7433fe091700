"""Shortens the notebooks' runs. The tests' kernel puts it in the place of `gpt2nb.finetune`."""

from gpt2nb.api.finetune import finetune as full_finetune

_STEPS = 3
_LEAST_LR = 5e-4
_VALIDATION = 0.002
_AT_MOST = {"batch_size": 4, "context": 32}


def finetune(*arguments, **settings):
    """Call `finetune` for a few small steps, which are large enough to show in the loss, and with no samples."""
    settings["prompt"] = False
    has_own_folder = len(arguments) > 2 and arguments[2] is not None
    if settings.get("head") == "double" or has_own_folder:  # ranking, and learning by heart, take all their steps
        return full_finetune(*arguments, **settings)
    for name, most in _AT_MOST.items():
        if settings.get(name):
            settings[name] = min(settings[name], most)
    if settings.get("lr"):
        settings["lr"] = max(settings["lr"], _LEAST_LR)
    if not settings.get("patience"):  # a run with patience ends by itself
        if "reward" in settings:  # each step and each validation writes replies
            settings |= {"eval_every": None, "samples": 2, "max_new_tokens": 8}
        two_validations = 2 * (settings.get("eval_every") or 0)
        settings |= {"steps": max(_STEPS, two_validations), "minutes": None, "epochs": None}
    if not settings.get("memorize"):
        settings.setdefault("validation", _VALIDATION)
    return full_finetune(*arguments, **settings)
