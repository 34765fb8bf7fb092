"""An affinity whose width follows the local density: the anchor graph of Liu, He and Chang (2010).

A row's features z(x) are weights on its nearest prototypes, and sum to 1. With Λ the prototypes' total weights, the
kernel z(x)ᵀΛ⁻¹z(x′) gives every row the degree 1, so one pass that sums ZᵀVZ yields the whole graph.
"""

import operator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from scipy import linalg, sparse
from scipy.spatial import KDTree

from bochner.backends.cpu.compiling import compile_jit
from bochner.data.blocks import Block
from bochner.engine.executors import get_local_executor
from bochner.engine.progress import track_progress
from bochner.engine.resources import use_all_blas_threads
from bochner.features.distances import NegativeSquaredDistance
from bochner.features.kernels import Kernel
from bochner.features.maps import FeatureMap
from bochner.features.prototypes import PrototypeSelection, choose_prototypes
from bochner.preprocessing.training_data import TrainingData, get_sample_weight
from bochner.solvers.basis import sample_prototypes
from bochner.types import Array, Matrix, to_dense

_TILE_ROWS = 128
_MAX_TREE_COLUMNS = 6  # with more, comparing all prototypes is faster than a k-d tree
_KMEANS_POOL_FACTOR = 5  # rows for each prototype
_MIN_PROTOTYPES_PER_NEIGHBOR = 5  # with fewer, a row's neighbors would span several clusters


@compile_jit
def _select_largest(values: Array, indices: Array, largest: Array) -> None:
    """For each column of `values`, write its largest entries in descending order, and their row indices."""
    last = indices.shape[1] - 1
    thresholds = np.full(values.shape[1], -np.inf)
    indices[:], largest[:] = 0, -np.inf
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            value = values[row, column]
            if value > thresholds[column]:
                rank = last
                while rank > 0 and largest[column, rank - 1] < value:
                    largest[column, rank], indices[column, rank] = largest[column, rank - 1], indices[column, rank - 1]
                    rank -= 1
                largest[column, rank], indices[column, rank] = value, row
                thresholds[column] = largest[column, last]


@dataclass(frozen=True)
class NeighborMap(FeatureMap):
    """The weights fall linearly in the squared distance, to 0 at the first prototype beyond `neighbor_count`."""

    prototypes: Array
    neighbor_count: int

    @classmethod
    def from_training_data(
        cls, data: TrainingData, prototype_count: int, neighbor_count: int, selection: PrototypeSelection, seed: int
    ) -> Self:
        if selection == "kmeans":
            with track_progress("Choosing prototypes", None):
                pool = data.sample(_KMEANS_POOL_FACTOR * prototype_count, seed).X
                prototypes = choose_prototypes(pool, prototype_count, selection, Kernel(), get_local_executor().map)
        else:
            prototypes = sample_prototypes(data, prototype_count, selection, Kernel(gamma=1 / data.input_count), seed)
        prototypes = to_dense(prototypes)
        # Copies would fill a row's neighborhood, and disconnect it from the graph.
        prototypes = prototypes[list({row.tobytes(): index for index, row in enumerate(prototypes + 0.0)}.values())]
        return cls(prototypes, min(neighbor_count, max(2, len(prototypes) // _MIN_PROTOTYPES_PER_NEIGHBOR)))

    @property
    def n_components(self) -> int:
        return len(self.prototypes)

    @property
    def flops_per_row(self) -> float:
        return self.n_components * (4.0 * self.prototypes.shape[1] + 100)

    @cached_property
    def _distance(self) -> NegativeSquaredDistance:
        return NegativeSquaredDistance(self.prototypes, 1.0, np.float64)

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.prototypes)

    def find_nearest_prototypes(self, X: Matrix, count: int) -> tuple[Array, Array]:
        """The indices of the `count` nearest, the nearest first, and their negative squared distances."""
        shape = X.shape[0], min(count, self.n_components)
        if X.shape[1] <= _MAX_TREE_COLUMNS:
            distances, found = self._tree.query(to_dense(X), np.arange(shape[1]) + 1)
            return found.clip(max=self.n_components - 1), -np.square(distances)  # an overflow gives n_components
        indices, closeness = np.empty(shape, np.int32), np.empty(shape)
        for start in range(0, X.shape[0], _TILE_ROWS):
            rows = slice(start, start + _TILE_ROWS)
            _select_largest(self._distance(X[rows]), indices[rows], closeness[rows])
        return indices, closeness

    def compute_weights(self, X: Matrix) -> Any:
        """z(X) as a CSR array."""
        indices, closeness = self.find_nearest_prototypes(X, self.neighbor_count + 1)
        with np.errstate(invalid="ignore"):  # the distances of an extreme row overflow
            weights = closeness - closeness[:, -1:]
        weights[~(weights[:, 0] > 0) | np.isinf(weights[:, 0])] = 1  # equidistant prototypes
        weights /= weights.sum(axis=1, keepdims=True)
        starts = np.arange(len(weights) + 1) * weights.shape[1]
        return sparse.csr_array((weights.ravel(), indices.ravel(), starts), (len(weights), self.n_components))

    def compute_tile(self, X: Matrix) -> Array:
        return self.compute_weights(X).T.toarray(order="C")

    def compute_scores(self, X: Matrix, weights: Array) -> Array:
        return self.compute_weights(X) @ weights


def _compute_block_adjacency(features: NeighborMap, block: Block) -> Any:
    Z = features.compute_weights(block.X)
    return (Z.T * get_sample_weight(block)).tocsr() @ Z


@dataclass(frozen=True)
class NeighborGraph:
    """The prototypes as nodes. `adjacency` is the sparse ZᵀVZ over the total weight, so it sums to 1."""

    features: NeighborMap
    adjacency: Any

    @classmethod
    def from_training_data(cls, data: TrainingData, features: NeighborMap) -> Self:
        step, cost = partial(_compute_block_adjacency, features), features.flops_per_row
        total = data.encode_rows(np.float64).map_reduce(step, operator.add, flops_per_row=cost, title="Summing ZᵀZ")
        return cls(features, total / total.sum())

    @cached_property
    def volumes(self) -> Array:
        """Λ: each prototype's fraction of the weight, with a floor for a prototype that no row uses."""
        return np.maximum(self.adjacency.sum(axis=1), 1e-15)

    @cached_property
    def laplacian(self) -> Any:
        return sparse.diags_array(self.volumes) - self.adjacency

    def compute_spectrum(self, count: int) -> tuple[Array, Array]:
        """The smallest eigenvalues of the normalized Laplacian, and weights for scores with a mean square of 1.

        The first score is constant, also in a disconnected graph.
        """
        root, size = np.sqrt(self.volumes), len(self.volumes)
        matrix = self.laplacian.toarray() / root / root[:, None] - np.outer(root, root)
        with use_all_blas_threads(size):  # Lanczos iteration would miss repeated eigenvalues
            values, vectors = linalg.eigh(matrix, subset_by_index=(0, min(count, size) - 1), check_finite=False)
        vectors *= np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(len(values))])
        return values.clip(0, 1), vectors / root[:, None]
