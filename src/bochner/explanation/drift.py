"""How far each column of some rows has moved from the training rows."""

from typing import Any

import numpy as np

from bochner.data.schema import Column, Schema
from bochner.types import Array

_BIN_COUNT, _MIN_CATEGORY_FRACTION, _MIN_BIN_FRACTION = 10, 0.03, 0.004


def _assign_bins(column: Column, background: Array, values: Array) -> Array:
    """Bin 0 holds the missing values. The others are deciles, or the common categories and one for the rest."""
    present = background[~np.isnan(background)]
    if column.kind == "category":
        codes, counts = np.unique(present, return_counts=True)
        common = codes[counts >= _MIN_CATEGORY_FRACTION * len(background)]
        bins = np.where(np.isin(values, common), np.searchsorted(common, values) + 1, 0)
    else:
        levels = np.arange(1, _BIN_COUNT) / _BIN_COUNT
        edges = np.unique(np.quantile(present, levels, method="nearest")) if len(present) else present
        # A value that many rows share is a bin by itself, so that a shift to either side shows.
        shared = edges[(present == edges[:, None]).mean(axis=1) >= _MIN_CATEGORY_FRACTION] if len(edges) else edges
        bins = np.searchsorted(edges, values) + np.searchsorted(shared, values, "right")
    return np.where(np.isnan(values), 0, bins + 1)


def _describe_typical_value(column: Column, values: Array) -> Any:
    if not len(present := values[~np.isnan(values)]):
        return None
    if column.kind == "category":
        return (*column.categories, "(rare or unseen)")[np.bincount(present.astype(np.intp) + 1).argmax() - 1]
    median = float(np.median(present))
    return str(np.datetime64(int(median), "s")) if column.kind == "date" else median


def measure_drift(schema: Schema, background: Array, rows: Array) -> list[dict[str, Any]]:
    """For each column, the population stability index and a summary of both sides; the largest index first."""
    records = []
    for column, *sides in zip(schema.features, background.T, rows.T, strict=True):
        bins = [_assign_bins(column, sides[0], side) for side in sides]
        size = max(own.max() for own in bins) + 1
        before, after = (np.maximum(np.bincount(own, minlength=size) / len(own), _MIN_BIN_FRACTION) for own in bins)
        records.append(
            {
                "column": column.name,
                "index": float((after - before) @ np.log(after / before)),
                "typical": [_describe_typical_value(column, side) for side in sides],
                "missing": [float(np.isnan(side).mean()) for side in sides],
            }
        )
    return sorted(records, key=lambda record: -record["index"])
