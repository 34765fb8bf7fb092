"""The GPU back end beside its peers. Every time follows a warm-up, and includes the transfer of the rows.

BOCHNER_DEVICE=torch:cpu with BOCHNER_GPU_SCALE=0.01 runs small versions without a GPU, as a check of this script.
"""

import os
from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import gpu_peers
import numpy as np
import torch
from harness import get_generated_store, print_row, run_parts, time_call
from public import get_public_store

import bochner

DEVICE, SCALE = os.environ.get("BOCHNER_DEVICE", "cuda"), float(os.environ.get("BOCHNER_GPU_SCALE", 1))
TORCH_DEVICE = DEVICE.removeprefix("torch:")
GAMMA, ALPHA = 0.01, 0.1
ACCURACY_MARGIN = 5e-4  # a peer within this of Bochner's accuracy has kept it


def _time_synchronized(function, *arguments):
    def run_and_wait():
        result = function(*arguments)
        if TORCH_DEVICE != "cpu":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        return result

    return time_call(run_and_wait)


def _compare_lssvm(X, y, test_X, test_y, width):
    model = bochner.LSSVMClassifier(n_basis=width, gamma=GAMMA, alpha=ALPHA, scale=False, device=DEVICE)
    warm_up = slice(min(len(X), 20 * width))
    model.set_params(solver="cg").fit(X[warm_up], y[warm_up])
    seconds = _time_synchronized(model.set_params(solver="auto").fit, X, y)[0]
    print_row(width, "Bochner", seconds, accuracy := model.score(test_X, test_y), model.report_)
    options = {"frequencies": model.expansion_.features.frequencies_in_cycles, "alpha": ALPHA, "device": TORCH_DEVICE}
    # Each list runs from the fastest setting, until one keeps the accuracy.
    peers = [
        [
            (f"PyTorch, {p}", partial(gpu_peers.fit_gram_cholesky, precision=p, **options))
            for p in gpu_peers.GRAM_PRECISIONS
        ]
    ]
    if find_spec("falkon"):
        fit = partial(gpu_peers.fit_falkon, width=width, gamma=GAMMA, alpha=ALPHA)
        peers.append([(f"Falkon, {n} iterations", partial(fit, iteration_count=n)) for n in (5, 10, 20)])
    for settings in peers:
        for name, fit in settings:
            fit(X[: 3 * width], 2.0 * y[: 3 * width] - 1)
            peer_seconds, compute_scores = _time_synchronized(fit, X, 2.0 * y - 1)
            peer_accuracy = np.mean((compute_scores(test_X) > 0) == test_y) if compute_scores else 0.0
            print_row(width, name, peer_seconds, peer_accuracy, peer_seconds / seconds)
            if peer_accuracy >= accuracy - ACCURACY_MARGIN:
                break
    model.set_params(device="cpu", n_basis=64, solver="cg").fit(X[:100_000], y[:100_000])
    cpu_seconds = time_call(model.set_params(n_basis=width, solver="auto").fit, X, y)[0]
    print_row(
        width, f"Bochner, {os.cpu_count()} cores", cpu_seconds, model.score(test_X, test_y), cpu_seconds / seconds
    )


def measure_lssvm():
    """4M generated rows of 18 columns"""
    X, y = bochner.susy_like(int(4_500_000 * SCALE))
    X, count = ((X - X.mean(axis=0)) / X.std(axis=0)).astype(np.float32), int(4_000_000 * SCALE)
    print_row("features", "contestant", "seconds", "accuracy", "over Bochner's time")
    for width in (8192, 32768):
        _compare_lssvm(X[:count], y[:count], X[count:], y[count:], int(width * SCALE))


def measure_covertype():
    """the default network, and the same one under torch.compile"""
    data, model = get_public_store("covertype"), bochner.HybridClassifier(device=DEVICE)
    if SCALE < 1:
        model.set_params(epochs=1, batch_size=4096)
    untrained = bochner.HybridClassifier(epochs=1, batch_size=4096, learning_rate=1e-30, device=DEVICE).fit(data.train)
    seconds = _time_synchronized(model.fit, data.train)[0]
    print_row("Bochner", seconds, model.score(data.test))
    encode = untrained.preprocessor_.build_encoder(data.schema, "float32")
    (X, y), (test_X, test_y) = ((encode(b.X), b.y) for b in (data.train.rows.collect(), data.test.rows.collect()))
    for mode in ("default", "reduce-overhead"):
        torch.compiler.reset()
        train = gpu_peers.build_network_trainer(untrained.network_, model.plan_, TORCH_DEVICE, mode)
        train(X[:20_000], y[:20_000], 1)
        peer_seconds, compute_scores = _time_synchronized(train, X, y, model.n_iter_)
        print_row(
            f"torch.compile, {mode}",
            peer_seconds,
            np.mean(compute_scores(test_X).argmax(1) == test_y),
            peer_seconds / seconds,
        )


def measure_beyond_memory():
    """30M generated rows, with all of the device's memory and with a third of the store's size"""
    data = get_generated_store(int(30_000_000 * SCALE))
    limit = len(data.train) * 4 * (len(data.schema.features) + 1) // 3
    for model in (
        bochner.LSSVMClassifier(n_basis=int(2048 * SCALE), device=DEVICE),
        bochner.HybridClassifier(epochs=1, device=DEVICE),
    ):
        for environment in ({}, {"BOCHNER_DEVICE_MEMORY": str(limit)} if SCALE == 1 else {}):
            if TORCH_DEVICE != "cpu":
                torch.cuda.reset_peak_memory_stats()
            with patch.dict(os.environ, environment):
                seconds = _time_synchronized(model.fit, data.train)[0]
            peak = torch.cuda.max_memory_allocated() / 1e6 if TORCH_DEVICE != "cpu" else None
            print_row(type(model).__name__, environment, seconds, model.score(data.test), "peak MB", peak)


if __name__ == "__main__":
    run_parts(__doc__, measure_lssvm, measure_covertype, measure_beyond_memory)
