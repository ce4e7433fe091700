"""Temperature scaling (Guo et al., 2017), which makes a classifier about as sure of its labels as it is right.

A tuned model has learned its examples by heart, and is too sure of new ones. Dividing the labels' log-probabilities by
one number, which is fitted on the held-out rows, mends that and changes no answer.
"""

import torch
import torch.nn.functional as F

from ..runs.held_out import HeldOut, exchanges
from . import questions as many
from .language_model import LanguageModel

_FEWEST_ROWS = 50
_MOST_ROWS = 200
_TEMPERATURES = torch.logspace(-2, 3, 101, base=2, dtype=torch.float64)


def can_calibrate(held_out: HeldOut) -> bool:
    """Return True if there are enough held-out rows that the model was not trained on."""
    trained = set(held_out.trained)
    return sum(each not in trained for each in exchanges(held_out.dialogues)) >= _FEWEST_ROWS


def label_temperature(model: LanguageModel, held_out: HeldOut, device: str | None) -> float:
    """Return the temperature at which the true labels of the held-out rows are likeliest."""
    asker = model.asker(greedy=True)
    labels = model.labels
    trained = set(held_out.trained)
    unseen = [each for each in held_out.dialogues if trained.isdisjoint(exchanges([each]))]
    rows = [(history, asker.expected(dialogue.turns[index])) for history, dialogue, index in asker.exchanges(unseen)]
    rows = [(history, label) for history, label in rows if label in labels]
    rows = rows[:: 1 + len(rows) // _MOST_ROWS]
    if not rows:
        return 1.0
    shares = many.probabilities(model.module, asker, [history for history, _ in rows], labels, device)
    scores = torch.tensor([list(each.values()) for each in shares], dtype=torch.float64).clamp(min=1e-300).log()
    true = torch.tensor([labels.index(str(label)) for _, label in rows])
    # As in Platt's scaling, one row's worth of doubt keeps a few rows that are all right from proving certainty.
    doubt = 1 / (len(rows) + 2)
    wrong = scores.scatter(1, true[:, None], -torch.inf).argmax(1)
    losses = [
        (1 - doubt) * F.cross_entropy(scores / each, true) + doubt * F.cross_entropy(scores / each, wrong)
        for each in _TEMPERATURES
    ]
    return round(float(_TEMPERATURES[torch.stack(losses).argmin()]), 3)
