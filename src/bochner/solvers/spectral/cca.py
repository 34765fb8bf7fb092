"""Pairs of directions in two feature spaces that agree most, from the joint moments of [φ(x), ψ(y)]."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from bochner.backends.cpu.blas import to_symmetric
from bochner.solvers.spectral.eigen import compute_top_eigenpairs
from bochner.stats.moments import Moments
from bochner.types import Array

_RELATIVE_ALPHA_GRID = np.logspace(-7, 0, 15)  # of the largest eigenvalue


@dataclass(frozen=True)
class TwoViewScatter:
    left_scatter: Array
    right_scatter: Array
    cross_scatter: Array
    total_weight: float

    @classmethod
    def from_moments(cls, moments: Moments) -> "TwoViewScatter":
        own, (_, mean) = moments.sums[moments.n_components : -1, moments.n_components : -1], moments.means
        right = to_symmetric(own.T) - moments.total_weight * np.outer(mean, mean)
        return cls(
            to_symmetric(moments.compute_scatter()), right, moments.compute_cross_scatter(), moments.total_weight
        )

    def compute_stds(self, W: Array, V: Array) -> tuple[Array, Array]:
        left, right = (
            np.einsum("ij,ij->j", A, S @ A) / self.total_weight
            for A, S in [(W, self.left_scatter), (V, self.right_scatter)]
        )
        return np.sqrt(np.maximum(left, 1e-300)), np.sqrt(np.maximum(right, 1e-300))

    def compute_correlations(self, W: Array, V: Array) -> Array:
        return (
            np.einsum("ij,ij->j", W, self.cross_scatter @ V)
            / self.total_weight
            / np.prod(self.compute_stds(W, V), axis=0)
        )


def compute_singular_vectors(matrix: Array, count: int) -> tuple[Array, Array]:
    values, left = compute_top_eigenpairs(matrix @ matrix.T, count)
    return left, matrix.T @ left / np.sqrt(values)


class CcaSolver:
    """Maximise wᵀ Sxy v under wᵀ(Sxx + alpha) w = vᵀ(Syy + alpha) v = 1. Two eigendecompositions serve every alpha."""

    def __init__(self, scatters: TwoViewScatter) -> None:
        self._spectra = [
            linalg.eigh(S, driver="evd", check_finite=False) for S in (scatters.left_scatter, scatters.right_scatter)
        ]
        self._rotated_cross_scatter = self._spectra[0][1].T @ scatters.cross_scatter @ self._spectra[1][1]

    def compute_directions(self, alpha: float, count: int) -> tuple[Array, Array]:
        a, b = (1 / np.sqrt(values.clip(0)[:, None] + alpha) for values, _ in self._spectra)
        left, right = compute_singular_vectors(a * self._rotated_cross_scatter * b.T, count)
        return self._spectra[0][1] @ (a * left), self._spectra[1][1] @ (b * right)

    def select_alpha(self, held_out: TwoViewScatter, count: int) -> float:
        alphas = (_RELATIVE_ALPHA_GRID[::-1] * max(1e-12, *(values[-1] for values, _ in self._spectra))).tolist()
        return float(
            max(alphas, key=lambda alpha: held_out.compute_correlations(*self.compute_directions(alpha, count)).sum())
        )
