"""The validation loss of an LS-SVM at every penalty, for the price of one eigendecomposition."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bochner.data.blocks import Block
from bochner.data.folds import find_holdout_key, get_fold_keys, select_holdout_rows, select_training_rows
from bochner.features.kernels import Kernel
from bochner.features.maps import FeatureMap
from bochner.preprocessing.training_data import get_sample_weight, get_targets
from bochner.solvers.lssvm.calibration import to_class_scores
from bochner.solvers.lssvm.config import LssvmConfig
from bochner.solvers.lssvm.dual import compute_kernel_matrix, compute_row_gram, iter_dual_path, validate_dual_path
from bochner.solvers.lssvm.holdout import compute_leverage_factors
from bochner.solvers.lssvm.result import compute_leave_one_out, infer_repeat_counts
from bochner.solvers.lssvm.selection import compute_validation_loss
from bochner.solvers.ridge import RidgeSpectrum
from bochner.stats.moments import Moments
from bochner.types import Array

_ALPHA_GRID = np.logspace(-7, 3, 31)
_MAX_VALIDATION_ROWS = 8000


@dataclass(frozen=True)
class PenaltyPath:
    """`sample` holds encoded rows in random order, with ±1 or standardised targets."""

    config: LssvmConfig
    sample: Block
    n_components: int
    is_classification: bool
    is_exchangeable: bool  # false for rows that come in groups or in order: leaving one out would flatter the model

    @property
    def alphas(self) -> Array:
        v = get_sample_weight(self.sample)
        return np.atleast_1d(self.config.alpha or _ALPHA_GRID * np.abs(v).sum() / infer_repeat_counts(v).sum())

    @cached_property
    def _leverage_weights(self) -> Array:
        return get_sample_weight(self.sample) * compute_leverage_factors(self.sample)

    def __call__(self, kernel: Kernel) -> tuple[Array, Array]:
        """The loss, and the accuracy or R², at each of `alphas`."""
        losses, scores = zip(*map(self._compute_loss_and_score, self._predict_out_of_sample(kernel)), strict=True)
        return np.nan_to_num(losses, nan=np.inf), np.array(scores)

    def _compute_loss_and_score(self, unseen: Block) -> tuple[float, float]:
        Y, v = get_targets(unseen), np.abs(get_sample_weight(unseen))
        loss = compute_validation_loss(unseen.X, unseen, self.is_classification) / v.sum()
        if self.is_classification:
            return loss, np.average(
                to_class_scores(unseen.X).argmax(axis=1) == to_class_scores(Y).argmax(axis=1), weights=v
            )
        return loss, 1 - loss / (np.average((Y - np.average(Y, 0, v)) ** 2, 0, v).sum() or 1)

    def _predict_out_of_sample(self, kernel: Kernel) -> Iterator[Block]:
        """For each penalty, rows whose X is their scores by a model that was not given them."""
        sample = self.sample
        if self.config.features == "exact":
            path = validate_dual_path(compute_kernel_matrix(kernel, sample), sample, self.alphas, self.is_exchangeable)
            return (solution.out_of_sample_predictions for solution in path)
        features = self.config.build_validation_map(kernel, sample, self.n_components, self.config.seed)
        if self.is_exchangeable and len(sample) <= features.n_components:
            return (
                solution.out_of_sample_predictions
                for solution in iter_dual_path(compute_row_gram(features(sample.X)), sample, self.alphas)
            )
        return self._iter_primal_predictions(features)

    def _iter_primal_predictions(self, features: FeatureMap) -> Iterator[Block]:
        training, order = self.sample, np.argsort(get_fold_keys(self.sample), kind="stable")
        validation = training[
            order[-_MAX_VALIDATION_ROWS:]
        ]  # the highest fold keys, which give no prototypes if others can
        if not self.is_exchangeable:
            holdout_key = find_holdout_key(training) or 0.0
            validation = select_holdout_rows(holdout_key, training)[:_MAX_VALIDATION_ROWS]
            training = select_training_rows(holdout_key, training)
        Phi, Y = features(validation.X), get_targets(training)
        moments = Moments.create_empty(Phi.mean(axis=0), Y.shape[1]).accumulate_rows(
            features, training.X, Y, training.weight, float
        )
        spectrum = RidgeSpectrum.from_moments(moments)
        leverages = np.square((Phi - moments.means[0]) @ spectrum.eigenvectors) @ (
            1 / (spectrum.eigenvalues[:, None] + self.alphas)
        )
        leverage_weights = self._leverage_weights[order[-_MAX_VALIDATION_ROWS:]] if self.is_exchangeable else 0
        for weights, leverage in zip(
            spectrum.solve_path(self.alphas), leverages.T + 1 / moments.total_weight, strict=True
        ):
            scores = Phi @ weights[:-1] + weights[-1]
            if self.is_exchangeable:
                yield compute_leave_one_out(validation, get_targets(validation) - scores, leverage * leverage_weights)[
                    0
                ]
            else:
                yield replace(validation, X=scores)
