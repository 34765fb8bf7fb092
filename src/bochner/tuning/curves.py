"""The validation score against the penalty, on a sample of the training rows (the paper's Fig. 5)."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone

from bochner.data.collection import BlockCollection
from bochner.engine.executors import get_local_executor
from bochner.models.lssvm import LssvmEstimator
from bochner.tuning.folds import compute_fold_ranges, split_fold, validate_on_folds
from bochner.tuning.trials import run_trial
from bochner.tuning.widths import build_penalty_path
from bochner.types import Array

_COMPONENT_COUNT, _MAX_NETWORK_ROWS, _MAX_NETWORK_EPOCHS = 1024, 4000, 15
_L2_GRID = 10.0 ** np.arange(-6, 0)


@dataclass(frozen=True)
class PenaltyCurve:
    parameter: str
    penalties: Array
    scores: Array
    selected_penalty: float
    row_count: int


def compute_penalty_curve(model: Any, rows: BlockCollection) -> PenaltyCurve:
    if isinstance(model, LssvmEstimator):
        problem = model.prepare_problem(rows)
        path = build_penalty_path(replace(problem.config, alpha=None), problem.examples, _COMPONENT_COUNT)
        return PenaltyCurve("alpha", path.alphas, path(model.kernel_)[1], model.alpha_, len(path.sample))
    sample = BlockCollection.from_block(rows.sample(_MAX_NETWORK_ROWS, 0), rows.schema, rows.split_strategy)
    folds = [split_fold(sample, span) for span in compute_fold_ranges(sample, 1)]
    short = clone(model).set_params(epochs=min(model.plan_.epochs, _MAX_NETWORK_EPOCHS), n_replicas=1, checkpoint=None)
    fits = [partial(validate_on_folds, short, {"l2": l2, "batch_size": None}, folds) for l2 in _L2_GRID]
    trials = get_local_executor().map(partial(run_trial, deadline=np.inf), fits)
    return PenaltyCurve(
        "l2", _L2_GRID, np.array([trial["score"] for trial in trials], dtype=float), model.l2, len(sample)
    )
