"""What fitting, configuring and saving do to an estimator's attributes."""

import json

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import clone, config_context
from sklearn.pipeline import make_pipeline

import bochner
from bochner import BochnerError

X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), index=range(100, 160), columns=list("abc"))
y = (X.a > 0).astype(int)
KERNEL = {"n_basis": 16, "gamma": 0.3}
TRANSFORMERS = [
    bochner.RandomFourierFeatures(n_components=4),
    bochner.NystroemFeatures(n_components=4),
    bochner.KernelPCA(n_components=2, **KERNEL),
    bochner.KernelSVD(n_components=2),
    bochner.KernelCCA(n_components=1, **KERNEL),
    bochner.KernelPLS(n_components=1, **KERNEL),
    bochner.MLPClassifier(layers=[5, 4], epochs=1),
    bochner.HybridRegressor(layers=[(3, 4)], epochs=1),
]
NON_TRANSFORMERS = [
    bochner.LSSVMClassifier(alpha=1, **KERNEL),
    bochner.KernelSpectralClustering(n_clusters=2, **KERNEL),
    bochner.IncrementalKSC(max_clusters=2, **KERNEL),
    bochner.KernelPMF(**KERNEL),
    bochner.MLPRegressor(layers=[4], epochs=1, warm_start=True),
    bochner.Forecaster(lags=1, params={"alpha": 1, **KERNEL}),
]


def get_class_name(estimator):
    return type(estimator).__name__


def read_saved_bytes(model, path):
    model.save(path, overwrite=True)
    return path.read_bytes()


@pytest.mark.parametrize("estimator", TRANSFORMERS, ids=get_class_name)
@pytest.mark.parametrize(("library", "frame_type"), [("pandas", pd.DataFrame), ("polars", pl.DataFrame)])
def test_set_output_applies_to_every_transformer(estimator, library, frame_type):
    expected = clone(estimator).fit(X, y).transform(X)
    pipeline = make_pipeline(clone(estimator)).set_output(transform=library)
    for output in (pipeline.fit_transform(X, y), pipeline.transform(X), pipeline.transform(da.from_array(X.values))):
        assert isinstance(output, frame_type)
        assert list(output.columns) == list(pipeline.get_feature_names_out())
        np.testing.assert_allclose(output, expected, atol=1e-6)
    if library == "pandas":
        assert pipeline.transform(X).index.equals(X.index)


def test_set_output_applies_to_any_hidden_layer():
    network = bochner.MLPClassifier(layers=[5, 4], epochs=1).fit(X, y)
    with config_context(transform_output="pandas"):
        assert list(network.transform(X, layer=0).columns) == [f"mlpclassifier{index}" for index in range(5)]


@pytest.mark.parametrize("estimator", [*TRANSFORMERS, *NON_TRANSFORMERS], ids=get_class_name)
def test_a_failed_fit_leaves_the_model_as_it_was(estimator, tmp_path):
    model = clone(estimator).fit(X, y)
    expected = read_saved_bytes(model, tmp_path / "model")
    for method in [model.fit, *([model.partial_fit] if hasattr(model, "partial_fit") else [])]:
        with pytest.raises(BochnerError):
            method(np.full(X.shape, np.inf), y)
        assert read_saved_bytes(model, tmp_path / "model") == expected


@pytest.mark.parametrize(
    ("estimator", "last_step"),
    [(bochner.MLPRegressor(layers=[4]), "_store_result"), (bochner.IncrementalKSC(**KERNEL), "_label_training_rows")],
)
def test_an_interrupted_partial_fit_leaves_the_model_as_it_was(estimator, last_step, tmp_path, monkeypatch):
    def raise_interrupt(*arguments, **options):
        raise KeyboardInterrupt

    model = clone(estimator).partial_fit(X, y)
    expected = read_saved_bytes(model, tmp_path / "model")
    monkeypatch.setattr(type(model), last_step, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit(X + 0.5, y)
    assert read_saved_bytes(model, tmp_path / "model") == expected


def test_a_model_with_metadata_requests_is_saved(tmp_path):
    with config_context(enable_metadata_routing=True):
        regressor = bochner.LSSVMRegressor(alpha=1, **KERNEL).set_fit_request(sample_weight=True)
    regressor.fit(X, y).save(tmp_path / "regressor")
    np.testing.assert_array_equal(bochner.load(tmp_path / "regressor").predict(X), regressor.predict(X))
    forecaster = bochner.Forecaster(regressor=regressor).fit(None, y)
    forecaster.save(tmp_path / "forecaster")
    np.testing.assert_array_equal(bochner.load(tmp_path / "forecaster").forecast(2), forecaster.forecast(2))


def test_credentials_in_parameters_are_neither_saved_nor_shown(tmp_path):
    parameters = {"layers": [4], "epochs": 1, "checkpoint": "memory://user:example-password@host/checkpoint"}
    network = bochner.MLPRegressor(**parameters)
    forecasters = [bochner.Forecaster(regressor=network), bochner.Forecaster(regressor="mlp", params=parameters)]
    for model in (network, *forecasters):
        saved = read_saved_bytes(model.fit(X, y), tmp_path / "model").decode("latin-1")
        for text in (saved, json.dumps(model.describe()), repr(model)):
            assert "host/checkpoint" in text
            assert "example-password" not in text
    assert network.checkpoint == parameters["checkpoint"]
