"""Credentials, Python values and mistakes in jobs and commands. All tables are generated."""

import os
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest
import yaml

import bochner
from bochner import BochnerError
from bochner.jobs import run_directory
from bochner.jobs.spec import read_job
from bochner.serialization import archive

SECRET = "dummy" + "secret"
LSSVM_STEP = {"model": "lssvm", "params": {"n_basis": 16, "gamma": 0.1, "alpha": 1.0}}
TRAIN_MLP = ("train", "store.zarr", "--model", "mlp", "--set", "layers=[8]", "--out", "net.model")


@pytest.fixture(autouse=True)
def people_store(cli, people, monkeypatch):
    monkeypatch.setattr(run_directory, "HEARTBEAT_INTERVAL_SECONDS", 0.05)
    people.drop(columns="ref").to_csv("people.csv", index=False)
    bochner.ingest("people.csv", "store.zarr", target="buys")


@pytest.fixture
def secret_url():
    """A directory whose URL has a password, and which holds the table."""
    url, memory = f"memory://user:{SECRET}@host", fsspec.filesystem("memory")
    memory.pipe_file(f"{url}/people.csv", Path("people.csv").read_bytes())
    yield url
    memory.rm(url, recursive=True)


def build_remote_job(url):
    step = {
        "model": "mlp",
        "params": {"epochs": 1, "layers": [8], "checkpoint": f"{url}/net.checkpoint"},
        "out": f"{url}/net.model",
        "evaluate": {"source": f"{url}/people.csv"},
        "predict": {"source": f"{url}/people.csv", "out": f"{url}/predictions.csv"},
    }
    ingest = {"source": f"{url}/people.csv", "target": "buys"}
    return {"runs": f"{url}/runs", "store": f"{url}/store.zarr", "ingest": ingest, "train": step}


def test_a_job_with_credentials_runs_and_records_none(cli, secret_url):
    Path("job.yaml").write_text(yaml.safe_dump(job := build_remote_job(secret_url)))
    outcomes = [cli("run", "job.yaml", "--json")]
    job_id, runs = outcomes[0].json["id"], ("--runs", job["runs"])
    outcomes += [cli(*arguments, *runs) for arguments in [("status", job_id, "--json"), ("status",), ("logs", job_id)]]
    assert outcomes[1].json["state"] == "finished"
    outcomes += [cli("resume", job_id, *runs), cli("status", "absent", *runs), cli("run", "job.yaml", "--json")]
    assert "`bochner run`" in outcomes[-3].error
    assert outcomes[-1].json["models"][0]["kept"]
    assert not [outcome for outcome in outcomes if SECRET in outcome.stdout + outcome.stderr]
    files = fsspec.filesystem("memory").cat(secret_url, recursive=True, on_error="omit")
    assert any(name.endswith("predictions.csv") for name in files)
    assert not [name for name, content in files.items() if SECRET.encode() in content]


def test_a_failed_job_records_no_credentials(cli, secret_url):
    ingest = {"source": f"{secret_url}/people.csv", "target": "absent"}
    Path("job.yaml").write_text(yaml.safe_dump({"store": "other.zarr", "ingest": ingest}))
    assert SECRET not in cli("run", "job.yaml").error
    assert bochner.status()[0]["state"] == "failed"
    assert not [path for path in Path("runs").rglob("*.*") if path.is_file() and SECRET in path.read_text()]


def test_the_job_id_depends_on_the_query_but_not_on_credentials():
    def get_job_id(url):
        return read_job({"store": "s.zarr", "ingest": {"source": url}}).id

    url = "http://127.0.0.1/a.csv?day=1"
    assert get_job_id(url) == get_job_id(f"http://user:{SECRET}@127.0.0.1/a.csv?day=1&token={SECRET}")
    assert get_job_id(url) != get_job_id(url.replace("day=1", "day=2"))


def test_class_labels_that_are_urls_are_not_redacted(cli, people):
    labels = {"yes": "https://example.org/?page=1", "never": "https://example.org/?page=2"}
    bochner.ingest(people.assign(buys=people.buys.map(labels)), "urls.zarr", target="buys")
    assert set(cli("info", "urls.zarr", "--json").json["classes"]) == set(labels.values())


def test_numpy_values_and_paths_give_the_same_job():
    def build_job(path_type, layers, rate, epochs, columns):
        parameters = {"layers": layers, "learning_rate": rate, "epochs": epochs, "checkpoint": path_type("c")}
        tune = {"space": {"batch_size": layers}}
        step = {"model": "mlp", "params": parameters, "tune": tune, "columns": columns, "out": path_type("m")}
        return read_job({"store": path_type("store.zarr"), "train": step})

    actual = build_job(Path, np.array([4, 8]), np.float32(0.5), np.int64(2), np.array(["age"]))
    expected = build_job(str, [4, 8], 0.5, 2, ["age"])
    assert (actual, actual.id) == (expected, expected.id)


def test_resume_replaces_an_output_only_with_its_own_overwrite_flag(cli):
    job_id = bochner.run({"store": "store.zarr", "train": LSSVM_STEP | {"out": "a.model"}}, overwrite=True)["id"]
    Path("a.model").write_text("edited")
    assert "--overwrite" in cli("resume", job_id).error
    assert Path("a.model").read_text() == "edited"
    assert cli("resume", job_id, "--overwrite").exit_code == 0
    assert bochner.load("a.model").alpha_ == 1


def test_warm_start_continues_the_model_at_out(cli):
    warm_start = ("--set", "warm_start=true", "--overwrite")
    assert "no file there" in cli(*TRAIN_MLP, *warm_start).error
    assert cli(*TRAIN_MLP, "--set", "epochs=3").exit_code == 0
    expected = bochner.load("net.model").set_params(warm_start=True, epochs=2)
    expected.fit(bochner.open_dataset("store.zarr").train)
    assert len(cli(*TRAIN_MLP, *warm_start, "--set", "epochs=2", "--json").json["history"]) == 5
    np.testing.assert_array_equal(bochner.load("net.model").network_.parameters, expected.network_.parameters)
    assert "cannot apply layers=[9]" in cli(*TRAIN_MLP, *warm_start, "--set", "layers=[9]").error
    assert "tuning" in cli("tune", *TRAIN_MLP[1:], *warm_start).error

    step = {"model": "mlp", "params": {"warm_start": True, "epochs": 1}}
    with pytest.raises(BochnerError, match="has no `out`"):
        bochner.run({"store": "store.zarr", "train": step})
    for _ in range(2):
        bochner.run({"store": "store.zarr", "train": step | {"out": "net.model"}}, overwrite=True)
    assert len(bochner.load("net.model").history_) == 6


@pytest.mark.parametrize(
    "command",
    [
        "train store.zarr --out store.zarr/zarr.json",
        "train store.zarr --config job.yaml --out link/job.yaml",
        "tune store.zarr --space job.yaml --out job.yaml",
        "report a.model store.zarr --out link/a.model",
        "predict a.model *.csv --out link/people.csv",
        "predict a.model store.zarr --out link/store.zarr",
        "forecast a.model store.zarr --future p*.csv --out people.csv",
        "communities link/p*.csv --out people.csv",
        "ingest store.zarr/segments link/store.zarr",
        "run job.yaml",
        "run self.yaml",
    ],
)
def test_no_output_replaces_an_input(command, cli):
    os.symlink(".", "link")
    Path("a.model").write_text("a model")
    ingest = {"source": "p*.csv", "target": "buys"}
    for name, out in {"job.yaml": "link/people.csv", "self.yaml": "self.yaml"}.items():
        Path(name).write_text(yaml.safe_dump({"store": "s.zarr", "ingest": ingest, "train": LSSVM_STEP | {"out": out}}))
    assert "is also the input" in cli(*command.split(), "--overwrite").error


def test_config_applies_the_columns_of_a_job_file(cli):
    Path("job.yaml").write_text(yaml.safe_dump({"store": "store.zarr", "train": LSSVM_STEP | {"columns": ["age"]}}))
    assert cli("train", "store.zarr", "--config", "job.yaml", "--out", "a.model", "--json").json["features"] == 1


@pytest.mark.parametrize(("command", "name"), [("train", "tuning"), ("tune", None)])
def test_a_checkpoint_of_the_other_command_is_refused(command, name, cli):
    fixtures = sorted((Path(__file__).parents[1] / "fixtures" / "format-1-complete").glob("*.checkpoint"))
    content = next(path for path in fixtures if (path.stem == "tuning") == bool(name)).read_bytes()
    Path("net.model.checkpoint").write_bytes(content)
    assert "is not the checkpoint of" in cli(command, *TRAIN_MLP[1:], "--resume").error
    archive.save("net.model.checkpoint", "checkpoint", np.zeros(3), overwrite=True)
    assert "is not the checkpoint of" in cli(command, *TRAIN_MLP[1:], "--resume").error
    Path("net.model.checkpoint").write_bytes(content[:-30])
    assert "damaged" in cli(command, *TRAIN_MLP[1:], "--resume").error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("store: a\ntrain: []\nstore: b", "(line 3, column 1): duplicate key 'store'"),
        ("store: 2024-13-45", "not valid YAML"),
        ("store: &loop [*loop]", "contains itself"),
        ("store: ''\ntrain: {model: lssvm}", "'store' is required"),
        (f"store: [ftp://a-rather-long-user-name-for-a-long-line:{SECRET}@127.0.0.1}}", "line 1"),
        ("store: s\ningest: {source: a, append: true, overwrite: true}", "not both"),
    ],
)
def test_a_bad_job_file_is_explained(text, message, cli):
    Path("job.yaml").write_text(text)
    error = cli("run", "job.yaml").error
    assert message in error
    assert SECRET not in error


def test_a_usage_error_shows_no_credentials(cli):
    outcome = cli("info", "store.zarr", f"ftp://user:{SECRET}@127.0.0.1/a")
    assert (outcome.exit_code, SECRET in outcome.stderr, "127.0.0.1/a" in outcome.stderr) == (2, False, True)


def test_a_closed_pipe_ends_a_command_silently():
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "wb") as pipe:
        done = subprocess.run([sys.executable, "-m", "bochner", "status"], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_warnings_and_uncaught_errors_are_redacted_and_any_text_is_printable():
    script = (
        "import warnings\nfrom bochner.cli.diagnostics import configure_diagnostics\nconfigure_diagnostics()\n"
        f"url = 'ftp://user:{SECRET}@127.0.0.1/a'\nprint('Li\\xe8ge')\nwarnings.warn(url)\nraise LookupError(url)"
    )
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "BOCHNER_TRACEBACK": ""}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert done.stdout == "Li\\xe8ge\n"
    assert done.stderr.splitlines()[:2] == ["Warning: ftp://127.0.0.1/a", "Error: LookupError: ftp://127.0.0.1/a"]
