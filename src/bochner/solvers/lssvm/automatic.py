"""The choices of an automatic LS-SVM, by validation: its encoding, its kernel and the width of its basis."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bochner.engine.progress import track_progress
from bochner.features.kernels import Kernel
from bochner.preprocessing.table import AnyPreprocessor, TablePreprocessor
from bochner.preprocessing.table_fitting import (
    MIN_TABLE_ROWS,
    TableFit,
    fit_table,
    needs_table_encoding,
    refit_statistics,
    supports_table_encoding,
)
from bochner.preprocessing.target_statistics import FoldRule
from bochner.preprocessing.training_data import TrainingData
from bochner.solvers.lssvm.config import DEFAULT_WIDTH, LssvmConfig
from bochner.solvers.lssvm.problem import SELECTION_TITLE, LssvmProblem, encode_lssvm_targets
from bochner.solvers.lssvm.selection import SelectionTrial
from bochner.types import Array

_MAX_EXPLORED_ROWS = 300_000  # with more, only an encoding that the table needs is added, to keep large fits quick
_MAX_TABLE_LOSS_RATIO, _MAX_COARSE_KERNEL_LOSS_RATIO, _MAX_KERNEL_LOSS_RATIO = 0.95, 1.06, 0.99
_MIN_WIDTH_GAIN, _MIN_ROWS_PER_WIDE_FEATURE = 0.01, 2


@dataclass(frozen=True)
class LssvmSetup:
    problem: LssvmProblem
    preprocessor: AnyPreprocessor  # for prediction; the problem's gives the training rows out-of-fold statistics

    @cached_property
    def candidates(self) -> list[SelectionTrial]:
        return self.problem.search.find_candidates(self.problem.initial_kernel)

    @cached_property
    def best_trial(self) -> SelectionTrial:
        return self.problem.search.rescale(self.candidates)

    @property
    def coarse_loss(self) -> float:
        return min(self.candidates).loss


def _set_up_plain(data: TrainingData, config: LssvmConfig) -> LssvmSetup:
    config = replace(config.with_defaults(), target_statistics=False)
    return LssvmSetup(LssvmProblem(config, encode_lssvm_targets(data)), data.preprocessor)


def _set_up_table(data: TrainingData, config: LssvmConfig) -> LssvmSetup:
    table = fit_table(data, config.seed, has_embeddings=False, bins_numbers=len(data) <= _MAX_EXPLORED_ROWS)
    if not (table.preprocessor.statistics or table.preprocessor.calendar_parts):
        return _set_up_plain(data, config)
    return _set_up_encoded(data, config, table)


def _set_up_encoded(data: TrainingData, config: LssvmConfig, table: TableFit) -> LssvmSetup:
    data = table.encode_out_of_fold(data, FoldRule(is_temporal=data.rows.split_strategy == "order"))
    config = replace(config.with_defaults(), target_statistics=True)
    return LssvmSetup(LssvmProblem(config, encode_lssvm_targets(data)), table.preprocessor)


def is_explored(data: TrainingData, config: LssvmConfig) -> bool:
    return config.is_automatic and MIN_TABLE_ROWS <= len(data) <= _MAX_EXPLORED_ROWS and supports_table_encoding(data)


def set_up_lssvm(data: TrainingData, config: LssvmConfig) -> LssvmSetup:
    """Resolve the encoding and the kernel. A fitted table encoding is kept, with the statistics of these rows."""
    if isinstance(data.preprocessor, TablePreprocessor):
        return _set_up_encoded(data, config, refit_statistics(data, config.seed))
    is_required = (
        config.is_automatic and needs_table_encoding(data)
        if config.target_statistics is None
        else config.target_statistics
    )
    setup = (_set_up_table if is_required and supports_table_encoding(data) else _set_up_plain)(data, config)
    if not is_explored(data, config):
        return setup
    with track_progress("Choosing the encoding and the kernel", None):
        if config.target_statistics is None and not is_required:
            table = _set_up_table(data, config)
            has_gain = (
                table.problem.config.target_statistics and table.coarse_loss < _MAX_TABLE_LOSS_RATIO * setup.coarse_loss
            )
            setup = table if has_gain else setup
        if config.kernel is None:
            setup = _select_kernel(setup)
    return setup


def _select_kernel(gaussian: LssvmSetup) -> LssvmSetup:
    """A heavy-tailed spectrum needs more features to show its gain than the coarse stage has."""
    problem = gaussian.problem
    laplacian = replace(gaussian, problem=replace(problem, config=replace(problem.config, kernel="laplacian")))
    if laplacian.coarse_loss > _MAX_COARSE_KERNEL_LOSS_RATIO * gaussian.coarse_loss:
        return gaussian
    return laplacian if laplacian.best_trial.loss < _MAX_KERNEL_LOSS_RATIO * gaussian.best_trial.loss else gaussian


def select_with_width(setup: LssvmSetup, is_width_free: bool) -> tuple[LssvmProblem, Kernel, Array]:
    """Select gamma and alpha, and double the basis if the last doubling within the search still paid."""
    problem, config, data = setup.problem, setup.problem.config, setup.problem.examples
    with track_progress(SELECTION_TITLE, None):
        best = problem.search.refine(setup.best_trial)
        has_enough_rows = len(data) >= _MIN_ROWS_PER_WIDE_FEATURE * 2 * DEFAULT_WIDTH
        if is_width_free and has_enough_rows and problem.search.compute_width_gain(best) > _MIN_WIDTH_GAIN:
            config = replace(config, n_basis=2 * DEFAULT_WIDTH)
            config.check_memory(data.size)
    return LssvmProblem(config, data), best.kernel, np.array([best.alpha])
