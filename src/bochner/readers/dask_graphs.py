"""Making a user's Dask graph return the same rows in the same order in every computation.

Dask's disk shuffle, the default without a client, appends input partitions in the order in which their tasks finish.
Its other shuffles keep the order of the input partitions, and here the disk shuffle is made to do the same.
"""

import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import dask
import dask.array as da
from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.sizeof import sizeof
from dask.utils import key_split

from bochner.errors import BochnerError

Graph = Mapping[Any, Any]
_BATCH_BYTES, _BATCH_GROWTH = 128 << 20, 4
_APPEND_PREFIX = "shuffle-partition-"
_SHUFFLE_OUTPUTS = {"diskshuffle", "taskshuffle", "simpleshuffle", "p2pshuffle", "hashjoinp2p"}


def replace_array_tasks(array: Any, rewrite: Callable[[Graph], Graph]) -> Any:
    """Return `array` with the tasks that `rewrite` returns for each materialised layer. Its keys do not change."""
    layers = dict(array.dask.layers)
    for name, layer in array.dask.layers.items():
        if isinstance(layer, MaterializedLayer) and (tasks := rewrite(layer)):
            layers[name] = MaterializedLayer({**layer, **tasks}, annotations=layer.annotations)
    return da.Array(HighLevelGraph(layers, array.dask.dependencies), array.name, array.chunks, meta=array._meta)


def order_shuffles(graph: Graph, reverse: bool = False) -> Graph:
    """Return replacements for the appending tasks of each disk shuffle, each depending on the previous one."""
    keys = sorted((key for key in graph if _is_append(key)), reverse=reverse)
    previous: dict[str, Any] = {}
    tasks = {}
    for key in keys:
        task = graph[key]
        if isinstance(task, tuple) and task[0] is _run_after:  # already ordered
            task = task[2]
        tasks[key], previous[key[0]] = (_run_after, previous.get(key[0]), task), key
    return tasks


def _is_append(key: Any) -> bool:
    return isinstance(key, tuple) and key[0].startswith(_APPEND_PREFIX)


def _run_after(previous: Any, result: Any) -> Any:
    return result


def _to_delayed(graph: Graph, keys: Sequence[Any]) -> list[Delayed]:
    layer = f"bochner-input-{uuid.uuid4().hex}"
    shared = HighLevelGraph.from_collections(layer, graph, dependencies=())
    return [Delayed(key, shared, layer=layer) for key in keys]


def to_partitions(frame: Any) -> list[Delayed]:
    """Return the partitions of a Dask frame or series, with a reproducible row order."""
    optimized = frame.optimize()
    graph = optimized.__dask_graph__()
    return _to_delayed({**graph, **order_shuffles(graph)}, optimized.__dask_keys__())


def compute_in_batches(partitions: Sequence[Delayed]) -> Iterator[Any]:
    """Yield each computed pandas partition. A shuffle runs once per computation, so each takes as many as fit."""
    start, count = 0, 1
    while start < len(partitions):
        batch = dask.compute(*partitions[start : start + count])
        start += count
        largest_bytes = max(1, *map(sizeof, batch))
        count = max(1, min(_BATCH_GROWTH * count, _BATCH_BYTES // largest_bytes))
        yield from batch


def align_partitions(frames: Sequence[Any]) -> list[Delayed]:
    """Return a tuple for each partition of co-aligned frames.

    The frames become one expression. Optimized separately, they may be partitioned and shuffled differently.
    """
    import dask.dataframe as dd

    options = {"meta": (None, object), "enforce_metadata": False, "align_dataframes": False}
    return to_partitions(dd.map_partitions(_make_tuple, *frames, **options))


def _make_tuple(*partitions: Any) -> tuple[Any, ...]:
    return partitions


def is_co_aligned(first: Any, second: Any) -> bool:
    """Whether two Dask frames or series derive from one frame by operations on single partitions."""
    from dask.dataframe.dask_expr import _expr

    # Dask also counts two reads of the same files as co-aligned, but may partition them differently.
    first_keys, second_keys = ({node._name for node in frame.expr.walk()} for frame in (first, second))
    return not first_keys.isdisjoint(second_keys) and bool(_expr.are_co_aligned(first.expr, second.expr))


def to_blocks(arrays: Sequence[Any]) -> list[list[Delayed]]:
    """Return the blocks of arrays chunked by rows, optimized together so that shared tasks run once."""
    keys = [list(dask.core.flatten(array.__dask_keys__())) for array in arrays]
    graph = arrays[0].__dask_optimize__(HighLevelGraph.merge(*(array.dask for array in arrays)), keys)
    return [_to_delayed(graph, own) for own in keys]


def _iterate_keys(array: Any) -> Iterator[Any]:
    for layer in array.dask.layers.values():
        yield from layer if isinstance(layer, MaterializedLayer) else ()


def require_stable_order(array: Any, name: str) -> None:
    """Raise if the values of `array` depend on task order. After a sort by a unique key, for example, they do not."""
    if not any(map(_is_append, _iterate_keys(array))):
        return
    reversed_array = replace_array_tasks(array, lambda graph: order_shuffles(graph, reverse=True))
    forward, backward = (
        dask.compute(*map(dask.delayed(tokenize), variant.to_delayed().ravel())) for variant in (array, reversed_array)
    )
    if forward != backward:
        raise BochnerError(
            f"The row order of {name} differs between computations, because Dask shuffles it on disk (merge, shuffle, "
            "set_index or sort_values), so its rows cannot be matched with others by position. Call .persist() on the "
            "frame first, or set Dask's dataframe.shuffle.method to 'tasks'."
        )


def require_same_order(X: Any, other: Any, name: str) -> None:
    """Raise if the rows of two Dask arrays cannot be paired by position, because they were shuffled differently."""
    first_keys, second_keys = (
        {k for k in _iterate_keys(array) if key_split(k) in _SHUFFLE_OUTPUTS} for array in (X, other)
    )
    if not (first_keys and second_keys):
        require_stable_order(X, "X")
        require_stable_order(other, name)
    elif Counter(map(key_split, first_keys)) != Counter(map(key_split, second_keys)) or (
        X.numblocks[0] == other.numblocks[0] and X.chunks[0] != other.chunks[0] and first_keys != second_keys
    ):
        raise BochnerError(
            f"X and {name} come from different Dask shuffles (merge, shuffle, set_index or sort_values), so their row "
            "orders differ. Pass both as columns of one Dask frame, or call .persist() on that frame first."
        )
