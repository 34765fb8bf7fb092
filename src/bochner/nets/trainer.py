"""Minibatch training as a sequence of rounds, each of which turns one saveable state into the next."""

import uuid
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import Any

import numpy as np

from bochner.data.blocks import Block
from bochner.data.folds import find_holdout_key, get_fold_keys
from bochner.engine.devices import release_device_memory, select_device_executor
from bochner.engine.executors import Executor, get_local_executor
from bochner.engine.progress import track_progress
from bochner.engine.resources import use_single_threaded_blas
from bochner.engine.rounds import create_round_runner
from bochner.engine.thread_team import get_thread_team
from bochner.errors import BochnerError, InterruptedJobError
from bochner.nets.batches import BatchLoader
from bochner.nets.local_sgd import LocalSgd
from bochner.nets.network import NeuralNetwork
from bochner.nets.plan import TrainingPlan
from bochner.nets.sampler import clear_cache
from bochner.nets.spans import SpanTrainer
from bochner.nets.sparse_embeddings import SparseEmbeddings
from bochner.nets.state import TrainState
from bochner.nets.validation import (
    PROBE_ROWS,
    DivergenceMonitor,
    ValidationScorer,
    compute_validation_metrics,
    score_on_team,
)
from bochner.preprocessing.training_data import TrainingData, get_sample_weight, get_targets
from bochner.store.chunks import compute_checksum
from bochner.types import Array

_MAX_VALIDATION_BYTES = 128 << 20
_RUN_AHEAD_MIN_EPOCH_FLOPS = 1e10


@dataclass(frozen=True)
class _TrainingScan:
    checksum: int
    row_count: int
    total_weight: float
    validation_blocks: list[Block]

    @classmethod
    def from_block(cls, training_key_limit: float, kept_key_limit: float, block: Block) -> "_TrainingScan":
        cells = [block.X] if isinstance(block.X, np.ndarray) else [block.X.data, block.X.indices]
        parts = (a.tobytes() for a in [*cells, get_targets(block), get_sample_weight(block)])
        fold_keys = get_fold_keys(block)
        training, kept = fold_keys < training_key_limit, block[np.flatnonzero(fold_keys >= kept_key_limit)]
        return cls(
            sum(map(compute_checksum, parts)),
            int(training.sum()),
            np.abs(get_sample_weight(block)[training]).sum(),
            [kept],
        )

    def merge(self, other: "_TrainingScan") -> "_TrainingScan":
        return _TrainingScan(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


def find_validation_key(data: TrainingData, sample: Block, plan: TrainingPlan) -> float:
    """Rows with this fold key or a higher one validate."""
    if data.fold_rule:
        return data.fold_rule.validation_min_key
    if plan.validation_fraction and data.rows.split_strategy == "group":  # few groups are not spread evenly
        return find_holdout_key(sample, plan.validation_fraction) or np.inf
    return 1 - plan.validation_fraction if plan.validation_fraction else np.inf


class Trainer:
    """`examples` are in random order within each segment. `bias` holds the scores of the best constant model."""

    def __init__(
        self,
        examples: TrainingData,
        sample: Block,
        plan: TrainingPlan,
        bias: Array,
        dtype: type,
        scorer: ValidationScorer | None = None,
        device: str = "cpu",
    ) -> None:
        self._device, self._dtype = device, dtype
        self._encoded_bytes = len(examples) * (np.dtype(dtype).itemsize * examples.input_count + 8 * len(bias) + 8)
        self._plan, self._encoding, self._run_id = plan, examples.build_transforms(dtype), uuid.uuid4().hex
        self._validation_min_key = kept_key_limit = find_validation_key(examples, sample, plan)
        if examples.rows.split_strategy != "group":
            kept_key_limit = max(
                kept_key_limit, 1 - _MAX_VALIDATION_BYTES / (4 * examples.row_cell_count * len(examples))
            )
        step = partial(_TrainingScan.from_block, self._validation_min_key, kept_key_limit)
        survey = examples.encode_rows(dtype).map_reduce(step, _TrainingScan.merge, title="Setting rows aside")
        self.checksum, self._training_row_count = survey.checksum, survey.row_count
        self._mean_weight = survey.total_weight / max(1, survey.row_count) or 1.0
        self.validation_block, self._scorer = Block.concatenate(survey.validation_blocks), scorer
        if examples.validation:  # all members of an ensemble draw the same sample
            self.validation_block = examples.load_validation_block(dtype, 0)
            self.checksum += _TrainingScan.from_block(np.inf, np.inf, self.validation_block).checksum
        probe = sample[np.flatnonzero(get_fold_keys(sample) < self._validation_min_key)[:PROBE_ROWS]]
        self._rows, self._monitor = examples.rows, DivergenceMonitor(probe, plan.objective, bias)

        batches = max(1, round(survey.row_count / (plan.batch_size * plan.n_replicas)))
        self._rounds_per_epoch = ceil(batches / plan.round_steps)
        self._round_steps = round(batches / self._rounds_per_epoch)

    def run(self, state: TrainState, is_checkpointed: bool = False) -> Generator[TrainState]:
        """Yield states until one `is_done`, at least at the end of each epoch."""
        plan, thread_count = self._plan, get_local_executor().get_total_threads()
        flops_per_row = 3 * state.network.count_flops(plan.batch_size)
        executor = self.select_executor(flops_per_row * plan.epochs, plan.n_replicas)
        runs_ahead = flops_per_row * self._training_row_count > _RUN_AHEAD_MIN_EPOCH_FLOPS
        try:
            yield from self._train(state, executor, thread_count, runs_ahead, is_checkpointed)
        finally:
            self.release_caches(executor)

    def run_in_task(self, state: TrainState, thread_count: int) -> Generator[TrainState]:
        """Yield the state after each round. The caller releases the caches."""
        return self._train(state, Executor(), thread_count, runs_ahead=False, is_checkpointed=False)

    def _train(
        self, state: TrainState, executor: Executor, thread_count: int, runs_ahead: bool, is_checkpointed: bool
    ) -> Generator[TrainState]:
        plan = self._plan
        if self._device != "cpu" and isinstance(state.network.input_layer.embeddings, SparseEmbeddings):
            raise BochnerError(
                "This network embeds wide sparse rows, so its training continues only with device='cpu'."
            )
        loader = BatchLoader(
            encoding=self._encoding,
            validation_min_key=self._validation_min_key,
            mean_weight=self._mean_weight,
            step_count=self._round_steps,
            input_width=state.network.input_layer.output_width,
            dtype=self._dtype,
            encoded_bytes=self._encoded_bytes,
            run_id=self._run_id,
            cache_bytes=executor.cache_bytes,
        )
        keeps_average = bool(len(self.validation_block))
        program = LocalSgd(plan, loader, self._monitor, self._rounds_per_epoch, keeps_average, self._device)
        round_rows = self._training_row_count / self._rounds_per_epoch
        total = (plan.epochs - state.epoch) * self._training_row_count - state.round_index * round_rows
        with track_progress("Training", total) as advance, use_single_threaded_blas():
            spans = SpanTrainer(
                program,
                create_round_runner(program, executor, thread_count),
                self._rows.scatter_partitions(executor).partitions,
                first_epoch_index=len(state.history) - state.epoch,
                report_round=partial(advance, round_rows),
                runs_ahead=runs_ahead,
                is_checkpointed=is_checkpointed,
            )
            with closing(spans):
                yield from self._iter_states(state, spans, thread_count)

    def select_executor(self, flops_per_row: float, task_count: int) -> Executor:
        if self._device != "cpu":
            return select_device_executor()
        if task_count > 1 or not self._rows.is_local:
            return self._rows.select_executor(flops_per_row)
        return get_local_executor()

    def release_caches(self, executor: Executor) -> None:
        if self._device != "cpu":
            release_device_memory(executor, self._run_id)
        if self._rows.storage_kind != "memory":
            with suppress(InterruptedJobError):
                executor.run_on_all_workers(clear_cache)

    def _iter_states(self, state: TrainState, spans: SpanTrainer, thread_count: int) -> Iterator[TrainState]:
        """Validation changes no weight, so the next span starts before it."""
        if not state.is_done:
            wait_for_span = spans.start(state)
        while not state.is_done:
            trained = replace(wait_for_span(), history=state.history, best_snapshot=state.best_snapshot)
            ends_epoch = trained.round_index == self._rounds_per_epoch
            state = trained.begin_next_epoch() if ends_epoch else trained
            if state.epoch < self._plan.epochs:
                wait_for_span = spans.start(state)
            yield (state := self._validate_epoch(state, trained.metric_sums, thread_count) if ends_epoch else state)

    def score_validation_rows(self, network: NeuralNetwork, thread_count: int | None = None) -> Array:
        team = get_thread_team(thread_count or get_local_executor().get_total_threads())
        return score_on_team(network, self.validation_block.X, team)

    def _validate_epoch(self, state: TrainState, metric_sums: Array, thread_count: int) -> TrainState:
        plan, network, held, best = self._plan, state.network, self.validation_block, state.best_snapshot
        loss, accuracy = (metric_sums[1:] / (metric_sums[0] or 1)).tolist()
        record: dict[str, Any] = {"epoch": len(state.history) + 1, "loss": loss, "accuracy": accuracy}
        if get_sample_weight(held).any():
            # While the rate is high the running average is far better than the weights themselves.
            candidates = (network.parameters, state.optimizer_state["average"])
            scores = (self.score_validation_rows(replace(network, parameters=p), thread_count) for p in candidates)
            results = (compute_validation_metrics(own, plan.objective, held, self._scorer) for own in scores)
            (error, metrics), parameters = min(zip(results, candidates, strict=True), key=lambda pair: pair[0][0])
            record |= metrics
            if best is None or error < best[0]:
                best = (error, state.epoch, parameters)
        if get_targets(held).ndim > 1:
            record = {name: value for name, value in record.items() if "accuracy" not in name}
        stalled = best is not None and state.epoch - best[1] >= plan.patience
        return replace(
            state,
            best_snapshot=best,
            history=(*state.history, record | {"recoveries": state.recovery_count}),
            is_done=state.epoch >= plan.epochs or stalled or (plan.tol is not None and loss < plan.tol),
        )
