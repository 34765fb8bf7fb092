"""The arrays and chunks of a new segment. Chunks are numbered through the training rows, then the test rows."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from math import ceil

import numpy as np

from bochner.data.blocks import Block, DatasetStatistics
from bochner.data.schema import Schema
from bochner.files import FsPath, flush_to_disk
from bochner.ingestion.partitioning import RecordBatch
from bochner.ingestion.scratch_files import register_scratch_class
from bochner.ingestion.spill import Spill, SpillLoader
from bochner.store.chunks import ArraySpec, compute_checksum, write_chunk, write_file, write_ragged_chunk
from bochner.store.manifest import (
    ENTRY_ARRAYS,
    ENTRY_COUNT_ARRAY,
    FOLD_KEY_ARRAY,
    PRECISE_ARRAY,
    SPLITS,
    Segment,
    build_group_metadata,
)
from bochner.store.precision import StoredPrecision, merge_values
from bochner.types import Array, Matrix

_CHUNK_BYTES_RANGE = (2 << 20, 64 << 20)
_DEFAULT_CHUNK_COUNT = 256
_STATISTICS_TILE_CELLS = 1 << 18  # the work between tiles holds the GIL
_SPARSE_CHUNK_BYTES_PER_COLUMN = 32  # a chunk's statistics take about as much, and must not outweigh it


@register_scratch_class
@dataclass
class StatisticsTree:
    """Merges the statistics of consecutive chunks in one binary tree, however they are divided among tasks."""

    subtrees: list[tuple[int, int, DatasetStatistics]] = field(default_factory=list)  # first chunk, chunk count

    def add(self, start: int, count: int, statistics: DatasetStatistics) -> None:
        while self.subtrees and self.subtrees[-1][1] == count and start // count % 2:
            start, _, left = self.subtrees.pop()
            count, statistics = 2 * count, left.merge(statistics)
        self.subtrees.append((start, count, statistics))

    def extend(self, later: "StatisticsTree") -> None:
        for subtree in later.subtrees:
            self.add(*subtree)

    def merge_all(self) -> DatasetStatistics | None:
        return reduce(DatasetStatistics.merge, (own for *_, own in self.subtrees)) if self.subtrees else None


@register_scratch_class
@dataclass(frozen=True)
class WrittenChunks:
    checksums: Array  # (chunks, arrays)
    statistics: StatisticsTree  # of the training chunks
    row_count: int


@dataclass(frozen=True)
class SegmentWriter:
    directory: FsPath
    schema: Schema
    precision: StoredPrecision
    arrays: dict[str, ArraySpec]
    row_bytes: int  # on average
    row_counts: dict[str, int]  # by split, as is the next
    chunk_rows: dict[str, int]

    @classmethod
    def plan(
        cls,
        directory: FsPath,
        loader: SpillLoader,
        spills: list[Spill],
        split_sizes: tuple[int, int],
        max_chunk_rows: int | None,
    ) -> "SegmentWriter":
        id_bytes = max(spill.id_bytes for spill in spills)
        is_sparse, row_count = any(spill.is_sparse for spill in spills), sum(split_sizes)
        arrays = _build_array_specs(loader.schema, id_bytes, loader.precision, is_sparse)
        sizes = {name: np.dtype((spec.dtype, spec.row_shape)).itemsize for name, spec in arrays.items()}
        entries_per_row = sum(spill.entry_count for spill in spills) / row_count
        row_bytes = ceil(sum(size * (entries_per_row if name in ENTRY_ARRAYS else 1) for name, size in sizes.items()))
        min_bytes = _SPARSE_CHUNK_BYTES_PER_COLUMN * len(loader.schema.features) * is_sparse
        chunk_bytes = np.clip(max(min_bytes, row_count * row_bytes / _DEFAULT_CHUNK_COUNT), *_CHUNK_BYTES_RANGE)
        limit, rows = max_chunk_rows or ceil(chunk_bytes / row_bytes), dict(zip(SPLITS, split_sizes, strict=True))
        chunk_rows = {split: ceil(count / ceil(count / limit)) if count else 1 for split, count in rows.items()}
        return cls(directory, loader.schema, loader.precision, arrays, row_bytes, rows, chunk_rows)

    @property
    def is_sparse(self) -> bool:
        return ENTRY_COUNT_ARRAY in self.arrays

    @property
    def row_arrays(self) -> dict[str, ArraySpec]:
        """Those with one element for each row."""
        return {name: spec for name, spec in self.arrays.items() if name not in ENTRY_ARRAYS}

    def _count_chunks(self, split: str) -> int:
        return ceil(self.row_counts[split] / self.chunk_rows[split])

    @property
    def chunk_count(self) -> int:
        return sum(map(self._count_chunks, SPLITS))

    def _locate_chunk(self, index: int) -> tuple[str, int]:
        """Return the split, and the chunk's index in it."""
        train_count = self._count_chunks("train")
        return ("train", index) if index < train_count else ("test", index - train_count)

    def get_first_position(self, index: int) -> int:
        split, index = self._locate_chunk(index)
        return min(index * self.chunk_rows[split], self.row_counts[split]) + self.row_counts["train"] * (
            split == "test"
        )

    def find_chunks(self, positions: Array) -> Array:
        """Within a split all chunks but the last have one size, so a division replaces a search."""
        train_rows, test_step = self.row_counts["train"], self.chunk_rows["test"]
        chunks, test_chunks = np.minimum(positions, train_rows - 1), np.maximum(positions, train_rows - test_step)
        chunks //= self.chunk_rows["train"]
        test_chunks -= train_rows - test_step
        test_chunks //= test_step
        return np.add(chunks, test_chunks, out=chunks)

    def make_directories(self) -> None:
        for split in SPLITS:
            for name in self.arrays:
                (self.directory / split / name).make_directory()

    def write_chunks(self, chunks: Iterable[tuple[int, RecordBatch]]) -> WrittenChunks:
        """Write and flush consecutive chunks."""
        checksums, statistics, row_count, paths = [], StatisticsTree(), 0, []
        filesystem = self.directory.filesystem
        for index, batch in chunks:
            split, index_in_split = self._locate_chunk(index)
            values = {name: np.ascontiguousarray(batch.records[name]) for name in self.row_arrays}
            if (matrix := batch.matrix) is not None:
                values |= dict(zip(ENTRY_ARRAYS, (matrix.data, matrix.indices.astype("<i4", copy=False)), strict=True))
            row_count += len(batch.records)
            del batch
            for name, spec in self.arrays.items():
                paths.append(f"{self.directory.path}/{split}/{name}/{spec.get_chunk_key(index_in_split)}")
                if name in ENTRY_ARRAYS:
                    checksums.append(write_ragged_chunk(filesystem, paths[-1], values[name]))
                else:
                    checksums.append(write_chunk(filesystem, paths[-1], values[name], self.chunk_rows[split]))
            if split == "train":
                statistics.add(index, 1, self._compute_statistics(values, matrix))
            del values, matrix
        for path in paths:  # last, so that the disk writes while the task computes
            flush_to_disk(filesystem, path)
        return WrittenChunks(np.array(checksums, np.uint32).reshape(-1, len(self.arrays)), statistics, row_count)

    def _compute_statistics(self, values: dict[str, Array], matrix: Matrix | None) -> DatasetStatistics:
        block = Block(values.get("X", matrix), values.get("y"), values.get("weight"))
        if PRECISE_ARRAY in values:
            block = replace(block, X=merge_values(block.X, values[PRECISE_ARRAY], self.precision.columns))
        return DatasetStatistics.from_block(block, self.schema, _STATISTICS_TILE_CELLS)

    def build_segment(self, checksums: Array, group_metadata: bytes) -> Segment:
        """Write the Zarr metadata, and return the manifest's record of the segment."""
        files = {"zarr.json": group_metadata} | {f"{split}/zarr.json": build_group_metadata({}) for split in SPLITS}
        for split in SPLITS:
            for name, spec in self.arrays.items():
                files[f"{split}/{name}/zarr.json"] = spec.build_metadata(
                    self.row_counts[split], self.chunk_rows[split], name in ENTRY_ARRAYS
                )
        for path, data in files.items():
            write_file(self.directory.filesystem, f"{self.directory.path}/{path}", data)
        return Segment(
            self.directory.name,
            self.arrays,
            self.row_counts,
            self.chunk_rows,
            dict(zip(SPLITS, np.split(checksums, [self._count_chunks("train")]), strict=True)),
            {path: compute_checksum(data) for path, data in files.items()},
            precise_columns=self.precision.columns,
            narrow_columns=self.precision.narrow_columns,
        )


def _build_array_specs(
    schema: Schema, id_bytes: int, precision: StoredPrecision, is_sparse: bool
) -> dict[str, ArraySpec]:
    specs = {"X": ArraySpec("<f4", (len(schema.features),))}
    if is_sparse:
        dtypes = zip((ENTRY_COUNT_ARRAY, *ENTRY_ARRAYS), ("<i4", precision.entry_dtype, "<i4"), strict=True)
        specs = {name: ArraySpec(dtype, ()) for name, dtype in dtypes}
    specs |= {FOLD_KEY_ARRAY: ArraySpec("<f4", ()), "row": ArraySpec("<i8", ())}
    if schema.task:
        specs["y"] = ArraySpec("<i4", ()) if schema.classes else ArraySpec("<f8", (len(schema.targets),))
    if schema.weight:
        specs["weight"] = ArraySpec("<f8", ())
    if schema.ids:
        specs["ids"] = ArraySpec("|u1", (len(schema.ids), id_bytes))
    if precision.columns and not is_sparse:
        specs[PRECISE_ARRAY] = ArraySpec("<f8", (len(precision.columns),))
    return specs
