"""Saving a run's state now and then, and whenever it is interrupted."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from bochner.errors import BochnerError, InterruptedJobError
from bochner.files import FsPath, locate, run_commit_hooks
from bochner.nets.state import TrainState
from bochner.redaction import redact_credentials
from bochner.serialization import archive

SAVE_INTERVAL_SECONDS = 5.0
_MAX_SAVE_TIME_FRACTION = 0.02  # of the time may go on saving


SavedRun = tuple[dict[str, Any], int, Any]  # the identity, the stage, and a TrainState or an ensemble's list of them


def read_checkpoint(location: str | None) -> SavedRun | None:
    """None if there is no file at `location`."""
    if location is None or not FsPath.from_location(location).exists():
        return None
    match archive.load(location, "checkpoint"):
        case (dict() as identity, int() as stage, TrainState() | [TrainState(), *_] as progress):
            return identity, stage, progress
    raise BochnerError(
        f"{location} is not the checkpoint of a network. If `tune` wrote it, resume with `tune`; or delete it."
    )


@dataclass(frozen=True)
class Checkpoint:
    location: str | None
    identity: Any  # the settings and a checksum of the data: only the same run may resume

    def restore(self, saved: SavedRun | None, resume: bool) -> tuple[int, Any] | None:
        """The stage and state to go on from, if `saved` is of this run."""
        if saved is None:
            return None
        (identity, stage, progress), path = saved, redact_credentials(str(self.location))
        if not resume:
            raise FileExistsError(f"{path} holds an unfinished run. Pass `resume=True`, or delete it.")
        if changed := [name for name in self.identity | identity if identity.get(name) != self.identity.get(name)]:
            raise BochnerError(f"{path} is of another run: {', '.join(changed)} changed. Delete it to start afresh.")
        return stage, progress

    def run_with_checkpoints[T](self, stage: int, start: T, states: Iterable[T]) -> T:
        """Draw all the states and return the last."""
        latest, due = start, time.monotonic() + SAVE_INTERVAL_SECONDS
        try:
            for latest in states:
                if (now := time.monotonic()) > due:
                    self._save(stage, latest)
                    due = now + max(SAVE_INTERVAL_SECONDS, (time.monotonic() - now) / _MAX_SAVE_TIME_FRACTION)
        except (KeyboardInterrupt, SystemExit, InterruptedJobError):
            self._save(stage, latest)
            raise
        return latest

    def _save(self, stage: int, progress: Any) -> None:
        if self.location is not None:
            archive.save(self.location, "checkpoint", (self.identity, stage, progress), overwrite=True)

    def discard(self) -> None:
        if self.location is not None:
            filesystem, path = locate(self.location)
            if filesystem.exists(path):
                run_commit_hooks(path)
                filesystem.rm_file(path)
