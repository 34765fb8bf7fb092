"""Outputs keep their values and permissions, leave nothing behind, and hold no formulas or credentials."""

import os
import subprocess
import sys

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from pyarrow import parquet

import bochner
from bochner import BochnerError
from bochner.commands.writers import write_tables
from bochner.files import FsPath, open_atomic_file
from bochner.redaction import redact_credentials
from bochner.temporary_paths import create_temporary_directory

KILLED_WRITER = """
import os, sys
from bochner.files import open_atomic_file
from bochner.temporary_paths import create_temporary_directory
with create_temporary_directory(), open_atomic_file(sys.argv[1], True):
    os._exit(0)
"""


def write_batches(path, *batches):
    write_tables(map(pa.table, batches), path, overwrite=True, verbatim=False)


@pytest.fixture
def model_path(tmp_path):
    frame = pd.DataFrame({"town": ["Gent", "Aalst"] * 20, "x": np.linspace(0, 1, 40)})
    bochner.LSSVMRegressor(n_basis=8, gamma=1, alpha=1).fit(frame, frame.x.rename("y")).save(tmp_path / "m.model")
    return tmp_path / "m.model"


def test_formulas_are_escaped_and_numbers_are_not(tmp_path):
    formulas = ["=1+1", "+A1+A2", "+E1", "-e2", "-1+1", "-\nSUM(A1)", " @SUM(A1)", "\u00a0=1", "＝1", "\tx"]
    others = ["-1", "+2.5e-3", "-1,000.5", "-5%", "-", "a=b"]
    cells = formulas + others
    write_batches(
        tmp_path / "out.csv", {"=text": cells, "label": pa.array(cells).dictionary_encode(), "x": [-1.5] * 16}
    )
    actual, expected = pd.read_csv(tmp_path / "out.csv", dtype=str), ["'" + cell for cell in formulas] + others
    assert actual["'=text"].tolist() == actual["label"].tolist() == expected
    assert set(actual["x"]) == {"-1.5"}


def test_zarr_keeps_large_integers_and_nulls_of_later_batches(tmp_path):
    ids = [2**62 + 1, 2**62 + 2, None, 2**62 + 3]
    write_batches(tmp_path / "out.zarr", {"id": ids[:2], "flag": [True, False]}, {"id": ids[2:], "flag": [None, True]})
    group = zarr.open_group(tmp_path / "out.zarr", mode="r")
    assert np.ma.array(group["id"][:], mask=group["id_is_null"][:]).tolist() == ids
    assert np.ma.array(group["flag"][:], mask=group["flag_is_null"][:]).tolist() == [True, False, None, True]


def test_any_column_name_gets_its_own_zarr_array(tmp_path):
    names = ["km/h", "km_h", "KM_H", "..", "zarr.json", "__x", ".zarray", "n" * 300]
    write_batches(tmp_path / "out.zarr", {name: [index] for index, name in enumerate(names)})
    arrays = zarr.open_group(tmp_path / "out.zarr", mode="r").array_values()
    assert {array.attrs["column"]: int(array[0]) for array in arrays} == dict(zip(names, range(8), strict=True))


def test_a_column_that_changes_its_type_is_converted_exactly_or_refused(tmp_path):
    write_batches(path := tmp_path / "out.parquet", {"id": [None]}, {"id": ["a"]})
    assert parquet.read_table(path)["id"].to_pylist() == [None, "a"]
    with pytest.raises(BochnerError, match="changes its type"):
        write_batches(path, {"id": [1]}, {"id": [1.5]})


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")
@pytest.mark.parametrize(("name", "mode"), [("out.csv", 0o600), ("out.csv", 0o664), ("out.zarr", 0o750)])
def test_replacing_through_a_link_keeps_the_link_and_the_mode(name, mode, tmp_path):
    write_batches(target := tmp_path / name, {"old": [1]})
    target.chmod(mode)
    (link := tmp_path / f"link-{name}").symlink_to(target)
    write_batches(link, {"new": [2]})
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, mode)
    assert (target / "new").exists() if target.is_dir() else target.read_text() == "new\n2\n"


def test_leftovers_of_a_killed_process_are_removed_but_not_those_of_a_live_one(tmp_path):
    output_path = tmp_path / "out.csv"
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        with create_temporary_directory(), open_atomic_file(output_path, True):
            live_names = set(os.listdir(tmp_path))
            environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(tmp_path)}
            subprocess.run([sys.executable, "-c", KILLED_WRITER, output_path], env=environment, check=True)
            assert live_names < set(os.listdir(tmp_path))
        with create_temporary_directory():
            write_batches(output_path, {"x": [1]})
    assert os.listdir(tmp_path) == ["out.csv"]


def test_a_mistyped_bucket_is_not_created(s3_bucket, model_path):
    frame = pd.DataFrame({"x": [1.5, 2.5, 3.5]})
    for write in (
        lambda: bochner.ingest(frame, "s3://dtaa/store.zarr"),
        lambda: bochner.load(model_path).save("s3://dtaa/m.model"),
        lambda: FsPath.from_location("s3://dtaa/runs/job.yaml").write(b""),
    ):
        with pytest.raises(FileNotFoundError, match="no bucket 'dtaa'"):
            write()
    assert FsPath.from_location(s3_bucket).filesystem.ls("", refresh=True) == ["data"]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://ann:s3cr/e?t@host:8443/a.csv?sig=abc", "https://host:8443/a.csv"),
        ("ftp://ann:p@ss@host/a.csv", "ftp://host/a.csv"),
        ("zip://a.csv::https://token@host/a.zip", "zip://a.csv::https://host/a.zip"),
        ("https://host:8443/ann@example/a.csv", "https://host:8443/ann@example/a.csv"),
    ],
)
def test_an_error_shows_a_url_without_its_credentials(url, expected):
    assert redact_credentials(url) == expected
    assert str(BochnerError(f"Cannot read {url} now.")) == f"Cannot read {expected} now."


def test_s3_credentials_in_a_url_are_refused_unquoted(model_path):
    with pytest.raises(BochnerError, match=r"^s3://data/m.model: credentials belong"):
        bochner.load(model_path).save("s3://key:generated@data/m.model")


def test_predict_and_evaluate_report_unusable_columns_and_skipped_lines(cli, model_path):
    frame = pd.DataFrame({"town": ["Lier", "Mol"] * 10, "x": np.linspace(0, 1, 20), "y": np.linspace(0, 2, 20)})
    model_path.with_name("new.csv").write_text(frame.to_csv(index=False) + "\n# exported today\n")
    bochner.ingest(frame, "new.zarr", target="y", test_fraction=0.5)
    for source in ("new.csv", "new.zarr"):
        for command in (["predict", "--out", "out.csv", "--overwrite"], ["evaluate"]):
            notes = " ".join(cli(command[0], model_path, source, *command[1:], "--json").json["notes"])
            assert "'town' has no category known to the model" in notes
            assert ("1 comment line" in notes) == (source == "new.csv")
    assert "--missing applies only to files" in cli("evaluate", model_path, "new.zarr", "--missing", "0").error
    assert "applies only to a store" in cli("evaluate", model_path, "new.csv", "--split", "train").error
