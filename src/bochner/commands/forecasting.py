"""Forecasting from the end of a store into a file, and backtesting on a store."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bochner.commands.forecast_options import BacktestOptions, ForecastOptions
from bochner.commands.sources import map_file_batches
from bochner.commands.writers import check_output, get_output_format, write_tables
from bochner.data.blocks import Block
from bochner.data.schema import Schema
from bochner.errors import BochnerError
from bochner.models import long_forecasting, wide_forecasting
from bochner.models.forecasting import Forecaster
from bochner.store.dataset import Dataset, open_dataset
from bochner.timeseries import tables
from bochner.timeseries.backtest import summarize_backtest
from bochner.timeseries.panel import LongTable

MAX_STEPS = 1_000_000


def _open_history(model: Any, sources: list[str]) -> Dataset:
    if not isinstance(model, Forecaster):
        raise BochnerError("This model does not forecast. Train one with --model forecast.")
    if len(sources) != 1:
        raise BochnerError(f"The source of a forecast is one store, not {len(sources)} paths.")
    return open_dataset(sources[0])


def _read_future_table(model: Forecaster, history: Schema, options: ForecastOptions, notes: list[str]) -> LongTable:
    """The time column is parsed as the store's was."""
    time, is_date = tables.find_time_column(history, str(model.time))
    names = {time, *(model.preprocessor_.schema.names if model.preprocessor_ else ())}
    schema = replace(history, features=tuple(column for column in history.features if column.name in names))
    keep = [tables.find_series_column(history, model.series_id)] if model.series_id else []
    read_times, encode = tables.bind_column_reader(schema, time), model.build_input_encoder(schema)

    def read_columns(block: Block, kept: pa.Table) -> list[Any]:
        return [read_times(block), encode(block.X), *(np.array(ids.to_pylist(), object) for ids in kept.columns)]

    parts = map_file_batches(options.future, schema, options, read_columns, notes, targets=False, keep=keep)
    times, inputs, *ids = map(np.concatenate, zip(*parts, strict=True))
    names_and_ids = (time, model.series_id), next(iter(ids), None)
    return tables.build_table(*names_and_ids, (times, is_date, None), np.full(len(times), np.nan), inputs)


def _forecast_long_table(model: Forecaster, data: Dataset, options: ForecastOptions, notes: list[str]) -> pa.Table:
    if model.preprocessor_ and not options.future:
        raise BochnerError("The model has inputs. Give --future, a file of their values at the times to forecast.")
    future = _read_future_table(model, data.schema, options, notes) if options.future else None
    history, coverage = long_forecasting.load_panel(model, data, None), model.resolve_coverage(options.interval)
    return _to_table(long_forecasting.forecast_panel(model, history, options.steps, future, coverage))


def _to_table(frame: Any) -> pa.Table:
    """A timestamp column without fractions of a second is written without them."""
    names = [name for name in frame.select_dtypes(["datetime", "datetimetz"]) if not frame[name].dt.microsecond.any()]
    frame = frame.assign(**{name: frame[name].dt.as_unit("s") for name in names})
    return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()


def _write_forecasts(table: pa.Table, out: str, overwrite: bool) -> int:
    """In text, times that are all at midnight are written as dates."""
    times = {k: column for k, column in enumerate(table.columns) if column.type == pa.timestamp("s")}
    if get_output_format(out) == "csv" and all(
        own.equals(pc.floor_temporal(own, unit="day")) for own in times.values()
    ):
        for index, column in times.items():
            table = table.set_column(index, table.column_names[index], column.cast(pa.date32()))
    return write_tables([table], out, overwrite, verbatim=False)


def _forecast_wide_table(model: Forecaster, data: Dataset, options: ForecastOptions, notes: list[str]) -> pa.Table:
    steps, future, inputs = options.steps, options.future, None
    if options.interval is not None:
        model.require_time_column("--interval")
    if bool(future) != bool(model.input_count) or not (future or steps):
        raise BochnerError(
            "Give --future, a file of the coming exogenous inputs, if the model has any; or else --steps."
        )
    if future:
        if not model.preprocessor_:
            raise BochnerError(
                "The model was fitted to arrays, so its exogenous inputs cannot be matched with a file's."
            )
        encode = model.build_input_encoder(schema := model.source_schema)
        inputs = np.concatenate(
            list(map_file_batches(future, schema, options, lambda block, _: encode(block.X), notes, targets=False))
        )[:steps]
        steps = steps or len(inputs)
    if not 0 < (steps := steps or 0) <= MAX_STEPS:
        raise BochnerError(f"--steps must be from 1 to {MAX_STEPS:,}.")
    values = wide_forecasting.forecast_encoded(model, steps, inputs, data)
    return pa.table([np.arange(1, steps + 1), *values.T], ["step", *model.series_names_])


def forecast(model: Any, sources: list[str], out: str, options: ForecastOptions) -> dict[str, Any]:
    check_output(out, options.overwrite)
    data, notes = _open_history(model, sources), list[str]()
    table = (_forecast_long_table if model.time else _forecast_wide_table)(model, data, options, notes)
    return {"rows": _write_forecasts(table, out, options.overwrite), "out": out, "notes": notes}


def backtest(model: Any, sources: list[str], out: str | None, options: BacktestOptions) -> dict[str, Any]:
    """Return the metrics, and with `out`, write every forecast."""
    if out:
        check_output(out, options.overwrite)
    data = _open_history(model, sources)
    forecasts = model.backtest(
        data, start=options.start, stride=options.stride, refits=options.refits, coverage=options.interval
    )
    if out:
        _write_forecasts(_to_table(forecasts), out, options.overwrite)
    return summarize_backtest(forecasts) | ({"out": out} if out else {})
