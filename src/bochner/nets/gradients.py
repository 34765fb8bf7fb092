"""Backpropagation, for a minibatch whose rows are split into shards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

from bochner.backends.dispatch import get_backend
from bochner.nets.embeddings import Embeddings
from bochner.nets.layers import FusedFourierLayer, apply_head, apply_layer
from bochner.nets.network import NeuralNetwork, split_into_matrices
from bochner.nets.sparse_embeddings import SparseEmbeddings
from bochner.types import Array, Matrix


class Dropout(NamedTuple):
    units: float = 0.0
    categories: float = 0.0
    seeds: Sequence[int] = ()  # one for each block, and then one for the categories


NO_DROPOUT = Dropout()


@dataclass
class ShardGradient:
    flat: Array
    matrices: list[Array]  # views of `flat`; of a fused layer, the gradient for ΞW
    embeddings: Any = None  # as their `backward` returns it


class Backpropagation:
    """The gradient at `parameters`, which may change in place if the `refresh` methods are then called.

    Work that does not depend on the rows, such as forming ΞW, is done once for all shards.
    """

    def __init__(
        self, network: NeuralNetwork, parameters: Array, batch_size: int, shard_count: int = 1, frozen_count: int = 0
    ) -> None:
        self._input_layer, self._parameters, self._frozen_count = network.input_layer, parameters, frozen_count
        self._backend, self.matrices = get_backend(parameters), network.get_matrices(parameters)
        self._layers = network.fuse_blocks(batch_size)
        self._fused = {k: layer for k, layer in enumerate(self._layers) if isinstance(layer, FusedFourierLayer)}
        shapes = [
            (len(self._fused[k].frequencies), W.shape[1]) if k in self._fused else W.shape
            for k, W in enumerate(self.matrices)
        ]
        self._edges = [0, *accumulate(map(prod, shapes))]
        self._operands = self._allocate_operands(shapes)
        for index in self._fused:
            self.refresh_matrix(index)
        self._tables = self._input_layer.embeddings and self._input_layer.embeddings.compute_tables(parameters)
        self._gradients = {k: self._backend.xp.empty_like(self.matrices[k]) for k in self._fused}
        self._shard_gradients = self._backend.create_empty((shard_count, self._edges[-1]), parameters.dtype)
        self.shards = [ShardGradient(flat, split_into_matrices(flat, shapes)) for flat in self._shard_gradients]

    def _allocate_operands(self, shapes: list[tuple[int, int]]) -> list[Array]:
        """The matrix that each layer multiplies by: its own, or an array for ΞW."""
        create = self._backend.create_empty
        return [create(shapes[k], W.dtype) if k in self._fused else W for k, W in enumerate(self.matrices)]

    def refresh_matrix(self, index: int) -> None:
        if index in self._fused:
            self._fused[index].fuse_matrix(self.matrices[index], self._operands[index])

    def refresh_embeddings(self) -> None:
        if self._tables and isinstance(embeddings := self._input_layer.embeddings, Embeddings):
            self._tables[0][:] = embeddings.compute_tables(self._parameters)[0]

    def _read_positions(self, embeddings: Embeddings | SparseEmbeddings, X: Matrix, dropout: Dropout) -> Matrix:
        positions = embeddings.read_positions(X, self._parameters.dtype)
        if dropout.categories and isinstance(embeddings, Embeddings) and embeddings.code_counts:
            embeddings.drop_categories(positions, dropout.categories, dropout.seeds[-1])
        return positions

    def compute_shard(
        self, index: int, X: Matrix, to_score_gradient: Callable[[Array], Any], dropout: Dropout = NO_DROPOUT
    ) -> Any:
        """Fill shard `index`. `to_score_gradient` overwrites the scores with their gradient; its result is returned."""
        backend, shard, operands, row_count = self._backend, self.shards[index], self._operands, X.shape[0]
        activations, embeddings = [self._input_layer.forward(X, operands[0].dtype)], self._input_layer.embeddings
        if embeddings and self._tables:
            embeddings.forward(self._tables, positions := self._read_positions(embeddings, X, dropout), activations[0])
        factors = [1.0] * len(self._layers)
        for depth, layer in enumerate(self._layers):
            activations.append(apply_layer(layer, operands[depth], activations[-1], depth, row_count))
            if dropout.units:
                factors[depth] = layer.apply_dropout(activations[-1][:-1], dropout.units, dropout.seeds[depth])

        top = activations[-1]
        result = to_score_gradient(by_score := apply_head(operands[-1], top))
        shard.matrices[-1][:] = 0
        backend.add_correlations(by_score, top, shard.matrices[-1])
        upstream: Any = backend.get_buffer("odd", len(top) - 1, row_count, top.dtype)
        backend.multiply_few(operands[-1][:, :-1].T, by_score, upstream)
        input_count = embeddings.output_width if embeddings and not self._frozen_count else 0
        for turn, depth in enumerate(range(len(self._layers) - 1, self._frozen_count - 1, -1)):
            x, out = activations[depth], activations[depth + 1][:-1]
            below_count = len(x) - 1 if depth > self._frozen_count else input_count
            below = (
                backend.get_buffer(("even", "odd")[turn % 2], below_count, row_count, top.dtype)
                if below_count
                else None
            )
            if factors[depth] != 1:
                upstream *= factors[depth]
            self._layers[depth].backward(operands[depth], x, out, upstream, shard.matrices[depth], below)
            upstream = below
        if embeddings and input_count:
            shard.embeddings = embeddings.backward(positions, upstream)
        return result

    def sum_matrix_gradient(self, index: int, shard_count: int) -> Array:
        """The gradient for matrix `index`, summed over the first shards in a fixed order. It may be overwritten."""
        total = self.shards[0].matrices[index]
        if shard_count > 1:
            shards = self._shard_gradients[:shard_count, self._edges[index] : self._edges[index + 1]]
            total = shards.sum(0).reshape(total.shape)
        if index not in self._fused:
            return total
        self._fused[index].unfuse_gradient(total, self._gradients[index])
        return self._gradients[index]
