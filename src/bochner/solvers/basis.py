"""The parameters of a kernel and its feature map, which all the kernel models share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from bochner.data.config import ModelConfig
from bochner.docstrings import parameter
from bochner.engine.executors import get_local_executor
from bochner.engine.memory import ProblemSize, check_memory
from bochner.engine.progress import track_progress
from bochner.engine.resources import use_all_blas_threads
from bochner.features.fourier import FourierMap
from bochner.features.hankel import HankelFourierMap
from bochner.features.kernels import Kernel, KernelName
from bochner.features.maps import FeatureMap
from bochner.features.nystroem import NystroemMap
from bochner.features.prototypes import POOL_SIZE_FACTORS, PrototypeSelection, choose_prototypes
from bochner.preprocessing.training_data import TrainingData
from bochner.solvers.neighbors import select_representatives
from bochner.stats.columns import ColumnStats
from bochner.types import Matrix

PositiveFloats = Annotated[list[PositiveFloat], Field(min_length=1)]
ORTHOGONAL_DESCRIPTION = "Whether Fourier frequencies are drawn in orthogonal blocks."
PROTOTYPES_DESCRIPTION = "How Nyström prototypes are selected from a sample of the rows."
_GAMMA_SAMPLE_ROWS = 10_000
_HANKEL_VALUES_PER_COLUMN = 32  # mostly the column's schema and statistics


@dataclass(frozen=True, kw_only=True)
class KernelConfig(ModelConfig):
    kernel: KernelName | Callable[..., Any] = parameter(
        "rbf", "A name, or a function from two matrices of rows to theirs."
    )
    nu: Literal[0.5, 1.5, 2.5] = parameter(1.5, "The smoothness of the 'matern' kernel.")  # type: ignore[valid-type]
    degree: PositiveInt = parameter(3, "The degree of the 'poly' kernel.")
    coef0: float = parameter(1.0, "The constant of the 'poly' and 'sigmoid' kernels.")
    gamma: PositiveFloat | PositiveFloats | None = parameter(
        None, "The inverse width, as in exp(−gamma·r²), or one for each column. By default it follows from the data."
    )

    def build_kernel(self, gamma: Any, examples: TrainingData, seed: int = 0) -> Kernel:
        """With None for `gamma`, two typical rows are about one width apart."""
        if isinstance(gamma, list):
            gamma = examples.preprocessor.broadcast_to_columns(np.array(gamma), "gamma")
        kernel = Kernel(self.kernel, 1.0 if gamma is None else gamma, self.nu, self.degree, self.coef0)
        if gamma is None and kernel.uses_gamma:
            variances = ColumnStats.from_matrix(examples.sample(_GAMMA_SAMPLE_ROWS, seed).X, None, {}).std ** 2
            return self.build_kernel(kernel.compute_default_gamma(variances), examples)
        return kernel


def draw_fourier_map(
    kernel: Kernel, input_count: int, row_cell_count: int, width: int, seed: int, orthogonal: bool
) -> FeatureMap:
    if row_cell_count < input_count:
        return HankelFourierMap.draw(kernel, input_count, row_cell_count, width, seed)
    return FourierMap.draw(kernel, input_count, width, seed, orthogonal)


def sample_prototypes(
    examples: TrainingData, count: int, selection: PrototypeSelection, kernel: Kernel, seed: int
) -> Matrix:
    with track_progress("Choosing prototypes", None):
        pool = examples.sample(count * POOL_SIZE_FACTORS[selection], seed).X
        if selection == "neighbours":
            return pool[select_representatives(pool * np.sqrt(kernel.gamma / np.max(kernel.gamma)), count)]
        with use_all_blas_threads(0 if selection == "kmeans" else count):
            return choose_prototypes(pool, count, selection, kernel, get_local_executor().map)


def build_nystroem_map(
    examples: TrainingData, count: int, selection: PrototypeSelection, kernel: Kernel, seed: int
) -> NystroemMap:
    prototypes = sample_prototypes(examples, count, selection, kernel, seed)
    with use_all_blas_threads(count):
        return NystroemMap.from_prototypes(kernel, prototypes)


@dataclass(frozen=True, kw_only=True)
class BasisConfig(KernelConfig):
    features: Literal["fourier", "nystroem", "exact"] = parameter(
        "fourier", "The approximation of the kernel; 'exact' solves the dual. All but 'fourier' keep training rows."
    )
    n_basis: PositiveInt = parameter(2048, "The number of Fourier features or prototypes.")
    orthogonal: bool = parameter(True, ORTHOGONAL_DESCRIPTION)
    prototypes: PrototypeSelection = parameter("random", PROTOTYPES_DESCRIPTION)

    def count_basis_values(self, width: int, size: ProblemSize) -> float:
        """The float64 values of one copy of the frequencies or the prototypes."""
        is_hankel = self.features == "fourier" and size.sparse_row_cell_count
        return (_HANKEL_VALUES_PER_COLUMN if is_hankel else width) * size.input_count

    def check_basis_memory(self, estimate_bytes: Callable[[int, int], float], size: ProblemSize) -> None:
        """`estimate_bytes` takes the width of the basis, which in the dual is the row count, and the thread count."""
        widths = {"exact": size.row_count, "nystroem": min(self.n_basis, size.row_count), "fourier": self.n_basis}
        size_format = "features='exact' on {:,} rows" if self.features == "exact" else "n_basis={:,}"
        check_memory(estimate_bytes, widths[self.features], size_format, size)

    def build_feature_map(self, kernel: Kernel, examples: TrainingData, seed: int) -> FeatureMap:
        if self.features == "fourier":
            return draw_fourier_map(
                kernel, examples.input_count, examples.row_cell_count, self.n_basis, seed, self.orthogonal
            )
        return build_nystroem_map(examples, self.n_basis, self.prototypes, kernel, seed)
