"""A pyarrow table behaves as a pandas frame does, and each library's own traps are avoided."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from sklaplace._data.frames import check_column_order, column_labels
from sklaplace._data.tables import count_rows, take_rows
from sklaplace.datasets import (
    far_away,
    permuted_columns,
    scaled_columns,
    smoothed_noise,
    uniform_noise,
)
from sklaplace.preprocessing import TabularEncoder

GENERATORS = [far_away, uniform_noise, scaled_columns, permuted_columns]
DAYS = pd.to_datetime(["2020-01-01", "2020-07-04", None, "2021-03-01"])
FRAME = pd.DataFrame(
    {
        "size": np.array([1.5, np.nan, 3.5, 4.0], dtype=np.float32),
        "count": [1, 2, 3, 40],
        "name": ["a", None, "c", "a"],
        "flag": [True, False, True, False],
        "day": DAYS,
        "instant": DAYS.tz_localize("Asia/Tokyo"),
        "wait": DAYS - DAYS[0],
        "code": pd.Categorical([30, 10, None, 20]),
    }
)
ARROW = pa.Table.from_pandas(FRAME).replace_schema_metadata()
CHUNKED = pa.concat_tables([ARROW[:1], ARROW[1:]])


@pytest.mark.parametrize("table", [ARROW, CHUNKED, ARROW.to_pandas(types_mapper=pd.ArrowDtype)])
def test_arrow_is_encoded_as_pandas_is(table):
    reference, encoder = TabularEncoder().fit(FRAME), TabularEncoder().fit(table)
    assert_array_equal(encoder.get_feature_names_out(), reference.get_feature_names_out())
    assert {"code=10", "code:missing", "instant"} < set(encoder.get_feature_names_out())
    assert_allclose(encoder.transform(FRAME), reference.transform(FRAME))
    assert_allclose(reference.transform(table), reference.transform(FRAME))


def test_arrow_numbers_with_gaps():
    table = pa.table({"a": [1, None, 3], "b": [0.5, 1.5, None]})
    expected = [[-1, -1, 0, 0, 0, 0], [0, 1, 1, 0, 0, 0], [1, 0, 0, 1, 0, 0]]
    assert_array_equal(TabularEncoder().fit_transform(table), expected)


def test_large_arrow_integers_stay_apart_beside_a_gap():
    values = pa.array([2**60, 2**60 + 1, None])
    encoder = TabularEncoder().fit(pa.table({"a": values.dictionary_encode()}))
    assert_array_equal(encoder.transform(pa.table({"a": values})), np.eye(3, 5))


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    ("labels", "message"), [("ba", "'b' is where 'a' was"), ("az", "- z\n|'z' is where 'b' was")]
)
def test_swapped_and_renamed_columns_are_refused_by_name(library, labels, message):
    encoder = TabularEncoder().fit(library({label: [1, 2] for label in "ab"}))
    with pytest.raises(ValueError, match=message):
        encoder.transform(library({label: [1, 2] for label in labels}))


@pytest.mark.parametrize("generator", GENERATORS)
@pytest.mark.parametrize("n_samples", [1, 9])
def test_outliers_from_arrow_are_those_from_pandas(generator, n_samples):
    expected = pa.Table.from_pandas(generator(FRAME, n_samples=n_samples), preserve_index=False)
    result = generator(CHUNKED, n_samples=n_samples)
    assert result.to_pydict() == expected.to_pydict()
    assert result.schema.types[0] == pa.float32()
    assert result.schema.types[2:] == ARROW.schema.types[2:]


def test_smoothed_noise_from_arrow():
    pixels = np.random.default_rng(0).random((5, 4))
    result = smoothed_noise(pa.table(list(pixels.T), list("wxyz")), image_shape=(2, 2))
    assert result.column_names == list("wxyz")
    assert_allclose(result, smoothed_noise(pixels, image_shape=(2, 2)))


@pytest.mark.parametrize("table", [ARROW, ARROW.to_pandas(types_mapper=pd.ArrowDtype)])
def test_a_dictionary_of_integers_is_not_numeric(table):
    with pytest.raises(ValueError, match="'code' is not numeric"):
        far_away(table, columns=["code"])


@pytest.mark.parametrize("generator", GENERATORS)
def test_repeated_and_unusual_labels_are_kept(generator):
    X = np.random.default_rng(0).random((5, 3))
    for frame in [
        pd.DataFrame(X, columns=[0, 0, ("a", 1)], index=list("vwxyz")),
        pa.table(list(X.T), ["a", "a", "b"]),
        pl.DataFrame(X, schema=["*", "^a.*$", "a"]),
    ]:
        result = generator(frame)
        assert (type(result), column_labels(result)) == (type(frame), column_labels(frame))
        assert_allclose(np.asarray(result), generator(X))


def test_take_rows_of_arrow():
    positions = np.array([3, 0, 3])
    assert take_rows(CHUNKED, positions).to_pylist() == [ARROW.to_pylist()[i] for i in positions]
    assert count_rows(take_rows({"x": ARROW}, positions[:0])) == 0


@pytest.mark.parametrize(
    "X", [np.eye(2), [[1]], {"a": [1]}, sparse.eye(2), FRAME["size"], ARROW["size"], None]
)
def test_only_frames_have_labels(X):
    assert column_labels(X) is None


def test_a_moved_column_is_named_with_its_input():
    check_column_order(["a", "b"], ("a", "b"))
    check_column_order(["a", "b"], [])
    with pytest.raises(ValueError, match="Column b of X_val is where a was"):
        check_column_order(["b", "a"], ["a", "b"], "X_val")


@pytest.mark.thorough
def test_no_frame_library_is_needed():
    script = """
import sys

class Uninstalled:
    def find_spec(self, name, path, target=None):
        if name in ("pandas", "polars", "pyarrow"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Uninstalled())
from sklaplace import TabularEncoder, datasets
TabularEncoder().fit_transform(datasets.far_away([[1, "a"], [None, "b"]]))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert not process.returncode, process.stderr
