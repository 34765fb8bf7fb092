"""Weighted per-column statistics that skip missing values and merge exactly."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from bochner.types import Array, Matrix, to_dense

MIN_MAGNITUDE = 1e-140
TILE_CELLS = 1 << 16


@dataclass(frozen=True)
class ColumnStats:
    weight: Array  # of the rows where the column is present
    mean: Array
    m2: Array  # weighted sum of squared deviations from the mean
    is_integer: Array  # whether every value is a whole number
    missing_count: Array
    category_weights: dict[int, Array]  # for each category column, the weight of each code

    @property
    def std(self) -> Array:
        return np.sqrt(_compute_ratio_or_zero(self.m2, self.weight))

    @property
    def has_underflow(self) -> Array:
        """For each column, whether its values are so small that `squares` has lost them."""
        return ~self.is_integer & (np.hypot(self.mean, self.std) < MIN_MAGNITUDE)

    @classmethod
    def from_matrix(
        cls, X: Matrix, weight: Array | None, categories: Mapping[int, int], tile_cells: int = TILE_CELLS
    ) -> "ColumnStats":
        """`categories` maps each category column to its number of codes. Weights count by magnitude."""
        weight = np.ones(X.shape[0]) if weight is None else np.abs(weight, dtype=np.float64)
        if isinstance(X, np.ndarray):
            rows = max(64, tile_cells // max(1, X.shape[1]))
            starts = range(0, max(1, len(X)), rows)
            stats = reduce(cls.merge, (_compute_tile_stats(X[i : i + rows], weight[i : i + rows]) for i in starts))
        else:
            stats = _compute_sparse_stats(X, weight)
        for column, size in categories.items():
            codes = to_dense(X[:, column : column + 1])[:, 0]
            stats.category_weights[column] = np.bincount(codes[codes >= 0].astype(np.intp), weight[codes >= 0], size)
        return stats

    def merge(self, other: "ColumnStats") -> "ColumnStats":
        """Chan's pairwise update, which does not cancel when the mean is large."""
        weight, mean_delta = self.weight + other.weight, other.mean - self.mean
        share = _compute_ratio_or_zero(other.weight, weight)
        return ColumnStats(
            weight,
            self.mean + mean_delta * share,
            self.m2 + other.m2 + mean_delta**2 * self.weight * share,
            self.is_integer & other.is_integer,
            self.missing_count + other.missing_count,
            {
                column: _add_padded(counts, other.category_weights[column])
                for column, counts in self.category_weights.items()
            },
        )

    def select(self, columns: list[int]) -> "ColumnStats":
        vectors = (self.weight, self.mean, self.m2, self.is_integer, self.missing_count)
        weight, mean, squares, whole, missing = (vector[columns] for vector in vectors)
        counts = {new: self.category_weights[old] for new, old in enumerate(columns) if old in self.category_weights}
        return ColumnStats(weight, mean, squares, whole, missing, counts)


def _compute_tile_stats(X: Array, weight: Array) -> ColumnStats:
    values, present, missing = X.astype(np.float64), np.full(X.shape[1], weight.sum()), np.zeros(X.shape[1], np.int64)
    absent = None
    if np.isnan(sums := np.dot(weight, values)).any() or not weight.all():  # BLAS may pass over a row without weight
        values[absent := np.isnan(values)] = 0
        sums, present, missing = weight @ values, weight @ ~absent, absent.sum(axis=0)
    if (whole := (np.rint(values[:4]) == values[:4]).all(axis=0)).any():
        whole = (np.rint(values) == values).all(axis=0)
    values -= (mean := _compute_ratio_or_zero(sums, present))
    if absent is not None:
        values[absent] = 0
    # Unlike `@`, np.dot releases the GIL for a short result.
    return ColumnStats(present, mean, np.dot(weight, np.square(values, out=values)), whole, missing, {})


def _compute_sparse_stats(X: Matrix, weight: Array) -> ColumnStats:
    if not X.has_canonical_format:
        (X := X.copy()).sum_duplicates()
    width, values, columns = X.shape[1], X.data.astype(np.float64), X.indices.astype(np.intp)
    weights, is_missing = np.repeat(weight, np.diff(X.indptr)), np.isnan(values)
    # A column that is stored in every row must get no zeros from rounding.
    is_full = np.bincount(columns, minlength=width) == X.shape[0]
    zero_weight = np.where(is_full, 0, np.maximum(weight.sum() - np.bincount(columns, weights, width), 0))
    values[is_missing], weights[is_missing] = 0, 0
    present = zero_weight + np.bincount(columns, weights, width)
    mean = _compute_ratio_or_zero(np.bincount(columns, weights * values, width), present)
    squares = np.bincount(columns, weights * (values - mean[columns]) ** 2, width) + zero_weight * mean**2
    whole = np.bincount(columns[values != np.rint(values)], minlength=width) == 0
    return ColumnStats(present, mean, squares, whole, np.bincount(columns[is_missing], minlength=width), {})


def _compute_ratio_or_zero(top: Array, bottom: Array) -> Array:
    return np.divide(top, bottom, out=np.zeros(len(top)), where=bottom > 0)


def _add_padded(a: Array, b: Array) -> Array:
    """Appended rows may bring new categories, so the lengths can differ."""
    total = np.zeros(max(len(a), len(b)))
    total[: len(a)] = a
    total[: len(b)] += b
    return total
