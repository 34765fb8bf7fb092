"""Semi-supervised KSC on a neighbor graph: minimise alpha · eᵀL(I − smoothness · S)e + Σ over labelled rows (e − y)².

e holds the prototypes' scores, S is the graph's transition matrix and L its Laplacian. At a smoothness of 0 the
solution is harmonic, and tends to a constant with a spike at each label. The second factor removes the spikes.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg, sparse

from bochner.backends.cpu.blas import whiten
from bochner.data.blocks import Block
from bochner.engine.executors import get_local_executor
from bochner.features.maps import FeatureLinearModel
from bochner.preprocessing.training_data import TrainingData, get_sample_weight, get_targets
from bochner.solvers.cholesky import factorize_in_tiles
from bochner.solvers.spectral.neighbor_graph import NeighborGraph, NeighborMap
from bochner.types import Array, to_dense

DEFAULT_SMOOTHNESS = 0.95
DEFAULT_ALPHA = 1000.0
ALPHA_GRID = (30.0, DEFAULT_ALPHA, 3e4, 1e6)
_PRIOR_WEIGHT = 1e-9  # of the penalty; it decides only in a component of the graph that has no label


def _sum_labeled_block(features: NeighborMap, block: Block) -> tuple[Any, Array]:
    Z = features.compute_weights(block.X)
    weighted = (Z.T * get_sample_weight(block)).tocsr()
    return weighted @ Z, weighted @ get_targets(block)


def _merge_sums(first: tuple[Any, Array], second: tuple[Any, Array]) -> tuple[Any, Array]:
    return first[0] + second[0], first[1] + second[1]


def _build_penalty(graph: NeighborGraph, smoothness: float) -> Array:
    """Dense, because sums of sparse matrices this full spend most of their time sorting indices."""
    laplacian = graph.laplacian
    factor = laplacian @ sparse.diags_array(smoothness / graph.volumes)
    penalty = ((factor + (1 - smoothness) * sparse.eye_array(len(graph.volumes))) @ laplacian).toarray(order="C")
    penalty[np.diag_indices_from(penalty)] += _PRIOR_WEIGHT * graph.volumes
    return penalty


def fit_graph_scores(
    graph: NeighborGraph, labeled: TrainingData, known: Block, smoothness: float, alphas: tuple[float, ...]
) -> tuple[FeatureLinearModel, float]:
    """The model, and the alpha with the least leave-one-out error on `known`, a sample of `labeled`."""
    features, penalty, Y = graph.features, _build_penalty(graph, smoothness), get_targets(known)
    gram, cross = labeled.encode_rows(np.float64).map_reduce(
        partial(_sum_labeled_block, features), _merge_sums, title="Summing the labels"
    )
    (gram := gram.tocoo()).sum_duplicates()
    nearest_labels = replace(features, prototypes=to_dense(known.X)).find_nearest_prototypes(features.prototypes, 1)[0]
    prior = _PRIOR_WEIGHT * graph.volumes[:, None] * Y[nearest_labels[:, 0]]
    Z, row_weights = features.compute_weights(known.X), get_sample_weight(known)

    def solve_system(alpha: float) -> tuple[float, float, Array]:
        system = alpha * penalty
        system[gram.coords] += gram.data
        system[np.diag_indices_from(system)] *= 1 + 1e-12  # large row weights would round the prior away
        if not factorize_in_tiles(system):
            raise linalg.LinAlgError(f"The system of the neighbor graph is not positive definite at alpha={alpha}.")
        weights = linalg.cho_solve((system.T, True), cross + alpha * prior, check_finite=False)
        if len(alphas) == 1:
            return 0.0, alpha, weights
        whiten(system, whitened := Z.T.toarray(order="C"))
        leverages = row_weights * np.square(whitened).sum(axis=0)
        residuals = (Y - Z @ weights) / np.maximum(1 - leverages, 1e-12)[:, None]
        return float(row_weights @ np.square(residuals).sum(axis=1)), alpha, weights

    results = get_local_executor().map(solve_system, alphas) if len(alphas) > 1 else map(solve_system, alphas)
    _, alpha, weights = min(results, key=lambda result: result[0])
    return features.build_linear_model(weights, np.zeros(weights.shape[1])), alpha
