import io
import json
import os
import shutil
import signal
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import Client
from hypothesis import HealthCheck, settings

import bochner
from bochner.cli.main import main
from bochner.datasets.generate import write_susy_like
from bochner.engine.connect import start_local_cluster

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("BOCHNER_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("BOCHNER_DATA does not name a directory of public data sets")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def cluster():
    with start_local_cluster(2) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    """An active client of a real two-process cluster on loopback."""
    with Client(cluster) as active:
        yield active


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.exit_code == 0, self.stderr
        return json.loads(self.stdout)

    @property
    def error(self):
        assert self.exit_code != 0
        assert self.stderr.count("Error") == 1
        return self.stderr


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run a command in a fresh directory. An uncaught exception, which users would see as a traceback, fails."""
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)

    def run(*arguments):
        out, err, code = io.StringIO(), io.StringIO(), 0
        with redirect_stdout(out), redirect_stderr(err):
            try:
                main([str(argument) for argument in arguments])
            except SystemExit as exit_:
                code = exit_.code or 0
        return CliResult(code, out.getvalue(), err.getvalue())

    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def people():
    """A generated table with numbers, gaps, text, dates and an id."""
    rng, count = np.random.default_rng(0), 600
    frame = pd.DataFrame(
        {
            "ref": [f"P-{number:04d}" for number in range(count)],
            "age": rng.integers(18, 90, count),
            "income": np.where(rng.random(count) < 0.05, np.nan, rng.normal(3000, 900, count).round(2)),
            "town": rng.choice(["Gent", "Liège", "Sint Niklaas"], count),
            "joined": pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 900, count), unit="D"),
        }
    )
    score = (frame.age - 50) / 10 + 3 * (frame.town == "Gent") - 1 + rng.normal(0, 0.3, count)
    return frame.assign(buys=np.where(score > 0, "yes", "never"))


@pytest.fixture(scope="session")
def susy_store(tmp_path_factory):
    X, y = bochner.susy_like(30_000)
    frame = pd.DataFrame(X).add_prefix("x").assign(label=y)
    return bochner.ingest(frame, tmp_path_factory.mktemp("susy") / "store.zarr", target="label", chunk_rows=2500)


@pytest.fixture(scope="session")
def susy_csv(tmp_path_factory):
    write_susy_like(path := tmp_path_factory.mktemp("csv") / "generated.csv", 20_000, 0, False)
    return path


@pytest.fixture(scope="module")
def s3_bucket(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS")
    from s3_server import serve_s3

    with serve_s3(tmp_path_factory.mktemp("s3")) as url:
        yield url
