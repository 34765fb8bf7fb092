"""Refusing a fit that cannot finish within the memory limit of the process that would run it."""

import sys
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass

from bochner.engine.resources import get_thread_count
from bochner.engine.selection import get_active_executor
from bochner.errors import BochnerError

_LIBRARY_BYTES = 370e6  # the interpreter, the imported libraries and the compiler
_THREAD_BYTES = 60e6  # the blocks that one task reads and encodes
_MIN_CHECKED_BYTES = 16e6  # a smaller estimate is within the error of the two constants above
_USABLE_FRACTION = 0.8  # a Dask worker pauses above this fraction of its limit


@dataclass(frozen=True)
class ProblemSize:
    row_count: int
    input_count: int  # encoded columns
    output_count: int = 1  # classes or targets
    sparse_row_cell_count: int = 0  # set for wide sparse rows

    @property
    def row_cell_count(self) -> int:
        return self.sparse_row_cell_count or self.input_count


def check_memory(
    estimate_bytes: Callable[[int, int], float], size: int, size_format: str, problem: ProblemSize
) -> None:
    """Raise `BochnerError` unless `estimate_bytes(size, thread_count)` fits beside the libraries.

    The message gives the largest size that fits, as `size_format.format(size)`.
    """
    if estimate_bytes(size, get_thread_count()) < _MIN_CHECKED_BYTES:
        return
    memory_limit, threads = get_active_executor().get_worker_resources()

    def estimate_limit(size: int) -> float:
        return (_LIBRARY_BYTES + threads * _THREAD_BYTES + estimate_bytes(size, threads)) / _USABLE_FRACTION

    if (required := estimate_limit(size)) <= memory_limit:
        return
    largest = bisect(range(min(size, sys.maxsize)), float(memory_limit), key=estimate_limit) - 1
    advice = f"The largest that fits is {size_format.format(largest)}."
    if largest < 1:
        advice = (
            f"No size fits with {problem.input_count:,} inputs, {problem.output_count:,} outputs and {threads} "
            "thread(s). Raise the memory limit, or use fewer threads."
        )
    raise BochnerError(
        f"{size_format.format(size)} needs about {required / 1e9:,.1f} GB of memory where it runs, and there are "
        f"{memory_limit / 1e9:,.1f}. {advice}"
    )
