import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from daemons import DaskProcesses
from distributed import Client

import bochner

COMPILED_LOOP_SCRIPT = """
import numpy as np
from bochner.backends.cpu import updates
updates.apply_axpby(total := np.ones(3), np.ones(3), 2, 3)
print(total.sum(), sum(updates._apply_axpby_flat.stats.cache_hits.values()))
"""


@pytest.fixture
def installed(tmp_path):
    """The package where Numba cannot write: regular files replace its cache directories, which stops even root."""
    shutil.copytree(Path(bochner.__file__).parent, tmp_path / "bochner", ignore=shutil.ignore_patterns("__pycache__"))
    for source in (tmp_path / "bochner").rglob("__init__.py"):
        (source.parent / "__pycache__").touch()
    return tmp_path


def count_cache_hits(installed, home):
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    overrides = {"PYTHONPATH": str(installed), "HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache")}
    total, hits = subprocess.check_output(
        [sys.executable, "-c", COMPILED_LOOP_SCRIPT], env=inherited | overrides
    ).split()
    assert total == b"15.0"
    return int(hits)


def test_a_read_only_install_caches_for_the_user_until_a_shared_loop_changes(installed):
    assert [count_cache_hits(installed, installed / "home") for _ in range(2)] == [0, 1]
    with open(installed / "bochner" / "backends" / "cpu" / "trig.py", "a") as file:
        file.write("# a later release\n")
    assert count_cache_hits(installed, installed / "home") == 0


def test_a_truncated_cache_index_is_rebuilt(installed):
    count_cache_hits(installed, installed / "home")
    (index_file,) = (installed / "home").rglob("*.nbi")
    index_file.write_bytes(b"")
    assert [count_cache_hits(installed, installed / "home") for _ in range(2)] == [0, 1]


def test_it_runs_when_a_cache_file_cannot_be_written(installed):
    count_cache_hits(installed, installed / "home")
    (data_file,) = (installed / "home").rglob("*.nbc")
    data_file.unlink()
    data_file.mkdir()
    assert count_cache_hits(installed, installed / "home") == 0


def test_it_runs_with_nowhere_to_cache(installed):
    (installed / "home").touch()
    assert count_cache_hits(installed, installed / "home") == 0


def test_a_fresh_worker_loads_what_another_process_compiled(tmp_path):
    def count_hits_and_misses():
        from bochner.backends.cpu.updates import _apply_axpby_flat

        exec(COMPILED_LOOP_SCRIPT, {})
        return len(_apply_axpby_flat.stats.cache_hits), len(_apply_axpby_flat.stats.cache_misses)

    exec(COMPILED_LOOP_SCRIPT, {})
    with DaskProcesses(tmp_path, 1) as cluster, Client(cluster.address) as client:
        assert client.submit(count_hits_and_misses).result() == (1, 0)
