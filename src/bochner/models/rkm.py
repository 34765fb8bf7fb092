"""The deep restricted kernel machine as a classifier."""

from typing import Any

from bochner.models.base import declare_parameters, to_json_value
from bochner.models.classifier import Classifier
from bochner.preprocessing.training_data import TrainingData
from bochner.solvers.deep_rkm_fitting import DeepRkmConfig, fit_deep_rkm
from bochner.solvers.lssvm.calibration import to_class_scores
from bochner.types import Array, Matrix


@declare_parameters(DeepRkmConfig)
class DeepRKMClassifier(Classifier[DeepRkmConfig]):
    """An LS-SVM in the dual, coupled to two levels of kernel PCA on its hidden features. At most 20,000 rows.

    Attributes
    ----------
    gamma_, alpha_, coupling_, n_phases_ : number
        The values that were used.
    hidden_features_ : tuple of three ndarrays
        H₁, H₂ and H₃, with a row for each training row.
    residuals_ : list of float
        How far each level's condition is from holding.

    Examples
    --------
    >>> X, y = bochner.susy_like(300)
    >>> bochner.DeepRKMClassifier(coupling=0.1).fit(X, y).hidden_features_[0].shape
    (300, 1)
    """

    def _fit(self, data: TrainingData, config: DeepRkmConfig) -> None:
        result = fit_deep_rkm(data, config)
        self.expansion_, self.levels_, self.residuals_ = result.linear_model, result.levels, result.residuals
        self.gamma_, self.alpha_ = result.kernel.effective_gamma, result.alpha
        self.coupling_, self.n_phases_, self.dtype_ = result.coupling, result.phase_count, "float64"

    @property
    def hidden_features_(self) -> tuple[Array, Array, Array]:
        """H₁, H₂ and H₃, with a row for each training row."""
        return self.levels_.level1_hidden, self.levels_.level2_hidden, self.levels_.level3_hidden

    @property
    def _flops_per_row(self) -> float:
        return self.expansion_.features.flops_per_row

    def _compute_scores(self, X: Matrix) -> Array:
        return to_class_scores(self.expansion_(X))

    def describe(self) -> dict[str, Any]:
        training = {
            "alpha": self.alpha_,
            "coupling": self.coupling_,
            "phases": self.n_phases_,
            "residuals": self.residuals_,
        }
        return super().describe() | {"gamma": to_json_value(self.gamma_), "training": training}
