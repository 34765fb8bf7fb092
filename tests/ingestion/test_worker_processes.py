"""A large ingestion on many cores runs in worker processes, which neither outlive it nor run the user's files."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import dask
import numpy as np
import psutil
import pytest

import bochner
from bochner import readers
from bochner.data.options import IngestOptions
from bochner.engine.executors import Executor, ThreadExecutor
from bochner.files import FsPath
from bochner.ingestion import workers

# It has no `__main__` guard. Once the tasks have parsed the rows, it reports that and waits for a line of input.
SCRIPT = """
import bochner, sys
from bochner.ingestion import pipeline, task_runner, workers
workers.count_worker_processes, task_runner.MIN_TASK_BYTES, write_segment = lambda *_: 2, 1, pipeline.write_segment
def wait_and_write(*arguments):
    print("parsed", flush=True)
    input()
    return write_segment(*arguments)
if sys.argv[1] == "wait":
    pipeline.write_segment = wait_and_write
print(len(bochner.ingest("rows.csv", "store", target="y", resume=True).all))
"""
ROW_COUNT = 2000


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{k}.5,{k % 2}\n" for k in range(ROW_COUNT)))
    return path


@pytest.fixture
def start_script(source, tmp_path):
    (tmp_path / "scripts").mkdir()
    (script := tmp_path / "scripts" / "ingest.py").write_text(SCRIPT)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return lambda mode: psutil.Popen(
        [sys.executable, script, mode], cwd=tmp_path, text=True, start_new_session=True, **pipes
    )


@pytest.mark.parametrize(
    ("megabytes", "thread_count", "expected"),
    [(100_000, 3, 0), (100_000, 4, 4), (100_000, 16, 16), (100_000, 128, 64), (100, 16, 0)],
)
def test_processes_need_enough_data_and_cores(megabytes, thread_count, expected, source, monkeypatch):
    monkeypatch.setattr(workers, "get_memory_limit", lambda: 64 << 30)
    (opened,) = readers.open_sources(source, IngestOptions())
    sources = [replace(opened, files=[replace(opened.files[0], nbytes=megabytes << 20)])]
    local, in_memory = [FsPath.from_location(source.parent)], [FsPath.from_location("memory://store")]
    with dask.config.set(num_workers=thread_count):
        assert workers.count_worker_processes(executor := ThreadExecutor(), sources, local) == expected
    assert workers.count_worker_processes(executor, sources, in_memory) == 0
    assert workers.count_worker_processes(Executor(), sources, local) == 0
    with dask.config.set(scheduler="threads"):
        assert workers.count_worker_processes(executor, sources, local) == 0
    monkeypatch.setattr(workers, "get_memory_limit", lambda: 1 << 30)
    assert workers.count_worker_processes(executor, sources, local) == 0


def test_an_error_in_a_process_names_its_line(source, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "count_worker_processes", lambda *_: 2)
    source.write_text("x,y\n" + "1.5,0\n2.5,1\n" * 300_000 + "3.5\n")
    with pytest.raises(bochner.BochnerError, match="line 600002: 1 cells"):
        bochner.ingest(source, tmp_path / "store", target="y")
    assert os.listdir(tmp_path) == ["rows.csv"]


def test_processes_run_neither_the_script_nor_modules_in_the_working_directory(start_script, tmp_path):
    for name in ("random", "signal", "numpy"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    assert start_script("run").communicate(timeout=120) == (f"{ROW_COUNT}\n", "")


@pytest.mark.parametrize("event", ["kill driver", "kill worker", "interrupt"])
def test_no_process_outlives_a_stopped_ingestion_which_resumes(event, start_script):
    driver = start_script("wait")
    assert driver.stdout.readline() == "parsed\n"
    pool = driver.children()
    assert len(pool) == 2
    if event == "interrupt":
        os.killpg(driver.pid, signal.SIGINT)
    else:
        (driver if event == "kill driver" else pool[0]).kill()
    _, errors = driver.communicate("\n", timeout=60)  # it returns once no process holds the pipes
    assert driver.returncode
    assert ("A worker process ended with status -9" in errors) == (event == "kill worker")
    assert errors.count("KeyboardInterrupt") == (event == "interrupt")
    assert start_script("run").communicate(timeout=120)[0] == f"{ROW_COUNT}\n"


def test_processes_write_the_same_bytes_as_threads(tmp_path, monkeypatch):
    """A task of a killed driver may finish after its successor has. The chunks have many Blosc blocks."""
    np.save(path := tmp_path / "rows.npy", np.random.default_rng(0).integers(0, 9, (60_000, 200)).astype(np.float32))
    checksums = []
    for count in (0, 1):
        monkeypatch.setattr(workers, "count_worker_processes", lambda *_, count=count: count)
        checksums.append(bochner.ingest(path, tmp_path / str(count)).manifest.segments[0].checksums["train"])
    np.testing.assert_array_equal(*checksums)
