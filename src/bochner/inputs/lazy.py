"""Dask collections, Zarr arrays and h5py data sets, as block collections that are never loaded whole."""

import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import dask
import dask.array as da
import numpy as np
from scipy import sparse

from bochner.data.blocks import Block
from bochner.data.collection import BlockCollection, Partition
from bochner.data.hashing import hash_to_uniform
from bochner.data.schema import Schema
from bochner.engine.resources import use_single_threaded_blas
from bochner.errors import BochnerError
from bochner.inputs.memory import (
    TargetEncoder,
    find_classes,
    parse_frame,
    require_finite,
    to_finite_floats,
    to_weights,
    warn_of_unusable_columns,
)
from bochner.parsing.usability import ColumnUsability
from bochner.readers import dask_graphs
from bochner.readers.dask_arrays import (
    LAZY_BLOCK_CELLS,
    _require_row_count,
    convert_frames_to_arrays,
    is_dask_frame,
    to_dask_array,
)
from bochner.types import Array, Matrix, is_lazy


def to_lazy_features(X: Any, schema: Schema) -> Any:
    """A Dask array of whole rows, in blocks of known and bounded size, for computing one result per row."""
    (features,) = to_aligned_arrays(X, schema)
    if is_dask_frame(X):  # the result for an array shares that array's tasks, but a frame makes new ones each time
        dask_graphs.require_stable_order(features, "X")
    return features


def compute_in_order(values: Any, name: str) -> Any:
    """Load lazy `values` that belong to rows in memory."""
    if not is_lazy(values):
        return values
    dask_graphs.require_stable_order(array := to_dask_array(values), name)
    return array.compute()


def to_aligned_arrays(X: Any, schema: Schema, **others: Any) -> list[Any]:
    """Return X and the `others` as Dask arrays with the same rows in each block. None stays None."""
    arrays = {}
    if is_dask_frame(X):
        siblings = {k: v for k, v in others.items() if is_dask_frame(v) and dask_graphs.is_co_aligned(X, v)}
        parse = partial(_parse_partition, schema) if schema.source_columns else None
        X, *converted = convert_frames_to_arrays([X, *siblings.values()], parse, len(schema.features))
        arrays = dict(zip(siblings, converted, strict=True))
    else:
        X = to_dask_array(X)
    if X.ndim != 2 or not X.shape[1]:
        raise BochnerError(f"X must have two dimensions, rows and features; its shape is {X.shape}.")
    for name, values in others.items():
        if values is None or name in arrays:
            continue
        arrays[name] = to_dask_array(values if np.ndim(values) else np.broadcast_to(values, len(X)))
        if len(arrays[name]) != len(X):
            raise BochnerError(f"X has {len(X):,} rows but {name} has {len(arrays[name]):,}.")
        dask_graphs.require_same_order(X, arrays[name], name)
    most = max(1, LAZY_BLOCK_CELLS // X.shape[1])
    sizes = tuple(min(most, size - start) for size in X.chunks[0] for start in range(0, size, most))
    if not sizes:
        raise BochnerError("X has no rows.")
    return [a if a is None else a.rechunk((sizes, *a.shape[1:])) for a in [X, *map(arrays.get, others)]]


def _parse_partition(schema: Schema, partition: Any) -> Array:
    return parse_frame(partition, schema)[0]


def check_frame_columns(frame: Any, schema: Schema) -> None:
    """Warn of a Dask frame's features that the model cannot use. Normally one partition shows that there are none."""
    summarize = dask.delayed(lambda partition: parse_frame(partition, schema)[1], pure=False)
    first, *others = dask_graphs.to_partitions(frame)
    usability = summarize(first).compute()
    if usability.unusable or not usability.row_count:
        usability = reduce(ColumnUsability.merge, dask.compute(*map(summarize, others)), usability)
    warn_of_unusable_columns(usability)


def find_lazy_classes(y: Any) -> Array:
    blocks = to_dask_array(y).to_delayed().ravel()
    return np.unique(np.concatenate(dask.compute(*map(dask.delayed(find_classes), blocks))))


def build_lazy_rows(
    X: Any, schema: Schema, y: Any, weight: Any, targets: TargetEncoder | None, seed: int
) -> BlockCollection:
    arrays = to_aligned_arrays(X, schema, y=y, sample_weight=weight)
    sizes, computed = arrays[0].chunks[0], iter(dask_graphs.to_blocks([a for a in arrays if a is not None]))
    blocks = [[None] * len(sizes) if array is None else next(computed) for array in arrays]

    def iter_partitions() -> Iterator[Partition]:
        make, start = dask.delayed(partial(_build_block, schema, targets, seed), pure=False), 0
        for size, *own in zip(sizes, *blocks, strict=True):
            yield Partition(make(start, size, *own), size)
            start += size

    return BlockCollection(schema, tuple(iter_partitions()), "dask")


def validate_block_features(X: Any, schema: Schema) -> Matrix:
    """One block of a lazy array, checked as an array in memory would be."""
    X = sparse.csr_array(X.tocsr()) if hasattr(X, "tocsr") else np.asarray(X)  # a csr_matrix has another `*`
    if X.dtype.kind not in "biuf":
        return to_finite_floats(X, "X")
    X = X.astype(np.result_type(X.dtype, np.float32), copy=False)
    return X if schema.source_columns else require_finite(X, "X")


def _build_block(
    schema: Schema, targets: TargetEncoder | None, seed: int, start: int, size: int, X: Any, y: Any, weight: Any
) -> Block:
    for values in (X, y, weight):
        _require_row_count(size if values is None else values.shape[0], size)
    row = np.arange(start, start + size)
    weight = None if weight is None else to_weights(weight, size)
    return Block(
        validate_block_features(X, schema),
        targets(y) if targets else None,
        weight,
        hash_to_uniform(row, (seed, 6)),
        row,
    )


def map_rows(X: Any, schema: Schema, function: Callable[[Matrix], Array], like: Array) -> Any:
    """A blockwise Dask operation whose blocks have the columns and type of `like`."""
    shape = {"drop_axis": 1} if like.ndim == 1 else {"chunks": (X.chunks[0], like.shape[1:])}
    step = dask.delayed(
        partial(_apply_to_features, schema, function), pure=False
    )  # it then travels to each worker once
    return da.map_blocks(operator.call, step, X, meta=like[:0], **shape)


def _apply_to_features(schema: Schema, function: Callable[[Matrix], Array], X: Any) -> Array:
    with use_single_threaded_blas():
        return function(validate_block_features(X, schema))
