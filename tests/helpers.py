from functools import partial

import numpy as np
import pandas as pd


def generate_waves(rows, columns=3, noise=0.1, seed=0):
    """Generated regression rows."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, columns))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] * np.tanh(X[:, -1]) + noise * rng.standard_normal(rows)


def generate_rings(rows, classes=3, seed=0):
    """Generated classes that no line separates."""
    rng = np.random.default_rng(seed)
    y, angle = rng.integers(0, classes, rows), rng.uniform(0, 2 * np.pi, rows)
    return (y + 1 + 0.15 * rng.standard_normal(rows))[:, None] * np.column_stack([np.cos(angle), np.sin(angle)]), y


def solve_dense_ridge(Phi, Y, alpha, weight=None):
    """Weights and bias by least squares on the stacked system, which never forms ΦᵀΦ."""
    weight = np.ones(len(Phi)) if weight is None else weight
    Phi_mean, Y_mean = np.average(Phi, axis=0, weights=weight), np.average(Y, axis=0, weights=weight)
    root, width = np.sqrt(weight), Phi.shape[1]
    stacked = np.vstack([(Phi - Phi_mean) * root[:, None], np.sqrt(alpha) * np.eye(width)])
    right = np.concatenate([((Y - Y_mean).T * root).T, np.zeros((width, *Y.shape[1:]))])
    W = np.linalg.lstsq(stacked, right, rcond=0)[0]
    return W, Y_mean - Phi_mean @ W


def compute_rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def load_in_source_order(split):
    order = np.argsort(split.source_row.compute())
    return split.X.compute()[order], split.y.compute()[order] if split.dataset.schema.task else None


def read_store_contents(data):
    """All that a store holds, in stored order, for comparing two stores."""
    blocks = [split.rows.collect() for split in (data.train, data.test) if len(split)]
    arrays = [array for block in blocks for array in vars(block).values() if array is not None]
    columns = [(column.kind, column.offset, column.categories) for column in data.schema.features]
    return columns, data.schema.labels.tolist(), [(array.shape, array.tobytes()) for array in arrays]


def assert_same_up_to_sign(actual, expected, atol=1e-6):
    np.testing.assert_allclose(actual * np.sign((actual * expected).sum(axis=0)), expected, atol=atol)


def generate_sales(rows, shop_count=300, seed=0):
    """A generated table, its target, and that without noise: the sum of a shop effect, a weekend and a step."""
    rng = np.random.default_rng(seed)
    shop, price = rng.integers(0, shop_count, rows), rng.standard_normal(rows)
    day = pd.Timestamp("2022-01-03") + pd.to_timedelta(rng.integers(0, 700, rows), unit="D")
    X = pd.DataFrame(
        {"shop": [f"s{k}" for k in shop], "price": price, "day": day, "size": rng.choice(["S", "L"], rows)}
    )
    signal = np.random.default_rng(99).standard_normal(shop_count)[shop] + (day.day_of_week >= 5) + (price > 0.3)
    return X, signal + 0.3 * rng.standard_normal(rows), signal


def compute_network_gradient(network, parameters, X, to_score_gradient, dropout=None, shard_count=1):
    """The summed results and the flat gradient. `to_score_gradient` gets a slice of rows and its scores."""
    from bochner.backends.dispatch import get_backend
    from bochner.nets.compiled_gradients import create_backpropagation
    from bochner.nets.gradients import NO_DROPOUT

    gradient = get_backend(parameters).xp.zeros_like(parameters)
    propagation, total = create_backpropagation(network, parameters, row_count := X.shape[0], shard_count), 0
    for index in range(shard_count):
        rows = slice(row_count * index // shard_count, row_count * (index + 1) // shard_count)
        total += propagation.compute_shard(index, X[rows], partial(to_score_gradient, rows), dropout or NO_DROPOUT)
    for index, matrix in enumerate(network.get_matrices(gradient)):
        matrix[:] = propagation.sum_matrix_gradient(index, shard_count)
    if embeddings := network.input_layer.embeddings:
        embeddings.sum_gradients([shard.embeddings for shard in propagation.shards], gradient)
    return total, gradient
