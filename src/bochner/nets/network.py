"""A stack of blocks under a linear head (the paper's eq. 11 and 17)."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from bochner.backends.dispatch import get_backend
from bochner.nets.layers import FusedFourierLayer, InputLayer, Layer, apply_head, apply_layer, apply_linear
from bochner.serialization.stored_classes import without_caches
from bochner.types import Array, Matrix, is_sparse_matrix

SCORING_BATCH_SIZE = 512


@dataclass(frozen=True)
class NeuralNetwork:
    """`parameters` holds the embeddings and then each layer's matrix [W b], so optimisers and merges see one vector."""

    input_layer: InputLayer
    blocks: tuple[Layer, ...]
    output_count: int
    parameters: Array

    __getstate__ = without_caches

    @classmethod
    def create_constant(cls, inputs: InputLayer, bias: Array, dtype: type, seed: int = 0) -> "NeuralNetwork":
        """The constant model."""
        head = np.column_stack([np.zeros((len(bias), inputs.output_width)), bias])
        tables: Any = inputs.embeddings.draw_parameters(np.random.default_rng([seed, 3])) if inputs.embeddings else []
        return cls(inputs, (), len(bias), np.append(tables, head).astype(dtype))

    def append_block(
        self, block: Layer, X: Matrix, weight: Array, bias: Array, rng: np.random.Generator
    ) -> "NeuralNetwork":
        """Cut the head off and add a block, whose linear layer has zero mean and unit variance on the rows X."""
        mean, variance = _compute_mean_and_variance(self._compute_activations(X)[-1], weight / weight.sum())
        W = rng.standard_normal((block.linear_width, len(mean))) / np.sqrt(variance if variance > 1e-12 else 1)
        head = np.column_stack([np.zeros((self.output_count, block.output_width)), bias])
        matrices = [
            self.parameters[: self.embedding_size],
            *self.get_matrices()[:-1],
            np.column_stack([W, -W @ mean]),
            head,
        ]
        parameters = np.concatenate([matrix.ravel() for matrix in matrices]).astype(self.parameters.dtype)
        return replace(self, blocks=(*self.blocks, block), parameters=parameters)

    @property
    def embedding_size(self) -> int:
        return self.input_layer.embeddings.parameter_count if self.input_layer.embeddings else 0

    @cached_property
    def _embedding_tables(self) -> tuple[Array, ...]:
        assert self.input_layer.embeddings is not None
        return self.input_layer.embeddings.compute_tables(self.parameters)

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        inputs = [self.input_layer.output_width, *(block.output_width for block in self.blocks)]
        outputs = [*(block.linear_width for block in self.blocks), self.output_count]
        return [(out, count + 1) for out, count in zip(outputs, inputs, strict=True)]

    def get_matrices(self, vector: Array | None = None) -> list[Array]:
        """Views of each layer's part of the parameters, or of a vector laid out like them."""
        return split_into_matrices((self.parameters if vector is None else vector)[self.embedding_size :], self.shapes)

    @cached_property
    def _parameter_matrices(self) -> list[Array]:
        return self.get_matrices()

    def fuse_blocks(self, row_count: int) -> list[Layer]:
        """Each block in its cheaper form for weights that are applied to `row_count` examples."""
        return [block.fuse(count, row_count) for block, (_, count) in zip(self.blocks, self.shapes[:-1], strict=True)]

    @cached_property
    def _inference_layers(self) -> list[tuple[Layer, Array]]:
        """The parameters no longer change, so ΞW is formed once for any number of rows."""
        return [
            (layer, layer.fuse_matrix(W) if isinstance(layer, FusedFourierLayer) else W)
            for layer, W in zip(self.fuse_blocks(sys.maxsize), self._parameter_matrices[:-1], strict=True)
        ]

    @cached_property
    def scoring_flops(self) -> float:
        return self.count_flops(SCORING_BATCH_SIZE)

    def count_flops(self, rows: int) -> float:
        """Per example, going forward in batches of `rows`."""
        hidden = sum(
            block.count_flops(count, rows) for block, (_, count) in zip(self.blocks, self.shapes, strict=False)
        )
        return hidden + 8.0 * self.output_count * self.shapes[-1][1]

    def _compute_activations(self, X: Matrix) -> list[Array]:
        backend = get_backend(X)
        inputs = self.input_layer.forward(X, backend.get_constant(self.parameters).dtype)
        if embeddings := self.input_layer.embeddings:
            tables = tuple(map(backend.get_constant, self._embedding_tables))
            embeddings.forward(tables, embeddings.read_positions(X, inputs.dtype), inputs)
        activations = [inputs]
        for depth, (layer, W) in enumerate(self._inference_layers):
            activations.append(apply_layer(layer, backend.get_constant(W), activations[-1], depth, X.shape[0]))
        return activations

    def _evaluate_in_tiles(self, X: Matrix, width: int, read: Callable[[list[Array]], Array]) -> Array:
        backend = get_backend(X)
        dtype = backend.get_constant(self.parameters).dtype
        out, step = backend.create_empty((X.shape[0], width), dtype), SCORING_BATCH_SIZE * backend.tile_scale
        for start in range(0, len(out), step):
            rows = slice(start, start + step)
            out[rows] = read(self._compute_activations(X if len(out) == 1 else X[rows])).T
        return out

    def __call__(self, X: Matrix) -> Array:
        """The scores, a row per example."""
        head = get_backend(X).get_constant(self._parameter_matrices[-1])
        return self._evaluate_in_tiles(X, self.output_count, lambda activations: apply_head(head, activations[-1]))

    @property
    def hidden_widths(self) -> list[int]:
        return [width for block in self.blocks for width in (block.linear_width, block.output_width)]

    def compute_hidden(self, layer: int, X: Matrix) -> Array:
        """The paper's h₁, h₂, ... by position from 0: each block gives its linear layer, then its output."""
        depth, is_output = divmod(layer, 2)

        backend = get_backend(X)

        def read_activation(activations: list[Array]) -> Array:
            out, W = activations[depth + 1][:-1], backend.get_constant(self._parameter_matrices[depth])
            if is_output:
                return out
            return apply_linear(W, activations[depth], backend.get_buffer("linear", len(W), out.shape[1], W.dtype))

        return self._evaluate_in_tiles(X, self.hidden_widths[layer], read_activation)


def _compute_mean_and_variance(activation: Matrix, shares: Array) -> tuple[Array, float]:
    """The mean of each unit, and the sum of their variances. Sparse input rows are their own activation."""
    if is_sparse_matrix(activation):
        mean = (rows := activation.astype(np.float64)).T @ shares
        return mean, rows.power(2).sum(axis=1) @ shares - mean @ mean
    units = activation[:-1].astype(np.float64)
    units -= (mean := units @ shares)[:, None]
    return mean, np.einsum("ij,ij->j", units, units) @ shares


def split_into_matrices(vector: Array, shapes: Sequence[tuple[int, int]]) -> list[Array]:
    edges = accumulate((rows * columns for rows, columns in shapes), initial=0)
    return [vector[start:stop].reshape(shape) for (start, stop), shape in zip(pairwise(edges), shapes, strict=True)]
