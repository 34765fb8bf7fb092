"""The location, scale and fill value of each numeric column, robust to outliers and heavy tails."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from bochner.backends.cpu.csr import SPARSE_COLUMN_THRESHOLD
from bochner.data.blocks import Block, DatasetStatistics, to_csr
from bochner.data.collection import BlockCollection
from bochner.data.schema import Schema
from bochner.preprocessing.tail_selection import (
    Distribution,
    HeavyTailedColumn,
    find_light_tailed_columns,
    select_maps_by_target_fit,
    select_tail_map,
)
from bochner.preprocessing.tails import TailMap
from bochner.preprocessing.training_data import get_sample_weight
from bochner.types import Array, Matrix

_SAMPLE_CELLS, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 1 << 21, 512, 16_384
_MIN_STANDARDIZED_DENSITY = 0.2  # a sparser column is scaled as if it had this density
_MIN_WIDE_ENTRIES = 32  # nonzero sampled values for a column of a wide table to be analysed


@dataclass(frozen=True)
class ColumnScaling:
    """The arrays have an entry for each feature. `mean` and `deviation` describe the results of its map, if any."""

    fill_values: Array
    mean: Array
    deviation: Array
    tail_maps: dict[int, TailMap] = field(default_factory=dict)
    sparse_factors: Array | float = 1.0  # multiply `deviation` to give the scale of a fractional column

    @classmethod
    def from_moments(cls, schema: Schema, summary: DatasetStatistics) -> Self:
        mean = summary.features.mean + np.array([column.offset for column in schema.features])
        return cls(mean.copy(), mean, summary.features.std)

    @classmethod
    def from_rows(cls, rows: BlockCollection, summary: DatasetStatistics, *, scale: bool) -> Self:
        """Columns that standardisation suits keep their moments. Without `scale`, only fill values are robust."""
        schema, stats, scaling = rows.schema, summary.features, cls.from_moments(rows.schema, summary)
        is_candidate = np.where(stats.is_integer, stats.std > 1, True) & (scale | (stats.missing_count > 0))
        is_candidate[list(schema.category_sizes)] = False
        if not is_candidate.any():
            return scaling

        row_count = int(np.clip(_SAMPLE_CELLS // len(schema.features), _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS))
        sample = rows.sample(row_count, 0)
        weights = np.abs(get_sample_weight(sample))
        sample, weights = sample[np.flatnonzero(weights)], weights[weights > 0]
        if isinstance(sample.X, np.ndarray):
            is_candidate &= ~find_light_tailed_columns(sample.X, weights, stats.mean, stats.std)
        tailed, has_underflow = {}, stats.has_underflow
        for j, values in _iterate_columns(sample.X, is_candidate):
            values = values + schema.features[j].offset
            distribution = Distribution.from_sample(values, weights)
            if has_underflow[j] and len(distribution):
                scaling.deviation[j] = distribution.std
            if tail_map := select_tail_map(distribution, scaling.deviation[j], min_scale=float(stats.is_integer[j])):
                tailed[j] = HeavyTailedColumn(values, distribution, scaling.deviation[j], tail_map)
                scaling.fill_values[j] = distribution.find_inliers().median

        for j, tail_map in _select_maps(tailed, sample, summary, weights).items() if scale else ():
            results = tailed[j].distribution.transform(tail_map)
            scaling.tail_maps[j], scaling.mean[j], scaling.deviation[j] = tail_map, results.mean, results.std
        return scaling

    def with_sparse_factors(self, rows: BlockCollection, summary: DatasetStatistics) -> Self:
        """Scale a rarely nonzero column by the size of its entries, which its deviation would inflate."""
        if (stats := summary.features).is_integer.all():
            return self
        nonzero_weights = rows.map_reduce(_sum_nonzero_weights, operator.add, title="Measuring columns")
        densities = np.divide(nonzero_weights, stats.weight, out=np.ones(len(stats.weight)), where=nonzero_weights > 0)
        return replace(self, sparse_factors=np.sqrt(np.maximum(_MIN_STANDARDIZED_DENSITY / densities, 1)))


def _sum_nonzero_weights(block: Block) -> Array:
    X, weights = to_csr(block.X), np.abs(get_sample_weight(block))
    return np.bincount(X.indices, np.repeat(weights, np.diff(X.indptr)) * (np.abs(X.data) > 0), X.shape[1])


def _iterate_columns(X: Matrix, is_candidate: Array) -> Iterator[tuple[int, Array]]:
    """The index and the dense float64 values of each candidate column."""
    if X.shape[1] > SPARSE_COLUMN_THRESHOLD:
        is_candidate = is_candidate & ((X != 0).sum(axis=0) >= min(_MIN_WIDE_ENTRIES, X.shape[0] / 4))
    X = X if isinstance(X, np.ndarray) else X.tocsc()
    for j in np.flatnonzero(is_candidate).tolist():
        if isinstance(X, np.ndarray):
            yield j, X[:, j].astype(np.float64)
        else:
            entries = slice(X.indptr[j], X.indptr[j + 1])
            yield j, np.bincount(X.indices[entries], X.data[entries], X.shape[0])


def _select_maps(
    tailed: dict[int, HeavyTailedColumn], sample: Block, summary: DatasetStatistics, weights: Array
) -> dict[int, TailMap]:
    if not tailed or sample.y is None or sample.y.ndim == 1 or summary.target is None:  # no regression targets
        return {j: column.tail_map for j, column in tailed.items()}
    deviation = summary.target.std
    return select_maps_by_target_fit(
        tailed, (sample.y - summary.target.mean) / np.where(deviation > 0, deviation, 1), weights
    )
