"""scikit-learn's named scorers, applied to predictions that are computed already."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from bochner.errors import BochnerError, format_suggestion
from bochner.stats.thresholds import DecisionRule
from bochner.types import Array


@dataclass(repr=False, eq=False)
class _FixedRegressor(RegressorMixin, BaseEstimator):
    predictions: Array

    def predict(self, X: Any) -> Array:
        return self.predictions


@dataclass(repr=False, eq=False)
class _FixedClassifier(ClassifierMixin, BaseEstimator):
    predictions: Array
    scores: Array
    probabilities: Array | None

    @property
    def classes_(self) -> Array:
        return np.arange(self.scores.shape[1])

    def predict(self, X: Any) -> Array:
        return self.predictions

    def decision_function(self, X: Any) -> Array:
        return self.scores[:, 1] - self.scores[:, 0] if self.scores.shape[1] == 2 else self.scores

    def predict_proba(self, X: Any) -> Array:
        if self.probabilities is None:
            raise ValueError("the model gives no probabilities")
        return self.probabilities


def check_scorer_name(name: str) -> None:
    from sklearn.metrics import get_scorer_names

    if name not in get_scorer_names():
        raise BochnerError(
            f"scoring={name!r} is not a scikit-learn scorer. {format_suggestion(name, get_scorer_names())}"
        )


def _apply_scorer(name: str, estimator: BaseEstimator, y: Array, weight: Array) -> float:
    from sklearn.metrics import get_scorer

    options = {} if (weight == weight[0]).all() else {"sample_weight": weight}  # some scorers take no weights
    try:
        with warnings.catch_warnings(action="ignore"):
            score = float(get_scorer(name)(estimator, y, y, **options))
    except (AttributeError, TypeError, ValueError) as error:
        raise BochnerError(f"scoring={name!r} does not apply to this model and its validation rows: {error}") from None
    if np.isnan(score):
        raise BochnerError(f"scoring={name!r} is undefined on the {len(y):,} validation rows.")
    return score


def score_regression(name: str, y: Array, predictions: Array, weight: Array) -> float:
    columns = 0 if y.shape[1] == 1 else slice(None)
    return _apply_scorer(name, _FixedRegressor(predictions[:, columns]), y[:, columns], weight)


def score_classification(
    name: str, rule: DecisionRule, y: Array, scores: Array, probabilities: Array | None, weight: Array
) -> float:
    predictions = rule.predict_codes(scores, probabilities)
    if rule.positive_index == 0:  # scorers take the class 1 as positive
        y, predictions, scores = 1 - y, 1 - predictions, scores[:, ::-1]
        probabilities = None if probabilities is None else probabilities[:, ::-1]
    return _apply_scorer(name, _FixedClassifier(predictions, scores, probabilities), y, weight)
