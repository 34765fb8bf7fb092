"""Fast and unique representative subsets of a graph's nodes (FURS; Mall, Langone and Suykens 2013)."""

from typing import Any

import numpy as np

from bochner.backends.cpu.compiling import compile_jit
from bochner.types import Array


def select_furs_nodes(adjacency: Any, count: int, candidates: Array | None = None) -> Array:
    """Take nodes by falling degree, passing over the neighbours of those taken until no others are left."""
    degrees = np.asarray(adjacency.sum(axis=1)).ravel()
    order = np.argsort(-degrees, kind="stable")
    order = order if candidates is None else order[candidates[order]]
    return _select_nodes(adjacency.indptr, adjacency.indices, order, min(count, len(order)))


@compile_jit
def _select_nodes(starts: Array, neighbours: Array, order: Array, count: int) -> Array:
    taken, filled, sweep = np.empty(count, np.int64), 0, 0
    resting_until = np.zeros(len(starts) - 1, np.int64)
    while filled < count:
        for node in order:
            if resting_until[node] <= sweep and filled < count:
                for other in neighbours[starts[node] : starts[node + 1]]:
                    resting_until[other] = max(resting_until[other], sweep + 1)
                taken[filled], resting_until[node] = node, count + 1
                filled += 1
        sweep += 1
    return taken
