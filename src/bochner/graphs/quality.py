"""How good a division of a network is."""

from typing import Any

import numpy as np

from bochner.backends.cpu.compiling import compile_jit
from bochner.types import Array


def compute_community_quality(adjacency: Any, labels: Array) -> dict[str, Any]:
    """Newman's modularity, and the mean over clusters of the cut over the smaller side's volume."""
    volume, within = np.zeros((2, labels.max() + 1))
    _sum_edge_weights(adjacency.indptr, adjacency.indices, adjacency.data, labels.astype(np.int32), volume, within)
    smaller, total = np.minimum(volume, volume.sum() - volume), volume.sum()
    cuts = (volume - within)[smaller > 0] / smaller[smaller > 0]
    return {
        "clusters": int(np.count_nonzero(np.bincount(labels))),
        "modularity": float(within.sum() / total - np.sum((volume / total) ** 2)),
        "conductance": float(cuts.mean()) if len(cuts) else 0.0,
    }


@compile_jit
def _sum_edge_weights(
    starts: Array, neighbors: Array, weights: Array, labels: Array, volume: Array, within: Array
) -> None:
    """For each cluster, add the weight of its nodes' edges to `volume`, and of those that stay in it to `within`."""
    for node, label in enumerate(labels):
        degree = inner_degree = 0.0
        for edge in range(starts[node], starts[node + 1]):
            degree += weights[edge]
            inner_degree += weights[edge] * (labels[neighbors[edge]] == label)
        volume[label] += degree
        within[label] += inner_degree
