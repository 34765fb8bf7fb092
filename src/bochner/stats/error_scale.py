"""How the size of a regressor's errors varies from row to row, for normalized conformal intervals (Lei et al. 2018)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bochner.types import Array, Matrix, to_dense

_MIN_ROWS, _MAX_SCREENED_COLUMNS, _MAX_INPUT_COLUMNS = 200, 256, 16
_KNOT_LEVELS = (0.002, 0.05, 0.2, 0.4, 0.6, 0.8, 0.95, 0.998)
_PERIOD_COUNT = 8  # ranges of fold keys, which alternate between the halves
_SCREENING_BINS, _MIN_CHI_SQUARE = 6, 20.0
_SMOOTHNESS_ROWS, _MAX_ERROR_RATIO, _SCORING_STEPS = 6.0, 8.0, 12


@dataclass(frozen=True)
class ErrorScale:
    """The logarithm of the scale is a sum of piecewise linear functions: of the prediction, and of some inputs."""

    columns: Array  # of the encoded inputs
    knots: tuple[Array, ...]  # this and `values` begin with the prediction's
    values: tuple[Array, ...]

    def __call__(self, predictions: Array, X: Matrix | None) -> Array:
        terms = zip(_stack_columns(predictions, X, self.columns), self.knots, self.values, strict=True)
        return np.exp(sum(np.interp(*term) for term in terms))

    @classmethod
    def fit(
        cls, predictions: Array, X: Matrix | None, errors: Array, weights: Array, fold_keys: Array | None = None
    ) -> tuple[Self, Array]:
        """Also returns each row's scale under a fit to the other half of the rows, which keeps the coverage valid.

        Rows that are close in time or in one group have similar errors. With `fold_keys`, they share a half.
        """
        sizes = np.abs(errors) / (np.abs(errors).mean() or 1.0)
        # Copies of a row share their prediction and their error, so they must share a half.
        distinct, indices = np.unique(predictions.astype(np.float32), return_inverse=True)
        if len(distinct) < _MIN_ROWS:
            return cls(np.empty(0, np.intp), (np.zeros(1),), (np.zeros(1),)), np.ones(len(sizes))
        is_screened = isinstance(X, np.ndarray) and X.shape[1] <= _MAX_SCREENED_COLUMNS
        columns = _screen_columns(np.asarray(X), sizes) if is_screened else np.empty(0, np.intp)
        inputs = _stack_columns(predictions, X, columns)
        knots = tuple(map(np.unique, np.quantile(inputs, _KNOT_LEVELS, axis=1).T))
        basis = np.column_stack(
            [np.interp(x, own, hat) for x, own in zip(inputs, knots, strict=True) for hat in np.eye(len(own))]
        )
        edges = np.cumsum([len(own) for own in knots])[:-1]
        steps = np.delete(np.diff(np.eye(basis.shape[1]), axis=0), edges - 1, axis=0)
        penalty, weights = _SMOOTHNESS_ROWS * steps.T @ steps + 1e-3 * np.eye(basis.shape[1]), weights / weights.mean()
        scales, coefficients = np.empty(len(sizes)), np.zeros(basis.shape[1])
        first_half = indices % 2 == 0
        if fold_keys is not None:
            periods = np.searchsorted(np.sort(fold_keys), fold_keys) * _PERIOD_COUNT // len(fold_keys)
            first_half = periods % 2 == 0 if 0.25 < (periods % 2).mean() < 0.75 else first_half
        for half in (first_half, ~first_half):
            own = _fit_gamma_regression(basis[half], sizes[half], weights[half], penalty)
            scales[~half], coefficients = np.exp(basis[~half] @ own), coefficients + own / 2
        return cls(columns, knots, tuple(np.split(coefficients, edges))), scales


def _stack_columns(predictions: Array, X: Matrix | None, columns: Array) -> Array:
    return np.vstack([predictions, *(to_dense(X[:, columns]).T if X is not None and len(columns) else ())])


def _screen_columns(X: Array, sizes: Array) -> Array:
    """The columns along which the ranks of `sizes` vary most, by the Kruskal-Wallis statistic of quantile bins."""
    count = len(sizes) // _SCREENING_BINS
    ranks = (np.argsort(np.argsort(sizes)) + 0.5) / len(sizes) - 0.5
    order = np.argsort(X.T, kind="stable")[:, : count * _SCREENING_BINS]
    statistics = 12 * count * (ranks[order].reshape(-1, _SCREENING_BINS, count).mean(axis=2) ** 2).sum(axis=1)
    best = np.argsort(-statistics)[:_MAX_INPUT_COLUMNS]
    return best[statistics[best] > _MIN_CHI_SQUARE]


def _fit_gamma_regression(basis: Array, sizes: Array, weights: Array, penalty: Array) -> Array:
    """Fisher scoring, whose matrix is constant under the log link. A gross error has bounded influence."""
    weighted = basis.T * weights
    inverse, coefficients = np.linalg.inv(weighted @ basis + penalty), np.zeros(basis.shape[1])
    for _ in range(_SCORING_STEPS):
        ratios = np.minimum(sizes * np.exp(-basis @ coefficients), _MAX_ERROR_RATIO)
        coefficients += 0.7 * inverse @ (weighted @ (ratios - 1) - penalty @ coefficients)
    return coefficients
