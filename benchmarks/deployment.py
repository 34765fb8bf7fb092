"""Explanations, ONNX export, count and quantile losses, and intervals. BOCHNER_SUITE is as in tables.py."""

import time
from functools import partial
from itertools import product
from math import comb

import numpy as np
import onnxruntime
import pandas as pd
from harness import WORK_DIRECTORY, print_row, run_parts, time_call
from sklearn.metrics import mean_pinball_loss, mean_poisson_deviance
from tables import compute_test_loss, fit_bochner, fit_lightgbm, get_kind, load_table, map_entries, read_entries

import bochner

QUANTILE_TABLES, LEVELS = ("diamonds", "house_sales", "beijing_pm25"), (0.1, 0.5, 0.9)


def to_onnx_inputs(X):
    return {
        name: column.to_numpy(object if column.dtype == "category" else float)[:, None] for name, column in X.items()
    }


def open_session(model, name):
    model.export_onnx(path := WORK_DIRECTORY / f"{name}.onnx", overwrite=True)
    (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def _check_default_model(job):
    entry, family = job
    (X, y, test_X, test_y), started = load_table(entry), time.process_time()
    model = fit_bochner(family, get_kind(entry), X, y)
    row = [entry["name"], family, time.process_time() - started]
    row.append(compute_test_loss(model, entry, test_X, test_y) / entry["tree_loss"])
    outputs = open_session(model, f"{entry['name']}-{family}").run(None, to_onnx_inputs(test_X))
    if entry["task"] != "regression":
        return *row, float(np.abs(outputs[1] - model.predict_proba(test_X)).max())
    predictions, (lower, upper) = model.predict(test_X), model.predict_interval(test_X)
    is_covered = ((lower <= test_y) & (test_y <= upper))[np.argsort(predictions)]
    coverages = is_covered.mean(), min(part.mean() for part in np.array_split(is_covered, 5))
    return *row, float(np.abs(outputs[0] - predictions).max() / y.std()), *coverages


def measure_default_models():
    """ONNX Runtime's largest difference, in probability or target deviations, and the coverage of 90% intervals"""
    print_row("table", "model", "CPU seconds", "loss ratio", "ONNX difference", "coverage", "lowest quintile")
    for row in map_entries(_check_default_model, list(product(read_entries(), ("Hybrid", "LSSVM")))):
        print_row(*row)


def measure_latency():
    """microseconds for one row: the graphs that default_models wrote, and LightGBM on a NumPy row"""
    for entry in (entry for entry in read_entries() if entry["name"] in ("house_sales", "electricity", "fuel_economy")):
        X, y, test_X, _ = load_table(entry)
        booster, row = fit_lightgbm(get_kind(entry), X, y).booster_, test_X[:1]
        codes = row.apply(lambda column: column.cat.codes if column.dtype == "category" else column).to_numpy(float)
        calls = [partial(booster.predict, own, num_threads=1) for own in (row, codes)]
        (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
        for family in ("Hybrid", "LSSVM"):
            session = onnxruntime.InferenceSession(WORK_DIRECTORY / f"{entry['name']}-{family}.onnx", options)
            calls.append(partial(session.run, None, to_onnx_inputs(row)))
        seconds = [1e6 * time_call(call, repeats=300)[0] for call in calls]
        print_row(entry["name"], *map("{}: {:.0f}".format, ("LightGBM, frame", "NumPy", "hybrid", "LS-SVM"), seconds))


def _compare_losses(entry):
    X, y, test_X, test_y = load_table(entry)
    if entry["name"] == "motor_claims":
        exposure, test_exposure = (own.pop("expo").to_numpy(float) for own in (X, test_X))
        peer = fit_lightgbm("Regressor", X, y / exposure, exposure, objective="poisson")
        model = bochner.HybridRegressor(loss="poisson").fit(X, y / exposure, exposure)
        deviance = partial(mean_poisson_deviance, test_y / test_exposure, sample_weight=test_exposure)
        return entry["name"], deviance(model.predict(test_X)) / deviance(peer.predict(test_X))
    quantiles, ratios = bochner.HybridRegressor(loss="quantile").fit(X, y).predict_quantiles(test_X), []
    for level, predictions in zip(LEVELS, quantiles.T, strict=True):
        peer = fit_lightgbm("Regressor", X, y, objective="quantile", alpha=level).predict(test_X)
        ratios.append(
            mean_pinball_loss(test_y, predictions, alpha=level) / mean_pinball_loss(test_y, peer, alpha=level)
        )
    return entry["name"], *ratios


def measure_losses():
    """test loss over LightGBM's with the same objective: Poisson deviance, or pinball loss at 0.1, 0.5 and 0.9"""
    for row in map_entries(
        _compare_losses, [e for e in read_entries() if e["name"] in ("motor_claims", *QUANTILE_TABLES)]
    ):
        print_row(*row)


def compute_exact_shapley_values(predict, rows, background):
    count, values = rows.shape[1], np.zeros(rows.shape)
    for mask in map(np.array, product([False, True], repeat=count)):
        mean = predict(np.where(mask, rows[:, None], background).reshape(-1, count)).reshape(len(rows), -1).mean(axis=1)
        values += np.outer(mean, [(2 * own - 1) / comb(count - 1, mask.sum() - own) for own in mask.astype(int)])
    return values / count


def explain_by_occlusion(predict, rows, background):
    """The mean change of the output when one column is replaced."""
    masks = ~np.eye(rows.shape[1], dtype=bool)
    mixed = np.where(masks[:, None, None], rows[:, None], background).reshape(-1, rows.shape[1])
    return (predict(rows) - predict(mixed).reshape(len(masks), len(rows), -1).mean(axis=2)).T


def explain_by_integrated_gradients(predict, rows, background):
    """From the background's mean, by central differences at 8 points."""
    deltas, steps = rows - background.mean(axis=0), 0.01 * np.eye(rows.shape[1])
    points = (rows - (np.arange(8)[:, None, None] + 0.5) / 8 * deltas).reshape(-1, rows.shape[1])
    slopes = np.array([predict(points + step) - predict(points - step) for step in steps]) / 0.02
    return slopes.reshape(len(steps), 8, -1).mean(axis=1).T * deltas


def explain_by_shap(predict, rows, background):
    """Its permutation explainer, with the least work that it accepts."""
    import shap

    explainer = shap.PermutationExplainer(predict, shap.maskers.Independent(background, len(background)), seed=0)
    return explainer(rows, max_evals=2 * rows.shape[1] + 1, silent=True).values


def measure_explanations():
    """generated rows: RMS error against exact Shapley values over their RMS, and seconds for 10,000 rows"""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((20_000, 8))
    terms = np.column_stack(
        [np.sin(2 * X[:, 0]), X[:, 1] ** 2 / 2, X[:, 2] > 0, np.abs(X[:, 3]), X[:, 4], np.tanh(3 * X[:, 5])]
    )
    additive, rows, background = terms.sum(axis=1) + 0.3 * rng.standard_normal(len(X)), X[10_000:], X[:256]
    targets = {"additive": additive, "interactions": additive + X[:, 0] * X[:, 6] + (X[:, 1] * X[:, 2] * X[:, 7] > 0)}
    for (name, y), family in product(targets.items(), ("LSSVM", "Hybrid")):
        model = fit_bochner(
            family, "Regressor", X[:10_000], y[:10_000], **{"n_members": 1} if family == "Hybrid" else {"n_basis": 1024}
        )
        exact = compute_exact_shapley_values(model.predict, rows[:20], background)

        def compute_error(values, exact=exact):
            return float(np.sqrt(np.mean((np.asarray(values)[:20, :8] - exact) ** 2) / np.mean(exact**2)))

        seconds, values = time_call(model.explain_predictions, rows, background=background)
        print_row(name, family, "Bochner", compute_error(values), seconds)
        if name == "additive":
            default = model.explain_predictions(rows[:2000])
            print_row(
                "lowest correlation with a true term",
                default.corrwith(pd.DataFrame(terms[10_000:12_000], columns=default.columns[:6])).min(),
            )
        for method in (explain_by_occlusion, explain_by_integrated_gradients):
            print_row(name, family, method.__name__, compute_error(method(model.predict, rows[:20], background)))
        explain_by_shap(model.predict, rows[:2], background[:16])  # compiles its loops
        for size in (64, 128, 256):  # its time is scaled up from 100 rows
            seconds, values = time_call(explain_by_shap, model.predict, rows[:100], background[:size])
            print_row(name, family, f"shap, {size} background rows", compute_error(values), 100 * seconds)


if __name__ == "__main__":
    run_parts(__doc__, measure_default_models, measure_latency, measure_losses, measure_explanations)
