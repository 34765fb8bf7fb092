"""Quantile knots of numeric columns, and each value's position among them."""

import numpy as np

from bochner.backends.cpu.compiling import compile_jit
from bochner.types import Array


def select_knots(values: Array, count: int) -> Array:
    """`count` increasing values, padded with infinity. A value that many rows share takes only one knot."""
    distinct, frequencies = np.unique(values, return_counts=True)
    if len(distinct) > count:
        cumulative = np.cumsum(np.minimum(frequencies, len(values) / count))
        levels = np.linspace(cumulative[0], cumulative[-1], count)
        distinct = distinct[np.unique(np.searchsorted(cumulative, levels).clip(max=len(distinct) - 1))]
    return np.pad(distinct.astype(np.float64), (0, count - len(distinct)), constant_values=np.inf)


@compile_jit
def locate_in_knots(X: Array, columns: Array, knots: Array, first_output: int) -> None:
    """Write the fractional knot index of each of `columns` into X, from the column `first_output` on."""
    for k, j in enumerate(columns):
        own, count = knots[k], 0
        while count < len(own) and own[count] < np.inf:
            count += 1
        for i in range(len(X)):
            value, low, size = min(max(X[i, j], own[0]), own[count - 1]), 0, count - 1
            while size > 1:  # a branch-free binary search
                half = size // 2
                low += half * (own[low + half] <= value)
                size -= half
            X[i, first_output + k] = low + (value - own[low]) / (own[low + 1] - own[low])
