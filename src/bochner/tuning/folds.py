"""Validating parameters by fitting the real model to the training rows less one fold."""

from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any

import numpy as np
from sklearn.base import clone

from bochner.data.blocks import Block
from bochner.data.collection import BlockCollection, Partition
from bochner.data.folds import compute_fold_edges, get_fold_keys
from bochner.models.supervised import SupervisedEstimator
from bochner.tuning.trials import Params

FOLD_COUNT = 5
_MAX_VALIDATION_ROWS = 200_000
FoldRange = tuple[float, float]


def compute_fold_ranges(rows: BlockCollection, count: int) -> list[FoldRange]:
    """The ranges of keys in the last `count` folds. In rows split by order, only the very last lies in the future."""
    share = min(1 / FOLD_COUNT, _MAX_VALIDATION_ROWS / len(rows))
    edges = 1 - share * np.arange((1 if rows.split_strategy == "order" else count) + 1)
    if rows.split_strategy == "group":  # hashed groups are not spread evenly when they are few
        edges[1:] = compute_fold_edges(edges[1:], rows.sample(10_000, 0))
    return [(low, high) for high, low in zip(edges.tolist(), edges[1:].tolist(), strict=False) if low < high]


def _is_in_fold(span: FoldRange, block: Block) -> Any:
    return (get_fold_keys(block) >= span[0]) & (get_fold_keys(block) < (span[1] if span[1] < 1 else np.inf))


def select_fold_rows(span: FoldRange, block: Block) -> Block:
    return block[np.flatnonzero(_is_in_fold(span, block))]


def drop_fold_rows(span: FoldRange, block: Block) -> Block:
    """Rescale the remaining fold keys to [0, 1), since the model selects its own validation rows by them."""
    block, (low, high) = block[np.flatnonzero(~_is_in_fold(span, block))], span
    fold_keys = get_fold_keys(block)
    return replace(
        block, fold_key=np.where(fold_keys < low, fold_keys, fold_keys - (high - low)) / max(1 - (high - low), 1e-9)
    )


def _count_fold_rows(span: FoldRange, part: Partition) -> int:
    return int(_is_in_fold(span, part.load()).sum())


def split_fold(rows: BlockCollection, span: FoldRange) -> tuple[BlockCollection, BlockCollection]:
    """The rows that train and those that validate."""
    if rows.storage_kind == "memory":
        block = rows.collect()
        sides = (replace(side(span, block), row=None) for side in (drop_fold_rows, select_fold_rows))
        training, validation = (BlockCollection.from_block(side, rows.schema, rows.split_strategy) for side in sides)
        return training, validation
    held = [part.row_count * (span[1] - span[0]) for part in rows.partitions]
    if rows.storage_kind == "store":  # a network distributes a store's rows by their exact counts
        held = list(rows.select_executor(0).map(partial(_count_fold_rows, span), rows.partitions))

    def select_rows(edit: Any, counts: list[float]) -> BlockCollection:
        parts = zip(rows.map_blocks(partial(edit, span)).partitions, counts, strict=True)
        return replace(rows, partitions=tuple(replace(part, row_count=ceil(count)) for part, count in parts if count))

    return select_rows(
        drop_fold_rows, [part.row_count - count for part, count in zip(rows.partitions, held, strict=True)]
    ), select_rows(select_fold_rows, held)


def validate_on_folds(
    model: SupervisedEstimator, params: Params, folds: list[tuple[BlockCollection, BlockCollection]]
) -> dict[str, Any]:
    """The mean `loss` and `score` over pairs of training and validation rows."""
    measures = []
    for training, validation in folds:
        fitted = clone(model).set_params(**params).fit(training)
        if model.scoring:
            measures.append((-(score := fitted.compute_scoring(model.scoring, validation)), score, len(validation)))
        else:
            accumulator = fitted.accumulate_metrics(validation)
            measures.append((accumulator.loss, accumulator.score, accumulator.row_count))
    losses, scores, row_counts = np.transpose(measures)
    return {
        "loss": float(np.average(losses, weights=row_counts)),
        "score": float(np.average(scores, weights=row_counts)),
    }
