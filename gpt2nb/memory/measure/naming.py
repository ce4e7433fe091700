"""Which of the user's variables holds each recorded tensor, asked while the code runs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from .allocations import Allocation
from .graphs import Graphs
from .labels import Labels
from .references import UNKNOWN_KEY, Search
from .storages import Storages

_MOST_OBJECTS = 20_000  # that are followed from one variable


def note_holders(
    variables: Mapping[str, object], storages: Storages, graphs: Graphs, labels: Labels, device: str = ""
) -> None:
    """Write into each live record the ways to it from these variables.

    On the type of `device`, tensors that the code has not touched are recorded too.
    """
    paths: dict[Allocation, list[str]] = defaultdict(list)
    graph_paths: dict[Allocation, list[str]] = defaultdict(list)
    viewed: Counter[Allocation] = Counter()
    for name, value in variables.items():
        seen_nodes: set[Any] = set()
        for found, path, _, _ in Search(value, name, graphs=False, most=_MOST_OBJECTS):
            if issubclass(type(found), torch.optim.Optimizer) and "param_groups" in vars(found):
                labels.torch_moments(found)
            if not issubclass(type(found), Tensor):
                continue
            if found.device.type == device:
                storages.record(found, born=False, part="other")
            if record := storages.find(found):
                paths[record].append(path)
                viewed[record] += found.nbytes
            for saved in graphs.saved_by(found, seen_nodes):
                graph_paths[saved].append(path)
    for record, found_paths in paths.items():
        record.paths = tuple(found_paths)
        record.viewed_bytes = viewed[record]
    for record, found_paths in graph_paths.items():
        record.graph_paths = tuple(dict.fromkeys(found_paths))


def variable_of(path: str) -> str:
    """Return the variable that a path such as "history['val'][3]" starts from."""
    return re.split(r"[.\[]", path)[0]


def commonest_holder(paths: Iterable[str]) -> str:
    """Return what most of the paths have in common, such as "history['val']", or "" if there are none."""
    by_variable: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        by_variable[variable_of(path)].append(path)
    if not by_variable:
        return ""
    commonest = max(by_variable.values(), key=lambda group: (len(group), -len(group[0])))
    steps = [re.findall(r"\[[^\]]*\]|[^.\[]+|\.[^.\[]+", path.partition(UNKNOWN_KEY)[0]) for path in commonest]
    shared = takewhile(lambda column: len(set(column)) == 1, zip(*steps))
    return "".join(column[0] for column in shared)
