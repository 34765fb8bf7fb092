"""Representative rows, by FURS on a nearest-neighbour graph that is built in blocks (Mall et al. 2014)."""

import operator
from math import ceil
from typing import Any

import numpy as np
from scipy import sparse

from bochner.engine.executors import Executor
from bochner.engine.progress import track_progress
from bochner.engine.selection import get_active_executor
from bochner.features.furs import select_furs_nodes
from bochner.types import Array, Matrix, to_dense

ROWS_PER_REPRESENTATIVE = 32
_TASK_ROWS, _TILE_CELLS = 2048, 1 << 21


def _find_nearest_neighbors(count: int, X: Array, start: int) -> list[tuple[Array, Array]]:
    """The positions and squared distances of the `count` nearest other rows, for one task's rows."""
    norms, found, step = np.einsum("ij,ij->i", X, X), [], max(8, _TILE_CELLS // len(X))
    for first in range(start, stop := min(start + _TASK_ROWS, len(X)), step):
        rows = np.arange(first, min(first + step, stop))
        distances = X[rows] @ X.T
        distances *= -2
        distances += norms
        distances[np.arange(len(rows)), rows] = np.inf
        indices = np.argpartition(distances, count - 1, axis=1)[:, :count].copy()
        found.append((indices, np.maximum(np.take_along_axis(distances, indices, 1) + norms[rows, None], 0)))
    return found


def build_neighbor_graph(X: Array, neighbours: int) -> Any:
    """A symmetric sparse matrix of Gaussian weights, whose bandwidth follows Silverman's rule."""
    (rows, columns), X = X.shape, X - X.mean(axis=0)
    bandwidth = (np.sqrt(X.var(axis=0).mean()) or 1) * (4 / ((columns + 2) * rows)) ** (1 / (columns + 4))
    executor, starts = get_active_executor() if rows > _TASK_ROWS else Executor(), range(0, rows, _TASK_ROWS)
    (scattered,) = executor.scatter_items([X])
    with track_progress("Finding neighbours", rows) as advance:
        tasks = [[neighbours, scattered, start] for start in starts]
        found = executor.reduce(_find_nearest_neighbors, operator.add, tasks, lambda _: advance(rows / len(tasks)))
    indices, distances = (np.concatenate(parts).ravel() for parts in zip(*found, strict=True))
    weights = np.exp(np.maximum(-distances / (2 * bandwidth**2), -700))
    graph = sparse.csr_array((weights, indices, np.arange(rows + 1) * neighbours), shape=(rows, rows))
    return graph.maximum(graph.T).tocsr()


def select_representatives(X: Matrix, count: int) -> Array:
    """The positions of `count` rows. Each stands for its neighbours, so they get enough to cover all the rows."""
    if (rows := X.shape[0]) <= count:
        return np.arange(rows)
    return select_furs_nodes(build_neighbor_graph(to_dense(X), min(rows - 1, ceil(1.5 * rows / count))), count)
