"""Files of format 1 give the outputs that commit aa0c95a recorded. The fixtures must never be written again."""

import json
import shutil
from datetime import datetime
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest

import bochner
from bochner.serialization import archive

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1-complete"
INDEX, EXPECTED = json.loads((FIXTURES / "index.json").read_text()), dict(np.load(FIXTURES / "expected.npz"))
TABLE = pd.concat([pd.read_csv(FIXTURES / name) for name in ("first.csv", "second.csv")], ignore_index=True)
X = TABLE[["a", "b"]].to_numpy()
INPUTS = {"table": TABLE[:12], "array": X[:12], "wide": EXPECTED["wide"]}
STORE_TARGETS = {"stratified": "label", "ordered": "value", "grouped": "value"}


def load_model(name):
    return bochner.load(FIXTURES / "models" / f"{name}.model")


@pytest.mark.parametrize(("name", "input_name"), INDEX["models"].items())
def test_a_model_keeps_its_outputs(name, input_name):
    model = load_model(name)
    methods = [key.partition(".")[2] for key in EXPECTED if key.startswith(f"{name}.")]
    assert methods
    for method in set(methods) - {"continued"}:
        arguments = (3, X[:3]) if method == "forecast" else (INPUTS[input_name],)
        function = model.compute_cluster_scores if method == "scores" else getattr(model, method)
        actual, expected = np.asarray(function(*arguments)), EXPECTED[f"{name}.{method}"]
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, err_msg=method)
        else:
            assert actual.tolist() == expected.tolist()


def test_running_sums_accept_more_rows():
    model = load_model("running_regressor").partial_fit(X[200:], TABLE.value[200:])
    np.testing.assert_allclose(model.predict(X[:12]), EXPECTED["running_regressor.continued"], atol=1e-8)


@pytest.mark.parametrize(("name", "target"), STORE_TARGETS.items())
@pytest.mark.parametrize("split_name", ["train", "test"])
def test_a_store_keeps_its_rows(name, target, split_name):
    dataset = bochner.open_dataset(FIXTURES / f"{name}.zarr")
    dataset.verify()
    split = getattr(dataset, split_name)
    source_rows = split.source_row.compute()
    np.testing.assert_array_equal(source_rows, EXPECTED[f"{name}.{split_name}.source_row"])
    assert split.y.compute().tolist() == TABLE[target][source_rows].tolist()

    actual = split.sample(len(split), as_frame=True)[0].sort_values("seconds")
    expected = TABLE.iloc[np.sort(source_rows)]
    np.testing.assert_allclose(actual[["a", "b", "amount"]], expected[["a", "b", "amount"]], rtol=1e-6)
    assert actual.seconds.tolist() == expected.seconds.tolist()
    assert actual.day.dt.strftime("%Y-%m-%d").tolist() == expected.day.tolist()
    assert actual.town.astype(object).fillna("").tolist() == expected.town.fillna("").tolist()


def test_a_store_keeps_its_weights_and_ids(cli):
    store, model = FIXTURES / "stratified.zarr", load_model("fourier_panels")
    cli("predict", FIXTURES / "models/fourier_panels.model", store, "--keep", "ref", "--out", "predictions.csv")
    predictions = pd.read_csv("predictions.csv")
    assert predictions.ref.tolist() == TABLE.ref.tolist()
    expected = np.average(predictions.prediction == TABLE.label, weights=TABLE.weight)
    assert model.score(bochner.open_dataset(store).all) == pytest.approx(expected)


@pytest.mark.parametrize(("name", "target"), STORE_TARGETS.items())
def test_a_store_accepts_appended_rows_and_trains(name, target, tmp_path):
    store = shutil.copytree(FIXTURES / f"{name}.zarr", tmp_path / "store.zarr")
    days = pd.date_range("2025-01-01", periods=100).strftime("%Y-%m-%d")
    added = TABLE[:100].assign(ref="S" + TABLE.ref[:100], seconds=TABLE.seconds[:100] + 7000, day=days)
    dataset = bochner.ingest(added, store, append=True)
    dataset.verify()
    stored = dataset.all.sample(400, as_frame=True)[0]
    assert sorted(stored.seconds) == [*TABLE.seconds, *added.seconds]
    model = (bochner.LSSVMClassifier if target == "label" else bochner.LSSVMRegressor)(n_basis=256)
    assert model.fit(dataset.train).score(dataset.test) > 0.5


@pytest.mark.parametrize("name", INDEX["checkpoints"])
def test_a_network_checkpoint_resumes_to_the_recorded_model(name, tmp_path):
    run, checkpoint = INDEX["checkpoints"][name], shutil.copy(FIXTURES / f"{name}.checkpoint", tmp_path)
    data = (X, TABLE.label) if run["input"] == "array" else (bochner.open_dataset(FIXTURES / "stratified.zarr").train,)
    model = bochner.HybridClassifier(**run["parameters"], checkpoint=str(checkpoint), resume=True).fit(*data)
    np.testing.assert_allclose(model.predict_proba(INPUTS[run["input"]]), EXPECTED[f"{name}.resumed"], atol=2e-3)


def test_a_tuning_checkpoint_resumes_with_its_trials(tmp_path):
    checkpoint = shutil.copy(FIXTURES / "tuning.checkpoint", tmp_path)
    saved_trials = list(archive.load(checkpoint, "checkpoint")[1].values())
    model = bochner.tune(
        bochner.LSSVMRegressor(n_basis=12), X, TABLE.value, trials=8, checkpoint=checkpoint, resume=True
    )
    assert len(model.trials_) > len(saved_trials) > 1
    assert model.trials_[: len(saved_trials)] == [{"trial": k} | trial for k, trial in enumerate(saved_trials, 1)]


class RecordedTime(datetime):
    """When the job ran, fsspec's memory file system reported a file's time as a datetime, not as a number."""

    def timestamp(self):
        return self


@pytest.fixture
def run_directory_url():
    """The job's files at the URL where it was interrupted, with the times that its stage records contain."""
    memory = fsspec.filesystem("memory")
    for path, created in INDEX["job"]["created"].items():
        memory.pipe_file(path, (FIXTURES / "job" / path.removeprefix("/format-1/")).read_bytes())
        memory.store[path].created = RecordedTime.fromisoformat(created)
    yield "memory://format-1/runs"
    memory.rm("/format-1", recursive=True)


def test_an_interrupted_job_resumes_from_its_run_directory(run_directory_url):
    job_id, runs = INDEX["job"]["id"], run_directory_url
    assert bochner.status(job_id, runs=runs)["state"] == "interrupted"
    assert bochner.resume(job_id, runs=runs) == job_id

    status, log = bochner.status(job_id, runs=runs), list(bochner.logs(job_id, runs=runs))
    assert (status["state"], status["attempt"]) == ("finished", 2)
    assert [model["kept"] for model in status["models"]] == [True, False]
    assert sum(" epoch 1," in line for line in log) == 1
    actual = bochner.load(status["models"][1]["out"]).predict_proba(TABLE[:12])
    np.testing.assert_allclose(actual, EXPECTED["job.resumed"], atol=2e-3)
