"""Applies a fitted preprocessor to blocks of rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from bochner.backends.cpu.compiling import compile_jit
from bochner.backends.cpu.csr import MAX_SPARSE_DENSITY, is_sparse, to_csr_if_sparse
from bochner.data.blocks import count_row_cells
from bochner.errors import BochnerError
from bochner.preprocessing.tails import ColumnCompressor
from bochner.types import Array, Matrix, is_sparse_matrix, to_dense

OverflowPolicy = Literal["ignore", "clip", "raise"]  # the treatment of an encoded value beyond `MAX_MAGNITUDES`
MAX_MAGNITUDES = {np.dtype(np.float32): 1e16, np.dtype(np.float64): 1e100}  # sums of squares stay finite


@dataclass(frozen=True)
class Encoder:
    column_count: int
    dtype: np.dtype[Any]
    input_columns: Array
    output_columns: Array
    center: Array
    inverse_scale: Array
    fill_values: Array
    one_hot_columns: list[tuple[int, Array]]  # for each category column, the encoded column of each code
    compressor: ColumnCompressor | None
    indicator_sources: Array
    overflow: OverflowPolicy
    is_plain: bool = False  # whether rows hold value columns, which indicators may follow

    def __call__(self, X: Matrix) -> Matrix:
        """The encoded rows: sparse if they are wide and nearly all zeros."""
        if not (self.preserves_sparsity and X.shape[1] == self._value_column_count and is_sparse(X)):
            return to_csr_if_sparse(self.encode_dense(X))
        X = to_csr_if_sparse(X)
        if not X.has_canonical_format:
            (X := X.copy()).sum_duplicates()
        values = self.compressor.compress_entries(X.data, X.indices) if self.compressor else X.data
        size = X.nnz + len(self._centered_columns) * X.shape[0]
        out = np.empty(size, self.dtype), np.empty(size, X.indices.dtype), np.zeros_like(X.indptr)
        arguments = self._centered_columns, self.center, self.inverse_scale, self.fill_values, self._max_magnitude
        self._check_overflow(_standardize_sparse(values, X.indices, X.indptr, *arguments, *out))
        encoded = type(X)(out, X.shape)
        return self._append_sparse_indicators(encoded, X) if len(self.indicator_sources) else encoded

    def count_row_cells(self, X: Matrix) -> int:
        """The width by which the memory of the encoded rows is estimated."""
        if is_sparse_matrix(X) and self.preserves_sparsity and X.shape[1] == self._value_column_count:
            return count_row_cells(X) + 2 * len(self._centered_columns)
        return self.column_count

    def _append_sparse_indicators(self, encoded: Matrix, X: Matrix) -> Matrix:
        from scipy import sparse

        indicators = X[:, self.indicator_sources]
        indicators.data = np.isnan(indicators.data).astype(self.dtype)
        indicators.eliminate_zeros()
        return sparse.hstack([encoded, indicators], format="csr")

    @cached_property
    def _value_column_count(self) -> int:
        return self.column_count - len(self.indicator_sources)

    @cached_property
    def _max_magnitude(self) -> float:
        return np.inf if self.overflow == "ignore" else MAX_MAGNITUDES[self.dtype]

    @cached_property
    def _centered_columns(self) -> Array:
        return np.flatnonzero(self.center)

    @cached_property
    def preserves_sparsity(self) -> bool:
        """Whether each column stays in its place, and few are centred."""
        in_place = np.array_equal(self.input_columns, np.arange(self._value_column_count))
        return in_place and len(self._centered_columns) < MAX_SPARSE_DENSITY * self.column_count

    def _check_overflow(self, was_clipped: bool) -> None:
        if was_clipped and self.overflow == "raise":
            raise BochnerError(
                f"A feature exceeds {self._max_magnitude:g} in magnitude, so its square may overflow {self.dtype}. "
                "Fit with scale=True, or remove the value."
            )

    def encode_dense(self, X: Matrix) -> Array:
        X = to_dense(X)
        out = (np.zeros if self.one_hot_columns else np.empty)((len(X), self.column_count), self.dtype)
        values = self.compressor.compress_dense(X) if self.compressor else X
        arguments = (
            self.input_columns,
            self.output_columns,
            self.center,
            self.inverse_scale,
            self.fill_values,
            self._max_magnitude,
        )
        self._check_overflow(_standardize_dense(values, *arguments, out))
        for j, columns in self.one_hot_columns:
            hot = columns[np.nan_to_num(X[:, j], nan=-2).astype(np.intp)]
            rows = np.flatnonzero(hot >= 0)
            out[rows, hot[rows]] = 1
        if self.is_plain and X.shape[1] > self._value_column_count:
            indicators = _require_binary(X[:, self._value_column_count :], self._value_column_count)
            out[:, self._value_column_count :] = indicators[:, : len(self.indicator_sources)]
        elif len(self.indicator_sources):
            out[:, self._value_column_count :] = np.isnan(X.take(self.indicator_sources, axis=1))
        return out


def _require_binary(indicators: Array, value_width: int) -> Array:
    if (indicators != (indicators == 1)).any():
        raise BochnerError(
            f"X has {value_width + indicators.shape[1]} features, but the model takes {value_width}. "
            "Only missing-value indicators (0 or 1) may follow them, as in a store's .X."
        )
    return indicators


@compile_jit
def _standardize_dense(
    X: Array, sources: Array, targets: Array, centre: Array, factor: Array, fill: Array, limit: float, out: Array
) -> bool:
    """Return whether any result was clipped to ±`limit`."""
    was_clipped = False
    # Without the indirection the loop vectorises.
    if len(targets) and targets[-1] == len(targets) - 1 and (sources == targets).all():
        for i in range(len(X)):
            for j in range(len(sources)):
                value, fill_value = (X[i, j] - centre[j]) * factor[j], fill[j]
                value = fill_value if np.isnan(value) else value
                out[i, j] = min(max(value, -limit), limit)
                was_clipped |= abs(value) > limit
    else:
        for i in range(len(X)):
            for j in range(len(sources)):
                value = (X[i, sources[j]] - centre[j]) * factor[j]
                value = fill[j] if np.isnan(value) else value
                out[i, targets[j]] = min(max(value, -limit), limit)
                was_clipped |= abs(value) > limit
    return was_clipped


@compile_jit
def _standardize_sparse(
    values: Array,
    columns: Array,
    starts: Array,
    shifted: Array,
    centre: Array,
    factor: Array,
    fill: Array,
    limit: float,
    out_values: Array,
    out_columns: Array,
    out_starts: Array,
) -> bool:
    """Each row's own entries are merged, in order, with the `shifted` columns, whose zeros become entries too."""
    offset, was_clipped = 0, False
    for i in range(len(starts) - 1):
        own, other = starts[i], 0
        while own < starts[i + 1] or other < len(shifted):
            j = columns[own] if own < starts[i + 1] else len(centre)
            if other < len(shifted) and shifted[other] <= j:
                j, other = shifted[other], other + 1
            value = 0.0
            if own < starts[i + 1] and columns[own] == j:
                value, own = values[own], own + 1
            result = fill[j] if np.isnan(value) else (value - centre[j]) * factor[j]
            out_values[offset], out_columns[offset] = min(max(result, -limit), limit), j
            was_clipped |= abs(result) > limit
            offset += 1
        out_starts[i + 1] = offset
    return was_clipped
