"""Cells as people write them, turned into numbers, dates and words."""

import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bochner.readers.arrow_types import UNITS_PER_SECOND, cast_to_text, decode_dictionary, is_date, is_text
from bochner.readers.time_zones import find_zone_names, normalize_time_zones
from bochner.types import Array

NA_VALUES = ("", "?", "nan", "null", "n/a", "#n/a", "<na>")
NUMERIC_NA_VALUES = (*NA_VALUES, "na", "none", "nat", "-", "–", "—", "\\n")
_BOOLEAN_DIGITS = {"true": "1", "false": "0"}
NUMBER_PATTERN = (  # for both Python and Arrow (RE2), which has no \u escape
    r"(?i)^(?:\(?[-+−]?[$€£¥]? ?[-+−]?(\d+([.,]\d*)?|[.,]\d+|\d{1,3}("
    "[.,'’\u00a0\u202f ]"
    r"\d{3})+([.,]\d*)?)([eE][-+]?\d+)?"
    "[ \u00a0]?"
    r"[%$€£¥]?[-)]?|[-+]?inf(inity)?|true|false)$"
)
_FORMATTED_NUMBER = re.compile(NUMBER_PATTERN)
DURATION_PATTERN = r"^-?\d+ days( \+?\d\d:\d\d:\d\d(\.\d+)?)?$"  # as pandas writes a timedelta
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*\.?"
_DAY_AND_MONTH = r"^(\d\d?)([-/.])(\d\d?)[-/.](?:\d\d|\d{4})(?:$|[ T,])"
DATE_PATTERN = (
    rf"^\d{{4}}[-/.]\d\d?[-/.]\d\d?(?:$|[ T])|{_DAY_AND_MONTH}"
    rf"|^(?:[A-Za-z]+,? )?(?:\d\d?(?:st|nd|rd|th|\.)?[- ]{_MONTH}|{_MONTH} \d\d?(?:st|nd|rd|th)?),?[- ]\d\d"
)
# Months and quarters. They are dates only in a column that is declared to hold dates.
_PERIOD_PATTERN = rf"^(?:\d{{4}}(?:[-/M]\d\d?|[- ]?Q[1-4])|{_MONTH}[- ]\d{{4}})$"


@dataclass
class CellConversionError(Exception):
    row: int
    problem: str


def is_formatted_number(cell: str) -> bool:
    return _FORMATTED_NUMBER.fullmatch(cell.strip()) is not None


def is_plain_number(cell: str) -> bool:
    return re.fullmatch(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)", cell, re.IGNORECASE) is not None


def trim_and_mask(column: pa.Array, missing_markers: Sequence[str]) -> pa.Array:
    """The cells as text without surrounding blanks, null where they hold one of `missing_markers` in any case."""
    text = pc.utf8_trim_whitespace(cast_to_text(column))
    if (pc.min(pc.binary_length(text)).as_py() or 0) > max(
        (len(marker.encode()) for marker in missing_markers), default=-1
    ):
        return text
    if not any(map(str.isdecimal, missing_markers)) and pc.all(pc.ascii_is_decimal(text)).as_py():
        return text
    return pc.if_else(
        pc.is_in(pc.utf8_lower(text), pa.array([marker.lower() for marker in missing_markers], pa.string())), None, text
    )


def encode_distinct(column: pa.Array) -> tuple[Array, pa.Array]:
    """Each row's index among the distinct values (-1 if null), and those values as text in order of appearance."""
    if pa.types.is_dictionary(column.type):  # its dictionary may have unused entries
        encoded = column.indices.dictionary_encode()
        distinct = column.dictionary.take(encoded.dictionary)
    else:
        encoded = (column.cast(pa.string()) if pa.types.is_null(column.type) else column).dictionary_encode()
        distinct = encoded.dictionary
    return encoded.indices.fill_null(-1).to_numpy(), cast_to_text(distinct)


def merge_distinct(indices: Array, distinct: pa.Array) -> tuple[Array, list[str]]:
    """Re-encode rows after their distinct values have been edited, which may have made some equal or null."""
    encoded = distinct.dictionary_encode()
    return np.append(encoded.indices.fill_null(-1).to_numpy(), np.int32(-1))[indices], encoded.dictionary.to_pylist()


def dictionary_encode_column(column: pa.Array, missing_markers: Sequence[str]) -> tuple[Array, list[str]]:
    """The distinct words of a column in order of appearance, and each row's position among them (-1 if missing)."""
    indices, distinct = encode_distinct(column)
    return merge_distinct(indices, trim_and_mask(distinct, missing_markers))


def parse_numbers(column: pa.Array, decimal: str | None, marks: Sequence[str]) -> Array:
    """Float64 values, NaN where missing. `decimal` is None when the file has not shown its decimal mark."""
    if is_text(column):
        column = trim_and_mask(column, (*NUMERIC_NA_VALUES, *marks))
        try:
            column = _parse_formatted_numbers(column, decimal) if decimal == "," else column.cast(pa.float64())
        except pa.ArrowInvalid:
            column = _parse_formatted_numbers(column, decimal)
    return decode_dictionary(column).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _parse_durations(text: pa.Array) -> pa.Array:
    import pandas as pd

    seconds = pa.array(pd.to_timedelta(text.to_pandas(), errors="coerce").dt.total_seconds(), from_pandas=True)
    _reject_cells(pc.and_(text.is_valid(), seconds.is_null()), "is not a valid duration.")
    return seconds


def _parse_formatted_numbers(text: pa.Array, decimal: str | None) -> pa.Array:
    """Numbers with thousands separators, currency signs, per cent signs or accountants' minus signs, and booleans."""
    if pc.all(pc.match_substring_regex(text, DURATION_PATTERN)).as_py():
        return _parse_durations(text)
    text = pc.replace_substring(pc.utf8_lower(text), "−", "-")
    for word, digit in _BOOLEAN_DIGITS.items():
        text = pc.if_else(pc.equal(text, word), digit, text)
    text = pc.replace_substring_regex(text, r"^\((.*)\)$|^(.+)-$", r"-\1\2")
    percent = pc.ends_with(text, "%")
    text = pc.replace_substring_regex(text, "^([-+]?)[$€£¥] ?|[ \u00a0]?[%$€£¥]$", r"\1")
    if decimal is None:
        doubtful = pc.match_substring_regex(text, r"^[-+]?[1-9]\d{0,2},\d{3}$")
        _reject_cells(
            doubtful, "could have a decimal comma or a thousands separator. Pass `decimal='.'` or `decimal=','`"
        )
        text = pc.replace_substring_regex(text, r"^([^.,]*),(\d*(e[-+]?\d+)?)$", r"\1.\2")
    point, separator = (",", ".") if decimal == "," else (".", ",")
    group = f"[{separator}'’\u00a0\u202f ]"
    digits = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)([{point}]\d*)?|[{point}]\d+"
    valid = pc.match_substring_regex(text, rf"^[-+]?(({digits})(e[-+]?\d+)?|inf|infinity)$")
    _reject_cells(
        pc.invert(valid),
        "is not a number. Correct it, declare it with `missing=...`, or pass `categorical=...`, `drop=...` or "
        "`decimal=...`.",
    )
    values = pc.replace_substring(pc.replace_substring_regex(text, group, ""), point, ".").cast(pa.float64())
    return pc.if_else(percent, pc.divide(values, 100.0), values)


def _reject_cells(bad: pa.Array, problem: str) -> None:
    if (row := pc.index(bad, True).as_py()) >= 0:
        raise CellConversionError(row, problem)


def find_date_orders(text: pa.Array) -> frozenset[str]:
    """The evidence in dates such as 13/01/2024: "dmy" or "mdy" where a cell proves it, and "dotted" or "undotted"."""
    text = text.filter(pc.match_substring_regex(text, _DAY_AND_MONTH))
    patterns = {
        "dmy": r"^(1[3-9]|[23]\d)[-/.](0?\d|1[0-2])[-/.]",
        "mdy": r"^(0?\d|1[0-2])[-/.](1[3-9]|[23]\d)[-/.]",
        "dotted": r"^\d\d?\.",
        "undotted": r"^\d\d?[-/]",
    }
    found = (key for key, pattern in patterns.items() if pc.any(pc.match_substring_regex(text, pattern)).as_py())
    return frozenset(found if len(text) else ())


def choose_date_order(evidence: Collection[str]) -> str | None:
    """The order that the evidence of `find_date_orders` proves, or None if it proves neither or both."""
    if proven := [order for order in ("dmy", "mdy") if order in evidence]:
        return proven[0] if len(proven) == 1 else None
    return "dmy" if "dotted" in evidence and "undotted" not in evidence else None  # dots imply day first


def parse_dates(column: pa.Array, order: str | None, marks: Sequence[str]) -> Array:
    """Seconds since 1970 UTC, NaN where missing. Times without a zone are taken as UTC."""
    if is_date(column):
        return _to_epoch_seconds(decode_dictionary(column))
    if not is_text(column):
        return parse_numbers(column, ".", marks)
    text = trim_and_mask(column, (*NUMERIC_NA_VALUES, *marks))
    try:
        return _to_epoch_seconds(text.cast(pa.timestamp("us")))
    except pa.ArrowInvalid:
        pass
    is_date_like = pc.match_substring_regex(text, f"{DATE_PATTERN}|{_PERIOD_PATTERN}")
    _reject_cells(pc.invert(is_date_like), "is not a date. Correct it, or pass `missing=...`.")
    text = normalize_time_zones(pc.replace_substring_regex(text, r"^(\d{4})[/M](\d\d?)$", r"\1-\2"))
    for quarter in range(1, 5):
        text = pc.replace_substring_regex(text, rf"^(\d{{4}})[- ]?Q{quarter}$", rf"\1-{3 * quarter - 2:02}")
    _reject_cells(
        find_zone_names(text), "has an unknown or ambiguous time zone. Write it as an offset, such as +05:30."
    )
    day_and_month = pc.match_substring_regex(text, _DAY_AND_MONTH)
    if order not in ("dmy", "mdy"):
        _reject_cells(day_and_month, "could be day/month or month/day. Pass `date_order='dmy'` or `date_order='mdy'`.")
    # With the year in front no parser swaps day and month behind our back.
    month_day = r"\2-\1" if order == "dmy" else r"\1-\2"
    for year, century in [(r"\d{4}", ""), (r"[0-5]\d|6[0-8]", "20"), (r"\d\d", "19")]:
        pattern = rf"^(\d\d?)[-/.](\d\d?)[-/.]({year})($|[ T,])"
        text = pc.replace_substring_regex(text, pattern, rf"{century}\3-{month_day}\4")
    parsed = _parse_timestamps(text)
    _reject_cells(
        pc.and_(text.is_valid(), parsed.is_null()), "is not a valid date. Correct it, or check `date_order=...`."
    )
    return _to_epoch_seconds(parsed)


def _parse_timestamps(text: pa.Array) -> pa.Array:
    import pandas as pd

    # One cell with nanoseconds would make pandas reject every date outside the years 1677 to 2262.
    cells = pc.replace_substring_regex(text, r"(:\d\d\.\d{6})\d+", r"\1").to_pandas()
    parsed = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        rest = pd.to_datetime(cells[parsed.isna()], format="mixed", utc=True, errors="coerce").dt.as_unit("us")
    return pa.array(parsed.fillna(rest))


def _to_epoch_seconds(column: pa.Array) -> Array:
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    elif column.type.unit == "ns":  # text is parsed to microseconds, and must give the same value
        column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
    return parse_numbers(column.cast(pa.int64()), ".", ()) / UNITS_PER_SECOND[column.type.unit]
