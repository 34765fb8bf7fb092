"""Reading a store's chunks as blocks, and checking them all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from bochner.data.blocks import Block, build_csr
from bochner.data.collection import Partition
from bochner.engine.progress import track_progress
from bochner.engine.selection import get_active_executor
from bochner.errors import DamagedError
from bochner.store.chunks import ArraySpec, compute_checksum, read_chunk, read_ragged_chunk, read_verified_bytes
from bochner.store.manifest import ENTRY_ARRAYS, ENTRY_COUNT_ARRAY, FOLD_KEY_ARRAY, PRECISE_ARRAY, SPLITS, Manifest
from bochner.store.precision import merge_values

_VERIFIED_BLOCKS_PER_TASK = 8


@dataclass(frozen=True)
class _ChunkLayout:
    """What the chunks of one split of a segment have in common."""

    filesystem: Any
    directory: str
    arrays: dict[str, ArraySpec]
    chunk_rows: int
    row_count: int
    fold_key_range: tuple[float, float]  # ordered segments each take their turn in [0, 1)
    precise_columns: tuple[int, ...]
    column_count: int


@dataclass(frozen=True)
class StoredBlock:
    """The chunks at one index of a segment's arrays. Calling it reads them."""

    layout: _ChunkLayout
    chunk_index: int
    checksums: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the field names, since a graph may hold very many."""
        return StoredBlock, (self.layout, self.chunk_index, self.checksums)

    @property
    def row_count(self) -> int:
        return min(self.layout.chunk_rows, self.layout.row_count - self.chunk_index * self.layout.chunk_rows)

    def _iter_files(self) -> Iterator[tuple[str, str, int]]:
        """The name, path and checksum of each array's chunk."""
        checksums = np.frombuffer(self.checksums, "<u4").tolist()
        for (name, spec), crc in zip(self.layout.arrays.items(), checksums, strict=True):
            yield name, f"{self.layout.directory}/{name}/{spec.get_chunk_key(self.chunk_index)}", crc

    def __call__(self) -> Block:
        layout = self.layout
        arrays = {
            name: read_chunk(layout.filesystem, path, crc, layout.arrays[name], layout.chunk_rows)[: self.row_count]
            for name, path, crc in self._iter_files()
            if name not in ENTRY_ARRAYS
        }
        if (counts := arrays.pop(ENTRY_COUNT_ARRAY, None)) is not None:
            values, columns = (
                read_ragged_chunk(layout.filesystem, path, crc, layout.arrays[name], int(counts.sum()))
                for name, path, crc in self._iter_files()
                if name in ENTRY_ARRAYS
            )
            arrays["X"] = build_csr(values, columns, counts, (self.row_count, layout.column_count))
        elif layout.precise_columns:
            arrays["X"] = merge_values(arrays["X"], arrays.pop(PRECISE_ARRAY), layout.precise_columns)
        if "ids" in arrays:
            arrays["ids"] = arrays["ids"].view(f"S{arrays['ids'].shape[2]}")[..., 0]
        fold_key = arrays.pop(FOLD_KEY_ARRAY)
        if layout.fold_key_range != (0, 1):
            fold_key = np.interp(fold_key, (0, 1), layout.fold_key_range).astype(np.float32)
        return Block(fold_key=fold_key, **arrays)

    def find_corrupt_chunks(self) -> list[str]:
        found = []
        for _, path, crc in self._iter_files():
            try:
                read_verified_bytes(self.layout.filesystem, path, crc)
            except DamagedError as error:
                found.append(str(error))
        return found


def iter_stored_partitions(
    filesystem: Any, root: str, manifest: Manifest, splits: Sequence[str]
) -> Iterator[Partition]:
    earlier, total = 0, max(1, manifest.count_rows("train"))
    for number, segment in enumerate(manifest.segments):
        fold_key_ranges: dict[str, tuple[float, float]] = dict.fromkeys(SPLITS, (0, 1))
        for split in segment.get_stored_splits("train") if manifest.split_strategy == "order" else ():
            fold_key_ranges[split] = earlier / total, (earlier := earlier + segment.row_counts[split]) / total
        for split in chain.from_iterable(map(segment.get_stored_splits, splits)):
            directory, chunk_rows = f"{root}/segments/{segment.name}/{split}", segment.chunk_rows[split]
            layout = _ChunkLayout(
                filesystem,
                directory,
                segment.arrays,
                chunk_rows,
                segment.row_counts[split],
                fold_key_ranges[split],
                segment.precise_columns,
                len(manifest.schema.features),
            )
            for index, checksums in enumerate(segment.checksums[split].astype("<u4")):
                block = StoredBlock(layout, index, checksums.tobytes())
                yield Partition(block, block.row_count, segment=2 * number + SPLITS.index(split))


def find_corrupt_files(filesystem: Any, root: str, manifest: Manifest) -> list[str]:
    """One sentence for each file that is not as it was written."""
    problems = []
    for segment in manifest.segments:
        for name, crc in segment.metadata_checksums.items():
            path = f"{root}/segments/{segment.name}/{name}"
            if not filesystem.isfile(path) or compute_checksum(filesystem.cat_file(path)) != crc:
                problems.append(f"{path} is missing or was altered.")
    blocks = [part.source for part in iter_stored_partitions(filesystem, root, manifest, SPLITS)]
    runs = [
        blocks[start : start + _VERIFIED_BLOCKS_PER_TASK] for start in range(0, len(blocks), _VERIFIED_BLOCKS_PER_TASK)
    ]
    with track_progress("Verifying", manifest.count_rows()) as advance:
        for found, run in zip(get_active_executor().map(_verify_blocks, runs), runs, strict=True):
            problems += found
            advance(sum(block.row_count for block in run))
    return problems


def _verify_blocks(blocks: list[StoredBlock]) -> list[str]:
    return [problem for block in blocks for problem in block.find_corrupt_chunks()]
