"""With the "order" rule, no test row precedes a training row."""

import numpy as np
import pandas as pd
import pytest
from helpers import read_store_contents

import bochner
from bochner import BochnerError
from bochner.ingestion import time_split
from bochner.readers import source


def generate_series(start, stop, rows_per_day=3):
    rng, days = np.random.default_rng(start), np.repeat(np.arange(start, stop), rows_per_day)
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
    return pd.DataFrame({"day": dates, "x": rng.normal(size=len(days)), "y": rng.normal(size=len(days))})


def assert_in_time_order(dataset, times):
    """Fold keys rise with time, and the test rows are strictly later than the training rows."""
    training, test, times = dataset.train.rows.collect(), dataset.test.rows.collect(), np.asarray(times)
    assert sorted([*training.row, *test.row]) == list(range(len(times)))
    assert times[training.row].max() < times[test.row].min()
    assert pd.Series(times[training.row][np.lexsort((times[training.row], training.fold_key))]).is_monotonic_increasing


@pytest.mark.parametrize(("seed", "sample_rows"), [(0, 1 << 18), (1, 1 << 18), (2, 200)])
def test_a_time_column_orders_a_shuffled_table(seed, sample_rows, tmp_path, monkeypatch):
    table = generate_series(0, 101).sample(frac=1, random_state=seed)
    monkeypatch.setattr(time_split, "_SAMPLE_ROWS", sample_rows)
    dataset = bochner.ingest(table, tmp_path / "s", target="y", time="day")
    assert_in_time_order(dataset, table.day)
    assert len(dataset.test) == pytest.approx(60, abs=0 if sample_rows > 303 else 15)
    monkeypatch.setattr(source, "PARTITION_CELLS", 500)
    assert read_store_contents(
        bochner.ingest(table, tmp_path / "pieces", target="y", time="day")
    ) == read_store_contents(dataset)


def test_a_dropped_numeric_time_column_orders_appends_too(cli):
    table = generate_series(0, 60).assign(day=np.arange(180) // 2).rename(columns={"day": "order_id"})
    table = pd.concat([table[:100][::-1], table[100:][::-1]])
    table[:100].to_csv("first.csv", index=False)
    table[100:].to_csv("second.csv", index=False)
    cli("ingest", "first.csv", "s.zarr", "--target", "y", "--time", "order_id", "--drop", "order_id")
    dataset = bochner.ingest("second.csv", "s.zarr", append=True)
    assert dataset.schema.names == ["x"]
    assert_in_time_order(dataset, table.order_id)
    np.testing.assert_allclose(dataset.test.X.compute()[:, 0], table.x.iloc[dataset.test.source_row.compute()], 1e-6)
    with pytest.raises(BochnerError, match="begin at order_id = 0, but the store ends at order_id = 89"):
        bochner.ingest("first.csv", "s.zarr", append=True)


@pytest.mark.parametrize("options", [{"split": "order"}, {"time": "day"}])
def test_an_append_turns_earlier_test_rows_into_training_rows(options, tmp_path):
    parts = [generate_series(start, stop, 1) for start, stop in [(0, 50), (50, 90), (90, 91), (91, 101)]]
    bochner.ingest(parts[0], tmp_path / "s", target="y", **options)
    for count, test_count in [(2, 8), (3, 1), (4, 2)]:
        dataset, table = bochner.ingest(parts[count - 1], tmp_path / "s", append=True), pd.concat(parts[:count])
        assert_in_time_order(dataset, table.day)
        assert len(dataset.test) == test_count
        assert dataset.manifest.statistics.features.mean[1] == pytest.approx(table.x[:-test_count].mean(), abs=1e-6)
    dataset.verify()
    with pytest.raises(BochnerError, match="Append only"):
        bochner.ingest(generate_series(20, 30), tmp_path / "s", append=True)


def test_appended_rows_of_the_last_time_stay_with_its_stored_rows(tmp_path):
    parts = [generate_series(0, 20), generate_series(19, 20)]
    bochner.ingest(parts[0], tmp_path / "s", target="y", time="day")
    assert_in_time_order(bochner.ingest(parts[1], tmp_path / "s", append=True), pd.concat(parts).day)


def test_dates_out_of_order_are_refused_unless_another_date_is_in_order(tmp_path):
    table = generate_series(0, 50, 1)
    table["born"] = table.day.sample(frac=1, random_state=0).to_numpy()
    assert_in_time_order(bochner.ingest(table, tmp_path / "s", target="y", split="order"), table.day)
    for sources in (table[::-1], [table[25:], table[:25]], table.assign(day=table.day[0])):
        with pytest.raises(BochnerError, match=r"'born'.* out of order. Pass `time="):
            bochner.ingest(sources, tmp_path / "refused", target="y", split="order")


def test_adjacent_copies_stay_on_one_side_of_an_ordered_split(tmp_path):
    original = np.repeat(np.arange(33), 3)
    table = generate_series(0, 33, 1).iloc[original]
    assert_in_time_order(bochner.ingest(table, tmp_path / "s", target="y", split="order"), original)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "dya"}, "no column 'dya'"),
        ({"time": "y"}, "cannot also be a target"),
        ({"time": "day", "split": "stratified"}, "needs `split='order'`"),
        ({"time": "gappy"}, "'gappy' is missing in row 5"),
        ({"time": "constant"}, "All rows have constant = 7"),
    ],
)
def test_an_unusable_time_column_is_named(options, message, tmp_path):
    table = generate_series(0, 10).assign(constant=7, gappy=lambda table: table.x.mask(table.index == 4))
    with pytest.raises(BochnerError, match=message):
        bochner.ingest(table, tmp_path / "s", target="y", **options)


@pytest.mark.parametrize("spelling", ["%Y-%m", "%Y/%m", "%YM%m", "%b %Y", "%B-%Y", "%YQ%q", "%Y-Q%q", "%Y Q%q"])
def test_months_and_quarters_order_a_table(spelling, tmp_path):
    periods = pd.period_range("1960-01", periods=60, freq="Q" if "Q" in spelling else "M")
    table = pd.DataFrame({"period": periods.strftime(spelling), "y": np.sqrt(np.arange(60))})
    table.sample(frac=1, random_state=0).to_csv(tmp_path / "rows.csv", index=False)
    data = bochner.ingest(tmp_path / "rows.csv", tmp_path / "rows.zarr", target="y", time="period")
    rows = data.test.rows.collect()
    seconds = np.sort(rows.X[:, 0].astype(float)) + data.schema.features[0].offset
    np.testing.assert_array_equal(seconds, periods[-12:].start_time.as_unit("s").astype("int64"))


def test_durations_order_a_table(tmp_path):
    table = pd.DataFrame({"elapsed": pd.to_timedelta(np.arange(50)[::-1], "h"), "y": np.sqrt(np.arange(50))})
    table.to_csv(tmp_path / "rows.csv", index=False)
    data = bochner.ingest(tmp_path / "rows.csv", tmp_path / "rows.zarr", target="y", time="elapsed")
    assert sorted(data.test.rows.collect().row) == list(range(10))
