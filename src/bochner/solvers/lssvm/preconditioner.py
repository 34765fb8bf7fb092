"""Sampling rows for a preconditioner, the more surely the further out they lie.

A row far from the others has features that few share. A uniform sample misses those directions, and CG then
spends a pass on each few of them: on skewed data it needs over twenty passes where this sample needs four.
"""

from dataclasses import dataclass, replace

import numpy as np

from bochner.data.blocks import Block
from bochner.data.hashing import hash_to_uniform
from bochner.preprocessing.training_data import get_sample_weight
from bochner.types import Array

_TAIL_EXPONENT = 0.75  # a row's chance is proportional to (share of rows further out) ** -_POWER


def _compute_scaled_squared_norms(block: Block, scales: Array) -> Array:
    X = block.X
    return np.square(X) @ scales.astype(X.dtype) if isinstance(X, np.ndarray) else X.power(2) @ scales


@dataclass(frozen=True)
class ImportanceSampler:
    """An edit that keeps some rows and weighs each by one over its chance, so that sums stay unbiased."""

    column_scales: Array
    bin_edges: Array  # of remoteness, ever finer towards the tail
    inclusion_probabilities: Array  # for a row of average weight below each step, and beyond the last
    mean_weight: float
    seed: int

    @classmethod
    def from_pilot_sample(cls, pilot: Block, scales: Array, fraction: float, seed: int) -> "ImportanceSampler":
        beyond = np.geomspace(1, 1 / len(pilot), 16)  # the share of rows further out than each step
        shares = -np.diff(beyond, append=0)
        chances = (beyond - shares / 2) ** -_TAIL_EXPONENT
        for _ in range(20):  # scale them to the fraction wanted, allowing for those that reach certainty
            chances *= fraction / (shares @ np.minimum(chances, 1))
        steps = np.quantile(_compute_scaled_squared_norms(pilot, scales), 1 - beyond[1:])
        return cls(scales, steps, chances, float(get_sample_weight(pilot).mean()), seed)

    def __call__(self, block: Block) -> Block:
        assert block.row is not None
        draws, v = hash_to_uniform(block.row, (self.seed, 7)), get_sample_weight(block)
        chance = self.inclusion_probabilities[
            np.searchsorted(self.bin_edges, _compute_scaled_squared_norms(block, self.column_scales))
        ]
        chance = np.minimum(chance * (v / self.mean_weight), 1)
        kept = np.flatnonzero(draws < chance)
        return replace(block[kept], weight=v[kept] / chance[kept])
