"""LS-SVM accuracy on public data. Every setting is chosen on training rows."""

import numpy as np
import pandas as pd
from harness import DATA_DIRECTORY, PLAIN_LSSVM, print_row, run_parts, time_call
from public import get_public_store
from sklearn.model_selection import train_test_split

from bochner import LSSVMClassifier, LSSVMRegressor

REGRESSION_DATASETS = ["airfoil", "california", "casp", "kin40k"]


def _iter_talk_datasets():
    """Suykens, ICASSP 2016: the rows, training rows, prototypes, and accuracy with its deviation."""

    def load_all_rows(name):
        data = get_public_store(name)
        return data.all.sample(len(data.all), as_frame=True)

    X, y = load_all_rows("adult")
    complete = X.notna().all(axis=1).to_numpy()
    cover = pd.read_csv(DATA_DIRECTORY / "large/covtype.data.gz", header=None).to_numpy(np.float32)
    yield "Pima", *load_all_rows("pima"), 512, 150, "76.7 ± 3.43", 10
    yield "Spambase", *load_all_rows("spambase"), 3068, 200, "92.5 ± 0.67", 10
    yield "Magic", *load_all_rows("magic"), 13_000, 1000, "86.6 ± 0.51", 5
    yield "Adult", X[complete], y[complete], 33_000, 500, "85.21 ± 0.21", 5
    yield "Covertype, class 2 or not", cover[:, :-1], cover[:, -1] == 2, 531_012, 500, "81.8 ± 0.52", 3


def measure_fixed_size():
    """the talk's fixed-size table, over random splits of its sizes"""
    print_row("data", "prototypes", "splits", "talk", "Bochner")
    for name, X, y, train_rows, count, published, splits in _iter_talk_datasets():
        scores = []
        for seed in range(splits):
            A, B, a, b = train_test_split(X, y, train_size=train_rows, random_state=seed)
            scores.append(100 * LSSVMClassifier(features="nystroem", n_basis=count).fit(A, a).score(B, b))
        print_row(name, count, splits, published, f"{np.mean(scores):.2f} ± {np.std(scores):.2f}")


def measure_covertype():
    """7-class Covertype, 80/20"""
    data = get_public_store("covertype")
    for settings in [PLAIN_LSSVM, {"n_basis": 8192}, {"n_basis": 8192, "features": "nystroem"}]:
        seconds, model = time_call(LSSVMClassifier(**settings).fit, data.train)
        print_row(settings, seconds, model.score(data.test), model.report_)


def measure_intervals():
    """share of test rows inside 90% intervals, mean of 3 splits"""
    print_row("data", "constant", "leverage")
    for name in REGRESSION_DATASETS:
        covered = {"constant": [], "leverage": []}
        for data in (get_public_store(name, seed) for seed in range(3)):
            chosen, y = {}, data.test.y
            for kind, shares in covered.items():
                model = LSSVMRegressor(intervals=kind, **PLAIN_LSSVM, **chosen).fit(data.train)
                lower, upper = model.predict_interval(data.test, 0.9)
                shares.append(((lower <= y) & (y <= upper)).mean().compute())
                chosen = {"gamma": model.gamma_, "alpha": model.alpha_}
        print_row(name, *(f"{np.mean(s):.3f} ({min(s):.3f} to {max(s):.3f})" for s in covered.values()))


def measure_robust():
    """test RMSE over the clean fit's, when 10% of training targets move by 5 to 20 standard deviations"""
    schemes = [None, "huber", "hampel", "logistic", "myriad"]
    print_row("data", *(scheme or "not robust" for scheme in schemes))
    for name in REGRESSION_DATASETS:
        data, rng = get_public_store(name), np.random.default_rng(0)
        (X, y), test = data.train.sample(10_000), data.test.sample(10_000)
        moves = rng.uniform(5, 20, len(y)) * rng.choice([-1, 1], len(y)) * y.std()
        dirty = y + moves * (rng.random(len(y)) < 0.1)
        clean = LSSVMRegressor(**PLAIN_LSSVM | {"n_basis": 1024}).fit(X, y).evaluate(*test)["rmse"]
        errors = [LSSVMRegressor(n_basis=1024, robust=s).fit(X, dirty).evaluate(*test)["rmse"] for s in schemes]
        print_row(name, *(error / clean for error in errors))


if __name__ == "__main__":
    run_parts(__doc__, measure_fixed_size, measure_covertype, measure_intervals, measure_robust)
