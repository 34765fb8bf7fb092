"""A block: some rows in memory, with all that travels beside their features."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from math import ceil, log2
from typing import Any

import numpy as np

from bochner.data.schema import Schema
from bochner.stats.columns import TILE_CELLS, ColumnStats
from bochner.types import Array, Matrix, is_sparse_matrix

BLOCK_CELLS = 1 << 23
MIN_WIDE_COLUMNS = 8192
CELLS_PER_ENTRY = 8  # a sparse entry takes about as long as this many dense cells
_MAX_WIDE_DENSITY = 0.01  # half of the density at which an encoder makes a block dense


@dataclass(frozen=True)
class Block:
    X: Matrix
    y: Array | None = None  # class codes (rows,) or values (rows, targets)
    weight: Array | None = None
    fold_key: Array | None = None  # in [0, 1): ranges of it are folds and validation rows
    row: Array | None = None  # the index in the source
    ids: Array | None = None  # (rows, id columns), UTF-8 bytes

    def __len__(self) -> int:
        return int(self.X.shape[0])

    @property
    def nbytes(self) -> int:
        features = [self.X] if isinstance(self.X, np.ndarray) else [self.X.data, self.X.indices, self.X.indptr]
        others = (part for part in vars(self).values() if part is not None and part is not self.X)
        return sum(part.nbytes for part in (*features, *others))

    def __getitem__(self, rows: Any) -> "Block":
        return Block(*(None if part is None else _take_rows(part, rows) for part in vars(self).values()))

    @staticmethod
    def concatenate(blocks: Iterable["Block"]) -> "Block":
        blocks = list(blocks)
        if len(blocks) == 1:
            return blocks[0]
        return Block(*(_concatenate_arrays(parts) for parts in zip(*(vars(b).values() for b in blocks), strict=True)))


def _take_rows(part: Matrix, rows: Any) -> Matrix:
    quick = isinstance(rows, np.ndarray) and isinstance(part, np.ndarray) and part.flags.c_contiguous
    return part.take(rows, axis=0) if quick and rows.dtype != bool else part[rows]  # `take` is the faster


def build_csr(values: Array, columns: Array, entry_counts: Array, shape: tuple[int, int]) -> Matrix:
    """Return a CSR array whose consecutive rows have `entry_counts` of the entries."""
    from scipy import sparse

    starts = np.zeros(len(entry_counts) + 1, np.int32 if len(values) < 2**31 else np.int64)
    np.cumsum(entry_counts, out=starts[1:])
    return sparse.csr_array((values, columns, starts), shape=shape)


def compute_rows_per_block(width: int) -> int:
    return max(16, BLOCK_CELLS // max(1, width))


def count_row_cells(X: Matrix) -> int:
    """The width by which these rows' time and memory are estimated: their columns, unless they are wide and sparse."""
    row_count, column_count = X.shape
    if column_count < MIN_WIDE_COLUMNS or not row_count:
        return int(column_count)
    entries_per_row = (np.count_nonzero(X) if isinstance(X, np.ndarray) else X.nnz) / row_count
    if entries_per_row > _MAX_WIDE_DENSITY * column_count:
        return int(column_count)
    return CELLS_PER_ENTRY << ceil(log2(max(1, entries_per_row)))


def batch_by_size[T](pieces: Iterable[T], fullness: Callable[[T], float]) -> Iterator[list[T]]:
    """Consecutive pieces, in lists whose `fullness` adds up to at least 1, but for the last."""
    waiting, total = [], 0.0
    for piece in pieces:
        waiting.append(piece)
        if (total := total + fullness(piece)) >= 1:
            yield waiting
            waiting, total = [], 0.0
    if waiting:
        yield waiting


def coalesce_blocks(blocks: Iterable[Block], rows: int, keeps_sparsity: bool = False) -> Iterator[Block]:
    """Join small blocks until each has at least `rows`, so that work per block is well shared.

    Sparse blocks are sized as if they were dense, unless the caller `keeps_sparsity`.
    """

    def compute_fullness(block: Block) -> float:
        is_sparse = keeps_sparsity and is_sparse_matrix(block.X)
        return len(block) / min(
            rows, compute_rows_per_block(count_row_cells(block.X) if is_sparse else block.X.shape[1])
        )

    return map(Block.concatenate, batch_by_size(blocks, compute_fullness))


def _concatenate_arrays(parts: Sequence[Any]) -> Any:
    if parts[0] is None:
        return None
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    from scipy import sparse

    return sparse.vstack(list(map(to_csr, parts)), format="csr")


def to_csr(X: Matrix) -> Matrix:
    from scipy import sparse

    return sparse.csr_array(X)


@dataclass(frozen=True)
class DatasetStatistics:
    """Statistics of the features and targets of some rows."""

    features: ColumnStats
    target: ColumnStats | None
    has_negative_weights: bool

    @classmethod
    def from_block(cls, block: Block, schema: Schema, tile_cells: int = TILE_CELLS) -> "DatasetStatistics":
        target = None
        if block.y is not None:
            classes = {0: len(schema.classes)} if schema.task == "classification" else {}
            target = ColumnStats.from_matrix(block.y[:, None] if classes else block.y, block.weight, classes)
        negative = block.weight is not None and bool((block.weight < 0).any())
        return cls(ColumnStats.from_matrix(block.X, block.weight, schema.category_sizes, tile_cells), target, negative)

    def merge(self, other: "DatasetStatistics") -> "DatasetStatistics":
        target = self.target and other.target and self.target.merge(other.target)
        return DatasetStatistics(
            self.features.merge(other.features), target, self.has_negative_weights or other.has_negative_weights
        )


BlockTransform = Callable[[Block], Block]


def apply_transforms(block: Block, edits: Iterable[BlockTransform]) -> Block:
    return reduce(lambda block, edit: edit(block), edits, block)
