"""Turns the arguments of `fit` into the encoded rows that the solvers take."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bochner.data.blocks import Block
from bochner.data.collection import BlockCollection
from bochner.data.config import ClassifierConfig, ClassWeight, ModelConfig
from bochner.data.copies import group_copies
from bochner.data.schema import Schema, find_class_codes
from bochner.engine.memory import ProblemSize
from bochner.errors import BochnerError, format_names
from bochner.inputs.conversion import InputSpec, to_rows
from bochner.inputs.memory import match_targets
from bochner.parsing.parser import encode_classes
from bochner.preprocessing.preprocessor import Preprocessor, estimate_encoded_width
from bochner.preprocessing.table import AnyPreprocessor
from bochner.preprocessing.target_scale import TargetScale
from bochner.preprocessing.training_data import TrainingData, get_sample_weight, get_targets
from bochner.readers.frames import is_frame, is_polars_lazy
from bochner.store.dataset import Dataset, Split, get_split
from bochner.types import Array, ArrayLike, Features


def to_training_data(
    spec: InputSpec,
    config: ModelConfig,
    X: Features,
    y: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    classes: ArrayLike | None = None,
) -> tuple[TrainingData, InputSpec]:
    """The training data, and `spec` completed from these rows if it has no preprocessor yet."""
    rows, labels = to_rows(spec, get_split(X, "train"), y, weight, config.seed, classes)
    if not spec.task and len(rows) < 2 and spec.preprocessor is None:
        raise BochnerError(f"{spec.model_name} cannot learn from 1 sample.")
    output_count = len(rows.schema.classes or rows.schema.targets) if spec.task else 1
    config.check_shape(len(rows), len(rows.schema.features))
    rows, input_count = rows.measure_sparsity(), estimate_encoded_width(rows.schema)
    config.check_memory(ProblemSize(len(rows), input_count, output_count, rows.sparse_row_cell_count))
    if spec.task and not isinstance(X, BlockCollection | Split | Dataset):
        rows = group_copies(rows, config.seed)
    rows = replace(rows, cached_statistics=rows.compute_statistics())
    _check_weights(spec, rows)
    if spec.preprocessor is None:
        spec = _complete_spec(spec, rows, config, labels, y)
    if rows.sparse_row_cell_count and not _preserves_sparsity(spec.preprocessor, rows.schema):
        rows = replace(rows, sparse_row_cell_count=0)
    _check_target_scale(spec.target_scale, config)
    data = _attach_targets(spec, rows, config.class_weight if isinstance(config, ClassifierConfig) else None)
    config.check_memory(data.size)
    return data, spec


def attach_validation_rows(
    data: TrainingData, spec: InputSpec, X: Features, y: ArrayLike | None, weight: ArrayLike | None
) -> TrainingData:
    """`spec` is that of the training rows `data`."""
    rows = to_validation_rows(spec, data.rows.schema, X, y, weight)
    if spec.task == "classification":
        codes = map_class_codes(rows.schema, data.preprocessor.schema).astype(np.int32)
        remap = partial(_remap_class_codes, codes, data.class_weights)
        return replace(data, validation=replace(data, rows=rows, transforms=(remap,)))
    return replace(data, validation=_attach_targets(spec, rows, None))


def to_validation_rows(
    spec: InputSpec, training_schema: Schema, X: Features, y: ArrayLike | None, weight: ArrayLike | None
) -> BlockCollection:
    if isinstance(X, Dataset):
        raise BochnerError("X_val takes one of a store's splits, such as .all, not the whole store.")
    assert spec.preprocessor is not None
    try:  # only the training rows' own schema lists their rare categories
        rows = to_rows(replace(spec, preprocessor=replace(spec.preprocessor, schema=training_schema)), X, y, weight)[0]
    except BochnerError as error:
        raise BochnerError(f"In the validation rows: {error}") from None
    if (statistics := rows.compute_statistics().target) and not statistics.weight[0] > 0:
        raise BochnerError("Every validation weight is zero.")
    return rows


def _preserves_sparsity(preprocessor: AnyPreprocessor | None, schema: Schema) -> bool:
    return isinstance(preprocessor, Preprocessor) and preprocessor.build_encoder(schema, np.float32).preserves_sparsity


def _check_target_scale(fitted: TargetScale | None, config: ModelConfig) -> None:
    if fitted and (fitted.power, fitted.quantiles) != (config.target_power, config.target_quantiles):
        raise BochnerError("The link and the quantiles of a fitted model cannot change. Fit a new model.")


def _check_weights(spec: InputSpec, rows: BlockCollection) -> None:
    statistics = rows.compute_statistics()
    if not spec.task and statistics.has_negative_weights:
        raise BochnerError(f"{spec.model_name} takes no negative weights. Ingest without `weight=...`.")
    if spec.task and statistics.target and not statistics.target.weight[0] > 0:
        raise BochnerError("Every sample weight is zero, so there is nothing to learn from.")


def _is_flat(y: Any) -> bool:
    if y is None or is_polars_lazy(y):
        return True
    return not is_frame(y) and len(getattr(y, "shape", None) or np.asarray(y).shape) == 1


def _complete_spec(
    spec: InputSpec, rows: BlockCollection, config: ModelConfig, labels: Array | None, y: Any
) -> InputSpec:
    statistics = rows.compute_statistics()
    spec = replace(spec, preprocessor=Preprocessor.from_rows(rows, statistics, scale=config.uses_scaling))
    if spec.task == "classification":
        if len(labels := rows.schema.labels if labels is None else labels) < 2:
            raise BochnerError(f"The target has only one class, {labels[0]!r}. A classifier needs two or more.")
        return replace(spec, labels=labels)
    if spec.task and statistics.target:
        is_flat = len(rows.schema.targets) == 1 and _is_flat(y)
        target_scale = TargetScale.from_statistics(statistics.target, config.target_power, config.target_quantiles)
        return replace(spec, target_scale=target_scale, is_target_flat=is_flat)
    return spec


def _attach_targets(spec: InputSpec, rows: BlockCollection, class_weight: ClassWeight) -> TrainingData:
    assert spec.preprocessor is not None
    schema = spec.preprocessor.schema
    if spec.task == "classification":
        return attach_classes(rows, spec.preprocessor, map_class_codes(rows.schema, schema), class_weight)
    if spec.target_scale is None:
        return TrainingData(rows, spec.preprocessor)
    standardize = partial(spec.target_scale.standardize_targets, match_targets(schema.targets, rows.schema.targets))
    has_negative_weights = rows.compute_statistics().has_negative_weights
    return TrainingData(
        rows,
        spec.preprocessor,
        0,
        len(schema.targets),
        has_negative_weights,
        (standardize,),
        target_scale=spec.target_scale,
    )


def map_class_codes(schema: Schema, model_schema: Schema) -> Array:
    """For each class of `schema`, its index among the model's."""
    is_same = schema.classes == model_schema.classes
    return np.arange(len(schema.classes)) if is_same else encode_classes(schema.classes, model_schema)


def _remap_class_codes(codes: Array, class_weights: Array | None, block: Block) -> Block:
    y = codes[get_targets(block)]
    weight = block.weight if class_weights is None else get_sample_weight(block) * class_weights[y]
    return replace(block, y=y, weight=weight)


def attach_classes(
    rows: BlockCollection, preprocessor: AnyPreprocessor, codes: Array, class_weight: ClassWeight
) -> TrainingData:
    """`codes` maps the classes of `rows` to the model's, or to −1 for rows without a label."""
    statistics, classes, weights = rows.compute_statistics(), preprocessor.schema.classes, None
    assert statistics.target is not None
    if class_weight == "balanced":
        row_totals = statistics.target.category_weights[0]
        totals = np.bincount(codes[: len(row_totals)] + 1, row_totals, len(classes) + 1)[1:]
        weights = np.append(totals.sum() / (np.count_nonzero(totals) * np.where(totals > 0, totals, 1)), 1)
    elif class_weight:
        indices = find_class_codes([str(label) for label in class_weight], classes, exact=False)
        if (indices < 0).any():
            unknown = list(class_weight)[indices.argmin()]
            raise BochnerError(f"class_weight names {unknown!r}; the classes are {format_names(classes)}.")
        weights = np.ones(len(classes) + 1)
        weights[indices] = list(class_weight.values())
    remap = partial(_remap_class_codes, codes.astype(np.int32), weights)
    return TrainingData(
        rows, preprocessor, len(classes), len(classes), statistics.has_negative_weights, (remap,), class_weights=weights
    )
