"""Rows with one number for each input column of a model: its value, or the code of its category."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bochner.data.collection import BlockCollection
from bochner.data.schema import UNKNOWN_CODE, Schema
from bochner.errors import BochnerError
from bochner.preprocessing.table import AnyPreprocessor, TablePreprocessor
from bochner.types import Array, Matrix, to_dense


@dataclass(frozen=True)
class RawColumnEncoder:
    sources: Array
    offsets: Array
    code_maps: dict[int, Array]  # for each category column, the model's code of each source code and then of unknown

    @property
    def column_count(self) -> int:
        return len(self.sources)

    def __call__(self, X: Matrix) -> Array:
        out = to_dense(X)[:, self.sources] + self.offsets
        for j, code_map in self.code_maps.items():
            is_present = ~np.isnan(out[:, j])
            out[is_present, j] = code_map[out[is_present, j].astype(np.intp)]
        return out


@dataclass(frozen=True)
class RawColumns:
    """Replaces `preprocessor` where rows are mapped, and leaves them unscaled in the columns of its schema."""

    preprocessor: AnyPreprocessor

    @property
    def schema(self) -> Schema:
        return self.preprocessor.schema

    @property
    def column_count(self) -> int:
        return len(self.schema.features)

    value_column_count = column_count

    def supports_column_count(self, width: int) -> bool:
        if self.schema.category_sizes:
            raise BochnerError("This model has category columns, so it explains a frame or a store, not an array.")
        return width == self.column_count

    def sample_rows(self, rows: BlockCollection, count: int) -> Array:
        return self.build_encoder(rows.schema)(rows.sample(count, 0).X)

    def build_encoder(self, schema: Schema, dtype: Any = None) -> RawColumnEncoder:
        if not schema.source_columns:
            return RawColumnEncoder(np.arange(self.column_count), np.zeros(self.column_count), {})
        plain = self.preprocessor.plain if isinstance(self.preprocessor, TablePreprocessor) else self.preprocessor
        plain.build_encoder(schema, np.float64)  # checks the names and kinds
        sources = plain.match_feature_indices(schema)
        code_maps = {
            j: np.append(
                self.schema.encode_categories(self.schema.features[j], schema.features[sources[j]].categories),
                UNKNOWN_CODE,
            )
            for j in self.schema.category_sizes
            if schema is not self.schema
        }
        return RawColumnEncoder(
            np.array(sources), np.array([schema.features[j].offset for j in sources], float), code_maps
        )
