"""The dual LS-SVM (the paper's eq. 3) on a dense kernel matrix: (K + alpha/v) a + b = y, Σ a = 0.

With C the inverse of that system, a = Cy, and row i left out would have the residual aᵢ/Cᵢᵢ.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from bochner.backends.cpu.blas import add_gram, factorize_cholesky, invert_triangular, to_symmetric
from bochner.backends.cpu.compiling import REASSOCIATION_FLAGS, compile_jit
from bochner.data.blocks import Block
from bochner.data.folds import find_holdout_key, get_fold_keys
from bochner.engine.executors import get_local_executor
from bochner.engine.resources import use_all_blas_threads
from bochner.features.kernels import SHIFT_INVARIANT_KERNELS, Kernel
from bochner.features.maps import FeatureMap
from bochner.features.nystroem import EmpiricalKernelMap
from bochner.preprocessing.training_data import get_sample_weight, get_targets
from bochner.solvers.lssvm.holdout import compute_leverage_factors, find_distinct_rows
from bochner.solvers.lssvm.result import MAX_LEVERAGE_ROWS, SolverResult, compute_leave_one_out
from bochner.solvers.precision import Precision, select_scoring_dtype
from bochner.types import Array, Matrix

_MAX_CHOLESKY_ALPHAS = 4  # beyond this many, one eigendecomposition is cheaper than a factor for each
_STRIPE_ROWS = 256
_FLOAT64_ONLY_MAX_ROWS = 3000
_MAX_MERGED_ROWS = 3000  # merging copies takes a second matrix


@dataclass(frozen=True)
class DualSolution:
    alpha: float
    coefficients: Array
    bias: Array
    out_of_sample_predictions: Block

    @property
    def mean_squared_error(self) -> float:
        squares = ((self.out_of_sample_predictions.X - get_targets(self.out_of_sample_predictions)) ** 2).sum(axis=1)
        return float(np.average(squares, weights=get_sample_weight(self.out_of_sample_predictions)))


def iter_dual_path(
    matrix: Array, block: Block, alphas: Array, most_unseen: int | None = None
) -> Iterator[DualSolution]:
    """The solution for each penalty. Only the upper triangle of `matrix` is read; no weight may be zero.

    With `most_unseen`, only so many of the last rows are left out in turn, which saves inverting the whole factor.
    """
    last, v = slice(-most_unseen if most_unseen else None, None), get_sample_weight(block)
    factors = compute_leverage_factors(block)
    if len(block) > _MAX_MERGED_ROWS or v.min() < 0 or factors.max() <= 1:
        yield from _solve_path(matrix, block, alphas, last, factors)
        return
    # Copies make the matrix singular, and under small penalties rounding would then swamp their residuals.
    firsts, index = find_distinct_rows(block)
    totals = np.bincount(index, v)
    merged, merged_factors = replace(block[firsts], weight=totals), np.minimum(factors[firsts], 1)
    for solution in _solve_path(matrix[np.ix_(firsts, firsts)], merged, alphas, slice(None), merged_factors):
        coefficients = solution.coefficients[index] * (v / totals[index])[:, None]
        unseen = replace(solution.out_of_sample_predictions[index], weight=block.weight)[last]
        yield replace(solution, coefficients=coefficients, out_of_sample_predictions=unseen)


def _solve_path(matrix: Array, block: Block, alphas: Array, last: slice, factors: Array) -> Iterator[DualSolution]:
    Y, v = get_targets(block), get_sample_weight(block)
    right = np.column_stack([Y, np.ones(len(Y))])
    spectral = len(alphas) > _MAX_CHOLESKY_ALPHAS and (v > 0).all()
    inverses = (
        _solve_eigendecomposition(matrix, right, v, alphas)
        if spectral
        else _solve_cholesky(matrix, right, v, alphas, last)
    )
    for alpha, (solved, diagonal) in zip(alphas.tolist(), inverses, strict=True):
        (coefficients, bias), ridge = apply_zero_sum_constraint(solved), alpha / v[last]
        diagonal = diagonal[last] - solved[last, -1] ** 2 / solved[:, -1].sum()
        unseen, _ = compute_leave_one_out(
            block[last], coefficients[last] * ridge[:, None], (1 - diagonal * ridge) * factors[last]
        )
        yield DualSolution(alpha, coefficients, bias, unseen)


def validate_dual_path(matrix: Array, block: Block, alphas: Array, exchangeable: bool) -> Iterator[DualSolution]:
    """`iter_dual_path` for its unseen scores. Unless rows are `exchangeable`, the last fold is held out as a whole."""
    if exchangeable or (holdout_key := find_holdout_key(block)) is None:
        yield from iter_dual_path(matrix, block, alphas)
        return
    training, held = (
        np.flatnonzero(get_fold_keys(block) < holdout_key),
        np.flatnonzero(get_fold_keys(block) >= holdout_key),
    )
    cross = np.where(held[:, None] < training, matrix[np.ix_(held, training)], matrix[np.ix_(training, held)].T)
    Y, v = get_targets(block)[held], get_sample_weight(block)[held]
    for solution in iter_dual_path(matrix[np.ix_(training, training)], block[training], alphas, 1):
        yield replace(solution, out_of_sample_predictions=Block(cross @ solution.coefficients + solution.bias, Y, v))


def apply_zero_sum_constraint(solved: Array) -> tuple[Array, Array]:
    """The coefficients and the bias, from (K + alpha/v)⁻¹ [Y 1]."""
    bias = solved[:, :-1].sum(axis=0) / solved[:, -1].sum()
    return solved[:, :-1] - np.outer(solved[:, -1], bias), bias


def _solve_cholesky(matrix: Array, right: Array, v: Array, alphas: Array, last: slice) -> Iterator[tuple[Array, Array]]:
    for alpha in alphas:
        system = matrix.copy()
        system[np.diag_indices_from(system)] += alpha / v
        if factorize_cholesky(system):
            solved = linalg.cho_solve((system.T, True), right.astype(system.dtype), check_finite=False)
            yield (
                solved.astype(np.float64),
                _sum_upper_row_squares(invert_triangular(np.ascontiguousarray(system[last, last]))),
            )
        else:  # an indefinite kernel, or negative weights; SciPy 1.17 can crash when it inverts those in place
            inverse = linalg.inv(to_symmetric(matrix.T) + np.diag(alpha / v), check_finite=False)
            yield inverse @ right, inverse.diagonal()


@compile_jit(fastmath=REASSOCIATION_FLAGS)
def _sum_upper_row_squares(matrix: Array) -> Array:
    """The sum of squares of each row, from the diagonal on."""
    sums = np.zeros(len(matrix))
    for i in range(len(matrix)):
        for value in matrix[i, i:]:
            sums[i] += value * value
    return sums


def _solve_eigendecomposition(matrix: Array, right: Array, v: Array, alphas: Array) -> Iterator[tuple[Array, Array]]:
    root = np.sqrt(v)[:, None]
    values, vectors = linalg.eigh((matrix * root * root.T).T, overwrite_a=True, check_finite=False, driver="evd")
    vectors *= root
    gains, rotated = 1 / (values[:, None] + alphas), vectors.T @ right
    solved = (vectors @ (gains[:, :, None] * rotated[:, None, :]).reshape(len(v), -1)).reshape(len(v), len(alphas), -1)
    return zip(solved.transpose(1, 0, 2), (np.square(vectors, out=vectors) @ gains).T, strict=True)


def _select_best_solution(
    matrix: Array, block: Block, alphas: Array, exchangeable: bool
) -> tuple[DualSolution, dict[str, Array]]:
    if exchangeable:
        solutions = list(iter_dual_path(matrix, block, alphas, MAX_LEVERAGE_ROWS if len(alphas) == 1 else None))
    else:
        solutions = list(validate_dual_path(matrix, block, alphas, exchangeable))
    errors = np.array([solution.mean_squared_error for solution in solutions])
    best = solutions[int(errors.argmin())]
    if not exchangeable:
        best = replace(
            next(iter_dual_path(matrix, block, np.array([best.alpha]), 1)),
            out_of_sample_predictions=best.out_of_sample_predictions,
        )
    return best, {"cv_errors": errors} if len(alphas) > 1 else {}


def _get_left_out_inputs(block: Block, solution: DualSolution, exchangeable: bool) -> Matrix | None:
    return block.X[-len(solution.out_of_sample_predictions) :] if exchangeable else None


def compute_kernel_matrix(kernel: Kernel, block: Block, whole: bool = True, dtype: type = np.float64) -> Array:
    """Unless `whole`, only the upper triangle is filled in."""
    if kernel.name == "precomputed":  # its columns are all the training rows, in their own order
        return kernel.bind_reference_points(block.X)(block.X)[block.row]
    X = block.X
    matrix: Array = np.zeros((len(block), len(block)), dtype)

    def fill_stripe(start: int) -> None:
        rows, columns = (
            slice(start, start + _STRIPE_ROWS),
            kernel.bind_reference_points(X[start : start + _STRIPE_ROWS]),
        )
        for first in range(start, len(block), 2 * _STRIPE_ROWS):
            others = slice(first, first + 2 * _STRIPE_ROWS)
            matrix[rows, others] = tile = columns(X[others])
            if whole:
                matrix[others, rows] = tile.T

    get_local_executor().run_for_each(fill_stripe, range(0, len(block), _STRIPE_ROWS))
    return matrix


def solve_exact(
    kernel: Kernel, block: Block, alphas: Array, precision: Precision, exchangeable: bool = True
) -> SolverResult:
    is_large = len(block) > _FLOAT64_ONLY_MAX_ROWS and len(alphas) == 1 and kernel.name in SHIFT_INVARIANT_KERNELS
    # Scores come from kernel values that were never rounded, so the penalty needs a wider margin here.
    dtype = np.float32 if is_large and precision != "float64" and is_float32_safe(block, alphas[0] / 4) else np.float64
    matrix = compute_kernel_matrix(kernel, block, whole=False, dtype=dtype)
    with use_all_blas_threads(2 * len(block)):
        best, report = _select_best_solution(matrix, block, alphas, exchangeable)
    coefficients, prototypes = best.coefficients, block.X
    if kernel.name == "precomputed":
        coefficients, prototypes = (
            np.zeros((block.X.shape[1], coefficients.shape[1])),
            np.empty((block.X.shape[1], 0)),
        )
        coefficients[block.row] = best.coefficients
    expansion = EmpiricalKernelMap(kernel, prototypes).build_linear_model(coefficients, best.bias)
    details = {"solver": "gram", "products": matrix.dtype.name}
    return SolverResult(
        expansion,
        best.alpha,
        np.float64,
        best.out_of_sample_predictions,
        details | report,
        out_of_sample_inputs=_get_left_out_inputs(block, best, exchangeable),
    )


def compute_row_gram(Phi: Array) -> Array:
    """The upper triangle of ΦΦᵀ."""
    add_gram(matrix := np.zeros((len(Phi),) * 2, Phi.dtype), Phi)
    return matrix


def is_float32_safe(block: Block, alpha: float) -> bool:
    """Whether this penalty hides the rounding of ΦΦᵀ in float32, and the rows are enough for that to save time."""
    return len(block) > 256 and alpha > 1e-5 * np.abs(get_sample_weight(block)).sum()


def solve_row_gram(
    features: FeatureMap, block: Block, alphas: Array, precision: Precision, exchangeable: bool = True
) -> SolverResult:
    """The primal solution through ΦΦᵀ, which is the smaller matrix when features outnumber rows."""
    safe = features.is_explicit and is_float32_safe(block, alphas.min())
    dtype = np.float32 if precision == "float32" or (precision == "auto" and safe) else np.float64
    Phi = features(block.X.astype(dtype, copy=False))
    with use_all_blas_threads(2 * len(block)):  # all on SciPy's BLAS, so even a small matrix gains
        best, report = _select_best_solution(compute_row_gram(Phi), block, alphas, exchangeable)
    weights = (Phi.T @ best.coefficients.astype(dtype)).astype(np.float64)
    scoring = np.float64 if dtype is np.float64 else select_scoring_dtype(weights, precision)
    details = {"solver": "gram", "products": np.dtype(dtype).name, "passes": 1}
    return SolverResult(
        features.build_linear_model(weights, best.bias),
        best.alpha,
        scoring,
        best.out_of_sample_predictions,
        details | report,
        out_of_sample_inputs=_get_left_out_inputs(block, best, exchangeable),
    )
