"""Directories and globs of part files, against pyarrow.dataset and pandas."""

import json
from datetime import UTC, date, datetime

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from helpers import load_in_source_order

import bochner
from bochner import BochnerError
from bochner.data.options import ReadOptions
from bochner.readers import open_sources


def read_columns(given, known=(), **options):
    """Return the values of each column as the readers hand them to the parser."""
    columns = {}
    for source in open_sources(given, ReadOptions(**options), known):
        for cells in (piece.read_batch(()) for piece in source.iter_partitions()):
            for name in source.names:
                columns.setdefault(name, []).extend(cells.get_column(name).to_pylist())
    return columns


def write_parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def write_text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
@pytest.mark.parametrize("pattern", ["", "/*", "/**", "/*/*/*/part-*", "/**/*.{}"])
def test_hive_partitions_are_columns(file_format, pattern, tmp_path):
    table = pa.table(
        {
            "key": list("abcdef"),
            "region": ["São Paulo/SP", "a=b%", None, "NA", "NA", "São Paulo/SP"],
            "year": [9, 10, 10, None, 9, 2024],
            "postcode": ["00501", "10001"] * 3,
        }
    )
    root = tmp_path / "run=1" / "table"
    partitioning = ds.partitioning(table.schema.remove(0), flavor="hive")
    ds.write_dataset(table, root, format=file_format, partitioning=partitioning)
    location = f"{root}{pattern.format(file_format)}"
    assert pa.table(read_columns(location)).sort_by("key").to_pydict() == table.to_pydict()
    assert open_sources(location, ReadOptions())[0].categorical == {"region", "postcode"}


def test_partition_keys_of_listed_files_and_of_one_partition(tmp_path):
    paths = [tmp_path / "run=7" / f"day=2024-01-0{day}" / "part.parquet" for day in (1, 2)]
    for path in paths:
        write_parquet(path, x=[1.5])
    assert read_columns(paths) == {"x": [1.5, 1.5], "day": [date(2024, 1, 1), date(2024, 1, 2)]}
    assert read_columns(paths[0].parent) == {"x": [1.5]}
    assert read_columns(paths[0].parent, known=["x", "day"]) == {"x": [1.5], "day": [date(2024, 1, 1)]}


def test_a_partition_column_can_be_the_target(tmp_path, request):
    request.getfixturevalue("client")
    frame = pd.DataFrame({"x": np.arange(40.0), "label": np.repeat(["cat", "dog"], 20)})
    frame.to_parquet(tmp_path / "table", partition_cols=["label"])
    X, y = load_in_source_order(bochner.ingest(tmp_path / "table", tmp_path / "store", target="label").all)
    assert (X[:, 0].tolist(), y.tolist()) == (frame.x.tolist(), frame.label.tolist())


def test_parts_labels_and_test_files_are_read_in_natural_order(tmp_path):
    frame = pd.DataFrame({"x": np.arange(48.0)})
    dd.from_pandas(frame, npartitions=12).to_parquet(tmp_path / "parts")
    for index in range(12):  # zero-padded, so that lexicographic order would pair them with other parts
        np.save(tmp_path / f"y{index:02}.npy", np.arange(4 * index, 4 * index + 4) + 0.5)
    labels = str(tmp_path / "y*.npy")
    dataset = bochner.ingest(
        tmp_path / "parts", tmp_path / "store", labels=labels, test=tmp_path / "parts/*.parquet", test_labels=labels
    )
    for X, y in map(load_in_source_order, (dataset.train, dataset.test)):
        assert (X[:, 0].tolist(), y.tolist()) == (frame.x.tolist(), (frame.x + 0.5).tolist())


@pytest.mark.parametrize("empty_index", [0, 1, 2])
@pytest.mark.parametrize("kind", ["zero bytes", "header only", "parquet", "zero-byte parquet", "jsonl", "npy"])
def test_empty_parts_are_skipped_and_counted(kind, empty_index, tmp_path):
    frame = pd.DataFrame({"a": [1.5, 2.5, 3.5, 4.5], "b": [1, 2, 3, 4]})
    parts = [frame[:2], frame[2:]]
    parts.insert(empty_index, frame[:0])
    for index, part in enumerate(parts):
        path = tmp_path / "parts" / f"part-{index}"
        write_text(path, "")
        if "zero" in kind and part.empty:
            continue
        if "parquet" in kind:
            part.to_parquet(path, index=False)
        elif kind == "jsonl":
            part.to_json(path, orient="records", lines=True)
        elif kind == "npy":
            with path.open("wb") as file:
                np.save(file, part.to_numpy())
        else:
            part.to_csv(path, index=False)
    dataset = bochner.ingest(tmp_path / "parts", tmp_path / "store")
    assert load_in_source_order(dataset.all)[0].tolist() == frame.to_numpy().tolist()
    assert "Skipped 1 of 3 files" in open_sources(tmp_path / "parts", ReadOptions())[0].notes[0]


def test_a_single_headerless_row_of_text_is_not_an_empty_part(tmp_path):
    write_text(tmp_path / "part-0", "red,yes\nred,no\nblue,yes\n")
    write_text(tmp_path / "part-1", "blue,no\n")
    assert read_columns(tmp_path)["c1"] == ["yes", "no", "yes", "no"]


def test_an_empty_part_cannot_have_labels(tmp_path):
    for name, content in {"X0": "", "X1": "1,2\n3,4\n", "y0": "0\n1\n", "y1": ""}.items():
        write_text(tmp_path / name, content)
    with pytest.raises(BochnerError, match=r"X0 has no rows.*row for row"):
        read_columns(tmp_path / "X*", labels=[str(tmp_path / "y*")])


def test_parquet_schemas_are_unified(tmp_path):
    first = {"late": [None], "count": pa.array([1], pa.int8()), "code": [7], "id": [-1], "gone": [1.0]}
    write_parquet(tmp_path / "1.parquet", **first, time=pa.array([datetime(2020, 1, 1)], pa.timestamp("ns", "UTC")))
    second = {"late": [date(2024, 1, 1)], "Count": [2.5], "code": ["A7"], "id": pa.array([2**64 - 1], pa.uint64())}
    write_parquet(tmp_path / "2.parquet", added=["x"], **second, time=[datetime(9999, 12, 31)])
    assert read_columns(tmp_path) == {
        "late": [None, date(2024, 1, 1)],
        "count": [1.0, 2.5],
        "code": ["7", "A7"],
        "id": [-1, 2**64 - 1],
        "gone": [1.0, None],
        "time": [datetime(2020, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)],
        "added": [None, "x"],
    }
    assert "'added', 'gone'" in open_sources(tmp_path, ReadOptions())[0].notes[0]


def test_a_lossy_promotion_is_refused(tmp_path):
    write_parquet(tmp_path / "1.parquet", id=[2**60 + 1])
    write_parquet(tmp_path / "2.parquet", id=[0.5])
    with pytest.raises(BochnerError, match=r"1.parquet, column 'id'.*int64.*double"):
        read_columns(tmp_path)


def test_a_csv_column_may_be_added_but_not_renamed(tmp_path):
    write_text(tmp_path / "parts/1.csv", "a,y\n1,0.5\n2,1.5\n")
    write_text(tmp_path / "parts/2.csv", "a,b,y\n3,7,2.5\n4,8,3.5\n")
    assert read_columns(tmp_path / "parts")["b"] == [None, None, "7", "8"]
    dataset = bochner.ingest(tmp_path / "parts", tmp_path / "store", target="y")
    assert [(column.name, column.kind) for column in dataset.schema.features] == [("a", "number"), ("b", "number")]
    write_text(tmp_path / "parts/2.csv", "b,y\n3,2.5\n4,3.5\n")
    with pytest.raises(BochnerError, match="lacks 'a'"):
        bochner.ingest(tmp_path / "parts", tmp_path / "other", target="y")


def test_spark_bookkeeping_files_are_not_data(tmp_path):
    write_parquet(tmp_path / "part-00000.snappy.parquet", x=[1])
    write_parquet(tmp_path / "_temporary/0/part-00001.snappy.parquet", x=[2])
    for name in ("_SUCCESS", "._SUCCESS.crc", ".part-00000.snappy.parquet.crc", "_committed_17", "_metadata"):
        write_text(tmp_path / name, "crc\0")
    for given in (tmp_path, tmp_path / "*", tmp_path / "**", tmp_path / "**/*.parquet", sorted(tmp_path.iterdir())):
        assert read_columns(given) == {"x": [1]}
    assert read_columns(tmp_path / "_temp*/0/*") == {"x": [2]}


@pytest.mark.parametrize(
    ("name", "marker", "directory"),
    [
        ("Delta Lake", "_delta_log/00000000000000000000.json", "year=2024"),
        ("Hudi", ".hoodie/hoodie.properties", "americas/brazil"),
        ("Iceberg", "metadata/v1.metadata.json", "data/year=2024"),
    ],
)
def test_versioned_tables_are_refused_by_name(name, marker, directory, tmp_path):
    write_text(tmp_path / "table" / marker, json.dumps({}))
    paths = [tmp_path / "table" / directory / f"part-{version}.parquet" for version in range(2)]
    for path in paths:
        write_parquet(path, x=[1])
    for given in (tmp_path, tmp_path / "table", tmp_path / "table/**/*.parquet", paths[0].parent, paths):
        with pytest.raises(BochnerError, match=f"table is an? .*{name} table"):
            read_columns(given)
    assert read_columns(paths[0]) == {"x": [1]}


def test_int96_timestamps_keep_their_range(tmp_path):
    times = [datetime(1, 1, 1), datetime(2020, 1, 1, 1, 2, 3, 456789), datetime(9999, 12, 31), None]
    for store_schema in (False, True):
        table = pa.table({"time": times})
        pq.write_table(table, tmp_path / "a", use_deprecated_int96_timestamps=True, store_schema=store_schema)
        assert read_columns(tmp_path / "a") == {"time": times}


def test_parquet_dictionaries_and_pandas_categories_are_declared(tmp_path):
    frame = pd.DataFrame({"code": ["250.1", "250.10", "NA"] * 4, "shop": [30, 10, 20] * 4}, dtype="category")
    frame.assign(x=np.arange(12.0)).to_parquet(tmp_path / "a.parquet")
    features = bochner.ingest(tmp_path / "a.parquet", tmp_path / "store").schema.features
    assert [sorted(column.categories) for column in features] == [["250.1", "250.10", "NA"], ["10", "20", "30"], []]


def test_json_lines_keep_types_nulls_and_late_keys(tmp_path, monkeypatch):
    monkeypatch.setattr("bochner.readers.jsonl._PARTITION_BYTES", 64)
    rows = [{"id": 2**60 + 1, "hash": 1, "x": 1, "day": "2024-01-01"}] * 4
    rows += [{"x": 2.5, "id": None, "hash": 2**64 - 1, "day": "never", "late": True}]
    write_text(tmp_path / "rows", "\ufeff\r\n" + "\r\n\r\n".join(map(json.dumps, rows)))
    assert read_columns(tmp_path / "rows") == {name: [row.get(name) for row in rows] for name in rows[-1]}


def test_nan_as_python_writes_it_is_missing(tmp_path):
    rows = [{"NaN": np.nan, "text": 'a " NaN \\'}, {"NaN": 1.5, "text": "NaN"}, {"NaN": np.nan, "text": "N"}]
    write_text(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, rows)) + "\n")
    assert read_columns(tmp_path / "rows.jsonl") == {"NaN": [None, 1.5, None], "text": [row["text"] for row in rows]}


def test_parquet_may_be_named_after_its_codec_and_feather_is_refused(tmp_path):
    frame = pd.DataFrame({"x": [1.5, 2.5]})
    frame.to_parquet(tmp_path / "a.parquet.gz", compression="gzip")
    assert len(bochner.ingest(tmp_path / "a.parquet.gz", tmp_path / "store").all) == 2
    frame.to_feather(tmp_path / "a.feather")
    with pytest.raises(BochnerError, match="Arrow IPC"):
        read_columns(tmp_path / "a.feather")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"a": 1, "y": 0}, {"a": 2, "y": 1}]', "not a complete JSON object"),
        ('{\n  "a": [1, 2],\n  "y": [0, 1]\n}', "not a complete JSON object"),
        ("[1, 2, 0]\n[3, 4, 1]\n", "not a complete JSON object"),
        ('{"a": {"0": 1, "1": 2}, "y": {"0": 0, "1": 1}}', "one JSON document"),
        ('{"a": 1, "y": 0}\n\n{"a": 2, "y"', "line 3: .* not a complete JSON object"),
        ('{"a": 1, "y": 0}\n{"a": -Infinity, "y": 1}', "line 2: -Infinity is not a JSON value"),
        ('{"a": 1, "y": 0}\nnull\n{"a": 2, "y": 1}', "line 2: .* not a complete JSON object"),
        ('{"a": 1, "y": 0}\n\n{"a": "two", "y": 1}\n', "line 3: 'a' has the JSON type string, but number"),
        ('{"a": 1, "y": 0}\n\n{"a": 2}\n{"a": 2, "y": 1}', "line 3, column 'y'"),
    ],
)
def test_other_json_is_refused_with_its_cause(content, message, tmp_path):
    write_text(tmp_path / "rows.json", content)
    with pytest.raises(BochnerError, match=message):
        bochner.ingest(tmp_path / "rows.json", tmp_path / "store", target="last")


def test_one_partition_is_appended_under_the_stored_categories(tmp_path):
    for month in ("09", "10"):
        write_parquet(tmp_path / f"table/month={month}/part.parquet", y=[0.5, 1.5, int(month) + 0.5])
    bochner.ingest(tmp_path / "table", tmp_path / "store", target="y")
    write_parquet(tmp_path / "later/month=10/part.parquet", y=[2.5])
    dataset = bochner.ingest(tmp_path / "later/month=10", tmp_path / "store", append=True)
    frame, y = dataset.all.sample(7, as_frame=True)
    assert frame.month[np.asarray(y) == 2.5].tolist() == ["10"]
    assert sorted(dataset.schema.features[0].categories) == ["09", "10"]


def test_a_null_typed_first_part_may_have_a_label_file(tmp_path):
    for index, times in enumerate([[None, None], [date(2024, 1, 1), date(2024, 1, 2)]]):
        write_parquet(tmp_path / f"parts/{index}.parquet", x=[1.5, 2.5 + index], time=times)
        np.save(tmp_path / f"y{index}.npy", [0, 1])
    dataset = bochner.ingest(tmp_path / "parts", tmp_path / "store", labels=str(tmp_path / "y*.npy"))
    assert [column.kind for column in dataset.schema.features] == ["number", "date"]
