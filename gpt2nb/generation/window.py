"""How much of a long text a model sees when it predicts the next token. Every call that asks it follows this rule."""

from collections.abc import Sequence

from ..tokenizer import Tokenizer

_UNRELIABLE_SHARE = 1 / 128
_LEAST_UNRELIABLE = 2  # positions
_KEPT_OF_WINDOW = 0.75


def longest_input(window: int) -> int:
    """Return the most tokens from which a model predicts the next, such as 1,016 for a window of 1,024.

    The window's last positions are unreliable. In pretraining nothing follows the very last, and rows that were cut to
    fit may close with the end token. So from the last three, distilgpt2 often predicts that token, even in mid-word.
    """
    unreliable = max(_LEAST_UNRELIABLE, int(window * _UNRELIABLE_SHARE))
    return max(1, window - unreliable)


def longest_exchange(window: int) -> int:
    """Return the most tokens that a prompt and its reply have together. The last one is predicted, but never read."""
    return longest_input(window) + 1


def visible_part(ids: Sequence[int], window: int, tokenizer: Tokenizer) -> list[int]:
    """Return the ids that the model sees.

    A full window drops its oldest quarter, so that it is seldom read anew. It keeps the BOS of a model that needs one.
    """
    most = longest_input(window)
    if len(ids) <= most:
        return list(ids)
    kept = max(1, int(window * _KEPT_OF_WINDOW))
    return tokenizer.opened(ids[-kept:])[-most:]
