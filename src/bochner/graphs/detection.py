"""`communities`: choose representatives, embed, choose the number of clusters, and label every node."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components

from bochner.data.options import CommunityOptions
from bochner.docstrings import document
from bochner.engine.executors import get_local_executor
from bochner.engine.resources import use_single_threaded_blas
from bochner.errors import BochnerError
from bochner.features.furs import select_furs_nodes
from bochner.graphs.edges import to_undirected
from bochner.graphs.embedding import NodeEmbedding
from bochner.graphs.levels import build_hierarchy
from bochner.graphs.local_moving import refine_labels
from bochner.graphs.quality import compute_community_quality
from bochner.solvers.spectral.codebooks import ClusterQuality, Codebook
from bochner.types import Array
from bochner.validation import validate_options

_REPRESENTATIVE_FRACTION, _MIN_DEFAULT_REPRESENTATIVES, _MAX_DEFAULT_REPRESENTATIVES = (
    0.15,
    1000,
    5000,
)  # of the nodes are representatives
MAX_REPRESENTATIVES = 20_000
_VALIDATION_NODES_PER_CLUSTER, _MAX_VALIDATION_NODES = 100, 10_000
_MAX_PEAKS = 8
_MIN_MODULARITY_FRACTION = 0.25  # of the best modularity
_MIN_COMPONENT_FRACTION = 0.01  # a separate part of the network with less of the nodes is a community by itself


@dataclass(frozen=True)
class Communities:
    """`levels` has a column of labels for each level, the finest first, and `quality` an entry for each.

    `selection` holds the angular fit of each number of clusters that was tried.
    """

    levels: Array
    quality: list[dict[str, Any]]
    selection: dict[int, float]

    @property
    def labels(self) -> Array:
        """Those of the level with the highest modularity."""
        return self.levels[:, np.argmax([level["modularity"] for level in self.quality])]


@document(
    "Communities: With each node's `labels`, all `levels`, and their `quality`.",
    adjacency="square matrix, usually sparse: The edge weights.",
    options="dict: `n_clusters`, `max_clusters`, `representatives` and `multilevel`.",
)
def communities(adjacency: Any, **options: Any) -> Communities:
    """Find the communities of a graph. Small disconnected parts get their own, beyond `n_clusters`.

    Examples
    --------
    >>> import networkx
    >>> bochner.communities(networkx.to_scipy_sparse_array(networkx.karate_club_graph())).labels.shape
    (34,)
    """
    return detect_communities(to_undirected(adjacency), validate_options(CommunityOptions, options))


def detect_communities(adjacency: Any, options: CommunityOptions) -> Communities:
    if not adjacency.nnz:
        raise BochnerError("The network has no edges between different nodes.")
    if min(options.n_clusters or 2, options.max_clusters, options.representatives or 2) < 2 or 0 in (
        options.n_clusters,
        options.representatives,
    ):
        raise BochnerError("n_clusters, max_clusters and representatives must be at least 2.")
    if (options.representatives or 0) > MAX_REPRESENTATIVES:
        raise BochnerError(f"The limit is {MAX_REPRESENTATIVES:,} representatives.")
    parts = connected_components(adjacency, connection="strong")[1]
    sizes = np.bincount(parts)
    main = sizes[parts] >= min(max(2, _MIN_COMPONENT_FRACTION * len(parts)), sizes.max())
    with use_single_threaded_blas():
        levels, selection = _compute_level_labels(adjacency, main, options)
    levels = [_sort_labels_by_size(np.where(labels < 0, labels.max() + 1 + parts, labels)) for labels in levels]
    qualities = [compute_community_quality(adjacency, labels) for labels in levels]
    modularities = np.array([each["modularity"] for each in qualities])
    kept = [int(modularities.argmax())]
    if options.multilevel:
        kept = sorted({*kept, *np.flatnonzero(modularities > _MIN_MODULARITY_FRACTION * modularities.max()).tolist()})
    return Communities(np.transpose([levels[k] for k in kept]), [qualities[k] for k in kept], selection)


def _compute_level_labels(
    adjacency: Any, main: Array, options: CommunityOptions
) -> tuple[list[Array], dict[int, float]]:
    """The labels at each level of the hierarchy, or else at each peak of the angular fit."""
    count = options.representatives or int(
        np.clip(_REPRESENTATIVE_FRACTION * main.sum(), _MIN_DEFAULT_REPRESENTATIVES, _MAX_DEFAULT_REPRESENTATIVES)
    )
    degrees = adjacency.sum(axis=1)
    busy = main & (degrees >= np.median(degrees[main]))
    chosen = select_furs_nodes(adjacency, count, busy if busy.sum() >= count else main)
    embedding = NodeEmbedding.from_adjacency(adjacency, chosen, options.n_clusters or options.max_clusters)
    available = embedding.weights.shape[1]

    others = np.setdiff1d(np.flatnonzero(main), chosen if main.sum() > 2 * count else [])
    validation_count = min(_MAX_VALIDATION_NODES, _VALIDATION_NODES_PER_CLUSTER * max(options.max_clusters, available))
    validation = embedding.compute_scores(np.random.default_rng(0).permutation(others)[:validation_count])
    validation = validation[validation[:, 0] > 0]
    if available < 2 or len(validation) < 2:
        return [np.full(len(main), -1)], {}
    if options.multilevel:
        codebook, parents = build_hierarchy(validation)
        finest = refine_labels(adjacency, *embedding.assign_labels([codebook]))
        return [np.where(finest < 0, -1, level[finest]) for level in parents.T], {}
    counts = [available] if options.n_clusters else range(2, available + 1)

    def evaluate_cluster_count(count: int) -> tuple[Codebook, float]:
        book = Codebook.fit(scores := validation[:, :count].copy(), count)
        return book, ClusterQuality.from_scores(scores, book(scores), count, "angular").mean_fit

    tried = dict(zip(counts, get_local_executor().map(evaluate_cluster_count, counts), strict=True))
    fits = {count: fit for count, (_, fit) in tried.items()}
    candidates = embedding.assign_labels([tried[count][0] for count in _find_peaks(fits)])
    return list(get_local_executor().map(partial(refine_labels, adjacency), candidates)), fits


def _find_peaks(fits: dict[int, float]) -> list[int]:
    """The counts whose fit stands out most above that of random directions."""
    gains = {k: (fit - k**-0.5) / (1 - k**-0.5) for k, fit in fits.items()}
    peaks = [k for k, gain in gains.items() if gain >= max(gains.get(k - 1, -1), gains.get(k + 1, -1))]
    return sorted(peaks, key=gains.__getitem__, reverse=True)[:_MAX_PEAKS]


def _sort_labels_by_size(labels: Array) -> Array:
    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return np.argsort(np.argsort(-sizes, kind="stable"))[labels]
