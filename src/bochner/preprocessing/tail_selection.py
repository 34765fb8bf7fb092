"""Selects, from a weighted sample, the columns that standardisation would collapse, and a `TailMap` for each.

Every decision depends on the distinct values and their total weights only, so a weight equals repeated rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Self

import numpy as np

from bochner.preprocessing.tails import TailMap
from bochner.types import Array

# Outliers lie beyond a gap: they are this many times as far from the median as any other value.
_SEPARATION_RATIO = 2.5
_LINEAR_SEPARATION_RATIO = 8  # the largest values of a long tail are themselves far apart
_MAX_SENTINELS, _MAX_SENTINEL_FRACTION, _MAX_OUTLIER_FRACTION = 3, 0.4, 0.05
_MIN_INLIER_FRACTION = 0.15  # magnifying the differences among fewer rows would isolate each of them
_MIN_INFLATION = 2  # outliers that inflate the standard deviation by less are not compressed
_LIMIT_MARGIN = 4  # on a side without outliers, compression starts at this multiple of the largest distance
# Ratios of the RMS distance from the median to its upper quartile: 0.9 if normal, 5 if log-normal with sigma 1.5.
_HEAVY_TAIL_RATIO, _DISTANT_MODE_RATIO = 4, 10
_MULTISCALE_RATIO = 100  # the same ratio to the median distance
_MIN_INTERVAL_FRACTION = 0.0901  # 0.16 if normal; not a round number, so that rounding rarely decides a tie
_QUANTILE_LEVELS = (np.arange(64) + 0.5) / 64
_NORMAL_QUANTILES = np.array([NormalDist().inv_cdf(level) for level in _QUANTILE_LEVELS])


@dataclass(frozen=True)
class Distribution:
    """The distinct values of a column in increasing order, with positive weights."""

    values: Array
    weights: Array

    @classmethod
    def from_sample(cls, values: Array, weights: Array) -> Self:
        is_used = ~np.isnan(values) & (weights > 0)
        distinct, indices = np.unique(values[is_used], return_inverse=True)
        return cls(distinct, np.bincount(indices, weights[is_used], len(distinct)))

    def __len__(self) -> int:
        return len(self.values)

    def select(self, mask: Array) -> "Distribution":
        return Distribution(self.values[mask], self.weights[mask])

    def transform(self, tail_map: TailMap) -> "Distribution":
        return replace(self, values=tail_map.apply(self.values))

    def get_quantiles(self, levels: Array | list[float]) -> Array:
        cumulative = np.cumsum(self.weights)
        # The tolerance makes an exact tie independent of the rounding of the weights.
        return self.values[np.searchsorted(cumulative, np.multiply(levels, cumulative[-1] * (1 - 1e-9)))]

    def get_distances(self, centre: float) -> "Distribution":
        """Values equal to `centre` are excluded, so that a zero-inflated column is assessed by its other values."""
        return Distribution.from_sample(np.abs(self.values - centre), self.weights * (self.values != centre))

    def get_rms(self, centre: float = 0.0) -> float:
        """Dividing by the largest distance prevents underflow of the squares."""
        largest = max(abs(self.values[0] - centre), abs(self.values[-1] - centre)) or 1.0
        return float(largest * np.sqrt(self.weights @ ((self.values - centre) / largest) ** 2 / self.weights.sum()))

    @cached_property
    def mean(self) -> float:
        return float(self.weights @ self.values / self.weights.sum())

    @cached_property
    def std(self) -> float:
        return self.get_rms(self.mean)

    @cached_property
    def median(self) -> float:
        return float(self.get_quantiles([0.5])[0])

    @cached_property
    def distances(self) -> "Distribution":
        return self.get_distances(self.median)

    def find_inliers(self, separation_ratio: float = _SEPARATION_RATIO) -> "Distribution":
        """Without outliers and sentinels."""
        others = self.select(self.values != self.median)
        if len(others) > 2 * _MAX_SENTINELS and _MIN_INLIER_FRACTION < others.weights.sum() / self.weights.sum() < 0.9:
            # The median itself is a sentinel if it is isolated from all other values.
            reach = max(others.median - others.values[0], others.values[-1] - others.median)
            if abs(self.median - others.median) > separation_ratio * reach:
                return others
        max_distance = _find_max_inlier_distance(self.distances, self.weights.sum(), separation_ratio)
        return self.select(np.abs(self.values - self.median) <= max_distance)


def _find_max_inlier_distance(distances: Distribution, total_weight: float, separation_ratio: float) -> float:
    """The largest distance of an inlier. Beyond it lie a few distinct values, or a small fraction of the weight."""
    values, weights = distances.values, distances.weights
    for index in np.flatnonzero(values[1:] > separation_ratio * values[:-1]):
        outer = np.sort(weights[index + 1 :])
        is_minority = outer.sum() <= _MAX_SENTINEL_FRACTION * total_weight
        if is_minority and outer[:-_MAX_SENTINELS].sum() <= _MAX_OUTLIER_FRACTION * weights.sum():
            return float(values[index])
    return np.inf


def fit_limits(distribution: Distribution, tail_map: TailMap, separation_ratio: float = _SEPARATION_RATIO) -> TailMap:
    """`tail_map` with the `low`, `high` and `unit` that enclose the inliers among its results."""
    distribution = Distribution.from_sample(tail_map.apply(distribution.values), distribution.weights)
    inliers = distribution.find_inliers(separation_ratio)
    low, high, margin = inliers.values[0], inliers.values[-1], _LIMIT_MARGIN * inliers.distances.values[-1]
    return tail_map._replace(
        low=low if distribution.values[0] < low else inliers.median - margin,
        high=high if distribution.values[-1] > high else inliers.median + margin,
        unit=inliers.distances.get_rms(),
    )


def _fit_logarithm(inliers: Distribution) -> TailMap:
    """The candidate whose results have the straightest normal Q-Q plot."""
    quantiles = inliers.select(inliers.values != inliers.median).get_quantiles(_QUANTILE_LEVELS)
    candidates = [
        TailMap(pivot, width)
        for pivot in (inliers.median, inliers.values[0], inliers.values[-1], np.clip(0, *inliers.values[[0, -1]]))
        for width in inliers.get_distances(pivot).get_quantiles([0.5, 0.05])
    ]

    def score_candidate(candidate: TailMap) -> float:
        results = candidate.apply(quantiles)
        return float(_NORMAL_QUANTILES @ results / (results.std() or 1.0))

    return max(candidates, key=score_candidate)


def find_light_tailed_columns(X: Array, weights: Array, mean: Array, deviation: Array) -> Array:
    """A vectorised test that spares most columns `select_tail_map`: they fill four intervals around their mean."""
    below = np.array([weights @ (mean + edge * deviation > X) for edge in (-1.2, -0.6, 0, 0.6, 1.2)])
    return (np.diff(below, axis=0) > _MIN_INTERVAL_FRACTION * weights.sum()).all(axis=0)


def select_tail_map(distribution: Distribution, deviation: float, min_scale: float) -> TailMap | None:
    """None if standardisation suits the column. `deviation` is that of all rows, so it reveals unsampled outliers."""
    if len(distribution) < 2:
        return None
    inliers = distribution.find_inliers()
    rms = inliers.distances.get_rms()
    median, quartile, upper, extreme = inliers.distances.get_quantiles([0.5, 0.75, 0.95, 0.995])
    if rms > _HEAVY_TAIL_RATIO * quartile and extreme > 2 * upper:
        return fit_limits(distribution, _fit_logarithm(inliers))
    if rms > _DISTANT_MODE_RATIO * quartile or rms > _MULTISCALE_RATIO * median:
        # The map is nearly linear over the main mode, so that clusters stay separate.
        return fit_limits(distribution, TailMap(inliers.median, 5 * median))
    if deviation > _MIN_INFLATION * max(inliers.std, min_scale):
        return fit_limits(distribution, TailMap())
    return None


@dataclass(frozen=True)
class HeavyTailedColumn:
    """A column for which `select_tail_map` returned `tail_map`."""

    values: Array  # of each sampled row
    distribution: Distribution
    std: float
    tail_map: TailMap


def select_maps_by_target_fit(
    columns: dict[int, HeavyTailedColumn], targets: Array, weights: Array
) -> dict[int, TailMap]:
    """The columns' maps, except where a line in the column predicts `targets` better than a parabola in its map.

    Such a column gets no map, or one that compresses only outliers. `targets` are divided by their deviations.
    """
    maps: dict[int, TailMap | None] = {}
    residuals, effects = targets, dict.fromkeys(columns, np.zeros(()))
    # Backfitting: the first sweep removes each column's effect, so that the second compares fits against noise alone.
    for requires_gain in (False, True):
        for j, column in columns.items():
            partial_residuals = residuals + effects[j]
            # One extreme row can be fitted by chance, which gains more in a small sample.
            min_gain = np.clip(30 / len(column.distribution), 0.02, 0.5) * requires_gain
            maps[j], residuals = _compare_fits(column, partial_residuals, weights, min_gain)
            effects[j] = partial_residuals - residuals
    return {j: tail_map for j, tail_map in maps.items() if tail_map}


def _compare_fits(
    column: HeavyTailedColumn, targets: Array, weights: Array, min_gain: float
) -> tuple[TailMap | None, Array]:
    """The selected map and its residuals. A line must reduce the squared error by the fraction `min_gain`."""
    limits = fit_limits(column.distribution, TailMap(), _LINEAR_SEPARATION_RATIO)
    mapped_error, mapped_residuals = _fit_polynomial(column.tail_map.apply(column.values), 2, targets, weights)
    limited_error, limited_residuals = _fit_polynomial(limits.apply(column.values), 1, targets, weights)
    raw_error, raw_residuals = _fit_polynomial(column.values, 1, targets, weights)
    max_error = mapped_error * (1 - min_gain)
    # Extended to the unsampled outliers, the line must not vary more than the targets do.
    effect_deviation = np.sqrt(np.cov(targets - raw_residuals, rowvar=False, aweights=weights, ddof=0).max())
    is_consistent = effect_deviation * column.std < 1.5 * column.distribution.std
    if raw_error < min(max_error, 1.001 * limited_error) and is_consistent:
        return None, raw_residuals
    return (limits, limited_residuals) if limited_error < max_error else (column.tail_map, mapped_residuals)


def _fit_polynomial(values: Array, degree: int, targets: Array, weights: Array) -> tuple[float, Array]:
    """The weighted squared error and the residuals of a polynomial in `values`. Missing values get a constant."""
    is_missing = np.isnan(values)
    values = np.nan_to_num(values - np.nanmean(values))
    design = np.column_stack([np.vander(values / (np.abs(values).max() or 1.0), degree + 1), is_missing])
    roots = np.sqrt(weights)[:, None]
    residuals = targets - design @ np.linalg.lstsq(design * roots, targets * roots)[0]
    return float(np.sum(weights @ residuals**2)), residuals
