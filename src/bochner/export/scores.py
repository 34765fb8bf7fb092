"""Feature maps, networks and ensembles as graph nodes, from encoded rows to scores."""

import operator
from functools import reduce
from math import pi, tau

import numpy as np

from bochner.errors import BochnerError
from bochner.export.graph import Tensor, concatenate_columns
from bochner.features.fourier import FourierMap
from bochner.features.hankel import HankelFourierMap
from bochner.features.maps import FeatureLinearModel
from bochner.features.nystroem import EmpiricalKernelMap
from bochner.nets.ensemble import Ensemble
from bochner.nets.layers import FourierLayer
from bochner.nets.network import NeuralNetwork
from bochner.nets.sparse_embeddings import SparseEmbeddings
from bochner.serialization.file_format import COLUMN_WAVE_AMPLITUDE, FOURIER_PANEL_SIZE
from bochner.types import Array, to_dense

ScoreModel = FeatureLinearModel | NeuralNetwork | Ensemble


def _compute_cos_and_sin(angles: Tensor) -> Tensor:
    """ONNX Runtime has no Cos for double."""
    return concatenate_columns([angles + pi / 2, angles]).apply("Sin")


def _apply_affine(x: Tensor, matrix: Array) -> Tensor:
    return x @ matrix[:, :-1].T + matrix[:, -1]


def _compute_kernel_values(X: Tensor, features: EmpiricalKernelMap) -> Tensor:
    kernel, Z = features.kernel, to_dense(features.prototypes).astype(np.float64)
    if callable(kernel.name) or kernel.name == "precomputed":
        raise BochnerError("A model with a precomputed kernel or a kernel function cannot be exported.")
    gamma = np.broadcast_to(kernel.gamma, Z.shape[1])
    if kernel.uses_l1_distance:
        distances = ((X * gamma).reshape_rows(1, Z.shape[1]) - Z * gamma).apply("Abs").sum_last_axis() * -1
        return distances.apply("Exp") if kernel.name == "laplacian" else (distances + 1).apply("Max", 0)
    if kernel.name == "linear":
        return X @ Z.T
    products = X @ (Z * gamma).T
    if kernel.name in ("poly", "sigmoid"):
        products += kernel.coef0
        return products.apply("Pow", kernel.degree) if kernel.name == "poly" else products.apply("Tanh")
    squares = ((X * X) @ gamma[:, None] + Z**2 @ gamma - products * 2).apply("Max", 0)
    if kernel.name == "rbf":
        return (squares * -1).apply("Exp")
    r = (squares * (4 * kernel.nu)).apply("Sqrt")
    return (r * -1).apply("Exp") * (r * (kernel.nu > 1) + r * r * ((kernel.nu > 2) / 3) + 1)


def _compute_expansion_scores(X: Tensor, model: FeatureLinearModel) -> Tensor:
    X, features, weights = X.cast(np.float64), model.features, model.weights
    features = features.build_dense_map() if isinstance(features, HankelFourierMap) else features
    if isinstance(features, FourierMap):
        count = len(features.frequencies_in_cycles)
        panel_starts = np.arange(count) // FOURIER_PANEL_SIZE * FOURIER_PANEL_SIZE
        cosines = np.arange(count) + panel_starts
        sines = cosines + np.minimum(FOURIER_PANEL_SIZE, count - panel_starts)
        basis = _compute_cos_and_sin(X @ (tau * features.frequencies_in_cycles.T.astype(np.float64)))
        return basis @ (weights[np.append(cosines, sines)] / count**0.5) + model.bias
    assert isinstance(features, EmpiricalKernelMap)
    return _compute_kernel_values(X, features) @ weights + model.bias


def _expand_inputs(X: Tensor, column_count: int, network: NeuralNetwork) -> Tensor:
    layer = network.input_layer
    if isinstance(layer.embeddings, SparseEmbeddings):
        return X @ layer.embeddings.compute_tables(network.parameters)[0]
    parts = [dense := X.take_columns(np.arange(layer.input_count))]
    if layer.compressed_columns:
        is_compressed = np.isin(np.arange(layer.input_count), layer.compressed_columns)
        parts = [dense := dense / (dense * dense * is_compressed + 1).apply("Sqrt").apply("Sqrt")]
    if len(layer.periodic_columns) and len(turns := layer.frequencies_in_cycles):
        count = len(layer.periodic_columns)
        angles = dense.take_columns(np.repeat(layer.periodic_columns, 2 * len(turns))) * np.tile(
            np.repeat(tau * turns, 2), count
        )
        parts.append((angles + np.tile([pi / 2, 0], count * len(turns))).apply("Sin") * COLUMN_WAVE_AMPLITUDE)
    if embeddings := layer.embeddings:
        first, knot_count = column_count - embeddings.input_count, len(embeddings.knot_counts)
        (values, vectors), (knot_starts, code_starts) = (
            embeddings.compute_tables(network.parameters),
            embeddings.table_starts,
        )
        if knot_count:
            positions = X.take_columns(first + np.arange(knot_count))
            rows = (lower := positions.apply("Floor")).cast(np.int64) + knot_starts
            slopes = rows.look_up(np.diff(values, axis=0, append=values[-1:]))
            interpolated = rows.look_up(values) + slopes * (positions - lower).reshape_rows(knot_count, 1)
            parts.append(interpolated.reshape_rows(knot_count * embeddings.numeric_width))
        if code_count := len(embeddings.code_counts):
            rows = X.take_columns(np.arange(first + knot_count, column_count)).cast(np.int64) + code_starts
            parts.append(rows.look_up(vectors).reshape_rows(code_count * embeddings.category_width))
    return concatenate_columns(parts)


def _compute_network_scores(X: Tensor, column_count: int, network: NeuralNetwork) -> Tensor:
    x, matrices = _expand_inputs(X.cast(network.parameters.dtype), column_count, network), network.get_matrices()
    for block, matrix in zip(network.blocks, matrices, strict=False):
        if isinstance(block, FourierLayer):
            x = _compute_cos_and_sin(_apply_affine(x, block.frequencies.astype(np.float64) @ matrix))
        else:
            x = _apply_affine(x, matrix).apply("Max", 0)
    return _apply_affine(x, matrices[-1]).cast(np.float64)


def add_scores(X: Tensor, column_count: int, model: ScoreModel) -> Tensor:
    """The scores, as double, of encoded rows with `column_count` columns."""
    if isinstance(model, FeatureLinearModel):
        return _compute_expansion_scores(X, model)
    if isinstance(model, NeuralNetwork):
        return _compute_network_scores(X, column_count, model)
    return reduce(operator.add, (add_scores(X, column_count, own.network) * own.weight for own in model.members))
