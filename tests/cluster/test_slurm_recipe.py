"""The Slurm recipe, with stand-ins for sbatch and scancel that run each allocation as a local process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from job_helpers import GRAM_STEP, write_job

import bochner

RECIPE_DIRECTORY = Path(__file__).parents[2] / "cluster" / "slurm"
STUB_COMMANDS = {
    "sbatch": 'set -m; bash -c "$(cat "$1")" > "worker-$$.log" 2>&1 < /dev/null &\necho "Submitted batch job $!"',
    "scancel": 'kill -- "-$1"',
}


@pytest.mark.skipif(sys.platform != "linux", reason="the recipe is for Linux")
@pytest.mark.parametrize("repetition", range(10 if os.environ.get("BOCHNER_LONG") else 1))
def test_a_job_runs_on_tls_workers(repetition, tmp_path, susy_csv):
    for name, script in STUB_COMMANDS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o700)
    environment = os.environ | {
        "PATH": os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "BOCHNER_DRIVER": str(RECIPE_DIRECTORY / "driver.py"),
    }
    options = ["--jobs", "2", "--cores", "1", "--memory", "2GB", "--interface", "lo"]
    command = ["bash", RECIPE_DIRECTORY / "job.sbatch", write_job(tmp_path, susy_csv, GRAM_STEP), *options]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)

    assert result.returncode == 0, result.stderr
    (status,) = bochner.status(runs=tmp_path / "runs")
    assert status["state"] == "finished"
    assert status["models"][0]["test"]["accuracy"] > 0.75
    assert any("Registered to" in log.read_text() and "tls://" in log.read_text() for log in tmp_path.glob("*.log"))
