"""Counts, amounts, quantiles and intervals."""

import dask.array as da
import numpy as np
import pytest
from scipy.stats import norm
from sklearn import metrics

import bochner
from bochner import BochnerError, HybridRegressor, LSSVMRegressor, MLPRegressor
from bochner.nets.losses import Loss, compute_loss_and_gradient
from bochner.stats.error_scale import ErrorScale

SMALL_NETWORK = {"layers": [(8, 32)], "epochs": 12}
LEVELS = (0.1, 0.5, 0.9)


def generate_varying_noise(rows, seed):
    """The noise grows with the mean, and with a column that the mean ignores."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (rows, 3))
    mean, deviation = 5 * X[:, 0], np.exp(X[:, 0] + X[:, 1])
    return X, mean + deviation * rng.standard_normal(rows), mean, deviation


@pytest.mark.parametrize("power", [1, 1.5, 2, None])
def test_losses_and_gradients_match_scikit_learn_and_finite_differences(power):
    rng = np.random.default_rng(0)
    y, weight = rng.gamma(2, size=20) * (1 if power == 2 else rng.integers(0, 2, 20)), rng.random(20)
    loss = Loss("tweedie", tweedie_power=power) if power else Loss("quantile", quantiles=LEVELS)
    scores = rng.standard_normal((1 if power else 3, 20))

    def compute_reference(own):
        if power:
            return metrics.mean_tweedie_deviance(y, np.exp(own[0]), power=power, sample_weight=weight) / 2
        return sum(
            metrics.mean_pinball_loss(y, row, alpha=a, sample_weight=weight) for row, a in zip(own, LEVELS, strict=True)
        )

    value = compute_loss_and_gradient(loss, gradient := scores.copy(), y[:, None], weight / weight.sum())[0]
    steps = 1e-6 * np.eye(scores.size).reshape(-1, *scores.shape)
    numeric = [(compute_reference(scores + step) - compute_reference(scores - step)) / 2e-6 for step in steps]
    assert value == pytest.approx(compute_reference(scores))
    np.testing.assert_allclose(gradient.ravel(), numeric, atol=1e-6)


@pytest.mark.parametrize(("loss", "power"), [("poisson", 1), ("tweedie", 1.5)])
def test_a_rate_with_exposure_weights_recovers_the_frequency(loss, power):
    rng = np.random.default_rng(0)
    X, exposure = rng.uniform(-1, 1, (12_000, 2)), rng.uniform(0.05, 1, 12_000)
    rate = 0.5 * np.exp(X[:, 0])
    y = rng.poisson(rate * exposure) / exposure
    model = HybridRegressor(loss=loss, **SMALL_NETWORK).fit(X, y, exposure)
    assert np.abs(np.log(model.predict(X) / rate)).mean() < 0.1
    expected = metrics.mean_tweedie_deviance(y, model.predict(X), power=power, sample_weight=exposure)
    lazy = [da.from_array(array, 1700) for array in (X, y, exposure)]
    assert model.evaluate(*lazy)[f"{loss}_deviance"] == pytest.approx(expected)
    assert model.evaluate(X, y - 1)[f"{loss}_deviance"] is None
    assert model.predict_interval(X)[0].min() >= 0


def test_quantiles_are_accurate_and_never_cross(tmp_path):
    X, y, mean, deviation = generate_varying_noise(8000, 0)
    HybridRegressor(loss="quantile", **SMALL_NETWORK).fit(X, y).save(tmp_path / "a.model")
    quantiles = (model := bochner.load(tmp_path / "a.model")).predict_quantiles(X)
    assert np.abs((quantiles - mean[:, None]) / deviation[:, None] - norm.ppf(LEVELS)).mean() < 0.2
    np.testing.assert_array_equal(model.predict(X), quantiles[:, 1])
    assert (np.diff(model.predict_quantiles(30 * X), axis=1) >= 0).all()
    expected = metrics.mean_pinball_loss(y, quantiles[:, 2], alpha=0.9, sample_weight=deviation)
    assert model.evaluate(X, y, deviation)["pinball_loss_0.9"] == pytest.approx(expected)
    assert not hasattr(HybridRegressor(), "predict_quantiles")


@pytest.mark.parametrize(
    ("parameters", "first_target", "message"),
    [
        ({"loss": "poisson"}, -1, "loss='poisson' takes non-negative targets, but a target is -1"),
        ({"loss": "gamma"}, 0, "loss='gamma' takes positive targets, but a target is 0"),
        ({"loss": "poisson"}, -1e6, "with a positive mean"),
        ({"loss": "quantile", "quantiles": [0.9, 0.1]}, 1, "must increase"),
        ({"quantiles": [0.5]}, 1, "takes loss='quantile'"),
        ({"tweedie_power": 1.2}, 1, "takes loss='tweedie'"),
    ],
)
def test_targets_and_parameters_outside_a_loss_are_named(parameters, first_target, message):
    with pytest.raises(BochnerError, match=message):
        HybridRegressor(**parameters).fit(np.arange(200.0)[:, None], [first_target, *range(1, 200)])


@pytest.mark.parametrize(
    "model",
    [
        LSSVMRegressor(n_basis=64),
        MLPRegressor(layers=[16], epochs=6),
        HybridRegressor(n_members=3, layers=[(8, 32)], epochs=4),
    ],
)
def test_intervals_cover_each_quintile_of_the_prediction_and_of_the_noise(model):
    X, y, _, deviation = generate_varying_noise(10_000, 1)
    lower, upper = model.fit(*generate_varying_noise(15_000, 0)[:2]).predict_interval(X)
    is_covered = (lower <= y) & (y <= upper)
    assert 0.88 < is_covered.mean() < 0.925
    for key in (model.predict(X), X[:, 1]):
        assert is_covered[np.argsort(key)].reshape(5, -1).mean(axis=1).min() > 0.83
    assert np.corrcoef(upper - lower, deviation)[0, 1] > 0.9


def test_intervals_need_held_out_rows():
    X, y, *_ = generate_varying_noise(300, 0)
    with pytest.raises(BochnerError, match="Intervals need held-out rows"):
        HybridRegressor(validation_fraction=0, epochs=1).fit(X, y).predict_interval(X)


def test_the_error_scale_of_one_period_is_not_fitted_to_that_period():
    """Each episode has its own inputs and error size, so the inputs of 40 say nothing about those of 400 others."""
    episodes, old, new = np.repeat(np.arange(440), 50), slice(2000), slice(2000, None)

    def measure_coverage(seed, fold_keys):
        rng = np.random.default_rng(seed)
        X, predictions = rng.normal(size=(440, 16))[episodes], rng.normal(size=len(episodes))
        errors = rng.lognormal(0, 0.7, 440)[episodes] * rng.normal(size=len(episodes))
        scale, held_out_scales = ErrorScale.fit(predictions[old], X[old], errors[old], np.ones(2000), fold_keys)
        quantile = np.quantile(np.abs(errors[old]) / held_out_scales, 0.9)
        return np.mean(np.abs(errors[new]) <= quantile * scale(predictions[new], X[new]))

    ungrouped, grouped = (np.mean([measure_coverage(k, keys) for k in range(8)]) for keys in (None, episodes[old]))
    assert ungrouped < 0.85 < grouped < 0.95
