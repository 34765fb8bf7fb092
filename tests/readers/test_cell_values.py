"""Dates, time zones, missing markers and class labels."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import bochner
from bochner import BochnerError
from bochner.readers import cell_values


def parse_date(*cells):
    return str(np.datetime64(round(cell_values.parse_dates(pa.array(cells), "dmy", ())[0]), "s"))


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2024-03-01 12:00:00+09:00", "03:00"),
        ("2024-03-01 12:00:00 GMT+0900", "03:00"),
        ("2024-03-01 12:00:00 UTC+09:00", "03:00"),
        ("2024-03-01 12:00 GMT+9", "03:00"),
        ("2024-03-01 12:00:00 UTC-3:30", "15:30"),
        ("01/03/2024 1:00 PM GMT-05", "18:00"),
        ("Fri Mar 01 2024 12:00:00 GMT+0900 (Japan Standard Time)", "03:00"),
        ("Fri, 01 Mar 2024 12:00:00 GMT", "12:00"),
        ("Fri Mar 1 12:00:00 EST 2024", "17:00"),
        ("2024-03-01 12:00:00 CET", "11:00"),
        ("2024-03-01 12:00:00 CEST", "10:00"),
        ("2024-03-01 12:00:00 +0530 IST", "06:30"),
        ("2024-03-01T12:00:00+09:00[Asia/Tokyo]", "03:00"),
        ("2024-03-01T12:00:00.000Z", "12:00"),
        ("Mar 1, 2024 1:00 pm", "13:00"),
        ("Mar 1, 2024 1:00 p.m.", "13:00"),
    ],
)
def test_time_zones_are_converted_to_utc(cell, expected):
    assert parse_date(cell) == f"2024-03-01T{expected}:00"


@pytest.mark.parametrize("zone", ["IST", "CST", "BST", "Europe/Paris", "ET"])
def test_ambiguous_time_zone_is_named(zone):
    with pytest.raises(cell_values.CellConversionError) as caught:
        parse_date("2024-03-01 12:00:00 UTC", f"2024-03-01 12:00:00 {zone}")
    assert (caught.value.row, "time zone" in caught.value.problem) == (1, True)


def test_far_dates_are_exact():
    assert parse_date("31/12/9999", "2024-01-01 00:00:00.123456789") == "9999-12-31T00:00:00"
    assert parse_date("0001-01-01T01:00:00+01:00") == "0001-01-01T00:00:00"
    assert cell_values.parse_dates(pa.array([2**50], pa.timestamp("s")), None, ())[0] == 2**50
    assert cell_values.parse_dates(pa.array([2_932_896], pa.date32()), None, ())[0] == 2_932_896 * 86400


@pytest.fixture
def ingest_columns(tmp_path):
    def write_csv(name, columns):
        pd.DataFrame({"x": np.arange(len(columns["y"]))} | columns).to_csv(tmp_path / name, index=False)
        return str(tmp_path / name)

    def ingest(columns, test=None, **options):
        options |= {"test": [write_csv("test.csv", test)]} if test else {"test_fraction": 0}
        options |= {} if options.get("append") else {"overwrite": True}
        return bochner.ingest(write_csv("data.csv", columns), tmp_path / "store", target="y", **options)

    return ingest


@pytest.mark.parametrize(("marker", "cell"), [("Infinity", "Infinity"), ("-inf", "-Infinity"), ("1e300", "1E+300")])
def test_numeric_marker_matches_by_value(marker, cell, ingest_columns):
    dataset = ingest_columns({"x": ["1.5", cell, "2.5", "3.5"], "y": [0, 1, 0, 1]}, missing=[marker])
    assert dataset.describe()["columns"][0]["missing"] == 1


def test_marker_does_not_match_valid_labels_targets_or_weights(ingest_columns):
    dataset = ingest_columns({"x": [-1, 2, 3, 4], "y": [-1, 1, -1, 1]}, missing=["-1"])
    assert (dataset.schema.classes, dataset.describe()["columns"][0]["missing"]) == (("-1", "1"), 1)
    block = ingest_columns({"w": [0, 5, 6, 7], "y": [0.5, 0, 2.5, 1]}, weight="w", missing=["0"]).all.rows.collect()
    assert (sorted(block.y[:, 0]), sorted(block.weight)) == ([0, 0.5, 1, 2.5], [0, 5, 6, 7])


@pytest.mark.parametrize("targets", [[0, 1, -999, 1, 0, 1], [0.5, 9e5, -999, 2.5]])
def test_sentinel_in_the_target_is_refused(targets, ingest_columns):
    with pytest.raises(BochnerError, match=r"line 4, column 'y'.* is missing"):
        ingest_columns({"y": targets}, missing=["-999"])


@pytest.mark.parametrize("is_append", [False, True])
@pytest.mark.parametrize("labels", [[False, True], ["0.00", "1.00"]])
def test_labels_in_another_form_are_unified(labels, is_append, ingest_columns):
    dataset = ingest_columns({"y": [0, 1] * 3}, test=None if is_append else {"y": labels})
    dataset = ingest_columns({"y": labels}, append=True) if is_append else dataset
    block = dataset.all.rows.collect()
    assert (dataset.schema.classes, block.y[np.argsort(block.row)].tolist()) == (("0", "1"), [0, 1] * 4)


@pytest.mark.parametrize("labels", [["no", "yes"], [-1, 1]])
def test_labels_that_cannot_be_unified_are_refused(labels, ingest_columns):
    with pytest.raises(BochnerError, match="same form"):
        ingest_columns({"y": [0, 1] * 3}, test={"y": labels})
    ingest_columns({"y": [0, 1] * 3})
    with pytest.raises(BochnerError, match="same form"):
        ingest_columns({"y": labels}, append=True)


def test_class_absent_from_training_is_noted(ingest_columns):
    dataset = ingest_columns({"y": ["cat", "dog"] * 3}, test={"y": ["cat", "dog", "eel"]})
    assert any("training rows lack: 'eel'" in note for note in dataset.describe()["notes"])
