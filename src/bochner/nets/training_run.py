"""What one network's training starts from: its encoded rows, its trainer and its initial weights."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from bochner.data.blocks import Block
from bochner.data.config import DecisionConfig, find_positive_index
from bochner.data.folds import get_fold_keys
from bochner.nets.config import NetworkConfig
from bochner.nets.ensemble import compute_score_factor, scale_scores
from bochner.nets.network import NeuralNetwork
from bochner.nets.plan import TrainingPlan
from bochner.nets.recipes import Recipe
from bochner.nets.trainer import Trainer, find_validation_key
from bochner.nets.validation import ValidationScorer
from bochner.preprocessing.table_fitting import TableFit
from bochner.preprocessing.target_statistics import FoldRule
from bochner.preprocessing.training_data import HeldOutRows, TrainingData, get_sample_weight, get_targets
from bochner.serialization.file_format import FORMAT_2_PARAMETERS, STORED_CLASSES
from bochner.types import Array

_SAMPLE_ROWS = 2048
_MIN_CALIBRATION_ROWS = 200
_MAX_FOLD_KEY = np.nextafter(np.float32(1), np.float32(0))
_NEW_PLAN_DEFAULTS = {name: value for name, value in STORED_CLASSES["Plan"].defaults.items() if name != "epsilon"}


def _rotate_fold_keys(offset: float, block: Block) -> Block:
    return replace(block, fold_key=np.minimum((get_fold_keys(block) + offset) % 1, _MAX_FOLD_KEY))


@dataclass(frozen=True)
class TrainingRun:
    config: NetworkConfig
    plan: TrainingPlan
    recipe: Recipe | None
    data: TrainingData
    sample: Block
    bias: Array
    dtype: type
    trainer: Trainer

    @classmethod
    def prepare(
        cls,
        data: TrainingData,
        table: TableFit | None,
        config: NetworkConfig,
        plan: TrainingPlan,
        dtype: type,
        recipe: Recipe | None = None,
        fold: int = 0,
    ) -> Self:
        """`data` is in random order. `fold` counts back from the last, except for rows in time order."""
        plan = replace(plan, validation_fraction=0.0) if data.validation else plan
        is_temporal = data.rows.split_strategy == "order"
        if fold and not is_temporal:
            data = replace(data, rows=data.rows.map_blocks(partial(_rotate_fold_keys, fold * plan.validation_fraction)))
        if table:
            keys = data.rows.sample(_SAMPLE_ROWS, plan.random_state)
            data = table.encode_out_of_fold(data, FoldRule(find_validation_key(data, keys, plan), is_temporal))
        sample = data.sample(_SAMPLE_ROWS, plan.random_state)
        sample = replace(sample, X=sample.X.astype(dtype)) if table else sample
        bias = compute_baseline_scores(sample, data, plan)
        return cls(
            config,
            plan,
            recipe,
            data,
            sample,
            bias,
            dtype,
            Trainer(data, sample, plan, bias, dtype, _build_scorer(data, config), config.device),
        )

    def extend_network(self, network: NeuralNetwork | None, depth: int | None = None) -> NeuralNetwork:
        """Add blocks up to `depth`, by default all."""
        config, seed, weights = self.config, self.plan.random_state, np.abs(get_sample_weight(self.sample))
        if network is None:
            inputs = config.build_input_layer(self.data, self.sample, self.recipe)
            network = NeuralNetwork.create_constant(inputs, self.bias, self.dtype, seed)
        blocks = config.build_blocks(self.data, np.random.default_rng([seed, 1]), self.dtype, self.recipe)
        for block in blocks[len(network.blocks) : depth]:
            rng = np.random.default_rng([seed, 2, len(network.blocks)])
            network = network.append_block(block, self.sample.X, weights, self.bias, rng)
        return network

    def calibrate(self, network: NeuralNetwork) -> NeuralNetwork:
        """Scale the scores by the temperature that suits the validation rows."""
        if (
            len(held_out := self.trainer.validation_block) < _MIN_CALIBRATION_ROWS
            or not get_sample_weight(held_out).any()
        ):
            return network
        scores = self.trainer.score_validation_rows(network)
        return scale_scores(network, compute_score_factor(self.plan.objective, scores, held_out))

    def score_held_out_rows(self, network: NeuralNetwork) -> HeldOutRows | None:
        block = self.trainer.validation_block
        if not get_sample_weight(block).any():
            return None
        return HeldOutRows(replace(block, X=self.trainer.score_validation_rows(network)), block.X)

    def describe(self) -> dict[str, Any]:
        """What a checkpoint must match. Parameters that format 1 lacked count only where they are set."""
        unset = {name for name in FORMAT_2_PARAMETERS if getattr(self.config, name, None) is None}
        names = sorted(vars(self.config).keys() - unset - {"checkpoint", "resume", "verbose", "callbacks", "device"})
        values = {name: repr(getattr(self.config, name)) for name in names} | asdict(self.plan)
        kept = {name: value for name, value in values.items() if value != _NEW_PLAN_DEFAULTS.get(name, ...)}
        return kept | {"the data": self.trainer.checksum}


def _build_scorer(data: TrainingData, config: NetworkConfig) -> ValidationScorer | None:
    if config.scoring is None:
        return None
    scorer = ValidationScorer(config.scoring, data.target_scale, data.class_weights)
    if not isinstance(config, DecisionConfig):
        return scorer
    positive_index = find_positive_index(config.pos_label, data.preprocessor.schema.classes)
    return replace(scorer, positive_index=positive_index, threshold=config.threshold)


def compute_baseline_scores(sample: Block, data: TrainingData, plan: TrainingPlan) -> Array:
    """Those of the best model that ignores the features."""
    if plan.quantiles:
        return np.quantile(get_targets(sample), plan.quantiles)
    if not data.class_count:
        return np.zeros(data.output_count)
    shares = np.bincount(get_targets(sample), np.abs(get_sample_weight(sample)), data.class_count)
    shares = np.maximum(shares / shares.sum(), 0.1 / _SAMPLE_ROWS)
    return np.log(shares) if plan.loss == "cross_entropy" else 2 * shares - 1
