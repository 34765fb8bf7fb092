"""Columns that a format rules out as features, and inputs that an output must not replace."""

import numpy as np
import pandas as pd
import pytest

import bochner
from bochner import BochnerError


def test_a_libsvm_label_is_no_feature_beside_a_label_file(tmp_path):
    (source := tmp_path / "rows.libsvm").write_text("".join(f"{k % 2} 1:{k} 2:0.5\n" for k in range(20)))
    (labels := tmp_path / "labels.txt").write_text("".join(f"{k % 2}\n" for k in range(20)))
    assert bochner.ingest(source, tmp_path / "store.zarr", labels=labels).schema.names == ["f1", "f2"]


def test_keel_features_are_its_inputs(tmp_path):
    header = ["@relation r", *(f"@attribute {name} real" for name in "abcy"), "@inputs a, c", "@outputs y", "@data"]
    (source := tmp_path / "rows.dat").write_text("\n".join([*header, *(f"{k},{k}.5,1,{k}.5" for k in range(20))]))
    assert bochner.ingest(source, tmp_path / "store.zarr").schema.names == ["a", "c"]


def test_python_calls_do_not_write_over_their_inputs(tmp_path):
    frame = pd.DataFrame({"x": np.linspace(0, 1, 40), "y": np.linspace(1, 2, 40)})
    dataset = bochner.ingest(frame, store := tmp_path / "store.zarr", target="y")
    frame.to_csv(source := store / "rows.csv", index=False)
    with pytest.raises(BochnerError, match="is also the input"):
        bochner.ingest(source, store, target="y", overwrite=True)
    model = bochner.LSSVMRegressor(n_basis=8, gamma=1, alpha=1).fit(dataset.train)
    with pytest.raises(BochnerError, match="is also the input"):
        bochner.write_report(model, dataset, store / "zarr.json", overwrite=True)
    bochner.open_dataset(store).verify()


def test_a_forecast_needs_the_time_column_of_its_store(tmp_path):
    times = np.random.default_rng(0).permutation(60)
    frame = pd.DataFrame({"time": times, "x": 1.5, "y": np.sin(times)})
    dataset = bochner.ingest(frame, tmp_path / "store.zarr", target="y", time="time", drop="time", test_fraction=0)
    with pytest.raises(BochnerError, match="needs the time column 'time'"):
        bochner.Forecaster().fit(dataset.train)


def test_a_forecaster_refuses_input_names_for_an_array():
    with pytest.raises(BochnerError, match="X has no column names"):
        bochner.Forecaster(inputs=["pressure"]).fit(np.ones((20, 2)), np.arange(20.0))
