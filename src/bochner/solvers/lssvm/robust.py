"""Robust regression by reweighting: rows with large residuals count for less in the next fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bochner.data.blocks import Block
from bochner.features.kernels import Kernel
from bochner.features.maps import FeatureLinearModel
from bochner.preprocessing.training_data import TrainingData, get_sample_weight, get_targets
from bochner.solvers.lssvm.config import RobustScheme
from bochner.solvers.lssvm.problem import LssvmProblem
from bochner.solvers.lssvm.result import SolverResult
from bochner.types import Array

_MAX_REWEIGHTING_ITERATIONS = 25
_SAMPLE_ROWS = 20_000
_CONVERGENCE_TOLERANCE = 0.02  # of the residuals' scale
_THRESHOLD_MULTIPLIERS = (2.0, 4.0)
_ERROR_CLIP_SCALES = 10  # errors beyond this many scales count alike when fits are compared
_REJECTION_THRESHOLD = (
    4  # under any scheme: with slowly falling weights, many gross errors would still pull a close fit
)
_MIN_WEIGHT = 1e-6


def compute_robust_weights(scheme: RobustScheme, r: Array) -> Array:
    """Weights for residuals of size `r`, in robust standard deviations."""
    r = np.maximum(r, 1e-12)
    match scheme:
        case "huber":
            weights = np.minimum(1, 1.345 / r)
        case "hampel":
            weights = np.clip((3 - r) / 0.5, 0, 1)
        case "logistic":
            weights = np.tanh(r) / r
        case "myriad":
            weights = 1 / (1 + (r / 2.385) ** 2)
    return np.maximum(weights, _MIN_WEIGHT)


@dataclass(frozen=True)
class _ResidualReweighting:
    scheme: RobustScheme
    linear_model: FeatureLinearModel
    scale: Array

    def __call__(self, block: Block) -> Block:
        residuals = (np.abs(get_targets(block) - self.linear_model(block.X)) / self.scale).max(axis=1)
        weights = np.where(
            residuals > _REJECTION_THRESHOLD, _MIN_WEIGHT, compute_robust_weights(self.scheme, residuals)
        )
        return replace(block, weight=get_sample_weight(block) * weights)


def _compute_out_of_sample_errors(fit: SolverResult) -> Array:
    """Of unseen rows: the residuals of a flexible fit's own rows would shrink with every round."""
    return get_targets(fit.out_of_sample_predictions) - fit.out_of_sample_predictions.X


def _estimate_error_scale(fit: SolverResult) -> Array:
    errors = _compute_out_of_sample_errors(fit)
    return np.maximum(1.483 * np.median(np.abs(errors - np.median(errors, axis=0)), axis=0), 1e-9)


def _reweight_until_converged(
    problem: LssvmProblem,
    fit: SolverResult,
    solve: Callable[[TrainingData], SolverResult],
    scheme: RobustScheme,
    threshold_factor: float,
) -> tuple[TrainingData, SolverResult]:
    """Refit until the scores settle. Returns the last weights too."""
    sample = problem.examples.sample(_SAMPLE_ROWS, problem.config.seed)
    scores = fit.linear_model(sample.X)
    for _ in range(_MAX_REWEIGHTING_ITERATIONS):
        scale = _estimate_error_scale(fit)
        weighted = problem.examples.map_blocks(_ResidualReweighting(scheme, fit.linear_model, threshold_factor * scale))
        fit = solve(weighted)
        scores, before = fit.linear_model(sample.X), scores
        if np.sqrt(np.mean(((scores - before) / scale) ** 2)) < _CONVERGENCE_TOLERANCE:
            break
    return weighted, fit


def fit_robust(problem: LssvmProblem, scheme: RobustScheme, primal_only: bool) -> tuple[Kernel, SolverResult]:
    kernel, alphas = problem.select_hyperparameters()
    solve = problem.build_solver(kernel, alphas, primal_only, calibrates=False)
    weighted, fit = _reweight_until_converged(
        problem, solve(problem.examples), solve, scheme, _THRESHOLD_MULTIPLIERS[0]
    )
    for _ in range(2):  # outliers sway the choice of gamma and alpha, so it is made again with them weighted down
        again, penalties = replace(problem, examples=weighted).select_hyperparameters()
        if np.array_equal(again.gamma, kernel.gamma) and np.array_equal(penalties, alphas):
            break
        kernel, alphas, solve = again, penalties, problem.build_solver(again, penalties, primal_only, calibrates=False)
        weighted, fit = _reweight_until_converged(problem, solve(weighted), solve, scheme, _THRESHOLD_MULTIPLIERS[-1])

    # The textbook thresholds suit normal errors. Heavier tails hold good rows, so wider ones are tried too.
    fits = {1.0: _reweight_until_converged(problem, fit, solve, scheme, 1)}
    fits |= {
        threshold_factor: _reweight_until_converged(problem, fit, solve, scheme, threshold_factor)
        for threshold_factor in _THRESHOLD_MULTIPLIERS
    }
    gross = _ERROR_CLIP_SCALES * _estimate_error_scale(fit)
    threshold_factor = min(
        fits, key=lambda key: np.mean(np.minimum(np.abs(_compute_out_of_sample_errors(fits[key][1])) / gross, 1) ** 2)
    )
    weighted, fit = fits[threshold_factor]
    if not problem.examples.rows.is_exchangeable:
        fit = problem.build_solver(kernel, alphas, primal_only)(weighted)
    return kernel, replace(fit, report=fit.report | {"robust_leniency": threshold_factor})
