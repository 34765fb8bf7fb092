"""The rows that `--validation` names."""

from dataclasses import replace

import numpy as np

from bochner.commands.sources import map_file_batches
from bochner.data.blocks import Block
from bochner.data.collection import BlockCollection
from bochner.data.folds import get_fold_keys
from bochner.data.hashing import hash_to_uniform
from bochner.data.options import ReadOptions
from bochner.errors import BochnerError
from bochner.files import locate
from bochner.preprocessing.training_data import count_validation_rows
from bochner.store.dataset import Dataset, open_dataset
from bochner.store.manifest import is_store


def open_validation_rows(sources: list[str], training: Dataset) -> tuple[BlockCollection, list[str]]:
    """All rows of another store, or a bounded random sample of the rows of files; and the readers' notes."""
    if len(sources) == 1 and is_store(*locate(sources[0])):
        if (dataset := open_dataset(sources[0])).manifest.segments[0].name == training.manifest.segments[0].name:
            raise BochnerError(
                f"{sources[0]} is the training store, so it cannot validate. Give another store, or files."
            )
        return dataset.all.rows, []
    schema, notes = replace(training.schema, group=None, ids=()), list[str]()
    limit = count_validation_rows(training.train.rows.measure_sparsity().row_cell_count)
    kept, row_count = list[Block](), 0
    for block in map_file_batches(sources, schema, ReadOptions(), lambda block, _: block, notes, targets=True):
        rows = row_count + np.arange(len(block))
        block = Block.concatenate([*kept, Block(block.X, block.y, block.weight, hash_to_uniform(rows, (0, 0)), rows)])
        kept, row_count = [block[np.sort(np.argsort(get_fold_keys(block))[:limit])]], row_count + len(rows)
    return BlockCollection.from_block(kept[0], schema), notes
