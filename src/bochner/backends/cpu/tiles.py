"""Elementwise passes over tiles of features and Gram matrices."""

from bochner.backends.cpu.compiling import compile_jit
from bochner.types import Array


@compile_jit
def transpose(tile: Array, out: Array) -> None:
    """In squares that stay in cache, which NumPy does not do."""
    for first in range(0, len(tile), 16):
        strip = tile[first : first + 16]
        for i in range(len(out)):
            target = out[i, first : first + 16]
            for j in range(len(strip)):
                target[j] = strip[j, i]


@compile_jit
def center_and_scale_tile(tile: Array, shift: Array, root_weights: Array) -> None:
    for j in range(len(tile)):
        offset = shift[j] if j < len(shift) else tile.dtype.type(0)
        for i in range(tile.shape[1]):
            tile[j, i] = (tile[j, i] - offset) * root_weights[i]


@compile_jit
def flush_partial_sums(recent: Array, sums: Array) -> None:
    for j in range(len(sums)):
        source, target = recent[j, j:], sums[j, j:]
        for k in range(len(source)):
            target[k] += source[k]
            source[k] = 0
