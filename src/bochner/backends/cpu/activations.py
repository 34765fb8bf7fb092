"""The elementwise steps of a network: input expansion, activations and the softmax loss."""

import numpy as np

from bochner.backends.cpu.compiling import compile_jit
from bochner.backends.cpu.trig import TRIG_COEFFICIENTS, TrigCoefficients, expand_pairs
from bochner.serialization.file_format import COLUMN_WAVE_AMPLITUDE
from bochner.types import Array


def expand_inputs(
    X: Array, count: int, periodic_columns: Array, frequencies: Array, compressed_columns: Array, out: Array
) -> None:
    fill_inputs(X, count, periodic_columns, frequencies, compressed_columns, out, TRIG_COEFFICIENTS[out.dtype])


def apply_sincos(pairs: Array) -> None:
    expand_pairs(pairs, TRIG_COEFFICIENTS[pairs.dtype])


@compile_jit
def fill_inputs(
    X: Array, count: int, columns: Array, turns: Array, compressed: Array, out: Array, series: TrigCoefficients
) -> None:
    rows = len(X)
    for first in range(0, rows, 64):  # a strip of X stays in cache while it is transposed
        strip = X[first : first + 64]
        for j in range(count):
            target = out[j, first : first + 64]
            for i in range(len(strip)):
                target[i] = strip[i, j]
    for j in compressed:
        for i in range(rows):
            out[j, i] /= np.sqrt(np.hypot(1.0, out[j, i]))
    offset = count
    for j in columns:
        for k in range(len(turns)):
            turn, amplitude = out.dtype.type(turns[k]), out.dtype.type(COLUMN_WAVE_AMPLITUDE)
            source, pair = out[j], out[offset : offset + 2].reshape(-1)
            for i in range(rows):
                pair[i] = source[i] * turn
            expand_pairs(pair, series)
            for i in range(2 * rows):
                pair[i] *= amplitude
            offset += 2
    out[-1] = 1


@compile_jit
def apply_relu(out: Array) -> None:
    for i in range(len(out)):
        out[i] = 0 if out[i] < 0 else out[i]


@compile_jit
def mask_relu_gradient(out: Array, upstream: Array) -> None:
    for i in range(len(out)):
        upstream[i] = upstream[i] if out[i] > 0 else 0


@compile_jit
def compute_cross_entropy(scores: Array, y: Array, weight: Array) -> tuple[float, float]:
    """The paper's eq. 14."""
    classes, rows = scores.shape
    top, total = scores[0].copy(), np.zeros(rows, scores.dtype)
    for q in range(1, classes):
        for i in range(rows):
            top[i] = max(top[i], scores[q, i])
    loss = correct = 0.0
    for i in range(rows):
        loss += abs(weight[i]) * (top[i] - scores[y[i], i])
        correct += abs(weight[i]) * (top[i] == scores[y[i], i])
    negligible = scores.dtype.type(-40)  # smaller probabilities would breed slow subnormal numbers
    for q in range(classes):
        for i in range(rows):
            scores[q, i] = np.exp(max(scores[q, i] - top[i], negligible))
            total[i] += scores[q, i]
    for i in range(rows):
        loss += abs(weight[i]) * np.log(total[i])
        total[i] = weight[i] / total[i]
    for q in range(classes):
        for i in range(rows):
            scores[q, i] *= total[i]
    for i in range(rows):
        scores[y[i], i] -= weight[i]
    return loss, correct
