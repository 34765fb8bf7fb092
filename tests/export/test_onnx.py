"""ONNX Runtime gives an exported model's own predictions, from raw columns."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from helpers import generate_sales, generate_waves

import bochner
from bochner import BochnerError, HybridClassifier, HybridRegressor, LSSVMClassifier, LSSVMRegressor, MLPRegressor

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1-complete"
SMALL_NETWORK = {"layers": [(8, 16), (8, 16)], "epochs": 2}


def generate_messy_table(rows, seed):
    X, y, _ = generate_sales(rows, shop_count=40, seed=seed)
    rng = np.random.default_rng(seed)
    X = X.assign(
        amount=rng.lognormal(0, 3, rows),
        code=rng.integers(0, 80, rows),
        sentinel=np.where(rng.random(rows) < 0.01, -99_999, rng.standard_normal(rows)),
        day=X.day + pd.to_timedelta(rng.integers(0, 86_400, rows), unit="s"),
    )
    return X.mask(rng.random(X.shape) < 0.03), y + np.random.default_rng(1).standard_normal(80)[X.code]


X, Y = generate_messy_table(2500, 0)
NEW = generate_messy_table(300, 1)[0]
NEW.loc[:2, ["shop", "size"]], NEW.loc[3, ["amount", "price"]] = "unseen", 1e12
NEW.loc[4:7, "day"] = pd.to_datetime(["1960-02-29", "2000-02-29", "2100-03-01", "2023-12-31"])


def run_onnx(model, table, tmp_path):
    model.export_onnx(path := tmp_path / "model.onnx", overwrite=True)
    onnx.checker.check_model(path, full_check=True)
    session, inputs = onnxruntime.InferenceSession(path), {}
    assert [item.name for item in session.get_inputs()] == list(table)
    for item, (name, column) in zip(session.get_inputs(), table.items(), strict=True):
        if item.type == "tensor(string)":
            inputs[name] = column.fillna("").astype(str).to_numpy(object)[:, None]
        else:
            column = (column - pd.Timestamp(0)).dt.total_seconds() if column.dtype.kind == "M" else column
            inputs[name] = column.to_numpy(float)[:, None]
    return dict(zip((item.name for item in session.get_outputs()), session.run(None, inputs), strict=True))


@pytest.mark.parametrize(
    "model",
    [
        LSSVMRegressor(n_basis=150),
        LSSVMRegressor(n_basis=70, gamma=0.05, alpha=0.1),
        HybridRegressor(n_members=4, embeddings=True, **SMALL_NETWORK),
        HybridRegressor(loss="tweedie", column_frequencies=2, **SMALL_NETWORK),
        MLPRegressor(layers=[8, 8], loss="quantile", epochs=2),
    ],
    ids=["statistics", "plain", "ensemble", "tweedie", "quantile"],
)
def test_regressors_agree_on_missing_unseen_and_extreme_values(model, tmp_path):
    rows = NEW
    outputs = run_onnx(model.fit(X, np.abs(Y)), rows, tmp_path)
    is_ordinary = rows.index != 3  # float32 has no digits left for the angle of 1e12
    np.testing.assert_allclose(outputs["prediction"][is_ordinary], model.predict(rows)[is_ordinary], atol=1e-3)
    assert np.isfinite(outputs["prediction"]).all()
    if "quantiles" in outputs:
        np.testing.assert_allclose(outputs["quantiles"], model.predict_quantiles(rows), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (LSSVMClassifier(n_basis=64, pos_label="low", threshold="f1"), np.where(Y > 0, "more", "low")),
        (LSSVMClassifier(n_basis=64), np.digitize(Y, [0, 1, 2]) * 10),
        (HybridClassifier(threshold=0.2, epochs=1, n_members=1), Y > 2),
        (HybridClassifier(loss="hinge", **SMALL_NETWORK), np.digitize(Y, [0, 1]).astype(float)),
    ],
)
def test_classifiers_agree_on_labels_and_probabilities(model, labels, tmp_path):
    outputs = run_onnx(model.fit(X, labels), rows := NEW.drop(index=3), tmp_path)
    np.testing.assert_array_equal(outputs.pop("prediction"), model.predict(rows))
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(outputs.pop("probabilities"), model.predict_proba(rows), atol=1e-3)
    assert not outputs


@pytest.mark.parametrize(
    "kernel",
    [
        *({"kernel": name} for name in ("rbf", "laplacian", "linear", "poly", "sigmoid", "tl1")),
        {"kernel": "matern", "nu": 2.5},
    ],
)
def test_each_kernel_is_exported_with_several_targets(kernel, tmp_path):
    features, y = generate_waves(200)
    model = LSSVMRegressor(features="exact", gamma=[0.1, 0.2, 0.3], alpha=1.0, **kernel).fit(features, np.c_[y, y**2])
    outputs = run_onnx(model, pd.DataFrame(features).add_prefix("c"), tmp_path)
    np.testing.assert_allclose(outputs["prediction"], model.predict(features), atol=1e-6)


def test_a_model_of_a_file_takes_its_missing_markers_and_other_spellings(tmp_path):
    X[["size", "price"]].fillna({"price": -999}).assign(town=np.where(Y > 0, "Gent", "Namur"), y=Y).to_csv(
        tmp_path / "rows.csv", index=False
    )
    data = bochner.ingest(tmp_path / "rows.csv", tmp_path / "rows.zarr", target="y", missing="-999")
    model = LSSVMRegressor(n_basis=32, gamma=0.1, alpha=1.0).fit(data)
    spelled = pd.DataFrame({"size": ["?", "S"], "price": [-999, 1.0], "town": ["GENT", "namur"]})
    expected = model.predict(pd.DataFrame({"size": [None, "S"], "price": [np.nan, 1.0], "town": ["Gent", "Namur"]}))
    np.testing.assert_allclose(run_onnx(model, spelled, tmp_path)["prediction"], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["fourier_panels", "hybrid_classifier"])
def test_format_1_models_are_exported(name, tmp_path):
    model = bochner.load(FIXTURES / "models" / f"{name}.model")
    schema = model.preprocessor_.schema
    table = pd.read_csv(FIXTURES / "second.csv", parse_dates=[c.name for c in schema.features if c.kind == "date"])
    outputs = run_onnx(model, table[schema.names], tmp_path)
    np.testing.assert_allclose(outputs["probabilities"], model.predict_proba(table), atol=1e-3)


def test_what_cannot_be_exported_gets_one_error_and_no_file(tmp_path):
    features, y = generate_waves(50)
    with pytest.raises(BochnerError, match="kernel function cannot be exported"):
        LSSVMRegressor(features="exact", kernel=lambda a, b: a @ b.T).fit(features, y).export_onnx(tmp_path / "a.onnx")
    with pytest.raises(BochnerError, match="Rename 'prediction'"):
        LSSVMRegressor(n_basis=8).fit(pd.DataFrame({"prediction": y}), y).export_onnx(tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())
