"""Strictly increasing maps that compress the outliers and heavy tails of selected columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bochner.backends.cpu.compiling import compile_jit
from bochner.types import Array

_MAX_RATIO = 1e300  # keeps the logarithm of a quotient finite


class TailMap(NamedTuple):
    """u = asinh((x − pivot) / width), or u = x if `width` is 0.

    A value of u at a distance d outside [low, high] then moves to the distance unit · log1p(log1p(d / unit)).
    """

    pivot: float = 0.0
    scale: float = 0.0
    low: float = -np.inf
    high: float = np.inf
    unit: float = 1.0

    def apply(self, values: Array) -> Array:
        result = np.array(values, np.float64).reshape(-1, 1)
        _compress_columns(result, np.zeros(1, np.intp), np.zeros(1), np.zeros(1), np.array([self], np.float64))
        return result.reshape(np.shape(values))

    def invert(self, values: Array) -> Array:
        """Results beyond the range of float64 saturate."""
        inner, max_exponent = np.clip(values, self.low, self.high), np.log(_MAX_RATIO)
        exponent = np.expm1(np.minimum(np.abs(values - inner) / self.unit, np.log(max_exponent)))
        with np.errstate(over="ignore"):
            values = inner + np.sign(values - inner) * self.unit * np.expm1(exponent)
            return np.nan_to_num(self.pivot + self.scale * np.sinh(values) if self.scale else values, nan=np.nan)


@dataclass(frozen=True)
class TailTransform:
    """A `TailMap` for each of some encoded columns."""

    columns: Array  # in increasing order
    parameters: Array  # (columns, fields of TailMap)

    @classmethod
    def from_maps(cls, maps: Mapping[int, TailMap]) -> Self:
        columns = sorted(maps)
        return cls(np.array(columns, np.intp), np.array([maps[column] for column in columns], np.float64))

    def apply(self, X: Array) -> Array:
        """A float64 copy of the rows X, with `columns` transformed."""
        zeros = np.zeros(len(self.columns))
        return ColumnCompressor(self.columns, zeros, zeros, self.parameters).compress_dense(X)

    def create_compressor(self, sources: Array, offsets: Array) -> "ColumnCompressor":
        """For blocks that hold `columns` at the indices `sources`, less `offsets`."""
        origins = np.zeros((1, len(sources)))
        _compress_columns(origins, np.arange(len(sources)), offsets, np.zeros(len(sources)), self.parameters)
        return ColumnCompressor(sources, offsets, origins[0], self.parameters)

    def invert(self, X: Array) -> Array:
        X = X.astype(np.float64)
        for column, parameters in zip(self.columns, self.parameters, strict=True):
            X[:, column] = TailMap(*parameters).invert(X[:, column])
        return X


@dataclass(frozen=True)
class ColumnCompressor:
    """Replaces each x in `columns` with map(x + offset) − origin. With origin = map(offset), zeros stay zeros."""

    columns: Array
    offsets: Array
    origins: Array
    parameters: Array

    def compress_dense(self, X: Array) -> Array:
        X = np.array(X, np.float64, order="C")
        _compress_columns(X, self.columns, self.offsets, self.origins, self.parameters)
        return X

    def compress_entries(self, values: Array, columns: Array) -> Array:
        """For the `data` and `indices` of a CSR matrix. `self.columns` must be in increasing order."""
        values, slots = (
            values.astype(np.float64),
            np.searchsorted(self.columns, columns).clip(max=len(self.columns) - 1),
        )
        selected = np.flatnonzero(self.columns[slots] == columns)
        slots = slots[selected]
        _compress_columns(values[None], selected, self.offsets[slots], self.origins[slots], self.parameters[slots])
        return values


@compile_jit
def _compress_columns(X: Array, columns: Array, offsets: Array, origins: Array, parameters: Array) -> None:
    for i in range(len(X)):
        for k in range(len(columns)):
            value = X[i, columns[k]] + offsets[k]
            if np.isnan(value):
                continue
            pivot, width, low, high, unit = parameters[k]
            if width > 0:
                value = np.arcsinh(min(max((value - pivot) / width, -_MAX_RATIO), _MAX_RATIO))
            if value > high:
                value = high + unit * np.log1p(np.log1p(min((value - high) / unit, _MAX_RATIO)))
            elif value < low:
                value = low - unit * np.log1p(np.log1p(min((low - value) / unit, _MAX_RATIO)))
            X[i, columns[k]] = value - origins[k]
