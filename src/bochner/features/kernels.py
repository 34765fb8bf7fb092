"""Kernels, and the spectra that Bochner's theorem gives the shift-invariant ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy import sparse

from bochner.backends.cpu.blas import whiten
from bochner.backends.dispatch import get_backend
from bochner.errors import BochnerError
from bochner.features.distances import NegativeSquaredDistance
from bochner.types import Array, Matrix, to_dense

KernelName = Literal["rbf", "laplacian", "matern", "linear", "poly", "sigmoid", "tl1", "precomputed"]
SHIFT_INVARIANT_KERNELS = ("rbf", "laplacian", "matern")


@dataclass(frozen=True)
class Kernel:
    """With r² = Σ gammaⱼ(xⱼ − zⱼ)², l = Σ gammaⱼ|xⱼ − zⱼ| and p = Σ gammaⱼxⱼzⱼ:

    rbf exp(−r²); matern of smoothness `nu`, tending to rbf as it grows; laplacian exp(−l); tl1 max(1 − l, 0);
    poly (p + coef0)^degree; sigmoid tanh(p + coef0); linear x·z. A callable maps X and Z to their matrix.
    """

    name: KernelName | Callable[[Array, Array], Array] = "rbf"
    gamma: float | Array = 1.0
    nu: float = 1.5
    degree: int = 3
    coef0: float = 1.0

    @property
    def uses_gamma(self) -> bool:
        return not callable(self.name) and self.name not in ("linear", "precomputed")

    @property
    def effective_gamma(self) -> float | Array | None:
        return self.gamma if self.uses_gamma else None

    @property
    def is_positive_definite(self) -> bool:
        """Whether it is positive definite and can be evaluated at new prototypes."""
        return self.name not in ("sigmoid", "tl1", "precomputed")

    @property
    def uses_l1_distance(self) -> bool:
        return self.name in ("laplacian", "tl1")

    def compute_default_gamma(self, variances: Array, shape: Array | float = 1.0) -> float:
        """The multiple of `shape` at which two typical rows are about one width apart."""
        spread = np.sqrt(variances) if self.uses_l1_distance else variances
        return 1 / (float(np.sum(spread * shape)) or 1.0)

    @property
    def column_factors(self) -> float | Array:
        """Multiplying the columns by these is the same as applying `gamma`."""
        return self.gamma if self.uses_l1_distance else np.sqrt(self.gamma)

    def _scale_inputs(self, X: Matrix) -> Matrix:
        factor = self.column_factors
        if sparse.issparse(X):
            return X @ sparse.diags_array(np.broadcast_to(factor, X.shape[1]))
        return X * (get_backend(X).asarray(np.asarray(factor)) if np.ndim(factor) else float(factor))

    def bind_reference_points(self, Z: Matrix) -> Callable[[Matrix], Array]:
        """The function X ↦ K(Z, X) in float64, with the work that depends on Z alone done once."""
        name, Z = self.name, Z.astype(np.float64, copy=False)
        if name in ("rbf", "matern"):
            closeness = NegativeSquaredDistance(Z, self.gamma, np.float64)
            return lambda X: self.apply_profile(closeness(X))
        scaled = self._scale_inputs(Z) if self.uses_gamma else Z

        def evaluate_kernel(X: Matrix) -> Array:
            X = (backend := get_backend(X)).asarray(X, np.float64)
            if name == "precomputed":
                (out := backend.create_empty(X.shape[::-1], np.float64))[:] = to_dense(X).T
                return out
            if callable(name):  # a user's function takes NumPy arrays
                matrix = name(to_dense(Z), np.array(backend.to_host(to_dense(X))))
                return backend.asarray(_validate_kernel_matrix(matrix, (Z.shape[0], X.shape[0])))
            reference, X = backend.get_constant(scaled), self._scale_inputs(X) if self.uses_gamma else X
            if self.uses_l1_distance:
                return self.apply_profile(-backend.compute_l1_distances(to_dense(reference), to_dense(X)))
            products = reference @ X.T
            products = np.ascontiguousarray(to_dense(products)) if backend.xp is np else products
            return products if name == "linear" else self.apply_profile(products)

        return evaluate_kernel

    def compute_diagonal(self, X: Matrix) -> Array:
        """K(x, x) for each row."""
        if self.name in SHIFT_INVARIANT_KERNELS:
            return np.ones(X.shape[0])
        parts = (X[start : start + 64] for start in range(0, X.shape[0], 64))
        return np.concatenate([self.bind_reference_points(part)(part).diagonal() for part in parts])

    def apply_profile(self, values: Array) -> Array:
        """From minus the distance (squared, unless it is the L1 distance), or from the inner product."""
        xp = get_backend(values).xp
        match self.name:
            case "rbf" | "laplacian":
                return xp.exp(values, out=values)
            case "matern":
                r = xp.sqrt((-4 * self.nu * values).clip(min=0))
                return xp.exp(-r) * {0.5: lambda: 1, 1.5: lambda: 1 + r, 2.5: lambda: 1 + r + r * r / 3}[self.nu]()
            case "tl1":
                return (1 + values).clip(min=0)
            case "poly":
                return (values + self.coef0) ** self.degree
        return xp.tanh(values + self.coef0)

    def sample_frequencies(self, count: int, width: int, rng: np.random.Generator, orthogonal: bool) -> Array:
        """Draws ξ, in radians, with E cos ξᵀ(x − z) = K(x, z)."""
        if orthogonal and self.name in ("rbf", "matern"):  # a rotation would change the laplacian's Cauchy laws
            draws = _sample_orthogonal_normal(count, width, rng)
        else:
            draws = self.sample_spectrum_entries((count, width), rng)
        return draws * self.sample_frequency_factors(count, rng)[:, None] * self.column_factors

    def sample_spectrum_entries(self, shape: int | tuple[int, int], rng: np.random.Generator) -> Array:
        """An entry of ξ is one of these, times a factor of its frequency and one of its column."""
        if self.name not in SHIFT_INVARIANT_KERNELS:
            raise BochnerError(
                f"Fourier features need one of the kernels {SHIFT_INVARIANT_KERNELS}. Use features='nystroem'."
            )
        return rng.standard_cauchy(shape) if self.name == "laplacian" else rng.standard_normal(shape)

    def sample_frequency_factors(self, count: int, rng: np.random.Generator) -> Array:
        if self.name == "matern":
            return np.sqrt(4 * self.nu / rng.chisquare(2 * self.nu, count))
        return np.full(count, 1.0 if self.name == "laplacian" else np.sqrt(2))


def _validate_kernel_matrix(matrix: Any, shape: tuple[int, int]) -> Array:
    if np.shape(matrix) != shape:
        raise BochnerError(f"A kernel function must map two matrices of rows to a matrix, here of shape {shape}.")
    return np.array(matrix, dtype=np.float64, order="C")


def _sample_orthogonal_normal(count: int, width: int, rng: np.random.Generator) -> Array:
    """Standard normal rows that are mutually orthogonal in runs of `width` (Yu et al. 2016)."""
    run = min(count, width)
    draws = rng.standard_normal((-(-count // run), width, run))
    if 2 * run <= width:  # so few draws are nearly orthogonal already, and Cholesky gives the same Q ten times sooner
        whiten(np.linalg.cholesky(draws[0].T @ draws[0], upper=True), directions := draws[0].T.copy())
    else:
        q, r = np.linalg.qr(draws)
        directions = (q * np.sign(np.diagonal(r, axis1=1, axis2=2))[:, None, :]).transpose(0, 2, 1).reshape(-1, width)
    return directions[:count] * np.sqrt(rng.chisquare(width, (count, 1)))
