"""The parameters of the spectral models, and their limits."""

from dataclasses import dataclass, fields
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from bochner.data.config import ClassifierConfig
from bochner.docstrings import parameter
from bochner.engine.memory import ProblemSize, check_memory
from bochner.errors import BochnerError
from bochner.features.kernels import SHIFT_INVARIANT_KERNELS, KernelName
from bochner.features.prototypes import PrototypeSelection
from bochner.solvers.basis import BasisConfig, KernelConfig
from bochner.solvers.lssvm.config import RobustScheme
from bochner.solvers.spectral.codebooks import Criterion, Decoding

Fraction = Annotated[float, Field(ge=0, le=1)]
MAX_EXACT_PMF_ROWS = 200_000
_SAMPLE_ROWS = 10_000  # the largest sample that choosing a kernel width draws
_MIN_FIT_DESCRIPTION = "The fit that the worst cluster must reach, for a number of clusters to be accepted."


def _check_graph_memory(prototype_count: int, size: ProblemSize) -> None:
    def estimate_bytes(count: int, thread_count: int) -> float:
        return 8 * (4 * count**2 + 3 * min(size.row_count, max(5 * count, _SAMPLE_ROWS)) * size.input_count)

    check_memory(estimate_bytes, min(prototype_count, size.row_count), "n_basis={:,}", size)


@dataclass(frozen=True, kw_only=True)
class SpectralConfig(BasisConfig):
    features: Literal["fourier", "nystroem", "exact"] = "nystroem"
    n_basis: PositiveInt = 1024

    def check_shape(self, row_count: int, column_count: int) -> None:
        if self.kernel == "precomputed":
            raise BochnerError("This model takes a kernel's name or a function, not a precomputed matrix.")

    def check_memory(self, size: ProblemSize) -> None:
        row_cell_count = size.row_cell_count if self.features == "fourier" else size.input_count
        sample_values = 4 * min(size.row_count, _SAMPLE_ROWS) * (row_cell_count + size.output_count)

        def estimate_bytes(width: int, thread_count: int) -> float:
            is_exact = self.features == "exact"
            matrix_values = 4 * width**2 if is_exact else (thread_count + 6) * self._count_moments(width, size) ** 2
            return 8 * (matrix_values + 4 * self.count_basis_values(width, size) + sample_values)

        self.check_basis_memory(estimate_bytes, size)

    def _count_moments(self, width: int, size: ProblemSize) -> float:
        """The side of the moment matrices that a pass holds."""
        return width + size.output_count

    def require_nonnegative_kernel(self) -> None:
        if self.kernel not in SHIFT_INVARIANT_KERNELS and not callable(self.kernel):
            raise BochnerError(
                f"This model needs a kernel that is never negative: one of {SHIFT_INVARIANT_KERNELS}, or a function."
            )


@dataclass(frozen=True, kw_only=True)
class KpcaConfig(SpectralConfig):
    n_components: PositiveInt = parameter(10, "The most components to keep.")
    robust: RobustScheme | None = parameter(
        None, "The scheme by which rows that the components explain badly lose weight."
    )
    sparsity: Annotated[float, Field(ge=0, lt=1)] = parameter(
        0.0, "The fraction of the rows, those with the smallest scores, that get no weight and so leave a dual model."
    )


@dataclass(frozen=True, kw_only=True)
class PmfConfig(SpectralConfig):
    def check_shape(self, row_count: int, column_count: int) -> None:
        self.require_nonnegative_kernel()
        if self.features == "exact" and row_count > MAX_EXACT_PMF_ROWS:
            raise BochnerError(f"features='exact' takes at most {MAX_EXACT_PMF_ROWS:,} rows. Use features='nystroem'.")

    def check_memory(self, size: ProblemSize) -> None:
        if self.features != "exact":  # the exact form holds no matrix
            super().check_memory(size)


@dataclass(frozen=True, kw_only=True)
class TwoViewConfig(SpectralConfig):
    features: Literal["fourier", "nystroem"] = parameter("nystroem", "The approximation of both kernels.")
    n_components: PositiveInt = parameter(2, "The most pairs of components to keep.")
    kernel_y: KernelName | None = parameter(None, "The second view's kernel. By default `kernel`.")
    gamma_y: PositiveFloat | None = parameter(None, "Its inverse width. By default one over its summed variance.")

    def _count_moments(self, width: int, size: ProblemSize) -> float:
        """Both views, in each of two folds."""
        return 2 * width * 2**0.5


@dataclass(frozen=True, kw_only=True)
class CcaConfig(TwoViewConfig):
    alpha: PositiveFloat | None = parameter(None, "The penalty. By default it is selected on a fifth of the rows.")


@dataclass(frozen=True, kw_only=True)
class ClusteringConfig(SpectralConfig):
    features: Literal["nystroem", "exact"] = parameter("nystroem", "Prototypes, or the dual on all rows.")
    n_basis: PositiveInt = parameter(400, "The number of prototypes.")
    prototypes: PrototypeSelection = "kmeans"
    max_clusters: Annotated[int, Field(ge=2, le=1000)] = parameter(10, "The most clusters that are selected.")
    max_rows: PositiveInt | None = parameter(100_000, "A fit to more rows uses a sample of this size; None uses all.")
    criterion: Criterion = parameter("angular", "The Balanced Angular Fit, or the Balanced Line Fit.")
    decoding: Decoding = parameter("centre", "Label by the nearest center of the scores, or by their sign pattern.")

    def check_shape(self, row_count: int, column_count: int) -> None:
        self.require_nonnegative_kernel()


@dataclass(frozen=True, kw_only=True)
class AffinityConfig(KernelConfig):
    affinity: Literal["auto", "neighbors", "kernel"] = parameter(
        "auto",
        "'neighbors' links each row to its nearest prototypes; 'kernel' uses one width everywhere. With 'auto', a "
        "parameter that only 'kernel' takes, such as `gamma`, selects it.",
    )
    n_neighbors: Annotated[int, Field(ge=2, le=100)] = parameter(8, "The prototypes that a row is linked to.")

    def find_kernel_parameters(self) -> list[str]:
        """The parameters that are set and that `affinity='neighbors'` does not take."""
        return ["kernel"] * (self.kernel != "rbf") + ["gamma"] * (self.gamma is not None)

    def __post_init__(self) -> None:
        if self.affinity == "neighbors" and (names := self.find_kernel_parameters()):
            raise BochnerError(f"`affinity='neighbors'` does not take `{names[0]}={getattr(self, names[0])!r}`.")

    @property
    def allows_neighbors(self) -> bool:
        return self.affinity != "kernel" and not self.find_kernel_parameters()


@dataclass(frozen=True, kw_only=True)
class KscConfig(AffinityConfig, ClusteringConfig):
    n_basis: PositiveInt | None = parameter(  # type: ignore[assignment]
        None, "The number of prototypes. By default 1,000 with neighbors, and 400 with a kernel."
    )
    max_clusters: Annotated[int, Field(ge=2, le=1000)] | None = parameter(  # type: ignore[assignment]
        None, "The most clusters that are selected. By default 30 with neighbors, and 10 with a kernel."
    )
    n_clusters: PositiveInt | None = parameter(None, "By default it is selected.")

    def find_kernel_parameters(self) -> list[str]:
        return super().find_kernel_parameters() + ["features"] * (self.features == "exact")

    @property
    def graph_max_clusters(self) -> int:
        return self.max_clusters or 30

    @property
    def graph_prototype_count(self) -> int:
        return self.n_basis or max(1000, 4 * (self.n_clusters or self.graph_max_clusters))

    @property
    def kernel_config(self) -> ClusteringConfig:
        """The parameters of `affinity='kernel'`, with its defaults."""
        values = {item.name: getattr(self, item.name) for item in fields(ClusteringConfig)}
        return ClusteringConfig(
            **{
                name: value
                for name, value in values.items()
                if value is not None or name not in ("n_basis", "max_clusters")
            }
        )

    def check_memory(self, size: ProblemSize) -> None:
        self.kernel_config.check_memory(size)
        if self.allows_neighbors:
            _check_graph_memory(self.graph_prototype_count, size)


@dataclass(frozen=True, kw_only=True)
class HierarchicalKscConfig(ClusteringConfig):
    min_fit: Fraction = parameter(0.98, _MIN_FIT_DESCRIPTION)


@dataclass(frozen=True, kw_only=True)
class IncrementalKscConfig(ClusteringConfig):
    n_basis: PositiveInt = 200
    memory: Annotated[int, Field(ge=10)] = parameter(2000, "The number of latest rows that are kept and clustered.")
    min_fit: Fraction = parameter(0.98, _MIN_FIT_DESCRIPTION)


@dataclass(frozen=True, kw_only=True)
class SemiSupervisedConfig(ClassifierConfig, AffinityConfig):
    n_basis: PositiveInt | None = parameter(
        None,
        "The number of prototypes. By default 2,000 with neighbors, or 1,000 for up to three columns; with a kernel, "
        "600 besides the labeled rows.",
    )
    smoothness: NonNegativeFloat | None = parameter(
        None, "How closely scores follow the clusters. By default selected."
    )
    alpha: PositiveFloat | None = parameter(None, "The penalty. By default selected.")
    n_clusters: PositiveInt | None = parameter(None, "The number of groups for `predict_cluster`.")

    def find_kernel_parameters(self) -> list[str]:
        is_nonconvex = self.smoothness is not None and self.smoothness >= 1
        return super().find_kernel_parameters() + ["smoothness"] * is_nonconvex + ["n_clusters"] * bool(self.n_clusters)

    @property
    def uses_neighbors(self) -> bool:
        """`smoothness` and `alpha` have other scales there, so with 'auto' either one selects the kernel."""
        has_penalty = self.smoothness is not None or self.alpha is not None
        return self.allows_neighbors and (self.affinity == "neighbors" or not has_penalty)

    def get_prototype_count(self, column_count: int) -> int:
        return self.n_basis or ((1000 if column_count <= 3 else 2000) if self.uses_neighbors else 600)

    def check_memory(self, size: ProblemSize) -> None:
        if self.uses_neighbors:
            _check_graph_memory(self.get_prototype_count(size.input_count), size)
        else:
            ClusteringConfig(n_basis=3 * self.get_prototype_count(size.input_count) // 2).check_memory(size)
