"""Lookups in embedding tables, their gradients and sparse updates, and dropout."""

from typing import Any

import numpy as np

from bochner.backends.cpu.compiling import compile_jit
from bochner.types import Array


@compile_jit(inline="always")
def _hash_to_uniform(seed: int, index: int) -> Any:
    """Two rounds of multiplying and shifting in 32 bits, which the compiler vectorizes."""
    bits = np.uint32(np.uint32(np.uint32(index) + np.uint32(seed)) * np.uint32(0x9E3779B1))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(15))) * np.uint32(0x85EBCA77))
    return np.float32(np.int32(np.uint32(bits ^ (bits >> np.uint32(13))) >> np.uint32(8))) * np.float32(2.0**-24)


@compile_jit
def apply_dropout(values: Array, probability: float, seed: int) -> None:
    threshold, factor = np.float32(probability), values.dtype.type(1 / (1 - probability))
    for i in range(len(values)):
        values[i] = values[i] * factor if _hash_to_uniform(seed, i) >= threshold else 0


@compile_jit
def interpolate_rows(table: Array, starts: Array, positions: Array, out: Array) -> None:
    width = table.shape[1]
    for k in range(len(starts)):
        for i in range(positions.shape[1]):
            lower = int(positions[k, i])
            row, fraction = starts[k] + lower, positions[k, i] - table.dtype.type(lower)
            upper = row + (fraction > 0)
            for e in range(width):
                out[k * width + e, i] = table[row, e] + fraction * (table[upper, e] - table[row, e])


@compile_jit
def add_row_gradients(upstream: Array, starts: Array, positions: Array, gradient: Array) -> None:
    width = gradient.shape[1]
    for k in range(len(starts)):
        for i in range(positions.shape[1]):
            lower = int(positions[k, i])
            row, fraction = starts[k] + lower, positions[k, i] - gradient.dtype.type(lower)
            upper = row + (fraction > 0)
            for e in range(width):
                share = fraction * upstream[k * width + e, i]
                gradient[row, e] += upstream[k * width + e, i] - share
                gradient[upper, e] += share


@compile_jit
def update_used_rows(
    table: Array, gradient: Array, square: Array, starts: Array, codes: Array, floors: Array, rate: float
) -> None:
    for k in range(len(starts)):
        for i in range(codes.shape[1]):
            row, total = starts[k] + int(codes[k, i]), 0.0
            for e in range(table.shape[1]):
                total += gradient[row, e] ** 2
            if total > 0:  # a row that several examples share is updated once
                square[row] += 0.01 * (total / table.shape[1] - square[row])
                step = rate / np.sqrt(square[row] + floors[k])
                for e in range(table.shape[1]):
                    table[row, e] -= step * gradient[row, e]
                    gradient[row, e] = 0
