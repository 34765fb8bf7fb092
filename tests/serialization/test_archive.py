import io
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import generate_rings

import bochner
from bochner import BochnerError, DamagedError
from bochner.serialization import archive

X, y = generate_rings(300)
LABELS = np.array(["a", "b", "é"], dtype=object)[y]
FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture
def saved(tmp_path):
    bochner.LSSVMClassifier(n_basis=16, gamma=1, alpha=1).fit(X, y).save(tmp_path / "m")
    return tmp_path / "m"


def update_archive(path, change):
    with zipfile.ZipFile(path) as bundle:
        members = {name: bundle.read(name) for name in bundle.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w") as bundle:
        for name, data in members.items():
            bundle.writestr(name, data)
    return path


@pytest.mark.parametrize(
    "model",
    [
        bochner.LSSVMClassifier(n_basis=64, class_weight={"a": 2.0}),
        bochner.LSSVMClassifier(n_basis=64, features="nystroem", gamma=np.array([1.0, 2.0])),
        bochner.LSSVMClassifier(features="exact", random_state=np.random.RandomState(0)),
        bochner.HybridClassifier(layers=[(4, 8), (4, 8)], epochs=2, column_frequencies=2),
        bochner.MLPClassifier(epochs=2),
    ],
)
def test_a_loaded_model_is_the_saved_one(model, tmp_path):
    model.fit(X, LABELS).save(tmp_path / "m")
    loaded = bochner.load(tmp_path / "m")
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    assert loaded.describe()["training"] == model.describe()["training"]
    assert loaded.describe().get("history") == model.describe().get("history")


def test_saving_never_overwrites_unasked_and_a_failure_leaves_the_old_file(saved):
    before = saved.read_bytes()
    with pytest.raises(FileExistsError):
        bochner.load(saved).save(saved)
    with pytest.raises(BochnerError, match="never code"):
        model = bochner.LSSVMClassifier(features="exact", kernel=lambda A, B: A @ B.T, alpha=1)
        model.fit(X, y).save(saved, overwrite=True)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_damage_never_gives_another_model(saved):
    intact, expected = saved.read_bytes(), bochner.load(saved).predict_proba(X)
    refused = 0
    for offset in np.random.default_rng(0).integers(0, len(intact), 200):
        saved.write_bytes(intact[:offset] + bytes([intact[offset] ^ 16]) + intact[offset + 1 :])
        try:
            np.testing.assert_array_equal(bochner.load(saved).predict_proba(X), expected)
        except DamagedError:
            refused += 1
    assert refused > 150


def test_a_newer_format_is_refused(saved):
    def increment_version(members):
        members["header.json"] = json.dumps(json.loads(members["header.json"]) | {"format_version": 3})

    with pytest.raises(BochnerError, match="Upgrade"):
        bochner.load(update_archive(saved, increment_version))


def test_pickles_and_foreign_classes_are_refused(saved):
    def insert_pickle(members):
        np.save(buffer := io.BytesIO(), np.array([{}], dtype=object))
        members["0.npy"] = buffer.getvalue()

    def insert_unregistered_class(members):
        members["header.json"] = members["header.json"].replace(b'"Preprocessor"', b'"Popen"')

    intact = saved.read_bytes()
    for change in (insert_pickle, insert_unregistered_class):
        saved.write_bytes(intact)
        with pytest.raises(DamagedError):
            bochner.load(update_archive(saved, change))


def test_format_1_files_still_open(tmp_path):
    """The fixtures were written by format 1 from generated rows, and must never be written again."""
    frame, expected = pd.read_csv(FIXTURES / "rows.csv"), json.loads((FIXTURES / "expected.json").read_text())
    data = bochner.open_dataset(FIXTURES / "store.zarr")
    data.verify()
    order = data.all.source_row.compute()
    np.testing.assert_allclose(data.all.X.compute()[:, 0], frame.x[order], rtol=1e-6)
    assert data.all.y.compute().tolist() == frame.label[order].tolist()
    for name, outputs in expected.items():
        model = bochner.load(FIXTURES / f"{name}.model")
        found = model.predict_proba(frame) if hasattr(model, "predict_proba") else model.predict(frame)
        np.testing.assert_allclose(found[:5], outputs, atol=1e-4)
    _, _, progress = archive.load(FIXTURES / "hybrid.checkpoint", "checkpoint")
    assert (progress.epoch, progress.network.hidden_widths) == (1, [3, 4])


FAMILY_FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1-family"


FAMILY_CLASSES = {
    "cca": bochner.KernelCCA,
    "forecast": bochner.Forecaster,
    "hierarchical": bochner.HierarchicalKSC,
    "incremental": bochner.IncrementalKSC,
    "kpca": bochner.KernelPCA,
    "ksc": bochner.KernelSpectralClustering,
    "pls": bochner.KernelPLS,
    "pmf": bochner.KernelPMF,
    "rkm": bochner.DeepRKMClassifier,
    "semi": bochner.SemiSupervisedKSC,
    "svd": bochner.KernelSVD,
    "tuned": bochner.LSSVMClassifier,
}


@pytest.mark.parametrize(("name", "expected_class"), FAMILY_CLASSES.items())
def test_the_other_models_of_format_1_still_give_their_results(name, expected_class):
    file = FAMILY_FIXTURES / f"{name}.model"
    model, expected = bochner.load(file), np.load(FAMILY_FIXTURES / "expected.npz")
    methods = (
        getattr(model, name, None)
        for name in ("transform", "decision_function", "compute_cluster_scores", "score_samples")
    )
    apply = next(filter(None, methods), lambda X: model.forecast(len(X), X[:, :1]))
    np.testing.assert_allclose(apply(expected["X"]), expected[file.stem], atol=1e-6)
    assert model.describe()["model"] == expected_class.__name__


@pytest.mark.parametrize(
    "file", [FIXTURES / "fourier.model", FAMILY_FIXTURES / "kpca.model"], ids=lambda file: file.stem
)
def test_a_new_process_opens_a_model_without_importing_the_others(file):
    code = "import sys, bochner; bochner.load(sys.argv[1]).describe(); print('bochner.models.networks' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, file]).strip() == b"False"


@pytest.mark.parametrize(("name", "kind"), [("hybrid.model", "model"), ("hybrid.checkpoint", "checkpoint")])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header | {"format_version": 3}, "Upgrade"),
        (lambda header: header | {"format_version": "one"}, "damaged"),
        (lambda header: [header], "damaged"),
        (lambda header: header | {"content": {"$class": "Network", "fields": [1]}}, "damaged"),
        (lambda header: header | {"content": {"$class": "system", "fields": {}}}, "damaged"),
    ],
)
def test_altered_format_1_files_are_refused(name, kind, change, message, tmp_path):
    def apply_header_change(members):
        members["header.json"] = json.dumps(change(json.loads(members["header.json"])))

    with pytest.raises(BochnerError, match=message):
        archive.load(update_archive(shutil.copy(FIXTURES / name, tmp_path), apply_header_change), kind)


def test_a_format_1_checkpoint_trains_on():
    _, _, progress = archive.load(FIXTURES / "hybrid.checkpoint", "checkpoint")
    frame, model = pd.read_csv(FIXTURES / "rows.csv"), bochner.load(FIXTURES / "hybrid.model")
    model.progress_ = progress
    model.partial_fit(frame, frame.label)
    assert model.progress_.step_count > progress.step_count > 0
    assert not np.array_equal(model.network_.parameters, progress.network.parameters)
