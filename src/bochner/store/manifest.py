"""The manifest: the attributes of a store's root group. It is written last, and names all that counts."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

from bochner.data.blocks import DatasetStatistics
from bochner.data.options import SplitStrategy
from bochner.data.schema import Column, Schema
from bochner.errors import BochnerError, DamagedError
from bochner.serialization import archive
from bochner.serialization.file_format import FORMAT_VERSION
from bochner.store.chunks import ArraySpec
from bochner.store.provenance import SourceFile
from bochner.types import Array

SPLITS = ("train", "test")
FOLD_KEY_ARRAY = "lot"
PRECISE_ARRAY = "X_float64"
# A sparse segment has these in place of X: the entries in each row, and two ragged arrays of all entries.
ENTRY_COUNT_ARRAY, ENTRY_ARRAYS = "X_counts", ("X_values", "X_columns")


@dataclass(frozen=True)
class Segment:
    """The rows of one ingestion, shuffled among themselves and never changed afterwards."""

    name: str
    arrays: dict[str, ArraySpec]
    row_counts: dict[str, int]  # by split, as are the next two
    chunk_rows: dict[str, int]
    checksums: dict[str, Array]  # (chunks, arrays)
    metadata_checksums: dict[str, int]  # by path within the segment
    source_files: tuple[SourceFile, ...] = ()  # empty for frames, arrays and format 1
    precise_columns: tuple[int, ...] = ()  # the features that are read from PRECISE_ARRAY instead of X
    narrow_columns: tuple[int, ...] = ()  # those of them whose every cell is exact
    is_test_promoted: bool = False  # whether its test rows train, because later rows were appended in order

    @property
    def is_sparse(self) -> bool:
        return ENTRY_COUNT_ARRAY in self.arrays

    def get_stored_splits(self, split: str) -> tuple[str, ...]:
        """Return the groups of this segment that hold the rows of `split`."""
        return (split,) if not self.is_test_promoted else SPLITS if split == "train" else ()


@dataclass(frozen=True)
class Manifest:
    schema: Schema
    split_strategy: SplitStrategy
    test_fraction: float
    seed: int
    group_cut: int
    segments: tuple[Segment, ...]
    statistics: DatasetStatistics  # of the training rows
    notes: tuple[str, ...]
    has_copies: bool = False  # whether some training rows share a fold key with their copies
    time_column: Column | None = None  # the column that orders the split; it need not be a feature
    latest_times: dict[str, float] | None = None  # of the columns that show the order of the rows; None in format 1

    @property
    def is_sparse(self) -> bool:
        return any(segment.is_sparse for segment in self.segments)

    def count_rows(self, *splits: str) -> int:
        return sum(segment.row_counts[name] for split in splits or SPLITS for segment, name in self.list_groups(split))

    def list_groups(self, split: str) -> list[tuple[Segment, str]]:
        """Return the segment and the name of each group that holds rows of `split`, oldest first."""
        return [(segment, name) for segment in self.segments for name in segment.get_stored_splits(split)]

    def to_bytes(self) -> bytes:
        content = archive.encode(replace(self, schema=self.schema.without_plain_features()) if self.is_sparse else self)
        attributes = {
            "format_version": FORMAT_VERSION,
            "segments": [segment.name for segment in self.segments],
            "splits": {split: [f"{s.name}/{name}" for s, name in self.list_groups(split)] for split in SPLITS},
            "precise_columns": {segment.name: list(segment.precise_columns) for segment in self.segments},
            "features": self.schema.names,
            "offsets": [column.offset for column in self.schema.features],
            "classes": self.schema.classes,
            "manifest": content,
        }
        return build_group_metadata({"bochner": attributes | {"sha256": _compute_digest(attributes)}})

    @staticmethod
    def read(filesystem: Any, root: str) -> "Manifest":
        try:
            attributes = json.loads(filesystem.cat_file(f"{root}/zarr.json"))["attributes"]["bochner"]
            if attributes["format_version"] > FORMAT_VERSION:
                raise BochnerError(f"{root} has format {attributes['format_version']}. Upgrade Bochner to open it.")
            if attributes.pop("sha256") != _compute_digest(attributes):
                raise ValueError("its checksum does not match")
            manifest = archive.decode(attributes["manifest"], attributes["format_version"])
            if manifest.is_sparse:
                manifest = replace(manifest, schema=manifest.schema.with_plain_features(attributes["features"]))
            return manifest
        except (FileNotFoundError, NotADirectoryError) as error:
            raise FileNotFoundError(f"There is no finished store at {root}. Make one with `bochner ingest`.") from error
        except BochnerError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise DamagedError(f"{root}/zarr.json is damaged or is not a Bochner manifest ({error}).") from error


def is_store(filesystem: Any, root: str) -> bool:
    """Whether Bochner made this directory, be it whole, damaged or unfinished."""
    return bool(filesystem.exists(f"{root}/segments/zarr.json")) and b"bochner" in filesystem.cat_file(
        f"{root}/segments/zarr.json"
    )


def build_group_metadata(attributes: dict[str, Any]) -> bytes:
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()


def _compute_digest(attributes: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(attributes, sort_keys=True).encode()).hexdigest()
