"""Default models against boosted trees on real tables, and on a generated category of 100,000 values.

BOCHNER_SUITE names a directory of NAME.parquet files with a `target` column, and a suite.json that lists each table's
`name`, `task`, `categorical` columns and, for the ablation, the better tree's test loss as `tree_loss`.
"""

import json
import multiprocessing
import os
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from harness import BOCHNER_COMMAND, PLAIN_NETWORK, WORK_DIRECTORY, measure_command, print_row, run_parts, time_call
from public import get_public_store
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

import bochner
from bochner.nets.ensemble import Ensemble
from bochner.nets.recipes import RECIPES
from bochner.preprocessing.table import TablePreprocessor

SUITE_DIRECTORY = Path(os.environ.get("BOCHNER_SUITE", "suite"))


def read_entries():
    return json.loads((SUITE_DIRECTORY / "suite.json").read_text())


def load_table(entry):
    """X, y, test X and test y: four fifths and one fifth of the rows, in a fixed random order."""
    X = pd.read_parquet(SUITE_DIRECTORY / f"{entry['name']}.parquet")
    X = X.take(np.random.default_rng(0).permutation(len(X))).reset_index(drop=True)
    y = X.pop("target")
    y = y.to_numpy(float) if entry["task"] == "regression" else pd.factorize(y.astype(str), sort=True)[0]
    for name in {*entry["categorical"], *X.select_dtypes(exclude=["number", "bool"])} & set(X):
        X[name] = pd.Categorical(("v" + X[name].astype("string").fillna("missing")).astype(object))
    count = len(X) * 4 // 5
    return X[:count], y[:count], X[count:], y[count:]


def fit_lightgbm(kind, X, y, weight=None, **objective):
    """The better of 31 and 255 leaves, stopped early on the last tenth of the rows."""
    import lightgbm

    warnings.simplefilter("ignore")
    cut, weight = len(X) - min(len(X) // 10, 20_000), np.ones(len(X)) if weight is None else weight
    options = {"colsample_bytree": 0.7, "subsample": 0.8, "subsample_freq": 1, "reg_lambda": 1, "n_jobs": 1}
    models = [
        getattr(lightgbm, f"LGBM{kind}")(
            num_leaves=leaf_count, n_estimators=2000, learning_rate=0.05, verbose=-1, **options, **objective
        ).fit(
            X[:cut],
            y[:cut],
            sample_weight=weight[:cut],
            eval_set=[(X[cut:], y[cut:])],
            eval_sample_weight=[weight[cut:]],
            callbacks=[lightgbm.early_stopping(50, verbose=False)],
        )
        for leaf_count in (31, 255)
    ]
    return min(models, key=lambda model: min(model.best_score_["valid_0"].values()))


def fit_catboost(kind, X, y):
    import catboost

    cut, categories = len(X) - min(len(X) // 10, 20_000), list(X.select_dtypes("category"))
    limits = {"one_hot_max_size": 16, "max_ctr_complexity": 1} if len(categories) > 30 else {}
    model = getattr(catboost, f"CatBoost{kind}")(
        cat_features=categories, thread_count=1, verbose=0, allow_writing_files=False, **limits
    )
    return model.fit(X[:cut], y[:cut], eval_set=(X[cut:], y[cut:]), early_stopping_rounds=100)


def fit_bochner(family, kind, X, y, **parameters):
    return getattr(bochner, family + kind)(**parameters).fit(X, y)


CONTESTANTS = {
    "LightGBM": fit_lightgbm,
    "CatBoost": fit_catboost,
    "hybrid": partial(fit_bochner, "Hybrid"),
    "LS-SVM": partial(fit_bochner, "LSSVM"),
}


def get_kind(entry):
    return "Regressor" if entry["task"] == "regression" else "Classifier"


def compute_test_loss(model, entry, X, y):
    if entry["task"] == "regression":
        return root_mean_squared_error(y, model.predict(X))
    return log_loss(y, model.predict_proba(X), labels=model.classes_)


def map_entries(function, entries):
    """Two tables at a time, each on one thread."""
    with (
        patch.dict(os.environ, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", DASK_NUM_WORKERS="1"),
        multiprocessing.get_context("spawn").Pool(2) as pool,
    ):
        yield from pool.imap(function, entries)


def _score_contestants(entry):
    X, y, *test = load_table(entry)
    results = []
    for fit in CONTESTANTS.values():
        started = time.process_time()
        model = fit(get_kind(entry), X, y)
        results.append((time.process_time() - started, compute_test_loss(model, entry, *test)))
    seconds, losses = np.transpose(results)
    return losses / losses[:2].min(), seconds


def measure_suite():
    """test loss over the better tree's, and CPU seconds"""
    print_row("table", *CONTESTANTS)
    results = list(map_entries(_score_contestants, entries := read_entries()))
    for entry, (ratios, seconds) in zip(entries, results, strict=True):
        print_row(entry["name"], *(f"{ratio:.3f}, {count:.0f}" for ratio, count in zip(ratios, seconds, strict=True)))
    ratios, seconds = np.transpose(results, (1, 0, 2))
    print_row("median", *np.median(ratios, axis=0))
    print_row("CPU seconds", *seconds.sum(axis=0))


def _score_ablations(entry):
    X, y, *test = load_table(entry)

    def fit_two_members():
        return fit_bochner("Hybrid", get_kind(entry), X, y, n_members=2)

    def score(model):
        return compute_test_loss(model, entry, *test) / entry["tree_loss"]

    baseline = score(model := fit_two_members())
    table, ratios = model.preprocessor_, {"nothing": baseline}
    model.ensemble_ = Ensemble((replace(model.ensemble_.members[0], weight=1.0),))
    ratios["the second member"] = score(model)
    with patch.dict(RECIPES, {name: replace(recipe, uses_statistics=False) for name, recipe in RECIPES.items()}):
        ratios["target statistics"] = score(fit_two_members()) if table.statistics else baseline
    with patch.object(TablePreprocessor, "code_counts", ()):
        ratios["category embeddings"] = score(fit_two_members()) if table.wide_features else baseline
    with patch("bochner.preprocessing.table_fitting._MAX_KNOT_COLUMNS", -1):
        ratios["numeric embeddings"] = score(fit_two_members()) if table.knot_counts else baseline
    return ratios


def measure_ablation():
    """a two-member ensemble's test loss over the better tree's, without each part"""
    entries = read_entries()
    ratios = pd.DataFrame(map_entries(_score_ablations, entries), [entry["name"] for entry in entries])
    print(pd.concat([ratios, ratios.agg(["median", "mean", "max"])]).round(3).to_string())


def measure_covertype():
    """seconds and test accuracy on Covertype, from the store"""
    data = get_public_store("covertype")
    for name, parameters in {"plain network": PLAIN_NETWORK, "default network": {}}.items():
        seconds, model = time_call(bochner.HybridClassifier(**parameters).fit, data.train)
        print_row(name, seconds, 100 * model.score(data.test))


def generate_wide_category(row_count, seed):
    rng = np.random.default_rng(seed)
    codes, X = rng.integers(0, 100_000, row_count), rng.standard_normal((row_count, 4), np.float32)
    score = np.random.default_rng(0).standard_normal(100_000)[codes] + X[:, 0] * X[:, 1]
    key = pd.Categorical.from_codes(codes, [f"key {code}" for code in range(100_000)])
    return pd.DataFrame(X).add_prefix("x").assign(key=key, label=(score + rng.logistic(size=row_count) > 0).astype(int))


def measure_shuffled_targets():
    """validation accuracy, and test AUC and log loss, on 250,000 generated rows with shuffled labels"""
    X = generate_wide_category(250_000, 1)
    y = np.random.default_rng(2).permutation(X.pop("label"))
    for family in ("Hybrid", "LSSVM"):
        model = fit_bochner(family, "Classifier", X[:200_000], y[:200_000])
        p = model.predict_proba(X[200_000:])[:, 1]
        kept = model.history_[model.best_epoch_ - 1] if family == "Hybrid" else {}
        print_row(family, kept.get("validation_accuracy"), roc_auc_score(y[200_000:], p), log_loss(y[200_000:], p))


def measure_memory():
    """seconds, peak megabytes and test AUC of the commands on 20M generated rows"""
    (directory := WORK_DIRECTORY / "wide-category").mkdir(exist_ok=True)
    for part in range(20):
        generate_wide_category(1_000_000, part + 1).to_parquet(directory / f"part-{part}.parquet")
    store = directory.with_suffix(".zarr")
    options = "--target", "label", "--test-fraction", 0.01, "--overwrite"
    print_row("ingest", *measure_command(*BOCHNER_COMMAND, "ingest", directory, store, *options))
    for name in ("lssvm", "hybrid"):
        path = directory.with_suffix(f".{name}")
        cost = measure_command(*BOCHNER_COMMAND, "train", store, "--model", name, "--out", path, "--overwrite")
        print_row(name, *cost, bochner.load(path).evaluate(bochner.open_dataset(store))["auc"])


if __name__ == "__main__":
    run_parts(__doc__, measure_suite, measure_ablation, measure_covertype, measure_shuffled_targets, measure_memory)
