"""Commands that explain, export and compare saved models."""

from typing import Annotated

from bochner.cli import display
from bochner.cli.app import DEFAULT_COMMON_OPTIONS, FLATTENED, CommonOptions, Flag, app
from bochner.data.options import EvaluateOptions, ExplainOptions

_DEFAULT_EVALUATE_OPTIONS, _DEFAULT_EXPLAIN_OPTIONS = EvaluateOptions(), ExplainOptions()


@app.command
def explain(
    model: str,
    sources: list[str],
    /,
    *,
    out: str,
    options: Annotated[ExplainOptions, FLATTENED] = _DEFAULT_EXPLAIN_OPTIONS,
    common: Annotated[CommonOptions, FLATTENED] = DEFAULT_COMMON_OPTIONS,
) -> None:
    """Attribute each row's prediction to its columns, and print each column's importance.

    Parameters
    ----------
    out
        A .csv, .csv.gz, .tsv, .parquet or .zarr to write.
    """
    from bochner.commands import explaining
    from bochner.models.registry import load
    from bochner.readers.overlap import check_outputs_preserve_inputs

    check_outputs_preserve_inputs([out], [model, *sources, *options.labels, options.background])
    loaded = load(model)
    with common.connect_with_progress():
        result = explaining.explain(loaded, sources, out, options)
    display.print_result(result, common.json, display.format_explanation)


@app.command
def export(model: str, /, *, out: str, overwrite: Flag = False, json: Flag = False) -> None:
    """Write a classifier or regressor as an ONNX graph that takes the raw columns.

    Parameters
    ----------
    out
        The .onnx file to write.
    """
    from bochner.commands import explaining
    from bochner.models.registry import load
    from bochner.readers.overlap import check_outputs_preserve_inputs

    check_outputs_preserve_inputs([out], [model])
    display.print_result(explaining.export(load(model), out, overwrite), json, display.format_key_values)


@app.command(usage="bochner compare MODEL|RUN... [STORE|FILE...] [OPTIONS]")
def compare(
    items: list[str],
    /,
    *,
    runs: str = "runs",
    options: Annotated[EvaluateOptions, FLATTENED] = _DEFAULT_EVALUATE_OPTIONS,
    common: Annotated[CommonOptions, FLATTENED] = DEFAULT_COMMON_OPTIONS,
) -> None:
    """Show the metrics of models and runs in one table.

    Parameters
    ----------
    items
        Model files, job ids or run directories, and optionally a store or files to score them all on. Without
        those, a run shows its test metrics, and a model file its validation metrics.
    runs
        The directory or URL of the run directories.
    """
    from bochner.jobs import comparison

    with common.connect_with_progress():
        result = comparison.compare(items, runs, options)
    display.print_result(result, common.json, display.format_comparison)
