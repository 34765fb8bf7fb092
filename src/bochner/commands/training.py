"""Training a model on a store and saving it."""

import time
from typing import Any

from bochner.commands.steps import TrainStep
from bochner.commands.validation_rows import open_validation_rows
from bochner.data.options import Task
from bochner.errors import BochnerError
from bochner.files import FsPath, check_writable
from bochner.models.registry import get_model_class, load
from bochner.store.dataset import Dataset, open_dataset
from bochner.validation import check_device_name

# A fitted model keeps these, so a warm start cannot apply other values.
_ARCHITECTURE_PARAMETERS = (
    "layers",
    "sigma",
    "column_frequencies",
    "scale",
    "stacking",
    "n_members",
    "embeddings",
    "target_statistics",
)


def set_device(model: Any, device: str | None) -> Any:
    if device is None or (device == "cpu" and "device" not in model.get_params()):
        return model
    if "device" not in model.get_params():
        raise BochnerError(f"Only LS-SVMs and networks take `device={device!r}`, not a {type(model).__name__}.")
    return model.set_params(device=check_device_name(device))


def build_model(step: TrainStep, task: Task | None) -> Any:
    model = set_device(get_model_class(step.model, task).from_parameters(step.params), step.device)
    if step.tune and (step.init_model or getattr(model, "warm_start", False)):
        raise BochnerError(
            "init_model and warm_start=true cannot be combined with tuning, which trains each candidate from scratch."
        )
    if (step.init_model or step.validation) and "warm_start" not in model.get_params():
        raise BochnerError(f"Only LS-SVMs and networks take init_model or validation, not {step.model!r}.")
    return model


def _load_for_warm_start(requested: Any, step: TrainStep, data: Dataset, out: str) -> Any:
    """Return the model to continue, with the parameters of `step` set. The others keep their saved values."""
    path, option = (step.init_model, "init_model") if step.init_model else (out, "warm_start=true")
    if not FsPath.from_location(path).exists():
        raise FileNotFoundError(f"{option} continues the model at {path}, but there is no file there.")
    if type(model := load(path)) is not type(requested):
        raise BochnerError(
            f"{option} cannot continue the {type(model).__name__} at {path} as a {type(requested).__name__}."
        )
    parameters, saved = {name: getattr(requested, name) for name in step.params}, model.validate_config()
    for name in _ARCHITECTURE_PARAMETERS:
        if name in parameters and parameters[name] != getattr(saved, name):
            raise BochnerError(
                f"{option} cannot apply {name}={parameters[name]!r}: {path} has {name}={getattr(saved, name)!r}."
            )
    if step.columns and set(data.schema.names) != set(model.preprocessor_.schema.names):
        raise BochnerError(f"{option} cannot apply columns={step.columns}: {path} was trained on other columns.")
    for name in ("trials_", "tuning_"):  # they describe the earlier fit
        vars(model).pop(name, None)
    return model.set_params(**parameters | {"warm_start": True, "device": requested.device})


def open_training_dataset(store: str, step: TrainStep) -> Dataset:
    data = open_dataset(store)
    return data.select(step.columns) if step.columns else data


def _find_series_time_column(data: Dataset) -> str | None:
    """The column of `ingest --time`, if it makes the store a long table."""
    time = data.describe().get("time")
    return time if time in data.schema.names and len(data.schema.targets) == 1 else None


def train(store: str, step: TrainStep, out: str, *, overwrite: bool, checkpoint: str, resume: bool) -> dict[str, Any]:
    """A search keeps its state at `checkpoint`. So does a network, unless its parameters name another place."""
    check_writable(out, overwrite)
    data = open_training_dataset(store, step)
    model, started = build_model(step, data.schema.task), time.perf_counter()
    if step.model == "forecast" and not step.params.keys() & {"time", "pooled"}:
        model.set_params(time=_find_series_time_column(data))
    rows, notes = open_validation_rows(step.validation, data) if step.validation else (None, [])
    validation = {"X_val": rows} if rows else {}
    if step.init_model or getattr(model, "warm_start", False):
        model = _load_for_warm_start(model, step, data, out)
    is_network = "checkpoint" in model.get_params()
    if step.tune:
        from bochner.tuning.search import tune_with_options

        model = tune_with_options(model, data.train, None, None, step.tune, checkpoint, resume, validation)
    elif is_network:
        model.set_params(**{"checkpoint": checkpoint, "resume": resume} | step.params).fit(data.train, **validation)
    else:
        model.fit(data.train, **validation)
    transient = {"checkpoint": None, "resume": False, "warm_start": False}  # how it was trained is no part of the model
    model.set_params(**{name: value for name, value in transient.items() if name in model.get_params()})
    seconds = time.perf_counter() - started
    model.save(out, overwrite=overwrite)
    return (
        model.describe()
        | {"out": out, "train_rows": len(data.train), "seconds": round(seconds, 2)}
        | ({"notes": notes} if notes else {})
    )
