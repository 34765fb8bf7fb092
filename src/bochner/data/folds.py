"""Folds and hold-out rows, as ranges of the fold keys that the split rule assigned."""

import numpy as np

from bochner.data.blocks import Block
from bochner.types import Array

HOLDOUT_FRACTION = 0.2


def get_fold_keys(block: Block) -> Array:
    assert block.fold_key is not None
    return block.fold_key


def compute_fold_edges(levels: Array, sample: Block | None = None) -> Array:
    """The fold keys below which the fractions `levels` of the rows lie.

    Keys are uniform in [0, 1) unless they belong to a few groups, whose edges come from a `sample` of the rows.
    """
    return levels if sample is None else np.quantile(get_fold_keys(sample), np.clip(levels, 0, 1), method="higher")


def find_holdout_key(sample: Block, fraction: float = HOLDOUT_FRACTION) -> float | None:
    """The fold key from which about `fraction` of the rows are held out, or None if all rows have one key."""
    keys = get_fold_keys(sample)
    if not len(later_keys := keys[keys > keys.min()]):
        return None
    return float(max(compute_fold_edges(np.array(1 - fraction), sample), later_keys.min()))


def select_training_rows(holdout_key: float, block: Block) -> Block:
    return block[np.flatnonzero(get_fold_keys(block) < holdout_key)]


def select_holdout_rows(holdout_key: float, block: Block) -> Block:
    return block[np.flatnonzero(get_fold_keys(block) >= holdout_key)]
