"""Target statistics equal their dense formulas, and no row's own target reaches its inputs."""

from functools import reduce

import numpy as np
import pandas as pd
import pytest
from helpers import compute_rms, generate_sales
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import bochner
from bochner.inputs.training import to_training_data
from bochner.preprocessing.calendar import compute_calendar_parts
from bochner.preprocessing.knots import locate_in_knots, select_knots
from bochner.preprocessing.table_fitting import fit_table
from bochner.preprocessing.target_statistics import ColumnGroups, FoldRule, FoldSums

GROUPS = [(0,), (0, 1)]


@given(st.integers(1, 7), st.booleans(), st.sampled_from([0.8, 1.0]))
def test_out_of_fold_means_match_the_dense_formula_for_any_chunking(chunk_count, is_temporal, validation_min_key):
    rng, rule = np.random.default_rng(0), FoldRule(validation_min_key, is_temporal)
    codes, targets, weights = rng.integers(0, 6, (200, 2)), rng.standard_normal((200, 1)), rng.random(200)
    fold_keys, groups = rng.random(200), ColumnGroups.from_columns(GROUPS, 2)
    folds = rule.assign_folds(fold_keys)
    chunks = np.array_split(np.arange(200), chunk_count)
    parts = (FoldSums.from_rows(groups.compute_keys(codes[i]), folds[i], targets[i], weights[i]) for i in chunks)
    sums = reduce(FoldSums.merge, parts)
    statistics = sums.exclude_own_folds(sums.build_statistics(groups), rule)
    actual = 1.5 * np.sinh(statistics(codes, folds) / 1.5) * statistics.scale.ravel() + statistics.center.ravel()

    is_other_fold = folds[:, None] > folds if is_temporal else folds[:, None] != folds
    for index, group in enumerate(GROUPS):
        is_equal = (codes[:, None, group] == codes[:, group]).all(axis=2)
        visible = weights * (is_equal & is_other_fold & (fold_keys < validation_min_key))
        expected = visible @ targets[:, 0] / (visible.sum(axis=1) + 2)
        np.testing.assert_allclose(actual[:, 2 * index + 1], expected, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"group": "customer"}, {"split": "order"}])
def test_a_target_reaches_no_input_of_its_own_row_or_group_or_of_earlier_rows(options, tmp_path):
    X, y, _ = generate_sales(3000, shop_count=30)
    frame = X.drop(columns="day").assign(y=y)
    frame = frame.assign(customer=np.arange(3000) // 10) if "group" in options else frame
    dataset, model = bochner.ingest(frame, tmp_path / "store.zarr", target="y", **options), bochner.LSSVMRegressor()
    data = to_training_data(model.input_spec, model.validate_config(), dataset)[0]
    table, rule = fit_table(data, 0, has_embeddings=False), FoldRule(is_temporal="split" in options)
    rows, source_rows = data.rows.collect(), dataset.train.source_row.compute()
    index = np.argsort(source_rows)[len(rows) // 2]

    def change_target(block):
        is_marked = (rows.X[index] == block.X).all(axis=1) if block.X.shape[1] == rows.X.shape[1] else False
        return type(block)(**vars(block) | {"y": block.y + 100 * np.reshape(is_marked, (-1, 1))})

    def encode_inputs(own):
        return table.encode_out_of_fold(own, rule).encode_rows(np.float64).collect().X

    is_changed = (encode_inputs(data) != encode_inputs(data.map_blocks(change_target))).any(axis=1)
    is_protected = source_rows == source_rows[index]
    if "group" in options:
        is_protected = source_rows // 10 == source_rows[index] // 10
    elif "split" in options:
        is_protected = source_rows <= source_rows[index]
    assert is_changed.any()
    assert not is_changed[is_protected].any()


@pytest.mark.parametrize(
    "model", [bochner.HybridClassifier(n_members=2, epochs=2), bochner.LSSVMClassifier(n_basis=128)]
)
def test_shuffled_targets_with_an_id_like_category_score_at_chance(model):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"key": pd.Categorical(rng.integers(0, 12_000, 24_000)), "x": rng.standard_normal(24_000)})
    y = rng.integers(0, 2, 24_000)
    probabilities = model.fit(X[:16_000], y[:16_000]).predict_proba(X[16_000:])[:, 1]
    assert abs(roc_auc_score(y[16_000:], probabilities) - 0.5) < 0.025
    assert np.abs(probabilities - 0.5).mean() < 0.04
    assert all(record["validation_loss"] > 0.685 for record in getattr(model, "history_", []))


@pytest.mark.parametrize("model", [bochner.HybridRegressor(n_members=2, epochs=8), bochner.LSSVMRegressor(n_basis=256)])
def test_models_learn_more_than_256_categories_and_weekdays(model):
    X, y, _ = generate_sales(12_000, shop_count=600)
    new, _, signal = generate_sales(2000, shop_count=600, seed=1)
    assert compute_rms(model.fit(X, y).predict(new) - signal) < 0.35  # ignoring weekdays alone costs 0.45
    assert np.isfinite(model.predict(new[:2].assign(shop=["unseen", None], day=pd.NaT, price=np.nan))).all()


def test_an_informative_pair_of_columns_is_learned():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 30, (12_000, 2))
    X, y = pd.DataFrame(codes, columns=["a", "b"]).astype("category"), rng.standard_normal((30, 30))[*codes.T]
    X["noise"] = rng.standard_normal(len(X))
    assert bochner.LSSVMRegressor(n_basis=128).fit(X[:10_000], y[:10_000]).score(X[10_000:], y[10_000:]) > 0.9


def test_a_table_of_only_rare_values_trains():
    X = pd.DataFrame({"key": pd.Categorical(np.arange(110_000))})
    model = bochner.LSSVMRegressor(n_basis=16).fit(X, np.random.default_rng(0).standard_normal(len(X)))
    assert np.abs(model.predict(X[:100])).max() < 0.2


def test_calendar_parts_match_pandas():
    seconds = np.random.default_rng(0).integers(-(2**31), 2**32, 500)
    times, periods = pd.to_datetime(seconds, unit="s"), np.array([12, 31, 7, 24])
    expected = np.column_stack([times.month - 1, times.day - 1, times.day_of_week, seconds % 86_400 / 3600])
    actual = compute_calendar_parts(seconds.astype(float)) * periods / 12**0.5 + (periods - 1) / 2
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_knot_positions_match_linear_interpolation():
    values = np.random.default_rng(0).lognormal(size=500).round(1)
    knots, X = select_knots(values[:300], 16), np.column_stack([values, np.zeros(500)])
    locate_in_knots(X, np.array([0]), knots[None], 1)
    finite = knots[np.isfinite(knots)]
    np.testing.assert_allclose(X[:, 1], np.interp(values, finite, np.arange(len(finite))))
