"""Learning the merges of byte-level BPE: again and again, the commonest pair of tokens becomes a new token."""

import heapq
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from ..tokenizer import spelled

Pair = tuple[str, str]

_LEAST_COUNT = 2
_WORD = re.compile(r"'(?:[stmd]|re|ve|ll)| ?[^\W\d_]+| ?\d+| ?(?:[^\s\w]|_)+|\s+(?!\S)|\s+")  # as GPT-2 splits


def learn_merges(texts: Iterable[str], count: int) -> Sequence[Sequence[str]]:
    """Return at most `count` pairs of `spelled` tokens, in the order in which they are joined."""
    import tokenizers

    if not hasattr(tokenizers, "trainers"):  # its 1.0 has none
        return learn_merges_in_python(texts, count)
    engine = tokenizers.Tokenizer(tokenizers.models.BPE())
    engine.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters = engine.pre_tokenizer.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(letters) + count, min_frequency=_LEAST_COUNT, initial_alphabet=letters, show_progress=False
    )
    engine.train_from_iterator(texts, trainer)
    return json.loads(engine.to_str())["model"]["merges"]


def learn_merges_in_python(texts: Iterable[str], count: int) -> list[Pair]:
    """Run the same algorithm. Pairs that are equally common may come in another order."""
    frequency = Counter(word for text in texts for word in _WORD.findall(text))
    tokens = {word: list(spelled(word)) for word in frequency}
    counts: Counter[Pair] = Counter()
    words_with: defaultdict[Pair, set[str]] = defaultdict(set)

    def tally(word: str, sign: int) -> list[Pair]:
        pairs = list(pairwise(tokens[word]))
        for pair in pairs:
            counts[pair] += sign * frequency[word]
            words_with[pair].add(word)
        return pairs

    for word in frequency:
        tally(word, +1)
    queue = sorted((-number, pair) for pair, number in counts.items())
    merges: list[Pair] = []
    while queue and len(merges) < count:
        negative, best = heapq.heappop(queue)
        if -negative != counts[best] or counts[best] < _LEAST_COUNT:  # a count that has changed has a newer entry
            continue
        merges.append(best)
        changed: set[Pair] = set()
        for word in list(words_with[best]):
            changed.update(tally(word, -1))
            tokens[word] = _joined(tokens[word], best)
            changed.update(tally(word, +1))
        for pair in changed:
            heapq.heappush(queue, (-counts[pair], pair))
    return merges


def _joined(tokens: list[str], pair: Pair) -> list[str]:
    result: list[str] = []
    for token in tokens:
        if result and (result[-1], token) == pair:
            result[-1] += token
        else:
            result.append(token)
    return result
