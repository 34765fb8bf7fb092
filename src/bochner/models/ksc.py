"""Kernel spectral clustering (Alzate and Suykens 2010), with pairs that must or cannot link."""

from typing import Self

from bochner.docstrings import document
from bochner.models.base import FITTED_ESTIMATOR, IGNORED_TARGETS, declare_parameters
from bochner.models.clustering import Clustering
from bochner.solvers.spectral.config import KscConfig
from bochner.solvers.spectral.ksc import collect_constraint_pairs, fit_ksc
from bochner.types import ArrayLike, Features


@declare_parameters(KscConfig)
class KernelSpectralClustering(Clustering[KscConfig]):
    """Spectral clustering as a model, which also labels rows that it has not seen.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> X, _ = make_moons(600, noise=0.05, random_state=0)
    >>> bochner.KernelSpectralClustering(n_basis=100).fit(X).n_clusters_
    2
    """

    @document(
        FITTED_ESTIMATOR,
        y=IGNORED_TARGETS,
        must_link="array-like of shape (pairs, 2), default=(): Indices of rows whose scores must be equal.",
        cannot_link="array-like of shape (pairs, 2), default=(): Indices of rows whose scores must be opposite.",
    )
    def fit(
        self, X: Features, y: ArrayLike | None = None, must_link: ArrayLike = (), cannot_link: ArrayLike = ()
    ) -> Self:
        """Fit the model. Rows in memory get `labels_`; for others, call `predict`."""
        with self._begin_fit() as config:
            data = self._load_training_data(config, X)
            self._store_result(fit_ksc(data, config, collect_constraint_pairs(data, must_link, cannot_link)))
            self._label_training_rows(X)
        return self
