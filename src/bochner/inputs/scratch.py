"""A temporary directory that the workers can read."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from os.path import isdir

from bochner.engine.selection import get_active_executor
from bochner.errors import BochnerError
from bochner.temporary_paths import create_temporary_directory


@contextmanager
def create_shared_temporary_directory() -> Iterator[str]:
    """Create a directory in Dask's `temporary-directory`, and raise if a worker cannot see it."""
    with create_temporary_directory() as path:
        if not all(get_active_executor().run_on_all_workers(partial(isdir, path)).values()):
            raise BochnerError(
                f"The workers cannot see the temporary directory {path}. Set Dask's temporary-directory "
                "(DASK_TEMPORARY_DIRECTORY) in this process to a directory on a shared file system."
            )
        yield path
