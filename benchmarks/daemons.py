"""Real `dask scheduler` and `dask worker` processes, for the benchmarks and the tests."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

DASK = [sys.executable, "-m", "dask"]
NO_DASHBOARD = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": "65536"}  # as a nanny sets


def wait_until(condition, seconds=90.0):
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} did not come true")
        time.sleep(0.02)
    return found


class Daemons:
    """Processes that end with the block. Their output goes to files in `directory`."""

    def __init__(self, directory: Path):
        self.directory, self.processes = directory, []
        directory.mkdir(parents=True, exist_ok=True)

    def start(self, *command, env=None) -> subprocess.Popen:
        with open(self.directory / f"{len(self.processes)}.log", "wb") as log:
            words, env = [str(word) for word in command], os.environ | (env or {})
            self.processes.append(subprocess.Popen(words, stdout=log, stderr=log, cwd=self.directory, env=env))
        return self.processes[-1]

    def read_output(self) -> str:
        return "".join((self.directory / f"{number}.log").read_text() for number in range(len(self.processes)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            process.kill()
            process.wait()


class DaskProcesses(Daemons):
    """A cluster on loopback. Workers have no nanny, so a killed one stays dead."""

    def __init__(self, directory: Path, workers: int, *worker_flags):
        super().__init__(directory)
        self.worker_flags, self.workers = worker_flags, {}
        self.start_scheduler()
        for _ in range(workers):
            self.add_worker()

    def start_scheduler(self):
        self.scheduler_file = self.directory / f"scheduler-{len(self.processes)}.json"
        self.scheduler_file.unlink(missing_ok=True)
        flags = ["--host", "127.0.0.1", "--port", 0, "--scheduler-file", self.scheduler_file, *NO_DASHBOARD]
        self.scheduler = self.start(*DASK, "scheduler", *flags)

    @property
    def address(self) -> str:
        wait_until(lambda: self.scheduler_file.exists() and self.scheduler_file.read_text().rstrip().endswith("\n}"))
        return json.loads(self.scheduler_file.read_text())["address"]

    def add_worker(self, *flags, env=None) -> subprocess.Popen:
        name = f"worker-{len(self.processes)}"
        flags = ["--name", name, "--nthreads", 1, "--no-nanny", *NO_DASHBOARD, *self.worker_flags, *flags]
        address_flags = [
            "--scheduler-file",
            self.scheduler_file,
            "--host",
            "127.0.0.1",
            "--local-directory",
            self.directory,
        ]
        self.workers[name] = self.start(*DASK, "worker", *address_flags, *flags, env=ONE_THREAD | (env or {}))
        return self.workers[name]
