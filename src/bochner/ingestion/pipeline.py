"""Ingestion: decide the schema, parse, split, shuffle, and commit a segment to the store."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from bochner import readers
from bochner.data.options import IngestOptions, SplitStrategy
from bochner.data.schema import Schema, find_name
from bochner.docstrings import document
from bochner.engine.executors import Executor
from bochner.engine.selection import get_active_executor, use_executor
from bochner.errors import BochnerError, format_names
from bochner.files import FsPath
from bochner.ingestion.parse_pass import ParsePass
from bochner.ingestion.shuffle import write_segment
from bochner.ingestion.spill import Spill, SpillLoader
from bochner.ingestion.split_planning import SplitPlanner
from bochner.ingestion.task_runner import TaskRunner
from bochner.ingestion.time_column import add_time_column, remove_time_column, resolve_time_option
from bochner.ingestion.workers import start_workers
from bochner.readers.locations import InputFile
from bochner.readers.overlap import check_outputs_preserve_inputs
from bochner.readers.source import Source, describe_skipped_lines
from bochner.store.dataset import Dataset, open_dataset
from bochner.store.manifest import Manifest
from bochner.store.provenance import SourceFile
from bochner.store.resumption import is_already_ingested
from bochner.store.transaction import open_transaction
from bochner.types import Location
from bochner.validation import validate_options

DEFAULT_TEST_FRACTION = 0.2


@document(
    "Dataset: The store.",
    source="path, URL, glob, frame or array, or a list of them: The rows.",
    store="str or path: The Zarr store to write.",
    options="dict: The options of `bochner ingest`, such as `target`, `test_fraction` and `append`; see the reference.",
)
def ingest(source: Any, store: Location, **options: Any) -> Dataset:
    """Read `source` into a new store, or with `append=True` into an existing one.

    Examples
    --------
    >>> X, y = bochner.susy_like(500)
    >>> data = bochner.ingest(pd.DataFrame(X).add_prefix("x").assign(y=y), "rows.zarr", target="y")
    >>> len(data.train), len(data.test)
    (400, 100)
    """
    labels = [options.pop("labels")] if hasattr(options.get("labels"), "shape") else []  # targets in memory
    validated = validate_options(IngestOptions, options)
    return ingest_with_options(source, store, replace(validated, labels=labels) if labels else validated)


def ingest_with_options(source: Any, store: Location, options: IngestOptions, can_restart: bool = False) -> Dataset:
    """With `can_restart`, `options.resume` starts again instead of refusing changed sources or options."""
    _check_options(options)
    options = replace(options, split="order") if options.time else options
    if not (items := readers.expand_sources(source)):
        raise BochnerError("source is an empty list. Pass at least one file, frame or array.")
    all_items = [*items, *readers.expand_sources([*options.labels, *options.test, *options.test_labels])]
    files = [item for item in all_items if isinstance(item, InputFile)]
    check_outputs_preserve_inputs([store], files)
    if options.resume and len(files) < len(all_items):
        raise BochnerError("`resume=True` needs files as sources: a frame or array cannot be checked for changes.")
    if options.resume and not can_restart and is_already_ingested(store, files, options):
        return open_dataset(store)
    executor = get_active_executor()
    with use_executor(executor), ExitStack() as stack:
        transaction = stack.enter_context(open_transaction(store, options, files, can_restart))
        source_files = transaction.request.source_files
        old = Manifest.read(transaction.store.filesystem, transaction.store.path) if options.append else None
        training, testing = _open_train_test_sources(items, options, old.schema if old else None)
        _check_workers_can_read(transaction.scratch_directory, executor)
        sources, seed = [*training, *testing], old.seed if old else options.seed
        workers = stack.enter_context(start_workers(executor, sources, [transaction.store, transaction.scratch_root]))
        runner = TaskRunner(transaction.scratch_directory, workers, transaction.is_resumed)
        options, stores_time = resolve_time_option(training[0], options) if not old else (options, True)
        reading = ParsePass(sources, options, runner, seed, len(testing))
        parsed_schema, spills, schema_notes = reading.read(
            add_time_column(old.schema, old.time_column) if old else None
        )
        time = old.time_column if old else next((c for c in parsed_schema.features if c.name == options.time), None)
        schema = parsed_schema
        if time and not (time.name in old.schema.names if old else stores_time):
            schema = remove_time_column(schema, time)
        notes = [*_describe_sources(sources, spills), *schema_notes, *_describe_repeated_files(source_files, old)]
        spills = [spill for spill in spills if spill.row_count]
        _check_rows(schema, spills, len(training))

        narrow_columns = set(old.segments[-1].narrow_columns if old else ())
        loader = SpillLoader.from_spills(spills, schema, parsed_schema, narrow_columns, runner)
        rule, fraction = _resolve_split_strategy(options, schema, old, bool(testing))
        planner = SplitPlanner(rule, fraction, seed, time, loader, len(training), transaction.store, old, runner)
        split = planner.plan_split(spills)
        segment, summary = write_segment(
            split.shuffle_inputs, loader, split.plan, options.chunk_rows, transaction, runner
        )
        runner.remove_files()
        segment = replace(segment, source_files=source_files)
        if old:
            old = (
                _move_test_rows_to_train(transaction.store, replace(old, schema=schema))
                if split.promotes_test_rows
                else old
            )
            summary = old.statistics.merge(summary) if summary else old.statistics
            manifest = replace(old, schema=schema, segments=(*old.segments, segment), statistics=summary)
        else:
            assert summary is not None
            manifest = Manifest(
                schema, rule, fraction, seed, split.plan.group_cut, (segment,), summary, (), time_column=time
            )
        manifest = replace(
            manifest, latest_times=split.latest_times, has_copies=manifest.has_copies or split.has_copies
        )
        transaction.commit(replace(manifest, notes=tuple(dict.fromkeys([*manifest.notes, *notes, *split.notes]))))
    return open_dataset(store)


def _check_options(options: IngestOptions) -> None:
    for wrong, message in [
        (options.append and options.overwrite, "Give `append=True` or `overwrite=True`, not both."),
        (options.test and options.test_fraction, "Give `test=...` or `test_fraction=...`, not both."),
        (not 0 <= (options.test_fraction or 0) < 1, "`test_fraction=...` must be at least 0 and below 1."),
        (options.chunk_rows is not None and options.chunk_rows < 1, "`chunk_rows=...` must be at least 1."),
        (options.seed < 0 or (options.skip_rows or 0) < 0, "`seed=...` and `skip_rows=...` cannot be negative."),
        (options.split == "group" and not (options.group or options.append), "`split='group'` needs `group=...`."),
        (options.group and options.split not in (None, "group"), "`group=...` needs `split='group'`."),
        (
            options.time and (options.group or options.split not in (None, "order")),
            "`time=...` needs `split='order'`, and no `group=...`.",
        ),
    ]:
        if wrong:
            raise BochnerError(message)


def _open_train_test_sources(
    items: list[Any], options: IngestOptions, schema: Schema | None
) -> tuple[list[Source], list[Source]]:
    test_items: list[Any] = list(options.test)
    if not test_items and (parts := readers.find_predefined_split(items, options)):
        items, test_items = [parts[0]], [parts[1]]
    training = readers.open_sources(items, options, schema.source_columns if schema and schema.has_names else ())
    known = training[0].names if training[0].has_names else ()
    testing = readers.open_sources(test_items, replace(options, labels=options.test_labels), known)
    return training, testing


def _describe_sources(sources: list[Source], spills: list[Spill]) -> list[str]:
    """Return notes on the format of the first source, and on what each reader reported or skipped."""
    notes = [f"Read {sources[0].label.rpartition('/')[2]} as {sources[0].description}."]
    notes += [note for source in sources for note in source.notes]
    return notes + describe_skipped_lines(sum((spill.skipped_lines for spill in spills), Counter[str]()))


def _describe_repeated_files(source_files: tuple[SourceFile, ...], old: Manifest | None) -> list[str]:
    stored_files = {file for segment in old.segments for file in segment.source_files} if old else set()
    paths = sorted(file.path for file in stored_files.intersection(source_files))
    return (
        [f"The store already held the rows of {format_names(paths)}; `append=True` added them again."] if paths else []
    )


def _check_workers_can_read(scratch: FsPath, executor: Executor) -> None:
    (probe := scratch / "probe").write(b"")
    if not all(executor.run_on_all_workers(probe.exists).values()):
        raise BochnerError(
            f"The workers cannot see {scratch.path}. Put the store on a shared directory or object store."
        )


def _check_rows(schema: Schema, spills: list[Spill], training_source_count: int) -> None:
    """Check what only all the rows can show."""
    if not spills or spills[0].source_index >= training_source_count:
        raise BochnerError("The sources have no rows.")
    if schema.task == "classification" and len(schema.classes) < 2:
        raise BochnerError(
            f"The target {schema.targets[0]!r} has the single class {schema.classes[0]!r}. Check `target=...`."
        )


def _resolve_split_strategy(
    options: IngestOptions, schema: Schema, old: Manifest | None, given_test: bool
) -> tuple[SplitStrategy, float]:
    if old and options.split not in (None, old.split_strategy):
        raise BochnerError(f"The store is split by {old.split_strategy!r}, and appended rows must be too.")
    if old and options.time and not (old.time_column and find_name(options.time, [old.time_column.name])):
        raise BochnerError(f"The store was not ingested with `time={options.time!r}`. Ingest all rows again with it.")
    rule: SplitStrategy = old.split_strategy if old else options.split or ("group" if schema.group else "stratified")
    if given_test or options.test_fraction is not None:
        return rule, 0 if given_test else options.test_fraction or 0
    return rule, old.test_fraction if old else DEFAULT_TEST_FRACTION


def _move_test_rows_to_train(store: FsPath, manifest: Manifest) -> Manifest:
    """Return the manifest in which all rows train, since appended rows follow them."""
    summary = manifest.statistics
    if manifest.count_rows("test"):
        summary = summary.merge(Dataset(store.filesystem, store.path, manifest).test.rows.compute_statistics())
    segments = tuple(replace(segment, is_test_promoted=True) for segment in manifest.segments)
    return replace(manifest, segments=segments, statistics=summary)
