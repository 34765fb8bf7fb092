from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_up_to_sign, generate_waves
from scipy import linalg
from scipy.spatial.distance import cdist
from shapes import generate_circles, generate_spirals, generate_unequal_blobs
from sklearn import datasets, decomposition, metrics
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.metrics.pairwise import rbf_kernel

import bochner
from bochner import BochnerError, HierarchicalKSC, IncrementalKSC, KernelPCA, SemiSupervisedKSC
from bochner import KernelSpectralClustering as KSC
from bochner.solvers.neighbors import build_neighbor_graph

X, NEW = generate_waves(150)[0], generate_waves(40, seed=1)[0]


def assert_proportional(actual, expected):
    assert_same_up_to_sign(actual / np.linalg.norm(actual, axis=0), expected / np.linalg.norm(expected, axis=0))


@pytest.mark.parametrize("features", ["exact", "nystroem"])
@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "poly", "linear"])
def test_kernel_pca_equals_scikit_learns(kernel, features):
    actual = KernelPCA(n_components=3, kernel=kernel, gamma=0.3, features=features, scale=False).fit(X)
    expected = decomposition.KernelPCA(3, kernel="precomputed")
    matrix = lambda rows: metrics.pairwise_kernels(rows, X, kernel, filter_params=True, gamma=0.3)  # noqa: E731
    assert_same_up_to_sign(actual.transform(NEW), expected.fit(matrix(X)).transform(matrix(NEW)), atol=1e-5)
    np.testing.assert_allclose(actual.eigenvalues_, expected.eigenvalues_, rtol=1e-6)


def test_fourier_components_are_those_of_the_features():
    model = KernelPCA(n_components=4, features="fourier", n_basis=64, gamma=0.3, scale=False).fit(da.from_array(X, 40))
    features = bochner.RandomFourierFeatures(n_components=64, gamma=0.3).fit(X)
    assert_same_up_to_sign(
        model.transform(NEW), decomposition.PCA(4).fit(features.transform(X)).transform(features.transform(NEW))
    )


def test_an_indefinite_kernel_keeps_its_negative_eigenvalues():
    model = KernelPCA(n_components=8, kernel="sigmoid", gamma=1.0, features="exact", scale=False).fit(X)
    centring = np.eye(len(X)) - 1 / len(X)
    values, vectors = linalg.eigh(centring @ np.tanh(X @ X.T + 1) @ centring)
    order = np.argsort(-np.abs(values))[:8]
    np.testing.assert_allclose(model.eigenvalues_, values[order])
    assert_proportional(model.transform(X), vectors[:, order])
    assert model.eigenvalues_.min() < 0


def test_linear_pre_images_are_pcas_reconstructions():
    model, expected = (
        KernelPCA(n_components=2, kernel="linear", scale=False).fit(X + 5),
        decomposition.PCA(2).fit(X + 5),
    )
    restored = model.inverse_transform(model.transform(da.from_array(NEW, 10))).compute()
    np.testing.assert_allclose(restored, expected.inverse_transform(expected.transform(NEW)), atol=1e-8)


def compute_denoising_error(model, noisy, clean):
    return np.mean((model.inverse_transform(model.transform(noisy)) - clean) ** 2)


def test_pre_images_remove_noise_and_the_robust_form_survives_corrupted_training():
    digits, rng = datasets.load_digits().data / 16, np.random.default_rng(0)
    clean, test, settings = digits[:500], digits[-200:], {"n_components": 32, "gamma": 0.04, "scale": False}
    noisy = test + 0.3 * rng.standard_normal(test.shape)
    assert compute_denoising_error(KernelPCA(**settings).fit(clean), noisy, test) < 0.45 * np.mean((noisy - test) ** 2)
    corrupted = clean.copy()
    corrupted[:50] += 3 * (np.arange(64) // 8 == rng.integers(0, 8, (50, 1)))
    plain, robust = (KernelPCA(robust=scheme, **settings).fit(corrupted) for scheme in (None, "hampel"))
    assert compute_denoising_error(robust, test, test) < compute_denoising_error(plain, test, test)
    assert compute_denoising_error(robust, corrupted[:50], clean[:50]) < 0.5 * compute_denoising_error(
        plain, corrupted[:50], clean[:50]
    )


def test_the_sparse_form_drops_rows_and_keeps_the_leading_components():
    stretched = generate_waves(400)[0] * [3, 1.5, 0.3]
    settings = {"n_components": 2, "gamma": 0.01, "features": "exact", "scale": False}
    full, sparse = (KernelPCA(sparsity=share, **settings).fit(stretched) for share in (0, 0.7))
    assert len(sparse.components_.score_model.weights) == 120
    assert abs(np.corrcoef(full.transform(stretched)[:, 0], sparse.transform(stretched)[:, 0])[0, 1]) > 0.98


@pytest.mark.parametrize("features", ["exact", "nystroem"])
def test_clustering_scores_solve_the_dual_eigenproblem(features):
    model = KSC(n_clusters=4, gamma=0.5, features=features, scale=False).fit(X)
    omega = rbf_kernel(X, gamma=0.5)
    v = 1 / omega.sum(axis=1)
    values, alphas = np.linalg.eig(v[:, None] * (np.eye(len(X)) - v / v.sum()) @ omega)
    top = np.argsort(-values.real)[:3]
    np.testing.assert_allclose(model.eigenvalues_, values[top].real, rtol=1e-6)
    assert_proportional(
        model.compute_cluster_scores(NEW), (rbf_kernel(NEW, X, gamma=0.5) - v @ omega / v.sum()) @ alphas[:, top].real
    )


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        (generate_circles, 2),
        (generate_circles, 4),
        (generate_spirals, 3),
        (generate_unequal_blobs, 3),
        (generate_unequal_blobs, 5),
    ],
)
def test_the_clusters_are_found_unaided(shape, count):
    model, (unseen, y) = KSC().fit(shape(5000, count, seed=2)[0]), shape(5000, count, seed=3)
    assert model.n_clusters_ == count
    assert ari(y, model.predict(unseen)) >= 0.99


@pytest.mark.parametrize("settings", [{"criterion": "line"}, {"decoding": "sign"}, {"features": "exact"}])
def test_the_other_ways_find_rings_too(settings):
    rows, y = generate_circles(1500)
    assert ari(y, KSC(**settings).fit_predict(rows)) == 1


def test_a_far_row_joins_the_nearest_cluster():
    rows, y = generate_unequal_blobs(1000, 3)
    model, centres = KSC(n_clusters=3).fit(rows), np.array([rows[y == k].mean(axis=0) for k in range(3)])
    assert model.predict(30 * centres).tolist() == model.predict(centres).tolist() == [0, 1, 2]


def generate_square_clusters(rows=400):
    corner = np.arange(rows) % 4
    return np.column_stack([corner % 2, corner // 2]) + 0.08 * np.random.default_rng(0).standard_normal(
        (rows, 2)
    ), corner


@pytest.mark.parametrize("features", ["exact", "nystroem"])
def test_pairs_decide_between_two_good_divisions(features):
    rows, corner = generate_square_clusters()
    model = KSC(n_clusters=2, gamma=1.0, features=features)
    assert ari(corner // 2, model.fit_predict(rows, must_link=[(0, 1), (2, 3)])) == 1
    assert ari(corner % 2, model.fit_predict(rows, must_link=[(0, 2)], cannot_link=[(0, 1)])) == 1
    with pytest.raises(BochnerError, match="names row 400"):
        model.fit(rows, must_link=[(0, 400)])


def test_the_hierarchy_holds_the_groups_and_the_groups_of_groups():
    rows, y = datasets.make_blobs(1500, centers=[[0, 0], [8, 0], [60, 0], [68, 0], [30, 50], [38, 50]], random_state=0)
    levels = HierarchicalKSC().fit(rows).predict_levels(rows).T
    assert max(ari(y, level) for level in levels) > 0.99
    assert max(ari(y // 2, level) for level in levels) == 1
    for finer, coarser in zip(levels, levels[1:], strict=False):  # noqa: RUF007
        assert len(set(zip(finer, coarser, strict=True))) == len(set(finer)) > len(set(coarser))


def test_a_stream_is_followed_through_a_birth_a_merge_and_an_end(tmp_path):
    rng, model = np.random.default_rng(0), IncrementalKSC(memory=900)
    home, other, late = np.array([0.0, 0]), np.array([12.0, 0]), np.array([6.0, 14])
    batches = [[home, other]] * 3 + [[home, other, late]] * 3
    batches += [[home, other * share, late] for share in (0.8, 0.6, 0.4, 0.2, 0, 0, 0)] + [[home]] * 4
    counts, labels = [], set()
    for number, centres in enumerate(batches):
        model.partial_fit(np.array(centres)[np.arange(300) % len(centres)] + rng.standard_normal((300, 2)))
        if number == 4:
            model.save(tmp_path / "m")
            model = bochner.load(tmp_path / "m")
        counts.append(model.n_clusters_)
        labels |= set(model.predict(late[None]).tolist()) if 3 <= number < 13 else set()
    assert (counts[2], counts[5], counts[12], counts[-1], labels) == (2, 3, 2, 1, {2})
    assert [event["event"] for event in model.events_] == ["appeared"] * 3 + ["merged", "vanished"]


def mask_all_but_first_labels(y, classes=None):
    labels, first = np.full(len(y), -1), np.unique(y, return_index=True)[1][:classes]
    labels[first] = y[first]
    return labels


@pytest.mark.parametrize("rows", [generate_circles(2000), datasets.make_moons(1000, noise=0.06, random_state=0)])
def test_one_label_per_class_is_enough(rows):
    (points, y), half = rows, len(rows[1]) * 3 // 4
    model = SemiSupervisedKSC().fit(points[:half], mask_all_but_first_labels(y[:half]))
    assert model.score(points[half:], y[half:]) >= 0.99


def test_a_group_without_any_label_becomes_a_cluster():
    rows, y = generate_unequal_blobs(1500, 3)
    assert (
        ari(y, SemiSupervisedKSC(n_clusters=3).fit(rows, mask_all_but_first_labels(y, 2)).predict_cluster(rows)) > 0.97
    )


def test_overlapping_clusters_gain_from_a_smoothness_above_one():
    rng, scores = np.random.default_rng(0), []
    for _ in range(5):
        y = np.arange(600) % 2
        rows = rng.standard_normal((600, 30)) + 0.8 * y[:, None]
        labels = np.where(np.arange(600) < 6, y, -1)
        models = (SemiSupervisedKSC(n_basis=100, gamma=0.01, alpha=0.3, smoothness=s) for s in (0.99, 15))
        scores.append([model.fit(rows, labels).score(rows, y) for model in models])
    plain, capped = np.mean(scores, axis=0)
    assert capped > max(0.96, plain + 0.02)


@pytest.mark.parametrize("smoothness", [0.0, 0.9])
def test_the_semi_supervised_primal_equals_its_dual(smoothness):
    labels, alpha = np.where(np.arange(len(X)) < 20, X[:, 0] > 0, -1), 0.1
    model = SemiSupervisedKSC(gamma=0.5, smoothness=smoothness, alpha=alpha, scale=False).fit(X, labels)
    omega, A, ones = rbf_kernel(X, gamma=0.5), np.diag(labels >= 0), np.ones((len(X), 1))
    v, c = 1 / omega.sum(axis=1), A @ (2.0 * labels - 1)
    spread = np.diag(v) - np.outer(v, v) / v.sum()
    system = np.block(
        [
            [alpha * (np.eye(len(X)) - smoothness * spread @ omega) + A @ omega, A @ ones],
            [ones.T @ A @ omega, ones.T @ A @ ones],
        ]
    )
    *a, b = np.linalg.solve(system, np.append(c, c.sum()))
    np.testing.assert_allclose(model.decision_function(NEW), rbf_kernel(NEW, X, gamma=0.5) @ a + b, atol=1e-4)


def test_the_neighbour_graph_is_the_dense_one(client):
    rows = generate_waves(2500)[0]
    distances, bandwidth = cdist(rows, rows, "sqeuclidean"), rows.var(axis=0).mean() ** 0.5 * (4 / 5 / 2500) ** (1 / 7)
    np.fill_diagonal(distances, np.inf)
    near = distances <= np.sort(distances, axis=1)[:, [4]]
    expected = (near | near.T) * np.exp(-distances / (2 * bandwidth**2))
    np.testing.assert_allclose(build_neighbor_graph(rows, 5).toarray(), expected, atol=1e-9)


def test_representatives_cover_better_than_random_rows_and_serve_as_prototypes():
    rows, y = generate_circles(3000)
    chosen = bochner.representative_rows(rows, 100)
    assert len(set(chosen)) == 100
    assert cdist(rows, rows[chosen]).min(axis=1).mean() < 0.85 * cdist(rows, rows[:100]).min(axis=1).mean()
    model = bochner.LSSVMClassifier(features="nystroem", prototypes="neighbours", n_basis=40)
    assert model.fit(rows, y).score(*generate_circles(1000, seed=1)) > 0.99


@pytest.mark.parametrize(
    ("kind", "columns", "measure"),
    [
        ("kpca", ["component_1", "component_2"], "variance"),
        ("ksc", ["prediction"], "ari"),
        ("hierarchical-ksc", ["prediction", "level_2"], "ari"),
        ("incremental-ksc", ["prediction"], "ari"),
        ("semi-supervised-ksc", ["prediction"], "accuracy"),
    ],
)
def test_each_model_runs_from_a_job_and_the_commands(kind, columns, measure, cli):
    rows, y = generate_unequal_blobs(1000, 3)
    hidden = np.where(np.arange(len(y)) % 10 == 0, y, -1) if "semi" in kind else y
    pd.DataFrame(rows, columns=["a", "b"]).assign(kind=hidden).to_csv("rows.csv", index=False)
    step = {"model": kind, "out": "m", "params": {"n_basis": 100}, "predict": {"source": "s", "out": "stored.csv"}}
    result = bochner.run({"store": "s", "ingest": {"source": "rows.csv", "target": "kind"}, "train": step})
    assert result["models"][0]["test"][measure] > (0.98 if kind != "kpca" else 0.5)
    assert cli("evaluate", "m", "rows.csv", "--json").json[measure] > 0.5
    assert cli("predict", "m", "rows.csv", "--out", "read.csv").exit_code == 0
    read = pd.read_csv("read.csv")
    assert list(read)[:2] == columns
    np.testing.assert_allclose(read, pd.read_csv("stored.csv"), atol=1e-5)
    assert cli("report", "m", "s", "--quick").exit_code == cli("info", "m").exit_code == 0
    assert Path("report.html").read_text("utf-8").count("<img") == (4 if kind == "semi-supervised-ksc" else 2)


def test_a_store_needs_no_target_and_a_cluster_gives_the_same_model(cli, cluster):
    pd.DataFrame(generate_circles(4000)[0], columns=["a", "b"]).to_csv("rows.csv", index=False)
    cli("ingest", "rows.csv", "s", "--chunk-rows", 500)
    for out, where in [("here", []), ("there", ["--scheduler", cluster.scheduler_address])]:
        assert cli("train", "s", "--model", "ksc", "--set", "max_rows=null", "--out", out, *where).exit_code == 0
    np.testing.assert_array_equal(*(bochner.load(out).clusters_.score_model.weights for out in ("here", "there")))
    assert cli("evaluate", "here", "rows.csv", "--json").json["clusters"] == 3
    assert "has no target" in cli("train", "s", "--out", "m").error


def test_cluster_metrics_match_scikit_learns(tmp_path):
    rows, y = generate_waves(1000)
    data = bochner.ingest(
        pd.DataFrame(rows).add_prefix("x").assign(y=np.digitize(y, [-1, 0, 1])), tmp_path / "s", target="y"
    )
    model = KSC(n_clusters=3).fit(data)
    found, labels, y = model.evaluate(data), model.predict(data.test).compute(), data.test.y.compute()
    assert (found["ari"], found["nmi"]) == pytest.approx(
        (ari(y, labels), metrics.normalized_mutual_info_score(y, labels))
    )


def test_what_cannot_work_is_refused():
    with pytest.raises(BochnerError, match="The largest that fits"):
        KernelPCA(features="exact").fit(da.zeros((10**7, 2)))
    with pytest.raises(BochnerError, match="never negative"):
        KSC(kernel="linear").fit(X)
    with pytest.raises(BochnerError, match="Fewer than two classes"):
        SemiSupervisedKSC().fit(X, np.where(X[:, 0] > 0, 1, -1))
