"""Clustering and learning from a few labels on real classes, beside k-means and label spreading.

Besides the files of public.py it reads penbased.dat, texture.dat and letter.dat of the KEEL repository, from
`BOCHNER_DATA`/classification. A table whose file is missing is skipped.
"""

import time
import warnings
from itertools import product

import numpy as np
import pandas as pd
from board.inputs import _generate_mixture
from harness import DATA_DIRECTORY, print_row, run_parts
from public import TABLES, get_public_store
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits, make_moons
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.model_selection import train_test_split
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import LabelSpreading

from bochner import KernelSpectralClustering, SemiSupervisedKSC

TABLE_NAMES = ["usps", "mfeat-pix", "mfeat-fac", "penbased", "digits", "texture", "letter"]
SEEDS = range(5)
NEIGHBOR_COUNTS, CLAMPING_FACTORS = (5, 7, 10, 20), (0.2, 0.8, 0.99)


def load_table(name):
    if name == "digits":
        return load_digits(return_X_y=True)
    if name in TABLES:
        rows = get_public_store(name).all
        order = np.argsort(rows.source_row.compute())
        return rows.X.compute()[order], rows.y.compute()[order].astype(int)
    table = pd.read_csv(DATA_DIRECTORY / "classification" / f"{name}.dat", header=None, comment="@")
    return table.iloc[:, :-1].to_numpy(float), pd.factorize(table.iloc[:, -1])[0]


def iter_tables():
    for name in TABLE_NAMES:
        try:
            yield name, *load_table(name)
        except FileNotFoundError as error:
            print_row(name, f"skipped: {error.filename} is missing")


def draw_labels(y, seed, count_per_class=5):
    rng, labels = np.random.default_rng(100 + seed), np.full(len(y), -1)
    for label in np.unique(y):
        labels[rng.choice(np.flatnonzero(y == label), count_per_class, replace=False)] = label
    return labels


def measure_clusters():
    """ARI over five seeds. k-means is given the number of classes, and has ten starts"""
    print_row("table", "classes", "clusters", "mean ARI", "least", "k-means, standardized", "k-means, raw")
    for name, X, y in iter_tables():
        models = [KernelSpectralClustering(random_state=seed).fit(X) for seed in SEEDS]
        scores, class_count = [ari(y, model.labels_) for model in models], len(np.unique(y))
        peer_scores = [
            np.mean([ari(y, KMeans(class_count, n_init=10, random_state=seed).fit_predict(rows)) for seed in SEEDS])
            for rows in (StandardScaler().fit_transform(X).astype(np.float32), X.astype(np.float32))
        ]
        print_row(
            name, class_count, [model.n_clusters_ for model in models], np.mean(scores), min(scores), *peer_scores
        )


def score_label_spreading(X, y, test_X, test_y, draws):
    """The best mean accuracy of any setting on the unlabeled rows, and on the test rows. All share one search."""
    search, results = NearestNeighbors(n_neighbors=max(NEIGHBOR_COUNTS)).fit(X), []
    neighbors, test_neighbors = (search.kneighbors(rows, return_distance=False) for rows in (X, test_X))
    for count, alpha in product(NEIGHBOR_COUNTS, CLAMPING_FACTORS):
        starts, scores = np.arange(len(X) + 1) * count, []
        graph = sparse.csr_array((np.ones(starts[-1]), neighbors[:, :count].ravel(), starts), (len(X), len(X)))
        for labels in draws:
            with warnings.catch_warnings(action="ignore"):  # it warns at max_iter
                model = LabelSpreading(lambda *_, graph=graph: graph.copy(), alpha=alpha, max_iter=100).fit(X, labels)
            predictions = model.label_distributions_[test_neighbors[:, :count]].sum(axis=1).argmax(axis=1)
            scores.append([np.mean((model.transduction_ == y)[labels < 0]), np.mean(predictions == test_y)])
        results.append(np.mean(scores, axis=0))
    return 100 * np.max(results, axis=0)


def measure_few_labels():
    """5 labels a class, five draws: accuracy on the unlabeled training rows, and on a held-out fifth of the table"""
    print_row("table", "Bochner", "held out", "LabelSpreading, standardized", "held out", "raw", "held out")
    for name, *table in iter_tables():
        X, test_X, y, test_y = train_test_split(*table, test_size=0.2, random_state=0, stratify=table[1])
        draws, scores, scaler = [draw_labels(y, seed) for seed in SEEDS], [], StandardScaler().fit(X)
        for labels in draws:
            model = SemiSupervisedKSC().fit(X, labels)
            scores.append([model.score(X[labels < 0], y[labels < 0]), model.score(test_X, test_y)])
        standardized = score_label_spreading(scaler.transform(X), y, scaler.transform(test_X), test_y, draws)
        print_row(
            name, *100 * np.mean(scores, axis=0), *standardized, *score_label_spreading(X, y, test_X, test_y, draws)
        )


def measure_labeling(label_rows, X, y, labels):
    """Wall-clock seconds, CPU seconds, and accuracy."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    with warnings.catch_warnings(action="ignore"):
        predictions = label_rows(X, labels)
    return time.perf_counter() - wall_start, time.process_time() - cpu_start, 100 * np.mean(predictions == y)


def measure_label_speed():
    """100,000 standardized rows and 5 labels a class: one fit, and a label for every row"""
    covertype = get_public_store("covertype").train.rows.sample(100_000, 0)
    tables = {
        "Covertype": (covertype.X, covertype.y.astype(int)),
        "generated, 30 columns": _generate_mixture(100_000, 30, 6, np.random.default_rng(1))[:2],
        "generated, 8 columns": _generate_mixture(100_000, 8, 6, np.random.default_rng(1))[:2],
        "generated moons": make_moons(100_000, noise=0.1, random_state=1),
    }
    methods = [
        lambda X, labels: SemiSupervisedKSC().fit(X, labels).predict(X),
        lambda X, labels: (
            LabelSpreading("knn", n_neighbors=10, alpha=0.99, max_iter=100, n_jobs=-1).fit(X, labels).transduction_
        ),
    ]
    print_row("table", "seconds", "CPU seconds", "accuracy", "LabelSpreading", "CPU seconds", "accuracy")
    for name, (X, y) in tables.items():
        X, labels = StandardScaler().fit_transform(X), draw_labels(y, 0)
        SemiSupervisedKSC().fit(X[:500], np.arange(500) % 3 - 1)  # loads the compiled loops
        print_row(name, *(cell for method in methods for cell in measure_labeling(method, X, y, labels)))


if __name__ == "__main__":
    run_parts(__doc__, measure_clusters, measure_few_labels, measure_label_speed)
