"""A classifier's metrics as sums over blocks, so that any number of weighted rows fits in bounded memory."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bochner.errors import BochnerError
from bochner.stats.ranking import ExactRanking, Ranking
from bochner.stats.thresholds import DecisionRule
from bochner.types import Array

MAX_CONFUSION_CLASSES = 256
SIGNAL_EFFICIENCY_MESSAGE = "A signal efficiency is above 0 and at most 1, and needs a model of two classes."


def _divide_or_zero(numerator: Array, denominator: Array) -> Array:
    return np.divide(numerator, denominator, out=np.zeros(len(numerator)), where=denominator != 0)


@dataclass(frozen=True)
class ClassificationAccumulator:
    classes: tuple[str, ...]
    rule: DecisionRule
    row_count: int
    class_weights: Array  # (3, classes): the weight of each class's rows, of its predictions, and of both
    confusion: Array  # by true and predicted class; those beyond MAX_CONFUSION_CLASSES share the last index
    log_loss_sum: float | None  # Σ −w log p(true class), if there are probabilities
    brier_sum: float  # Σ w ‖p − the true class‖², where with no probabilities the predicted class gets them all
    ranking: Ranking  # of the positive class of two, or else of each class against the rest

    @classmethod
    def from_predictions(
        cls,
        classes: tuple[str, ...],
        rule: DecisionRule,
        y: Array,
        scores: Array,
        probabilities: Array | None,
        weight: Array,
    ) -> Self:
        """`scores` has a column for each class."""
        count, predicted, log_losses = len(classes), rule.predict_codes(scores, probabilities), None
        ranked, ranked_labels, squares = scores, y, 2.0 * (predicted != y)
        if probabilities is not None:
            clipped, own = np.clip(probabilities, 2**-52, 1 - 2**-52, dtype=np.float64), (np.arange(len(y)), y)
            log_losses, ranked = float(-weight @ np.log(clipped[own])), np.log(clipped / (1 - clipped))
            squares = np.einsum("ij,ij->i", probabilities, probabilities) - 2 * probabilities[own] + 1
        if count == 2:
            positive = rule.positive_index
            ranked, ranked_labels = scores[:, [positive]] - scores[:, [1 - positive]], y != positive
        size = min(count, MAX_CONFUSION_CLASSES)
        cells = np.minimum(y, size - 1) * size + np.minimum(predicted, size - 1)
        totals = [(y, weight), (predicted, weight), (y, weight * (predicted == y))]
        return cls(
            classes,
            rule,
            len(y),
            np.array([np.bincount(*pair, count) for pair in totals]),
            np.bincount(cells, weight, size**2).reshape(size, size),
            log_losses,
            weight @ squares,
            ExactRanking(ranked, ranked_labels, weight).limit_size(),
        )

    def merge(self, other: Self) -> Self:
        summed = (
            "row_count",
            "class_weights",
            "confusion",
            "brier_sum",
            *["log_loss_sum"] * (self.log_loss_sum is not None),
        )
        sums = {name: getattr(self, name) + getattr(other, name) for name in summed}
        return replace(self, ranking=self.ranking.merge(other.ranking), **sums)

    @property
    def total_weight(self) -> float:
        return self.class_weights[0].sum()

    @property
    def loss(self) -> float:
        return float(self.brier_sum / self.total_weight)

    @property
    def score(self) -> float:
        return float(self.class_weights[2].sum() / self.total_weight)

    def compute_cumulative_weights(self) -> dict[int, tuple[Array, Array]]:
        """The false and true positives at each threshold, for each class that occurs; of two, the positive one."""
        curves = enumerate(self.ranking.iter_cumulative_weights(), self.rule.positive_index * (len(self.classes) == 2))
        return {k: (false, true) for k, (false, true) in curves if len(true) and false[-1] and true[-1]}

    def compute_roc_curves(self) -> dict[int, tuple[Array, Array]]:
        return {k: _to_roc_curve(*curve) for k, curve in self.compute_cumulative_weights().items()}

    def _compute_background_rejection(self, efficiency: float) -> dict[str, float | None]:
        if len(self.classes) > 2 or not 0 < efficiency <= 1:
            raise BochnerError(SIGNAL_EFFICIENCY_MESSAGE)
        passed = None
        for false, true in self.compute_roc_curves().values():
            end = int(np.argmax(true >= efficiency))  # negative weights can make the curve turn back
            passed = float(np.interp(efficiency, true[end - 1 : end + 1], false[end - 1 : end + 1]))
        return {
            "signal_efficiency": efficiency,
            "background_rejection": None if passed is None else 1 - passed,
            "rejection_factor": 1 / passed if passed else None,
        }

    def _compute_class_metrics(self) -> dict[str, Any]:
        support, predicted, correct = self.class_weights
        values = {
            "precision": _divide_or_zero(correct, predicted),
            "recall": _divide_or_zero(correct, support),
            "f1": _divide_or_zero(2 * correct, support + predicted),
        }
        averaged = (
            [self.rule.positive_index] if len(support) == 2 else np.flatnonzero((support != 0) | (predicted != 0))
        )
        by_class = values | {"support": support}
        return {name: float(own[averaged].mean()) for name, own in values.items()} | {
            "per_class": {
                label: {name: float(own[k]) for name, own in by_class.items()} for k, label in enumerate(self.classes)
            },
            "confusion_matrix": self.confusion.tolist() if len(support) <= MAX_CONFUSION_CLASSES else None,
        }

    def compute_metrics(self, signal_efficiency: float | None = None) -> dict[str, Any]:
        """With more than two classes, the metrics of one class are averaged over those that occur."""
        curves = self.compute_cumulative_weights().values()
        areas = [np.trapezoid(*_to_roc_curve(*curve)[::-1]) for curve in curves]
        precisions = [
            np.diff(true, prepend=0) @ _divide_or_zero(true, true + false) / true[-1] for false, true in curves
        ]
        metrics = {
            "rows": self.row_count,
            "accuracy": self.score,
            "auc": float(np.mean(areas)) if areas else None,
            "log_loss": None if self.log_loss_sum is None else float(self.log_loss_sum / self.total_weight),
            "average_precision": float(np.mean(precisions)) if precisions else None,
        } | self._compute_class_metrics()
        if len(self.classes) == 2:
            metrics |= {"pos_label": self.classes[self.rule.positive_index], "threshold": self.rule.threshold}
        return metrics | ({} if signal_efficiency is None else self._compute_background_rejection(signal_efficiency))


def _to_roc_curve(false: Array, true: Array) -> tuple[Array, Array]:
    return np.append(0, false / false[-1]), np.append(0, true / true[-1])
