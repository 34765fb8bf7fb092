"""The user's validation rows, declared categories, callbacks and an LS-SVM's warm start."""

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import compute_rms, generate_sales, generate_waves
from sklearn.base import clone

import bochner
from bochner import BochnerError, HybridRegressor, LSSVMRegressor

SMALL_NETWORK = HybridRegressor(layers=[(8, 16)], epochs=4)
SMALL_ENSEMBLE = clone(SMALL_NETWORK).set_params(n_members=2, embeddings=True)


@pytest.mark.parametrize("model", [SMALL_NETWORK, SMALL_ENSEMBLE, LSSVMRegressor(n_basis=64)])
def test_validation_rows_are_scored_as_new_rows_are_and_calibrate_the_intervals(model):
    (X, y, _), (new, targets, _) = generate_sales(3000, shop_count=400), generate_sales(1000, shop_count=400, seed=1)
    rng = np.random.default_rng(0)
    targets, weights = targets + 3 * rng.standard_normal(1000), rng.uniform(1, 2, 1000)
    model = clone(model).fit(X, y, X_val=new[list(X)[::-1]], y_val=targets, sample_weight_val=weights)
    assert model.validation_metrics_ == pytest.approx(model.evaluate(new, targets, weights), rel=1e-4)
    lower, upper = model.predict_interval(new)
    assert np.mean((lower <= targets) & (targets <= upper)) == pytest.approx(0.9, abs=0.03)
    assert getattr(model, "plan_", None) is None or model.plan_.validation_fraction == 0


@pytest.mark.parametrize("alpha", [None, [1e-3, 1e4]])
def test_an_lssvm_selects_its_penalty_on_the_validation_rows(alpha):
    (X, y), (new, targets) = generate_waves(500), generate_waves(300, seed=1)
    fits = [
        LSSVMRegressor(n_basis=64, gamma=0.3, alpha=alpha).fit(X, y, X_val=new, y_val=own)
        for own in (targets, -targets)
    ]
    assert fits[0].alpha_ < 1 < 1000 < fits[1].alpha_


def test_mistakes_in_validation_rows_are_named():
    X, y = generate_waves(200)
    with pytest.raises(BochnerError, match="In the validation rows: X has 2 features"):
        clone(SMALL_NETWORK).fit(X, y, X_val=X[:, :2], y_val=y)
    with pytest.raises(BochnerError, match="y_val needs X_val"):
        clone(SMALL_NETWORK).fit(X, y, y_val=y)
    with pytest.raises(BochnerError, match="In the validation rows: The label"):
        bochner.LSSVMClassifier(n_basis=8).fit(X, np.arange(200) % 2, X_val=X, y_val=np.arange(200) % 3)


@pytest.mark.parametrize(
    ("convert", "declared"),
    [
        (pd.DataFrame, ["code"]),
        (pl.from_pandas, [1]),
        (pa.table, [False, True]),
        (np.asarray, [-1]),
        (lambda frame: da.from_array(frame.to_numpy(), 200), np.array([1])),
    ],
)
def test_declared_integer_columns_train_as_a_category_dtype_does(convert, declared):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.standard_normal(600), "code": rng.integers(0, 12, 600)})
    y, model = X.x + rng.standard_normal(12)[X.code], LSSVMRegressor(n_basis=64, gamma=0.05, alpha=0.01)
    new = X.assign(code=[99, *X.code[1:]])
    expected = clone(model).fit(X.astype({"code": "category"}), y).predict(new.astype({"code": "category"}))
    model.set_params(categorical_features=declared).fit(convert(X), y.to_numpy())
    for rows in (convert(new), new.to_numpy()):
        np.testing.assert_allclose(np.asarray(model.predict(rows)), expected, atol=1e-3)


def test_unknown_declared_categories_are_named(susy_store):
    frame = pd.DataFrame({"code": [1, 2, 3]})
    for declared, message in [(["cod"], "Did you mean 'code'"), ([1], "X has 1 columns"), ([True, False], "2 entries")]:
        with pytest.raises(BochnerError, match=message):
            LSSVMRegressor(categorical_features=declared).fit(frame, [1, 2, 3])
    with pytest.raises(BochnerError, match="Ingest it with `categorical='x0'`"):
        bochner.LSSVMClassifier(categorical_features=["x0"]).fit(susy_store)


@pytest.mark.parametrize(("model", "member_count"), [(SMALL_NETWORK, 1), (SMALL_ENSEMBLE, 2)])
def test_callbacks_see_each_epoch_and_can_stop_training(model, member_count, tmp_path):
    (X, y), records = generate_waves(2000), []
    observed = clone(model).set_params(callbacks=[lambda record: records.append(record)]).fit(X, y)
    assert [record["epoch"] for record in records[: 2 * member_count]] == [1] * member_count + [2] * member_count
    assert records[-1]["epoch"] == 4
    assert {"loss", "validation_loss"} <= records[0].keys()
    observed.save(tmp_path / "a.model")
    np.testing.assert_array_equal(bochner.load(tmp_path / "a.model").predict(X), clone(model).fit(X, y).predict(X))
    assert clone(model).set_params(callbacks=[lambda record: record["epoch"] == 2]).fit(X, y).n_iter_ == 2


def test_a_warm_lssvm_keeps_its_choices_and_learns_from_all_given_rows():
    (X, y, _), (new, _, signal) = generate_sales(12_000, shop_count=200), generate_sales(1000, shop_count=200, seed=1)
    model = LSSVMRegressor(n_basis=128, warm_start=True).fit(X[:2000], y[:2000])
    choices, error = model.best_params_, compute_rms(model.predict(new) - signal)
    assert model.fit(X, y).best_params_ == choices
    assert compute_rms(model.predict(new) - signal) < 0.9 * error
