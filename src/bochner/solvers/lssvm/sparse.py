"""LS-SVMs with few weights, from the same sums: the penalty alpha Σ |w|^power, and pruning by reweighting.

With Nyström features the weights are those on the prototypes, so a zero drops a prototype.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import linalg

from bochner.backends.cpu.blas import to_symmetric
from bochner.data.folds import find_holdout_key, get_fold_keys
from bochner.errors import BochnerError
from bochner.features.maps import FeatureMap
from bochner.features.nystroem import EmpiricalKernelMap, NystroemMap
from bochner.preprocessing.training_data import TrainingData
from bochner.solvers.lasso import solve_lasso
from bochner.solvers.lssvm.passes import sum_moments
from bochner.solvers.lssvm.primal import build_solver_result
from bochner.solvers.lssvm.result import SolverResult
from bochner.stats.moments import Moments
from bochner.types import Array

_MAX_ITERATIONS, _CONVERGENCE_TOLERANCE = 500, 1e-12
_ALPHA_STEP, _MAX_ALPHA_CANDIDATES = 10**0.5, 14
_PRUNING_GROWTH, _PRUNING_THRESHOLD = 1.3, 1e-6
ScatterSolver = Callable[[Array, Array], Array]


def _solve_scaled_ridge(scatter: Array, cross: Array, stretch: Array, alpha: float) -> Array:
    """Ridge with the penalty alpha Σ (w/stretch)², in a form that bears a stretch of zero."""
    system = scatter * stretch * stretch[:, None]
    system[np.diag_indices_from(system)] += max(alpha, 1e-14 * system.trace())
    return stretch[:, None] * linalg.cho_solve(linalg.cho_factor(system, overwrite_a=True), stretch[:, None] * cross)


def solve_power_penalty(scatter: Array, cross: Array, alpha: float, power: float) -> Array:
    """Each step bounds |w|^power by the parabola that touches it at the last w."""
    columns = []
    for c in cross.T[:, :, None]:
        w = _solve_scaled_ridge(scatter, c, np.ones(len(c)), alpha)
        for _ in range(_MAX_ITERATIONS):
            w, before = _solve_scaled_ridge(scatter, c, np.abs(w[:, 0]) ** (1 - power / 2), alpha * power / 2), w
            if ((w - before).T @ scatter @ (w - before)).item() <= _CONVERGENCE_TOLERANCE * abs((w.T @ c).item()):
                break
        columns.append(w)
    return np.hstack(columns)


def solve_pruned(scatter: Array, cross: Array, penalty: Array, keep: int) -> Array:
    """Reweighting by 1/w² drives weights to zero (Mall and Suykens 2015). The last `keep` get the usual fit."""

    def solve_subset(own: Array) -> Array:
        return np.linalg.lstsq((scatter + penalty)[np.ix_(own, own)], cross[own], rcond=1e-15)[0]

    alive = np.arange(len(scatter))
    W = solve_subset(alive)
    strength = 1e-7 * abs(np.sum(W * cross)) / keep
    while len(alive) > keep and strength > 0:
        W = _solve_scaled_ridge(scatter[np.ix_(alive, alive)], cross[alive], np.linalg.norm(W, axis=1), strength)
        effects = np.linalg.norm(W, axis=1) * np.sqrt(scatter.diagonal()[alive].clip(0))
        kept = np.sort(np.argsort(-effects)[: max(keep, np.count_nonzero(effects**2 > _PRUNING_THRESHOLD * strength))])
        alive, W, strength = alive[kept], W[kept], strength * _PRUNING_GROWTH
    weights = np.zeros_like(cross)
    weights[alive[:keep]] = solve_subset(alive[:keep])
    return weights


def _solve_with_bias(solve: ScatterSolver, moments: Moments) -> Array:
    weights, (features, targets) = (
        solve(to_symmetric(moments.compute_scatter()), moments.compute_cross_scatter()),
        moments.means,
    )
    return np.vstack([weights, targets - features @ weights])


def _select_alpha(solver: Callable[[float], ScatterSolver], training: Moments, held: Moments) -> float:
    """Down from the penalty that leaves nothing, until the held-out error has twice failed to fall."""
    alpha, errors = 2 * float(np.abs(training.compute_cross_scatter()).max()) or 1.0, dict[float, float]()
    while len(errors) < _MAX_ALPHA_CANDIDATES:
        weights = _solve_with_bias(solver(alpha := alpha / _ALPHA_STEP), training)
        errors[alpha] = held.compute_squared_errors(weights[None, :-1], weights[None, -1])[0]
        if len(seen := list(errors.values())) > 2 and min(seen[-2:]) > 0.998 * min(seen[:-2]):
            break
    return min(errors, key=errors.__getitem__)


def solve_sparse(
    features: FeatureMap,
    alpha: float | None,
    power: float,
    keep: int | None,
    seed: int,
    examples: TrainingData,
    device: str = "cpu",
) -> SolverResult:
    """A fit to the first four fifths of the rows gives the unseen scores, and `alpha` if that is None."""
    if examples.has_negative_weights:
        raise BochnerError("power and keep take no negative weights.")
    basis = features.kernel_map if isinstance(features, NystroemMap) else features
    sample = examples.sample(15_000, seed)
    edge = np.array([find_holdout_key(sample) or 0.0])
    training, held = sum_moments(
        examples.encode_rows(np.float64),
        basis,
        basis(sample.X[:256]).mean(axis=0),
        np.float64,
        "Summing ΦᵀΦ",
        edge,
        device=device,
    )
    total = training + held
    training = training if training.row_count > 1 else total

    previous_weights = None

    def solve_lasso_from_previous(scatter: Array, cross: Array, alpha: float) -> Array:
        nonlocal previous_weights
        previous_weights = solve_lasso(scatter, cross, alpha, previous_weights)
        return previous_weights

    def build_solver(alpha: float) -> ScatterSolver:
        if keep and isinstance(features, NystroemMap):
            return partial(solve_pruned, penalty=alpha * features.cholesky_upper.T @ features.cholesky_upper, keep=keep)
        if power == 1:
            return partial(solve_lasso_from_previous, alpha=alpha)
        return partial(solve_power_penalty, alpha=alpha, power=power)

    alpha = alpha or _select_alpha(build_solver, training, held)
    weights, unseen = (
        _solve_with_bias(build_solver(alpha), total),
        sample[np.flatnonzero(get_fold_keys(sample) >= edge)],
    )
    used = np.flatnonzero(weights[:-1].any(axis=1))
    report = {"solver": "gram", "products": "float64", "passes": 1, "basis_used": len(used)}
    fit = build_solver_result(
        basis, _solve_with_bias(build_solver(alpha), training), alpha, None, unseen, np.float64, report, examples
    )
    if isinstance(basis, EmpiricalKernelMap) and len(used):
        basis, weights = replace(basis, prototypes=basis.prototypes[used]), weights[[*used, -1]]
    return replace(fit, linear_model=basis.build_linear_model(weights[:-1], weights[-1]))
