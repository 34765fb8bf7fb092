"""Data frames of pandas, Polars, Arrow and Dask as sources."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from bochner.errors import BochnerError
from bochner.readers.source import Source, compute_rows_per_partition, deduplicate_names
from bochner.readers.tables import build_table_source

_UNITS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


def is_pandas_like(value: Any) -> bool:
    """Whether `value` is a pandas frame or series, or a Dask frame."""
    return hasattr(type(value), "iloc")


def is_frame(value: Any) -> bool:
    if is_pandas_like(value):
        return hasattr(type(value), "columns")
    if not hasattr(type(value), "schema"):  # arrays and paths do not import Narwhals
        return False
    from narwhals.dependencies import is_polars_dataframe

    return isinstance(value, pa.Table | pa.RecordBatch) or is_polars_dataframe(value) or is_polars_lazy(value)


def is_polars_lazy(value: Any) -> bool:
    if not hasattr(type(value), "collect_schema"):
        return False
    from narwhals.dependencies import is_polars_lazyframe

    return is_polars_lazyframe(value)


def to_arrow_table(frame: Any) -> pa.Table:
    """Convert an eager Polars or Arrow frame. A pandas index without a name is not a column."""
    if isinstance(frame, pa.Table | pa.RecordBatch):  # Narwhals rejects duplicate names
        table = pa.table(frame)
        return table.select([j for j, name in enumerate(table.column_names) if not name.startswith("__index_level_")])
    import narwhals as nw

    frame = nw.from_native(frame, eager_only=True)
    for name, dtype in frame.schema.items():
        if dtype == nw.Object:  # Arrow would receive the objects' addresses
            text = [None if value is None else str(value) for value in frame[name]]
            frame = frame.with_columns(nw.new_series(name, text, nw.String, backend=frame.implementation))
        elif dtype in (nw.Int128, nw.UInt128):  # Arrow has no such type
            frame = frame.with_columns(nw.col(name).cast(nw.Float64))
    return frame.to_arrow()


def get_labels(frame: Any) -> list[Any]:
    """Return the column labels of a pandas, Dask or Arrow frame."""
    return frame.column_names if isinstance(frame, pa.Table) else list(frame.columns)


def convert_labels_to_names(labels: list[Any]) -> list[str]:
    """Return a unique name for each label. The labels "1" and 1 get the same two names in either order."""
    order = sorted(range(len(labels)), key=lambda index: not isinstance(labels[index], str))
    names = dict(zip(order, deduplicate_names([str(labels[j]).strip() or f"c{j}" for j in order]), strict=True))
    return [names[index] for index in range(len(labels))]


def has_column_names(labels: list[Any]) -> bool:
    """Whether the labels identify columns. The pandas default 0, 1, 2, ... only repeats their positions."""
    return labels != list(range(len(labels)))


def open_frame(frame: Any) -> Source:
    """Open a frame. Dask frames and lazy Polars frames are computed a few partitions at a time."""
    if is_pandas_like(frame):
        return _open_pandas_like(frame)
    is_lazy = is_polars_lazy(frame)
    table = to_arrow_table(frame.clear().collect() if is_lazy else frame)
    step = compute_rows_per_partition(table.num_columns)

    def read_tables() -> Iterator[pa.Table]:
        for partition in map(to_arrow_table, frame.collect_batches(chunk_size=step)) if is_lazy else [table]:
            for start in range(0, len(partition), step):
                columns = partition.slice(start, step).columns
                yield pa.table([_normalize_type(column.combine_chunks()) for column in columns], table.column_names)

    is_categorical = [pa.types.is_dictionary(type_) for type_ in table.schema.types]
    return _build_source(table.column_names, is_categorical, None if is_lazy else len(table), read_tables)


def _open_pandas_like(frame: Any) -> Source:
    import pandas as pd

    is_dask, step = hasattr(type(frame), "partitions"), compute_rows_per_partition(len(frame.columns))

    def convert_objects(partition: Any) -> dict[int, pa.Array]:
        """The type of an object column is inferred from all its rows, so that every piece has the same one."""
        return {j: _to_arrow_array(partition.iloc[:, j]) for j, dtype in enumerate(partition.dtypes) if dtype == "O"}

    if is_dask:
        from bochner.readers.dask_graphs import compute_in_batches, to_partitions

    prepare: Callable[[], Any] = cache(lambda: to_partitions(frame) if is_dask else convert_objects(frame))

    def read_tables() -> Iterator[pa.Table]:
        for partition in compute_in_batches(prepare()) if is_dask else [frame]:
            objects = convert_objects(partition) if is_dask else prepare()
            for start in range(0, len(partition), step):
                columns = [
                    objects[j].slice(start, step) if j in objects else _to_arrow_array(series)
                    for j, (_, series) in enumerate(partition.iloc[start : start + step].items())
                ]
                yield pa.table(columns, names=[str(j) for j in range(len(columns))])

    is_categorical = [isinstance(dtype, pd.IntervalDtype) or _is_dictionary(dtype) for dtype in frame.dtypes]
    return _build_source(get_labels(frame), is_categorical, None if is_dask else len(frame), read_tables)


def _is_dictionary(dtype: Any) -> bool:
    return dtype.name == "category" or isinstance(getattr(dtype, "pyarrow_dtype", None), pa.DictionaryType)


def _build_source(
    labels: list[Any], is_categorical: list[bool], row_count: int | None, read_tables: Callable[[], Iterator[pa.Table]]
) -> Source:
    if not labels:
        raise BochnerError("The frame has no columns.")
    source = build_table_source("the frame", "data frame", convert_labels_to_names(labels), row_count, read_tables)
    source.has_names = has_column_names(labels)
    source.categorical = {name for name, flag in zip(source.names, is_categorical, strict=True) if flag}
    return source


def _to_arrow_array(series: Any) -> pa.Array:
    import pandas as pd

    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        codes = series.cat.codes.to_numpy()
        categories = _to_arrow_array(pd.Series(dtype.categories.to_flat_index(), name=series.name))
        return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), categories)
    if dtype.kind == "c":
        raise BochnerError(f"Column {series.name!r} has dtype {dtype}. Pass its real and imaginary parts as columns.")
    if isinstance(dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    elif isinstance(dtype, pd.PeriodDtype):
        series = series.dt.to_timestamp()
    elif isinstance(dtype, pd.IntervalDtype):
        series = series.astype("string")
    try:
        column = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # mixed Python objects: read them as a file would spell them
        column = pa.array(series.astype("string"), from_pandas=True)
    return _normalize_type(column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column)


def _normalize_type(column: pa.Array) -> pa.Array:
    """Convert durations to seconds, UUIDs to text, and other extension types to what they stand for."""
    if pa.types.is_duration(column.type):
        return pc.divide(column.cast(pa.int64()).cast(pa.float64(), safe=False), _UNITS_PER_SECOND[column.type.unit])
    if not isinstance(column.type, pa.BaseExtensionType):
        return column
    if column.type.extension_name == "arrow.uuid":
        return pa.array([raw and str(UUID(bytes=raw)) for raw in column.storage.to_pylist()], pa.string())
    if column.type.extension_name.startswith("pandas."):
        import pandas as pd

        return _to_arrow_array(pd.Series(column.type.to_pandas_dtype().__from_arrow__(column)))
    return column.storage
