"""Assigns an epoch's rows to replicas and rounds, each row exactly once.

A lane lays some blocks end to end in a fresh random order, and is cut into one equal slice for every round
of every replica. Segments were not shuffled with each other, so a round takes a slice of each lane.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bochner.backends.cpu.csr import to_csr_if_sparse
from bochner.data.blocks import Block
from bochner.data.collection import Partition
from bochner.engine.resources import release_memory

_MAX_SEGMENT_GROUPS = 8


@dataclass(frozen=True)
class PartitionSlice:
    """Rows `start` to `stop` of a block, in the epoch's order for that block."""

    partition_index: int
    start: int
    stop: int


class DistributedSampler:
    def __init__(self, parts: tuple[Partition, ...], seed: tuple[int, ...]) -> None:
        self._partitions_by_group: dict[int, list[int]] = {}
        lane_of = {
            segment: k % _MAX_SEGMENT_GROUPS for k, segment in enumerate(sorted({part.segment for part in parts}))
        }
        for index in np.random.default_rng(seed).permutation(len(parts)).tolist():
            self._partitions_by_group.setdefault(lane_of[parts[index].segment], []).append(index)
        self._row_offsets = {
            lane: np.cumsum([0, *(parts[i].row_count for i in order)])
            for lane, order in self._partitions_by_group.items()
        }

    def get_shard(self, number: int, count: int) -> list[PartitionSlice]:
        """The rows of share `number` out of `count`."""
        slices = []
        for lane, order in self._partitions_by_group.items():
            edges = self._row_offsets[lane]
            start, stop = (int(edges[-1]) * k // count for k in (number, number + 1))
            for k in range(np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges, stop)):
                slices.append(
                    PartitionSlice(order[k], max(start, edges[k]) - edges[k], min(stop, edges[k + 1]) - edges[k])
                )
        return slices


class BlockCache:
    """The blocks that this process read last, since consecutive rounds take slices of the same ones."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def open(self, run: str, index: int, part: Partition, most_bytes: int) -> Block:
        if isinstance(part.source, Block):
            return part.load()
        with self._lock:
            if (run, index) in self._blocks:
                self._blocks.move_to_end((run, index))
                return self._blocks[run, index][0]
        block = part.load()
        block = replace(block, X=(X := to_csr_if_sparse(block.X)), row=None, ids=None)
        with self._lock:
            self._blocks[run, index] = block, (X.nbytes if isinstance(X, np.ndarray) else 12 * X.nnz) + 16 * len(block)
            while len(self._blocks) > 2 and sum(size for _, size in self._blocks.values()) > most_bytes:
                self._blocks.popitem(last=False)
        return block

    def clear(self) -> None:
        with self._lock:
            self._blocks.clear()


block_cache = BlockCache()


def clear_cache() -> None:
    block_cache.clear()
    release_memory()
