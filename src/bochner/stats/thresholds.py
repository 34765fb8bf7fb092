"""How scores become predicted classes, and the threshold that maximizes a metric."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bochner.stats.ranking import compute_cumulative_weights
from bochner.types import Array

ThresholdMetric = Literal["f1", "accuracy", "balanced_accuracy", "matthews_corrcoef"]
# Each is an increasing function of its metric, from the weights of true and false positives and negatives.
_METRICS: dict[str, Callable[[Array, Array, Array, Array], Array]] = {
    "f1": lambda tp, fp, tn, fn: tp / (2 * tp + fp + fn),
    "accuracy": lambda tp, fp, tn, fn: tp + tn,
    "balanced_accuracy": lambda tp, fp, tn, fn: tp / (tp + fn) + tn / (tn + fp),
    "matthews_corrcoef": lambda tp, fp, tn, fn: (tp * tn - fp * fn) / np.sqrt((tp + fp) * (tn + fn)),
}


@dataclass(frozen=True)
class DecisionRule:
    """The class with the highest score; or with `threshold`, the positive one if its probability is at least that."""

    positive_index: int = 1
    threshold: float | None = None

    def predict_codes(self, scores: Array, probabilities: Array | None) -> Array:
        if self.threshold is None:
            return scores.argmax(axis=1)
        assert probabilities is not None
        is_positive = probabilities[:, self.positive_index] >= self.threshold
        return np.where(is_positive, self.positive_index, 1 - self.positive_index)


def select_threshold(metric: str, probabilities: Array, is_positive: Array, weight: Array) -> float:
    """The midpoint of the gap between two probabilities at which `metric` is highest."""
    levels, fp, tp = compute_cumulative_weights(probabilities, is_positive, weight)
    edges = np.concatenate([[1.0], levels, [0.0]])
    fp, tp = np.append(0, fp), np.append(0, tp)
    with np.errstate(all="ignore"):
        values = _METRICS[metric](tp, fp, fp[-1] - fp, tp[-1] - tp)
    best = int(np.argmax(np.nan_to_num(values, nan=-np.inf, posinf=-np.inf)))
    return float(edges[best] + edges[best + 1]) / 2
