"""Validation files, continued models, jobs that apply a saved model, and comparisons."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import yaml
from sklearn.metrics import f1_score

import bochner

SMALL_LSSVM = ("--set", "n_basis=32")
SMALL_NETWORK = ("--model", "hybrid", "--set", "layers=[[8,16]]", "--set", "epochs=2")


@pytest.fixture
def trained(cli, people):
    people[:400].to_csv("first.csv", index=False)
    people[400:].to_csv("second.csv", index=False)
    assert cli("ingest", "first.csv", "people.zarr", "--target", "buys", "--id", "ref").exit_code == 0
    options = "--pos-label", "never", "--threshold", "f1", "--validation", "second.csv"
    return cli("train", "people.zarr", *SMALL_LSSVM, *options, "--out", "a.model", "--json").json


def test_evaluate_and_predict_follow_the_saved_or_the_given_decision_rule(cli, people, trained):
    saved = cli("evaluate", "a.model", "second.csv", "--json").json
    assert (saved["pos_label"], saved["threshold"]) == ("never", trained["threshold"])
    assert saved["f1"] == pytest.approx(trained["validation"]["f1"])
    swapped = cli("evaluate", "a.model", "second.csv", "--pos-label", "YES", "--json").json
    assert (swapped["confusion_matrix"], swapped["f1"]) == (saved["confusion_matrix"], saved["per_class"]["yes"]["f1"])
    cli("predict", "a.model", "second.csv", "--threshold", "0.97", "--probabilities", "--out", "p.csv")
    written = pd.read_csv("p.csv")
    assert ((written.prediction == "never") == (written.probability_never >= 0.97)).all()
    expected = f1_score(people.buys[400:], written.prediction, pos_label="never")
    assert cli("evaluate", "a.model", "second.csv", "--threshold", "0.97", "--json").json["f1"] == pytest.approx(
        expected
    )
    assert "predicted never" in cli("evaluate", "a.model", "second.csv").stdout
    assert "--pos-label maybe is not among" in cli("evaluate", "a.model", "second.csv", "--pos-label", "maybe").error
    assert (
        "is the training store" in cli("train", "people.zarr", "--validation", "people.zarr", "--out", "b.model").error
    )


def test_another_store_validates_as_its_file_does(cli, trained):
    cli("ingest", "second.csv", "second.zarr", "--target", "buys", "--id", "ref")
    result = cli("train", "people.zarr", *SMALL_LSSVM, "--validation", "second.zarr", "--out", "b.model", "--json").json
    assert result["validation"]["rows"] == 200
    assert result["validation"]["auc"] == pytest.approx(trained["validation"]["auc"], abs=1e-3)


def test_explain_writes_the_attributions_of_a_file_or_a_store_in_source_order(cli, people, trained):
    expected = bochner.load("a.model").explain_predictions(people[:400])
    for source, out in [("first.csv", "file.csv"), ("people.zarr", "store.csv")]:
        result = cli("explain", "a.model", source, "--keep", "ref", "--out", out, "--json").json
        assert pd.read_csv(out).ref.tolist() == people.ref[:400].tolist()
        np.testing.assert_allclose(pd.read_csv(out)[list(expected)], expected, atol=1e-4)
        assert result["importance"] == pytest.approx(expected.drop(columns="baseline").abs().mean().to_dict(), abs=1e-4)
    cli("train", "people.zarr", "--model", "kpca", *SMALL_LSSVM, "--out", "k.model")
    assert "this is a KernelPCA" in cli("export", "k.model", "--out", "k.onnx").error


def test_init_model_continues_a_network_on_appended_rows(cli, trained):
    first = cli("train", "people.zarr", *SMALL_NETWORK, "--out", "n.model", "--json").json
    cli("ingest", "second.csv", "people.zarr", "--append")
    second = cli("train", "people.zarr", "--init-model", "n.model", "--out", "m.model", "--json").json
    assert (second["train_rows"], second["history"][:2], len(second["history"])) == (480, first["history"], 4)
    continued = cli("train", "people.zarr", "--init-model", "a.model", "--out", "b.model", "--json").json
    assert (continued["gamma"], continued["alpha"]) == (trained["gamma"], trained["alpha"])
    assert (
        "cannot continue"
        in cli("train", "people.zarr", "--init-model", "a.model", "--model", "mlp", "--out", "c.model").error
    )


def test_a_job_applies_a_saved_model_without_a_store(cli, trained):
    uses = {name: {"source": "second.csv", "out": f"{name}.csv"} for name in ("predict", "explain")}
    job = {"apply": {"model_file": "a.model", "evaluate": {"source": "second.csv"}, "export": "a.onnx"} | uses}
    Path("daily.yaml").write_text(yaml.dump(job))
    (result,) = cli("run", "daily.yaml", "--json").json["models"]
    assert result["evaluations"][0]["metrics"] == cli("evaluate", "a.model", "second.csv", "--json").json
    assert len(pd.read_csv("predict.csv")) == len(pd.read_csv("explain.csv")) == 200
    assert [item.name for item in onnx.load("a.onnx").graph.input] == ["age", "income", "town", "joined"]
    assert cli("run", "daily.yaml", "--json").json["models"][0]["predictions"][0]["kept"]
    Path("daily.yaml").write_text(yaml.dump({"apply": {"model_file": "a.model", "export": "a.model"}}))
    assert "a.model" in cli("run", "daily.yaml", "--overwrite").error
    assert bochner.load("a.model").threshold_ == trained["threshold"]


def test_compare_puts_models_and_runs_in_one_table(cli, trained):
    run = bochner.run({"store": "people.zarr", "train": {"model": "lssvm", "params": {"n_basis": 4}}})
    stored = cli("compare", "a.model", run["id"], "--json").json["models"]
    assert [(row["source"], row["auc"]) for row in stored] == [
        ("validation", trained["validation"]["auc"]),
        ("test", run["models"][0]["test"]["auc"]),
    ]
    scored = cli("compare", "a.model", f"runs/{run['id']}", "people.zarr", "--json").json["models"]
    assert [row["auc"] for row in scored] == [
        cli("evaluate", "a.model", "people.zarr", "--json").json["auc"],
        stored[1]["auc"],
    ]
    assert re.search(r"^auc +[\d.]+ +[\d.]+$", cli("compare", "a.model", run["id"]).stdout, re.MULTILINE)
    assert "no model file or run at first.csv" in cli("compare", "first.csv").error


def test_the_report_shows_importance_dependence_and_drift(cli, people, trained):
    people.assign(age=people.age + 60).to_csv("later.csv", index=False)
    cli("ingest", "later.csv", "later.zarr", "--target", "buys", "--id", "ref")
    assert cli("report", "a.model", "later.zarr", "--split", "all", "--quick").exit_code == 0
    page = Path("report.html").read_text()
    assert all(text in page for text in ('alt="Importance"', 'alt="Partial dependence"', "1 of 4 columns"))


def test_the_commands_of_the_walkthrough_run(cli, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "walkthrough.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    commands = re.findall(r"^bochner ([^#\n]*)", page, re.MULTILINE)
    for command in commands:
        result = cli(*shlex.split(command))
        assert result.exit_code == 0, result.stderr
    assert {command.split()[0] for command in commands} >= {"ingest", "train", "evaluate", "explain", "export"}
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], variables := {})
    assert variables["prediction"].tolist() == ["default"]
