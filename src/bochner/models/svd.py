"""The kernel SVD as an estimator."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from bochner.docstrings import document
from bochner.errors import BochnerError
from bochner.models.base import declare_parameters
from bochner.models.unsupervised import ProjectionEstimator
from bochner.preprocessing.preprocessor import Preprocessor
from bochner.preprocessing.training_data import TrainingData
from bochner.solvers.spectral.svd import MAX_IN_MEMORY_CELLS, SvdConfig, fit_svd
from bochner.types import Array, ArrayLike, Features, Matrix, Result


@declare_parameters(SvdConfig)
class KernelSVD(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ProjectionEstimator[SvdConfig]):
    """A nonlinear SVD of the matrix X: that of G = f(X C X). With the defaults it is the usual one.

    Attributes
    ----------
    singular_values_ : ndarray of shape (n_components_,)
        Those of G.
    components_ : ndarray of shape (n_components_, features)
        Its right singular vectors.

    Examples
    --------
    >>> X, _ = bochner.susy_like(500)
    >>> bochner.KernelSVD(n_components=3, kernel="exp").fit_transform(X).shape
    (500, 3)
    """

    preprocessor_: Preprocessor

    def _fit(self, data: TrainingData, config: SvdConfig) -> None:
        self.rows_, self.columns_, self.singular_values_ = fit_svd(data, config)
        self.components_, self.n_components_ = self.rows_.vectors.T, len(self.singular_values_)

    @property
    def _projector(self) -> Callable[[Matrix], Array]:
        return self.rows_

    @property
    def _flops_per_row(self) -> float:
        return 4.0 * self.rows_.factors[0].size

    @document(
        "ndarray of shape (columns, n_components_): Their scores.",
        X="array of shape (training rows, columns): In the source's row order.",
    )
    def transform_columns(self, X: ArrayLike) -> Array:
        """Project new columns."""
        check_is_fitted(self)
        if self.columns_ is None:
            raise BochnerError(f"Columns can be projected only after a fit to at most {MAX_IN_MEMORY_CELLS:,} cells.")
        if len(X := check_array(X, dtype=np.float64)) != len(self.columns_.factors[0]):
            raise BochnerError(f"X has {len(X):,} rows, but the model was fitted to {len(self.columns_.factors[0]):,}.")
        return self.columns_(X.T)

    @document(
        "ndarray of shape (rows, features): In the input's units.", X="array of shape (rows, n_components_): Scores."
    )
    def inverse_transform(self, X: ArrayLike) -> Array:
        """Reconstruct rows from their scores: G of low rank, with the kernel inverted."""
        check_is_fitted(self)
        entries = self.rows_.kernel.inverse(check_array(X, dtype=np.float64) @ self.components_)
        return self.preprocessor_.inverse_transform(entries)

    @document("array of shape (rows, n_components_): On the training rows, the left singular vectors.")
    def hidden_features(self, X: Features) -> Result:
        """Compute the restricted kernel machine's hidden features."""
        check_is_fitted(self)
        return self._map(X, self._projector) / self.singular_values_

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"singular_values": self.singular_values_.tolist()}
