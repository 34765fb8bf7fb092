"""Finding a job's mistakes before any work starts."""

import operator
import os
import uuid
from collections import Counter
from dataclasses import astuple
from functools import partial
from typing import TYPE_CHECKING, get_args

from bochner.commands.steps import TrainStep, list_step_inputs
from bochner.commands.training import build_model, open_training_dataset
from bochner.commands.writers import get_output_format
from bochner.data.options import Task
from bochner.engine.memory import ProblemSize
from bochner.errors import BochnerError
from bochner.files import FsPath, check_writable
from bochner.jobs.spec import Job
from bochner.jobs.stages import JobPipeline
from bochner.models.base import Estimator
from bochner.preprocessing.preprocessor import Preprocessor
from bochner.readers.locations import find_files
from bochner.readers.overlap import check_outputs_preserve_inputs
from bochner.store.dataset import Dataset

if TYPE_CHECKING:
    from bochner.engine.cluster import ClusterExecutor

_SHARED_STORAGE_HINT = "Use a directory that all machines share at one path, or an object store."


def check_job_file(job: Job, job_file: str) -> None:
    """Only local outputs can be compared here: this machine may lack the credentials for the others."""
    check_outputs_preserve_inputs([out for out in _list_outputs(job) if "://" not in out], [job_file])


def check_settings(job: Job) -> None:
    if job.ingest and job.ingest.append and job.ingest.overwrite:
        raise BochnerError("ingest: Give `append` or `overwrite`, not both.")
    for number, step in enumerate(job.train):
        try:
            if getattr(_build_model_for_any_task(step), "warm_start", False) and not step.out:
                raise BochnerError("warm_start=true continues the model at `out`, but the step has no `out`.")
            for rows in step.row_outputs:
                get_output_format(rows.out)
        except BochnerError as error:
            raise BochnerError(f"train[{number}]: {error}") from None
    for rows in (rows for step in job.apply for rows in step.row_outputs):
        get_output_format(rows.out)
    if twice := [out for out, count in Counter([job.store, *_list_outputs(job)]).items() if count > 1]:
        raise BochnerError(f"The job names {twice[0]} for two things. Give each its own name.")


def _build_model_for_any_task(step: TrainStep) -> Estimator:
    """The task is not known before ingestion, so the parameters need only suit one of the two."""
    errors = []
    for task in get_args(Task):
        try:
            return build_model(step, task)
        except BochnerError as error:
            errors.append(error)
    raise errors[0]


def _list_outputs(job: Job) -> list[str]:
    used = [out for step in (*job.train, *job.apply) for out in (step.export, *(rows.out for rows in step.row_outputs))]
    return [out for out in [*(step.out for step in job.train), *used] if out]


def _list_model_inputs(job: Job) -> list[str]:
    trained = (item for step in job.train for item in (*step.validation, step.init_model))
    return [item for item in (*trained, *(step.model_file for step in job.apply)) if item]


def _list_required_inputs(stages: JobPipeline) -> list[str]:
    """Those that must exist already."""
    job = stages.job
    sources = (
        [] if not job.ingest or stages.build_ingest_stage().is_output_owner() else stages.build_ingest_stage().inputs
    )
    scored = [item for _, uses in stages.model_uses for rows in uses.source_steps for item in list_step_inputs(rows)]
    made = _list_outputs(job) + [job.store] * bool(job.ingest)
    return [item for item in [job.store, *sources, *scored, *_list_model_inputs(job)] if item and item not in made]


def _check_job_preserves_inputs(stages: JobPipeline) -> None:
    """A step may read what an earlier step wrote."""
    job, inputs, written = stages.job, list[str](), set[str | None]()
    if job.ingest:
        inputs += stages.build_ingest_stage().inputs
        check_outputs_preserve_inputs([job.store], inputs)
    inputs += [item for item in _list_model_inputs(job) if item not in [step.out for step in job.train]]
    for _, uses in stages.model_uses:
        for rows in uses.source_steps:
            inputs += [item for item in list_step_inputs(rows) if item not in written]
            written.add(getattr(rows, "out", None))
    check_outputs_preserve_inputs(_list_outputs(job), [job.store or None, *inputs])


def _find_missing_paths(stages: JobPipeline, probes: list[str]) -> list[str]:
    unseen = [os.path.dirname(probe) for probe in probes if not FsPath.from_location(probe).exists()]
    for pattern in _list_required_inputs(stages):
        try:
            find_files(pattern)
        except FileNotFoundError:
            unseen.append(pattern)
    return unseen


def check_files(stages: JobPipeline) -> list[ProblemSize | None]:
    """Inputs exist, and nothing is in the way. Returns each model's problem size, if it is known yet."""
    job = stages.job
    if absent := _find_missing_paths(stages, []):
        raise FileNotFoundError(f"There is no file at {absent[0]}.")
    _check_job_preserves_inputs(stages)
    final = not job.ingest or stages.build_ingest_stage().is_up_to_date()
    if job.ingest:
        stages.build_ingest_stage().check_output_conflict(inputs_are_final=True)
    for name, step in stages.train_steps.items():
        stages.build_train_stage(name).check_output_conflict(final)
        if step.out:
            check_writable(step.out, overwrite=True)
    for path, uses in stages.model_uses:
        for rows in uses.row_outputs:
            stages.build_scoring_stage(path, rows).check_output_conflict(inputs_are_final=False)
        if uses.export:
            stages.build_export_stage(path, uses.export).check_output_conflict(inputs_are_final=False)
    known = [open_training_dataset(job.store, step) if final else None for step in job.train]
    return [_measure_problem(data) if data else None for data in known]


def _measure_problem(dataset: Dataset) -> ProblemSize:
    schema = dataset.schema
    input_count = Preprocessor.from_rows_unscaled(dataset.train.rows).column_count
    output_count, rows = max(1, len(schema.classes or schema.targets)), dataset.train.rows.measure_sparsity()
    return ProblemSize(len(rows), input_count, output_count, rows.sparse_row_cell_count)


def check_memory(job: Job, sizes: list[ProblemSize | None]) -> None:
    """A model whose rows are not counted yet is checked when its turn comes."""
    for step, size in zip(job.train, sizes, strict=True):
        if size:
            _build_model_for_any_task(step).check_size(*astuple(size))


def check_shared_storage(stages: JobPipeline, cluster: "ClusterExecutor", driven_here: bool) -> None:
    """Every worker sees the inputs, and sees what another machine writes where the outputs go."""
    job, name, here = stages.job, f".probe-{uuid.uuid4().hex}", os.path.join(os.getcwd(), "")
    written = [job.store] * bool(job.ingest) + ([] if driven_here else [f"{job.runs}/", *_list_outputs(job)])
    probes = sorted({path.removesuffix(os.path.basename(path)) + name for path in written})
    # A path under the current directory is this machine's. Any other may exist on the cluster alone.
    call = {
        probe: operator.call if driven_here or probe.startswith(here) else cluster.run_on_any_worker for probe in probes
    }
    try:
        for probe in probes:
            call[probe](partial(_write_probe, probe))
        for worker, unseen in cluster.run_on_all_workers(partial(_find_missing_paths, stages, probes)).items():
            if unseen:
                raise BochnerError(f"Worker {worker} cannot see {unseen[-1]}. Check the name. {_SHARED_STORAGE_HINT}")
    finally:
        for probe in probes:
            call[probe](partial(_remove_probe, probe))


def _write_probe(probe: str) -> None:
    FsPath.from_location(probe).write(b"")


def _remove_probe(probe: str) -> None:
    FsPath.from_location(probe).remove()
