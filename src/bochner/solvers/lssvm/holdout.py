"""What must be left out together with a row, for its score to be that of a new row."""

import operator
from functools import partial

import numpy as np

from bochner.data.blocks import Block
from bochner.data.copies import CopyDetector, RowSample
from bochner.data.fingerprints import compute_fingerprints
from bochner.data.folds import get_fold_keys
from bochner.preprocessing.training_data import TrainingData, get_sample_weight
from bochner.solvers.lssvm.result import infer_repeat_counts
from bochner.types import Array


def compute_leverage_factors(block: Block, examples: TrainingData | None = None) -> Array:
    """Return, for each row, the weight that leave-one-out removes divided by the row's own weight.

    A row leaves with all its copies: those in `examples` if `block` is a sample of them, or else those in `block`.
    An integer weight counts repeats, of which only one leaves if they are chance repeats.
    """
    weights = get_sample_weight(block)
    counts, factors = infer_repeat_counts(weights), np.ones(len(block))
    if counts.max() > 1:
        records = compute_fingerprints(block)
        records["count"] = counts
        factors = np.where(
            CopyDetector(RowSample.from_fingerprints(records, 0)).find_chance_repeats(records), 1 / counts, 1
        )
    is_sample = examples is not None and examples.rows.split_strategy == "copies" and len(block) < len(examples)
    if not is_sample and (block.fold_key is None or len(np.unique(block.fold_key)) == len(block)):
        return factors
    copy_ids, index = np.unique(_compute_copy_ids(block), return_inverse=True)
    step = partial(_sum_copy_weights, copy_ids, np.unique(get_fold_keys(block)))
    totals = examples.encode_rows(np.float64).map_reduce(step, operator.add) if examples and is_sample else step(block)
    return np.where(totals[index] == weights, factors, totals[index] / weights)


def find_distinct_rows(block: Block) -> tuple[Array, Array]:
    """Return the ascending indices of the first of each set of copies, and each row's index among those."""
    _, firsts, index = np.unique(_compute_copy_ids(block), return_index=True, return_inverse=True)
    return np.unique(firsts[index], return_inverse=True)


def _compute_copy_ids(block: Block) -> Array:
    """Copies have equal values and fold keys; chance repeats have equal values only."""
    return compute_fingerprints(block)["hash"] + get_fold_keys(block).astype(np.float64).view(np.uint64)


def _sum_copy_weights(copy_ids: Array, fold_keys: Array, block: Block) -> Array:
    block = block[np.flatnonzero(np.isin(get_fold_keys(block), fold_keys))]
    own_ids = _compute_copy_ids(block)
    index = np.searchsorted(copy_ids, own_ids).clip(max=len(copy_ids) - 1)
    return np.bincount(index, get_sample_weight(block) * (copy_ids[index] == own_ids), len(copy_ids))
