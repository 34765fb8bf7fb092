"""A stored number does not depend on other rows."""

import numpy as np
import pandas as pd
import pytest
import zarr

import bochner


def generate_table(seed):
    rng = np.random.default_rng(seed)
    columns = {
        "amount": rng.uniform(0, 100, 300),
        "seconds": 1_700_000_000 + rng.uniform(0, 60, 300),
        "serial": 2.0**52 + rng.integers(0, 1000, 300),
        "latitude": 47.6 + 1e-5 * rng.normal(size=300),
        "ratio": 1 + 1e-9 * rng.normal(size=300),
    }
    return pd.DataFrame(columns)


def read_values(dataset):
    block = dataset.all.rows.collect()
    return block.X[np.argsort(block.row)]


@pytest.mark.parametrize("seed", range(2))
def test_changing_one_cell_changes_no_other(seed, tmp_path):
    table, rng = generate_table(seed), np.random.default_rng(seed)
    before = read_values(bochner.ingest(table, tmp_path / "s"))
    for column, value in enumerate(rng.permutation([9_999_999_999, 0, -999, 1e30, np.nan])):
        changed, row = table.copy(), rng.integers(300)
        changed.iloc[row, column] = value
        expected = before.copy()
        expected[row, column] = value
        np.testing.assert_array_equal(read_values(bochner.ingest(changed, tmp_path / "s", overwrite=True)), expected)


@pytest.mark.parametrize("sentinel", [0, -999, 9_999_999_999])
def test_large_and_narrow_columns_are_exact_beside_a_majority_of_sentinels(sentinel, tmp_path):
    table = generate_table(0)
    table[:200] = sentinel
    stored = read_values(bochner.ingest(table, tmp_path / "s"))
    np.testing.assert_array_equal(stored[:, 1:], table.iloc[:, 1:])
    np.testing.assert_array_equal(stored[200:, 0], table.amount[200:].astype(np.float32))


def test_appended_values_keep_their_precision_at_any_magnitude(tmp_path):
    table = generate_table(0)[["amount", "latitude"]]
    added = pd.DataFrame({"amount": [1_700_000_001.0], "latitude": [47.600001]})
    before = read_values(bochner.ingest(table, tmp_path / "s"))
    np.testing.assert_array_equal(
        read_values(bochner.ingest(added, tmp_path / "s", append=True)), [*before, *added.values]
    )


def test_plain_zarr_reads_the_float64_columns(tmp_path):
    table = generate_table(0)
    assert bochner.ingest(table[["amount"]], tmp_path / "small").train.X.dtype == np.float32
    assert bochner.ingest(table, tmp_path / "s").train.X.dtype == np.float64
    root = zarr.open_group(tmp_path / "s", mode="r")
    ((name, columns),) = root.attrs["bochner"]["precise_columns"].items()
    expected = table.to_numpy()[root[f"segments/{name}/train/row"][:]]
    np.testing.assert_array_equal(root[f"segments/{name}/train/X"][:], expected.astype(np.float32))
    np.testing.assert_array_equal(root[f"segments/{name}/train/X_float64"][:], expected[:, columns])
    assert columns == [1, 2, 3, 4]
