from itertools import islice
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import generate_rings, generate_waves, solve_dense_ridge
from scipy import sparse, stats

import bochner
from bochner import BochnerError, HybridClassifier, HybridRegressor, LSSVMClassifier, LSSVMRegressor, MLPClassifier
from bochner.data.blocks import Block
from bochner.features.kernels import Kernel
from bochner.solvers.lssvm.config import LssvmConfig
from bochner.tuning import trials
from bochner.tuning.annealing import anneal
from bochner.tuning.folds import compute_fold_ranges, split_fold
from bochner.tuning.options import TuneOptions
from bochner.tuning.penalties import PenaltyPath
from bochner.tuning.space import HYBRID_SPACE, sample_params

TINY_NETWORK_PARAMS = {"layers": [(8, 16)], "epochs": 3}
LEARNING_RATE_SPACE = {"learning_rate": {"low": 1e-4, "high": 0.05, "log": True}}


def get_final_trials(model):
    return [trial for trial in model.trials_ if trial["stage"] == "final"]


def assert_no_worse_than_given(model):
    given, *others = get_final_trials(model)
    assert given["params"] == {}
    (winner,) = [trial for trial in [given, *others] if trial["params"] == model.tuning_["params"]]
    assert winner["loss"] <= given["loss"]
    assert winner["score"] >= given["score"]


def test_annealing_finds_a_narrow_well_beside_a_broad_one():
    seen = []

    def compute_energies(points):
        seen.extend(points.copy())
        return np.minimum(((points - 0.25) ** 2).sum(axis=1), 30 * ((points - 0.85) ** 2).sum(axis=1) - 1)

    list(islice(anneal(compute_energies, 2, np.random.default_rng(0)), 40))
    assert 0 <= np.min(seen) < np.max(seen) <= 1
    assert compute_energies(np.array(seen)).min() < -0.9


@pytest.mark.parametrize(("rows", "independent"), [(60, True), (15, True), (60, False)])
def test_the_penalty_path_equals_refitting(rows, independent):
    (X, y), rng = generate_waves(rows), np.random.default_rng(0)
    sample, kernel = Block(X, y[:, None], rng.uniform(0.5, 2, rows), np.arange(rows) / rows), Kernel("rbf", 0.3)
    path = PenaltyPath(settings := LssvmConfig(alpha=[1e-3, 0.1, 10.0]), sample, 20, False, independent)
    Phi, held = (
        settings.build_validation_map(kernel, sample, 20, 0)(X),
        np.arange(rows) if independent else np.arange(48, 60),
    )
    expected = []
    for alpha in settings.alpha:
        kept = [np.delete(np.arange(rows), i if independent else held) for i in held]
        fits = [solve_dense_ridge(Phi[own], y[own], alpha, sample.weight[own]) for own in kept]
        errors = [y[i] - Phi[i] @ W - b for i, (W, b) in zip(held, fits, strict=True)]
        expected.append(np.average(np.square(errors), weights=sample.weight[held]))
    np.testing.assert_allclose(path(kernel)[0], expected, rtol=1e-6)


@pytest.mark.parametrize("features", ["fourier", "nystroem", "exact"])
def test_an_lssvm_is_tuned_and_refitted_to_all_rows(features, tmp_path):
    X, y = generate_waves(300)
    model = bochner.tune(given := LSSVMRegressor(features=features, n_basis=64), X, y, trials=25)
    assert [*dict.fromkeys(trial["stage"] for trial in model.trials_)] == ["final", "annealing", "simplex"]
    assert_no_worse_than_given(model)
    np.testing.assert_array_equal(model.predict(X), given.set_params(**model.tuning_["params"]).fit(X, y).predict(X))
    assert model.score(*generate_waves(1000, seed=1)) > 0.85
    model.save(tmp_path / "m")
    assert bochner.load(tmp_path / "m").trials_ == model.trials_


def test_given_parameters_stay_fixed():
    X, y = generate_rings(200)
    assert bochner.tune(LSSVMClassifier(n_basis=32, gamma=0.7), X, y).gamma_ == 0.7
    assert bochner.tune(LSSVMClassifier(n_basis=32, alpha=0.3), sparse.csr_array(X), y, trials=10).alpha_ == 0.3
    tuned = bochner.tune(MLPClassifier(layers=[8], epochs=2), X, y, trials=2, folds=1)
    assert {name for trial in tuned.trials_ for name in trial["params"]} == {"learning_rate", "weight_decay"}


def test_a_network_is_tuned_on_growing_subsets_then_on_the_store(susy_store, tmp_path):
    poor = HybridClassifier(learning_rate=1e-6, **TINY_NETWORK_PARAMS)
    model = bochner.tune(poor, susy_store, trials=10, space=LEARNING_RATE_SPACE)
    sizes = pd.DataFrame(model.trials_).groupby(["stage", "rows"]).size().to_dict()
    assert sizes == {("subset", 4000): 10, ("subset", 12_000): 4, ("final", 24_000): 4}
    assert_no_worse_than_given(model)
    assert model.score(susy_store.test) > 0.72


def test_a_search_that_finds_only_worse_keeps_the_given_parameters():
    model = bochner.tune(
        HybridClassifier(**TINY_NETWORK_PARAMS), *generate_rings(600), space={"learning_rate": [1e-7, 1e-8]}, folds=1
    )
    assert (model.tuning_["params"], model.learning_rate, len(get_final_trials(model))) == ({}, None, 3)


def test_failing_trials_are_listed_and_survived():
    space = {"learning_rate": [1e30, 0.05, 0.04, 0.03], "optimizer": ["sgd"]}
    model = bochner.tune(HybridRegressor(**TINY_NETWORK_PARAMS), *generate_waves(500), space=space, folds=1)
    assert [trial["params"]["learning_rate"] for trial in model.trials_ if trial["error"]] == [1e30]
    assert_no_worse_than_given(model)


def test_test_rows_are_never_read(susy_csv, tmp_path):
    data = bochner.ingest(susy_csv, tmp_path / "s", target="first", test_fraction=0.9)
    for chunk in tmp_path.glob("s/segments/*/test/*/c.*"):
        chunk.unlink()
    bochner.tune(LSSVMClassifier(n_basis=32), data, trials=7, folds=1)
    model = bochner.tune(HybridClassifier(**TINY_NETWORK_PARAMS), data, trials=2, folds=1)
    with pytest.raises(bochner.DamagedError):
        model.score(data.test)


@pytest.mark.parametrize("split", [{}, {"split": "order"}, {"group": "site"}])
def test_folds_follow_the_split_rule(split, tmp_path):
    X, y = generate_waves(2000)
    frame = pd.DataFrame({"x": X[:, 0], "site": np.arange(2000) % 40, "y": y})
    rows = bochner.ingest(frame, tmp_path / "s", target="y", chunk_rows=300, **split).train.rows
    folds = [split_fold(rows, span) for span in compute_fold_ranges(rows, 5)]
    for training, validation in folds:
        training_block, validation_block = training.collect(), validation.collect()
        assert (len(training_block), len(validation_block), len(training_block) + len(validation_block)) == (
            len(training),
            len(validation),
            len(rows),
        )
        assert not set(training_block.row) & set(validation_block.row)
        assert "group" not in split or not set(training_block.row % 40) & set(validation_block.row % 40)
        assert "split" not in split or training_block.row.max() < validation_block.row.min()
        assert training_block.fold_key.max() <= 1
    assert sum(len(validation) for _, validation in folds) == len(rows) / (5 if "split" in split else 1)


def test_the_budget_stops_even_a_fit_that_would_not_end():
    endless = {"epochs": [10**9], "patience": [10**9]}
    model = bochner.tune(
        HybridClassifier(**TINY_NETWORK_PARAMS), *generate_rings(600), space=endless, budget="4s", folds=1
    )
    assert (model.tuning_["params"], model.epochs) == ({}, 3)
    assert all(trial["error"] == "out of time" for trial in model.trials_[1:])


def test_a_stopped_search_goes_on_without_repeating_trials(tmp_path, monkeypatch):
    rows, model, options = generate_waves(300), LSSVMRegressor(n_basis=32), {"trials": 20, "checkpoint": tmp_path / "c"}
    unbroken, lines = bochner.tune(model, *rows, **options), []

    def log_and_interrupt(text):
        lines.append(text)
        if text.startswith("Trial 7 "):
            raise KeyboardInterrupt

    monkeypatch.setattr(trials, "log_message", log_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        bochner.tune(model, *rows, **options)
    with pytest.raises(FileExistsError, match="resume"):
        bochner.tune(model, *rows, **options)
    with pytest.raises(BochnerError, match="other data"):
        bochner.tune(model, *generate_waves(300, seed=1), resume=True, **options)
    resumed = bochner.tune(model, *rows, resume=True, **options)
    assert len(lines) == len(unbroken.trials_)
    assert (resumed.tuning_["params"], (tmp_path / "c").exists()) == (unbroken.tuning_["params"], False)


def test_draws_lie_in_the_papers_ranges():
    rng = np.random.default_rng(0)
    widths = [np.ravel(sample_params(HYBRID_SPACE, rng)["layers"]) for _ in range(300)]
    stacked = np.array([row for row in widths if len(row) == 4])
    assert 100 < len(stacked) < 200
    np.testing.assert_allclose([stacked.min(0), stacked.max(0)], [[100, 30, 100, 100], [500, 400, 200, 300]], atol=15)
    assert 2 <= sample_params({"l2": stats.uniform(2, 1)}, rng)["l2"] <= 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "soon"}, "is not a time"),
        ({"budget": 0}, "more than nothing"),
        ({"space": {"learning_rat": [1]}}, "Did you mean 'learning_rate'"),
        ({"space": {"l2": {"low": 0, "high": 1, "log": True}}}, "The range of l2"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(BochnerError, match=message):
        bochner.tune(HybridClassifier(), *generate_rings(100), **options)


def test_budgets_are_read():
    assert [TuneOptions(budget=text).budget_seconds for text in ("90", "1.5m", "1h 30min")] == [90, 90, 5400]


def test_the_command_and_a_submitted_job_find_the_same(cli, susy_store, cluster):
    Path("space.yaml").write_text(yaml.safe_dump(LEARNING_RATE_SPACE))
    settings = ["--set", "layers=[[8,16]]", "--set", "epochs=1", "--trials", 4, "--space", "space.yaml"]
    assert "as given" in cli("tune", susy_store.root, "--model", "hybrid", "--out", "m", *settings).stdout
    steps = [
        {
            "model": "hybrid",
            "params": {"layers": [[8, 16]], "epochs": 1},
            "tune": {"trials": 4, "space": LEARNING_RATE_SPACE},
        }
    ]
    steps.append({"model": "lssvm", "params": {"n_basis": 32}, "tune": {"trials": 7}})
    job_id = bochner.submit({"store": susy_store.root, "train": steps}, scheduler=cluster.scheduler_address)
    status = bochner.wait(job_id, scheduler=cluster.scheduler_address)
    assert status["state"] == "finished", status["error"]
    losses = [[trial["loss"] for trial in m["trials"]] for m in (status["models"][0], cli("info", "m", "--json").json)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert not any(trial["error"] for trial in status["models"][1]["trials"])


@pytest.mark.parametrize("model", [LSSVMClassifier(n_basis=32), HybridClassifier(**TINY_NETWORK_PARAMS)])
def test_dask_arrays_are_tuned(model):
    X, y = generate_rings(25_000)
    tuned = bochner.tune(model, da.from_array(X, (5000, 2)), da.from_array(y, 5000), trials=4)
    assert_no_worse_than_given(tuned)
    assert not any(trial["error"] for trial in tuned.trials_)
