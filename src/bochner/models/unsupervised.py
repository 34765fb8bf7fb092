"""What the models without a prediction target share."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from bochner.data.blocks import Block
from bochner.data.config import ModelConfig
from bochner.data.schema import Schema
from bochner.docstrings import document
from bochner.errors import BochnerError
from bochner.inputs.conversion import InputSpec
from bochner.inputs.training import to_training_data
from bochner.models.base import FITTED_ESTIMATOR, IGNORED_TARGETS, Estimator
from bochner.solvers.neighbors import ROWS_PER_REPRESENTATIVE, select_representatives
from bochner.stats.unsupervised import VarianceAccumulator
from bochner.types import Array, ArrayLike, Features, Matrix, Result


class UnsupervisedEstimator[Config: ModelConfig](Estimator[Config]):
    """A subclass implements `_fit`, `_flops_per_row`, `compute_output_columns` and `build_block_accumulator`."""

    @document(FITTED_ESTIMATOR, y=IGNORED_TARGETS)
    def fit(self, X: Features, y: ArrayLike | None = None) -> Self:
        """Fit the model. Of a whole store, it takes the training rows; a store's row weights count."""
        with self._begin_fit() as config:
            self._fit(self._load_training_data(config, X), config)
            self.dtype_ = "float64"
        return self

    def compute_output_columns(self, X: Matrix) -> dict[str, Array]:
        """For encoded rows: what `bochner predict` writes."""
        raise NotImplementedError

    @document(
        "dict: The sizes of the clusters, with `ari` and `nmi` if a store has classes; or the components' variances "
        "or correlations.",
        y="array-like, default=None: The second view, for the models that have one.",
    )
    def evaluate(self, X: Features, y: ArrayLike | None = None) -> dict[str, Any]:
        """Compute metrics, streaming over blocks. Of a whole store, it takes the test rows."""
        return dict(self.accumulate_metrics(self.get_evaluation_rows(X, y)).compute_metrics())


def name_components(scores: Array) -> dict[str, Array]:
    return {f"component_{number}": column for number, column in enumerate(scores.T, 1)}


class ProjectionEstimator[Config: ModelConfig](UnsupervisedEstimator[Config]):
    """A model that maps each row to a few scores.

    Attributes
    ----------
    n_components_ : int
        The number of components, which is below `n_components` if the rows span no more.
    """

    n_components_: int

    @property
    def _projector(self) -> Callable[[Matrix], Array]:
        raise NotImplementedError

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    @document("array of shape (rows, n_components_): The scores.")
    def transform(self, X: Features) -> Result:
        """Project rows on the components."""
        check_is_fitted(self)
        return self._wrap_output(X, self._map(X, self._projector))

    def compute_output_columns(self, X: Matrix) -> dict[str, Array]:
        return name_components(self._projector(X))

    def build_block_accumulator(self, schema: Schema) -> Callable[[Block], Any]:
        project = self.bind_schema(schema, self._projector)
        return lambda block: VarianceAccumulator.from_scores(project(block.X))


@document("ndarray of shape (count,): Ascending row indices; of a store, those in its source.", count="int: How many.")
def representative_rows(X: Features, count: int, random_state: int = 0) -> Array:
    """Select rows that cover a table, by FURS on a nearest-neighbor graph of up to 32 scaled rows for each.

    Examples
    --------
    >>> bochner.representative_rows(bochner.susy_like(500)[0], 5).shape
    (5,)
    """
    if count < 1:
        raise BochnerError("count must be at least 1.")
    config = ModelConfig(random_state=random_state)
    data, _ = to_training_data(InputSpec("representative_rows", None), config, X)
    pool = data.sample(ROWS_PER_REPRESENTATIVE * count, random_state)
    assert pool.row is not None
    return np.sort(pool.row[select_representatives(pool.X, count)])
