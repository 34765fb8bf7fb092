"""Hybrid neural-kernel networks, and the ReLU networks that the paper compares them with."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from bochner.docstrings import document
from bochner.errors import BochnerError
from bochner.models.base import Estimator, declare_parameters
from bochner.models.classifier import Classifier
from bochner.models.regressor import Regressor
from bochner.nets.config import (
    HybridClassifierConfig,
    HybridRegressorConfig,
    MlpClassifierConfig,
    MlpRegressorConfig,
    NetworkConfig,
)
from bochner.nets.ensemble import Ensemble
from bochner.nets.fitting import fit_network, update_network
from bochner.nets.network import NeuralNetwork
from bochner.nets.result import NetworkFit
from bochner.nets.state import TrainState
from bochner.preprocessing.training_data import TrainingData
from bochner.types import Array, Features, Matrix, Result


class NetworkEstimator(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator[NetworkConfig], auto_wrap_output_keys=None
):  # type: ignore[call-arg]
    """What the network classifiers and regressors share.

    Attributes
    ----------
    ensemble_ : Ensemble or None
        Its `members`, each with a `recipe`, `weight` and `plan`. The attributes below describe the heaviest.
    plan_ : TrainingPlan
        The training parameters, with the automatic ones resolved.
    history_ : list of dict
        The training and validation metrics of each epoch.
    n_iter_ : int
        The number of epochs that ran.
    best_epoch_ : int
        The epoch whose weights were kept.
    """

    loss: str
    ensemble_: Ensemble | None = None
    warm_start: bool
    progress_: TrainState | None  # only partial_fit keeps the optimizer's state

    @property
    def _is_warm_start(self) -> bool:
        return bool(self.warm_start)

    def _get_previous_fit(self) -> NetworkFit | None:
        if not self.__sklearn_is_fitted__():
            return None
        state = self.progress_ or replace(TrainState.from_network(self.network_), history=tuple(self.history_))
        return NetworkFit(state, self.plan_, self.preprocessor_, self.ensemble_)

    def _fit(self, data: TrainingData, config: NetworkConfig) -> None:
        self._store_result(fit_network(data, config, self._get_previous_fit()), data, keeps_optimizer=False)

    def _get_partial_fit_obstacle(self) -> None:
        return None

    def _fit_incrementally(self, data: TrainingData, config: NetworkConfig) -> None:
        self._store_result(update_network(data, config, self._get_previous_fit()), data, keeps_optimizer=True)

    def _store_result(self, result: NetworkFit, data: TrainingData, keeps_optimizer: bool) -> None:
        state, self.plan_, self.preprocessor_ = result.state, result.plan, result.preprocessor
        if result.ensemble:
            self.ensemble_ = result.ensemble
        self.network_, self.history_, self.n_iter_ = state.best_network, list(state.history), len(state.history)
        self.best_epoch_ = self.n_iter_ - (state.epoch - state.best_snapshot[1] if state.best_snapshot else 0)
        self.progress_, self.dtype_ = state if keeps_optimizer else None, state.network.parameters.dtype.name
        if isinstance(self, Classifier):
            self._calibrate(result.held_out, data)
        elif isinstance(self, Regressor) and (held_out := result.held_out):
            self._calibrate(held_out, data)

    @property
    def score_model(self) -> Ensemble | NeuralNetwork:
        return self.ensemble_ or self.network_

    def _get_probability_obstacle(self) -> str | None:
        return None if self.loss == "cross_entropy" else f"loss={self.loss!r} gives no probabilities."

    @property
    def _flops_per_row(self) -> float:
        return self.score_model.scoring_flops

    def _compute_scores(self, X: Matrix) -> Array:
        return self._apply_on_device(self.score_model, X)

    @property
    def _n_features_out(self) -> int:
        return self.network_.hidden_widths[-1]

    @document(
        "array of shape (rows, width): Its activations.",
        layer="int, default=-1: Its index. The paper's h₁ is 0, h₂ is 1, and so on; the last feeds the scores.",
    )
    def transform(self, X: Features, layer: int = -1) -> Result:
        """Compute a hidden layer; of an ensemble, that of its heaviest member."""
        check_is_fitted(self)
        count = len(self.network_.hidden_widths)
        if not -count <= layer < count:
            raise BochnerError(f"layer must be from 0 to {count - 1}, or negative to count from the end.")
        compute_hidden = partial(self.network_.compute_hidden, layer % count)
        return self._wrap_output(X, self._map(X, partial(self._apply_on_device, compute_hidden)))

    def describe(self) -> dict[str, Any]:
        about, training = super().describe(), asdict(self.plan_) | {"best_epoch": self.best_epoch_}
        if self.ensemble_:
            training["members"] = [f"{member.recipe} {member.weight:.2f}" for member in self.ensemble_.members]
        return about | {"hidden_widths": self.network_.hidden_widths, "training": training, "history": self.history_}


@declare_parameters(HybridClassifierConfig)
class HybridClassifier(NetworkEstimator, Classifier[NetworkConfig]):
    """Linear layers alternating with fixed random Fourier maps, under a softmax.

    Parameters left as None follow from the data, and are kept in `plan_`.

    Examples
    --------
    >>> X, y = bochner.susy_like(2000)
    >>> bochner.HybridClassifier(epochs=2).fit(X, y).predict_proba(X[:3]).shape
    (3, 2)
    """


@declare_parameters(HybridRegressorConfig)
class HybridRegressor(NetworkEstimator, Regressor[NetworkConfig]):
    """Linear layers alternating with fixed random Fourier maps, with a linear output for each target.

    Parameters left as None follow from the data, and are kept in `plan_`.

    Examples
    --------
    >>> X, y = bochner.susy_like(2000)
    >>> bochner.HybridRegressor(epochs=2).fit(X[:, 1:], X[:, 0]).predict(X[:3, 1:]).shape
    (3,)
    """


@declare_parameters(MlpClassifierConfig)
class MLPClassifier(NetworkEstimator, Classifier[NetworkConfig]):
    """A ReLU network under a softmax, with the hybrid networks' trainer.

    Parameters left as None follow from the data, and are kept in `plan_`.

    Examples
    --------
    >>> X, y = bochner.susy_like(2000)
    >>> bochner.MLPClassifier(epochs=2).fit(X, y).predict_proba(X[:3]).shape
    (3, 2)
    """


@declare_parameters(MlpRegressorConfig)
class MLPRegressor(NetworkEstimator, Regressor[NetworkConfig]):
    """A ReLU network with a linear output for each target, and the hybrid networks' trainer.

    Parameters left as None follow from the data, and are kept in `plan_`.

    Examples
    --------
    >>> X, y = bochner.susy_like(2000)
    >>> bochner.MLPRegressor(epochs=2).fit(X[:, 1:], X[:, 0]).predict(X[:3, 1:]).shape
    (3,)
    """
