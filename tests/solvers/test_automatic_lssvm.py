"""The choices of an LS-SVM whose parameters are unset."""

import numpy as np
import pandas as pd
import pytest
from helpers import generate_rings, generate_sales, generate_waves

from bochner import LSSVMClassifier, LSSVMRegressor, ingest


def test_best_params_reproduce_an_automatic_fit():
    X, y, _ = generate_sales(3000, shop_count=40)
    model = LSSVMRegressor(n_basis=128).fit(X, y)
    assert model.best_params_["target_statistics"]
    np.testing.assert_allclose(LSSVMRegressor(**model.best_params_).fit(X, y).predict(X), model.predict(X), atol=1e-3)


@pytest.mark.parametrize("kernel", ["laplacian", "rbf"])
def test_the_kernel_suits_the_smoothness_of_the_target(kernel):
    X = np.random.default_rng(0).standard_normal((3000, 4))
    y = np.sign(X).sum(axis=1) if kernel == "laplacian" else np.sin(X.sum(axis=1))
    model = LSSVMRegressor(n_basis=256, target_statistics=False).fit(X, y)
    assert model.best_params_["kernel"] == kernel


def test_odd_rows_are_predicted_near_the_range_of_the_targets():
    X, y = generate_waves(3000, noise=0.001)
    predictions = LSSVMRegressor(n_basis=256).fit(X, y).predict(X * [10, 1, 10])
    margin = 0.1001 * np.ptp(y)
    assert y.min() - margin <= predictions.min() < predictions.max() <= y.max() + margin


@pytest.mark.parametrize("slope", [0, 10])
def test_rows_in_time_order_are_bounded_unless_they_follow_a_trend(slope, tmp_path):
    X, y = generate_waves(3000, noise=0.001)
    table = pd.DataFrame(X).add_prefix("x").assign(time=np.linspace(0, 1, len(X)))
    y = y + slope * np.ptp(y) * table.time
    data = ingest(table.assign(y=y), tmp_path / "rows.zarr", target="y", time="time")
    model = LSSVMRegressor(n_basis=256, target_statistics=False).fit(data.train)
    if slope:
        assert model.predict(table[-100:]).mean() == pytest.approx(y[-100:].mean(), rel=0.03)
    else:
        predictions = model.predict(table * [10, 1, 10, 1])
        assert y.min() - np.ptp(y) / 2 < predictions.min() < predictions.max() < y.max() + np.ptp(y) / 2


def test_no_probability_is_below_what_the_calibration_rows_can_show():
    X, y = generate_rings(600, classes=2)
    assert LSSVMClassifier(n_basis=128).fit(X, y).predict_proba(np.vstack([X, 30 * X])).min() > 1 / 1300
