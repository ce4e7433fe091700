"""The names and shapes that weights have in transformers' files, where they differ from those in its models."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

from torch import Tensor

Read = Callable[[str], Tensor]


class Converted(Mapping[str, Tensor]):
    """The weights that one of transformers' converters makes of several tensors in a file, such as experts' stacks."""

    def __init__(self, model: Any, converter: Any, first: str) -> None:
        self._model = model
        self._converter = converter
        self._first = first
        self.sources: list[tuple[str, str, Callable[[], Tensor]]] = []
        """Each tensor's key, the pattern that it matched, and what reads it."""

    def __iter__(self) -> Iterator[str]:
        targets = self._converter.target_patterns
        return (self._first.replace(targets[0], target) for target in targets)

    def __len__(self) -> int:
        return len(self._converter.target_patterns)

    def __getitem__(self, name: str) -> Tensor:
        tensor = _last_converted(self)[name]
        return tensor[0] if isinstance(tensor, list) else tensor

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def convert(self) -> dict[str, Any]:
        converter = copy.deepcopy(self._converter)
        for key, pattern, read in self.sources:
            converter.add_tensor(self._first, key, pattern, read)
        return converter.convert(self._first, model=self._model, config=self._model.config)


_last_converted = lru_cache(maxsize=1)(Converted.convert)  # since a stack is read an expert at a time
forget_converted = _last_converted.cache_clear


class Found(NamedTuple):
    renamed: dict[str, str]
    """The key in the file, by the model's name for it."""
    converted: list[Converted]


def in_the_model(model: Any, keys: Iterable[str], read: Read) -> Found:
    """Find what transformers would load the tensors with these keys as. None is read yet."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state = model.state_dict()
    renamed = {}
    converted: dict[str, Converted] = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state:
            renamed[key] = key
        elif pattern is None:
            renamed[name] = key
        else:
            group = converted.setdefault(name, Converted(model, by_pattern[pattern], name))
            group.sources.append((key, pattern, partial(read, key)))
    return Found(renamed, list(converted.values()))


def in_a_file(model: Any, names: Iterable[str]) -> dict[str, str]:
    """Return the key that each of a model's weights has in its family's files, apart from any prefix and conversion."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, WeightConverter

    transforms = get_model_conversion_mapping(model, add_legacy=False)
    keys = {name: name for name in names}
    if any(isinstance(each, WeightConverter) for each in transforms):  # half a conversion would be neither form
        return keys
    for transform in reversed(transforms):
        if not isinstance(transform, PrefixChange):
            undo = transform.reverse_transform()
            keys = {name: undo.rename_source_key(key)[0] for name, key in keys.items()}
    return keys


def is_ignored(model: Any, key: str) -> bool:
    """Return True for a tensor that the family's files may hold, and that its model has no use for."""
    patterns = (getattr(each, "_keys_to_ignore_on_load_unexpected", None) or () for each in (model, model.base_model))
    return any(re.search(pattern, key) for group in patterns for pattern in group)
