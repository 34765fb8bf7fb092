"""Selects the combinations of columns whose target statistics explain what the columns alone leave unexplained."""

from itertools import combinations
from math import prod

import numpy as np

from bochner.backends.cpu.compiling import compile_jit
from bochner.preprocessing.target_statistics import ColumnGroups
from bochner.types import Array

Group = tuple[int, ...]
MAX_COMBINATIONS, _MAX_GROUP_SIZE = 16, 4
_MAX_CANDIDATE_COLUMNS, _RESCORED_COUNT = 30, 24
_MAX_PAIRED_WIDE_COLUMNS = 9
_MIN_Z_SCORE, _MIN_SINGLE_Z_SCORE = 4.0, 8.0
_MIN_VALUES = 64  # a model learns a combination with fewer values by itself
_MAX_VALUES = 1 << 18  # that the training rows may hold, to bound the memory
_HASH_TABLE_BITS = 17


@compile_jit
def _predict_across_halves(hashes: Array, halves: Array, weights: Array, residuals: Array) -> Array:
    """For each row, the shrunken mean residual of the rows in the other half that have its hash."""
    slots = (hashes >> np.uint64(64 - _HASH_TABLE_BITS)).astype(np.int64) * 2 + halves
    sums, out = np.zeros((2 << _HASH_TABLE_BITS, 1 + residuals.shape[1]), np.float32), np.empty_like(residuals)
    for i, slot in enumerate(slots):
        sums[slot, 0] += weights[i]
        for q in range(residuals.shape[1]):
            sums[slot, 1 + q] += weights[i] * residuals[i, q]
    for i, slot in enumerate(slots):
        for q in range(residuals.shape[1]):
            out[i, q] = sums[slot ^ 1, 1 + q] / (sums[slot ^ 1, 0] + 2)
    return out


def select_groups(
    dense: Array,
    codes: Array,
    folds: Array,
    targets: Array,
    weights: Array,
    wide_columns: list[int],
    row_count: int,
    *,
    adds_single_columns: bool,
) -> list[Group]:
    """Each of `wide_columns` and each pair of them, and other combinations by greedy selection on a sample.

    `adds_single_columns` is for a model without embeddings, which cannot learn each value of a numeric column itself.
    """
    if not codes.shape[1]:
        return []
    multipliers = ColumnGroups.from_columns([tuple(range(codes.shape[1]))], codes.shape[1]).multipliers
    hashes, sizes = np.ascontiguousarray(codes.T).view(np.uint64) * multipliers, (codes.max(axis=0) + 1).tolist()
    halves = folds % 2

    def predict(group: Group, values: Array) -> Array:
        return _predict_across_halves(hashes[list(group)].sum(axis=0), halves, weights, values)

    def regress_out(columns: Array, values: Array) -> Array:
        columns = np.column_stack([columns, np.ones(len(columns))])
        weighted = columns.T * weights
        return values - columns @ np.linalg.solve(weighted @ columns + np.eye(len(weighted)), weighted @ values)

    def compute_z_score(group: Group) -> float:
        products = (predict(group, residuals) * residuals).sum(axis=1) * weights
        return float(products.sum() / np.sqrt(2 * products @ products + 1e-12))  # each pair of rows counts twice

    def is_admissible(group: Group) -> bool:
        value_count = prod(sizes[k] for k in group)
        return value_count >= _MIN_VALUES and min(row_count, value_count) <= _MAX_VALUES and group not in selected

    columns = sorted(sorted(range(len(sizes)), key=lambda k: -sizes[k])[:_MAX_CANDIDATE_COLUMNS])
    selected: list[Group] = [(k,) for k in wide_columns]
    widest = sorted(wide_columns, key=lambda k: -sizes[k])[:_MAX_PAIRED_WIDE_COLUMNS]
    wide_pairs: list[Group] = list(filter(is_admissible, combinations(sorted(widest), 2)))
    residuals = regress_out(dense, targets)
    if adds_single_columns:
        selected += [(k,) for k in columns if is_admissible((k,)) and compute_z_score((k,)) > _MIN_SINGLE_Z_SCORE]
    residuals = regress_out(np.column_stack([dense, *(predict((k,), residuals) for k in columns)]), targets)
    scores: dict[Group, float] = {
        group: compute_z_score(group) for group in filter(is_admissible, combinations(columns, 2))
    }
    while scores and len(selected) < len(wide_columns) + MAX_COMBINATIONS:
        if scores[best := max(scores, key=scores.__getitem__)] < _MIN_Z_SCORE:
            break
        selected.append(best)
        residuals = regress_out(predict(best, residuals), residuals)
        extensions = [tuple(sorted({*best, k})) for k in columns if len(best) < _MAX_GROUP_SIZE]
        leaders = sorted(scores, key=scores.__getitem__, reverse=True)[:_RESCORED_COUNT]
        scores = {group: compute_z_score(group) for group in filter(is_admissible, dict.fromkeys(leaders + extensions))}
    return selected + [pair for pair in wide_pairs if pair not in selected]
