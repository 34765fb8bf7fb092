"""The two passes over the rows of a primal solve: the moments, and the gradient for CG."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from bochner.backends.dispatch import get_backend
from bochner.context import get_context
from bochner.data.blocks import Block, coalesce_blocks
from bochner.data.collection import BlockCollection
from bochner.data.device_passes import DeviceRows, keep_on_device
from bochner.data.folds import get_fold_keys
from bochner.engine.devices import get_driver_device
from bochner.features.maps import FeatureMap
from bochner.preprocessing.training_data import get_sample_weight, get_targets
from bochner.stats.moments import FLUSH_ROWS, Moments
from bochner.types import Array

NO_FOLD_EDGES = np.empty(0)
_DEVICE_TASK_ROWS_PER_FEATURE = 64
GradientPass = Callable[[Array, bool], Array]  # of the weights, and whether the targets count or are zero


@dataclass(frozen=True)
class _MomentsStep:
    features: FeatureMap
    shift: Array
    dtype: Any
    edges: Array
    device: str
    is_approximate: bool
    is_packed: bool

    def __call__(self, blocks: Iterator[Block]) -> list[Any]:
        folds: list[Moments] = []
        fold_count = len(self.edges) + 1
        for block in coalesce_blocks(blocks, FLUSH_ROWS * fold_count, keeps_sparsity=self.device == "cpu"):
            output_count = get_targets(block).shape[1]
            folds = folds or [Moments.create_empty(self.shift, output_count, self.device) for _ in range(fold_count)]
            indices = np.searchsorted(self.edges, get_fold_keys(block), "right") if fold_count > 1 else None
            for k, fold in enumerate(folds):
                own = block if indices is None else block[np.flatnonzero(indices == k)]
                arguments = own.X, get_targets(own), own.weight, self.dtype, self.is_approximate
                folds[k] = fold.accumulate_rows(self.features, *arguments)
        return [fold.pack() if self.is_packed else fold for fold in folds]


def _add_fold_moments(left: list[Any], right: list[Any]) -> list[Any]:
    return [a + b for a, b in zip(left, right, strict=True)]


def sum_moments(
    rows: BlockCollection,
    features: FeatureMap,
    shift: Array,
    dtype: Any,
    title: str,
    edges: Array = NO_FOLD_EDGES,
    share: float = 1,
    *,
    device: str = "cpu",
    is_approximate: bool = False,
    stays_on_device: bool = False,
) -> list[Moments]:
    """The moments of each fold, the folds being the ranges of fold keys between `edges`.

    `share` is the part of the rows that is expected to survive their edits. With `stays_on_device`, the result is on
    the driver's device, if it has one.
    """
    target = get_driver_device(device) if stays_on_device else "cpu"
    is_packed = target == "cpu" or get_context().checkpoint_directory is not None
    step, width = _MomentsStep(features, shift, dtype, edges, device, is_approximate, is_packed), features.n_components
    if device == "cpu":
        folds = rows.reduce(
            step,
            _add_fold_moments,
            flops_per_row=share * (width**2 + features.flops_per_row),
            task_rows=int(max(FLUSH_ROWS, 4 * width) * (len(edges) + 1) / share),
            title=title,
            resumable=True,
        )
    else:
        task_rows = int(_DEVICE_TASK_ROWS_PER_FEATURE * width / share)
        folds = DeviceRows(rows, device).reduce(step, _add_fold_moments, title=title, task_rows=task_rows)
    return [Moments.unpack(folds.pop(0), shift).to_device(target) for _ in range(len(folds))] if is_packed else folds


def _compute_negative_gradient(
    features: FeatureMap, weights: Array, with_targets: bool, blocks: Iterator[Block]
) -> Array:
    def compute_block_gradient(block: Block) -> Array:
        backend, Y = get_backend(block.X), get_targets(block)
        v, Y = backend.asarray(get_sample_weight(block)), Y if with_targets else backend.xp.zeros_like(Y)
        return features.compute_negative_gradient(block.X, Y, v, backend.get_constant(weights))

    total = reduce(operator.add, map(compute_block_gradient, blocks))
    return get_backend(total).to_host(total)


@contextmanager
def open_gradient_passes(
    rows: BlockCollection, features: FeatureMap, dtype: Any, flops_per_row: float, device: str
) -> Iterator[GradientPass]:
    """The function that sums [Φ 1]ᵀ V (Y − [Φ 1] weights) over `rows`, which are sent to their executor once."""

    def run_pass(reduce_rows: Any, weights: Array, with_targets: bool) -> Array:
        step = partial(_compute_negative_gradient, features, weights, with_targets)
        return reduce_rows(step, operator.add, title="Refining")

    if device == "cpu":
        rows = rows.scatter_partitions(rows.select_executor(flops_per_row))
        yield partial(run_pass, partial(rows.reduce, flops_per_row=flops_per_row, resumable=True))
    else:
        with keep_on_device(rows, device, np.dtype(dtype).itemsize) as device_rows:
            yield partial(run_pass, device_rows.reduce)
