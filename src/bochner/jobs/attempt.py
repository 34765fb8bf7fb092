"""One attempt to drive a job: it holds the lease, sends heartbeats, and writes the log and the status."""

import platform
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any

from bochner.context import AdvanceCallback, register_cancellation_check, use_context
from bochner.engine.resources import release_memory
from bochner.errors import BochnerError, CancelledJobError, InterruptedJobError, SupersededError
from bochner.files import register_commit_hook
from bochner.jobs import run_directory
from bochner.jobs.run_directory import RunDirectory, get_timestamp, write_json
from bochner.redaction import redact_credentials

_PACKAGES = ("bochner", "dask", "distributed", "numba", "numpy", "scikit-learn", "scipy")
_PROGRESS_LOG_INTERVAL_SECONDS = 30.0
_MIN_LOGGED_SECONDS = 1.0


class Attempt:
    def __init__(self, directory: RunDirectory, number: int, driver: str) -> None:
        self._run_directory, self._number = directory, number
        self._log_lines: list[str] = []
        self._written_line_count = 0
        self._stop_error: BochnerError | None = None
        versions = {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
        self._record: dict[str, Any] = {
            "state": "running",
            "driver": driver,
            "started": get_timestamp(),
            "versions": versions,
        }
        self._record |= {"stage": None, "progress": None, "error": None, "beats": 0}

    @contextmanager
    def use_lease(self) -> Iterator[None]:
        """Inside the block, nothing is published without the lease. How the block ends is the job's state."""
        over = threading.Event()
        heart = threading.Thread(target=self._run_heartbeat_loop, args=(over,), name="heartbeat", daemon=True)
        self.log_message(f"Attempt {self._number} of {self._run_directory.id}, driven from {self._record['driver']}")
        self._write_heartbeat()
        heart.start()
        try:
            with (
                register_commit_hook(self._require_lease),
                register_cancellation_check(self._raise_if_stopped),
                use_context(recorder=self),
            ):
                yield
            self._record |= {"state": "finished", "stage": None}
        except BaseException as error:
            self._record |= _get_error_status(error)
            if self._record["state"] == "failed" and not isinstance(error, BochnerError | OSError):
                self.log_message(traceback.format_exc().rstrip())
            raise
        finally:
            over.set()
            heart.join()
            self.log_message(": ".join(filter(None, [self._record["state"].capitalize(), self._record["error"]])))
            self._write_heartbeat()

    def _require_lease(self, path: str = "") -> None:
        if self._run_directory.get_attempt_path(self._number + 1, "lease").exists():
            raise SupersededError(f"Another driver has taken over {self._run_directory.id}.")

    def _write_heartbeat(self) -> None:
        self._require_lease()
        if (count := len(self._log_lines)) > self._written_line_count:
            text = "".join(f"{line}\n" for line in self._log_lines[:count])
            self._run_directory.get_attempt_path(self._number, "log").write(text.encode(errors="backslashreplace"))
            self._written_line_count = count
        self._record["beats"] += 1
        write_json(
            self._run_directory.get_attempt_path(self._number, "json"), self._record | {"updated": get_timestamp()}
        )
        if self._run_directory.is_cancelled:
            self._stop_error = CancelledJobError(f"{self._run_directory.id} was cancelled.")

    def _run_heartbeat_loop(self, over: threading.Event) -> None:
        while not over.wait(run_directory.HEARTBEAT_INTERVAL_SECONDS):
            try:
                with suppress(OSError):  # storage that is away for a moment must not end the job
                    self._write_heartbeat()
            except SupersededError as error:
                self._stop_error = error
                return

    def _raise_if_stopped(self) -> None:
        if self._stop_error:
            raise self._stop_error

    def begin_stage(self, stage: str) -> None:
        self._raise_if_stopped()
        release_memory()
        self._record["stage"] = stage
        self.log_message(stage[0].upper() + stage[1:])

    def log_message(self, text: str) -> None:
        self._log_lines.append(f"{get_timestamp()} {redact_credentials(text)}")

    @contextmanager
    def track_progress(self, title: str, total: float | None, unit: str) -> Iterator[AdvanceCallback]:
        progress: dict[str, Any] = {"title": title, "done": 0.0, "total": total and float(total), "unit": unit}
        outer, self._record["progress"] = self._record["progress"], progress
        started = logged = time.monotonic()

        def advance(amount: float, total: float | None = None) -> None:
            nonlocal logged
            progress.update(done=progress["done"] + float(amount), total=float(total or 0) or progress["total"])
            if time.monotonic() - logged > _PROGRESS_LOG_INTERVAL_SECONDS:
                logged = time.monotonic()
                self.log_message(f"{title}: {progress['done']:,.0f} of {progress['total'] or 0:,.0f} {unit}")

        try:
            yield advance
        finally:
            self._record["progress"] = outer
        if (seconds := time.monotonic() - started) > _MIN_LOGGED_SECONDS:
            self.log_message(f"{title}: {seconds:.1f} s")


def _get_error_status(error: BaseException) -> dict[str, str | None]:
    if isinstance(error, CancelledJobError):
        return {"state": "cancelled", "error": None}
    if isinstance(error, InterruptedJobError | KeyboardInterrupt | SystemExit):
        return {"state": "interrupted", "error": str(error) if isinstance(error, Exception) else "It was told to stop."}
    is_expected = isinstance(error, BochnerError | OSError)
    return {"state": "failed", "error": str(error) if is_expected else redact_credentials(repr(error))[:300]}
