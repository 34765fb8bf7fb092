"""Preconditioned conjugate gradients, for several right-hand sides at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from bochner.types import Array


@dataclass(frozen=True)
class CgIterate:
    solution: Array
    residual: Array
    preconditioned_residual_norm_sq: (
        Array  # rᵀP⁻¹r for each column: the squared error in the norm of the matrix, as far as P is right
    )


def iter_conjugate_gradients(
    multiply: Callable[[Array], Array], precondition: Callable[[Array], Array], start: Array, residual: Array
) -> Iterator[CgIterate]:
    """Yield the start and then each iterate, one product apart. Ends early if the matrix proves indefinite."""
    solution, direction, energy = start, np.zeros_like(start), np.ones(start.shape[1])
    while True:
        corrected = precondition(residual)
        energy, before = (residual * corrected).sum(axis=0), energy
        yield CgIterate(solution, residual, energy)
        direction = corrected + _compute_ratio_or_zero(energy, before) * direction
        product = multiply(direction)
        curvature = (direction * product).sum(axis=0)
        if not (curvature >= 0).all():
            return
        step = _compute_ratio_or_zero(energy, curvature)
        solution, residual = solution + step * direction, residual - step * product


def _compute_ratio_or_zero(top: Array, bottom: Array) -> Array:
    """Zero for a column that has already been solved exactly."""
    return np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0)
