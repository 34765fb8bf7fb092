"""Temporary local files and directories that a later run removes if their process was killed."""

import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def reserve_temporary_path(directory: str, prefix: str, suffix: str) -> Iterator[str]:
    """Yield an unused path, and remove what is there afterwards. A lock file shows that its owner is alive."""
    from filelock import FileLock

    name_pattern = re.compile(rf"({re.escape(prefix)}[0-9a-f]{{8}})({re.escape(suffix)}|\.lock)")
    stems = {match[1] for match in map(name_pattern.fullmatch, os.listdir(directory)) if match}
    for stem in (os.path.join(directory, name) for name in stems):
        with suppress(OSError), FileLock(f"{stem}.lock", blocking=False):  # a timeout, or another user's file
            _remove_paths(stem + suffix, f"{stem}.lock")

    stem = os.path.join(directory, prefix + uuid.uuid4().hex[:8])
    try:
        with FileLock(f"{stem}.lock"):
            yield stem + suffix
    finally:
        _remove_paths(stem + suffix, f"{stem}.lock")


def _remove_paths(*paths: str) -> None:
    for path in paths:
        with suppress(OSError):
            (shutil.rmtree if os.path.isdir(path) else os.remove)(path)


@contextmanager
def create_temporary_directory() -> Iterator[str]:
    """A private directory in Dask's `temporary-directory`, which can be set to one that the workers see."""
    import dask

    parent = os.path.abspath(dask.config.get("temporary-directory", None) or tempfile.gettempdir())
    with reserve_temporary_path(parent, "bochner-", ".tmp") as path:
        os.mkdir(path, 0o700)
        yield path
