"""Reducing Arrow's many column types to numbers, timestamps and text."""

import uuid

import pyarrow as pa
import pyarrow.compute as pc

UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def get_value_type(column: pa.Array) -> pa.DataType:
    return column.type.value_type if pa.types.is_dictionary(column.type) else column.type


def is_text(column: pa.Array) -> bool:
    return str(get_value_type(column)).removeprefix("large_").startswith(("string", "binary", "fixed_size_binary"))


def is_date(column: pa.Array) -> bool:
    return pa.types.is_date(get_value_type(column)) or pa.types.is_timestamp(get_value_type(column))


def is_unsupported(column: pa.Array) -> bool:
    return pa.types.is_nested(get_value_type(column)) or pa.types.is_interval(get_value_type(column))


def decode_dictionary(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def normalize_column(column: pa.Array) -> pa.Array:
    """Convert durations to seconds, periods to timestamps, and intervals and UUIDs to the text that pandas writes."""
    type_ = column.type
    if pa.types.is_dictionary(type_):
        dictionary = normalize_column(column.dictionary)
        return pa.DictionaryArray.from_arrays(column.indices, dictionary, safe=False)
    if pa.types.is_duration(type_):
        return pc.divide(column.cast(pa.int64()).cast(pa.float64(), safe=False), float(UNITS_PER_SECOND[type_.unit]))
    if not isinstance(type_, pa.BaseExtensionType):
        return column
    if type_.extension_name == "pandas.period":
        return pa.array(column.to_pandas().dt.to_timestamp(), from_pandas=True)
    if type_.extension_name == "pandas.interval":
        intervals = column.to_pandas().astype("category")
        names = pa.array([str(interval) for interval in intervals.cat.categories], pa.string())
        codes = intervals.cat.codes.to_numpy()
        return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), names)
    if type_.extension_name == "arrow.uuid":
        return pa.array([raw and str(uuid.UUID(bytes=raw)) for raw in column.storage.to_pylist()], pa.string())
    return normalize_column(column.storage)


def cast_to_text(column: pa.Array) -> pa.Array:
    """The cells as strings. A binary value that is not UTF-8 is written in hexadecimal."""
    column = decode_dictionary(column)
    if "binary" in str(column.type) and is_text(column):
        try:
            return column.cast(pa.string())
        except pa.ArrowInvalid:
            return pa.array([raw and _decode_bytes(raw) for raw in column.to_pylist()], pa.string())
    text = column.cast(pa.string())
    if pa.types.is_time(column.type) or pa.types.is_timestamp(column.type):  # the unit must not show in the text
        text = pc.replace_substring_regex(text, r"\.0+$|(\.\d{6})000$", r"\1")
    return text


def _decode_bytes(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return f"0x{raw.hex()}"
