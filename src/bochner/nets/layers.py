"""Layers. An activation has a row per unit and a column per example, and a last row of ones for the next bias."""

from dataclasses import dataclass
from functools import cached_property
from math import tau
from typing import Any

import numpy as np

from bochner.backends.cpu import csr
from bochner.backends.dispatch import get_backend
from bochner.nets.embeddings import Embeddings
from bochner.nets.sparse_embeddings import SparseEmbeddings
from bochner.serialization.stored_classes import without_caches
from bochner.types import Array, Matrix, is_sparse_matrix, to_dense

_TRANSPOSE_MAX_COLUMNS = 128


@dataclass(frozen=True)
class InputLayer:
    """The features, followed by the cosines and sines of some of them at a few fixed frequencies.

    Those are Fourier features of a kernel on one column, and let a first layer resolve fine detail in it.
    """

    input_count: int
    periodic_columns: Array
    frequencies_in_cycles: Array
    compressed_columns: tuple[int, ...] = ()  # these grow only as their root, so that far values do not wrap into noise
    # Of further columns of X. The network writes their rows, which come last.
    embeddings: Embeddings | SparseEmbeddings | None = None

    __getstate__ = without_caches

    @classmethod
    def from_columns(cls, count: int, columns: Array, frequencies: int) -> "InputLayer":
        radians = np.geomspace(0.75, 12, frequencies)  # per standard deviation
        return cls(count, columns, radians / tau)

    @cached_property
    def expansion(self) -> tuple[int, Array, Array, Array]:
        """The arguments of `Backend.expand_inputs` after X."""
        compressed_columns = np.array(self.compressed_columns, np.intp)
        return self.input_count, self.periodic_columns, self.frequencies_in_cycles, compressed_columns

    @property
    def output_width(self) -> int:
        periodic_width = 2 * len(self.periodic_columns) * len(self.frequencies_in_cycles)
        return self.input_count + periodic_width + (self.embeddings.output_width if self.embeddings else 0)

    @property
    def keeps_row_layout(self) -> bool:
        """Wide rows that need no expansion are neither made dense nor transposed in memory."""
        return self.output_width == self.input_count > _TRANSPOSE_MAX_COLUMNS and not self.compressed_columns

    def forward(self, X: Matrix, dtype: np.dtype[Any]) -> Matrix:
        if self.keeps_row_layout:
            if is_sparse_matrix(X):
                return X
            out = get_backend(X).get_buffer("inputs", len(X), self.output_width + 1, dtype)
            out[:, :-1], out[:, -1] = X[:, : self.input_count], 1
            return out.T
        out = get_backend(X).get_buffer("inputs", self.output_width + 1, X.shape[0], dtype)
        dense = to_dense(X[:, :0] if isinstance(self.embeddings, SparseEmbeddings) else X)
        get_backend(out).expand_inputs(dense, *self.expansion, out)
        return out


@dataclass(frozen=True)
class FourierLayer:
    """h = Wx + b, then [cos Ξh, sin Ξh] for fixed random frequencies Ξ (the paper's eq. 11).

    Nothing stands between the two products, so `fuse` forms ΞW first whenever that is cheaper.
    """

    frequencies: Array  # (pairs, linear width), in radians

    @classmethod
    def draw(cls, linear: int, width: int, sigma: float, rng: np.random.Generator, dtype: Any) -> "FourierLayer":
        """h starts with unit variance, so `sigma` is the spread of the angles at the start."""
        return cls((rng.standard_normal(((width + 1) // 2, linear)) * sigma / linear**0.5).astype(dtype))

    @cached_property
    def _frequencies_in_cycles(self) -> Array:
        return self.frequencies / self.frequencies.dtype.type(tau)

    @cached_property
    def _transposed_frequencies(self) -> Array:
        return self._frequencies_in_cycles.T.copy()

    @property
    def linear_width(self) -> int:
        return int(self.frequencies.shape[1])

    @property
    def output_width(self) -> int:
        return 2 * len(self.frequencies)

    def _count_multiplications(self, inputs: int, rows: int) -> tuple[int, int]:
        """Multiplications going forward, folded and not."""
        pairs, linear = self.frequencies.shape
        return pairs * inputs * (linear + rows), rows * linear * (inputs + pairs)

    def count_flops(self, inputs: int, rows: int) -> float:
        return 2 * min(self._count_multiplications(inputs, rows)) / rows + 20 * self.output_width

    def fuse(self, inputs: int, rows: int) -> "FourierLayer":
        """The cheaper form for a W that is applied to `rows` examples."""
        fused, direct = self._count_multiplications(inputs, rows)
        return FusedFourierLayer(self.frequencies) if fused < direct else self

    def forward(self, W: Array, x: Matrix, out: Array) -> None:
        backend = get_backend(out)
        linear = apply_linear(W, x, backend.get_buffer("linear", len(W), out.shape[1], W.dtype))
        backend.xp.matmul(backend.get_constant(self._frequencies_in_cycles), linear, out=out[: len(self.frequencies)])
        backend.apply_sincos(out)

    def apply_dropout(self, out: Array, probability: float, seed: int) -> float:
        """Returns the factor that `backward` misses. A cosine drops with its sine, so `out` holds the mask."""
        for half in (out[: len(self.frequencies)], out[len(self.frequencies) :]):
            get_backend(out).apply_dropout(half.reshape(-1), probability, seed)
        return 1.0

    def backward(self, W: Array, x: Matrix, out: Array, upstream: Array, gradient: Array, below: Array | None) -> None:
        """Write the gradient for W, and for x's last rows into `below`. It overwrites `upstream`, that for `out`."""
        (backend := get_backend(out)).compute_angle_gradient(out, upstream)
        by_linear = backend.get_buffer("linear", len(W), out.shape[1], W.dtype)
        frequencies = backend.get_constant(self._frequencies_in_cycles)
        backend.xp.matmul(frequencies.T, upstream[: len(frequencies)], out=by_linear)
        _backpropagate_linear(W, x, by_linear, gradient, below)


class FusedFourierLayer(FourierLayer):
    """A Fourier layer whose `forward` and `backward` take ΞW, and its gradient, in place of W."""

    def fuse_matrix(self, W: Array, out: Array | None = None) -> Array:
        return (backend := get_backend(W)).matmul(backend.get_constant(self._frequencies_in_cycles), W, out)

    def unfuse_gradient(self, fused_gradient: Array, out: Array) -> None:
        (backend := get_backend(out)).matmul(backend.get_constant(self._transposed_frequencies), fused_gradient, out)

    def forward(self, W: Array, x: Matrix, out: Array) -> None:
        backend = get_backend(out)
        multiply = apply_linear if is_sparse_matrix(x) or x.shape[1] == 1 else backend.matmul
        multiply(W, x, out[: len(W)])
        backend.apply_sincos(out)

    def backward(self, W: Array, x: Matrix, out: Array, upstream: Array, gradient: Array, below: Array | None) -> None:
        get_backend(out).compute_angle_gradient(out, upstream)
        _backpropagate_linear(W, x, upstream[: len(W)], gradient, below)


@dataclass(frozen=True)
class ReluLayer:
    output_width: int

    @property
    def linear_width(self) -> int:
        return self.output_width

    def count_flops(self, inputs: int, rows: int) -> float:
        return 2.0 * inputs * self.output_width

    def forward(self, W: Array, x: Array, out: Array) -> None:
        get_backend(out).apply_relu(apply_linear(W, x, out).reshape(-1))

    def apply_dropout(self, out: Array, probability: float, seed: int) -> float:
        get_backend(out).apply_dropout(out.reshape(-1), probability, seed)
        return 1 / (1 - probability)

    def fuse(self, inputs: int, rows: int) -> "ReluLayer":
        return self

    def backward(self, W: Array, x: Array, out: Array, upstream: Array, gradient: Array, below: Array | None) -> None:
        get_backend(out).mask_relu_gradient(out.reshape(-1), upstream.reshape(-1))
        _backpropagate_linear(W, x, upstream, gradient, below)


def apply_linear(W: Array, x: Matrix, out: Array) -> Array:
    return csr.multiply_affine(W, x, out) if is_sparse_matrix(x) else get_backend(out).xp.matmul(W, x, out=out)


def _backpropagate_linear(W: Array, x: Matrix, upstream: Array, gradient: Array, below: Array | None) -> None:
    backend = get_backend(gradient)
    if is_sparse_matrix(x):
        csr.compute_weight_gradient(upstream, x, gradient)
    else:
        backend.matmul(upstream, x.T, gradient)
    if below is not None:
        backend.xp.matmul(W[:, -1 - len(below) : -1].T, upstream, out=below)


Layer = FourierLayer | ReluLayer


def apply_layer(layer: Layer, W: Array, x: Matrix, depth: int, row_count: int) -> Array:
    """The next activation, in this thread's buffer for `depth`."""
    out = get_backend(W).get_buffer(depth, layer.output_width + 1, row_count, W.dtype)
    layer.forward(W, x, out[:-1])
    out[-1] = 1
    return out


def apply_head(W: Array, top: Array) -> Array:
    """The scores, a column per example."""
    backend = get_backend(top)
    scores = backend.create_zeros((len(W), top.shape[1]), top.dtype)
    backend.add_scores(W, top, scores)
    return scores
