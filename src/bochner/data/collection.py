"""Rows in blocks: the one shape in which stores, files, frames and arrays reach the models."""

import operator
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, chain, pairwise
from math import ceil, log2
from typing import Any, Literal

import numpy as np

from bochner.data.blocks import (
    CELLS_PER_ENTRY,
    MIN_WIDE_COLUMNS,
    Block,
    BlockTransform,
    DatasetStatistics,
    apply_transforms,
    compute_rows_per_block,
    count_row_cells,
)
from bochner.data.hashing import hash_to_uniform
from bochner.data.options import SplitStrategy
from bochner.data.schema import Schema
from bochner.engine.executors import Executor, get_local_executor
from bochner.engine.progress import track_progress
from bochner.engine.reduction_checkpoints import reduce_with_checkpoints
from bochner.engine.resources import use_single_threaded_blas
from bochner.engine.selection import get_active_executor
from bochner.engine.task_graph import as_argument, collect_delayed_graph, reduce_tree, split_subtrees

FoldStrategy = Literal[SplitStrategy, "copies"]  # "copies" is "stratified" for rows of which some are copies of others
MAX_INLINE_FLOPS = 3e9  # work below this, in memory or on one chunk, is done before a scheduler would have started it
TASK_FLOPS = 2e9
_TRANSFER_FLOPS_PER_CELL = 400  # take about as long as sending one cell to a worker
_DENSITY_SAMPLE_ROWS = 64
_MAX_INLINE_CHUNK_ROWS = 1 << 16  # the driver does not read more for the sake of a sample
MAX_TASKS = 4096
_TASKS_PER_THREAD = 4
_MAX_POWER_OF_TWO_TASKS = 64
MAX_DELAYED_PER_TASK = 4  # Dask holds all of a task's inputs in memory at once


@dataclass(frozen=True)
class Partition:
    """A block yet to be opened: a `Block`, a function that reads one, or Dask's promise of one."""

    source: Any
    row_count: int
    segment: int = 0
    transforms: tuple[BlockTransform, ...] = ()
    source_row_count: int = 0  # if `source` reads more rows than it returns

    def load(self) -> Block:
        return _load_block(self.source, self.transforms)


PartitionGroup = tuple[Partition, ...]


def _load_block(source: Any, edits: tuple[BlockTransform, ...]) -> Block:
    return apply_transforms(source if isinstance(source, Block) else source(), edits)


def _reduce_groups[T](
    step: Callable[[Iterator[Block]], T],
    merge: Callable[[T, T], T],
    most: int,
    edits: list[tuple[BlockTransform, ...]],
    kinds: list[list[int]],
    *sources: Any,
) -> T:
    """`kinds` says for each run which `edits` each of its sources takes."""
    starts = [0, *accumulate(map(len, kinds))]

    def iter_blocks(run: int) -> Iterator[Block]:
        for source, kind in zip(sources[starts[run] :], kinds[run], strict=False):
            block, own = _load_block(source, ()), edits[kind]
            yield from (_load_block(block[start : start + most], own) for start in range(0, max(1, len(block)), most))

    return reduce_tree(lambda run: step(iter_blocks(run)), merge, 0, len(kinds))


def _apply_to_block[T](edits: tuple[BlockTransform, ...], function: Callable[[Block], T], source: Any) -> T:
    with use_single_threaded_blas():
        return function(_load_block(source, edits))


def _map_reduce_blocks[T](step: Callable[[Block], T], merge: Callable[[T, T], T], blocks: Iterator[Block]) -> T:
    return reduce(merge, map(step, blocks))


def _load_first_rows(rows: int, source: Any) -> Block:
    return _load_block(source, ())[:rows]


def _sample_block(fraction: float, seed: int, block: Block) -> Block:
    assert block.row is not None
    return block[np.flatnonzero(hash_to_uniform(block.row, (seed, 1)) < fraction)]


@dataclass(frozen=True)
class BlockCollection:
    schema: Schema
    partitions: tuple[Partition, ...]
    # Only a store's segments are known to be in random order; a stream is read like one but may be sorted.
    storage_kind: Literal["memory", "store", "stream", "dask"] = "memory"
    split_strategy: FoldStrategy = "stratified"
    cached_statistics: DatasetStatistics | None = None
    transformed_column_count: int = 0  # the cells of a row after its edits; blocks are cut up first so as not to swell
    sparse_row_cell_count: int = 0  # set for wide sparse rows that stay sparse

    def __len__(self) -> int:
        return sum(part.row_count for part in self.partitions)

    def map_blocks(self, *edits: BlockTransform) -> "BlockCollection":
        """The same rows, with `edits` applied to each block as it is read."""
        return replace(
            self, partitions=tuple(replace(part, transforms=(*part.transforms, *edits)) for part in self.partitions)
        )

    @property
    def row_cell_count(self) -> int:
        return self.sparse_row_cell_count or len(self.schema.features)

    def measure_sparsity(self) -> "BlockCollection":
        """The same rows, with `sparse_row_cell_count` estimated from a sample."""
        if (column_count := len(self.schema.features)) < MIN_WIDE_COLUMNS or self.schema.category_sizes:
            return self
        cell_count = count_row_cells(self.sample(_DENSITY_SAMPLE_ROWS, 0).X)
        return replace(self, sparse_row_cell_count=cell_count if cell_count < column_count else 0)

    @property
    def is_local(self) -> bool:
        """Whether they are in memory, or one read away."""
        return self.storage_kind == "memory" or (self.storage_kind != "dask" and len(self.partitions) == 1)

    @property
    def is_exchangeable(self) -> bool:
        """Whether leaving out one row and its copies is a fair test, as it is not for rows in groups or in order."""
        return self.split_strategy in ("stratified", "copies")

    def select_executor(self, flops_per_row: float) -> Executor:
        is_head_of_large_chunk = any(
            partition.source_row_count > _MAX_INLINE_CHUNK_ROWS for partition in self.partitions[:1]
        )
        if self.is_local and not is_head_of_large_chunk and len(self) * flops_per_row < MAX_INLINE_FLOPS:
            return Executor()
        worth_sending = self.storage_kind != "memory" or flops_per_row > _TRANSFER_FLOPS_PER_CELL * self.row_cell_count
        return get_active_executor() if worth_sending else get_local_executor()

    def scatter_partitions(self, executor: Executor) -> "BlockCollection":
        """Ready for many passes: blocks in memory are sent to a cluster just once."""
        if self.storage_kind != "memory":
            return self
        if (sources := executor.scatter_items(own := [part.source for part in self.partitions])) is own:
            return self
        return replace(
            self, partitions=tuple(replace(p, source=s) for p, s in zip(self.partitions, sources, strict=True))
        )

    def reduce[T](
        self,
        step: Callable[[Iterator[Block]], T],
        merge: Callable[[T, T], T],
        *,
        flops_per_row: float = 0,
        task_rows: int = 0,
        title: str | None = None,
        resumable: bool = False,
    ) -> T:
        """Tree-reduce `step` over runs of blocks. A task gets about `task_rows` or more, to pay for its result.

        A `resumable` reduction over a store is checkpointed in the job's run directory.
        """
        flops_per_row += 200 * self.row_cell_count  # reading and encoding
        executor = self.select_executor(flops_per_row)
        runs = self.scatter_partitions(executor)._group_partitions(max(task_rows, TASK_FLOPS / flops_per_row))
        most = compute_rows_per_block(self.transformed_column_count)
        # Parts mostly share their edits, which can hold a whole model: they travel once, with the step.
        kinds = {tuple(map(id, part.transforms)): part.transforms for part in self.partitions}
        kind_of = {kind: number for number, kind in enumerate(kinds)}
        bundles = self._fuse_groups(runs, len(self) * flops_per_row, executor)
        parts = [list(chain.from_iterable(bundle)) for bundle in bundles]
        tasks = [
            [[[kind_of[tuple(map(id, p.transforms))] for p in run] for run in bundle], *(p.source for p in own)]
            for bundle, own in zip(bundles, parts, strict=True)
        ]
        over_runs = partial(_reduce_groups, step, merge, most, list(kinds.values()))
        reducing = (
            partial(reduce_with_checkpoints, executor)
            if resumable and self.storage_kind == "store"
            else executor.reduce
        )
        with track_progress(title, len(self)) as advance:
            return reducing(
                over_runs, merge, tasks, lambda index: advance(sum(part.row_count for part in parts[index]))
            )

    def _fuse_groups(
        self, runs: list[PartitionGroup], flops: float, executor: Executor
    ) -> list[Sequence[PartitionGroup]]:
        """On a cluster a task takes a whole subtree of short runs. That saves messages, and changes no sum."""
        # Dask assigns a few tasks by where their scattered blocks are, but many by which workers are idle.
        is_scattered = self.storage_kind == "memory"
        min_count = (
            _TASKS_PER_THREAD * executor.get_total_threads() if is_scattered else executor.count_balanced_tasks()
        )
        task_count = max(min_count, flops / executor.min_task_flops)
        if self.storage_kind == "dask" or 2 * task_count > len(runs):
            return [[run] for run in runs]
        return split_subtrees(runs, task_count)

    def map_reduce[T](self, step: Callable[[Block], T], merge: Callable[[T, T], T], **options: Any) -> T:
        """`reduce` for a step that takes one block at a time."""
        return self.reduce(partial(_map_reduce_blocks, step, merge), merge, **options)

    def _group_partitions(self, rows: float) -> list[PartitionGroup]:
        """Nearly equal runs of about `rows`. A few runs are a power of two, which the usual core counts divide."""
        count = min(MAX_TASKS, max(2, round(len(self) / rows)))
        if count < _MAX_POWER_OF_TWO_TASKS:
            count = 2 ** round(log2(count))
        if self.storage_kind == "dask":
            count = max(count, ceil(len(self.partitions) / MAX_DELAYED_PER_TASK))
        edges = np.linspace(0, len(self.partitions), min(count, len(self.partitions)) + 1).round().astype(int)
        return [self.partitions[start:stop] for start, stop in pairwise(edges)]

    def map_to_dask_array(self, function: Callable[[Block], Any], row_shape: tuple[int, ...], dtype: Any) -> Any:
        """A Dask array of `function(block)`, with a chunk for each block."""
        import dask.array as da
        from dask.task_spec import DataNode, Task, TaskRef

        name, origin = f"bochner-{uuid.uuid4().hex}", (0,) * len(row_shape)
        graph = collect_delayed_graph(part.source for part in self.partitions)
        shared = f"function-{name}"  # a model then travels to each worker once, not with every task
        graph[shared] = DataNode(shared, function)
        for number, part in enumerate(self.partitions):
            key = (name, number, *origin)
            graph[key] = Task(key, partial(_apply_to_block, part.transforms), TaskRef(shared), as_argument(part.source))
        chunks = (tuple(part.row_count for part in self.partitions), *((size,) for size in row_shape))
        return da.Array(graph, name, chunks, meta=np.empty((0, *origin), dtype))

    def compute_statistics(self) -> DatasetStatistics:
        step = partial(DatasetStatistics.from_block, schema=self.schema)
        return self.cached_statistics or self.map_reduce(step, DatasetStatistics.merge, title="Measuring columns")

    def collect(self) -> Block:
        """All the rows, in memory."""
        if all(isinstance(part.source, Block) for part in self.partitions):
            return Block.concatenate(part.load() for part in self.partitions)
        return Block.concatenate(self.reduce(list, operator.add))

    def select_subset(self, count: int, seed: int) -> "BlockCollection":
        """About `count` random rows. From a store they are the head of each segment, so little is read."""
        if count >= len(self):
            return self
        fraction = count / len(self)
        if self.storage_kind != "store":
            return self.sample_fraction(fraction, seed)
        sizes: Counter[int] = Counter()
        for part in self.partitions:
            sizes[part.segment] += part.row_count
        sample_count, parts = {segment: ceil(fraction * size) for segment, size in sizes.items()}, []
        for part in self.partitions:
            rows = min(part.row_count, sample_count[part.segment])
            sample_count[part.segment] -= rows
            if rows:
                source, read_count = (
                    partial(_load_first_rows, rows, part.source),
                    max(part.row_count, part.source_row_count),
                )
                parts.append(replace(part, row_count=rows, source=source, source_row_count=read_count))
        return replace(self, partitions=tuple(parts), cached_statistics=None)

    def sample_fraction(self, fraction: float, seed: int) -> "BlockCollection":
        """Each row with probability `fraction`, whatever the order and the blocks."""
        subsample = partial(_sample_block, fraction, seed)
        parts = (
            replace(p, row_count=ceil(p.row_count * fraction), transforms=(subsample, *p.transforms))
            for p in self.partitions
        )
        return replace(self, partitions=tuple(parts), cached_statistics=None)

    def sample(self, count: int, seed: int) -> Block:
        """Up to `count` random rows, in random order."""
        block = self.select_subset(count + 6 * ceil(count**0.5) + 20, seed).collect()
        assert block.row is not None
        return block[np.argsort(hash_to_uniform(block.row, (seed, 1)))[:count]]

    @classmethod
    def from_block(cls, block: Block, schema: Schema, rule: FoldStrategy = "stratified") -> "BlockCollection":
        """Rows in memory, cut into views of a few megabytes."""
        if block.row is None:
            block = replace(block, row=np.arange(len(block)))
        width = block.X.shape[1] / (1 if isinstance(block.X, np.ndarray) else 8)  # sparse blocks may be made dense
        if not isinstance(block.X, np.ndarray):
            width = min(width, CELLS_PER_ENTRY * block.X.nnz / max(1, len(block)))
        count = max(ceil(len(block) * width / 2**20), min(16, len(block) // 1024), 1)
        edges = np.linspace(0, len(block), count + 1).astype(int).tolist()
        return cls(schema, tuple(Partition(block[a:b], b - a) for a, b in pairwise(edges)), split_strategy=rule)
