import bz2
import gzip
import lzma
import zipfile

import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from helpers import load_in_source_order, read_store_contents
from sklearn.datasets import dump_svmlight_file

import bochner
from bochner import BochnerError
from bochner.readers import delimited, source


@pytest.fixture(params=["whole", "in pieces"])
def read(request, tmp_path, monkeypatch):
    """Ingest some text or bytes, also cut into pieces of a few lines."""
    if request.param == "in pieces":
        monkeypatch.setattr(delimited, "_PARTITION_BYTES", 3001)
        monkeypatch.setattr(delimited, "_BYTES_PER_COLUMN", 1)

    def ingest(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return bochner.ingest(tmp_path / name, tmp_path / "store", overwrite=True, **{"target": "last"} | options)

    return ingest


def format_csv(frame, **options):
    return frame.to_csv(index=False, **options)


VARIANTS = {
    "CRLF": lambda f: format_csv(f, lineterminator="\r\n"),
    "CR": lambda f: format_csv(f, lineterminator="\r"),
    "BOM": lambda f: format_csv(f).encode("utf-8-sig"),
    "UTF-16": lambda f: format_csv(f, sep="\t").encode("utf-16"),
    "UTF-16 big-endian": lambda f: ("\ufeff" + format_csv(f)).encode("utf-16-be"),
    "title rows": lambda f: "Customers, all regions\nExported 2024-03-01\n\n" + format_csv(f),
    "padded title": lambda f: "Customers,,,,,\n,,,,,\n" + format_csv(f),
    "units row": lambda f: format_csv(f).replace("\n", "\n,years,EUR,,,\n", 1),
    "decomposed accents": lambda f: format_csv(f[:300]) + format_csv(f[300:], header=False).replace("è", "e\u0300"),
    "comments": lambda f: "# made by a script\n# version 2\n" + format_csv(f) + "# end\n",
    "Excel's hint": lambda f: "sep=;\n" + format_csv(f, sep=";"),
    "blank lines": lambda f: format_csv(f).replace("\nP-0100", "\n\n   \nP-0100") + "\n\n",
    "empty rows": lambda f: format_csv(f).replace("\nP-0300", "\n,,,,,\nP-0300") + ",,,,,\n,,,,,",
    "all quoted": lambda f: format_csv(f, quoting=1),
    "comma and space": lambda f: format_csv(f, quoting=2).replace(",", ", "),
    "decimal commas": lambda f: format_csv(f, sep=";", decimal=","),
    "quoted decimal commas": lambda f: format_csv(f, decimal=","),
    "thousands": lambda f: format_csv(f.assign(income=f.income.map("${:,.2f}".format, na_action="ignore"))),
    "bars": lambda f: format_csv(f, sep="|"),
    "spaces": lambda f: format_csv(f, sep=" ", na_rep="NA").replace(" 20", " \t 20").replace("\n", " \n  "),
    "trailing separator": lambda f: format_csv(f).replace("\n", ",\n"),
    "no final newline": lambda f: format_csv(f).rstrip(),
    "other marks for gaps": lambda f: format_csv(f, na_rep="N/A"),
    "header case": lambda f: format_csv(f.rename(columns=str.upper)),
    "value case": lambda f: (
        format_csv(f[:300]) + format_csv(f[300:].assign(buys=f.buys.str.upper(), town=f.town.str.lower()), header=False)
    ),
    "day first": lambda f: format_csv(f, date_format="%d/%m/%Y"),
    "month first": lambda f: format_csv(f, date_format="%m/%d/%y"),
    "dotted dates": lambda f: format_csv(f, date_format="%d.%m.%Y %H:%M"),
    "month names": lambda f: format_csv(f, date_format="%b %d, %Y"),
    "zoned times": lambda f: format_csv(f, date_format="%Y-%m-%dT02:00:00+02:00"),
    "a float on the last line": lambda f: format_csv(f[:-1]) + format_csv(f[-1:].astype({"age": float}), header=False),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_the_same_store(variant, read, people):
    clean = read_store_contents(read(format_csv(people), target="buys"))
    assert read_store_contents(read(VARIANTS[variant](people), target="buys")) == clean


def test_a_clean_file_keeps_its_values(read, people):
    data = read(format_csv(people))
    frame, y = data.all.sample(len(people), as_frame=True)
    expected = people.drop(columns="ref").sort_values(["joined", "age", "income"], ignore_index=True)
    found = frame.assign(buys=y).sort_values(["joined", "age", "income"], ignore_index=True)
    assert (found.town.astype(str) == expected.town).all() and (found.buys == expected.buys).all()
    assert (found.joined == expected.joined).all()
    np.testing.assert_allclose(found[["age", "income"]], expected[["age", "income"]], rtol=1e-7)
    assert (data.schema.ids, "'ref' looks like an id" in data.manifest.notes[1]) == (("ref",), True)


def test_workers_read_their_own_part_of_a_shared_file(read, people, request):
    content = "\ufeffA title\n" + format_csv(people)
    expected = read_store_contents(read(content))
    request.getfixturevalue("client")
    assert read_store_contents(read(content)) == expected
    assert read_store_contents(read(gzip.compress(content.encode()), "data.gz")) == expected
    with pytest.raises(BochnerError, match="line 603, column 'age'"):
        read(content + "P-9,forty,1.5,Gent,2021-01-01,yes")


def test_line_breaks_inside_quotes(read, people):
    data = read(format_csv(people.assign(town=people.town.str.replace("e", 'e",\n'))))
    assert (len(data.all), data.schema.features[2].categories[0]) == (600, 'Ge",\nnt')


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("P-9,forty,1.5,Gent,2021-01-01,yes", r"data.csv, line 403, column 'age': 'forty' is not a number"),
        ("P-9,40,inf,Gent,2021-01-01,yes", r"line 403, column 'income': inf is beyond"),
        ("P-9,40,1.5,Gent,2021-02-30,yes", r"line 403, column 'joined': '2021-02-30' is not a valid date"),
        ("P-9,40,1.5,Gent,2021-01-01,", r"line 403, column 'buys': '' is missing"),
        ("P-9,40,1.5,Gent", r"line 403: 4 cells where other rows have 6"),
        ('P-9,40,1.5,Gent,2021-01-01,"yes', r"line 403: a quote is not closed"),
    ],
)
def test_a_bad_row_is_located(line, message, read, people, tmp_path):
    lines = format_csv(people).splitlines()
    with pytest.raises(BochnerError, match=message):
        read("\n".join([*lines[:401], "", line, *lines[401:]]))
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]


@pytest.mark.parametrize(
    ("content", "message", "remedy", "first_value"),
    [
        ("a;y\n1.234;p\n2.500;q\n3.750;p\n", "`decimal=", {"decimal": ","}, 1234),
        ('a,y\n"1,234",p\n"2,500",q\n3,p\n', "`decimal=", {"decimal": "."}, 1234),
        ("d,y\n01/02/1970,p\n03/04/1970,q\n", "`date_order=", {"date_order": "dmy"}, 31 * 86400),
        ("size,2020,y\n1,5,0\n2,6,1\n3,7,0\n", "`header=", {"header": True}, 1),
        ("a,y\n1,é\n2,q\n".encode("cp1252"), "`encoding=", {"encoding": "windows-1252"}, 1),
    ],
)
def test_ambiguity_names_the_option_that_settles_it(content, message, remedy, first_value, read):
    with pytest.raises(BochnerError, match=message):
        read(content)
    assert load_in_source_order(read(content, **remedy).all)[0][0, 0] == first_value


def test_a_damaged_first_row_is_not_taken_for_a_title_or_header(read):
    rows = "1.5,2.5,3.5,0\n4.5,5.5,6.5,1\n" * 20
    for first in ("1.5,2.5,0\n", "1.5,oops,3.5,0\n"):
        with pytest.raises(BochnerError, match="line 1"):
            read(first + rows)


def test_a_row_of_totals_is_not_taken_for_data(read):
    with pytest.raises(BochnerError, match="line 5: this looks like a row of totals"):
        read("shop,visits,sales\na,1,2.5\nb,2,3.5\na,3,1.5\nTotal,6,7.5\n")


def test_numeric_headers_as_pandas_writes_them(read):
    frame = pd.DataFrame(np.random.default_rng(0).random((50, 4)))
    assert len(read(format_csv(frame)).all) == 50
    data = read(frame.to_csv())
    assert (len(data.all), len(data.schema.features), len(data.schema.ids)) == (50, 3, 1)


def test_later_rows_can_revise_the_guesses(read, monkeypatch):
    monkeypatch.setattr("bochner.parsing.inference._MAX_SAMPLE_ROWS", 50)
    frame = pd.DataFrame({"x": np.arange(900) % 7, "late": [""] * 800 + ["red", "blue"] * 50})
    data = read(format_csv(frame.assign(y=np.maximum(np.arange(900) - 700, 0) * 0.37)))
    assert (data.schema.task, data.schema.features[1].categories) == ("regression", ("blue", "red"))


def build_zip_archive(data):
    import io

    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as bundle:
        bundle.writestr("README.txt", "About these data")
        bundle.writestr("inner/data.csv.gz", gzip.compress(data))
    return buffer.getvalue()


COMPRESSORS = {
    "gz": lambda data: gzip.compress(data[:999]) + gzip.compress(data[999:]),
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zip": build_zip_archive,
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_whole_and_cut_short(suffix, read, people):
    clean, packed = read_store_contents(read(format_csv(people))), COMPRESSORS[suffix](format_csv(people).encode())
    assert read_store_contents(read(packed, f"data.csv.{suffix}")) == clean
    with pytest.raises(BochnerError, match="cut short"):
        read(packed[:-200], f"data.csv.{suffix}")


X = np.random.default_rng(0).standard_normal((300, 6)).astype(np.float32) * (
    np.random.default_rng(1).random((300, 6)) < 0.6
)
y = np.arange(300) % 3
FRAME = pd.DataFrame(X).add_prefix("x").assign(label=y)


def write_source(kind, directory):
    match kind:
        case "parquet":
            FRAME.to_parquet(path := directory / "a.parquet", row_group_size=70)
            return path, {"target": "label"}
        case "directory of parquet":
            dd.from_pandas(FRAME, npartitions=3).to_parquet(path := directory / "parts")
            return path, {"target": "label"}
        case "glob":
            FRAME[:100].to_csv(directory / "part1.csv", index=False)
            FRAME[100:].iloc[:, ::-1].to_csv(directory / "part2.csv", index=False, sep=";")
            return directory / "part*.csv", {"target": "label"}
        case "hdf5" | "hdf5 by name":
            with h5py.File(path := directory / "a.h5", "w") as file:
                file["g/pixels"], file["g/labels"], file["other"] = X.reshape(300, 2, 3), y, np.ones((5, 5))
            return (f"{path}#g", {}) if kind == "hdf5" else (f"{path}#g/pixels", {"labels": f"{path}#g/labels"})
        case "libsvm from 0" | "libsvm from 1":
            dump_svmlight_file(
                X.astype(float), y, str(path := directory / "a.txt"), zero_based="0" in kind, comment="hello"
            )
            return path, {}
        case "arff":
            header = "% note\n@RELATION r\n" + "".join(f"@attribute 'x {j}' real\n" for j in range(6))
            rows = format_csv(FRAME, header=False).replace("\n", "\n% a comment\n", 3)
            (path := directory / "a.dat").write_text(f"{header}@attribute c {{0,1,2}}\n@data\n{rows}")
            return path, {}
        case "npy" | "npy by columns":
            np.save(directory / "X.npy", X if kind == "npy" else np.asfortranarray(X.astype(">f8")))
            np.savetxt(directory / "y.txt", y, "%d")
            return directory / "X.npy", {"labels": directory / "y.txt"}
        case "text with labels":
            np.savetxt(directory / "X.txt", X)
            np.save(directory / "y.npy", y)
            return directory / "X.txt", {"labels": directory / "y.npy"}
        case "npz":
            np.savez_compressed(path := directory / "a.npz", X=X, y=y)
            return path, {}
        case "zarr":
            group = zarr.create_group(str(path := directory / "a.zarr"))
            group.create_array("X", data=X, chunks=(64, 6)), group.create_array("y", data=y)
            return path, {}
        case "root":
            import uproot

            with uproot.recreate(path := directory / "a.root") as file:
                file.mktree("events", dict(FRAME.dtypes)).extend({name: FRAME[name].to_numpy() for name in FRAME})
            return path, {"target": "label"}
        case "url":
            FRAME.to_csv(url := f"memory://{directory.name}/a.csv", index=False)
            return url, {"target_index": 6}
    return FRAME if kind == "pandas" else dd.from_pandas(FRAME, npartitions=4), {"target": "label"}


@pytest.mark.parametrize(
    "kind",
    [
        *["parquet", "directory of parquet", "glob", "hdf5", "hdf5 by name", "libsvm from 0", "libsvm from 1", "arff"],
        *["npy", "npy by columns", "text with labels", "npz", "zarr", "root", "url", "pandas", "dask"],
    ],
)
def test_every_format_gives_the_same_rows(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "PARTITION_CELLS", 500)
    monkeypatch.setattr("bochner.readers.libsvm.PARTITION_CELLS", 500)
    given, options = write_source(kind, tmp_path)
    store = f"memory://{tmp_path.name}/store" if kind == "url" else tmp_path / "store"
    found_X, found_y = load_in_source_order(bochner.ingest(given, store, **options).all)
    np.testing.assert_array_equal(found_X, X)
    np.testing.assert_array_equal(found_y, y)


def test_libsvm_files_need_not_have_the_same_highest_index(tmp_path):
    (tmp_path / "train").write_text("+1 1:1 3:2\n-1 2:5\n")
    (tmp_path / "test").write_text("1 2:7\n-1 1:4 9:1\n")
    data = bochner.ingest(tmp_path / "train", tmp_path / "s", test=tmp_path / "test")
    assert [part.tolist() for part in load_in_source_order(data.test)] == [[[0, 7, 0], [4, 0, 0]], [1, -1]]
    (tmp_path / "test").write_text("1 2:7\n\n-1 1:4 9:x\n")
    with pytest.raises(BochnerError, match="line 3: '9:x'"):
        bochner.ingest(tmp_path / "test", tmp_path / "t", format="libsvm")


@pytest.mark.parametrize(("count", "word"), [(299, "fewer"), (301, "more")])
def test_labels_must_match_row_for_row(count, word, tmp_path):
    np.save(tmp_path / "y.npy", np.arange(count) % 2)
    with pytest.raises(BochnerError, match=f"{word} rows"):
        bochner.ingest(X, tmp_path / "s", labels=tmp_path / "y.npy")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (lambda: ("1," * 100_001 + "1\n") * 3, {}, "the limit is 100,000"),
        (lambda: "1" * (18 << 20), {}, "longer than the limit"),
        (lambda: "1 999999999:1\n", {"target": []}, "the limit is 100,000"),
        (
            lambda: "a,y\n" + "".join(f"w{k},{k % 2}\n" for k in range(200_001)),
            {"categorical": "a"},
            "200,000 categories",
        ),
        (lambda: "a,y\n" + "".join(f"1,w{k}\n" for k in range(10_001)), {}, "10,000 classes"),
        (lambda: "", {}, "no rows"),
        (lambda: "a,b\n", {}, "no rows"),
        (lambda: "a,y\n\xe9,1\n", {"encoding": "ascii"}, "not ascii text"),
    ],
)
def test_limits_and_non_tables_are_refused(content, options, message, tmp_path):
    (tmp_path / "a").write_text(content(), encoding="utf-8")
    with pytest.raises(BochnerError, match=message):
        bochner.ingest(tmp_path / "a", tmp_path / "s", **{"target": "last"} | options)


@pytest.mark.parametrize("missing_marker", ["", "NaN", "n/a"])
def test_a_first_row_whose_numbers_are_all_missing_is_not_taken_for_units(missing_marker, tmp_path):
    (tmp_path / "a.csv").write_text(f"colour,kind,weight\nred,x,{missing_marker}\n" + "blue,y,1.5\nred,x,2.5\n" * 5)
    assert len(bochner.ingest(tmp_path / "a.csv", tmp_path / "s", target="kind").all) == 11


def test_an_empty_libsvm_file_is_said_to_have_no_rows(tmp_path):
    (tmp_path / "a.libsvm").write_text("\n")
    with pytest.raises(BochnerError, match="has no rows"):
        bochner.ingest(tmp_path / "a.libsvm", tmp_path / "store")
