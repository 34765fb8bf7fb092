"""Fixed-size kernel spectral clustering of a network's nodes.

A node's features are the cosines between its neighbourhood and those of the representative nodes. All nodes enter
the sums, which ties together representatives that share no neighbour.
"""

import operator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from bochner.backends.cpu import csr
from bochner.backends.cpu.blas import add_gram, add_outer_product
from bochner.engine.executors import Executor, get_local_executor
from bochner.engine.progress import track_progress
from bochner.engine.selection import get_active_executor
from bochner.solvers.spectral.codebooks import Codebook
from bochner.solvers.spectral.eigen import compute_top_eigenpairs
from bochner.types import Array

_BLOCK_NODES = 4096
_MAX_TASKS = 8  # each returns a square matrix
_NODES_PER_TASK = 1 << 16  # fewer would not pay for allocating and adding that matrix
_LANCZOS_TOLERANCE = 1e-3
_MAX_SPARSE_DENSITY = 0.08
_DEGREE_REGULARIZATION = 0.1  # of the median degree, so that small loose parts do not take all the leading eigenvectors


def normalize_neighborhoods(adjacency: Any) -> Any:
    """Each node's row of weights, with a loop as heavy as its mean edge, at unit length."""
    loops = adjacency.sum(axis=1) / np.maximum(np.diff(adjacency.indptr), 1)
    rows = (adjacency + sparse.diags_array(loops.astype(np.float32))).tocsr()
    rows.data /= np.repeat(np.sqrt(rows.power(2).sum(axis=1)), np.diff(rows.indptr))
    return rows


def _compute_scatter(columns: Any, rows: Any, root_weights: Array) -> Array:
    total = np.zeros((columns.shape[1],) * 2, np.float32)
    for start in range(0, rows.shape[0], _BLOCK_NODES):
        block = slice(start, start + _BLOCK_NODES)
        Phi = sparse.diags_array(root_weights[block]) @ rows[block] @ columns
        if Phi.nnz > _MAX_SPARSE_DENSITY * np.prod(Phi.shape):
            add_gram(total, np.ascontiguousarray(Phi.T.toarray()))
        else:
            csr.add_gram(total, Phi)
    return total


@dataclass(frozen=True)
class NodeEmbedding:
    neighborhoods: Any
    weights: Array  # for each representative
    representative_neighborhoods: Any
    bias: Array

    @classmethod
    def from_adjacency(cls, adjacency: Any, representatives: Array, count: int) -> "NodeEmbedding":
        """With scores for up to `count` clusters."""
        rows = normalize_neighborhoods(adjacency)
        columns = rows[representatives].T.tocsr()
        total = columns.T @ rows.sum(axis=0, dtype=np.float64)
        degrees = rows @ (columns @ total)
        v = (degrees > 0) / (degrees + _DEGREE_REGULARIZATION * np.median(degrees[degrees > 0]))
        edges = np.linspace(0, len(v), min(_MAX_TASKS, len(v) // _NODES_PER_TASK + 1) + 1).astype(int)
        executor = get_active_executor() if len(edges) > 2 else Executor()
        shares = [rows[start:stop] for start, stop in pairwise(edges)]
        scattered, *shares = executor.scatter_items([columns, *shares])
        tasks = [
            [scattered, share, np.sqrt(v[a:b], dtype=np.float32)]
            for share, (a, b) in zip(shares, pairwise(edges), strict=True)
        ]
        with track_progress("Summing ΦᵀΦ", len(v)) as advance:
            scatter = executor.reduce(_compute_scatter, operator.add, tasks, lambda _: advance(len(v) / len(tasks)))
        centre = columns.T @ (v @ rows) / v.sum()
        scatter = np.require(scatter, requirements=["A", "W"])  # an array from a worker may be neither
        add_outer_product(scatter, centre.astype(np.float32), -float(v.sum()))
        values, vectors = compute_top_eigenpairs(scatter.T, count - 1, tol=_LANCZOS_TOLERANCE)
        vectors = vectors[:, values > 1e-5] * np.sqrt(total @ total / values[values > 1e-5])
        return cls(rows, np.column_stack([total, vectors]), columns, np.append(0, -centre @ vectors))

    def compute_scores(self, nodes: Array | slice) -> Array:
        """The degree, then the values e. A node far from every representative has no degree."""
        return self.neighborhoods[nodes] @ self.representative_neighborhoods @ self.weights + self.bias

    def assign_labels(self, codebooks: list[Codebook]) -> Array:
        """A row for each codebook, with the labels of all nodes, a block at a time; −1 for those without a degree."""
        labels, step = np.empty((len(codebooks), self.neighborhoods.shape[0]), np.int32), 4 * _BLOCK_NODES
        starts = range(0, labels.shape[1], step)

        def label_block(start: int) -> None:
            scores = self.compute_scores(nodes := slice(start, start + step))
            block_labels = [book(scores[:, : book.codewords.shape[1]]) for book in codebooks]
            labels[:, nodes] = np.where(scores[:, 0] > 0, block_labels, -1)

        with track_progress("Labelling", labels.shape[1], "nodes") as advance:
            for _ in get_local_executor().map(label_block, starts):
                advance(labels.shape[1] / len(starts))
        return labels
