"""Embeddings, dropout and ensembles."""

from dataclasses import replace

import numpy as np
import pytest
from distributed import Client
from helpers import compute_network_gradient, compute_rms, generate_sales, generate_waves
from scipy.special import softmax
from sklearn.base import clone

import bochner
from bochner import BochnerError, HybridClassifier, HybridRegressor
from bochner.data.blocks import Block
from bochner.nets import ensemble_fitting
from bochner.nets.embeddings import Embeddings
from bochner.nets.ensemble import compute_score_factor, select_weights
from bochner.nets.gradients import Dropout
from bochner.nets.layers import FourierLayer, InputLayer, ReluLayer
from bochner.nets.losses import Loss
from bochner.nets.network import NeuralNetwork

X, Y, _ = generate_sales(3000, shop_count=40)
SMALL_ENSEMBLE = HybridRegressor(layers=[(8, 16)], embeddings=True, n_members=5, epochs=3)


@pytest.fixture(scope="module")
def ensemble():
    return clone(SMALL_ENSEMBLE).fit(X, Y)


@pytest.mark.parametrize("dropout", [Dropout(), Dropout(0.3, 0.3, seeds=(5, 6, 7))])
@pytest.mark.parametrize("kind", ["fourier", "relu"])
def test_gradients_through_embeddings_and_dropout_match_finite_differences(kind, dropout):
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.standard_normal((20, 2)), rng.uniform(0, 3, (20, 2)), rng.integers(0, 5, 20)])
    inputs = replace(InputLayer.from_columns(2, np.array([0]), 1), embeddings=Embeddings((4, 6), (5,)))
    network = NeuralNetwork.create_constant(inputs, np.zeros(2), np.float64)
    for _ in range(2):
        block = FourierLayer.draw(5, 8, 1, rng, float) if kind == "fourier" else ReluLayer(6)
        network = network.append_block(block, rows, np.ones(20), np.zeros(2), rng)
    parameters = network.parameters + 0.2 * rng.standard_normal(len(network.parameters))

    def compute_loss_and_gradient(vector):
        return compute_network_gradient(network, vector, rows, lambda _, s: (s**2).sum() / 2, dropout, shard_count=2)

    steps = 1e-6 * np.eye(len(parameters))
    numeric = [
        (compute_loss_and_gradient(parameters + h)[0] - compute_loss_and_gradient(parameters - h)[0]) / 2e-6
        for h in steps
    ]
    loss, gradient = compute_loss_and_gradient(parameters)
    np.testing.assert_allclose(gradient, numeric, atol=1e-5)
    inference_loss = (replace(network, parameters=parameters)(rows) ** 2).sum() / 2
    assert (loss == pytest.approx(inference_loss)) == (dropout == Dropout())


def test_weights_and_temperature_recover_known_values():
    rng = np.random.default_rng(0)
    first, second, noise = rng.standard_normal((3, 5000, 1))
    weights = select_weights(Loss("squared"), [first, second, noise], Block(first, 0.75 * first + 0.25 * second))
    np.testing.assert_array_equal(weights, [0.75, 0.25, 0])
    scores = 2 * rng.standard_normal((20_000, 3))
    labels = (softmax(scores, axis=1).cumsum(axis=1) < rng.random((20_000, 1))).sum(axis=1)
    assert compute_score_factor(Loss("cross_entropy"), 2 * scores, Block(scores, labels)) == pytest.approx(
        0.5, abs=0.02
    )


def test_members_differ_and_are_saved_as_one_model(ensemble, tmp_path):
    members = ensemble.ensemble_.members
    assert len({member.plan.random_state for member in members}) == len(members) > 1
    assert len({member.fold for member in members}) > 1
    assert sum(member.weight for member in members) == pytest.approx(1)
    ensemble.save(tmp_path / "ensemble.model")
    np.testing.assert_array_equal(bochner.load(tmp_path / "ensemble.model").predict(X), ensemble.predict(X))


def test_a_cluster_trains_the_same_ensemble_from_a_store(cluster, tmp_path):
    dataset = bochner.ingest(X.assign(y=Y), tmp_path / "store.zarr", target="y", chunk_rows=500)
    local = clone(SMALL_ENSEMBLE).fit(dataset)
    with Client(cluster):
        remote = clone(SMALL_ENSEMBLE).fit(dataset)
    np.testing.assert_array_equal(remote.predict(X), local.predict(X))
    assert local.score(dataset.test) > 0.6


@pytest.mark.parametrize("task_count", [6, 13])
def test_an_interrupted_ensemble_resumes_to_the_same_model(task_count, tmp_path, monkeypatch):
    advance_member, calls = ensemble_fitting._advance_member, []

    def advance_until_interrupt(*arguments):
        calls.append(None)
        if len(calls) == task_count:
            raise KeyboardInterrupt
        return advance_member(*arguments)

    monkeypatch.setattr(ensemble_fitting, "_advance_member", advance_until_interrupt)
    expected = clone(SMALL_ENSEMBLE).set_params(checkpoint=str(tmp_path / "state"), resume=True)
    model = clone(expected)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    assert (tmp_path / "state").exists()
    model.fit(X, Y)
    resumed_count = len(calls) - task_count
    expected.fit(X, Y)
    assert resumed_count < len(calls) - task_count - resumed_count
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))


def test_warm_start_and_partial_fit_continue_every_member(ensemble):
    new, targets, signal = generate_sales(3000, shop_count=40, seed=1)
    error = compute_rms(ensemble.predict(new) - signal)
    for method in ("fit", "partial_fit"):
        model = clone(SMALL_ENSEMBLE).fit(X, Y).set_params(warm_start=True)
        getattr(model, method)(new, targets)
        assert len(model.ensemble_.members) == len(ensemble.ensemble_.members)
        assert compute_rms(model.predict(new) - signal) < error


def test_an_ensemble_accepts_the_plain_array_of_its_store(tmp_path):
    dataset = bochner.ingest(X.assign(y=Y), tmp_path / "store.zarr", target="y")
    model = clone(SMALL_ENSEMBLE).set_params(n_members=2).fit(dataset)
    expected = model.predict(dataset.test).compute()
    np.testing.assert_allclose(model.predict(dataset.test.X.compute()), expected, atol=0.02)


def test_validation_gives_a_precise_target_less_regularization_than_a_noisy_one():
    def compute_mean_dropout(noise):
        model = HybridRegressor(n_members=3, epochs=20).fit(*generate_waves(3000, columns=4, noise=noise))
        return sum(member.weight * member.plan.dropout for member in model.ensemble_.members)

    assert compute_mean_dropout(0.0) < compute_mean_dropout(2.0)


def test_explicit_parameters_bind_every_member_and_explicit_layers_give_one_network():
    model = HybridClassifier(n_members=3, epochs=1, dropout=0.2, weight_decay=0.5).fit(X, Y > 1)
    assert {(m.plan.epochs, m.plan.dropout, m.plan.weight_decay) for m in model.ensemble_.members} == {(1, 0.2, 0.5)}
    assert HybridClassifier(layers=[(8, 16)], epochs=1).fit(X, Y > 1).ensemble_ is None
    with pytest.raises(BochnerError, match="n_members=2 takes stacking='joint'"):
        HybridClassifier(n_members=2, stacking="frozen").fit(X, Y > 1)
