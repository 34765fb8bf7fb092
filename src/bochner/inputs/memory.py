"""Arrays and data frames in memory, as `BlockCollection`."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bochner.data.blocks import Block
from bochner.data.collection import BlockCollection
from bochner.data.limits import MAX_CLASSES, MAX_MAGNITUDE
from bochner.data.options import IngestOptions, ReadOptions, Task
from bochner.data.schema import Column, Schema
from bochner.data.splits import assign_stratified_fold_keys
from bochner.errors import BochnerError, format_names
from bochner.inputs.declared_categories import resolve_categorical_features
from bochner.parsing.memory_schema import infer_complete_schema
from bochner.parsing.parser import Parser
from bochner.parsing.usability import ColumnUsability
from bochner.readers.frames import (
    convert_labels_to_names,
    get_labels,
    has_column_names,
    is_frame,
    is_pandas_like,
    is_polars_lazy,
    open_frame,
    to_arrow_table,
)
from bochner.readers.source import Source
from bochner.types import Array, Matrix

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


def normalize_inputs(X: Any, y: Any = None, weight: Any = None, is_ordered: bool = False) -> tuple[Any, Any, Any]:
    """Convert what other libraries provide: a frame X to an Arrow table, and y and the weights to pandas.

    With `is_ordered`, the caller matches its results with the rows by position.
    """
    values = {"X": X, "y": y, "sample_weight": weight}
    if lazy_frames := {name: value for name, value in values.items() if is_polars_lazy(value)}:
        has_eager_input = len(lazy_frames) < sum(value is not None for value in values.values())
        values |= _collect_polars(lazy_frames, is_ordered or has_eager_input)
    X, y, weight = map(_normalize_input, values.values(), values)
    return X, _to_pandas(y), _to_pandas(weight)


def _collect_polars(lazy_frames: dict[str, Any], is_ordered: bool) -> dict[str, Any]:
    """Collect lazy frames together, so that a join or an aggregation in their common plan runs once."""
    import polars

    def hash_rows(frames: list[Any]) -> Array:
        hashes = np.zeros(min(map(len, frames)), np.uint64)
        for seed, frame in enumerate(frames):  # a product, so that the hash depends on which rows are paired
            hashes = (hashes | 1) * (frame.hash_rows(seed).to_numpy()[: len(hashes)] | 1)
        return hashes if is_ordered else np.sort(hashes)

    plans = list(lazy_frames.values())
    results = polars.collect_all(plans)
    # Polars does not share every common plan, such as a random one. A second computation then pairs other rows.
    if (is_ordered or len(plans) > 1) and not np.array_equal(hash_rows(results), hash_rows(polars.collect_all(plans))):
        raise BochnerError(
            f"The row order of the lazy frames {format_names(lazy_frames)} differs between computations, so their rows "
            "cannot be matched by position. Call .collect() first, and select the columns from its result."
        )
    frames = dict(zip(lazy_frames, results, strict=True))
    # Polars has no lazy series, so one column stands for one.
    return {name: f.to_series() if name != "X" and f.width == 1 else f for name, f in frames.items()}


def _normalize_input(value: Any, name: str) -> Any:
    if value is None or type(value) is np.ndarray or is_pandas_like(value):
        return value
    if is_frame(value):
        return to_arrow_table(value)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise BochnerError(f"{name} has masked values. To have missing features filled, pass a data frame or a store.")
    has = partial(hasattr, type(value))
    if has("coords") and has("dims"):  # an xarray DataArray wraps a NumPy or a Dask array
        value = value.data if has("data") else dict(value)
    if has("__dask_graph__") and not has("ndim"):  # a Delayed object or a bag
        raise BochnerError(f"{name} is a Dask {type(value).__name__}. Pass a Dask array, frame or series.")
    if isinstance(value, str | bytes | PathLike):
        raise BochnerError(f"{name} is a path or a string. Read files with bochner.ingest, and pass the result as X.")
    is_array_like = has("__array__") or has("shape") or has("__len__") or (name != "X" and has("__float__"))
    if (isinstance(value, Mapping | set) and not has("tocsr")) or not is_array_like:
        raise BochnerError(
            f"{name} has the unsupported type {type(value).__name__}. Pass an array, a pandas, Polars, Arrow or Dask "
            "frame, or a store's split."
        )
    return value


def _to_pandas(value: Any) -> Any:
    if isinstance(value, pa.Table | pa.Array | pa.ChunkedArray):
        return value.to_pandas()
    if hasattr(type(value), "to_arrow"):
        import narwhals as nw

        return nw.from_native(value, series_only=True).to_pandas()
    return value


def get_target_names(y: Any) -> list[str] | None:
    """Return the names of the columns of a frame or series `y`, or None if it has none."""
    if is_frame(y):
        return convert_labels_to_names(labels) if has_column_names(labels := get_labels(y)) else None
    is_named_series = hasattr(type(y), "to_frame") and isinstance(y.name, str) and y.name
    return [y.name] if is_named_series else None


def match_targets(expected: Sequence[str], given: Sequence[str]) -> list[int]:
    """Return the index in `given` of each expected target: by name, or by position if they share no name."""
    if len(given) != len(expected):
        raise BochnerError(f"There are {len(given)} targets, but the model has {len(expected)}.")
    if set(expected).isdisjoint(given):
        return list(range(len(expected)))
    if set(expected) != set(given):
        raise BochnerError(f"The targets are {format_names(given)}, but the model's are {format_names(expected)}.")
    return [given.index(name) for name in expected]


@dataclass(frozen=True)
class TargetEncoder:
    """How the `y` given beside `X` becomes class codes or a matrix of values."""

    task: Task
    classes: Array | None = None

    def __call__(self, y: Any) -> Array:
        y = np.asarray(y)
        if self.classes is None:
            return to_finite_floats(y, "y").reshape(len(y), -1)
        if y.size != len(y):
            raise BochnerError(f"y must have one label for each row; its shape is {y.shape}.")
        y = y.reshape(len(y))
        order = np.argsort(self.classes)  # a store keeps appended classes in the order they came
        try:
            codes = order[np.searchsorted(self.classes[order], y).clip(max=len(order) - 1)]
        except TypeError:
            classes = format_names(self.classes.tolist())
            raise BochnerError(f"y has missing labels, or labels of another type than the classes {classes}.") from None
        if (unknown := self.classes[codes] != y).any():
            raise BochnerError(
                f"The label {y[unknown][0]!r} is not among the classes {format_names(self.classes.tolist())}."
            )
        return codes.astype(np.int32)

    def extend_schema(self, schema: Schema, y: Any) -> Schema:
        width = 1 if self.classes is not None or y.ndim == 1 else y.shape[1]
        targets = tuple(get_target_names(y) or (["target"] if width == 1 else [f"target{j}" for j in range(width)]))
        if self.classes is not None and len(self.classes) > MAX_CLASSES:
            raise BochnerError(f"y has {len(self.classes):,} classes; the limit is {MAX_CLASSES:,}. Is it continuous?")
        classes = () if self.classes is None else tuple(map(str, self.classes.tolist()))
        source_columns = (*schema.source_columns, *targets) if schema.source_columns else ()
        return replace(schema, targets=targets, task=self.task, classes=classes, source_columns=source_columns)


def require_finite(values: Matrix, name: str) -> Matrix:
    cells = values if isinstance(values, np.ndarray) else values.data
    if cells.flags.c_contiguous and float(np.vdot(cells, cells)) <= MAX_MAGNITUDE**2:  # one quick pass mostly proves it
        return values
    if cells.size and not max(cells.max(), -cells.min()) <= MAX_MAGNITUDE:
        advice = " To have missing values imputed, pass a data frame or a store." if name == "X" else ""
        raise BochnerError(f"Input {name} contains NaN, infinity or a value beyond {MAX_MAGNITUDE:g}.{advice}")
    return values


def to_finite_floats(values: Any, name: str) -> Array:
    if (values := np.asarray(values)).dtype.kind in "cmM":
        raise BochnerError(f"{name} has dtype {values.dtype}. Convert it to real numbers, such as seconds.")
    try:
        floats = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise BochnerError(f"{name} must hold numbers and no missing values ({error}).") from None
    return require_finite(floats, name)


def to_weights(weight: Any, row_count: int) -> Array:
    """Return one weight per row, from a number, a vector or a single column."""
    values = to_finite_floats(weight, "sample_weight")
    if values.shape not in ((), (row_count,), (row_count, 1)):
        raise BochnerError(f"sample_weight has shape {values.shape}, but X has {row_count:,} rows.")
    return values.reshape(row_count) if values.ndim else np.full(row_count, values)


def find_classes(labels: Any) -> Array:
    """Return the sorted distinct labels."""
    labels = np.asarray(labels)
    try:
        return np.unique(labels)
    except TypeError:
        types = sorted({type(label).__name__ for label in labels.flat})
        raise BochnerError(f"y has missing labels, or labels of several types: {format_names(types)}.") from None


def build_in_memory_rows(
    X: Matrix, schema: Schema, y: Array | None, weight: Array | None, seed: int
) -> BlockCollection:
    """`y` holds class codes or a matrix of values."""
    fold_keys = None
    if y is not None:
        fold_keys = assign_stratified_fold_keys(y if y.ndim == 1 else np.zeros(len(y), np.int32), seed)
    return BlockCollection.from_block(Block(X, y, weight, fold_keys), schema)


def _find_numeric_columns(frame: Any) -> list[bool]:
    if isinstance(frame, pa.Table):
        checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_duration)
        return [any(check(type_) for check in checks) for type_ in frame.schema.types]
    return [dtype.kind in "iufbm" for dtype in frame.dtypes]


def infer_frame_schema(frame: Any, categorical_features: Any = None) -> Schema:
    """The schema of a pandas, Arrow or Dask frame of features, with all its categories."""
    source, is_numeric = open_frame(frame), _find_numeric_columns(frame)
    categorical = resolve_categorical_features(categorical_features, source.names)
    if all(is_numeric) and not categorical:
        return Schema(tuple(map(Column, source.names)), source_columns=tuple(source.names), has_names=source.has_names)

    # The caller chose these columns, so numbers stay features however much they look like ids.
    numeric = [name for name, flag in zip(source.names, is_numeric, strict=True) if flag and name not in categorical]
    schema, omitted_notes, merge_notes = infer_complete_schema(
        source, IngestOptions(numeric=numeric, categorical=categorical)
    )
    for note in omitted_notes:
        warnings.warn(note.partition(" (--")[0].rstrip(".") + ". A category dtype makes it one.", stacklevel=2)
    for note in merge_notes:
        warnings.warn(note, stacklevel=2)
    return schema


def parse_frame(frame: Any, schema: Schema) -> tuple[Array, ColumnUsability]:
    """Return the values of a pandas or Arrow frame in the columns and codes of `schema`, and their usability."""
    labels, usability = get_labels(frame), ColumnUsability()
    if (
        is_pandas_like(frame)
        and not schema.missing_markers
        and all(column.kind == "number" for column in schema.features)
    ):
        dtypes = set(frame.dtypes)
        is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes)
        if is_numeric and list(map(str, labels)) == schema.names:
            values = frame.to_numpy(np.result_type(np.float32, *dtypes))
            if not (np.abs(values) > MAX_MAGNITUDE).any():
                return values, ColumnUsability.from_block(values, schema)
    source, parser = _open_for_schema(frame, labels, schema)
    blocks = []
    for parsed in map(parser, source.iter_partitions()):
        blocks.append(parsed.to_block(parser.schema))
        usability = usability.merge(parsed.summarize_usability(parser.schema))
    return Block.concatenate(blocks).X if blocks else np.empty((0, len(schema.features))), usability


def warn_of_unusable_columns(usability: ColumnUsability) -> None:
    for message in usability.get_warnings():
        warnings.warn(message, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def check_stored_columns(rows: BlockCollection, model_schema: Schema) -> None:
    warn_of_unusable_columns(find_unusable_stored_columns(rows, model_schema))


def find_unusable_stored_columns(rows: BlockCollection, model_schema: Schema) -> ColumnUsability:
    """Normally the first block shows that there are none, so the others are not read."""

    def summarize(block: Block) -> ColumnUsability:
        return ColumnUsability.from_block(block.X, rows.schema, model_schema)

    first = summarize(rows.partitions[0].load())
    return rows.map_reduce(summarize, ColumnUsability.merge) if first.unusable else first


def _open_for_schema(frame: Any, labels: list[Any], schema: Schema) -> tuple[Source, Parser]:
    source = open_frame(frame)
    duplicates = [str(label) for label, count in Counter(labels).items() if count > 1 and str(label) in schema.names]
    if duplicates and source.names != list(schema.source_columns[: len(labels)]):
        raise BochnerError(
            f"The frame has several columns labelled {format_names(duplicates)}. Give each its own name."
        )
    # The default labels 0, 1, 2, ... on one side are names too if the other side has integer labels.
    source.has_names = source.has_names or set(schema.names) <= set(source.names)
    if schema.names[0] == "0" and not any(isinstance(label, str) for label in labels):
        schema = replace(schema, has_names=True)
    return source, Parser.from_source(source, schema, ReadOptions(), targets=False)


def get_frame_values(frame: Any) -> Array:
    """The values of a pandas or Arrow frame by position, for a model of plain arrays."""
    return np.asarray(frame.to_pandas() if isinstance(frame, pa.Table) else frame)
