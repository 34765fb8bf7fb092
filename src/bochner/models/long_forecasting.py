"""What a `Forecaster` does when `time` is set: its fit, forecasts and backtests on a long table."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bochner.data.blocks import Block
from bochner.data.folds import get_fold_keys
from bochner.engine.progress import track_progress
from bochner.errors import BochnerError
from bochner.inputs.conversion import to_rows
from bochner.models.wide_forecasting import encode_inputs
from bochner.store.dataset import Split, get_split
from bochner.timeseries import backtest, tables
from bochner.timeseries.direct import Autoregression, build_layout
from bochner.timeseries.frequency import Frequency, to_seconds
from bochner.timeseries.panel import LongTable, Panel
from bochner.types import Array

if TYPE_CHECKING:
    from bochner.models.forecasting import Forecaster, ForecasterConfig

_OUTPUT_COLUMNS = {"origin", "step", "actual", "prediction", "lower", "upper", "seasonal_naive", "mase_scale"}


def _read_frame(model: "Forecaster", frame: pd.DataFrame, y: Any, name: str) -> LongTable:
    inputs = np.empty((len(frame), 0))
    if model.preprocessor_:
        columns = [tables.find_column("inputs", own, frame.columns) for own in model.preprocessor_.schema.names]
        inputs = np.asarray(encode_inputs(model, frame[columns], name))
    return tables.read_frame(frame, str(model.time), model.series_id, y, inputs)


def _read_table(model: "Forecaster", X: Any, y: Any) -> LongTable:
    """Without `y`, the target is the frame's column of the fitted name."""
    if isinstance(X, Split):
        if list(X.dataset.schema.targets) != model.series_names_:
            raise BochnerError(f"The store's target must be the model's, {model.series_names_[0]!r}.")
        return tables.read_store(X, str(model.time), model.series_id, model.build_input_encoder(X.dataset.schema))
    frame = tables.to_pandas_frame(X, "X")
    if y is None or isinstance(y, str):
        y = frame[tables.find_column("y", y or model.series_names_[0], frame.columns)]
    return _read_frame(model, frame, y, "X")


def load_panel(model: "Forecaster", X: Any, y: Any) -> Panel:
    frequency = model.autoregression_.layout.frequency
    table = _read_table(model, get_split(X, "all"), y)
    frequency.check_time_type(table.is_date)
    return Panel.from_table(table, frequency, model.fill_value)


def _fit_panel(config: "ForecasterConfig", panel: Panel, frequency: Frequency) -> tuple[Autoregression, Any]:
    layout = build_layout(panel, frequency, config.lags, config.seasons, config.power)
    autoregression, residuals = Autoregression.fit(panel, layout, config.horizon, config.max_windows, config.seed)
    regressor = config.build_regressor()
    rows, _ = to_rows(regressor.input_spec, residuals.X, residuals.y)
    rows = rows.map_blocks(partial(_assign_fold_keys, get_fold_keys(residuals)))
    regressor.fit(replace(rows, split_strategy="order"))
    return autoregression.with_median_correction(regressor, residuals), regressor


def _assign_fold_keys(fold_keys: Array, block: Block) -> Block:
    return replace(block, fold_key=fold_keys[block.row])


def fit_long_table(model: "Forecaster", config: "ForecasterConfig", X: Any, y: Any) -> None:
    if reserved := _OUTPUT_COLUMNS & {config.time, config.series_id}:
        raise BochnerError(f"A forecast has its own column {reserved.pop()!r}. Rename that column of the table.")
    if isinstance(X := get_split(X, "train"), Split):
        if X.dataset.manifest.split_strategy != "order" and len(X) < len(X.dataset.all):
            raise BochnerError(f"The store's test rows are not the latest. Ingest with `time={config.time!r}`.")
        model.series_names_ = list(X.dataset.schema.targets)
        input_rows: Any = config.inputs and X.dataset.select(config.inputs).train
    else:
        X = tables.to_pandas_frame(X, "X")
        if y is None:
            raise BochnerError("Give y: the name of the target column, or its values.")
        name = tables.find_column("y", y, X.columns) if isinstance(y, str) else getattr(y, "name", None)
        model.series_names_ = [str(name or "y")]
        input_rows = config.inputs and X[[tables.find_column("inputs", own, X.columns) for own in config.inputs]]
        if config.inputs and name in input_rows.columns:
            raise BochnerError(f"inputs names the target {name!r}, whose future is unknown.")
    if config.inputs:
        model.fit_input_preprocessor(input_rows)
    table = _read_table(model, X, y)
    frequency = Frequency.detect(table.times, table.series_codes, table.is_date, table.timezone, config.frequency)
    panel = Panel.from_table(table, frequency, config.fill_value)
    model.autoregression_, model.regressor_ = _fit_panel(config, panel, frequency)
    model.last_, model.n_features_in_ = None, model.n_features_in_ if config.inputs else 0


def _build_frame(model: "Forecaster", panel: Panel, origins: Array, steps: Array, **columns: Any) -> pd.DataFrame:
    times = model.autoregression_.layout.frequency.to_times(panel.steps[origins + steps])
    ids = {model.series_id: pd.Index(panel.labels)[panel.series_codes[origins]]} if model.series_id else {}
    return pd.DataFrame(ids | {model.time: times, "step": steps} | columns)


def read_future(model: "Forecaster", future: Any) -> LongTable:
    return _read_frame(model, tables.to_pandas_frame(future, "future"), None, "future")


def forecast_panel(
    model: "Forecaster", history: Panel, step_count: int | None, future: LongTable | None, coverage: float | None
) -> pd.DataFrame:
    autoregression, frequency = model.autoregression_, model.autoregression_.layout.frequency
    if future is None and model.preprocessor_:
        raise BochnerError("The model has inputs, so it needs `future`: their values at the times to forecast.")
    if future is not None:
        frequency.check_time_type(future.is_date)
        history = history.select_series(future.labels)
        step_count = history.count_future_steps(future, frequency) if step_count is None else step_count
    if not 0 < (step_count := autoregression.horizon if step_count is None else step_count) <= autoregression.horizon:
        raise BochnerError(
            f"The model was fitted with horizon={autoregression.horizon}, so it cannot forecast {step_count} steps. "
            "Set `steps`, or fit with a larger horizon."
        )
    panel = history.select_last(autoregression.layout.history_steps).append_future(step_count, future, frequency)
    origins = np.repeat(panel.offsets[1:] - step_count - 1, step_count)
    steps = np.tile(np.arange(1, step_count + 1), len(panel.labels))
    columns = autoregression.predict(model.regressor_, panel, origins, steps, coverage)
    return _build_frame(model, panel, origins, steps, **columns)


def _find_start_step(frequency: Frequency, start: Any) -> int:
    """The first step at or after the time `start`. A timestamp without a zone is in that of the training times."""
    try:
        if frequency.unit == "number":
            time = np.array([float(start)])
        else:
            stamp = pd.Timestamp(str(start))
            time = to_seconds([stamp if stamp.tz else stamp.tz_localize(frequency.timezone)])
        return int(np.ceil(frequency.to_fractional_steps(time)[0] - 1e-6))
    except (ValueError, TypeError) as error:
        raise BochnerError(f"start={start!r} is not a time like those of the time column.") from error


def backtest_panel(
    model: "Forecaster", panel: Panel, start: Any, stride: int | None, refits: int, coverage: float | None
) -> pd.DataFrame:
    autoregression, regressor, layout = model.autoregression_, model.regressor_, model.autoregression_.layout
    training_stop = int(autoregression.history.stop_steps.max())
    start_step = training_stop if start is None else _find_start_step(layout.frequency, start)
    if refits < 0 or (stride is not None and stride < 1):
        raise BochnerError(f"refits={refits} must be 0 or more, and stride={stride} must be 1 or more.")
    if start_step < training_stop and not refits:
        raise BochnerError(f"start={start!r} lies within the training rows. Give a later time, or set `refits`.")
    stride = stride or backtest.select_stride(panel, start_step, autoregression.horizon, layout.seasons)
    origins, steps = backtest.list_backtest_windows(panel, start_step, autoregression.horizon, stride)
    first_steps = panel.steps[origins] + 1
    periods = (first_steps - start_step) * max(refits, 1) // (first_steps.max() + 1 - start_step)
    columns: dict[str, Array] = {}
    with track_progress("Backtesting", len(origins)) as advance:
        for rows in (periods == period for period in np.unique(periods)):
            if refits:
                earlier = panel.select_steps(panel.first_steps, np.minimum(panel.stop_steps, first_steps[rows].min()))
                autoregression, regressor = _fit_panel(model.validate_config(), earlier, layout.frequency)
            for name, values in autoregression.predict(regressor, panel, origins[rows], steps[rows], coverage).items():
                columns.setdefault(name, np.empty(len(origins)))[rows] = values
            advance(rows.sum())
    season = min(layout.seasons, default=1)
    return _build_frame(
        model,
        panel,
        origins,
        steps,
        origin=layout.frequency.to_times(panel.steps[origins]),
        actual=panel.values[origins + steps],
        **columns,
        seasonal_naive=backtest.forecast_seasonal_naive(panel, origins, steps, season),
        mase_scale=backtest.compute_mase_scales(panel, start_step, season)[panel.series_codes[origins]],
    )


def describe_series(model: "Forecaster") -> dict[str, Any]:
    autoregression, layout = model.autoregression_, model.autoregression_.layout
    return {
        "series": len(autoregression.history.labels),
        "frequency": layout.frequency.name,
        "seasons": list(layout.seasons),
        "missing_steps": autoregression.missing_step_count,
        "power": layout.power,
    }
