"""Least-squares support vector machines."""

import operator
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import Tags

from bochner.data.blocks import Block
from bochner.data.collection import BlockCollection
from bochner.docstrings import document
from bochner.features.kernels import Kernel
from bochner.features.maps import FeatureLinearModel
from bochner.inputs.training import to_training_data
from bochner.models.base import Estimator, declare_parameters, to_json_value
from bochner.models.classifier import Classifier
from bochner.models.regressor import Regressor
from bochner.preprocessing.table import TablePreprocessor
from bochner.preprocessing.training_data import HeldOutRows, TrainingData, get_sample_weight, get_targets
from bochner.solvers.lssvm.automatic import set_up_lssvm
from bochner.solvers.lssvm.calibration import ProbabilityCalibrator, to_class_scores
from bochner.solvers.lssvm.config import LssvmClassifierConfig, LssvmConfig, LssvmRegressorConfig
from bochner.solvers.lssvm.fitting import LssvmFit, fit_lssvm, update_lssvm
from bochner.solvers.lssvm.incremental import RunningSums
from bochner.solvers.lssvm.problem import LssvmProblem, encode_lssvm_targets
from bochner.types import Array, ArrayLike, Features, Matrix, Result


class LssvmEstimator(Estimator[LssvmConfig]):
    """What the LS-SVM classifier and regressor share.

    Attributes
    ----------
    gamma_ : float, ndarray or None
        The inverse width that was used, or one for each encoded column. None if the kernel has none.
    alpha_ : float
        The penalty that was used.
    best_params_ : dict
        The parameters that reproduce the fit, including the automatic choices.
    solver_ : str
        The solver that was used.
    report_ : dict
        Its passes, precision and residual.
    cv_errors_ : ndarray
        The mean squared validation error of each penalty, if `alpha` was a list.
    """

    kernel: Any
    features: str
    n_basis: int | None
    warm_start: bool
    sums_: RunningSums | None = None  # only partial_fit keeps them

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    def _fit(self, data: TrainingData, config: LssvmConfig) -> None:
        previous = self.best_params_ if self.__sklearn_is_fitted__() else None
        for name in ("sums_", "cv_errors_", "score_range_", "error_scales_"):  # a warm start keeps the attributes
            self.__dict__.pop(name, None)
        self._store_result(fit_lssvm(data, config, previous), data)

    @property
    def _is_warm_start(self) -> bool:
        return bool(self.warm_start)

    @property
    def score_model(self) -> FeatureLinearModel:
        return self.expansion_

    def _get_partial_fit_obstacle(self) -> str | None:
        if self.sums_ or not self.__sklearn_is_fitted__():
            return None
        return (
            "partial_fit cannot continue an LS-SVM that fit trained, because fit does not keep ΦᵀΦ. "
            "Call partial_fit for the first rows too, or call fit on all rows."
        )

    def _fit_incrementally(self, data: TrainingData, config: LssvmConfig) -> None:
        self.sums_, fit = update_lssvm(data, config, (self.kernel_, self.sums_) if self.sums_ else None)
        self._store_result(fit, data)

    def _store_result(self, fit: LssvmFit, data: TrainingData) -> None:
        kernel, result, self.preprocessor_ = fit.kernel, fit.result, fit.preprocessor
        self.expansion_, self.alpha_, self.report_ = result.linear_model, result.alpha, dict(result.report)
        self.kernel_: Kernel = kernel
        self.gamma_, self.solver_ = kernel.effective_gamma, result.report["solver"]
        if "cv_errors" in result.report:
            self.cv_errors_ = self.report_.pop("cv_errors")
        self.dtype_ = np.dtype(result.dtype).name

    @property
    def best_params_(self) -> dict[str, Any]:
        is_fourier = self.features == "fourier" and self.n_basis is None
        return {
            "kernel": self.kernel_.name,
            "gamma": to_json_value(self.gamma_),
            "alpha": self.alpha_,
            "n_basis": self.expansion_.features.n_components if is_fourier else self.n_basis,
            "target_statistics": isinstance(self.preprocessor_, TablePreprocessor),
        }

    def prepare_problem(self, rows: BlockCollection) -> LssvmProblem:
        """The problem that `fit` would solve on `rows`. A fitted model keeps its scaling, encoding and kernel."""
        config = self.validate_config()
        data = to_training_data(self.input_spec, config, rows)[0]
        if self.__sklearn_is_fitted__():
            config = replace(config, kernel=self.kernel_.name, target_statistics=False)
        return set_up_lssvm(data, config).problem

    @property
    def _flops_per_row(self) -> float:
        return self.expansion_.features.flops_per_row

    def compute_basis(self, X: Features) -> Result:
        """The values that the model weighs: Fourier features, or kernel values at the prototypes."""
        return self._map(X, self.expansion_.features, keep_precision=True)

    @document("ndarray of shape (rows, outputs): On the training rows, the dual coefficients.")
    def hidden_features(self, X: Features, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> Array:
        """Compute the restricted kernel machine's hidden features: v (y − ŷ)/alpha, on ±1 or standardized targets."""

        def compute_weighted_errors(block: Block) -> list[Array]:
            return [get_sample_weight(block)[:, None] * (get_targets(block) - self.expansion_(block.X))]

        data = to_training_data(self.input_spec, self.validate_config(), self.get_evaluation_rows(X, y, sample_weight))[
            0
        ]
        rows = encode_lssvm_targets(data).encode_rows(np.float64)
        errors = rows.map_reduce(compute_weighted_errors, operator.add, flops_per_row=self._flops_per_row)
        return np.concatenate(errors) / self.alpha_

    def describe(self) -> dict[str, Any]:
        return super().describe() | {
            "kernel": getattr(self.kernel_.name, "__name__", self.kernel_.name),
            "gamma": to_json_value(self.gamma_),
            "alpha": self.alpha_,
            "training": self.report_,
        }


@declare_parameters(LssvmClassifierConfig)
class LSSVMClassifier(LssvmEstimator, Classifier[LssvmConfig]):
    """An LS-SVM on ±1 targets, one against the rest, with calibrated probabilities.

    It minimizes Σ v ‖y − Wᵀφ(x) − b‖² + alpha ‖W‖², for row weights v.

    Examples
    --------
    >>> X, y = bochner.susy_like(2000)
    >>> bochner.LSSVMClassifier(n_basis=128).fit(X, y).predict_proba(X[:3]).shape
    (3, 2)
    """

    def _store_result(self, fit: LssvmFit, data: TrainingData) -> None:
        super()._store_result(fit, data)
        self.link_ = ProbabilityCalibrator.fit(block := fit.result.out_of_sample_predictions)
        codes = to_class_scores(get_targets(block)).argmax(axis=1)
        self._calibrate(HeldOutRows(replace(block, X=to_class_scores(block.X), y=codes)), data)

    def _compute_scores(self, X: Matrix) -> Array:
        return to_class_scores(self._apply_on_device(self.expansion_, X))

    def _get_probability_obstacle(self) -> None:
        return None

    def _compute_probabilities(self, scores: Array) -> Array:
        return self.link_(scores)


@declare_parameters(LssvmRegressorConfig)
class LSSVMRegressor(LssvmEstimator, Regressor[LssvmConfig]):
    """Kernel ridge regression with an unpenalized bias, prediction intervals and robust reweighting.

    It minimizes Σ v ‖y − Wᵀφ(x) − b‖² + alpha ‖W‖², for row weights v.

    Examples
    --------
    >>> X, _ = bochner.susy_like(2000)
    >>> lower, upper = bochner.LSSVMRegressor(n_basis=128).fit(X[:, 1:], X[:, 0]).predict_interval(X[:3, 1:])
    >>> bool((lower < upper).all())
    True
    """

    intervals: str
    score_range_: Array | None = None

    def _store_result(self, fit: LssvmFit, data: TrainingData) -> None:
        super()._store_result(fit, data)
        result, config = fit.result, fit.config
        held_out, leverage = result.out_of_sample_predictions, result.leverage_factor if config.needs_gram else None
        self.spread_ = leverage and (leverage[0], leverage[1].to_host())
        inflation = result.error_inflation if self.spread_ else 1.0
        if fit.score_range is not None:
            self.score_range_, held_out = fit.score_range, replace(held_out, X=np.clip(held_out.X, *fit.score_range))
        rows = HeldOutRows(held_out, result.out_of_sample_inputs)
        self._calibrate(rows, data, self.intervals == "adaptive", inflation, is_weighted=not config.robust_scheme)
        self.row_weight_ = float(np.abs(get_sample_weight(held_out)).mean())

    def _compute_scores(self, X: Matrix) -> Array:
        scores = self._apply_on_device(self.expansion_, X)
        return scores if self.score_range_ is None else np.clip(scores, *self.score_range_)

    def _compute_error_growth(self, centers: Array, X: Matrix) -> Array:
        if not self.spread_:
            return super()._compute_error_growth(centers, X)
        features, factor = self.spread_
        return np.sqrt(1 + self.row_weight_ * factor.compute_leverage(features, X))[:, None]
