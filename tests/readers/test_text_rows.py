"""Which lines of delimited text are rows, and how text is decoded."""

from collections import Counter

import dask
import numpy as np
import pandas as pd
import pytest
from helpers import load_in_source_order
from hypothesis import given
from hypothesis import strategies as st

import bochner
from bochner import BochnerError, readers
from bochner.data.options import EdgeOptions, IngestOptions, PredictOptions
from bochner.graphs.edges import read_graph
from bochner.readers import delimited, text_streams

ROWS = "north,1.5,0\nsouth,2.5,1\n" * 10
HEADER = "site,depth,y\n"
INGEST, PREDICT = IngestOptions(), PredictOptions()


def read_rows(path, content, options, known=()):
    """The rows as lists of text, the skipped lines by kind, and the source."""
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    (source,) = readers.open_sources(path, options, known)
    batches = [piece.read_batch(()) for piece in source.iter_partitions()]
    rows = [list(row.values()) for batch in batches for row in batch.table.to_pylist()]
    return rows, sum((batch.skipped_lines for batch in batches), Counter()), source


@pytest.fixture(params=[8 << 20, 50], ids=["one piece", "small pieces"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_PARTITION_BYTES", request.param)
    monkeypatch.setattr(delimited, "_BYTES_PER_COLUMN", 1)
    return tmp_path / "rows.csv"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    ("line", "ingest_kind", "predict_kind"),
    [
        ("# 12,3.5,1", None, None),
        (",,", "empty", None),
        ('"","",""', "empty", None),
        ("# 4 depot,,", "comment", None),
        ("# checked", "comment", "comment"),
        ("# checked, twice, today", "comment", "comment"),
        ('# a 5" disk', "comment", "comment"),
        ("  ", "blank", "blank"),
        ("", "blank", "blank"),
        ("site,depth,y", "repeated header", "repeated header"),
        ('\ufeff"Site","Depth","Y"', "repeated header", "repeated header"),
    ],
)
def test_a_line_is_a_row_or_is_counted(line, ingest_kind, predict_kind, newline, path):
    content = f"{HEADER}{ROWS}{line}\n{ROWS}".replace("\n", newline)
    for options, kind in [(INGEST, ingest_kind), (PREDICT, predict_kind)]:
        rows, skipped_lines, _ = read_rows(path, content, options)
        assert (len(rows), skipped_lines) == ((40, {kind: 1}) if kind else (41, {}))
        assert rows[0] == ["north", "1.5", "0"]


@pytest.mark.parametrize("header", ["", HEADER, "Survey,,\n,,\n" + HEADER])
@pytest.mark.parametrize("first_row", [",,", "u7,,", "# 12,3.5,1", ",,1", "north,NA,"])
def test_a_sparse_first_row_is_predicted(header, first_row, path):
    rows, skipped_lines, source = read_rows(path, f"{header}{first_row}\n{ROWS}", PREDICT)
    assert (rows[0], len(rows), skipped_lines, source.has_names) == (first_row.split(","), 21, {}, bool(header))


def test_titles_and_units_are_counted_in_a_note(path):
    rows, _, source = read_rows(path, f"Survey,,\n,,\n{HEADER},m,\n{ROWS}", INGEST)
    assert (len(rows), source.names) == (20, ["site", "depth", "y"])
    assert source.notes[0].startswith("Skipped 3 title")
    assert len(read_rows(path, f"Survey,,\n{ROWS}", INGEST)[0]) == 20


@pytest.mark.parametrize("row", [["red", "high"], ["1.5", "high"]])
@pytest.mark.parametrize("preamble", ["Survey,\n,\nx,y", "Survey\nx,y", "sep=,\nx,y", "x,y\n-,", "x,y\n# note"])
def test_the_header_of_two_columns_is_found(preamble, row, path):
    rows, _, source = read_rows(path, f"{preamble}\n" + f"{','.join(row)}\n" * 9, INGEST)
    assert (source.names, rows) == (["x", "y"], [row] * 9)


def test_a_commented_out_row_of_numbers_is_a_comment(path):
    numbers = "1.5,0\n2.5,1\n" * 10
    rows, skipped_lines, _ = read_rows(path, f"x,y\n{numbers}# 3.5,1\n{numbers}", PREDICT)
    assert (len(rows), skipped_lines) == (40, {"comment": 1})


def test_a_blank_line_in_one_column_is_a_missing_cell(path):
    content = "x\n\n1.5\n\n2.5\n3.5\n"
    assert read_rows(path, content, PREDICT)[0] == [[""], ["1.5"], [""], ["2.5"], ["3.5"]]
    assert read_rows(path, content, INGEST)[:2] == ([["1.5"], ["2.5"], ["3.5"]], {"blank": 2})


@pytest.mark.parametrize("content", ["north\n# 4 depot\nnorth\nfar south\n", "red,round\n", "u1,red\nu2,blue\n"])
def test_text_without_a_header_keeps_its_first_row(content, path):
    assert read_rows(path, content, PREDICT)[0] == [line.split(",") for line in content.splitlines()]


def test_lines_inside_a_quoted_cell_are_kept(tmp_path):
    cell = "first\n\n# second\n,,\nsite,depth,y\nlast"
    rows, skipped_lines, _ = read_rows(tmp_path / "a.csv", f'{HEADER}{ROWS}"{cell}",1,0\n\n{ROWS}', INGEST)
    assert (rows[20], skipped_lines) == ([cell, "1", "0"], {"blank": 1})


def test_headers_of_concatenated_text_tables(path):
    rows = "red,round,high\nblue,flat,low\n" * 8
    content = f"colour,shape,label\n{rows}" * 2
    assert read_rows(path, content, IngestOptions(target=["label"]))[1] == {"repeated header": 1}
    assert len(read_rows(path, rows, INGEST)[0]) == 16
    with pytest.raises(BochnerError, match="`header=True` or `header=False`"):
        read_rows(path, content, INGEST)
    with pytest.raises(BochnerError, match=r"line 18: .* another order"):
        read_rows(path, f"colour,shape,label\n{rows}shape,colour,label\n", IngestOptions(header=True))


@given(st.integers(0, 2**32), st.booleans(), st.sampled_from(",;\t"))
def test_prediction_reads_every_row_that_pandas_wrote(tmp_path_factory, seed, header, delimiter):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(60, 3)).round(2), columns=["a", "b", "c"]).astype(str)
    frame.insert(0, "site", rng.choice(["north", "# 12", "south"], 60))
    frame = frame.mask(rng.random(frame.shape) < np.linspace(0.95, 0, 60)[:, None] ** 3, "")
    content = frame.to_csv(index=False, header=header, sep=delimiter)
    assert read_rows(tmp_path_factory.mktemp("rows") / "a.csv", content, PREDICT)[0] == frame.to_numpy().tolist()


def test_an_empty_row_with_a_label_is_a_row(tmp_path):
    (tmp_path / "X.csv").write_text("a,b\n1,2\n,\n3,4\n5,6\n")
    for labels, expected in [("0\n1\n0\n1\n", [0, 1, 0, 1]), ("0\n\n1\n1\n\n", [0, 1, 1])]:
        (tmp_path / "y.txt").write_text(labels)
        data = bochner.ingest(tmp_path / "X.csv", tmp_path / "s", labels=tmp_path / "y.txt", overwrite=True)
        assert load_in_source_order(data.all)[1].tolist() == expected


@pytest.mark.parametrize("row_count", [1, 100_000])
def test_a_line_over_the_limit_is_located(row_count, tmp_path, monkeypatch):
    monkeypatch.setattr(text_streams, "MAX_LINE_BYTES", 1 << 20)
    content = "a,y\n" + "1234567890.5,0\n" * row_count + "9" * (1 << 20) + ",1\n2,1\n"
    with pytest.raises(BochnerError, match=f"line {row_count + 2}: longer than the limit of 1 MB"):
        read_rows(tmp_path / "a.csv", content, INGEST)


@pytest.mark.parametrize(
    ("encoding", "option"),
    [
        *[(name, name) for name in ["latin-1", "cp850", "mac_roman", "utf-8-sig", "utf-16-be", "utf-32"]],
        *[("utf-8-sig", "utf-8"), ("utf-16", "utf-8"), ("utf-16", "cp1252")],
    ],
)
def test_every_text_format_is_decoded_alike(encoding, option, path):
    options = IngestOptions(encoding=option)
    assert read_rows(path, ("a,y\n" + "1,Köln\n" * 30).encode(encoding), options)[0] == [["1", "Köln"]] * 30
    assert read_rows(path, "@attribute y {Köln}\n@data\nKöln\n".encode(encoding), options)[0] == [["Köln"]]
    assert read_rows(path, "# Köln\n1 1:2\n".encode(encoding), options)[:2] == ([["1"]], {"comment": 1})
    gml = path.with_suffix(".gml")
    gml.write_text('graph [ node [ id 0 label "Köln" ] node [ id 1 ] edge [ source 0 target 1 ] ]', encoding)
    assert read_graph([str(gml)], EdgeOptions(encoding=option)).node_names.to_pylist() == ["Köln", "1"]


@pytest.mark.parametrize("row", [b"1,x\n", b"1 1:2\n"])
@pytest.mark.parametrize("row_count", [1, 600_000])
def test_an_undecodable_byte_is_an_error(row, row_count, tmp_path):
    with pytest.raises(BochnerError, match="`encoding="):
        read_rows(tmp_path / "a", row * row_count + b"\xe9" + row, IngestOptions(header=False))


@pytest.mark.parametrize("encoding", ["utf-9", "hex"])
def test_an_unknown_encoding_is_named(encoding, tmp_path):
    with pytest.raises(BochnerError, match=f"Unknown encoding '{encoding}'"):
        read_rows(tmp_path / "a.csv", ROWS, IngestOptions(encoding=encoding))


@pytest.mark.parametrize(("units", "target"), [("(m),(kg)", "last"), ("metres,kilograms", "y")])
def test_units_below_a_header_of_two_columns_are_skipped(units, target, path):
    path.write_text(f"x,y\n{units}\n" + "".join(f"{index}.5,{index}.25\n" for index in range(30)))
    data = bochner.ingest(path, path.with_suffix(".zarr"), target=target)
    assert (data.schema.names, data.schema.targets, len(data.all)) == (["x"], ("y",), 30)


def test_a_bad_cell_in_the_first_row_is_not_taken_for_a_column_name(path):
    path.write_text("month,y\n1900-01,bad\n" + "".join(f"{year}-01,{year}.5\n" for year in range(1901, 1990)))
    with pytest.raises(bochner.BochnerError, match="line 2, column 'y': 'bad'"):
        bochner.ingest(path, path.with_suffix(".zarr"), target="y", task="regression", categorical="month")


@pytest.mark.parametrize(
    ("row_count", "thread_count", "encoding"), [(50, 1, "utf-8"), (50, 1, "utf-16"), (400_000, 4, "utf-8")]
)
def test_a_row_of_totals_without_a_line_end_is_refused(row_count, thread_count, encoding, tmp_path):
    rows = "".join(f"s{index % 9},{index}.5,{index % 2}\n" for index in range(row_count))
    (tmp_path / "rows.csv").write_text(f"site,depth,y\n{rows}Total,12345.5,1", encoding)
    with dask.config.set(num_workers=thread_count), pytest.raises(bochner.BochnerError, match="a row of totals"):
        bochner.ingest(tmp_path / "rows.csv", tmp_path / "rows.zarr", target="y")
