"""Products with only a few outputs. BLAS spends these packing the large factor; plain loops read it once."""

import numpy as np

from bochner.backends.cpu.compiling import REASSOCIATION_FLAGS, compile_jit
from bochner.types import Array

MAX_SKINNY_OUTPUTS = 12  # outputs; with more, BLAS is faster
_MAX_SKINNY_DIMENSION, _STRIP_ROWS = 31, 24


@compile_jit
def add_in_place(total: Array, part: Array) -> None:
    """`total += part` would take Numba seconds to compile."""
    for i in range(len(total)):
        for j in range(total.shape[1]):
            total[i, j] += part[i, j]


# These two are inlined into compiled callers. Linked copies are optimised afresh, round differently, and would
# make results depend on which copy a process happened to load first.
@compile_jit(inline="always")
def add_scores(weights: Array, tile: Array, out: Array) -> None:
    """out (outputs, rows) += weights (outputs, features) @ tile (features, rows)."""
    if len(weights) > MAX_SKINNY_OUTPUTS:
        add_in_place(out, np.dot(np.ascontiguousarray(weights), tile))
        return
    for four in range(len(tile) // 4):
        j = 4 * four
        for q in range(len(weights)):
            a, b, c, d = weights[q, j], weights[q, j + 1], weights[q, j + 2], weights[q, j + 3]
            for i in range(tile.shape[1]):
                out[q, i] += a * tile[j, i] + b * tile[j + 1, i] + (c * tile[j + 2, i] + d * tile[j + 3, i])
    for j in range(len(tile) // 4 * 4, len(tile)):
        for q in range(len(weights)):
            for i in range(tile.shape[1]):
                out[q, i] += weights[q, j] * tile[j, i]


@compile_jit(inline="always", fastmath=REASSOCIATION_FLAGS)
def add_correlations(errors: Array, tile: Array, out: Array) -> None:
    """out (outputs, features) += errors (outputs, rows) @ tileᵀ."""
    if len(errors) > MAX_SKINNY_OUTPUTS:
        add_in_place(out, np.dot(errors, tile.T))
        return
    zero = tile.dtype.type(0)
    for four in range(len(tile) // 4):
        j = 4 * four
        for q in range(len(errors)):
            a = b = c = d = zero
            for i in range(tile.shape[1]):
                a += errors[q, i] * tile[j, i]
                b += errors[q, i] * tile[j + 1, i]
                c += errors[q, i] * tile[j + 2, i]
                d += errors[q, i] * tile[j + 3, i]
            out[q, j] += a
            out[q, j + 1] += b
            out[q, j + 2] += c
            out[q, j + 3] += d
    for j in range(len(tile) // 4 * 4, len(tile)):
        for q in range(len(errors)):
            a = zero
            for i in range(tile.shape[1]):
                a += errors[q, i] * tile[j, i]
            out[q, j] += a


def multiply_skinny(A: Array, B: Array, out: Array | None = None) -> Array:
    """A @ B."""
    if min(B.shape) > _MAX_SKINNY_DIMENSION or not A.flags.c_contiguous:
        return np.matmul(A, B, out=out)
    out = np.empty((len(A), B.shape[1]), A.dtype) if out is None else out
    multiply_contiguous(A, B, out)
    return out


@compile_jit
def multiply_contiguous(A: Array, B: Array, out: Array) -> None:
    """out ← A @ B. For a narrow B, strips of A are small enough for the BLAS kernels that do not pack."""
    step = _STRIP_ROWS if min(len(B), B.shape[1]) <= _MAX_SKINNY_DIMENSION else max(1, len(A))
    for start in range(0, len(A), step):
        np.dot(A[start : start + step], B, out[start : start + step])
