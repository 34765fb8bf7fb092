"""What all estimators share: their parameters, the frame around a fit, mapping over inputs, and saving."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import field, fields, make_dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from bochner.backends.dispatch import apply_on_device
from bochner.data.blocks import Block
from bochner.data.collection import BlockCollection
from bochner.data.config import ModelConfig, PredictorConfig
from bochner.data.options import Task
from bochner.data.schema import Schema
from bochner.docstrings import build_class_docstring, document
from bochner.engine.devices import activate_device, check_device, get_driver_device, use_device_workers
from bochner.engine.memory import ProblemSize
from bochner.engine.progress_bars import show_progress_bars
from bochner.engine.resources import use_single_threaded_blas
from bochner.engine.selection import get_active_executor, use_executor
from bochner.errors import BochnerError
from bochner.explanation.background import build_background
from bochner.inputs.conversion import InputSpec, to_rows
from bochner.inputs.mapping import BatchFunction, bind_encoder, map_features
from bochner.inputs.memory import check_stored_columns, match_targets
from bochner.inputs.training import attach_validation_rows, to_training_data
from bochner.preprocessing.table import AnyPreprocessor
from bochner.preprocessing.training_data import TrainingData
from bochner.readers.frames import is_polars_lazy
from bochner.redaction import redact_credentials
from bochner.serialization import archive
from bochner.store.dataset import Dataset, Split, get_split
from bochner.types import Array, ArrayLike, Features, Location, Matrix, Result, is_lazy
from bochner.validation import check_device_name, validate_options

FITTED_ESTIMATOR = "self: The fitted estimator."
VALIDATION_ARGUMENTS = {
    "X_val": "array, frame, Dask collection or Split, default=None: Rows for early stopping, selection and "
    "calibration, in place of held-out training rows.",
    "y_val": "array-like, default=None: Their targets.",
    "sample_weight_val": "array-like, default=None: Their weights.",
}
_DEVICE_SPEED_RATIO = 50  # a device takes slices of this many times the rows
MAX_SCORING_ROWS = 200_000
IGNORED_TARGETS = "None: Ignored."


class Estimator[Config: ModelConfig](BaseEstimator):
    """A subclass gets its parameters from `declare_parameters`, and implements `_fit`.

    Attributes
    ----------
    n_features_in_ : int
        The number of input columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if the input had names.
    preprocessor_ : Preprocessor
        The fitted imputation, scaling and encoding of those columns.
    trials_, tuning_ : list of dict, and dict
        Each trial of the search, and its summary. None unless `tune` returned the model.
    """

    config_class: ClassVar[type[Any]]
    task: ClassVar[Task | None] = None
    trials_: list[dict[str, Any]] | None = None  # `tune` sets these two
    tuning_: dict[str, Any] | None = None
    background_: Array | None = None  # a classifier or regressor sets these two
    validation_metrics_: dict[str, Any] | None = None
    categorical_features: Any = None  # in a model without the parameter
    scoring: str | None = None
    device: str = "cpu"  # also in a loaded model
    verbose: bool
    preprocessor_: AnyPreprocessor
    dtype_: str  # the precision in which rows are scored; setting it marks the model as fitted

    if TYPE_CHECKING:

        def __init__(self, **parameters: Any) -> None: ...

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "dtype_" in vars(self)

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return str(BaseEstimator.__repr__(_copy_for_export(self), N_CHAR_MAX))

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        """An estimator with `parameters` checked at once, and converted to their declared types."""
        return cls(**vars(validate_options(cls.config_class, parameters)))

    def validate_config(self) -> Config:
        """The parameters as a checked, frozen configuration, whose `random_state` is an integer."""
        config: Config = validate_options(self.config_class, self.get_params(deep=False))
        if isinstance(config.random_state, int):
            return config
        return replace(config, random_state=int(check_random_state(config.random_state).randint(2**31)))

    def check_size(self, rows: int, columns: int, outputs: int = 1, sparse_row_cell_count: int = 0) -> None:
        """Refuse a job that cannot fit in the memory where it would run. `outputs` counts its classes or targets."""
        (config := self.validate_config()).check_shape(rows, columns)
        config.check_memory(ProblemSize(rows, columns, outputs, sparse_row_cell_count))

    @contextmanager
    def use_execution_context(self) -> Iterator[None]:
        """Resolve the executor once for all the work in the block."""
        bars = show_progress_bars() if self.verbose else nullcontext()
        with use_executor(get_active_executor()), use_single_threaded_blas(), bars:
            yield

    @contextmanager
    def _begin_fit(self, keeps_state: bool = False) -> Iterator[Config]:
        """If the block raises, the attributes are restored. So it must replace their values, never modify them."""
        config, attributes = self.validate_config(), self.__dict__
        self.__dict__ = {name: value for name, value in attributes.items() if keeps_state or not name.endswith("_")}
        try:
            with self.use_execution_context():
                check_device(self.device)
                with activate_device(get_driver_device(self.device)):
                    yield config
        except BaseException:
            self.__dict__ = attributes
            raise

    def _fit(self, data: TrainingData, config: Config) -> None:
        """Call the solver, and store its result."""
        raise NotImplementedError

    def _fit_incrementally(self, data: TrainingData, config: Config) -> None:
        """Continue from the fitted state, if there is one."""
        raise NotImplementedError

    def _get_partial_fit_obstacle(self) -> str | None:
        """None in a model that implements `_fit_incrementally`."""
        return f"{type(self).__name__} needs all its rows at once, so it has no partial_fit."

    @property
    def _is_warm_start(self) -> bool:
        return False

    def _load_training_data(
        self, config: Config, X: Features, *targets: ArrayLike | None, validation: tuple[Any, ...] = ()
    ) -> TrainingData:
        data, spec = to_training_data(self.input_spec, config, X, *targets)
        if not self.__sklearn_is_fitted__():
            self._store_input_spec(spec, data.rows)
        if all(value is None for value in validation):
            return data
        if not isinstance(config, PredictorConfig) or validation[0] is None:
            raise BochnerError("Only LS-SVMs and networks take validation rows, and y_val needs X_val.")
        return attach_validation_rows(data, spec, *validation)

    def _fit_supervised(self, training: tuple[Any, Any, Any], validation: tuple[Any, Any, Any]) -> None:
        """Each tuple holds X, y and the weights."""
        with self._begin_fit(self._is_warm_start) as config:
            data = self._load_training_data(config, *training, validation=validation)
            self._fit(data, config)
            self._summarize_training_rows(data, config)

    def _update_supervised(self, config: Config, X: Features, *targets: ArrayLike | None) -> None:
        """The first rows also give the background."""
        data = self._load_training_data(config, X, *targets)
        self._fit_incrementally(data, config)
        if self.background_ is None:
            self._summarize_training_rows(data, config)

    def _summarize_training_rows(self, data: TrainingData, config: Config) -> None:
        if (background := build_background(data.rows, self.preprocessor_, config.seed)) is not None:
            self.background_ = background

    def _store_validation_metrics(self, accumulator: Any) -> None:
        metrics = accumulator.compute_metrics().items()
        self.validation_metrics_ = {name: value for name, value in metrics if isinstance(value, int | float)}

    @property
    def input_spec(self) -> InputSpec:
        return InputSpec(
            type(self).__name__,
            self.task,
            self.preprocessor_ if self.__sklearn_is_fitted__() else None,
            categorical_features=self.categorical_features,
        )

    def _store_input_spec(self, spec: InputSpec, rows: BlockCollection) -> None:
        assert spec.preprocessor is not None
        self.preprocessor_, schema, names = spec.preprocessor, rows.schema, rows.schema.names
        if rows.storage_kind in ("memory", "dask") and schema.source_columns:  # all of a frame's columns
            names = list(schema.source_columns[: len(schema.source_columns) - len(schema.targets)])
        self.n_features_in_ = len(names)
        if schema.has_names and not all(map(str.isdecimal, names)):  # scikit-learn records no integer labels
            self.feature_names_in_ = np.array(names, dtype=object)

    @property
    def _flops_per_row(self) -> float:
        """The work of mapping one row."""
        raise NotImplementedError

    def _apply_on_device(self, function: Callable[[Matrix], Array], X: Matrix) -> Array:
        """A single row stays on the CPU, where it is faster. A driver without a GPU infers output shapes from one."""
        return apply_on_device(check_device_name(self.device) if X.shape[0] > 1 else "cpu", function, X)

    @property
    def source_schema(self) -> Schema:
        """What the model expects of a raw file."""
        schema = self.preprocessor_.schema
        columns = schema.source_columns or (*schema.names, *schema.targets)
        return replace(schema, group=None, ids=(), source_columns=columns)

    def get_target_order(self, schema: Schema) -> list[int]:
        """The index in `schema` of each of the model's targets."""
        return match_targets(self.preprocessor_.schema.targets, schema.targets)

    def bind_schema(self, schema: Schema, function: BatchFunction) -> BatchFunction:
        """`function` of encoded features, as a function of the raw features in blocks of `schema`."""
        return bind_encoder(self.preprocessor_, schema, function, self.dtype_)

    def _map(self, X: Features, function: BatchFunction, keep_precision: bool = False) -> Result:
        if not self.__sklearn_is_fitted__():  # scikit-learn's own check takes longer than scoring a row
            check_is_fitted(self)
        dtype = None if keep_precision else self.dtype_
        arguments = X, function, self.preprocessor_, dtype
        if self.device == "cpu":
            return map_features(*arguments, self._flops_per_row, type(self).__name__, self.categorical_features)
        with use_device_workers(self.device):
            flops_per_row = self._flops_per_row / _DEVICE_SPEED_RATIO
            return map_features(*arguments, flops_per_row, type(self).__name__, self.categorical_features)

    def _wrap_output(self, X: Features, values: Result) -> Result:
        """Return the result of `transform(X)` in the container that `set_output` chose. A frame is never lazy."""
        library = vars(self).get("_sklearn_output_config", {}).get("transform") or get_config()["transform_output"]
        if library == "default":
            return values
        wrapper = _OutputWrapper(np.asarray(values), type(self).__name__.lower())
        return wrapper.set_output(transform=library).transform(X)

    def get_evaluation_rows(
        self, X: Features, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> BlockCollection:
        """The rows to score: of a whole store, its test rows."""
        check_is_fitted(self)
        return to_rows(self.input_spec, get_split(X, "test"), y, sample_weight)[0]

    def build_block_accumulator(self, schema: Schema) -> Callable[[Block], Any]:
        """The function that turns a block of `schema` into mergeable sums for the metrics."""
        raise NotImplementedError

    def accumulate_metrics(self, rows: BlockCollection) -> Any:
        """The merged sums of all `rows`."""
        return self.reduce_blocks(rows, self.build_block_accumulator(rows.schema))

    def _accumulate_checked_rows(self, X: Features, y: ArrayLike | None, sample_weight: ArrayLike | None) -> Any:
        if (rows := self.get_evaluation_rows(X, y, sample_weight)).storage_kind == "store":
            check_stored_columns(rows, self.preprocessor_.schema)
        return self.accumulate_metrics(rows)

    def reduce_blocks(self, rows: BlockCollection, step: Callable[[Block], Any]) -> Any:
        """Merge what `step` makes of each block's scores."""
        rows = replace(rows, transformed_column_count=8 * len(self.preprocessor_.schema.classes))  # arrays of scores
        with self.use_execution_context(), use_device_workers(self.device):
            return rows.map_reduce(step, lambda a, b: a.merge(b), flops_per_row=self._flops_per_row, title="Scoring")

    @document("dict: Plain JSON values, including `model`, `features` and `parameters`.")
    def describe(self) -> dict[str, Any]:
        """Summarize the fitted model, as `bochner info` prints it."""
        check_is_fitted(self)
        parameters = {name: to_json_value(value) for name, value in self.get_params(deep=False).items()}
        count = len(self.preprocessor_.schema.features) if self.preprocessor_ else self.n_features_in_
        return {"model": type(self).__name__, "features": count, "parameters": parameters}

    def _describe_targets(self) -> dict[str, Any]:
        tuning = {} if self.trials_ is None else to_json_value({"tuning": self.tuning_, "trials": self.trials_})
        validation = {"validation": self.validation_metrics_} if self.validation_metrics_ else {}
        return {"task": self.task, "targets": list(self.preprocessor_.schema.targets)} | validation | tuning

    @document(location="str or path: A path or an fsspec URL.")
    def save(self, location: Location, overwrite: bool = False) -> None:
        """Write the fitted model to one file, atomically. `bochner.load` reads it back."""
        model = _copy_for_export(self, is_saved=True)
        archive.save(location, "model", model, overwrite=overwrite, summary=model.describe())


def declare_parameters[T: type[Estimator[Any]]](config_class: type[ModelConfig]) -> Callable[[T], T]:
    """Give an estimator the fields of `config_class` as its parameters: in `__init__`, and in its docstring."""

    def decorate(cls: T) -> T:
        declared = [(item.name, item.type, field(default=item.default)) for item in fields(config_class)]
        constructor = vars(make_dataclass(cls.__name__, declared, kw_only=True, repr=False, eq=False))["__init__"]
        cls.__init__ = constructor  # type: ignore[method-assign]
        cls.config_class, cls.__doc__ = config_class, build_class_docstring(cls, config_class)
        return cls

    return decorate


class UnavailableMethodError(BochnerError, AttributeError):
    """As an AttributeError, it makes `hasattr` false, which is how scikit-learn detects a method."""


class ConditionalMethod:
    """A method that exists only while the estimator's method `check_name` returns no reason against it."""

    def __init__(self, check_name: str, method: Callable[..., Any]) -> None:
        self._check_name, self._method = check_name, method

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is not None and (reason := getattr(model, self._check_name)()):
            raise UnavailableMethodError(reason)
        return self._method.__get__(model, owner)


def needs_streaming(*inputs: Any) -> bool:
    return any(isinstance(value, Split | Dataset) or is_lazy(value) or is_polars_lazy(value) for value in inputs)


class _OutputWrapper(TransformerMixin):
    """Has scikit-learn wrap computed values, whose width need not be that of `get_feature_names_out`."""

    def __init__(self, values: Any, prefix: str) -> None:
        self.values, self.prefix = values, prefix

    def transform(self, X: Any) -> Any:
        return self.values

    def get_feature_names_out(self) -> Array:
        return np.array([f"{self.prefix}{j}" for j in range(self.values.shape[1])], dtype=object)


def _copy_for_export(value: Any, is_saved: bool = False) -> Any:
    """Copy a parameter or an estimator without credentials and, if `is_saved`, without what files cannot hold."""
    export = partial(_copy_for_export, is_saved=is_saved)
    if isinstance(value, str):
        return redact_credentials(value)
    if type(value) in (list, tuple):
        return type(value)(map(export, value))
    if type(value) is dict:
        return {key: export(item) for key, item in value.items()}
    if is_saved and isinstance(value, np.random.RandomState):
        return None
    if not isinstance(value, Estimator):
        return value
    model: Any = copy.copy(value)
    names = {*value.get_params(deep=False), "trials_", "tuning_"}
    vars(model).update({k: export(v) for k, v in vars(model).items() if k in names or isinstance(v, Estimator)})
    if is_saved:
        vars(model).pop("_metadata_request", None)  # set_fit_request configures a search, not the model
        vars(model).pop("device", None)
        vars(model).update({"callbacks": None} if "callbacks" in names else {})
    return model


def to_json_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    return value if isinstance(value, int | float | None) else redact_credentials(str(value))
