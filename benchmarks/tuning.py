"""Tuning beside scikit-learn's random search. Test rows are only ever scored."""

import numpy as np
from harness import get_generated_store, print_row, run_parts, time_call
from public import get_public_store
from scipy.stats import loguniform
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.model_selection import RandomizedSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import bochner
from bochner import HybridClassifier, LSSVMClassifier, LSSVMRegressor

FEATURE_COUNT = 1024


def measure_against_random_search():
    """50 trials of 5 folds over RBFSampler + Ridge, against `tune` with a fifteenth of that time; 1,024 features"""
    bochner.tune(LSSVMClassifier(n_basis=256, features="nystroem"), get_public_store("higgs-sample"), trials=5)
    LSSVMRegressor().fit(get_public_store("california"))
    print_row("data", "contestant", "seconds with the refit", "score", "ratio", "trials")
    for name in ("spambase", "magic", "kin40k", "casp"):
        data = get_public_store(name)
        classes = data.schema.task == "classification"
        X, y, *test = (array.compute() for split in (data.train, data.test) for array in (split.X, split.y))
        steps = [("scale", StandardScaler()), ("map", RBFSampler(n_components=FEATURE_COUNT, random_state=0))]
        pipeline = Pipeline([*steps, ("ridge", RidgeClassifier() if classes else Ridge())])
        space = {"map__gamma": loguniform(0.01 / X.shape[1], 30 / X.shape[1]), "ridge__alpha": loguniform(1e-4, 10)}
        search = RandomizedSearchCV(pipeline, space, n_iter=50, cv=5, n_jobs=-1, random_state=0)
        peer_seconds = time_call(search.fit, X.astype(np.float32), y)[0]
        print_row(name, "RBFSampler + Ridge", peer_seconds, search.score(*test))
        for features in ("fourier", "nystroem"):
            given = (LSSVMClassifier if classes else LSSVMRegressor)(n_basis=FEATURE_COUNT, features=features)
            bochner_seconds, model = time_call(bochner.tune, given, data, budget=peer_seconds / 15)
            print_row(
                name,
                features,
                bochner_seconds,
                model.score(data.test),
                peer_seconds / bochner_seconds,
                len(model.trials_),
            )


def measure_budgets():
    """seconds spent before the refit, over the budget"""
    for name, data, model, budget in [
        ("LS-SVM, 1M generated rows", get_generated_store(1_000_000), LSSVMClassifier(), 20),
        ("hybrid, Spambase", get_public_store("spambase"), HybridClassifier(), 15),
        ("hybrid, Covertype", get_public_store("covertype"), HybridClassifier(), 10),
    ]:
        tuned = bochner.tune(model, data, budget=budget)
        print_row(name, budget, tuned.tuning_["seconds"] / budget, len(tuned.trials_), tuned.tuning_["verdict"])


if __name__ == "__main__":
    run_parts(__doc__, measure_against_random_search, measure_budgets)
