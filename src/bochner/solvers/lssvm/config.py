"""The parameters of the LS-SVMs, and their limits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from bochner.data.blocks import Block, count_row_cells
from bochner.data.config import DecisionConfig, PredictorConfig
from bochner.data.folds import get_fold_keys
from bochner.docstrings import parameter
from bochner.engine.devices import DEVICE_DESCRIPTION, DeviceName, check_device
from bochner.engine.memory import ProblemSize
from bochner.errors import BochnerError
from bochner.features.kernels import Kernel, KernelName
from bochner.features.maps import FeatureMap
from bochner.features.nystroem import NystroemMap
from bochner.solvers.basis import BasisConfig, PositiveFloats, draw_fourier_map
from bochner.solvers.lssvm import memory
from bochner.solvers.lssvm.primal import SolverName
from bochner.solvers.precision import DEFAULT_TOLERANCE, Precision

RobustScheme = Literal["huber", "hampel", "logistic", "myriad"]
if TYPE_CHECKING:
    type OptionalWidth = Any  # None only until `with_defaults`
else:
    OptionalWidth = PositiveInt | None
DEFAULT_WIDTH = 2048
_DENSE_DUAL_MAX_ROWS = 12_000  # beyond this CG is usually the faster


@dataclass(frozen=True, kw_only=True)
class LssvmConfig(PredictorConfig, BasisConfig):
    """The solvers take it `with_defaults`."""

    kernel: KernelName | Callable[..., Any] | None = parameter(  # type: ignore[assignment]
        None,
        "A name, or a function from two matrices of rows to theirs. By default 'rbf', or in an automatic fit "
        "'laplacian' if that validates better.",
    )
    n_basis: OptionalWidth = parameter(
        None,
        "The number of Fourier features or prototypes. By default 2,048, or in an automatic fit 4,096 if that pays.",
    )
    target_statistics: bool | None = parameter(
        None,
        "Whether to add out-of-fold target statistics and calendar parts. By default in an automatic fit: one with "
        "Fourier features, 2,000 rows or more, and `gamma` and `alpha` unset.",
    )
    gamma: PositiveFloat | PositiveFloats | Literal["shared", "per_column"] | None = parameter(  # type: ignore[assignment]
        None,
        "The inverse width, as in exp(−gamma·r²), or one for each column. 'shared' and 'per_column' select that many "
        "by validation. By default, per-column widths are kept if they validate 3% better.",
    )
    alpha: PositiveFloat | PositiveFloats | None = parameter(
        None, "The penalty, or a list to cross-validate. By default it is selected by validation."
    )
    folds: Annotated[int, Field(ge=2, le=100)] | Literal["gcv"] = parameter(5, "How a list of penalties is validated.")
    solver: SolverName = parameter("auto", "Cholesky on ΦᵀΦ, or preconditioned CG. 'auto' takes the cheaper.")
    tol: PositiveFloat = parameter(DEFAULT_TOLERANCE, "The RMS error of the scores at which CG stops.")
    precision: Precision = parameter("auto", "That of the products. Sums and solves are float64.")
    power: Annotated[float, Field(ge=1, le=2)] = parameter(2.0, "The penalty's exponent; 1 gives the lasso.")
    keep: PositiveInt | None = parameter(None, "Prune a Nyström model to this many prototypes.")
    device: DeviceName = parameter("cpu", DEVICE_DESCRIPTION)
    warm_start: bool = parameter(False, "Whether `fit` keeps the fitted encoding, kernel, `gamma_` and `alpha_`.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_sparse and (self.features == "exact" or self.has_alpha_path or self.solver == "cg"):
            raise BochnerError("power and keep take Fourier or Nyström features, one alpha, and the gram solver.")
        if self.keep and (self.power != 2 or self.features != "nystroem"):
            raise BochnerError("keep takes features='nystroem', and no power.")

    def with_defaults(self) -> Self:
        return replace(self, kernel=self.kernel or "rbf", n_basis=self.n_basis or DEFAULT_WIDTH)

    @property
    def is_automatic(self) -> bool:
        """Whether the model may choose its encoding, kernel and width, since no given parameter depends on them."""
        is_plain = self.features == "fourier" and self.scale and not (self.is_sparse or self.robust_scheme)
        return is_plain and self.gamma is None and self.alpha is None

    @property
    def is_sparse(self) -> bool:
        return bool(self.power != 2 or self.keep)

    @property
    def has_alpha_path(self) -> bool:
        return isinstance(self.alpha, list) and len(self.alpha) > 1

    @property
    def needs_gram(self) -> bool:
        return False

    @property
    def robust_scheme(self) -> RobustScheme | None:
        return None

    @property
    def uses_scaling(self) -> bool:
        return self.scale and self.kernel != "precomputed"

    def check_shape(self, row_count: int, column_count: int) -> None:
        if self.kernel == "precomputed" and (self.features != "exact" or column_count != row_count):
            raise BochnerError("kernel='precomputed' takes features='exact' and a square matrix.")

    def check_memory(self, size: ProblemSize, needs_gram: bool = False) -> None:
        """`needs_gram` if ΦᵀΦ is formed even for few rows."""
        if self.kernel is None or self.n_basis is None:
            return self.with_defaults().check_memory(size, needs_gram)
        is_exact = self.features == "exact"
        if is_exact or self.gamma == "per_column":  # these may expand the rows
            size = replace(size, sparse_row_cell_count=0)
        needs_gram = needs_gram or self.needs_gram or self.is_sparse or self.has_alpha_path or self.solver == "cg"
        is_searched = self.alpha is None or not isinstance(self.gamma, float | list)
        alpha_count = len(self.alpha) if isinstance(self.alpha, list) else 1
        fold_count = self.folds if self.has_alpha_path and self.folds != "gcv" else 1

        def count_solver_values(width: int, thread_count: int) -> float:
            if is_exact and self.uses_dense_dual(size.row_count, signed=False):
                return memory.count_dual_values(replace(size, row_count=width), 0, alpha_count)
            if is_exact:
                return memory.count_matrix_free_values(replace(size, row_count=width), thread_count)
            if size.row_count < width and not needs_gram:
                return memory.count_dual_values(size, width, alpha_count)
            path_values = 5 * (alpha_count - 1) * (width + size.output_count) * size.output_count
            thread_count = thread_count if self.device == "cpu" else 0  # the tasks' moments are on the device
            return memory.count_primal_values(size, width, fold_count, thread_count) + path_values

        def estimate_bytes(width: int, thread_count: int) -> float:
            basis_width = self.n_basis if is_exact else width
            search_values = memory.count_selection_values(size, basis_width) if is_searched else 0
            solver_values = count_solver_values(width, thread_count) + memory.count_calibration_values(size)
            basis_values = 0 if is_exact else 3 * self.count_basis_values(width, size)
            return 8 * max(search_values, solver_values + basis_values)

        if self.device != "cpu" and not is_exact:
            width = min(self.n_basis, size.row_count) if self.features == "nystroem" else self.n_basis
            check_device(self.device, 8 * memory.count_device_values(size, width, fold_count), f"n_basis={width:,}")
        self.check_basis_memory(estimate_bytes, size)

    def build_validation_map(self, kernel: Kernel, sample: Block, width: int, seed: int) -> FeatureMap:
        """A map for validating on `sample`. Prototypes come from low fold keys, since high ones validate."""
        if self.features == "fourier":
            return draw_fourier_map(kernel, sample.X.shape[1], count_row_cells(sample.X), width, seed, self.orthogonal)
        pool = np.argsort(get_fold_keys(sample), kind="stable")[: max(width, len(sample) // 2)]
        return NystroemMap.from_prototypes(
            kernel, sample.X[pool[np.random.default_rng(seed).permutation(len(pool))[:width]]]
        )

    def uses_dense_dual(self, rows: int, signed: bool) -> bool:
        only_dense = self.has_alpha_path or signed or not Kernel(self.kernel or "rbf").is_positive_definite
        if only_dense and self.solver == "cg":
            raise BochnerError("solver='cg' takes one alpha, a positive definite kernel and no negative weights.")
        return only_dense or self.solver == "gram" or (self.solver == "auto" and rows <= _DENSE_DUAL_MAX_ROWS)


@dataclass(frozen=True, kw_only=True)
class LssvmClassifierConfig(DecisionConfig, LssvmConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class LssvmRegressorConfig(LssvmConfig):
    robust: RobustScheme | None = parameter(None, "The scheme by which rows with large residuals lose weight.")
    intervals: Literal["adaptive", "constant", "leverage"] = parameter(
        "adaptive",
        "'adaptive' widths follow the prediction and the inputs. 'leverage' widens intervals away from the training "
        "rows, and stores a D × D factor.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.needs_gram and (self.features == "exact" or self.is_sparse):
            raise BochnerError("intervals='leverage' takes Fourier or Nyström features, and no power or keep.")

    @property
    def needs_gram(self) -> bool:
        return self.intervals == "leverage"

    @property
    def robust_scheme(self) -> RobustScheme | None:
        return self.robust
