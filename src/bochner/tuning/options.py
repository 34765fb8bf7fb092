"""The options of tuning, shared by the command line, job files and Python."""

import re
from dataclasses import dataclass, field
from typing import Any

from bochner.errors import BochnerError

_SECONDS_PER_UNIT = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    budget: str | None = None
    """The most time before the refit, as in 90s, 10m or 1h30m. By default the search runs to its end."""
    trials: int | None = None
    """The most candidates: by default 130 widths for an LS-SVM, and 27 draws in a random search."""
    folds: int | None = None
    """How many of five folds validate the finalists. By default enough for 3,000 rows."""
    space: dict[str, Any] = field(default_factory=dict)
    """Parameters to draw at random: for each a list of choices, or a range as {low, high, log}."""

    def __post_init__(self) -> None:
        if (self.trials is not None and self.trials < 1) or not 1 <= (1 if self.folds is None else self.folds) <= 5:
            raise BochnerError("trials must be at least 1, and folds from 1 to 5.")
        if not self.budget_seconds > 0:
            raise BochnerError("The budget must be more than nothing.")

    @property
    def budget_seconds(self) -> float:
        if self.budget is None:
            return float("inf")
        term = r"(\d+(?:\.\d*)?)\s*([a-z]*)\s*"
        terms = re.findall(term, text := self.budget.strip().lower())
        if not re.fullmatch(f"(?>{term})+", text) or any(unit not in _SECONDS_PER_UNIT for _, unit in terms):
            raise BochnerError(f"The budget {self.budget!r} is not a time. Write it as 90s, 10m or 1h30m.")
        return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in terms)
