"""The rules that turn a column's profile into its kind, and a target's profile into the task."""

import re
from typing import Literal

import numpy as np
import pyarrow as pa

from bochner.data.limits import MAX_CATEGORIES, MAX_ID_BYTES
from bochner.data.options import Task
from bochner.data.schema import ColumnKind
from bochner.parsing.profiles import ColumnProfile
from bochner.readers import cell_values

InferredKind = ColumnKind | Literal["id", "free text", "nested values"]
_MAX_LOW_CARDINALITY = 20  # this few whole numbers are classes, however they are spaced
_MAX_INFERRED_CLASSES = 1_000
_MAX_INVALID_CELL_COUNT = 2  # up to this many words among numbers are bad cells
_MAX_INVALID_CELL_FRACTION = 0.02
_MIN_ID_FRACTION = 0.9  # of distinct values among the cells
_MAX_INFERRED_CATEGORIES = 0.94 * MAX_CATEGORIES  # allows for the error of the distinct count
_ID_NAME = re.compile(r"(?i:^(id|idx|index|key|row|no\.?|unnamed: 0|c0)$|[_ .-]id$|^id[_ .-])|[a-z](Id|ID)$")


def is_id_name(name: str) -> bool:
    return _ID_NAME.search(name) is not None


def infer_feature_kind(profile: ColumnProfile, has_id_name: bool, is_declared_numeric: bool) -> InferredKind:
    counts = profile.counts
    if counts["unsupported"]:
        return "nested values"
    is_mostly_distinct = profile.distinct_count > _MIN_ID_FRACTION * counts["present"]
    if has_id_name and is_mostly_distinct and counts["integer"] == counts["present"] > 2:
        return "id"
    kind = "number" if is_declared_numeric else _infer_value_kind(profile, has_id_name)
    if kind == "category" and profile.distinct_count > (
        _MAX_LOW_CARDINALITY if is_mostly_distinct else _MAX_INFERRED_CATEGORIES
    ):
        return "id" if profile.max_bytes <= MAX_ID_BYTES // 4 else "free text"
    return kind


def _infer_value_kind(profile: ColumnProfile, has_id_name: bool = False) -> ColumnKind:
    """What most cells are. The others are then reported as bad cells, rather than changing the column's type."""
    counts = profile.counts
    present_count, number_count = counts["present"], counts["number"]
    if not present_count:  # a typed source may declare only words such as "none" and "NA"
        return "category" if counts["declared"] else "number"
    if 2 * counts["date"] > present_count:
        return "date"
    if counts["clock"] and 2 * counts["duration"] > present_count:
        return "number"
    word_count = present_count - number_count
    stray_limit = max(_MAX_INVALID_CELL_COUNT, _MAX_INVALID_CELL_FRACTION * present_count)
    # Levels such as 2, 4, "more" are categories; one stray word among measurements is not.
    has_levels = profile.distinct_count <= _MAX_LOW_CARDINALITY and word_count > stray_limit
    # Fractions suggest measurements, so more evidence is needed to take them for codes.
    is_fractional = 2 * counts["fraction"] > number_count
    has_padding = counts["padded"] > (stray_limit if is_fractional else 0)
    has_codes = counts["code"] > (stray_limit if is_fractional else _MAX_INVALID_CELL_COUNT)
    is_epoch = counts["epoch"] == present_count and np.ptp(profile.large_range) > 1e9 and not has_id_name
    has_large_codes = 2 * counts["large"] > present_count == counts["integer"] and not is_epoch
    is_category = word_count > number_count or has_levels or has_padding or has_codes or has_large_codes
    return "category" if is_category else "number"


def infer_task(profile: ColumnProfile, decimal: str | None, is_complete: bool) -> Task:
    """Classification for text, two values, a few whole numbers, or an unbroken range from 0 or 1 with many rows each.

    If the profile is not complete, the question is whether the target still might hold classes.
    """
    if _infer_value_kind(profile) != "number":
        return "classification"
    if profile.listed_values is None:
        return "regression"
    try:
        levels = np.unique(cell_values.parse_numbers(pa.array(sorted(profile.listed_values), pa.string()), decimal, ()))
    except cell_values.CellConversionError:  # reading the column as numbers names the cell
        return "regression"
    row_count = profile.counts["present"] if is_complete else np.inf
    if len(levels) <= 2:
        is_classification = True
    elif (levels != np.rint(levels)).any() or profile.counts["duration"]:
        is_classification = False
    elif len(levels) <= _MAX_LOW_CARDINALITY:
        is_classification = row_count >= 2 * len(levels)
    else:
        is_unbroken = not is_complete or (levels[0] <= 1 and levels[-1] - levels[0] + 1 == len(levels))
        is_small = levels[0] >= 0 and levels[-1] <= _MAX_INFERRED_CLASSES
        is_classification = is_small and is_unbroken and row_count >= 5 * len(levels)
    return "classification" if is_classification else "regression"
