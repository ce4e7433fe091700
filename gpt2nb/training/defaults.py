"""The settings of a language model's job. `finetune`, `plan` and `profile` all resolve them here."""

from dataclasses import replace

from ..errors import Error
from ..model.config import Config
from ..runtime.backends import Backend
from ..settings import Resolved, Settings, for_pretrained, for_prose, for_untrained, resolve


def for_this_model(wanted: Settings, config: Config) -> Settings:
    """Check the settings against the model. An untrained one gets its whole window, as it must learn every position."""
    wanted = _with_quantize(wanted, config)
    if wanted.context and wanted.context > config.n_positions:
        raise Error(
            f"context={wanted.context:,} is more than the {config.n_positions:,} tokens that this model reads. "
            "Lower it."
        )
    if wanted.replay and (wanted.head != "lm" or config.segments):
        raise Error("replay is plain text, which a model with a ranking head or segments cannot take. Leave it out.")
    if not config.untrained:
        return wanted
    for name in ("lora", "freeze", "replay"):
        if getattr(wanted, name):
            raise Error(f"{name} builds on what a model already knows, and this one is untrained. Leave `{name}` out.")
    return replace(wanted, context=wanted.context or config.n_positions)


def for_these_rows(wanted: Settings, config: Config, backend: Backend, rows: int, prose_tokens: int = 0) -> Resolved:
    """Fill in every setting that is still open, to suit the model and the amount and kind of data."""
    if config.untrained:
        wanted = for_untrained(wanted, config.n_embd, rows)
    else:
        wanted = for_pretrained(wanted)
        if prose_tokens:
            wanted = for_prose(wanted, prose_tokens, rows)
    return resolve(wanted, rows, backend.workers, backend.precisions)


def _with_quantize(wanted: Settings, config: Config) -> Settings:
    """Return the settings with `quantize` as the model has it already, and refuse what cannot learn so."""
    if wanted.quantize and config.quantize not in ("", wanted.quantize):
        raise Error(f"The model is already quantised to {config.quantize}. Leave `quantize` out, or load it anew.")
    quantize = wanted.quantize or config.quantize or None
    if quantize and not wanted.lora:
        raise Error(f"Weights in {quantize} cannot learn, but an adapter on top of them can. Pass lora=16 as well.")
    return replace(wanted, quantize=quantize)
