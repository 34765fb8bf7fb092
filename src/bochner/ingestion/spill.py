"""Parsed rows in the scratch directory, between the parse pass and the shuffle."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bochner.data.blocks import Block
from bochner.data.hashing import count_codes
from bochner.data.schema import Schema
from bochner.data.splits import KEYED_TEST_STRATUM, KEYED_TRAINING_STRATUM, TEST_KEY
from bochner.files import FsPath
from bochner.ingestion.hash_index import HashIndex
from bochner.ingestion.scratch_files import TaskOutput, read_value, register_scratch_class
from bochner.ingestion.task_runner import MIN_TASK_BYTES, TaskRunner
from bochner.ingestion.time_range import TimeRange
from bochner.parsing.parser import remap_codes
from bochner.serialization.stored_classes import without_caches
from bochner.store.chunks import compress_array, decompress_bytes
from bochner.store.precision import StoredPrecision, find_narrow_columns
from bochner.types import Array, Matrix

_MAX_COMPRESSED_DENSITY = 0.1  # the share of cells that are not zero
_WINDOW_COUNT, _WINDOW_ROWS, _WINDOW_CELLS = 4, 1024, 1 << 17  # the runs of rows in which narrow columns are sought


@dataclass(frozen=True)
class SpilledBatch:
    """The file of one parsed partition. Later stages add sidecar files."""

    file: FsPath
    row_count: int
    has_split_keys: bool = False

    def write(self, output: TaskOutput, block: Block, strata: Array, categories: dict[str, list[str]]) -> bool:
        """Return whether the features were compressed, as dense ones are if they are mostly zeros."""
        arrays, X, layout = dict(vars(block)), block.X, None
        if isinstance(X, np.ndarray) and np.count_nonzero(probe := X[:16]) < _MAX_COMPRESSED_DENSITY * probe.size:
            arrays["X"] = np.frombuffer(compress_array(np.ascontiguousarray(X)), np.uint8)
            layout = X.dtype.str, X.shape
        output.write_value(self.file, (arrays, strata, categories, layout))
        return layout is not None

    def load(self) -> tuple[Block, Array, dict[str, list[str]]]:
        """Return the rows (with the fold keys of any split keys), their strata, and the words for their codes."""
        arrays, strata, categories, layout = read_value(self.file)
        if layout:
            arrays["X"] = np.frombuffer(bytearray(decompress_bytes(arrays["X"])), layout[0]).reshape(layout[1])
        if self.has_split_keys:
            keys = self.read_sidecar("keys")
            strata, arrays["fold_key"] = _apply_split_keys(strata, keys), keys % TEST_KEY
        return Block(**arrays), strata, categories

    def write_sidecar(self, output: TaskOutput, name: str, value: Any) -> None:
        output.write_value(self._get_sidecar(name), value)

    def read_sidecar(self, name: str) -> Any:
        return read_value(self._get_sidecar(name))

    def _get_sidecar(self, name: str) -> FsPath:
        return replace(self.file, path=f"{self.file.path}.{name}")


@register_scratch_class
@dataclass(frozen=True)
class Spill:
    """The driver's summary of the batches that one parse task wrote."""

    prefix: FsPath  # of the batches' files
    source_index: int
    source_fraction: float
    batch_row_counts: tuple[int, ...]
    nbytes: int
    labels: list[str]  # the class label of each class code in the batches
    strata: tuple[Array, Array]  # the spill's own class or group numbers, and the rows of each
    id_bytes: int
    is_compressed: bool
    is_sparse: bool
    entry_count: int  # as sparse rows, or at most
    large_columns: frozenset[int]  # the features with a large value that float32 would round
    date_ranges: dict[int, TimeRange]  # by feature index
    coarse_hashes: HashIndex  # without categories and classes, whose codes are not final
    skipped_lines: Counter[str]
    has_split_keys: bool = False

    @property
    def row_count(self) -> int:
        return sum(self.batch_row_counts)

    def iter_batches(self) -> Iterator[SpilledBatch]:
        for index, row_count in enumerate(self.batch_row_counts):
            yield SpilledBatch(get_batch_file(self.prefix, index), row_count, self.has_split_keys)

    def write_split_keys(self, output: TaskOutput, batch_keys: Iterator[Array]) -> "Spill":
        """Return the spill with its rows moved to the keyed strata, except those whose key is NaN."""
        strata = StratumCounter()
        for batch, keys in zip(self.iter_batches(), batch_keys, strict=True):
            batch.write_sidecar(output, "keys", keys)
            strata.add(_apply_split_keys(batch.load()[1] if np.isnan(keys).any() else 0, keys))
        return replace(self, strata=strata.get_counts(), has_split_keys=True)


def get_batch_file(prefix: FsPath, index: int) -> FsPath:
    return replace(prefix, path=f"{prefix.path}-{index}")


class StratumCounter:
    def __init__(self) -> None:
        self._counts = np.zeros(0, np.int64)

    def add(self, strata: Array) -> None:
        counts = count_codes(strata - KEYED_TRAINING_STRATUM, len(self._counts))
        counts[: len(self._counts)] += self._counts
        self._counts = counts

    def get_counts(self) -> tuple[Array, Array]:
        """Return the strata that have rows, in order, and their row counts."""
        return np.flatnonzero(self._counts) + KEYED_TRAINING_STRATUM, self._counts[self._counts > 0]


def _apply_split_keys(strata: Array | int, keys: Array) -> Array:
    return np.where(np.isnan(keys), strata, np.where(keys >= TEST_KEY, KEYED_TEST_STRATUM, KEYED_TRAINING_STRATUM))


def group_spills(runner: TaskRunner, spills: list[Spill]) -> list[list[Spill]]:
    return runner.group_items(spills, [spill.nbytes for spill in spills])


@dataclass(frozen=True)
class SpillLoader:
    """Reads spills in the columns and codes of the store."""

    schema: Schema
    parsed_schema: Schema  # it may have a time column that is not stored
    precision: StoredPrecision

    __getstate__ = without_caches

    @classmethod
    def from_spills(
        cls, spills: list[Spill], schema: Schema, parsed_schema: Schema, narrow_columns: set[int], runner: TaskRunner
    ) -> "SpillLoader":
        """`narrow_columns` are those of earlier segments."""
        loader = cls(schema, parsed_schema, StoredPrecision(schema.offsets))
        large = set[int]().union(*(spill.large_columns for spill in spills))
        large = {index for index, parsed in enumerate(loader._stored_columns if large else ()) if parsed in large}
        narrow = narrow_columns | find_narrow_columns(loader._sample_values(spills, runner))
        precision = replace(loader.precision, columns=tuple(sorted(large | narrow)), narrow_columns=(*sorted(narrow),))
        return replace(loader, precision=precision)

    @cached_property
    def _stored_columns(self) -> list[int]:
        names = set(self.schema.names)
        return [index for index, name in enumerate(self.parsed_schema.names) if name in names]

    def _select_stored_columns(self, X: Matrix) -> Matrix:
        return X[:, self._stored_columns] if X.shape[1] > len(self.schema.features) else X

    def _sample_values(self, spills: list[Spill], runner: TaskRunner) -> Matrix:
        """Return evenly spaced runs of rows, less the offsets. They do not depend on the sizes of the batches."""
        edges = np.cumsum([0, *(spill.row_count for spill in spills)])
        size = min(_WINDOW_ROWS, max(16, _WINDOW_CELLS // len(self.schema.features)), edges[-1])
        rows = np.unique(np.linspace(0, edges[-1] - size, _WINDOW_COUNT, dtype=np.int64)[:, None] + np.arange(size))
        owners = np.searchsorted(edges, rows, "right") - 1
        tasks = [(spills[k], rows[owners == k] - edges[k]) for k in np.unique(owners)]
        is_inline = sum(spill.nbytes for spill in spills) < MIN_TASK_BYTES
        X = Block.concatenate(Block(X) for X in runner.map("sample", _read_feature_rows, tasks, is_inline)).X
        return self.precision.subtract_offsets(self._select_stored_columns(X))

    def load(self, batch: SpilledBatch) -> tuple[Block, Array]:
        block, strata, categories = batch.load()
        block = remap_codes(block, categories, self.parsed_schema)
        return replace(block, X=self._select_stored_columns(block.X)), strata

    def load_as_stored(self, batch: SpilledBatch) -> Block:
        block = self.load(batch)[0]
        return replace(block, X=self.precision.round_values(block.X))


def _read_feature_rows(task: tuple[Spill, Array], _: TaskOutput) -> Matrix:
    (spill, rows), blocks = task, []
    for batch in spill.iter_batches():
        if len(own := rows[(rows >= 0) & (rows < batch.row_count)]):
            blocks.append(Block(batch.load()[0].X[own]))
        rows = rows - batch.row_count
    return Block.concatenate(blocks).X
