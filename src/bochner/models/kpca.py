"""Kernel PCA, with pre-images and its robust and sparse forms."""

from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from bochner.docstrings import document
from bochner.errors import BochnerError
from bochner.features.maps import FeatureLinearModel
from bochner.models.base import declare_parameters, to_json_value
from bochner.models.unsupervised import ProjectionEstimator
from bochner.preprocessing.preprocessor import Preprocessor
from bochner.preprocessing.training_data import TrainingData
from bochner.solvers.spectral.config import KpcaConfig
from bochner.solvers.spectral.kpca import compute_pre_images, fit_kpca
from bochner.types import ArrayLike, Features, Result, is_lazy


@declare_parameters(KpcaConfig)
class KernelPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ProjectionEstimator[KpcaConfig]):
    """The directions of most variance in a kernel's feature space, from one pass over the rows or in the dual.

    Attributes
    ----------
    eigenvalues_ : ndarray of shape (n_components_,)
        The summed squared scores of each component.
    gamma_ : float, ndarray or None
        The inverse width that was used.

    Examples
    --------
    >>> X, _ = bochner.susy_like(500)
    >>> bochner.KernelPCA(n_components=3, n_basis=64).fit_transform(X).shape
    (500, 3)
    """

    preprocessor_: Preprocessor

    def _fit(self, data: TrainingData, config: KpcaConfig) -> None:
        kernel, self.components_ = fit_kpca(data, config)
        self.gamma_, self.eigenvalues_ = kernel.effective_gamma, self.components_.eigenvalues
        self.n_components_ = len(self.eigenvalues_)

    @property
    def _projector(self) -> FeatureLinearModel:
        return self.components_.score_model

    @property
    def _flops_per_row(self) -> float:
        return self._projector.features.flops_per_row

    @document("array of shape (rows, n_components_): On the training rows, the kernel matrix's unit eigenvectors.")
    def hidden_features(self, X: Features) -> Result:
        """Compute the restricted kernel machine's hidden features."""
        check_is_fitted(self)
        return self._map(X, self._projector) / np.sqrt(np.abs(self.eigenvalues_))

    @document(
        "array of shape (rows, features): In the input's units.", X="array of shape (rows, n_components_): Scores."
    )
    def inverse_transform(self, X: ArrayLike) -> Result:
        """Compute pre-images: for each row of scores, the encoded row whose features lie nearest. It removes noise."""
        check_is_fitted(self)
        if is_lazy(X):
            from bochner.readers.dask_arrays import to_dask_array

            whole = to_dask_array(X).rechunk({1: -1})
            return whole.map_blocks(
                self.inverse_transform,
                chunks=(whole.chunks[0], self.preprocessor_.value_column_count),
                meta=np.empty((0, 0)),
            )
        if (scores := check_array(X, dtype=np.float64)).shape[1] != self.n_components_:
            raise BochnerError(f"X has {scores.shape[1]} columns, but the model has {self.n_components_} components.")
        return self.preprocessor_.inverse_transform(compute_pre_images(self.components_, scores))

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"gamma": to_json_value(self.gamma_), "eigenvalues": self.eigenvalues_.tolist()}
