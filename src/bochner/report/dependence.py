"""Partial dependence: a model's mean output as one input column varies."""

from typing import Any

import numpy as np

from bochner.explanation.shapley import RowFunction
from bochner.models.classifier import Classifier
from bochner.models.explaining import bind_raw_columns
from bochner.types import Array

_GRID_LEVELS = np.linspace(0.02, 0.98, 21)
_MAX_CATEGORIES = _MAX_CLASSES = 8


def select_dependence_outputs(model: Any) -> tuple[list[str], RowFunction]:
    """The names of the curves, and the function of raw rows that gives a column for each."""
    schema = model.preprocessor_.schema
    if not isinstance(model, Classifier):
        return [f"predicted {schema.targets[0]}"], bind_raw_columns(model, lambda X: model.predict_encoded(X)[:, :1])
    class_count, has_probabilities = len(schema.classes), hasattr(model, "predict_proba")
    indices = [model.decision_rule.positive_index] if class_count == 2 else list(range(min(class_count, _MAX_CLASSES)))

    def compute_outputs(X: Array) -> Array:
        codes, probabilities = model.predict_codes_and_probabilities(X, has_probabilities)
        return codes[:, None] == indices if probabilities is None else probabilities[:, indices]

    return [f"P({schema.classes[k]})" for k in indices], bind_raw_columns(model, compute_outputs)


def compute_partial_dependence(
    function: RowFunction, background: Array, sample: Array, column_index: int, is_category: bool
) -> tuple[Array, Array]:
    """The column's quantiles or most frequent codes in `background`, and the mean outputs on `sample` at each."""
    values = background[~np.isnan(background[:, column_index]), column_index]
    if is_category:
        codes, counts = np.unique(values[values >= 0], return_counts=True)
        grid = np.sort(codes[np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]])
    else:
        grid = np.unique(np.quantile(values, _GRID_LEVELS, method="nearest")) if len(values) else values
    rows = np.tile(sample, (len(grid) + 1, 1))  # the extra copy gives an empty grid its shape
    rows[len(sample) :, column_index] = np.repeat(grid, len(sample))
    return grid, function(rows).reshape(len(grid) + 1, len(sample), -1).mean(axis=1)[1:]
