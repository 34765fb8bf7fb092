"""Weighted kernel PCA, the core of the unsupervised models: maximise Σ v e² for scores e = wᵀφ(x) + b, ‖w‖ = 1.

With v = 1 it is kernel PCA, and with v = 1/degree kernel spectral clustering.
"""

import operator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh

from bochner.backends.cpu.blas import to_symmetric
from bochner.data.blocks import Block
from bochner.engine.resources import use_all_blas_threads
from bochner.errors import BochnerError
from bochner.features.maps import FeatureLinearModel, FeatureMap
from bochner.preprocessing.training_data import TrainingData, get_sample_weight
from bochner.solvers.lssvm.passes import sum_moments
from bochner.stats.moments import Moments
from bochner.types import Array

_LANCZOS_SIZE_THRESHOLD = 800
FLOAT32_MIN_FLOPS = 2e10  # operations
_EIGENVALUE_TOLERANCE = 1e-12  # of the largest eigenvalue


@dataclass(frozen=True)
class KernelComponents:
    score_model: FeatureLinearModel
    eigenvalues: Array  # Σ v e² of each
    center: Array  # the weighted mean of φ, on the basis of `score_model`


def _build_symmetric_operator(matrix: Array) -> LinearOperator:
    """It reads only the lower triangle."""
    lower = matrix.flags.f_contiguous
    stored, symv = matrix if lower else np.ascontiguousarray(matrix).T, linalg.get_blas_funcs("symv", (matrix,))
    return LinearOperator(matrix.shape, lambda x: symv(1.0, stored, x, lower=lower), dtype=matrix.dtype)


def _solve_lanczos(matrix: Array | LinearOperator, count: int, tol: float) -> tuple[Array, Array] | None:
    """None for an array on which the dense solver is faster: a small one, or one with clustered eigenvalues."""
    size = matrix.shape[0]
    start = np.random.default_rng(0).standard_normal(size)
    if not isinstance(matrix, np.ndarray):
        return eigsh(matrix, count, v0=start, tol=tol)
    if size > max(_LANCZOS_SIZE_THRESHOLD, 20 * count):
        with suppress(ArpackNoConvergence):  # each restart takes at least 10 matrix-vector products
            return eigsh(_build_symmetric_operator(matrix), count, v0=start, tol=tol, maxiter=size // max(10, count))
    return None


def _solve_dense(matrix: Any, count: int, definite: bool) -> tuple[Array, Array]:
    size = len(matrix)
    index_range = (size - count, size - 1) if definite and 4 * count < size else None
    return linalg.eigh(matrix, subset_by_index=index_range, check_finite=False)


def compute_top_eigenpairs(
    matrix: Array | LinearOperator, count: int, definite: bool = True, tol: float = 1e-10
) -> tuple[Array, Array]:
    """The eigenpairs of largest size, from a matrix's lower triangle. Negligible ones are left out."""
    size, count = matrix.shape[0], min(count, matrix.shape[0])
    with use_all_blas_threads(size):
        values, vectors = _solve_lanczos(matrix, count, tol) or _solve_dense(matrix, count, definite)
    order = np.argsort(-(values if definite else np.abs(values)), kind="stable")[:count]
    order = order[np.abs(values[order]) > _EIGENVALUE_TOLERANCE * max(np.abs(values).max(), _EIGENVALUE_TOLERANCE)]
    vectors = vectors[:, order]
    return values[order], vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(len(order))])


def drop_targets(block: Block) -> Block:
    return replace(block, y=np.empty((len(block), 0)))


def _select_product_dtype(examples: TrainingData, features: FeatureMap, exactly: bool) -> type:
    """The rounding of float32 hardly moves the leading eigenvectors, so long sums take it."""
    long = len(examples) * (features.n_components**2 + features.flops_per_row) > FLOAT32_MIN_FLOPS
    return np.float32 if long and not exactly else np.float64


def compute_feature_moments(examples: TrainingData, features: FeatureMap, seed: int, exactly: bool = False) -> Moments:
    shift, dtype = (
        features(examples.sample(256, seed).X).mean(axis=0),
        _select_product_dtype(examples, features, exactly),
    )
    return sum_moments(examples.map_blocks(drop_targets).encode_rows(dtype), features, shift, dtype, "Summing ΦᵀΦ")[0]


def compute_primal_components(
    moments: Moments, features: FeatureMap, count: int, forbidden: Array | None = None
) -> KernelComponents:
    """Each w is orthogonal to the columns of `forbidden`."""
    scatter, mean = moments.compute_scatter(), moments.means[0]
    if forbidden is not None:
        allowed = linalg.null_space(forbidden.T, rcond=1e-8)
        if not allowed.size:
            raise BochnerError("There are more pairs than the basis can honour. Raise n_basis.")
        values, vectors = compute_top_eigenpairs(allowed.T @ to_symmetric(scatter) @ allowed, count)
        vectors = allowed @ vectors
    else:
        values, vectors = compute_top_eigenpairs(scatter, count)
    return KernelComponents(
        features.build_linear_model(vectors, -mean @ vectors), values, to_basis_coefficients(features, mean)
    )


def to_basis_coefficients(features: FeatureMap, vector: Array) -> Array:
    """A point of the feature space, as coefficients on the basis that the map's expansions use."""
    return features.build_linear_model(vector[:, None], np.zeros(1)).weights[:, 0]


def compute_dual_components(matrix: Array, v: Array, columns: Any, count: int) -> KernelComponents:
    """V M Ω α = λ α, solved in its symmetric form. `matrix` is Ω at the prototypes of `columns`."""
    shares, root = v / v.sum(), np.sqrt(v)
    means = matrix @ shares
    centred = matrix - means
    centred -= (means - means @ shares)[:, None]
    centred *= root
    centred *= root[:, None]
    values, vectors = compute_top_eigenpairs(centred, count, definite=columns.kernel.is_positive_definite)
    alphas = vectors * root[:, None] / np.sqrt(np.abs(values))
    return KernelComponents(columns.build_linear_model(alphas, -means @ alphas), values, shares)


def _sum_features(features: FeatureMap, block: Block) -> Array:
    return features.compute_negative_gradient(
        block.X, np.ones((len(block), 1)), get_sample_weight(block), np.zeros((features.n_components + 1, 1))
    )


@dataclass(frozen=True)
class DegreeNormalizer:
    """A row's mean kernel value with the training rows. As an edit, it divides each weight by the row's degree."""

    relative_degree_model: FeatureLinearModel
    mean_degree: float
    total_weight: float  # of all the rows
    degree_floor: float

    @classmethod
    def from_training_data(
        cls, examples: TrainingData, features: FeatureMap, exactly: bool = False
    ) -> "DegreeNormalizer":
        step, dtype = partial(_sum_features, features), _select_product_dtype(examples, features, exactly)
        sums = examples.encode_rows(dtype).map_reduce(
            step, operator.add, flops_per_row=features.flops_per_row, title="Degrees"
        )
        mean = sums[:-1] / sums[-1]
        size = float(np.sum(mean**2))
        # A row far from all prototypes can get a degree below its own share, or even below nothing.
        return cls(
            features.build_linear_model(mean, np.zeros(1)),
            size,
            float(sums[-1, 0]),
            min(0.5 / len(examples), 0.01 * size),
        )

    def __call__(self, block: Block) -> Block:
        degrees = np.maximum(self.relative_degree_model(block.X)[:, 0], self.degree_floor) * self.total_weight
        return replace(block, weight=get_sample_weight(block) / degrees)
