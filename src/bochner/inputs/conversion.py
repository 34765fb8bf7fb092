"""Converts any supported X, y and weights to a matrix or a block collection."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from bochner.data.collection import BlockCollection
from bochner.data.options import Task
from bochner.data.schema import Schema
from bochner.errors import BochnerError
from bochner.inputs.declared_categories import check_stored_categories, to_raw_frame
from bochner.inputs.memory import (
    TargetEncoder,
    build_in_memory_rows,
    find_classes,
    get_frame_values,
    infer_frame_schema,
    normalize_inputs,
    parse_frame,
    require_finite,
    to_weights,
    warn_of_unusable_columns,
)
from bochner.preprocessing.table import AnyPreprocessor
from bochner.preprocessing.target_scale import TargetScale
from bochner.readers.frames import is_frame
from bochner.store.dataset import Split
from bochner.types import Array, ArrayLike, Features, Matrix, is_lazy

NATIVE_MATRIX_TYPES = (np.ndarray, sparse.csr_array)
_ENCODED_ARRAY_SCHEMA = Schema(())


@dataclass(frozen=True)
class InputSpec:
    """What a model expects of its inputs. The optional fields come from the first rows that it is fitted to."""

    model_name: str
    task: Task | None
    preprocessor: AnyPreprocessor | None = None
    labels: Array | None = None
    target_scale: TargetScale | None = None
    is_target_flat: bool = False
    categorical_features: Any = None


def _validate_array(X: Any, model_name: str) -> Matrix:
    if not (type(X) in NATIVE_MATRIX_TYPES and X.ndim == 2 and X.size and X.dtype in (np.float32, np.float64)):
        kinds = [np.float64, np.float32]
        try:
            X = check_array(X, "csr", dtype=kinds, ensure_all_finite=False, estimator=model_name, input_name="X")
        except (TypeError, ValueError) as error:
            if isinstance(error, TypeError) and getattr(X, "dtype", None) == "O":  # scikit-learn's contract
                raise
            raise BochnerError(str(error)) from None
        X = sparse.csr_array(X) if sparse.issparse(X) else X
    return require_finite(X, "X")


def _get_array_schema(width: int, preprocessor: AnyPreprocessor | None, model_name: str) -> Schema:
    """A fitted model takes an array as its encoded columns."""
    if preprocessor is None:
        return Schema.from_column_count(width)
    if not preprocessor.supports_column_count(width):
        expected = preprocessor.value_column_count
        encoded = " (encoded, as in a store's .X)" if preprocessor.schema.category_sizes else ""
        raise BochnerError(
            f"X has {width} features, but {model_name} is expecting {expected} features as input{encoded}."
        )
    return _ENCODED_ARRAY_SCHEMA


def _prepare_frame(X: Any, schema: Schema, is_fitted: bool) -> Any:
    if not is_lazy(X):
        X, usability = parse_frame(X, schema)
        if is_fitted:
            warn_of_unusable_columns(usability)
    elif is_fitted:
        from bochner.inputs.lazy import check_frame_columns

        check_frame_columns(X, schema)
    return X


def prepare_features(
    X: Any, preprocessor: AnyPreprocessor | None, model_name: str, categorical_features: Any = None
) -> tuple[Any, Schema]:
    """X as a matrix unless it is lazy, and the schema of its columns. X comes from `normalize_inputs`."""
    if categorical_features is not None and len(categorical_features) and not is_frame(X):
        X = to_raw_frame(X, preprocessor.schema if preprocessor else None)
    if type(X) in NATIVE_MATRIX_TYPES:
        X = _validate_array(X, model_name)
    elif is_frame(X):
        schema = preprocessor.schema if preprocessor else infer_frame_schema(X, categorical_features)
        if schema.source_columns:
            return _prepare_frame(X, schema, preprocessor is not None), schema
        # A model of plain arrays takes a frame by position.
        X = X if is_lazy(X) else _validate_array(get_frame_values(X), model_name)
    elif not is_lazy(X):
        X = _validate_array(X, model_name)
    elif X.ndim != 2:
        raise BochnerError(f"X must have two dimensions, rows and features; it has {X.ndim}.")
    elif np.isnan(X.shape[1]):
        X = X.copy().compute_chunk_sizes()
    return X, _get_array_schema(X.shape[1], preprocessor, model_name)


def _check_labels(labels: Array) -> None:
    try:
        check_classification_targets(labels)
    except ValueError as error:
        raise BochnerError(f"{error} Class labels must be integers, booleans or strings.") from None


def _prepare_labels(y: Any, fitted_labels: Array | None, classes: ArrayLike | None) -> tuple[Any, Array]:
    """`y`, and the labels of the classes."""
    if not is_lazy(y):
        flat = column_or_1d(y, warn=True)
        if flat.dtype == object:
            find_classes(flat)  # scikit-learn raises a TypeError for a missing label
        _check_labels(require_finite(flat, "y") if flat.dtype.kind == "f" else flat)
        y = y if hasattr(y, "iloc") else flat  # pandas objects bring the target's name
    if fitted_labels is not None:
        if classes is not None and not np.array_equal(np.unique(classes), np.sort(fitted_labels)):
            raise BochnerError(f"classes={classes!r} is not the same as on the first call, {fitted_labels!r}.")
        return y, fitted_labels
    if classes is None and is_lazy(y):
        from bochner.inputs.lazy import find_lazy_classes

        _check_labels(classes := find_lazy_classes(y))
    return y, np.unique(y if classes is None else classes)


def _get_split_rows(split: Split, y: Any, weight: Any, task: Task | None) -> BlockCollection:
    if task and (y is not None or weight is not None):
        raise BochnerError("A store's split brings its own targets and weights. Pass it alone, or pass its .X.")
    if task and (stored_task := split.dataset.schema.task) != task:
        held = f"is for {stored_task}" if stored_task else "has no target"
        raise BochnerError(f"The store {held}. Ingest it with `target=...` and `task={task!r}` for this model.")
    return split.rows


def to_rows(
    spec: InputSpec,
    X: Features,
    y: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    seed: int = 0,
    classes: ArrayLike | None = None,
) -> tuple[BlockCollection, Array | None]:
    """The rows, and the class labels if `y` holds classes. A model without a task ignores `y`."""
    if isinstance(X, BlockCollection):  # tuning passes folds of the rows that it was given
        return X, None
    if isinstance(X, Split):
        check_stored_categories(X.dataset.schema, spec.categorical_features)
        return _get_split_rows(X, y, weight, spec.task), None
    if spec.task and y is None:
        raise BochnerError(f"{spec.model_name} requires y to be passed, but the target y is None.")
    features, targets, weights = normalize_inputs(X, y if spec.task else None, weight)
    labels = None
    if spec.task == "classification":
        targets, labels = _prepare_labels(targets, spec.labels, classes)
    elif spec.task and not (is_lazy(targets) or hasattr(targets, "iloc") or np.asarray(targets).dtype.kind in "mM"):
        targets = check_array(targets, ensure_2d=False, dtype=np.float64, ensure_min_samples=0, input_name="y")
    return _build_rows(spec, features, targets, weights, spec.task and TargetEncoder(spec.task, labels), seed), labels


def _build_rows(
    spec: InputSpec, X: Any, y: Any, weight: Any, encoder: TargetEncoder | None, seed: int
) -> BlockCollection:
    X, schema = prepare_features(X, spec.preprocessor, spec.model_name, spec.categorical_features)
    schema = Schema.from_column_count(X.shape[1]) if schema is _ENCODED_ARRAY_SCHEMA else schema
    schema = encoder.extend_schema(schema, y) if encoder else schema
    if is_lazy(X):
        from bochner.inputs.lazy import build_lazy_rows

        return build_lazy_rows(X, schema, y, weight, encoder, seed)
    if not X.shape[0]:
        raise BochnerError("X has no rows.")
    if is_lazy(y) or is_lazy(weight):
        from bochner.inputs.lazy import compute_in_order

        y, weight = compute_in_order(y, "y"), compute_in_order(weight, "sample_weight")
    y = encoder(y) if encoder else None
    weight = None if weight is None else to_weights(weight, X.shape[0])
    if y is not None and len(y) != X.shape[0]:
        raise BochnerError(f"X and y have inconsistent numbers of samples: {X.shape[0]:,} and {len(y):,}.")
    return build_in_memory_rows(X, schema, y, weight, seed)
