"""The values in a YAML file, with the types that the same data has in JSON."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import yaml

from ...errors import Error
from .columns import Numeral
from .libraries import UNPACKED_LIMIT, check_size, whole_text

_LEAST_SIZE = 16  # what a value counts for, beside its text
_FENCE = re.compile(r"^```.*", re.MULTILINE)  # around what was copied from a chat or a README
_TYPES = {
    "null": r"~|null|",
    "bool": r"true|false|True|False",
    "float": r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?",
    "merge": r"<<",
}


class _JsonLikeLoader(yaml.SafeLoader):
    """Reads Yes, No, 12:30 and 007 as the texts that people mean by them, and refuses a key that comes twice."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def compose_mapping_node(self, anchor: Any) -> Any:
        mapping = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in mapping.value:
            if str(key.value) in seen:
                problem = f"the key {key.value!r} comes twice. Start each record with a dash"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return mapping


for _name, _pattern in _TYPES.items():
    _JsonLikeLoader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_name}", re.compile(rf"(?:{_pattern})\Z", re.ASCII), None
    )
_JsonLikeLoader.add_constructor("tag:yaml.org,2002:float", lambda _, node: Numeral(node.value))


def yaml_values(pieces: Iterator[str], place: str) -> list[Any]:
    """Return the items of a file that is one list, or else its documents."""
    try:
        documents = _documents(_FENCE.sub("", whole_text(pieces, place)), place)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"on line {mark.line + 1:,} of" if mark else "in"
        raise Error(
            f"The YAML {where} {place} is not valid: {getattr(error, 'problem', error)}. "
            "Indent with spaces, not tabs, and put quotes around a text that holds a colon or starts with a sign."
        ) from None
    except RecursionError:
        raise Error(f"The YAML in {place} holds itself, or nests deeper than Python can follow. Flatten it.") from None
    return documents[0] if len(documents) == 1 and isinstance(documents[0], list) else documents


def _documents(text: str, place: str) -> list[Any]:
    """Parse each document that is not empty, unless its aliases would repeat it past the limit."""
    loader = _JsonLikeLoader(text)
    documents = []
    unpacked = 0
    while loader.check_node():
        node = loader.get_node()
        unpacked += _unpacked_size(node, {})
        check_size(unpacked, UNPACKED_LIMIT, place)
        documents.append(loader.construct_document(node))
    return [document for document in documents if document is not None]


def _unpacked_size(node: Any, known: dict[Any, int]) -> int:
    """Return about how many characters a node would have with each alias written out."""
    if isinstance(node, yaml.ScalarNode):
        return len(node.value) + _LEAST_SIZE
    if node not in known:
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        known[node] = _LEAST_SIZE + sum(_unpacked_size(child, known) for child in children)
    return known[node]
