"""Choosing `gamma` and `alpha` by validation on a bounded sample of the training rows.

A cheap search with few features finds the region, and one with more features settles it. A width for
each column, from the fitted function's gradients, is kept if it validates clearly better than one for all.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import product
from math import log
from typing import Self

import numpy as np

from bochner.data.blocks import Block
from bochner.engine.executors import Executor, get_local_executor
from bochner.features.kernels import Kernel
from bochner.features.maps import FeatureMap
from bochner.preprocessing.training_data import TrainingData, get_sample_weight
from bochner.solvers.lssvm.dual import (
    compute_kernel_matrix,
    compute_row_gram,
    is_float32_safe,
    iter_dual_path,
    validate_dual_path,
)
from bochner.solvers.lssvm.fold_validation import FOLD_COUNT, MIN_SPECULATION_THREADS, TrialPlan, ValidationFolds
from bochner.solvers.lssvm.selection import (
    ALPHA_GRID,
    SelectionTrial,
    compute_unit_weight,
    compute_validation_loss,
    search_log_grid,
)
from bochner.stats.columns import ColumnStats
from bochner.types import Array, to_dense

FeatureMapFactory = Callable[[Kernel, int], FeatureMap]
LEAVE_ONE_OUT_MAX_ROWS = 1200
_FULL_GRID_MAX_ROWS = 600  # with more, a few factors cost less than the eigenvectors that serve every penalty
_MAX_COARSE_COMPONENTS, _COARSE_ROWS = 384, 8000
_ROWS_PER_FEATURE = 24
_PROBE_ROWS, _PER_COLUMN_MIN_ROWS = 1000, 200
_MAX_SAMPLE_CELLS = 1 << 24
_PER_COLUMN_MAX_LOSS_RATIO = 0.97
_MAX_RPROP_STEPS = 12
_FINE_GAMMA_STEP = 1.7
_FIT_ROWS_PER_SHARDED_ROW = 32  # each shard has an overhead, which only a much larger fit makes negligible
_MIN_CLUSTER_THREAD_RATIO = 4  # with fewer threads than this multiple of the driver's, transfers outweigh the gain


def _scale_gamma(kernel: Kernel, factor: float) -> Kernel:
    return replace(kernel, gamma=kernel.gamma * factor)


def _get_trial_key(kernel: Kernel, alpha: float) -> tuple[bytes, float]:
    return np.asarray(kernel.gamma).tobytes(), alpha


def _get_first_factors(step: float) -> list[float]:
    """In the order in which `search_log_grid` evaluates them."""
    return [step**index for index in (0, 1, -1)]


def _select_search_executor(data: TrainingData, width: int) -> Executor:
    local, selected = get_local_executor(), data.rows.select_executor(width**2)
    return selected if selected.get_total_threads() >= _MIN_CLUSTER_THREAD_RATIO * local.get_total_threads() else local


@dataclass(frozen=True)
class _KernelValidator:
    sample: Block
    is_classification: bool
    alpha: float | None
    make_map: FeatureMapFactory | None  # None validates the exact kernel
    n_components: int
    uses_leave_one_out: bool
    is_exchangeable: bool = True  # if not, `uses_leave_one_out` holds out the last fold
    validation: Block | None = None  # the user's rows, which validate in place of the folds
    shards_per_fold: int = 1
    executor: Executor = field(default_factory=get_local_executor)

    @cached_property
    def unit_weight(self) -> float:
        return compute_unit_weight(self.sample)

    @cached_property
    def _folds(self) -> ValidationFolds:
        return ValidationFolds.from_sample(self.sample, self.validation, self.shards_per_fold, self.executor)

    @cached_property
    def _prefetched_trials(self) -> dict[tuple[bytes, float], SelectionTrial]:
        return {}

    def __call__(self, kernel: Kernel, alpha: float) -> SelectionTrial:
        """The best penalty for this kernel, sought from `alpha`."""
        if self.uses_leave_one_out:
            return self._validate_by_leave_one_out(kernel, alpha)
        prefetched = self._prefetched_trials.pop(_get_trial_key(kernel, alpha), None)
        return prefetched or self._folds.run_trials([self._plan_trial(kernel, alpha)])[0]

    def _plan_trial(self, kernel: Kernel, alpha: float) -> TrialPlan:
        assert self.make_map is not None
        features = self.make_map(kernel, self.n_components)
        return self._folds.plan_trial(kernel, features, self.alpha or alpha, bool(self.alpha), self.is_classification)

    def prefetch_trials(self, starts: Iterable[SelectionTrial], factors: Iterable[float]) -> None:
        """If threads would be idle, run the trials at these multiples of each gamma now, in case they are requested."""
        if self.uses_leave_one_out or (thread_count := self.executor.get_total_threads()) < MIN_SPECULATION_THREADS:
            return
        requests = {
            key: (kernel, start.alpha)
            for factor, start in product(factors, starts)
            if (key := _get_trial_key(kernel := _scale_gamma(start.kernel, factor), start.alpha))
            not in self._prefetched_trials
        }
        if keys := list(requests)[: thread_count // 2]:
            plans = [self._plan_trial(*requests[key]) for key in keys]
            self._prefetched_trials.update(zip(keys, self._folds.run_trials(plans), strict=True))

    def _validate_by_leave_one_out(self, kernel: Kernel, alpha: float) -> SelectionTrial:
        sample, features = self.sample, self.make_map and self.make_map(kernel, self.n_components)

        @cache
        def compute_gram(dtype: type) -> Array:
            return (
                compute_row_gram(features(sample.X.astype(dtype)))
                if features
                else compute_kernel_matrix(kernel, sample)
            )

        def select_best_alpha(alphas: Array) -> SelectionTrial:
            single = features and features.is_explicit and is_float32_safe(sample, alphas.min())
            path = validate_dual_path(
                compute_gram(np.float32 if single else np.float64), sample, alphas, self.is_exchangeable
            )
            return min(
                SelectionTrial(
                    compute_validation_loss(
                        s.out_of_sample_predictions.X, s.out_of_sample_predictions, self.is_classification
                    ),
                    kernel,
                    s.alpha,
                )
                for s in path
            )

        if self.alpha:
            return select_best_alpha(np.array([self.alpha]))
        diagonal = (
            np.ones(len(sample)) if features and features.is_explicit else np.abs(compute_gram(np.float64).diagonal())
        )
        alphas = (
            ALPHA_GRID[::-1]
            * self.unit_weight
            * (np.average(diagonal, weights=np.abs(get_sample_weight(sample))) or 1.0)
        )
        if len(sample) <= _FULL_GRID_MAX_ROWS:
            return select_best_alpha(alphas)
        start = alphas[np.abs(np.log(alphas / alpha)).argmin()]
        return search_log_grid(
            lambda factor: select_best_alpha(np.clip([start * factor], alphas[-1], alphas[0])), 10**0.5, len(alphas)
        )

    def search_gamma(self, start: SelectionTrial, step: float, reach: int, interpolate: bool = True) -> SelectionTrial:
        """Each trial seeks alpha from that of the nearest earlier one, except the first three of a sharded search."""
        trials: dict[float, SelectionTrial] = {}
        first_factors = _get_first_factors(step)

        def evaluate_gamma_factor(factor: float) -> SelectionTrial:
            origin = start
            if trials and not (self.shards_per_fold > 1 and factor in first_factors):
                origin = replace(start, alpha=trials[min(trials, key=lambda other: abs(log(other / factor)))].alpha)
            if factor == (1 if self.shards_per_fold > 1 else step):
                self.prefetch_trials([origin], [other for other in first_factors if other not in trials])
            trials[factor] = self(_scale_gamma(start.kernel, factor), origin.alpha)
            return trials[factor]

        return search_log_grid(evaluate_gamma_factor, step, reach, interpolate)


def _compute_column_relevance(block: Block, gamma: Array, alpha: float) -> Array:
    """For each column, the mean squared slope of an exact RBF fit to the rows (Radhakrishnan et al. 2024)."""
    matrix = compute_kernel_matrix(Kernel("rbf", gamma), block)
    coefficients = next(
        iter_dual_path(matrix, replace(block, weight=None, fold_key=None), np.array([alpha]), 1)
    ).coefficients
    left, sizes, _ = np.linalg.svd(coefficients, full_matrices=False)
    np.fill_diagonal(matrix, 0)
    total = np.zeros(len(gamma))
    for a in (left * sizes).T[:10]:
        total += ((matrix @ (a[:, None] * block.X) - block.X * (matrix @ a)[:, None]) ** 2).mean(axis=0)
    return total * gamma**2


def _search_per_column_gamma(validate: _KernelValidator, shared: SelectionTrial, variances: Array) -> SelectionTrial:
    probe, kernel = validate.sample[:_PROBE_ROWS], shared.kernel
    best, shape, gaussian = shared, np.ones(len(variances)), Kernel("rbf")
    stretch = float(np.mean(kernel.gamma)) / kernel.compute_default_gamma(variances)
    for _ in range(4):
        gamma = shape * gaussian.compute_default_gamma(variances, shape) * np.clip(stretch, 0.3, 1.5)
        relevance = _compute_column_relevance(probe, gamma, 0.1)
        if not relevance.max() > 0:
            break
        shape = relevance / relevance.max() + 1e-6
        widths = np.sqrt(shape) if kernel.uses_l1_distance else shape
        start = replace(
            best, kernel=replace(kernel, gamma=widths * kernel.compute_default_gamma(variances, widths) * stretch)
        )
        trial = validate.search_gamma(start, 2.0, reach=3, interpolate=False)
        if not trial.loss < 0.985 * best.loss:
            break
        best, stretch = (
            trial,
            float(np.mean(trial.kernel.gamma / widths)) / kernel.compute_default_gamma(variances, widths),
        )
    return best


def _refine_gamma_rprop(validate: _KernelValidator, best: SelectionTrial, columns: int) -> SelectionTrial:
    """Follow the signs of the training loss's slope in each log gamma (Rprop), while validation agrees."""
    latest, steps, before, stalled = best, np.full(columns, 0.4), np.zeros(columns), 0
    for _ in range(_MAX_RPROP_STEPS):
        if stalled == 3 or (gamma_gradient := latest.compute_gamma_gradient()) is None:
            break
        steps = np.minimum(steps * np.choose(1 + np.sign(gamma_gradient * before).astype(int), [0.5, 1, 1.3]), 1.5)
        before = np.sign(gamma_gradient)
        latest = validate(replace(latest.kernel, gamma=latest.kernel.gamma * np.exp(steps * before)), latest.alpha)
        best, stalled = min(best, latest), 0 if latest.loss < 0.997 * best.loss else stalled + 1
    return best


def count_fine_components(width: int) -> int:
    """Few enough features that the search costs a fraction of the fit."""
    return width if width <= 512 else min(max(512, width // 2), 2048)


def count_sample_rows(width: int, row_cell_count: int) -> int:
    row_target = max(2 * _COARSE_ROWS, _ROWS_PER_FEATURE * count_fine_components(width))
    return max(LEAVE_ONE_OUT_MAX_ROWS, min(row_target, _MAX_SAMPLE_CELLS // row_cell_count))


@dataclass(frozen=True)
class GammaAlphaSearch:
    """`mode` is None to keep the kernel's gamma, "shared" for one width, or "auto" or "per_column"."""

    coarse: _KernelValidator
    fine: _KernelValidator
    mode: str | None

    @classmethod
    def from_sample(
        cls,
        data: TrainingData,
        sample: Block,
        kernel: Kernel,
        alpha: float | None,
        *,
        mode: str | None,
        make_map: FeatureMapFactory,
        width: int,
        exact: bool,
        validation: Block | None = None,
    ) -> Self:
        classes, exchangeable = data.class_count > 0, data.rows.is_exchangeable
        if mode == "per_column":
            sample = replace(sample, X=to_dense(sample.X))
        if not kernel.is_positive_definite:
            sample = sample[:LEAVE_ONE_OUT_MAX_ROWS]
        is_small = len(sample) <= LEAVE_ONE_OUT_MAX_ROWS and exchangeable and not validation
        if is_small or not kernel.is_positive_definite:
            validator = _KernelValidator(sample, classes, alpha, None if exact else make_map, width, True, exchangeable)
            return cls(validator, validator, mode)
        fine_width = count_fine_components(width)
        shards_per_fold = min(
            len(sample) // (FOLD_COUNT * fine_width), len(data) // (_FIT_ROWS_PER_SHARDED_ROW * len(sample))
        )
        fine = _KernelValidator(
            sample,
            classes,
            alpha,
            make_map,
            fine_width,
            uses_leave_one_out=False,
            validation=validation,
            shards_per_fold=max(1, shards_per_fold),
            executor=_select_search_executor(data, width),
        )
        coarse_width = min(width, max(128, min(width // 2, _MAX_COARSE_COMPONENTS)))
        return cls(
            replace(fine, sample=sample[:_COARSE_ROWS], n_components=coarse_width, shards_per_fold=1), fine, mode
        )

    @property
    def _tries_per_column(self) -> bool:
        X = self.fine.sample.X
        return self.mode != "shared" and isinstance(X, np.ndarray) and len(X) >= _PER_COLUMN_MIN_ROWS and X.shape[1] > 1

    def find_candidates(self, kernel: Kernel) -> list[SelectionTrial]:
        """The coarse stage: the best shared width, or the best per-column widths, or both if they are close."""
        variances = ColumnStats.from_matrix(self.fine.sample.X, self.fine.sample.weight, {}).std ** 2
        kernel = replace(kernel, gamma=kernel.compute_default_gamma(variances) / 2)
        shared = self.coarse.search_gamma(SelectionTrial(np.inf, kernel, 0.1 * self.fine.unit_weight), 3.0, reach=6)
        if not self._tries_per_column:
            return [shared]
        varied = _search_per_column_gamma(self.coarse, shared, variances)
        if self.mode == "per_column" or varied.loss < 0.8 * shared.loss:
            return [varied]
        if varied.loss < _PER_COLUMN_MAX_LOSS_RATIO * shared.loss:
            return [varied] if self.coarse is self.fine else [shared, varied]
        return [shared]

    def rescale(self, candidates: list[SelectionTrial]) -> SelectionTrial:
        """The fine stage: the best multiple of any candidate's widths."""
        if self.coarse is self.fine:
            return candidates[0]
        self.fine.prefetch_trials(
            candidates, _get_first_factors(_FINE_GAMMA_STEP) if self.fine.shards_per_fold > 1 else [1.0]
        )
        return min(
            self.fine.search_gamma(candidate, _FINE_GAMMA_STEP, reach=4, interpolate=False) for candidate in candidates
        )

    def refine(self, best: SelectionTrial) -> SelectionTrial:
        """The last stage: gradient steps on each column's width."""
        if self.coarse is self.fine or not self._tries_per_column:
            return best
        varied = _refine_gamma_rprop(self.fine, best, self.fine.sample.X.shape[1])
        return varied if np.ndim(best.kernel.gamma) or varied.loss < _PER_COLUMN_MAX_LOSS_RATIO * best.loss else best

    def select(self, kernel: Kernel) -> SelectionTrial:
        coarse, fine = self.coarse, self.fine
        if len(fine.sample) < 3:
            return SelectionTrial(0.0, kernel, fine.alpha or 1.0)
        if self.mode is None:
            alpha = 0.1 * fine.unit_weight
            return fine(kernel, alpha if coarse is fine else coarse(kernel, alpha).alpha)
        return self.refine(self.rescale(self.find_candidates(kernel)))

    def select_alpha(self, kernel: Kernel, alphas: Array) -> float:
        return min(replace(self.fine, alpha=alpha)(kernel, alpha) for alpha in alphas.tolist()).alpha

    def compute_width_gain(self, best: SelectionTrial) -> float:
        """The fraction of the validation loss that the last doubling of the features removed."""
        halved = replace(self.fine, n_components=self.fine.n_components // 2)(best.kernel, best.alpha)
        return 1 - best.loss / halved.loss if halved.loss else 0.0
