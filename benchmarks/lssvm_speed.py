"""LS-SVM fitting time, beside peers and beside bare BLAS."""

import os
from concurrent.futures import ThreadPoolExecutor

import lssvm_peers
import numpy as np
from harness import get_generated_store, load_scaled_arrays, print_row, run_parts, time_call
from public import get_public_store
from scipy.linalg.blas import ssyrk
from threadpoolctl import threadpool_limits

import bochner
from bochner import LSSVMClassifier, LSSVMRegressor
from bochner.backends.cpu.blas import add_gram

MAX_PEER_SECONDS = 600  # a peer that would take longer runs on fewer rows, and its time is scaled
MAX_PEER_BYTES = 10e9  # likewise for scikit-learn, which holds all of Φ


def run_warm_up(data):
    return LSSVMClassifier(n_basis=128, solver="cg").fit(data.test)


def _compare_with_peers(width):
    data = get_generated_store(4_000_000)
    run_warm_up(data)
    choosing, chosen = time_call(LSSVMClassifier(n_basis=width, gamma="shared").fit, data.train)
    given = {"n_basis": width, "gamma": chosen.gamma_, "alpha": chosen.alpha_}
    repeats = 3 if width < 1000 else 1
    bochner_seconds, model = time_call(LSSVMClassifier(**given).fit, data.train, repeats=repeats)
    X, y, test_X, test_y = load_scaled_arrays(data, model)
    Y, test_X, test_y = (2.0 * y[:, None] - 1).astype(np.float32), test_X[:100_000], test_y[:100_000]
    raw = data.test.X[:100_000].compute()
    print(given, model.report_)
    print_row("contestant", "rows run", "seconds for 4M", "accuracy", "ratio", "Bochner's accuracy from the rows run")
    print_row("Bochner", len(X), bochner_seconds, model.score(raw, test_y), 1.0)
    print_row("Bochner choosing one gamma and alpha", len(X), choosing, "", choosing / bochner_seconds)
    default, _ = time_call(LSSVMClassifier(n_basis=width).fit, data.train, repeats=repeats)
    print_row("Bochner choosing everything", len(X), default, "", default / bochner_seconds)
    for name, peer in lssvm_peers.get_installed_peers().items():
        arguments = (chosen.gamma_, chosen.alpha_, width)
        peer(X[:1000], Y[:1000], chosen.gamma_, 1.0, 64)
        count, fixed = len(X), 0
        if width > 1000:  # two short runs give the cost of a row and that of the solve
            small, _ = time_call(peer, X[:20_000], Y[:20_000], *arguments)
            seconds, predict = time_call(peer, X[:80_000], Y[:80_000], *arguments)
            per_row = (seconds - small) / 60_000
            count, fixed = len(X) if per_row * len(X) < MAX_PEER_SECONDS else 80_000, max(0, small - 20_000 * per_row)
        if name == "scikit-learn":
            count = min(count, int(MAX_PEER_BYTES / 4 / width))
        if count > 80_000:
            runs = repeats if name == "dask.array" else 1
            seconds, predict = time_call(peer, X[:count], Y[:count], *arguments, repeats=runs)
        seconds = fixed + (seconds - fixed) * len(X) / count
        scores = np.concatenate([np.ravel(predict(test_X[i : i + 20_000])) for i in range(0, len(test_X), 20_000)])
        alike = LSSVMClassifier(**given).fit(data.train.X[:count], y[:count]) if count < len(X) else model
        print_row(
            name, count, seconds, np.mean((scores > 0) == test_y), seconds / bochner_seconds, alike.score(raw, test_y)
        )


def measure_peers_256():
    """4M generated rows, 256 features"""
    _compare_with_peers(256)


def measure_peers_2048():
    """4M generated rows, 2,048 features"""
    _compare_with_peers(2048)


def measure_peers_8192():
    """4M generated rows, 8,192 features"""
    _compare_with_peers(8192)


def measure_exactness():
    """distance of the CG solver's scores from the float64 direct solution"""
    data = get_generated_store(4_000_000)
    for width in (256, 2048, 8192):
        model = LSSVMClassifier(n_basis=width, solver="cg").fit(data.train)
        given = {"n_basis": width, "gamma": model.gamma_, "alpha": model.alpha_}
        # At 8,192 the direct solution takes half an hour, so float64 CG stands in, run until it has all but reached it.
        solver = {"solver": "gram"} if width < 8192 else {"solver": "cg", "tol": 1e-7}
        exact = LSSVMClassifier(precision="float64", **solver, **given).fit(data.train)
        difference = (model.decision_function(data.test) - exact.decision_function(data.test)).compute()
        print_row(width, exact.report_, np.sqrt(np.mean(difference**2)))


def measure_gram():
    """solver="gram" on 1M × 18 from the store, 2,048 features, against bare float32 syrk"""
    data, cores = get_generated_store(1_000_000), os.cpu_count()
    run_warm_up(data)
    tile, count = np.random.default_rng(0).standard_normal((2048, 1000), dtype=np.float32), 1000

    def run_threaded_blas():
        total = np.zeros((2048, 2048), np.float32, order="F")
        for _ in range(count):
            ssyrk(1.0, tile.T, 1.0, total, trans=1, lower=1, overwrite_c=1)

    def run_single_threaded_blas(_):
        total = np.zeros((2048, 2048), np.float32)
        for _ in range(count // cores):
            add_gram(total, tile)

    with threadpool_limits(1), ThreadPoolExecutor(cores) as pool:
        bare = time_call(lambda: list(pool.map(run_single_threaded_blas, range(cores))))[0]
    bare = min(bare, time_call(run_threaded_blas)[0])
    bochner_seconds, _ = time_call(LSSVMClassifier(gamma=0.01, alpha=0.1, solver="gram").fit, data.train)
    print_row("bare syrk", bare, "Bochner", bochner_seconds, "ratio", bochner_seconds / bare)


def measure_path():
    """5 folds over 50 penalties against one gram fit, 4M rows, 2,048 features"""
    data = get_generated_store(4_000_000)
    run_warm_up(data)
    single, _ = time_call(LSSVMClassifier(gamma=0.01, alpha=0.1, solver="gram").fit, data.train)
    many, model = time_call(LSSVMClassifier(gamma=0.01, alpha=np.logspace(-4, 3, 50)).fit, data.train)
    print_row(
        "one fit", single, "path", many, "ratio", many / single, "penalties scored", np.isfinite(model.cv_errors_).sum()
    )


def measure_auto():
    """the automatic solver against both others and scikit-learn, 2,048 features"""
    small = bochner.susy_like(1000)
    print_row("input", "auto chose", "auto", "gram", "cg", "auto / better", "scikit-learn", "ratio")
    for name, cls, repeats in [
        ("covertype", LSSVMClassifier, 2),
        ("kin40k", LSSVMRegressor, 5),
        ("", LSSVMClassifier, 9),
    ]:
        rows = (get_public_store(name).train,) if name else small
        model = cls().fit(*rows)
        given = {"gamma": model.gamma_, "alpha": model.alpha_}
        times = {s: time_call(cls(solver=s, **given).fit, *rows, repeats=repeats) for s in ("gram", "cg", "auto")}
        X, y = (
            load_scaled_arrays(get_public_store(name), model)[:2]
            if name
            else ((small[0] - small[0].mean(0)) / small[0].std(0), small[1])
        )
        Y = y if cls is LSSVMRegressor else np.where(y[:, None] == np.unique(y)[-1 if y.max() == 1 else 0 :], 1, -1)
        X = (X * np.sqrt(model.gamma_)).astype(np.float32)
        peer, _ = time_call(
            lssvm_peers.fit_scikit_learn, X, Y.astype(np.float32), 1.0, model.alpha_, 2048, repeats=repeats
        )
        bochner_seconds, better = times["auto"][0], min(times["gram"][0], times["cg"][0])
        seconds = [times[solver][0] for solver in ("auto", "gram", "cg")]
        print_row(
            name or "1,000 generated rows",
            times["auto"][1].solver_,
            *seconds,
            bochner_seconds / better,
            peer,
            peer / bochner_seconds,
        )


def measure_covertype_8192():
    """Covertype with 8,192 features, where CG has the hardest time"""
    data = get_public_store("covertype")
    print_row("features", "solver", "passes", "seconds", "accuracy")
    for features in ("fourier", "nystroem"):
        seconds, model = time_call(LSSVMClassifier(n_basis=8192, features=features).fit, data.train)
        print_row(features, model.solver_, model.report_, seconds, model.score(data.test))


def measure_dual():
    """the matrix-free dual on 100,000 generated rows"""
    X, y = bochner.susy_like(150_000)
    seconds, model = time_call(LSSVMClassifier(features="exact").fit, X[:100_000], y[:100_000])
    print_row("seconds", seconds, "accuracy", model.score(X[100_000:], y[100_000:]), model.report_)


if __name__ == "__main__":
    run_parts(
        __doc__,
        measure_gram,
        measure_peers_256,
        measure_peers_2048,
        measure_peers_8192,
        measure_exactness,
        measure_path,
        measure_auto,
        measure_covertype_8192,
        measure_dual,
    )
