"""Finding the column of a source that corresponds to each column of a schema."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from bochner.data.schema import Schema, find_name, normalize_name
from bochner.errors import BochnerError, format_names
from bochner.readers.source import Source


def match_columns(source: Source, schema: Schema, keep: Sequence[str] = ()) -> dict[str, str]:
    """The source's name for each column that it has: by name where both sides have names, and otherwise by position."""
    roles = {schema.group: source.group, schema.weight: source.weight}
    declared = {model_name: source_name for model_name, source_name in roles.items() if model_name and source_name}
    kept = {name: found for name in keep if (found := find_name(name, source.names))}
    expected = dict.fromkeys([*(schema.source_columns or schema.names), *filter(None, roles)])
    by_name = _match_names(expected, source.names)
    # An array file is unnamed because of its matrix, but its vectors have names.
    has_same_names = source.is_typed and {*source.names, *schema.targets} == set(schema.source_columns)
    if has_same_names or (source.has_names and (schema.has_names or all(name in by_name for name in schema.names))):
        return kept | declared | by_name

    untargeted = [name for name in schema.source_columns if name not in schema.targets and name not in declared]
    layouts = [untargeted, schema.names, list(schema.source_columns), [*schema.names, *schema.targets]]
    columns = [name for name in source.names if name not in (source.group, source.weight)]
    if source.targets:  # the format says which columns are not features
        columns, layouts = [name for name in columns if name not in source.targets], layouts[:2]
        declared |= dict(zip(schema.targets, source.targets, strict=False))
    fitting = [layout for layout in layouts if len(layout) == len(columns)]
    if not fitting:
        raise BochnerError(
            f"{source.label} has {len(columns)} columns, where {len(untargeted or schema.names)} are expected "
            "besides the target. Without names on both sides, columns are matched by position."
        )
    return kept | dict(zip(fitting[0], columns, strict=True)) | declared


def _match_names(expected: dict[str, None], available: Sequence[str]) -> dict[str, str]:
    """Exact matches, then names that differ in case or spacing alone where each side has only one such name left."""
    matches = {name: name for name in available if name in expected}
    model_name = _group_by_key(name for name in expected if name not in matches)
    source_name = _group_by_key(name for name in available if model_name and name not in matches)
    return matches | {
        names[0]: source_name[key][0] for key, names in model_name.items() if len(names) == len(source_name[key]) == 1
    }


def _group_by_key(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[normalize_name(name)].append(name)
    return groups


def describe_absent_columns(source: Source, absent: Sequence[str]) -> str:
    message = f"{source.label} lacks {format_names(absent)}."
    keys = {normalize_name(name) for name in absent}
    if similar := [name for name in source.names if normalize_name(name) in keys]:
        message += f" A match with {format_names(similar)} would be ambiguous; use the exact names."
    return f"{message} Its columns are {format_names(source.names)}."
