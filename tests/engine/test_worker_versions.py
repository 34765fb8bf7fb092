"""Workers whose Python or Bochner version differs from the client's, on real clusters."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from daemons import DaskProcesses, wait_until
from distributed import Client

import bochner
from bochner import BochnerError
from bochner.engine.cluster import ClusterExecutor
from bochner.engine.versions import check_versions

EXPECTED_MESSAGES = {
    "python": rf"Worker tcp://127\.0\.0\.1:\d+ runs Python 3\.9\. Restart it with Python 3\.{sys.version_info.minor}",
    "bochner": r"Worker tcp://127\.0\.0\.1:\d+ has Bochner 0\.0\.1\. Install version",
}
# Only one interpreter is certain to be installed, so the worker misreports its own.
REPORT_OTHER_PYTHON = """
from distributed import versions
versions.get_package_info = lambda names, get=versions.get_package_info: get(names) | {"python": "3.9.1.final.0"}
"""


def add_mismatched_worker(dask, package):
    if package == "python":
        return dask.add_worker("--preload", REPORT_OTHER_PYTHON)
    (metadata_directory := dask.directory / "site" / "bochner-0.0.1.dist-info").mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: bochner\nVersion: 0.0.1\n")
    (metadata_directory.parent / "bochner.py").touch()  # it lacks the modules that tasks refer to
    return dask.add_worker(env={"PYTHONPATH": str(metadata_directory.parent)})


def test_an_estimator_names_a_connected_worker_with_another_python(tmp_path, susy_store):
    with DaskProcesses(tmp_path, 0) as dask, Client(dask.address) as client:
        add_mismatched_worker(dask, "python")
        client.wait_for_workers(1, timeout=60)
        with pytest.raises(BochnerError, match=EXPECTED_MESSAGES["python"]):
            bochner.LSSVMClassifier(n_basis=64, gamma=0.02, alpha=1).fit(susy_store.train)


@pytest.mark.parametrize("package", EXPECTED_MESSAGES)
def test_a_late_worker_is_named_and_closed(package, tmp_path):
    with ThreadPoolExecutor(1) as pool, DaskProcesses(tmp_path, 0) as dask, Client(dask.address) as client:
        check_versions(client)
        reduction = pool.submit(ClusterExecutor(client).reduce, time.sleep, max, [[60]])
        worker = add_mismatched_worker(dask, package)
        with pytest.raises(BochnerError, match=EXPECTED_MESSAGES[package]):
            reduction.result(timeout=50)
        assert worker.wait(timeout=50) >= 0

        dask.add_worker()
        assert ClusterExecutor(client).reduce(abs, max, [[-3], [2]]) == 3


def test_the_scheduler_accepts_any_worker_after_the_client_has_left(tmp_path):
    with DaskProcesses(tmp_path, 0) as dask:
        with Client(dask.address) as client:
            check_versions(client)
        with Client(dask.address) as client:
            add_mismatched_worker(dask, "python")
            wait_until(client.nthreads)
            assert client.submit(abs, -1).result() == 1
