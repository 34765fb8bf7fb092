"""Workers read shards of the sources, and the shuffle has several levels. Neither changes the store."""

import gzip

import dask
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import read_store_contents
from pyarrow import parquet

import bochner
from bochner import BochnerError, readers
from bochner.data.options import IngestOptions
from bochner.ingestion import hash_index, partitioning, shuffle, task_runner, workers
from bochner.readers import delimited, source, text_shards
from bochner.readers.source import ShardRequest
from bochner.serialization.archive import encode


def generate_table(row_count=900):
    rng = np.random.default_rng(0)
    notes = rng.choice(["plain", 'a "quoted" word', "two\nlines", "\n1,2,3\n"], row_count)
    return pd.DataFrame({"x": rng.random(row_count), "note": notes, "y": np.sort(rng.choice(list("abc"), row_count))})


def describe_store(dataset):
    return read_store_contents(dataset), encode(dataset.manifest.statistics)


@pytest.fixture
def small_tasks(monkeypatch):
    monkeypatch.setattr(task_runner, "MIN_TASK_BYTES", 1)
    monkeypatch.setattr(delimited, "_PARTITION_BYTES", 1000)
    monkeypatch.setattr(delimited, "_BYTES_PER_COLUMN", 1)
    monkeypatch.setattr(source, "PARTITION_CELLS", 400)


def write_source(directory, format_):
    frame, path = generate_table(), directory / f"rows.{format_}"
    if format_ == "csv":
        frame.to_csv(path, index=False)
    elif format_ == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif format_.endswith("parquet"):
        frame.to_parquet(path, row_group_size=20 if format_ == "groups.parquet" else 400)
    elif format_ == "h5":
        with h5py.File(path, "w") as file:
            file["X"], file["y"] = np.column_stack([frame.x, frame.x**2]), frame.y.to_numpy(dtype="S")
    else:
        path.mkdir()
        for index in range(9):
            part = frame[100 * index : 100 * (index + 1)]
            (path / f"part.{index}.csv.gz").write_bytes(gzip.compress(part.to_csv(index=False).encode()))
    return path


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("format_", ["csv", "jsonl", "parquet", "groups.parquet", "h5", "parts"])
def test_shards_give_the_same_store_as_one_reader(format_, tmp_path):
    path, stores = write_source(tmp_path, format_), []
    for thread_count in (1, 6):
        with dask.config.set(num_workers=thread_count):
            stores.append(bochner.ingest(path, tmp_path / str(thread_count), target="y", chunk_rows=100))
    assert describe_store(stores[0]) == describe_store(stores[1])


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("format_", ["csv", "jsonl", "groups.parquet", "h5", "parts"])
def test_worker_processes_give_the_same_store_as_threads(format_, tmp_path, monkeypatch):
    path = write_source(tmp_path, format_)
    expected = bochner.ingest(path, tmp_path / "threads", target="y", chunk_rows=100)
    monkeypatch.setattr(workers, "count_worker_processes", lambda *_: 2)
    monkeypatch.setattr(shuffle.SegmentWriter, "write_chunks", None)  # only another process has it
    actual = bochner.ingest(path, tmp_path / "processes", target="y", chunk_rows=100)
    assert describe_store(actual) == describe_store(expected)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("shard_count", [2, 7, 300])
def test_shards_of_text_begin_outside_quoted_cells(shard_count, newline, tmp_path, monkeypatch):
    monkeypatch.setattr(text_shards, "_SCAN_BLOCK_BYTES", 64)
    frame = generate_table().astype(str)
    frame.to_csv(tmp_path / "rows.csv", index=False, lineterminator=newline, encoding="utf-8-sig")
    (file,) = readers.open_sources(tmp_path / "rows.csv", IngestOptions())[0].files
    shards = file.split(ShardRequest(shard_count, shard_count, map))
    table = pa.concat_tables(partition.read_batch(()).table for shard in shards for partition in shard())
    assert len(shards) == shard_count
    assert table.to_pydict() == frame.to_dict("list")


@pytest.mark.usefixtures("small_tasks")
def test_a_stray_quote_loses_no_rows_and_errors_name_their_line(tmp_path):
    lines = ["x,size,y", *(f"{index}.5,small,{index % 2}" for index in range(2000))]
    lines[700] = '1.5,5" nail,0'
    (path := tmp_path / "rows.csv").write_text("\n".join(lines))
    with dask.config.set(num_workers=6):
        assert len(bochner.ingest(path, tmp_path / "store", target="y").all) == 2000
        lines[1500] = "1.5,small"
        path.write_text("\n".join(lines))
        with pytest.raises(BochnerError, match="line 1501: 2 cells"):
            bochner.ingest(path, tmp_path / "other", target="y")


@pytest.mark.usefixtures("small_tasks")
def test_a_shard_may_have_no_rows(tmp_path):
    rows = "".join(f"{index}.5,{index % 2}\n" for index in range(100))
    (tmp_path / "rows.csv").write_text("x,y\n" + rows + "\n" * 5000 + rows.replace(".5", ".25"))
    with dask.config.set(num_workers=6):
        assert len(bochner.ingest(tmp_path / "rows.csv", tmp_path / "store", target="y").all) == 200


def test_a_file_that_changes_after_its_scan_is_reported(tmp_path):
    (path := tmp_path / "rows.csv").write_text("x,y\n" + "1.5,0\n" * 100)
    shards = readers.open_sources(path, IngestOptions())[0].files[0].split(ShardRequest(2, 2, map))
    path.write_text("x,y\n" + "1.5,0\n" * 80)
    with pytest.raises(BochnerError, match="changed while it was being read"):
        list(shards[1]())


@pytest.mark.parametrize("has_copy", [False, True])
def test_a_shuffle_in_levels_gives_the_same_store_with_a_bounded_fan_out(has_copy, tmp_path, monkeypatch):
    frame = generate_table()
    frame = pd.concat([frame, frame[:1]]) if has_copy else frame
    expected = bochner.ingest(frame, tmp_path / "one level", target="y", chunk_rows=40)
    monkeypatch.setattr(source, "PARTITION_CELLS", 800)
    monkeypatch.setattr(task_runner, "MIN_TASK_BYTES", 1)
    monkeypatch.setattr(shuffle, "_PARTITION_BYTES_RANGE", (1, 1))
    monkeypatch.setattr(partitioning, "MAX_FAN_OUT", 3)
    monkeypatch.setattr(partitioning, "RUN_BYTES", 2000)
    monkeypatch.setattr(hash_index, "_BUCKET_BITS", 1)
    monkeypatch.setattr(hash_index, "_TASK_HASHES", 200)
    write_runs, written = partitioning.RunFormat.write_runs, []

    def record_runs(run_format, *arguments):
        written.append((run_format, run_file := write_runs(run_format, *arguments)))
        return run_file

    monkeypatch.setattr(partitioning.RunFormat, "write_runs", record_runs)
    actual = bochner.ingest(frame, tmp_path / "three levels", target="y", chunk_rows=40)
    assert describe_store(actual) == describe_store(expected)
    assert actual.manifest.has_copies == has_copy
    assert max(run_format.bucket_count for run_format, _ in written) == 3
    record_counts = [file.nbytes // own.record_dtype.itemsize for own, file in written if own.record_dtype.names]
    assert sum(record_counts) == 3 * len(frame)


def test_the_driver_of_a_cluster_reads_only_the_first_rows(client, tmp_path, monkeypatch):
    X, y = bochner.susy_like(60_000)
    table = pa.table(pd.DataFrame(X).add_prefix("x").assign(y=y))
    parquet.write_table(table, tmp_path / "rows.parquet")
    expected = read_store_contents(bochner.ingest(table, tmp_path / "expected", target="y"))
    create_batch, row_counts = source.RawBatch.__init__, []

    def record_batch(batch, table, *arguments):
        row_counts.append(len(table))
        create_batch(batch, table, *arguments)

    monkeypatch.setattr(source.RawBatch, "__init__", record_batch)
    assert read_store_contents(bochner.ingest(tmp_path / "rows.parquet", tmp_path / "store", target="y")) == expected
    assert sum(row_counts) == 10_000


def test_generate_writes_parquet(cli):
    assert cli("generate", "rows.parquet", "--rows", 70_000).exit_code == 0
    frame, (X, y) = pd.read_parquet("rows.parquet"), bochner.susy_like(70_000)
    np.testing.assert_array_equal(frame.pop("y"), y)
    np.testing.assert_array_equal(frame, X)
