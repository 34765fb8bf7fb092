"""Tables 2 and 3 of Mehrkanoon and Suykens (2018): six models on 14 data sets, each tuned inside its training split.

Each result is added to a file as it comes, so the command can be stopped and given again.
"""

import argparse
import json
import os
import shutil
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from multiprocessing import get_context
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import public
from harness import WORK_DIRECTORY, print_row
from scipy.stats import loguniform
from sklearn.base import clone
from sklearn.model_selection import RandomizedSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC

import bochner
from bochner import HybridClassifier, LSSVMClassifier, MLPClassifier
from bochner.context import use_context
from bochner.engine.resources import get_thread_count
from bochner.tuning.space import H1_RANGE, H2_RANGE, H3_RANGE, H4_RANGE, get_default_space

MODELS = {  # each with the ranges of its widths
    "hybrid": (HybridClassifier(layers=[(300, 400)]), [[H1_RANGE, H2_RANGE]]),
    "stacked": (HybridClassifier(layers=[(300, 400), (200, 100)]), [[H1_RANGE, H2_RANGE], [H3_RANGE, H4_RANGE]]),
    "primal": (LSSVMClassifier(n_basis=400), None),  # as wide as the hybrid's Fourier layer, as in the paper
    "dual": (LSSVMClassifier(features="exact"), None),
    "one-layer": (MLPClassifier(layers=[300]), [H1_RANGE]),
    "two-layer": (MLPClassifier(layers=[300, 200]), [H1_RANGE, H3_RANGE]),
}
NETWORKS = [name for name, (_, widths) in MODELS.items() if widths]
# The table in public.py, the training rows, the accuracies and deviations in per cent, and the networks' seconds.
PUBLISHED_RESULTS = {
    "Australian": ("australian", 552, "85±1 87±1 81±1 83±1 83±2 85±1", "3.82 2.50 2.45 2.57"),
    "Sonar": ("sonar", 167, "75±4 77±4 69±7 72±3 71±2 73±1", "1.17 1.15 1.11 1.03"),
    "Titanic": ("titanic", 1761, "78±1 78±2 77±2 78±1 76±1 78±2", "8.23 6.54 6.72 7.21"),
    "Spambase": ("spambase-keel", 3678, "91±3 93±1 84±5 85±3 90±2 92±2", "16.02 14.04 15.03 15.47"),
    "Monk2": ("monk-2", 346, "100±0 100±0 93±5 95±2 94±2 96±1", "1.98 1.84 1.83 1.94"),
    "Balance": ("balance", 500, "96±1 97±2 93±2 94±1 95±1 97±1", "2.44 2.38 2.24 2.33"),
    "CNAE-9": ("cnae-9", 864, "93±1 94±2 90±4 91±3 91±2 92±1", "4.60 4.34 3.79 3.42"),
    "Digit-MultiF1": ("mfeat-pix", 1600, "97±1 98±1 95±3 96±2 95±2 96±2", "7.63 6.02 6.09 6.26"),
    "Digit-MultiF2": ("mfeat-fac", 1600, "96±2 97±2 95±2 96±1 96±1 97±2", "6.75 6.37 6.19 7.04"),
    "Madelon": ("madelon", 2080, "59±6 63±5 55±8 57±3 57±1 62±1", "8.76 8.39 7.74 8.98"),
    "USPS": ("usps", 2789, "96±1 97±1 95±2 96±1 96±1 96±1", "10.35 8.22 7.66 8.45"),
    "Magic": ("magic", 15_216, "86±2 86±2 84±1 84±1 83±1 85±2", "32.94 31.86 28.13 30.33"),
    "Covertype": ("covertype", 464_810, "85±2 86±1 78±1 - 83±2 85±1", "483.10 464.05 439.70 445.32"),
    "SUSY": ("susy-sample", 8798, "80±2 81±3 78±1 - 79±2 80±1", "4100.06 4000.23 3767.08 3950.12"),
}


def is_large(name, options):
    return name == "Covertype" or (name == "SUSY" and options.susy)


def get_published_scores(name):
    """The accuracy and deviation of each model that the paper ran on this set."""
    cells = zip(MODELS, PUBLISHED_RESULTS[name][2].split(), strict=True)
    return {model: tuple(map(int, cell.split("±"))) for model, cell in cells if cell != "-"}


@lru_cache(1)
def _load_arrays(name):
    rows = public.get_public_store(PUBLISHED_RESULTS[name][0]).all
    order = np.argsort(rows.source_row.compute())
    return rows.X.compute()[order], rows.y.compute()[order]


def _split(name, seed, options):
    """The arguments of `fit` and those of `score`."""
    if not is_large(name, options):
        X, y = _load_arrays(name)
        train, test = train_test_split(
            np.arange(len(y)), train_size=PUBLISHED_RESULTS[name][1], stratify=y, random_state=seed
        )
        return (X[train], y[train]), (X[test], y[test])
    if name == "SUSY" and not (store := WORK_DIRECTORY / f"susy-full-{seed}").exists():
        shutil.rmtree(WORK_DIRECTORY / f"susy-full-{seed - 1}", ignore_errors=True)
        bochner.ingest(options.susy, store, target="first", seed=seed)
    data = bochner.open_dataset(store) if name == "SUSY" else public.get_public_store(PUBLISHED_RESULTS[name][0], seed)
    return (data.train,), (data.test,)


def _tune_svc(X, y):
    space = {"svc__C": loguniform(0.3, 100), "svc__gamma": loguniform(0.03 / X.shape[1], 10 / X.shape[1])}
    space["standardscaler"] = [StandardScaler(), MinMaxScaler()]
    return RandomizedSearchCV(make_pipeline(StandardScaler(), SVC()), space, n_iter=8, cv=3, random_state=0).fit(X, y)


def run_cell(name, model, seed, options):
    train, test = _split(name, seed, options)
    large, searched = is_large(name, options), []

    @contextmanager
    def record_tuning_end(title, total, unit):
        yield lambda *_: None
        searched.extend([time.process_time()] * (title == "Tuning"))

    with (
        dask.config.set({} if large else {"num_workers": 1}),
        warnings.catch_warnings(action="ignore"),
        use_context(listener=record_tuning_end),
    ):
        if model == "SVC":
            fitted = _tune_svc(*train)
            seconds = fitted.refit_time_
        else:
            given, widths = MODELS[model]
            search = {
                "trials": 26 if widths else 130,
                "space": get_default_space(given) | {"layers": [widths]} if widths else {},
            }
            if options.short:
                search |= {"trials": 2, "folds": 1} if widths else {"trials": 20, "folds": 1, "budget": 3}
                if widths and (large or train[0].size > 100_000):
                    given = clone(given).set_params(**{"epochs": 2} if large else {"epochs": 20, "batch_size": 128})
            if options.short and not widths and (large or (model == "dual" and train[0].size > 100_000)):
                searched.append(time.process_time())  # no short budget pays for a search; it still makes its own choice
                fitted = clone(given).fit(*train)
            else:
                fitted = bochner.tune(given, *train, **search)
            seconds = time.process_time() - searched[0]
        return {"data": name, "model": model, "seed": seed, "accuracy": 100 * fitted.score(*test), "seconds": seconds}


def read_results(file):
    lines = file.read_text().splitlines() if file.exists() else []
    return pd.DataFrame(map(json.loads, lines), columns=["data", "model", "seed", "accuracy", "seconds"])


def run_cells(cells, options):
    """Small sets run one to a core, and large ones one at a time on all cores."""
    done = set(read_results(options.results)[["data", "model", "seed"]].itertuples(index=False, name=None))
    for large in (False, True):
        pending = [cell for cell in cells if cell not in done and bool(is_large(cell[0], options)) == large]
        with ProcessPoolExecutor(1 if large else get_thread_count(), get_context("spawn")) as pool:
            for result in (
                pool.map(run_cell, *zip(*[(*cell, options) for cell in pending], strict=True)) if pending else ()
            ):
                with options.results.open("a") as file:
                    print(json.dumps(result), file=file)


def is_below_published(name, model, results):
    own, (mean, deviation) = results.query("data == @name and model == @model"), get_published_scores(name)[model]
    return round(own.accuracy.mean()) < mean - deviation if len(own) else False  # the paper rounds to whole per cents


def print_tables(results, options):
    label = lambda name: name + " (10,998-row sample)" * (name == "SUSY" and not options.susy)  # noqa: E731
    print("\nAccuracy in per cent: ours (the paper's). Bold falls short by more than the paper's deviation.\n")
    print_row("data", "splits", *MODELS, "tuned SVC")
    print_row(*["---"] * 9)
    for name, own in ((name, results[results.data == name]) for name in options.sets):
        cells = {
            model: f"{rows.accuracy.mean():.1f} ± {rows.accuracy.std():.1f}" for model, rows in own.groupby("model")
        }
        for model, (mean, deviation) in get_published_scores(name).items():
            mark = "**" * bool(is_below_published(name, model, results))
            cells[model] = f"{mark}{cells.get(model, '')}{mark} ({mean} ± {deviation})"
        print_row(label(name), own.seed.nunique(), *(cells.get(model, "") for model in [*MODELS, "SVC"]))
    print("\nCPU seconds of the final fit: ours (the paper's).\n")
    print_row("data", *NETWORKS)
    print_row(*["---"] * 5)
    for name in options.sets:
        mean_seconds = results[results.data == name].groupby("model").seconds.mean()
        pairs = zip(NETWORKS, PUBLISHED_RESULTS[name][3].split(), strict=True)
        print_row(label(name), *(f"{mean_seconds.get(model, np.nan):.2f} ({published})" for model, published in pairs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of public data, laid out as in public.py")
    parser.add_argument("--susy", help="the full SUSY.csv.gz, in place of the sample")
    parser.add_argument("--sets", nargs="+", default=list(PUBLISHED_RESULTS), choices=list(PUBLISHED_RESULTS))
    parser.add_argument("--splits", type=int, default=10, help="at most 3 on the large sets")
    parser.add_argument("--short", action="store_true", help="small searches and short runs: half an hour on two cores")
    options = parser.parse_args()
    options.results = WORK_DIRECTORY / f"paper{'-short' * options.short}{'-full-susy' * bool(options.susy)}.jsonl"
    os.environ["BOCHNER_DATA"] = str(options.data)
    public.DATA_DIRECTORY = options.data
    for name in options.sets:
        public.get_public_store(PUBLISHED_RESULTS[name][0])

    seeds = {
        name: range(min(options.splits, 3) if is_large(name, options) else options.splits) for name in options.sets
    }
    run_cells(
        [
            (name, model, seed)
            for seed in range(options.splits)
            for name in seeds
            if seed in seeds[name]
            for model in get_published_scores(name)
        ],
        options,
    )
    results = read_results(options.results)
    short = [
        name for name in seeds if any(is_below_published(name, model, results) for model in get_published_scores(name))
    ]
    run_cells([(name, "SVC", seed) for name in short if not is_large(name, options) for seed in seeds[name]], options)
    print_tables(read_results(options.results), options)


if __name__ == "__main__":
    main()
