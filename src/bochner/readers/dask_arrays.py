"""Converts Dask frames and stored arrays to Dask arrays with known chunk sizes and a reproducible row order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.task_spec import DataNode

from bochner.errors import BochnerError
from bochner.readers import dask_graphs
from bochner.readers.stored_arrays import is_stored_array, wrap_stored_array
from bochner.types import Array, is_dask, is_lazy

LAZY_BLOCK_CELLS = 1 << 22


def is_dask_frame(value: Any) -> bool:
    """Whether `value` is a Dask frame or series."""
    return hasattr(type(value), "to_dask_array")


def convert_frames_to_arrays(
    frames: Sequence[Any], parse: Callable[[Any], Array] | None = None, column_count: int = 0
) -> list[Any]:
    """Convert co-aligned Dask frames or series. `parse` turns a partition of the first into `column_count` columns."""
    partitions = dask_graphs.align_partitions(frames)
    sizes = dask.compute(*map(dask.delayed(_count_rows), partitions))
    if not any(sizes):
        raise BochnerError("The Dask frame has no rows.")
    arrays = []
    for index, frame in enumerate(frames):
        convert: Callable[[Any], Array] = np.asarray
        meta = np.asarray(frame._meta)
        if index == 0 and parse:
            convert, meta = parse, np.empty((0, column_count))
        task = dask.delayed(partial(_convert_partition, convert, index), pure=False)
        blocks = [
            da.from_delayed(task(partition, size), (size, *meta.shape[1:]), meta=meta)
            for partition, size in zip(partitions, sizes, strict=True)
            if size
        ]
        arrays.append(da.concatenate(blocks))
    return arrays


def _count_rows(partitions: Sequence[Any]) -> int:
    if len(sizes := {len(partition) for partition in partitions}) > 1:
        raise BochnerError(f"One partition of X, y and sample_weight has different row counts: {sorted(sizes)}.")
    return sizes.pop()


def _convert_partition(convert: Callable[[Any], Array], index: int, partitions: Sequence[Any], size: int) -> Array:
    _require_row_count(len(partitions[index]), size)
    return convert(partitions[index])


def _require_row_count(row_count: int, expected: int) -> None:
    if row_count != expected:
        raise BochnerError(
            f"A Dask partition has {row_count:,} rows, but had {expected:,} in an earlier computation. "
            "Seed its random operations, or call .persist() on the collection first."
        )


def to_dask_array(values: Any) -> Any:
    """Return `values` as a Dask array with known chunk sizes and a reproducible row order."""
    if is_dask_frame(values):
        return convert_frames_to_arrays([values])[0]
    if is_dask(values):
        values = dask_graphs.replace_array_tasks(
            values, lambda g: {**dask_graphs.order_shuffles(g), **_wrap_sources(g)}
        )
        return values.compute_chunk_sizes() if np.isnan(values.shape).any() else values
    values = wrap_stored_array(values) if is_stored_array(values) else values if is_lazy(values) else np.asarray(values)
    rows = max(1, LAZY_BLOCK_CELLS // max(1, int(np.prod(values.shape[1:]))))
    meta = np.empty((0,) * len(values.shape), values.dtype)
    return da.from_array(values, chunks=(rows, *values.shape[1:]), name=False, meta=meta)


def _wrap_sources(graph: dask_graphs.Graph) -> dask_graphs.Graph:
    """Return replacements for the stored arrays that `da.from_zarr` and `da.from_array` put into a graph."""
    sources = {key: node.value if isinstance(node, DataNode) else node for key, node in graph.items()}
    return {key: wrap_stored_array(source) for key, source in sources.items() if is_stored_array(source)}
