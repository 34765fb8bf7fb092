"""Applies a function of encoded rows to any supported input: at once in memory, and otherwise lazily."""

from collections.abc import Callable
from functools import partial
from math import ceil
from typing import Any

import numpy as np

from bochner.data.blocks import compute_rows_per_block
from bochner.data.schema import Schema
from bochner.engine.executors import get_local_executor
from bochner.errors import BochnerError
from bochner.inputs.conversion import NATIVE_MATRIX_TYPES, prepare_features
from bochner.inputs.memory import check_stored_columns, normalize_inputs
from bochner.preprocessing.encoder import Encoder
from bochner.preprocessing.table import AnyPreprocessor, TableEncoder
from bochner.store.dataset import Dataset, Split
from bochner.types import Array, Features, Matrix, Result, is_lazy

BatchFunction = Callable[[Matrix], Any]  # gives an array, or named columns
_PARALLEL_MIN_FLOPS, _SLICE_FLOPS, _MIN_SLICE_ROWS = 1e8, 1.5e8, 512
_MAX_SLICE_FLOPS = 1e10


def bind_encoder(preprocessor: AnyPreprocessor, schema: Schema, function: BatchFunction, dtype: Any) -> BatchFunction:
    """`function` of encoded features, as a function of the raw features in blocks of `schema`."""
    return partial(_encode_and_apply, preprocessor.build_encoder(schema, dtype), function)


def map_features(
    X: Features,
    function: BatchFunction,
    preprocessor: AnyPreprocessor,
    dtype: Any,
    flops_per_row: float,
    model_name: str,
    categorical_features: Any = None,
) -> Result:
    """With None for `dtype`, rows are encoded in the precision of X."""
    if isinstance(X, Dataset):
        raise BochnerError("Give one of the dataset's splits: .train, .test or .all.")
    if isinstance(X, Split):
        check_stored_columns(X.rows, preprocessor.schema)
        apply = bind_encoder(preprocessor, X.dataset.schema, function, dtype := dtype or np.float32)
        like = function(np.zeros((1, preprocessor.column_count), dtype))
        return X.rows.map_to_dask_array(lambda block: apply(block.X), like.shape[1:], like.dtype)
    X = X if type(X) in NATIVE_MATRIX_TYPES else normalize_inputs(X, is_ordered=True)[0]
    X, schema = prepare_features(X, preprocessor, model_name, categorical_features)
    if type(X) not in NATIVE_MATRIX_TYPES and is_lazy(X):
        from bochner.inputs.lazy import map_rows, to_lazy_features

        X = to_lazy_features(X, schema)
        apply = bind_encoder(preprocessor, schema, function, dtype := dtype or np.result_type(X.dtype, np.float32))
        return map_rows(X, schema, apply, function(np.zeros((1, preprocessor.column_count), dtype)))
    apply = bind_encoder(preprocessor, schema, function, dtype or np.result_type(X.dtype, np.float32))
    return apply(X) if X.shape[0] * flops_per_row < _PARALLEL_MIN_FLOPS else apply_on_threads(apply, X, flops_per_row)


def _encode_and_apply(encode: Encoder | TableEncoder, function: BatchFunction, X: Matrix) -> Any:
    """Categories can widen rows many times over, so a large block is encoded in parts."""
    step = compute_rows_per_block(encode.count_row_cells(X) if isinstance(encode, Encoder) else encode.column_count)
    if X.shape[0] <= step:
        return function(encode(X))
    parts: list[Any] = [function(encode(X[start : start + step])) for start in range(0, X.shape[0], step)]
    if isinstance(parts[0], dict):
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return np.concatenate(parts)


def apply_on_threads(apply: BatchFunction, X: Matrix, flops_per_row: float) -> Array:
    """Rows in memory are mapped where they are: sending them to a cluster would take longer."""
    step, like = (
        max(min(_MIN_SLICE_ROWS, ceil(_MAX_SLICE_FLOPS / flops_per_row)), int(_SLICE_FLOPS / flops_per_row)),
        apply(X[:1]),
    )
    out = np.empty((X.shape[0], *like.shape[1:]), like.dtype)

    def fill_slice(start: int) -> None:
        out[start : start + step] = apply(X[start : start + step])

    get_local_executor().run_for_each(fill_slice, range(0, len(out), step))
    return out
