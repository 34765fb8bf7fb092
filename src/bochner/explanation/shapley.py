"""Interventional Shapley values, from a few fixed permutations.

Each of eight reference rows is turned into the explained row one column at a time, in a random order and in its
reverse. The references are stratified in every column, and the result is centered on the whole background. So it is
exact for an additive function, always sums to the output, and does not depend on the other explained rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import lcm
from typing import Self

import numpy as np

from bochner.explanation.background import stratify_columns
from bochner.types import Array

REFERENCE_COUNT = 8
_MAX_MIXED_CELLS, _MAX_MIXED_ROWS = 1 << 21, 1 << 14
RowFunction = Callable[[Array], Array]  # from raw rows to a column for each output


def _walk_permutation(function: RowFunction, X: Array, outputs: Array, reference: Array, ranks: Array) -> Array:
    """The mean marginal contributions along one order and its reverse, shaped (columns, rows, outputs)."""
    column_count = X.shape[1]
    is_replaced = ranks < np.arange(1, column_count)[:, None]
    mixed = np.where(np.vstack([is_replaced, ~is_replaced])[:, None], X, reference).reshape(-1, column_count)
    values = function(np.vstack([reference, mixed]))
    forward, backward = values[1:].reshape(2, column_count - 1, *outputs.shape)
    total = (outputs - values[0])[None]
    return (np.diff(np.concatenate([-total, forward - backward, total]), axis=0) / 2)[ranks]


@dataclass(frozen=True)
class ShapleyExplainer:
    function: RowFunction
    references: Array
    ranks: Array  # for each reference, the step at which each column is replaced
    offsets: Array  # (columns, 1, outputs)
    baseline: Array  # the mean output on the background

    @classmethod
    def from_background(cls, function: RowFunction, background: Array) -> Self:
        references = stratify_columns(background, background[np.arange(REFERENCE_COUNT) % len(background)])
        ranks = np.argsort(np.random.default_rng(0).random(references.shape), axis=1)
        outputs = function(background)
        uncentered = cls(function, references, ranks, np.zeros(()), outputs.mean(axis=0))
        pairs = (np.arange(lcm(len(background), REFERENCE_COUNT)) % len(background)).reshape(-1, REFERENCE_COUNT)
        means = [
            uncentered._walk_in_tiles(background[own], outputs[own], k).mean(axis=1, keepdims=True)
            for k, own in enumerate(pairs.T)
        ]
        return cls(function, references, ranks, np.mean(means, axis=0), uncentered.baseline)

    def _walk_in_tiles(self, X: Array, outputs: Array, index: int) -> Array:
        step = max(1, min(_MAX_MIXED_ROWS, _MAX_MIXED_CELLS // X.shape[1]) // (2 * X.shape[1]))
        tiles = (slice(start, start + step) for start in range(0, len(X), step))
        arguments = self.references[index], self.ranks[index]
        return np.concatenate([_walk_permutation(self.function, X[t], outputs[t], *arguments) for t in tiles], axis=1)

    def explain(self, X: Array, output_index: int | None) -> Array:
        """A column for each input and one for the baseline. None for `output_index` explains each row's highest."""
        result, step = np.empty((len(X), X.shape[1] + 1)), max(1, _MAX_MIXED_CELLS // self.offsets.size)
        for start in range(0, len(X), step):
            outputs = self.function(rows := X[start : start + step])
            indices = outputs.argmax(axis=1) if output_index is None else np.full(len(rows), output_index)
            total = sum(self._walk_in_tiles(rows, outputs, k) for k in range(REFERENCE_COUNT))
            attributions = (total / REFERENCE_COUNT - self.offsets)[:, np.arange(len(rows)), indices]
            result[start : start + step] = np.column_stack([attributions.T, self.baseline[indices]])
        return result
