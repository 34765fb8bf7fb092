"""Choosing the prototypes of a fixed-size model from a pool of rows in random order."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal

import numpy as np
from scipy import sparse

from bochner.backends.cpu.compiling import compile_jit
from bochner.features.kernels import Kernel
from bochner.types import Array, Matrix, to_dense

PrototypeSelection = Literal["random", "kmeans", "entropy", "cholesky", "neighbours"]
POOL_SIZE_FACTORS: dict[PrototypeSelection, int] = {
    "random": 1,
    "kmeans": 16,
    "entropy": 8,
    "cholesky": 4,
    "neighbours": 16,
}
_PROPOSAL_BATCH_SIZE, _TILE_ROWS, _KMEANS_ITERATIONS = 256, 128, 10
_FLOAT32_COLUMN_THRESHOLD = 8  # in fewer columns, many centers lie closer together than float32 resolves
_TASK_CELLS = 1 << 20  # distances
MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


def choose_prototypes(
    pool: Matrix, count: int, selection: PrototypeSelection, kernel: Kernel, map_tasks: MapFunction = map
) -> Matrix:
    pool = pool[: count * POOL_SIZE_FACTORS[selection]]
    if pool.shape[0] <= count:
        return pool
    if selection == "kmeans":
        return _fit_kmeans_centers(pool, count, kernel, map_tasks)
    return pool[(_select_by_entropy if selection == "entropy" else _select_by_pivoting)(pool, count, kernel)]


def _fit_kmeans_centers(pool: Matrix, count: int, kernel: Kernel, map_tasks: MapFunction) -> Array:
    """Lloyd's k-means. scikit-learn's takes longer to import, is slow on sparse rows, and sums in no fixed order."""
    scale, is_dense = np.sqrt(kernel.gamma / np.max(kernel.gamma)), isinstance(pool, np.ndarray)
    mean = pool.mean(axis=0) if is_dense else 0
    points = (pool - mean) * scale if is_dense else (pool * scale).tocsr()
    points = points.astype(np.float32) if points.shape[1] > _FLOAT32_COLUMN_THRESHOLD else points
    centers, norms, labels = to_dense(points[:count]).copy(), (points * points).sum(axis=1), np.empty(0, np.intp)
    task_rows = max(4 * _TILE_ROWS, _TASK_CELLS // count // (1 + is_dense * points.shape[1] // 128))
    tasks = [points[start : start + task_rows] for start in range(0, len(norms), task_rows)]
    for _ in range(_KMEANS_ITERATIONS):
        operands, previous_labels = (np.ascontiguousarray(2 * centers.T), (centers * centers).sum(axis=1)), labels
        results = map_tasks(partial(_find_nearest_centers, *operands), tasks)
        labels, closeness = map(np.concatenate, zip(*results, strict=True))
        is_used = (sizes := np.bincount(labels, minlength=count)) > 0
        centers = to_dense(sum_by_cluster(labels, points, count)) / np.maximum(sizes, 1).astype(points.dtype)[:, None]
        if not is_used.all():  # empty clusters move to the rows that are farthest from their centers
            centers[~is_used] = to_dense(points[np.argsort(closeness - norms, kind="stable")[: count - is_used.sum()]])
        elif np.array_equal(labels, previous_labels):
            break
    return centers.astype(np.float64) / scale + mean


def _find_nearest_centers(doubled: Array, norms: Array, points: Matrix) -> tuple[Array, Array]:
    labels, largest = np.empty(points.shape[0], np.intp), np.empty(points.shape[0], points.dtype)
    step = max(_TILE_ROWS, min(4 * _TILE_ROWS, points.shape[1]))  # narrow tiles stay in the cache
    for start in range(0, len(labels), step):
        closeness = points[rows := slice(start, start + step)] @ doubled
        closeness -= norms
        labels[rows] = closeness.argmax(axis=1)
        largest[rows] = closeness[np.arange(len(closeness)), labels[rows]]
    return labels, largest


def sum_by_cluster(labels: Array, values: Matrix, count: int) -> Matrix:
    if isinstance(values, np.ndarray):
        _add_rows(labels, np.ascontiguousarray(values), sums := np.zeros((count, values.shape[1]), values.dtype))
        return sums
    ones, starts = np.ones(len(labels), values.dtype), np.arange(len(labels) + 1)
    return sparse.csc_array((ones, labels, starts), (count, len(labels))) @ values


@compile_jit
def _add_rows(labels: Array, values: Array, sums: Array) -> None:
    for index in range(len(labels)):
        row, target = values[index], sums[labels[index]]
        for column in range(len(row)):
            target[column] += row[column]


def _select_by_entropy(pool: Matrix, count: int, kernel: Kernel) -> Array:
    """Offer each row in turn for the member that is most crowded, and swap if quadratic Rényi entropy rises.

    The entropy is −log of the mean of the members' kernel matrix, so a swap must lower that sum.
    """
    members = np.arange(count)
    matrix = kernel.bind_reference_points(pool[:count])(pool[:count])
    crowding = matrix.sum(axis=1)
    for start in range(count, pool.shape[0], _PROPOSAL_BATCH_SIZE):
        offers = pool[start : start + _PROPOSAL_BATCH_SIZE]
        against = kernel.bind_reference_points(offers)
        to_members, to_offers = against(pool[members]), against(offers)
        for offer, row in enumerate(to_members):
            out = int(crowding.argmax())
            if 2 * (row.sum() - row[out]) + to_offers[offer, offer] < 2 * crowding[out] - matrix[out, out]:
                to_members[:, out] = to_offers[offer]
                crowding += row - matrix[out]
                members[out], matrix[out], matrix[:, out], crowding[out] = start + offer, row, row, row.sum()
    return members


def _select_by_pivoting(pool: Matrix, count: int, kernel: Kernel) -> Array:
    """Incomplete Cholesky: always take the row that the prototypes so far explain worst."""
    size, against = pool.shape[0], kernel.bind_reference_points(pool)
    unexplained = kernel.compute_diagonal(pool)
    factor, floor = np.empty((count, size)), 1e-10 * unexplained.max()
    chosen: list[int] = []
    for k in range(count):
        if unexplained[pivot := int(unexplained.argmax())] <= floor and chosen:
            break
        factor[k] = (against(pool[pivot : pivot + 1])[:, 0] - factor[:k, pivot] @ factor[:k]) / unexplained[
            pivot
        ] ** 0.5
        unexplained -= factor[k] ** 2
        chosen.append(pivot)
    return np.array(chosen)
