"""The forward and the backward pass of a stack of fused Fourier layers, each as one call that releases the GIL once.

Layer by layer, a pass releases it a dozen times, and with many threads the wait for it outlasts the arithmetic.
"""

from typing import NamedTuple

import numpy as np

from bochner.backends.cpu.activations import fill_inputs
from bochner.backends.cpu.compiling import REASSOCIATION_FLAGS, compile_jit
from bochner.backends.cpu.embeddings import add_row_gradients, apply_dropout, interpolate_rows
from bochner.backends.cpu.skinny_matmul import add_correlations, add_scores, multiply_contiguous
from bochner.backends.cpu.trig import TrigCoefficients, compute_angle_gradient, expand_pairs
from bochner.types import Array


class FourierStack(NamedTuple):
    """The layers share flat arrays, so that one compilation serves every depth."""

    weights: Array  # each layer's ΞW, flattened
    weight_edges: Array  # in `weights` and in a gradient
    unit_edges: Array  # in the rows of the activations: the inputs, then each layer's, each ending in a row of ones
    head: Array
    knot_table: Array
    knot_starts: Array
    code_table: Array
    code_starts: Array


@compile_jit
def _get_matrix(stack: FourierStack, flat: Array, depth: int) -> Array:
    column_count = stack.unit_edges[depth + 1] - stack.unit_edges[depth]
    return flat[stack.weight_edges[depth] : stack.weight_edges[depth + 1]].reshape(-1, column_count)


@compile_jit
def _count_embedding_units(stack: FourierStack) -> tuple[int, int]:
    return len(stack.knot_starts) * stack.knot_table.shape[1], len(stack.code_starts) * stack.code_table.shape[1]


@compile_jit
def run_forward_pass(
    stack: FourierStack,
    X: Array,
    expansion: tuple[int, Array, Array, Array],
    positions: Array,
    dropout: float,
    seeds: Array,
    series: TrigCoefficients,
    activations: Array,
) -> Array:
    """Fill `activations`, and return the scores. `expansion` holds the arguments of `expand_inputs` after X."""
    edges, knot_count = stack.unit_edges, len(stack.knot_starts)
    x = activations[: edges[1]]
    fill_inputs(X, expansion[0], expansion[1], expansion[2], expansion[3], x, series)
    knot_units, code_units = _count_embedding_units(stack)
    interpolate_rows(stack.knot_table, stack.knot_starts, positions[:knot_count], x[-1 - code_units - knot_units :])
    interpolate_rows(stack.code_table, stack.code_starts, positions[knot_count:], x[-1 - code_units :])
    for depth in range(len(edges) - 2):
        W, out = _get_matrix(stack, stack.weights, depth), activations[edges[depth + 1] : edges[depth + 2]]
        multiply_contiguous(W, x, out[: len(W)])
        expand_pairs(out[:-1], series)
        if dropout:
            for start in (0, len(W)):
                apply_dropout(out[start : start + len(W)].reshape(-1), dropout, seeds[depth])
        out[-1] = 1
        x = out
    scores = np.zeros((len(stack.head), len(X)), x.dtype)
    add_scores(stack.head, x, scores)
    return scores


@compile_jit(fastmath=REASSOCIATION_FLAGS)
def run_backward_pass(
    stack: FourierStack,
    activations: Array,
    by_score: Array,
    positions: Array,
    frozen_count: int,
    buffer: Array,
    gradient: Array,
) -> tuple[Array, Array]:
    """Fill the flat `gradient` of the layers and the head. Return those for the knot table and the categories' vectors.

    `buffer` has twice the rows of the widest activation.
    """
    edges, (knot_units, code_units) = stack.unit_edges, _count_embedding_units(stack)
    unit_count = knot_units + code_units
    upstream, spare = buffer[: len(buffer) // 2], buffer[len(buffer) // 2 :]
    head_gradient = gradient[stack.weight_edges[-1] :].reshape(stack.head.shape)
    head_gradient[:] = 0
    add_correlations(by_score, activations[edges[-2] :], head_gradient)
    np.dot(stack.head.T, by_score, upstream[: stack.head.shape[1]])
    for depth in range(len(edges) - 3, frozen_count - 1, -1):
        W, x = _get_matrix(stack, stack.weights, depth), activations[edges[depth] : edges[depth + 1]]
        compute_angle_gradient(activations[edges[depth + 1] : edges[depth + 2] - 1], upstream[: 2 * len(W)])
        multiply_contiguous(upstream[: len(W)], x.T, _get_matrix(stack, gradient, depth))
        if depth > frozen_count:
            np.dot(W.T, upstream[: len(W)], spare[: len(x)])
        elif depth == 0 and unit_count:
            np.dot(W[:, -1 - unit_count : -1].copy().T, upstream[: len(W)], spare[:unit_count])
        upstream, spare = spare, upstream
    by_knot = np.zeros(stack.knot_table.shape, gradient.dtype)
    if not frozen_count:
        add_row_gradients(upstream, stack.knot_starts, positions[: len(stack.knot_starts)], by_knot)
    return by_knot, upstream[knot_units:unit_count].copy()
