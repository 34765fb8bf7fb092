"""One Arrow type for a column whose type differs between files."""

from collections.abc import Iterable

import pyarrow as pa


def merge_types(types: Iterable[pa.DataType]) -> pa.DataType:
    """Return the type that Arrow promotes `types` to, or string if there is none. Dictionaries are decoded."""
    distinct = {type_.value_type if pa.types.is_dictionary(type_) else type_ for type_ in types} - {pa.null()}
    if len(distinct) < 2:
        return next(iter(distinct), pa.null())
    if pa.uint64() in distinct and all(map(pa.types.is_integer, distinct)):
        return pa.decimal128(20)  # holds int64 and uint64 exactly
    if all(pa.types.is_timestamp(type_) or pa.types.is_date(type_) for type_ in distinct):
        time_zones = {getattr(type_, "tz", None) for type_ in distinct}
        # Arrow would choose nanoseconds, whose range ends in 2262.
        return pa.timestamp("us", time_zones.pop() if len(time_zones) == 1 else "UTC")
    try:
        schemas = [pa.schema([("column", type_)]) for type_ in sorted(distinct, key=str)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return pa.string()


def merge_column_types(schemas: Iterable[Iterable[tuple[str, pa.DataType]]]) -> dict[str, pa.DataType]:
    """Return the unified type of each column, in order of first appearance."""
    types: dict[str, set[pa.DataType]] = {}
    for schema in schemas:
        for name, type_ in schema:
            types.setdefault(name, set()).add(type_)
    return {name: merge_types(found) for name, found in types.items()}
