"""The entry points of the LS-SVM: a fit to all rows, and an update from more rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bochner.data.blocks import Block
from bochner.data.folds import get_fold_keys
from bochner.errors import BochnerError
from bochner.features.kernels import Kernel
from bochner.preprocessing.table import AnyPreprocessor
from bochner.preprocessing.table_fitting import MIN_TABLE_ROWS
from bochner.preprocessing.training_data import TrainingData, get_sample_weight, get_targets
from bochner.solvers.lssvm.automatic import is_explored, select_with_width, set_up_lssvm
from bochner.solvers.lssvm.config import LssvmConfig
from bochner.solvers.lssvm.incremental import RunningSums
from bochner.solvers.lssvm.problem import LssvmProblem, encode_lssvm_targets
from bochner.solvers.lssvm.result import SolverResult, calibrate_on_rows
from bochner.solvers.lssvm.robust import fit_robust
from bochner.types import Array

_RANGE_MARGIN = 0.1  # of the targets' range, on each side
_DRIFT_MARGIN, _DRIFT_PERIOD_COUNT, _DRIFT_SAMPLE_ROWS = 5, 5, 20_000


@dataclass(frozen=True)
class LssvmFit:
    kernel: Kernel
    result: SolverResult
    config: LssvmConfig  # with the automatic choices made
    preprocessor: AnyPreprocessor
    score_range: Array | None = None  # the least and the greatest score of each standardized target


def fit_lssvm(data: TrainingData, config: LssvmConfig, previous: dict[str, Any] | None = None) -> LssvmFit:
    """`previous` holds the choices of an earlier fit, which take the place of unset parameters."""
    is_bounded = config.is_automatic and len(data) >= MIN_TABLE_ROWS
    if previous:
        unset = {
            name: value for name, value in previous.items() if getattr(config, name) in (None, "shared", "per_column")
        }
        config = replace(config, **unset | {"target_statistics": previous["target_statistics"]})
    problem, preprocessor, kernel, alphas = _select_problem(data, config)
    if config.robust_scheme:
        kernel, result = fit_robust(problem, config.robust_scheme, config.needs_gram)
    else:
        result = problem.build_solver(kernel, alphas, config.needs_gram)(problem.examples)
    if data.validation:
        scorer = result if config.needs_gram else replace(result, leverage_factor=None)
        result = calibrate_on_rows(result, scorer, problem.examples.load_validation_block(np.float64, config.seed))
    score_range = _find_score_range(data, config.seed) if is_bounded and not data.class_count else None
    return LssvmFit(kernel, result, problem.config, preprocessor, score_range)


def _select_problem(data: TrainingData, config: LssvmConfig) -> tuple[LssvmProblem, AnyPreprocessor, Kernel, Array]:
    """The setup, which holds the validation sample, is freed before the solve. A robust fit selects for itself."""
    setup = set_up_lssvm(data, config)
    problem = replace(setup.problem)
    if config.robust_scheme:
        return problem, setup.preprocessor, problem.initial_kernel, np.empty(0)
    if is_explored(data, config):
        problem, kernel, alphas = select_with_width(setup, config.n_basis is None)
    else:
        kernel, alphas = problem.select_hyperparameters()
    return problem, setup.preprocessor, kernel, alphas


def _find_score_range(data: TrainingData, seed: int) -> Array:
    """Fourier features do not decay away from the training rows, so an odd row's score is otherwise unbounded."""

    def find_target_extremes(block: Block) -> Array:
        values = get_targets(block)[get_sample_weight(block) != 0]
        return np.array([values.min(axis=0, initial=np.inf), values.max(axis=0, initial=-np.inf)])

    low, high = data.rows.map_blocks(*data.transforms).map_reduce(
        find_target_extremes, lambda a, b: np.array([np.minimum(a[0], b[0]), np.maximum(a[1], b[1])])
    )
    margin = _RANGE_MARGIN * (high - low)
    if data.rows.split_strategy == "order":  # later rows may follow a trend out of the range
        margin += _DRIFT_MARGIN * _measure_target_drift(data.sample(_DRIFT_SAMPLE_ROWS, seed))
    return np.array([low - margin, high + margin])


def _measure_target_drift(sample: Block) -> Array:
    """The range of each target's means over consecutive periods.

    Fold keys are in time order within a segment, and row numbers across appended segments.
    """
    targets, drifts = get_targets(sample), []
    for keys in (get_fold_keys(sample), np.asarray(sample.row)):
        periods = np.array_split(targets[np.argsort(keys, kind="stable")], _DRIFT_PERIOD_COUNT)
        drifts.append(np.ptp([period.mean(axis=0) for period in periods], axis=0))
    return np.max(drifts, axis=0)


def update_lssvm(
    data: TrainingData, config: LssvmConfig, state: tuple[Kernel, RunningSums] | None
) -> tuple[RunningSums, LssvmFit]:
    """Add `data` to the sums of `state`. Without a state, these rows determine the kernel and the features."""
    is_plain = not (config.has_alpha_path or config.is_sparse or config.robust_scheme or config.needs_gram)
    if config.features == "exact" or not is_plain or config.target_statistics:
        raise BochnerError("partial_fit takes Fourier or Nyström features, one alpha, and no other penalty or fit.")
    data, config = encode_lssvm_targets(data), replace(config.with_defaults(), target_statistics=False)
    config.check_memory(data.size, needs_gram=True)
    if state is None:
        kernel, alphas = LssvmProblem(config, data).select_hyperparameters()
        features = config.build_feature_map(kernel, data, config.seed)
        state = kernel, RunningSums.initialize(features, float(alphas[0]), data, config.seed)
    sums, result = state[1].accumulate_and_solve(data, config.seed, config.device)
    return sums, LssvmFit(state[0], result, config, data.preprocessor)
