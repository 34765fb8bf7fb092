"""The parameters of the networks, and the rules for those that are left unset."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from bochner.data.blocks import Block
from bochner.data.config import DecisionConfig, ModelConfig, PredictorConfig
from bochner.docstrings import parameter
from bochner.engine.devices import DEVICE_DESCRIPTION, DeviceName
from bochner.engine.memory import ProblemSize
from bochner.errors import BochnerError
from bochner.nets.embeddings import Embeddings
from bochner.nets.layers import FourierLayer, InputLayer, Layer, ReluLayer
from bochner.nets.losses import LossName
from bochner.nets.memory import check_network_memory
from bochner.nets.optimizers import OptimizerName
from bochner.nets.plan import FULL_BATCH_MAX_ROWS, SMALL_DATASET_MAX_ROWS, Schedule, TrainingPlan
from bochner.nets.recipes import Recipe
from bochner.nets.sparse_embeddings import SparseEmbeddings
from bochner.preprocessing.table import TablePreprocessor
from bochner.preprocessing.table_fitting import MIN_TABLE_ROWS
from bochner.preprocessing.training_data import TrainingData
from bochner.types import is_sparse_matrix, to_dense

ProperFraction = Annotated[float, Field(ge=0, lt=1)]
_NO_VALIDATION_MAX_ROWS = 300  # a tenth of so few rows cannot select a classifier's best epoch
_MAX_VALIDATION_ROWS = 20_000
MAX_AUTOMATIC_ENSEMBLE_ROWS = 300_000  # with more, one network hardly overfits
_MAX_ROUND_CELLS = 1 << 24  # a replica holds its round's rows in memory
_LARGE_BATCH_MIN_EXAMPLES = 8e6  # rows times epochs
_DEFAULT_LEARNING_RATES = {"soap": 0.01, "adam": 0.006, "sgd": 0.1}
_ROWS_PER_PARAMETER = 6
_LONG_TAIL_MIN_STD = 8
_MAX_EXPANDED_SPARSE_COLUMNS = 10_000  # compressing long tails makes sparse rows dense
# So many rows, on so few columns, can resolve fine detail in a column.
_COLUMN_FREQUENCIES_MIN_ROWS, _COLUMN_FREQUENCIES_MAX_COLUMNS = 30_000, 64


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(PredictorConfig):
    layers: Any = None
    loss: LossName = "squared"
    n_members: Annotated[int, Field(ge=1, le=256)] | None = parameter(
        None,
        "The number of networks that are trained for the ensemble. By default 4 to 6 with automatic `layers` and "
        "2,000 to 300,000 rows, and otherwise 1.",
    )
    embeddings: bool | None = parameter(
        None,
        "Whether to use learned embeddings, target statistics and calendar parts. By default with automatic `layers`, "
        "in an ensemble, above 300,000 rows, for wide sparse rows, or if the table has dates or a category of more "
        "than 16 values.",
    )
    dropout: ProperFraction | None = parameter(
        None, "The fraction of hidden units that a step drops. By default automatic."
    )
    stacking: Literal["joint", "frozen", "finetune"] = parameter(
        "joint", "'frozen' trains one block at a time on the frozen ones below it, and 'finetune' then trains all."
    )
    column_frequencies: Annotated[int, Field(ge=0, le=64)] | None = parameter(
        None, "The number of cosine and sine pairs of each continuous column that are added to the inputs."
    )
    optimizer: OptimizerName | None = parameter(None, "By default SOAP, and Adam up to 100 rows.")
    learning_rate: PositiveFloat | None = parameter(None, "The peak rate. By default it suits the optimizer.")
    momentum: ProperFraction | None = parameter(None, "By default 0.9, and 0 for SGD.")
    schedule: Schedule = parameter("linear", "'linear' is a warm-up, and then a line to zero.")
    weight_decay: NonNegativeFloat | None = parameter(None, "Decoupled from the gradient. By default automatic.")
    l2: NonNegativeFloat = parameter(0.0, "The penalty on the squared weights, added to the mean loss.")
    epochs: PositiveInt | None = parameter(None, "The most passes over the rows. By default from 60 down to 2.")
    batch_size: PositiveInt | None = parameter(
        None, "By default from 32 up to 3,072, or 4,096 on a GPU, by the number of rows."
    )
    validation_fraction: ProperFraction | None = parameter(
        None, "The training rows held out for early stopping. By default 10%, and at most 20,000 rows."
    )
    patience: PositiveInt | None = parameter(None, "Stop after this many epochs without a lower validation error.")
    tol: PositiveFloat | None = parameter(None, "Stop when an epoch's training loss is below it.")
    n_replicas: Annotated[int, Field(ge=1, le=1024)] | None = parameter(
        None, "The copies that train side by side by local SGD. By default 1 on a GPU, and otherwise 1 to 8."
    )
    round_steps: PositiveInt | None = parameter(None, "The minibatches between two merges of the replicas.")
    device: DeviceName = parameter("cpu", DEVICE_DESCRIPTION)
    warm_start: bool = parameter(False, "Whether `fit` continues from the fitted network.")
    checkpoint: str | None = parameter(None, "A path or URL at which the training state is saved periodically.")
    resume: bool = parameter(False, "Whether to continue from `checkpoint`.")
    callbacks: list[Callable[[dict[str, Any]], Any]] | None = parameter(
        None,
        "Each is called with the metrics of every epoch, and stops training by returning True. They are not saved.",
    )

    def get_block_widths(self, row_count: int, recipe: Recipe | None = None) -> list[tuple[int, int]]:
        """The linear and the output width of each block."""
        raise NotImplementedError

    def build_blocks(
        self, data: TrainingData, rng: np.random.Generator, dtype: type, recipe: Recipe | None = None
    ) -> list[Layer]:
        raise NotImplementedError

    def check_memory(self, size: ProblemSize) -> None:
        shape = size.row_count, self.count_batch_row_cells(size)
        plan = self.with_large_data_defaults(*shape).resolve(*shape)
        plan = replace(plan, n_replicas=(self.n_members or 4) if self.is_ensemble(size) else plan.n_replicas)
        size = size if self.device == "cpu" else replace(size, sparse_row_cell_count=0)
        check_network_memory(size, self.get_block_widths(size.row_count), plan, self.device, self.embeds_columns(size))

    def count_batch_row_cells(self, size: ProblemSize) -> int:
        """A device expands sparse rows."""
        return size.row_cell_count if self.device == "cpu" else size.input_count

    def embeds_columns(self, size: ProblemSize) -> bool:
        """Whether the input layer is `SparseEmbeddings`."""
        is_enabled = self.is_automatic if self.embeddings is None else self.embeddings
        return is_enabled and self.count_batch_row_cells(size) < size.input_count

    @property
    def is_automatic(self) -> bool:
        """Whether the architecture and the kind of training are left to the defaults."""
        return self.layers is None and self.scale and self.stacking == "joint" and self.optimizer != "sgd"

    def is_ensemble(self, size: ProblemSize) -> bool:
        if self.n_members is not None:
            return self.n_members > 1
        is_free = self.is_automatic and self.n_replicas is None and self.validation_fraction != 0
        is_wide = bool(size.sparse_row_cell_count)  # each member would hold a vector for every column
        return is_free and not is_wide and MIN_TABLE_ROWS <= size.row_count <= MAX_AUTOMATIC_ENSEMBLE_ROWS

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.n_members or 1) > 1 and self.stacking != "joint":
            raise BochnerError(f"n_members={self.n_members} takes stacking='joint', not {self.stacking!r}.")

    def resolve_member(self, recipe: Recipe, index: int, rows: int, inputs: int) -> TrainingPlan:
        """The plan of an ensemble's member `index`: explicit parameters, and otherwise those of `recipe`."""
        epochs = self.epochs or recipe.count_epochs(rows)
        automatic = {
            "epochs": epochs,
            "patience": max(2, round(epochs * recipe.patience_fraction)),
            "n_replicas": 1,
            "weight_decay": recipe.weight_decay,
            "dropout": recipe.dropout,
            "validation_fraction": min(0.1, _MAX_VALIDATION_ROWS / rows),
        }
        unset: dict[str, Any] = {name: value for name, value in automatic.items() if getattr(self, name) is None}
        seed = int(np.random.default_rng([self.seed, index]).integers(2**31))
        return recipe.set_embedding_rates(replace(self, random_state=seed, **unset).resolve(rows, inputs))

    def with_large_data_defaults(self, rows: int, inputs: int, data_ratio: float = 1) -> Self:
        """The automatic values that format 1 lacked. Long default training gets enough work for 16 cores or a GPU."""
        tuned = (self.layers, self.batch_size, self.n_replicas, self.learning_rate)
        plan, is_host = self.resolve(rows, inputs, data_ratio), self.device == "cpu"
        if plan.optimizer == "adam" and len(self.get_block_widths(rows)) == 1 and rows > MAX_AUTOMATIC_ENSEMBLE_ROWS:
            return replace(self, learning_rate=self.learning_rate or 2 * plan.learning_rate)  # one block underfits
        is_long = rows > MAX_AUTOMATIC_ENSEMBLE_ROWS and rows * plan.epochs >= _LARGE_BATCH_MIN_EXAMPLES
        if any(tuned) or plan.optimizer != "soap" or not is_long:
            return self
        batch_size, round_steps = (3072, 9 * min(4, int(data_ratio**0.5))) if is_host else (4096, 64)
        return replace(
            self,
            batch_size=batch_size,
            n_replicas=max(4, plan.n_replicas) if is_host else 1,
            learning_rate=max(plan.learning_rate, 0.022 * (450_000 / rows) ** 0.25),
            # Larger batches need more epochs, for which their fewer optimizer steps pay.
            epochs=self.epochs or round(plan.epochs * (1.2 if plan.batch_size < 2048 else 1)),
            round_steps=self.round_steps or min(round_steps, max(2, _MAX_ROUND_CELLS // (inputs * batch_size))),
        )

    def resolve(self, rows: int, inputs: int, data_ratio: float = 1) -> TrainingPlan:
        """Replace each None by a value that follows from the size of the data, never from the machine."""
        optimizer = self.optimizer or ("adam" if rows <= FULL_BATCH_MAX_ROWS else "soap")
        plain, size = optimizer == "sgd", max(rows, 2 * FULL_BATCH_MAX_ROWS)
        is_single = rows < 100_000 or self.device != "cpu"
        replicas = self.n_replicas or (1 if is_single else 2 if rows < 8e6 else 4 if rows < 3e7 else 8)
        batch = self.batch_size or int(np.clip(2 ** np.round(np.log2(size**0.5 * 1.2)), 32, 2048))
        epochs = self.epochs or int(np.clip(round(20 * (450_000 / size) ** (0.3 if size < 450_000 else 0.6)), 2, 60))
        # Only a regression gains from a long run on so few rows.
        short = (
            FULL_BATCH_MAX_ROWS < rows < SMALL_DATASET_MAX_ROWS and self.loss == "cross_entropy" and self.epochs is None
        )
        few = short and rows <= _NO_VALIDATION_MAX_ROWS
        epochs = 20 if few else 30 if short else epochs
        steps = (32 if replicas <= 2 else 16) * min(4, int(data_ratio**0.5))
        automatic: dict[str, Any] = {
            "optimizer": optimizer,
            "learning_rate": _DEFAULT_LEARNING_RATES[optimizer]
            / (2 if rows < SMALL_DATASET_MAX_ROWS and not plain else 1),
            "momentum": 0.0 if plain else 0.9,
            "weight_decay": 0.0 if plain else 0.05 / data_ratio**2,
            "dropout": 0.0,
            "epochs": epochs,
            "batch_size": FULL_BATCH_MAX_ROWS if rows <= FULL_BATCH_MAX_ROWS else batch,
            "n_replicas": replicas,
            "round_steps": min(steps, max(2, _MAX_ROUND_CELLS // (inputs * batch))),
            "validation_fraction": 0.0 if rows <= FULL_BATCH_MAX_ROWS or few else min(0.1, _MAX_VALIDATION_ROWS / rows),
            "patience": max(10, epochs // 3),
        }
        given: dict[str, Any] = {
            name: value for name, value in vars(self).items() if name in TrainingPlan.__annotations__
        }
        given |= {"tweedie_power": self.target_power, "quantiles": self.target_quantiles}
        return TrainingPlan(**given | {name: value for name, value in automatic.items() if given[name] is None})

    @property
    def _uses_default_input_transforms(self) -> bool:
        return self.layers is None and self.scale

    def build_input_layer(
        self, data: TrainingData, sample: Block | None = None, recipe: Recipe | None = None
    ) -> InputLayer:
        if self.embeds_columns(data.size):
            empty = InputLayer.from_columns(0, np.empty(0, np.intp), 0)
            return replace(empty, embeddings=SparseEmbeddings(data.input_count))
        table, frequency_count = data.preprocessor, self.column_frequencies
        columns = np.flatnonzero(table.is_continuous)
        if frequency_count is None:
            has_detail = recipe.uses_column_frequencies if recipe else len(data) >= _COLUMN_FREQUENCIES_MIN_ROWS
            is_narrow = len(columns) <= _COLUMN_FREQUENCIES_MAX_COLUMNS
            frequency_count = 6 * (self._uses_default_input_transforms and has_detail and is_narrow)
        layer = InputLayer.from_columns(data.input_count, columns, frequency_count)
        if isinstance(table, TablePreprocessor):
            embeddings = Embeddings(table.knot_counts, table.code_counts)
            layer = replace(
                layer, input_count=table.dense_column_count, embeddings=embeddings if embeddings.input_count else None
            )
        if not (
            sample and self._uses_default_input_transforms and len(data) < SMALL_DATASET_MAX_ROWS and data.class_count
        ):
            return layer
        if is_sparse_matrix(sample.X) and data.input_count > _MAX_EXPANDED_SPARSE_COLUMNS:
            return layer
        # Few rows cannot teach a network about the far values of a long-tailed column.
        long_tailed = np.flatnonzero(np.abs(to_dense(sample.X)).max(axis=0) > _LONG_TAIL_MIN_STD)
        return replace(layer, compressed_columns=tuple(long_tailed.tolist()))

    def compute_data_ratio(self, data: TrainingData) -> float:
        """How many times over the rows suffice for the free parameters, and at least 1."""
        if len(data) < SMALL_DATASET_MAX_ROWS or self.embeds_columns(data.size):
            return 1.0
        linear, outputs = np.array(self.get_block_widths(len(data))).T
        free = np.minimum(linear, outputs / 2) @ np.append(self.build_input_layer(data).output_width, outputs[:-1])
        return max(1.0, len(data) / (_ROWS_PER_PARAMETER * free))


@dataclass(frozen=True, kw_only=True)
class HybridConfig(NetworkConfig):
    layers: Annotated[list[tuple[PositiveInt, PositiveInt]], Field(min_length=1)] | None = parameter(
        None, "A (linear width, Fourier width) pair for each block. By default two or three blocks of (128, 256)."
    )
    sigma: PositiveFloat | list[PositiveFloat] | None = parameter(
        None, "The initial spread of a block's angles: one number, or one for each block. By default 0.5 to 2."
    )

    def get_block_widths(self, row_count: int, recipe: Recipe | None = None) -> list[tuple[int, int]]:
        return self.layers or [(128, 256)] * (
            2 if row_count < SMALL_DATASET_MAX_ROWS else recipe.depth if recipe else 3
        )

    def build_blocks(
        self, data: TrainingData, rng: np.random.Generator, dtype: type, recipe: Recipe | None = None
    ) -> list[Layer]:
        widths, usual = self.get_block_widths(len(data), recipe), 0.5 if len(data) < SMALL_DATASET_MAX_ROWS else 0.8
        # Few inputs, or many rows for each parameter, can bear a first block that varies faster.
        first = max(usual * self.compute_data_ratio(data) ** 0.5, 2 / data.input_count**0.5)
        first, usual = recipe.sigmas if recipe else (first, usual)
        automatic = [min(2.0, first)] + [usual] * (len(widths) - 1)
        sigmas = [self.sigma] * len(widths) if isinstance(self.sigma, float) else self.sigma or automatic
        if len(sigmas) != len(widths):
            raise BochnerError(f"sigma has {len(sigmas)} entries, but there are {len(widths)} blocks.")
        return [FourierLayer.draw(*pair, sigma, rng, dtype) for pair, sigma in zip(widths, sigmas, strict=True)]


@dataclass(frozen=True, kw_only=True)
class MlpConfig(NetworkConfig):
    layers: Annotated[list[PositiveInt], Field(min_length=1)] | None = parameter(
        None, "The hidden widths. By default two layers of 256, or of 128 below 10,000 rows."
    )

    def get_block_widths(self, row_count: int, recipe: Recipe | None = None) -> list[tuple[int, int]]:
        return [(width, width) for width in self.layers or [256 if row_count >= SMALL_DATASET_MAX_ROWS else 128] * 2]

    def build_blocks(
        self, data: TrainingData, rng: np.random.Generator, dtype: type, recipe: Recipe | None = None
    ) -> list[Layer]:
        return [ReluLayer(width) for width, _ in self.get_block_widths(len(data))]


@dataclass(frozen=True, kw_only=True)
class _ClassificationLoss(DecisionConfig):
    loss: Literal["cross_entropy", "hinge", "squared", "huber"] = parameter(
        "cross_entropy", "Only cross-entropy gives probabilities."
    )


@dataclass(frozen=True, kw_only=True)
class _RegressionLoss(ModelConfig):
    loss: Literal["squared", "huber", "epsilon_insensitive", "poisson", "gamma", "tweedie", "quantile"] = parameter(
        "squared", "'poisson', 'gamma' and 'tweedie' have a log link. The others are on standardized targets."
    )
    epsilon: NonNegativeFloat | None = parameter(None, "The error that 'epsilon_insensitive' ignores; by default 0.1.")
    tweedie_power: Annotated[float, Field(ge=1, le=2)] | None = parameter(
        None, "The power of 'tweedie', from 1 (Poisson) to 2 (gamma); by default 1.5."
    )
    quantiles: Annotated[list[Annotated[float, Field(gt=0, lt=1)]], Field(min_length=1, max_length=999)] | None = (
        parameter(
            None,
            "The increasing levels of 'quantile'; by default 0.1, 0.5 and 0.9. `predict` gives the nearest to 0.5.",
        )
    )

    @property
    def target_power(self) -> float | None:
        if self.tweedie_power is not None and self.loss != "tweedie":
            raise BochnerError(f"tweedie_power={self.tweedie_power} takes loss='tweedie', not {self.loss!r}.")
        return {"poisson": 1.0, "gamma": 2.0, "tweedie": self.tweedie_power or 1.5}.get(self.loss)

    @property
    def target_quantiles(self) -> tuple[float, ...] | None:
        if self.quantiles and (self.loss != "quantile" or (np.diff(self.quantiles) <= 0).any()):
            raise BochnerError(f"quantiles={self.quantiles} must increase, and takes loss='quantile'.")
        return tuple(self.quantiles or (0.1, 0.5, 0.9)) if self.loss == "quantile" else None


@dataclass(frozen=True, kw_only=True)
class HybridClassifierConfig(_ClassificationLoss, HybridConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class HybridRegressorConfig(_RegressionLoss, HybridConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class MlpClassifierConfig(_ClassificationLoss, MlpConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class MlpRegressorConfig(_RegressionLoss, MlpConfig):
    pass
