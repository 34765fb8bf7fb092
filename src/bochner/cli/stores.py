"""Commands that make and inspect stores."""

from dataclasses import replace
from glob import glob
from pathlib import Path
from typing import Annotated, Literal

from bochner.cli import display
from bochner.cli.app import DEFAULT_COMMON_OPTIONS, FLATTENED, CommonOptions, Flag, app
from bochner.data.options import IngestOptions
from bochner.engine.startup import defer_pandas_import
from bochner.errors import BochnerError

_DEFAULT_INGEST_OPTIONS = IngestOptions()


@app.command(usage="bochner ingest SOURCE... STORE --target COLUMN [OPTIONS]")
def ingest(
    *paths: str,
    options: Annotated[IngestOptions, FLATTENED] = _DEFAULT_INGEST_OPTIONS,
    common: Annotated[CommonOptions, FLATTENED] = DEFAULT_COMMON_OPTIONS,
) -> None:
    """Read files into a shuffled, split and checksummed Zarr store.

    Parameters
    ----------
    paths
        The sources (files, globs, directories or URLs), then the store.
    """
    if len(paths) < 2:
        raise BochnerError("Give one or more sources and then the store: bochner ingest data.csv data.zarr --target y")
    is_absent_store = paths[-2].endswith(".zarr") and "://" not in paths[-2] and not glob(paths[-2])
    if len(paths) > 2 and is_absent_store and not Path(paths[-1]).suffix:
        raise BochnerError(
            f"{paths[-1]!r} was read as the store, and {paths[-2]!r} as a source. A flag takes one value: "
            "repeat the flag, or join the values with commas."
        )
    defer_pandas_import()
    from bochner.ingestion.pipeline import ingest_with_options

    with common.connect_with_progress():
        data = ingest_with_options(list(paths[:-1]), paths[-1], options)
    display.print_result(data.describe(), common.json, display.format_store)


@app.command
def fetch(
    name: Literal["susy", "covertype", "higgs"],
    store: str,
    /,
    *,
    downloads: Path = Path("downloads"),
    mirror: str | None = None,
    test_fraction: float | None = None,
    seed: int = 0,
    overwrite: Flag = False,
    common: Annotated[CommonOptions, FLATTENED] = DEFAULT_COMMON_OPTIONS,
) -> None:
    """Download a UCI data set, going on from where an earlier try stopped, and ingest it.

    Parameters
    ----------
    downloads
        The directory that keeps the archive.
    mirror
        A URL with the same layout as the UCI repository's static/public.
    """
    from bochner.datasets.fetch import DOWNLOADS, UCI_BASE_URL, download_archive
    from bochner.files import reject_existing
    from bochner.ingestion.pipeline import ingest_with_options

    reject_existing(store, overwrite)
    options = replace(
        _DEFAULT_INGEST_OPTIONS,
        target=[DOWNLOADS[name].target],
        test_fraction=test_fraction,
        seed=seed,
        overwrite=overwrite,
    )
    with common.connect_with_progress():
        data = ingest_with_options(download_archive(name, downloads, mirror or UCI_BASE_URL), store, options)
    display.print_result(data.describe(), common.json, display.format_store)


@app.command
def generate(out: str, /, *, rows: int = 1_000_000, seed: int = 0, overwrite: Flag = False) -> None:
    """Write generated rows shaped like SUSY (a 0/1 label, then 18 features) to a .parquet or CSV file."""
    from bochner.datasets.generate import write_susy_like

    if rows < 1 or seed < 0:
        raise BochnerError("--rows must be at least 1, and --seed at least 0.")
    write_susy_like(out, rows, seed, overwrite)


@app.command
def info(path: str, /, *, json: Flag = False) -> None:
    """Describe a store or a model."""
    from bochner.files import locate

    filesystem, found = locate(path)
    if filesystem.isfile(found):
        from bochner.serialization.archive import read_summary

        display.print_result(read_summary(path, "model"), json, display.format_model)
    else:
        from bochner.store.dataset import open_dataset

        display.print_result(open_dataset(path).describe(), json, display.format_store)


@app.command
def verify(store: str, /, *, common: Annotated[CommonOptions, FLATTENED] = DEFAULT_COMMON_OPTIONS) -> None:
    """Check every file of a store against its manifest."""
    from bochner.store.dataset import open_dataset

    data = open_dataset(store)
    with common.connect_with_progress():
        data.verify()
    display.print_result({"rows": len(data.all), "intact": True}, common.json, display.format_key_values)
