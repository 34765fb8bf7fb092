"""Random search through dask-ml: many candidates on few rows in memory, then the better third on more."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil
from operator import itemgetter
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator

from bochner.data.blocks import Block
from bochner.data.collection import BlockCollection
from bochner.data.folds import get_fold_keys
from bochner.engine.executors import Executor
from bochner.engine.selection import get_active_executor, use_executor
from bochner.models.supervised import SupervisedEstimator
from bochner.preprocessing.training_data import get_sample_weight, get_targets
from bochner.tuning.folds import FoldRange, split_fold, validate_on_folds
from bochner.tuning.trials import TIMEOUT_MESSAGE, Params, TrialLog, TrialRecord, rank_trials, run_trial
from bochner.types import Array, Matrix, to_dense

DEFAULT_TRIAL_COUNT = 27
FINALIST_COUNT = 3
_INITIAL_SUBSET_ROWS, _MAX_SUBSET_CELLS, _SUBSET_GROWTH_FACTOR, _PROMOTION_FRACTION = 4000, 1 << 24, 4, 1 / 3
_ERROR_MESSAGES = (None, TIMEOUT_MESSAGE, "the fit failed")


def _pack_sample(rows: BlockCollection, count: int, seed: int) -> Matrix:
    """A sample as one matrix: the fold key, the weight, the targets, then the features. Sparse rows stay sparse."""
    with use_executor(Executor()):
        block = rows.sample(count, seed)
    leading = np.column_stack([get_fold_keys(block), get_sample_weight(block), get_targets(block)])
    if sparse.issparse(block.X):
        return sparse.hstack([sparse.csr_array(leading), block.X], "csr")
    return np.hstack([leading, block.X])


@dataclass(frozen=True)
class _PassthroughSplitter:
    """A splitter that yields all the rows, which a candidate divides by their fold keys."""

    def split(self, X: Matrix, y: Any = None, groups: Any = None) -> Iterator[tuple[Array, Array]]:
        yield np.arange(X.shape[0]), np.arange(1)

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return 1


@dataclass(repr=False, eq=False)
class _TrialEstimator(BaseEstimator):
    """It never raises, since dask-ml would retry it for ever."""

    model: SupervisedEstimator
    rows_template: BlockCollection  # without parts
    fold_range: FoldRange
    deadline: float
    params: Params | None = None

    def fit(self, table: Matrix, y: Any = None) -> "_TrialEstimator":
        schema, columns = self.rows_template.schema, len(self.rows_template.schema.features)
        leading = to_dense(table[:, :-columns])
        y, weight = leading[:, 2].astype(np.int32) if schema.classes else leading[:, 2:], leading[:, 1]
        block = Block(table[:, -columns:], y, None if (weight == 1).all() else weight, leading[:, 0])
        with use_executor(Executor()):
            fold = split_fold(
                BlockCollection.from_block(block, schema, self.rows_template.split_strategy), self.fold_range
            )
            self.trial_ = run_trial(partial(validate_on_folds, self.model, self.params or {}, [fold]), self.deadline)
        return self


def _get_trial_value(name: str, candidate: _TrialEstimator, *_: Any) -> float:
    """dask-ml carries only numbers back."""
    value = candidate.trial_[name]
    if name == "error":
        return _ERROR_MESSAGES.index(value) if value in _ERROR_MESSAGES else len(_ERROR_MESSAGES) - 1
    return value or 0.0


def _run_randomized_search(candidate: _TrialEstimator, table: Any, asked: list[Params]) -> list[TrialRecord]:
    from dask_ml.model_selection import RandomizedSearchCV

    executor, names = get_active_executor(), ("loss", "score", "seconds", "error")
    search = RandomizedSearchCV(
        candidate,
        {"params": asked},
        n_iter=len(asked),
        scoring={name: partial(_get_trial_value, name) for name in names},
        cv=_PassthroughSplitter(),
        refit=False,
        iid=False,
        random_state=0,
        scheduler=getattr(executor, "client", "threads"),
        n_jobs=executor.get_total_threads(),
    ).fit(table)
    results, trials = search.cv_results_, []
    for params in asked:
        index = list(map(itemgetter("params"), results["params"])).index(params)
        trial: TrialRecord = {name: float(results[f"mean_test_{name}"][index]) for name in names}
        error = _ERROR_MESSAGES[int(trial["error"])]
        trials.append(trial | {"error": error} | ({"loss": None, "score": None} if error else {}))
    return trials


def run_successive_halving(
    model: SupervisedEstimator,
    rows: BlockCollection,
    span: FoldRange,
    candidates: list[Params],
    trials: TrialLog,
    deadline: float,
) -> list[Params]:
    """The last few candidates, best first. Each size of subset gets an equal share of the time."""
    if len(candidates) <= FINALIST_COUNT:
        return candidates
    from dask import delayed

    sizes, most = (
        [min(len(rows), _INITIAL_SUBSET_ROWS)],
        min(len(rows) / 2, _MAX_SUBSET_CELLS / rows.measure_sparsity().row_cell_count),
    )
    while 2 * sizes[-1] <= most and len(candidates) * _PROMOTION_FRACTION ** len(sizes) > FINALIST_COUNT:
        sizes.append(int(min(sizes[-1] * _SUBSET_GROWTH_FACTOR, most)))
    batch, like = (
        2 * get_active_executor().get_total_threads(),
        BlockCollection(rows.schema, (), split_strategy=rows.split_strategy),
    )
    for index, size in enumerate(sizes):
        end, found = time.time() + (deadline - time.time()) / (len(sizes) - index), []
        # Workers read a store's subset themselves, and again if it is lost.
        subset = (
            rows
            if rows.storage_kind == "store"
            else BlockCollection.from_block(rows.sample(size, 0), rows.schema, rows.split_strategy)
        )
        table = delayed(partial(_pack_sample, subset, size, 0), pure=False)()
        measure = partial(_run_randomized_search, _TrialEstimator(model, like, span, end), table)
        for start in range(0, len(candidates), batch):
            if time.time() < end:
                found += trials.run("subset", size, candidates[start : start + batch], measure)
        best = [trial["params"] for trial in rank_trials(found)] or candidates * (index > 0)
        candidates = best[: max(FINALIST_COUNT, ceil(len(best) * _PROMOTION_FRACTION))]
    return candidates[:FINALIST_COUNT]
