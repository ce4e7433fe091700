"""`read`, and the `Corpus` that it gives."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..display import Card, Shown, counted
from ..errors import Error


class Corpus(Shown):
    """Documents to train on. Iterating gives each as a string."""

    def __init__(self, documents: list[str], name: str, records: bool) -> None:
        self._documents, self.name, self.records = documents, name, records

    def __iter__(self) -> Iterator[str]:
        return iter(self._documents)

    def __len__(self) -> int:
        return len(self._documents)

    def _card(self) -> Card:
        return Card(f"Corpus {self.name}", [("size", counted(len(self), "document"))])


def read(source: Any, column: Any = None, separator: str | None = None, encoding: str | None = None) -> Corpus:
    """Read a text file or an iterable of strings."""
    if isinstance(source, Corpus):
        return source
    if isinstance(source, str | Path):
        text = Path(source).read_text(encoding or "utf-8-sig")
        corpus = Corpus(
            [part for part in (text.split(separator) if separator else [text]) if part.strip()],
            Path(source).stem,
            bool(separator),
        )
    else:
        corpus = Corpus([text for text in source if text.strip()], "text", True)
    if not len(corpus):
        raise Error(f"{corpus.name} is empty.")
    return corpus
