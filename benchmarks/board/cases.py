"""The scoreboard's jobs: how Bochner does each in Python and by command, its peers, and how a result is scored."""

import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from harness import PLAIN_NETWORK

from board import peers, store_peers
from board.peers import ALPHA, BASIS_SIZE, BATCH_SIZE, COMPONENT_COUNT, LAGS, MLP_LAYERS

STANDARD_INPUTS, SMALL_INPUTS = ("small", "large", "wide", "many-class", "sparse"), ("small", "medium")
# The features of the large input would not fit in memory twice.
INPUTS_WITHOUT_LARGE = tuple(name for name in STANDARD_INPUTS if name != "large")
READ_STEP = "read"


def _apply_to_test_rows(function, data):
    try:
        return function(data["test_X"])
    except (TypeError, ValueError):  # a peer that takes only dense rows
        return function(data.load_dense("test_X"))


def compute_accuracy(predict, data):
    return 100 * np.mean(_apply_to_test_rows(predict, data) == data["test_label"])


def compute_r2(predict, data):
    return 100 * (1 - np.mean((predict(data["test_X"]) - data["test_value"]) ** 2) / data["test_value"].var())


def compute_ari(predict, data):
    from sklearn.metrics import adjusted_rand_score

    return 100 * adjusted_rand_score(data["test_group"], predict(data["test_X"]))


def compute_variance(transform, data):
    return 100 * transform(data["test_X"]).var(axis=0).sum()


def compute_explained_variance_ratio(transform, data):
    return compute_variance(transform, data) / data.load_dense("test_X").var(axis=0).sum()


def compute_correlation(transform, data):
    left, right = transform(data["test_X"], data["test_views"])
    return 100 * np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(left.T, right.T, strict=True)])


@dataclass(frozen=True)
class Case:
    name: str
    inputs: tuple[str, ...]
    peers: dict[str, Callable] = field(default_factory=dict)
    flops: Callable | None = None  # of the products that the job cannot do without, in float32; float64 counts twice
    store_peers: dict[str, Callable] = field(default_factory=dict, kw_only=True)  # they read the store themselves

    def get_store_peers(self) -> dict[str, Callable]:
        """`READ_STEP` is what the in-memory peers must do first."""
        return self.store_peers

    def prepare(self, data) -> None:
        """Make the files that the contestants need."""

    def build_array_call(self, data) -> Callable | None:
        return None

    def build_store_call(self, data) -> Callable | None:
        return None

    def build_command(self, data) -> list | None:
        return None

    def score(self, result, data) -> float | None:
        return None


def _build_lssvm_params(data, **more):
    return {"n_basis": BASIS_SIZE, "gamma": data.gamma, "alpha": ALPHA} | more


def _build_network_params(layers, data):
    plain = {"optimizer": "adam", "learning_rate": 0.001, "validation_fraction": 0, "column_frequencies": 0}
    cores = {"n_replicas": 1 if data.name == "small" else 2}  # the peers use both
    return {"layers": layers, "batch_size": BATCH_SIZE, "epochs": peers.get_epoch_count(data)} | plain | cores


def _save(data, name, content):
    (data.directory / f"{name}.pickle").write_bytes(pickle.dumps(content))


@dataclass(frozen=True, kw_only=True)
class TrainingCase(Case):
    model: str
    params: Callable = _build_lssvm_params
    target: str = "label"
    method: str = "predict"
    scorer: Callable | None = compute_accuracy
    split: str = "stratified"
    trials: int | None = None

    def get_store_peers(self):
        return self.store_peers | {READ_STEP: partial(store_peers.prepare_read, self.target, self.split)}

    def build_estimator(self, data):
        from bochner.models.registry import get_model_class

        return get_model_class(self.model, "classification" if "label" in self.target else "regression")(
            **self.params(data)
        )

    def prepare(self, data):
        data.ensure_store(self.target, self.split)
        if "PyTorch" in self.peers:
            from network_peers import NetworkSpec

            model = self.build_estimator(data)
            plan = model.fit(data["X"], data["label"]).plan_
            start = model.set_params(epochs=1, learning_rate=1e-30).fit(data["X"], data["label"]).network_
            _save(data, self.model, NetworkSpec.from_network(start, plan, data.shape[0]))

    def _bind_fit(self, data, *rows):
        import bochner

        model = self.build_estimator(data)
        fit = partial(bochner.tune, model, trials=self.trials) if self.trials else model.fit
        return lambda: getattr(fit(*rows), self.method)

    def build_array_call(self, data):
        return self._bind_fit(data, None if self.model == "forecast" else data["X"], data[self.target])

    def build_store_call(self, data):
        import bochner

        return self._bind_fit(data, bochner.open_dataset(data.ensure_store(self.target, self.split)).train)

    def build_command(self, data):
        verb = ["tune", f"--trials={self.trials}"] if self.trials else ["train"]
        settings = [f"--set={name}={json.dumps(value)}" for name, value in self.params(data).items()]
        out = ["--out", data.directory / "trained.model", "--overwrite"]
        return [*verb, data.ensure_store(self.target, self.split), "--model", self.model, *settings, *out]

    def score(self, result, data):
        return self.scorer and self.scorer(result, data)


@dataclass(frozen=True, kw_only=True)
class InferenceCase(Case):
    """Using a model that was fitted beforehand, on all the training rows or on one."""

    key: str
    fit_models: Callable  # gives Bochner's model and the peer's
    method: str = "predict"
    one_row: bool = False

    def get_store_peers(self):
        return self.store_peers | {READ_STEP: partial(store_peers.prepare_read, "label", "stratified")}

    def get_model_path(self, data):
        return data.directory / f"{self.key}.model"

    def prepare(self, data):
        data.ensure_store("label")
        bochner_model, peer_model = self.fit_models(data, data["X"][:20_000], data["label"][:20_000])
        bochner_model.save(self.get_model_path(data), overwrite=True)
        _save(data, self.key, peer_model)

    def _load_method(self, data):
        import bochner

        return getattr(bochner.load(self.get_model_path(data)), self.method)

    def build_array_call(self, data):
        targets = [data["label"]] if self.method == "evaluate" else []
        return partial(self._load_method(data), peers.load_input_rows(data, self.one_row), *targets)

    def build_store_call(self, data):
        import dask

        import bochner

        apply, rows = self._load_method(data), bochner.open_dataset(data.ensure_store("label")).train
        return None if self.one_row else lambda: dask.compute(apply(rows))

    def build_command(self, data):
        out = ["--out", data.directory / "predictions.parquet", "--overwrite"]
        rest = {"predict": out, "evaluate": ["--split", "train"]}.get(self.method)
        return (
            None
            if self.one_row or not rest
            else [self.method, self.get_model_path(data), data.ensure_store("label"), *rest]
        )


@dataclass(frozen=True, kw_only=True)
class CsvInferenceCase(InferenceCase):
    build_array_call = build_store_call = Case.build_store_call

    def build_command(self, data):
        return [
            "predict",
            self.get_model_path(data),
            data.text_file,
            "--out",
            data.directory / "predictions.csv",
            "--overwrite",
        ]


@dataclass(frozen=True, kw_only=True)
class ReportCase(InferenceCase):
    build_array_call = Case.build_array_call

    def build_store_call(self, data):
        import bochner

        arguments = (
            bochner.load(self.get_model_path(data)),
            bochner.open_dataset(data.ensure_store("label")),
            data.directory / "r.html",
        )
        return partial(bochner.write_report, *arguments, split="train", overwrite=True)

    def build_command(self, data):
        out = ["--out", data.directory / "r.html", "--overwrite"]
        return ["report", self.get_model_path(data), data.ensure_store("label"), "--split", "train", *out]


class IngestCase(Case):
    def get_store_peers(self):
        return self.peers

    def prepare(self, data):
        assert data.text_file.exists()

    def build_store_call(self, data):
        import bochner

        return partial(bochner.ingest, data.text_file, data.directory / "ingested.zarr", target="label", overwrite=True)

    def build_command(self, data):
        return ["ingest", data.text_file, data.directory / "ingested.zarr", "--target", "label", "--overwrite"]


class VerifyCase(Case):
    def prepare(self, data):
        data.ensure_store("label")

    def get_store_peers(self):
        return self.peers

    def build_store_call(self, data):
        import bochner

        return bochner.open_dataset(data.ensure_store("label")).verify

    def build_command(self, data):
        return ["verify", data.ensure_store("label")]


class CommunitiesCase(Case):
    """A planted network with as many nodes as the input has rows."""

    def _generate_graph(self, data):
        from shapes import generate_planted_graph

        return generate_planted_graph(data.shape[0], 20, seed=data.seed)

    def prepare(self, data):
        np.save(data.directory / "edges.npy", edges := np.transpose(self._generate_graph(data)[0].nonzero()))
        np.savetxt(data.directory / "edges.csv", edges, "%d", ",", header="source,target", comments="")

    def build_array_call(self, data):
        import bochner

        adjacency, find = self._generate_graph(data)[0], bochner.communities
        return lambda: find(adjacency).labels

    def build_command(self, data):
        return ["communities", data.directory / "edges.csv", "--out", data.directory / "nodes.csv", "--overwrite"]

    def score(self, result, data):
        from sklearn.metrics import adjusted_rand_score

        return 100 * adjusted_rand_score(self._generate_graph(data)[1], result)


def _count_outputs(data):
    return 1 if data.shape[2] == 2 else data.shape[2]


def _count_projection_flops(data, products):
    """Multiplying each row by so many vectors. Sparse rows are not BLAS work."""
    return 2 * data.shape[0] * (0 if data.is_sparse else data.shape[1]) * products


def _count_gram_flops(data):
    return min(data.shape[0], BASIS_SIZE) * data.shape[0] * BASIS_SIZE


def _count_fourier_flops(data):
    return _count_projection_flops(data, BASIS_SIZE // 2) + 2 * data.shape[0] * BASIS_SIZE * _count_outputs(data)


def _count_forward_flops(widths, data):
    """`widths` are the inner and outer size of each product after the first."""
    return _count_projection_flops(data, widths[0][0]) + 2 * data.shape[0] * (
        sum(a * b for a, b in widths) + 256 * data.shape[2]
    )


def _count_training_flops(widths, data):
    return (
        3 * _count_forward_flops(widths, data) - _count_projection_flops(data, widths[0][0])
    ) * peers.get_epoch_count(data)


HYBRID_PRODUCTS, MLP_PRODUCTS = [(128, 256)], [(256, 256)]
LSSVM = TrainingCase(
    "LS-SVM fit",
    STANDARD_INPUTS,
    {"scikit-learn": partial(peers.prepare_ridge, "fourier"), "dask.array": peers.prepare_dask_gram},
    lambda data: (
        data.name != "large" and _count_fourier_flops(data) + _count_gram_flops(data)
    ),  # there CG needs no whole ΦᵀΦ
    model="lssvm",
    store_peers={"dask.array": store_peers.prepare_dask_gram},
)
NYSTROEM = TrainingCase(
    "fixed-size LS-SVM fit",
    STANDARD_INPUTS,
    {"scikit-learn": partial(peers.prepare_ridge, "nystroem")},
    model="lssvm",
    params=partial(_build_lssvm_params, features="nystroem"),
)
HYBRID = TrainingCase(
    "hybrid fit, Adam",
    STANDARD_INPUTS,
    {"PyTorch": partial(peers.prepare_pytorch, "hybrid"), "JAX": partial(peers.prepare_jax, "hybrid")},
    partial(_count_training_flops, HYBRID_PRODUCTS),
    model="hybrid",
    params=partial(_build_network_params, [[128, 256]] * 2),
)
MLP = TrainingCase(
    "MLP fit, Adam",
    STANDARD_INPUTS,
    {
        "PyTorch": partial(peers.prepare_pytorch, "mlp"),
        "JAX": partial(peers.prepare_jax, "mlp"),
        "scikit-learn": peers.prepare_mlp,
    },
    partial(_count_training_flops, MLP_PRODUCTS),
    model="mlp",
    params=partial(_build_network_params, MLP_LAYERS),
)


def _fit_lssvm_pair(case, kind, data, X, y):
    return case.build_estimator(data).fit(X, y), peers.build_ridge_pipeline(data, kind).fit(X, y)


def _fit_hybrid_pair(data, X, y):
    from network_peers import NetworkSpec

    model = HYBRID.build_estimator(data).set_params(epochs=1).fit(X, y)
    return model, NetworkSpec.from_network(model.network_, model.plan_, len(y))


def _fit_transformer_pair(kind, data, X, y):
    import bochner

    cls = bochner.NystroemFeatures if kind == "nystroem" else bochner.RandomFourierFeatures
    return cls(n_components=BASIS_SIZE, gamma=data.gamma).fit(X), peers.build_feature_map(data, kind).fit(X)


def _build_scikit_learn_case(name, inputs, key, fitted, flops=None, method="predict", one_row=False):
    peer = {"scikit-learn": partial(peers.prepare_inference, key, method, one_row)}
    blockwise = {"scikit-learn in Dask": partial(store_peers.prepare_blockwise_inference, key, method)}
    options = {"key": key, "fit_models": fitted, "method": method, "one_row": one_row}
    return InferenceCase(name, inputs, peer, flops, store_peers=blockwise, **options)


def _build_pytorch_case(name, inputs, flops=None, one_row=False):
    peer = {"PyTorch": partial(peers.prepare_pytorch_prediction, "network", one_row)}
    blockwise = {"PyTorch in Dask": partial(store_peers.prepare_blockwise_pytorch, "network")}
    options = {"key": "network", "fit_models": _fit_hybrid_pair, "one_row": one_row}
    return InferenceCase(name, inputs, peer, flops, store_peers=blockwise, **options)


def _build_unsupervised_case(name, inputs, peer, model, params, method, scorer, flops=None, target="label"):
    peer = {"scikit-learn": peer} if peer else {}
    return TrainingCase(
        name, inputs, peer, flops, model=model, params=params, method=method, scorer=scorer, target=target
    )


def _build_gamma_params(data, **more):
    return {"gamma": data.gamma} | more


_FIT_FOURIER_PAIR, _FIT_NYSTROEM_PAIR = (
    partial(_fit_lssvm_pair, LSSVM, "fourier"),
    partial(_fit_lssvm_pair, NYSTROEM, "nystroem"),
)
_REGRESSION = {"model": "lssvm", "target": "value", "scorer": compute_r2}
_TWO_VIEW_ARGUMENTS = (
    partial(_build_gamma_params, n_basis=256, gamma_y=0.25),
    "transform",
    compute_correlation,
    None,
    "views",
)
CASES = [
    IngestCase("ingest", STANDARD_INPUTS, {"Dask": peers.prepare_dask_ingestion}),
    VerifyCase("verify", ("large",), {"Zarr": peers.prepare_zarr_read}),
    LSSVM,
    TrainingCase(
        "LS-SVM fit, searching",
        ("small", "large"),
        {"scikit-learn": peers.prepare_ridge_search},
        model="lssvm",
        params=lambda data: {"n_basis": BASIS_SIZE},
    ),
    NYSTROEM,
    TrainingCase(
        "exact LS-SVM fit",
        SMALL_INPUTS,
        {"scikit-learn": peers.prepare_kernel_ridge},
        lambda data: 2 * (_count_projection_flops(data, data.shape[0] // 2) + data.shape[0] ** 3 / 3),
        model="lssvm",
        params=partial(_build_lssvm_params, features="exact"),
    ),
    TrainingCase(
        "robust fit",
        SMALL_INPUTS,
        {"scikit-learn": peers.prepare_huber},
        params=partial(_build_lssvm_params, robust="huber"),
        **_REGRESSION,
    ),
    TrainingCase(
        "lasso fit",
        SMALL_INPUTS,
        {"scikit-learn": peers.prepare_lasso},
        params=partial(_build_lssvm_params, power=1),
        **_REGRESSION,
    ),
    HYBRID,
    MLP,
    TrainingCase(
        "hybrid fit, plain",
        SMALL_INPUTS,
        {"scikit-learn": peers.prepare_default_mlp},
        model="hybrid",
        params=lambda data: PLAIN_NETWORK,
    ),
    TrainingCase(
        "tune, 30 trials",
        ("small",),
        {"scikit-learn": peers.prepare_random_search},
        model="lssvm",
        params=lambda data: {"n_basis": BASIS_SIZE},
        trials=30,
    ),
    _build_scikit_learn_case("LS-SVM predict", STANDARD_INPUTS, "fourier", _FIT_FOURIER_PAIR, _count_fourier_flops),
    _build_scikit_learn_case(
        "LS-SVM predict, one row", INPUTS_WITHOUT_LARGE, "fourier", _FIT_FOURIER_PAIR, one_row=True
    ),
    _build_scikit_learn_case("fixed-size predict", STANDARD_INPUTS, "nystroem", _FIT_NYSTROEM_PAIR),
    _build_pytorch_case("hybrid predict", STANDARD_INPUTS, partial(_count_forward_flops, HYBRID_PRODUCTS)),
    _build_pytorch_case("hybrid predict, one row", ("small", "wide"), one_row=True),
    CsvInferenceCase(
        "predict from a CSV",
        ("large",),
        {"scikit-learn": partial(peers.prepare_csv_prediction, "fourier")},
        key="fourier",
        fit_models=_FIT_FOURIER_PAIR,
    ),
    InferenceCase(
        "evaluate",
        ("small", "large"),
        {"scikit-learn": partial(peers.prepare_evaluation, "fourier")},
        key="fourier",
        fit_models=_FIT_FOURIER_PAIR,
        method="evaluate",
    ),
    ReportCase("report", ("large",), key="fourier", fit_models=_FIT_FOURIER_PAIR),
    _build_scikit_learn_case(
        "Fourier features",
        INPUTS_WITHOUT_LARGE,
        "sampler",
        partial(_fit_transformer_pair, "fourier"),
        _count_fourier_flops,
        "transform",
    ),
    _build_scikit_learn_case(
        "Nyström features", INPUTS_WITHOUT_LARGE, "map", partial(_fit_transformer_pair, "nystroem"), method="transform"
    ),
    _build_unsupervised_case(
        "kernel PCA",
        INPUTS_WITHOUT_LARGE,
        peers.prepare_nystroem_pca,
        "kpca",
        _build_gamma_params,
        "transform",
        compute_variance,
    ),
    _build_unsupervised_case(
        "SVD",
        STANDARD_INPUTS,
        peers.prepare_truncated_svd,
        "svd",
        lambda data: {"n_components": COMPONENT_COUNT},
        "transform",
        compute_explained_variance_ratio,
    ),
    _build_unsupervised_case(
        "spectral clustering, kernel",
        STANDARD_INPUTS,
        peers.prepare_nystroem_clustering,
        "ksc",
        lambda data: _build_gamma_params(data, n_clusters=data.group_count),
        "predict",
        compute_ari,
    ),
    _build_unsupervised_case(
        "spectral clustering, neighbors",
        SMALL_INPUTS,
        peers.prepare_graph_clustering,
        "ksc",
        lambda data: {"n_clusters": data.group_count},
        "predict",
        compute_ari,
    ),
    _build_unsupervised_case(
        "hierarchical clustering", ("medium",), None, "hierarchical-ksc", _build_gamma_params, "predict", compute_ari
    ),
    _build_unsupervised_case(
        "incremental clustering", ("medium",), None, "incremental-ksc", _build_gamma_params, "predict", compute_ari
    ),
    _build_unsupervised_case(
        "semi-supervised",
        (*SMALL_INPUTS, "many-class"),
        peers.prepare_label_spreading,
        "semi-supervised-ksc",
        lambda data: {},
        "predict",
        compute_accuracy,
        None,
        "few_labels",
    ),
    _build_unsupervised_case(
        "CCA", ("small", "large"), partial(peers.prepare_two_view_model, "cca"), "cca", *_TWO_VIEW_ARGUMENTS
    ),
    _build_unsupervised_case(
        "PLS", ("small", "large"), partial(peers.prepare_two_view_model, "pls"), "pls", *_TWO_VIEW_ARGUMENTS
    ),
    _build_unsupervised_case(
        "kernel PMF",
        ("small", "many-class"),
        peers.prepare_nystroem_pmf,
        "pmf",
        _build_gamma_params,
        "score_samples",
        None,
    ),
    TrainingCase("deep RKM", SMALL_INPUTS, model="deep-rkm", params=partial(_build_gamma_params, alpha=ALPHA)),
    TrainingCase(
        "forecaster",
        ("small", "large"),
        {"scikit-learn": peers.prepare_lagged_ridge},
        model="forecast",
        params=lambda data: {"lags": LAGS, "params": _build_lssvm_params(data)},
        target="views",
        method="forecast",
        scorer=None,
        split="order",
    ),
    CommunitiesCase("communities", ("small", "many-class"), {"igraph": peers.prepare_leiden}),
]
CASES_BY_NAME = {case.name: case for case in CASES}
