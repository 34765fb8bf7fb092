"""The extent and order of consecutive times, mergeable across pieces."""

from dataclasses import dataclass

import numpy as np

from bochner.types import Array


@dataclass(frozen=True)
class TimeRange:
    low: float = np.inf
    high: float = -np.inf
    is_sorted: bool = True

    @classmethod
    def from_values(cls, times: Array) -> "TimeRange":
        """Missing times are ignored."""
        times = times[~np.isnan(times)]
        return cls(float(times.min()), float(times.max()), bool((np.diff(times) >= 0).all())) if len(times) else cls()

    def concatenate(self, later: "TimeRange") -> "TimeRange":
        is_sorted = self.is_sorted and later.is_sorted and self.high <= later.low
        return TimeRange(min(self.low, later.low), max(self.high, later.high), is_sorted)
