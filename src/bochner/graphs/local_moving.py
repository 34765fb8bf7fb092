"""Letting each node's neighbours correct its label, since its scores may rest on few representatives or none."""

from typing import Any

import numpy as np

from bochner.backends.cpu.compiling import compile_jit
from bochner.types import Array

_SWEEP_COUNT = 3


def refine_labels(adjacency: Any, labels: Array) -> Array:
    """Labels of −1 are filled in from outside inwards, and stay only where no labelled node can be reached."""
    degrees, known = adjacency.sum(axis=1, dtype=np.float64), labels >= 0
    volumes, labels = np.bincount(labels[known], degrees[known]), labels.copy()
    _move_nodes(adjacency.indptr, adjacency.indices, adjacency.data, degrees, volumes, labels)
    return labels


@compile_jit
def _move_nodes(
    starts: Array, neighbours: Array, weights: Array, degrees: Array, volumes: Array, labels: Array
) -> None:
    """Each node in turn joins the neighbouring cluster that raises the modularity most. No cluster is emptied."""
    order, queued, links, total = np.empty(len(labels), np.int64), labels >= 0, np.zeros(len(volumes)), degrees.sum()
    count = queued.sum()
    order[:count] = np.flatnonzero(queued)
    for _ in range(_SWEEP_COUNT):
        index = 0
        while index < count:
            node = order[index]
            own, best = labels[node], labels[node]
            index += 1
            around = neighbours[starts[node] : starts[node + 1]]
            for k, other in enumerate(around):
                if labels[other] >= 0:
                    links[labels[other]] += weights[starts[node] + k]
                elif not queued[other]:
                    order[count], queued[other] = other, True
                    count += 1
            most = -np.inf
            if own >= 0:
                volumes[own] -= degrees[node]
                most = links[own] - degrees[node] * volumes[own] / total if volumes[own] > 1e-9 else np.inf
            for other in around:
                label = labels[other]
                if label >= 0 and links[label] > 0:
                    gain = links[label] - degrees[node] * volumes[label] / total
                    links[label] = 0
                    if gain > most + 1e-12:
                        best, most = label, gain
            labels[node] = best
            volumes[best] += degrees[node]
