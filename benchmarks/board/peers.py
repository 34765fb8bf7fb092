"""The other ways to do each job. A peer imports, loads and compiles, and returns the function that is timed.

Each runs in a process of its own, which imports only what that peer needs.
"""

import pickle
import shutil
from functools import partial

import numpy as np

BASIS_SIZE, ALPHA, COMPONENT_COUNT, LAGS = 1024, 1.0, 10, 4
MLP_LAYERS, BATCH_SIZE = [256, 256], 256


def get_epoch_count(data):
    return int(np.clip(200_000 // data.shape[0], 1, 20))


def load_pickle(data, name):
    return pickle.loads((data.directory / f"{name}.pickle").read_bytes())


def _build_pipeline(data, *steps):
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(*[StandardScaler()] * (not data.is_sparse), *steps)


def _bind_fit(model, data, target=None, method="predict"):
    X, y = data["X"], target and data[target]
    return lambda: getattr(model.fit(X, y), method)


def build_feature_map(data, kind, width=BASIS_SIZE):
    from sklearn.kernel_approximation import Nystroem, RBFSampler

    count = min(width, data.shape[0]) if kind == "nystroem" else width
    return (Nystroem if kind == "nystroem" else RBFSampler)(gamma=data.gamma, n_components=count, random_state=0)


def build_ridge_pipeline(data, kind):
    from sklearn.linear_model import RidgeClassifier

    return _build_pipeline(data, build_feature_map(data, kind), RidgeClassifier(ALPHA, copy_X=False))


def prepare_ridge(kind, data):
    return _bind_fit(build_ridge_pipeline(data, kind), data, "label")


def encode_signs(labels, data):
    return np.where(labels[:, None] == np.arange(data.shape[2] == 2, data.shape[2]), 1, -1).astype(np.float32)


def _predict_labels(predict, X):
    scores = predict(X)
    return scores.argmax(axis=1) if scores.shape[1] > 1 else (scores[:, 0] > 0).astype(int)


def prepare_dask_gram(data):
    import lssvm_peers

    X, Y = data.load_dense(), encode_signs(data["label"], data)
    return lambda: partial(_predict_labels, lssvm_peers.fit_dask_gram(X, Y, data.gamma, ALPHA, BASIS_SIZE))


def prepare_ridge_search(data):
    """Five widths, each with all its penalties by leave-one-out, on as large a sample as Bochner takes."""
    from sklearn.linear_model import RidgeClassifierCV

    X, y, final = data["X"], data["label"], build_ridge_pipeline(data, "fourier")

    def evaluate_gamma(gamma):
        sampler = build_feature_map(data, "fourier", BASIS_SIZE // 2 if len(y) > 1200 else BASIS_SIZE).set_params(
            gamma=gamma
        )
        found = _build_pipeline(data, sampler, RidgeClassifierCV(np.logspace(-4, 2, 7))).fit(X[:16_000], y[:16_000])[-1]
        return found.best_score_, gamma, found.alpha_

    def run():
        _, gamma, alpha = max(map(evaluate_gamma, data.gamma * 3.0 ** np.arange(-2, 3)))
        return final.set_params(rbfsampler__gamma=gamma, ridgeclassifier__alpha=alpha).fit(X, y).predict

    return run


def prepare_random_search(data):
    from scipy.stats import loguniform
    from sklearn.model_selection import RandomizedSearchCV

    space = {"rbfsampler__gamma": loguniform(data.gamma / 30, data.gamma * 30)}
    space["ridgeclassifier__alpha"] = loguniform(1e-4, 10)
    search = RandomizedSearchCV(build_ridge_pipeline(data, "fourier"), space, n_iter=30, n_jobs=-1, random_state=0)
    return _bind_fit(search, data, "label")


def prepare_kernel_ridge(data):
    from sklearn.kernel_ridge import KernelRidge

    model, X, Y = (
        _build_pipeline(data, KernelRidge(ALPHA, kernel="rbf", gamma=data.gamma)),
        data["X"],
        encode_signs(data["label"], data),
    )
    return lambda: partial(_predict_labels, model.fit(X, Y).predict)


def prepare_huber(data):
    from sklearn.linear_model import HuberRegressor

    return _bind_fit(
        _build_pipeline(data, build_feature_map(data, "fourier"), HuberRegressor(alpha=ALPHA)), data, "value"
    )


def prepare_lasso(data):
    """Bochner's penalty is on the summed loss of a standardised target."""
    from sklearn.linear_model import Lasso

    model = Lasso(ALPHA * data["value"].std() / 2 / data.shape[0], precompute=data.shape[0] > BASIS_SIZE)
    return _bind_fit(_build_pipeline(data, build_feature_map(data, "fourier"), model), data, "value")


def prepare_pytorch(name, data):
    import network_peers

    return network_peers.build_pytorch_trainer(
        load_pickle(data, name), data.load_dense(), data["label"], folded=True, compiled=False
    )


def prepare_jax(name, data):
    import network_peers

    return network_peers.build_jax_trainer(load_pickle(data, name), data.load_dense(), data["label"], folded=True)


def build_mlp_pipeline(data):
    from sklearn.neural_network import MLPClassifier

    settings = {"batch_size": BATCH_SIZE, "max_iter": get_epoch_count(data), "n_iter_no_change": 100, "random_state": 0}
    return _build_pipeline(data, MLPClassifier(MLP_LAYERS, **settings))


def prepare_mlp(data):
    return _bind_fit(build_mlp_pipeline(data), data, "label")


def prepare_default_mlp(data):
    from sklearn.neural_network import MLPClassifier

    return _bind_fit(_build_pipeline(data, MLPClassifier(random_state=0)), data, "label")


def load_input_rows(data, one_row):
    return data["X"][:1].copy() if one_row else data["X"]


def prepare_inference(name, method, one_row, data):
    return partial(getattr(load_pickle(data, name), method), load_input_rows(data, one_row))


def prepare_pytorch_prediction(name, one_row, data):
    import network_peers

    X = load_input_rows(data, one_row)
    return partial(network_peers.build_pytorch_predictor(load_pickle(data, name)), X.toarray() if data.is_sparse else X)


def prepare_csv_prediction(name, data):
    import pyarrow as pa
    from pyarrow import csv

    model = load_pickle(data, name)

    def run():
        with csv.open_csv(data.text_file, csv.ReadOptions(block_size=1 << 23)) as batches:
            parts = [model.predict(np.asarray(batch.drop_columns("label").to_tensor(), "f")) for batch in batches]
        csv.write_csv(pa.table({"prediction": np.concatenate(parts)}), data.directory / "peer.csv")

    return run


def prepare_evaluation(name, data):
    from sklearn.metrics import accuracy_score, roc_auc_score

    model, X, y = load_pickle(data, name), data["X"], data["label"]
    return lambda: (roc_auc_score(y, scores := model.decision_function(X)), accuracy_score(y, scores > 0))


def prepare_nystroem_pca(data):
    from sklearn.decomposition import PCA

    steps = build_feature_map(data, "nystroem"), PCA(COMPONENT_COUNT, random_state=0)
    return _bind_fit(_build_pipeline(data, *steps), data, method="transform")


def prepare_truncated_svd(data):
    from sklearn.decomposition import TruncatedSVD

    return _bind_fit(TruncatedSVD(COMPONENT_COUNT, random_state=0), data, method="transform")


def prepare_nystroem_clustering(data):
    """Nyström features, their leading components and k-means, on as large a sample as Bochner takes."""
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA

    steps = (
        build_feature_map(data, "nystroem", 400),
        PCA(data.group_count - 1, random_state=0),
        KMeans(data.group_count, random_state=0),
    )
    model, X = _build_pipeline(data, *steps), data["X"]

    def run():
        model.fit(X[:100_000]).predict(X)
        return model.predict

    return run


def prepare_graph_clustering(data):
    """It cannot label new rows, so each takes the cluster of its nearest training rows."""
    from sklearn.cluster import SpectralClustering
    from sklearn.neighbors import KNeighborsClassifier

    model, X = SpectralClustering(data.group_count, affinity="nearest_neighbors", random_state=0), data["X"]
    return lambda: KNeighborsClassifier().fit(X, model.fit_predict(X)).predict


def prepare_label_spreading(data):
    from sklearn.semi_supervised import LabelSpreading

    return _bind_fit(_build_pipeline(data, LabelSpreading("knn", n_neighbors=20, alpha=0.9)), data, "few_labels")


def prepare_two_view_model(name, data):
    """Nyström features of each view, then the singular vectors of their cross-covariance, whitened for CCA."""
    from sklearn.cross_decomposition import PLSSVD
    from sklearn.decomposition import PCA

    X, Y = data["X"], data["views"].astype(np.float32)
    first, second = (
        _build_pipeline(data, build_feature_map(data, "nystroem", 256).set_params(gamma=gamma), *whitening)
        for gamma, whitening in [(g, [PCA(100, whiten=True)] * (name == "cca")) for g in (data.gamma, 0.25)]
    )

    def run():
        model = PLSSVD(2, scale=False).fit(first.fit_transform(X), second.fit_transform(Y))
        return lambda X, Y: model.transform(first.transform(X), second.transform(Y))

    return run


def prepare_nystroem_pmf(data):
    model, X = _build_pipeline(data, build_feature_map(data, "nystroem")), data["X"]

    def run():
        mean = (features := model.fit_transform(X)).mean(axis=0)
        total = (features @ mean).clip(0).sum()
        return lambda new: model.transform(new) @ mean / total

    return run


def prepare_lagged_ridge(data):
    from sklearn.linear_model import Ridge

    model, series = (
        _build_pipeline(data, build_feature_map(data, "fourier"), Ridge(ALPHA)),
        data["views"].astype(np.float32),
    )
    return lambda: model.fit(np.hstack([series[k : k - LAGS] for k in range(LAGS)]), series[LAGS:])


def prepare_leiden(data):
    import igraph

    edges = np.load(data.directory / "edges.npy")
    return lambda: igraph.Graph(edges=edges).community_leiden("modularity").membership


def _clear_output_store(data):
    shutil.rmtree(out := data.directory / "peer.zarr", ignore_errors=True)
    return str(out)


def prepare_dask_ingestion(data):
    """It neither shuffles, splits, measures nor checksums. A LIBSVM file is read whole by scikit-learn."""
    import dask.array as da
    import dask.dataframe as dd
    import zarr  # noqa: F401  so that importing it is not timed

    if data.is_sparse:
        from sklearn.datasets import load_svmlight_file

    def read_rows():
        if data.is_sparse:
            X = da.from_array(load_svmlight_file(data.text_file, dtype=np.float32)[0], (2000, -1), asarray=False)
            return X.map_blocks(lambda block: block.toarray(), meta=np.empty((0, 0), np.float32))
        frame = dd.read_csv(data.text_file, dtype="float32", engine="pyarrow")
        return frame.to_dask_array(lengths=True).rechunk((6_000_000 // data.shape[1], -1))

    return lambda: read_rows().to_zarr(_clear_output_store(data), compressors=None)


def prepare_zarr_read(data):
    """Reading every array with Zarr checks its CRC, though not against a manifest."""
    import zarr

    members = zarr.open_group(data.directory / "label-stratified.zarr", mode="r").members(max_depth=None)
    arrays = [member for _, member in members if isinstance(member, zarr.Array)]
    return lambda: [len(array[:]) for array in arrays]
