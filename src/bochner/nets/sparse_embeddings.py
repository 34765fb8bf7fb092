"""A learned vector for each column of wide sparse rows. A step costs as much as the batch has entries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bochner.backends.cpu import csr
from bochner.backends.cpu.embeddings import update_used_rows
from bochner.nets.schedule import StepScalars
from bochner.types import Array, Matrix

SPARSE_EMBEDDING_WIDTH = 32
_INITIAL_STD = 0.01
_FLOOR_FRACTION = 1 / 12  # of one row's squared gradient, so that a long row moves no further than a short one


class SparseGradient(NamedTuple):
    X: Matrix
    by_sum: Array  # a row for each row of X


@dataclass(frozen=True)
class SparseEmbeddings:
    """A row becomes the sum of its columns' vectors, weighted by its values. The methods are those of `Embeddings`."""

    input_count: int
    output_width: int = SPARSE_EMBEDDING_WIDTH

    @property
    def parameter_count(self) -> int:
        return self.input_count * self.output_width

    def draw_parameters(self, rng: np.random.Generator) -> Array:
        return _INITIAL_STD * rng.standard_normal(self.parameter_count, np.float32)

    def compute_tables(self, parameters: Array) -> tuple[Array]:
        """A view of the vectors."""
        return (parameters[: self.parameter_count].reshape(self.input_count, self.output_width),)

    def read_positions(self, X: Matrix, dtype: Any) -> Matrix:
        return csr.from_dense(X) if isinstance(X, np.ndarray) else X

    def forward(self, tables: Sequence[Array], X: Matrix, inputs: Array) -> None:
        if isinstance(inputs, np.ndarray):
            csr.multiply_pretransposed(tables[0], X, inputs[:-1])
        else:
            inputs[:-1] = tables[0].T @ X.T

    def backward(self, X: Matrix, upstream: Array) -> SparseGradient:
        return SparseGradient(X, upstream.T.copy())

    def init_state(self, dtype: np.dtype) -> dict[str, Array]:
        return {"code square": np.zeros(self.input_count, dtype)}

    def sum_gradients(self, shards: Sequence[SparseGradient], gradient: Array) -> None:
        for X, by_sum in shards:
            csr.add_transposed_product(self.compute_tables(gradient)[0], X, by_sum)

    def step(
        self,
        parameters: Array,
        gradient: Array,
        state: dict[str, Array],
        shards: Sequence[SparseGradient],
        scalars: StepScalars,
    ) -> None:
        """A column's vector is updated as a category's is."""
        self.sum_gradients(shards, gradient)
        columns, values = (np.concatenate([getattr(X, name) for X, _ in shards]) for name in ("indices", "data"))
        mean_square = sum(np.square(by_sum).sum() for _, by_sum in shards) / (self.output_width * scalars.row_count)
        floors = np.array(
            [_FLOOR_FRACTION * mean_square * (values @ values) / scalars.row_count + 1e-30], parameters.dtype
        )
        tables = (*self.compute_tables(parameters), *self.compute_tables(gradient))
        codes = columns.astype(parameters.dtype)[None]
        update_used_rows(*tables, state["code square"], np.zeros(1, np.int64), codes, floors, scalars.category_rate)
