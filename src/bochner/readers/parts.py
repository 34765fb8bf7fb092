"""Part files read as one table: with their partition columns, and with the union of their columns and types."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import pyarrow as pa

from bochner.data.schema import normalize_name
from bochner.errors import BochnerError, format_names
from bochner.readers.column_types import merge_column_types
from bochner.readers.hive import read_partition_columns
from bochner.readers.locations import InputFile
from bochner.readers.source import RawBatch, Source, SourcePartition


@dataclass(frozen=True)
class _ConformedPartition:
    label: str
    constants: dict[str, pa.Scalar]  # the columns to add
    renames: dict[str, str]
    types: dict[str, pa.DataType]  # the columns to cast, by new name
    file_fraction: float
    partition: SourcePartition

    @property
    def source_fraction(self) -> float:
        return self.partition.source_fraction * self.file_fraction

    def read_batch(self, numeric: Collection[str]) -> RawBatch:
        cells = self.partition.read_batch(numeric)
        names = [self.renames.get(name, name) for name in cells.table.column_names]
        columns = dict(zip(names, cells.table.columns, strict=True))
        columns |= {name: pa.repeat(value, len(cells)) for name, value in self.constants.items()}
        for name, type_ in self.types.items():
            try:
                columns[name] = columns[name].cast(type_, safe=not pa.types.is_timestamp(type_))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
                raise BochnerError(
                    f"{self.label}, column {name!r}: its type {columns[name].type} cannot be converted to {type_}, "
                    f"which the other files require ({error}). Write all files with one schema."
                ) from None
        return replace(cells, table=pa.table(columns))


def combine_parts(items: Sequence[Any], sources: Sequence[Source], known: Collection[str]) -> list[Source]:
    """Return the tables that `sources` form. `items` holds the file, frame or array of each source."""
    files = [item for item in items if isinstance(item, InputFile)]
    if len(files) < len(items):
        return list(sources)
    partition_columns = read_partition_columns(files, known)
    sources = [_add_hive_columns(source, partition_columns, index) for index, source in enumerate(sources)]
    if len(sources) == 1:
        return sources

    def get_table_key(part: tuple[InputFile, Source]) -> tuple[Any, ...]:
        """Files that are named one by one form a table only if their columns are the same."""
        file, source = part
        is_typed = source.column_types.keys() == set(source.names)
        return is_typed, source.has_names, file.root or frozenset(map(normalize_name, source.names))

    combined = []
    for (is_typed, is_named, _), group in groupby(zip(files, sources, strict=True), get_table_key):
        parts = [source for _, source in group]
        if len(parts) > 1 and is_typed:
            parts = [_concatenate(parts)]
        elif len(parts) > 1 and is_named:
            parts = _add_absent_columns(parts)
        combined += parts
    return combined


def _add_constants(source: Source, constants: dict[str, pa.Scalar]) -> Source:
    if not constants:
        return source
    conform = partial(_ConformedPartition, source.label, constants, {}, {}, 1)
    return replace(
        source,
        names=[*source.names, *constants],
        iter_partitions=lambda: map(conform, source.iter_partitions()),
        files=[file.map_partitions(conform) for file in source.files],
        read_head=lambda count: map(conform, source.iter_head(count)),
    )


def _add_hive_columns(source: Source, partition_columns: dict[str, pa.Array], index: int) -> Source:
    if not partition_columns:
        return source
    own_keys = set(map(normalize_name, source.names))  # some writers also keep the column in the file
    constants = {
        name: column[index] for name, column in partition_columns.items() if normalize_name(name) not in own_keys
    }
    types = {name: value.type for name, value in constants.items()}
    return replace(
        _add_constants(source, constants),
        categorical=source.categorical | {name for name, type_ in types.items() if type_ == pa.string()},
        column_types=source.column_types and source.column_types | types,
    )


def _match_names(parts: Sequence[Source]) -> list[dict[str, str]]:
    """Return for each part the table's name of each column, which is its first spelling."""
    table_names: dict[str, None] = {}
    spellings: dict[str, str] = {}
    matches = []
    for part in parts:
        own = set(part.names)
        match = {
            name: name if name in table_names else spellings.get(normalize_name(name), name) for name in part.names
        }
        matches.append({name: name if found in own else found for name, found in match.items()})
        for name in matches[-1].values():
            if name not in table_names:
                table_names[name] = None
                spellings.setdefault(normalize_name(name), name)
    return matches


def _find_absent_columns(matches: Sequence[dict[str, str]]) -> list[list[str]]:
    names = dict.fromkeys(name for match in matches for name in match.values())
    present = (set(match.values()) for match in matches)
    return [[name for name in names if name not in own] for own in present]


def _describe_absent_columns(parts: Sequence[Source], absent: Sequence[list[str]]) -> list[str]:
    labels = [part.label for part, names in zip(parts, absent, strict=True) if names]
    names = format_names(dict.fromkeys(name for names in absent for name in names))
    note = f"Columns absent from {len(labels):,} of {len(parts):,} files are read as missing values there: {names}"
    return [f"{note} (first in {label})." for label in labels[:1]]


def _add_absent_columns(parts: list[Source]) -> list[Source]:
    """Text files stay separate sources, because each has its own decimal mark and date order."""
    absent = _find_absent_columns(_match_names(parts))
    if all(absent):  # a renamed column or an unrelated file, which the parser reports
        return parts
    null = pa.scalar(None, pa.string())
    first, *others = (_add_constants(p, dict.fromkeys(names, null)) for p, names in zip(parts, absent, strict=True))
    return [replace(first, notes=first.notes + _describe_absent_columns(parts, absent)), *others]


def _concatenate(parts: list[Source]) -> Source:
    """Return one source, so that type inference does not depend on where the first file ends."""
    matches = _match_names(parts)
    absent = _find_absent_columns(matches)
    part_types = [{m[name]: part.column_types[name] for name in m} for part, m in zip(parts, matches, strict=True)]
    types = merge_column_types(own.items() for own in part_types)
    row_count = sum(part.row_count or 0 for part in parts)
    conformers = []
    for part, match, own_types, absent_names in zip(parts, matches, part_types, absent, strict=True):
        nulls = {name: pa.scalar(None, types[name]) for name in absent_names}
        casts = {name: types[name] for name, type_ in own_types.items() if type_ != types[name]}
        fraction = (part.row_count or 0) / row_count
        conformers.append((part, partial(_ConformedPartition, part.label, nulls, match, casts, fraction)))
    files = [file.map_partitions(conform) for part, conform in conformers for file in part.files]
    return replace(
        parts[0],
        names=list(types),
        iter_partitions=lambda: (conform(own) for part, conform in conformers for own in part.iter_partitions()),
        files=files if all(part.files for part in parts) else [],
        read_head=lambda count: (conform(own) for part, conform in conformers for own in part.iter_head(count)),
        categorical={match[name] for part, match in zip(parts, matches, strict=True) for name in part.categorical},
        column_types=types,
        notes=[note for part in parts for note in part.notes] + _describe_absent_columns(parts, absent),
        row_count=row_count,
    )
