"""A regressor's metrics as sums over blocks."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from bochner.errors import BochnerError
from bochner.stats.deviances import (
    compute_pinball_slopes,
    compute_tweedie_deviance,
    get_distribution_name,
    is_in_tweedie_domain,
)
from bochner.stats.metrics import SIGNAL_EFFICIENCY_MESSAGE
from bochner.types import Array


@dataclass(frozen=True)
class RegressionAccumulator:
    row_count: int
    total_weight: float
    squared_error_sum: Array  # this and the rest have one entry per target
    absolute_error_sum: Array
    target_sum: Array  # Σ w (y − reference)
    target_square_sum: Array  # Σ w (y − reference)²
    loss_sums: dict[str, float] = field(default_factory=dict)  # by metric name, beginning with the model's own loss

    @classmethod
    def from_predictions(cls, y: Array, predicted: Array, weight: Array, reference: Array) -> "RegressionAccumulator":
        """`reference` is near the targets' mean, so that their variance does not cancel."""
        errors, centred = y - predicted, y - reference
        return cls(
            len(y), weight.sum(), weight @ errors**2, weight @ np.abs(errors), weight @ centred, weight @ centred**2
        )

    def add_deviance(self, y: Array, predicted: Array, weight: Array, power: float) -> Self:
        """It is undefined if a target lies outside the distribution's domain."""
        is_valid = is_in_tweedie_domain(y, power).all()
        total = (weight @ compute_tweedie_deviance(y, predicted, power)).mean() if is_valid else np.nan
        return replace(self, loss_sums={f"{get_distribution_name(power)}_deviance": total})

    def add_pinball_losses(self, y: Array, quantiles: Array, weight: Array, levels: tuple[float, ...]) -> Self:
        totals = weight @ ((quantiles - y) * compute_pinball_slopes(quantiles - y, np.array(levels)))
        by_level = {f"pinball_loss_{level:g}": total for level, total in zip(levels, totals, strict=True)}
        return replace(self, loss_sums={"pinball_loss": totals.mean()} | by_level)

    def merge(self, other: Self) -> Self:
        sums = {name: value + getattr(other, name) for name, value in vars(self).items() if name != "loss_sums"}
        return replace(self, loss_sums={k: v + other.loss_sums[k] for k, v in self.loss_sums.items()}, **sums)

    @property
    def loss(self) -> float:
        """The model's deviance or pinball loss, or else the fraction of the variance that is left unexplained."""
        return next((float(total / self.total_weight) for total in self.loss_sums.values()), self._unexplained_fraction)

    @property
    def _unexplained_fraction(self) -> float:
        variation = self.target_square_sum - self.target_sum**2 / self.total_weight
        return float(
            np.divide(
                self.squared_error_sum, variation, out=1.0 * (self.squared_error_sum > 0), where=variation > 0
            ).mean()
        )

    @property
    def score(self) -> float:
        """R², or else the negative of the model's own loss."""
        return -self.loss if self.loss_sums else 1 - self.loss

    def compute_metrics(self, signal_efficiency: float | None = None) -> dict[str, float | None]:
        """Means over the targets, as in scikit-learn."""
        if signal_efficiency is not None:
            raise BochnerError(SIGNAL_EFFICIENCY_MESSAGE)
        return {
            "rows": self.row_count,
            "rmse": float(np.sqrt(np.maximum(self.squared_error_sum / self.total_weight, 0)).mean()),
            "mae": float((self.absolute_error_sum / self.total_weight).mean()),
            "r2": 1 - self._unexplained_fraction,
        } | {
            name: None if np.isnan(total) else float(total / self.total_weight)
            for name, total in self.loss_sums.items()
        }
