"""Hive partitions: columns whose values are in directory names such as region=east."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from urllib.parse import unquote

import pyarrow as pa

from bochner.data.schema import normalize_name
from bochner.readers.locations import InputFile

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INFERRED_TYPES = (pa.int64(), pa.date32(), pa.bool_())


def read_partition_columns(files: Sequence[InputFile], known: Collection[str]) -> dict[str, pa.Array]:
    """Return each partition column, with one value for each of `files`.

    A key is a column if it is below the directory or glob that was given, as in pyarrow.dataset. It also is if its
    value differs among `files` or its name is in `known`, so that one partition or a shell's expansion can be given.
    """
    partitions = [_parse_directories(str(file.plain_path)) for file in files]
    below_root = {key for file in files if file.root for key in _parse_directories(file.path[len(file.root) :])}
    known_keys, columns = set(map(normalize_name, known if any(partitions) else ())), {}
    for key in dict.fromkeys(key for partition in partitions for key in partition):
        values = [partition.get(key) for partition in partitions]
        varies = len(set(values)) > 1 and all(key in partition for partition in partitions)
        if key in below_root or varies or normalize_name(key) in known_keys:
            columns[key] = _infer_type(pa.array(values, pa.string()))
    return columns


def _parse_directories(path: str) -> dict[str, str | None]:
    pairs = (segment.split("=", 1) for segment in path.split("/")[:-1] if "=" in segment[1:])
    return {unquote(key): None if value in (_NULL, "") else unquote(value) for key, value in pairs}


def _infer_type(text: pa.Array) -> pa.Array:
    """Convert only if that keeps every spelling, so that 007 stays a code."""
    for type_ in _INFERRED_TYPES:
        with suppress(pa.ArrowInvalid):
            if (converted := text.cast(type_)).cast(pa.string()) == text:
                return converted
    with suppress(ValueError):
        if all(value is None or value == repr(float(value)) for value in text.to_pylist()):
            return text.cast(pa.float64())
    with suppress(pa.ArrowInvalid):
        return text.cast(pa.timestamp("us"))
    return text
