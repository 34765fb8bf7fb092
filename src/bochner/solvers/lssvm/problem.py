"""Fitting an LS-SVM: choose the kernel and penalty, build the features, and pick the form to solve."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from bochner.data.blocks import Block
from bochner.engine.progress import track_progress
from bochner.features.kernels import Kernel
from bochner.features.maps import FeatureMap
from bochner.preprocessing.training_data import TrainingData, get_targets
from bochner.solvers.lssvm.config import LssvmConfig
from bochner.solvers.lssvm.dual import solve_exact, solve_row_gram
from bochner.solvers.lssvm.gamma_search import GammaAlphaSearch, count_sample_rows
from bochner.solvers.lssvm.matrix_free import solve_matrix_free
from bochner.solvers.lssvm.primal import PrimalSolver, SolverName
from bochner.solvers.lssvm.result import SolverResult
from bochner.solvers.lssvm.sparse import solve_sparse
from bochner.types import Array

SELECTION_TITLE = "Choosing gamma and alpha"
_MAX_SELECTION_VALIDATION_ROWS = 10_000


def encode_sign_targets(classes: int, block: Block) -> Block:
    """One ±1 target for each class, or a single one for two classes."""
    codes = get_targets(block)[:, None]
    return replace(block, y=np.where(codes == (1 if classes == 2 else np.arange(classes)), 1.0, -1.0))


@dataclass(frozen=True)
class LssvmProblem:
    """An LS-SVM on given examples, whose targets are ±1 or standardised."""

    config: LssvmConfig
    examples: TrainingData

    @property
    def initial_kernel(self) -> Kernel:
        gamma = self.config.gamma
        return self.config.build_kernel(gamma if isinstance(gamma, float | list) else 1.0, self.examples)

    @cached_property
    def search(self) -> GammaAlphaSearch:
        config, kernel, alphas = self.config, self.initial_kernel, np.atleast_1d(self.config.alpha or [])
        is_expanded = config.gamma == "per_column"
        row_cell_count = self.examples.input_count if is_expanded else self.examples.row_cell_count
        sample = self.examples.sample(count_sample_rows(config.n_basis, row_cell_count), config.seed)
        is_gamma_free = kernel.uses_gamma and not isinstance(config.gamma, float | list)

        def make_map(kernel: Kernel, width: int) -> FeatureMap:
            return config.build_validation_map(kernel, sample, width, config.seed)

        return GammaAlphaSearch.from_sample(
            self.examples,
            sample,
            kernel,
            float(alphas[0]) if len(alphas) == 1 else None,
            mode=str(config.gamma or "auto") if is_gamma_free else None,
            make_map=make_map,
            width=config.n_basis,
            exact=config.features == "exact" or (config.features == "nystroem" and config.n_basis >= len(sample)),
            validation=self.examples.load_validation_block(np.float64, config.seed)[:_MAX_SELECTION_VALIDATION_ROWS]
            if self.examples.validation
            else None,
        )

    def select_hyperparameters(self) -> tuple[Kernel, Array]:
        """The kernel and the penalties to try, with whatever was left unset chosen by validation."""
        kernel, alphas = self.initial_kernel, np.atleast_1d(self.config.alpha or [])
        validates_list = len(alphas) > 1 and self.examples.validation is not None
        if (
            len(alphas)
            and (isinstance(self.config.gamma, float | list) or not kernel.uses_gamma)
            and not validates_list
        ):
            return kernel, alphas
        with track_progress(SELECTION_TITLE, None):
            best = (search := replace(self).search).select(kernel)  # the copy's sample is freed before the solve
            alphas = np.array([search.select_alpha(best.kernel, alphas)]) if validates_list else alphas
        return best.kernel, alphas if len(alphas) else np.array([best.alpha])

    def build_solver(
        self, kernel: Kernel, alphas: Array, primal_only: bool = False, calibrates: bool = True
    ) -> Callable[[TrainingData], SolverResult]:
        """The function that fits this kernel to the examples, or to a reweighting of them.

        Unless it `calibrates`, its unseen scores are leave-one-out scores even for rows in groups or in order.
        """
        config, count = self.config, len(self.examples)
        exchangeable = self.examples.rows.is_exchangeable or not calibrates or bool(self.examples.validation)
        if config.features == "exact":
            if config.uses_dense_dual(count, self.examples.has_negative_weights):
                return lambda examples: solve_exact(
                    kernel, examples.sample(count, self.config.seed), alphas, config.precision, exchangeable
                )
            return lambda examples: solve_matrix_free(
                kernel, examples.sample(count, self.config.seed), alphas[0], config.tol, exchangeable, config.device
            )
        features = config.build_feature_map(kernel, self.examples, self.config.seed)
        if config.is_sparse:  # a penalty chosen for squares says nothing of another power
            alpha = float(alphas[0]) if config.alpha or config.keep else None
            return partial(solve_sparse, features, alpha, config.power, config.keep, config.seed, device=config.device)
        if count < features.n_components and config.solver != "cg" and not (primal_only or config.has_alpha_path):
            return lambda examples: solve_row_gram(
                features, examples.sample(count, self.config.seed), alphas, config.precision, exchangeable
            )
        solver: SolverName = "gram" if primal_only else config.solver

        def solve_primal(examples: TrainingData) -> SolverResult:
            primal = PrimalSolver(examples, features, config.precision, config.tol, config.seed, config.device)
            fit = primal.solve(solver, alphas, config.folds)
            return fit if exchangeable else primal.calibrate_on_holdout(fit, solver)

        return solve_primal


def encode_lssvm_targets(data: TrainingData) -> TrainingData:
    """Classes become ±1 targets, one against the rest."""
    if not (count := data.class_count):
        return data
    data = replace(data, validation=data.validation and encode_lssvm_targets(data.validation))
    return replace(data.map_blocks(partial(encode_sign_targets, count)), output_count=1 if count == 2 else count)
