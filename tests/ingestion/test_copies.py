"""Copies of a row stay on one side of every split; rows that repeat by chance are split like any others."""

from collections import Counter

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from helpers import read_store_contents
from scipy import sparse

import bochner
from bochner import LSSVMClassifier, LSSVMRegressor
from bochner.data import copies
from bochner.data.blocks import Block
from bochner.data.copies import group_copies
from bochner.data.fingerprints import compute_fingerprints
from bochner.features.kernels import Kernel
from bochner.ingestion import copy_split, hash_index
from bochner.inputs.conversion import to_rows
from bochner.readers import source
from bochner.solvers.lssvm.dual import compute_kernel_matrix, iter_dual_path
from bochner.tuning.folds import compute_fold_ranges, split_fold


def generate_table(seed, distinct_count=300, max_copies=4):
    """Shuffled rows with copies. `original` is equal for copies only; `ref` and `w` differ between them."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(distinct_count, 3)), columns=list("abc")).assign(
        town=rng.choice(["Gent", "Leuven", "Mons"], distinct_count),
        seconds=1_700_000_000 + rng.integers(0, 1000, distinct_count),
        y=rng.choice(["p", "q", "r"], distinct_count, p=[0.7, 0.25, 0.05]),
    )
    table.loc[::7, "b"] = np.nan
    original = rng.permutation(np.repeat(table.index, rng.integers(1, max_copies + 1, distinct_count)))
    table = table.loc[original].reset_index(drop=True)
    return table.assign(ref=[f"r{k}" for k in table.index], w=rng.uniform(1, 2, len(table))), original


def assert_copies_share_side_and_key(dataset, original):
    training, test = dataset.train.rows.collect(), dataset.test.rows.collect()
    assert sorted([*training.row, *test.row]) == list(range(len(original)))
    assert not set(original[training.row]) & set(original[test.row])
    assert (pd.Series(training.fold_key).groupby(original[training.row]).nunique() == 1).all()


@pytest.mark.parametrize("seed", range(3))
def test_copies_in_several_files_share_a_side_and_a_fold(seed, tmp_path):
    table, original = generate_table(seed)
    table[:300].to_csv(tmp_path / "part-0.csv", index=False)
    table[300:].assign(town=table.town.str.upper()).to_csv(tmp_path / "part-1.csv", index=False)
    dataset = bochner.ingest(tmp_path / "part-*.csv", tmp_path / "s", target="y", weight="w", id="ref", seed=seed)
    assert_copies_share_side_and_key(dataset, original)
    test_counts = table.y[dataset.test.rows.collect().row].value_counts()
    assert (test_counts - 0.2 * table.y.value_counts()).abs().max(skipna=False) <= 4
    for span in compute_fold_ranges(dataset.train.rows, 5):
        training, validation = (rows.collect() for rows in split_fold(dataset.train.rows, span))
        assert not set(original[training.row]) & set(original[validation.row])
        assert len(validation) == pytest.approx(len(dataset.train) / 5, rel=0.15)


@pytest.mark.parametrize("sample_size", [1 << 16, 200])
def test_the_split_of_copies_does_not_depend_on_pieces(sample_size, tmp_path, monkeypatch):
    table, original = generate_table(3)
    options = {"target": "y", "weight": "w", "id": "ref"}
    monkeypatch.setattr(copies, "_SAMPLE_SIZE", sample_size)
    expected = read_store_contents(bochner.ingest(table, tmp_path / "whole", **options))
    monkeypatch.setattr(source, "PARTITION_CELLS", 1000)
    dataset = bochner.ingest(table, tmp_path / "pieces", chunk_rows=200, **options)
    assert read_store_contents(dataset) == expected
    assert_copies_share_side_and_key(dataset, original)


def test_copies_are_found_when_no_piece_holds_two(tmp_path, monkeypatch):
    monkeypatch.setattr(hash_index, "_TASK_HASHES", 100)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=list("aby"))
    dataset = bochner.ingest([table, table[::-1]], tmp_path / "s", target="y")
    assert_copies_share_side_and_key(dataset, np.r_[0:200, 199:-1:-1])
    assert len(dataset.test) == 80


@pytest.mark.parametrize("first_has_copies", [False, True])
def test_appended_copies_join_the_stored_rows(first_has_copies, tmp_path, monkeypatch):
    table, original = generate_table(4)
    order = np.arange(len(table)) if first_has_copies else np.argsort(pd.Series(original).duplicated(), kind="stable")
    table, original = table.iloc[order], original[order]
    before = bochner.ingest(table[:200], tmp_path / "s", target="y", weight="w", id="ref").test.rows.collect().row
    bochner.ingest(table[200:400], tmp_path / "s", append=True)
    monkeypatch.setattr(source, "PARTITION_CELLS", 1000)
    monkeypatch.setattr(copy_split, "_JOIN_ROWS", 100)
    dataset = bochner.ingest(table[400:], tmp_path / "s", append=True)
    assert_copies_share_side_and_key(dataset, original)
    assert set(before) <= set(dataset.test.rows.collect().row)
    assert len(dataset.test) == pytest.approx(0.2 * len(table), rel=0.2)


def generate_discrete_table(kind):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, [4, 5, 3], (3000, 3))
    noisy_labels = (codes.sum(axis=1) + rng.normal(size=3000) > 4).astype(int)
    products = rng.integers(0, 100, 3000)
    X, y = {
        "grid": (codes * 0.37 - 0.5, noisy_labels),
        "one-hot": (pd.get_dummies(pd.DataFrame(codes).astype(str), dtype=int), codes.sum(axis=1) % 3),
        "one code": (products, products % 2),
        "dependent columns": (rng.normal(size=(100, 6))[products], noisy_labels),
        "ratings": (codes, codes[:, 0] + noisy_labels + 0.5),
    }[kind]
    return pd.DataFrame(X).add_prefix("x").assign(y=y)


@pytest.mark.parametrize("kind", ["grid", "one-hot", "one code", "dependent columns", "ratings"])
def test_chance_repeats_are_split_as_distinct_rows_are(kind, tmp_path):
    table = generate_discrete_table(kind)
    options = {"target": "y", "task": "regression" if kind == "ratings" else "classification"}
    actual = bochner.ingest(table, tmp_path / "repeats", **options).train.rows.collect()
    expected = bochner.ingest(table.assign(z=table.index / 7), tmp_path / "distinct", **options).train.rows.collect()
    np.testing.assert_array_equal(actual.row, expected.row)
    np.testing.assert_array_equal(actual.fold_key, expected.fold_key)


def test_copies_are_told_by_a_continuous_target_alone(tmp_path):
    table = generate_discrete_table("grid")[:300].assign(y=np.random.default_rng(0).normal(size=300))
    dataset = bochner.ingest(pd.concat([table] * 3), tmp_path / "s", target="y")
    assert_copies_share_side_and_key(dataset, np.tile(np.arange(300), 3))


def test_copies_in_a_test_file_are_counted(tmp_path):
    table = generate_table(5, max_copies=1)[0].drop(columns=["ref", "w"])
    table[:200].to_csv(tmp_path / "train.csv", index=False)
    table[170:].to_csv(tmp_path / "test.csv", index=False)
    dataset = bochner.ingest(tmp_path / "train.csv", tmp_path / "s", target="y", test=str(tmp_path / "test.csv"))
    assert (len(dataset.train), len(dataset.test)) == (200, 130)
    assert "(30 test rows)" in dataset.describe()["notes"][-1]


@pytest.mark.parametrize("seed", range(3))
def test_arrays_in_any_container_get_the_same_fold_keys(seed):
    rng = np.random.default_rng(seed)
    original = rng.integers(0, 200, 600)
    X = (rng.normal(size=(200, 8)).astype(np.float32) * (rng.random((200, 8)) < 0.8))[original]
    y = rng.integers(0, 3, 200)[original]
    inputs = [X, X.astype(float), sparse.csr_array(X), da.from_array(X, chunks=170), da.from_array(X, chunks=(600, 3))]
    keys = [
        group_copies(to_rows(LSSVMClassifier().input_spec, features, y, None, seed)[0], seed).collect().fold_key
        for features in inputs
    ]
    assert (pd.Series(keys[0]).groupby(original).nunique() == 1).all()
    assert np.mean(keys[0] >= 0.8) == pytest.approx(0.2, abs=0.03)
    for other in keys[1:]:
        np.testing.assert_allclose(other, keys[0], rtol=1e-6)


def test_leave_one_out_scores_equal_those_of_refits_without_any_copy():
    rng = np.random.default_rng(0)
    original, weights = rng.integers(0, 12, 30), rng.uniform(1, 2, 30)
    block = Block(rng.normal(size=(12, 2))[original], rng.normal(size=(12, 1))[original], weights, original / 12)
    matrix = compute_kernel_matrix(Kernel("rbf", 0.5), block)
    actual = next(iter_dual_path(matrix, block, np.array([0.1]))).out_of_sample_predictions.X
    for row in range(30):
        kept = original != original[row]
        system = np.pad(matrix[np.ix_(kept, kept)] + np.diag(0.1 / weights[kept]), (0, 1), constant_values=1)
        system[-1, -1] = 0
        solution = np.linalg.solve(system, np.append(block.y[kept], 0))
        assert actual[row, 0] == pytest.approx(np.append(matrix[row, kept], 1) @ solution)


def generate_regression(row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 5))
    return X, X[:, 0] + X[:, 1] + rng.normal(size=row_count)


def measure_coverage(model, X, y):
    lower, upper = model.predict_interval(X, 0.9)
    return np.mean((lower <= y) & (y <= upper))


@pytest.mark.parametrize(
    ("copy_count", "parameters"),
    [
        (3, {"n_basis": 256}),
        (3, {"features": "exact", "gamma": 1.0, "alpha": 0.01}),
        (3, {"features": "exact", "solver": "cg", "gamma": 1.0, "alpha": 0.1}),
        (40, {"n_basis": 128, "gamma": 0.5, "alpha": 0.1}),
    ],
)
def test_intervals_cover_new_rows_despite_copies(copy_count, parameters):
    X, y = generate_regression(150, 0)
    model = LSSVMRegressor(**parameters).fit(np.tile(X, (copy_count, 1)), np.tile(y, copy_count))
    assert measure_coverage(model, *generate_regression(1000, 1)) == pytest.approx(0.9, abs=0.08)


def test_integer_weights_select_the_same_model_as_copies():
    (X, y), counts = generate_regression(80, 0), np.arange(80) % 3 + 1
    weighted = LSSVMRegressor(features="exact", gamma="shared").fit(X, y, counts)
    repeated = LSSVMRegressor(features="exact", gamma="shared").fit(X.repeat(counts, axis=0), y.repeat(counts))
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-5)
    assert weighted.score(*generate_regression(1000, 1)) > 0.5


@pytest.mark.parametrize("parameters", [{"features": "exact"}, {"n_basis": 256}, {"n_basis": 1024}])
def test_intervals_cover_new_groups(parameters, tmp_path):
    X, y = generate_regression(150, 0)
    noise = 0.01 * np.random.default_rng(2).normal(size=(600, 5))
    table = pd.DataFrame(np.tile(X, (4, 1)) + noise).add_prefix("x").assign(y=np.tile(y, 4), g=np.arange(600) % 150)
    dataset = bochner.ingest(table, tmp_path / "s", target="y", group="g", test_fraction=0)
    model = LSSVMRegressor(gamma=0.5, alpha=0.01, **parameters).fit(dataset.train)
    assert measure_coverage(model, *generate_regression(1000, 1)) > 0.75


def test_rows_of_one_query_share_a_side_and_a_fold(tmp_path):
    (tmp_path / "ranking.svm").write_text("".join(f"{k % 3} qid:{k % 40} 1:{k / 7} 2:{k % 5}\n" for k in range(400)))
    assert_copies_share_side_and_key(bochner.ingest(tmp_path / "ranking.svm", tmp_path / "s"), np.arange(400) % 40)


def test_a_sample_of_batches_equals_the_sample_of_all_rows(monkeypatch):
    monkeypatch.setattr(copies, "_SAMPLE_SIZE", 200)
    rng = np.random.default_rng(0)
    records = compute_fingerprints(Block(rng.integers(0, 40, (5000, 2)) / 2, (rng.random(5000) < 0.01).astype(int)))
    actual = copies.RowSample.from_batches(np.array_split(records, 30), 2).records
    np.testing.assert_array_equal(actual, copies.RowSample.from_fingerprints(records, 2).records)


@pytest.mark.parametrize("key_limit", [50, 2**64 - 1])
def test_a_hash_table_agrees_with_a_dictionary(key_limit):
    keys = np.random.default_rng(0).integers(0, key_limit, 2000, np.uint64, endpoint=True)
    counts = Counter(keys[:40].tolist() * 2)
    table = copies.HashTable.from_items(np.tile(keys[:40], 2), np.ones(80))
    assert table.get(keys).tolist() == [counts[key] for key in keys.tolist()]
