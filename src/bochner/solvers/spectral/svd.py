"""Kernel SVD (Suykens 2016): the SVD of G = f(A C A), for a compatibility matrix C and an entrywise function f."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from scipy import linalg, sparse
from scipy.sparse.linalg import aslinearoperator

from bochner.backends.cpu import csr
from bochner.data.blocks import BLOCK_CELLS, Block, coalesce_blocks
from bochner.data.config import ModelConfig
from bochner.docstrings import parameter
from bochner.errors import BochnerError
from bochner.preprocessing.training_data import TrainingData
from bochner.solvers.spectral.eigen import FLOAT32_MIN_FLOPS, compute_top_eigenpairs
from bochner.types import Array, Matrix, to_dense

MAX_IN_MEMORY_CELLS = 25_000_000  # a larger matrix is streamed, and its columns cannot be projected
MAX_STREAMED_COLUMNS = 8192
_FLOAT32_MIN_EIGENVALUE_RATIO = 1e-3  # rounding then moves a singular value by less than 1e-4 of itself


@dataclass(frozen=True)
class EntrywiseKernel:
    """A kernel as a function of the inner product t."""

    name: str
    gamma: float
    degree: int
    coef0: float

    def __call__(self, t: Array) -> Array:
        if self.name == "poly":
            return (self.gamma * t + self.coef0) ** self.degree
        if self.name == "exp":
            return np.exp(np.minimum(self.gamma * t, 300))
        return np.tanh(self.gamma * t) if self.name == "sigmoid" else t

    def inverse(self, g: Array) -> Array:
        if self.name == "poly":
            return (np.sign(g) * np.abs(g) ** (1 / self.degree) - self.coef0) / self.gamma
        if self.name == "exp":
            return np.log(np.maximum(g, 1e-3 * np.abs(g).mean())) / self.gamma
        return np.arctanh(g.clip(-1 + 1e-9, 1 - 1e-9)) / self.gamma if self.name == "sigmoid" else g


@dataclass(frozen=True)
class SvdProjector:
    """New rows, or new columns, meet the other side through the product of the two `factors`."""

    factors: tuple[Array, Array]
    kernel: EntrywiseKernel
    vectors: Array

    def __call__(self, X: Matrix) -> Array:
        return self.kernel(X @ self.factors[0] @ self.factors[1]) @ self.vectors


@dataclass(frozen=True, kw_only=True)
class SvdConfig(ModelConfig):
    scale: bool = False
    n_components: PositiveInt = parameter(10, "The most singular vectors to keep.")
    kernel: Literal["linear", "poly", "exp", "sigmoid"] = parameter("linear", "The entrywise function f.")
    gamma: PositiveFloat | None = parameter(
        None, "The factor on f's argument. By default one over X's root mean square."
    )
    degree: PositiveInt = parameter(3, "The degree of the 'poly' kernel.")
    coef0: float = parameter(1.0, "The constant of the 'poly' kernel.")
    compatibility: Literal["pinv"] | list[list[float]] = parameter(
        "pinv", "C: X's pseudo-inverse, or a matrix shaped like Xᵀ."
    )

    def check_shape(self, row_count: int, column_count: int) -> None:
        is_streamable = column_count <= MAX_STREAMED_COLUMNS and self.compatibility == "pinv"
        if row_count * column_count > MAX_IN_MEMORY_CELLS and not is_streamable:
            raise BochnerError(
                f"Beyond {MAX_IN_MEMORY_CELLS:,} cells, "
                f"KernelSVD takes at most {MAX_STREAMED_COLUMNS:,} columns, and 'pinv'."
            )


def fit_svd(data: TrainingData, config: SvdConfig) -> tuple[SvdProjector, SvdProjector | None, Array]:
    """The projectors of rows and, if the matrix fits in memory, of columns; and the singular values."""
    sample = data.sample(2000, config.seed).X
    entries = sample.data if sparse.issparse(sample) else sample.ravel()
    rms = np.sqrt(entries @ entries / np.prod(sample.shape)) or 1.0
    kernel = EntrywiseKernel(config.kernel, config.gamma or float(1 / rms), config.degree, config.coef0)
    if len(data) * data.input_count <= MAX_IN_MEMORY_CELLS:
        return _solve_in_memory(data, kernel, config)
    has_few_entries = len(entries) / sample.shape[0] * len(data) <= MAX_IN_MEMORY_CELLS / 2
    if has_few_entries and kernel.name == "linear" and 20 * config.n_components < data.input_count:
        return _solve_matrix_free(data, kernel, config)
    return _solve_streaming(data, kernel, config)


def _compute_reduced_svd(A: Array) -> tuple[Array, Array, Array]:
    """Through AᵀA if A is tall, and so well conditioned that squaring it leaves ten digits."""
    if len(A) > 4 * A.shape[1]:
        values, vectors = compute_top_eigenpairs(A.T @ A, A.shape[1])
        if len(values) == A.shape[1] and values[-1] > 1e-6 * values[0]:
            return A @ (vectors / np.sqrt(values)), np.sqrt(values), vectors.T
    return linalg.svd(A, full_matrices=False)


def _solve_in_memory(
    examples: TrainingData, kernel: EntrywiseKernel, config: SvdConfig
) -> tuple[SvdProjector, SvdProjector | None, Array]:
    block = examples.encode_rows(np.float64).collect()
    A = to_dense(block.X)[np.argsort(np.asarray(block.row))]
    if config.compatibility == "pinv":  # A C A is then A, and only new rows and columns need C
        U, sizes, Vt = _compute_reduced_svd(A)
        rank = max(1, int(np.sum(sizes > sizes[0] * max(A.shape) * np.finfo(float).eps)))
        G, for_rows, for_columns = kernel(A), (Vt[:rank].T, Vt[:rank]), (U[:, :rank], U[:, :rank].T)
    else:
        if (C := np.array(config.compatibility)).shape != A.T.shape:
            raise BochnerError(f"compatibility has the shape {C.shape}, but must have {A.T.shape}.")
        G, for_rows, for_columns = kernel(np.linalg.multi_dot([A, C, A])), (C, A), (C.T, A.T)
    if G is not A:
        U, sizes, Vt = _compute_reduced_svd(G)
    count = max(1, min(config.n_components, int(np.sum(sizes > 1e-12 * sizes[0]))))
    return SvdProjector(for_rows, kernel, Vt[:count].T), SvdProjector(for_columns, kernel, U[:, :count]), sizes[:count]


def _solve_matrix_free(
    examples: TrainingData, kernel: EntrywiseKernel, config: SvdConfig
) -> tuple[SvdProjector, SvdProjector | None, Array]:
    """Sparse rows fit in memory, where AᵀA would be larger than they are."""
    A = aslinearoperator(examples.encode_rows(np.float64).collect().X)
    values, vectors = compute_top_eigenpairs(A.T @ A, config.n_components)
    return SvdProjector((vectors, vectors.T), kernel, vectors), None, np.sqrt(values)


def _solve_streaming(
    examples: TrainingData, kernel: EntrywiseKernel, config: SvdConfig
) -> tuple[SvdProjector, SvdProjector | None, Array]:
    is_linear, column_count = kernel.name == "linear", examples.input_count

    def accumulate_gram_matrices(blocks: Iterator[Block]) -> Array:
        """The upper triangles of AᵀA and, unless it is the same, of GᵀG."""
        sums = np.zeros((2 - is_linear, examples.input_count, examples.input_count))
        for A in (block.X for block in coalesce_blocks(blocks, BLOCK_CELLS)):
            for total, M in zip(sums, [A] if is_linear else [A, kernel(to_dense(A))], strict=True):
                if isinstance(M, np.ndarray):
                    total += M.T @ M
                else:
                    csr.add_gram(total, M)
        return sums

    options: dict[str, Any] = {"flops_per_row": 4 * column_count**2, "task_rows": 2 * column_count}
    tries_float32 = is_linear and len(examples) * column_count**2 > FLOAT32_MIN_FLOPS
    for dtype in [np.float32] * tries_float32 + [np.float64]:
        sums = examples.encode_rows(dtype).reduce(
            accumulate_gram_matrices, operator.add, title="Summing GᵀG", **options
        )
        if dtype is np.float64 or np.isfinite(sums).all():
            values, vectors = compute_top_eigenpairs(sums[-1].T, config.n_components)
            if len(values) == config.n_components and values[-1] > _FLOAT32_MIN_EIGENVALUE_RATIO * values[0]:
                break
    # A linear kernel uses only the leading part of the row space.
    span = vectors if is_linear else compute_top_eigenpairs(sums[0].T, column_count)[1]
    return SvdProjector((span, span.T), kernel, vectors), None, np.sqrt(values)
