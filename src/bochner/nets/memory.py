"""The memory that training a network needs."""

from math import ceil

import numpy as np

from bochner.engine.devices import check_device
from bochner.engine.memory import ProblemSize, check_memory
from bochner.nets.optimizers import MAX_ROTATED_SIDE
from bochner.nets.plan import TrainingPlan
from bochner.nets.sparse_embeddings import SPARSE_EMBEDDING_WIDTH

_SAMPLE_ROWS = 2048


def check_network_memory(
    size: ProblemSize, widths: list[tuple[int, int]], plan: TrainingPlan, device: str, embeds_columns: bool
) -> None:
    """`widths` holds the linear and the output width of each block."""
    widest, first_width = max(map(max, widths)), SPARSE_EMBEDDING_WIDTH if embeds_columns else size.input_count
    embedding_count = embeds_columns * first_width * size.input_count

    def estimate_bytes(max_width: int, thread_count: int) -> float:
        linear, hidden = np.minimum(np.array(widths, float), max_width).T
        rows, columns = np.append(linear, size.output_count), np.append(first_width, hidden)
        sides = np.append(rows, columns)
        covariance_count = np.square(sides[sides <= MAX_ROTATED_SIDE]).sum() * (plan.optimizer == "soap")
        running_replicas = min(thread_count, plan.n_replicas)
        state_count = (rows @ columns + embedding_count) * (12 + 6 * running_replicas) + covariance_count * (
            8 + 2 * running_replicas
        )
        row_cell_count = sides.sum() - first_width + size.row_cell_count
        batch_count = 3 * running_replicas * min(plan.batch_size, size.row_count) * row_cell_count
        sample_count = 5 * min(_SAMPLE_ROWS, size.row_count) * row_cell_count
        validation_count = ceil(plan.validation_fraction * size.row_count) * (
            3 * size.row_cell_count + 6 * size.output_count
        )
        training_count = state_count + batch_count + validation_count
        return 4 * float(linear @ hidden + max(training_count, sample_count + 4 * rows @ columns))

    if device != "cpu":  # its graphs keep their own activations
        check_device(device, 2 * estimate_bytes(widest, 1), f"A layer width of {widest:,}")
    check_memory(estimate_bytes, widest, "a layer width of {:,}", size)
