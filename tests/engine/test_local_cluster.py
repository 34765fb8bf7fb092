"""Interrupting and restarting the clusters that the command line starts."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
from daemons import wait_until

from bochner.engine.connect import start_local_cluster
from bochner.engine.options import SchedulerOptions


def test_a_scheduler_file_is_replaced_only_if_its_scheduler_is_gone(tmp_path):
    options = SchedulerOptions(scheduler_file=str(file := tmp_path / "cluster.json"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        content = json.dumps({"address": f"tcp://127.0.0.1:{server.getsockname()[1]}"})
        for text in ("the user's notes", content):
            file.write_text(text)
            with pytest.raises(FileExistsError, match="delete the file"):
                start_local_cluster(1, options)
            assert file.read_text() == text
    with start_local_cluster(1, options) as cluster:
        assert json.loads(file.read_text())["address"] == cluster.scheduler_address


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
@pytest.mark.parametrize("is_started", [False, True])
def test_ctrl_c_prints_no_traceback(is_started, tmp_path):
    process = subprocess.Popen(
        [sys.executable, "-m", "bochner", "cluster", "--workers", "1", "--scheduler-file", file := tmp_path / "c.json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(process.stdout.readline if is_started else file.exists)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert not file.exists()
