import dask.array as da
import numpy as np
import pytest
from helpers import compute_rms
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import pairwise

from bochner import BochnerError, NystroemFeatures, RandomFourierFeatures
from bochner.backends.cpu import blas
from bochner.backends.cpu.trig import TRIG_COEFFICIENTS, expand_pairs
from bochner.features.fourier import FourierMap
from bochner.features.kernels import Kernel
from bochner.features.maps import FeatureMap
from bochner.features.nystroem import NystroemMap
from bochner.features.prototypes import choose_prototypes

X = np.random.default_rng(0).standard_normal((150, 5))
EXACT = {
    "rbf": ({}, pairwise.rbf_kernel(X, gamma=0.2)),
    "laplacian": ({}, pairwise.laplacian_kernel(X, gamma=0.2)),
    "matern": ({"nu": 1.5}, Matern(length_scale=0.4**-0.5, nu=1.5)(X)),
}


def compute_cos_sin(radians, dtype):
    pairs = np.stack([radians / (2 * np.pi)] * 2).astype(dtype)
    expand_pairs(pairs, TRIG_COEFFICIENTS[np.dtype(dtype)])
    return pairs


@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 2e-6), (np.float64, 1e-14)])
def test_sine_and_cosine_up_to_ten(dtype, bound):
    radians = np.linspace(-10, 10, 1_000_001)
    assert np.abs(compute_cos_sin(radians, dtype) - [np.cos(radians), np.sin(radians)]).max() < bound


def test_large_phases_lose_only_their_own_rounding():
    radians = np.geomspace(10, 1e6, 200_000)
    errors = np.abs(compute_cos_sin(radians, np.float32) - [np.cos(radians), np.sin(radians)])
    assert (errors <= 1e-6 + radians * 2.0**-24).all()


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        *[(Kernel(name, 0.2, **options), matrix) for name, (options, matrix) in EXACT.items()],
        (Kernel("matern", 0.2, nu=2.5), Matern(length_scale=0.4**-0.5, nu=2.5)(X)),
        (Kernel("matern", 0.2, nu=0.5), Matern(length_scale=0.4**-0.5, nu=0.5)(X)),
        (Kernel("linear"), X @ X.T),
        (Kernel("poly", 0.2, degree=2, coef0=0.5), pairwise.polynomial_kernel(X, degree=2, gamma=0.2, coef0=0.5)),
        (Kernel("sigmoid", 0.2), pairwise.sigmoid_kernel(X, gamma=0.2)),
        (Kernel("tl1", 0.2), np.maximum(1 - 0.2 * pairwise.manhattan_distances(X), 0)),
        (Kernel("rbf", np.arange(5.0)), pairwise.rbf_kernel(X * np.sqrt(np.arange(5)), gamma=1)),
    ],
)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_kernels_match_scikit_learn(kernel, expected, form):
    np.testing.assert_allclose(kernel.bind_reference_points(form(X[:40]))(form(X)), expected[:40], atol=1e-7)


@pytest.mark.parametrize("orthogonal", [False, True])
@pytest.mark.parametrize("name", EXACT)
def test_fourier_features_reach_the_kernel_at_the_root_rate(name, orthogonal):
    options, exact = EXACT[name]
    widths, errors = [64, 256, 1024, 4096], []
    for width in widths:
        maps = [
            RandomFourierFeatures(
                n_components=width, kernel=name, gamma=0.2, orthogonal=orthogonal, random_state=seed, **options
            )
            for seed in range(6)
        ]
        errors.append(np.mean([compute_rms((Phi := m.fit_transform(X)) @ Phi.T - exact) for m in maps]))
    assert np.polyfit(np.log(widths), np.log(errors), 1)[0] == pytest.approx(-0.5, abs=0.07)
    assert errors[-1] < 1.1 / 4096**0.5


def test_orthogonal_sampling_lowers_the_error():
    def compute_error(orthogonal):
        maps = [
            RandomFourierFeatures(n_components=80, gamma=0.03, orthogonal=orthogonal, random_state=s) for s in range(20)
        ]
        return np.mean(
            [compute_rms((Phi := m.fit_transform(X)) @ Phi.T - pairwise.rbf_kernel(X, gamma=0.03)) for m in maps]
        )

    assert compute_error(True) < 0.8 * compute_error(False)


@pytest.mark.parametrize("width", [1, 3, 67])
def test_odd_widths_are_unbiased(width):
    maps = [RandomFourierFeatures(n_components=width, gamma=0.2, random_state=seed) for seed in range(1500 // width)]
    features = [m.fit_transform(X[:20]) for m in maps]
    assert features[0].shape == (20, width)
    assert compute_rms(np.mean([Phi @ Phi.T for Phi in features], axis=0) - EXACT["rbf"][1][:20, :20]) < 0.04


def test_dask_input_stays_lazy_and_blockwise():
    reads = []
    lazy = da.from_array(X.astype(np.float32), chunks=(40, 5)).map_blocks(
        lambda block: reads.append(1) or block, meta=np.empty((0, 0), np.float32)
    )
    transformer = RandomFourierFeatures(n_components=32, gamma=0.2)
    Phi = transformer.fit_transform(lazy)
    assert (reads, Phi.chunks, Phi.dtype) == ([], ((40, 40, 40, 30), (32,)), np.float32)
    np.testing.assert_allclose(Phi.compute(), transformer.transform(X), atol=2e-6)


@pytest.mark.parametrize("outputs", [1, 3, 20])
@pytest.mark.parametrize("width", [2, 70, 256])
def test_fused_loops_equal_the_plain_products(width, outputs):
    rng, features = np.random.default_rng(1), FourierMap.draw(Kernel(), 5, width, 0)
    W, Y, v = rng.standard_normal((width + 1, outputs)), rng.standard_normal((150, outputs)), rng.random(150)
    F = np.column_stack([features(X), np.ones(150)])
    np.testing.assert_allclose(features.compute_scores(X, W[:-1]), F[:, :-1] @ W[:-1], atol=1e-12)
    for descent in (
        features.compute_negative_gradient(X, Y, v, W),
        FeatureMap.compute_negative_gradient(features, X, Y, v, W),
    ):
        np.testing.assert_allclose(descent, F.T @ (v[:, None] * (Y - F @ W)), atol=1e-10)


@pytest.mark.parametrize("kind", ["fourier", "nystroem"])
def test_gamma_gradient_is_minus_the_derivative_of_the_loss(kind):
    rng = np.random.default_rng(0)
    W, Y = rng.standard_normal((70, 2)), rng.standard_normal((150, 2))
    features = (
        FourierMap.draw(Kernel("rbf", 0.3), 5, 70, 0)
        if kind == "fourier"
        else NystroemMap.from_prototypes(Kernel(), X[:70])
    )
    expansion = features.build_linear_model(W, 0)

    def compute_loss(log_gamma):
        if kind == "fourier":
            return np.sum((Y - expansion(X * np.exp(log_gamma / 2))) ** 2)
        kernel = Kernel("rbf", np.exp(log_gamma)).bind_reference_points(expansion.features.prototypes)
        return np.sum((Y - kernel(X).T @ expansion.weights) ** 2)

    slopes = np.array([compute_loss(step) - compute_loss(-step) for step in 1e-6 * np.eye(5)])
    gradient = features.compute_gamma_gradient(X, Y - expansion(X), W)
    np.testing.assert_allclose(gradient / np.linalg.norm(gradient), -slopes / np.linalg.norm(slopes), atol=1e-5)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "matern"])
def test_nystroem_on_all_rows_is_the_kernel(kernel):
    Phi = NystroemFeatures(n_components=150, kernel=kernel, gamma=0.2).fit_transform(X)
    np.testing.assert_allclose(Phi @ Phi.T, EXACT[kernel][1], atol=1e-6)


def test_nystroem_keeps_only_the_rank_of_a_linear_kernel():
    assert NystroemFeatures(n_components=50, kernel="linear").fit_transform(X).shape == (150, 5)


def test_each_prototype_selection_outperforms_random_on_its_objective():
    pool, kernel = np.random.default_rng(0).standard_normal((2000, 2)), Kernel("rbf", 1.0)
    chosen = {how: choose_prototypes(pool, 30, how, kernel) for how in ("random", "kmeans", "entropy", "cholesky")}
    crowding = {how: pairwise.rbf_kernel(Z, gamma=1).mean() for how, Z in chosen.items()}
    distance = {how: np.mean(pairwise.euclidean_distances(pool, Z).min(axis=1) ** 2) for how, Z in chosen.items()}
    volume = {how: np.linalg.slogdet(pairwise.rbf_kernel(Z, gamma=1))[1] for how, Z in chosen.items()}
    assert crowding["entropy"] < 0.5 * crowding["random"]
    assert distance["kmeans"] < 0.7 * distance["random"]
    assert volume["cholesky"] > volume["random"] + 10


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_kmeans_prototypes_are_scikit_learns(form):
    pool = np.random.default_rng(0).standard_normal((16 * 40, 6)).clip(0)
    expected = KMeans(40, init=pool[:40], max_iter=10, tol=0).fit(pool).cluster_centers_
    np.testing.assert_allclose(choose_prototypes(form(pool), 40, "kmeans", Kernel()), expected, atol=1e-12)


def test_kmeans_prototypes_spread_out_when_most_rows_are_the_same():
    pool = np.vstack([np.zeros((200, 5)), X[:100]])
    assert len(np.unique(choose_prototypes(pool, 20, "kmeans", Kernel()), axis=0)) == 20


@pytest.mark.parametrize("size", [1, 17, 129, 700])
def test_triangles_are_inverted_and_mirrored(size):
    matrix = np.random.default_rng(0).standard_normal((size, size)) + size * np.eye(size)
    np.testing.assert_allclose(
        np.triu(blas.invert_triangular(matrix.copy())), np.linalg.inv(np.triu(matrix)), atol=1e-14
    )
    for given in (matrix, np.asfortranarray(matrix)):
        np.testing.assert_array_equal(blas.to_symmetric(given), np.tril(matrix) + np.tril(matrix, -1).T)


def test_fourier_features_refuse_other_kernels():
    with pytest.raises(BochnerError, match="nystroem"):
        RandomFourierFeatures(kernel="poly").fit(X)


@pytest.mark.parametrize(("columns", "gamma", "single"), [(60, 0.01, True), (3, 0.1, False), (60, 30.0, False)])
def test_kernel_values_are_float32_only_where_that_is_harmless(columns, gamma, single):
    """Few columns make the prototypes nearly dependent, and a narrow kernel makes distances cancel."""
    rows = (5 + np.random.default_rng(0).standard_normal((900, columns))).astype(np.float32)
    features = NystroemMap.from_prototypes(Kernel("rbf", gamma), rows[:300].astype(float))
    kernel = pairwise.rbf_kernel(features.kernel_map.prototypes, rows.astype(float), gamma=gamma)
    assert (features.compute_tile(rows).dtype == np.float32) == single
    np.testing.assert_allclose(
        features.compute_tile(rows), np.linalg.solve(features.cholesky_upper.T, kernel), atol=2e-5
    )
    for size in (1, 1e4):
        weights = size * np.random.default_rng(1).standard_normal((features.n_components, 2))
        np.testing.assert_allclose(features.kernel_map.compute_scores(rows, weights), kernel.T @ weights, atol=5e-5)


@pytest.mark.parametrize("count", [10, 50, 100])
def test_frequencies_are_orthogonal_and_normal_on_wide_rows(count):
    draws = Kernel("rbf", 0.5).sample_frequencies(count, 100, np.random.default_rng(0), orthogonal=True)
    products = draws @ draws.T
    np.testing.assert_allclose(products, np.diag(products.diagonal()), atol=1e-9)
    assert (draws.mean(), draws.std()) == pytest.approx((0, 1), abs=0.1)
