"""The record that a segment keeps of the files it was ingested from."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from bochner.readers.locations import InputFile, is_zarr
from bochner.redaction import redact_credentials

PREFIX_BYTES = 4096


@dataclass(frozen=True)
class SourceFile:
    """Equal records denote the same unmodified file. An equal path or prefix alone is a reason to compare rows."""

    path: str  # without credentials
    version: str  # digest of the size and the modification time or ETag; empty if the file system reports neither
    prefix_size: int
    prefix_digest: str  # of the first `prefix_size` decompressed bytes


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def read_prefix(file: InputFile) -> bytes:
    return b"" if is_zarr(file) else file.read_head(PREFIX_BYTES)


def describe_file(file: InputFile, prefix: bytes) -> SourceFile:
    filesystem = file.filesystem
    entries = filesystem.find(file.path, detail=True).values() if not prefix else [filesystem.info(file.path)]
    versions = sorted(map(_get_version, entries))
    version = compute_digest(" ".join(versions).encode()) if versions and all(versions) else ""
    return SourceFile(redact_credentials(file.label), version, len(prefix), compute_digest(prefix))


def describe_files(items: Iterable[Any]) -> tuple[SourceFile, ...]:
    """Return a record for each file in `items`. Frames and arrays have none."""
    return tuple(describe_file(item, read_prefix(item)) for item in items if isinstance(item, InputFile))


def _get_version(entry: dict[str, Any]) -> str:
    modified = next((entry[key] for key in ("ETag", "etag", "mtime", "created") if entry.get(key)), None)
    return f"{entry['size']}:{modified}" if modified else ""
