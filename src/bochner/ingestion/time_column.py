"""The column named by `--time`. It is parsed as a feature, even if it is then dropped from the store."""

from collections import Counter
from dataclasses import replace

from bochner.data.options import IngestOptions
from bochner.data.schema import Column, Schema, find_name
from bochner.errors import BochnerError, format_suggestion
from bochner.parsing.inference import SchemaInference, infer_schema
from bochner.readers.source import Source


def resolve_time_option(source: Source, options: IngestOptions) -> tuple[IngestOptions, bool]:
    """Return options under which the time column is a date or numeric feature, and whether it is to be stored."""
    if options.time is None:
        return options, True
    if (name := find_name(options.time, source.names)) is None:
        raise BochnerError(
            f"{source.label} has no column {options.time!r}. {format_suggestion(options.time, source.names)}"
        )
    dropped = [part for item in options.drop for part in ([item] if item in source.names else item.split(","))]
    still_dropped = [item for item in dropped if find_name(item, source.names) != name]
    options = replace(options, time=name, drop=still_dropped)
    profile = SchemaInference([source], options).sample_profiles.get(name)
    counts = profile.counts if profile else Counter[str]()
    is_numeric = name in options.numeric or 2 * (counts["number"] + counts["duration"]) >= counts["present"]
    if is_numeric and name not in options.date:
        options = replace(options, numeric=[*options.numeric, name])
    else:  # also months and quarters, which could otherwise be codes
        options = replace(options, date=[*options.date, name])
    if name not in infer_schema(source, options)[0].names:
        raise BochnerError(f"The time column {name!r} cannot also be a target, an id or a weight.")
    return options, len(still_dropped) == len(dropped)


def add_time_column(schema: Schema, time: Column | None) -> Schema:
    return replace(schema, features=(*schema.features, time)) if time and time.name not in schema.names else schema


def remove_time_column(schema: Schema, time: Column) -> Schema:
    if not (features := tuple(column for column in schema.features if column.name != time.name)):
        raise BochnerError(f"No feature is left once the time column {time.name!r} is dropped.")
    return replace(schema, features=features)
