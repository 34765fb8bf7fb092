"""What the training of a network or an ensemble returns."""

from dataclasses import dataclass

from bochner.nets.ensemble import Ensemble
from bochner.nets.plan import TrainingPlan
from bochner.nets.state import TrainState
from bochner.preprocessing.table import AnyPreprocessor
from bochner.preprocessing.training_data import HeldOutRows


@dataclass(frozen=True)
class NetworkFit:
    state: TrainState  # this and `plan` are those of an ensemble's heaviest member
    plan: TrainingPlan
    preprocessor: AnyPreprocessor
    ensemble: Ensemble | None = None
    held_out: HeldOutRows | None = None
