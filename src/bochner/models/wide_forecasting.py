"""The forecaster for wide tables: a column for each series, predicted recursively from the last `lags` rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bochner.data.blocks import Block
from bochner.data.schema import find_name
from bochner.errors import BochnerError, format_names, format_suggestion
from bochner.inputs.conversion import prepare_features, to_rows
from bochner.inputs.memory import get_target_names, match_targets, normalize_inputs, to_finite_floats
from bochner.inputs.series import build_lag_windows, load_in_time_order
from bochner.readers.frames import convert_labels_to_names, get_labels, is_frame
from bochner.store.dataset import Dataset, Split, get_split
from bochner.types import Array, ArrayLike, Features, is_lazy

if TYPE_CHECKING:
    from bochner.models.forecasting import Forecaster, ForecasterConfig

_IN_MEMORY_CELLS = 1 << 24
_BACKTEST_CELLS = 1 << 22


def _to_series_matrix(values: Any, name: str) -> Any:
    if is_lazy(values):
        from bochner.readers.dask_arrays import to_dask_array

        values = to_dask_array(values).astype(float)
    else:
        values = to_finite_floats(values, name)
    if values.ndim not in (1, 2):
        raise BochnerError(f"{name} must have a row for each time, and a column for each series.")
    return values[:, None] if values.ndim == 1 else values


def _select_columns(frame: Any, names: list[str]) -> Any:
    labels = get_labels(frame)
    known, indexes = convert_labels_to_names(labels), []
    for name in names:
        if (found := find_name(name, known)) is None:
            raise BochnerError(f"inputs names {name!r}, which is not a column of X. {format_suggestion(name, known)}")
        indexes.append(known.index(found))
    return frame.iloc[:, indexes] if hasattr(type(frame), "iloc") else frame.select(indexes)


def _normalize_inputs(X: Any, y: Any = None) -> tuple[Any, Any]:
    X, y, _ = normalize_inputs(X, y, is_ordered=True)
    is_text_series = hasattr(type(X), "to_frame") and getattr(X.dtype, "kind", "O") == "O"
    return X.to_frame() if is_text_series else X, y


def _require_time_order(values: Any, name: str) -> None:
    """Check the index of a pandas object, if it holds times."""
    index: Any = values.index if hasattr(type(values), "iloc") and not is_lazy(values) else None
    if hasattr(index, "day") and not index.is_monotonic_increasing:
        raise BochnerError(f"The time index of {name} is not in ascending order. Call sort_index() first.")


def _build_default_series_names(count: int) -> list[str]:
    return [f"series{j}" for j in range(count)]


def _assign_fold_keys_by_time(rows: int, block: Block) -> Block:
    return replace(block, fold_key=np.asarray(block.row) / rows)


def encode_inputs(model: "Forecaster", X: Any, name: str) -> Any:
    """A frame is matched by name and category, if the model was fitted to a frame or a store."""
    if not model.preprocessor_:
        return _to_series_matrix(X, name)
    X, schema = prepare_features(X if is_frame(X) else _to_series_matrix(X, name), model.preprocessor_, "Forecaster")
    if not is_lazy(X):
        return model.build_input_encoder(schema)(X)
    from bochner.inputs.lazy import map_rows, to_lazy_features

    return map_rows(
        to_lazy_features(X, schema),
        schema,
        model.build_input_encoder(schema),
        np.empty((0, model.preprocessor_.column_count)),
    )


def _reorder_series(model: "Forecaster", y: Any) -> Any:
    """The columns of `y`, in the order of `series_names_`."""
    series, names = _to_series_matrix(y, "y"), get_target_names(y)
    if names is None or model.series_names_ == _build_default_series_names(len(model.series_names_)):
        return series
    order = match_targets(model.series_names_, names)
    return series if order == sorted(order) else series[:, order]


@contextmanager
def _open_series(model: "Forecaster", X: Any, y: Any) -> Iterator[tuple[Any, Any]]:
    """The series and the inputs, in time order."""
    if isinstance(X, Split):
        names = X.dataset.schema.targets
        if sorted(names) != sorted(model.series_names_):
            raise BochnerError(f"The store's targets must be the model's series, {format_names(model.series_names_)}.")
        with load_in_time_order(X, model.build_input_encoder(X.dataset.schema)) as table:
            yield table[:, [names.index(name) for name in model.series_names_]], table[:, len(names) :]
        return
    if y is None:
        raise BochnerError("Give the series as y, and the exogenous inputs, or None, as X.")
    X, y = _normalize_inputs(X, y)
    _require_time_order(y, "y")
    y = _reorder_series(model, y)
    X = y[:, :0] if X is None else encode_inputs(model, X, "X")
    if len(X) != len(y):
        raise BochnerError(f"X has {len(X):,} times, but y has {len(y):,}.")
    if is_lazy(y):
        from bochner.readers.dask_graphs import require_stable_order

        require_stable_order(y, "y")
    if model.last_ and (found := (y.shape[1], X.shape[1])) != (known := tuple(a.shape[1] for a in model.last_)):
        raise BochnerError(f"There are {found} series and inputs, but the model has {known}.")
    yield y, X


def _build_lag_windows(model: "Forecaster", series: Any, inputs: Any) -> Any:
    """A row for each time; if pooled, for each time and series."""
    if model.pooled:
        series, inputs = series[..., None], np.broadcast_to(inputs[..., None, :], (*series.shape, inputs.shape[-1]))
    found = build_lag_windows(series, inputs, model.lags)
    return (found.rechunk(dict.fromkeys(range(1, found.ndim), -1)) if is_lazy(found) else found).reshape(
        -1, found.shape[-1]
    )


def _learn_column_names(
    model: "Forecaster", X: Features, y: ArrayLike | None, inputs: list[str] | None
) -> tuple[Any, Any]:
    """Name the series and fit the preprocessor. Returns X with only the exogenous inputs, and y."""
    if isinstance(X, Split):
        model.series_names_ = list(X.dataset.schema.targets)
        if inputs:
            model.fit_input_preprocessor(X.dataset.select(inputs).train)
        return X, y
    X, y = _normalize_inputs(X, y)
    model.series_names_ = get_target_names(y) or []
    if is_frame(X) and get_labels(X):
        model.fit_input_preprocessor(X := _select_columns(X, inputs) if inputs else X)
    elif inputs and X is not None:
        raise BochnerError(f"inputs={inputs} selects columns by name, but X has no column names.")
    return X, y


def _forecast_recursively(model: "Forecaster", past: Array, inputs: Array) -> Array:
    """From (lags, origins, series) and (lags + steps, origins, inputs) to (steps, origins, series)."""
    series = np.concatenate([past, np.full((len(inputs) - model.lags, *past.shape[1:]), np.nan)])
    for now in range(model.lags, len(series)):
        span = slice(now - model.lags, now + 1)
        series[now] = model.regressor_.predict(_build_lag_windows(model, series[span], inputs[span])).reshape(
            past.shape[1:]
        )
    return series[model.lags :]


def forecast_encoded(model: "Forecaster", steps: int, future: Array | None, X: Any = None, y: Any = None) -> Array:
    """`forecast`, for a `future` that `build_input_encoder` has already encoded."""
    past, earlier = model.last_
    if X is not None or y is not None:
        with _open_series(model, get_split(X, "all"), y) as history:
            past, earlier = (np.asarray(values[-model.lags :]) for values in history)
    future = np.empty((max(steps, 0), 0)) if future is None else future
    if steps < 1 or len(past) < model.lags or future.shape != (steps, earlier.shape[1]):
        raise BochnerError(
            f"A forecast needs {model.lags} times of history, and {earlier.shape[1]} inputs for each step."
        )
    return _forecast_recursively(model, past[:, None], np.concatenate([earlier, future])[:, None])[:, 0]


def fit_wide_table(model: "Forecaster", config: "ForecasterConfig", X: Features, y: ArrayLike | None) -> None:
    regressor, (X, y) = (config.build_regressor(), _learn_column_names(model, get_split(X, "train"), y, config.inputs))
    with _open_series(model, X, y) as (series, inputs):
        if len(series) < model.lags + 2:
            raise BochnerError(f"{model.lags} lags need at least {model.lags + 2} times, but there are {len(series)}.")
        if series.size * model.lags + inputs.size * model.lags <= _IN_MEMORY_CELLS:
            series, inputs = np.asarray(series), np.asarray(inputs)
        later = series[model.lags :].reshape(-1, 1) if model.pooled else series[model.lags :]
        rows, _ = to_rows(regressor.input_spec, _build_lag_windows(model, series, inputs), later)
        rows = rows.map_blocks(partial(_assign_fold_keys_by_time, len(rows)))
        model.regressor_ = regressor.fit(replace(rows, split_strategy="order"))
        model.last_ = np.asarray(series[-model.lags :]), np.asarray(inputs[-model.lags :])
    model.series_names_ = model.series_names_ or _build_default_series_names(series.shape[1])
    model.n_features_in_ = model.n_features_in_ if model.preprocessor_ else inputs.shape[1]


def forecast_wide_table(model: "Forecaster", steps: int | None, future: Any, X: Features, y: ArrayLike | None) -> Array:
    if future is not None:
        _require_time_order(future := _normalize_inputs(future)[0], "future")
        future = np.asarray(encode_inputs(model, future, "future"))
    default_steps = model.horizon if future is None else len(future)
    return forecast_encoded(model, default_steps if steps is None else steps, future, X, y)


def evaluate_wide_table(model: "Forecaster", X: Features, y: ArrayLike | None, start: Any) -> dict[str, Any]:
    X, start = (X.all, len(X.train)) if isinstance(X, Dataset) else (X, start or 0)
    with _open_series(model, X, y) as (series, inputs):
        start, span = max(start, model.lags), model.lags + model.horizon
        if (origins := len(series) - start - model.horizon + 1) < 1:
            raise BochnerError(f"Evaluating {model.horizon} steps ahead needs more rows. Lower horizon.")
        squares, step = (
            np.zeros((2, model.horizon)),
            max(1, _BACKTEST_CELLS // (span * (series.shape[1] + inputs.shape[1]))),
        )
        for first in range(start - model.lags, start - model.lags + origins, step):
            times = slice(first, min(first + step, start - model.lags + origins) + span - 1)
            true, known = (
                np.lib.stride_tricks.sliding_window_view(np.asarray(a[times]), span, 0).transpose(2, 0, 1)
                for a in (series, inputs)
            )
            for total, guess in zip(
                squares, [_forecast_recursively(model, true[: model.lags], known), true[model.lags - 1]], strict=True
            ):
                total += np.square(true[model.lags :] - guess).sum(axis=(1, 2))
    model_rmse, persistence = np.sqrt(squares / (origins * series.shape[1]))
    by_step = {"rmse_by_step": model_rmse.tolist(), "persistence_by_step": persistence.tolist()}
    return {
        "rows": origins,
        "rmse": float(np.sqrt(np.mean(model_rmse**2))),
        "persistence_rmse": float(np.sqrt(np.mean(persistence**2))),
    } | by_step
