"""The external shuffle: partition spilled rows by their final position, then sort each partition into chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any

import numpy as np

from bochner.data.blocks import Block, DatasetStatistics, batch_by_size, to_csr
from bochner.data.hashing import count_codes, rank_within_strata
from bochner.data.splits import SplitPlan
from bochner.engine.progress import track_progress
from bochner.errors import DamagedError
from bochner.ingestion import partitioning
from bochner.ingestion.partitioning import RecordBatch, RunFile, RunFormat, choose_fan_out, repartition
from bochner.ingestion.scratch_files import TaskOutput
from bochner.ingestion.segment_writer import SegmentWriter, StatisticsTree, WrittenChunks
from bochner.ingestion.spill import Spill, SpilledBatch, SpillLoader
from bochner.ingestion.task_runner import SCRATCH_SPACE_REMEDY, TaskRunner
from bochner.store.manifest import ENTRY_COUNT_ARRAY, FOLD_KEY_ARRAY, PRECISE_ARRAY, Segment
from bochner.store.transaction import Transaction
from bochner.types import Array

_PARTITION_BYTES_RANGE = (4 << 20, 24 << 20)
_MIN_PARTITION_COUNT = 32  # unless partitions would be smaller than the range allows
_SLICE_BYTES = 256 << 10  # of one bucket in a run; longer runs would only leave the cache


@dataclass(frozen=True)
class ShuffleInput:
    """A spill, with what determines the positions of its rows."""

    spill: Spill
    first_row: int
    strata: Array  # the plan's stratum for each of `spill.strata`
    stratum_offsets: Array  # likewise, the rows of that stratum in earlier spills


@dataclass(frozen=True)
class _ExternalShuffle:
    loader: SpillLoader
    plan: SplitPlan
    writer: SegmentWriter
    run_format: RunFormat
    partition_count: int  # each is a range of chunks
    level_count: int

    def get_chunk_range(self, partition_index: int) -> range:
        start, stop = (-(-(partition_index + k) * self.writer.chunk_count // self.partition_count) for k in (0, 1))
        return range(start, stop)

    def get_buckets(self, level: int, records: Array) -> Array:
        """The digit of each record's partition index at `level`, with the fan-out as the base."""
        fan_out, chunk_count = self.run_format.bucket_count, self.writer.chunk_count
        partitions = np.arange(chunk_count) * self.partition_count // chunk_count
        digits = partitions // fan_out ** (self.level_count - 1 - level) % fan_out
        return digits.take(self.writer.find_chunks(records["position"]))

    def write_runs(self, inputs: list[ShuffleInput], output: TaskOutput) -> RunFile:
        """The first level: convert spills to records, and partition them."""
        run_bytes = min(partitioning.RUN_BYTES, _SLICE_BYTES * self.run_format.bucket_count)
        assigners = [_PositionAssigner(own, self.plan) for own in inputs]
        batches = ((batch, assigner) for assigner in assigners for batch in assigner.spill.iter_batches())
        groups = batch_by_size(batches, lambda item: item[0].row_count * self.writer.row_bytes / (0.75 * run_bytes))
        sort = partial(self.run_format.sort_batch, get_buckets=partial(self.get_buckets, 0))
        return self.run_format.write_runs(output, "runs", map(sort, map(self._build_records, groups)))

    def _build_records(self, batches: list[tuple[SpilledBatch, "_PositionAssigner"]]) -> RecordBatch:
        records, start = np.empty(sum(batch.row_count for batch, _ in batches), self.run_format.record_dtype), 0
        matrices = []
        for batch, assigner in batches:
            block, strata = self.loader.load(batch)
            own, start = records[start : start + len(block)], start + len(block)
            own["position"], own[FOLD_KEY_ARRAY], own["row"] = assigner.assign_next_rows(strata)
            if block.fold_key is not None:
                np.copyto(own[FOLD_KEY_ARRAY], block.fold_key, where=~np.isnan(block.fold_key))
            if self.writer.is_sparse:
                matrices.append(Block(self.loader.precision.round_values(to_csr(block.X))))
                own[ENTRY_COUNT_ARRAY] = np.diff(matrices[-1].X.indptr)
            else:
                own["X"], precise = self.loader.precision.split_values(block.X)
                if PRECISE_ARRAY in self.writer.arrays:
                    own[PRECISE_ARRAY] = precise
            for name in self.writer.arrays.keys() & {"y", "weight"}:
                own[name] = getattr(block, name)
            if block.ids is not None:
                own["ids"] = block.ids.astype(f"S{own['ids'].shape[2]}")[..., None].view(np.uint8)
        return RecordBatch(records, Block.concatenate(matrices).X if matrices else None)

    def write_chunks(self, task: tuple[range, list[RunFile]], _: TaskOutput) -> WrittenChunks:
        """Sort consecutive partitions of one group of the last level, and write their chunks."""
        partition_indices, files = task
        return self.writer.write_chunks(
            chunk for index in partition_indices for chunk in self._iter_chunks(index, files)
        )

    def _iter_chunks(self, partition_index: int, files: list[RunFile]) -> Iterator[tuple[int, RecordBatch]]:
        chunks, bucket = self.get_chunk_range(partition_index), partition_index % self.run_format.bucket_count
        start, stop = self.writer.get_first_position(chunks.start), self.writer.get_first_position(chunks.stop)
        batch = next(self.run_format.iter_batches(files, range(bucket, bucket + 1)), None)
        if batch is None or len(batch.records) != stop - start:
            raise DamagedError(f"Scratch files in {files[0].file.parent.path} lost rows during the shuffle.")
        order = np.empty(stop - start, np.intp)
        order[batch.records["position"] - start] = np.arange(stop - start)
        for index in chunks:
            first, last = (self.writer.get_first_position(index + k) - start for k in (0, 1))
            chunk = batch.take(order[first:last])
            if index == chunks[-1]:
                del batch  # a partition may be one chunk of 64 MB
            yield index, chunk


class _PositionAssigner:
    """Assigns the final positions to the consecutive batches of one spill."""

    def __init__(self, shuffle_input: ShuffleInput, plan: SplitPlan) -> None:
        self.spill, self._plan, self._strata = shuffle_input.spill, plan, shuffle_input.strata
        self._next_row, self._next_ranks = shuffle_input.first_row, np.zeros(len(plan.counts), np.int64)
        self._next_ranks[shuffle_input.strata] = shuffle_input.stratum_offsets

    def assign_next_rows(self, own_strata: Array) -> tuple[Array, Array, Array]:
        """Return the position, the fold key and the source row of each row."""
        strata = self._strata.take(np.searchsorted(self.spill.strata[0], own_strata))
        ranks = self._next_ranks.take(strata) + rank_within_strata(strata)
        self._next_ranks += count_codes(strata, len(self._next_ranks))
        self._next_row += len(strata)
        return *self._plan.assign_positions(strata, ranks), np.arange(self._next_row - len(strata), self._next_row)


def _plan_shuffle(
    loader: SpillLoader, plan: SplitPlan, writer: SegmentWriter, is_compressed: bool, thread_count: int
) -> _ExternalShuffle:
    total_bytes = sum(plan.sizes) * writer.row_bytes
    count = ceil(total_bytes / np.clip(total_bytes / _MIN_PARTITION_COUNT, *_PARTITION_BYTES_RANGE))
    count = min(writer.chunk_count, ceil(count / thread_count) * thread_count)
    fan_out, level_count = choose_fan_out(count)
    fields: list[Any] = [("position", "<i8"), *((name, s.dtype, s.row_shape) for name, s in writer.row_arrays.items())]
    sparse_layout = (len(loader.schema.features), loader.precision.entry_dtype) if writer.is_sparse else None
    run_format = RunFormat(np.dtype(fields), fan_out, is_compressed, sparse_layout)
    return _ExternalShuffle(loader, plan, writer, run_format, count, level_count)


def write_segment(
    inputs: list[ShuffleInput],
    loader: SpillLoader,
    plan: SplitPlan,
    max_chunk_rows: int | None,
    transaction: Transaction,
    runner: TaskRunner,
) -> tuple[Segment, DatasetStatistics | None]:
    """Shuffle the spills into the transaction's segment. Also return the statistics of its training rows."""
    spills, row_count = [own.spill for own in inputs], sum(plan.sizes)
    writer = SegmentWriter.plan(transaction.segment_directory, loader, spills, plan.sizes, max_chunk_rows)
    is_compressed = 2 * sum(spill.row_count for spill in spills if spill.is_compressed) > row_count
    shuffle = _plan_shuffle(loader, plan, writer, is_compressed, runner.thread_count)
    runner.require_space(transaction.scratch_directory, row_count * (writer.row_bytes + 8), SCRATCH_SPACE_REMEDY)
    tasks, groups = runner.group_items(inputs, [spill.nbytes for spill in spills]), [list[RunFile]()]
    with track_progress("Shuffling", row_count) as advance:
        for task, run_file in zip(tasks, runner.map("partition", shuffle.write_runs, tasks), strict=True):
            groups[0].append(run_file)
            advance(sum(own.spill.row_count for own in task))
    runner.remove_files(kept_stage_count=1)
    for level in range(1, shuffle.level_count):
        groups = repartition(runner, shuffle.run_format, groups, partial(shuffle.get_buckets, level))
        runner.remove_files(kept_stage_count=1)

    runner.require_space(
        writer.directory, row_count * writer.row_bytes, "Free some space, or choose another place for the store."
    )
    checksums, statistics = _write_chunks(shuffle, groups, runner)
    return writer.build_segment(checksums, transaction.request.segment_metadata), statistics


def _write_chunks(
    shuffle: _ExternalShuffle, groups: list[list[RunFile]], runner: TaskRunner
) -> tuple[Array, DatasetStatistics | None]:
    writer, fan_out, count = shuffle.writer, shuffle.run_format.bucket_count, shuffle.partition_count
    row_count, tasks = sum(shuffle.plan.sizes), []
    step = ceil(count / runner.choose_task_count(row_count * writer.row_bytes))
    for first, files in zip(range(0, count, fan_out), groups, strict=False):
        partitions = range(first, min(count, first + fan_out))
        tasks += [(partitions[start : start + step], files) for start in range(0, len(partitions), step)]
    writer.make_directories()
    checksums, statistics = [], StatisticsTree()
    with track_progress("Writing", row_count) as advance:
        # On an object store a resumed ingestion has a new segment, to which earlier results do not apply.
        results = runner.map(f"write-{writer.directory.name}", shuffle.write_chunks, tasks)
        for result in results:
            checksums.append(result.checksums)
            statistics.extend(result.statistics)
            advance(result.row_count)
    return np.concatenate(checksums), statistics.merge_all()
