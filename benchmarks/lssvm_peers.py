"""Other ways to fit the same ridge model. Each takes scaled float32 rows in memory and returns a predictor."""

import importlib.util

import dask.array as da
import numpy as np
import scipy.linalg
from threadpoolctl import threadpool_limits


def fit_dask_gram(X, Y, gamma, alpha, width):
    """One float32 Gram matrix per block of a Dask array, summed in float64, with one BLAS thread per task."""
    rng = np.random.default_rng(0)
    frequencies = (rng.standard_normal((X.shape[1], width)) * np.sqrt(2 * gamma)).astype(np.float32)
    phases, amplitude = rng.uniform(0, 2 * np.pi, width).astype(np.float32), np.sqrt(2 / width)

    def compute_features(block):
        Phi = block @ frequencies
        Phi += phases
        return np.cos(Phi, out=Phi)

    def compute_gram_block(block, targets):
        Phi, right = compute_features(block), np.column_stack([np.ones(len(block), np.float32), targets])
        return np.hstack([Phi.T @ Phi, Phi.T @ right])[None]

    rows = max(8192, 4 * width)
    X = X if isinstance(X, da.Array) else da.from_array(X, chunks=(rows, -1), name=False)
    blocks = X, da.from_array(Y, chunks=(X.chunks[0], -1), name=False)
    shape = (1, width, width + 1 + Y.shape[1])
    grams = da.map_blocks(compute_gram_block, *blocks, chunks=shape, new_axis=2, meta=np.empty((0, 0, 0), np.float32))
    with threadpool_limits(1):
        total = grams.sum(axis=0, dtype=np.float64, split_every=4).compute()
    mean, target_mean = total[:, width] / len(X), Y.mean(axis=0, dtype=np.float64)
    scatter = total[:, :width] - len(X) * np.outer(mean, mean) + alpha / amplitude**2 * np.eye(width)
    W = scipy.linalg.solve(scatter, total[:, width + 1 :] - len(X) * np.outer(mean, target_mean), assume_a="sym")
    return lambda new: compute_features(new) @ W + (target_mean - mean @ W)


def fit_scikit_learn(X, Y, gamma, alpha, width):
    from sklearn.kernel_approximation import RBFSampler
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    ridge = Ridge(alpha=alpha, copy_X=False)
    return make_pipeline(RBFSampler(gamma=gamma, n_components=width, random_state=0), ridge).fit(X, Y).predict


def fit_xgpr(X, Y, gamma, alpha, width):
    from xGPR import build_regression_dataset, xGPRegression

    dataset = build_regression_dataset(X, Y[:, 0].astype(np.float64), chunk_size=4000)
    model = xGPRegression(num_rffs=width, verbose=False)
    model.set_hyperparams(np.log([np.sqrt(alpha), np.sqrt(2 * gamma)]), dataset)
    model.fit(dataset, mode="exact", suppress_var=True)
    return lambda new: model.predict(new)[:, None]


def fit_falkon(X, Y, gamma, alpha, width):
    """Nyström centres in place of Fourier features, as many of them, and ten iterations."""
    import falkon as library
    import torch

    options = library.FalkonOptions(use_cpu=True, keops_active="no", max_cpu_mem=2**28)
    kernel = library.kernels.GaussianKernel((2 * gamma) ** -0.5, opt=options)
    model = library.Falkon(kernel, penalty=alpha / len(X), M=width, maxiter=10, seed=0, options=options)
    model.fit(torch.from_numpy(X), torch.from_numpy(Y))
    return lambda new: model.predict(torch.from_numpy(new)).numpy()


def get_installed_peers():
    optional = {"xGPR": fit_xgpr, "falkon": fit_falkon}
    return {"dask.array": fit_dask_gram, "scikit-learn": fit_scikit_learn} | {
        name: peer for name, peer in optional.items() if importlib.util.find_spec(name)
    }
