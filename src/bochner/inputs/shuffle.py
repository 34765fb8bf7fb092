"""Putting rows of unknown order into random order, as minibatch training needs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from bochner.data.blocks import Block
from bochner.data.collection import BlockCollection
from bochner.data.folds import get_fold_keys
from bochner.data.schema import build_default_names
from bochner.inputs.scratch import create_shared_temporary_directory
from bochner.readers.source import InMemoryPartition, RawBatch, Source, build_row_locator
from bochner.types import to_dense

MAX_IN_MEMORY_BYTES = 256 << 20


@contextmanager
def shuffle_rows(rows: BlockCollection, seed: int) -> Iterator[BlockCollection]:
    """Large lazy inputs go through a store in Dask's `temporary-directory`, which the workers must see."""
    if rows.storage_kind == "store":
        yield rows
    elif rows.storage_kind == "memory" or 8 * len(rows) * len(rows.schema.features) <= MAX_IN_MEMORY_BYTES:
        block = rows.collect()
        yield BlockCollection.from_block(
            block[np.random.default_rng(seed).permutation(len(block))], rows.schema, rows.split_strategy
        )
    else:
        with create_shared_temporary_directory() as directory:
            yield _shuffle_through_store(rows, f"{directory}/rows.zarr", seed)


def _shuffle_through_store(rows: BlockCollection, path: str, seed: int) -> BlockCollection:
    """Everything travels as plain numbers, so that the rows come back with the schema and fold keys they had."""
    from bochner.ingestion.pipeline import ingest

    def iter_batches() -> Iterator[RawBatch]:
        for part in rows.partitions:
            block, names = replace(rows, partitions=(part,)).collect(), build_default_names(len(rows.schema.features))
            assert block.y is not None
            table = {f"y{j}": column for j, column in enumerate(block.y.reshape(len(block), -1).T)}
            table["fold_key"] = get_fold_keys(block).astype(np.float64)
            table |= {} if block.weight is None else {"weight": block.weight}
            yield RawBatch(pa.table(table), build_row_locator("X", 0), to_dense(block.X), names)

    first = next(iter_batches())
    columns = first.table.column_names
    source = Source(
        "X",
        [*first.matrix_names, *columns],
        lambda: (InMemoryPartition(piece, len(piece) / len(rows)) for piece in iter_batches()),
        targets=[name for name in columns if name != "weight"],
    )
    weight = "weight" if "weight" in columns else None
    stored = ingest(source, path, task="regression", weight=weight, test_fraction=0, seed=seed).train.rows
    restore = partial(_restore_targets, bool(rows.schema.classes))
    return replace(
        stored.map_blocks(restore), schema=rows.schema, split_strategy=rows.split_strategy, cached_statistics=None
    )


def _restore_targets(classes: bool, block: Block) -> Block:
    assert block.y is not None
    y = block.y[:, 0].astype(np.int32) if classes else block.y[:, :-1]
    return replace(block, y=y, fold_key=block.y[:, -1])
