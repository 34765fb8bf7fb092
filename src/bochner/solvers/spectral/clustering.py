"""Kernel spectral clustering, and the choice of its width and number of clusters on validation rows."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bochner.data.blocks import Block
from bochner.engine.executors import get_local_executor
from bochner.features.distances import NegativeSquaredDistance
from bochner.features.kernels import Kernel
from bochner.features.maps import FeatureLinearModel
from bochner.features.nystroem import EmpiricalKernelMap, NystroemMap
from bochner.inputs.mapping import apply_on_threads
from bochner.preprocessing.training_data import TrainingData, get_sample_weight
from bochner.solvers.lssvm.dual import compute_kernel_matrix
from bochner.solvers.spectral.codebooks import ClusterQuality, Codebook, Criterion, Decoding, compute_prominence
from bochner.solvers.spectral.eigen import (
    DegreeNormalizer,
    KernelComponents,
    compute_dual_components,
    compute_feature_moments,
    compute_primal_components,
)
from bochner.types import Array, Matrix, to_dense

_GAMMA_STEP = 2.0
_MAX_GAMMA_CANDIDATES = 14
_MAX_NEIGHBOR_EXPONENT = 3.0  # the kernel falls to exp(−3) across a chance gap
_MIN_DEGREE_FRACTION = 0.05  # of the degree that all but a hundredth of the training rows have


def _add_degree_column(components: KernelComponents, degree: Array, mean_degree: float) -> FeatureLinearModel:
    """The degree, then each e, scaled so that e over the degree has unit variance."""
    scores, scale = components.score_model, np.sqrt(mean_degree / np.abs(components.eigenvalues))
    return FeatureLinearModel(
        scores.features, np.column_stack([degree, scores.weights * scale]), np.append(0, scores.bias * scale)
    )


def fit_dual_score_model(kernel: Kernel, block: Block, count: int) -> tuple[FeatureLinearModel, Array]:
    """The scores of `count` clusters, and their eigenvalues."""
    matrix, v = compute_kernel_matrix(kernel, block), get_sample_weight(block)
    degrees = np.maximum(matrix @ v, 1e-300)
    found = compute_dual_components(matrix, v / degrees, EmpiricalKernelMap(kernel, block.X), count - 1)
    return _add_degree_column(found, v / v.sum(), degrees @ v / v.sum() ** 2), found.eigenvalues


def fit_primal_score_model(
    examples: TrainingData, features: NystroemMap, count: int, pairs: Any, seed: int
) -> tuple[FeatureLinearModel, Array]:
    """`pairs` holds encoded rows (A, B, sign), each of which must have e(a)/degree(a) = sign · e(b)/degree(b)."""
    degrees = DegreeNormalizer.from_training_data(examples, features)
    moments, forbidden = compute_feature_moments(examples.map_blocks(degrees), features, seed), None
    if pairs:
        a, b = (
            (features(X) - moments.means[0]) / np.maximum(degrees.relative_degree_model(X), degrees.degree_floor)
            for X in pairs[:2]
        )
        forbidden = (a - pairs[2][:, None] * b).T
    found = compute_primal_components(moments, features, count - 1, forbidden)
    return _add_degree_column(
        found, degrees.relative_degree_model.weights[:, 0], degrees.mean_degree
    ), found.eigenvalues


@dataclass(frozen=True)
class ClusterAssigner:
    score_model: FeatureLinearModel
    codebook: Codebook
    min_degree: float  # below this degree the scores say nothing, and a row joins its nearest prototype
    prototype_labels: Array

    @classmethod
    def fit(cls, scores: FeatureLinearModel, X: Matrix, count: int, decoding: Decoding) -> "ClusterAssigner":
        columns = scores.features
        values = apply_on_threads(scores, X, columns.flops_per_row)
        assert isinstance(columns, EmpiricalKernelMap)
        codebook, min_degree = (
            Codebook.fit(values, count, decoding),
            _MIN_DEGREE_FRACTION * np.quantile(values[:, 0], 0.01),
        )
        return cls(scores, codebook, max(float(min_degree), 0.0), codebook(scores(columns.prototypes)))

    def __call__(self, X: Matrix) -> Array:
        values, columns = self.score_model(X), self.score_model.features
        labels, far = self.codebook(values), np.flatnonzero(values[:, 0] <= self.min_degree)
        if len(far):
            assert isinstance(columns, EmpiricalKernelMap)
            closeness = NegativeSquaredDistance(columns.prototypes, columns.kernel.gamma, np.float64)
            for rows in np.array_split(far, 1 + len(far) // 512):
                labels[rows] = self.prototype_labels[closeness(X[rows]).argmax(axis=0)]
        return labels


@dataclass(frozen=True)
class ClusteringCandidate:
    cluster_count: int
    kernel: Kernel | None  # None on a neighbor graph
    quality: ClusterQuality

    @property
    def selection_loss(self) -> float:
        """The balance decides only among fits that are alike."""
        return self.quality.max_misfit + 0.002 * (1 - self.quality.balance)


def build_candidate_kernels(kernel: Kernel, X: Matrix, prototypes: Matrix) -> list[Kernel]:
    """From `kernel` down to the narrowest that bridges the chance gaps among the rows and among the prototypes."""
    from sklearn.neighbors import NearestNeighbors

    power = 1 if kernel.uses_l1_distance else 2

    def compute_neighbor_distance(rows: Matrix, neighbours: int, share: float) -> float:
        if len(points := np.unique(to_dense(rows), axis=0)) < 3:
            return np.inf
        search = NearestNeighbors(n_neighbors=min(neighbours, len(points) // 3), p=power).fit(points)
        return float(np.quantile(search.kneighbors()[0][:, -1], share)) ** power

    # The widest chance gap among n rows on a line spans about ln n of their usual spacings.
    narrowest = min(
        _MAX_NEIGHBOR_EXPONENT / compute_neighbor_distance(X, round(2 * np.log(X.shape[0])), 0.9),
        1 / compute_neighbor_distance(prototypes, 2, 0.5),
    )
    ratio = max(narrowest / float(kernel.gamma), 8)
    steps = int(np.clip(np.log(ratio) / np.log(_GAMMA_STEP) + 2, 4, _MAX_GAMMA_CANDIDATES))
    return [replace(kernel, gamma=kernel.gamma * factor) for factor in np.geomspace(1, ratio, steps).tolist()]


def _evaluate_kernel(
    prototypes: Matrix, training: TrainingData, validation: Matrix, counts: range, criterion: Criterion, kernel: Kernel
) -> list[ClusteringCandidate]:
    scores = fit_primal_score_model(training, NystroemMap.from_prototypes(kernel, prototypes), counts[-1], None, 0)[0](
        validation
    )
    found = []
    for count in (count for count in counts if count <= scores.shape[1]):
        own = scores[:, :count]
        found.append(
            ClusteringCandidate(
                count, kernel, ClusterQuality.from_scores(own, Codebook.fit(own, count)(own), count, criterion)
            )
        )
    return found


def select_candidates_by_count(
    examples: TrainingData,
    sample: Block,
    prototypes: Matrix,
    kernels: list[Kernel],
    counts: range,
    criterion: Criterion,
) -> dict[int, ClusteringCandidate]:
    """The best width for each number of clusters. A quarter of a large sample only validates."""
    cut = len(sample) * 3 // 4 if len(sample) >= 2000 else None
    step = partial(
        _evaluate_kernel, prototypes, examples.with_encoded_block(sample[:cut]), sample.X[cut:], counts, criterion
    )
    tried = [candidate for found in get_local_executor().map(step, kernels) for candidate in found]
    by_count = {count: [c for c in tried if c.cluster_count == count] for count in counts}
    return {count: _select_smallest_gamma(own) for count, own in by_count.items() if own}


def _select_smallest_gamma(tried: list[ClusteringCandidate]) -> ClusteringCandidate:
    """Of widths that fit alike, the widest generalises best."""
    least = min(candidate.selection_loss for candidate in tried)
    return next(candidate for candidate in tried if candidate.selection_loss <= 1.1 * least + 0.001)


def select_most_prominent(found: dict[int, ClusteringCandidate], largest: int) -> ClusteringCandidate | None:
    ratios = compute_prominence({count: candidate.quality.max_misfit for count, candidate in found.items()})
    allowed = [count for count in ratios if count <= largest]
    return found[max(allowed, key=ratios.__getitem__)] if allowed else None
