"""The parameters that all models have. Each model's configuration adds its own, and its limits."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, StrictBool, StrictInt

from bochner.data.schema import find_class_codes
from bochner.docstrings import parameter
from bochner.engine.memory import ProblemSize
from bochner.errors import BochnerError, format_names
from bochner.stats.scoring import check_scorer_name
from bochner.stats.thresholds import ThresholdMetric

ClassWeight = dict[Any, NonNegativeFloat] | Literal["balanced"] | None


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The annotations of the fields are their validation, for Python, job files and flags alike."""

    scale: bool = parameter(True, "Whether to standardize the numeric columns, robustly to outliers and heavy tails.")
    random_state: NonNegativeInt | np.random.RandomState | None = parameter(
        0, "The seed. With the data and the parameters it determines the model, on any number of workers."
    )
    verbose: bool = parameter(False, "Whether to show progress bars.")

    @property
    def seed(self) -> int:
        """`random_state`, which `Estimator.validate_config` resolves to an integer."""
        assert isinstance(self.random_state, int)
        return self.random_state

    @property
    def uses_scaling(self) -> bool:
        return self.scale

    @property
    def target_power(self) -> float | None:
        """The power of the Tweedie distribution, if the loss is its deviance."""
        return None

    @property
    def target_quantiles(self) -> tuple[float, ...] | None:
        return None

    def check_shape(self, row_count: int, column_count: int) -> None:
        """Refuse a shape that the model does not support, before any row is read."""

    def check_memory(self, size: ProblemSize) -> None:
        """Refuse a fit that exceeds the memory limit."""


@dataclass(frozen=True, kw_only=True)
class ClassifierConfig(ModelConfig):
    class_weight: ClassWeight = parameter(
        None, "A weight for each class label, or 'balanced' for weights inversely proportional to the class totals."
    )


@dataclass(frozen=True, kw_only=True)
class PredictorConfig(ModelConfig):
    """The parameters that the LS-SVMs and the networks share."""

    categorical_features: list[StrictInt] | list[StrictBool] | list[StrictInt | str] | None = parameter(
        None,
        "The names or indices of columns that are categories whatever their dtype, or a boolean mask. With it, an "
        "array holds raw columns, as a frame does.",
    )
    scoring: str | None = parameter(
        None, "A scikit-learn scorer name, by which `tune` compares candidates and a network selects its best epoch."
    )

    def __post_init__(self) -> None:
        if self.scoring is not None:
            check_scorer_name(self.scoring)


@dataclass(frozen=True, kw_only=True)
class DecisionConfig(ClassifierConfig):
    pos_label: Any = parameter(None, "The positive class of two. By default the second of `classes_`.")
    threshold: Annotated[float, Field(ge=0, le=1)] | ThresholdMetric | None = parameter(
        None,
        "The probability of the positive class from which it is predicted, or a metric that the threshold maximizes "
        "on held-out rows. By default the most probable class is predicted.",
    )


def find_positive_index(pos_label: Any, classes: tuple[str, ...]) -> int:
    if pos_label is None:
        return 1
    if len(classes) != 2:
        raise BochnerError(f"`pos_label={pos_label!r}` takes two classes, but there are {len(classes)}.")
    return find_class_index("pos_label", pos_label, classes)


def find_class_index(parameter_name: str, label: Any, classes: tuple[str, ...]) -> int:
    if (index := int(find_class_codes([str(label)], classes, exact=False)[0])) < 0:
        raise BochnerError(f"`{parameter_name}={label!r}` is not among the classes {format_names(classes)}.")
    return index
