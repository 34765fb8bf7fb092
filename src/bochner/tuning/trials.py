"""The table of trials, the clock that bounds them, and the file that lets a search go on."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from bochner.context import AdvanceCallback, register_cancellation_check, use_context
from bochner.engine.progress import log_message
from bochner.errors import BochnerError, InterruptedJobError, SupersededError
from bochner.files import FsPath
from bochner.redaction import redact_credentials
from bochner.serialization import archive

Params = dict[str, Any]
TrialRecord = dict[str, Any]  # stage, rows, params, loss, score, seconds, error
_SAVE_INTERVAL_SECONDS = 2.0
TIMEOUT_MESSAGE = "out of time"


class _TrialTimeoutError(Exception):
    pass


def _check_deadline(deadline: float) -> None:
    if time.time() > deadline:
        raise _TrialTimeoutError(TIMEOUT_MESSAGE)


def run_trial(measure: Callable[[], dict[str, Any]], deadline: float) -> TrialRecord:
    """What `measure` returns and how long it took, or why it failed."""
    started = time.time()
    try:
        with use_context(listener=None), register_cancellation_check(partial(_check_deadline, deadline)):
            outcome: TrialRecord = measure() | {"error": None}
        if not outcome["loss"] < float("inf"):
            raise BochnerError("the loss is not finite")
    except (InterruptedJobError, SupersededError):
        raise
    except Exception as error:
        outcome = {"loss": None, "score": None, "error": str(error) or repr(error)}
    return outcome | {"seconds": round(time.time() - started, 3)}


def rank_trials(trials: list[TrialRecord]) -> list[TrialRecord]:
    """Those that succeeded, best first."""
    return sorted((trial for trial in trials if not trial["error"]), key=lambda trial: trial["loss"])


class TrialLog:
    """A search is seeded, so on resuming it asks for the same trials, and finds them here."""

    def __init__(self, seconds: float, checkpoint: str | None, resume: bool, identity: str) -> None:
        self._checkpoint_path, self._identity = checkpoint and FsPath.from_location(checkpoint), identity
        self._trials_by_key: dict[str, TrialRecord] = {}
        spent = 0.0
        if checkpoint and self._checkpoint_path and self._checkpoint_path.exists():
            path = redact_credentials(checkpoint)
            match archive.load(checkpoint, "checkpoint"):
                case (str() as saved_identity, dict() as trials, float() | int() as spent):
                    self._trials_by_key = trials
                case _:
                    raise BochnerError(
                        f"{path} is not the checkpoint of a search. "
                        "If `train` wrote it, resume with `train`; or delete it."
                    )
            if not resume:
                raise FileExistsError(f"{path} holds an unfinished search. Pass `resume=True`, or delete it.")
            if saved_identity != identity:
                raise BochnerError(f"{path} is of other data or settings. Delete it to start afresh.")
        self.advance: AdvanceCallback = lambda count: None
        self._last_save_time = time.time()
        self._start_time, self.deadline = self._last_save_time - spent, self._last_save_time - spent + seconds

    @property
    def records(self) -> list[TrialRecord]:
        return [{"trial": number} | trial for number, trial in enumerate(self._trials_by_key.values(), 1)]

    @property
    def elapsed_seconds(self) -> float:
        return time.time() - self._start_time

    def run(
        self, stage: str, rows: int, asked: list[Params], measure: Callable[[list[Params]], list[TrialRecord]]
    ) -> list[TrialRecord]:
        """The trial for each of `asked`. Only the new ones are passed to `measure`."""
        keys = [json.dumps([stage, rows, params], sort_keys=True, default=repr) for params in asked]
        if new := {key: params for key, params in zip(keys, asked, strict=True) if key not in self._trials_by_key}:
            for (key, params), outcome in zip(new.items(), measure(list(new.values())), strict=True):
                self._trials_by_key[key] = trial = {"stage": stage, "rows": rows, "params": params} | outcome
                log_message(
                    f"Trial {len(self._trials_by_key)} ({stage}): {trial['error'] or format(trial['loss'], '.5g')}"
                )
            self.advance(len(new))
            if time.time() - self._last_save_time > _SAVE_INTERVAL_SECONDS:
                self.save()
        return [self._trials_by_key[key] for key in keys]

    def save(self) -> None:
        if self._checkpoint_path:
            kept = {key: trial for key, trial in self._trials_by_key.items() if trial["error"] != TIMEOUT_MESSAGE}
            archive.save(
                self._checkpoint_path.url, "checkpoint", (self._identity, kept, self.elapsed_seconds), overwrite=True
            )
            self._last_save_time = time.time()

    def discard(self) -> None:
        if self._checkpoint_path:
            self._checkpoint_path.remove()
