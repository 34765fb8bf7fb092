import dask
import dask.array as da
import numpy as np
import pytest
from helpers import compute_rms, generate_rings, generate_waves, solve_dense_ridge
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.metrics import pairwise, recall_score

import bochner
from bochner import BochnerError, LSSVMClassifier, LSSVMRegressor
from bochner.data.blocks import Block
from bochner.data.splits import assign_stratified_fold_keys
from bochner.solvers.lssvm import primal
from bochner.solvers.lssvm.dual import iter_dual_path


def compute_dense_scores(model, X, y, alpha, weight=None):
    Phi = model.compute_basis(X.astype(np.float64))
    W, b = solve_dense_ridge(Phi, y, alpha, weight)
    return Phi @ W + b


@given(
    chunk=st.integers(600, 3000),
    threads=st.integers(1, 4),
    exponent=st.integers(-11, -2),
    gamma=st.sampled_from([0.02, 0.3, 2.0]),
    outputs=st.integers(1, 3),
)
def test_tree_reduced_solution_equals_a_dense_solve(chunk, threads, exponent, gamma, outputs):
    X, y = generate_waves(6000)
    Y, alpha = np.column_stack([y, y**2, -y + 5])[:, :outputs], len(X) * 10.0**exponent
    for precision, bound in [("auto", 1e-3), ("float64", 1e-10 + 1e-17 / 10.0**exponent)]:
        model = LSSVMRegressor(n_basis=256, gamma=gamma, alpha=alpha, solver="gram", precision=precision)
        with dask.config.set(num_workers=threads):
            model.fit(da.from_array(X, chunks=(chunk, -1)), Y)
        assert compute_rms(model.predict(X) - compute_dense_scores(model, X, Y, alpha)) < bound


def test_products_are_float32_until_the_penalty_needs_more():
    X, y = generate_waves(20_000)
    products = [
        LSSVMRegressor(n_basis=256, gamma=0.1, alpha=alpha, solver="gram").fit(X, y).report_["products"]
        for alpha in (1.0, 2e-7)
    ]
    assert products == ["float32", "float64"]


@pytest.mark.parametrize("solver", ["gram", "cg"])
def test_threads_and_cluster_give_the_same_model(solver, susy_store, request):
    def fit_weights():
        model = LSSVMClassifier(n_basis=128, gamma=0.05, alpha=0.1, solver=solver)
        return model.fit(susy_store.train).expansion_.weights

    with dask.config.set(num_workers=1):
        alone = fit_weights()
    np.testing.assert_array_equal(fit_weights(), alone)
    request.getfixturevalue("client")
    np.testing.assert_array_equal(fit_weights(), alone)


@pytest.mark.parametrize("alpha", [1e-6, 1e-2, 10.0])
@pytest.mark.parametrize("features", ["fourier", "nystroem"])
def test_cg_copes_with_sorted_rows_and_a_rare_column(alpha, features):
    X, y = generate_waves(60_000, noise=0.3)
    rare = np.zeros(len(X))
    rare[:12] = 1
    X, y = np.column_stack([X, rare]), y + 4 * rare
    X, y = X[np.argsort(y)], np.sort(y)
    settings = {"n_basis": 96, "gamma": 0.3, "alpha": alpha, "features": features}
    model = LSSVMRegressor(solver="cg", **settings).fit(X, y)
    exact = LSSVMRegressor(solver="gram", precision="float64", **settings).fit(X, y)
    assert model.solver_ == "cg"
    assert model.report_["preconditioner_rows"] < len(X)
    assert compute_rms(model.predict(X) - exact.predict(X)) < 1e-3 * y.std()


def test_unconverged_cg_is_never_returned(monkeypatch):
    X, y = bochner.susy_like(300_000)
    settings = {"n_basis": 1024, "gamma": 0.05, "alpha": 0.1}
    assert LSSVMClassifier(**settings).fit(X, y).solver_ == "cg"
    monkeypatch.setattr(primal, "MAX_PASSES", 1)
    assert LSSVMClassifier(**settings).fit(X, y).solver_ == "gram"
    with pytest.raises(BochnerError, match="did not converge"):
        LSSVMClassifier(solver="cg", **settings).fit(X, y)


@pytest.mark.parametrize("rows", [60, 400, 3000])
def test_weighted_fit_equals_scikit_learns_ridge(rows):
    X, y = generate_waves(rows)
    weight = np.random.default_rng(1).uniform(0, 3, rows) * (np.arange(rows) % 7 > 0)
    model = LSSVMRegressor(n_basis=512, gamma=0.5, alpha=0.3).fit(X, y, weight)
    Phi = model.compute_basis(X)
    assert compute_rms(model.predict(X) - Ridge(alpha=0.3).fit(Phi, y, weight).predict(Phi)) < 1e-4


@pytest.mark.parametrize("rows", [100, 4000])
def test_negative_weights_solve_the_signed_normal_equations(rows):
    X, y = generate_waves(rows)
    weight = np.where(np.arange(rows) % 5, 1.0, -0.7)
    model = LSSVMRegressor(n_basis=128, gamma=0.5, alpha=0.05, precision="float64").fit(X, y, weight)
    F = np.column_stack([model.compute_basis(X), np.ones(rows)])
    solution = np.linalg.solve(F.T @ (weight[:, None] * F) + np.diag([0.05] * 128 + [0]), F.T @ (weight * y))
    np.testing.assert_allclose(model.predict(X), F @ solution, atol=1e-7)


def test_many_classes_are_one_against_the_rest():
    X, y = generate_rings(2000, classes=4)
    model = LSSVMClassifier(n_basis=200, gamma=1.0, alpha=0.1).fit(X, np.array(list("dcba"))[y])
    signs = np.where(y[:, None] == [3, 2, 1, 0], 1.0, -1.0)
    assert compute_rms(model.decision_function(X) - compute_dense_scores(model, X, signs, 0.1)) < 1e-4


def solve_dual_system(K, y, alpha):
    system = np.block([[K + alpha * np.eye(len(K)), np.ones((len(K), 1))], [np.ones(len(K)), 0]])
    solution = np.linalg.solve(system, np.append(y, 0))
    return solution[:-1], solution[-1]


@pytest.mark.parametrize(
    ("settings", "kernel"),
    [
        ({"kernel": "rbf"}, lambda A, B: pairwise.rbf_kernel(A, B, gamma=0.4)),
        ({"kernel": "poly"}, lambda A, B: pairwise.polynomial_kernel(A, B, gamma=0.4)),
        ({"kernel": "sigmoid"}, lambda A, B: pairwise.sigmoid_kernel(A, B, gamma=0.4)),
        ({"kernel": "tl1"}, lambda A, B: np.maximum(1 - 0.4 * pairwise.manhattan_distances(A, B), 0)),
        ({"kernel": pairwise.cosine_similarity}, pairwise.cosine_similarity),
    ],
)
def test_dual_equals_equation_3(settings, kernel):
    (X, y), (new, _) = generate_waves(300), generate_waves(50, seed=1)
    a, b = solve_dual_system(kernel(X, X), y, 0.1)
    model = LSSVMRegressor(features="exact", gamma=0.4, alpha=0.1, scale=False, **settings).fit(X, y)
    np.testing.assert_allclose(model.predict(new), kernel(new, X) @ a + b, atol=1e-7)
    model = LSSVMRegressor(features="exact", kernel="precomputed", alpha=0.1).fit(kernel(X, X), y)
    np.testing.assert_allclose(model.predict(kernel(new, X)), kernel(new, X) @ a + b, atol=1e-7)


def test_matrix_free_dual_equals_the_dense_one():
    X, y = generate_waves(3000, columns=6)
    weight = np.random.default_rng(0).uniform(0.5, 2, len(y))
    dense, free = (
        LSSVMRegressor(features="exact", gamma=0.3, alpha=0.05, solver=solver).fit(X, y, weight)
        for solver in ("gram", "cg")
    )
    assert free.report_["passes"] > 2
    assert compute_rms(dense.predict(X) - free.predict(X)) < 1e-3
    assert free.error_quantiles_(0.9) == pytest.approx(dense.error_quantiles_(0.9), rel=0.2)


def test_primal_forms_approach_the_dual():
    X, y = generate_waves(500)

    def fit_and_predict(**settings):
        return LSSVMRegressor(gamma=0.4, alpha=0.1, precision="float64", **settings).fit(X, y).predict(X)

    dual = fit_and_predict(features="exact")
    assert compute_rms(fit_and_predict(features="nystroem", n_basis=500) - dual) < 1e-6
    differences = [compute_rms(fit_and_predict(n_basis=width) - dual) for width in (64, 1024, 16384)]
    assert differences[0] > 2 * differences[1] > 4 * differences[2]


def test_leave_one_out_equals_refitting():
    X, y = generate_waves(60)
    alphas = np.geomspace(1e-3, 10, 6)
    model = LSSVMRegressor(features="exact", gamma=0.4, alpha=alphas, scale=False).fit(X, y)
    K, errors = pairwise.rbf_kernel(X, gamma=0.4), np.zeros(6)
    for k, alpha in enumerate(alphas):
        for i in range(60):
            rest = np.arange(60) != i
            a, b = solve_dual_system(K[np.ix_(rest, rest)], y[rest], alpha)
            errors[k] += (y[i] - K[i, rest] @ a - b) ** 2 / 60 / y.var()
    np.testing.assert_allclose(model.cv_errors_, errors, rtol=1e-7)
    assert model.alpha_ == alphas[errors.argmin()]


@pytest.mark.parametrize("count", [3, 20])
def test_fold_errors_from_sums_equal_refitting(count):
    X, y = generate_waves(1000, noise=0.5)
    alphas = np.geomspace(1e-3, 10, count)
    model = LSSVMRegressor(n_basis=64, gamma=0.4, alpha=alphas, folds=4).fit(X, y)
    Phi, fold, errors = (
        model.compute_basis(X),
        (assign_stratified_fold_keys(np.zeros(1000, int), 0) * 4).astype(int),
        np.zeros(count),
    )
    for k, alpha in enumerate(alphas):
        for held in (fold == f for f in range(4)):
            errors[k] += np.sum((Ridge(alpha=alpha).fit(Phi[~held], y[~held]).predict(Phi[held]) - y[held]) ** 2)
    np.testing.assert_allclose(model.cv_errors_, errors / 1000 / y.var(), rtol=1e-7)


def test_generalised_cross_validation_equals_its_formula():
    X, y = generate_waves(400, noise=0.5)
    model = LSSVMRegressor(n_basis=64, gamma=0.4, alpha=[0.01, 1.0], folds="gcv").fit(X, y)
    F = np.column_stack([model.compute_basis(X), np.ones(400)])
    hats = [F @ np.linalg.solve(F.T @ F + np.diag([alpha] * 64 + [0]), F.T) for alpha in (0.01, 1.0)]
    expected = [np.mean((y - H @ y) ** 2) / (1 - np.trace(H) / 400) ** 2 / y.var() for H in hats]
    np.testing.assert_allclose(model.cv_errors_, expected, rtol=1e-7)


def test_a_path_that_wants_a_tiny_penalty_turns_to_float64():
    X = np.random.default_rng(0).uniform(-1, 1, (20_000, 2))
    y = np.sin(3 * X[:, 0]) * X[:, 1]
    model = LSSVMRegressor(n_basis=256, gamma=0.3, alpha=np.logspace(-9, 0, 10)).fit(X, y)
    assert (model.report_["products"], np.isfinite(model.cv_errors_).all()) == ("float64", True)
    assert model.alpha_ < 1e-5


def test_a_path_reads_the_rows_as_often_as_one_fit():
    X, y = generate_waves(5000)

    def count_block_reads(alpha):
        seen = []
        lazy = da.from_array(X, chunks=(1000, 3)).map_blocks(lambda b: seen.append(1) or b, meta=X[:0])
        LSSVMRegressor(n_basis=64, gamma=0.4, alpha=alpha, solver="gram").fit(lazy, y)
        return len(seen)

    assert count_block_reads(np.geomspace(0.1, 10, 50)) == count_block_reads(1.0)


@pytest.mark.parametrize("rows", [400, 6000])
@pytest.mark.parametrize("features", ["fourier", "nystroem"])
def test_unset_parameters_are_nearly_as_good_as_the_best_on_a_grid(rows, features):
    (X, y), (new, truth) = generate_waves(rows, noise=0.3), generate_waves(3000, noise=0.3, seed=1)

    def compute_error(**settings):
        return compute_rms(LSSVMRegressor(n_basis=256, features=features, **settings).fit(X, y).predict(new) - truth)

    best = min(compute_error(gamma=gamma, alpha=alpha) for gamma in (0.03, 0.1, 0.3, 1) for alpha in (1e-3, 0.03, 1))
    assert compute_error() < 1.04 * best
    assert compute_error(gamma="shared") < 1.04 * best


def test_columns_of_noise_get_narrow_shares_of_gamma():
    (X, y), (new, truth) = generate_waves(1500, columns=20), generate_waves(1000, columns=20, seed=1)
    model, shared = (LSSVMRegressor(n_basis=512, gamma=gamma).fit(X, y) for gamma in (None, "shared"))
    assert set(np.argsort(model.gamma_)[-3:]) == {0, 1, 19}
    assert compute_rms(model.predict(new) - truth) < 0.5 * compute_rms(shared.predict(new) - truth)
    again = LSSVMRegressor(n_basis=512, gamma=model.gamma_, alpha=model.alpha_).fit(X, y)
    np.testing.assert_array_equal(again.predict(new), model.predict(new))


@pytest.mark.parametrize("scheme", ["huber", "hampel", "logistic", "myriad"])
def test_robust_fit_shrugs_off_gross_outliers(scheme):
    (X, y), (new, truth) = generate_waves(3000, noise=0.2), generate_waves(2000, noise=0.2, seed=1)
    dirty = y + (np.arange(len(y)) % 10 == 0) * np.random.default_rng(2).uniform(5, 30, len(y))

    def compute_error(targets, **settings):
        return compute_rms(LSSVMRegressor(n_basis=256, **settings).fit(X, targets).predict(new) - truth)

    assert compute_error(dirty, robust=scheme) < 1.2 * compute_error(y) < 0.3 * compute_error(dirty)


@pytest.mark.parametrize("settings", [{}, {"intervals": "leverage"}, {"features": "exact"}, {"solver": "cg"}])
def test_intervals_cover_new_rows_even_when_the_fit_interpolates(settings):
    new, truth = generate_waves(5000, columns=5, seed=9)
    model, covered = LSSVMRegressor(n_basis=700, gamma=0.3, alpha=1e-3, **settings), []
    for seed in range(3):
        lower, upper = model.fit(*generate_waves(1500, columns=5, seed=seed)).predict_interval(new, 0.9)
        covered.append(np.mean((lower <= truth) & (truth <= upper)))
    assert np.mean(covered) == pytest.approx(0.9, abs=0.02)


def test_leverage_widens_intervals_away_from_the_data():
    model = LSSVMRegressor(n_basis=256, gamma=0.3, alpha=0.01, intervals="leverage").fit(*generate_waves(2000))
    lower, upper = model.predict_interval(np.array([[0.0, 0, 0], [6, 6, 6]]))
    assert upper[1] - lower[1] > 3 * (upper[0] - lower[0])


def test_probabilities_are_close_to_the_true_ones():
    from bochner.datasets.generate import generate_susy_blocks

    model = LSSVMClassifier(n_basis=512).fit(*bochner.susy_like(30_000))
    X, y, _ = next(generate_susy_blocks(50_000, seed=1))
    p = model.predict_proba(X)[:, 1]
    bins = np.digitize(p, np.linspace(0.1, 0.9, 9))
    assert max(abs(p[bins == k].mean() - y[bins == k].mean()) for k in range(10)) < 0.035
    np.testing.assert_array_equal(p > 0.5, model.predict(X))


def test_balanced_class_weights_lift_the_rare_class():
    X, y = bochner.susy_like(8000)
    keep = (y == 0) | (np.arange(len(y)) % 12 == 0)
    plain, balanced = (
        LSSVMClassifier(n_basis=128, gamma=0.02, alpha=1, class_weight=w).fit(X[keep], y[keep])
        for w in (None, "balanced")
    )
    assert recall_score(y, balanced.predict(X)) > 2 * recall_score(y, plain.predict(X))


@pytest.mark.parametrize("features", ["fourier", "nystroem"])
def test_partial_fit_equals_one_fit_with_its_map(features, tmp_path):
    X, y = generate_waves(3000)
    model = LSSVMRegressor(n_basis=100, alpha=0.1, features=features).partial_fit(X[:700], y[:700])
    model.partial_fit(X[700:701], y[700:701]).save(tmp_path / "m")
    model = bochner.load(tmp_path / "m").partial_fit(X[701:], y[701:])
    Phi = model.sums_.features((X - X[:700].mean(axis=0)) / X[:700].std(axis=0))
    W, b = solve_dense_ridge(Phi, y, 0.1)
    np.testing.assert_allclose(model.predict(X), Phi @ W + b, atol=1e-7)


@pytest.mark.parametrize("features", ["fourier", "nystroem", "exact"])
@pytest.mark.parametrize(("columns", "density"), [(20, 0.3), (600, 0.01)])
def test_sparse_input_equals_dense(features, columns, density, tmp_path):
    X = sparse.random_array((500, columns), density=density, format="csr", rng=0)
    y = X @ np.arange(columns) / columns
    settings = {"features": features, "n_basis": 128, "gamma": 0.3 / columns, "alpha": 0.1}
    LSSVMRegressor(**settings).fit(X, y).save(tmp_path / "m")
    expected = LSSVMRegressor(**settings).fit(X.toarray(), y).predict(X.toarray())
    np.testing.assert_allclose(bochner.load(tmp_path / "m").predict(X), expected, atol=1e-5)


@pytest.mark.parametrize("settings", [{"n_basis": 3_000_000}, {"features": "exact", "solver": "gram"}])
def test_impossible_sizes_are_refused_before_reading(settings):
    def raise_on_read(block):
        raise AssertionError("a block was read")

    X = da.zeros((4_000_000, 5), chunks=(500_000, 5)).map_blocks(raise_on_read, meta=np.empty((0, 0)))
    with pytest.raises(BochnerError, match=r"The largest that fits is \D+[\d,]+"):
        LSSVMRegressor(**settings).fit(X, X[:, 0])


def test_leaving_out_only_the_last_rows_scores_them_as_refits_do():
    X, y = generate_waves(60)
    K, block = pairwise.rbf_kernel(X), Block(X, y[:, None])
    (solution,) = iter_dual_path(K, block, np.array([0.1]), most_unseen=5)
    expected = []
    for row in range(55, 60):
        rest = np.delete(np.arange(60), row)
        system = np.block([[K[np.ix_(rest, rest)] + 0.1 * np.eye(59), np.ones((59, 1))], [np.ones(59), 0]])
        expected.append(np.append(K[row, rest], 1) @ np.linalg.solve(system, np.append(y[rest], 0)))
    np.testing.assert_allclose(solution.out_of_sample_predictions.X[:, 0], expected)


@pytest.mark.parametrize("alpha", [1.01e-2, 1.0])
def test_a_float32_solve_by_rows_is_within_the_tolerance(alpha):
    """The first penalty is the smallest that gets float32."""
    X, y = generate_waves(1000, columns=10, noise=0.3)
    single, double = (LSSVMRegressor(gamma=0.02, alpha=alpha, precision=p).fit(X, y) for p in ("auto", "float64"))
    assert single.report_["products"] == "float32"
    assert compute_rms(single.predict(X) - double.predict(X)) < 5e-4 * y.std()


@pytest.mark.parametrize("gamma", [0.01, 20.0])
def test_a_large_dual_in_float32_stays_within_the_tolerance(gamma):
    """Targets of pure noise, at the least penalty that allows it, give the largest coefficients."""
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((3100, 2)), rng.standard_normal(3100)
    fits = {
        precision: LSSVMRegressor(features="exact", gamma=gamma, alpha=0.125, precision=precision).fit(X, y)
        for precision in ("auto", "float64")
    }
    assert [fit.report_["products"] for fit in fits.values()] == ["float32", "float64"]
    assert compute_rms(fits["auto"].predict(X) - fits["float64"].predict(X)) < 5e-4


def test_partial_fit_after_fit_is_refused_and_keeps_the_model():
    X, y = generate_waves(300)
    model = LSSVMRegressor(n_basis=32, gamma=0.3, alpha=0.1).fit(X, y)
    expected = model.predict(X)
    with pytest.raises(BochnerError, match="cannot continue an LS-SVM that fit trained"):
        model.partial_fit(X[:10], y[:10])
    np.testing.assert_array_equal(model.predict(X), expected)
