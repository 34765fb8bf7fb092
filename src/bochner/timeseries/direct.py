"""Direct forecasts of every step: a linear autoregression for each step, and one regressor on their residuals."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bochner.data.blocks import Block
from bochner.errors import BochnerError
from bochner.preprocessing.training_data import get_targets
from bochner.timeseries.frequency import DAY_SECONDS, Frequency
from bochner.timeseries.panel import Panel
from bochner.timeseries.windows import WindowLayout, Windows, select_power
from bochner.types import Array

_MIN_WINDOWS_PER_GROUP = 10
_BLOCK_COUNT = 40
_MEDIAN_PENALTY_ROWS, _MEDIAN_ITERATIONS = 1000.0, 12
_STEP_GROUP_RATIO = 1.25  # steps within this ratio share a linear model
_RIDGE_ALPHAS = np.logspace(-2, 5, 15)
_MAX_NORMALIZED_TARGET = 20.0
_PREDICTION_ROWS = 1 << 15


def select_seasons(panel: Panel, frequency: Frequency) -> tuple[int, ...]:
    """The calendar's cycles of which a typical series has more than two."""
    return tuple(season for season in frequency.seasons if np.median(panel.lengths) > 2 * season)


def build_layout(
    panel: Panel, frequency: Frequency, lags: int, seasons: list[int] | None, power: float | None
) -> WindowLayout:
    chosen = select_seasons(panel, frequency) if seasons is None else tuple(sorted(set(seasons)))
    is_varying = [len(np.unique(column[~np.isnan(column)])) > 2 for column in panel.inputs.T]
    return WindowLayout(
        frequency,
        lags,
        chosen,
        power or select_power(panel, chosen[0] if chosen else 1),
        bool(np.nanmin(panel.values) >= 0),
        bool(np.ptp(panel.steps) * frequency.step_seconds >= 729 * DAY_SECONDS),
        np.flatnonzero(is_varying),
    )


def sample_windows(panel: Panel, horizon: int, warm_up: int, max_count: int, seed: int) -> tuple[Array, Array]:
    """The origins and steps of windows whose two ends are observed, in the order of their target times."""
    is_observed, codes = ~np.isnan(panel.values), panel.series_codes
    positions = np.arange(len(codes)) - panel.offsets[codes]
    candidates = np.flatnonzero(is_observed & (positions >= np.minimum(warm_up, panel.lengths // 4)[codes]))
    total = len(candidates) * horizon
    pairs = (
        np.random.default_rng(seed).choice(total, max_count, replace=False) if total > max_count else np.arange(total)
    )
    origins, steps = candidates[pairs // horizon], pairs % horizon + 1
    is_inside = origins + steps < panel.offsets[codes[origins] + 1]
    is_valid = is_inside & is_observed[np.where(is_inside, origins + steps, 0)]
    origins, steps = origins[is_valid], steps[is_valid]
    order = np.lexsort([origins, panel.steps[origins + steps]])
    return origins[order], steps[order]


def _group_steps(steps: Array) -> Array:
    return np.rint(np.log(steps) / np.log(_STEP_GROUP_RATIO)).astype(np.int64)


def _assign_fold_keys(target_steps: Array) -> Array:
    """Consecutive times form blocks, and each fold takes every fifth block, so that it has every time of year."""
    blocks = np.searchsorted(target_steps, target_steps) * _BLOCK_COUNT // len(target_steps)
    return (blocks % 5 + (blocks + 0.5) / _BLOCK_COUNT) / 5


def _fit_ridge(X: Array, y: Array) -> tuple[Array, Array]:
    """The weights above the bias, and the leave-one-out residuals, for the penalty that makes those smallest."""
    mean, deviation = X.mean(axis=0), np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), np.inf)
    left, sizes, right = np.linalg.svd((X - mean) / deviation, full_matrices=False)
    projections, shrinkage = left.T @ (y - y.mean()), sizes[:, None] ** 2 / (sizes[:, None] ** 2 + _RIDGE_ALPHAS)
    leverage = left**2 @ shrinkage + 1 / len(y)
    residuals = ((y - y.mean())[:, None] - left @ (shrinkage * projections[:, None])) / (1 - leverage)
    best = np.abs(residuals).mean(axis=0).argmin()
    weights = right.T @ (projections * sizes / (sizes**2 + _RIDGE_ALPHAS[best])) / deviation
    return np.append(weights, y.mean() - mean @ weights), residuals[:, best]


def fit_median_regression(X: Array, y: Array) -> Array:
    """The weights above the bias, for the least absolute error, by iteratively reweighted ridge regression."""
    mean, deviation = X.mean(axis=0), np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), np.inf)
    design, size = np.column_stack([(X - mean) / deviation, np.ones(len(y))]), np.abs(y).mean() or 1.0
    penalty, weights = np.diag([_MEDIAN_PENALTY_ROWS] * X.shape[1] + [0]), np.zeros(design.shape[1])
    for _ in range(_MEDIAN_ITERATIONS):
        weighted = design.T * (size / np.maximum(np.abs(y - design @ weights), 0.1 * size))
        weights = np.linalg.solve(weighted @ design + penalty, weighted @ y)
    return np.append(slopes := weights[:-1] / deviation, weights[-1] - mean @ slopes)


@dataclass(frozen=True)
class Autoregression:
    layout: WindowLayout
    history: Panel  # the end of each training series
    usual_scales: Array  # for each of those series
    linear_weights: Array  # (horizon, features + 1)
    residual_scales: Array  # (horizon,)
    missing_step_count: int  # in the training series
    median_weights: Array  # from the regressor's features to the median of its errors, above a bias

    @classmethod
    def fit(cls, panel: Panel, layout: WindowLayout, horizon: int, max_windows: int, seed: int) -> tuple[Self, Block]:
        """Also returns the regressor's training rows: scaled leave-one-out residuals, with fold keys by time."""
        usual_scales = Windows(layout, panel, np.zeros(len(panel.labels))).compute_usual_scales()
        windows = Windows(layout, panel, usual_scales)
        origins, steps = sample_windows(panel, horizon, max([layout.lags, *layout.seasons]), max_windows, seed)
        X = windows.build_features(origins, steps)
        y = windows.normalize_targets(origins, steps).clip(-_MAX_NORMALIZED_TARGET, _MAX_NORMALIZED_TARGET)
        weights, scales, residuals = np.empty((horizon, X.shape[1] + 1)), np.empty(horizon), np.empty(len(y))
        groups = _group_steps(np.arange(1, horizon + 1))
        for group in np.unique(groups):
            if (rows := groups[steps - 1] == group).sum() < _MIN_WINDOWS_PER_GROUP:
                raise BochnerError(
                    f"horizon={horizon} needs {_MIN_WINDOWS_PER_GROUP} training windows of "
                    f"{np.argmax(groups == group) + 1} steps, and there are {rows.sum()}. "
                    "Give longer series, lower horizon or raise max_windows."
                )
            weights[groups == group], residuals[rows] = _fit_ridge(X[rows], y[rows])
            scales[groups == group] = max(residuals[rows].std(), 1e-9)
        target_steps = panel.steps[origins + steps]
        residual_rows = Block(
            np.column_stack([X, y - residuals]), residuals / scales[steps - 1], fold_key=_assign_fold_keys(target_steps)
        )
        history, missing_step_count = panel.select_last(layout.history_steps), int(np.isnan(panel.values).sum())
        return cls(
            layout, history, usual_scales, weights, scales, missing_step_count, np.zeros(X.shape[1] + 2)
        ), residual_rows

    def with_median_correction(self, regressor: Any, residual_rows: Block) -> Self:
        """The regressor estimates a mean, and the median of skewed errors has a smaller absolute error."""
        errors = get_targets(residual_rows) - regressor.predict(residual_rows.X).ravel()
        return replace(self, median_weights=fit_median_regression(residual_rows.X, errors))

    @property
    def horizon(self) -> int:
        return len(self.residual_scales)

    def _build_windows(self, panel: Panel) -> Windows:
        codes = self.history.find_series_codes(panel.labels)
        return Windows(self.layout, panel, np.where(codes >= 0, self.usual_scales[codes], 0))

    def predict(
        self, regressor: Any, panel: Panel, origins: Array, steps: Array, coverage: float | None
    ) -> dict[str, Array]:
        """`prediction`, and unless `coverage` is None, `lower` and `upper`."""
        windows, batches = self._build_windows(panel), []
        for start in range(0, len(origins), _PREDICTION_ROWS):
            own_origins, own_steps = origins[start : start + _PREDICTION_ROWS], steps[start : start + _PREDICTION_ROWS]
            X, weights = windows.build_features(own_origins, own_steps), self.linear_weights[own_steps - 1]
            linear = np.einsum("ij,ij->i", X, weights[:, :-1]) + weights[:, -1]
            X = np.column_stack([X, linear])
            residuals = [regressor.predict(X).ravel() + X @ self.median_weights[:-1] + self.median_weights[-1]]
            if coverage is not None:
                lower, upper = map(np.ravel, regressor.predict_interval(X, coverage))
                residuals += [np.minimum(lower, residuals[0]), np.maximum(upper, residuals[0])]
            normalized = linear + self.residual_scales[own_steps - 1] * np.array(residuals)
            batches.append(windows.restore_values(own_origins, normalized))
        return dict(zip(("prediction", "lower", "upper"), np.hstack(batches), strict=False))
