"""The one preprocessor: it fills and flags missing values, one-hot encodes categories and scales numbers.

It lives in the model, and meets each table by column name and category value, never by codes.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bochner.backends.cpu.csr import SPARSE_COLUMN_THRESHOLD, is_sparse
from bochner.data.blocks import Block, DatasetStatistics
from bochner.data.collection import BlockCollection
from bochner.data.schema import UNKNOWN_CODE, Column, Schema, find_name
from bochner.errors import BochnerError, format_names
from bochner.preprocessing.encoder import Encoder, OverflowPolicy
from bochner.preprocessing.scaling import ColumnScaling
from bochner.preprocessing.tails import TailTransform
from bochner.serialization.stored_classes import without_caches
from bochner.types import Array

MAX_ONE_HOT_CATEGORIES = 256  # of one column get a 0/1 column each; rarer and unseen values share the all-zero bucket
_MIN_CATEGORY_FRACTION = 1e-5
_MIN_UNSCALED_MAGNITUDE = 1e-37


@dataclass(frozen=True)
class Preprocessor:
    """An encoded row holds the value columns, (tails(x) − centre) / scale, and then the missing-value indicators."""

    schema: Schema  # a category column lists only the values with a 0/1 column; "" is a missing value
    fill_values: Array  # this and the next three have one entry per value column
    center: Array
    scale: Array
    is_continuous: Array  # neither a 0/1 column nor constant
    tail_transform: TailTransform | None = None
    indicators: tuple[int, ...] | None = None  # the value column that each indicator describes; None in format 1
    overflow: OverflowPolicy = "ignore"

    __getstate__ = without_caches

    @classmethod
    def from_rows(cls, rows: BlockCollection, summary: DatasetStatistics, *, scale: bool, robust: bool = True) -> Self:
        """A model's preprocessor. `robust=False` reproduces that of format 1, which its checkpoints depend on."""
        first = rows.partitions[0].source
        shift = not isinstance(first, Block) or isinstance(first.X, np.ndarray)  # centring would densify the rows
        sparse = scale and len(rows.schema.features) > SPARSE_COLUMN_THRESHOLD and is_sparse(rows.sample(16, 0).X)
        if not robust:
            return cls.fit(rows.schema, summary, scale=scale, shift=shift, sparse=sparse)
        if not scale:
            _require_representable(summary)
        scaling = ColumnScaling.from_rows(rows, summary, scale=scale)
        scaling = scaling.with_sparse_factors(rows, summary) if sparse else scaling
        fitted = cls.fit(rows.schema, summary, scale=scale, shift=shift, sparse=sparse, scaling=scaling)
        return replace(fitted, overflow="clip" if scale else "raise")

    @classmethod
    def from_rows_unscaled(cls, rows: BlockCollection) -> Self:
        """Encodes `rows` without scaling, into the array that a model of `rows` accepts in their place."""
        summary = rows.compute_statistics()
        scaling = ColumnScaling.from_rows(rows, summary, scale=False)
        return cls.fit(rows.schema, summary, scale=False, shift=False, scaling=scaling)

    @classmethod
    def fit(
        cls,
        schema: Schema,
        summary: DatasetStatistics,
        *,
        scale: bool,
        shift: bool = True,
        sparse: bool = False,
        scaling: ColumnScaling | None = None,
    ) -> Self:
        """Unless `shift` is false, columns are centred when scaled, and otherwise keep the store's offsets.

        In a `sparse` table, a small mean is not worth filling in the column's zeros. Without `scaling`, the result
        is that of format 1: it uses the moments alone, and has no indicators.
        """
        stats, features, has_indicators = summary.features, [], scaling is not None
        scaling = scaling or ColumnScaling.from_moments(schema, summary)
        offsets = np.array([column.offset for column in schema.features])
        mean, deviation, mapped_zero = scaling.mean, scaling.deviation, np.zeros(len(offsets))
        for j, tail_map in scaling.tail_maps.items():
            mapped_zero[j] = tail_map.apply(np.zeros(1))[0]
        constant = deviation <= np.maximum(1e-13 * np.abs(mean), np.finfo(float).tiny)
        centre = np.where(sparse & (np.abs(mean - mapped_zero) < deviation / 2), mapped_zero, mean)
        # Whole numbers keep at least their unit step, so a rare 1 among zeros is not blown up.
        spread = np.where(stats.is_integer, np.maximum(deviation, 1), deviation * scaling.sparse_factors)
        spread = np.where(constant, 1, spread)
        # A table of nothing but rare values keeps some, since the target statistics need a plain encoding to extend.
        is_all_rare = len(stats.category_weights) == len(offsets) and all(
            own.max(initial=0) <= _MIN_CATEGORY_FRACTION * own.sum() for own in stats.category_weights.values()
        )
        for j, column in enumerate(schema.features):
            if column.kind == "category":
                min_fraction = 0 if is_all_rare else _MIN_CATEGORY_FRACTION
                column = _drop_rare_categories(column, stats.category_weights[j], stats.missing_count[j], min_fraction)
            features.append(replace(column, offset=0.0) if column.offset else column)
        widths = [_count_encoded_columns(column) for column in features]
        is_number = np.repeat([column.kind != "category" for column in features], widths)
        if not len(is_number):
            raise BochnerError("No feature is left to learn from: every category column is empty.")

        def expand_to_columns(numbers: Any, otherwise: Any) -> Array:
            return np.where(is_number, np.repeat(np.broadcast_to(numbers, mean.shape), widths), otherwise)

        starts = np.cumsum([0, *widths])
        maps = {starts[j]: tail_map for j, tail_map in scaling.tail_maps.items()}
        indicators = np.flatnonzero(expand_to_columns((stats.missing_count > 0) & (stats.weight > 0), False))
        return cls(
            replace(schema, features=tuple(features)),
            fill_values=expand_to_columns(scaling.fill_values, 0.0),
            center=expand_to_columns((centre if scale else offsets) if shift else mapped_zero, 0.0),
            scale=expand_to_columns(spread if scale else 1.0, 1.0),
            is_continuous=expand_to_columns(~constant & ~(stats.is_integer & (deviation <= 0.5 + 1e-9)), False),
            tail_transform=TailTransform.from_maps(maps) if maps else None,
            indicators=tuple(indicators.tolist()) if has_indicators else None,
        )

    @property
    def value_column_count(self) -> int:
        """The number of encoded columns before the indicators."""
        return len(self.center)

    @property
    def column_count(self) -> int:
        return self.value_column_count + len(self.indicators or ())

    def supports_column_count(self, width: int) -> bool:
        """Whether a plain array may have `width` columns. One without indicators has no missing values.

        A format 1 model of a table ignores the indicators in a store's `.X`.
        """
        if self.indicators is None and self.schema.source_columns:
            return 0 <= width - self.value_column_count <= len(self.schema.features) - len(self.schema.category_sizes)
        return width in (self.column_count, self.value_column_count)

    def inverse_transform(self, X: Array) -> Array:
        """The value columns of encoded rows, with the scaling undone."""
        values = X[:, : self.value_column_count] * self.scale + self.center
        return self.tail_transform.invert(values) if self.tail_transform else values

    @property
    def column_starts(self) -> Array:
        """The first value column of each feature, and then the number of value columns."""
        return np.cumsum([0, *map(_count_encoded_columns, self.schema.features)])

    def without_one_hot(self, features: tuple[int, ...]) -> Self:
        """The same encoding, except that these category features get no columns."""
        columns = tuple(replace(c, categories=()) if j in features else c for j, c in enumerate(self.schema.features))
        is_kept = np.repeat([j not in features for j in range(len(columns))], np.diff(self.column_starts))
        new_indices, tails = np.cumsum(is_kept) - 1, self.tail_transform
        return replace(
            self,
            schema=replace(self.schema, features=columns),
            **{name: getattr(self, name)[is_kept] for name in ("fill_values", "center", "scale", "is_continuous")},
            tail_transform=tails and replace(tails, columns=new_indices[tails.columns]),
            indicators=tuple(new_indices[list(self.indicators or ())].tolist()),
        )

    def as_identity(self) -> "Preprocessor":
        """For rows that are encoded already."""
        return replace(
            self, center=np.zeros(self.value_column_count), scale=np.ones(self.value_column_count), tail_transform=None
        )

    def broadcast_to_columns(self, values: Array, name: str) -> Array:
        """`values` has an entry for each encoded column, value column or feature. Indicators inherit theirs."""
        if len(values) == self.column_count:
            return values
        if len(values) != self.value_column_count:
            if len(values) != (feature_count := len(self.schema.features)):
                raise BochnerError(f"{name} has {len(values)} entries, but there are {feature_count} features.")
            values = np.repeat(values, [_count_encoded_columns(column) for column in self.schema.features])
        return np.append(values, values[list(self.indicators or ())])

    def build_encoder(self, schema: Schema, dtype: Any) -> Encoder:
        """The function that encodes blocks of `schema`. A plain array must hold encoded columns already."""
        if not schema.source_columns:
            return self.array_encoders[np.dtype(dtype)]
        last_schema, columns = self._last_match[0]
        if last_schema is not schema:
            self._last_match[0] = schema, (columns := self._match_columns(schema))
        return self._assemble_encoder(dtype, *columns)

    @cached_property
    def _last_match(self) -> list[tuple[Schema | None, Any]]:
        """A fit builds many encoders for one schema, and matching a million columns takes seconds."""
        return [(None, None)]

    def _match_columns(self, schema: Schema) -> tuple[Array, Array, Array, list[tuple[int, Array]]]:
        numbers: list[tuple[int, int, float]] = []
        levels, start = [], 0
        for column, j in zip(self.schema.features, self.match_feature_indices(schema), strict=True):
            source_column = schema.features[j]
            if (source_column.kind == "category") != (column.kind == "category"):
                flag = "`categorical=...`" if column.kind == "category" else "`numeric=...`"
                raise BochnerError(f"The model takes {column.name!r} as a {column.kind}. Ingest it with {flag}.")
            if column.kind == "category" and not column.categories:
                continue
            if column.kind == "category":  # the two last entries serve missing values and unknown codes
                codes = self.schema.encode_categories(column, [*source_column.categories, ""])
                levels.append((j, np.append(np.where(codes == UNKNOWN_CODE, -1, codes + start), -1)))
            else:
                numbers.append((j, start, source_column.offset))
            start += _count_encoded_columns(column)
        sources, targets, offsets = np.array(numbers).reshape(-1, 3).T
        return sources.astype(np.intp), targets.astype(np.intp), offsets, levels

    @cached_property
    def array_encoders(self) -> dict[np.dtype[Any], Encoder]:
        columns, offsets = np.arange(self.value_column_count), np.zeros(self.value_column_count)
        return {
            np.dtype(dtype): replace(self._assemble_encoder(dtype, columns, columns, offsets, []), is_plain=True)
            for dtype in (np.float32, np.float64)
        }

    def _assemble_encoder(
        self, dtype: Any, sources: Array, targets: Array, offsets: Array, levels: list[tuple[int, Array]]
    ) -> Encoder:
        """`targets` are in increasing order."""
        fill, origins, compressor = self.fill_values, offsets, None
        if self.tail_transform:
            slots, origins = np.searchsorted(targets, self.tail_transform.columns), offsets.copy()
            compressor = self.tail_transform.create_compressor(sources[slots], offsets[slots])
            fill, origins[slots] = self.tail_transform.apply(fill[None])[0], compressor.origins
        centre, factor = self.center[targets], 1 / self.scale[targets]
        return Encoder(
            self.column_count,
            np.dtype(dtype),
            sources,
            targets,
            centre - origins,
            factor,
            (fill[targets] - centre) * factor,
            levels,
            compressor,
            indicator_sources=sources[np.searchsorted(targets, self.indicators or ())],
            overflow=self.overflow,
        )

    def match_feature_indices(self, schema: Schema) -> list[int]:
        model_names, positions = self.schema.names, {name: j for j, name in enumerate(schema.names)}
        if not (self.schema.has_names and schema.has_names) and len(model_names) == len(positions):
            return list(range(len(model_names)))
        found = {name: name if name in positions else find_name(name, positions) for name in model_names}
        if absent := [name for name, match in found.items() if match is None]:
            raise BochnerError(f"The data lack the model's columns {format_names(absent)}.")
        if not (self.schema.has_names or schema.source_columns == self.schema.source_columns):
            raise BochnerError(f"The data have {len(positions)} features, but the model takes {len(model_names)}.")
        return [positions[match] for match in found.values() if match is not None]


def estimate_encoded_width(schema: Schema) -> int:
    """The number of value columns, before the rows have shown which categories are rare."""
    return len(schema.features) + sum(min(size, MAX_ONE_HOT_CATEGORIES) - 1 for size in schema.category_sizes.values())


def _count_encoded_columns(column: Column) -> int:
    return len(column.categories) if column.kind == "category" else 1


def _drop_rare_categories(column: Column, weights: Array, missing: int, min_fraction: float) -> Column:
    weights = np.pad(weights, (0, len(column.categories) - len(weights)))
    common = np.argsort(-weights, kind="stable")[:MAX_ONE_HOT_CATEGORIES]
    common = np.sort(common[weights[common] > min_fraction * weights.sum()])
    return replace(column, categories=(*(column.categories[code] for code in common), *[""] * bool(missing)))


def _require_representable(summary: DatasetStatistics) -> None:
    stats = summary.features
    if not stats.is_integer.all() and np.hypot(stats.mean, stats.std).max() < _MIN_UNSCALED_MAGNITUDE:
        raise BochnerError(
            f"Every feature is smaller than {_MIN_UNSCALED_MAGNITUDE:g} in magnitude, so distances underflow. "
            "Set scale=True, or multiply the features by a constant."
        )
