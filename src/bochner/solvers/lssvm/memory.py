"""Upper bounds on the float64 values that each phase of an LS-SVM fit holds at once."""

from bochner.data.blocks import compute_rows_per_block
from bochner.engine.memory import ProblemSize
from bochner.solvers.lssvm import gamma_search
from bochner.solvers.lssvm.calibration import MIN_CALIBRATION_ROWS
from bochner.solvers.lssvm.matrix_free import compute_preconditioner_rank
from bochner.solvers.lssvm.primal import count_calibration_rows
from bochner.stats.moments import FLUSH_ROWS

_CALIBRATION_VALUES_PER_SCORE = 36  # six ramps for each score, in six arrays


def count_selection_values(size: ProblemSize, width: int) -> float:
    """The sample with its folds, the moments of each fold, and the features of the validation rows."""
    row_count = min(size.row_count, gamma_search.count_sample_rows(width, size.row_cell_count))
    row_values = 4 * row_count * (size.row_cell_count + size.output_count)
    if row_count <= gamma_search.LEAVE_ONE_OUT_MAX_ROWS:
        return row_values + row_count * (2 * width + 5 * row_count + 50 * size.output_count)
    width = gamma_search.count_fine_components(width)
    return row_values + 12 * (width + size.output_count) ** 2 + 0.5 * row_count * width


def count_primal_values(size: ProblemSize, width: int, fold_count: int, thread_count: int) -> float:
    """The larger of the reduction, with moments in tasks and waiting to merge, and the scoring of a sample."""
    row_width = size.row_cell_count + size.output_count
    moments = (width + size.output_count) ** 2
    task_rows = min(size.row_count, fold_count * FLUSH_ROWS, compute_rows_per_block(size.row_cell_count))
    sample_rows = min(size.row_count, count_calibration_rows(size.row_count, width, size.row_cell_count))
    reduction = (fold_count * (thread_count + 3) + 2) * moments + (
        4 * thread_count * task_rows + sample_rows
    ) * row_width
    return max(reduction, 3 * moments + 5 * sample_rows * row_width)


def count_dual_values(size: ProblemSize, width: int, alpha_count: int) -> float:
    """The dense kernel matrix with its factor, and `width` features of each row."""
    row_count = size.row_count
    row_width = 2 * width + 3 * size.row_cell_count + (6 + 3 * alpha_count) * size.output_count
    return row_count * (row_width + row_count * (5 if alpha_count > 1 else 2.5))


def count_matrix_free_values(size: ProblemSize, thread_count: int) -> float:
    """The preconditioner, and the vectors of CG and of each running task."""
    rank = compute_preconditioner_rank(size.row_count)
    return size.row_count * (3 * size.row_cell_count + rank + (16 + 2 * thread_count) * size.output_count) + 4 * rank**2


def count_calibration_values(size: ProblemSize) -> float:
    return _CALIBRATION_VALUES_PER_SCORE * min(size.row_count, MIN_CALIBRATION_ROWS) * size.output_count


def count_device_values(size: ProblemSize, width: int, fold_count: int) -> float:
    """The moments of a task and of one merge, the factor with its workspace, a tile with its angles, and a block."""
    side, block_rows = width + size.output_count, min(size.row_count, compute_rows_per_block(size.input_count))
    return (2 * fold_count + 2) * side**2 + 2 * side * min(size.row_count, FLUSH_ROWS) + block_rows * size.input_count
