"""Kernel spectral clustering of a drifting stream."""

from typing import Any, Self

import numpy as np
from scipy.optimize import linear_sum_assignment

from bochner.data.blocks import Block
from bochner.docstrings import document
from bochner.models.base import FITTED_ESTIMATOR, IGNORED_TARGETS, declare_parameters
from bochner.models.clustering import Clustering
from bochner.preprocessing.training_data import TrainingData
from bochner.solvers.spectral.config import IncrementalKscConfig
from bochner.solvers.spectral.ksc import compute_contingency_table, fit_window
from bochner.types import Array, ArrayLike, Features, Matrix, to_dense


@declare_parameters(IncrementalKscConfig)
class IncrementalKSC(Clustering[IncrementalKscConfig]):
    """Clusters of a drifting stream, each of which keeps its label for as long as it lasts.

    Each `partial_fit` clusters the latest `memory` rows afresh.

    Attributes
    ----------
    events_ : list of dict
        The clusters that appeared, merged and vanished, by batch.

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> X, _ = make_blobs(600, centers=[[0, 0], [9, 0]], cluster_std=0.3, random_state=0)
    >>> bochner.IncrementalKSC(n_basis=40).partial_fit(X[:300]).partial_fit(X[300:]).n_clusters_
    2
    """

    recent_: Array

    @document(FITTED_ESTIMATOR, y=IGNORED_TARGETS)
    def partial_fit(self, X: Features, y: ArrayLike | None = None) -> Self:
        """Add the next rows of the stream. The first call fixes the scaling."""
        with self._begin_fit(keeps_state=True) as config:
            self._fit(self._load_training_data(config, X), config)
            self._label_training_rows(X)
        return self

    def _fit(self, data: TrainingData, config: IncrementalKscConfig) -> None:
        new, is_first = to_dense(data.sample(config.memory, config.seed).X), not self.__sklearn_is_fitted__()
        self.recent_ = recent = new if is_first else np.concatenate([self.recent_, new])[-config.memory :]
        # The rows that are in both windows tell which cluster became which.
        shared = recent[: len(recent) - len(new)] if len(new) < len(recent) else recent
        before = None if is_first else self.clusters_(shared)
        self._store_result(fit_window(data.with_encoded_block(Block(recent)), config))
        self._match_cluster_labels(before, self.clusters_(shared))

    def _match_cluster_labels(self, before: Array | None, after: Array) -> None:
        if before is None:
            self.events_: list[dict[str, Any]] = []
            self.names_, self.n_batches_, self.n_labels_, before = np.empty(0, int), 0, 0, np.empty(0, int)
        self.n_batches_, self.events_ = self.n_batches_ + 1, list(self.events_)  # a rollback restores the old list
        names, table = np.full(self.n_clusters_, -1), np.zeros((0, self.n_clusters_), int)
        if len(before):
            table = compute_contingency_table(before, after, (len(self.names_), self.n_clusters_))
        successors = {
            old: new for old, new in zip(*linear_sum_assignment(table, maximize=True), strict=True) if table[old, new]
        }
        names[list(successors.values())] = self.names_[list(successors)]
        for index in np.flatnonzero(names < 0):
            names[index], self.n_labels_ = self.n_labels_, self.n_labels_ + 1
            self.events_.append({"batch": self.n_batches_, "event": "appeared", "cluster": int(names[index])})
        for old in sorted(set(range(len(table))) - successors.keys()):
            merged = table[old].sum() > 0.02 * table.sum()
            outcome = {"event": "merged", "into": int(names[table[old].argmax()])} if merged else {"event": "vanished"}
            self.events_.append({"batch": self.n_batches_, "cluster": int(self.names_[old])} | outcome)
        self.names_ = names

    def _predict_labels(self, X: Matrix) -> Array:
        return self.names_[self.clusters_(X)]

    @property
    def _label_count(self) -> int:
        return self.n_labels_

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"events": self.events_}
