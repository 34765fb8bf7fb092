"""Buffers that outlive a step. Fresh arrays of this size would cost a page fault for every 4 kB."""

import threading
from collections.abc import Hashable
from typing import Any

import numpy as np

from bochner.types import Array

_ALIGNMENT = 64


class BufferPool(threading.local):
    """Each thread sees its own buffers."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Array] = {}

    def __call__(self, name: Hashable, rows: int, columns: int, dtype: np.dtype[Any]) -> Array:
        size = rows * columns * dtype.itemsize
        memory = self._buffers.get(name)
        if memory is None or len(memory) < size:
            memory = np.empty(size + size // 8 + _ALIGNMENT, np.uint8)
            memory = self._buffers[name] = memory[-memory.ctypes.data % _ALIGNMENT :]
        return np.ndarray((rows, columns), dtype, memory)


get_buffer = BufferPool()
