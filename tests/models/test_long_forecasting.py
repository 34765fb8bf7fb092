"""The forecaster on long tables. All series here are generated."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import bochner
from bochner import BochnerError, Forecaster
from bochner.timeseries.direct import _fit_ridge
from bochner.timeseries.frequency import Frequency
from bochner.timeseries.tables import parse_times

SMALL_REGRESSOR = {"n_basis": 32, "gamma": 0.01, "alpha": 10}
PARAMETERS = {"time": "day", "series_id": "shop", "horizon": 7, "params": SMALL_REGRESSOR}
CUT = pd.Timestamp("2022-11-01")


def generate_shops(day_count=400, seed=0):
    """Shops of very different sizes, with a weekly pattern, a trend, promotions and missing days, in random order."""
    rng, days = np.random.default_rng(seed), pd.date_range("2022-01-01", periods=day_count)
    tables = []
    for shop, size in {"north": 10, "south": 300, "west": 9000}.items():
        promotion = rng.random(day_count) < 0.15
        mean = size * rng.uniform(0.6, 1.4, 7)[days.day_of_week] * np.linspace(1, 2, day_count) * (1 + 0.4 * promotion)
        sales = mean * (1 + 0.05 * rng.standard_normal(day_count))
        table = pd.DataFrame({"shop": shop, "day": days, "promotion": np.where(promotion, "yes", "no"), "sales": sales})
        tables.append(table.drop(rng.choice(np.arange(1, 280), 12, replace=False)))
    return pd.concat(tables).sample(frac=1, random_state=seed, ignore_index=True)


TABLE = generate_shops()
TRAINING, FUTURE = (
    TABLE[TABLE.day < CUT],
    TABLE[TABLE.day.between(CUT, CUT + pd.Timedelta(days=6))].drop(columns="sales"),
)


@pytest.fixture(scope="module")
def model():
    return Forecaster(inputs=["promotion"], **PARAMETERS).fit(TRAINING, "sales")


@pytest.mark.parametrize(
    ("alias", "timezone", "name", "seasons"),
    [
        ("100ms", None, "0.1s", [864_000, 6_048_000]),
        ("15min", None, "15min", [96, 672]),
        ("h", "Europe/Brussels", "h", [24, 168]),
        ("D", "America/New_York", "D", [7, 364]),
        ("B", None, "B", [5]),
        ("W-WED", None, "W", [52]),
        ("28D", None, "4W", [13]),
        ("MS", None, "M", [12]),
        ("ME", "Asia/Tokyo", "M", [12]),
        ("QE", None, "Q", [4]),
        ("YS", None, "Y", []),
    ],
)
def test_the_frequency_is_detected_and_continued_as_pandas_does(alias, timezone, name, seasons):
    expected = pd.date_range("2021-03-26 09:30", periods=260, freq=alias, tz=timezone, unit="us")
    steps = np.delete(np.arange(200), [3, 4, 50, 120])
    times, is_date, zone = parse_times(pd.Series(expected[steps]))
    frequency = Frequency.detect(times, np.zeros(len(times), int), is_date, zone, None)
    assert (frequency.name, frequency.seasons) == (name, seasons)
    np.testing.assert_array_equal(frequency.to_steps(times), steps)
    assert frequency.to_times(np.arange(260)).tolist() == expected.tolist()


def test_leave_one_out_residuals_equal_refitting():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30, 3))
    y = X @ [5, -3, 2] + 0.01 * rng.standard_normal(30)
    weights, residuals = _fit_ridge(X, y)
    design = np.column_stack([(X - X.mean(axis=0)) / X.std(axis=0), np.ones(30)])
    refit = np.linalg.solve(design[1:].T @ design[1:] + np.diag([0.01] * 3 + [0]), design[1:].T @ y[1:])
    assert residuals[0] == pytest.approx(y[0] - design[0] @ refit)
    np.testing.assert_allclose(weights, [5, -3, 2, 0], atol=0.02)


def test_forecasts_beat_the_seasonal_naive_one_and_intervals_cover(model):
    metrics, summary = model.evaluate(TABLE), model.describe()
    assert metrics["mase"] < 0.5 * metrics["seasonal_naive_mase"]
    assert 0.85 < metrics["coverage"] < 0.95
    assert (summary["series"], summary["missing_steps"], model.frequency_, model.seasons_) == (3, 36, "D", [7])
    assert summary["power"] < 1


def test_the_backtest_is_a_series_of_forecasts_from_earlier_rows(model):
    backtest = model.backtest(TABLE, stride=30)
    assert backtest.origin.unique().tolist() == pd.date_range("2022-10-31", periods=4, freq="30D").tolist()
    for origin, expected in backtest.groupby("origin"):
        future = TABLE[TABLE.day > origin].drop(columns="sales")
        actual = model.forecast(expected.step.max(), future, TABLE[TABLE.day <= origin])
        pd.testing.assert_frame_equal(actual, expected[list(actual)].reset_index(drop=True), rtol=1e-5)
    pd.testing.assert_frame_equal(model.forecast(future=FUTURE), model.forecast(7, FUTURE, TRAINING), rtol=1e-5)


def test_the_seasonal_naive_forecast_and_the_mase_follow_their_definitions(model):
    backtest, wide = model.backtest(TABLE), TABLE.pivot(index="day", columns="shop", values="sales").asfreq("D")
    last_week = wide.shift(7).stack()[list(zip(backtest.day, backtest.shop, strict=True))]
    np.testing.assert_allclose(backtest.seasonal_naive, last_week)
    scales = wide[wide.index < CUT].diff(7).abs().mean()[backtest.shop].to_numpy()
    assert model.evaluate(TABLE)["mase"] == pytest.approx(np.mean(abs(backtest.actual - backtest.prediction) / scales))


def test_refits_see_no_later_value():
    model = Forecaster(**PARAMETERS).fit(TABLE, "sales")
    with pytest.raises(BochnerError, match="within the training rows"):
        model.backtest(TABLE, start=CUT)
    altered = TABLE.assign(sales=TABLE.sales.where(TABLE.day < "2023-01-10", 5 * TABLE.sales))
    original, changed = (model.backtest(table, start=CUT, refits=2, stride=5) for table in (TABLE, altered))
    is_same = np.isclose(original.upper, changed.upper, rtol=1e-6)
    np.testing.assert_array_equal(is_same, original.origin < "2023-01-10")
    first_fit = Forecaster(**PARAMETERS).fit(TRAINING, "sales").backtest(TABLE, stride=5)
    assert 0.4 < np.isclose(original.prediction, first_fit.prediction, rtol=1e-6).mean() < 0.6


def test_row_order_library_and_saving_change_nothing(model, tmp_path):
    ordered = pl.from_pandas(TRAINING.sort_values(["day", "shop"]))
    Forecaster(inputs=["promotion"], **PARAMETERS).fit(ordered, "sales").save(tmp_path / "model")
    actual = bochner.load(tmp_path / "model").forecast(future=pl.from_pandas(FUTURE))
    pd.testing.assert_frame_equal(actual, model.forecast(future=FUTURE), rtol=1e-6)


def test_a_new_series_is_forecast_in_its_own_unit(model):
    history, future = (table[table.shop == "south"].assign(shop="east") for table in (TRAINING, FUTURE))
    actual = model.forecast(future=future, X=history.assign(sales=1000 * history.sales))
    expected = model.forecast(future=FUTURE[FUTURE.shop == "south"])
    np.testing.assert_allclose(actual.prediction, 1000 * expected.prediction, rtol=1e-4)


def test_numbered_times_constant_series_and_filled_steps():
    times = np.arange(0, 600, 2)
    wave = pd.DataFrame({"t": times, "id": 1, "y": np.maximum(np.sin(times * np.pi / 6), 0).round(6)})
    table = pd.concat([wave[wave.y > 0], wave.assign(id=2, y=3.0)]).set_index("t")
    parameters = {"time": "t", "series_id": "id", "seasons": [6], "horizon": 6, "params": SMALL_REGRESSOR}
    forecast = Forecaster(fill_value=0, **parameters).fit(table, table.y).forecast()
    assert forecast.t.tolist() == [*range(594, 606, 2), *range(600, 612, 2)]
    np.testing.assert_allclose(forecast.prediction, [0, 0, 0, 0, 0.866, 0.866, *[3] * 6], atol=0.03)


def test_monthly_growth_is_extrapolated():
    months = pd.period_range("2010-01", periods=132, freq="M")
    noise = 1 + 0.02 * np.random.default_rng(0).standard_normal(132)
    table = pd.DataFrame(
        {"month": months, "y": 100 * 1.01 ** np.arange(132) * (1 + 0.2 * np.sin(months.month)) * noise}
    )
    forecast = Forecaster(time="month", horizon=12, params=SMALL_REGRESSOR).fit(table[:120], "y").forecast()
    assert forecast.month.tolist() == months[120:].to_timestamp().tolist()
    np.testing.assert_allclose(forecast.prediction, table.y[120:], rtol=0.08)


@pytest.mark.parametrize(
    ("table", "parameters", "message"),
    [
        (TRAINING, {"series_id": None}, "Several rows have the time 2022-01-01.*Set `series_id`"),
        (TRAINING, {"time": "date"}, "time='date' is not a column"),
        (TRAINING, {"time": None}, "series_id applies to a long table"),
        (TRAINING, {"frequency": "daily"}, "frequency='daily' does not suit"),
        (TRAINING, {"frequency": "W"}, "not on a grid of frequency W"),
        (TRAINING, {"inputs": ["sales"]}, "inputs names the target"),
        (TRAINING, {"horizon": 400}, "horizon=400 needs 10 training windows"),
        (TRAINING.assign(day=TRAINING.day.mask(TRAINING.index == TRAINING.index[0])), {}, "'day' is missing in 1 rows"),
        (TRAINING.assign(day=TRAINING.day.dt.strftime("%d/%m/%Y")), {}, "Convert it with pandas.to_datetime"),
        (TRAINING.assign(day=TRAINING.day.replace(CUT - pd.Timedelta(days=1), pd.Timestamp("1822"))), {}, "wrong time"),
        (TRAINING.assign(sales=np.nan), {}, "no target value"),
        (TRAINING.assign(sales="many"), {}, "y must be one number"),
    ],
)
def test_an_unusable_table_is_refused(table, parameters, message):
    with pytest.raises(BochnerError, match=message):
        Forecaster(**PARAMETERS | parameters).fit(table, "sales")


def test_an_impossible_forecast_is_refused(model):
    for arguments, message in [
        ({}, "needs `future`"),
        ({"future": FUTURE, "steps": 8}, "horizon=7, so it cannot forecast 8"),
        ({"future": FUTURE[(FUTURE.shop != "west") | (FUTURE.day != CUT)]}, "no row for the time 2022-11-01.*'west'"),
        ({"future": FUTURE.assign(shop="east")}, "'east' has no history"),
        ({"future": FUTURE, "coverage": 90}, "between 0 and 1"),
    ]:
        with pytest.raises(BochnerError, match=message):
            model.forecast(**arguments)
    with pytest.raises(BochnerError, match="No value follows"):
        model.evaluate(TRAINING)


@pytest.mark.parametrize("ingest_options", [{}, {"id": "shop"}], ids=["feature", "id"])
def test_jobs_and_commands_match_python(cli, ingest_options):
    coming = FUTURE.assign(day=FUTURE.day + (TABLE.day.max() - CUT) + pd.Timedelta(days=1))
    for name, table in {"sales.csv": TABLE, "coming.csv": coming}.items():
        table.to_csv(name, index=False, date_format="%d/%m/%Y")
    step = {"model": "forecast", "out": "m", "params": PARAMETERS | {"inputs": ["promotion"]}}
    step["forecast"] = {"source": "s", "future": "coming.csv", "out": "forecast.csv"}
    step["backtest"] = {"source": "s", "stride": 10, "out": "backtest.parquet"}
    ingest = {"source": "sales.csv", "target": "sales", "time": "day"} | ingest_options
    result = bochner.run({"store": "s", "ingest": ingest, "train": step})["models"][0]
    backtest = pd.read_parquet("backtest.parquet")
    direct = Forecaster(inputs=["promotion"], **PARAMETERS).fit(TABLE[TABLE.day <= backtest.origin.min()], "sales")
    assert result["test"]["mase"] == pytest.approx(direct.evaluate(TABLE)["mase"], rel=1e-3)
    assert cli("backtest", "m", "s", "--stride", 10, "--json").json["mase"] == result["backtests"][0]["mase"]
    expected = direct.forecast(future=coming, X=TABLE)
    actual = pd.read_csv("forecast.csv", parse_dates=["day"])
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-3, check_dtype=False)
    assert "Give --future" in cli("forecast", "m", "s", "--out", "f.csv").error
    assert list(pd.read_csv("forecast.csv").day) == list(expected.day.dt.strftime("%Y-%m-%d"))


def test_the_report_shows_the_backtest(cli):
    data = bochner.ingest(TABLE, "s", target="sales", time="day")
    cli("train", "s", "--model", "forecast", "--out", "m", *(f"--set={k}={v}" for k, v in PARAMETERS.items()))
    assert cli("report", "m", "s", "--out", "report.html").exit_code == 0
    page = Path("report.html").read_text("utf-8")
    assert page.count("<img") == 3
    assert f"{bochner.load('m').evaluate(data)['seasonal_naive_mase']:.5g}" in page
    with pytest.raises(BochnerError, match="Ingest with `time='day'`"):
        Forecaster(**PARAMETERS).fit(bochner.ingest(TABLE, "random", target="sales"))


def test_the_command_takes_the_time_column_from_the_store(cli):
    bochner.ingest(TABLE, "s", target="sales", time="day")
    settings = [f"--set={name}={value}" for name, value in PARAMETERS.items() if name != "time"]
    assert cli("train", "s", "--model", "forecast", "--out", "m", *settings, "--json").json["frequency"] == "D"
