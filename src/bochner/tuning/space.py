"""Drawing parameters at random from ranges and choices."""

from typing import Any

import numpy as np

from bochner.errors import BochnerError
from bochner.models.networks import HybridClassifier, HybridRegressor
from bochner.models.supervised import SupervisedEstimator
from bochner.tuning.trials import Params

H1_RANGE, H2_RANGE, H3_RANGE, H4_RANGE = (
    {"low": low, "high": high} for low, high in [(100, 500), (30, 400), (100, 200), (100, 300)]
)
_OPTIMIZER_SPACE = {
    "learning_rate": {"low": 1e-3, "high": 0.02, "log": True},
    "weight_decay": {"low": 0.01, "high": 2.0, "log": True},
}
HYBRID_SPACE = {
    "layers": [[[H1_RANGE, H2_RANGE]], [[H1_RANGE, H2_RANGE], [H3_RANGE, H4_RANGE]]],
    "sigma": {"low": 0.15, "high": 2.0, "log": True},
} | _OPTIMIZER_SPACE
MLP_SPACE = {"layers": [[H1_RANGE], [H1_RANGE, H3_RANGE]]} | _OPTIMIZER_SPACE


def get_default_space(model: SupervisedEstimator) -> Params:
    """The paper's widths, with ranges for the rates, for each parameter that was left unset."""
    if "layers" not in (given := model.get_params()):
        raise BochnerError(f"{type(model).__name__} has no usual ranges. Give the parameters to try as a space.")
    space = HYBRID_SPACE if isinstance(model, HybridClassifier | HybridRegressor) else MLP_SPACE
    unsuited = _OPTIMIZER_SPACE if given["optimizer"] == "sgd" else {}
    return {name: values for name, values in space.items() if given[name] is None and name not in unsuited}


def sample_params(space: Params, rng: np.random.Generator) -> Params:
    """A list offers choices. Ranges and SciPy distributions may stand alone, or anywhere inside a choice."""
    chosen = {name: v[rng.integers(len(v))] if isinstance(v, list) and v else v for name, v in sorted(space.items())}
    return {name: _sample_value(value, name, rng) for name, value in chosen.items()}


def _sample_value(value: Any, name: str, rng: np.random.Generator) -> Any:
    if hasattr(value, "rvs"):
        return np.asarray(value.rvs(random_state=rng)).tolist()
    if isinstance(value, list | tuple):
        return [_sample_value(item, name, rng) for item in value]
    if not (isinstance(value, dict) and value.keys() & {"low", "high"}):
        return value
    low, high, log = value.get("low", ""), value.get("high", ""), value.get("log", False)
    numbers = isinstance(low, int | float) and isinstance(high, int | float)
    if value.keys() - {"low", "high", "log"} or not (numbers and low <= high and (low > 0 or not log)):
        raise BochnerError(f"The range of {name} must be like {{low: 1, high: 9}}, and above 0 with log: true.")
    drawn = np.exp(rng.uniform(*np.log([low, high]))) if log else rng.uniform(low, high)
    return round(drawn) if isinstance(low, int) and isinstance(high, int) else float(f"{drawn:.3g}")
