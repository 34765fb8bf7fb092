"""The versioned, pickle-free file behind models and checkpoints.

It is a zip of `header.json` and `.npy` arrays. The header may name only the classes of `file_format` and those marked
`@archived`. Loading fills in their attributes without calling anything, so opening a file runs no code from it.
"""

import errno
import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike, fspath
from typing import Any

import numpy as np

from bochner.errors import BochnerError, DamagedError
from bochner.files import locate, open_atomic_file
from bochner.serialization.file_format import FORMAT_VERSION
from bochner.serialization.stored_classes import archived as archived
from bochner.serialization.stored_classes import export_instance, restore_instance
from bochner.types import Array, Location

_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


def encode(value: Any, keep: Callable[[Array], Any] = lambda array: array.tolist()) -> Any:
    """Turn `value` into JSON data. `keep` stores an array and returns what stands for it."""
    match value:
        case np.generic():
            return encode(value.item())
        case float() if not math.isfinite(value):
            return {"$float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case PathLike():
            return fspath(value)
        case np.ndarray() if value.dtype == object:
            return {"$objects": encode(value.tolist())}
        case np.ndarray():
            return {"$array": keep(value), "dtype": value.dtype.str, "shape": value.shape}
        case _ if getattr(value, "format", None) == "csr":
            return {"$csr": encode([value.data, value.indices, value.indptr], keep), "shape": value.shape}
        case list():
            return [encode(item, keep) for item in value]
        case tuple():
            return {"$tuple": encode(list(value), keep)}
        case dict():
            return {"$dict": [[encode(key), encode(item, keep)] for key, item in value.items()]}
    class_name, fields = export_instance(value)
    return {"$class": class_name, "fields": {name: encode(item, keep) for name, item in fields.items()}}


def decode(data: Any, version: int = FORMAT_VERSION, fetch: Callable[[Any], Any] = lambda values: values) -> Any:
    """The inverse of `encode`, for data of that format `version`."""
    match data:
        case None | int() | float() | str():
            return data
        case list():
            return [decode(item, version, fetch) for item in data]
        case {"$float": text}:
            return float(text)
        case {"$objects": items}:
            return np.array(decode(items, version), dtype=object)
        case {"$array": reference, "dtype": dtype, "shape": shape}:
            return np.asarray(fetch(reference), dtype=dtype).reshape(shape)
        case {"$csr": parts, "shape": shape}:
            from scipy import sparse

            matrix = sparse.csr_array(tuple(decode(parts, version, fetch)), shape=tuple(shape))
            matrix.check_format()
            return matrix
        case {"$tuple": items}:
            return tuple(decode(items, version, fetch))
        case {"$dict": pairs}:
            return {decode(key): decode(item, version, fetch) for key, item in pairs}
        case {"$class": name, "fields": fields}:
            return restore_instance(name, {key: decode(item, version, fetch) for key, item in fields.items()}, version)
    raise ValueError(f"it has an unknown tag in {list(data)}")


def save(location: Location, kind: str, content: Any, *, overwrite: bool, summary: Any = None) -> None:
    """Write `content` atomically. `summary` is plain JSON that `read_summary` returns cheaply."""
    with open_atomic_file(location, overwrite) as file, zipfile.ZipFile(file, "w") as bundle:

        def store_array(array: Array) -> str:
            name = f"{len(bundle.filelist)}.npy"
            with bundle.open(name, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
            return name

        header = {"kind": kind, "format_version": FORMAT_VERSION, "summary": summary}
        bundle.writestr(zipfile.ZipInfo("header.json"), json.dumps(header | {"content": encode(content, store_array)}))


def load(location: Location, kind: str) -> Any:
    with _open_archive(location, kind) as (bundle, header):

        def fetch(name: str) -> Array:
            with bundle.open(name) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
                if member.read(1):  # the zip checksum is only compared at the end of a member
                    raise ValueError(f"{name} is longer than its array")
                return array

        return decode(header["content"], header["format_version"], fetch)


def read_summary(location: Location, kind: str) -> Any:
    with _open_archive(location, kind) as (_, header):
        return header["summary"] | {"format_version": header["format_version"]}


@contextmanager
def _open_archive(location: Location, kind: str) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    filesystem, path = locate(location)
    if not filesystem.isfile(path):
        raise FileNotFoundError(f"There is no {kind} file at {path}.")
    with filesystem.open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as bundle:
                header = json.loads(bundle.read("header.json"))
                if header["kind"] != kind:
                    raise BochnerError(f"{path} is a {header['kind']}, not a {kind}.")
                if header["format_version"] > FORMAT_VERSION:
                    raise BochnerError(f"{path} has format {header['format_version']}. Upgrade Bochner to open it.")
                yield bundle, header
        except BochnerError:
            raise
        except _CORRUPTION_ERRORS as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # the storage failed
                raise
            raise DamagedError(f"{path} is damaged or is not a Bochner {kind} ({error}).") from error
