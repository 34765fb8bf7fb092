"""Frames of every library are matched with the model by column name."""

import uuid
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import r2_score

import bochner
from bochner import BochnerError, Forecaster, LSSVMClassifier, LSSVMRegressor

PARAMETERS = {"n_basis": 64, "gamma": 0.05, "alpha": 0.01}
CONVERTERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
    "dask": lambda frame: dd.from_pandas(frame, npartitions=3),
}


def generate_table(row_count=120):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "length": rng.normal(size=row_count),
            "count": rng.integers(20, 40, row_count),
            "town": rng.choice(["Gent", "Lima", "Oslo"], row_count),
            "zone": pd.Categorical(rng.choice(["10", "20"], row_count)),
            "delay": pd.to_timedelta(rng.integers(0, 100, row_count), unit="s"),
        }
    )
    y = X.length + X["count"] / 5 + 2 * (X.town == "Gent") - (X.zone == "10") + X.delay.dt.total_seconds() / 50
    return X, y.rename("price")


X, y = generate_table()


@pytest.fixture(scope="module")
def model():
    fitted = LSSVMRegressor(**PARAMETERS).fit(X, y)
    assert r2_score(y, fitted.predict(X)) > 0.99
    return fitted


@given(
    library=st.sampled_from(list(CONVERTERS)), columns=st.permutations(list(X.columns)), chunk_rows=st.integers(25, 120)
)
@settings(max_examples=20)
def test_predictions_ignore_library_column_order_and_partitioning(model, library, columns, chunk_rows):
    frame = X[columns].assign(unused=1.0)
    frame = dd.from_pandas(frame, chunksize=chunk_rows) if library == "dask" else CONVERTERS[library](frame)
    np.testing.assert_allclose(np.asarray(model.predict(frame)), model.predict(X), atol=1e-6)


@pytest.mark.parametrize("library", CONVERTERS)
def test_every_library_gives_the_same_model(library):
    weight = pd.Series(np.linspace(0.5, 2, len(y)), name="weight")
    expected = LSSVMRegressor(**PARAMETERS).fit(X, y.to_numpy(), weight.to_numpy()).predict(X)
    convert = CONVERTERS[library]
    columns = convert(pd.concat([y, weight], axis=1))
    vectors = [columns.select(name) if library == "lazy polars" else columns[name] for name in ("price", "weight")]
    fitted = LSSVMRegressor(**PARAMETERS).fit(convert(X), *vectors)
    np.testing.assert_allclose(fitted.predict(X), expected, atol=1e-5)
    assert fitted.score(convert(X), *vectors) == pytest.approx(r2_score(y, expected, sample_weight=weight))
    assert fitted.feature_names_in_.tolist() == list(X.columns)


@pytest.mark.parametrize("library", CONVERTERS)
def test_every_library_is_ingested(library, tmp_path):
    frame = CONVERTERS[library](X.assign(price=y))
    data = bochner.ingest(frame, tmp_path / "store", target="price", test_fraction=0)
    assert [column.kind for column in data.schema.features] == ["number", "number", "category", "category", "number"]
    stored, targets = data.train.sample(len(X), as_frame=True)
    order = np.argsort(targets)
    np.testing.assert_allclose(stored.delay[order], X.delay.dt.total_seconds()[np.argsort(y)])
    assert stored.town[order].tolist() == X.town[np.argsort(y)].tolist()


@pytest.mark.parametrize(
    "labels", [pl.Series, pa.array, lambda values: pl.Series(values, dtype=pl.Enum(["no", "yes"]))]
)
def test_series_are_class_labels(labels):
    expected = np.where(X.town == "Gent", "yes", "no").tolist()
    classifier = LSSVMClassifier(**PARAMETERS).fit(X, labels(expected))
    assert classifier.predict(X).tolist() == expected
    assert classifier.score(pl.from_pandas(X), labels(expected)) == 1


def test_pandas_indexes_are_ignored(model):
    relabelled = y.set_axis(y.index[::-1])
    np.testing.assert_array_equal(LSSVMRegressor(**PARAMETERS).fit(X, relabelled).predict(X), model.predict(X))


@pytest.mark.parametrize("labels", [[0, 1], [1, 0], [2020, 2021], [7, "a"], [1, "1"], [("a", 1), ("a", 2)]])
def test_labels_need_not_be_strings(labels):
    frame = X[["length", "count"]].set_axis(labels, axis=1)
    fitted = LSSVMRegressor(**PARAMETERS).fit(frame, y)
    np.testing.assert_allclose(fitted.predict(frame.iloc[:, ::-1]), fitted.predict(frame.to_numpy()), atol=1e-6)
    with pytest.raises(BochnerError, match="lacks"):
        fitted.predict(frame.set_axis([labels[1], 99], axis=1))


def test_duplicate_labels_are_accepted_only_in_the_training_order(model):
    frame = X[["length", "count", "town"]].set_axis(["a", "a", "town"], axis=1)
    fitted = LSSVMRegressor(**PARAMETERS).fit(frame, y)
    expected = LSSVMRegressor(**PARAMETERS).fit(X.iloc[:, :3], y).predict(X)
    np.testing.assert_allclose(fitted.predict(frame), expected)
    with pytest.raises(BochnerError, match="several columns labelled 'a'"):
        fitted.predict(frame.iloc[:, ::-1])
    with pytest.raises(BochnerError, match="several columns labelled 'length'"):
        model.predict(pd.concat([-X.length, X], axis=1))


@pytest.mark.parametrize(("library", "labels"), [("pandas", [5, 6]), ("polars", ["u", "v"]), ("dask", ["u", "v"])])
def test_targets_are_matched_by_name(library, labels):
    targets = pd.concat([y, -10 * X.length], axis=1).set_axis(labels, axis=1)
    fitted = LSSVMRegressor(**PARAMETERS).fit(X, targets)
    swapped = CONVERTERS[library](targets.iloc[:, ::-1])
    expected = r2_score(targets, fitted.predict(X))
    assert [fitted.score(X, swapped), fitted.evaluate(X, swapped)["r2"]] == pytest.approx([expected] * 2)
    with pytest.raises(BochnerError, match="the model's are"):
        fitted.score(X, targets.set_axis([labels[1], "other"], axis=1))


CODES = np.arange(len(X)) % 3


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (pd.cut(CODES, 3), "category"),
        (pd.arrays.IntervalArray.from_arrays(CODES, CODES + 1), "category"),
        (pd.Categorical(np.array([1, "a", 2.5], dtype=object)[CODES]), "category"),
        ([uuid.UUID(int=int(code)) for code in CODES], "category"),
        (pd.period_range("2020-01", periods=3, freq="M")[CODES], "date"),
        (pd.arrays.SparseArray(CODES), "number"),
        (pd.array(CODES, "Int64"), "number"),
    ],
)
def test_pandas_dtypes_are_features(values, kind):
    frame = pd.DataFrame({"feature": values, "town": X.town})
    classifier = LSSVMClassifier(**PARAMETERS | {"gamma": 0.5}).fit(frame, CODES)
    assert classifier.preprocessor_.schema.features[0].kind == kind
    assert classifier.predict(frame).tolist() == CODES.tolist()


@pytest.mark.parametrize("library", ["arrow", "dask"])
def test_types_do_not_come_from_the_first_partition(library):
    late = pd.DataFrame({"length": X.length, "town": X.town.astype(object).where(X.index >= 60, None)})
    parts = [late[:60], late[60:]]
    if library == "dask":
        frame = dd.concat([dd.from_pandas(part, npartitions=1) for part in parts])
    else:
        frame = pa.concat_tables(map(pa.table, parts), promote_options="default")
    labels = (late.town == "Gent").to_numpy()
    assert LSSVMClassifier(**PARAMETERS).fit(frame, labels).score(late, labels) == 1


@pytest.mark.parametrize("library", ["pandas", "polars", "dask"])
@pytest.mark.parametrize(("column", "value"), [("town", "Rome"), ("length", np.nan)])
def test_an_unusable_column_is_named(model, library, column, value):
    with pytest.warns(UserWarning, match=f"'{column}'.* {len(X)} rows"):
        model.predict(CONVERTERS[library](X.assign(**{column: value})))
    with warnings.catch_warnings(action="error"):
        model.predict(CONVERTERS[library](X.assign(**{column: X[column].mask(X.index < 100, value)})))


def test_an_unusable_column_of_a_store_is_named(model, tmp_path):
    data = bochner.ingest(X.assign(town=X.town + "!", price=y), tmp_path / "store", target="price")
    for method in (model.predict, model.evaluate):
        with pytest.warns(UserWarning, match="'town'"):
            method(data.test)


def test_feature_names_include_omitted_columns():
    frame = X.assign(reference=[f"P-{index}" for index in X.index])
    with pytest.warns(UserWarning, match="looks like an id"):
        transformer = bochner.RandomFourierFeatures(n_components=4).fit(frame)
    assert transformer.n_features_in_ == 6
    assert len(transformer.get_feature_names_out(frame.columns)) == 4


@pytest.mark.parametrize(
    ("features", "targets", "message"),
    [
        ("rows.csv", y, "bochner.ingest"),
        (X.to_dict("list"), y, "unsupported type dict"),
        ((row for row in [[1.0]]), y, "unsupported type generator"),
        (X[[]], y, "no columns"),
        (X.assign(length=1j), y, "'length' has dtype complex128"),
        (dd.from_pandas(X.length), y, "two dimensions"),
        (np.ma.masked_less(X[["length"]].to_numpy(), 0), y, "masked values"),
        (dd.from_pandas(X).to_delayed()[0], y, "is a Dask Delayed"),
        (X.to_dict("records"), y, "not 'dict'"),
        (X, X.delay, "y has dtype timedelta64"),
        (X, X.delay.to_numpy(), "y has dtype timedelta64"),
        (X, X.town, "y must hold numbers"),
        (X, pl.Series([None, *y[1:]]), "y contains NaN"),
    ],
)
def test_unsupported_input_is_explained(features, targets, message):
    with pytest.raises(BochnerError, match=message):
        LSSVMRegressor(**PARAMETERS).fit(features, targets)


@pytest.mark.parametrize("library", ["pandas", "dask"])
def test_a_missing_label_is_explained(library):
    frame = CONVERTERS[library](X.assign(label=X.town.mask(X.index == 3)))
    with pytest.raises(BochnerError, match="missing labels"):
        LSSVMClassifier(**PARAMETERS).fit(frame[["length"]], frame["label"])


def test_xarray_arrays_are_arrays():
    values = X[["length", "count"]].to_numpy()
    fitted = LSSVMRegressor(**PARAMETERS).fit(xr.DataArray(values).chunk(50), xr.DataArray(y.to_numpy()))
    expected = LSSVMRegressor(**PARAMETERS).fit(values, y).predict(values)
    np.testing.assert_allclose(fitted.predict(xr.DataArray(values)), expected, atol=1e-6)


@pytest.mark.parametrize("library", ["pandas", "lazy polars", "arrow", "dask"])
def test_the_forecaster_matches_frames_by_name(library):
    convert = CONVERTERS[library]
    series = pd.DataFrame({"sales": 10.0 * (X.town == "Gent"), "stock": 50 + X.length})
    parameters = {"n_basis": 256, "gamma": 0.003, "alpha": 1e-5}
    forecaster = Forecaster(lags=1, inputs=["town", "length"], params=parameters)
    forecaster.fit(convert(X[:100]), convert(series[:100]))
    assert forecaster.series_names_ == ["sales", "stock"]
    np.testing.assert_allclose(forecaster.forecast(4, convert(X.iloc[100:104, ::-1])), series[100:104], atol=0.3)
    history = convert(X.iloc[:110, ::-1]), convert(series.iloc[:110, ::-1])
    expected = forecaster.forecast(4, X[110:114], X[:110], series[:110].to_numpy())
    np.testing.assert_allclose(forecaster.forecast(4, X[110:114], *history), expected, atol=1e-6)


def test_the_forecaster_takes_unshifted_arrays_after_a_store(tmp_path):
    frame = pd.DataFrame({"pressure": 100_000 + X.length, "level": 3 * X.length})
    data = bochner.ingest(frame[:100], tmp_path / "store", target="level", split="order")
    forecaster = Forecaster(lags=1, inputs=["pressure"], params=PARAMETERS).fit(data.all)
    for future in (frame[100:103], frame.pressure[100:103].to_numpy()):
        np.testing.assert_allclose(forecaster.forecast(3, future)[:, 0], frame.level[100:103], atol=0.3)


def test_the_forecaster_refuses_a_descending_time_index():
    with pytest.raises(BochnerError, match="time index of y"):
        Forecaster().fit(None, y.set_axis(pd.date_range("2020-01-01", periods=len(y))[::-1]))
