"""The paper's search for an LS-SVM's kernel width: coupled simulated annealing, then Nelder-Mead.

A point of the unit square sets the overall width, and how far the columns' widths differ: from not at all
to half as much again as in the model's own choice of one width for each column.
"""

import operator
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import minimize

from bochner.engine.selection import get_active_executor
from bochner.features.kernels import Kernel
from bochner.preprocessing.training_data import TrainingData
from bochner.solvers.lssvm.config import LssvmConfig
from bochner.solvers.lssvm.problem import LssvmProblem
from bochner.stats.columns import ColumnStats
from bochner.tuning.annealing import CHAIN_COUNT, anneal
from bochner.tuning.penalties import PenaltyPath
from bochner.tuning.trials import Params, TrialLog, TrialRecord, rank_trials, run_trial
from bochner.types import Array

DEFAULT_TRIAL_COUNT = 130
_SIMPLEX_TRIAL_FRACTION = 25 / DEFAULT_TRIAL_COUNT
_COARSE_COMPONENTS, _MAX_FINE_COMPONENTS, _ROWS_PER_FEATURE, _MAX_SAMPLE_CELLS = 384, 2048, 24, 1 << 24
_LOG_SCALE_RANGE, _MAX_SHAPE_EXPONENT = (-6.0, 6.0), 1.5  # about the width at which typical rows are one apart
_LOSS_TIE_RATIO = 1.002  # among such losses the largest penalty is the safest
_INITIAL_SIMPLEX_EDGE = 1.2  # in log units


def build_penalty_path(config: LssvmConfig, examples: TrainingData, size: int) -> PenaltyPath:
    """With `size` features, or in the dual with about so many rows. Its cost grows as the cube of `size`."""
    rows = size * (1.5 if config.features == "exact" else _ROWS_PER_FEATURE)
    sample = examples.sample(int(min(rows, max(size, _MAX_SAMPLE_CELLS // examples.row_cell_count))), config.seed)
    independent = examples.rows.is_exchangeable
    return PenaltyPath(config, sample, min(size, config.n_basis), examples.class_count > 0, independent)


def _evaluate_at_best_alpha(path: PenaltyPath, kernel: Kernel) -> dict[str, Any]:
    losses, scores = path(kernel)
    best = int(np.argmax(path.alphas * (losses <= _LOSS_TIE_RATIO * losses.min())))
    return {"loss": float(losses[best]), "score": float(scores[best]), "alpha": float(path.alphas[best])}


def _run_kernel_trial(path: PenaltyPath, kernel: Kernel) -> list[TrialRecord]:
    return [run_trial(partial(_evaluate_at_best_alpha, path, kernel), np.inf)]


class _SearchDeadlineError(Exception):
    pass


class GammaSearch:
    def __init__(self, config: LssvmConfig, examples: TrainingData, trials: TrialLog) -> None:
        self._config, self._examples, self._trials = config, examples, trials
        self._executor, self._evaluated_points = get_active_executor(), list[tuple[TrialRecord, Array]]()
        self._coarse_path = build_penalty_path(config, examples, _COARSE_COMPONENTS)
        self._variances = ColumnStats.from_matrix(self._coarse_path.sample.X, None, {}).std ** 2
        self._kernel, self._relative_gamma = config.build_kernel(1.0, examples), np.ones(1)
        self._is_gamma_tunable = self._kernel.uses_gamma and not isinstance(config.gamma, float | list)

    def find_best_params(self, count: int, deadline: float) -> list[Params]:
        """The best parameters found in `count` trials, or before the deadline."""
        config, examples = self._config, self._examples
        # A gamma for each column would expand wide sparse rows.
        gamma: Any = config.gamma or ("shared" if examples.rows.sparse_row_cell_count else "per_column")
        own = replace(config, gamma=gamma, n_basis=min(config.n_basis, 2 * _COARSE_COMPONENTS))
        self._kernel = LssvmProblem(own, examples).select_hyperparameters()[0]
        self._relative_gamma = np.atleast_1d(self._kernel.gamma / np.max(self._kernel.gamma))
        start = self._encode_kernel(self._kernel)
        coarse = self._build_objective(
            "annealing", self._coarse_path, (time.time() + 2 * deadline) / 3 if deadline < np.inf else deadline
        )
        with suppress(_SearchDeadlineError):
            coarse(start[None])
            annealing = anneal(coarse, len(start), np.random.default_rng(config.seed))
            for _ in range(int(count * (1 - _SIMPLEX_TRIAL_FRACTION)) // CHAIN_COUNT * self._is_gamma_tunable):
                next(annealing)
        if not (trials := rank_trials([trial for trial, _ in self._evaluated_points])):
            return []
        start, steps = (
            self._get_best_point(),
            max(1, round(count * _SIMPLEX_TRIAL_FRACTION)) if self._is_gamma_tunable else 1,
        )
        affordable = (
            (deadline - time.time()) / min(steps, 12) / np.median([trial["seconds"] + 1e-3 for trial in trials])
        )
        size = (
            int(np.clip(_COARSE_COMPONENTS * np.cbrt(affordable), _COARSE_COMPONENTS, _MAX_FINE_COMPONENTS)) // 64 * 64
        )
        fine = self._build_objective("simplex", build_penalty_path(config, examples, size), deadline)
        earlier, self._evaluated_points = self._evaluated_points, []
        edges = np.diag([_INITIAL_SIMPLEX_EDGE / np.ptp(_LOG_SCALE_RANGE), 0.25][: len(start)]) * np.where(
            start > 0.5, -1, 1
        )
        options = {"initial_simplex": np.vstack([start, start + edges]), "maxfev": steps, "xatol": 3e-3, "fatol": 1e-3}
        with suppress(_SearchDeadlineError):
            minimize(
                lambda x: min(1e30, fine(x[None])[0]),
                start,
                method="Nelder-Mead",
                bounds=[(0, 1)] * len(start),
                options=options,
            )
        best = rank_trials([trial for trial, _ in self._evaluated_points]) or rank_trials(
            [trial for trial, _ in earlier]
        )
        return [best[0]["params"] | {"alpha": best[0]["alpha"]}]

    def _get_best_point(self) -> Array:
        return min(self._evaluated_points, key=lambda found: np.inf if found[0]["error"] else found[0]["loss"])[1]

    def _encode_kernel(self, kernel: Kernel) -> Array:
        scale = np.log(np.max(kernel.gamma) / kernel.compute_default_gamma(self._variances, self._relative_gamma))
        point = [np.interp(scale, _LOG_SCALE_RANGE, (0, 1)), 1 / _MAX_SHAPE_EXPONENT]
        return np.array(point[: 2 if len(self._relative_gamma) > 1 and self._is_gamma_tunable else 1])

    def _decode_point(self, point: Array) -> Params:
        if not self._is_gamma_tunable:
            return {}
        shape = self._relative_gamma ** (_MAX_SHAPE_EXPONENT * point[-1])
        gamma = (
            np.exp(np.interp(point[0], (0, 1), _LOG_SCALE_RANGE))
            * self._kernel.compute_default_gamma(self._variances, shape)
            * shape
        )
        return {"gamma": gamma.tolist() if np.ptp(gamma) else float(gamma[0])}

    def _build_objective(self, stage: str, path: PenaltyPath, deadline: float) -> Callable[[Array], Array]:
        """The function from points to log losses. It raises `_SearchDeadlineError` when another call would run late."""
        (scattered,), last = self._executor.scatter_items([path]), 0.0

        def evaluate_candidates(asked: list[Params]) -> list[TrialRecord]:
            nonlocal last
            if (started := time.time()) + last * len(asked) > deadline:
                raise _SearchDeadlineError
            kernels = [self._config.build_kernel(p["gamma"], self._examples) if p else self._kernel for p in asked]
            trials = self._executor.reduce(_run_kernel_trial, operator.add, [[scattered, kernel] for kernel in kernels])
            last = (time.time() - started) / len(asked)
            return trials

        def compute_log_losses(points: Array) -> Array:
            trials = self._trials.run(
                stage, len(path.sample), [self._decode_point(x) for x in points], evaluate_candidates
            )
            self._evaluated_points += zip(trials, points.copy(), strict=True)
            return np.array([np.inf if trial["error"] else np.log(trial["loss"] + 1e-12) for trial in trials])

        return compute_log_losses
