"""Frequencies and mean targets of the values of columns and of their combinations, from mergeable sums by fold.

A training row gets the statistics of other folds only, so neither its own target, nor those of its copies or its group,
reach its inputs. The validation rows are the last fold, and no training row sees their targets.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bochner.serialization.file_format import STATISTIC_HASH_BITS, STATISTIC_LINEAR_RANGE
from bochner.serialization.stored_classes import without_caches
from bochner.types import Array

_FOLD_COUNT = 16  # of the training rows
_PRIOR_ROWS = 2.0  # a mean is shrunk as if so many more rows had the overall mean
_MIN_SCALE = 0.1  # in standard deviations of the target; a weaker statistic is not magnified


@dataclass(frozen=True)
class FoldRule:
    validation_min_key: float = 1.0
    is_temporal: bool = False  # whether a row's statistics come from earlier folds only, instead of from all others

    def assign_folds(self, fold_keys: Array) -> Array:
        limit = min(self.validation_min_key, 1.0)
        folds = np.minimum(fold_keys * np.float64(_FOLD_COUNT / limit), _FOLD_COUNT - 1).astype(np.int64)
        return np.where(fold_keys >= self.validation_min_key, _FOLD_COUNT, folds)


@dataclass(frozen=True)
class ColumnGroups:
    """The columns, and the combinations of columns, that have statistics."""

    multipliers: Array  # (code columns, groups): random odd integers, or 0 where the column is not in the group

    @classmethod
    def from_columns(cls, groups: list[tuple[int, ...]], column_count: int) -> Self:
        draws = np.random.default_rng(0).integers(0, 2**64, column_count, np.uint64) | np.uint64(1)
        return cls(np.column_stack([draws * np.isin(np.arange(column_count), group) for group in groups]))

    def __len__(self) -> int:
        return int(self.multipliers.shape[1])

    def compute_keys(self, codes: Array) -> Array:
        """A column for each group: its index in the high bits, and a hash of its codes in the others."""
        hashes = (codes.view(np.uint64) @ self.multipliers) >> np.uint64(64 - STATISTIC_HASH_BITS)
        return hashes.view(np.int64) + (np.arange(len(self)) << STATISTIC_HASH_BITS)


@dataclass(frozen=True)
class FoldSums:
    """For each combination of a key and a fold: the rows' weight, and their weighted targets."""

    entries: Array
    sums: Array

    @classmethod
    def from_rows(cls, keys: Array, folds: Array, targets: Array, weights: Array) -> Self:
        values = np.column_stack([weights, weights[:, None] * targets])
        return cls._group(_to_entries(keys, folds).ravel(), np.repeat(values, keys.shape[1], axis=0))

    @classmethod
    def _group(cls, entries: Array, values: Array) -> Self:
        distinct, indices = np.unique(entries, return_inverse=True)
        return cls(distinct, np.column_stack([np.bincount(indices, column) for column in values.T]))

    def merge(self, other: Self) -> Self:
        return self._group(np.concatenate([self.entries, other.entries]), np.concatenate([self.sums, other.sums]))

    @cached_property
    def _totals(self) -> tuple[Array, Array, Array]:
        """The distinct keys, their sums over the folds, and each entry's index among them."""
        keys = self.entries // (_FOLD_COUNT + 1)
        is_first = np.append(True, keys[1:] != keys[:-1])
        return keys[is_first], np.add.reduceat(self.sums, np.flatnonzero(is_first)), np.cumsum(is_first) - 1

    def build_statistics(self, groups: ColumnGroups) -> "TargetStatistics":
        """Those of all rows, for prediction."""
        keys, totals, _ = self._totals
        values = _compute_features(totals[:, 0], totals)
        group_indices = keys >> STATISTIC_HASH_BITS

        def average_by_group(columns: Array) -> Array:
            sums = [np.bincount(group_indices, totals[:, 0] * column, len(groups)) for column in columns.T]
            return np.column_stack(sums) / np.bincount(group_indices, totals[:, 0], len(groups))[:, None]

        center = average_by_group(values)
        scale = np.sqrt(average_by_group((values - center[group_indices]) ** 2))
        return TargetStatistics(
            groups, keys, values, center, np.maximum(scale, [1.0, *[_MIN_SCALE] * (values.shape[1] - 1)])
        )

    def exclude_own_folds(self, statistics: "TargetStatistics", rule: FoldRule) -> "TargetStatistics":
        """The statistics that the training rows get, scaled like `statistics`."""
        _, totals, indices = self._totals
        folds = self.entries % (_FOLD_COUNT + 1)
        if rule.is_temporal:
            visible = np.cumsum(self.sums, axis=0) - self.sums - (np.cumsum(totals, axis=0) - totals)[indices]
            counts = visible[:, 0] * _FOLD_COUNT / np.maximum(folds, 1)
        else:
            is_validation, validation = folds == _FOLD_COUNT, np.zeros_like(totals)
            validation[indices[is_validation]] = self.sums[is_validation]
            counts = totals[indices, 0] - self.sums[:, 0]
            visible = totals[indices] - self.sums - ~is_validation[:, None] * validation[indices]
        return replace(statistics, keys=self.entries, values=_compute_features(counts, visible))


def _to_entries(keys: Array, folds: Array) -> Array:
    return keys * (_FOLD_COUNT + 1) + folds[:, None]


def _compute_features(counts: Array, sums: Array) -> Array:
    """A row of zeros is that of a category that was never seen."""
    means = sums[:, 1:] / (sums[:, :1] + _PRIOR_ROWS)
    return np.column_stack([np.log1p(np.maximum(counts, 0)), means]).astype(np.float32)


@dataclass(frozen=True)
class TargetStatistics:
    groups: ColumnGroups
    keys: Array
    values: Array  # for each key: the log frequency, and the shrunken mean of each centered target
    center: Array  # this and `scale` have a row for each group
    scale: Array

    __getstate__ = without_caches

    @property
    def column_count(self) -> int:
        return int(self.center.size)

    @cached_property
    def _lookup(self) -> tuple[Any, Array]:
        """A hash table, several times faster than a binary search. Its −1 for an absent key selects zeros."""
        import pandas as pd

        (index := pd.Index(self.keys)).get_indexer(self.keys[:1])  # builds the table before threads share it
        return index, np.vstack([self.values, np.zeros_like(self.values[:1])])

    def __call__(self, codes: Array, folds: Array | None = None) -> Array:
        """`folds` is for the statistics that `exclude_own_folds` made."""
        keys, (index, values) = self.groups.compute_keys(codes), self._lookup
        positions = index.get_indexer((keys if folds is None else _to_entries(keys, folds)).ravel())
        features = values.take(positions, axis=0).reshape(len(codes), self.column_count)
        scaled = (features - self.center.ravel().astype(np.float32)) / self.scale.ravel().astype(np.float32)
        # An extreme statistic comes from few rows, and varies most between folds.
        return np.arcsinh(scaled / STATISTIC_LINEAR_RANGE) * STATISTIC_LINEAR_RANGE
