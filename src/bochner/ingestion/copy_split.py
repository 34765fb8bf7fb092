"""Keeping the copies of a row on one side of a store's split, across source files and appends."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from bochner.data.blocks import batch_by_size
from bochner.data.collection import Partition
from bochner.data.copies import MAX_FOLD_KEY, CopyDetector, CopyRanking, RowSample
from bochner.data.fingerprints import compute_fingerprints
from bochner.data.folds import get_fold_keys
from bochner.data.splits import TEST_KEY
from bochner.engine.progress import track_progress
from bochner.files import FsPath
from bochner.ingestion.hash_index import HashIndex, has_repeated_hashes
from bochner.ingestion.scratch_files import TaskOutput, read_value, register_scratch_class
from bochner.ingestion.spill import Spill, SpilledBatch, SpillLoader, group_spills
from bochner.ingestion.task_runner import TaskRunner
from bochner.types import Array

register_scratch_class(RowSample)

_JOIN_ROWS = 1 << 22  # appended rows that one pass over the store looks up
_PARTITIONS_PER_TASK = 16
StoredPartition = tuple[Partition, bool]  # and whether it holds test rows


@dataclass(frozen=True)
class CopySplitter:
    loader: SpillLoader
    runner: TaskRunner
    training_source_count: int
    seed: int

    def split(
        self, spills: list[Spill], fraction: float, stored: list[StoredPartition]
    ) -> tuple[list[Spill], list[str]]:
        """Return the spills, with split keys if some rows are copies of new or `stored` rows, and notes."""
        found = self._sample_rows(spills, is_required=bool(stored))
        if found is None:
            return spills, []
        sample, has_repeats = found
        notes = _describe_test_overlap(sample)
        training = [spill for spill in spills if spill.source_index < self.training_source_count]
        batches = (batch for spill in training if stored for batch in spill.iter_batches())
        for index, group in enumerate(batch_by_size(batches, lambda batch: batch.row_count / _JOIN_ROWS)):
            sample_files, has_matches = self._match_stored_rows(group, stored)
            if index == 0:
                sample = sample.merge(self.runner.merge_files("merge-samples", RowSample.merge, sample_files))
            has_repeats = has_repeats or has_matches
        if not has_repeats or (sample.is_complete.all() and not CopyDetector(sample).has_copies):
            return spills, notes
        assign = partial(_assign_keys, self.runner.broadcast(sample), self.seed, fraction, bool(stored))
        keyed = self.runner.map("copy-keys", assign, group_spills(self.runner, training))
        return [*(spill for group in keyed for spill in group), *spills[len(training) :]], notes

    def has_copies(self, spills: list[Spill]) -> bool:
        found = self._sample_rows(spills, is_required=False)
        return found is not None and CopyDetector(found[0]).has_copies

    def count_preceding_copies(self, spills: list[Spill], row: int) -> int:
        """Return how many rows directly before `row` equal it. `has_copies` must have returned True."""
        (count,) = self.runner.map("preceding-copies", partial(_count_preceding_copies, row), [spills])
        return count

    def _sample_rows(self, spills: list[Spill], is_required: bool) -> tuple[RowSample, bool] | None:
        """Return a sample and whether any rows are equal, or None if that is disproved without reading them."""
        if not is_required and not has_repeated_hashes([spill.coarse_hashes for spill in spills], self.runner):
            return None
        sample_files, indexes, groups = [], [], group_spills(self.runner, spills)
        with track_progress("Finding copies", sum(spill.row_count for spill in spills)) as advance:
            step = partial(_write_fingerprints, self.loader, self.training_source_count)
            for (sample_file, index), group in zip(self.runner.map("fingerprints", step, groups), groups, strict=True):
                sample_files.append(sample_file)
                indexes.append(index)
                advance(sum(spill.row_count for spill in group))
        sample = self.runner.merge_files("merge-samples", RowSample.merge, sample_files)
        return sample, has_repeated_hashes(indexes, self.runner)

    def _match_stored_rows(
        self, batches: list[SpilledBatch], stored: list[StoredPartition]
    ) -> tuple[list[FsPath], bool]:
        """Save the split key of a stored equal for each row. Return samples of the store, and whether any match."""
        (hash_file,) = self.runner.map("distinct-hashes", _write_distinct_hashes, [batches])
        tasks = [stored[start : start + _PARTITIONS_PER_TASK] for start in range(0, len(stored), _PARTITIONS_PER_TASK)]
        step, sample_files, match_files = (
            partial(_search_partitions, hash_file, len(self.loader.schema.classes)),
            [],
            [],
        )
        with track_progress("Comparing with the store", sum(part.row_count for part, _ in stored)) as advance:
            for (sample_file, match_file), task in zip(self.runner.map("search", step, tasks), tasks, strict=True):
                sample_files.append(sample_file)
                match_files.append(match_file)
                advance(sum(part.row_count for part, _ in task))
        (has_matches,) = self.runner.map("matches", partial(_write_matches, hash_file, match_files), [batches])
        return sample_files, has_matches


def _count_preceding_copies(row: int, spills: list[Spill], _: TaskOutput) -> int:
    first_row, row_hash = sum(spill.row_count for spill in spills), None
    for batch in (batch for spill in reversed(spills) for batch in reversed(list(spill.iter_batches()))):
        first_row -= batch.row_count
        if first_row <= row:
            hashes = _load_hashes(batch)[: row - first_row + 1]
            row_hash = hashes[-1] if row_hash is None else row_hash
            if len(different := np.flatnonzero(hashes != row_hash)):
                return row - first_row - int(different[-1]) - 1
    return row


def _load_hashes(batch: SpilledBatch) -> Array:
    return batch.read_sidecar("fingerprints")["hash"].copy()


def _write_fingerprints(
    loader: SpillLoader, training_source_count: int, spills: list[Spill], output: TaskOutput
) -> tuple[FsPath, HashIndex]:
    """Return the file of a sample of the rows, and the index of their hashes."""

    def generate_fingerprints() -> Iterator[Array]:
        for spill in spills:
            for batch in spill.iter_batches():
                records = compute_fingerprints(loader.load_as_stored(batch))
                records["fixed_count"] = spill.source_index >= training_source_count
                batch.write_sidecar(output, "fingerprints", records)
                yield records

    sample = RowSample.from_batches(generate_fingerprints(), len(loader.schema.classes))
    index = HashIndex.write(output, (_load_hashes(batch) for spill in spills for batch in spill.iter_batches()))
    return output.write_value(output.get_file("sample"), sample), index


def _write_distinct_hashes(batches: list[SpilledBatch], output: TaskOutput) -> FsPath:
    return output.write_value(output.get_file("hashes"), np.unique(np.concatenate(list(map(_load_hashes, batches)))))


def _search_partitions(
    hash_file: FsPath, class_count: int, parts: Sequence[StoredPartition], output: TaskOutput
) -> tuple[FsPath, FsPath]:
    """Write a sample of the stored rows, and for those in the sorted `hash_file` their index and split key."""
    hashes, matches = read_value(hash_file), []

    def generate_fingerprints() -> Iterator[Array]:
        for part, is_test in parts:
            records = compute_fingerprints(block := part.load())
            records["fixed_count"] = 1
            indices = np.searchsorted(hashes, records["hash"]).clip(max=len(hashes) - 1)
            is_match = hashes[indices] == records["hash"]
            matches.append((indices[is_match], get_fold_keys(block)[is_match].astype(np.float64) + TEST_KEY * is_test))
            yield records

    sample_file = output.write_value(
        output.get_file("sample"), RowSample.from_batches(generate_fingerprints(), class_count)
    )
    return sample_file, output.write_value(output.get_file("matches"), matches)


def _write_matches(
    hash_file: FsPath, match_files: list[FsPath], batches: Iterable[SpilledBatch], output: TaskOutput
) -> bool:
    hashes = read_value(hash_file)
    keys = np.full(len(hashes), np.nan)
    for indices, stored_keys in (match for file in match_files for match in read_value(file)):
        np.fmin.at(keys, indices, stored_keys)  # a row that is stored on both sides trains
    for batch in batches:
        batch.write_sidecar(output, "matches", keys[np.searchsorted(hashes, _load_hashes(batch))])
    return not np.isnan(keys).all()


@lru_cache(maxsize=1)
def _load_ranking(sample_file: FsPath, seed: int, fraction: float) -> CopyRanking:
    return CopyDetector(read_value(sample_file)).build_ranking(seed, 1 - fraction)


def _assign_keys(
    sample_file: FsPath, seed: int, fraction: float, has_matches: bool, spills: list[Spill], output: TaskOutput
) -> list[Spill]:
    ranking = _load_ranking(sample_file, seed, fraction)

    def compute_keys(batch: SpilledBatch) -> Array:
        quantiles = ranking.compute_quantiles(batch.read_sidecar("fingerprints"))
        keys = np.where(quantiles >= 1 - fraction, TEST_KEY, np.minimum(quantiles / (1 - fraction), MAX_FOLD_KEY))
        if not has_matches:
            return keys
        stored_keys = batch.read_sidecar("matches")
        return np.where(np.isnan(keys) | np.isnan(stored_keys), keys, stored_keys)

    return [spill.write_split_keys(output, map(compute_keys, spill.iter_batches())) for spill in spills]


def _describe_test_overlap(sample: RowSample) -> list[str]:
    records = sample.records
    is_shared = (records["fixed_count"] > 0) & (records["count"] > records["fixed_count"])
    if not is_shared.any() or not (is_shared := is_shared & CopyDetector(sample).is_candidate).any():
        return []
    count = round(sample.weights[is_shared] @ records["fixed_count"][is_shared])
    amount = f"{count:,}" if sample.is_complete.all() else f"about {count:,}"
    return [f"Training rows have copies in the test files ({amount} test rows), so test scores are optimistic."]
