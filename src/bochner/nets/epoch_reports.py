"""Passes each epoch's metrics to the log, the progress bar and the user's callbacks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bochner.engine.progress import log_message, show_status
from bochner.nets.state import TrainState


@dataclass
class EpochReporter:
    callbacks: Sequence[Callable[[dict[str, Any]], Any]]
    is_stopped: bool = False  # whether a callback has returned True

    def report(self, before: TrainState, after: TrainState, member: int | None = None) -> None:
        """Report the epochs that ended between two states of a network."""
        for record in after.history[len(before.history) :]:
            record = record if member is None else {"member": member} | record
            shown = {name: value for name, value in record.items() if name != "recoveries"}
            log_message(", ".join(f"{name} {value:.5g}" for name, value in shown.items()))
            measure = next(name for name in ("validation_score", "validation_loss", "loss") if name in record)
            show_status(
                ", ".join(f"{name} {record[name]:.4g}" for name in ("member", "epoch", measure) if name in record)
            )
            for callback in self.callbacks:
                result = callback(dict(record))
                self.is_stopped |= isinstance(result, bool | np.bool_) and bool(result)

    def iter_until_stopped(self, state: TrainState, states: Iterable[TrainState]) -> Iterator[TrainState]:
        for latest in states:
            self.report(state, latest)
            yield replace(latest, is_done=True) if self.is_stopped else (state := latest)
            if self.is_stopped:
                return
