"""An LS-SVM that takes its rows incrementally: the sums grow, and the solve is repeated."""

from dataclasses import dataclass, replace

import numpy as np

from bochner.data.blocks import Block
from bochner.features.maps import FeatureMap
from bochner.preprocessing.training_data import TrainingData, get_sample_weight, get_targets
from bochner.solvers import ridge
from bochner.solvers.lssvm.passes import sum_moments
from bochner.solvers.lssvm.primal import build_solver_result
from bochner.solvers.lssvm.result import SolverResult
from bochner.stats.moments import Moments
from bochner.types import Array

_MAX_RECENT_SCORES = 5000


@dataclass(frozen=True)
class RunningSums:
    features: FeatureMap
    alpha: float
    moments: Moments
    # For calibration: scores, targets and weight of recent rows, side by side. No input row is kept.
    recent_scores: Array

    @classmethod
    def initialize(cls, features: FeatureMap, alpha: float, examples: TrainingData, seed: int) -> "RunningSums":
        first = examples.sample(256, seed)
        outputs = get_targets(first).shape[1]
        return cls(
            features,
            alpha,
            Moments.create_empty(features(first.X).mean(axis=0), outputs),
            np.empty((0, 2 * outputs + 1)),
        )

    def accumulate_and_solve(
        self, examples: TrainingData, seed: int, device: str
    ) -> tuple["RunningSums", SolverResult]:
        """Products are float64, since the final number of rows, and so the precision needed, is unknown."""
        rows = examples.encode_rows(np.float64)
        (added,) = sum_moments(rows, self.features, self.moments.shift, np.float64, "Summing ΦᵀΦ", device=device)
        moments = self.moments + added
        weights, factor = ridge.solve(moments, self.alpha)
        sample, report = examples.sample(1000, seed), {"solver": "gram", "products": "float64", "passes": 1}
        fit = build_solver_result(self.features, weights, self.alpha, factor, sample, np.float64, report, examples)
        new = np.column_stack(
            [
                fit.out_of_sample_predictions.X,
                get_targets(fit.out_of_sample_predictions),
                get_sample_weight(fit.out_of_sample_predictions),
            ]
        )
        recent, outputs = np.vstack([new, self.recent_scores])[:_MAX_RECENT_SCORES], weights.shape[1]
        unseen = Block(recent[:, :outputs], recent[:, outputs:-1], recent[:, -1])
        return replace(self, moments=moments, recent_scores=recent), replace(
            fit, out_of_sample_predictions=unseen, error_inflation=1.0, leverage_factor=None, out_of_sample_inputs=None
        )
