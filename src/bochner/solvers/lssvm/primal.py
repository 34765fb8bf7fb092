"""The primal LS-SVM (the paper's eq. 5): minimise Σ v ‖y − Wᵀφ(x) − b‖² + alpha ‖W‖².

`gram` tree-reduces ΦᵀΦ over all rows. `cg` does so over a sample only, and uses that to precondition a few
passes that cost D rather than D² per row.
"""

import operator
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import islice
from math import ceil, log
from typing import Any, Literal

import numpy as np
from scipy.linalg import LinAlgError

from bochner.backends.dispatch import apply_on_device
from bochner.data.blocks import Block, compute_rows_per_block
from bochner.data.collection import BlockCollection
from bochner.data.folds import compute_fold_edges, find_holdout_key, select_holdout_rows, select_training_rows
from bochner.engine.devices import get_driver_device
from bochner.engine.executors import get_local_executor
from bochner.errors import BochnerError
from bochner.features.maps import FeatureLinearModel, FeatureMap
from bochner.features.nystroem import NystroemMap
from bochner.preprocessing.training_data import TrainingData, get_sample_weight, get_targets
from bochner.solvers import ridge
from bochner.solvers.cg import CgIterate, iter_conjugate_gradients
from bochner.solvers.lssvm.holdout import compute_leverage_factors
from bochner.solvers.lssvm.passes import NO_FOLD_EDGES, open_gradient_passes, sum_moments
from bochner.solvers.lssvm.preconditioner import ImportanceSampler
from bochner.solvers.lssvm.result import MAX_LEVERAGE_ROWS, SolverResult, calibrate_on_rows, compute_leave_one_out
from bochner.solvers.precision import (
    FLOAT64_ONLY_MAX_FLOPS,
    Precision,
    estimate_gram_rounding_error,
    select_scoring_dtype,
)
from bochner.stats.moments import Moments
from bochner.types import Array, Matrix

SolverName = Literal["auto", "gram", "cg"]
MAX_PASSES = 200
_MAX_REFINEMENT_PASSES = 5
_PROTOTYPE_WEIGHT_FACTOR = 0.5
_RATE_ESTIMATE_MIN_PASSES = 6  # after these, the rate of convergence shows
_MAX_CALIBRATION_ROWS, _SCORING_TASK_ROWS = 20_000, 1280
_HOLDOUT_ROWS_PER_FEATURE = 64  # beyond this, more training rows hardly change the held-out errors
_NO_REFINEMENT_MIN_RATIO = 30  # with a penalty this many times the rounding of ΦᵀΦ, the solution needs no check
_FLOAT32_MIN_RATIO = 0.02  # and with this little, float32 is not worth trying


def count_calibration_rows(row_count: int, width: int, row_cell_count: int) -> int:
    return min(
        _MAX_CALIBRATION_ROWS if row_count > 200 * width else MAX_LEVERAGE_ROWS,
        max(1000, compute_rows_per_block(row_cell_count)),
    )


@dataclass(frozen=True)
class PrimalSolver:
    examples: TrainingData
    features: FeatureMap
    precision: Precision
    tolerance: float
    seed: int
    device: str = "cpu"

    def solve(self, solver: SolverName, alphas: Array, cv: int | Literal["gcv"]) -> SolverResult:
        if solver == "cg" and (len(alphas) > 1 or self.examples.has_negative_weights):
            raise BochnerError("solver='cg' takes one alpha and no negative weights. Use solver='gram' or 'auto'.")
        sample_rows, cost = self._plan_preconditioner()
        gram_cost = len(self.examples) * self._gram_flops_per_row
        if solver == "cg" or (
            solver == "auto" and len(alphas) == 1 and not self.examples.has_negative_weights and cost < gram_cost
        ):
            # Narrow kernels need a larger sample than planned. Passes may cost as much as the fallback would.
            while True:
                last = 4 * sample_rows > 0.6 * len(self.examples)
                fallback_cost = gram_cost if last else 4 * sample_rows * self._gram_flops_per_row
                limit = MAX_PASSES if last and solver == "cg" else ceil(fallback_cost / self._total_pass_flops) + 8
                if fit := self._solve_cg(float(alphas[0]), sample_rows, min(limit, MAX_PASSES)):
                    return fit
                if last:
                    break
                sample_rows *= 4
            if solver == "cg":
                raise BochnerError(f"CG did not converge in {limit} passes. Raise alpha, or use solver='gram'.")
        return self._solve_gram(alphas, cv)

    def calibrate_on_holdout(self, fit: SolverResult, solver: SolverName) -> SolverResult:
        """Replace the leave-one-out scores of `fit` with those of the last fold, under a fit to the other folds."""
        examples = self.examples
        sample = examples.sample(
            min(_MAX_CALIBRATION_ROWS, max(1000, compute_rows_per_block(examples.row_cell_count))), self.seed
        )
        if (holdout_key := find_holdout_key(sample)) is None:
            return fit
        rows = examples.rows.select_subset(
            max(_MAX_CALIBRATION_ROWS, _HOLDOUT_ROWS_PER_FEATURE * self.features.n_components), self.seed
        )
        training = replace(examples, rows=rows).map_blocks(partial(select_training_rows, holdout_key))
        refit = replace(self, examples=training).solve(solver, np.array([fit.alpha]), "gcv")
        return calibrate_on_rows(fit, refit, select_holdout_rows(holdout_key, sample))

    @property
    def _gram_flops_per_row(self) -> float:
        whitening = 0 if self.features.is_explicit else 2
        return (1 + whitening) * self.features.n_components**2 + 2 * self._pass_flops_per_row

    @property
    def _pass_flops_per_row(self) -> float:
        return (
            self.features.flops_per_row
            + 16 * self.examples.output_count * self.features.n_components
            + 300 * self.examples.row_cell_count
        )

    @property
    def _total_pass_flops(self) -> float:
        return len(self.examples) * self._pass_flops_per_row + 1e9

    def _plan_preconditioner(self) -> tuple[int, float]:
        """The preconditioner's rows that make CG cheapest, and that cost.

        From n rows it starts √(D/n) from the answer, and each pass gains about that factor again.
        """
        rows, width = len(self.examples), self.features.n_components

        def estimate_flops(count: int) -> float:
            gain = min(0.9, 1.1 * (width / count * (1 - count / rows)) ** 0.5 + 1e-9)
            passes = max(1, log(self.tolerance) / log(gain)) + 0.5
            return (
                count * self._gram_flops_per_row
                + passes * self._total_pass_flops
                + 600 * self.examples.row_cell_count * rows
            )

        most = min(rows, max(rows // 2, 8 * width))
        count = min((min(most, int(width * 2 ** (k / 2))) for k in range(4, 24)), key=estimate_flops)
        return count, estimate_flops(count)

    @cached_property
    def _sample(self) -> Block:
        count = count_calibration_rows(len(self.examples), self.features.n_components, self.examples.row_cell_count)
        return self.examples.sample(count, self.seed)

    @cached_property
    def _pilot_statistics(self) -> tuple[Array, float]:
        """A rough mean of the features, and the weighted sum of their variances per row."""
        features = self.features(self._sample.X[:256])
        return features.mean(axis=0), float(features.var(axis=0).sum() * np.abs(get_sample_weight(self._sample)).mean())

    def _estimate_rounding_error(self, rows: int) -> float:
        return estimate_gram_rounding_error(
            self._pilot_statistics[1] * len(self.examples), rows, self.features.n_components
        )

    def _select_product_dtype(self, rows: int, single_will_do: bool) -> type:
        if self.precision != "auto":
            return np.dtype(self.precision).type
        return np.float32 if single_will_do and rows * self._gram_flops_per_row > FLOAT64_ONLY_MAX_FLOPS else np.float64

    def _sum_moments(self, rows: BlockCollection, *arguments: Any, **options: Any) -> list[Moments]:
        return sum_moments(rows, self.features, self._pilot_statistics[0], *arguments, device=self.device, **options)

    def _solve_gram(self, alphas: Array, cv: int | Literal["gcv"]) -> SolverResult:
        rows = len(self.examples)
        noise = self._estimate_rounding_error(rows)
        dtype = self._select_product_dtype(rows, alphas.max() > _FLOAT32_MIN_RATIO * noise)
        rounding = noise if dtype is np.float32 and self.precision == "auto" else 0
        edges = self._compute_fold_edges(cv) if len(alphas) > 1 and cv != "gcv" else NO_FOLD_EDGES
        # Paths of penalties are solved on the host.
        folds = self._sum_moments(
            self.examples.encode_rows(dtype), dtype, "Summing ΦᵀΦ", edges, stays_on_device=len(alphas) == 1
        )
        total, best = reduce(operator.add, folds), 0
        report: dict[str, Any] = {"solver": "gram", "products": np.dtype(dtype).name, "passes": 1}
        in_double = partial(replace(self, precision="float64")._solve_gram, alphas, cv)
        if len(alphas) > 1:
            errors = (
                ridge.compute_gcv_errors(total, alphas)
                if cv == "gcv"
                else ridge.compute_kfold_errors(folds, total, alphas)
            )
            errors = np.where(alphas > rounding, errors, np.nan)  # smaller penalties would only measure rounding
            if rounding and _needs_float64(errors, alphas):
                return in_double()
            report["cv_errors"], best = errors, int(np.nanargmin(errors))
        del folds
        alpha = float(alphas[best])
        if alpha >= _NO_REFINEMENT_MIN_RATIO * rounding:
            weights, factor = ridge.solve(total, alpha)
            return self._build_result(weights, alpha, factor, report)
        with suppress(LinAlgError):
            factor = ridge.RidgeCholesky.from_moments(total, alpha)
            if refined := self._refine_solution(factor.fit(total), alpha, factor, _MAX_REFINEMENT_PASSES):
                report |= refined[1] | {"passes": 1 + refined[1]["passes"]}
                return self._build_result(refined[0], alpha, factor, report)
        del total
        return in_double()

    def _compute_fold_edges(self, folds: int) -> Array:
        is_grouped = self.examples.rows.split_strategy == "group"
        return np.unique(compute_fold_edges(np.arange(1, folds) / folds, self._sample if is_grouped else None))

    def _solve_cg(self, alpha: float, sample_rows: int, limit: int) -> SolverResult | None:
        noise, fraction = self._estimate_rounding_error(sample_rows), sample_rows / len(self.examples)
        sampler = ImportanceSampler.from_pilot_sample(self._sample, self.features.column_scales, fraction, self.seed)
        for dtype in dict.fromkeys([self._select_product_dtype(sample_rows, alpha > noise / 8), np.float64]):
            rows = self.examples.encode_rows(dtype)
            rows = rows.map_blocks(sampler) if fraction < 1 else rows
            options = {"share": fraction, "is_approximate": self.precision == "auto", "stays_on_device": True}
            (moments,) = self._sum_moments(rows, dtype, "Preconditioning", **options)
            if moments.total_weight <= 0:
                return None
            if isinstance(self.features, NystroemMap) and fraction < 1:
                # A prototype whose neighbours all missed the sample still has rows: itself, and those missed.
                Z = self.features.kernel_map.prototypes
                v = np.full(Z.shape[0], sampler.mean_weight * _PROTOTYPE_WEIGHT_FACTOR / fraction)
                moments = moments.accumulate_rows(
                    self.features, Z, np.zeros((len(v), self.examples.output_count)), v, dtype
                )
            try:
                factor = ridge.RidgeCholesky.from_moments(moments, max(alpha, noise / 2 * (dtype is np.float32)))
            except LinAlgError:
                continue
            report = {
                "solver": "cg",
                "products": np.dtype(dtype).name,
                "preconditioner_rows": moments.row_count,
                "rows": len(rows),
            }
            start = factor.fit(moments)
            del moments
            refined = self._refine_solution(start, alpha, factor, limit)
            return refined and self._build_result(refined[0], alpha, factor, report | refined[1])
        return None

    def _refine_solution(
        self, start: Array, alpha: float, factor: ridge.RidgeCholesky, limit: int
    ) -> tuple[Array, dict[str, Any]] | None:
        """Run CG until the residual puts the scores within the tolerance, or give up after `limit` passes."""
        tiny_penalty = self.precision == "auto" and alpha < 1e-5 * self._pilot_statistics[1]
        dtype = np.float64 if tiny_penalty else select_scoring_dtype(start[:-1], self.precision)
        penalty, rows = (
            np.append(np.full(self.features.n_components, alpha), 0)[:, None],
            self.examples.encode_rows(dtype),
        )
        with open_gradient_passes(rows, self.features, dtype, self._pass_flops_per_row, self.device) as run_pass:
            residual = run_pass(start, True) - penalty * start
            steps = iter_conjugate_gradients(lambda p: penalty * p - run_pass(p, False), factor.solve, start, residual)
            return self._iterate_to_tolerance(steps, factor.total_weight, limit)

    def _iterate_to_tolerance(
        self, steps: Iterator[CgIterate], total_weight: float, limit: int
    ) -> tuple[Array, dict[str, Any]] | None:
        errors = []
        for passes, iterate in enumerate(islice(steps, limit), 1):
            if (
                error := float(np.sqrt(iterate.preconditioned_residual_norm_sq.max() / total_weight))
            ) <= self.tolerance:
                return iterate.solution, {"passes": passes, "residual": error}
            errors.append(error)
            gain_at_this_rate = (min(errors) / errors[0]) ** (1.5 * limit / passes)
            if (
                passes >= _RATE_ESTIMATE_MIN_PASSES
                and limit < MAX_PASSES
                and errors[0] * gain_at_this_rate > self.tolerance
            ):
                break
        return None

    def _build_result(
        self, weights: Array, alpha: float, factor: ridge.RidgeCholesky | None, report: dict[str, Any]
    ) -> SolverResult:
        cheap = self._select_product_dtype(len(self.examples), single_will_do=True) is np.float64
        dtype = np.float64 if cheap else select_scoring_dtype(weights[:-1], self.precision)
        return build_solver_result(
            self.features, weights, alpha, factor, self._sample, dtype, report, self.examples, self.device
        )


def build_solver_result(
    features: FeatureMap,
    weights: Array,
    alpha: float,
    factor: ridge.RidgeCholesky | None,
    sample: Block,
    dtype: type,
    report: dict[str, Any],
    examples: TrainingData,
    device: str = "cpu",
) -> SolverResult:
    """The fit, with leave-one-out scores of `sample`, some of the training rows `examples`."""
    expansion, leverage = features.build_linear_model(weights[:-1], weights[-1]), np.zeros(len(sample))
    X = sample.X.astype(dtype, copy=False)
    # Larger samples come with so many rows that the leverage of a single one is negligible.
    if factor and (len(sample) <= MAX_LEVERAGE_ROWS or examples.rows.split_strategy == "copies"):
        leverage = (
            factor.compute_leverage(features, X)
            * get_sample_weight(sample)
            * compute_leverage_factors(sample, examples)
        )
    if report.get("preconditioner_rows", np.inf) < report.get("rows", 0):
        leverage = np.minimum(leverage, 0.5)  # the factor is of a sample, so this is only an estimate
    unseen, inflation = compute_leave_one_out(
        sample, get_targets(sample) - _score_sample(expansion, X, device), leverage
    )
    return SolverResult(
        expansion, alpha, dtype, unseen, report, (features, factor) if factor else None, inflation, sample.X
    )


def _score_sample(model: FeatureLinearModel, X: Matrix, device: str) -> Array:
    if (device := get_driver_device(device)) != "cpu" or X.shape[0] <= MAX_LEVERAGE_ROWS:
        return apply_on_device(device, model, X)
    tiles = [X[start : start + _SCORING_TASK_ROWS] for start in range(0, X.shape[0], _SCORING_TASK_ROWS)]
    return np.concatenate(list(get_local_executor().map(model, tiles)))


def _needs_float64(errors: Array, alphas: Array) -> bool:
    """Whether the errors are too small for float32 sums, or still dropping where unscored penalties begin."""
    scored = errors[np.argsort(alphas)]
    scored = scored[~np.isnan(scored)]
    if len(scored) < 2 or scored.min() < 1e-3:
        return True
    return len(scored) < len(errors) and bool(scored[0] == scored.min() and scored[0] < 0.999 * scored[1])
