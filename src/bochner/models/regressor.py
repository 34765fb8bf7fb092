"""What the regressors share: standardized targets in; values and their errors out."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from bochner.data.blocks import Block
from bochner.data.collection import BlockCollection
from bochner.data.config import ModelConfig
from bochner.data.options import Task
from bochner.data.schema import Schema, find_name
from bochner.docstrings import document
from bochner.errors import BochnerError, format_names
from bochner.inputs.conversion import InputSpec
from bochner.inputs.mapping import BatchFunction
from bochner.inputs.memory import get_target_names, match_targets, normalize_inputs
from bochner.models import explaining, exporting
from bochner.models.base import (
    FITTED_ESTIMATOR,
    MAX_SCORING_ROWS,
    VALIDATION_ARGUMENTS,
    ConditionalMethod,
    Estimator,
    needs_streaming,
)
from bochner.preprocessing.target_scale import TargetScale
from bochner.preprocessing.training_data import HeldOutRows, TrainingData, get_sample_weight, get_targets
from bochner.readers.frames import is_frame
from bochner.solvers.lssvm.calibration import ErrorQuantiles
from bochner.stats.error_scale import ErrorScale
from bochner.stats.regression_metrics import RegressionAccumulator
from bochner.stats.scoring import score_regression
from bochner.types import Array, ArrayLike, Features, Matrix, Result


class Regressor[Config: ModelConfig](RegressorMixin, Estimator[Config]):
    """A subclass implements `_fit`, `_compute_scores` and `_flops_per_row`.

    Attributes
    ----------
    n_outputs_ : int
        The number of targets.
    validation_metrics_ : dict or None
        The metrics of `evaluate` on the held-out rows of the fit.
    """

    task: ClassVar[Task | None] = "regression"
    target_scale_: TargetScale
    error_quantiles_: ErrorQuantiles | None = None
    error_scales_: tuple[ErrorScale, ...] | None = None  # one for each target

    explain_predictions = explaining.explain_predictions
    compute_feature_importance = explaining.compute_feature_importance
    export_onnx = exporting.export_onnx

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @document(FITTED_ESTIMATOR, **VALIDATION_ARGUMENTS)
    def fit(
        self,
        X: Features,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: Features | None = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
    ) -> Self:
        """Fit the model. Of a whole store, it takes the training rows."""
        self._fit_supervised((X, y, sample_weight), (X_val, y_val, sample_weight_val))
        return self

    @partial(ConditionalMethod, "_get_partial_fit_obstacle")
    @document(FITTED_ESTIMATOR)
    def partial_fit(self, X: Features, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Learn from more rows. The first call fixes the scaling."""
        with self._begin_fit(keeps_state=True) as config:
            self._update_supervised(config, X, y, sample_weight)
        return self

    @property
    def input_spec(self) -> InputSpec:
        return replace(super().input_spec, target_scale=self.target_scale_ if self.__sklearn_is_fitted__() else None)

    def _store_input_spec(self, spec: InputSpec, rows: BlockCollection) -> None:
        super()._store_input_spec(spec, rows)
        assert spec.target_scale is not None
        self.target_scale_, self.flat_target_ = spec.target_scale, spec.is_target_flat
        self.n_outputs_ = len(rows.schema.targets)

    def _compute_scores(self, X: Matrix) -> Array:
        """A column for each standardized target, from encoded rows."""
        raise NotImplementedError

    def compute_standard_scores(self, X: Matrix) -> Array:
        """For encoded rows: the scores from which `target_scale_` derives predictions and quantiles."""
        return self._compute_scores(X)

    def predict_encoded(self, X: Matrix) -> Array:
        """For encoded rows: a column of predictions for each target."""
        return self.target_scale_.to_predictions(self._compute_scores(X))

    def _calibrate(
        self,
        held_out: HeldOutRows,
        data: TrainingData,
        is_adaptive: bool = True,
        inflation: Any = 1.0,
        is_weighted: bool = True,
    ) -> None:
        """Record the sizes of the errors for intervals, and the validation metrics. Targets are standardized."""
        block, scale = held_out.predictions, self.target_scale_
        y, weight, centers = get_targets(block), get_sample_weight(block), scale.to_standard_predictions(block.X)
        growth = np.reshape(inflation, (-1, 1))
        if is_adaptive:
            row_weights = np.abs(weight) if is_weighted else np.ones(len(y))
            pairs = zip(centers.T, (y - centers).T, strict=True)
            fold_keys = None if data.rows.is_exchangeable else block.fold_key
            fits = [ErrorScale.fit(own, held_out.inputs, errors, row_weights, fold_keys) for own, errors in pairs]
            self.error_scales_, growth = tuple(fit[0] for fit in fits), np.column_stack([fit[1] for fit in fits])
        self.error_quantiles_ = ErrorQuantiles.fit(replace(block, X=centers), growth, is_weighted)
        self._store_validation_metrics(self._accumulate_scores(scale.unscale(y), block.X, weight))

    def _compute_error_growth(self, centers: Array, X: Matrix) -> Array:
        """How many times the calibrated error size each row's interval reaches."""
        if self.error_scales_ is None:
            return np.ones_like(centers)
        return np.column_stack([scale(own, X) for scale, own in zip(self.error_scales_, centers.T, strict=True)])

    def compute_intervals(self, coverage: float, X: Matrix, scores: Array | None = None) -> tuple[Array, Array, Array]:
        """For encoded rows: the predictions and the lower and upper ends, each with a column for each target."""
        if not 0 < coverage < 1:
            raise BochnerError(f"coverage must lie between 0 and 1, as in 0.9; it is {coverage}.")
        if self.error_quantiles_ is None:
            raise BochnerError(
                "Intervals need held-out rows, and this fit had none. Set validation_fraction, and refit."
            )
        scale = self.target_scale_
        centers = scale.to_standard_predictions(self._compute_scores(X) if scores is None else scores)
        half_widths = self._compute_error_growth(centers, X) * self.error_quantiles_(coverage)
        lower = np.maximum(centers - half_widths, 0 if scale.power else -np.inf)
        return scale.unscale(centers), scale.unscale(lower), scale.unscale(centers + half_widths)

    @document(
        "tuple of two arrays: The lower and the upper ends, each shaped like the result of `predict`.",
        coverage="float, default=0.9: The fraction of new targets that the intervals should hold.",
    )
    def predict_interval(self, X: Features, coverage: float = 0.9) -> tuple[Result, Result]:
        """Predict a conformal interval for each target."""
        both, count = self._map(X, lambda rows: np.hstack(self.compute_intervals(coverage, rows)[1:])), self.n_outputs_
        return (both[:, 0], both[:, 1]) if self.flat_target_ else (both[:, :count], both[:, count:])

    def _get_quantile_obstacle(self) -> str | None:
        return (
            None
            if getattr(self, "loss", None) == "quantile"
            else "Only a network with loss='quantile' predicts quantiles."
        )

    def compute_quantiles(self, X: Matrix) -> Array:
        """For encoded rows."""
        return self.target_scale_.to_quantiles(self._compute_scores(X))

    @partial(ConditionalMethod, "_get_quantile_obstacle")
    @document("array of shape (rows, quantiles): They increase along each row.")
    def predict_quantiles(self, X: Features) -> Result:
        """Predict each of `quantiles`, with loss='quantile'."""
        return self._map(X, self.compute_quantiles)

    @document("array of shape (rows,) or (rows, n_outputs_): A Dask array unless X is in memory.")
    def predict(self, X: Features) -> Result:
        """Predict the targets of each row."""
        return self._map(X, lambda rows: self.predict_encoded(rows)[:, 0 if self.flat_target_ else slice(None)])

    @document("float: The mean over the targets.")
    def score(self, X: Features, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> float:
        """Compute the coefficient of determination, R²."""
        if needs_streaming(X, y, sample_weight):
            return float(self.evaluate(X, y, sample_weight)["r2"])
        check_is_fitted(self)
        X, targets, sample_weight = normalize_inputs(X, y, sample_weight)
        if is_frame(targets) and (names := get_target_names(targets)):
            targets = targets.iloc[:, match_targets(self.preprocessor_.schema.targets, names)]
        return float(super().score(X, targets, sample_weight))

    @document(
        "dict: `rows`, `rmse`, `mae`, `r2`, and the deviance or pinball loss that was trained.",
        signal_efficiency="None: For classifiers only.",
    )
    def evaluate(
        self,
        X: Features,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        signal_efficiency: float | None = None,
    ) -> dict[str, Any]:
        """Compute metrics, streaming over blocks. Of a whole store, it takes the test rows."""
        return dict(self._accumulate_checked_rows(X, y, sample_weight).compute_metrics(signal_efficiency))

    def _accumulate_scores(self, y: Array, scores: Array, weight: Array) -> RegressionAccumulator:
        scale = self.target_scale_
        predictions = scale.to_predictions(scores)
        accumulator = RegressionAccumulator.from_predictions(
            y, predictions, weight, scale.scale if scale.power else scale.center
        )
        if scale.quantiles:
            return accumulator.add_pinball_losses(y, scale.to_quantiles(scores), weight, scale.quantiles)
        return accumulator.add_deviance(y, predictions, weight, scale.power) if scale.power else accumulator

    def build_block_accumulator(self, schema: Schema) -> Callable[[Block], RegressionAccumulator]:
        score, order = self.bind_schema(schema, self._compute_scores), self.get_target_order(schema)
        return lambda block: self._accumulate_scores(
            get_targets(block)[:, order], score(block.X), get_sample_weight(block)
        )

    def compute_scoring(self, name: str, rows: BlockCollection) -> float:
        """The scikit-learn scorer `name`, on a bounded sample of `rows`."""
        block, predict = rows.sample(MAX_SCORING_ROWS, 0), self.bind_schema(rows.schema, self.predict_encoded)
        y = get_targets(block)[:, self.get_target_order(rows.schema)]
        return score_regression(name, y, predict(block.X), get_sample_weight(block))

    def select_explained_output(self, target: Any) -> tuple[BatchFunction, int]:
        """The function of encoded rows that is explained, and its column."""
        names = self.preprocessor_.schema.targets
        if (name := names[0] if target is None and len(names) == 1 else find_name(str(target), names)) is None:
            raise BochnerError(f"Pass one of the targets {format_names(names)} as `output=...`.")
        is_logarithmic = self.target_scale_.power is not None
        return (lambda X: np.log(self.predict_encoded(X))) if is_logarithmic else self.predict_encoded, names.index(
            name
        )

    def add_onnx_outputs(self, scores: Any) -> None:
        from bochner.export.outputs import add_predicted_values

        bounds = vars(self).get("score_range_")
        add_predicted_values(scores if bounds is None else scores.clip(*bounds), self.target_scale_, self.flat_target_)

    def describe(self) -> dict[str, Any]:
        return super().describe() | self._describe_targets()
