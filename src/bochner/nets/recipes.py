"""The regularization levels that the members of an ensemble choose among.

No single level serves all tables: noisy targets need dropout and short training, and precise ones lose much by them.
"""

from dataclasses import dataclass, replace

import numpy as np

from bochner.nets.plan import TrainingPlan

_REFERENCE_ROWS = 50_000
_MAX_EPOCHS_RATIO = 6e-5  # a recipe's most epochs, per example of its budget


@dataclass(frozen=True)
class Recipe:
    name: str
    depth: int
    sigmas: tuple[float, float]  # of the first block and of the others
    example_count: float  # rows times epochs, at 50,000 rows
    weight_decay: float
    dropout: float
    category_dropout: float
    knot_rate: float
    category_rate: float
    uses_statistics: bool  # out-of-fold statistics are noisy inputs, which blur a precise target
    uses_column_frequencies: bool = False
    patience_fraction: float = 0.25  # of the epochs; on a precise target, most of the gain comes as the rate decays

    def count_epochs(self, row_count: int) -> int:
        epochs = self.example_count * (row_count / _REFERENCE_ROWS) ** 0.3 / row_count
        return int(np.clip(round(epochs), 3, round(_MAX_EPOCHS_RATIO * self.example_count)))

    def set_embedding_rates(self, plan: TrainingPlan) -> TrainingPlan:
        return replace(
            plan, category_dropout=self.category_dropout, knot_rate=self.knot_rate, category_rate=self.category_rate
        )


FLEXIBLE = Recipe(
    "flexible", depth=3, sigmas=(1.0, 0.8), example_count=8e5, weight_decay=0.05, dropout=0.0, category_dropout=0.0,
    knot_rate=0.4, category_rate=0.25, uses_statistics=False, uses_column_frequencies=True, patience_fraction=1.0,
)  # fmt: skip
LIGHT = Recipe(
    "light", depth=3, sigmas=(0.8, 0.8), example_count=7e5, weight_decay=0.3, dropout=0.03, category_dropout=0.1,
    knot_rate=1.5, category_rate=0.7, uses_statistics=True,
)  # fmt: skip
MODERATE = Recipe(
    "moderate", depth=2, sigmas=(0.6, 0.6), example_count=4e5, weight_decay=0.2, dropout=0.05, category_dropout=0.2,
    knot_rate=0.5, category_rate=0.5, uses_statistics=True,
)  # fmt: skip
STRONG = Recipe(
    "strong", depth=2, sigmas=(0.5, 0.5), example_count=2.5e5, weight_decay=0.3, dropout=0.15, category_dropout=0.3,
    knot_rate=0.3, category_rate=0.5, uses_statistics=True,
)  # fmt: skip
RECIPES = {recipe.name: recipe for recipe in (LIGHT, MODERATE, FLEXIBLE, STRONG)}
