import dask.array as da
import numpy as np
import pandas as pd
import pytest
from shapes import generate_coupled_series
from sklearn.linear_model import LinearRegression

import bochner
from bochner import BochnerError, Forecaster
from bochner.inputs.series import build_lag_windows
from bochner.models import wide_forecasting

EXOGENOUS_INPUTS, SERIES = generate_coupled_series(2500)
SMALL_MODEL_PARAMS = {"lags": 2, "horizon": 3, "params": {"n_basis": 128, "gamma": 0.05, "alpha": 1e-3}}


@pytest.mark.parametrize("chunk", [1, 2, 7])
def test_windows_reach_across_chunks_and_hold_no_present_value(chunk):
    series, inputs = np.arange(40.0).reshape(20, 2), -np.arange(20.0)[:, None]
    expected = [[*series[t - 3 : t].ravel(), *inputs[t - 3 : t + 1, 0]] for t in range(3, 20)]
    assert (
        build_lag_windows(da.from_array(series, (chunk, 2)), da.from_array(inputs, (chunk, 1)), 3).compute().tolist()
        == expected
    )


@pytest.mark.parametrize("regressor", ["lssvm", "hybrid"])
def test_forecast_outperforms_persistence_and_a_linear_autoregression(regressor):
    params = {"n_basis": 1024} if regressor == "lssvm" else {"epochs": 25}
    model = Forecaster(regressor=regressor, params=params, lags=2, horizon=3).fit(
        EXOGENOUS_INPUTS[:2000], SERIES[:2000]
    )
    found, rows = model.evaluate(EXOGENOUS_INPUTS, SERIES, start=2000), build_lag_windows(SERIES, EXOGENOUS_INPUTS, 2)
    linear = LinearRegression().fit(rows[:1998], SERIES[2:2000])
    one_step_linear = np.sqrt(np.mean((linear.predict(rows[1998:]) - SERIES[2000:]) ** 2))
    assert max(found["rmse_by_step"]) < min(one_step_linear, *found["persistence_by_step"])


@pytest.mark.parametrize("pooled", [False, True])
def test_the_backtest_is_a_series_of_forecasts(pooled, monkeypatch):
    monkeypatch.setattr(wide_forecasting, "_BACKTEST_CELLS", 100)
    model = Forecaster(pooled=pooled, **SMALL_MODEL_PARAMS).fit(EXOGENOUS_INPUTS[:300], SERIES[:300])
    errors = [
        model.forecast(3, EXOGENOUS_INPUTS[t : t + 3], EXOGENOUS_INPUTS[:t], SERIES[:t]) - SERIES[t : t + 3]
        for t in range(300, 318)
    ]
    found = model.evaluate(EXOGENOUS_INPUTS[:320], SERIES[:320], start=300)
    np.testing.assert_allclose(found["rmse_by_step"], np.sqrt(np.mean(np.square(errors), axis=(0, 2))), rtol=1e-5)
    np.testing.assert_allclose(model.forecast(3, EXOGENOUS_INPUTS[300:303]) - SERIES[300:303], errors[0])


@pytest.mark.parametrize("pooled", [False, True])
def test_streamed_windows_give_the_same_model(pooled, monkeypatch):
    whole = Forecaster(pooled=pooled, **SMALL_MODEL_PARAMS).fit(EXOGENOUS_INPUTS, SERIES)
    monkeypatch.setattr(wide_forecasting, "_IN_MEMORY_CELLS", 0)
    streamed = Forecaster(pooled=pooled, **SMALL_MODEL_PARAMS).fit(
        da.from_array(EXOGENOUS_INPUTS, 333), da.from_array(SERIES, (500, 2))
    )
    np.testing.assert_allclose(
        streamed.forecast(4, EXOGENOUS_INPUTS[:4]), whole.forecast(4, EXOGENOUS_INPUTS[:4]), atol=2e-3
    )


def build_frame(series=SERIES[:600]):
    days = pd.date_range("2020-01-01", periods=len(series))
    return pd.DataFrame(series, columns=list("abcd")).assign(day=days, drive=EXOGENOUS_INPUTS[: len(series), 0])


def ingest_table(table, path, **options):
    return bochner.ingest(table, path, **{"target": list("abcd"), "split": "order", "chunk_rows": 50} | options)


def test_no_future_value_leaks(tmp_path):
    """Wrecking all that comes after a time changes neither the model nor any forecast made then."""
    wrecked = SERIES[:600].copy()
    wrecked[480:] = 1e3 * np.random.default_rng(0).standard_normal((120, 4))
    stores = [
        ingest_table(build_frame(series), tmp_path / name)
        for name, series in [("true", SERIES[:600]), ("wrecked", wrecked)]
    ]
    models = [Forecaster(lags=2, inputs=["drive"], params={"n_basis": 64}).fit(data) for data in stores]
    np.testing.assert_array_equal(*(model.forecast(10, EXOGENOUS_INPUTS[480:490]) for model in models))
    later_inputs = np.vstack([EXOGENOUS_INPUTS[480:485], 9 * EXOGENOUS_INPUTS[:5]])
    original, altered = (models[0].forecast(10, inputs) for inputs in (EXOGENOUS_INPUTS[480:490], later_inputs))
    assert (original == altered).all(axis=1).tolist() == [True] * 5 + [False] * 5


def test_noise_cannot_be_forecast():
    noise = np.random.default_rng(0).standard_normal((1500, 2))
    found = Forecaster(params={"n_basis": 64}, horizon=1).fit(None, noise[:1000]).evaluate(None, noise, start=1000)
    assert found["rmse"] > 0.95


def test_the_commands_train_judge_and_continue(cli):
    build_frame().to_csv("rows.csv", index=False)
    pd.DataFrame({"drive": EXOGENOUS_INPUTS[600:605, 0]}).to_csv("coming.csv", index=False)
    step = {"model": "forecast", "out": "m", "params": SMALL_MODEL_PARAMS | {"inputs": ["drive"]}}
    ingest = {"source": "rows.csv", "target": list("abcd"), "split": "order"}
    found = bochner.run({"store": "s", "ingest": ingest, "train": step})["models"][0]["test"]
    direct = Forecaster(**SMALL_MODEL_PARAMS).fit(EXOGENOUS_INPUTS[:480], SERIES[:480])
    assert found["rmse"] == pytest.approx(
        direct.evaluate(EXOGENOUS_INPUTS[:600], SERIES[:600], start=480)["rmse"], rel=1e-3
    )
    assert (
        cli("forecast", "m", "s", "--future", "coming.csv", "--out", "f.csv").exit_code
        == cli("info", "m").exit_code
        == 0
    )
    expected = direct.forecast(5, EXOGENOUS_INPUTS[600:605], EXOGENOUS_INPUTS[:600], SERIES[:600])
    np.testing.assert_allclose(pd.read_csv("f.csv")[list("abcd")], expected, atol=2e-3)
    assert "Give --future" in cli("forecast", "m", "s", "--steps", 3, "--out", "g.csv").error
    assert "bochner forecast" in cli("predict", "m", "s", "--out", "g.csv").error


def test_rows_that_are_not_in_time_order_are_refused(tmp_path):
    with pytest.raises(BochnerError, match="split='order'"):
        Forecaster().fit(ingest_table(build_frame(), tmp_path / "random", split="stratified"))
    with pytest.raises(BochnerError, match="'day' runs backwards"):
        Forecaster().fit(ingest_table(build_frame()[::-1], tmp_path / "reversed", split="stratified").all)
    numbered = build_frame().assign(day=np.arange(600.0))[::-1]
    with pytest.raises(BochnerError, match="'day' runs backwards"):
        Forecaster().fit(ingest_table(numbered, tmp_path / "numbered", time="day").all)
