"""Multilevel hierarchical KSC (Mall, Langone and Suykens 2014): groups of like scores become the next level's items."""

import numpy as np

from bochner.features.prototypes import sum_by_cluster
from bochner.solvers.spectral.codebooks import Codebook, normalize_rows
from bochner.types import Array

_INITIAL_THRESHOLD = 0.15
_MAX_SAMPLE_ROWS = 3000


def _group_by_distance(distances: Array, threshold: float) -> Array:
    """The item with the most others within the threshold takes them as its group, and so on with the rest."""
    near, labels = distances <= threshold, np.full(len(distances), -1)
    np.fill_diagonal(near, True)
    counts = near.sum(axis=1)
    while (free := labels < 0).any():
        members = near[np.where(free, counts, -1).argmax()] & free
        labels[members] = labels.max() + 1
        counts -= near[members].sum(axis=0)
    return labels


def build_hierarchy(scores: Array) -> tuple[Codebook, Array]:
    """The codebook of the finest groups, and for each of those a row of its groups at every level."""
    means, threshold = normalize_rows(scores[:_MAX_SAMPLE_ROWS, 1:]), _INITIAL_THRESHOLD
    sizes: Array = np.ones(len(means))
    levels, finest = list[Array](), means
    while True:
        distances = 1 - means @ means.T  # the mean cosine distance between their members
        if levels:
            np.fill_diagonal(distances, np.inf)
            threshold = max(threshold, float(distances.min(axis=1).mean()) + 1e-9)
        groups = _group_by_distance(distances, threshold)
        if levels and groups.max() == 0:
            return Codebook(np.pad(normalize_rows(finest), [(0, 0), (1, 0)]), uses_signs=False), np.transpose(levels)
        sums, sizes = sum_by_cluster(groups, means * sizes[:, None], groups.max() + 1), np.bincount(groups, sizes)
        means = sums / sizes[:, None]
        finest = finest if levels else means
        levels.append(groups[levels[-1]] if levels else np.arange(len(means)))
