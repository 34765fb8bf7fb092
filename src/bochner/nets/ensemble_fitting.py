"""Trains an ensemble in two waves.

The first tries each recipe, on one validation fold, which weights the recipes. The second repeats those that earned
weight, with other seeds and validation folds. The members of a wave advance side by side, a few rounds per task.
"""

import operator
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from bochner.context import use_context
from bochner.engine.progress import track_progress
from bochner.engine.rounds import Reduction, create_round_runner
from bochner.nets.checkpoints import Checkpoint, SavedRun
from bochner.nets.config import NetworkConfig
from bochner.nets.ensemble import Ensemble, Member, compute_score_factor, select_weights
from bochner.nets.epoch_reports import EpochReporter
from bochner.nets.network import NeuralNetwork
from bochner.nets.recipes import RECIPES, STRONG, Recipe
from bochner.nets.result import NetworkFit
from bochner.nets.state import TrainState
from bochner.nets.trainer import Trainer
from bochner.nets.training_run import TrainingRun
from bochner.preprocessing.table_fitting import TableFit
from bochner.preprocessing.training_data import HeldOutRows, TrainingData, get_sample_weight
from bochner.types import Array

_ROUNDS_PER_TASK = 8
_REPEAT_EXAMPLE_COUNT = 8e5  # the second wave's budget, in a recipe's units
_MAX_ERROR_RATIO = 1.35  # a member with this much more validation error than the best stops halfway
_MEMBER_FLOPS_PER_ROW = 1e7


def _advance_member(thread_count: int, trainer: Trainer, start: TrainState) -> list[TrainState]:
    """A task ends with its epoch at the latest, so that a callback can stop training there."""
    with use_context(listener=None, recorder=None), closing(trainer.run_in_task(start, thread_count)) as states:
        for state in islice(states, _ROUNDS_PER_TASK):
            if state.epoch > start.epoch:
                break
    return [state]


def _get_error(state: TrainState) -> float:
    return state.best_snapshot[0] if state.best_snapshot else np.inf


def _stop_laggards(runs: list[TrainingRun], states: list[TrainState]) -> list[TrainState]:
    limit = _MAX_ERROR_RATIO * min(map(_get_error, states))
    return [
        replace(state, is_done=True) if 2 * state.epoch >= run.plan.epochs and _get_error(state) > limit else state
        for run, state in zip(runs, states, strict=True)
    ]


def _iter_wave(
    runs: list[TrainingRun], states: list[TrainState], stops_laggards: bool, reporter: EpochReporter, first_index: int
) -> Iterator[list[TrainState]]:
    executor = runs[0].trainer.select_executor(_MEMBER_FLOPS_PER_ROW, len(runs))
    trainers = executor.scatter_items([run.trainer for run in runs])
    runner = create_round_runner(Reduction(_advance_member, operator.add), executor)

    def count_remaining_epochs() -> int:
        return sum(run.plan.epochs - state.epoch for run, state in zip(runs, states, strict=True) if not state.is_done)

    with track_progress("Training", count_remaining_epochs() * len(runs[0].data)) as advance, ExitStack() as cleanup:
        for run in runs:
            cleanup.callback(run.trainer.release_caches, executor)
        while active := [k for k, state in enumerate(states) if not state.is_done]:
            remaining, states = count_remaining_epochs(), list(states)
            starts = executor.scatter_items([states[k] for k in active])
            results = runner.run_rounds([], [[[trainers[k], start] for k, start in zip(active, starts, strict=True)]])
            for k, state in zip(active, results, strict=True):
                reporter.report(states[k], state, first_index + k)
                states[k] = state
            states = _stop_laggards(runs, states) if stops_laggards else states
            states = [replace(state, is_done=True) for state in states] if reporter.is_stopped else states
            states = [replace(s, optimizer_state={}, eigenbases={}) if s.is_done else s for s in states]
            advance((remaining - count_remaining_epochs()) * len(runs[0].data))
            yield states


@dataclass
class _EnsembleTrainer:
    data: TrainingData
    table: TableFit | None
    config: NetworkConfig
    saved: SavedRun | None
    states: list[TrainState]  # of all members so far
    reporter: EpochReporter

    def prepare_run(self, recipe: Recipe, index: int, fold: int) -> TrainingRun:
        table = self.table
        if table and not recipe.uses_statistics:
            table = replace(table, preprocessor=table.preprocessor.without_statistics())
        input_count = table.preprocessor.column_count if table else self.config.count_batch_row_cells(self.data.size)
        plan = self.config.resolve_member(recipe, index, len(self.data), input_count)
        return TrainingRun.prepare(self.data, table, self.config, plan, np.float32, recipe, fold)

    def open_checkpoint(self, first: TrainingRun) -> Checkpoint:
        checkpoint = Checkpoint(self.config.checkpoint, first.describe() | {"robust scaling": True})
        checkpoint.restore(self.saved, self.config.resume)
        return checkpoint

    def train_wave(
        self, checkpoint: Checkpoint, runs: list[TrainingRun], networks: list[NeuralNetwork], shares_fold: bool
    ) -> list[NeuralNetwork]:
        """The calibrated networks. A checkpoint lists the states of all waves, which a resumed fit replays."""
        earlier, saved_states = self.states, self.saved[2] if self.saved else []
        start = saved_states[len(earlier) :][: len(runs)] or list(map(TrainState.from_network, networks))
        later = saved_states[len(earlier) + len(runs) :]
        stops_laggards = shares_fold and self.config.scoring is None  # a ratio of scores has no meaning
        wave = ([*earlier, *states] for states in _iter_wave(runs, start, stops_laggards, self.reporter, len(earlier)))
        self.states = checkpoint.run_with_checkpoints(0, [*earlier, *start, *later], wave)[: len(earlier) + len(runs)]
        return [run.calibrate(state.best_network) for run, state in zip(runs, self.states[len(earlier) :], strict=True)]


def _select_first_recipes(table: TableFit | None, member_count: int | None) -> list[Recipe]:
    """The strongest regularization pays off only on categories with many values."""
    has_wide_features = table is not None and bool(table.preprocessor.wide_features)
    return [recipe for recipe in RECIPES.values() if recipe is not STRONG or has_wide_features][:member_count]


def _select_repeats(recipes: list[Recipe], weights: Array, count: int | None) -> list[int]:
    """Indices of recipes, apportioned to `weights`: `count` of them, or else as many as the budget allows."""
    repeats: list[int] = []
    while len(repeats) < (2 if count is None else count):
        best = int(np.argmax(weights / (1 + np.bincount(repeats, minlength=len(weights)))))
        if (
            count is None
            and repeats
            and sum(recipes[k].example_count for k in [*repeats, best]) > _REPEAT_EXAMPLE_COUNT
        ):
            break
        repeats.append(best)
    return repeats


def _weigh_recipes(runs: list[TrainingRun], networks: list[NeuralNetwork]) -> tuple[Array, float]:
    """Their weights, and the factor that calibrates their weighted scores. Without validation rows all are equal."""
    loss, held_out = runs[0].plan.objective, runs[0].trainer.validation_block
    if not get_sample_weight(held_out).any():
        return np.full(len(runs), 1 / len(runs)), 1.0
    scores = [run.trainer.score_validation_rows(network) for run, network in zip(runs, networks, strict=True)]
    weights = select_weights(loss, scores, held_out)
    return weights, compute_score_factor(loss, np.tensordot(weights, scores, 1), held_out)


def _score_held_out_rows(runs: list[TrainingRun], members: list[Member], preprocessor: Any) -> HeldOutRows | None:
    """By the members that share the first member's validation fold. Each stands for all members of its recipe."""
    shared = [(run, member) for run, member in zip(runs, members, strict=True) if member.fold == members[0].fold]
    parts = [part for run, member in shared if (part := run.score_held_out_rows(member.network))]
    if not parts:
        return None
    weights = np.array(
        [sum(other.weight for other in members if other.recipe == member.recipe) for _, member in shared]
    )
    weights *= sum(member.weight for member in members) / weights.sum()
    scores = np.tensordot(weights, [part.predictions.X for part in parts], 1)
    inputs = (
        part.inputs for part in parts if part.inputs is not None and part.inputs.shape[1] == preprocessor.column_count
    )
    return HeldOutRows(replace(parts[0].predictions, X=scores), next(inputs, None))


def _train_new_members(trainer: _EnsembleTrainer) -> tuple[list[TrainingRun], list[Member], Checkpoint]:
    recipes = _select_first_recipes(trainer.table, member_count := trainer.config.n_members)
    runs = [trainer.prepare_run(recipe, k, 0) for k, recipe in enumerate(recipes)]
    checkpoint = trainer.open_checkpoint(runs[0])
    networks = trainer.train_wave(checkpoint, runs, [run.extend_network(None) for run in runs], shares_fold=True)
    weights, factor = _weigh_recipes(runs, networks)
    repeat_count = 0 if trainer.reporter.is_stopped else member_count and member_count - len(recipes)
    if repeats := _select_repeats(recipes, weights, repeat_count):
        later = [trainer.prepare_run(recipes[k], len(recipes) + n, n + 1) for n, k in enumerate(repeats)]
        networks += trainer.train_wave(
            checkpoint, later, [run.extend_network(None) for run in later], shares_fold=False
        )
        runs += later
    indices = [*range(len(recipes)), *repeats]
    shares = factor * weights / np.bincount(indices)
    members = [
        Member(network, run.plan, float(shares[k]), recipes[k].name, max(0, n + 1 - len(recipes)))
        for n, (network, run, k) in enumerate(zip(networks, runs, indices, strict=True))
    ]
    return runs, members, checkpoint


def _continue_members(
    trainer: _EnsembleTrainer, previous: tuple[Member, ...]
) -> tuple[list[TrainingRun], list[Member], Checkpoint]:
    runs = [trainer.prepare_run(RECIPES[member.recipe], k, member.fold) for k, member in enumerate(previous)]
    checkpoint = trainer.open_checkpoint(runs[0])
    networks = trainer.train_wave(checkpoint, runs, [member.network for member in previous], shares_fold=False)
    triples = zip(previous, networks, runs, strict=True)
    return runs, [replace(m, network=network, plan=run.plan, state=None) for m, network, run in triples], checkpoint


def fit_ensemble(
    data: TrainingData, table: TableFit | None, config: NetworkConfig, saved: SavedRun | None, previous: Ensemble | None
) -> NetworkFit:
    """The heaviest member comes first."""
    trainer = _EnsembleTrainer(data, table, config, saved, [], EpochReporter(config.callbacks or ()))
    runs, members, checkpoint = (
        _continue_members(trainer, previous.members) if previous else _train_new_members(trainer)
    )
    checkpoint.discard()
    order = sorted((k for k, member in enumerate(members) if member.weight), key=lambda k: -members[k].weight)
    preprocessor, heaviest = table.preprocessor if table else data.preprocessor, members[order[0]]
    if table and not any(RECIPES[members[k].recipe].uses_statistics for k in order):
        preprocessor = table.preprocessor.without_statistics()
    state, ensemble = (
        trainer.states[order[0]].with_best_network(heaviest.network),
        Ensemble(tuple(members[k] for k in order)),
    )
    return NetworkFit(state, heaviest.plan, preprocessor, ensemble, _score_held_out_rows(runs, members, preprocessor))
