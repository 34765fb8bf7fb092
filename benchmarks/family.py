"""CCA, the deep restricted kernel machine, sparse models and forecasting. Test rows are only ever scored."""

from collections import defaultdict
from dataclasses import replace
from itertools import islice

import numpy as np
from harness import print_row, run_parts, time_call
from public import get_public_store
from shapes import generate_coupled_series
from sklearn.linear_model import Lasso, LinearRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import KernelCenterer

import bochner
from bochner import DeepRKMClassifier, Forecaster, KernelCCA, LSSVMClassifier, LSSVMRegressor
from bochner.data.blocks import Block
from bochner.inputs.series import build_lag_windows
from bochner.solvers.deep_rkm import DeepRkmProblem
from bochner.solvers.spectral.eigen import compute_top_eigenpairs


def _load_in_source_order(name):
    rows = get_public_store(name).all
    order = np.argsort(rows.source_row.compute())
    return rows.X.compute()[order], rows.y.compute()[order]


def measure_cca():
    """mfeat-pix against mfeat-fac: mean held-out correlation of ten pairs, over three 80/20 splits"""
    views = [_load_in_source_order(name)[0] for name in ("mfeat-pix", "mfeat-fac")]
    models = {"classical": {"kernel": "linear", "alpha": 1e-6}, "linear, penalised": {"kernel": "linear"}, "RBF": {}}
    for name, settings in models.items():
        splits = (train_test_split(*views, test_size=0.2, random_state=seed) for seed in range(3))
        print_row(
            name, np.mean([KernelCCA(n_components=10, **settings).fit(X, Y).score(U, V) for X, U, Y, V in splits])
        )


def _iter_usps_splits(row_count):
    X, y = _load_in_source_order("usps")
    return (train_test_split(X, y, train_size=row_count, test_size=5000, random_state=seed) for seed in range(5))


def measure_deep_rkm():
    """USPS test error in per cent on 5,000 rows: the mean and standard deviation over five random splits"""
    print_row("training rows", "no coupling", "selected coupling", "coupling 0.1", "couplings selected")
    for row_count in (4000, 2000):
        errors, couplings = [], []
        for X, test_X, y, test_y in _iter_usps_splits(row_count):
            selected = DeepRKMClassifier(scale=False, gamma="shared").fit(X, y)
            level1 = {"scale": False, "gamma": selected.gamma_, "alpha": selected.alpha_}
            basic, coupled = (DeepRKMClassifier(coupling=coupling, **level1).fit(X, y) for coupling in (0, 0.1))
            errors.append([100 - 100 * model.score(test_X, test_y) for model in (basic, selected, coupled)])
            couplings.append(selected.coupling_)
        print_row(
            row_count, *(f"{each.mean():.2f} ± {each.std(ddof=1):.2f}" for each in np.transpose(errors)), couplings
        )


class RbfLevelsProblem(DeepRkmProblem):
    """Levels 2 and 3 with RBF kernels, so that H₂ leaves the span of H₁, and H₃ that of H₂."""

    def solve_level2(self, levels):
        inputs = [levels.level1_hidden, levels.level3_hidden]
        return replace(levels, level2_hidden=self._compute_components(inputs, 20))

    def solve_level3(self, levels):
        return replace(levels, level3_hidden=self._compute_components([levels.level2_hidden], 5))

    @staticmethod
    def _compute_components(inputs, count):
        matrix = sum(rbf_kernel(H, gamma=1 / H.var(axis=0).sum()) for H in inputs if H.size)
        return compute_top_eigenpairs(KernelCenterer().fit_transform(matrix), count)[1]


def measure_deep_rkm_levels():
    """USPS, 2,000 training rows, five splits: test error in per cent at fixed settings of the upper levels"""
    gamma, alpha, couplings, errors, differences = 0.02, 0.01, (0.1, 1), defaultdict(list), []
    for X, test_X, y, test_y in _iter_usps_splits(2000):
        X, block = X.astype(float), Block(X, np.where(y[:, None] == np.arange(10), 1.0, -1.0))
        matrix, columns = rbf_kernel(X, gamma=gamma), rbf_kernel(test_X, X, gamma=gamma)
        problems = {hidden: DeepRkmProblem(matrix.copy(), block, alpha, hidden) for hidden in [(9, 1), (9, 5), (3, 1)]}
        problems["RBF levels"] = RbfLevelsProblem(matrix.copy(), block, alpha, (9, 1))
        for coupling in (0, *couplings):
            states = {"LS-SVM": DeepRkmProblem(matrix.copy(), block, alpha * (1 + coupling), (9, 1)).initial_state}
            for name, problem in problems.items() if coupling else ():
                phase_count = 2 if name == "RBF levels" else 40
                states[name] = next(islice(problem.iter_phases(coupling), phase_count - 1, None))
            scores = {name: columns @ state.level1_hidden + state.bias for name, state in states.items()}
            for name, values in scores.items():
                errors[name, coupling].append(100 * np.mean(values.argmax(axis=1) != test_y))
            differences += [np.abs(scores[9, 1] - scores["LS-SVM"]).max()] if coupling else []
    print_row("no coupling", np.mean(errors["LS-SVM", 0]))
    print_row("widths, or the LS-SVM at alpha (1 + coupling)", *couplings)
    for name in states:
        print_row(name, *(np.mean(errors[name, coupling]) for coupling in couplings))
    print_row("largest score difference between widths (9, 1) and that LS-SVM", max(differences))


def measure_very_sparse():
    """Magic: 1,000 prototypes, pruned to 200, and 200 at random; three splits"""
    scores = []
    for data in (get_public_store("magic", seed) for seed in range(3)):
        full = LSSVMClassifier(features="nystroem", n_basis=1000).fit(data)
        given = {"features": "nystroem", "gamma": full.gamma_, "alpha": full.alpha_}
        others = LSSVMClassifier(n_basis=1000, keep=200, **given), LSSVMClassifier(n_basis=200, **given)
        scores.append([100 * model.score(data.test) for model in (full, *(other.fit(data) for other in others))])
    print_row(*np.mean(scores, axis=0))


def measure_lasso():
    """100,000 generated rows and 512 Fourier features, against scikit-learn's Lasso on those features"""
    X = bochner.susy_like(100_000)[0].astype(float)
    X, y = np.delete(X, 10, axis=1), (X[:, 10] - X[:, 10].mean()) / X[:, 10].std()
    model = LSSVMRegressor(power=1, alpha=50, gamma=0.03, n_basis=512)
    bochner_seconds = time_call(model.fit, X, y, repeats=2)[0]
    peer_seconds, peer = time_call(lambda: Lasso(50 / 2 / len(y), precompute=True).fit(model.compute_basis(X), y))
    print_row(
        "Bochner",
        bochner_seconds,
        model.score(X, y),
        "Lasso",
        peer_seconds,
        peer.score(model.compute_basis(X), y),
        peer_seconds / bochner_seconds,
    )


def measure_forecasting():
    """eight generated series, 16,000 times to train and 4,000 to test: RMSE one and five steps ahead"""
    drive, series = generate_coupled_series(20_000, 8)
    for regressor in ("lssvm", "hybrid"):
        seconds, model = time_call(
            Forecaster(regressor=regressor, lags=2, horizon=5).fit, drive[:16_000], series[:16_000]
        )
        found = model.evaluate(drive, series, start=16_000)
        print_row(regressor, *found["rmse_by_step"][::4], seconds)
    print_row("persistence", *found["persistence_by_step"][::4])
    model.regressor_ = LinearRegression().fit(build_lag_windows(series, drive, 2)[:15_998], series[2:16_000])
    print_row("linear autoregression", *model.evaluate(drive, series, start=16_000)["rmse_by_step"][::4])


if __name__ == "__main__":
    run_parts(
        __doc__,
        measure_cca,
        measure_deep_rkm,
        measure_deep_rkm_levels,
        measure_very_sparse,
        measure_lasso,
        measure_forecasting,
    )
