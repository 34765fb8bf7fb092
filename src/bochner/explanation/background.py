"""A few synthetic rows that stand for the training rows in explanations and in checks for drift."""

import numpy as np

from bochner.data.collection import BlockCollection
from bochner.explanation.raw_columns import RawColumns
from bochner.preprocessing.table import AnyPreprocessor
from bochner.types import Array

MAX_EXPLAINED_COLUMNS = 1024
MAX_BACKGROUND_ROWS = 256
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS, _MIN_ROWS_PER_QUANTILE = 4096, 1 << 17, 4


def stratify_columns(rows: Array, ordering: Array) -> Array:
    """Rows shaped like `ordering`. Each column holds evenly spaced quantiles of `rows`, ranked as in `ordering`."""
    ranks = np.argsort(np.argsort(ordering, axis=0, kind="stable"), axis=0)
    indices = ((ranks + 0.5) * (len(rows) / len(ordering))).astype(np.intp)
    return np.take_along_axis(np.sort(rows, axis=0), indices, axis=0)


def summarize_rows(rows: Array, count: int) -> Array:
    """Draws from a Gaussian copula: they have the quantiles and rank correlations of `rows`, but copy none of them."""
    head = rows[: 2 * count]
    ranks = np.argsort(np.argsort(head, axis=0, kind="stable"), axis=0) - (len(head) - 1) / 2
    return stratify_columns(rows, np.random.default_rng(0).standard_normal((count, len(head)), np.float32) @ ranks)


def build_background(rows: BlockCollection, preprocessor: AnyPreprocessor, seed: int) -> Array | None:
    """None for too many columns, and for encoded rows of a model that has categories."""
    column_count = len(preprocessor.schema.features)
    is_encoded = not rows.schema.source_columns and bool(preprocessor.schema.category_sizes)
    if column_count > MAX_EXPLAINED_COLUMNS or is_encoded:
        return None
    sample = rows.sample(min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // column_count), seed)
    if sample.weight is not None and sample.weight.any():
        sample = sample[np.flatnonzero(sample.weight)]
    X = RawColumns(preprocessor).build_encoder(rows.schema)(sample.X)
    return summarize_rows(X, 2 ** int(np.log2(np.clip(len(X) / _MIN_ROWS_PER_QUANTILE, 1, MAX_BACKGROUND_ROWS))))
