"""The feature maps as scikit-learn transformers. On a Dask array they are lazy blockwise operations."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from pydantic import PositiveInt
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from bochner.data.blocks import Block, DatasetStatistics
from bochner.docstrings import document, parameter
from bochner.engine.devices import DEVICE_DESCRIPTION, DeviceName
from bochner.features.kernels import Kernel
from bochner.features.maps import FeatureMap
from bochner.features.prototypes import PrototypeSelection
from bochner.inputs.conversion import to_rows
from bochner.models.base import FITTED_ESTIMATOR, IGNORED_TARGETS, Estimator, declare_parameters
from bochner.preprocessing.preprocessor import Preprocessor
from bochner.preprocessing.training_data import TrainingData
from bochner.serialization.file_format import FOURIER_PANEL_SIZE
from bochner.solvers.basis import (
    ORTHOGONAL_DESCRIPTION,
    PROTOTYPES_DESCRIPTION,
    KernelConfig,
    build_nystroem_map,
    draw_fourier_map,
)
from bochner.store.dataset import get_split
from bochner.types import Array, ArrayLike, Features, Matrix, Result


@dataclass(frozen=True, kw_only=True)
class FeatureMapConfig(KernelConfig):
    scale: bool = False
    n_components: PositiveInt = parameter(1024, "The number of features.")
    device: DeviceName = parameter("cpu", DEVICE_DESCRIPTION)

    def build_feature_map(self, kernel: Kernel, data: TrainingData) -> FeatureMap:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class FourierConfig(FeatureMapConfig):
    orthogonal: bool = parameter(True, ORTHOGONAL_DESCRIPTION)

    def build_feature_map(self, kernel: Kernel, data: TrainingData) -> FeatureMap:
        return draw_fourier_map(
            kernel, data.input_count, data.row_cell_count, self.n_components, self.seed, self.orthogonal
        )


@dataclass(frozen=True, kw_only=True)
class NystroemConfig(FeatureMapConfig):
    prototypes: PrototypeSelection = parameter("random", PROTOTYPES_DESCRIPTION)

    def build_feature_map(self, kernel: Kernel, data: TrainingData) -> FeatureMap:
        return build_nystroem_map(data, self.n_components, self.prototypes, kernel, self.seed)


class FeatureTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator[FeatureMapConfig]):
    """A feature map with its preprocessing.

    Attributes
    ----------
    gamma_ : float or ndarray
        The inverse width that was used; by default one over the summed variance of the columns.
    n_components_ : int
        The number of features.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @document(FITTED_ESTIMATOR, y=IGNORED_TARGETS)
    def fit(self, X: Features, y: ArrayLike | None = None) -> Self:
        """Draw the feature map."""
        with self._begin_fit() as config:
            rows, _ = to_rows(self.input_spec, get_split(X, "train"), seed=config.seed)
            if config.scale or rows.schema.source_columns:
                statistics = rows.compute_statistics()
            else:  # plain arrays pass through unchanged, so there is no need to read them
                statistics = DatasetStatistics.from_block(Block(np.zeros((1, len(rows.schema.features)))), rows.schema)
            data = TrainingData(rows, Preprocessor.from_rows(rows, statistics, scale=config.scale))
            self._store_input_spec(replace(self.input_spec, preprocessor=data.preprocessor), rows)
            kernel = config.build_kernel(config.gamma, data, config.seed)
            self.map_, self.gamma_ = config.build_feature_map(kernel, data), kernel.gamma
            self.n_components_, self.dtype_ = min(config.n_components, self.map_.n_components), "float64"
        return self

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    @property
    def _flops_per_row(self) -> float:
        return self.map_.flops_per_row

    @document("array of shape (rows, n_components_): Float32 stays float32, and Dask stays lazy.")
    def transform(self, X: Features) -> Result:
        """Compute φ(X), with φ(x)·φ(z) ≈ K(x, z)."""
        return self._wrap_output(X, self._map(X, self._compute_features, keep_precision=True))

    def _compute_features(self, X: Matrix) -> Array:
        features = self._apply_on_device(self.map_, X)
        if features.shape[1] == self.n_components_:
            return features
        # An odd width: the last pair becomes cosine + sine, whose products have the same mean.
        features[:, -2 - (self.map_.n_components // 2 - 1) % FOURIER_PANEL_SIZE] += features[:, -1]
        return features[:, :-1]


@declare_parameters(FourierConfig)
class RandomFourierFeatures(FeatureTransformer):
    """Cosines and sines of random projections, for the RBF, Laplacian and Matérn kernels.

    Examples
    --------
    >>> bochner.RandomFourierFeatures(n_components=64).fit_transform(bochner.susy_like(10)[0]).shape
    (10, 64)
    """


@declare_parameters(NystroemConfig)
class NystroemFeatures(FeatureTransformer):
    """Whitened kernel values at prototypes, for any positive definite kernel.

    There are fewer than `n_components` columns if the prototypes span no more.

    Examples
    --------
    >>> bochner.NystroemFeatures(n_components=16).fit_transform(bochner.susy_like(100)[0]).shape
    (100, 16)
    """
