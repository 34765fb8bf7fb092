"""The lasso from a Gram matrix: minimize wᵀAw − 2cᵀw + alpha ‖w‖₁, exactly, by an active-set method.

With the signs of the nonzero weights fixed, the problem is a linear system (Lee et al. 2007). Weights enter in batches.
"""

import numpy as np

from bochner.types import Array

_MIN_BATCH_SIZE = 16
_OPTIMALITY_TOLERANCE = 1e-9  # relative to the largest entry of c
_MAX_UPDATE_CONDITION = 1e7  # beyond this, updating an inverse loses too many digits
_JITTER = 1e-12  # relative to the diagonal; it makes a system with dependent columns definite


def solve_lasso(scatter: Array, cross: Array, alpha: float, start: Array | None = None) -> Array:
    """A column of weights for each of `cross`. `start` is the solution of a similar problem."""
    start = np.zeros_like(cross) if start is None else start
    return np.transpose([_solve_column(scatter, c, alpha / 2, w.copy()) for c, w in zip(cross.T, start.T, strict=True)])


def _solve_column(scatter: Array, cross: Array, threshold: float, weights: Array) -> Array:
    tolerance, signs, objective = _OPTIMALITY_TOLERANCE * np.abs(cross).max(), np.sign(weights), np.inf
    while True:
        active = np.flatnonzero(signs)
        right = cross[active] - threshold * signs[active]
        weights[active] = _minimize_in_orthant(scatter[np.ix_(active, active)], right, weights[active], signs[active])
        objective, previous_objective = -float(right @ weights[active]), objective
        signs = np.sign(weights)
        correlations = cross - weights[active] @ scatter[active]
        excess = np.where(signs == 0, np.abs(correlations) - threshold, 0)
        if excess.max() <= tolerance or objective >= previous_objective:  # the latter only through rounding
            return weights
        entering = np.argsort(-excess, kind="stable")[: max(_MIN_BATCH_SIZE, np.count_nonzero(signs) // 2)]
        entering = entering[excess[entering] > tolerance]
        signs[entering] = np.sign(correlations[entering])


def _minimize_in_orthant(matrix: Array, right: Array, start: Array, signs: Array) -> Array:
    """Descend on wᵀ matrix w − 2 rightᵀw from `start`, and fix each weight at zero once it would change its sign."""
    matrix[np.diag_indices_from(matrix)] *= 1 + _JITTER
    weights, is_free, inverse = start.copy(), np.ones(len(start), bool), None
    while True:
        if is_exact := inverse is None:
            free = np.flatnonzero(is_free)
            target = np.linalg.solve(system := matrix[np.ix_(free, free)], right[free])
        crossing = np.flatnonzero(target * signs[free] < 0)
        if not len(crossing):
            if is_exact:
                weights[free] = target
                return weights
            inverse = None
            continue
        fractions = weights[free[crossing]] / (weights[free[crossing]] - target[crossing])
        weights[free] += fractions.min() * (target - weights[free])
        index = crossing[np.lexsort((target[crossing] * signs[free[crossing]], fractions))[0]]
        weights[free[index]], is_free[free[index]] = 0, False
        inverse = np.linalg.inv(system) if inverse is None else inverse
        if (inverse.diagonal() * system.diagonal()).max() > _MAX_UPDATE_CONDITION:
            inverse = None
            continue
        column = inverse[:, index].copy()  # removing a variable is a rank-one update of the inverse
        target -= column * (target[index] / column[index])
        inverse -= np.outer(column, column / column[index])
        target[~is_free[free]] = 0
