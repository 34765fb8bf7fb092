"""Rows as the solvers see them: encoded features, class codes or standardised targets, and weights."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bochner.data.blocks import Block, BlockTransform
from bochner.data.collection import BlockCollection
from bochner.data.schema import Schema
from bochner.engine.memory import ProblemSize
from bochner.preprocessing.encoder import Encoder
from bochner.preprocessing.target_scale import TargetScale
from bochner.preprocessing.target_statistics import FoldRule
from bochner.types import Array, Matrix

_MAX_VALIDATION_ROWS, _MAX_VALIDATION_CELLS = 200_000, 1 << 25


def count_validation_rows(column_count: int) -> int:
    """The most of the user's validation rows that are held in memory."""
    return min(_MAX_VALIDATION_ROWS, _MAX_VALIDATION_CELLS // column_count)


def get_sample_weight(block: Block) -> Array:
    return np.ones(len(block)) if block.weight is None else block.weight


def get_targets(block: Block) -> Array:
    assert block.y is not None
    return block.y


def _encode_block(encoder: Encoder, block: Block) -> Block:
    return replace(block, X=encoder(block.X), ids=None)


@dataclass(frozen=True)
class TrainingData:
    rows: BlockCollection
    preprocessor: Any  # a Preprocessor, or a TablePreprocessor
    class_count: int = 0  # none in regression
    output_count: int = 0
    has_negative_weights: bool = False  # whether some weights are negative
    transforms: tuple[BlockTransform, ...] = ()  # applied after the features are encoded
    fold_rule: FoldRule | None = None  # if the preprocessor's target statistics exclude each row's own fold
    prediction_preprocessor: Any = None  # with a `fold_rule`, the one whose statistics are those of all rows
    target_scale: TargetScale | None = None
    class_weights: Array | None = None  # these factors are part of the rows' weights
    validation: "TrainingData | None" = None  # the user's own validation rows

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def input_count(self) -> int:
        return int(self.preprocessor.column_count)

    @property
    def row_cell_count(self) -> int:
        """The width by which the time and memory of an encoded row are estimated."""
        return self.rows.sparse_row_cell_count or self.input_count

    @property
    def size(self) -> ProblemSize:
        output_count = self.class_count or self.output_count or 1
        return ProblemSize(len(self), self.input_count, output_count, self.rows.sparse_row_cell_count)

    def map_blocks(self, edit: BlockTransform) -> "TrainingData":
        return replace(self, transforms=(*self.transforms, edit))

    def with_encoded_block(self, encoded: Block) -> "TrainingData":
        """In place of these, rows in memory that are encoded already."""
        rows = BlockCollection.from_block(replace(encoded, y=None), Schema.from_column_count(self.input_count))
        return TrainingData(rows, self.preprocessor.as_identity())

    def build_transforms(self, dtype: Any) -> tuple[BlockTransform, ...]:
        encoder = self.preprocessor.build_encoder(self.rows.schema, dtype)
        if self.fold_rule:
            return partial(encoder.encode_training_block, self.fold_rule), *self.transforms
        return partial(_encode_block, encoder), *self.transforms

    def encode_rows(self, dtype: Any) -> BlockCollection:
        return replace(
            self.rows.map_blocks(*self.build_transforms(dtype)),
            transformed_column_count=self.row_cell_count + 2 * self.output_count,
        )

    def load_validation_block(self, dtype: Any, seed: int) -> Block:
        """A bounded sample of the user's validation rows, encoded as new rows are."""
        assert self.validation is not None
        validation = replace(self.validation, preprocessor=self.prediction_preprocessor or self.preprocessor)
        block = validation.sample(count_validation_rows(self.row_cell_count), seed)
        return replace(block, X=block.X.astype(dtype, copy=False))

    def sample(self, count: int, seed: int) -> Block:
        """Up to `count` random rows of those that carry weight, in float64."""
        block = self.encode_rows(np.float64).sample(count, seed)
        return block if block.weight is None else block[np.flatnonzero(block.weight)]


@dataclass(frozen=True)
class HeldOutRows:
    """Rows that a model was not trained on."""

    predictions: Block  # its X holds the model's scores
    inputs: Matrix | None = None  # their encoded features


def remove_class_weights(weight: Array, codes: Array, class_weights: Array | None) -> Array:
    """The rows' own weights, on which metrics are computed."""
    return weight if class_weights is None else weight / np.where(class_weights, class_weights, 1)[codes]
