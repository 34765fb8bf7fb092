"""Attributions against exact Shapley values and known terms, and the background that they are relative to."""

from itertools import product
from math import comb

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from helpers import compute_rms, generate_rings, generate_sales, generate_waves

import bochner
from bochner import BochnerError, HybridRegressor, LSSVMClassifier, LSSVMRegressor
from bochner.data.schema import Column, Schema
from bochner.explanation.background import summarize_rows
from bochner.explanation.drift import measure_drift

X, Y, _ = generate_sales(4000, shop_count=30)


@pytest.fixture(scope="module")
def model():
    return LSSVMRegressor(n_basis=256).fit(X, Y)


def compute_exact_shapley_values(predict, rows, background):
    count, values = rows.shape[1], np.zeros(rows.shape)
    for mask in map(np.array, product([False, True], repeat=count)):
        mean = predict(np.where(mask, rows[:, None], background).reshape(-1, count)).reshape(len(rows), -1).mean(axis=1)
        size = mask.sum()
        values += np.outer(mean, [1 / comb(count - 1, size - 1) if own else -1 / comb(count - 1, size) for own in mask])
    return values / count


def test_attributions_are_close_to_exact_shapley_values():
    features, y = generate_waves(1000, columns=4)
    fitted, rows, background = LSSVMRegressor(n_basis=256).fit(features, y), features[:40], features[-128:]
    expected = compute_exact_shapley_values(fitted.predict, rows, background)
    actual = fitted.explain_predictions(rows, background=background)
    assert compute_rms(actual.to_numpy()[:, :-1] - expected) < 0.1 * compute_rms(expected)
    np.testing.assert_allclose(actual.baseline, fitted.predict(background).mean(), atol=1e-5)


def test_attributions_recover_additive_terms_and_sum_to_the_prediction(model):
    rows = X[:400].set_axis(range(1000, 1400))
    frame = model.explain_predictions(rows)
    assert (list(frame), frame.index[0]) == ([*X, "baseline"], 1000)
    np.testing.assert_allclose(frame.sum(axis=1), model.predict(rows), atol=1e-4)
    effects = np.random.default_rng(99).standard_normal(30)[rows.shop.str[1:].astype(int)]
    for name, term in {"shop": effects, "day": rows.day.dt.day_of_week >= 5, "price": rows.price > 0.3}.items():
        assert np.corrcoef(frame[name], term)[0, 1] > 0.9, name
    importance = model.compute_feature_importance(rows)
    assert (importance.index[0], importance.index[-1]) == ("shop", "size")
    np.testing.assert_allclose(importance[list(X)], frame[list(X)].abs().mean(), atol=1e-5)


def test_a_row_gets_the_same_attributions_from_every_input_and_a_saved_model(model, tmp_path, client):
    rows = X[:60].mask(np.eye(60, 4, dtype=bool)).assign(shop=["unseen", *X.shop[1:60]])
    expected = model.explain_predictions(rows).to_numpy()
    np.testing.assert_allclose(expected.sum(axis=1), model.predict(rows), atol=1e-4)
    model.save(tmp_path / "a.model")
    split = bochner.ingest(rows[list(X)[::-1]], tmp_path / "rows.zarr", categorical="shop").all
    results = [
        bochner.load(tmp_path / "a.model").explain_predictions(rows[::-1])[::-1],
        model.explain_predictions(pl.from_pandas(rows)).to_pandas(),
        model.explain_predictions(dd.from_pandas(rows, 3)).compute(),
        model.explain_predictions(split).compute().iloc[np.argsort(split.source_row.compute())],
    ]
    for result in results:
        np.testing.assert_allclose(result, expected, atol=1e-4)


@pytest.mark.parametrize("class_count", [2, 3])
def test_class_attributions_sum_to_the_decision_function(class_count):
    features, y = generate_rings(300, class_count)
    fitted = LSSVMClassifier(n_basis=64).fit(features, y)
    scores = fitted.decision_function(features)
    scores = np.c_[-scores, scores] if class_count == 2 else scores
    default = scores[:, 1] if class_count == 2 else scores.max(axis=1)
    np.testing.assert_allclose(fitted.explain_predictions(features).sum(axis=1), default, atol=1e-5)
    np.testing.assert_allclose(fitted.explain_predictions(features, output=0).sum(axis=1), scores[:, 0], atol=1e-5)
    with pytest.raises(BochnerError, match="output=7` is not among the classes"):
        fitted.explain_predictions(features, output=7)


def test_a_log_link_explains_the_logarithm_of_one_column():
    features = np.random.default_rng(0).standard_normal((300, 1))
    fitted = HybridRegressor(layers=[(4, 8)], loss="gamma", epochs=2).fit(features, 50 * np.exp(features[:, 0]))
    np.testing.assert_allclose(np.exp(fitted.explain_predictions(features).sum(axis=1)), fitted.predict(features))


def test_the_background_has_the_rows_quantiles_and_correlations_but_none_of_the_rows():
    rows = np.random.default_rng(0).standard_normal((4000, 3)) @ np.array([[1, 2, 0], [0, 1, 0], [0, 0, 1]])
    background = summarize_rows(rows, 256)
    np.testing.assert_allclose(
        np.quantile(background, [0.1, 0.5], axis=0), np.quantile(rows, [0.1, 0.5], axis=0), atol=0.05
    )
    np.testing.assert_allclose(np.corrcoef(background.T), np.corrcoef(rows.T), atol=0.2)
    assert not (background[:, None] == rows).all(axis=2).any()


def test_drift_names_the_columns_that_moved():
    rng = np.random.default_rng(0)
    columns = [Column(name) for name in ("same", "shifted", "flag", "missing")]
    schema = Schema((*columns, Column("town", "category", categories=("a", "b", "c"))))
    before, after = (
        np.c_[rng.standard_normal((4000, 2)), rng.random((4000, 2)) < 0.05, rng.integers(0, 3, 4000)] for _ in range(2)
    )
    assert max(record["index"] for record in measure_drift(schema, summarize_rows(before, 256), after)) < 0.02
    after[:, 1], after[:2000, 2:] = after[:, 1] + 1, [1, np.nan, -1]
    records = {record["column"]: record for record in measure_drift(schema, summarize_rows(before, 256), after)}
    assert [name for name, record in records.items() if record["index"] < 0.25] == ["same"]
    assert records["shifted"]["index"] == pytest.approx(0.95, abs=0.1)  # 1 for unbinned unit normals, 1 apart
    assert (records["missing"]["missing"], records["town"]["typical"][1]) == ([0, 0.5], "(rare or unseen)")
