"""Evaluating and predicting, on a store or straight from files."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa

from bochner.commands.row_outputs import RowOutput, write_row_output
from bochner.commands.sources import Model, describe_unusable_columns, map_file_batches, open_store_split
from bochner.commands.training import set_device
from bochner.commands.writers import check_output, get_output_format
from bochner.data.config import find_positive_index
from bochner.data.options import DecisionOptions, EvaluateOptions, PredictOptions
from bochner.engine.devices import check_device, use_device_workers
from bochner.errors import BochnerError
from bochner.models.classifier import Classifier
from bochner.models.unsupervised import UnsupervisedEstimator
from bochner.types import Array, Matrix


def _is_forecaster(model: Any) -> bool:
    """Importing the class would import pandas, which adds a tenth to a short command."""
    return hasattr(model, "forecast")


def _apply_decision_options(model: Any, options: DecisionOptions) -> Any:
    """A copy of `model` with these options. Another positive class alone changes no prediction."""
    if options.pos_label is None and options.threshold is None:
        return model
    if not isinstance(model, Classifier):
        raise BochnerError("This model has no classes. Leave out --pos-label and --threshold.")
    model, rule = copy.copy(model), model.decision_rule
    model.pos_label, threshold = model.pos_label if options.pos_label is None else options.pos_label, rule.threshold
    if (
        threshold is not None
        and find_positive_index(model.pos_label, model.preprocessor_.schema.classes) != rule.positive_index
    ):
        threshold = 1 - threshold
    model.threshold = threshold if options.threshold is None else options.threshold
    model.check_decision_parameters()
    return model


@contextmanager
def _use_device(model: Any, device: str | None) -> Iterator[Any]:
    """Yield a copy of `model` that scores on `device`."""
    if device not in (None, "cpu"):
        model = set_device(copy.copy(model), device)
    check_device(device := getattr(model, "device", "cpu"))
    with use_device_workers(device):
        yield model


def evaluate(model: Model, sources: list[str], options: EvaluateOptions) -> dict[str, Any]:
    with _use_device(model, options.device) as model:
        return _compute_metrics(model, sources, options)


def _compute_metrics(model: Model, sources: list[str], options: EvaluateOptions) -> dict[str, Any]:
    model = _apply_decision_options(model, options)
    if _is_forecaster(model):
        if (rows := open_store_split(sources, options)) is None or options.split == "train":
            raise BochnerError("A forecaster is evaluated on a store's test rows, or all. Ingest with --split order.")
        return model.evaluate(rows.dataset if options.split == "test" else rows)
    extra = [] if options.signal_efficiency is None else [options.signal_efficiency]
    if extra and isinstance(model, UnsupervisedEstimator):
        raise BochnerError("This model has no classes. Leave out --signal-efficiency.")
    if (rows := open_store_split(sources, options)) is not None:
        total, notes = (
            model.accumulate_metrics(model.get_evaluation_rows(rows)),
            describe_unusable_columns(rows, model),
        )
    else:
        accumulate, notes = model.build_block_accumulator(schema := model.source_schema), []
        accumulators: Iterator[Any] = map_file_batches(
            sources, schema, options, lambda block, _: accumulate(block), notes, targets=bool(schema.task)
        )
        total = reduce(lambda a, b: a.merge(b), accumulators)
    return dict(total.compute_metrics(*extra)) | ({"notes": notes} if notes else {})


@dataclass(frozen=True)
class _PredictionColumns:
    """The output columns for encoded rows. A classifier's `prediction` is still a position in its classes."""

    model: Any
    options: PredictOptions

    def __post_init__(self) -> None:
        if self.options.probabilities and not hasattr(self.model, "predict_proba"):
            raise BochnerError("This model gives no probabilities. Leave out --probabilities.")
        if self.options.interval is not None and not hasattr(self.model, "predict_interval"):
            raise BochnerError("Only a regressor gives intervals. Leave out --interval.")

    def __call__(self, X: Matrix) -> dict[str, Array]:
        model, schema = self.model, self.model.preprocessor_.schema
        if isinstance(model, UnsupervisedEstimator):
            return model.compute_output_columns(X)
        if isinstance(model, Classifier):
            codes, probabilities = model.predict_codes_and_probabilities(X, self.options.probabilities)
            by_class = zip(schema.classes, () if probabilities is None else probabilities.T, strict=False)
            return {"prediction": codes.astype(np.int32)} | {f"probability_{label}": p for label, p in by_class}
        scores = model.compute_standard_scores(X)
        if self.options.interval is None:
            values = {"prediction": model.target_scale_.to_predictions(scores)}
        else:
            ends = model.compute_intervals(self.options.interval, X, scores)
            values = dict(zip(("prediction", "lower", "upper"), ends, strict=True))
        if levels := model.target_scale_.quantiles:
            quantiles = model.target_scale_.to_quantiles(scores)
            values |= {f"quantile_{level:g}": quantiles[:, [k]] for k, level in enumerate(levels)}
        endings = [f"_{target}" if len(schema.targets) > 1 else "" for target in schema.targets]
        return {name + ending: array[:, j] for j, ending in enumerate(endings) for name, array in values.items()}


def predict(model: Model, sources: list[str], out: str, options: PredictOptions) -> dict[str, Any]:
    """Write one row for each input row, in the source's order."""
    with _use_device(model, options.device) as model:
        return _write_predictions(model, sources, out, options)


def _write_predictions(model: Model, sources: list[str], out: str, options: PredictOptions) -> dict[str, Any]:
    if _is_forecaster(model):
        raise BochnerError("This model continues series. Use `bochner forecast`.")
    check_output(out, options.overwrite)
    model, as_spelt = _apply_decision_options(model, options), get_output_format(out) == "csv"
    bind = partial(model.bind_schema, function=_PredictionColumns(model, options))
    spec = RowOutput(bind, model._flops_per_row)
    if isinstance(model, Classifier):
        labels = pa.array(model.preprocessor_.schema.classes if as_spelt else model.classes_.tolist())
        spec = replace(spec, finish_table=partial(_decode_labels, labels=labels, compact=as_spelt))
    result = write_row_output(model, sources, out, options, spec)
    return {"rows": result.row_count, "out": out} | ({"notes": result.notes} if result.notes else {})


def _decode_labels(table: pa.Table, labels: pa.Array, compact: bool) -> pa.Table:
    codes = table["prediction"].combine_chunks()
    column = pa.DictionaryArray.from_arrays(codes, labels) if compact else labels.take(codes)
    return table.set_column(table.column_names.index("prediction"), "prediction", column)
