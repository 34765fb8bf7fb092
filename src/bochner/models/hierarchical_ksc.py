"""Nested kernel spectral clusterings."""

from typing import Any

from bochner.docstrings import document
from bochner.models.base import declare_parameters
from bochner.models.clustering import Clustering
from bochner.preprocessing.training_data import TrainingData
from bochner.solvers.spectral.config import HierarchicalKscConfig
from bochner.solvers.spectral.ksc import fit_hierarchical_ksc
from bochner.types import Array, Features, Matrix, Result


@declare_parameters(HierarchicalKscConfig)
class HierarchicalKSC(Clustering[HierarchicalKscConfig]):
    """Nested clusterings: one for each number of clusters that fits well at its own best width.

    `predict` gives the finest, and `predict_levels` all of them.

    Attributes
    ----------
    parents_ : ndarray of shape (n_clusters_, levels)
        The label of each finest cluster at every level.
    relabelled_ : list of float
        For each level, the fraction of the rows that nesting moved.

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> X, _ = make_blobs(600, centers=[[0, 0], [0, 3], [20, 0]], cluster_std=0.2, random_state=0)
    >>> bochner.HierarchicalKSC(n_basis=60).fit(X).predict_levels(X).shape
    (600, 2)
    """

    def _fit(self, data: TrainingData, config: HierarchicalKscConfig) -> None:
        finest, self.parents_, self.relabelled_ = fit_hierarchical_ksc(data, config)
        self._store_result(finest)

    @document("array of shape (rows, levels): Cluster labels, the finest level first.")
    def predict_levels(self, X: Features) -> Result:
        """Assign each row to a cluster at every level."""
        return self._map(X, lambda rows: self.parents_[self._predict_labels(rows)])

    def compute_output_columns(self, X: Matrix) -> dict[str, Array]:
        finest, *coarser = self.parents_[self._predict_labels(X)].T
        return {"prediction": finest} | {f"level_{number}": labels for number, labels in enumerate(coarser, 2)}

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"levels": (self.parents_.max(axis=0) + 1).tolist(), "relabelled": self.relabelled_}
