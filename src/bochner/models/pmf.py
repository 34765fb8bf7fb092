"""The kernel probability mass estimate (Suykens 2013), a Parzen-type model."""

from collections.abc import Callable

from bochner.data.blocks import Block
from bochner.data.schema import Schema
from bochner.docstrings import document
from bochner.models.base import declare_parameters
from bochner.models.unsupervised import UnsupervisedEstimator
from bochner.preprocessing.training_data import TrainingData, get_sample_weight
from bochner.solvers.spectral.config import PmfConfig
from bochner.solvers.spectral.pmf import fit_pmf
from bochner.stats.unsupervised import ProbabilityMassAccumulator
from bochner.types import Array, Features, Matrix, Result


@declare_parameters(PmfConfig)
class KernelPMF(UnsupervisedEstimator[PmfConfig]):
    """p(x) = Σⱼ K(xⱼ, x) / Σᵢ Σⱼ K(xⱼ, xᵢ), which sums to one over the training rows. Outliers get little.

    Attributes
    ----------
    gamma_ : float or ndarray
        The inverse width that was used.

    Examples
    --------
    >>> X, _ = bochner.susy_like(500)
    >>> round(float(bochner.KernelPMF(n_basis=64).fit(X).score_samples(X).sum()), 6)
    1.0
    """

    def _fit(self, data: TrainingData, config: PmfConfig) -> None:
        kernel, self.expansion_ = fit_pmf(data, config)
        self.gamma_ = kernel.gamma

    @property
    def _flops_per_row(self) -> float:
        return self.expansion_.features.flops_per_row

    def _compute_masses(self, X: Matrix) -> Array:
        return self.expansion_(X)[:, 0].clip(0)

    @document("array of shape (rows,): p(x).")
    def score_samples(self, X: Features) -> Result:
        """Compute the probability mass of each row."""
        return self._map(X, self._compute_masses)

    @document("array of shape (rows, 1): p(x).")
    def hidden_features(self, X: Features) -> Result:
        """Compute the restricted kernel machine's hidden feature."""
        return self.score_samples(X)[:, None]

    def compute_output_columns(self, X: Matrix) -> dict[str, Array]:
        return {"mass": self._compute_masses(X)}

    def build_block_accumulator(self, schema: Schema) -> Callable[[Block], ProbabilityMassAccumulator]:
        masses = self.bind_schema(schema, self._compute_masses)
        return lambda block: ProbabilityMassAccumulator(len(block), float(get_sample_weight(block) @ masses(block.X)))
