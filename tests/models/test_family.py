"""CCA, SVD, restricted kernel machines, sparse models and masses, each against an independent answer."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_up_to_sign, generate_rings, generate_waves
from public import TABLES
from scipy import linalg, optimize, sparse
from sklearn.cross_decomposition import PLSSVD
from sklearn.linear_model import Lasso
from sklearn.metrics.pairwise import rbf_kernel

import bochner
from bochner import BochnerError, DeepRKMClassifier, KernelCCA, KernelPLS, KernelPMF, KernelSVD, LSSVMRegressor
from bochner.data.blocks import Block
from bochner.solvers.deep_rkm import DeepRkmProblem
from bochner.solvers.lasso import solve_lasso
from bochner.solvers.spectral import svd

RNG = np.random.default_rng(0)
LEFT = RNG.standard_normal((300, 5))
RIGHT = LEFT[:, :3] @ RNG.standard_normal((3, 4)) + RNG.standard_normal((300, 4))


def ingest_public_table(real_data, name, directory):
    source, options = TABLES[name]
    return bochner.ingest(real_data / source, directory / name, **options)


@pytest.mark.parametrize("lazy", [False, True])
def test_linear_kernels_give_classical_cca(lazy):
    views = [da.from_array(view, (70, -1)) if lazy else view for view in (LEFT, RIGHT)]
    model = KernelCCA(n_components=3, kernel="linear", alpha=1e-9).fit(*views)
    Q, R = (linalg.qr(view - view.mean(axis=0), mode="economic")[0] for view in (LEFT, RIGHT))
    U, correlations, Vt = linalg.svd(Q.T @ R)
    np.testing.assert_allclose(model.correlations_, correlations[:3], rtol=1e-8)
    np.testing.assert_allclose(model.evaluate(*views)["correlations"], correlations[:3], rtol=1e-8)
    for actual, expected in zip(model.transform(*views), (Q @ U, R @ Vt.T), strict=True):
        assert_same_up_to_sign(np.asarray(actual), expected[:, :3] * len(LEFT) ** 0.5)


def test_linear_kernels_give_pls_svd():
    actual, expected = KernelPLS(n_components=3, kernel="linear", scale=False), PLSSVD(3, scale=False)
    for a, b in zip(*(model.fit(LEFT, RIGHT).transform(LEFT, RIGHT) for model in (actual, expected)), strict=True):
        assert_same_up_to_sign(a, b)


@pytest.mark.parametrize("features", ["nystroem", "fourier"])
def test_kernel_cca_finds_a_link_that_no_line_shows(features):
    X = generate_waves(2000)[0]
    y = np.column_stack([X[:, 0] ** 2, generate_waves(2000, seed=1)[1]])
    linear, curved = (
        KernelCCA(n_components=1, kernel="linear"),
        KernelCCA(n_components=1, features=features, n_basis=128),
    )
    scores = [model.fit(X[:1000], y[:1000]).score(X[1000:], y[1000:]) for model in (linear, curved)]
    assert scores[0] < 0.3 < 0.95 < scores[1]


A = RNG.standard_normal((30, 12))


@pytest.mark.parametrize("matrix", [A, A.T])
def test_the_linear_svd_is_numpys(matrix):
    model, (U, sizes, Vt) = KernelSVD(n_components=5).fit(matrix), np.linalg.svd(matrix)
    np.testing.assert_allclose(model.singular_values_, sizes[:5])
    assert_same_up_to_sign(model.hidden_features(matrix), U[:, :5])
    assert_same_up_to_sign(model.transform_columns(matrix), Vt[:5].T * sizes[:5])
    np.testing.assert_allclose(
        model.inverse_transform(model.transform(matrix)), U[:, :5] * sizes[:5] @ Vt[:5], atol=1e-9
    )


@pytest.mark.parametrize("smallest", [0.01, 1e-7])
def test_a_tall_matrix_keeps_its_small_singular_values(smallest):
    sizes = np.geomspace(1, smallest, 5)
    tall = np.linalg.qr(LEFT)[0] * sizes @ np.linalg.qr(LEFT[:5])[0]
    np.testing.assert_allclose(KernelSVD(n_components=5).fit(tall).singular_values_, sizes, rtol=1e-8)


def test_a_large_sparse_svd_is_numpys(monkeypatch):
    matrix = sparse.random_array((500, 400), density=0.01, rng=0, format="csr")
    monkeypatch.setattr(svd, "MAX_IN_MEMORY_CELLS", 10_000)
    monkeypatch.delattr(svd, "_solve_streaming")
    model, (U, sizes, _) = KernelSVD(n_components=4).fit(matrix), np.linalg.svd(matrix.toarray())
    np.testing.assert_allclose(model.singular_values_, sizes[:4])
    assert_same_up_to_sign(model.hidden_features(matrix), U[:, :4])


@pytest.mark.parametrize("compatibility", ["pinv", RNG.standard_normal((12, 30)) / 30])
def test_the_nonlinear_svd_projects_new_rows_and_columns(compatibility):
    model = KernelSVD(n_components=4, kernel="exp", gamma=0.5, compatibility=compatibility).fit(A)
    C = np.linalg.pinv(A) if isinstance(compatibility, str) else compatibility
    alphas, sizes, betas = np.linalg.svd(np.exp(0.5 * A @ C @ A))
    rows, columns = LEFT[:12].T, LEFT[:30]
    np.testing.assert_allclose(model.singular_values_, sizes[:4])
    assert_same_up_to_sign(model.transform(rows), np.exp(0.5 * rows @ C @ A) @ betas[:4].T)
    assert_same_up_to_sign(model.transform_columns(columns), np.exp(0.5 * A @ C @ columns).T @ alphas[:, :4])


@pytest.mark.parametrize("kernel", ["poly", "exp", "sigmoid"])
def test_a_streamed_svd_is_the_same_and_all_components_restore_the_matrix(kernel, monkeypatch):
    whole = KernelSVD(n_components=12, kernel=kernel).fit(A)
    monkeypatch.setattr(svd, "MAX_IN_MEMORY_CELLS", 100)
    streamed = KernelSVD(n_components=12, kernel=kernel).fit(da.from_array(A, (7, -1)))
    assert_same_up_to_sign(streamed.transform(A), whole.transform(A))
    np.testing.assert_allclose(streamed.inverse_transform(streamed.transform(A)), A, atol=1e-4)
    with pytest.raises(BochnerError, match="at most 8,192 columns"):
        KernelSVD().fit(da.zeros((10, 9000)))


def test_hidden_features_are_the_dual_variables():
    (X, y), settings = generate_waves(80), {"gamma": 0.4, "scale": False, "features": "exact"}
    omega, standard = rbf_kernel(X, gamma=0.4), (y - y.mean()) / y.std()
    system = np.block([[omega + 0.1 * np.eye(80), np.ones((80, 1))], [np.ones(80), 0]])
    hidden = LSSVMRegressor(alpha=0.1, **settings).fit(X, y).hidden_features(X, y)
    np.testing.assert_allclose(hidden[:, 0], np.linalg.solve(system, np.append(standard, 0))[:80], atol=1e-7)
    centring = np.eye(80) - 1 / 80
    hidden = bochner.KernelPCA(n_components=3, **settings).fit(X).hidden_features(X)
    assert_same_up_to_sign(hidden, linalg.eigh(centring @ omega @ centring)[1][:, :-4:-1])


def test_each_level_of_the_deep_machine_meets_its_condition_when_it_is_solved():
    X, y = generate_rings(120, classes=5)
    Y, omega = np.where(y[:, None] == np.arange(5), 1.0, -1.0), rbf_kernel(X, gamma=0.5)
    problem = DeepRkmProblem(omega.copy(), Block(X, Y), 0.1, (3, 2))
    levels = problem.initial_state
    for _ in range(3):
        levels = problem.solve_level2(levels)
        assert problem.compute_residuals(levels, 2.0)[1] < 1e-10
        levels = problem.solve_level3(levels)
        assert problem.compute_residuals(levels, 2.0)[2] < 1e-10
        levels = problem.solve_level1(levels, 2.0)
        fused = omega + 0.2 * levels.level2_hidden @ levels.level2_hidden.T + 0.1 * np.eye(120)
        np.testing.assert_allclose(fused @ levels.level1_hidden + levels.bias, Y, atol=1e-9)
        np.testing.assert_allclose(levels.level1_hidden.sum(axis=0), 0, atol=1e-9)
    assert problem.compute_residuals(levels, 2.0)[0] < 1e-10 < problem.compute_residuals(levels, 0.5)[0]


def test_coupling_to_linear_levels_of_full_rank_only_raises_alpha():
    (X, y), new = generate_rings(200, classes=4), generate_rings(50, seed=1)[0]
    deep = DeepRKMClassifier(gamma=1.0, alpha=0.1, coupling=0.5, max_phases=60).fit(X, y)
    expected = bochner.LSSVMClassifier(features="exact", gamma=1.0, alpha=0.15).fit(X, y)
    np.testing.assert_allclose(deep.decision_function(new), expected.decision_function(new), atol=1e-6)
    assert [H.shape[1] for H in deep.hidden_features_] == [4, 3, 1]


def test_the_deep_machine_without_coupling_is_the_lssvm():
    (X, y), new, settings = generate_rings(300), generate_rings(500, seed=1), {"gamma": 1.0, "alpha": 0.1}
    basic, deep = (DeepRKMClassifier(coupling=coupling, **settings).fit(X, y) for coupling in (0, 0.5))
    plain = bochner.LSSVMClassifier(features="exact", **settings).fit(X, y).decision_function(new[0])
    np.testing.assert_allclose(basic.decision_function(new[0]), plain, atol=1e-8)
    assert np.abs(deep.decision_function(new[0]) - plain).max() > 1e-3
    assert DeepRKMClassifier().fit(X, y).score(*new) > 0.97
    with pytest.raises(BochnerError, match="at most 20,000 rows"):
        DeepRKMClassifier().fit(da.zeros((30_000, 2)), np.arange(30_000) % 2)


def test_the_l1_penalty_matches_lasso():
    X, y = generate_waves(400)
    y = (y - y.mean()) / y.std()
    model = LSSVMRegressor(power=1, alpha=2.0, gamma=0.5, n_basis=64).fit(X, y)
    expected = Lasso(2.0 / (2 * len(y)), tol=1e-12, max_iter=10**6).fit(model.compute_basis(X), y)
    np.testing.assert_allclose(model.expansion_.weights[:, 0], expected.coef_, atol=1e-5)
    assert model.report_["basis_used"] == np.count_nonzero(expected.coef_) < 40


def test_the_lr_penalty_matches_its_tensor_kernel_dual():
    (X, y), new, alpha, power = generate_waves(10), generate_waves(5, seed=1)[0], 0.3, 4 / 3
    y = (y - y.mean()) / y.std()
    model = LSSVMRegressor(power=power, alpha=alpha, gamma=0.5, n_basis=16).fit(X, y)
    Phi, scale = model.compute_basis(X), (2 / (alpha * power)) ** 3
    kernel = lambda rows: scale * np.einsum("aj,bj,cj,dj->abcd", Phi, Phi, Phi, rows)  # noqa: E731
    scores = lambda u, tensor: np.einsum("abcd,a,b,c->d", tensor, u, u, u)  # noqa: E731
    dual = optimize.root(
        lambda z: np.append(scores(z[:-1], kernel(Phi)) + z[-1] + z[:-1] - y, z[:-1].sum()),
        np.append(0.1 * y, 0),
        tol=1e-12,
    )
    assert np.abs(dual.fun).max() < 1e-9
    np.testing.assert_allclose(
        model.predict(new), scores(dual.x[:-1], kernel(model.compute_basis(new))) + dual.x[-1], atol=1e-3
    )


@pytest.mark.parametrize(("settings", "max_basis"), [({"power": 1}, 140), ({"power": 1.2}, 150), ({"keep": 25}, 25)])
def test_sparse_models_choose_their_penalty_and_stay_accurate(settings, max_basis):
    model = bochner.LSSVMClassifier(features="nystroem", n_basis=150, **settings).fit(*generate_rings(1500))
    assert model.score(*generate_rings(1000, seed=1)) > 0.98
    assert model.compute_basis(generate_rings(3)[0]).shape[1] == model.report_["basis_used"] <= max_basis


def test_a_fifth_of_the_prototypes_is_within_a_point_on_magic(real_data, tmp_path):
    data = ingest_public_table(real_data, "magic", tmp_path)
    full = bochner.LSSVMClassifier(features="nystroem", n_basis=500).fit(data)
    few = bochner.LSSVMClassifier(features="nystroem", n_basis=500, gamma=full.gamma_, alpha=full.alpha_, keep=100)
    assert few.fit(data).score(data.test) > full.score(data.test) - 0.01


def test_the_epsilon_insensitive_loss_ignores_small_errors():
    X, y = generate_waves(2000)
    tight, loose = (
        bochner.HybridRegressor(loss="epsilon_insensitive", epsilon=e, epochs=10).fit(X, y) for e in (0.05, 50)
    )
    assert (tight.score(X, y) > 0.95, loose.history_[-1]["loss"], np.ptp(loose.predict(X)) < 1e-6) == (True, 0, True)


@pytest.mark.parametrize("features", ["exact", "nystroem"])
def test_masses_match_the_dual_formula(features):
    (X, _), new = generate_waves(200), generate_waves(20, seed=1)[0]
    model = KernelPMF(gamma=0.7, features=features, scale=False).fit(da.from_array(X, (45, -1)))
    np.testing.assert_allclose(
        model.score_samples(new), rbf_kernel(new, X, gamma=0.7).sum(axis=1) / rbf_kernel(X, gamma=0.7).sum(), rtol=1e-5
    )


@pytest.mark.parametrize("features", ["fourier", "nystroem"])
def test_masses_sum_to_one_with_few_features(features, susy_store):
    masses = (
        KernelPMF(gamma=1.0, features=features, n_basis=32).fit(susy_store).score_samples(susy_store.train).compute()
    )
    assert (masses.sum(), masses.min() >= 0) == (pytest.approx(1), True)


@pytest.mark.parametrize(
    ("kind", "column", "measure"),
    [
        ("cca", "component_1", "correlation"),
        ("pls", "component_1", "correlation"),
        ("svd", "component_1", "variance"),
        ("pmf", "mass", "mass"),
        ("deep-rkm", "prediction", "accuracy"),
    ],
)
def test_each_model_runs_from_the_commands(kind, column, measure, cli):
    frame = pd.DataFrame(LEFT).add_prefix("x").assign(a=RIGHT[:, 0], b=RIGHT[:, 1], side=LEFT[:, 0] > 0)
    frame.to_csv("rows.csv", index=False)
    cli(
        "ingest", "rows.csv", "s", *(["--target", "side"] if kind == "deep-rkm" else ["--target", "a", "--target", "b"])
    )
    assert (
        cli("train", "s", "--model", kind, "--out", "m").exit_code == cli("report", "m", "s", "--quick").exit_code == 0
    )
    stored, read = (
        cli("evaluate", "m", *source, "--json").json[measure] for source in (["s", "--split", "all"], ["rows.csv"])
    )
    assert stored == pytest.approx(read, rel=1e-4)
    assert stored > 0.5
    assert cli("predict", "m", "rows.csv", "--out", "p.csv").exit_code == 0
    assert next(iter(pd.read_csv("p.csv"))) == column


def test_cca_finds_a_view_that_is_part_of_the_other():
    """Many canonical correlations are then almost 1, and Lanczos iteration cannot separate them."""
    X, _ = bochner.susy_like(1000)
    assert bochner.KernelCCA().fit(X, X[:, :3]).correlations_.min() > 0.99


@pytest.mark.parametrize("column_count, alpha, has_copies", [(5, 0.05, False), (5, 0.05, True), (1, 1e-3, False)])
def test_lasso_meets_its_optimality_conditions_on_dependent_columns(column_count, alpha, has_copies):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, column_count))
    features = np.cos(X @ rng.normal(size=(column_count, 200)) / 2 + rng.uniform(0, 7, 200)) / 10
    if has_copies:
        features[:, 50:100], features[:, -1] = features[:, :50], 0
    scatter, cross = features.T @ features, features.T @ (np.sin(2 * X[:, :1]) + rng.normal(size=(150, 1)) / 3)
    for start in (None, solve_lasso(scatter, cross, 10 * alpha)):
        weights = solve_lasso(scatter, cross, alpha, start)
        subgradient = (cross - scatter @ weights) / (alpha / 2)
        assert np.abs(subgradient).max() < 1.001
        np.testing.assert_allclose(subgradient[weights != 0], np.sign(weights[weights != 0]), atol=1e-3)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_a_long_streamed_svd_keeps_components_that_float32_would_lose(offset, monkeypatch):
    monkeypatch.setattr(svd, "MAX_IN_MEMORY_CELLS", 100)
    monkeypatch.setattr(svd, "FLOAT32_MIN_FLOPS", 0)
    A = np.random.default_rng(0).normal(size=(2000, 12)) + offset
    expected = np.linalg.svd(A, compute_uv=False)[:4]
    np.testing.assert_allclose(KernelSVD(n_components=4).fit(A).singular_values_, expected, rtol=1e-4)
