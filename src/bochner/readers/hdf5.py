"""The datasets of an HDF5 file, through soft links, external links and virtual datasets."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from math import ceil, prod
from pathlib import Path

import h5py
from fsspec.implementations.local import LocalFileSystem

from bochner.errors import BochnerError
from bochner.files import is_local
from bochner.readers.locations import InputFile
from bochner.readers.variables import CF_ATTRIBUTES, Variable

_NETCDF_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_LOCAL_ONLY = "HDF5 follows references to other files only on a local file system. Copy all the files to one."


@contextmanager
def open_hdf5(file: InputFile) -> Iterator[dict[str, Variable]]:
    with ExitStack() as stack:
        # Given a file object, HDF5 looks for the sources of virtual datasets and links in that same object.
        location = file.path if is_local(file.filesystem) else stack.enter_context(file.filesystem.open(file.path))
        root = stack.enter_context(h5py.File(location, "r"))
        yield dict(_walk_group(file, root, "", ()))


def _walk_group(
    file: InputFile, group: h5py.Group, prefix: str, ancestors: tuple[h5py.Group, ...]
) -> Iterator[tuple[str, Variable]]:
    """Unlike `Group.visit`, follow links."""
    member = file.member.strip("/")
    for name in sorted(group):
        path, link = prefix + name, group.get(name, getlink=True)
        is_external = isinstance(link, h5py.ExternalLink)
        is_unreachable = is_external and not is_local(file.filesystem)
        node = None if is_unreachable else group.get(name)
        if node is None and (member == prefix.rstrip("/") or f"{member}/".startswith(f"{path}/")):
            destination = f"{link.filename}#{link.path}" if is_external else link.path
            remedy = _LOCAL_ONLY if is_unreachable else "Restore it, or name the arrays as FILE#NAME."
            raise BochnerError(f"{file.label}: {path!r} links to {destination}, which cannot be opened. {remedy}")
        if isinstance(node, h5py.Group) and node not in (*ancestors, group):
            yield from _walk_group(file, node, f"{path}/", (*ancestors, group))
        elif isinstance(node, h5py.Dataset) and _NETCDF_DIMENSION not in str(node.attrs.get("NAME")):
            yield path, _describe_dataset(file, path, node)


def _describe_dataset(file: InputFile, path: str, dataset: h5py.Dataset) -> Variable:
    scales = dataset.dims if "DIMENSION_LIST" in dataset.attrs else []
    return Variable(
        dataset,
        {name: dataset.attrs[name] for name in CF_ATTRIBUTES if name in dataset.attrs},
        dimensions=[scale[0].name.rpartition("/")[2] if len(scale) else None for scale in scales],
        identity=dataset.id,
        is_enum=h5py.check_enum_dtype(dataset.dtype) is not None,
        verify=partial(_verify_storage, file, path, dataset),
    )


def verify_local_dataset(dataset: h5py.Dataset) -> list[str]:
    """Raise if a virtual source of an open local `dataset` is absent, and return notes on unwritten data."""
    return _verify_storage(InputFile(LocalFileSystem(), dataset.file.filename), dataset.name, dataset)


def _verify_storage(
    file: InputFile, path: str, dataset: h5py.Dataset, ancestors: tuple[h5py.Dataset, ...] = ()
) -> list[str]:
    """HDF5 reads an unwritten chunk or an absent virtual source as the fill value, without an error."""
    if not dataset.is_virtual:
        note = f"{file.label}: {path!r} has unwritten chunks, which are read as the fill value {dataset.fillvalue}."
        return [note] if _has_unwritten_chunks(dataset) else []
    prefix = f"{file.label}: the virtual dataset {path!r}"
    if dataset in ancestors:
        raise BochnerError(f"{prefix} is its own source.")
    notes: list[str] = []
    mapped_count = 0
    for region, file_name, dataset_name, _ in dataset.virtual_sources():
        if file_name != "." and not is_local(file.filesystem):
            raise BochnerError(f"{prefix} reads from {file_name}. {_LOCAL_ONLY}")
        if "%b" in file_name + dataset_name:  # a pattern, whose matches determine the shape
            return notes
        file_name, dataset_name = file_name.replace("%%", "%"), dataset_name.replace("%%", "%")
        with ExitStack() as stack:
            container = dataset.file if file_name == "." else None
            if container is None and (location := _find_source_file(file_name, dataset.file.filename)):
                container = stack.enter_context(h5py.File(location, "r"))
            if container is None or not isinstance(source := container.get(dataset_name), h5py.Dataset):
                raise BochnerError(f"{prefix} reads from {file_name}#{dataset_name}, which does not exist.")
            notes += _verify_storage(file, path, source, (*ancestors, dataset))
            is_unlimited = None in dataset.maxshape
            mapped_count += source.size if is_unlimited else region.get_select_npoints()
    if mapped_count < dataset.size:
        notes.append(f"{prefix} has cells without a source, which are read as the fill value {dataset.fillvalue}.")
    return list(dict.fromkeys(notes))


def _has_unwritten_chunks(dataset: h5py.Dataset) -> bool:
    if dataset.chunks is None:
        return dataset.size > 0 and not dataset.id.get_storage_size()
    chunk_count = prod(ceil(size / chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    return dataset.id.get_num_chunks() < chunk_count


def _find_source_file(name: str, virtual_file: str) -> Path | None:
    """Search in the order that H5Pset_virtual documents."""
    origin, path = Path(virtual_file).parent, Path(name)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(origin)).split(os.pathsep)
    relative = path.name if path.is_absolute() else path
    directories = [*map(Path, filter(None, prefixes)), origin, Path(), Path(virtual_file).resolve().parent]
    candidates = [path] * path.is_absolute() + [directory / relative for directory in directories]
    return next(filter(Path.is_file, candidates), None)
