"""Sparse rows and their products. As in a tile, a result has a column for each row."""

import numpy as np

from bochner.backends.cpu.compiling import compile_jit
from bochner.types import Array, Matrix

SPARSE_COLUMN_THRESHOLD, MAX_SPARSE_DENSITY = 256, 0.02
_STRIP_ROWS = 16


def is_sparse(X: Matrix) -> bool:
    """Whether the rows are so wide and so empty that they are faster as a sparse matrix."""
    if X.shape[1] <= SPARSE_COLUMN_THRESHOLD:
        return False
    if isinstance(X, np.ndarray):
        return bool(np.count_nonzero(probe := X[:: 1 + len(X) // 16] != 0) < MAX_SPARSE_DENSITY * probe.size)
    return bool(X.nnz < MAX_SPARSE_DENSITY * X.shape[0] * X.shape[1])


def to_csr_if_sparse(X: Matrix) -> Matrix:
    return from_dense(X) if isinstance(X, np.ndarray) and is_sparse(X) else X


def from_dense(X: Array) -> Matrix:
    """Several times faster than SciPy's constructor."""
    from scipy import sparse

    rows, columns = np.divmod(np.flatnonzero(X != 0), X.shape[1])
    starts = np.searchsorted(rows, np.arange(len(X) + 1))
    return sparse.csr_array((X[rows, columns], columns.astype(np.int32), starts.astype(np.int32)), shape=X.shape)


def multiply_pretransposed(transposed: Array, X: Matrix, out: Array) -> Array:
    """out = A Xᵀ, for an A that is used often enough to be kept as a contiguous Aᵀ."""
    return multiply_windows(transposed.reshape(-1), X.indices * np.int64(len(out)), X.indptr, X.data, out)


def multiply_windows(pool: Array, offsets: Array, starts: Array, values: Array, out: Array) -> Array:
    """out = A Xᵀ for the CSR `starts` and `values` of X. Entry k meets the column `pool[offsets[k]:][:len(out)]`."""
    _multiply_windows(pool, offsets, starts, values.astype(out.dtype, copy=False), out)
    return out


def multiply_affine(W: Array, X: Matrix, out: Array) -> Array:
    """out = W [X 1]ᵀ."""
    _multiply_affine_csr(W, X.indptr, X.indices, X.data.astype(out.dtype, copy=False), out)
    return out


def compute_weight_gradient(upstream: Array, X: Matrix, out: Array) -> Array:
    """out = upstream [X 1]."""
    _compute_weight_gradient_csr(upstream, X.indptr, X.indices, X.data.astype(out.dtype, copy=False), out)
    return out


def add_transposed_product(total: Array, X: Matrix, factor: Array) -> None:
    """total += Xᵀ factor. Only the rows of X's nonempty columns are touched."""
    _add_transposed_product_csr(total, X.indptr, X.indices, X.data.astype(total.dtype, copy=False), factor)


def add_gram(total: Array, X: Matrix) -> None:
    """Add XᵀX to the upper triangle of `total`."""
    (by_column := X.tocsc(copy=True)).sum_duplicates()
    X = by_column.tocsr()  # now in order within each row
    _add_outer_products(total, X.indptr, X.indices, X.data, by_column.indptr, by_column.indices, by_column.data)


@compile_jit
def _add_outer_products(
    total: Array, starts: Array, columns: Array, values: Array, column_starts: Array, rows: Array, factors: Array
) -> None:
    """A row of `total` at a time, so that it stays in cache."""
    ahead = starts[:-1].copy()  # each row's first entry that is not left of the diagonal
    for j in range(len(total)):
        target = total[j]
        for entry in range(column_starts[j], column_starts[j + 1]):
            i = rows[entry]
            for k in range(ahead[i], starts[i + 1]):
                target[columns[k]] += factors[entry] * values[k]
            ahead[i] += 1


@compile_jit
def _add_transposed_product_csr(total: Array, starts: Array, columns: Array, values: Array, factor: Array) -> None:
    for i in range(len(factor)):
        for k in range(starts[i], starts[i + 1]):
            target, source, value = total[columns[k]], factor[i], values[k]
            for j in range(len(target)):
                target[j] += value * source[j]


@compile_jit
def _multiply_windows(pool: Array, offsets: Array, starts: Array, values: Array, out: Array) -> None:
    strip = np.empty((_STRIP_ROWS, len(out)), out.dtype)
    for first in range(0, out.shape[1], _STRIP_ROWS):
        count = min(_STRIP_ROWS, out.shape[1] - first)
        strip.fill(0)
        for i in range(count):
            target, start, stop = strip[i], starts[first + i], starts[first + i + 1]
            for k in range(start, stop - 3, 4):  # four rows of Aᵀ arrive from memory side by side
                a, b, c, d = values[k], values[k + 1], values[k + 2], values[k + 3]
                A, B, C, D = pool[offsets[k] :], pool[offsets[k + 1] :], pool[offsets[k + 2] :], pool[offsets[k + 3] :]
                for j in range(len(target)):
                    target[j] += a * A[j] + b * B[j] + (c * C[j] + d * D[j])
            for k in range(stop - (stop - start) % 4, stop):
                a, A = values[k], pool[offsets[k] :]
                for j in range(len(target)):
                    target[j] += a * A[j]
        for j in range(len(out)):
            for i in range(count):
                out[j, first + i] = strip[i, j]


@compile_jit
def _multiply_affine_csr(W: Array, starts: Array, columns: Array, values: Array, out: Array) -> None:
    for j in range(0, len(W), 2):  # two units share each look-up
        other = min(j + 1, len(W) - 1)
        for i in range(out.shape[1]):
            a, b = W[j, -1], W[other, -1]
            for k in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
                a += W[j, np.uint32(columns[k])] * values[k]
                b += W[other, np.uint32(columns[k])] * values[k]
            out[j, i], out[other, i] = a, b


@compile_jit
def _compute_weight_gradient_csr(upstream: Array, starts: Array, columns: Array, values: Array, out: Array) -> None:
    for j in range(len(out)):
        target, total = out[j], out.dtype.type(0)
        target.fill(0)
        for i in range(upstream.shape[1]):
            factor = upstream[j, i]
            total += factor
            for k in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
                target[np.uint32(columns[k])] += factor * values[k]
        target[-1] = total
