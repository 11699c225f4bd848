import datetime as dt
import enum
import os
import pickle
import statistics
import subprocess
import sys
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.utils import estimator_checks

from sklaplace.preprocessing import TabularEncoder

UTC = dt.UTC
RECORDS = {
    "height": [1.5, None, 4.0, -2.0],
    "count": [1, 2, None, 7],
    "flag": [True, False, None, True],
    "price": [Decimal("1.10"), Decimal("2.25"), Decimal("0.30"), None],
    "day": [dt.date(1960, 1, 1), None, dt.date(2020, 2, 29), dt.date(2021, 1, 1)],
    "instant": [dt.datetime(2020, 3, day, 1, 30, 0, 250, UTC) for day in (1, 29, 30)] + [None],
    "wait": [dt.timedelta(seconds=-1.5), dt.timedelta(days=2), None, dt.timedelta(0)],
    "clock": [dt.time(1), dt.time(13, 30), dt.time(23, 59, 59), None],
    "city": ["Oslo", "Lima", None, "Oslo"],
    "void": [None] * 4,
}


def column(values):
    return np.array(values, dtype=object)[:, None]


def encode(X, **fit_params):
    return TabularEncoder().fit(X, **fit_params).transform(X)


def standardize(values):
    """The reference: the standard library works in exact fractions."""
    known = [value for value in values if value is not None]
    mean, deviation = statistics.mean(known), statistics.pstdev(known)
    return [0 if value is None else (value - mean) / deviation for value in values]


def typed_pandas():
    frame = pd.DataFrame(RECORDS, dtype=object).astype(
        {"height": "Float32", "count": "Int64", "flag": "boolean", "city": "category"}
    )
    return frame.assign(
        day=pd.to_datetime(frame["day"]).astype("datetime64[ns]"),
        instant=pd.to_datetime(frame["instant"]).dt.tz_convert("Europe/Oslo"),
        wait=pd.to_timedelta(frame["wait"]),
    )


def typed_polars():
    return pl.DataFrame(RECORDS).with_columns(
        pl.col("city").cast(pl.Enum(["Rome", "Oslo", "Lima"])),
        pl.col("instant").dt.convert_time_zone("Asia/Tokyo").dt.cast_time_unit("ns"),
        pl.col("void").cast(pl.String),
    )


FRAMES = {
    "pandas": lambda: pd.DataFrame(RECORDS),
    "pandas objects": lambda: pd.DataFrame(RECORDS, dtype=object),
    "pandas typed": typed_pandas,
    "pandas typed, as objects": lambda: typed_pandas().astype(object),
    "polars": lambda: pl.DataFrame(RECORDS),
    "polars typed": typed_polars,
}


@pytest.fixture(scope="module")
def expected():
    """RECORDS, encoded by hand."""
    amounts = {
        "price": float,
        "day": dt.date.toordinal,
        "instant": dt.datetime.timestamp,
        "wait": dt.timedelta.total_seconds,
        "clock": lambda time: 3600 * time.hour + 60 * time.minute + time.second,
    }
    names = list(RECORDS)
    outputs = {
        name: standardize([None if v is None else amounts.get(name, float)(v) for v in values])
        for name, values in list(RECORDS.items())[:8]
    }
    outputs |= {"city=Lima": [0, 1, 0, 0], "city=Oslo": [1, 0, 0, 1]}
    outputs |= {f"{name}:missing": [v is None for v in RECORDS[name]] for name in names[:9]}
    return pd.DataFrame(outputs | {"n_unseen_values": 0, "n_unexpected_gaps": 0}, dtype=float)


@estimator_checks.parametrize_with_checks([TabularEncoder()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_set_output_transform_polars,
    ],
)
def test_scikit_learn_checks_of_names(check):
    check("TabularEncoder", TabularEncoder())


@pytest.mark.parametrize("carrier", FRAMES)
def test_any_frame_fits_and_any_other_transforms(carrier, expected):
    encoder = TabularEncoder().fit(FRAMES[carrier]())
    assert encoder.get_feature_names_out().tolist() == list(expected)
    for make in FRAMES.values():
        assert_allclose(encoder.transform(make()), expected, atol=1e-12)


@pytest.mark.parametrize("library", [pd, pl])
def test_one_row_frames_whose_dtypes_are_guessed(library, expected):
    encoder = TabularEncoder().fit(typed_pandas())
    for i in range(4):
        row = library.DataFrame({name: values[i : i + 1] for name, values in RECORDS.items()})
        assert_allclose(encoder.transform(row), expected[i : i + 1], atol=1e-12)


def test_a_list_of_mixed_rows(expected):
    assert_allclose(encode(list(zip(*RECORDS.values(), strict=True))), expected, atol=1e-12)
    assert_array_equal(encode([[1, "a"], [3, "b"]]), [[-1, 1, 0, 0, 0], [1, 0, 1, 0, 0]])


def test_outputs_are_traced_to_their_columns():
    encoder = TabularEncoder().fit([["a", 1, None], ["b", None, None], ["a", 2, None]])
    assert encoder._layout.origin.tolist() == [1, 0, 0, 1, -1, -1]
    assert encoder._layout.numeric.tolist() == [True] + [False] * 5
    encoded, surprises = encoder._encode([["a", None, None], ["c", 1, 5], [None, 1, None]])
    assert_array_equal(surprises, [[0, 0, 0], [1, 0, 1], [1, 0, 0]])
    assert_array_equal(encoded, [[0, 1, 0, 1, 0, 0], [-1, 0, 0, 0, 2, 0], [-1, 0, 0, 0, 0, 1]])


def test_the_same_numbers_in_any_container(tmp_path):
    X = np.random.default_rng(0).integers(0, 2, (50, 3)).astype(float)
    np.save(tmp_path / "X.npy", X)
    reference = encode(X)
    assert_allclose(reference, np.c_[(X - X.mean(0)) / X.std(0), np.zeros((50, 2))])
    for other in [
        *(X.astype(dtype) for dtype in (np.float16, np.float32, np.uint8, ">i4", bool, object)),
        X.tolist(),
        np.asfortranarray(X),
        X[::-1, ::-1].copy()[::-1, ::-1],
        np.load(tmp_path / "X.npy", mmap_mode="r"),
        sparse.csr_matrix(X),
        sparse.csr_array(X),
        *(pd.DataFrame(X).astype(dtype) for dtype in (float, "Int8", "boolean", "Sparse[float]")),
        *(pl.DataFrame(X).cast(dtype) for dtype in (pl.Float64, pl.Int128, pl.Boolean)),
    ]:
        encoded = encode(other)
        assert encoded.dtype == np.float64
        assert_array_equal(encoded, reference)


def test_masked_cells_are_gaps():
    masked = np.ma.masked_equal([[1], [-999], [3]], -999)
    assert_array_equal(encode(masked), encode([[1], [np.nan], [3]]))


@pytest.mark.parametrize("dtype", ["U", "S", "T"])
def test_string_arrays(dtype):
    encoder = TabularEncoder().fit(np.array([["b"], ["a"]], dtype=dtype))
    assert_array_equal(encoder.transform([["a"], ["b"], ["c"]]), np.eye(3, 4))


@pytest.mark.parametrize(
    ("offset", "scale"), [(0, 1e-300), (0, 1e-30), (0, 1e30), (0, 1e300), (1e6, 1e-6)]
)
def test_numbers_are_standardised_at_any_scale(offset, scale):
    values = offset + scale * np.random.default_rng(0).normal(size=10_000)
    tolerance = 1e-12 + np.spacing(float(offset)) / scale
    assert_allclose(encode(values[:, None])[:, 0], standardize(values.tolist()), atol=tolerance)


def test_far_away_numbers_are_not_clipped():
    encoder = TabularEncoder().fit([[1], [5]])
    assert_allclose(encoder.transform([[1e30], [-97]])[:, 0], [5e29, -50])


@pytest.mark.parametrize("value", [0.1, -1e-30, 1e30])
def test_a_constant_column_is_zero_and_a_change_shows(value):
    X = np.tile([value, 0], (7, 1))
    encoder = TabularEncoder().fit(X)
    assert not encoder.transform(X).any()
    assert_allclose(encoder.transform([[3 * value, 5]]), [[2 * np.sign(value), 5, 0, 0]])


def test_rounding_error_is_not_blown_up():
    assert_allclose(encode([[0.3], [0.1 + 0.2], [0.3]]), 0, atol=1e-15)


def test_a_table_of_gaps_alone():
    encoder = TabularEncoder().fit(np.full((3, 2), np.nan))
    assert_array_equal(encoder.transform([[np.nan, np.nan], [1, np.nan]]), [[0, 0], [1, 0]])


def test_new_gaps_in_a_numeric_table_share_a_column():
    encoder = TabularEncoder().fit([[0, 0, 0], [2, 2, 2]])
    assert_array_equal(encoder.transform([[np.nan, 3, np.nan]]), [[0, 2, 0, 0, 2]])


def test_a_category_is_its_value():
    encoder = TabularEncoder().fit(pd.DataFrame({"a": pd.Categorical([2, 1], [9, 2, 1])}))
    for frame in [
        *(pd.DataFrame({"a": [1, 2, 9]}, dtype=d) for d in (int, float, "Int8", "category")),
        pd.DataFrame({"a": [np.float32(1), Decimal("2.0"), "1"]}),
        pl.DataFrame({"a": [1.0, 2.0, 2.5]}),
    ]:
        assert_array_equal(encoder.transform(frame), np.eye(3, 4))


def test_large_integer_categories_stay_apart():
    values = [2**60, 2**60 + 1, None]
    frame = pd.DataFrame({"a": pd.array(values, dtype="Int64")})
    encoder = TabularEncoder().fit(frame.astype("category"))
    for other in (frame, pl.DataFrame({"a": values})):
        assert_array_equal(encoder.transform(other), np.eye(3, 5))


def test_dates_as_categories():
    frame = pd.DataFrame({"a": pd.to_datetime(["2020-01-01", "2021-01-01", None])})
    encoder = TabularEncoder().fit(frame.astype("category"))
    assert encoder.get_feature_names_out()[0] == "a=2020-01-01T00:00:00"
    assert_array_equal(encoder.transform(frame), np.eye(3, 5))


@pytest.mark.parametrize(
    "values",
    [
        pd.cut([1, 9], 2),
        [uuid.UUID(int=1), uuid.UUID(int=2)],
        list(enum.Enum("Size", "LARGE SMALL")),
    ],
)
def test_other_values_that_name_categories(values):
    assert_array_equal(encode(pd.DataFrame({"a": values})), np.eye(2, 4))


def test_periods_are_dates():
    frame = pd.DataFrame({"a": pd.period_range("2021-01", periods=3, freq="M")})
    assert_allclose(encode(frame)[:, 0], standardize([0, 31, 59]))


def test_output_names_are_distinct():
    names = TabularEncoder().fit(column([1, "1"])).get_feature_names_out()
    assert len(set(names)) == len(names) == 4


def test_rare_values_are_not_novel():
    encoder = TabularEncoder(max_categories=2).fit(column(list("zzzzyyybbc")))
    assert encoder.get_feature_names_out()[:3].tolist() == ["x0=y", "x0=z", "x0:rare"]
    assert_array_equal(encoder.transform(column(list("yzbcd"))), np.eye(5)[[0, 1, 2, 2, 3]])


@pytest.mark.parametrize(("n_values", "repeats"), [(12, 1), (20_000, 1), (11_000, 2)])
def test_identifiers_are_neither_stored_nor_novel(n_values, repeats):
    encoder = TabularEncoder().fit(column([f"id{i}" for i in range(n_values)] * repeats))
    assert len(pickle.dumps(encoder)) < 3000
    assert_array_equal(encoder.transform([["new"]])[0, -3:], [1, 0, 0])
    assert len(encoder.get_feature_names_out()) == (3 if repeats == 1 else 35)


def test_a_frequent_value_among_identifiers_keeps_its_column():
    encoder = TabularEncoder().fit(column([f"id{i}" for i in range(50)] + ["guest"] * 9))
    assert_array_equal(encoder.transform([["guest"], ["new"]]), np.eye(2, 4))


@pytest.mark.thorough
def test_a_new_process_knows_the_rare_values_and_imports_no_polars():
    encoder = TabularEncoder(max_categories=1).fit(column(list("aab")))
    script = (
        "import pickle, sys;"
        "print(pickle.load(sys.stdin.buffer).transform([['b'], ['c']])[:, -2]);"
        "print('polars' in sys.modules)"
    )
    process = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps(encoder),
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
    )
    assert process.stdout.splitlines() == [b"[0. 1.]", b"False"], process.stderr.decode()


def test_integer_weights_are_repeated_rows():
    X = np.array([[1, "a"], [4, "b"], [None, "z"], [2, "a"], [8, "c"]], dtype=object)
    weights = [1, 3, 0, 1, 1]
    weighted = TabularEncoder(max_categories=1).fit(X, sample_weight=weights)
    repeated = TabularEncoder(max_categories=1).fit(X.repeat(weights, axis=0))
    assert weighted.get_feature_names_out()[1] == "x1=b"
    assert_allclose(weighted.transform(X), repeated.transform(X))


cells = st.none() | st.integers(0, 3) | st.sampled_from("abc")
rows = st.lists(st.tuples(st.none() | st.floats(-1e30, 1e30), cells), min_size=1, max_size=12)


@given(rows, st.integers(1, 3))
def test_training_rows_are_no_surprise_and_ignore_each_other(X, limit):
    encoder = TabularEncoder(max_categories=limit).fit(X)
    encoded = encoder.transform(X)
    assert np.isfinite(encoded).all()
    assert not encoded[:, -2:].any()
    assert_array_equal(np.vstack([encoder.transform([row]) for row in X]), encoded)
    backwards = TabularEncoder(max_categories=limit).fit(X[::-1])
    assert_array_equal(backwards.get_feature_names_out(), encoder.get_feature_names_out())


@pytest.mark.parametrize("labels", [["a", "b"], [0, 1]])
def test_reordered_columns_are_refused(labels):
    frame = pd.DataFrame([[1, 2], [3, 4]], columns=labels)
    with pytest.raises(ValueError, match=f"{labels[1]!r} is where {labels[0]!r} was"):
        TabularEncoder().fit(frame).transform(frame[labels[::-1]])


@pytest.mark.parametrize(
    ("seen", "value", "error", "message"),
    [
        ([1.0, 2.0], np.inf, ValueError, "infinity in column 'b'"),
        (["u", "v"], -np.inf, ValueError, "infinity in column 'b'"),
        ([None, None], np.inf, ValueError, "infinity in column 'b'"),
        ([0, 1e-300], 1e300, ValueError, "'b' holds 1e.300 in row 0"),
        ([1, 2], "3", ValueError, "'b' held numbers in fit, but now holds text, such as '3'"),
        ([1, 2], dt.date(2020, 1, 1), ValueError, "'b' held numbers .* dates"),
        (RECORDS["day"], 18_000, ValueError, "'b' held dates .* numbers"),
        (RECORDS["instant"], dt.datetime(2020, 1, 1), ValueError, "'b' .* without a time zone"),
        ([1, 2], 1j, ValueError, "Complex data not supported, but column 'b'"),
        (["u", "v"], [1], TypeError, "column 'b'.* not 'list'"),
    ],
)
def test_bad_values_name_their_column(seen, value, error, message):
    encoder = TabularEncoder().fit(pd.DataFrame({"a": 0, "b": seen}))
    with pytest.raises(error, match=message):
        encoder.transform(pd.DataFrame({"a": [0], "b": [value]}))


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([1, 2], "Expected 2D array"),
        (pd.Series([1, 2]), "Expected a 2-dimensional container"),
        (np.ones((2, 2, 2)), "Found array with dim 3"),
        (pd.DataFrame({"a": []}), "0 sample"),
        (pl.DataFrame(), "0 sample"),
        ([[1, np.inf]], "infinity in column 1"),
    ],
)
def test_a_failed_fit_changes_nothing(X, message):
    encoder = TabularEncoder().fit([[1], [3]])
    with pytest.raises(ValueError, match=message):
        encoder.fit(X)
    assert_array_equal(encoder.transform([[4]]), [[2, 0, 0]])


@pytest.mark.parametrize("limit", [0, 2.5, True, None])
def test_bad_max_categories(limit):
    with pytest.raises(ValueError, match="max_categories"):
        TabularEncoder(max_categories=limit).fit([[1]])


@pytest.mark.parametrize("weights", [[1, -1], [0, 0], [1], [1, np.nan]])
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="sample_weight"):
        encode([[1], [2]], sample_weight=weights)


def test_measurements_spoilt_by_text_draw_a_warning():
    frame = pd.DataFrame({"mass": ["?"] + [f"{i}.5" for i in range(40)]})
    with pytest.warns(UserWarning, match="'mass' looks like numbers"):
        encode(frame)
    encode(frame.astype("category"))


def test_a_real_table_read_by_either_library(data_home):
    path = data_home / "tables" / "titanic.csv.gz"
    assert_array_equal(encode(pd.read_csv(path)), encode(pl.read_csv(path)))


@pytest.mark.parametrize("dtype", ["category", "string", "string[python]"])
@pytest.mark.parametrize("new", [["b", None, "z", "a", "b"], [None, None]])
def test_columns_read_by_their_codes_encode_as_objects_do(dtype, new):
    def encoded(kind):
        old = pd.DataFrame({"x": pd.Series(["c", "a", None, "b", "a"], dtype=kind)})
        encoder = TabularEncoder().fit(old, sample_weight=[0, 1, 1, 1, 1])
        return encoder.transform(pd.DataFrame({"x": pd.Series(new, dtype=kind)}))

    np.testing.assert_array_equal(encoded(dtype), encoded(object))


@pytest.mark.parametrize(
    "levels", [[2**60, 2**60 + 1], pd.date_range("2020", periods=2, tz="Asia/Tokyo", unit="ns")]
)
def test_a_gap_leaves_the_other_categories_as_they_are(levels):
    def frame(codes):
        return pd.DataFrame({"x": pd.Categorical.from_codes(codes, levels)})

    encoded = TabularEncoder().fit(frame([0, 1])).transform(frame([1, -1, 0]))
    np.testing.assert_array_equal(encoded, [[0, 1, 0, 0], [0, 0, 0, 1], [1, 0, 0, 0]])


def test_what_a_scaler_leaves_of_a_constant_is_zero():
    encoder = TabularEncoder().fit(np.c_[[-1.0, 1.0], [2e-16, 2e-16], [3e-6, 3e-6]])
    assert_allclose(encoder.transform([[0, 5, 6e-6]])[0, :3], [0, 5, 1])
