"""What every LS-SVM solver returns."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bochner.data.blocks import Block
from bochner.features.maps import FeatureLinearModel, FeatureMap
from bochner.preprocessing.training_data import get_sample_weight, get_targets
from bochner.solvers.ridge import RidgeCholesky
from bochner.types import Array, Matrix

MAX_LEVERAGE_ROWS = 3000  # the most that are left out in turn, to calibrate
_MAX_REPEAT_COUNT = 16


@dataclass(frozen=True)
class SolverResult:
    linear_model: FeatureLinearModel
    alpha: float
    dtype: type  # enough to evaluate the expansion
    out_of_sample_predictions: (
        Block  # a sample of training rows, whose X is their scores by a model that was not given them
    )
    report: dict[str, Any] = field(default_factory=dict)
    leverage_factor: tuple[FeatureMap, RidgeCholesky] | None = None  # gives the leverage of new rows
    error_inflation: Array | float = 1.0  # the root of 1 + leverage, for the unseen rows
    out_of_sample_inputs: Matrix | None = None  # their encoded features, if the solver has them


def infer_repeat_counts(weight: Array) -> Array:
    """How many rows each row stands for.

    Small whole weights are repeats, as scikit-learn's contract has it. Any others say how much one row
    matters, and validation then leaves that row out whole.
    """
    counted = (weight == np.rint(weight)).all() and weight.min() > 0 and weight.max() <= _MAX_REPEAT_COUNT
    return weight if counted else np.ones_like(weight)


def compute_leave_one_out(block: Block, residuals: Array, leverage: Array) -> tuple[Block, Array]:
    """Leave-one-out scores, and their inflation, from the residuals and the leverage of the weight that is left out."""
    remaining = 1 - leverage
    remaining = np.where(np.abs(remaining) > 1e-12, remaining, 1e-12)
    scores = get_targets(block) - residuals / remaining[:, None]
    return Block(scores, block.y, block.weight), np.abs(remaining) ** -0.5


def calibrate_on_rows(result: SolverResult, scorer: SolverResult, rows: Block) -> SolverResult:
    """`result`, with the scores that `scorer` gives to `rows`, which it was not fitted to."""
    inflation = np.ones(())
    if scorer.leverage_factor:
        features, factor = scorer.leverage_factor
        inflation = np.sqrt(1 + np.abs(get_sample_weight(rows)).mean() * factor.compute_leverage(features, rows.X))
    predictions = Block(scorer.linear_model(rows.X.astype(scorer.dtype)), rows.y, rows.weight, rows.fold_key)
    return replace(
        result, out_of_sample_predictions=predictions, error_inflation=inflation, out_of_sample_inputs=rows.X
    )
