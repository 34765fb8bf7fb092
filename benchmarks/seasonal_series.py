"""The forecaster on real hourly series, beside the seasonal naive forecast and LightGBM.

Each model trains on the first 80% of the times, and forecasts 24 steps from every 7th of the others.
BOCHNER_SUITE names the directory of beijing_pm25.parquet, and BOCHNER_DATA has UCI Bike Sharing's hour.csv in series/.
"""

import os
import time
from dataclasses import replace
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from harness import DATA_DIRECTORY, print_row, run_parts

from bochner import Forecaster
from bochner.models.long_forecasting import load_panel
from bochner.timeseries.backtest import list_backtest_windows, summarize_backtest
from bochner.timeseries.direct import sample_windows
from bochner.timeseries.windows import Windows

HORIZON, STRIDE, TRAINING_FRACTION = 24, 7, 0.8


def forecast_with_lightgbm(model, table, objective, is_normalized):
    """The forecaster's training windows, lags, calendar and inputs: as they are, or with its transform and scaling."""
    fitted = model.autoregression_
    layout = fitted.layout if is_normalized else replace(fitted.layout, power=1.0)
    panel, stop_step = load_panel(model, table, None), int(fitted.history.stop_steps.max())
    windows = Windows(layout, panel, fitted.usual_scales)

    def build_features(origins, steps):
        if is_normalized:
            return windows.build_features(origins, steps)
        return np.column_stack(windows.build_lag_features(origins, steps) + windows.build_covariates(origins, steps))

    training = panel.select_steps(panel.first_steps, stop_step)
    origins, steps = sample_windows(training, HORIZON, max(layout.seasons), model.max_windows, 0)
    X = build_features(origins, steps)
    y = windows.normalize_targets(origins, steps) if is_normalized else panel.values[origins + steps]
    cut, parameters = len(y) * 4 // 5, {"objective": objective, "learning_rate": 0.05, "verbose": -1, "num_threads": 1}
    stopped = lightgbm.train(
        parameters | {"metric": "l1"},
        lightgbm.Dataset(X[:cut], y[:cut]),
        3000,
        [lightgbm.Dataset(X[cut:], y[cut:])],
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )
    trees = lightgbm.train(parameters, lightgbm.Dataset(X, y), stopped.best_iteration)
    origins, steps = list_backtest_windows(panel, stop_step, HORIZON, STRIDE)
    predictions = trees.predict(build_features(origins, steps))
    return windows.restore_values(origins, predictions) if is_normalized else predictions.clip(0)


def compare_forecasts(table, inputs):
    training, started = table[: int(TRAINING_FRACTION * len(table))], time.process_time()
    model = Forecaster(time="time", horizon=HORIZON, inputs=inputs).fit(training, "target")
    seconds, forecasts = time.process_time() - started, model.backtest(table, stride=STRIDE)
    metrics = summarize_backtest(forecasts)
    print_row("inputs", ", ".join(inputs or ["none"]), f"{model.describe()['missing_steps']} missing steps")
    print_row("Bochner", metrics["mase"], f"coverage {metrics['coverage']:.3f}", f"{seconds:.0f} CPU seconds")
    print_row("coverage by step", min(metrics["coverage_by_step"]), max(metrics["coverage_by_step"]))
    print_row("seasonal naive", metrics["seasonal_naive_mase"])
    for is_normalized, objective in [(False, "l2"), (False, "l1"), (True, "l1")]:
        predictions = forecast_with_lightgbm(model, table, objective, is_normalized)
        name = f"LightGBM, {objective}, {'normalized' if is_normalized else 'raw'} lags"
        print_row(name, summarize_backtest(forecasts.assign(prediction=predictions))["mase"])


def load_beijing():
    table = pd.read_parquet(Path(os.environ.get("BOCHNER_SUITE", "suite")) / "beijing_pm25.parquet")
    return table.assign(time=pd.to_datetime(table[["year", "month", "day", "hour"]]))


def load_bike_sharing():
    table = pd.read_csv(DATA_DIRECTORY / "series/hour.csv")
    days = pd.to_datetime(table["dteday"], format="ISO8601" if "-" in table["dteday"][0] else "%d/%m/%Y")
    return table.assign(time=days + pd.to_timedelta(table["hr"], "h"), target=table["cnt"])


def measure_beijing_pm25():
    """MASE for PM2.5 in Beijing, without and with the weather as known inputs"""
    for inputs in (None, ["DEWP", "TEMP", "PRES", "cbwd", "Iws", "Is", "Ir"]):
        compare_forecasts(load_beijing(), inputs)


def measure_bike_sharing():
    """MASE for bicycle rentals in Washington, without and with holidays and the weather as known inputs"""
    for inputs in (None, ["workingday", "weathersit", "temp", "hum", "windspeed"]):
        compare_forecasts(load_bike_sharing(), inputs)


if __name__ == "__main__":
    run_parts(__doc__, measure_beijing_pm25, measure_bike_sharing)
