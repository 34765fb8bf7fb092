"""One copy of a network under training: its weights and optimizer state, and the minibatch step that changes them."""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from bochner.backends.protocol import Backend
from bochner.engine.thread_team import ThreadTeam
from bochner.nets.compiled_gradients import create_backpropagation
from bochner.nets.gradients import Dropout
from bochner.nets.losses import compute_loss_and_gradient
from bochner.nets.plan import TrainingPlan
from bochner.nets.schedule import StepScalars
from bochner.nets.state import TrainState
from bochner.types import Array, Matrix

ReplicaArrays = tuple[Array, dict[str, Array], Array]  # the parameters, the optimizer state and the metric sums


class Minibatch(NamedTuple):
    X: Matrix
    y: Array
    share: Array  # each row's weight in the loss


class StepKind(NamedTuple):
    """The work that only some steps do."""

    updates_covariances: bool
    updates_average: bool


class Replica:
    def __init__(self, plan: TrainingPlan, state: TrainState, backend: Backend, shard_count: int) -> None:
        network, self._frozen_count = state.network, state.frozen_block_count
        self._plan, self._loss, self._backend, self.shard_count = plan, plan.objective, backend, shard_count
        self.parameters, self.metric_sums = (
            backend.from_host(network.parameters),
            backend.from_host(0 * state.metric_sums),
        )
        self.optimizer_state = {name: backend.from_host(array) for name, array in state.optimizer_state.items()}
        self.eigenbases = {name: backend.from_host(array) for name, array in state.eigenbases.items()}
        self._optimizer = plan.build_optimizer(network.shapes[self._frozen_count :])
        self._matrix_states = self._optimizer.split_state(self.optimizer_state, self.eigenbases)
        self._gradients = create_backpropagation(
            network, self.parameters, plan.batch_size, shard_count, self._frozen_count
        )
        self._embeddings = None if self._frozen_count else network.input_layer.embeddings
        self._embedding_gradient = backend.xp.zeros_like(self.parameters[: network.embedding_size])
        if (average := self.optimizer_state.get("average")) is not None:
            self._average_matrices = network.get_matrices(average)

    def export_arrays(self) -> ReplicaArrays:
        to_host = self._backend.to_host
        optimizer_state = {name: to_host(array) for name, array in self.optimizer_state.items()}
        return to_host(self.parameters), optimizer_state, to_host(self.metric_sums)

    def run_step(self, team: ThreadTeam, kind: StepKind, batch: Minibatch, scalars: StepScalars, seeds: Any) -> None:
        """Compute the gradient by shards and then step by layers, each on the team. `seeds` has a row per shard."""
        shard_count = min(self.shard_count, row_count := len(batch.y))
        bounds = list(pairwise(row_count * k // shard_count for k in range(shard_count + 1)))

        def compute_shard(index: int) -> tuple[float, float]:
            X, y, share = (part[slice(*bounds[index])] for part in batch) if shard_count > 1 else batch
            dropout = Dropout(self._plan.dropout, self._plan.category_dropout, seeds[index])
            to_score_gradient = partial(compute_loss_and_gradient, self._loss, y=y, weight=share)
            return self._gradients.compute_shard(index, X, to_score_gradient, dropout)

        losses, correct = zip(*team.map(compute_shard, range(shard_count)), strict=True)
        for index, value in enumerate([abs(batch.share).sum(), sum(losses), sum(correct)]):
            self.metric_sums[index] += value
        # Not an attribute: that reference cycle would keep each round's arrays until a garbage collection.
        trained = range(self._frozen_count, len(self._gradients.matrices))
        updates: list[Any] = [partial(self._update_matrix, index) for index in trained]
        updates += [self._update_embeddings] if self._embeddings else []
        team.map(lambda update: update(kind, scalars, shard_count), updates)

    def _update_matrix(self, index: int, kind: StepKind, scalars: StepScalars, shard_count: int) -> None:
        W, G = self._gradients.matrices[index], self._gradients.sum_matrix_gradient(index, shard_count)
        if self._plan.l2:  # eq. 13 and 19 penalize the weights but not the biases
            G[:, :-1] += self._plan.l2 * W[:, :-1]
        self._optimizer.step(W, G, self._matrix_states[index - self._frozen_count], scalars, kind.updates_covariances)
        self._gradients.refresh_matrix(index)
        if kind.updates_average:
            self._update_average(self._average_matrices[index], W, scalars)

    def _update_embeddings(self, kind: StepKind, scalars: StepScalars, shard_count: int) -> None:
        assert self._embeddings is not None
        shards = [shard.embeddings for shard in self._gradients.shards[:shard_count] if shard.embeddings]
        self._embeddings.step(self.parameters, self._embedding_gradient, self.optimizer_state, shards, scalars)
        self._gradients.refresh_embeddings()
        if kind.updates_average:
            size = self._embeddings.parameter_count
            self._update_average(self.optimizer_state["average"][:size], self.parameters[:size], scalars)

    def _update_average(self, average: Array, weights: Array, scalars: StepScalars) -> None:
        self._backend.apply_axpby(average, weights, 1 - scalars.average_rate, scalars.average_rate)
