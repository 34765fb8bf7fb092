"""Training speed of the hybrid networks, beside PyTorch and JAX, and across workers."""

from functools import partial

import network_peers
from distributed import Client
from harness import PLAIN_NETWORK, get_generated_store, load_scaled_arrays, print_row, run_parts, time_call
from public import get_public_store

from bochner import HybridClassifier
from bochner.engine.connect import start_local_cluster

PEERS = {
    "PyTorch eager": partial(network_peers.build_pytorch_trainer, compiled=False),
    "torch.compile": partial(network_peers.build_pytorch_trainer, compiled=True),
    "JAX jit + scan": network_peers.build_jax_trainer,
}


def _compare_with_peers(data, layers, epochs):
    settings = {"layers": layers, "optimizer": "adam", "batch_size": 512, "validation_fraction": 0}
    untrained = HybridClassifier(epochs=1, learning_rate=1e-30, **settings).fit(data.train)
    (X, y, test_X, test_y), rows = load_scaled_arrays(data, untrained), epochs * len(data.train)
    print_row("contestant", "thousand rows/s", "accuracy", "Bochner's ratio")
    bochner_seconds, model = time_call(HybridClassifier(epochs=epochs, **settings).fit, data.train)
    print_row("Bochner, from the store", rows / bochner_seconds / 1e3, model.score(data.test), 1.0)
    alone, single = time_call(HybridClassifier(epochs=epochs, n_replicas=1, **settings).fit, data.train)
    print_row("Bochner, one replica on one core", rows / alone / 1e3, single.score(data.test), alone / bochner_seconds)
    results, recipe = [], network_peers.NetworkSpec.from_network(untrained.network_, model.plan_, len(X))
    for folded in (False, True):
        for name, peer in PEERS.items():
            seconds, predict = time_call(peer(recipe, X, y, folded=folded))
            accuracy = (predict(test_X) == test_y).mean()
            print_row(name + ", folded" * folded, rows / seconds / 1e3, accuracy, seconds / bochner_seconds)
            results.append((folded, seconds, accuracy))
    while model.score(data.test) < max(accuracy for *_, accuracy in results) - 0.001:
        bochner_seconds, _ = time_call(model.set_params(epochs=model.epochs + 1).fit, data.train)
    fastest = [min(seconds for own, seconds, _ in results if own == folded) for folded in (False, True)]
    print_row(
        f"within 0.1 points after {model.epochs} epochs",
        "ratio",
        fastest[0] / bochner_seconds,
        "folded",
        fastest[1] / bochner_seconds,
    )


def measure_covertype():
    """(300,400) on Covertype, Adam, batch 512, 8 epochs"""
    _compare_with_peers(get_public_store("covertype"), [(300, 400)], 8)


def measure_susy():
    """(300,400) on 1M generated rows, Adam, batch 512, 3 epochs"""
    _compare_with_peers(get_generated_store(1_000_000), [(300, 400)], 3)


def measure_stacked():
    """(300,400),(200,100) on Covertype, Adam, batch 512, 6 epochs"""
    _compare_with_peers(get_public_store("covertype"), [(300, 400), (200, 100)], 6)


def measure_workers():
    """the fewest epochs of the plain network that pass 96% on validation rows, on one and two workers"""
    data, model, times = get_public_store("covertype"), HybridClassifier(epochs=1, **PLAIN_NETWORK), []
    while model.fit(data.train).history_[-1]["validation_accuracy"] < 0.96:
        model.epochs += 1
    for count in (1, 2):
        with start_local_cluster(2) as cluster, Client(cluster) as client:
            client.retire_workers(list(client.nthreads())[count:])
            HybridClassifier(epochs=1, n_replicas=2).fit(data.test)
            times.append(time_call(model.fit, data.train, repeats=2)[0])
            print_row(f"{len(client.nthreads())} workers", f"{model.epochs} epochs", times[-1], model.score(data.test))
    print_row("ratio", times[0] / times[1])


if __name__ == "__main__":
    run_parts(__doc__, measure_covertype, measure_susy, measure_stacked, measure_workers)
