"""The map from a regression's targets to what its model is trained on, and from the model's scores back."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bochner.data.blocks import Block
from bochner.errors import BochnerError
from bochner.serialization.file_format import MAX_LOG_SCORE
from bochner.stats.columns import MIN_MAGNITUDE, ColumnStats
from bochner.stats.deviances import get_distribution_name, is_in_tweedie_domain
from bochner.types import Array


def _describe_domain(power: float) -> str:
    return f"loss={get_distribution_name(power)!r} takes {'positive' if power == 2 else 'non-negative'} targets"


@dataclass(frozen=True)
class TargetScale:
    center: Array
    scale: Array
    power: float | None = None  # of a Tweedie loss: targets are divided by their mean, and scores are logarithms
    quantiles: tuple[float, ...] | None = None  # the one target then has a score for each

    @classmethod
    def from_statistics(cls, stats: ColumnStats, power: float | None, quantiles: tuple[float, ...] | None) -> Self:
        if stats.has_underflow.any():
            raise BochnerError(
                f"A target is smaller than {MIN_MAGNITUDE:g} in magnitude, so its squared errors underflow. "
                "Multiply it by a constant."
            )
        if quantiles and len(stats.mean) > 1:
            raise BochnerError(f"loss='quantile' takes one target, not {len(stats.mean)}.")
        if power is None:
            deviation = stats.std
            return cls(stats.mean, np.where(deviation > 1e-13 * np.abs(stats.mean), deviation, 1.0), None, quantiles)
        if stats.mean.min() <= 0:
            raise BochnerError(f"{_describe_domain(power)} with a positive mean, but the mean is {stats.mean.min():g}.")
        return cls(np.zeros_like(stats.mean), stats.mean, power)

    def standardize_targets(self, columns: list[int], block: Block) -> Block:
        assert block.y is not None
        if self.power and not is_in_tweedie_domain(block.y, self.power).all():
            raise BochnerError(f"{_describe_domain(self.power)}, but a target is {block.y.min():g}.")
        return replace(block, y=(block.y.take(columns, axis=1) - self.center) / self.scale)

    @property
    def median_index(self) -> int:
        """The index of the quantile that serves as the prediction."""
        return int(np.abs(np.array(self.quantiles) - 0.5).argmin())

    def to_standard_predictions(self, scores: Array) -> Array:
        """A column for each target, on the scale of `standardize_targets`."""
        if self.quantiles:
            return np.sort(scores, axis=1)[:, [self.median_index]]
        return np.exp(scores.clip(-MAX_LOG_SCORE, MAX_LOG_SCORE), dtype=np.float64) if self.power else scores

    def unscale(self, values: Array) -> Array:
        return values * self.scale + self.center

    def to_predictions(self, scores: Array) -> Array:
        return self.unscale(self.to_standard_predictions(scores))

    def to_quantiles(self, scores: Array) -> Array:
        """Sorting keeps them from crossing, and never raises the pinball loss (Chernozhukov et al. 2010)."""
        return self.unscale(np.sort(scores, axis=1))
