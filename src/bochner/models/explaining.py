"""The explanation methods that classifiers and regressors share."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from bochner.docstrings import document
from bochner.errors import BochnerError
from bochner.explanation.background import MAX_BACKGROUND_ROWS, MAX_EXPLAINED_COLUMNS, summarize_rows
from bochner.explanation.raw_columns import RawColumns
from bochner.explanation.shapley import REFERENCE_COUNT, RowFunction, ShapleyExplainer
from bochner.inputs.mapping import BatchFunction, apply_on_threads, map_features
from bochner.readers.frames import is_frame, is_pandas_like
from bochner.store.dataset import Split, get_split
from bochner.types import Array, Features, Result, is_lazy

_ARGUMENTS = {
    "output": "label or str, default=None: The class or target to explain. By default each row's predicted class; "
    "with two classes, the score of `decision_function`.",
    "background": "array, frame or Split, default=None: The rows that attributions are relative to. By default a "
    "summary of the training rows.",
}
_MAX_IMPORTANCE_ROWS, _MAX_GIVEN_BACKGROUND_ROWS = 2000, 4096


def _compute_outputs(function: BatchFunction, X: Array) -> Array:
    return np.asarray(function(X), np.float64)


def bind_raw_columns(model: Any, function: BatchFunction) -> RowFunction:
    """`function` of encoded rows, as a function of rows with one number for each input column."""
    return partial(_compute_outputs, model.bind_schema(model.preprocessor_.schema, function))


def map_raw_columns(model: Any, X: Features, function: BatchFunction, flops_per_row: float = 0) -> Result:
    check_is_fitted(model)
    columns: Any = RawColumns(model.preprocessor_)
    return map_features(
        X, function, columns, np.float64, flops_per_row, type(model).__name__, model.categorical_features
    )


def sample_raw_columns(model: Any, X: Features, count: int) -> Array:
    """Up to `count` random rows of X. A store is read no further than they need."""
    if isinstance(X, Split):
        return RawColumns(model.preprocessor_).sample_rows(X.rows, count)
    rows = map_raw_columns(model, X, np.asarray)
    return np.asarray(rows[np.sort(np.random.default_rng(0).choice(len(rows), min(count, len(rows)), replace=False))])


def build_explainer(model: Any, output: Any = None, rows: Features | None = None) -> BatchFunction:
    """The function from raw rows to their attributions and baseline. `rows` replace the model's background."""
    check_is_fitted(model)
    if (column_count := len(model.preprocessor_.schema.features)) > MAX_EXPLAINED_COLUMNS:
        raise BochnerError(f"Explanations take at most {MAX_EXPLAINED_COLUMNS:,} columns, not {column_count:,}.")
    background = (
        model.background_
        if rows is None
        else sample_raw_columns(model, get_split(rows, "train"), _MAX_GIVEN_BACKGROUND_ROWS)
    )
    if background is None:
        raise BochnerError("This model has no summary of its training rows. Pass some as `background=...`.")
    function, output_index = model.select_explained_output(output)
    if len(background) > MAX_BACKGROUND_ROWS:
        background = summarize_rows(np.random.default_rng(0).permutation(background), MAX_BACKGROUND_ROWS)
    explainer = ShapleyExplainer.from_background(bind_raw_columns(model, function), background)
    return partial(explainer.explain, output_index=output_index)


def get_attribution_names(model: Any) -> list[str]:
    return [
        *(f"{name} (input)" if name == "baseline" else name for name in model.preprocessor_.schema.names),
        "baseline",
    ]


def count_explanation_flops(model: Any) -> float:
    return float(2 * REFERENCE_COUNT * len(model.preprocessor_.schema.features) * model._flops_per_row)


def average_attributions(model: Any, explain: BatchFunction, rows: Array) -> Array:
    """The mean absolute attribution of each input column, over raw `rows`."""
    return np.abs(apply_on_threads(explain, rows, count_explanation_flops(model))[:, :-1]).mean(axis=0)


@document(
    "frame: A column for each input column, and `baseline`. A row sums to the prediction, or for classes and log "
    "links to the raw score. It is a Dask frame unless X is in memory.",
    **_ARGUMENTS,
)
def explain_predictions(self: Any, X: Features, *, output: Any = None, background: Features | None = None) -> Any:
    """Attribute each row's output to the input columns, by approximate Shapley values."""
    import narwhals as nw
    import pandas as pd

    with self.use_execution_context():
        values = map_raw_columns(self, X, build_explainer(self, output, background), count_explanation_flops(self))
    names = get_attribution_names(self)
    if is_lazy(values):
        import dask.dataframe as dd

        return dd.from_dask_array(values, names, X.index if is_frame(X) else None)
    if is_frame(X) and not is_pandas_like(X):
        return nw.from_numpy(values, names, backend=nw.from_native(X).implementation).to_native()
    return pd.DataFrame(values, X.index if is_frame(X) else None, names)


@document("pandas.Series: The mean absolute attribution of each input column, the largest first.", **_ARGUMENTS)
def compute_feature_importance(
    self: Any, X: Features, *, output: Any = None, background: Features | None = None
) -> Any:
    """Compute each input column's importance on up to 2,000 random rows. Of a whole store, it takes test rows."""
    import pandas as pd

    with self.use_execution_context():
        explain = build_explainer(self, output, background)
        sample = sample_raw_columns(self, get_split(X, "test"), _MAX_IMPORTANCE_ROWS)
        importance = average_attributions(self, explain, sample)
    return pd.Series(importance, self.preprocessor_.schema.names, name="importance").sort_values(ascending=False)
