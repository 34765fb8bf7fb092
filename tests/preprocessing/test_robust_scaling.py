"""Outliers, heavy tails, missing values and extreme magnitudes, on generated data."""

from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

import bochner
from bochner import BochnerError, LSSVMClassifier, LSSVMRegressor
from bochner.data.blocks import Block
from bochner.data.collection import BlockCollection
from bochner.data.schema import Schema
from bochner.preprocessing.preprocessor import Preprocessor

FORMAT1 = Path(__file__).parents[1] / "fixtures" / "format-1-complete"
FIXED = {"n_basis": 128, "gamma": 0.1, "alpha": 0.01}
LATENT = np.random.default_rng(0).normal(size=(1500, 3))
NOISE = np.random.default_rng(1).normal(size=1500)
SIGNAL = LATENT[:, 0] + 0.5 * LATENT[:, 1] * LATENT[:, 2]


def replace_first_column(X, count, value):
    """Test rows are those from 1000, so they are never replaced."""
    X = X.copy()
    X[:count, 0] = value
    return X


def fit_preprocessor(X, weight=None, y=None):
    rows = BlockCollection.from_block(Block(X, y, weight), Schema.from_column_count(X.shape[1]))
    return Preprocessor.from_rows(rows, rows.compute_statistics(), scale=True)


def encode_rows(preprocessor, X):
    return preprocessor.array_encoders[np.dtype(float)].encode_dense(X)


def score_held_out(model, X, y):
    return model.fit(X[:1000], y[:1000]).score(X[1000:], y[1000:])


DISTORTED = {
    "one outlier": replace_first_column(LATENT, 1, 1e12),
    "sentinel": replace_first_column(LATENT, 40, -999),
    "majority sentinel": replace_first_column(LATENT, 600, -999),
    "scattered outliers": replace_first_column(LATENT, 20, np.geomspace(1e2, 1e30, 20)),
    "log-normal": np.exp(3 * LATENT),
    "negative shifted log-normal": 500 - np.exp(3 * LATENT),
    "log-normal with sentinel": replace_first_column(np.exp(3 * LATENT), 30, -1),
    "two heavy tails": np.sinh(3 * LATENT),
    "tiny": LATENT * 1e-200,
    "tiny log-normal": np.exp(3 * LATENT) * 1e-200,
    "huge": LATENT * 1e36,
}


@pytest.mark.parametrize("name", DISTORTED)
def test_distorted_features_are_learnt_by_classifiers_and_regressors(name):
    X = DISTORTED[name]
    assert score_held_out(LSSVMClassifier(**FIXED), X, SIGNAL > 0) > 0.9
    assert score_held_out(LSSVMRegressor(**FIXED), X, SIGNAL) > 0.9


@pytest.mark.parametrize("name", DISTORTED)
def test_scaling_is_increasing_and_invertible(name):
    X = np.sort(DISTORTED[name], axis=0)
    preprocessor = fit_preprocessor(X)
    encoded = encode_rows(preprocessor, X)
    np.testing.assert_array_equal(np.sign(np.diff(encoded, axis=0)), np.sign(np.diff(X, axis=0)))
    np.testing.assert_allclose(preprocessor.inverse_transform(encoded), X, rtol=1e-6)
    np.testing.assert_allclose(encoded.std(axis=0), 1, rtol=1e-6)
    assert np.isfinite(preprocessor.inverse_transform(np.full((1, 3), 1e3) * [[1], [-1]])).all()


@pytest.mark.parametrize("seed", range(5))
def test_well_behaved_columns_are_standardised(seed):
    rng, count = np.random.default_rng(seed), 2000
    clusters = rng.normal(size=count) + 20 * (rng.random(count) < 0.15)
    zero_inflated = rng.exponential(size=count) * (rng.random(count) < 0.3)
    X = np.column_stack([rng.normal(5, 2, count), rng.random(count), rng.poisson(4, count), clusters, zero_inflated])
    np.testing.assert_allclose(encode_rows(fit_preprocessor(X), X), (X - X.mean(axis=0)) / X.std(axis=0), atol=1e-12)


def test_zero_inflated_amounts_and_flags_with_an_outlier_are_learnt():
    amounts = np.where(LATENT > 0, np.exp(4 * LATENT).round(2), 0)
    assert score_held_out(LSSVMClassifier(**FIXED), amounts, LATENT[:, 0] > 0.5) > 0.95
    flags = replace_first_column(1.0 * (LATENT > 0), 1, 9_999_999)
    assert score_held_out(LSSVMClassifier(**FIXED), flags, LATENT[:, 0] > 0) == 1


@pytest.mark.parametrize("outlier_count", [0, 1])
def test_a_target_that_is_linear_in_long_tails_is_extrapolated(outlier_count):
    X = np.exp(2 * np.random.default_rng(2).normal(size=(1000, 12)))
    y = X.sum(axis=1) + NOISE[:1000]
    weight = np.where(np.arange(1000) < outlier_count, 1e-9, 1)  # the outlier has an effect on the scaling only
    model = LSSVMRegressor(kernel="linear", features="nystroem", n_basis=64, alpha=1e-3)
    model.fit(replace_first_column(X, outlier_count, 1e12), y, weight)
    assert model.score(X[1:], y[1:]) > 0.999


def test_an_outlier_outside_the_sample_is_compressed():
    X = np.random.default_rng(0).normal(size=(100_000, 1))
    sampled = BlockCollection.from_block(Block(X), Schema.from_column_count(1)).sample(20_000, 0).row
    y = X.copy()
    X[np.setdiff1d(np.arange(len(X)), sampled)[0]] = 1e9
    for targets in (None, y):
        encoded = encode_rows(fit_preprocessor(X, y=targets), X)
        np.testing.assert_allclose(np.quantile(encoded, [0.159, 0.841]), [-1, 1], atol=0.05)
        assert encoded.max() < 30


@pytest.mark.parametrize("name", ["sentinel", "log-normal", "log-normal with sentinel"])
def test_weights_equal_repeated_rows_in_any_order(name):
    X, rng = DISTORTED[name], np.random.default_rng(0)
    counts = rng.integers(0, 4, len(X))
    expected = encode_rows(fit_preprocessor(rng.permutation(X.repeat(counts, axis=0))), X)
    np.testing.assert_allclose(encode_rows(fit_preprocessor(X, counts / 7), X), expected, atol=1e-9)


def test_scaling_does_not_depend_on_chunks():
    X = np.exp(3 * np.random.default_rng(0).normal(size=(40_000, 2)))
    model = bochner.RandomFourierFeatures(n_components=8, gamma=1, scale=True)
    expected = model.fit(X).transform(X[:50])
    for chunk_rows in (7001, 25_000):
        np.testing.assert_allclose(model.fit(da.from_array(X, (chunk_rows, 2))).transform(X[:50]), expected, atol=1e-9)


def test_sparse_rows_stay_sparse_and_keep_a_column_with_an_outlier():
    X = sparse.random_array((1500, 400), density=0.005, rng=0).toarray()
    X[:, 0] = np.where(LATENT[:, 0] > 0, 5 + LATENT[:, 1], 0)
    X[0, 0] = 1e9
    preprocessor = fit_preprocessor(sparse.csr_array(X))
    encoded = preprocessor.array_encoders[np.dtype(float)](sparse.csr_array(X))
    assert encoded.nnz == np.count_nonzero(X)
    np.testing.assert_allclose(encoded.toarray(), encode_rows(preprocessor, X), atol=1e-12)
    np.testing.assert_allclose(encoded.toarray()[1:, 0], X[1:, 0] / X[1:, 0].std(), rtol=0.05)


def test_clustering_and_denoising_work_with_a_sentinel():
    labels = np.arange(600) % 2
    X = replace_first_column(np.column_stack([12 * labels, np.zeros(600)]) + LATENT[:600, :2], 1, -99_999)
    clusters = bochner.KernelSpectralClustering(n_clusters=2, n_basis=40).fit(X).predict(X[1:])
    assert adjusted_rand_score(labels[1:], clusters) > 0.95
    model = bochner.KernelPCA(n_components=20, n_basis=60).fit(X)
    assert np.median(np.abs(model.inverse_transform(model.transform(X[1:50])) - X[1:50])) < 0.2


@pytest.fixture(scope="module")
def table():
    labels = LATENT[:600, 0] > 0
    columns = {
        "colour": np.where(LATENT[:600, 1] > 0, "red", "blue"),
        "flag": np.where(labels, 1.0, np.nan),
        "amount": np.where(np.arange(600) % 10 == 1, np.nan, np.where(np.arange(600) % 50, 20 + NOISE[:600], 99_999)),
    }
    return pd.DataFrame(columns).assign(label=labels)


def test_a_store_and_its_plain_array_encode_missing_values_alike(table, tmp_path):
    dataset = bochner.ingest(table, tmp_path / "store", target="label")
    X, source = dataset.all.X.compute(), table.iloc[dataset.all.source_row.compute()]
    np.testing.assert_array_equal(X[:, 4:], source[["flag", "amount"]].isna())
    np.testing.assert_allclose(X[source.amount.isna(), 3], 20, atol=0.3)

    LSSVMClassifier(**FIXED).fit(dataset).save(tmp_path / "model")
    model = bochner.load(tmp_path / "model")
    assert model.score(dataset.test) == 1
    expected, is_complete = model.decision_function(source), source.notna().all(axis=1).to_numpy()
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-4)
    np.testing.assert_allclose(model.decision_function(X[is_complete, :4]), expected[is_complete], atol=1e-4)
    with pytest.raises(BochnerError, match="X has 5 features"):
        model.predict(X[:, :5])


@pytest.mark.parametrize("scale", [True, False])
def test_indicators_inherit_gamma_and_survive_partial_fit(table, scale):
    X, y = table[["flag", "colour"]], table.label
    model = LSSVMClassifier(n_basis=32, gamma=[0.5, 0.1], alpha=0.1, scale=scale).partial_fit(X[:300], y[:300])
    assert model.gamma_.tolist() == [0.5, 0.1, 0.1, 0.5]
    assert model.partial_fit(X[y], y[y]).score(X, y) == 1


def test_pre_images_have_no_indicator_columns(table):
    X = table[["flag", "amount"]]
    model = bochner.KernelPCA(n_components=4, n_basis=30).fit(X)
    assert model.inverse_transform(scores := model.transform(X[:5])).shape == (5, 2)
    assert model.inverse_transform(da.from_array(scores)).shape == (5, 2)


def test_a_format1_model_ignores_the_indicators_of_a_plain_array():
    split = bochner.open_dataset(FORMAT1 / "stratified.zarr").all
    model, X = bochner.load(FORMAT1 / "models/fourier_panels.model"), split.X.compute()
    is_complete = X[:, -1] == 0
    expected = model.decision_function(split).compute()[is_complete]
    np.testing.assert_allclose(model.decision_function(X[is_complete]), expected, atol=1e-4)
    with pytest.raises(BochnerError, match="Only missing-value indicators"):
        model.predict(X[:, ::-1])


def test_a_format1_store_is_scaled_robustly():
    split = bochner.open_dataset(FORMAT1 / "stratified.zarr").train
    preprocessor, raw = LSSVMClassifier(**FIXED).fit(split).preprocessor_, split.rows.collect().X
    encoded, is_present = (
        preprocessor.build_encoder(split.dataset.schema, float).encode_dense(raw),
        ~np.isnan(raw[:, 2]),
    )
    assert np.corrcoef(encoded[is_present, 2], np.log(raw[is_present, 2] + 0.01))[0, 1] > 0.95
    np.testing.assert_array_equal(encoded[:, -1], ~is_present)


@pytest.mark.parametrize("model", [LSSVMClassifier(**FIXED), bochner.MLPClassifier(layers=[8], epochs=1)], ids=repr)
def test_an_extreme_row_gets_a_finite_prediction_and_changes_no_other(model):
    X = LATENT * 1e-5
    expected = model.fit(X, SIGNAL > 0).predict_proba(X[:9])
    actual = model.predict_proba(replace_first_column(X[:9], 1, 1e36))
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual[1:], expected[1:], atol=1e-6)


def test_extreme_magnitudes_are_learnt_or_rejected():
    assert score_held_out(LSSVMRegressor(**FIXED), LATENT, SIGNAL * 1e36) > 0.99
    with pytest.raises(BochnerError, match="A target is smaller than 1e-140"):
        LSSVMRegressor(**FIXED).fit(LATENT, SIGNAL * 1e-200)
    with pytest.raises(BochnerError, match="Set scale=True"):
        LSSVMRegressor(scale=False).fit(LATENT * 1e-200, SIGNAL)
    with pytest.raises(BochnerError, match=r"exceeds 1e\+16"):
        bochner.MLPRegressor(scale=False).partial_fit(LATENT * 1e36, SIGNAL)
