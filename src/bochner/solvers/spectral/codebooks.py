"""From spectral scores to clusters, and how well they fit.

A row's scores are its degree, then its k − 1 values e. In a clean clustering each cluster lies along its own ray.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import linalg

from bochner.features.prototypes import sum_by_cluster
from bochner.types import Array

Decoding = Literal["centre", "sign"]
Criterion = Literal["angular", "line"]
_MAX_KMEANS_ITERATIONS = 30
_MIN_CLUSTER_FRACTION = 0.01
_MISFIT_OFFSET = 0.01  # differences in misfit far below this mean nothing


def normalize_rows(scores: Array) -> Array:
    return scores / np.maximum(np.sqrt(np.einsum("ij,ij->i", scores, scores)), 1e-300)[:, None]


@dataclass(frozen=True)
class Codebook:
    """A row joins the codeword with which its scores, or their signs, agree most; in a tie, the larger cluster."""

    codewords: Array
    uses_signs: bool

    @classmethod
    def fit(cls, scores: Array, count: int, decoding: Decoding = "centre") -> "Codebook":
        """There are fewer than `count` words if the scores hold no more."""
        if decoding == "sign":
            patterns, sizes = np.unique(_compute_sign_patterns(scores), axis=0, return_counts=True)
            return cls(patterns[np.argsort(-sizes, kind="stable")[:count]], True)
        unit = normalize_rows(scores)
        words, labels = _initialize_codewords(scores, unit, count), np.empty(0, np.intp)
        for _ in range(_MAX_KMEANS_ITERATIONS):  # spherical k-means
            labels, before = (unit @ words.T).argmax(axis=1), labels
            words = normalize_rows(sum_by_cluster(labels, unit, len(words)))
            if np.array_equal(labels, before):
                break
        sizes = np.bincount(labels, minlength=len(words))
        return cls(words[np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]], False)

    def __call__(self, scores: Array) -> Array:
        return ((_compute_sign_patterns(scores) if self.uses_signs else scores) @ self.codewords.T).argmax(axis=1)


def _compute_sign_patterns(scores: Array) -> Array:
    return np.where(scores[:, 1:] > 0, 1.0, -1.0)


def _initialize_codewords(scores: Array, unit: Array, count: int) -> Array:
    """Rows in directions as unlike as can be, by pivoted QR (Damle et al. 2019), favouring well-connected rows."""
    trust = np.clip(scores[:, 0] / (np.median(scores[:, 0]) or 1), 0, 1) ** 0.25
    chosen = linalg.qr(unit.T * trust, mode="r", pivoting=True, check_finite=False)[1][: min(count, *unit.shape)]
    words = list(unit[chosen])
    while len(words) < count:
        words.append(unit[(unit @ np.transpose(words)).max(axis=1).argmin()])
    return np.array(words)


@dataclass(frozen=True)
class ClusterQuality:
    mean_fit: float  # 1 if every cluster is a ray
    balance: float  # the smallest cluster over the largest
    max_misfit: float  # of the worst cluster, which the mean would hide; 1 if one is missing, or is a few stray rows

    @classmethod
    def from_scores(cls, scores: Array, labels: Array, count: int, criterion: Criterion) -> "ClusterQuality":
        sizes = np.bincount(labels, minlength=count)
        if criterion == "angular":  # the mean cosine with a cluster's mean direction is that mean's length
            fits = np.linalg.norm(sum_by_cluster(labels, normalize_rows(scores), count), axis=1) / np.maximum(sizes, 1)
        else:
            fits = np.array([_compute_line_fit(scores[labels == label]) for label in range(count)])
        least = max(min(3, len(labels) / (4 * count)), min(_MIN_CLUSTER_FRACTION, 0.1 / count) * len(labels))
        misfit = 1 - fits.min() if sizes.min() >= least else 1.0
        return cls(float(fits.mean()), float(sizes.min() / sizes.max()), float(misfit))


def _compute_line_fit(scores: Array) -> float:
    if len(scores) < 3 or scores.shape[1] < 2:
        return 0.0
    spreads, size = np.linalg.svd(scores - scores.mean(axis=0), compute_uv=False) ** 2, scores.shape[1]
    return float((size * spreads[0] / spreads.sum() - 1) / (size - 1)) if spreads.sum() else 1.0


def compute_prominence(misfits: dict[int, float]) -> dict[int, float]:
    """For each number of clusters, how much worse the fit is with any more.

    Merging true clusters spoils no fit, so the best fit alone would be found at too few.
    """
    usable = {count: misfit for count, misfit in misfits.items() if misfit < 1}
    ceiling = max(usable.values(), default=1)
    return {
        count: (min((m for k, m in usable.items() if k > count), default=max(ceiling, 0.1)) + _MISFIT_OFFSET)
        / (misfit + _MISFIT_OFFSET)
        for count, misfit in usable.items()
    }
