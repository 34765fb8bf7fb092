"""Wide sparse rows train in time and memory that follow their entries. All rows are generated."""

import gc
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import compute_network_gradient
from scipy import sparse
from sklearn.base import clone

import bochner
from bochner.features.hankel import HankelFourierMap
from bochner.features.kernels import Kernel
from bochner.nets.replica import Replica
from bochner.nets.sparse_embeddings import SparseEmbeddings

COLUMN_COUNT = 8200
MODELS = [bochner.LSSVMClassifier(n_basis=128), bochner.HybridClassifier(epochs=3)]


def generate_rows(row_count, column_count=COLUMN_COUNT, seed=0):
    """Each row has six rare entries, and one in the four columns of its class."""
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 2, row_count)
    columns = np.column_stack([4 * y + rng.integers(0, 4, row_count), rng.integers(8, column_count, (row_count, 6))])
    coordinates = np.arange(row_count, dtype=np.int32).repeat(7), columns.ravel().astype(np.int32)
    return sparse.csr_array((1 + rng.random(7 * row_count), coordinates), (row_count, column_count)), y


@pytest.fixture(scope="module", params=MODELS, ids=["lssvm", "network"])
def fitted_model(request):
    return clone(request.param).fit(*generate_rows(1500))


@pytest.mark.parametrize("name", ["rbf", "laplacian", "matern"])
def test_hankel_features_approximate_the_kernel(name):
    X, gamma = generate_rows(30)[0], np.random.default_rng(0).uniform(0.01, 0.05, COLUMN_COUNT)
    features = HankelFourierMap.draw(kernel := Kernel(name, gamma), COLUMN_COUNT, 64, 40_000, 0)(X)
    np.testing.assert_allclose(features @ features.T, kernel.bind_reference_points(X)(X), atol=0.03)


def test_hankel_features_equal_those_of_their_dense_matrix():
    X, features = generate_rows(30)[0], HankelFourierMap.draw(Kernel("matern", 0.1), COLUMN_COUNT, 64, 70, 0)
    np.testing.assert_allclose(features(X), features.build_dense_map()(X.toarray()), atol=1e-6)
    np.testing.assert_array_equal(features(X), features(X.toarray()))


def test_the_gradient_of_sparse_embeddings_matches_finite_differences():
    X, y = generate_rows(40)
    network = bochner.HybridClassifier(epochs=2, embeddings=True, layers=[(4, 8)]).fit(X, y).network_
    assert isinstance(network.input_layer.embeddings, SparseEmbeddings)

    def compute_squared_scores(rows, scores):
        return np.square(scores).sum() / 2

    evaluate = partial(compute_network_gradient, network, X=X, to_score_gradient=compute_squared_scores, shard_count=2)
    step = 1e-7 * np.random.default_rng(0).standard_normal(len(parameters := network.parameters))
    step[network.embedding_size :] = 0
    difference = (evaluate(parameters + step)[0] - evaluate(parameters - step)[0]) / 2
    assert difference == pytest.approx(evaluate(parameters)[1] @ step, rel=1e-5, abs=0)


def test_default_scaling_does_not_let_rare_columns_hide_the_signal(fitted_model):
    assert fitted_model.score(*generate_rows(500, seed=1)) > 0.9


def test_saved_exported_and_device_models_agree(fitted_model, tmp_path):
    expected = fitted_model.predict_proba(X := generate_rows(20, seed=1)[0])
    fitted_model.save(tmp_path / "wide.model")
    loaded = bochner.load(tmp_path / "wide.model")
    np.testing.assert_array_equal(loaded.predict_proba(X.toarray()), expected)
    np.testing.assert_allclose(loaded.set_params(device="torch:cpu").predict_proba(X), expected, atol=1e-4)
    fitted_model.export_onnx(tmp_path / "wide.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "wide.onnx")
    inputs = {item.name: column[:, None] for item, column in zip(session.get_inputs(), X.toarray().T, strict=True)}
    np.testing.assert_allclose(session.run(["probabilities"], inputs)[0], expected, atol=1e-4)


def test_sparse_embeddings_refuse_to_continue_on_a_device():
    model = bochner.MLPClassifier(epochs=1).fit(*(rows := generate_rows(200)))
    with pytest.raises(bochner.BochnerError, match="only with device='cpu'"):
        model.set_params(device="torch:cpu").partial_fit(*rows)


def test_a_fit_from_a_store_never_expands_its_rows(fitted_model, tmp_path):
    X, y = generate_rows(3000, 50_000)
    data = bochner.ingest(X, tmp_path / "wide.zarr", labels=y)
    tracemalloc.start()
    try:
        accuracy, peak_bytes = clone(fitted_model).fit(data.train).score(data.test), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert accuracy > 0.9
    assert peak_bytes < 150e6  # the dense rows are 600 MB


def test_tuning_keeps_one_gamma_for_all_columns():
    model = bochner.tune(bochner.LSSVMClassifier(n_basis=64), *generate_rows(300), trials=8, folds=2)
    assert np.ndim(model.gamma_) == 0
    assert not any(np.ndim(trial["params"].get("gamma")) for trial in model.trials_)


def test_tuning_a_network_keeps_the_rows_sparse():
    X, y = generate_rows(1500, 50_000)
    tracemalloc.start()
    try:
        model = bochner.tune(bochner.HybridClassifier(epochs=2), X, y, trials=4, folds=2)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert {trial["error"] for trial in model.trials_} == {None}
    assert model.score(*generate_rows(300, 50_000, seed=1)) > 0.9
    assert peak_bytes < 400e6  # the dense rows are 600 MB


def test_a_million_sparse_columns_pass_the_memory_check_that_dense_ones_fail():
    bochner.LSSVMClassifier().check_size(10**6, 10**6, 2, sparse_row_cell_count=512)
    with pytest.raises(bochner.BochnerError, match="GB of memory"):
        bochner.LSSVMClassifier(n_basis=16_384).check_size(10**6, 10**6, 2)


def test_replicas_are_freed_without_the_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        bochner.MLPClassifier(epochs=2).fit(*generate_rows(200))
        assert not [item for item in gc.get_objects() if type(item) is Replica]
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["hankel", "sparse_embeddings"])
def test_a_format_2_file_keeps_its_predictions(name):
    path = Path(__file__).parents[1] / "fixtures" / "format-2" / name
    predictions = bochner.load(path.with_suffix(".model")).predict(np.eye(300)[:5])
    np.testing.assert_allclose(predictions, np.load(path.with_suffix(".npy")), rtol=1e-5)
