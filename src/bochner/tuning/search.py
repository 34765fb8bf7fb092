"""`tune`: validate the model as given, search for better, let the finalists meet it on equal terms, and refit."""

import time
from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any

import joblib
import numpy as np
from sklearn.base import clone

from bochner.data.blocks import Block
from bochner.data.collection import BlockCollection
from bochner.data.copies import group_copies
from bochner.docstrings import document
from bochner.engine.devices import check_device, use_device_workers
from bochner.engine.executors import Executor
from bochner.engine.memory import ProblemSize
from bochner.engine.progress import log_message, track_progress
from bochner.engine.selection import get_active_executor, use_executor
from bochner.errors import BochnerError, InterruptedJobError
from bochner.inputs.conversion import to_rows
from bochner.inputs.training import to_training_data, to_validation_rows
from bochner.models.base import VALIDATION_ARGUMENTS
from bochner.models.lssvm import LSSVMClassifier, LSSVMRegressor
from bochner.models.supervised import SupervisedEstimator
from bochner.nets.config import NetworkConfig
from bochner.serialization.file_format import FORMAT_2_PARAMETERS
from bochner.store.dataset import Split, get_split
from bochner.store.manifest import FOLD_KEY_ARRAY
from bochner.tuning import halving, widths
from bochner.tuning.folds import FOLD_COUNT, compute_fold_ranges, split_fold, validate_on_folds
from bochner.tuning.options import TuneOptions
from bochner.tuning.space import get_default_space, sample_params
from bochner.tuning.trials import TIMEOUT_MESSAGE, Params, TrialLog, TrialRecord, rank_trials, run_trial
from bochner.validation import validate_options

_TARGET_VALIDATION_ROWS = 3000
_PARALLEL_FITS_MAX_ROWS = 20_000  # one fit to so few cannot use several cores, so fits run side by side
_MIN_TUNING_ROWS = 20
_FORMAT_1_DEFAULTS = {"kernel": "rbf", "n_basis": 2048}


@document(
    "estimator: A fitted copy of `model`, whose `trials_` lists all that was tried.",
    model="classifier or regressor: Its parameters are the baseline.",
    checkpoint="str or path, default=None: Where the search saves its trials.",
    resume="bool, default=False: Whether to continue from `checkpoint`.",
    scoring="str, default=None: A scikit-learn scorer name, in place of the model's `scoring`.",
    **VALIDATION_ARGUMENTS,
    options="dict: `budget`, `trials`, `folds` and `space`.",
)
def tune[M: SupervisedEstimator](
    model: M,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    checkpoint: Any = None,
    resume: bool = False,
    scoring: str | None = None,
    X_val: Any = None,
    y_val: Any = None,
    sample_weight_val: Any = None,
    **options: Any,
) -> M:
    """Search for the best parameters on the training rows, and fit all of those rows with them.

    Examples
    --------
    >>> model = bochner.tune(bochner.LSSVMClassifier(n_basis=32), *bochner.susy_like(300), trials=10)
    >>> sorted(model.tuning_)
    ['params', 'seconds', 'verdict']
    """
    return tune_with_options(
        clone(model).set_params(scoring=scoring) if scoring else model,
        X,
        y,
        sample_weight,
        validate_options(TuneOptions, options),
        checkpoint and str(checkpoint),
        resume,
        {"X_val": X_val, "y_val": y_val, "sample_weight_val": sample_weight_val},
    )


def tune_with_options[M: SupervisedEstimator](
    model: M,
    X: Any,
    y: Any,
    weight: Any,
    options: TuneOptions,
    checkpoint: str | None,
    resume: bool,
    validation: dict[str, Any],
) -> M:
    """`validation` holds the arguments of `fit` for the user's validation rows."""
    if not isinstance(model, SupervisedEstimator):
        raise BochnerError(f"tune takes one of Bochner's classifiers or regressors, not {type(model).__name__}.")
    X, config = get_split(X, "train"), model.validate_config()
    base = clone(model).set_params(random_state=config.seed)
    if "checkpoint" in base.get_params():
        base.set_params(checkpoint=None, resume=False, warm_start=False, callbacks=None)
    rows, _ = to_rows(base.input_spec, X, y, weight, config.seed)
    rows = rows if isinstance(X, Split) else group_copies(rows, config.seed)
    if len(rows) < _MIN_TUNING_ROWS or getattr(base, "kernel", None) == "precomputed":
        raise BochnerError(f"Tuning takes at least {_MIN_TUNING_ROWS} rows, and no precomputed kernel.")
    held_out = None
    if validation.get("X_val") is not None:
        spec = to_training_data(base.input_spec, config, X, y, weight)[1]
        held_out = to_validation_rows(spec, rows.schema, *map(validation.get, VALIDATION_ARGUMENTS))
    identity = [
        type(base).__name__,
        _get_identity_params(base),
        options.space,
        options.folds,
        _get_identity_sample(rows),
        len(rows),
        *([_get_identity_sample(held_out)] if held_out else []),
    ]
    trials = TrialLog(options.budget_seconds, checkpoint, resume, joblib.hash(identity) if checkpoint else "")
    try:
        with (
            base.use_execution_context(),
            use_device_workers(base.device),
            track_progress("Tuning", None, "trials") as trials.advance,
        ):
            check_device(base.device)
            params, verdict = _HyperparameterSearch(base, rows, options, trials, held_out).select_best_params()
    except (KeyboardInterrupt, SystemExit, InterruptedJobError):
        trials.save()
        raise
    trials.save()
    log_message(verdict)
    seconds, best = trials.elapsed_seconds, clone(model).set_params(**params)
    best.fit(X, y, weight, **validation)
    best.trials_, best.tuning_ = trials.records, {"params": params, "seconds": round(seconds, 2), "verdict": verdict}
    trials.discard()
    return best


def _get_identity_sample(rows: BlockCollection) -> Block:
    """Only for hashing. The hash in a checkpoint covers the stored names of the block's fields."""
    block = rows.sample(1000, 0)
    vars(block)[FOLD_KEY_ARRAY] = vars(block).pop("fold_key")
    return block


def _get_identity_params(model: SupervisedEstimator) -> Params:
    """Unset parameters count as they did in format 1, so that its checkpoints still match."""
    params = {name: value for name, value in model.get_params().items() if name != "device"}
    if isinstance(model, LSSVMClassifier | LSSVMRegressor):
        del params["warm_start"]
        params |= {"intervals": "constant"} if params.get("intervals") == "adaptive" else {}
    unset = {name for name, value in params.items() if value is None}
    return {
        name: _FORMAT_1_DEFAULTS.get(name) if name in unset else value
        for name, value in params.items()
        if name not in unset.intersection(FORMAT_2_PARAMETERS)
    }


def _run_trial_serially(trial: Any) -> TrialRecord:
    with use_executor(Executor()):
        return dict(trial())


class _HyperparameterSearch:
    def __init__(
        self,
        model: SupervisedEstimator,
        rows: BlockCollection,
        options: TuneOptions,
        trials: TrialLog,
        held_out: BlockCollection | None,
    ) -> None:
        self._model, self._options, self._trials = model, options, trials
        self._uses_annealing = isinstance(model, LSSVMClassifier | LSSVMRegressor) and not options.space
        self._candidates = [] if self._uses_annealing else self._sample_candidates(rows)
        if len(rows) <= _PARALLEL_FITS_MAX_ROWS and rows.storage_kind != "memory":
            rows = BlockCollection.from_block(rows.collect(), rows.schema, rows.split_strategy)
        if rows.storage_kind != "memory":  # or every trial would measure the columns again
            rows = replace(rows, cached_statistics=rows.compute_statistics())
        count = options.folds or min(FOLD_COUNT, ceil(_TARGET_VALIDATION_ROWS * FOLD_COUNT / len(rows)))
        self._rows, self._fold_ranges = rows, compute_fold_ranges(rows, count)
        folds = [(rows, held_out)] if held_out else (split_fold(rows, span) for span in self._fold_ranges)
        self._folds = [fold for fold in folds if all(fold)]
        if not self._folds:
            raise BochnerError("The training rows are all of one group, so none can validate.")

    def _sample_candidates(self, rows: BlockCollection) -> list[Params]:
        model, space = self._model, self._options.space or get_default_space(self._model)
        rng = np.random.default_rng(model.validate_config().seed)
        drawn = [sample_params(space, rng) for _ in range(self._options.trials or halving.DEFAULT_TRIAL_COUNT)]
        if space and "embeddings" not in space and self._embeds_sparse_columns(rows):
            # Setting the layers would disable them, and give the first layer a row of weights for every column.
            drawn = [params | {"embeddings": True} for params in drawn]
        for params in drawn:  # a mistake in the space is the user's error, not a failed trial
            model.from_parameters(model.get_params() | params)
        return [params for index, params in enumerate(drawn) if params and params not in drawn[:index]]

    def _embeds_sparse_columns(self, rows: BlockCollection) -> bool:
        if not isinstance(config := self._model.validate_config(), NetworkConfig):
            return False
        rows = rows.measure_sparsity()
        return config.embeds_columns(ProblemSize(len(rows), len(rows.schema.features), 1, rows.sparse_row_cell_count))

    def _evaluate_finalists(self, asked: list[Params]) -> list[TrialRecord]:
        """Each fits the real model to the same folds."""
        small, deadline = len(self._rows) <= _PARALLEL_FITS_MAX_ROWS, self._trials.deadline

        def evaluate_candidates(new: list[Params]) -> list[TrialRecord]:
            fits = [partial(validate_on_folds, self._model, params, [fold]) for params in new for fold in self._folds]
            calls = [partial(run_trial, fit, deadline) for fit in fits]
            done = (
                list(get_active_executor().map(_run_trial_serially, calls))
                if small and len(calls) > 1
                else [call() for call in calls]
            )
            return [
                self._aggregate_folds(done[k : k + len(self._folds)]) for k in range(0, len(done), len(self._folds))
            ]

        batches = [asked] if small else [[params] for params in asked]
        return [
            trial
            for batch in batches
            for trial in self._trials.run("final", len(self._rows), batch, evaluate_candidates)
        ]

    def _aggregate_folds(self, folds: list[TrialRecord]) -> TrialRecord:
        seconds, weights = round(sum(fold["seconds"] for fold in folds), 3), [len(held) for _, held in self._folds]
        if failed := [fold for fold in folds if fold["error"]]:
            return failed[0] | {"seconds": seconds}
        means = {name: float(np.average([f[name] for f in folds], weights=weights)) for name in ("loss", "score")}
        return means | {"seconds": seconds, "error": None}

    def select_best_params(self) -> tuple[Params, str]:
        started = time.time()
        (given,) = self._evaluate_finalists([{}])
        took = max(time.time() - started, given["seconds"] / get_active_executor().get_total_threads())
        left, finalist_count = (
            self._trials.deadline - time.time(),
            1 if self._uses_annealing else halving.FINALIST_COUNT,
        )
        if given["error"] == TIMEOUT_MESSAGE or left < 2 * took:
            return {}, "The budget allows no search, so the parameters stay as given."
        finalists = self._search_finalists(self._trials.deadline - min(1.2 * finalist_count * took, left / 2))
        for trial in rank_trials(self._evaluate_finalists(finalists)):
            if given["error"] or (trial["loss"] < given["loss"] and trial["score"] >= given["score"]):
                return trial["params"], "The best finalist validated better than the parameters as given."
        return {}, "No finalist validated better, so the parameters stay as given."

    def _search_finalists(self, deadline: float) -> list[Params]:
        model, rows = self._model, self._rows
        if not self._uses_annealing:
            return halving.run_successive_halving(
                model, rows, self._fold_ranges[0], self._candidates, self._trials, deadline
            )
        assert isinstance(model, LSSVMClassifier | LSSVMRegressor)
        problem = model.prepare_problem(rows)
        search, config = widths.GammaSearch(problem.config, problem.examples, self._trials), problem.config
        # The widths suit the encoding and the kernel that an automatic fit chose.
        fixed: Params = {"kernel": config.kernel} if model.kernel is None and config.kernel != "rbf" else {}
        fixed |= {"target_statistics": True} if config.target_statistics else {}
        found = search.find_best_params(self._options.trials or widths.DEFAULT_TRIAL_COUNT, deadline)
        return [params | fixed for params in found]
