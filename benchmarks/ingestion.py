"""Ingestion time and memory through the command line, start-up included. All rows are generated."""

import gzip
import io
import shutil
import sys
import time

import h5py
import numpy as np
import pandas as pd
import zarr
from harness import BOCHNER_COMMAND, WORK_DIRECTORY, measure_command, print_row, run_parts, time_call
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

import bochner
from bochner.datasets.generate import write_susy_like

STORE = WORK_DIRECTORY / "ingested.zarr"
DASK_SCRIPT = """
import sys, dask.dataframe as dd
frame = dd.read_csv(sys.argv[1], header=None, dtype="float32", engine=sys.argv[3])
rows = frame.to_dask_array(lengths=True) if sys.argv[4] == "lazy" else frame.persist().to_dask_array(lengths=True)
rows.rechunk((200_000, -1)).to_zarr(sys.argv[2], compressors=None)
"""
GUNZIP_SCRIPT = "import sys, {0}\nwith {0}.open(sys.argv[1]) as file:\n    while file.read(1 << 20): pass"


def ensure_susy_csv(gigabytes):
    """SUSY's own spelling, %.18e. A block of 200,000 rows is repeated, which no contestant can exploit."""
    path = WORK_DIRECTORY / f"susy-{gigabytes}GB.csv"
    if not path.exists():
        X, y = bochner.susy_like(200_000)
        np.savetxt(text := io.BytesIO(), np.column_stack([y, X]), delimiter=",")
        with path.open("wb") as file:
            while file.tell() < gigabytes * 1e9:
                file.write(text.getbuffer())
    return path


def measure_ingestion(*arguments, repeats=1):
    runs = []
    for _ in range(repeats):
        shutil.rmtree(STORE, ignore_errors=True)
        runs.append(measure_command(*BOCHNER_COMMAND, "ingest", arguments[0], STORE, *arguments[1:]))
    return min(runs)


def measure_dask_ingestion(path, engine, mode):
    shutil.rmtree(WORK_DIRECTORY / "dask.zarr", ignore_errors=True)
    return measure_command(sys.executable, "-c", DASK_SCRIPT, path, WORK_DIRECTORY / "dask.zarr", engine, mode)


def measure_against_dask():
    """a 2 GB SUSY-format CSV; Dask neither shuffles nor measures columns"""
    path = ensure_susy_csv(2)
    bochner_seconds, memory = measure_ingestion(path, "--target", "first", repeats=3)
    print_row("contestant", "seconds", "peak MB", "ratio")
    print_row("bochner ingest", bochner_seconds, memory, 1.0)
    print_row("bochner ingest --workers 2", *measure_ingestion(path, "--target", "first", "--workers", 2), "")
    for engine in ("c", "pyarrow"):
        for mode in ("lazy", "persisted"):
            seconds, memory = min(
                measure_dask_ingestion(path, engine, mode) for _ in range(2 if engine == "pyarrow" else 1)
            )
            print_row(f"dask.dataframe, {engine} engine, {mode}", seconds, memory, seconds / bochner_seconds)


def measure_one_gigabyte():
    """1 GB of CSV against out-of-core Dask: repeated rows in SUSY's spelling, and distinct shorter ones"""
    if not (distinct := WORK_DIRECTORY / "generated-1GB.csv").exists():
        write_susy_like(distinct, 5_300_000)
    print_row("file", "bochner seconds", "Dask seconds", "ratio")
    for path in (ensure_susy_csv(1), distinct):
        bochner_seconds, _ = measure_ingestion(path, "--target", "first", repeats=3)
        dask_seconds, _ = min(measure_dask_ingestion(path, "pyarrow", "lazy") for _ in range(3))
        print_row(path.name, bochner_seconds, dask_seconds, dask_seconds / bochner_seconds)


def generate_sparse_rows(row_count, column_count, entries_per_row=50):
    """Counts of words with Zipf frequencies. The label is the sign of a random linear function."""
    rng = np.random.default_rng(0)
    # One column from each of `entries_per_row` residue classes, so that a row repeats none.
    ranks = (column_count // entries_per_row + 1) ** rng.random((row_count, entries_per_row), np.float32)
    columns = (ranks.astype(np.int32) - 1).clip(max=column_count // entries_per_row - 1) * entries_per_row
    columns = np.sort(columns + np.arange(entries_per_row, dtype=np.int32), axis=1).ravel()
    starts = np.arange(row_count + 1, dtype=np.int32) * entries_per_row
    X = sparse.csr_array((1 + rng.random(len(columns), np.float32), columns, starts), (row_count, column_count))
    scores = X @ rng.standard_normal(column_count, np.float32)
    return X, (scores > np.median(scores)).astype(int)


def measure_sparse_store(row_count=1_000_000, column_count=100_000):
    """1M × 100,000 with 50 values a row: the store's size, and an LS-SVM's CPU seconds from it and from memory"""
    X, y = generate_sparse_rows(row_count + 10_000, column_count)
    (X, X_test), (y, y_test) = (X[:row_count], X[row_count:]), (y[:row_count], y[row_count:])
    started = time.process_time()
    bochner.ingest(X, STORE, labels=y, test_fraction=0, overwrite=True)
    store_bytes = sum(path.stat().st_size for path in STORE.rglob("*") if path.is_file())
    csr_bytes = X.data.nbytes + X.indices.nbytes + X.indptr.nbytes
    print_row("ingest", time.process_time() - started, f"{store_bytes / 1e6:.0f} MB", f"CSR {csr_bytes / 1e6:.0f} MB")
    for name in ("store", "memory"):
        started = time.process_time()
        rows = (bochner.open_dataset(STORE).train,) if name == "store" else (X, y)
        model = bochner.LSSVMClassifier(n_basis=512, gamma=0.001, alpha=0.1, scale=False).fit(*rows)
        print_row(f"fit from {name}", time.process_time() - started, f"accuracy {model.score(X_test, y_test):.3f}")


def measure_million_columns():
    """200,000 × 1M with 50 values a row: seconds and peak MB of each command, on a store"""
    X, y = generate_sparse_rows(200_000, 1_000_000)
    print_row("ingest", time_call(bochner.ingest, X, STORE, labels=y, overwrite=True)[0])
    for name, flags in {"lssvm": [], "hybrid": ["--set=epochs=2"]}.items():
        flags += ["--model", name, "--out", path := WORK_DIRECTORY / "wide.model", "--overwrite"]
        cost = measure_command(*BOCHNER_COMMAND, "train", STORE, *flags)
        print_row(name, *cost, f"accuracy {bochner.load(path).score(bochner.open_dataset(STORE).test):.3f}")


def measure_compressed():
    """the same file as one .csv.gz"""
    path = WORK_DIRECTORY / "susy-2GB.csv.gz"
    if not path.exists():
        with ensure_susy_csv(2).open("rb") as plain, gzip.open(path, "wb", compresslevel=1) as packed:
            shutil.copyfileobj(plain, packed)
    print_row("bochner ingest", *measure_ingestion(path, "--target", "first"))
    for module in ("gzip", "isal.igzip"):
        print_row(
            f"bare decompression, {module}", *measure_command(sys.executable, "-c", GUNZIP_SCRIPT.format(module), path)
        )


def measure_formats():
    """4M × 18 in the other formats (1M for LIBSVM), and 20,000 × 5,000 as CSV"""
    X, y = bochner.susy_like(4_000_000)
    directory = WORK_DIRECTORY / "formats"
    if not directory.exists():
        directory.mkdir()
        pd.DataFrame(X).add_prefix("x").assign(y=y).to_parquet(directory / "a.parquet")
        np.savez(directory / "a.npz", X=X, y=y)
        with h5py.File(directory / "a.h5", "w") as file:
            file["X"], file["y"] = X, y
        zarr.save_group(str(directory / "a.zarr"), X=X, y=y)
        dump_svmlight_file(X[:1_000_000], y[:1_000_000], str(directory / "a.libsvm"))
        np.savetxt(text := io.BytesIO(), np.random.default_rng(0).standard_normal((1000, 5001)), "%.6g", ",")
        (directory / "wide.csv").write_bytes(text.getvalue() * 20)
    for path in sorted(directory.iterdir()):
        target = ["--target", "last"] if path.suffix in (".parquet", ".csv") else []
        print_row(path.name, *measure_ingestion(path, *target, repeats=2))
    print_row("wide.csv by dask.dataframe", *measure_dask_ingestion(directory / "wide.csv", "pyarrow", "persisted"))


def _measure_full_job(gigabytes, models):
    path = ensure_susy_csv(gigabytes)
    print_row("ingest", *measure_ingestion(path, "--target", "first"), f"{len(bochner.open_dataset(STORE).all):,} rows")
    for name, settings in models.items():
        model = WORK_DIRECTORY / f"{name}.model"
        print_row(
            f"train {name}",
            *measure_command(
                *BOCHNER_COMMAND, "train", STORE, "--model", name, "--out", model, "--overwrite", *settings
            ),
        )
    for source in (STORE, path):
        command = [
            "predict",
            model,
            source,
            "--out",
            WORK_DIRECTORY / "predictions.csv",
            "--overwrite",
            "--probabilities",
        ]
        print_row(f"predict from {source.suffix}", *measure_command(*BOCHNER_COMMAND, *command))


def measure_memory():
    """seconds and peak MB of a whole job on 5M rows, with default models"""
    _measure_full_job(2.4, {"hybrid": ["--set", "embeddings=false"], "lssvm": []})


def measure_memory_tenfold():
    """the same on 20 GB, with one epoch of a small network"""
    _measure_full_job(20, {"lssvm": [], "hybrid": ["--set", "epochs=1", "--set", "layers=[[64,128]]"]})
    ensure_susy_csv(20).unlink()


if __name__ == "__main__":
    run_parts(
        __doc__,
        measure_against_dask,
        measure_one_gigabyte,
        measure_sparse_store,
        measure_million_columns,
        measure_compressed,
        measure_formats,
        measure_memory,
        measure_memory_tenfold,
    )
