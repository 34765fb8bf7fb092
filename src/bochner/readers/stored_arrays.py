"""Zarr arrays and h5py data sets that raise, instead of returning fill values, where their files are not visible."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bochner.errors import BochnerError
from bochner.redaction import redact_credentials


@dataclass(frozen=True)
class StoredArray:
    shape: tuple[int, ...]
    dtype: Any
    location: str

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _read(self, index: Any) -> Any:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        with suppress(FileNotFoundError):  # not chained, because Zarr's exceptions do not survive pickling
            return self._read(index)
        raise BochnerError(
            f"{redact_credentials(self.location)} was deleted, or a worker cannot see it. "
            "Put it on a shared file system or an object store."
        )


@dataclass(frozen=True)
class _ZarrArray(StoredArray):
    array: Any

    def _read(self, index: Any) -> Any:
        import zarr

        # Zarr returns the fill value for an absent chunk, but raises for absent metadata.
        zarr.open_array(self.array.store_path, mode="r", zarr_format=self.array.metadata.zarr_format)
        return self.array[index]


@dataclass(frozen=True)
class _Hdf5Array(StoredArray):
    """An h5py handle does not pickle, so each task opens the file."""

    name: str
    owner_pid: int

    def _read(self, index: Any) -> Any:
        import h5py

        from bochner.readers.hdf5 import verify_local_dataset

        # The owner may hold a write lock. Within one process, HDF5 requires the same `locking` for every handle.
        with h5py.File(self.location, "r", locking=None if os.getpid() == self.owner_pid else False) as file:
            verify_local_dataset(dataset := file[self.name])  # HDF5 reads an absent virtual source as the fill value
            return dataset[index]


def is_stored_array(value: Any) -> bool:
    """Whether `value` is a Zarr array or an h5py data set."""
    return hasattr(type(value), "chunks") and (hasattr(type(value), "store_path") or hasattr(type(value), "file"))


def wrap_stored_array(array: Any) -> Any:
    """Return an equivalent of a Zarr array or an h5py data set that any worker can read safely."""
    if hasattr(type(array), "file"):
        array.file.flush()
        if array.file.driver not in ("sec2", "windows"):  # no path leads to it
            return array[()]
        return _Hdf5Array(array.shape, array.dtype, os.path.abspath(array.file.filename), array.name, os.getpid())
    import zarr
    from zarr.storage import LocalStore, StorePath

    if isinstance(array.store, LocalStore):  # workers may have another working directory
        store = LocalStore(array.store.root.absolute(), read_only=True)
        array = zarr.Array(zarr.AsyncArray(array.metadata, StorePath(store, array.path)))
    return _ZarrArray(array.shape, array.dtype, str(array.store_path), array)
