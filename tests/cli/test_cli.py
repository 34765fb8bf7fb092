import gzip
import http.server
import io
import signal
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

import bochner
from bochner.commands.training import build_model
from bochner.data import reorder
from bochner.jobs.spec import read_job

FAST_FIT_FLAGS = ["--set", "n_basis=128", "--set", "gamma=0.2", "--set", "alpha=1e-2"]


@pytest.fixture
def trained(cli, people):
    people.to_csv("people.csv", index=False)
    cli("ingest", "people.csv", "people.zarr", "--target", "buys", "--chunk-rows", 50, "--json").json  # noqa: B018
    cli("train", "people.zarr", "--out", "m", *FAST_FIT_FLAGS, "--json").json  # noqa: B018
    return bochner.load("m")


def test_info_and_evaluate(cli, trained):
    info = cli("info", "people.zarr", "--json").json
    expected = {"rows": 600, "train_rows": 480, "test_rows": 120, "features": 4, "task": "classification"}
    assert info.items() >= (expected | {"classes": ["never", "yes"]}).items()
    assert "3 categories" in cli("info", "people.zarr").stdout
    assert cli("info", "m", "--json").json["alpha"] == 0.01
    test, everything = (cli("evaluate", "m", "people.zarr", *s, "--json").json for s in ([], ["--split", "all"]))
    assert (test["rows"], test["accuracy"] > 0.85, list(test)[:4]) == (
        120,
        True,
        ["rows", "accuracy", "auc", "log_loss"],
    )
    from_file = cli("evaluate", "m", "people.csv", "--json").json
    assert [from_file.pop(name) == everything.pop(name) for name in ("per_class", "confusion_matrix")] == [True, True]
    assert from_file == pytest.approx(everything, abs=1e-5)
    assert cli("verify", "people.zarr", "--json").json["intact"]


@pytest.mark.parametrize("out", ["p.csv", "p.csv.gz", "p.parquet", "p.zarr"])
@pytest.mark.parametrize("source", ["people.zarr", "raw.txt"])
def test_predictions_come_in_source_order(source, out, cli, trained, people, monkeypatch):
    monkeypatch.setattr(reorder, "_BUCKET_BYTES", 3000)
    people.drop(columns="buys").iloc[:, ::-1].to_csv("raw.txt", index=False, sep=";", decimal=",")
    assert cli("predict", "m", source, "--out", out, "--probabilities", "--keep", "ref", "--json").json["rows"] == 600
    if out.endswith("zarr"):
        written = pd.DataFrame({name: array[:].tolist() for name, array in zarr.open_group(out).arrays()})
    else:
        written = (pd.read_parquet if out.endswith("parquet") else pd.read_csv)(out)
    assert written.ref.tolist() == people.ref.tolist()
    assert written.prediction.tolist() == trained.predict(people).tolist()
    np.testing.assert_allclose(written.probability_yes, trained.predict_proba(people)[:, 1], atol=1e-4)
    assert "already exists" in cli("predict", "m", source, "--out", out).error
    assert cli("predict", "m", source, "--out", out, "--overwrite").exit_code == 0


def test_labels_keep_their_spelling_and_formulas_stay_text(cli):
    rows = [f"{k % 3 + k / 1000},{['007', '+1', '=SUM(A1)'][k % 3]},@cmd" for k in range(90)]
    Path("a.csv").write_text("x,y,note\n" + "\n".join(rows))
    cli("ingest", "a.csv", "s", "--target", "y", "--drop", "note")
    cli("train", "s", "--out", "m", *FAST_FIT_FLAGS)
    cli("predict", "m", "a.csv", "--out", "p.csv", "--keep", "note")
    assert Path("p.csv").read_text().splitlines()[:4] == ["note,prediction", "'@cmd,007", "'@cmd,+1", "'@cmd,'=SUM(A1)"]
    cli("predict", "m", "a.csv", "--out", "v.csv", "--verbatim")
    assert Path("v.csv").read_text().splitlines()[3] == "=SUM(A1)"


def test_regression_with_chosen_columns_and_intervals(cli, people):
    people.to_csv("a.csv", index=False)
    cli("ingest", "a.csv", "s", "--target", "age")
    assert cli("train", "s", "--out", "m", "--columns", "buys,town", *FAST_FIT_FLAGS, "--json").json["features"] == 2
    assert cli("evaluate", "m", "s", "--json").json["r2"] > 0.5
    people[["town", "buys"]].to_csv("new.csv", index=False)
    cli("predict", "m", "new.csv", "--out", "p.csv", "--interval", 0.8)
    written = pd.read_csv("p.csv")
    assert people.age.between(written.lower, written.upper).mean() == pytest.approx(0.8, abs=0.06)


def test_files_without_a_header_are_matched_by_position(cli):
    cli("generate", "a.csv", "--rows", 500)
    cli("ingest", "a.csv", "s", "--target", "first")
    cli("train", "s", "--out", "m", *FAST_FIT_FLAGS)
    X = bochner.susy_like(500)[0]
    np.savetxt("bare.csv", X, delimiter=",")
    np.save("bare.npy", X)
    for source in ("a.csv", "bare.csv", "bare.npy"):
        cli("predict", "m", source, "--out", "p.csv", "--overwrite")
        assert pd.read_csv("p.csv").prediction.tolist() == bochner.load("m").predict(X).tolist()
    np.savetxt("narrow.csv", X[:, :17], delimiter=",")
    assert "17 columns, where 18 are expected" in cli("predict", "m", "narrow.csv", "--out", "q.csv").error
    assert "lacks 'c0'" in cli("evaluate", "m", "bare.csv").error
    assert not Path("q.csv").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ingest nowhere.csv s --target y", "no file at"),
        ("ingest people.csv s --target bys", "Did you mean 'buys'"),
        ("ingest people.csv s --target income", "column 'income': the cell is missing"),
        ("ingest people.csv s --target buys --numeric town", "is not a number"),
        ("ingest one.csv s --target y", "single class"),
        ("ingest people.csv people.zarr --target buys", "already exists"),
        ("ingest people.csv s --test-fraction 20", "below 1"),
        ("ingest people.csv s --append", "no finished store"),
        ("ingest people.csv", "then the store"),
        ("train people.zarr --out m", "already exists"),
        ("train people.zarr --out n --model svm", "Did you mean 'lssvm'"),
        ("train people.zarr --out n --set alhpa=1", "Did you mean 'alpha'"),
        ("train people.zarr --out n --set alpha", "NAME=VALUE"),
        ("train people.zarr --out n --set alpha=[", "not valid YAML"),
        ("train people.zarr --out n --columns height", "no feature 'height'"),
        ("train people.csv --out n", "no finished store"),
        ("evaluate people.csv people.zarr", "not a Bochner model"),
        ("predict m people.csv --out p.xlsx", "must end in"),
        ("predict m people.csv --out people.csv --overwrite", "also the input"),
        ("predict m one.csv --out p.csv", "lacks 'age'"),
        ("predict m people.csv --out p.csv --interval 0.9", "Only a regressor"),
        ("run people.csv", "name: value"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(command, message, cli, trained):
    Path("one.csv").write_text("x,y\n1,a\n2,a\n")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert message in cli(*command.split()).error
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


JOB = """
store: s.zarr
ingest: {source: people.csv, target: buys}
train:
  - {model: lssvm, out: a.model, params: {n_basis: 64, alpha: 1e-2}, predict: {source: people.csv, out: p.csv}}
  - {model: hybrid, out: b.model, params: {layers: [[8, 32]], epochs: 30}}
"""


def test_a_job_runs_on_a_running_cluster_and_lends_its_parameters(cli, people, cluster):
    people.to_csv("people.csv", index=False)
    Path("job.yaml").write_text(JOB.replace("epochs", "epoch"))
    assert "Did you mean 'epochs'" in cli("run", "job.yaml").error
    assert not Path("s.zarr").exists()
    Path("job.yaml").write_text(JOB)
    models = cli("run", "job.yaml", "--scheduler", cluster.scheduler_address, "--json").json["models"]
    assert [model["test"]["accuracy"] > 0.88 for model in models] == [True, True]
    assert len(pd.read_csv("p.csv")) == 600
    assert all(model["kept"] for model in cli("run", "job.yaml", "--json").json["models"])
    again = cli("train", "s.zarr", "--config", "job.yaml", "--model", "hybrid", "--out", "c.model", "--json").json
    assert again["history"] == models[1]["history"]


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[2] / "configs").glob("*.yaml")), ids=lambda p: p.name)
def test_shipped_configs_are_valid(path):
    steps = read_job(path).train
    assert [build_model(step, "classification").task for step in steps] == ["classification"] * max(1, len(steps))


def test_help_and_info_import_nothing_heavy(cli, trained):
    script = (
        "import sys\nfrom bochner.cli.main import main\ntry: main(sys.argv[1:])\n"
        "finally: print({'sklearn', 'numba', 'pandas', 'scipy', 'zarr', 'dask'} & set(sys.modules))"
    )
    for arguments in (["--help"], ["info", "people.zarr"], ["info", "m"]):
        assert subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).endswith("set()\n")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_resumes_to_the_same_model(stop, cli, susy_store):
    arguments = ["train", susy_store.root, "--model", "hybrid", "--set", "layers=[[32, 64]]", "--set", "epochs=40"]
    arguments += ["--set", "patience=40"]
    script = (
        "import signal, sys\nfrom bochner.nets import checkpoints\ncheckpoints.SAVE_INTERVAL_SECONDS = 0.05\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a shell's background jobs ignore Ctrl-C
        "from bochner.cli.main import main\nmain(sys.argv[1:])"
    )
    with subprocess.Popen([sys.executable, "-c", script, *arguments, "--out", "m"], stderr=subprocess.PIPE) as process:
        while not Path("m.checkpoint").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(stop)
        assert b"Traceback" not in process.stderr.read()
    assert (process.returncode, Path("m").exists()) == (128 + stop, False)
    assert "--resume" in cli(*arguments, "--out", "m").error
    cli(*arguments, "--out", "m", "--resume")
    cli(*arguments, "--out", "unbroken")
    assert Path("m").read_bytes() == Path("unbroken").read_bytes()


@pytest.mark.parametrize("ranges", [True, False])
def test_fetch_resumes_a_broken_download(ranges, cli):
    cli("generate", "a.csv", "--rows", 5000)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as bundle:
        bundle.writestr("SUSY.csv.gz", gzip.compress(Path("a.csv").read_bytes()))
    archive, starts = buffer.getvalue(), []

    class TruncatingHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * ranges
            starts.append(start)
            self.send_response(404 if self.path != "/279/susy.zip" else 206 if start else 200)
            self.send_header("Content-Length", len(archive) - start)
            self.end_headers()
            self.wfile.write(archive[start : start + 150_000 if len(starts) < 3 else None])

    with http.server.HTTPServer(("127.0.0.1", 0), TruncatingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        mirror = f"http://127.0.0.1:{server.server_port}"
        assert cli("fetch", "susy", "s", "--mirror", mirror, "--json").json["rows"] == 5000
        assert (len(starts), starts[2] > starts[1] > 0) == (3, ranges)
        assert cli("fetch", "susy", "t", "--mirror", mirror).exit_code == 0
        assert len(starts) == 3
        server.shutdown()


def test_a_stores_target_can_stand_beside_its_predictions(cli, trained, people):
    assert cli("predict", "m", "people.zarr", "--split", "test", "--keep", "Buys,ref", "--out", "p.csv").exit_code == 0
    written = pd.read_csv("p.csv")
    assert written[["buys", "ref"]].values.tolist() == people.loc[written.row, ["buys", "ref"]].values.tolist()
    assert cli("ingest", "people.csv", "ages.zarr", "--target", "age", "--task", "regression").exit_code == 0
    assert cli("train", "ages.zarr", "--out", "ages", *FAST_FIT_FLAGS).exit_code == 0
    assert cli("predict", "ages", "ages.zarr", "--keep", "age", "--interval", 0.9, "--out", "a.csv").exit_code == 0
    assert pd.read_csv("a.csv").age.tolist() == people.age.tolist()


def test_a_cluster_runs_until_it_is_told_to_stop(cli, susy_store):
    assert "--scheduler-file" in cli("cluster", "--workers", 1).error
    command = [sys.executable, "-m", "bochner", "cluster", "--workers", "1", "--scheduler-file", "cluster.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "tcp://127.0.0.1:" in process.stdout.readline()
            assert cli("verify", susy_store.root, "--scheduler-file", "cluster.json", "--json").json["intact"]
        finally:
            process.terminate()
    assert not Path("cluster.json").exists()


def test_a_second_value_after_a_flag_is_not_taken_for_the_store(cli):
    assert "A flag takes one value" in cli("ingest", "rows.csv", "rows.zarr", "--drop", "total", "tip").error
