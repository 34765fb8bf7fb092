import contextlib
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import load_in_source_order, read_store_contents
from hypothesis import given
from hypothesis import strategies as st

import bochner
from bochner import BochnerError, DamagedError, LSSVMClassifier, LSSVMRegressor
from bochner.data.hashing import permute_indices
from bochner.datasets.generate import write_susy_like
from bochner.ingestion import shuffle
from bochner.readers import source
from bochner.store.chunks import ArraySpec

FAST_FIT_PARAMS = {"n_basis": 32, "gamma": 0.1, "alpha": 0.1}


def generate_table(rows=2000, start=0):
    rng = np.random.default_rng(start)
    frame = pd.DataFrame({"t": np.arange(start, start + rows) + 0.5, "x": rng.standard_normal(rows)})
    return frame.assign(
        site=rng.integers(0, 60, rows), y=np.sort(rng.choice(["a", "b", "c"], rows, p=[0.9, 0.09, 0.01]))
    )


def get_source_indexes(split):
    return set(split.source_row.compute().tolist())


@given(size=st.integers(1, 5000), seed=st.integers(0, 99))
def test_permute_is_a_permutation(size, seed):
    assert sorted(permute_indices(np.arange(size), size, seed).tolist()) == list(range(size))


def test_sorted_rows_are_mixed_and_split_by_class(tmp_path):
    frame = generate_table(20_000)
    data = bochner.ingest(frame, tmp_path / "s", target="y", chunk_rows=500)
    held = pd.Series(data.test.y.compute()).value_counts()
    assert ((held - 0.2 * frame.y.value_counts()).abs() < 1).all()
    rows = data.train.source_row.compute()
    assert np.abs(rows.reshape(32, -1).mean(axis=1) - 10_000).max() < 1000
    assert abs(np.corrcoef(rows[:-1], rows[1:])[0, 1]) < 0.03
    np.testing.assert_array_equal(data.train.X.compute()[:, 0], frame.t[rows])
    other = bochner.ingest(frame, tmp_path / "other", target="y", seed=1)
    assert len(get_source_indexes(other.test) & get_source_indexes(data.test)) == pytest.approx(800, rel=0.15)


@pytest.mark.parametrize("split", [{}, {"split": "order"}, {"group": "site"}])
def test_the_store_depends_on_neither_chunks_nor_pieces_nor_workers(split, tmp_path, monkeypatch, request):
    def ingest_and_read(**options):
        return read_store_contents(
            bochner.ingest(generate_table(), tmp_path / "s", target="y", overwrite=True, **split, **options)
        )

    with dask.config.set(num_workers=1):
        expected = ingest_and_read()
    monkeypatch.setattr(source, "PARTITION_CELLS", 1000)
    monkeypatch.setattr(shuffle, "_PARTITION_BYTES_RANGE", (9000, 9000))
    assert ingest_and_read(chunk_rows=77) == expected
    request.getfixturevalue("client")
    assert ingest_and_read(chunk_rows=300) == expected


def test_order_holds_out_the_end_and_validates_on_what_precedes_it(tmp_path):
    data = bochner.ingest(generate_table(), tmp_path / "s", target="x", split="order")
    block = data.train.rows.collect()
    assert get_source_indexes(data.test) == set(range(1600, 2000))
    assert set(block.row[block.fold_key >= 0.9]) == set(range(1440, 1600))


def test_groups_stay_together_in_split_and_folds_also_after_appending(tmp_path):
    frame = pd.concat([generate_table(), generate_table(start=2000)], ignore_index=True)
    bochner.ingest(frame[:2000], tmp_path / "s", target="y", group="site")
    data = bochner.ingest(frame[2000:], tmp_path / "s", append=True)
    block = data.train.rows.collect()
    assert not set(frame.site[block.row]) & set(frame.site[list(get_source_indexes(data.test))])
    assert (pd.Series(block.fold_key).groupby(frame.site[block.row].to_numpy()).nunique() == 1).all()
    assert len(data.test) == pytest.approx(800, rel=0.1)
    assert bochner.HybridClassifier(epochs=1).fit(data.train).history_[0]["validation_accuracy"] > 0.5


def test_statistics_and_fill_values_come_from_training_rows(tmp_path):
    frame = generate_table().assign(x=lambda f: np.where(f.t > 1600, 1000, np.where(f.site < 5, -999, f.x)))
    data = bochner.ingest(frame, tmp_path / "s", target="t", split="order", missing=-999, drop="y")
    known = frame.x[:1600][frame.x != -999]
    assert data.manifest.statistics.features.std[0] == pytest.approx(known.std(ddof=0))
    np.testing.assert_allclose(load_in_source_order(data.train)[0][frame.x[:1600] == -999, 0], known.mean(), rtol=1e-5)


def test_unix_time_keeps_its_resolution(tmp_path):
    seconds = 1_700_000_000 + np.arange(3600)
    frame = pd.DataFrame({"time": seconds, "y": np.sin(np.arange(3600) / 300)})
    data = bochner.ingest(frame, tmp_path / "s", target="y")
    np.testing.assert_array_equal(load_in_source_order(data.all)[0][:, 0], seconds)
    model = LSSVMRegressor(n_basis=128).fit(data.train)
    assert (
        min(model.score(data.test), model.score(frame[["time"]], frame.y), model.score(data.test.X, data.test.y))
        > 0.9999
    )


def test_weights_and_several_targets_reach_the_model(tmp_path):
    frame = generate_table().assign(w=lambda f: f.site / 7, y=lambda f: f.x**2)
    data = bochner.ingest(frame, tmp_path / "s", target=["y", "site"], weight="w", test_fraction=0)
    expected = LSSVMRegressor(**FAST_FIT_PARAMS).fit(frame[["t", "x"]], frame[["y", "site"]], frame.w).predict(frame)
    np.testing.assert_allclose(LSSVMRegressor(**FAST_FIT_PARAMS).fit(data.train).predict(frame), expected, atol=1e-4)


def test_a_model_scores_a_store_with_other_codes_and_column_order(people, tmp_path):
    model = LSSVMClassifier(**FAST_FIT_PARAMS).fit(bochner.ingest(people, tmp_path / "a", target="buys").train)
    other = people[people.town != "Gent"].iloc[:, ::-1]
    data = bochner.ingest(other, tmp_path / "b", target="buys")
    order = data.all.source_row.compute()
    np.testing.assert_allclose(model.decision_function(data.all), model.decision_function(other)[order], atol=1e-5)
    assert model.score(data.all) == pytest.approx(model.score(other, other.buys))


def test_appending_leaves_old_files_and_rows_where_they_are(tmp_path):
    first, more = (
        generate_table().assign(kind="old"),
        generate_table(500, start=2000).assign(kind="new", y=["a", "A new class"] * 250),
    )
    before = bochner.ingest(first, tmp_path / "s", target="y")
    files = {path: path.stat().st_mtime_ns for path in (tmp_path / "s" / "segments").rglob("c.*")}
    after = bochner.ingest(more.iloc[:, ::-1], tmp_path / "s", append=True)
    assert files == {path: path.stat().st_mtime_ns for path in files}
    assert {row for row in get_source_indexes(after.test) if row < 2000} == get_source_indexes(before.test)
    X, y = load_in_source_order(after.all)
    np.testing.assert_array_equal(X[:, 0], np.arange(2500) + 0.5)
    np.testing.assert_array_equal(y, [*first.y, *more.y])
    assert after.manifest.statistics.features.mean[0] == pytest.approx(after.train.X.compute()[:, 0].mean())
    assert np.mean(after.train.rows.sample(200, 0).row >= 2000) == pytest.approx(0.2, abs=0.07)
    with pytest.raises(BochnerError, match="lacks 'x'"):
        bochner.ingest(more.drop(columns="x"), tmp_path / "s", append=True)
    assert read_store_contents(bochner.open_dataset(tmp_path / "s")) == read_store_contents(after)


@pytest.mark.filterwarnings("error")
def test_plain_zarr_and_dask_read_the_documented_layout(susy_store):
    root = zarr.open_group(susy_store.root, mode="r")
    (segment,) = root.attrs["bochner"]["segments"]
    X, y = bochner.susy_like(30_000)
    rows = root[f"segments/{segment}/test/row"][:]
    np.testing.assert_array_equal(da.from_zarr(root[f"segments/{segment}/test/X"]).compute(), X[rows])
    np.testing.assert_array_equal(root[f"segments/{segment}/test/y"][:], y[rows])


@pytest.mark.parametrize("spec", [ArraySpec("<f4", (3,)), ArraySpec("<i8", ()), ArraySpec("|u1", (3, 2))])
def test_array_metadata_is_what_zarr_writes(spec):
    expected = zarr.create_array(
        {},
        shape=(10, *spec.row_shape),
        chunks=(4, *spec.row_shape),
        dtype=spec.dtype,
        compressors=[zarr.codecs.BloscCodec(cname="lz4", clevel=1, shuffle="noshuffle"), zarr.codecs.Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
    )
    assert zarr.Array.from_dict(expected.store_path, json.loads(spec.build_metadata(10, 4))) == expected


def test_a_hundred_random_corruptions_are_all_reported(tmp_path):
    data = bochner.ingest(
        generate_table().assign(w=1.0), tmp_path / "s", target="y", weight="w", id="t", chunk_rows=100
    )
    chunks, rng = sorted((tmp_path / "s").rglob("c.*")), np.random.default_rng(0)
    for trial in range(100):
        path = chunks[rng.integers(len(chunks))]
        intact = path.read_bytes()
        offset, other = (
            rng.integers(len(intact)),
            next(b for p in rng.permutation(chunks) if (b := p.read_bytes()) != intact),
        )
        sibling = next((b for p in sorted(path.parent.glob("c.*")) if (b := p.read_bytes()) != intact), other)
        flipped = intact[:offset] + bytes([intact[offset] ^ 1 << trial % 8]) + intact[offset + 1 :]
        damaged = [None, intact[:offset], flipped, sibling, other, bytes(len(intact)), intact + b"\0"][trial % 7]
        path.unlink() if damaged is None else path.write_bytes(damaged)
        readers = [data.verify, lambda: LSSVMClassifier(**FAST_FIT_PARAMS).fit(data.all), lambda: data.all.X.compute()]
        readers.append(lambda: bochner.HybridClassifier(layers=[(2, 2)], epochs=1).fit(data.all))
        for reader in readers[:1] + readers[1 + trial % 3 :][:1]:
            with pytest.raises(DamagedError, match=str(path)):
                reader()
        path.write_bytes(intact)
    data.verify()


def test_an_edited_or_newer_manifest_is_refused(tmp_path):
    bochner.ingest(generate_table(), tmp_path / "s", target="y")
    manifest = tmp_path / "s" / "zarr.json"
    text = manifest.read_text()
    for edited, message in [
        (text.replace('"offset": 0.0', '"offset": 1.0'), "damaged"),
        (text[:500], "damaged"),
        (text.replace('"format_version": 2', '"format_version": 3'), "Upgrade"),
    ]:
        manifest.write_text(edited)
        with pytest.raises(BochnerError, match=message):
            bochner.open_dataset(tmp_path / "s")


def test_only_stores_are_ever_overwritten(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "a.jpg").write_text("precious")
    for target in ("photos", "photos/a.jpg"):
        with pytest.raises(FileExistsError, match="not a store"):
            bochner.ingest(generate_table(), tmp_path / target, target="y", overwrite=True)
    assert [path.read_text() for path in (tmp_path / "photos").iterdir()] == ["precious"]


@pytest.mark.parametrize("mode", ["new", "append", "overwrite"])
def test_a_failing_disk_leaves_things_as_they_were(mode, tmp_path):
    import resource

    options = {"target": "y", "scratch": tmp_path / "scratch"}
    before = None if mode == "new" else read_store_contents(bochner.ingest(generate_table(), tmp_path / "s", **options))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    files = {path for path in tmp_path.rglob("*") if path.is_file()}
    resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, limits[1]))
    try:
        with pytest.raises(OSError) as failure:
            bochner.ingest(
                generate_table(400_000), tmp_path / "s", **options, **({} if mode == "new" else {mode: True})
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert failure.value.errno == errno.EFBIG
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == files
    assert mode == "new" or read_store_contents(bochner.open_dataset(tmp_path / "s")) == before


def test_too_little_scratch_space_is_reported_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(BochnerError, match="`scratch="):
        bochner.ingest(generate_table(), tmp_path / "s", target="y")


WRITER_SCRIPT = """
import sys, bochner, zarr
ingest = bochner.ingest
ingest(sys.argv[1], sys.argv[2] + "-warm-up", target="first", overwrite=True)
import os, time
for line in sys.stdin:
    if (child := os.fork()) == 0:
        ingest(sys.argv[1], sys.argv[2], target="first", chunk_rows=1000, append=line.strip() == "append")
        os._exit(0)
    print(child, flush=True)
    os.waitpid(child, 0)
    print("ended", flush=True)
"""


def test_ingestion_killed_at_random_moments_is_complete_or_absent(tmp_path):
    write_susy_like(tmp_path / "a.csv", 60_000)
    store, rng = tmp_path / "s", np.random.default_rng(0)
    command = [sys.executable, "-c", WRITER_SCRIPT, tmp_path / "a.csv", store]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:

        def write(mode, kill_after=None):
            print(mode, file=writer.stdin, flush=True)
            child, started = int(writer.stdout.readline()), time.monotonic()
            if kill_after is not None:
                time.sleep(kill_after)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child, signal.SIGKILL)
            writer.stdout.readline()
            return time.monotonic() - started

        duration, interrupted = write("new"), 0
        X = bochner.susy_like(60_000)[0]
        for trial in range(trial_count := 20 if os.environ.get("BOCHNER_LONG") else 8):
            copies = len(bochner.open_dataset(store).all) // 60_000 if store.exists() else 0
            if trial % 4 == 0 and copies:
                shutil.rmtree(store)
                copies = 0
            write("append" if copies else "new", rng.uniform(0, 1.2 * duration))
            now = len(bochner.open_dataset(store).all) // 60_000 if store.exists() else 0
            interrupted += now == copies
            assert now in (copies, copies + 1)
            if now:
                np.testing.assert_array_equal(
                    load_in_source_order(bochner.open_dataset(store).all)[0], np.tile(X, (now, 1))
                )
        write("append" if store.exists() else "new")
    data = bochner.open_dataset(store)
    assert interrupted >= trial_count // 5
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "s", "s-warm-up"]
    assert len(list((store / "segments").iterdir())) == len(data.manifest.segments) + 1


def test_wide_one_hot_rows_are_never_encoded_a_whole_chunk_at_a_time(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"c{j}": pd.Categorical(rng.integers(0, 250, 120_000)) for j in range(8)})
    data = bochner.ingest(frame.assign(y=frame.c0.astype(int) % 2), tmp_path / "s", target="y", chunk_rows=10**6)
    tracemalloc.start()
    LSSVMClassifier(solver="gram", **FAST_FIT_PARAMS).fit(data.train).score(data.train)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.4 * 96_000 * 2000 * 4


@pytest.mark.parametrize("dense_rows", [0, 3000])
def test_rows_of_mostly_zeros_come_through_the_shuffle_whole(dense_rows, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((4000, 1500)) * (rng.random((4000, 1500)) < 0.01)
    X[:dense_rows] += 1
    np.savez(tmp_path / "rows.npz", X=X, y=np.arange(4000) % 3)
    found, y = load_in_source_order(bochner.ingest(tmp_path / "rows.npz", tmp_path / "store").all)
    np.testing.assert_array_equal(found, X.astype(np.float32))
    np.testing.assert_array_equal(y, np.arange(4000) % 3)
