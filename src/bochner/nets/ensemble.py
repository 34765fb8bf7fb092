"""Several networks as one model, and the weights and temperatures that held-out rows give them."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from bochner.data.blocks import Block
from bochner.nets.losses import Loss
from bochner.nets.network import NeuralNetwork
from bochner.nets.plan import TrainingPlan
from bochner.nets.state import TrainState
from bochner.nets.validation import compute_loss_and_accuracy
from bochner.types import Array, Matrix

_GREEDY_STEPS = 8
_TEMPERATURE_PRIOR_ROWS = 30  # shrinks the logarithm of a temperature that few errors determine


@dataclass(frozen=True)
class Member:
    network: NeuralNetwork
    plan: TrainingPlan
    weight: float
    recipe: str
    fold: int  # its validation rows, counted back from the last fold
    state: TrainState | None = None  # only partial_fit keeps it


@dataclass(frozen=True)
class Ensemble:
    """Its scores are the weighted sum of its members' scores. The weights include the calibration."""

    members: tuple[Member, ...]

    def __call__(self, X: Matrix) -> Array:
        return reduce(operator.iadd, (member.weight * member.network(X) for member in self.members))

    @property
    def scoring_flops(self) -> float:
        return sum(member.network.scoring_flops for member in self.members)


def compute_score_factor(loss: Loss, scores: Array, block: Block) -> float:
    """The inverse temperature that minimizes the cross-entropy of `scores` on `block`; 1 for other losses."""
    if loss.name != "cross_entropy":
        return 1.0
    from scipy.optimize import minimize_scalar

    def compute_objective(log_factor: float) -> float:
        penalty = _TEMPERATURE_PRIOR_ROWS / len(block) * log_factor**2 / 10
        return compute_loss_and_accuracy(loss, scores * scores.dtype.type(np.exp(log_factor)), block)[0] + penalty

    return float(np.exp(minimize_scalar(compute_objective, bounds=(-1.5, 1), options={"xatol": 0.005}).x))


def scale_scores(network: NeuralNetwork, factor: float) -> NeuralNetwork:
    parameters = network.parameters.copy()
    network.get_matrices(parameters)[-1][:] *= factor
    return replace(network, parameters=parameters)


def select_weights(loss: Loss, scores: Sequence[Array], block: Block) -> Array:
    """Greedy selection with replacement (Caruana et al. 2004), from each model's `scores` on `block`."""
    counts, total = np.zeros(len(scores)), np.zeros_like(scores[0])
    for step in range(1, _GREEDY_STEPS + 1):
        best = int(np.argmin([compute_loss_and_accuracy(loss, (total + own) / step, block)[0] for own in scores]))
        counts[best], total = counts[best] + 1, total + scores[best]
    return counts / _GREEDY_STEPS
