"""Coupled simulated annealing (Xavier-de-Souza et al. 2010), with the constants of LS-SVMlab."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import softmax

from bochner.types import Array

CHAIN_COUNT = 5
_STEPS_PER_CYCLE = 10
_INITIAL_STEP_SIZE = 0.2  # of the box


def anneal(energies_of: Callable[[Array], Array], dimensions: int, rng: np.random.Generator) -> Iterator[None]:
    """Search the unit box without end, yielding after each probe of all the chains."""
    points = rng.random((CHAIN_COUNT, dimensions))
    energies = energies_of(points)
    temperature, step = 1.0, 0
    while True:
        yield
        cycle, cycle_step = divmod(step, _STEPS_PER_CYCLE)
        jumps = _INITIAL_STEP_SIZE / (cycle + 1) * rng.standard_cauchy(points.shape)
        probes = np.abs((points + jumps + 1) % 2 - 1)  # reflected at the walls
        found = energies_of(probes)
        # The chains share one unit of probability of accepting a worse point, and the worst chain gets most.
        roaming = softmax(np.minimum(energies, 1e30) / temperature)
        moved = (found < energies) | (np.isfinite(found) & (rng.random(CHAIN_COUNT) < roaming))
        points[moved], energies[moved] = probes[moved], found[moved]
        if cycle_step == _STEPS_PER_CYCLE - 1:
            temperature *= 1.1 if roaming.var() > 0.995 * (CHAIN_COUNT - 1) / CHAIN_COUNT**2 else 0.9
        step += 1
