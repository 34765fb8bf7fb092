"""Kernel component analysis by reweighting (Alzate and Suykens 2008), and pre-images (Mika et al. 1999)."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bochner.data.blocks import Block
from bochner.errors import BochnerError
from bochner.features.kernels import Kernel
from bochner.features.maps import FeatureLinearModel
from bochner.features.nystroem import EmpiricalKernelMap
from bochner.preprocessing.training_data import TrainingData, get_sample_weight
from bochner.solvers.lssvm.config import RobustScheme
from bochner.solvers.lssvm.dual import compute_kernel_matrix
from bochner.solvers.lssvm.robust import compute_robust_weights
from bochner.solvers.spectral.config import KpcaConfig
from bochner.solvers.spectral.eigen import (
    KernelComponents,
    compute_dual_components,
    compute_feature_moments,
    compute_primal_components,
)
from bochner.types import Array, Matrix, to_dense

_SAMPLE_ROWS, _MAX_REWEIGHTING_ITERATIONS, _CONVERGENCE_TOLERANCE = 5000, 8, 0.002
_PRE_IMAGE_STEPS, _TILE_ROWS = 40, 256


@dataclass(frozen=True)
class _RobustScaler:
    """How many robust deviations each value lies above its column's median."""

    median: Array
    scale: Array

    @classmethod
    def from_values(cls, values: Array) -> "_RobustScaler":
        spread = 1.483 * np.median(np.abs(values - (median := np.median(values, axis=0))), axis=0)
        return cls(median, np.where(spread > 1e-9, spread, np.inf))

    def __call__(self, values: Array) -> Array:
        return (values - self.median) / self.scale


@dataclass(frozen=True)
class _OutlierReweighting:
    """An edit. A row is an outlier if it lies far from the components' span, or far out along one of them."""

    kernel: Kernel
    components: KernelComponents
    scheme: RobustScheme | None
    min_score_norm: float  # a row with shorter scores gets no weight
    score_scaler: _RobustScaler
    outlyingness_scaler: _RobustScaler

    @classmethod
    def from_components(
        cls, kernel: Kernel, found: KernelComponents, scheme: RobustScheme | None, sparsity: float, X: Matrix
    ) -> "_OutlierReweighting":
        usual = _RobustScaler.from_values(scores := found.score_model(X))
        insensitive = float(np.quantile(np.linalg.norm(scores, axis=1), sparsity)) * (sparsity > 0)
        weighing = cls(kernel, found, scheme, insensitive, usual, usual)
        return replace(weighing, outlyingness_scaler=_RobustScaler.from_values(weighing._compute_outlyingness(X)[1]))

    def _compute_outlyingness(self, X: Matrix) -> tuple[Array, Array]:
        """The scores; then the squared distance from the span, up to a constant, beside the most extreme score."""
        own = self.components.score_model
        values = FeatureLinearModel(
            own.features, np.column_stack([self.components.center, own.weights]), np.append(0, own.bias)
        )(X)
        scores = values[:, 1:]
        distances = self.kernel.compute_diagonal(X) - 2 * values[:, 0] - np.square(scores).sum(axis=1)
        return scores, np.column_stack([distances, np.abs(self.score_scaler(scores)).max(axis=1, initial=0)])

    def compute_weight_factors(self, X: Matrix) -> Array:
        scores, sizes = self._compute_outlyingness(X)
        factors = np.maximum(1 - self.min_score_norm / np.maximum(np.linalg.norm(scores, axis=1), 1e-300), 0)
        return (
            factors * compute_robust_weights(self.scheme, self.outlyingness_scaler(sizes).max(axis=1))
            if self.scheme
            else factors
        )

    def __call__(self, block: Block) -> Block:
        return replace(block, weight=get_sample_weight(block) * self.compute_weight_factors(block.X))


def reweight_components(
    found: KernelComponents,
    solve: Callable[[TrainingData], KernelComponents],
    examples: TrainingData,
    kernel: Kernel,
    scheme: RobustScheme | None,
    sparsity: float,
    seed: int,
) -> KernelComponents:
    X = examples.sample(_SAMPLE_ROWS, seed).X
    factors = np.ones(X.shape[0])
    for _ in range(_MAX_REWEIGHTING_ITERATIONS if scheme else 0):
        weighing = _OutlierReweighting.from_components(kernel, found, scheme, 0, X)
        factors, before = weighing.compute_weight_factors(X), factors
        if np.abs(factors - before).mean() < _CONVERGENCE_TOLERANCE:
            break
        found = solve(examples.map_blocks(weighing))
    if sparsity:  # once only: the rows that are kept lie far out, and further rounds would follow them further
        if (
            not (weighing := _OutlierReweighting.from_components(kernel, found, scheme, sparsity, X))
            .compute_weight_factors(X)
            .any()
        ):
            raise BochnerError("No row keeps any weight. Lower sparsity.")
        found = solve(examples.map_blocks(weighing))
    return found


def compute_pre_images(found: KernelComponents, scores: Array) -> Array:
    """A point of the feature space is Σ cⱼ φ(zⱼ), and its pre-image is a fixed point of a weighted mean of the zⱼ."""
    columns = found.score_model.features
    if not (isinstance(columns, EmpiricalKernelMap) and columns.kernel.name in ("rbf", "linear")):
        raise BochnerError("Pre-images take the rbf or the linear kernel, with features='nystroem' or 'exact'.")
    Z, out = to_dense(columns.prototypes), np.empty((len(scores), columns.prototypes.shape[1]))
    against, own = columns.kernel.bind_reference_points(Z), found.score_model(Z)
    for start in range(0, len(scores), _TILE_ROWS):
        rows = slice(start, start + _TILE_ROWS)
        coefficients = found.center + scores[rows] @ found.score_model.weights.T
        if columns.kernel.name == "linear":
            out[rows] = coefficients @ Z
            continue
        best = Z[(np.square(own).sum(axis=1) - 2 * scores[rows] @ own.T).argmin(axis=1)]
        points, highest = best.copy(), np.full(len(best), -np.inf)
        for _ in range(_PRE_IMAGE_STEPS):
            terms = coefficients * against(points).T
            closeness = terms.sum(axis=1)
            if not (better := closeness > np.maximum(highest, 0) * (1 + 1e-7)).any():
                break
            best[better], highest[better] = points[better], closeness[better]
            points[better] = terms[better] @ Z / closeness[better, None]
        out[rows] = best
    return out


def _solve_dual(kernel: Kernel, count: int, seed: int, examples: TrainingData) -> KernelComponents:
    block = examples.sample(len(examples), seed)
    return compute_dual_components(
        compute_kernel_matrix(kernel, block), get_sample_weight(block), EmpiricalKernelMap(kernel, block.X), count
    )


def fit_kpca(data: TrainingData, config: KpcaConfig) -> tuple[Kernel, KernelComponents]:
    seed, count = config.seed, config.n_components
    kernel = config.build_kernel(config.gamma, data, seed)
    features = None if config.features == "exact" else config.build_feature_map(kernel, data, seed)

    def solve(rows: TrainingData) -> KernelComponents:
        if features is None:
            return _solve_dual(kernel, count, seed, rows)
        return compute_primal_components(compute_feature_moments(rows, features, seed), features, count)

    if config.robust or config.sparsity:
        return kernel, reweight_components(solve(data), solve, data, kernel, config.robust, config.sparsity, seed)
    return kernel, solve(data)
