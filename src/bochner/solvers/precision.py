"""When float32 is enough. Sums and solves are always float64; only the products are in question."""

from typing import Literal

import numpy as np

from bochner.stats.moments import FLUSH_ROWS
from bochner.types import Array

Precision = Literal["auto", "float32", "float64"]
DEFAULT_TOLERANCE = 5e-4  # root mean square error of the scores, in standard deviations of the target
FLOAT64_ONLY_MAX_FLOPS = 2e8  # below this, float64 costs nothing that anyone would notice
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_FEATURE_ERROR = 1e-6


def estimate_gram_rounding_error(trace: float, rows: int, width: int) -> float:
    """The spectral norm of the rounding error in a float32 ΦᵀΦ: independent errors, one for each flush."""
    return 4 * _FLOAT32_EPSILON * trace * (min(rows, FLUSH_ROWS) / rows / width) ** 0.5


def select_scoring_dtype(weights: Array, precision: Precision) -> type:
    """Large weights cancel, and so magnify the rounding of float32 features."""
    if precision != "auto":
        return np.dtype(precision).type
    noise = _FEATURE_ERROR * np.sqrt(np.mean(weights**2, axis=0)).max()
    return np.float32 if noise < DEFAULT_TOLERANCE / 5 else np.float64
