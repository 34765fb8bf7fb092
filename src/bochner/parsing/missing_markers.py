"""The markers of `--missing`, and which cells of features, targets and weights they match."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bochner.readers import cell_values
from bochner.types import Array


@dataclass(frozen=True)
class MissingMarkers:
    non_numeric: tuple[str, ...]  # the markers that are not numbers
    numbers: tuple[float, ...]
    as_text: tuple[str, ...]  # every marker as text

    @classmethod
    def parse(cls, markers: Sequence[str], decimal: str | None) -> "MissingMarkers":
        words, numbers, spellings = [], [], [marker.strip() for marker in markers]
        for marker in tuple(spellings):
            if cell_values.is_plain_number(number := marker.replace(",", ".") if decimal == "," else marker):
                numbers.append(float(number))
                if numbers[-1].is_integer():  # an integer column with nulls is often saved as floats
                    spellings += [f"{numbers[-1]:.0f}", f"{numbers[-1]:.1f}"]
            else:
                words.append(marker)
        return cls(tuple(words), tuple(numbers), tuple(spellings))

    def find_in_features(self, X: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.isin(X, np.array(self.numbers).astype(X.dtype))

    def find_in_target(self, y: Array) -> Array:
        """Where a target has a numeric marker that lies more than 1 outside the range of its other values.

        The markers are meant for the features, and 0 or -1 is often a valid label or value as well.
        """
        is_marker = np.isin(y, self.numbers)
        others = y[~is_marker & ~np.isnan(y)]
        if not len(others) or others.min() == others.max():
            return is_marker & (np.abs(y) > 2)  # no range to compare with, as with the labels -1 and 1
        return is_marker & ((y < others.min() - 1) | (y > others.max() + 1))
