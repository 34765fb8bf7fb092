"""What the classifiers share: labels and class weights in; labels, scores and probabilities out."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import ClassifierMixin

from bochner.data.blocks import Block
from bochner.data.collection import BlockCollection
from bochner.data.config import ClassifierConfig, ModelConfig, find_class_index, find_positive_index
from bochner.data.options import Task
from bochner.data.schema import Schema
from bochner.docstrings import document
from bochner.errors import BochnerError
from bochner.inputs.conversion import InputSpec
from bochner.inputs.mapping import BatchFunction
from bochner.inputs.memory import normalize_inputs
from bochner.inputs.training import map_class_codes
from bochner.models import explaining, exporting
from bochner.models.base import (
    FITTED_ESTIMATOR,
    MAX_SCORING_ROWS,
    VALIDATION_ARGUMENTS,
    ConditionalMethod,
    Estimator,
    needs_streaming,
)
from bochner.preprocessing.training_data import (
    HeldOutRows,
    TrainingData,
    get_sample_weight,
    get_targets,
    remove_class_weights,
)
from bochner.stats.metrics import ClassificationAccumulator
from bochner.stats.scoring import score_classification
from bochner.stats.thresholds import DecisionRule, select_threshold
from bochner.types import Array, ArrayLike, Features, Matrix, Result

_MAX_VALIDATION_SCORES = 40_000
BlockPredictor = Callable[[Block], tuple[Array, Array, Array | None, Array]]  # classes, scores, probabilities, weights


class Classifier[Config: ModelConfig](ClassifierMixin, Estimator[Config]):
    """A subclass implements `_fit`, `_compute_scores` and `_flops_per_row`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    threshold_ : float or None
        The probability of the positive class from which it is predicted, if `threshold` is set.
    validation_metrics_ : dict or None
        The metrics of `evaluate` on the held-out rows of the fit.
    """

    task: ClassVar[Task | None] = "classification"
    classes_: Array
    expansion_: Any
    pos_label: Any = None  # in a model without these two parameters
    threshold: float | str | None = None
    selected_rule_: DecisionRule | None = None

    explain_predictions = explaining.explain_predictions
    compute_feature_importance = explaining.compute_feature_importance
    export_onnx = exporting.export_onnx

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
    @document(FITTED_ESTIMATOR, classes="array-like, default=None: All labels, if the first call's rows lack some.")
    def partial_fit(
        self,
        X: Features,
        y: ArrayLike | None = None,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn from more rows. The first call fixes the scaling and the classes."""
        with self._begin_fit(keeps_state=True) as config:
            if isinstance(config, ClassifierConfig) and config.class_weight == "balanced":
                raise BochnerError(
                    "class_weight='balanced' needs all the rows at once. Give partial_fit a dict of weights."
                )
            self._update_supervised(config, X, y, sample_weight, classes)
        return self

    @property
    def input_spec(self) -> InputSpec:
        return replace(super().input_spec, labels=self.classes_ if self.__sklearn_is_fitted__() else None)

    def _store_input_spec(self, spec: InputSpec, rows: BlockCollection) -> None:
        super()._store_input_spec(spec, rows)
        self.classes_ = np.asarray(spec.labels)
        self.check_decision_parameters()

    def check_decision_parameters(self) -> int:
        """Returns the index of the positive class."""
        classes = self.preprocessor_.schema.classes
        if self.threshold is not None and (len(classes) != 2 or self._get_probability_obstacle()):
            raise BochnerError(f"`threshold={self.threshold!r}` takes a model of two classes that gives probabilities.")
        if not (self.threshold is None or isinstance(self.threshold, str) or 0 <= self.threshold <= 1):
            raise BochnerError(f"`threshold={self.threshold}` is not a probability.")
        return find_positive_index(self.pos_label, classes)

    @property
    def decision_rule(self) -> DecisionRule:
        """It follows `pos_label` and a numeric `threshold` without a new fit."""
        index, selected = self.check_decision_parameters(), self.selected_rule_
        if not isinstance(self.threshold, str):
            return DecisionRule(index, self.threshold)
        if selected is None or selected.positive_index != index:
            raise BochnerError(f"threshold={self.threshold!r} is selected by fit, for one pos_label. Call fit again.")
        return selected

    @property
    def threshold_(self) -> float | None:
        if not self.__sklearn_is_fitted__():
            raise AttributeError("threshold_ exists once the model is fitted.")
        return self.decision_rule.threshold

    def _calibrate(self, held_out: HeldOutRows | None, data: TrainingData) -> None:
        """Select the threshold and record the validation metrics. `held_out` has class codes, and scores by class."""
        if held_out is None:
            if isinstance(self.threshold, str) and self.selected_rule_ is None:
                raise BochnerError(
                    f"threshold={self.threshold!r} needs validation rows: set validation_fraction, or X_val."
                )
            return
        scores, y = held_out.predictions.X, get_targets(held_out.predictions)
        weight = remove_class_weights(get_sample_weight(held_out.predictions), y, data.class_weights)
        probabilities = None if self._get_probability_obstacle() else self._compute_probabilities(scores)
        if isinstance(self.threshold, str):
            index = self.check_decision_parameters()
            assert probabilities is not None
            self.selected_rule_ = DecisionRule(
                index, select_threshold(self.threshold, probabilities[:, index], y == index, weight)
            )
        rows = slice(max(100, _MAX_VALIDATION_SCORES // scores.shape[1]))
        outcomes = (None if array is None else array[rows] for array in (y, scores, probabilities, weight))
        self._store_validation_metrics(self.bind_accumulator()(*outcomes))

    def bind_accumulator(self) -> Callable[..., ClassificationAccumulator]:
        return partial(
            ClassificationAccumulator.from_predictions, self.preprocessor_.schema.classes, self.decision_rule
        )

    def get_class_codes(self, schema: Schema) -> Array:
        """For each class of `schema`, its index in `classes_`."""
        return map_class_codes(schema, self.preprocessor_.schema)

    def _compute_scores(self, X: Matrix) -> Array:
        """A column for each class, from encoded rows."""
        raise NotImplementedError

    def _get_probability_obstacle(self) -> str | None:
        """None in a model whose scores `_compute_probabilities` can convert."""
        return f"{type(self).__name__} gives scores, but no probabilities."

    def _compute_probabilities(self, scores: Array) -> Array:
        return softmax(scores.astype(np.float64), axis=1)

    def predict_codes_and_probabilities(self, X: Matrix, probabilities: bool = True) -> tuple[Array, Array | None]:
        """For encoded rows: indices in `classes_`, and the probabilities if they are requested."""
        scores = self._compute_scores(X)
        rule = self.decision_rule
        values = self._compute_probabilities(scores) if probabilities or rule.threshold is not None else None
        return rule.predict_codes(scores, values), values if probabilities else None

    def _compute_decision_values(self, X: Matrix) -> Array:
        scores = self._compute_scores(X)
        return (scores[:, 1] - scores[:, 0]) / 2 if scores.shape[1] == 2 else scores

    @document(
        "array of shape (rows, n_classes) or (rows,): With two classes, one score that is positive for the second."
    )
    def decision_function(self, X: Features) -> Result:
        """Compute a score for each class."""
        return self._map(X, self._compute_decision_values)

    @document("array of shape (rows,): Labels from `classes_`; a Dask array unless X is in memory.")
    def predict(self, X: Features) -> Result:
        """Predict the class of each row."""
        return self._map(X, lambda rows: self.classes_[self.predict_codes_and_probabilities(rows, False)[0]])

    @partial(ConditionalMethod, "_get_probability_obstacle")
    @document("array of shape (rows, n_classes): A column for each of `classes_`.")
    def predict_proba(self, X: Features) -> Result:
        """Predict the probability of each class."""
        return self._map(X, lambda rows: self._compute_probabilities(self._compute_scores(rows)))

    @document("float: The weighted fraction of correct predictions.")
    def score(self, X: Features, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy."""
        if needs_streaming(X, y, sample_weight):
            return float(self.evaluate(X, y, sample_weight)["accuracy"])
        return float(super().score(*normalize_inputs(X, y, sample_weight)))

    @document(
        "dict: `rows`, `accuracy`, `auc`, `log_loss`, `average_precision`, `precision`, `recall`, `f1`, "
        "`per_class` and `confusion_matrix`.",
        signal_efficiency="float, default=None: With two classes, adds the `background_rejection` at the threshold "
        "that keeps this fraction of the positive class.",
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

    def build_block_predictor(self, schema: Schema) -> BlockPredictor:
        """The function from a block of `schema` to its true classes, scores, probabilities and weights."""
        score, codes = self.bind_schema(schema, self._compute_scores), self.get_class_codes(schema)

        def predict_block(block: Block) -> tuple[Array, Array, Array | None, Array]:
            scores = score(block.X)
            probabilities = None if self._get_probability_obstacle() else self._compute_probabilities(scores)
            return codes[get_targets(block)], scores, probabilities, get_sample_weight(block)

        return predict_block

    def build_block_accumulator(self, schema: Schema) -> Callable[[Block], ClassificationAccumulator]:
        predict_block, accumulate = self.build_block_predictor(schema), self.bind_accumulator()
        return lambda block: accumulate(*predict_block(block))

    def compute_scoring(self, name: str, rows: BlockCollection) -> float:
        """The scikit-learn scorer `name`, on a bounded sample of `rows`."""
        outcomes = self.build_block_predictor(rows.schema)(rows.sample(MAX_SCORING_ROWS, 0))
        return score_classification(name, self.decision_rule, *outcomes)

    def select_explained_output(self, label: Any) -> tuple[BatchFunction, int | None]:
        """The function of encoded rows that is explained, and its column. None stands for each row's highest."""
        classes = self.preprocessor_.schema.classes
        index = None if label is None else find_class_index("output", label, classes)
        if len(classes) > 2:
            return self._compute_scores, index
        return lambda X: self._compute_decision_values(X)[:, None] * (-1 if index == 0 else 1), 0

    @property
    def score_model(self) -> Any:
        """The fitted function from encoded rows to scores."""
        return self.expansion_

    def add_onnx_outputs(self, scores: Any) -> None:
        from bochner.export import outputs

        is_shared = self.score_model(np.zeros((1, self.preprocessor_.column_count), self.dtype_)).shape[1] == 1
        scores, probabilities = outputs.to_class_scores(scores) if is_shared else scores, None
        if not self._get_probability_obstacle():
            probabilities = outputs.add_probabilities(scores, len(self.classes_), vars(self).get("link_"))
        outputs.add_labels(scores, probabilities, self.decision_rule, self.classes_)

    def describe(self) -> dict[str, Any]:
        about = super().describe() | self._describe_targets()
        about |= {} if self.threshold is None else {"threshold": self.threshold_}
        return about | {"classes": [c if isinstance(c, int | float) else str(c) for c in self.classes_.tolist()]}
