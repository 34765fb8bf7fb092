"""Rows of lazy inputs stay aligned, and are never replaced by fill values."""

import os
import shutil

import dask
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pytest
import zarr

import bochner
from bochner import BochnerError, Forecaster, LSSVMRegressor
from bochner.inputs import series, shuffle
from bochner.inputs.conversion import to_rows

ROW_COUNT = 600
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"x": RNG.uniform(-1, 1, ROW_COUNT), "key": RNG.integers(0, 20, ROW_COUNT), "time": RNG.permutation(ROW_COUNT)}
).assign(y=lambda frame: 2 * frame.x, weight=lambda frame: 2 + frame.x)
LOOKUP = pd.DataFrame({"key": np.arange(20), "z": 1.0})
OPERATIONS = {
    "merge": lambda frame: frame.merge(dd.from_pandas(LOOKUP, npartitions=3), on="key"),
    "shuffle": lambda frame: frame.shuffle("key"),
    "set_index": lambda frame: frame.set_index("key"),
    "sort_values": lambda frame: frame.sort_values("key"),
    "repartition": lambda frame: frame.shuffle("key").repartition(npartitions=7),
}
VALUES, TARGETS = FRAME[["x"]].to_numpy(), FRAME.y.to_numpy()


def create_model():
    return LSSVMRegressor(n_basis=32, gamma=0.1, alpha=1e-3)


def create_lazy_frame():
    return dd.from_pandas(FRAME, npartitions=4)


def assert_aligned(X, y, weight):
    block = to_rows(create_model().input_spec, X, y, weight)[0].collect()
    np.testing.assert_array_equal(np.sort(block.X[:, 0]), np.sort(FRAME.x))
    np.testing.assert_array_equal(block.y[:, 0], 2 * block.X[:, 0])
    np.testing.assert_array_equal(block.weight, 2 + block.X[:, 0])
    return block


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("array_count", [0, 1, 3])
def test_shuffled_rows_stay_aligned(operation, array_count):
    table = OPERATIONS[operation](create_lazy_frame())
    inputs = [table[["x"]], table.y, table.weight]
    inputs[:array_count] = [column.values for column in inputs[:array_count]]
    assert_aligned(*inputs)


def test_empty_partitions_are_skipped():
    table = create_lazy_frame().shuffle("key", npartitions=30, shuffle_method="tasks")
    assert_aligned(table[["x"]], table.y, table.weight)


def test_rows_stay_aligned_on_a_cluster(client):
    table = OPERATIONS["merge"](create_lazy_frame())
    assert_aligned(table[["x"]], table.y, table.weight)
    assert_aligned(*(column.to_dask_array(lengths=True) for column in (table[["x"]], table.y, table.weight)))


def test_an_unseeded_permutation_is_computed_once():
    table = create_lazy_frame().map_partitions(lambda partition: partition.sample(frac=1))
    assert_aligned(table[["x"]], table.y, table.weight)
    array = da.from_array(FRAME[["x", "y", "weight"]].to_numpy(), (200, 3)).map_blocks(np.random.permutation)
    assert_aligned(array[:, :1], array[:, 1], array[:, 2])


def test_row_order_and_fold_keys_repeat_in_every_pass():
    table = OPERATIONS["merge"](create_lazy_frame())
    first, second = (assert_aligned(table[["x"]], table.y, table.weight) for _ in range(2))
    np.testing.assert_array_equal(first.X, second.X)
    np.testing.assert_array_equal(first.fold_key, second.fold_key)


def test_fold_keys_survive_the_shuffle_through_a_store(monkeypatch):
    monkeypatch.setattr(shuffle, "MAX_IN_MEMORY_BYTES", 0)
    rows = to_rows(create_model().input_spec, da.from_array(VALUES, (200, 1)), TARGETS, None)[0]
    with shuffle.shuffle_rows(rows, 0) as shuffled:
        block, expected = shuffled.collect(), rows.collect()
    np.testing.assert_allclose(block.fold_key, expected.fold_key[block.row], atol=1e-6)
    np.testing.assert_allclose(block.y, expected.y[block.row], atol=1e-6)


def test_column_projection_does_not_repartition_y_alone(tmp_path):
    wide = FRAME.assign(**{f"x{index}": FRAME.x for index in range(12)})
    dd.from_pandas(wide, npartitions=6).to_parquet(tmp_path)
    table = dd.read_parquet(tmp_path).sort_values("key")
    X = table[[name for name in wide if name.startswith("x")]]
    assert X.values.numblocks[0] != table.y.values.numblocks[0]
    assert_aligned(X, table.y, table.weight)
    with pytest.raises(BochnerError, match="different Dask shuffles"):
        create_model().fit(X.values, table.y.values)
    X, y, weight = (dd.read_parquet(tmp_path, columns=names) for names in (list(X.columns), "y", "weight"))
    assert_aligned(X, y, weight)


def test_every_method_pairs_shuffled_rows(tmp_path):
    table = OPERATIONS["repartition"](create_lazy_frame())
    X, y = table[["x"]], table.y
    for model in (create_model().partial_fit(X, y), bochner.tune(create_model(), X, y, trials=1)):
        assert model.score(FRAME, FRAME.y) > 0.999
    assert model.score(X, y) > 0.999
    stored = bochner.ingest(table[["x", "y"]], tmp_path / "store", target="y").all.rows.collect()
    np.testing.assert_allclose(np.sort(stored.y[:, 0]), np.sort(TARGETS), atol=1e-6)


def test_a_lazy_polars_plan_runs_once():
    table = pl.from_pandas(FRAME).lazy().map_batches(lambda frame: frame.sample(fraction=1, shuffle=True))
    for plan in (table, pl.from_pandas(FRAME).lazy().unique("time")):
        assert_aligned(plan.drop("y", "weight"), plan.select("y"), plan.select("weight"))


def test_a_lazy_polars_frame_without_a_row_order_is_refused():
    table = pl.from_pandas(FRAME).lazy().sort(pl.int_range(pl.len()).shuffle())
    with pytest.raises(BochnerError, match="lazy frames 'X', 'y' differs between computations"):
        create_model().fit(table.select("x"), table.select("y"))
    with pytest.raises(BochnerError, match="lazy frames 'X' differs between computations"):
        create_model().fit(FRAME[["x"]], TARGETS).predict(table)


def test_an_undefined_row_order_is_not_matched_by_position():
    model, table = create_model().fit(FRAME[["x"]], TARGETS), create_lazy_frame().shuffle("key")
    for call in (
        lambda: model.predict(table),
        lambda: create_model().fit(table[["x"]], table.y.compute()),
        lambda: create_model().fit(table[["x"]].compute(), table.y),
    ):
        with pytest.raises(BochnerError, match="persist"):
            call()


def test_lazy_predictions_line_up_with_their_input():
    model, frame = create_model().fit(FRAME[["x"]], TARGETS), create_lazy_frame()
    for table in (
        frame.shuffle("key").persist(),
        frame.shuffle("key", shuffle_method="tasks"),
        frame.set_index("time"),
    ):
        np.testing.assert_allclose(model.predict(table).compute(), table.y.compute(), atol=0.02)
    array = frame.shuffle("key")[["x"]].values
    predicted, values = dask.compute(model.predict(array), array)
    np.testing.assert_allclose(predicted, 2 * values[:, 0], atol=0.02)


def test_a_partition_whose_length_changes_is_refused():
    table = create_lazy_frame().map_partitions(lambda partition: partition[: np.random.default_rng().integers(1, 150)])
    with pytest.raises(BochnerError, match="in an earlier computation"):
        create_model().fit(table[["x"]], table.y)


@pytest.mark.parametrize("wrap", [lambda array: array, da.from_zarr])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_zarr_array_is_never_read_as_zeros(wrap, zarr_format, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the workers keep their own working directory
    assert str(tmp_path) not in client.run(os.getcwd).values()
    X = wrap(zarr.create_array("X.zarr", data=VALUES, chunks=(200, 1), zarr_format=zarr_format))
    model = create_model().fit(X, TARGETS)
    assert model.score(VALUES, TARGETS) > 0.999
    predictions = model.predict(X)
    shutil.rmtree("X.zarr")
    with pytest.raises(BochnerError, match=r"X\.zarr was deleted, or a worker cannot see it"):
        predictions.compute()


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, da.from_array])
def test_workers_read_an_hdf5_file_that_is_open_for_writing(wrap, client, tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["X"] = VALUES
        assert create_model().fit(wrap(file["X"]), TARGETS).score(VALUES, TARGETS) > 0.999


def test_an_absent_virtual_source_is_not_read_as_zeros(tmp_path):
    with h5py.File(tmp_path / "source.h5", "w") as file:
        file["values"] = VALUES
    layout = h5py.VirtualLayout(VALUES.shape, float)
    layout[:] = h5py.VirtualSource("source.h5", "values", VALUES.shape)
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        X = file.create_virtual_dataset("X", layout)
        assert create_model().fit(X, TARGETS).score(VALUES, TARGETS) > 0.999
        (tmp_path / "source.h5").unlink()
        with pytest.raises(BochnerError, match=r"source\.h5"):
            create_model().fit(X, TARGETS)


@pytest.mark.skipif(not os.path.isdir("/proc/self/cwd"), reason="needs a path that differs by process")
def test_a_temporary_directory_that_workers_cannot_see_is_named(client, tmp_path, monkeypatch):
    data = bochner.ingest(FRAME[["x", "y"]], tmp_path / "store", target="y", split="order")
    forecaster = Forecaster(params={"n_basis": 16, "gamma": 0.1, "alpha": 1})
    monkeypatch.chdir(tmp_path)
    with dask.config.set({"temporary-directory": "/proc/self/cwd"}):
        assert forecaster.fit(data).forecast(2).shape == (2, 1)
        monkeypatch.setattr(series, "MAX_IN_MEMORY_CELLS", 0)
        monkeypatch.setattr(shuffle, "MAX_IN_MEMORY_BYTES", 0)
        with pytest.raises(BochnerError, match="temporary-directory"):
            forecaster.fit(data)
        with pytest.raises(BochnerError, match="temporary-directory"):
            bochner.MLPRegressor(epochs=1).fit(da.from_array(VALUES), TARGETS)
    expected = forecaster.forecast(2)
    np.testing.assert_allclose(forecaster.fit(data).forecast(2), expected)
