"""Kernel PCA, clustering and communities, beside dask-ml and Louvain."""

import sys
import warnings
from contextlib import suppress
from pathlib import Path

import dask.array as da
import networkx as nx
import numpy as np
import pandas as pd
from harness import BOCHNER_COMMAND, DATA_DIRECTORY, WORK_DIRECTORY, measure_command, print_row, run_parts, time_call
from public import get_public_store
from shapes import generate_circles, generate_planted_graph, generate_spirals, generate_unequal_blobs
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.preprocessing import StandardScaler

import bochner
from bochner import KernelPCA, KernelSpectralClustering, LSSVMClassifier, SemiSupervisedKSC
from bochner.data.options import EdgeOptions
from bochner.graphs.edges import read_graph
from bochner.graphs.quality import compute_community_quality

GRAPH_FILES = [
    "football.gml",
    "email-Eu-core.txt.gz",
    "pgp.edges",
    "ca-HepTh.txt.gz",
    "email-Enron.txt.gz",
    "power_grid.edges",
]


def measure_shapes():
    """5,000 generated rows, ten seeds: how often the number of clusters is found, and the ARI on unseen rows"""
    print_row("shape", "right count", "least ARI", "mean by centres", "mean by signs")
    for shape, count in [(generate_circles, 3), (generate_spirals, 3), (generate_unequal_blobs, 4)]:
        found = []
        for seed in range(100, 110):
            X, (unseen, y) = shape(5000, count, seed)[0], shape(5000, count, seed + 100)
            model = KernelSpectralClustering().fit(X)
            signs = KernelSpectralClustering(n_clusters=model.n_clusters_, gamma=model.gamma_, decoding="sign").fit(X)
            found.append([model.n_clusters_ == count, *(ari(y, each.predict(unseen)) for each in (model, signs))])
        right, centres, by_sign = np.transpose(found)
        print_row(shape.__name__, int(right.sum()), centres.min(), centres.mean(), by_sign.mean())


def measure_against_dask_ml():
    """5M generated rows in memory, fitted and labelled; dask-ml is given the count and the best of four widths"""
    from dask_ml.cluster import SpectralClustering

    def cluster_with_dask_ml(X, count, gamma):
        model = SpectralClustering(count, gamma=gamma, random_state=0, persist_embedding=True)
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # narrow kernels give it NaN
            return np.asarray(model.fit(da.from_array(X, (250_000, -1))).labels_)
        return np.zeros(len(X))

    KernelSpectralClustering(affinity="kernel").fit(generate_circles(1000)[0])
    print_row("shape", "Bochner unaided", "ARI", "dask-ml", "ARI", "ratio", "its gamma")
    for shape, count in [(generate_unequal_blobs, 4), (generate_circles, 3)]:
        X, y = shape(5_000_000, count)
        X = StandardScaler().fit_transform(X)
        bochner_seconds, labels = time_call(KernelSpectralClustering(affinity="kernel").fit_predict, X)
        gamma = max([1, 4, 16, 48], key=lambda gamma: ari(y[:20_000], cluster_with_dask_ml(X[:20_000], count, gamma)))
        peer_seconds, their_labels = time_call(cluster_with_dask_ml, X, count, gamma)
        print_row(
            shape.__name__,
            bochner_seconds,
            ari(y, labels),
            peer_seconds,
            ari(y, their_labels),
            peer_seconds / bochner_seconds,
            gamma,
        )


def measure_memory():
    """5M generated rows from a store, by the commands: seconds and peak MB"""
    X, y = generate_circles(5_000_000)
    store, model = WORK_DIRECTORY / "circles.zarr", WORK_DIRECTORY / "circles.model"
    bochner.ingest(pd.DataFrame(X).add_prefix("x").assign(y=y), store, target="y", test_fraction=0, overwrite=True)
    for rows in ("100000", "null"):
        command = [
            "train",
            store,
            "--model=ksc",
            "--set=affinity=kernel",
            f"--set=max_rows={rows}",
            "--out",
            model,
            "--overwrite",
        ]
        print_row(f"train, max_rows={rows}", *measure_command(*BOCHNER_COMMAND, *command))
    print_row(
        "predict",
        *measure_command(
            *BOCHNER_COMMAND, "predict", model, store, "--out", out := WORK_DIRECTORY / "circles.parquet", "--overwrite"
        ),
    )
    print_row("ARI", ari(y, pd.read_parquet(out).prediction))


def measure_networks():
    """clusters, modularity, mean conductance and seconds, beside NetworkX's Louvain"""
    bochner.communities(generate_planted_graph(100, 2)[0])
    for name in GRAPH_FILES:
        adjacency = read_graph([str(DATA_DIRECTORY / "networks" / name)], EdgeOptions()).adjacency
        bochner_seconds, found = time_call(bochner.communities, adjacency)
        peer_seconds, groups = time_call(
            nx.community.louvain_communities, nx.from_scipy_sparse_array(adjacency), seed=0
        )
        labels = np.empty(adjacency.shape[0], int)
        for label, nodes in enumerate(groups):
            labels[list(nodes)] = label
        print_row(
            name,
            *found.quality[0].values(),
            bochner_seconds,
            "Louvain",
            *compute_community_quality(adjacency, labels).values(),
            peer_seconds,
        )


def measure_large_network():
    """1M generated nodes, 9M edges and 20 planted communities: seconds and peak MB, the network included"""
    out, here = WORK_DIRECTORY / "labels.npy", str(Path(__file__).parent)
    code = f"import sys; sys.path.insert(0, {here!r}); import bochner, numpy, shapes; "
    code += f"numpy.save({str(out)!r}, bochner.communities(shapes.planted_network(10**6, 20)[0]).labels)"
    print_row(*measure_command(sys.executable, "-c", code), "ARI", ari(np.arange(10**6) % 20, np.load(out)))


def measure_usps():
    """test accuracy with 1% of the training labels, five draws; and pre-images after corrupted training"""
    data, scores = get_public_store("usps"), []
    X, y, test_X, test_y = (array.compute() for split in (data.train, data.test) for array in (split.X, split.y))
    for seed in range(5):
        labels, known = np.full(len(y), -1), np.random.default_rng(100 + seed).permutation(len(y))[: len(y) // 100]
        labels[known] = y[known]
        scores.append([])
        for scale in (True, False):
            alone = LSSVMClassifier(features="exact", scale=scale).fit(X[known], y[known])
            scores[-1] += [
                100 * m.score(test_X, test_y)
                for m in (SemiSupervisedKSC(affinity="kernel", scale=scale).fit(X, labels), alone)
            ]
    print_row("semi-supervised, LS-SVM; the same unscaled", *np.mean(scores, axis=0))
    clean, test = X[:1000].astype(float), test_X[:500]
    corrupted = clean + np.random.default_rng(0).standard_normal(clean.shape) * (np.arange(1000) < 100)[:, None]
    for scheme in (None, "hampel"):
        model = KernelPCA(n_components=32, gamma=0.005, scale=False, robust=scheme).fit(corrupted)
        pairs = [(test, test), (corrupted[:100], clean[:100])]
        print_row(scheme, *(np.mean((model.inverse_transform(model.transform(a)) - b) ** 2) for a, b in pairs))


if __name__ == "__main__":
    run_parts(
        __doc__,
        measure_shapes,
        measure_against_dask_ml,
        measure_memory,
        measure_networks,
        measure_large_network,
        measure_usps,
    )
