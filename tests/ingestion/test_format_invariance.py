"""A generated table gives the same store and predictions from every file format and partitioning."""

import h5py
import numpy as np
import pandas as pd
import pytest
import uproot
import zarr
from helpers import read_store_contents

import bochner

ROW_COUNT = 90


def generate_table(rng, is_numeric):
    """The column order is alphabetical, as HDF5 and Zarr list their arrays."""
    frame = pd.DataFrame({"a": rng.normal(size=ROW_COUNT), "b": rng.integers(-50, 50, ROW_COUNT)})
    frame["c"] = np.where(np.arange(ROW_COUNT) < rng.integers(5, 40), np.nan, rng.lognormal(size=ROW_COUNT))
    if not is_numeric:
        frame["d"] = rng.choice(["Gent", "Liège", "São Paulo"], ROW_COUNT)
        frame["e"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 10**7, ROW_COUNT), unit="s")
    frame["y"] = frame.a + frame.b / 50
    return frame.round(dict.fromkeys("acy", 6))


def write_part(frame, path, file_format):
    arrays = {name: frame[name].to_numpy() for name in frame}
    match file_format:
        case "csv":
            frame.to_csv(path, index=False)
        case "jsonl":
            frame.to_json(path, orient="records", lines=True, date_format="iso")
        case "parquet":
            frame.to_parquet(path, index=False, row_group_size=7)
        case "npz":
            np.savez(path, **arrays)
        case "npy":
            np.save(path, frame.to_records(index=False))
        case "h5":
            with h5py.File(path, "w") as file:
                file.update(arrays)
        case "zarr":
            zarr.save_group(path, **arrays)
        case "root":
            with uproot.recreate(path) as file:
                file.mktree("events", arrays)


@pytest.mark.parametrize("seed", range(4))
def test_stores_and_predictions_do_not_depend_on_format_or_partitioning(seed, cli, tmp_path):
    rng, is_numeric = np.random.default_rng(seed), seed % 2 == 0
    frame = generate_table(rng, is_numeric)
    expected = bochner.ingest(frame, "expected.zarr", target="y")
    model = bochner.LSSVMRegressor(n_basis=16, gamma=0.1, alpha=1.0).fit(expected.train)
    model.save("model")
    predictions = model.predict(frame.drop(columns="y"))
    for file_format in ["csv", "jsonl", "parquet", *["npz", "npy", "h5", "zarr", "root"] * is_numeric]:
        (tmp_path / file_format).mkdir()
        # Equal bounds give empty parts, and the numbers of the parts cross from one digit to two.
        bounds = [0, *np.sort(rng.choice([0, 1, 2, 30, 31, 60, 89], rng.integers(1, 5))), ROW_COUNT]
        for index in range(len(bounds) - 1):
            part = frame[bounds[index] : bounds[index + 1]]
            write_part(part, tmp_path / file_format / f"part.{index + 9}.{file_format}", file_format)
        dataset = bochner.ingest(file_format, f"{file_format}.zarr", target="y")
        assert read_store_contents(dataset) == read_store_contents(expected), (file_format, bounds)
        outcome = cli("predict", "model", file_format, "--out", f"{file_format}.parquet")
        assert outcome.exit_code == 0, outcome.stderr
        np.testing.assert_allclose(pd.read_parquet(f"{file_format}.parquet").prediction, predictions, atol=1e-5)
