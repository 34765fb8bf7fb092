"""The entry points of the networks: a fit in stacking phases, and an update from more rows."""

from collections import deque
from contextlib import closing
from dataclasses import replace

import numpy as np

from bochner.errors import BochnerError
from bochner.inputs.shuffle import shuffle_rows
from bochner.nets.checkpoints import Checkpoint, SavedRun, read_checkpoint
from bochner.nets.config import MAX_AUTOMATIC_ENSEMBLE_ROWS, NetworkConfig
from bochner.nets.ensemble import Ensemble
from bochner.nets.ensemble_fitting import fit_ensemble
from bochner.nets.epoch_reports import EpochReporter
from bochner.nets.plan import FULL_BATCH_MAX_ROWS, TrainingPlan
from bochner.nets.recipes import MODERATE
from bochner.nets.result import NetworkFit
from bochner.nets.state import TrainState
from bochner.nets.training_run import TrainingRun
from bochner.preprocessing.preprocessor import Preprocessor
from bochner.preprocessing.table import TablePreprocessor
from bochner.preprocessing.table_fitting import (
    MIN_TABLE_ROWS,
    TableFit,
    fit_table,
    needs_table_encoding,
    refit_statistics,
    supports_table_encoding,
)
from bochner.preprocessing.training_data import HeldOutRows, TrainingData

_MAX_PREQUENTIAL_ROWS = 3000


def fit_network(data: TrainingData, config: NetworkConfig, previous: NetworkFit | None = None) -> NetworkFit:
    """Train a new network or ensemble, or continue that of `previous`."""
    saved, statistics = read_checkpoint(config.checkpoint), data.rows.compute_statistics()
    is_format_1 = saved is not None and "robust scaling" not in saved[0]  # it had one network and plain scaling
    if is_format_1 and not previous:
        preprocessor = Preprocessor.from_rows(data.rows, statistics, scale=config.scale, robust=False)
        data = replace(data, preprocessor=preprocessor)
    sparse_row_cell_count = 0 if is_format_1 else data.rows.sparse_row_cell_count
    is_ensemble = bool(previous.ensemble) if previous else config.is_ensemble(data.size) and not is_format_1
    with shuffle_rows(data.rows, config.seed) as rows:
        data = replace(
            data, rows=replace(rows, cached_statistics=statistics, sparse_row_cell_count=sparse_row_cell_count)
        )
        table = None if is_format_1 else _fit_encoding(data, config, is_ensemble, previous is not None)
        if is_ensemble:
            return fit_ensemble(data, table, config, saved, previous.ensemble if previous else None)
        return _fit_single_network(data, table, config, saved, previous.state if previous else None, is_format_1)


def _fit_encoding(data: TrainingData, config: NetworkConfig, is_ensemble: bool, is_continued: bool) -> TableFit | None:
    if is_continued:  # the old statistics may hold these very rows' targets
        return refit_statistics(data, config.seed) if isinstance(data.preprocessor, TablePreprocessor) else None
    is_worthwhile = is_ensemble or len(data) > MAX_AUTOMATIC_ENSEMBLE_ROWS or needs_table_encoding(data)
    is_default = config.is_automatic and len(data) >= MIN_TABLE_ROWS and is_worthwhile
    if (is_default if config.embeddings is None else config.embeddings) and supports_table_encoding(data):
        return fit_table(data, config.seed, has_embeddings=True, bins_numbers=is_ensemble)
    return None


def _fit_single_network(
    data: TrainingData,
    table: TableFit | None,
    config: NetworkConfig,
    saved: SavedRun | None,
    start: TrainState | None,
    is_format_1: bool,
) -> NetworkFit:
    preprocessor = table.preprocessor if table else data.preprocessor
    encoded = replace(data, preprocessor=preprocessor)
    size = len(data), config.count_batch_row_cells(encoded.size), config.compute_data_ratio(encoded)
    plan = (config if is_format_1 else config.with_large_data_defaults(*size)).resolve(*size)
    plan = MODERATE.set_embedding_rates(plan) if table else plan
    network, history = (start.network, start.history) if start else (None, ())
    dtype = network.parameters.dtype.type if network else np.float64 if len(data) <= FULL_BATCH_MAX_ROWS else np.float32
    run = TrainingRun.prepare(data, table, config, plan, dtype)
    checkpoint = Checkpoint(config.checkpoint, run.describe() | ({} if is_format_1 else {"robust scaling": True}))
    resumed, reporter = checkpoint.restore(saved, config.resume), EpochReporter(config.callbacks or ())
    phases = [(len(network.blocks), 0)] if network else _plan_stacking_phases(config, len(data))
    for phase, (depth, frozen_count) in list(enumerate(phases))[resumed[0] if resumed else 0 :]:
        if resumed and phase == resumed[0]:
            state = resumed[1]
        else:
            state = replace(TrainState.from_network(run.extend_network(network, depth), frozen_count), history=history)
        with closing(run.trainer.run(state, is_checkpointed=config.checkpoint is not None)) as states:
            state = checkpoint.run_with_checkpoints(phase, state, reporter.iter_until_stopped(state, states))
        network, history = state.best_network, state.history
        if reporter.is_stopped:
            break
    if config.is_automatic and not is_format_1:
        state = state.with_best_network(run.calibrate(state.best_network))
    checkpoint.discard()
    return NetworkFit(state, run.plan, preprocessor, None, run.score_held_out_rows(state.best_network))


def update_network(data: TrainingData, config: NetworkConfig, previous: NetworkFit | None) -> NetworkFit:
    """One epoch at a constant rate, continuing from the optimizer's state."""
    if previous is None and ((config.n_members or 1) > 1 or config.embeddings):
        raise BochnerError("n_members and embeddings need all the first rows at once. Call fit before partial_fit.")
    with shuffle_rows(data.rows, config.seed) as rows:
        data = replace(data, rows=replace(rows, sparse_row_cell_count=data.rows.sparse_row_cell_count))
        if previous is None:
            return NetworkFit(*_run_one_epoch(data, config, None), data.preprocessor)
        sample = data.sample(_MAX_PREQUENTIAL_ROWS, config.seed)  # the model has not seen these rows yet
        held_out = HeldOutRows(replace(sample, X=(previous.ensemble or previous.state.network)(sample.X)), sample.X)
        if previous.ensemble is None:
            return NetworkFit(
                *_run_one_epoch(data, config, (previous.state, previous.plan)), data.preprocessor, None, held_out
            )
        members = []
        for member in previous.ensemble.members:
            own = replace(
                config,
                weight_decay=member.plan.weight_decay,
                dropout=member.plan.dropout,
                random_state=member.plan.random_state,
            )
            start = member.state or replace(TrainState.from_network(member.network), history=previous.state.history)
            state, plan = _run_one_epoch(data, own, (start, member.plan))
            members.append(replace(member, network=state.network, plan=plan, state=state))
        assert members[0].state is not None
        return NetworkFit(members[0].state, members[0].plan, data.preprocessor, Ensemble(tuple(members)), held_out)


def _run_one_epoch(
    data: TrainingData, config: NetworkConfig, previous: tuple[TrainState, TrainingPlan] | None
) -> tuple[TrainState, TrainingPlan]:
    optimizer = config.optimizer or (previous[1].optimizer if previous else None)
    one_epoch = replace(config, epochs=1, schedule="constant", validation_fraction=0, optimizer=optimizer)
    plan = replace(one_epoch, n_replicas=config.n_replicas or 1).resolve(
        len(data), config.count_batch_row_cells(data.size)
    )
    plan = replace(plan, learning_rate=config.learning_rate or plan.learning_rate / 3)
    if previous is None:
        run = TrainingRun.prepare(data, None, config, plan, np.float32)
        state = TrainState.from_network(run.extend_network(None))
    else:
        state, old = previous
        plan = replace(
            plan, category_dropout=old.category_dropout, knot_rate=old.knot_rate, category_rate=old.category_rate
        )
        run = TrainingRun.prepare(data, None, config, plan, state.network.parameters.dtype.type)
        # New rows may be harder than the last ones without any divergence.
        state = replace(state, epoch=0, is_done=False, min_loss=np.inf)
        if old.optimizer != plan.optimizer:
            state = replace(TrainState.from_network(state.network), history=state.history)
    return deque(
        EpochReporter(config.callbacks or ()).iter_until_stopped(state, run.trainer.run(state)), maxlen=1
    ).pop(), plan


def _plan_stacking_phases(config: NetworkConfig, row_count: int) -> list[tuple[int, int]]:
    """How many blocks the network has in each phase of training, and how many of them are frozen."""
    depth = len(config.get_block_widths(row_count))
    greedy = [(k + 1, k) for k in range(depth)] if config.stacking != "joint" and depth > 1 else []
    return greedy + [(depth, 0)] * (config.stacking != "frozen" or depth == 1)
