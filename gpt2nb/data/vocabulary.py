"""Making a tokenizer for some data. Every kind has all 256 bytes, so it can also spell what the data never held."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from ..errors import notice
from ..tokenizer import Tokenizer, spelled
from ..tokenizer.files import END_OF_TEXT
from .corpus import Corpus
from .loading import Data

SMALLEST = 257
"""The bytes, and the end of text."""

_PIECE = 2**16  # characters at a time, so that the words of a long text are never all in memory

Pair = tuple[str, str]

_LEAST_COUNT = 2
_WORD = re.compile(r"'(?:[stmd]|re|ve|ll)| ?[^\W\d_]+| ?\d+| ?(?:[^\s\w]|_)+|\s+(?!\S)|\s+")  # as GPT-2 splits


def of_characters(data: Data) -> Tokenizer:
    """Make one token for each character of `data`. Those of several bytes are joined from left to right."""
    characters: set[str] = set()
    for text in _texts(data):
        characters.update(text)
    spellings = [spelled(character) for character in sorted(characters)]
    merges = [(letters[:end], letters[end]) for letters in spellings for end in range(1, len(letters))]
    return Tokenizer.of_bytes(list(dict.fromkeys(merges)))


def learned(data: Data, size: int) -> Tokenizer:
    """Learn a byte-level BPE vocabulary of `size` tokens."""
    tokenizer = Tokenizer.of_bytes(learn_merges(_texts(data), size - SMALLEST))
    if len(tokenizer) < size:
        notice(f"{data.name} repeats too little for {size:,} tokens, so the vocabulary has {len(tokenizer):,}.")
    return tokenizer


def _texts(data: Data) -> Iterator[str]:
    documents = data if isinstance(data, Corpus) else (text for each in data for text in (*each.persona, *each.turns))
    for document in documents:
        for part in document.split(END_OF_TEXT):
            yield from (part[start : start + _PIECE] for start in range(0, len(part), _PIECE))


def learn_merges(texts: Iterable[str], count: int) -> list[Pair]:
    """Return at most `count` merges of byte-level BPE: again and again, the commonest pair of tokens becomes a token.

    Of equally common pairs, that of the oldest tokens wins, as in the trainer that `tokenizers` had before its 1.0.
    """
    frequency = Counter(word for text in texts for word in _WORD.findall(text))
    tokens = {word: list(spelled(word)) for word in frequency}
    ages = {letter: age for age, letter in enumerate(sorted({letter for word in tokens.values() for letter in word}))}
    counts: Counter[Pair] = Counter()
    words_with: defaultdict[Pair, set[str]] = defaultdict(set)

    def tally(word: str, sign: int) -> list[Pair]:
        pairs = list(pairwise(tokens[word]))
        for pair in pairs:
            counts[pair] += sign * frequency[word]
            words_with[pair].add(word)
        return pairs

    def entry(pair: Pair) -> tuple[int, int, int, Pair]:
        return -counts[pair], ages[pair[0]], ages[pair[1]], pair

    for word in frequency:
        tally(word, +1)
    queue = sorted(map(entry, counts))
    merges: list[Pair] = []
    while queue and len(merges) < count:
        negative, _, _, best = heapq.heappop(queue)
        if -negative != counts[best] or counts[best] < _LEAST_COUNT:  # a count that has changed has a newer entry
            continue
        merges.append(best)
        ages.setdefault("".join(best), len(ages))
        changed: set[Pair] = set()
        for word in list(words_with[best]):
            changed.update(tally(word, -1))
            tokens[word] = _joined(tokens[word], best)
            changed.update(tally(word, +1))
        for pair in changed:
            heapq.heappush(queue, entry(pair))
    return merges


def _joined(tokens: list[str], pair: Pair) -> list[str]:
    result: list[str] = []
    for token in tokens:
        if result and (result[-1], token) == pair:
            result[-1] += token
        else:
            result.append(token)
    return result
