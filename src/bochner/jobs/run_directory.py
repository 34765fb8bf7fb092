"""A run directory: all that is known of a job, readable by anyone, with or without its scheduler.

Each attempt to drive the job has a number and writes only files of that number. The highest holds the lease.
"""

import errno
import json
import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from bochner.errors import BochnerError, format_suggestion
from bochner.files import FsPath
from bochner.jobs.credentials import redact_urls
from bochner.redaction import redact_credentials

HEARTBEAT_INTERVAL_SECONDS = 2.0
LEASE_TIMEOUT_SECONDS = 12.0  # a driver that is silent for so long is taken for dead
_MAX_CLOCK_SKEW_SECONDS = 300.0
TERMINAL_STATES = ("finished", "failed", "cancelled")


def get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def read_json(file: FsPath) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read() or "{}"))
    except (TypeError, ValueError) as error:
        raise _build_corrupt_file_error(file) from error


def _build_corrupt_file_error(file: FsPath) -> BochnerError:
    return BochnerError(f"{redact_credentials(file.url)} is damaged. Delete it, and submit the job again.")


def write_json(file: FsPath, content: dict[str, Any]) -> None:
    file.write(json.dumps(redact_urls(content), indent=1).encode())


def list_job_ids(runs: str) -> list[str]:
    return [name for name in FsPath.from_location(runs).list_names() if RunDirectory(runs, name).exists()]


@dataclass(frozen=True)
class RunDirectory:
    runs: str
    id: str

    def __repr__(self) -> str:
        return f"RunFolder({redact_credentials(self.runs)!r}, {self.id!r})"

    def __truediv__(self, name: str) -> FsPath:
        return FsPath.from_location(self.runs) / self.id / name

    def exists(self) -> bool:
        return bool(re.fullmatch(r"[\w-]+-[0-9a-f]{10}", self.id)) and (self / "request.json").exists()

    def require_exists(self) -> None:
        if not self.exists():
            others = (
                format_suggestion(self.id, known)
                if (known := list_job_ids(self.runs))
                else "Give `runs=...` or `scheduler=...`."
            )
            raise BochnerError(f"There is no job {self.id!r} in {redact_credentials(self.runs)}. {others}")

    def get_attempt_path(self, number: int, ending: str) -> FsPath:
        return self / f"attempts/{number:04d}.{ending}"

    def get_latest_attempt(self) -> int:
        leases = (re.fullmatch(r"(\d+)\.lease", name) for name in (self / "attempts").list_names())
        return max((int(lease[1]) for lease in leases if lease), default=0)

    def acquire_lease(self, number: int, holder: str) -> bool:
        """Take the lease. Creating a file that must not exist is atomic, on disks and on object stores."""
        (self / "attempts").make_directory()
        lease = self.get_attempt_path(number, "lease")
        try:
            with lease.filesystem.open(lease.path, "xb") as file:
                file.write(holder.encode())
        except OSError as error:
            # s3fs raises EINVAL for a failed precondition unless the response is worded as AWS words it.
            if isinstance(error, FileExistsError) or (error.errno == errno.EINVAL and lease.exists()):
                return False
            raise
        return True

    def write_request(self, overwrite: bool, is_redacted: bool) -> int:
        """Ask for the next attempt, and return its number. `is_redacted` if job.yaml lacks parts of the job's URLs."""
        (self / "cancel").remove()
        number = self.get_latest_attempt() + 1
        request = {"attempt": number, "overwrite": overwrite, "is_redacted": is_redacted, "updated": get_timestamp()}
        write_json(self / "request.json", request)
        return number

    @property
    def latest_request(self) -> dict[str, Any]:
        request = read_json(self / "request.json")
        if not request.keys() >= {"attempt", "overwrite", "updated"}:
            raise _build_corrupt_file_error(self / "request.json")
        return request

    def cancel(self) -> None:
        (self / "cancel").write(get_timestamp().encode())

    @property
    def is_cancelled(self) -> bool:
        return (self / "cancel").exists()

    def read_attempt_record(self, number: int) -> dict[str, Any]:
        return read_json(self.get_attempt_path(number, "json")) or {"state": "running", "updated": get_timestamp()}

    def get_status(self) -> dict[str, Any]:
        """A job is called running only once its driver has been seen to beat."""
        self.require_exists()
        number, request = self.get_latest_attempt(), self.latest_request
        if request["attempt"] > number:
            record = {"state": "queued", "updated": request["updated"]}
        else:
            number, record = self._wait_for_heartbeat(number)
        if record["state"] in ("queued", "interrupted") and self.is_cancelled:
            record |= {"state": "cancelled", "error": None}
        about = {"id": self.id, "runs": self.runs, "folder": (self / "").url.rstrip("/"), "attempt": number}
        return dict(redact_urls(about | record | read_json(self / "metrics.json")))

    def _wait_for_heartbeat(self, number: int) -> tuple[int, dict[str, Any]]:
        """Watching for a change needs no agreement between clocks; they only shorten the wait."""
        record = self.read_attempt_record(number)
        age = (datetime.now(UTC) - datetime.fromisoformat(record["updated"])).total_seconds()
        patience = (
            0
            if age > _MAX_CLOCK_SKEW_SECONDS
            else min(LEASE_TIMEOUT_SECONDS, max(LEASE_TIMEOUT_SECONDS - age, 2.5 * HEARTBEAT_INTERVAL_SECONDS))
        )
        deadline = time.monotonic() + patience
        while record["state"] == "running":
            if time.monotonic() > deadline:
                return number, record | {"state": "interrupted", "error": "Its driver died or stopped answering."}
            time.sleep(HEARTBEAT_INTERVAL_SECONDS / 10)
            if (latest := self.get_latest_attempt()) != number:
                return self._wait_for_heartbeat(latest)
            if (fresh := self.read_attempt_record(number)).get("beats") != record.get("beats"):
                return number, fresh
        return number, record

    def read_log(self, seen: dict[int, int]) -> tuple[list[str], dict[int, int]]:
        """The lines after those `seen`, which counts them for each attempt, and the new counts."""
        lines, seen = [], dict(seen)
        for number in range(max(seen, default=1), self.get_latest_attempt() + 1):
            own = (self.get_attempt_path(number, "log").read() or b"").decode(errors="replace").splitlines()
            lines += own[seen.get(number, 0) :]
            seen[number] = len(own)
        return lines, seen
