"""HDF5, Zarr, NumPy and ROOT files, against the values that were written."""

import base64
import struct

import fsspec
import h5py
import numpy as np
import pytest
import uproot
import zarr
from helpers import load_in_source_order
from scipy import sparse
from test_part_files import read_columns

import bochner
from bochner import BochnerError
from bochner.data.options import IngestOptions, ReadOptions
from bochner.readers import open_sources
from bochner.readers.hdf5 import verify_local_dataset

X = np.arange(1.0, 61.0).reshape(20, 3)
y = np.arange(20) % 2


@pytest.fixture
def ingest_rows(tmp_path):
    def ingest(source, **options):
        dataset = bochner.ingest(source, tmp_path / "store", overwrite=True, **options)
        return [None if values is None else values.tolist() for values in load_in_source_order(dataset.all)]

    return ingest


def get_notes(source, options=None):
    return " ".join(open_sources(source, options or ReadOptions())[0].notes)


def write_virtual_file(directory, row_count=20):
    layout = h5py.VirtualLayout((row_count, 3), X.dtype)
    for index, rows in enumerate([slice(0, 10), slice(10, 20)]):
        with h5py.File(directory / f"part{index}.h5", "w") as file:
            file["X"] = X[rows]
        layout[rows] = h5py.VirtualSource(f"part{index}.h5", "X", (10, 3))
    with h5py.File(directory / "all.h5", "w") as file:
        file.create_virtual_dataset("X", layout)
    return directory / "all.h5"


def test_a_virtual_dataset_is_read_from_its_sources(tmp_path, ingest_rows):
    path = write_virtual_file(tmp_path)
    assert (ingest_rows(path)[0], get_notes(path)) == (X.tolist(), "")
    assert "cells without a source" in get_notes(write_virtual_file(tmp_path, row_count=25))


@pytest.mark.parametrize("absent", ["file", "dataset"])
def test_an_absent_virtual_source_is_an_error(absent, tmp_path, ingest_rows):
    path = write_virtual_file(tmp_path)
    (tmp_path / "part1.h5").unlink()
    if absent == "dataset":
        h5py.File(tmp_path / "part1.h5", "w").close()
    with pytest.raises(BochnerError, match=r"part1\.h5#X, which does not exist"):
        ingest_rows(path)
    with h5py.File(path) as file, pytest.raises(BochnerError, match="does not exist"):
        verify_local_dataset(file["X"])


def test_a_remote_virtual_dataset_is_refused(tmp_path, ingest_rows):
    with fsspec.open(url := f"memory://{tmp_path.name}/all.h5", "wb") as file:
        file.write(write_virtual_file(tmp_path).read_bytes())
    with pytest.raises(BochnerError, match="only on a local file system"):
        ingest_rows(url)


def test_hdf5_links_are_followed(tmp_path, ingest_rows):
    with h5py.File(tmp_path / "labels.h5", "w") as file:
        file["values"] = y
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["raw/pixels"] = X
        file["X"], file["alias"], file["raw/cycle"] = h5py.SoftLink("/raw/pixels"), file["raw/pixels"], file["/"]
        file["y"], file["raw/unrelated"] = h5py.ExternalLink("labels.h5", "/values"), h5py.SoftLink("/absent")
    assert ingest_rows(tmp_path / "a.h5") == [X.tolist(), y.tolist()]
    (tmp_path / "labels.h5").unlink()
    with pytest.raises(BochnerError, match=r"'y' links to labels\.h5#/values"):
        ingest_rows(tmp_path / "a.h5")


@pytest.mark.parametrize("container", ["hdf5", "zarr 2", "zarr 3"])
def test_cf_attributes_are_decoded(container, tmp_path):
    arrays = {
        "X": (np.array([[-9999, 61], [4, -1]], "i2"), -9999, {"scale_factor": 0.5, "add_offset": 10}),
        "depth": (np.array([1e20, 2.5], "f4"), 1e20, {}),
        "serial": (np.array([2**60 + 1, -2]), -1, {"missing_value": [-2, -3]}),
    }
    path = tmp_path / "a"
    root = h5py.File(path, "w") if container == "hdf5" else zarr.create_group(path, zarr_format=int(container[-1]))
    for name, (values, fill_value, attributes) in arrays.items():
        if container == "zarr 2":  # these two are the encodings of xarray
            attributes = attributes | {"_ARRAY_DIMENSIONS": ["row", "column"][: values.ndim]}
            root.create_array(name, data=values, fill_value=fill_value, attributes=attributes)
        elif container == "zarr 3":
            encoded = base64.b64encode(struct.pack("<d", fill_value)).decode() if name == "depth" else fill_value
            root.create_array(name, data=values, attributes=attributes | {"_FillValue": encoded})
        else:
            root.create_dataset(name, data=values).attrs.update(attributes | {"_FillValue": [fill_value]})
    if container == "hdf5":
        root.close()
    columns = read_columns(path)
    np.testing.assert_array_equal([columns["c0"], columns["c1"]], [[np.nan, 12], [40.5, 9.5]])
    assert (columns["depth"], columns["serial"]) == ([None, 2.5], [2**60 + 1, None])


@pytest.mark.parametrize("shards", [None, (10, 3)])
def test_absent_zarr_chunks_get_a_note(shards, tmp_path):
    array = zarr.create_array(tmp_path / "a.zarr", data=X, chunks=(5, 3), shards=shards)
    assert get_notes(tmp_path / "a.zarr") == ""
    (tmp_path / "a.zarr/c/1/0").unlink()
    for source in (tmp_path / "a.zarr", tmp_path, array):
        assert f"{2 if shards else 1} of the 4 chunks" in get_notes(source)


def test_unwritten_hdf5_chunks_get_a_note(tmp_path):
    for row_count in (15, 20):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.create_dataset("X", X.shape, X.dtype, chunks=(5, 2))[:row_count] = X[:row_count]
        assert ("unwritten chunks" in get_notes(tmp_path / "a.h5")) == (row_count < 20)


def test_two_arrays_named_like_a_target_need_a_choice(tmp_path, ingest_rows):
    np.savez(path := tmp_path / "a.npz", X=X, y=y, label=1 - y)
    with pytest.raises(BochnerError, match="'y', 'label', each of which could be the target"):
        ingest_rows(path)
    assert ingest_rows(path, drop="y") == [X.tolist(), (1 - y).tolist()]
    assert "'label' is named like a target" in get_notes(path, IngestOptions(target=["y"]))


@pytest.mark.parametrize("dtype", ["f2", ">f2", ">f8", ">i8", ">u2", "g", "?"])
def test_numeric_dtypes_keep_their_values(dtype, tmp_path, ingest_rows):
    matrix = np.asfortranarray((X % 7).astype(dtype))
    np.savez(tmp_path / "a.npz", X=matrix, extra=matrix[:, 0], y=y.astype(dtype))
    expected = np.column_stack([matrix, matrix[:, 0]]).astype(float)
    assert ingest_rows(tmp_path / "a.npz") == [expected.tolist(), y.tolist()]


def test_text_dates_and_enums_in_arrays(tmp_path):
    words, times = ["Liège", "NA"], np.array(["2024-01-01T10", "9999-12-31T23"], ">M8[h]")
    np.savez(tmp_path / "a.npz", unicode=np.array(words, ">U8"), time=times)
    assert read_columns(tmp_path / "a.npz") == {"unicode": words, "time": times.tolist()}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["fixed"], file["variable"] = np.char.encode(words), words
        file.create_dataset("color", data=[7, 1], dtype=h5py.enum_dtype({"red": 1, "blue": 7}))
        file["records"] = np.array([(1, [2, 3]), (4, [5, 6])], [("a", ">i4"), ("b", "f2", 2)])
    expected = {"fixed": words, "variable": words, "color": [7, 1], "a": [1, 4], "b0": [2, 5], "b1": [3, 6]}
    assert read_columns(tmp_path / "a.h5") == expected
    assert open_sources(tmp_path / "a.h5", ReadOptions())[0].categorical == {"color"}


def test_complex_values_are_refused_by_name(ingest_rows):
    with pytest.raises(BochnerError, match="complex128 values"):
        ingest_rows(X[:, 0] * 1j)


@pytest.mark.parametrize("convert", [sparse.csr_array, sparse.csc_matrix, sparse.coo_matrix, sparse.dia_array])
def test_sparse_matrices_are_ingested(convert, ingest_rows):
    assert ingest_rows(convert(X % 2 * X))[0] == (X % 2 * X).tolist()


def test_masked_cells_are_missing():
    np.testing.assert_array_equal(read_columns(np.ma.masked_equal([[1, -1], [3, 4]], -1))["c1"], [np.nan, 4])


@pytest.mark.parametrize("create", ["mktree", "mkrntuple"])
def test_root_trees_and_rntuples(create, tmp_path):
    columns = {"event": np.array([2**63 + 1, 5], "u8"), "energy": np.array([1.5, 2.5], "f4"), "hit": y[:2] > 0}
    with uproot.recreate(tmp_path / "a.root") as file:
        getattr(file, create)("events", columns | {"tracks": X[:2]})
    assert read_columns(tmp_path / "a.root") == {name: values.tolist() for name, values in columns.items()}
    assert "'tracks'" in get_notes(tmp_path / "a.root")


def test_vectors_beside_a_matrix_are_matched_by_name(tmp_path, ingest_rows):
    depth = np.arange(20) + 0.5
    np.savez(tmp_path / "a.npz", X=X, y=y, depth=depth)
    np.savez(tmp_path / "b.npz", depth=depth, y=y, X=X)
    expected = [np.column_stack([X, y]).tolist() * 2, depth.tolist() * 2]
    assert ingest_rows([tmp_path / "a.npz", tmp_path / "b.npz"], target="depth") == expected
