"""Kernel canonical correlation analysis and kernel partial least squares."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from bochner.data.blocks import Block
from bochner.data.collection import BlockCollection
from bochner.data.schema import Schema
from bochner.docstrings import document
from bochner.errors import BochnerError
from bochner.inputs.conversion import to_rows
from bochner.inputs.memory import normalize_inputs
from bochner.models.base import FITTED_ESTIMATOR, declare_parameters
from bochner.models.unsupervised import UnsupervisedEstimator, name_components
from bochner.preprocessing.training_data import TrainingData, get_sample_weight, get_targets
from bochner.solvers.spectral.config import CcaConfig, TwoViewConfig
from bochner.solvers.spectral.two_views import TwoViewFit, fit_cca, fit_pls
from bochner.stats.unsupervised import CorrelationAccumulator
from bochner.store.dataset import Split, get_split
from bochner.types import Array, ArrayLike, Features, Matrix, Result, is_lazy

_SECOND_VIEW = "array-like of shape (rows, columns), default=None: The second view. A store's is its numeric targets."


class TwoViewEstimator[Config: TwoViewConfig](
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, UnsupervisedEstimator[Config]
):
    """A model that maps two views of each row to pairs of scores.

    Attributes
    ----------
    correlations_ : ndarray of shape (n_components_,)
        The correlation of each pair on the training rows.
    n_components_ : int
        The number of pairs.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        return tags

    @document(FITTED_ESTIMATOR, y=_SECOND_VIEW)
    def fit(self, X: Features, y: ArrayLike | None = None) -> Self:
        """Fit the model to two views of the same rows."""
        with self._begin_fit() as config:
            self._fit(self._load_training_data(config, self._pair_views(get_split(X, "train"), y)), config)
        return self

    def _pair_views(self, X: Features, y: ArrayLike | None) -> BlockCollection:
        if isinstance(X, Split) and X.dataset.schema.task != "regression":
            raise BochnerError("A store's second view is its numeric targets. Ingest with `target=...` for each.")
        return X.rows if isinstance(X, Split) else to_rows(replace(self.input_spec, task="regression"), X, y)[0]

    def _store_result(self, result: TwoViewFit) -> None:
        self.y_preprocessor_, self.x_scores_, self.y_scores_ = result.y_preprocessor, result.x_scores, result.y_scores
        self.correlations_, self.n_components_, self.dtype_ = result.correlations, len(result.correlations), "float64"

    def _project_targets(self, order: list[int], block: Block) -> Array:
        encoder = self.y_preprocessor_.array_encoders[np.dtype(np.float64)]
        return self.y_scores_(encoder.encode_dense(get_targets(block)[:, order]))

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    @property
    def _flops_per_row(self) -> float:
        return self.x_scores_.features.flops_per_row

    @document(
        "array of shape (rows, n_components_), or two: The scores of X, and those of `y` if given.", y=_SECOND_VIEW
    )
    def transform(self, X: Features, y: ArrayLike | None = None) -> Result:
        """Project one view, or both."""
        check_is_fitted(self)
        X, y = (X, y) if isinstance(X, Split) else normalize_inputs(X, y, is_ordered=True)[:2]
        scores = self._wrap_output(X, self._map(X, self.x_scores_))
        if y is None:
            return scores
        rows = self.get_evaluation_rows(X, y)
        project = partial(self._project_targets, self.get_target_order(rows.schema))
        if is_lazy(scores):
            return scores, rows.map_to_dask_array(project, (self.n_components_,), float)
        return scores, project(rows.collect())

    def compute_output_columns(self, X: Matrix) -> dict[str, Array]:
        return name_components(self.x_scores_(X))

    def get_evaluation_rows(
        self, X: Features, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> BlockCollection:
        check_is_fitted(self)
        self.get_target_order((rows := self._pair_views(get_split(X, "test"), y)).schema)
        return rows

    def build_block_accumulator(self, schema: Schema) -> Callable[[Block], CorrelationAccumulator]:
        project, order = self.bind_schema(schema, self.x_scores_), self.get_target_order(schema)
        return lambda block: CorrelationAccumulator.from_scores(
            project(block.X), self._project_targets(order, block), get_sample_weight(block)
        )

    @document("float: The mean over the pairs.", y=_SECOND_VIEW)
    def score(self, X: Features, y: ArrayLike | None = None) -> float:
        """Compute the correlation of the two views' scores."""
        return float(self.evaluate(X, y)["correlation"])

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"correlations": self.correlations_.tolist()}


@declare_parameters(CcaConfig)
class KernelCCA(TwoViewEstimator[CcaConfig]):
    """Functions of two views that correlate most, each with unit variance.

    Attributes
    ----------
    alpha_ : float
        The penalty that was used.

    Examples
    --------
    >>> X, _ = bochner.susy_like(500)
    >>> bochner.KernelCCA(n_basis=32).fit(X[:, :8], X[:, 8:]).correlations_.shape
    (2,)
    """

    def _fit(self, data: TrainingData, config: CcaConfig) -> None:
        result, self.alpha_ = fit_cca(data, config)
        self._store_result(result)


@declare_parameters(TwoViewConfig)
class KernelPLS(TwoViewEstimator[TwoViewConfig]):
    """Unit directions in two feature spaces whose scores covary most: PLS-SVD with kernels.

    Examples
    --------
    >>> X, _ = bochner.susy_like(500)
    >>> bochner.KernelPLS(n_basis=32).fit(X[:, :8], X[:, 8:]).transform(X[:3, :8]).shape
    (3, 2)
    """

    def _fit(self, data: TrainingData, config: TwoViewConfig) -> None:
        self._store_result(fit_pls(data, config))
