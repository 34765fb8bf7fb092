"""`open_dataset`: a store as Python users see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bochner.data.blocks import Block, compute_rows_per_block
from bochner.data.collection import BlockCollection
from bochner.data.schema import Schema, find_name
from bochner.docstrings import document
from bochner.errors import BochnerError, DamagedError, format_suggestion
from bochner.files import locate
from bochner.store.manifest import SPLITS, Manifest
from bochner.store.stored_blocks import find_corrupt_files, iter_stored_partitions
from bochner.types import Array, Location, to_dense

if TYPE_CHECKING:
    from bochner.preprocessing.preprocessor import Preprocessor


@document("Dataset: The store.", store="str or path: Its path or URL.")
def open_dataset(store: Location) -> "Dataset":
    """Open a store. Only its manifest is read.

    Examples
    --------
    >>> X, y = bochner.susy_like(500)
    >>> data = bochner.ingest(pd.DataFrame(X).add_prefix("x").assign(y=y), "rows.zarr", target="y")
    >>> bochner.open_dataset("rows.zarr").schema.targets
    ('y',)
    """
    filesystem, root = locate(store)
    return Dataset(filesystem, root.rstrip("/"), Manifest.read(filesystem, root))


@dataclass(frozen=True, repr=False)
class Dataset:
    """A store, as `ingest` and `open_dataset` return it.

    Attributes
    ----------
    train, test, all : Split
        Its rows. Estimators take a split in place of `X` and `y`.
    schema : Schema
        Its features, targets and classes.

    Examples
    --------
    >>> X, y = bochner.susy_like(500)
    >>> data = bochner.ingest(pd.DataFrame(X).add_prefix("x").assign(y=y), "rows.zarr", target="y")
    >>> data.select(["x0", "x1"]).train.X.shape
    (400, 2)
    """

    filesystem: Any
    root: str
    manifest: Manifest
    columns: tuple[int, ...] | None = None

    @cached_property
    def schema(self) -> Schema:
        schema = self.manifest.schema
        return replace(schema, features=tuple(schema.features[j] for j in self.columns)) if self.columns else schema

    @property
    def train(self) -> "Split":
        return Split(self, ("train",))

    @property
    def test(self) -> "Split":
        return Split(self, ("test",))

    @property
    def all(self) -> "Split":
        return Split(self, SPLITS)

    @document("Dataset: A view of the same store.", columns="sequence of str: The names of the features.")
    def select(self, columns: Sequence[str]) -> "Dataset":
        """Keep only some features."""
        names, positions = self.manifest.schema.names, []
        for requested in (name for item in columns for name in ([item] if item in names else item.split(","))):
            if (name := find_name(requested, names)) is None:
                raise BochnerError(f"The store has no feature {requested!r}. {format_suggestion(requested, names)}")
            positions.append(names.index(name))
        return replace(self, columns=tuple(dict.fromkeys(positions)))

    def verify(self) -> None:
        """Read every file, and raise `DamagedError` naming those that are not as they were written."""
        if problems := find_corrupt_files(self.filesystem, self.root, self.manifest):
            more = [f"... and {len(problems) - 20:,} more."] if len(problems) > 20 else []
            raise DamagedError("\n".join(problems[:20] + more))

    @document("dict: Plain JSON values.")
    def describe(self) -> dict[str, Any]:
        """Summarize the rows, the split and the columns, as `bochner info` prints them."""
        manifest, schema = self.manifest, self.schema
        missing = dict(zip(manifest.schema.names, manifest.statistics.features.missing_count.tolist(), strict=True))
        return {
            "rows": manifest.count_rows(),
            "train_rows": manifest.count_rows("train"),
            "test_rows": manifest.count_rows("test"),
            "features": len(schema.features),
            "sparse": manifest.is_sparse,
            "task": schema.task,
            "targets": list(schema.targets),
            "classes": schema.labels.tolist() if schema.classes else None,
            "split": manifest.split_strategy,
            "weight": schema.weight,
            "group": schema.group,
            "time": manifest.time_column and manifest.time_column.name,
            "ids": list(schema.ids),
            "columns": [
                {"name": c.name, "kind": c.kind, "categories": len(c.categories), "missing": missing[c.name]}
                for c in schema.features
            ],
            "notes": list(manifest.notes),
        }

    def __repr__(self) -> str:
        sizes = f"{len(self.train):,} training and {len(self.test):,} test rows"
        return f"<Dataset {self.root}: {sizes}, {len(self.schema.features)} features>"


def get_split(X: Any, name: str) -> Any:
    """Where a whole store is given, the split that is meant."""
    return getattr(X, name) if isinstance(X, Dataset) else X


def _load_rows(load_block: Callable[[], Block], start: int, row_count: int) -> Block:
    return load_block()[start : start + row_count]


def _select_columns(columns: list[int], block: Block) -> Block:
    return replace(block, X=block.X.take(columns, axis=1) if isinstance(block.X, np.ndarray) else block.X[:, columns])


@dataclass(frozen=True, repr=False)
class Split:
    """Rows of a store, in their shuffled order. Estimators take one in place of `X` and `y`.

    Attributes
    ----------
    X, y, source_row : Dask array
        The encoded features, the targets, and each row's position in the source.
    """

    dataset: Dataset
    names: tuple[str, ...]

    def __len__(self) -> int:
        return self.dataset.manifest.count_rows(*self.names)

    def __repr__(self) -> str:
        return f"<Split {'+'.join(self.names)} of {self.dataset.root}: {len(self):,} rows>"

    @cached_property
    def rows(self) -> BlockCollection:
        dataset, manifest = self.dataset, self.dataset.manifest
        if not len(self):
            raise BochnerError(
                f"{dataset.root} has no {self.names[0]} rows. Ingest with `test_fraction=...` or `test=...`."
            )
        parts = tuple(iter_stored_partitions(dataset.filesystem, dataset.root, manifest, self.names))
        rows = BlockCollection(
            dataset.schema, parts, "store", "copies" if manifest.has_copies else manifest.split_strategy
        )
        summary = manifest.statistics
        if dataset.columns:
            rows = rows.map_blocks(partial(_select_columns, list(dataset.columns)))
            summary = replace(summary, features=summary.features.select(list(dataset.columns)))
        return replace(rows, cached_statistics=summary if self.names == ("train",) else None)

    @cached_property
    def _array_rows(self) -> BlockCollection:
        """The rows in the chunks of `X`, which is dense: a sparse block is divided to bound their size."""
        if not self.dataset.manifest.is_sparse:
            return self.rows
        step = 2 * compute_rows_per_block(len(self.dataset.schema.features))
        partitions = tuple(
            replace(
                part, source=partial(_load_rows, part.source, start, step), row_count=min(step, part.row_count - start)
            )
            for part in self.rows.partitions
            for start in range(0, part.row_count, step)
        )
        return replace(self.rows, partitions=partitions)

    @cached_property
    def _preprocessor(self) -> "Preprocessor":
        from bochner.preprocessing.preprocessor import Preprocessor

        return Preprocessor.from_rows_unscaled(self.dataset.train.rows)

    @property
    def _dtype(self) -> Any:
        dataset = self.dataset
        precise = {index for segment in dataset.manifest.segments for index in segment.precise_columns}
        is_precise = precise.intersection(dataset.columns or precise) or any(c.offset for c in dataset.schema.features)
        return np.float64 if is_precise else np.float32

    @property
    def X(self) -> Any:
        """A lazy Dask array of the features: categories one-hot, missing values imputed, nothing scaled."""
        encode = self._preprocessor.build_encoder(self.dataset.schema, self._dtype).encode_dense
        return self._array_rows.map_to_dask_array(
            lambda block: encode(block.X), (self._preprocessor.column_count,), self._dtype
        )

    @property
    def y(self) -> Any:
        """A lazy Dask array of the labels or target values."""
        schema = self.dataset.schema
        if not schema.task:
            raise BochnerError(f"{self.dataset.root} has no target. Ingest with `target=...`.")
        shape = (len(schema.targets),) if len(schema.targets) > 1 else ()
        return self._array_rows.map_to_dask_array(
            partial(_decode_targets, schema), shape, schema.labels.dtype if schema.classes else float
        )

    @property
    def source_row(self) -> Any:
        """A lazy Dask array of each row's position in the source."""
        return self._array_rows.map_to_dask_array(lambda block: block.row, (), np.int64)

    @document(
        "tuple of two: X and y, in memory.",
        n="int: The most rows.",
        as_frame="bool, default=False: Whether X is a pandas frame of the original columns, instead of encoded like "
        "`.X`.",
    )
    def sample(self, n: int, random_state: int = 0, as_frame: bool = False) -> tuple[Any, Any]:
        """Draw random rows."""
        schema = self.dataset.schema
        block = replace(self.rows, storage_kind="stream").sample(n, random_state)
        y = _decode_targets(schema, block) if schema.task else None
        return _build_frame(schema, block) if as_frame else self._preprocessor.build_encoder(
            schema, self._dtype
        ).encode_dense(block.X), y


def _decode_targets(schema: Schema, block: Block) -> Array:
    assert block.y is not None
    return schema.labels[block.y] if schema.classes else block.y if len(schema.targets) > 1 else block.y[:, 0]


def _build_frame(schema: Schema, block: Block) -> Any:
    import pandas as pd

    columns = {}
    for column, cells in zip(schema.features, to_dense(block.X).T.astype(np.float64), strict=True):
        if column.kind == "category":
            columns[column.name] = pd.Categorical.from_codes(
                np.nan_to_num(cells, nan=-1).astype(int), column.categories
            )
        else:
            values = cells + column.offset
            columns[column.name] = pd.to_datetime(values, unit="s") if column.kind == "date" else values
    return pd.DataFrame(columns)
