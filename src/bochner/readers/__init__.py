"""Opens files, frames and arrays as streaming sources."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from os import PathLike, fspath
from typing import Any

from bochner.data.options import ReadOptions
from bochner.errors import BochnerError
from bochner.readers.arff import is_arff, open_arff
from bochner.readers.arrays import find_train_test_groups, open_array, open_arrays
from bochner.readers.delimited import open_delimited
from bochner.readers.frames import is_frame, open_frame
from bochner.readers.jsonl import is_json, open_json_lines
from bochner.readers.label_files import with_labels
from bochner.readers.libsvm import is_libsvm, open_libsvm
from bochner.readers.locations import InputFile, find_files, is_commit_marker, is_zarr, reject_versioned_tables
from bochner.readers.parts import combine_parts
from bochner.readers.source import EmptySourceError, Source
from bochner.readers.tables import open_parquet, open_root
from bochner.readers.text_streams import TextFile

_MAGIC = {b"PAR1": "parquet", b"\x89HDF": "hdf5", b"\x93NUMPY": "npy", b"root\0": "root"}
_SUFFIXES = {".npz": "npz", ".h5": "hdf5", ".hdf5": "hdf5", ".libsvm": "libsvm", ".svm": "libsvm"}
_SUFFIXES |= {".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
_UNSUPPORTED_MAGIC = {b"ARROW1\0": "Arrow IPC", b"Obj\1": "Avro", b"CDF\1": "netCDF-3", b"CDF\2": "netCDF-3"}
_ARRAY_FORMATS = {"hdf5", "npy", "npz", "zarr"}


def open_sources(given: Any, options: ReadOptions, known: Collection[str] = ()) -> list[Source]:
    """Open a path, URL, glob, frame or array, or a list of them, each with its file of labels if any.

    `known` holds the column names to expect, which settles whether a first row is a header.
    Part files without rows are skipped, and those that declare their types become one source.
    """
    items = expand_sources(given)
    parts = _open_parts(items, options, known)
    if options.labels:
        plain = ReadOptions(encoding=options.encoding, decimal=options.decimal)
        labels = _open_parts(expand_sources(options.labels), plain, ())
        if len(labels) != len(parts):
            raise BochnerError(f"There are {len(parts)} sources but {len(labels)} files of labels.")
        parts = list(map(_join_labels, parts, labels))
    items = [item for item, part in zip(items, parts, strict=True) if isinstance(part, Source)]
    sources = [part for part in parts if isinstance(part, Source)]
    if empty := [part for part in parts if isinstance(part, EmptySourceError)]:
        if not sources:
            raise empty[0]
        note = f"Skipped {len(empty):,} of {len(parts):,} files as empty: {empty[0]}"
        sources[0] = replace(sources[0], notes=[*sources[0].notes, note])
    names = [name for source in sources if source.extend_columns for name in source.names] + list(known)
    return combine_parts(
        items, [source.extend_columns(names) if source.extend_columns else source for source in sources], known
    )


def expand_sources(given: Any) -> list[Any]:
    """Replace each path, URL or glob by its files. A list keeps its order."""
    items: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    paths = [fspath(item) for item in items if isinstance(item, str | PathLike)]
    # A shell expands table/* before Bochner sees it.
    is_expanded = len(paths) > 1 and not all(map(is_commit_marker, paths))
    expanded: list[Any] = []
    for item in items:
        if not isinstance(item, str | PathLike):
            expanded.append(item)
        elif not (is_expanded and is_commit_marker(fspath(item))):
            expanded += find_files(fspath(item))
    if is_expanded:
        reject_versioned_tables([item for item in expanded if isinstance(item, InputFile) and not item.root])
    return expanded


def _open_parts(items: Sequence[Any], options: ReadOptions, known: Collection[str]) -> list[Source | EmptySourceError]:
    def open_part(item: Any, options: ReadOptions) -> Source | EmptySourceError:
        try:
            return _open_source(item, options, known)
        except EmptySourceError as error:
            return error

    parts = [open_part(item, options) for item in items]
    sources = [part for part in parts if isinstance(part, Source)]
    if sources and options.header is None and not any(source.has_names for source in sources):
        # Among headerless files, a single line of text is a row and not a header.
        headerless = replace(options, header=False)
        return [p if isinstance(p, Source) else open_part(i, headerless) for i, p in zip(items, parts, strict=True)]
    return parts


def _join_labels(part: Source | EmptySourceError, labels: Source | EmptySourceError) -> Source | EmptySourceError:
    if isinstance(part, Source) and isinstance(labels, Source):
        return with_labels(part, labels)
    if isinstance(part, Source) or isinstance(labels, Source):
        empty = labels if isinstance(part, Source) else part
        raise BochnerError(f"{empty} A source and its file of labels must match row for row.")
    return part


def find_predefined_split(items: list[Any], options: ReadOptions) -> tuple[InputFile, InputFile] | None:
    """The training and test parts of a single file that comes with both."""
    if (
        len(items) == 1
        and isinstance(items[0], InputFile)
        and (format_ := _detect_format(items[0], options)) in _ARRAY_FORMATS
    ):
        return find_train_test_groups(items[0], format_)
    return None


def _detect_format(file: InputFile, options: ReadOptions) -> str:
    if options.format:
        return options.format
    if file.suffix in _SUFFIXES:
        return _SUFFIXES[file.suffix]
    if is_zarr(file):
        return "zarr"
    start = file.read_head(8)
    for magic, name in _UNSUPPORTED_MAGIC.items():
        if start.startswith(magic):
            raise BochnerError(f"{file.label} is in the {name} format, which is not supported. Save it as Parquet.")
    return next((format_ for magic, format_ in _MAGIC.items() if start.startswith(magic)), "")


def _open_source(item: Any, options: ReadOptions, known: Collection[str]) -> Source:
    if isinstance(item, Source):
        return item
    if is_frame(item):
        return open_frame(item)
    if hasattr(item, "shape"):
        return open_array(item)
    if not isinstance(item, InputFile):
        raise BochnerError(f"Cannot read rows from {type(item).__name__}. Give a path, a data frame or an array.")
    format_ = _detect_format(item, options)
    if format_ != "zarr" and item.filesystem.size(item.path) == 0:
        raise EmptySourceError(f"{item.label} has no rows.")
    if format_ in _ARRAY_FORMATS:
        return open_arrays(item, format_, options)
    if format_ in ("parquet", "root"):
        if item.is_zip:
            raise BochnerError(f"Unzip {item.label} first: this format cannot be read as a stream.")
        return open_parquet(item) if format_ == "parquet" else open_root(item)
    text = TextFile.open(item, options.encoding)
    if format_ == "jsonl" or (not format_ and is_json(text.head)):
        return open_json_lines(text)
    if format_ == "arff" or (not format_ and is_arff(text.head)):
        return open_arff(text)
    if format_ == "libsvm" or (not format_ and is_libsvm(text.head)):
        return open_libsvm(text, options, known)
    return open_delimited(text, options, known)
