"""The richer encoding that default models give a table: target statistics, calendar parts, and embedding inputs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bochner.data.blocks import Block
from bochner.data.folds import get_fold_keys
from bochner.data.schema import UNKNOWN_CODE, Schema
from bochner.preprocessing.calendar import compute_calendar_parts
from bochner.preprocessing.encoder import Encoder
from bochner.preprocessing.knots import locate_in_knots
from bochner.preprocessing.preprocessor import Preprocessor
from bochner.preprocessing.target_statistics import FoldRule, TargetStatistics
from bochner.serialization.stored_classes import without_caches
from bochner.types import Array, Matrix, to_dense


@dataclass(frozen=True)
class TablePreprocessor:
    """An encoded row holds the dense columns, then each numeric column's position among its knots, then category codes.

    The dense columns are those of `plain` without the one-hot columns of `wide_features`, then the calendar parts,
    then the target statistics.
    """

    schema: Schema  # lists every training value of the wide features
    plain: Preprocessor  # also defines the columns of a plain array
    wide_features: tuple[int, ...]
    calendar_parts: tuple[tuple[int, tuple[int, ...]], ...]  # a date feature, and the indices of its parts that vary
    statistics: TargetStatistics | None = None  # of the codes of all category features, and then of `bin_edges`
    bin_edges: tuple[tuple[int, Array], ...] = ()  # a dense column, and the edges between its codes
    knot_columns: Array | None = None  # dense columns
    knots: Array | None = None
    has_category_codes: bool = False  # of the wide features

    __getstate__ = without_caches

    def without_statistics(self) -> "TablePreprocessor":
        """A network that does not read the statistics takes either encoding, since they follow its dense columns."""
        return replace(self, statistics=None, bin_edges=())

    @cached_property
    def narrow(self) -> Preprocessor:
        return self.plain.without_one_hot(self.wide_features)

    @cached_property
    def dense_column_count(self) -> int:
        calendar_count = sum(len(parts) for _, parts in self.calendar_parts)
        return self.narrow.column_count + calendar_count + (self.statistics.column_count if self.statistics else 0)

    @property
    def knot_counts(self) -> tuple[int, ...]:
        return () if self.knots is None else tuple(np.isfinite(self.knots).sum(axis=1).tolist())

    @property
    def code_counts(self) -> tuple[int, ...]:
        """Code 0 is for unknown values."""
        return tuple(self.schema.category_sizes[j] + 1 for j in self.wide_features if self.has_category_codes)

    @cached_property
    def wide_code_columns(self) -> list[int]:
        return [k for k, j in enumerate(self.schema.category_sizes) if j in self.wide_features]

    @cached_property
    def column_count(self) -> int:
        return self.dense_column_count + len(self.knot_counts) + len(self.code_counts)

    @property
    def is_continuous(self) -> Array:
        return self.narrow.is_continuous

    @property
    def value_column_count(self) -> int:
        return self.plain.value_column_count

    def supports_column_count(self, width: int) -> bool:
        return self.plain.supports_column_count(width)

    def broadcast_to_columns(self, values: Array, name: str) -> Array:
        return values if len(values) == self.column_count else self.plain.broadcast_to_columns(values, name)

    def build_encoder(self, schema: Schema, dtype: Any) -> "TableEncoder":
        """The function that encodes blocks of `schema`. A plain array must hold the columns of a split's `.X`."""
        if schema is self.schema or not schema.source_columns:
            return self._own_encoders[np.dtype(dtype), not schema.source_columns]
        return self._assemble_encoder(schema, dtype)

    @cached_property
    def _own_encoders(self) -> dict[tuple[np.dtype[Any], bool], "TableEncoder"]:
        encoders = {np.dtype(dtype): self._assemble_encoder(self.schema, dtype) for dtype in (np.float32, np.float64)}
        is_table = bool(self.schema.source_columns)
        return {
            (dtype, is_array): replace(encoder, decodes_arrays=is_array and is_table)
            for dtype, encoder in encoders.items()
            for is_array in (False, True)
        }

    def _assemble_encoder(self, schema: Schema, dtype: Any) -> "TableEncoder":
        dense = self.narrow.build_encoder(schema, dtype)
        sources = self.plain.match_feature_indices(schema) if schema.source_columns else []
        code_maps = []
        for j in self.schema.category_sizes:
            column, words = self.schema.features[j], schema.features[sources[j]].categories
            known = (
                np.arange(len(words)) if words == column.categories else self.schema.encode_categories(column, words)
            )
            missing = len(column.categories) - 1 if column.categories[-1:] == ("",) else UNKNOWN_CODE
            code_maps.append((sources[j], np.append(known, [missing, UNKNOWN_CODE]) + 1))
        dates = [(sources[j], schema.features[sources[j]].offset, list(parts)) for j, parts in self.calendar_parts]
        return TableEncoder(self, dense, code_maps, dates)

    @cached_property
    def _one_hot_codes(self) -> dict[int, Array]:
        """For each category feature, the code in `schema` of each of its one-hot columns in `plain`."""
        pairs = ((j, self.schema.features[j], self.plain.schema.features[j]) for j in self.schema.category_sizes)
        return {j: self.schema.encode_categories(own, plain.categories) for j, own, plain in pairs}

    def decode_array(self, X: Array) -> Array:
        """Rows of `schema`, from a plain array. Values that have no one-hot column in it are unknown."""
        X, starts = X.astype(np.float64), self.plain.column_starts
        for column, indicator in zip(self.plain.indicators or (), X[:, starts[-1] :].T, strict=False):
            X[indicator == 1, column] = np.nan
        raw = X[:, np.minimum(starts[:-1], X.shape[1] - 1)]
        for j, codes in self._one_hot_codes.items():
            one_hot = np.column_stack([X[:, starts[j] : starts[j + 1]], np.full(len(X), 0.5)])
            raw[:, j] = np.append(codes, UNKNOWN_CODE)[one_hot.argmax(axis=1)]
        return raw


@dataclass(frozen=True)
class TableEncoder:
    table: TablePreprocessor
    dense: Encoder
    code_maps: list[tuple[int, Array]]  # a source column, and the model's code for each of its codes, NaN and unknown
    dates: list[tuple[int, float, list[int]]]  # a source column, its offset and its parts
    decodes_arrays: bool = False
    lists_all_codes: bool = False  # even before the table has statistics

    @property
    def column_count(self) -> int:
        return self.table.column_count

    def encode_leading_columns(self, X: Array) -> tuple[Array, Array]:
        """The dense columns that precede the statistics, and the codes that those are looked up by."""
        dates = [compute_calendar_parts(X[:, j].astype(np.float64) + offset)[:, kept] for j, offset, kept in self.dates]
        dense = self.dense.encode_dense(X)
        dense = np.concatenate([dense, *dates], axis=1, dtype=dense.dtype) if dates else dense
        code_maps = (
            self.code_maps if self.table.statistics or self.table.has_category_codes or self.lists_all_codes else []
        )
        codes = np.empty((len(code_maps) + len(self.table.bin_edges), len(X)), np.int64)
        for own, (j, code_map) in zip(codes, code_maps, strict=False):
            code_map.take(np.where(np.isnan(X[:, j]), -2, X[:, j]).astype(np.intp), out=own)
        for own, (j, edges) in zip(codes[len(code_maps) :], self.table.bin_edges, strict=True):
            own[:] = np.searchsorted(edges, dense[:, j])
        return dense, codes.T

    def __call__(self, X: Matrix, folds: Array | None = None) -> Array:
        table, X = self.table, self.table.decode_array(to_dense(X)) if self.decodes_arrays else to_dense(X)
        dense, codes = self.encode_leading_columns(X)
        out = np.empty((len(X), table.column_count), dense.dtype)
        out[:, : dense.shape[1]] = dense
        if table.statistics:
            out[:, dense.shape[1] : table.dense_column_count] = table.statistics(codes, folds)
        if table.knots is not None:
            locate_in_knots(out, table.knot_columns, table.knots, table.dense_column_count)
        if table.code_counts:
            out[:, -len(table.wide_features) :] = codes[:, table.wide_code_columns]
        return out

    encode_dense = __call__

    def encode_training_block(self, rule: FoldRule, block: Block) -> Block:
        return replace(block, X=self(block.X, rule.assign_folds(get_fold_keys(block))), ids=None)


AnyPreprocessor = Preprocessor | TablePreprocessor
