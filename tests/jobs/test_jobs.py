"""Job files, run directories and the commands on them."""

import json
import os
import shutil
import socket
import threading
from pathlib import Path

import jsonschema
import pytest
import yaml
from daemons import wait_until
from job_helpers import (
    CG_STEP,
    GRAM_STEP,
    build_network_step,
    is_in_progress,
    read_latest_record,
    read_model_arrays,
    write_job,
)

import bochner
from bochner import BochnerError
from bochner.datasets.generate import write_susy_like
from bochner.engine import connect
from bochner.errors import CancelledJobError, SupersededError
from bochner.jobs import driver, run_directory, stage_cache
from bochner.jobs.run_directory import RunDirectory
from bochner.jobs.schema import build_job_schema
from bochner.jobs.spec import parse_yaml, read_job

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def short_heartbeat_interval(monkeypatch):
    monkeypatch.setattr(run_directory, "HEARTBEAT_INTERVAL_SECONDS", 0.05)


@pytest.fixture
def job(cli, susy_csv):
    shutil.copy(susy_csv, "rows.csv")
    step = GRAM_STEP | {
        "out": "a.model",
        "evaluate": {"source": "rows.csv"},
        "predict": {"source": "rows.csv", "out": "p.csv"},
    }
    return {"store": "s.zarr", "ingest": {"source": "rows.csv", "target": "first"}, "train": [step, dict(CG_STEP)]}


def get_modification_times(*paths):
    return [os.stat(path).st_mtime_ns for path in paths]


def test_a_run_directory_holds_all_job_records(job, cli):
    result = bochner.run(job)
    directory = Path("runs", result["id"])
    assert read_job(directory / "job.yaml") == read_job(job)
    assert (directory / "lssvm.model").read_bytes() == Path("a.model").read_bytes()
    assert bochner.load(directory / "lssvm-2.model").solver_ == "cg"
    test = bochner.load("a.model").evaluate(bochner.open_dataset("s.zarr"))
    assert json.loads((directory / "metrics.json").read_text())["models"][0]["test"] == test
    assert result["models"][0]["evaluations"][0]["metrics"]["rows"] == 20_000
    status = cli("status", result["id"], "--json").json
    assert (status["state"], status["versions"]["bochner"]) == ("finished", bochner.__version__)
    assert "accuracy" in cli("status", result["id"]).stdout
    assert cli("status").stdout.split()[:2] == [result["id"], "finished"]
    assert cli("logs", result["id"], "--follow").stdout.splitlines()[-1].endswith("Finished")
    assert f"Did you mean {result['id']!r}" in cli("status", result["id"][:-1]).error
    assert "There is no job" in cli("cancel", "../..").error


def test_finished_stages_are_kept_and_missing_ones_made(job):
    bochner.run(job)
    before = get_modification_times("s.zarr/zarr.json", "a.model", "p.csv")
    assert all(model["kept"] for model in bochner.run(job)["models"])
    assert get_modification_times("s.zarr/zarr.json", "a.model", "p.csv") == before
    os.unlink("p.csv")
    bochner.run(job)
    assert get_modification_times("s.zarr/zarr.json", "a.model") == before[:2]
    os.unlink("rows.csv")
    job["train"] = [GRAM_STEP | {"out": "a.model"}]
    assert bochner.run(job)["models"][0]["kept"]


def test_a_changed_job_is_another_job_and_redoes_only_what_changed(job):
    first = bochner.run(job)
    store = get_modification_times("s.zarr/zarr.json")
    job["train"][0]["params"] = GRAM_STEP["params"] | {"alpha": 7.0}
    with pytest.raises(FileExistsError, match=r"a\.model already exists, and was not made by this job"):
        bochner.run(job)
    assert bochner.run(job, overwrite=True)["id"] != first["id"]
    assert (bochner.load("a.model").alpha_, get_modification_times("s.zarr/zarr.json")) == (7.0, store)
    assert bochner.load(f"runs/{first['id']}/lssvm.model").alpha_ == 0.1


@pytest.mark.parametrize("change", ["source", "store", "model"])
def test_changed_files_are_never_taken_for_the_old_ones(change, job, susy_csv):
    bochner.run(job)
    if change == "source":
        Path("rows.csv").write_text("".join(susy_csv.read_text().splitlines(keepends=True)[:5000]))
    elif change == "store":
        bochner.ingest("rows.csv", "s.zarr", append=True)
    else:
        Path("a.model").write_text("mine")
    with pytest.raises(FileExistsError, match="changed since"):
        bochner.run(job)
    trained = bochner.run(job, overwrite=True)["models"][0]
    assert not trained["kept"]
    assert trained["train_rows"] == len(bochner.open_dataset("s.zarr").train)


def test_rows_are_appended_once_even_if_the_driver_dies_just_after(job, monkeypatch):
    bochner.ingest("rows.csv", "s.zarr", target="first")
    write_susy_like("more.csv", 20_000, seed=1)
    job = {"store": "s.zarr", "ingest": {"source": "more.csv", "append": True}}
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(stage_cache.CachedStage, "_write_cache_entry", lambda *_: exit(1))
        bochner.run(job)
    assert [bochner.run(job)["store"]["rows"] for _ in range(2)] == [40_000, 40_000]


def start_job_thread(file):
    """Start a job on a thread, and return once it is training. The list gets its error."""
    errors, job = [], read_job(file)

    def run():
        try:
            bochner.run(file)
        except BochnerError as error:
            errors.append(error)

    (thread := threading.Thread(target=run, daemon=True)).start()
    wait_until(lambda: is_in_progress(read_latest_record(job.runs, job.id), "Training"))
    return RunDirectory(job.runs, job.id), thread, errors


def test_a_cancelled_job_resumes_to_the_same_model(cli, susy_csv, tmp_path):
    directory, thread, errors = start_job_thread(file := write_job(tmp_path, susy_csv, build_network_step(epochs=80)))
    assert cli("cancel", directory.id, "--json").json["state"] == "cancelled"
    thread.join()
    assert isinstance(errors[0], CancelledJobError)
    assert list(tmp_path.glob("runs/*/checkpoints/*/training.checkpoint"))
    assert "cancelled" in cli("logs", directory.id, "--follow").error
    assert cli("resume", directory.id).exit_code == 0
    assert sum(" epoch 1," in line for line in bochner.logs(directory.id)) == 1
    unbroken = bochner.run(yaml.safe_load(file.read_text()), runs="others", overwrite=True)["models"][0]["out"]
    assert read_model_arrays((directory / "hybrid.model").path) == read_model_arrays(unbroken)


def test_a_superseded_driver_writes_nothing_more(cli, susy_csv, tmp_path):
    directory, thread, errors = start_job_thread(file := write_job(tmp_path, susy_csv, build_network_step(epochs=5000)))
    assert bochner.status(directory.id)["state"] == "running"
    assert "is running already" in cli("run", file).error
    assert directory.acquire_lease(2, "a successor")
    assert not directory.acquire_lease(2, "another")
    thread.join()
    assert isinstance(errors[0], SupersededError)
    assert directory.read_attempt_record(1)["state"] == "running"
    assert not list(tmp_path.rglob("*.model"))


def test_the_lease_is_checked_at_the_moment_of_writing(job, monkeypatch):
    monkeypatch.setattr(run_directory, "HEARTBEAT_INTERVAL_SECONDS", 1000)
    directory, save = RunDirectory("runs", read_job(job).id), bochner.LSSVMClassifier.save

    def save_after_takeover(model, *arguments, **options):
        directory.acquire_lease(2, "a successor")
        save(model, *arguments, **options)

    monkeypatch.setattr(bochner.LSSVMClassifier, "save", save_after_takeover)
    with pytest.raises(SupersededError):
        bochner.run(job)
    assert sorted(os.listdir()) == ["rows.csv", "runs", "s.zarr"]


@pytest.mark.parametrize("beaten", ["2001-01-01T00:00:00+00:00", "2999-01-01T00:00:00+00:00"])
def test_a_silent_driver_is_not_running_whatever_its_clock_said(beaten, job, monkeypatch):
    monkeypatch.setattr(run_directory, "LEASE_TIMEOUT_SECONDS", 0.3)
    directory = RunDirectory("runs", bochner.run(job)["id"])
    run_directory.write_json(
        directory.get_attempt_path(1, "json"),
        directory.read_attempt_record(1) | {"state": "running", "updated": beaten},
    )
    assert bochner.status(directory.id)["state"] == "interrupted"


def test_a_failure_is_recorded(job, cli):
    job["ingest"]["target"] = "absent"
    with pytest.raises(BochnerError, match="absent"):
        bochner.run(job)
    (status,) = bochner.status()
    assert (status["state"], status["stage"], "absent" in status["error"]) == ("failed", "ingest", True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "store: s\ntrain: [{model: lssvm, predict: [{source: a, out: b.csv, probabilites: true}]}]",
            "train[0], predict[0]: There is no setting 'probabilites'. Did you mean 'probabilities'",
        ),
        ("store: s\ningest: {source: a, seed: soon}", "ingest: seed='soon' is not valid"),
        ("store: s\ningest: {target: y}", "ingest: The setting 'source' is required"),
        ("store: s\ntrain: [{model: lssvm}, {model: mlp, params: {epochs: -1}}]", "train[1]: epochs=-1"),
        ("store: s\ntrain: [lssvm]", "train[0]: This must hold"),
        ("train: {model: lssvm}", "'store' is required"),
        ("store: s\ntrain: {model: svm}", "Did you mean 'lssvm'"),
    ],
)
def test_mistakes_name_their_field_and_the_schema_agrees(text, message, cli):
    Path("job.yaml").write_text(text)
    assert message in cli("run", "job.yaml").error
    assert not jsonschema.Draft202012Validator(build_job_schema()).is_valid(parse_yaml(text, ""))
    assert os.listdir() == ["job.yaml"]


def test_the_schema_is_current_and_takes_the_configs(cli, job):
    schema = json.loads((ROOT / "configs" / "job.schema.json").read_text())
    assert schema["properties"].keys() == cli("schema").json["properties"].keys()
    assert collect_setting_names(schema) == collect_setting_names(build_job_schema())
    for content in [job, *(parse_yaml(path.read_text("utf-8"), "") for path in (ROOT / "configs").glob("*.yaml"))]:
        jsonschema.validate(content, schema)


def collect_setting_names(schema):
    """The names of all settings, which unlike the layout do not vary with pydantic's version."""
    if isinstance(schema, list):
        return [name for item in schema for name in collect_setting_names(item)]
    if isinstance(schema, dict):
        return [*schema.get("properties", ()), *collect_setting_names(list(schema.values()))]
    return []


def test_mistakes_about_files_are_found_before_any_work(job):
    job["train"][1]["out"] = "a.model"
    with pytest.raises(BochnerError, match="for two things"):
        bochner.run(job)
    job["train"][1] = CG_STEP | {"evaluate": {"source": "absent.csv"}}
    with pytest.raises(FileNotFoundError, match=r"absent\.csv"):
        bochner.run(job)
    assert os.listdir() == ["rows.csv"]


def test_an_absent_scheduler_is_explained(cli, job, monkeypatch):
    monkeypatch.setattr(connect, "CONNECT_TIMEOUT_SECONDS", 0.5)
    Path("job.yaml").write_text(yaml.safe_dump(job))
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        assert "No Dask scheduler answers" in cli("submit", "job.yaml", "--scheduler", address).error
    assert "names no scheduler" in cli("submit", "job.yaml", "--scheduler-file", "absent.json").error
    assert "Give --scheduler" in cli("submit", "job.yaml").error
    assert "no network interface" in cli("run", "job.yaml", "--workers", 1, "--interface", "absent0").error


def test_python_submits_to_the_active_client(job, client):
    status = bochner.wait(job_id := bochner.submit(job))
    assert (status["state"], [listed["id"] for listed in bochner.status()][-1]) == ("finished", job_id)
    assert status["models"][0]["test"]["accuracy"] > 0.75


def test_a_job_that_never_began_is_not_queued_on_a_scheduler_that_lost_it(job, cluster):
    driver.prepare_attempt(checked := read_job(job), overwrite=False)
    assert bochner.status(checked.id)["state"] == "queued"
    assert bochner.status(checked.id, runs="runs", scheduler=cluster.scheduler_address)["state"] == "interrupted"
