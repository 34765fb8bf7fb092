"""Vectorised 64-bit hashes of rows. They depend on the values only, not on dtype, sparsity, weights or ids."""

from collections.abc import Iterable

import numpy as np

from bochner.data.blocks import Block
from bochner.data.hashing import hash_splitmix64
from bochner.types import Array, Matrix

_TILE_CELLS, _COARSE_TILE_CELLS = 1 << 15, 1 << 18
FINGERPRINT_DTYPE = np.dtype(
    [
        ("hash", "<u8"),  # of the features and the target
        ("left", "<u8"),  # of the first half of the features
        ("right", "<u8"),  # of the second half
        ("target", "<u8"),  # of the numeric targets; 0 for classes
        ("count", "<i8"),  # the rows that this record stands for
        ("fixed_count", "<i8"),  # those among them whose side of the split is already decided
        ("stratum", "<i4"),  # the class code, or 0
        ("is_integral", "?"),  # whether no feature has a fractional part
    ],
    align=True,
)


def compute_fingerprints(block: Block) -> Array:
    """Return one FINGERPRINT record for each row."""
    records, width = np.zeros(len(block), FINGERPRINT_DTYPE), block.X.shape[1]
    records["left"], records["right"] = _hash_column_halves(block.X, 0).T
    records["is_integral"], records["count"] = _find_integral_rows(block.X), 1
    if block.y is not None and block.y.ndim == 1:
        records["stratum"] = block.y
    elif block.y is not None:
        records["target"] = _hash_column_halves(block.y, width).sum(axis=1)
    features = hash_splitmix64(records["left"] + records["right"])
    records["hash"] = hash_splitmix64(features + records["target"] + records["stratum"].astype(np.uint64))
    return records


def compute_coarse_hashes(X: Matrix, y: Array | None, ignored_columns: Iterable[int] = ()) -> Array:
    """Return hashes of the float32 magnitudes in each row: cheap, equal for equal rows, and rarely equal otherwise."""
    multipliers, hashes = _get_multipliers(0, X.shape[1]), np.empty(X.shape[0], np.uint64)
    multipliers[list(ignored_columns)] = 0
    if isinstance(X, np.ndarray):
        step = max(256, _COARSE_TILE_CELLS // max(1, X.shape[1]))
        for start in range(0, len(X), step):
            magnitudes, out = _encode_magnitudes(X[start : start + step]), hashes[start : start + step]
            if np.isfortran(magnitudes):  # np.einsum is as fast, but holds the GIL
                (magnitudes * multipliers).sum(axis=1, out=out)
            else:
                np.dot(magnitudes, multipliers, out=out)
    else:
        hashes = _sum_sparse_rows(_encode_magnitudes(X.data) * multipliers[X.indices], X.indptr)
    if y is not None and y.ndim == 2:
        hashes += _encode_bits(y) @ _get_multipliers(X.shape[1], y.shape[1])
    return hashes * np.uint64(0x9E3779B97F4A7C15)


def _encode_magnitudes(values: Array) -> Array:
    """Zero and NaN occur with either sign."""
    return values.astype(np.float32, copy=False).view(np.uint32) & np.uint32(0x7FFFFFFF)


def has_adjacent_duplicates(sorted_hashes: Array) -> bool:
    return bool((sorted_hashes[1:] == sorted_hashes[:-1]).any())


def _get_multipliers(first_column: int, count: int) -> Array:
    return hash_splitmix64(np.arange(first_column + 1, first_column + count + 1, dtype=np.uint64)) | np.uint64(1)


def _encode_bits(values: Array) -> Array:
    """Map equal values to equal integers, and zero to zero. The high bits are folded down to survive a product."""
    canonical = np.add(values, 0.0, dtype=np.float64)
    np.copyto(canonical, np.nan, where=np.isnan(canonical))
    bits = canonical.view(np.uint64)
    bits ^= bits >> np.uint64(32)
    bits ^= bits >> np.uint64(24)
    return bits


def _hash_column_halves(X: Matrix, first_column: int) -> Array:
    """Return a hash of each half of the columns, with shape (rows, 2)."""
    width = X.shape[1]
    multipliers, middle = _get_multipliers(first_column, width), (width + 1) // 2
    hashes = np.empty((X.shape[0], 2), np.uint64)
    if not isinstance(X, np.ndarray):
        terms = _encode_bits(X.data) * multipliers[X.indices]
        for half, selected in enumerate([X.indices < middle, X.indices >= middle]):
            hashes[:, half] = _sum_sparse_rows(terms * selected, X.indptr)
        return hashes
    step = max(16, _TILE_CELLS // max(1, width))
    for start in range(0, len(X), step):
        bits = _encode_bits(X[start : start + step])
        for half, columns in enumerate([slice(middle), slice(middle, None)]):
            hashes[start : start + step, half] = np.einsum("ij,j->i", bits[:, columns], multipliers[columns])
    return hashes


def _sum_sparse_rows(terms: Array, indptr: Array) -> Array:
    return np.diff(np.append(np.uint64(0), np.cumsum(terms, dtype=np.uint64))[indptr])


def _find_integral_rows(X: Matrix) -> Array:
    if isinstance(X, np.ndarray):
        return ~(np.floor(X) < X).any(axis=1)
    return _sum_sparse_rows(np.floor(X.data) < X.data, X.indptr) == 0
