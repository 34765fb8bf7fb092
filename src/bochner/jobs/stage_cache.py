"""Knowing whether an output is still what a stage would make.

A cache entry is keyed by the stage's settings. It holds fingerprints of the stage's inputs and of its output.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bochner.files import FsPath, register_commit_hook
from bochner.jobs.credentials import map_urls, strip_secrets
from bochner.jobs.run_directory import read_json, write_json
from bochner.jobs.spec import hash_content
from bochner.readers.locations import find_files
from bochner.store.manifest import Manifest, is_store


def compute_fingerprint(location: FsPath) -> list[str]:
    """Marks that change when the content does: a store's segments, or each file's size and time or ETag."""
    filesystem, path = location.filesystem, location.path
    with suppress(FileNotFoundError, NotADirectoryError):
        if "http" in filesystem.protocol or not filesystem.isdir(path):
            files = [filesystem.info(path)]
        elif is_store(filesystem, path):
            return [segment.name for segment in Manifest.read(filesystem, path).segments]
        else:
            files = list(filesystem.find(path, detail=True).values())
        return [hash_content(sorted(map(_get_file_version, files)))] if files else []
    return []


def _get_file_version(file: dict[str, Any]) -> str:
    changed = next((file[name] for name in ("ETag", "etag", "mtime", "created") if file.get(name)), None)
    return f"{strip_secrets(file['name'])} {file['size']} {changed}"


def compute_input_fingerprint(pattern: str) -> str:
    """Empty if the input is absent."""
    with suppress(FileNotFoundError):
        files = sorted(find_files(pattern), key=lambda file: file.path)  # the order that saved entries assume
        return hash_content([compute_fingerprint(FsPath(file.filesystem, file.path)) for file in files])
    return ""


@dataclass(frozen=True)
class CachedStage:
    runs: str
    settings: Any  # plain values that say what is made, and how
    inputs: Sequence[str]
    out: str | None = None
    can_overwrite: bool = False  # what lies at `out`
    is_append: bool = False

    @property
    def key(self) -> str:
        locations = map_urls([list(self.inputs), self.out], strip_secrets, may_hold_url=True)
        return hash_content([map_urls(self.settings, strip_secrets), *locations])[:20]

    @property
    def _cache_path(self) -> FsPath:
        return FsPath.from_location(self.runs) / ".receipts" / f"{self.key}.json"

    def _compute_output_fingerprint(self) -> set[str]:
        return set(compute_fingerprint(FsPath.from_location(self.out))) if self.out else set()

    def is_output_owner(self) -> bool:
        """Whether what lies at `out` is this stage's work, be it from earlier inputs."""
        if not (entry := read_json(self._cache_path)):
            return False
        if "added" not in entry:  # its driver died on the point of publishing
            return bool(self._compute_output_fingerprint() - set(entry["before"]))
        return self._compute_output_fingerprint() >= set(entry["added"])

    def is_up_to_date(self) -> bool:
        if not self.is_output_owner():
            return False
        if "added" not in (entry := read_json(self._cache_path)) and self.is_append:
            return False  # the new segment may be another writer's
        pairs = zip(entry["inputs"], map(compute_input_fingerprint, self.inputs), strict=True)
        return all(now in (then, "") for then, now in pairs)  # sources are often deleted once they are ingested

    def check_output_conflict(self, inputs_are_final: bool) -> None:
        """Refuse now if something is in the way that may not be replaced."""
        if self.can_overwrite or not self._compute_output_fingerprint():
            return
        if not self.is_output_owner():
            cause = "was not made by this job, or has changed since"
        elif inputs_are_final and not self.is_up_to_date():
            cause = "was made from data that have changed since"
        else:
            return
        raise FileExistsError(f"{self.out} already exists, and {cause}. Choose another name, or pass `overwrite=True`.")

    def run(self, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The result of `make`, or if the output is up to date the one from before, with `kept` set."""
        try:
            if not self.is_up_to_date():
                return self._make_output(make) | {"kept": False}
        except FileExistsError:  # a concurrent job with the same stage may have published first
            if not self.is_up_to_date():
                raise
        if "added" not in (entry := read_json(self._cache_path)):
            self._write_cache_entry(entry, {})
        return dict(entry.get("result", {})) | {"kept": True}

    def _make_output(self, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        self.check_output_conflict(inputs_are_final=True)
        entry = {
            "inputs": list(map(compute_input_fingerprint, self.inputs)),
            "before": sorted(self._compute_output_fingerprint()),
        }

        def record_pending_commit(path: str) -> None:
            if self.out and path.rstrip("/") == FsPath.from_location(self.out).path:
                if not self.is_append and self.is_up_to_date():
                    raise FileExistsError(f"{self.out} was written by another job meanwhile.")
                write_json(self._cache_path, entry)

        with register_commit_hook(record_pending_commit):
            result = make()
        self._write_cache_entry(entry, result)
        return result

    def _write_cache_entry(self, entry: dict[str, Any], result: dict[str, Any]) -> None:
        added = (
            self._compute_output_fingerprint() - set(entry["before"]) or self._compute_output_fingerprint()
        )  # a copy may have the very same ETag
        write_json(self._cache_path, entry | {"added": sorted(added), "result": result})
