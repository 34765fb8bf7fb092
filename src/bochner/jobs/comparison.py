"""The metrics of several models and runs, for one table."""

from pathlib import PurePosixPath
from typing import Any

from bochner.commands import scoring
from bochner.data.options import EvaluateOptions
from bochner.errors import BochnerError
from bochner.files import FsPath, locate
from bochner.jobs.run_directory import RunDirectory, read_json
from bochner.models.registry import load
from bochner.redaction import redact_credentials
from bochner.serialization import archive
from bochner.text import without_tables


def _find_run_metrics(item: str, runs: str) -> FsPath | None:
    """`item` is a job's id or its run directory."""
    file = (
        RunDirectory(runs, item) / "metrics.json"
        if RunDirectory(runs, item).exists()
        else FsPath.from_location(item) / "metrics.json"
    )
    return file if file.exists() else None


def _is_model_file(item: str) -> bool:
    filesystem, path = locate(item)
    return (
        bool(filesystem.isfile(path))
        and not path.endswith((".npz", ".zip"))
        and filesystem.cat_file(path, 0, 4) == b"PK\3\4"
    )


def compare(items: list[str], runs: str, options: EvaluateOptions) -> dict[str, Any]:
    """Each item is a model, a run, or data that all models are scored on.

    Without data, a run shows its test metrics, and a model file those of its own validation rows.
    """
    entries, sources = [], []
    for item in items:
        if file := _find_run_metrics(item, runs):
            for model in read_json(file)["models"]:
                name = f"{PurePosixPath(item).name}/{PurePosixPath(model['out']).name}"
                entries.append((name, model["out"], model["model"], "test", model["test"]))
        elif _is_model_file(item) or item.endswith(".model"):
            summary = archive.read_summary(item, "model")
            entries.append((item, item, summary["model"], "validation", summary.get("validation")))
        else:
            sources.append(item)
    if not entries:
        raise BochnerError(f"There is no model file or run at {items[0]}.")
    if not sources and options != EvaluateOptions():
        raise BochnerError("These options apply to rows that are scored. Add a store or a file after the models.")
    results = []
    for name, path, kind, scored_on, metrics in entries:
        if sources:
            scored_on, metrics = ", ".join(sources), scoring.evaluate(load(path), sources, options)
        results.append(
            {"name": redact_credentials(name), "model": kind, "source": scored_on} | without_tables(metrics or {})
        )
    return {"models": results}
