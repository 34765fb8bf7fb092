"""Generated rows with known clusters, for the benchmarks and the tests."""

import numpy as np
from scipy import sparse


def _convert_polar_to_cartesian(radius, angle):
    return radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])


def generate_circles(rows, count=3, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, count, rows)
    return _convert_polar_to_cartesian(y + 1 + 0.07 * rng.standard_normal(rows), rng.uniform(0, 2 * np.pi, rows)), y


def generate_spirals(rows, count=3, seed=0):
    rng = np.random.default_rng(seed)
    y, turn = rng.integers(0, count, rows), np.sqrt(rng.uniform(1.5**2, 9**2, rows))
    return _convert_polar_to_cartesian(turn, turn + 2 * np.pi * y / count) + 0.1 * rng.standard_normal((rows, 2)), y


def generate_unequal_blobs(rows, count=4, seed=0, columns=2):
    """Each has half the rows of the one before, and a spread of its own."""
    rng, shares = np.random.default_rng(seed), 0.5 ** np.arange(count)
    y = rng.choice(count, rows, p=shares / shares.sum())
    centres = _convert_polar_to_cartesian(np.full(count, 2.0 * count), 2 * np.pi * np.arange(count) / count)
    X = rng.standard_normal((rows, columns)) * np.resize([1.5, 0.5, 1.0], count)[y, None]
    X[:, :2] += centres[y]
    return X, y


def generate_planted_graph(nodes, count, inside=8, outside=1, seed=0):
    """Each node starts `inside` edges within its community, and `outside` to anywhere."""
    rng, y = np.random.default_rng(seed), np.arange(nodes, dtype=np.int32) % count
    within = rng.integers(0, nodes // count, (nodes, inside), np.int32) * count + y[:, None]
    ends = np.hstack([within, rng.integers(0, nodes, (nodes, outside), np.int32)]).ravel()
    starts = np.arange(nodes + 1, dtype=np.int32) * (inside + outside)
    return sparse.csr_array((np.ones(len(ends), np.float32), ends, starts), (nodes, nodes)), y


def generate_coupled_series(times, count=4, seed=0):
    """A generated nonlinear system: each series folds its own past, and feels its neighbour and an outside input."""
    rng = np.random.default_rng(seed)
    drive, series = rng.uniform(-1, 1, (times, 1)), np.zeros((times, count))
    for t in range(2, times):
        series[t] = 0.7 * np.cos(2 * series[t - 1]) - 0.3 * series[t - 2] + 0.2 * np.roll(series[t - 1], 1)
        series[t] += 0.6 * drive[t] * np.sign(np.arange(count) % 2 - 0.5) + 0.02 * rng.standard_normal(count)
    return drive, series
