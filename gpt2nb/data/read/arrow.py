"""The rows of Parquet and Arrow files and of Hugging Face datasets, with each `ClassLabel` by its name."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...display import MiB
from ...errors import Error
from .decoding import File
from .libraries import imported

_BATCH = 256  # rows


def file_rows(path: File, kind: str, place: str) -> Iterator[dict[str, Any]]:
    """Yield the rows of a file whose `kind` is "parquet" or "arrow"."""
    pyarrow = imported("pyarrow", "pyarrow", place)
    try:
        with path.open("rb") as file:
            if kind == "parquet":
                table = imported("pyarrow.parquet", "pyarrow", place).ParquetFile(
                    file, buffer_size=MiB, pre_buffer=False
                )
                schema, batches = table.schema_arrow, table.iter_batches(_BATCH, use_threads=False)
            else:
                batches = pyarrow.ipc.open_stream(file)
                schema = batches.schema
            described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from _with_class_names(rows, described.get("info", {}).get("features"))
    except (pyarrow.ArrowException, OSError) as error:
        raise Error(
            f"{place} is no {kind.title()} file, or is damaged ({error}). Copy or download it again."
        ) from error


def dataset_rows(dataset: Any) -> Iterable[Any]:
    features = dataset.features.to_dict() if dataset.features else None
    return _with_class_names(dataset.with_format(None), features)  # it may be set to give tensors or tables


def _with_class_names(rows: Iterable[Any], features: Mapping[str, Any] | None) -> Iterable[Any]:
    """Return the rows with names for the numbers of their classes. `features` is as `datasets` stores it in JSON."""
    if '"ClassLabel"' not in json.dumps(features, default=str):
        return rows
    return (_named(row, features) for row in rows)


def _named(value: Any, feature: Any) -> Any:
    if isinstance(feature, list):  # a list, as older releases describe one
        feature = {"feature": feature[0]}
    if not isinstance(feature, dict):
        return value
    if isinstance(value, list):
        return [_named(item, feature.get("feature", feature)) for item in value]
    if isinstance(value, dict):
        fields = feature["feature"] if feature.get("_type") == "Sequence" else feature
        return {key: _named(inner, fields.get(key)) for key, inner in value.items()}
    if feature.get("_type") == "ClassLabel" and isinstance(value, int):
        return feature["names"][value] if 0 <= value < len(feature["names"]) else None  # -1 stands for no label
    return value
