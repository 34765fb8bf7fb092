"""Metrics of clusterings and projections, as sums over blocks."""

from dataclasses import dataclass

import numpy as np

from bochner.types import Array


@dataclass(frozen=True)
class ClusteringAccumulator:
    contingency_table: Array  # (classes, clusters), with one row if there are no classes

    @classmethod
    def from_labels(cls, labels: Array, clusters: int, y: Array | None, classes: int) -> "ClusteringAccumulator":
        cells = labels if y is None else y.astype(np.intp) * clusters + labels
        return cls(np.bincount(cells, minlength=max(1, classes) * clusters).reshape(-1, clusters))

    def merge(self, other: "ClusteringAccumulator") -> "ClusteringAccumulator":
        return ClusteringAccumulator(self.contingency_table + other.contingency_table)

    def compute_metrics(self) -> dict[str, object]:
        """Against classes: the adjusted Rand index, and mutual information over the mean of the entropies."""
        table, sizes = self.contingency_table.astype(float), self.contingency_table.sum(axis=0)
        found: dict[str, object] = {
            "rows": int(sizes.sum()),
            "clusters": int(np.count_nonzero(sizes)),
            "sizes": sizes.tolist(),
        }
        if len(table) == 1:
            return found
        margins = table.sum(axis=1), table.sum(axis=0), table.ravel()
        (left, right, both), total = (m @ (m - 1) for m in margins), table.sum()
        chance = left * right / max(1, total * (total - 1))
        *entropies, joint = (-(m[m > 0] / total) @ np.log(m[m > 0] / total) for m in margins)
        ari = (both - chance) / spare if (spare := (left + right) / 2 - chance) else 1.0
        return found | {"ari": float(ari), "nmi": float(2 - 2 * joint / sum(entropies)) if sum(entropies) else 1.0}


@dataclass(frozen=True)
class VarianceAccumulator:
    row_count: int
    score_sum: Array
    score_square_sum: Array

    @classmethod
    def from_scores(cls, scores: Array) -> "VarianceAccumulator":
        return cls(len(scores), scores.sum(axis=0), np.square(scores).sum(axis=0))

    def merge(self, other: "VarianceAccumulator") -> "VarianceAccumulator":
        return VarianceAccumulator(
            self.row_count + other.row_count,
            self.score_sum + other.score_sum,
            self.score_square_sum + other.score_square_sum,
        )

    def compute_metrics(self) -> dict[str, object]:
        variances = self.score_square_sum / self.row_count - (self.score_sum / self.row_count) ** 2
        return {"rows": self.row_count, "variance": float(variances.sum()), "variances": variances.tolist()}


@dataclass(frozen=True)
class CorrelationAccumulator:
    row_count: int
    sums: Array  # Σ w z zᵀ for z = (a, b, 1), for each pair of columns

    @classmethod
    def from_scores(cls, left: Array, right: Array, weight: Array) -> "CorrelationAccumulator":
        z = np.stack([left, right, np.ones_like(left)])
        return cls(len(left), np.einsum("anc,bnc,n->abc", z, z, weight))

    def merge(self, other: "CorrelationAccumulator") -> "CorrelationAccumulator":
        return CorrelationAccumulator(self.row_count + other.row_count, self.sums + other.sums)

    def compute_metrics(self) -> dict[str, object]:
        scatter = self.sums[:2, :2] - self.sums[:2, 2:] * self.sums[2:, :2] / self.sums[2, 2]
        correlations = scatter[0, 1] / np.sqrt(np.maximum(scatter[0, 0] * scatter[1, 1], 1e-300))
        return {
            "rows": self.row_count,
            "correlation": float(correlations.mean()),
            "correlations": correlations.tolist(),
        }


@dataclass(frozen=True)
class ProbabilityMassAccumulator:
    row_count: int
    mass: float

    def merge(self, other: "ProbabilityMassAccumulator") -> "ProbabilityMassAccumulator":
        return ProbabilityMassAccumulator(self.row_count + other.row_count, self.mass + other.mass)

    def compute_metrics(self) -> dict[str, object]:
        return {"rows": self.row_count, "mass": self.mass}
