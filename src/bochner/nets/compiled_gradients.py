"""Backpropagation through the CPU's compiled passes, for dense inputs and fused Fourier layers."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from bochner.backends.cpu.fourier_stack import FourierStack, run_backward_pass, run_forward_pass
from bochner.backends.cpu.trig import TRIG_COEFFICIENTS
from bochner.backends.cpu.workspace import get_buffer
from bochner.nets.embeddings import EmbeddingGradient, Embeddings
from bochner.nets.gradients import NO_DROPOUT, Backpropagation, Dropout
from bochner.nets.layers import FusedFourierLayer
from bochner.nets.network import NeuralNetwork, split_into_matrices
from bochner.nets.sparse_embeddings import SparseEmbeddings
from bochner.types import Array, Matrix, to_dense

_NO_EMBEDDINGS = Embeddings((), ())


class CompiledBackpropagation(Backpropagation):
    def _allocate_operands(self, shapes: list[tuple[int, int]]) -> list[Array]:
        self._weights = np.empty(self._edges[-2], self._parameters.dtype)
        return [*split_into_matrices(self._weights, shapes[:-1]), self.matrices[-1]]

    @cached_property
    def _embeddings(self) -> Embeddings:
        return embeddings if isinstance(embeddings := self._input_layer.embeddings, Embeddings) else _NO_EMBEDDINGS

    @cached_property
    def _stack(self) -> FourierStack:
        tables: Any = self._tables or self._embeddings.compute_tables(self._parameters)
        (knot_table, code_table), (knot_starts, code_starts) = tables, self._embeddings.table_starts
        unit_edges = np.cumsum([0, *(W.shape[1] for W in self.matrices)])
        return FourierStack(
            self._weights, np.array(self._edges[:-1]), unit_edges, self.matrices[-1],
            knot_table, knot_starts, code_table, code_starts,
        )  # fmt: skip

    @cached_property
    def _buffer_row_counts(self) -> tuple[int, int]:
        """Of the activations, and of the backward pass's buffer."""
        widths = [W.shape[1] for W in self.matrices]
        return sum(widths), 2 * max(self._embeddings.output_width, *widths[1:])

    def compute_shard(
        self, index: int, X: Matrix, to_score_gradient: Callable[[Array], Any], dropout: Dropout = NO_DROPOUT
    ) -> Any:
        stack, shard, dtype = self._stack, self.shards[index], self._parameters.dtype
        X, seeds = np.ascontiguousarray(to_dense(X), dtype), np.array(dropout.seeds, np.int64)
        positions = self._read_positions(self._embeddings, X, dropout)
        activations = get_buffer("activations", self._buffer_row_counts[0], len(X), dtype)
        expansion, series = self._input_layer.expansion, TRIG_COEFFICIENTS[dtype]
        scores = run_forward_pass(stack, X, expansion, positions, float(dropout.units), seeds, series, activations)
        result = to_score_gradient(scores)
        buffer = get_buffer("upstream", self._buffer_row_counts[1], len(X), dtype)
        by_knot, by_vector = run_backward_pass(
            stack, activations, scores, positions, self._frozen_count, buffer, shard.flat
        )
        shard.embeddings = EmbeddingGradient(by_knot, positions[len(stack.knot_starts) :], by_vector)
        return result


def create_backpropagation(
    network: NeuralNetwork, parameters: Array, batch_size: int, shard_count: int = 1, frozen_count: int = 0
) -> Backpropagation:
    """The compiled kind if it supports the network."""
    inputs, layers = network.input_layer, network.fuse_blocks(batch_size)
    is_supported = (
        isinstance(parameters, np.ndarray)
        and not (inputs.keeps_row_layout or isinstance(inputs.embeddings, SparseEmbeddings))
        and {type(layer) for layer in layers} == {FusedFourierLayer}
    )
    kind = CompiledBackpropagation if is_supported else Backpropagation
    return kind(network, parameters, batch_size, shard_count, frozen_count)
