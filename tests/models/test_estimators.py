import pickle

import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import generate_rings, generate_waves
from scipy import sparse
from sklearn import metrics
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import bochner
from bochner import BochnerError, HybridClassifier, LSSVMClassifier, LSSVMRegressor

EXPECTED_FAILED_CHECKS = {"check_classifiers_classes": "it uses −1 as a class"} | {
    f"check_sample_weight_equivalence_on_{kind}_data": "prototypes come from k-means" for kind in ("dense", "sparse")
}
CLASSIFIERS = [LSSVMClassifier(n_basis=128), HybridClassifier(layers=[(16, 64)], epochs=40)]


@pytest.mark.filterwarnings("ignore:fit keeps no sums")
@parametrize_with_checks(
    [
        LSSVMClassifier(),
        LSSVMRegressor(),
        HybridClassifier(epochs=15),
        bochner.HybridRegressor(epochs=15),
        bochner.MLPClassifier(epochs=15),
        bochner.MLPRegressor(epochs=15),
        bochner.RandomFourierFeatures(),
        bochner.NystroemFeatures(),
        bochner.KernelPCA(),
        bochner.KernelSpectralClustering(),
        bochner.HierarchicalKSC(),
        bochner.IncrementalKSC(),
        bochner.SemiSupervisedKSC(n_basis=60),
        bochner.KernelCCA(),
        bochner.KernelPLS(),
        bochner.KernelSVD(),
        bochner.KernelPMF(),
        bochner.DeepRKMClassifier(),
    ],
    expected_failed_checks=lambda estimator: (
        EXPECTED_FAILED_CHECKS if isinstance(estimator, bochner.SemiSupervisedKSC) else {}
    ),
)
def test_scikit_learn_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("model", CLASSIFIERS)
def test_pipeline_and_grid_search(model):
    name = type(model).__name__.lower()
    search = GridSearchCV(make_pipeline(StandardScaler(), model), {f"{name}__scale": [True, False]}, cv=2)
    assert search.fit(*generate_rings(800)).best_score_ > 0.95


@pytest.mark.parametrize("model", CLASSIFIERS)
def test_dask_ml_wrappers(model):
    from dask_ml.wrappers import Incremental, ParallelPostFit

    X, y = generate_rings(9000)
    lazy_X, lazy_y = da.from_array(X, chunks=(300, 2)), da.from_array(y, chunks=300)
    incremental = Incremental(model).fit(lazy_X, lazy_y, classes=[0, 1, 2])
    assert np.mean(incremental.predict(lazy_X).compute() == y) > 0.9
    parallel = ParallelPostFit(model).fit(X[:1000], y[:1000])
    np.testing.assert_allclose(parallel.predict_proba(lazy_X).compute(), parallel.estimator.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("kind", ["dask", "dask frame", "zarr", "h5py", "pandas", "lists"])
@pytest.mark.parametrize("on_cluster", [False, True])
def test_every_kind_of_input_gives_the_same_model(kind, on_cluster, tmp_path, request):
    if on_cluster:
        request.getfixturevalue("client")
    X, y = generate_waves(3000)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["X"], file["y"] = X, y
    frame = pd.DataFrame(X, columns=list("abc")).assign(y=y)
    lazy = dd.from_pandas(frame, npartitions=4)
    with h5py.File(tmp_path / "a.h5") as file:
        given = {
            "dask": (da.from_array(X, chunks=(700, 2)), da.from_array(y, chunks=450)),
            "dask frame": (lazy[list("abc")], lazy.y),
            "zarr": (zarr.create_array(str(tmp_path / "z"), data=X, chunks=(500, 3)), y),
            "h5py": (file["X"], file["y"]),
            "pandas": (frame[list("abc")], frame.y),
            "lists": (X.tolist(), y.tolist()),
        }[kind]
        model = LSSVMRegressor(n_basis=64, gamma=0.3, alpha=0.1).fit(*given)
        predicted, expected = (model.predict(given[0]), LSSVMRegressor(**model.get_params()).fit(X, y).predict(X))
        assert isinstance(predicted, np.ndarray if kind in ("pandas", "lists") else da.Array)
        np.testing.assert_allclose(np.asarray(predicted), expected, atol=1e-6)
        assert model.score(*given) == pytest.approx(metrics.r2_score(y, expected))


def test_large_arrays_in_memory_use_an_active_cluster(client):
    X, y = bochner.susy_like(60_000)
    from distributed import get_task_stream

    for model in (LSSVMClassifier(n_basis=512, gamma=0.03, alpha=0.1), HybridClassifier(epochs=1, n_replicas=2)):
        with get_task_stream(client) as stream:
            model.fit(X, y)
        assert len(stream.data) >= 2, model
        assert model.score(X, y) > 0.75


@pytest.mark.filterwarnings("ignore:.*looks like an id")
def test_frames_are_matched_by_name_and_value(people):
    X, y = people.drop(columns="buys"), people.buys
    model = LSSVMClassifier(n_basis=256).fit(X, y)
    assert model.score(X, y) > 0.93
    other = X.iloc[::-1, ::-1].rename(columns=str.upper).assign(TOWN=lambda f: f.TOWN.astype("category"))
    np.testing.assert_allclose(model.decision_function(other)[::-1], model.decision_function(X), atol=1e-5)
    with pytest.warns(UserWarning, match="'town' has no category known"):  # a frame's strings are exact
        unseen = [model.decision_function(X.assign(town=town)) for town in ("Oslo", "GENT", "Gent")]
    np.testing.assert_array_equal(unseen[0], unseen[1])
    assert not np.allclose(unseen[0], unseen[2])
    with pytest.raises(BochnerError, match="lacks 'age'"):
        model.predict(X.drop(columns="age"))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


def test_binary_and_constant_columns_are_not_scaled_up():
    X = np.column_stack([np.arange(1000) == 3, np.full(1000, 0.1), np.linspace(0, 1, 1000)])
    scale = LSSVMRegressor(n_basis=8, gamma=1, alpha=1).fit(X, X[:, 2]).preprocessor_.scale
    np.testing.assert_allclose(scale, [1, 1, X[:, 2].std()])


@pytest.mark.parametrize("classes", [2, 4])
def test_streamed_classification_metrics_match_scikit_learn(classes):
    rng = np.random.default_rng(0)
    X, y = generate_rings(5000, classes)
    X, weight = X + 0.5 * rng.standard_normal(X.shape), rng.random(5000)
    model = LSSVMClassifier(n_basis=64, gamma=1, alpha=1).fit(X, y)
    p = model.predict_proba(X)
    actual = model.evaluate(da.from_array(X, chunks=(700, 2)), y, weight)
    assert dict(list(actual.items())[:4]) == pytest.approx(
        {
            "rows": 5000,
            "accuracy": metrics.accuracy_score(y, p.argmax(axis=1), sample_weight=weight),
            "auc": metrics.roc_auc_score(y, p if classes > 2 else p[:, 1], sample_weight=weight, multi_class="ovr"),
            "log_loss": metrics.log_loss(y, p, sample_weight=weight),
        },
        abs=1e-5,
    )


def test_streamed_regression_metrics_match_scikit_learn():
    X, y = generate_waves(5000)
    Y, weight = np.column_stack([y + 1e8, 3 * y]), np.random.default_rng(0).random(5000)
    model = LSSVMRegressor(n_basis=32, gamma=1, alpha=1).fit(X, Y)
    measures = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
    expected = {name: measure(Y, model.predict(X), sample_weight=weight) for name, measure in measures.items()}
    assert model.evaluate(X, Y, weight) == pytest.approx(expected | {"rows": 5000})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (LSSVMClassifier(alpha=-1), "alpha=-1 is not valid"),
        (LSSVMClassifier(gamma=[1, 2, 3]), "gamma has 3 entries"),
        (LSSVMClassifier(class_weight={7: 2}), "class_weight names 7"),
        (HybridClassifier(layers=[300, 400]), "layers="),
        (HybridClassifier(layers=[(4, 4)], sigma=[1, 2]), "sigma has 2"),
        (HybridClassifier(layers=[(10**6, 10**6)]), "largest that fits is a layer width"),
    ],
)
def test_bad_settings_are_named(model, message):
    with pytest.raises(BochnerError, match=message):
        model.fit(*generate_rings(50))


def generate_documents(rows=400, columns=1200):
    """Generated counts of a few words, drawn mostly from a row's own half of the first 40."""
    rng, y = np.random.default_rng(0), np.arange(rows) % 2
    words = np.hstack([rng.integers(0, 20, (rows, 6)) + 20 * y[:, None], rng.integers(0, columns, (rows, 4))])
    X = np.zeros((rows, columns))
    np.add.at(X, (np.arange(rows)[:, None], words), 1)
    return X, y


NETWORK = {"epochs": 2, "optimizer": "sgd", "validation_fraction": 0}


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (LSSVMClassifier(n_basis=64, gamma=0.02), "decision_function"),
        (LSSVMClassifier(n_basis=64, features="nystroem", kernel="matern", gamma=0.02), "decision_function"),
        (LSSVMClassifier(features="exact", kernel="poly", gamma=0.02, alpha=1), "decision_function"),
        (HybridClassifier(layers=[(9, 16)], **NETWORK), "decision_function"),
        (bochner.MLPClassifier(layers=[9, 8], **NETWORK), "transform"),
        (bochner.RandomFourierFeatures(n_components=33), "transform"),
        (bochner.NystroemFeatures(n_components=32), "transform"),
        (bochner.KernelPCA(n_components=1, n_basis=64), "transform"),
        (bochner.KernelSpectralClustering(n_clusters=2, n_basis=16, gamma=0.05), "compute_cluster_scores"),
        (bochner.SemiSupervisedKSC(n_basis=16, gamma=0.05), "decision_function"),
        (bochner.KernelPLS(n_components=1, n_basis=32), "transform"),
        (bochner.KernelSVD(n_components=2), "transform"),
        (bochner.KernelPMF(n_basis=32), "score_samples"),
        (bochner.DeepRKMClassifier(gamma=0.02, alpha=1, coupling=0.1), "decision_function"),
    ],
)
def test_sparse_products_give_what_dense_ones_do(model, method, monkeypatch):
    X, y = generate_documents()
    model.set_params(scale=False)

    def compute_output_gram(given):
        """Unlike the results themselves, they do not depend on signs or on the order of equally good prototypes."""
        results = getattr(model.fit(given, y), method)(given).reshape(len(y), -1)
        return results @ results.T

    found = [compute_output_gram(sparse.csr_matrix(X)), compute_output_gram(X)]
    monkeypatch.setattr("bochner.backends.cpu.csr.SPARSE_COLUMN_THRESHOLD", 10**9)
    np.testing.assert_allclose(found, [expected := compute_output_gram(X)] * 2, atol=1e-4 * np.abs(expected).max())


def test_a_sparse_store_stays_sparse_and_centres_only_its_full_columns(tmp_path):
    X, y = generate_documents()
    frame = pd.DataFrame(X).add_prefix("w").assign(year=2000 + np.arange(len(y)) % 20, y=y)
    data = bochner.ingest(frame, tmp_path / "store", target="y")
    model = LSSVMClassifier(features="nystroem", n_basis=100).fit(data)
    assert np.flatnonzero(model.preprocessor_.center).tolist() == [X.shape[1]]
    assert sparse.issparse(model.expansion_.features.prototypes)
    assert model.score(data.test) > 0.95
    assert isinstance(data.test.X.compute(), np.ndarray)
    assert np.ndim(LSSVMClassifier(n_basis=32, gamma="per_column").fit(data).gamma_) == 1


def test_a_dask_array_may_hold_sparse_matrices():
    X, y = generate_documents()
    lazy = da.from_array(sparse.csr_matrix(X), chunks=(150, -1), asarray=False)
    model = LSSVMClassifier(features="nystroem", prototypes="kmeans", n_basis=20, gamma=0.02, alpha=1, scale=False)
    expected = model.fit(X, y).decision_function(X)
    np.testing.assert_allclose(model.fit(lazy, y).decision_function(lazy).compute(), expected, atol=1e-4)


def test_sparse_encoding_imputes_and_centers_as_the_formula_does(tmp_path):
    X, y = generate_documents()
    X = X.astype(np.float32)
    X[:, 0], X[:, -1], X[::7, 5], X[3] = 50 + np.arange(len(X)) % 9, 0.7 + (y > 0), np.nan, 0
    data = bochner.ingest(pd.DataFrame(X).add_prefix("w").assign(y=y), tmp_path / "store", target="y")
    preprocessor, raw = LSSVMClassifier(n_basis=8, gamma=1, alpha=1).fit(data).preprocessor_, data.all.rows.collect().X
    expected = (np.where(np.isnan(raw), preprocessor.fill_values, raw) - preprocessor.center) / preprocessor.scale
    expected = np.column_stack([expected, np.isnan(raw[:, 5])])
    tidy = sparse.csr_array(raw)
    halves = sparse.csr_array((tidy.data.repeat(2) / 2, tidy.indices.repeat(2), 2 * tidy.indptr), raw.shape)
    assert np.count_nonzero(preprocessor.center) == 2
    for given in (raw, tidy, halves):
        encoded = preprocessor.build_encoder(data.schema, np.float64)(given)
        encoded.check_format()
        np.testing.assert_allclose(encoded.toarray(), expected, atol=1e-12)
    assert halves.nnz == 2 * tidy.nnz


def test_a_network_learns_the_same_from_a_sparse_store_on_a_cluster(tmp_path, request):
    X, y = generate_documents()
    data = bochner.ingest(pd.DataFrame(X).add_prefix("w").assign(y=y), tmp_path / "store", target="y", chunk_rows=50)
    model = bochner.HybridClassifier(layers=[(16, 32)], epochs=8, n_replicas=2)
    here = model.fit(data).network_.parameters
    assert model.score(data.test) > 0.9
    request.getfixturevalue("client")
    np.testing.assert_array_equal(model.fit(data).network_.parameters, here)


@pytest.mark.parametrize("name", ["chunks", "partitions", "rows", "train", "file", "toarray"])
def test_a_column_may_be_named_like_an_attribute(name):
    X, y = generate_rings(300)
    frame = pd.DataFrame({name: X[:, 0], "other": X[:, 1], "kind": np.where(y == 0, "inner", "outer")})
    assert LSSVMClassifier(n_basis=64).fit(frame, y).score(frame, y) > 0.9
    assert len(bochner.KernelSpectralClustering(n_clusters=2, n_basis=20).fit(frame).labels_) == 300


def test_a_label_without_weight_is_no_label():
    X, y = generate_rings(400)
    labels, wrong = np.where(np.arange(400) < 60, y, -1), np.arange(400) < 20
    labels[wrong] = (y[wrong] + 1) % 3
    with np.errstate(divide="raise", invalid="raise"):
        model = bochner.SemiSupervisedKSC(n_basis=60, smoothness=0.9).fit(X, labels, sample_weight=1.0 * ~wrong)
    assert (model.n_labelled_, model.score(X, y) > 0.9) == (40, True)
