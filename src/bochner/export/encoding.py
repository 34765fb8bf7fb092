"""A fitted preprocessor as graph nodes, from one input for each raw column to the encoded rows."""

from contextlib import suppress
from typing import Any

import numpy as np

from bochner.data.schema import UNKNOWN_CODE, Column, Schema
from bochner.export.graph import Graph, Tensor, concatenate_columns
from bochner.parsing.missing_markers import MissingMarkers
from bochner.preprocessing.calendar import CALENDAR_PERIODS, MAX_SECONDS
from bochner.preprocessing.encoder import MAX_MAGNITUDES
from bochner.preprocessing.preprocessor import Preprocessor
from bochner.preprocessing.table import AnyPreprocessor, TablePreprocessor
from bochner.preprocessing.target_statistics import TargetStatistics
from bochner.readers.cell_values import NA_VALUES
from bochner.serialization.file_format import STATISTIC_HASH_BITS, STATISTIC_LINEAR_RANGE
from bochner.types import Array

_MAX_ASINH_ARGUMENT = 1e150  # its square stays finite


def _compute_asinh(x: Tensor) -> Tensor:
    """ONNX Runtime has no Asinh for double."""
    size = x.apply("Abs").apply("Min", _MAX_ASINH_ARGUMENT)
    return (size + (size * size + 1).apply("Sqrt")).apply("Log") * x.apply("Sign")


def _list_category_codes(schema: Schema, column: Column) -> dict[str, int]:
    """A graph cannot normalize text, so it lists the usual spellings that the model takes for each category."""
    words = [word for word in column.categories if word]
    spellings = [variant for word in words for variant in (word.lower(), word.upper(), word.title(), f"{word}.")]
    for word in words:
        with suppress(ValueError, OverflowError):
            spellings += [repr(float(word)), *[str(int(float(word)))] * float(word).is_integer()]
    spellings += ["True", "False", "true", "false"]
    codes = dict(zip(spellings, schema.encode_categories(column, spellings).tolist(), strict=True))
    markers = ["", *MissingMarkers.parse(schema.missing_markers, None).as_text]
    markers += (
        [] if schema.get_matching(column) == "exact" else [v for m in NA_VALUES for v in (m, m.upper(), m.title())]
    )
    missing_code = column.categories.index("") if "" in column.categories else UNKNOWN_CODE
    known = {word: code for word, code in codes.items() if code != UNKNOWN_CODE}
    return dict.fromkeys(markers, missing_code) | known | {word: code for code, word in enumerate(column.categories)}


class _RawInputs:
    """`numbers` has a column for each feature that is not a category, and `codes` one for each that is."""

    def __init__(self, graph: Graph, schema: Schema) -> None:
        self.schema, numbers, codes = schema, [], []
        for column in schema.features:
            if column.kind == "category":
                table = _list_category_codes(schema, column)
                codes.append(
                    graph.add_input(column.name, object).map_keys(list(table), list(table.values()), UNKNOWN_CODE)
                )
            else:
                numbers.append(graph.add_input(column.name, np.float64))
        self.number_features = [j for j, column in enumerate(schema.features) if column.kind != "category"]
        self.codes: Any = concatenate_columns(codes) if codes else None
        self.numbers: Any = concatenate_columns(numbers) if numbers else None
        for marker in MissingMarkers.parse(schema.missing_markers, None).numbers:
            self.numbers = self.numbers and self.numbers.replace_where(self.numbers.compare("Equal", marker), np.nan)


def _compress_tails(x: Tensor, parameters: Array) -> Tensor:
    pivot, width, low, high, unit = parameters.T
    is_linear = x.graph.add_constant(width == 0, bool)
    x = _compute_asinh((x - pivot) / np.where(width > 0, width, 1)).replace_where(is_linear, x)
    excess = x - (inner := x.clip(low, high))
    distance = ((excess.apply("Abs") / unit + 1).apply("Log") + 1).apply("Log")
    return inner + distance * excess.apply("Sign") * unit


def _encode_plain(inputs: _RawInputs, plain: Preprocessor, dtype: Any) -> list[Tensor]:
    """The columns of `plain`, as at most one tensor."""
    parts, targets, starts = [], [], plain.column_starts
    if inputs.number_features:
        columns, is_missing = starts[inputs.number_features], inputs.numbers.apply("IsNaN", dtype=bool)
        values = inputs.numbers.replace_where(is_missing, plain.fill_values[columns])
        if tails := plain.tail_transform:
            parameters = np.tile([0, 0, -np.inf, np.inf, 1], (len(columns), 1))
            parameters[np.searchsorted(columns, tails.columns)] = tails.parameters
            values = _compress_tails(values, parameters)
        limit = MAX_MAGNITUDES[np.dtype(dtype)]
        parts.append(((values - plain.center[columns]) / plain.scale[columns]).clip(-limit, limit).cast(dtype))
        targets += columns.tolist()
        if plain.indicators:
            parts.append(is_missing.take_columns(np.searchsorted(columns, plain.indicators)).cast(dtype))
            targets += range(plain.value_column_count, plain.column_count)
    sources, codes = [], []
    for k, j in enumerate(inputs.schema.category_sizes):
        words = plain.schema.features[j].categories
        sources += [k] * len(words)
        codes += inputs.schema.encode_categories(inputs.schema.features[j], words).tolist()
        targets += range(starts[j], starts[j + 1])
    if sources:
        parts.append(inputs.codes.take_columns(sources).compare("Equal", codes).cast(dtype))
    return [concatenate_columns(parts).take_columns(np.argsort(targets))] if parts else []


def _compute_calendar_parts(seconds: Tensor) -> Tensor:
    """The month and day follow Hinnant's `civil_from_days`, whose years begin in March."""
    is_known = seconds.apply("Abs").compare("Less", MAX_SECONDS)
    seconds = seconds.replace_where(is_known.apply("Not"), 0)
    days = seconds // 86_400
    day_of_era = (days + 719_468) % 146_097
    year = (day_of_era - day_of_era // 1460 + day_of_era // 36_524 - day_of_era // 146_096) // 365
    day_of_year = day_of_era - (year * 365 + year // 4 - year // 100)
    month = (day_of_year * 5 + 2) // 153
    parts = [(month + 2) % 12, day_of_year - (month * 153 + 2) // 5, (days + 3) % 7, (seconds - days * 86_400) / 3600]
    scaled = (concatenate_columns(parts) - (CALENDAR_PERIODS - 1) / 2) * (12**0.5 / CALENDAR_PERIODS)
    return scaled * is_known.cast(np.float64)


def _count_smaller_edges(values: Tensor, edges: list[Array]) -> Tensor:
    """A binary search of each column in its own `edges`, unrolled."""
    size = 2 ** max(map(len, edges)).bit_length()
    table = np.concatenate([np.pad(own, (0, size - len(own)), constant_values=np.inf) for own in edges])
    starts = size * np.arange(len(edges))
    positions = values.compare("Less", -np.inf).cast(np.int64) + starts
    while size := size // 2:
        positions += (positions + (size - 1)).look_up(table).compare("Less", values).cast(np.int64) * size
    return positions - starts


def _locate_in_knots(values: Tensor, knots: Array) -> Tensor:
    finite = [own[np.isfinite(own)] for own in knots]
    values = values.clip(knots[:, 0], [own[-1] for own in finite])
    lower = _count_smaller_edges(values, [own[1:-1] for own in finite])
    starts = lower + knots.shape[1] * np.arange(len(knots))
    left, right = starts.look_up(knots.ravel()), (starts + 1).look_up(knots.ravel())
    return lower.cast(np.float64) + (values - left) / (right - left)


def _look_up_statistics(codes: Tensor, statistics: TargetStatistics) -> Tensor:
    hashes = codes.cast(np.uint64) @ statistics.groups.multipliers
    keys = hashes.apply("BitShift", 64 - STATISTIC_HASH_BITS, direction="RIGHT").cast(np.int64)
    keys += np.arange(len(statistics.groups)) << STATISTIC_HASH_BITS
    count = len(statistics.keys)
    rows = keys.map_keys(statistics.keys.tolist(), list(range(count)), count)
    values = rows.look_up(np.pad(statistics.values, [(0, 1), (0, 0)])).reshape_rows(statistics.column_count)
    scaled = (values - statistics.center.ravel()) / (statistics.scale.ravel() * STATISTIC_LINEAR_RANGE)
    return scaled.apply("Asinh") * STATISTIC_LINEAR_RANGE


def _encode_table(inputs: _RawInputs, table: TablePreprocessor, dtype: Any) -> Tensor:
    parts = _encode_plain(inputs, table.narrow, dtype)
    for j, kept in table.calendar_parts:
        seconds = inputs.numbers.take_columns([inputs.number_features.index(j)])
        parts += [_compute_calendar_parts(seconds).take_columns(kept).cast(dtype)] if kept else []
    dense: Any = concatenate_columns(parts).cast(np.float64) if parts else None
    codes = [inputs.codes + 1] if inputs.codes else []
    if table.bin_edges:
        columns, edges = zip(*table.bin_edges, strict=True)
        codes.append(_count_smaller_edges(dense.take_columns(columns), list(edges)))
    if table.statistics:
        parts.append(_look_up_statistics(concatenate_columns(codes), table.statistics).cast(dtype))
    if table.knots is not None:
        parts.append(_locate_in_knots(dense.take_columns(table.knot_columns), table.knots).cast(dtype))
    if table.code_counts:
        parts.append(codes[0].take_columns(table.wide_code_columns).cast(dtype))
    return concatenate_columns(parts)


def add_encoding(graph: Graph, preprocessor: AnyPreprocessor, dtype: Any) -> Tensor:
    """Add an input for each column. Returns the encoded rows, rounded to `dtype` as the model rounds them."""
    inputs = _RawInputs(graph, preprocessor.schema)
    if isinstance(preprocessor, TablePreprocessor):
        return _encode_table(inputs, preprocessor, dtype)
    return _encode_plain(inputs, preprocessor, dtype)[0]
