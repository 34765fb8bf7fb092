"""The scoreboard's generated inputs. Peers load this module too, so it imports little."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

SHAPES = {  # training rows, columns, classes
    "small": (1_000, 20, 2),
    "medium": (6_000, 30, 2),
    "large": (1_000_000, 30, 2),
    "wide": (20_000, 2_000, 2),
    "many-class": (100_000, 40, 100),
    "sparse": (40_000, 5_000, 2),
}
TEST_ROWS = 4_000
_LATENT_DIMENSIONS, _WORDS_PER_DOCUMENT = 10, 30


def _generate_mixture(rows, columns, groups, rng):
    """Overlapping Gaussians in a few hidden dimensions, seen through noisy columns."""
    group = rng.integers(0, groups, rows)
    hidden = 1.5 * rng.standard_normal((groups, _LATENT_DIMENSIONS))[group] + rng.standard_normal(
        (rows, _LATENT_DIMENSIONS)
    )
    X = hidden.astype(np.float32) @ rng.standard_normal((_LATENT_DIMENSIONS, columns), np.float32)
    X += 2 * rng.standard_normal(X.shape, np.float32)
    return (X - X.mean(axis=0)) / X.std(axis=0), group, hidden


def _generate_documents(rows, columns, groups, rng):
    """Word counts. A third of a document's words follow its topic's ranking, and the rest a common one."""
    from scipy import sparse

    group, chances = rng.integers(0, groups, rows), 1 / (np.arange(columns) + 5)
    rankings = np.stack([rng.permutation(columns) for _ in range(groups + 1)])
    topics = np.where(rng.random((rows, _WORDS_PER_DOCUMENT)) < 1 / 3, group[:, None], groups)
    words = rankings[topics, rng.choice(columns, (rows, _WORDS_PER_DOCUMENT), p=chances / chances.sum())].astype(
        np.int32
    )
    starts = np.arange(rows + 1, dtype=np.int32) * _WORDS_PER_DOCUMENT
    X = sparse.csr_array((np.ones(words.size, np.float32), words.ravel(), starts), (rows, columns))
    X.sum_duplicates()
    return (
        X,
        group,
        rng.standard_normal((groups, _LATENT_DIMENSIONS))[group]
        + 0.3 * rng.standard_normal((rows, _LATENT_DIMENSIONS)),
    )


@dataclass(frozen=True)
class BenchmarkInput:
    name: str
    seed: int
    root: Path

    @property
    def directory(self) -> Path:
        return self.root / f"{self.name}-{self.seed}"

    @property
    def shape(self) -> tuple[int, int, int]:
        return SHAPES[self.name]

    @property
    def is_sparse(self) -> bool:
        return self.name == "sparse"

    @property
    def group_count(self) -> int:
        return max(6, self.shape[2])

    @property
    def gamma(self) -> float:
        return 0.25 / (_WORDS_PER_DOCUMENT if self.is_sparse else self.shape[1])

    def generate(self) -> None:
        from scipy import sparse

        (rows, columns, classes), rng = self.shape, np.random.default_rng([self.seed, *self.shape])
        X, group, hidden = (_generate_documents if self.is_sparse else _generate_mixture)(
            rows + TEST_ROWS, columns, self.group_count, rng
        )
        views = np.sin(hidden[:, :4] / 2) + 0.1 * hidden[:, 4:8] + 0.1 * rng.standard_normal((len(group), 4))
        known = rng.random(len(group)) < max(0.01, 50 / rows)
        arrays = {"X": X, "group": group, "label": group % classes, "value": views[:, 0], "views": views}
        arrays["few_labels"] = np.where(known, group % classes, -1)
        self.directory.mkdir(parents=True)
        for name, array in arrays.items():
            for prefix, part in [("", array[:rows]), ("test_", array[rows:])]:
                (sparse.save_npz if sparse.issparse(part) else np.save)(self.directory / (prefix + name), part)

    def __getitem__(self, name: str):
        if self.is_sparse and name.endswith("X"):
            from scipy import sparse

            return sparse.load_npz(self.directory / f"{name}.npz")
        return np.load(self.directory / f"{name}.npy")

    def load_dense(self, name: str = "X"):
        return self[name].toarray() if self.is_sparse else self[name]

    @cached_property
    def text_file(self) -> Path:
        """The training rows with the label first: a CSV, or a LIBSVM file if they are sparse."""
        path = self.directory / ("rows.libsvm" if self.is_sparse else "rows.csv")
        if not path.exists() and self.is_sparse:
            from sklearn.datasets import dump_svmlight_file

            dump_svmlight_file(self["X"], self["label"], str(path), zero_based=False)
        elif not path.exists():
            import pyarrow as pa
            from pyarrow import csv

            columns = [self["label"], *self["X"].T]
            csv.write_csv(pa.table(columns, ["label", *(f"c{j}" for j in range(self.shape[1]))]), path)
        return path

    def ensure_store(self, target: str, split: str = "stratified") -> Path:
        """The training rows as a store."""
        import bochner

        path = self.directory / f"{target}-{split}.zarr"
        if not path.exists():
            source = self.text_file if self.is_sparse else self.directory / "source.npz"
            if not self.is_sparse:
                np.savez(source, X=self["X"], y=self[target])
            task = "classification" if "label" in target else "regression"
            columns = [f"y{j}" for j in range(4)] if target == "views" else None if self.is_sparse else "y"
            bochner.ingest(source, path, target=columns, task=task, test_fraction=0, split=split)
            (self.directory / "source.npz").unlink(missing_ok=True)
        return path
