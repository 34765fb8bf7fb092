"""Accuracy of the hybrid networks on public data. Test rows are only ever scored."""

import time
import warnings
from pathlib import Path

import numpy as np
from harness import PLAIN_NETWORK, print_row, run_parts, time_call
from public import TABLES, get_public_store
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bochner import HybridClassifier, HybridRegressor
from bochner.jobs.spec import build_train_step

BEST_CONFIG_PATH = Path(__file__).parents[1] / "configs" / "covertype-best.yaml"


def _run_best_config(**overrides):
    data, scores = get_public_store("covertype"), []
    for seed in range(3):
        model = HybridClassifier(
            random_state=seed, **build_train_step(BEST_CONFIG_PATH, "hybrid", []).params | overrides
        )
        seconds, _ = time_call(model.fit, data.train)
        scores.append(100 * model.score(data.test))
        print_row(f"seed {seed}", seconds, f"{scores[-1]:.3f}")
    print_row("mean", f"{np.mean(scores):.3f}")


def measure_best():
    """configs/covertype-best.yaml, 80/20, three seeds"""
    _run_best_config()


def measure_best_on_fewer_rows():
    """the same with a fifth of the training rows validating, which leaves TabM's 371,847 to train on"""
    _run_best_config(validation_fraction=0.2)


def measure_curves():
    """test accuracy against seconds on Covertype: LightGBM in memory, and the plain network from the store"""
    import lightgbm

    data = get_public_store("covertype")
    X, y, test_X, test_y = (array.compute() for split in (data.train, data.test) for array in (split.X, split.y))
    settings = {"objective": "multiclass", "num_class": 7, "num_leaves": 1024, "learning_rate": 0.2, "verbose": -1}
    started, ends = time.perf_counter(), []
    record = [lambda _: ends.append(time.perf_counter() - started)]
    booster = lightgbm.train(settings | {"lambda_l2": 1.0}, lightgbm.Dataset(X, y - 1), 200, callbacks=record)
    for rounds in (10, 25, 50, 75, 100, 125, 150, 200):
        accuracy = np.mean(booster.predict(test_X, num_iteration=rounds).argmax(axis=1) + 1 == test_y)
        print_row("LightGBM", f"{rounds} rounds", ends[rounds - 1], 100 * accuracy)
    HybridClassifier(epochs=1, n_replicas=2).fit(data.test)
    for epochs in (1, 2, 3, 5, 10, 20):
        seconds, model = time_call(HybridClassifier(epochs=epochs, **PLAIN_NETWORK).fit, data.train)
        print_row("Bochner", f"{epochs} epochs", seconds, 100 * model.score(data.test))


def measure_replicas():
    """the plain network on Covertype for 20 epochs"""
    data = get_public_store("covertype")
    for count in (1, 2, 8):
        seconds, model = time_call(HybridClassifier(epochs=20, n_replicas=count, **PLAIN_NETWORK).fit, data.train)
        print_row(f"{count} replicas", seconds, 100 * model.score(data.test))


def measure_tables(names=TABLES):
    """a plain network against scikit-learn's MLP with scaling: accuracy or R² in per cent, mean over splits"""
    warnings.simplefilter("ignore", ConvergenceWarning)
    print_row("data", "splits", "scikit-learn", "hybrid", "difference ± standard error")
    for name in names:
        rows, scores = len(get_public_store(name).all), []
        for seed in range(32 if rows < 300 else 8 if rows < 3000 else 3 if rows < 100_000 else 1):
            data = get_public_store(name, seed)
            if data.schema.task == "classification":
                peer, bochner_model = MLPClassifier(random_state=0), HybridClassifier(**PLAIN_NETWORK)
            else:
                peer = TransformedTargetRegressor(MLPRegressor(random_state=0), transformer=StandardScaler())
                bochner_model = HybridRegressor(**PLAIN_NETWORK)
            X, y, *test = (array.compute() for split in (data.train, data.test) for array in (split.X, split.y))
            peer_score = make_pipeline(StandardScaler(), peer).fit(X, y).score(*test)
            scores.append([peer_score, bochner_model.fit(data.train).score(data.test)])
        peer_score, hybrid = 100 * np.array(scores).T
        error = f" ± {np.std(hybrid - peer_score, ddof=1) / len(scores) ** 0.5:.1f}" if len(scores) > 1 else ""
        means = [f"{values.mean():.1f}" for values in (peer_score, hybrid)]
        print_row(name, len(scores), *means, f"{np.mean(hybrid - peer_score):+.1f}{error}")


if __name__ == "__main__":
    run_parts(__doc__, measure_curves, measure_replicas, measure_best, measure_best_on_fewer_rows, measure_tables)
