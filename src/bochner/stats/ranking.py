"""The weights of positive and negative rows in the order of their scores, which ROC curves and thresholds need."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bochner.types import Array

_MAX_EXACT_CELLS = 1 << 20
_BIN_COUNT = 1 << 18  # shared among the columns
_LOGIT_RANGE = 20.0


def compute_cumulative_weights(scores: Array, is_positive: Array, weight: Array) -> tuple[Array, Array, Array]:
    """The distinct scores from the highest down, and the weight of the negative and positive rows at or above each."""
    order = np.argsort(-scores)
    scores, positive = scores[order], (weight * is_positive)[order]
    ends = np.flatnonzero(np.diff(scores, append=-np.inf))
    return scores[ends], np.cumsum(weight[order] - positive)[ends], np.cumsum(positive)[ends]


@dataclass(frozen=True)
class ExactRanking:
    """Column k of `scores` ranks the rows for which `labels` is k."""

    scores: Array
    labels: Array
    weight: Array

    def limit_size(self) -> "Ranking":
        return self if self.scores.size <= _MAX_EXACT_CELLS else self.to_histograms()

    def to_histograms(self) -> "BinnedRanking":
        bins = max(1024, _BIN_COUNT // self.scores.shape[1])
        # asinh keeps the order, spends most bins near zero, and still tells extreme scores apart.
        indices = np.clip((np.arcsinh(self.scores, dtype=np.float64) / (_LOGIT_RANGE / 2) + 0.5) * bins, 0, bins - 1)
        histograms = [
            np.bincount(column.astype(np.intp) + bins * (self.labels == k), self.weight, 2 * bins).reshape(2, bins)
            for k, column in enumerate(indices.T)
        ]
        return BinnedRanking(np.array(histograms))

    def merge(self, other: "Ranking") -> "Ranking":
        if isinstance(other, BinnedRanking):
            return other.merge(self)
        parts = zip(vars(self).values(), vars(other).values(), strict=True)
        return ExactRanking(*map(np.concatenate, parts)).limit_size()

    def iter_cumulative_weights(self) -> Iterator[tuple[Array, Array]]:
        for k, column in enumerate(self.scores.T):
            yield compute_cumulative_weights(column, self.labels == k, self.weight)[1:]


@dataclass(frozen=True)
class BinnedRanking:
    histograms: Array  # (columns, 2, bins): the weight of the negative and of the positive rows, by score

    def to_histograms(self) -> "BinnedRanking":
        return self

    def merge(self, other: "Ranking") -> "Ranking":
        return BinnedRanking(self.histograms + other.to_histograms().histograms)

    def iter_cumulative_weights(self) -> Iterator[tuple[Array, Array]]:
        for histogram in self.histograms:
            negative, positive = histogram[:, np.flatnonzero(histogram.any(axis=0))[::-1]].cumsum(axis=1)
            yield negative, positive


Ranking = ExactRanking | BinnedRanking
