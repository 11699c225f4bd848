import pickle
from copy import deepcopy
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse, stats

from sklaplace.datasets import (
    far_away,
    permuted_columns,
    scaled_columns,
    smoothed_noise,
    uniform_noise,
)

NUMERIC = [far_away, uniform_noise, scaled_columns]
TABULAR = [*NUMERIC, permuted_columns]
ALL = [*TABULAR, partial(smoothed_noise, image_shape=(2, 2))]
rng = np.random.default_rng(0)
X = rng.normal([0, 10, -1e3, 5], [1, 0.01, 50, 2], size=(200, 4))
IMAGES = rng.integers(10, 200, size=(20, 3, 16, 12), dtype=np.uint8)
RECORDS = {
    "size": [1.5, None, 3.5, 4.0],
    "count": [1, 2, None, 40],
    "name": ["a", None, "c", "d"],
    "flag": [True, False, True, False],
    "day": np.arange(4).astype("datetime64[D]").astype("datetime64[ms]"),
}


@pytest.mark.parametrize("generator", ALL)
def test_seeding_and_no_side_effects(generator):
    rows = X.copy()
    rows.flags.writeable = False
    state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    np.testing.assert_array_equal(generator(rows), generator(rows.tolist()))
    for seed in (1, None, np.random.default_rng(2), np.random.RandomState(3)):
        assert not np.array_equal(generator(rows), generator(rows, random_state=seed))
    assert pickle.dumps(np.random.get_state()) == state  # noqa: NPY002


@pytest.mark.parametrize("generator", ALL)
def test_every_container_gets_the_same_numbers_in_its_own_kind(generator):
    expected = generator(X, n_samples=300)
    assert expected.shape == (300, 4)
    for frame in (pd.DataFrame(X, columns=list("wxyz")), pl.DataFrame(X, schema=list("wxyz"))):
        result = generator(frame, n_samples=300)
        assert (type(result), list(result.columns)) == (type(frame), list("wxyz"))
        np.testing.assert_allclose(result.to_numpy(), expected)
    for kind in (sparse.csr_matrix, sparse.csr_array):
        result = generator(kind(X), n_samples=300)
        assert type(result) is kind
        np.testing.assert_allclose(result.toarray(), expected)
    images = generator(X.reshape(200, 2, 2).astype(np.float32), n_samples=7)
    assert (images.shape, images.dtype) == ((7, 2, 2), np.float32)


def test_far_away_is_gaussian_in_standardised_units():
    z = (far_away(X, scale=30, n_samples=3000) - X.mean(axis=0)) / X.std(axis=0) / 30
    assert stats.kstest(z, "norm").pvalue.min() > 0.001


def test_far_away_moves_constant_columns_and_ignores_gaps():
    rows = np.c_[np.full(30, 0.1), [np.nan, np.inf] + [-1, 1] * 14, np.full(30, np.nan)]
    result = far_away(rows, n_samples=3000)
    assert result[:, :2].std(axis=0) == pytest.approx(2000, rel=0.05)
    assert np.isnan(result[:, 2]).all()


def test_uniform_noise_fills_the_box():
    u = (uniform_noise(X, n_samples=3000) - X.min(axis=0)) / np.ptp(X, axis=0)
    assert stats.kstest(u, "uniform").pvalue.min() > 0.001
    assert stats.kstest(uniform_noise(X, bounds=(0, 1)).ravel(), "uniform").pvalue > 0.001


def test_scaled_columns_changes_exactly_one_cell_of_each_row():
    ratios = scaled_columns(X, factor=8) / X
    np.testing.assert_array_equal(np.sort(ratios), np.tile([1, 1, 1, 8], (200, 1)))
    assert (ratios == 8).sum(axis=0).min() > 30


def test_scaled_columns_never_returns_an_ordinary_row():
    rows = [[0, 2], [0, np.nan], [3, np.nan]]
    np.testing.assert_array_equal(scaled_columns(rows), [[0, 200], [300, np.nan]])
    assert scaled_columns(np.array([[200]], dtype=np.uint8)) == 20_000


def test_permuted_columns_keeps_margins_and_breaks_dependence():
    rows = np.tile(np.arange(500)[:, None], 3)
    result = permuted_columns(rows)
    np.testing.assert_array_equal(np.sort(result, axis=0), rows)
    assert np.abs(np.corrcoef(result.T) - np.eye(3)).max() < 0.15
    np.testing.assert_array_equal(permuted_columns(rows, columns=[-1])[:, :2], rows[:, :2])


@pytest.mark.parametrize("generator", NUMERIC)
@pytest.mark.parametrize("nullable", [False, True])
def test_pandas_changes_only_numbers(generator, nullable):
    frame = pd.DataFrame(RECORDS, index=[9, 9, 2, 5]).assign(code=pd.Categorical([3, 1, 3, 2]))
    frame = frame.convert_dtypes() if nullable else frame
    before, others = frame.copy(), ["name", "flag", "day", "code"]
    result = generator(frame)
    pd.testing.assert_frame_equal(frame, before)
    pd.testing.assert_frame_equal(result[others], frame[others].reset_index(drop=True))
    assert str(result["count"].dtype) == ("Float64" if nullable else "float64")
    assert result["count"].isna().sum() == (generator is scaled_columns)
    assert generator(frame, columns="size")["count"].dtype == frame["count"].dtype


@pytest.mark.parametrize("generator", NUMERIC)
def test_polars_changes_only_numbers(generator):
    frame = pl.DataFrame(RECORDS).cast({"size": pl.Float32, "name": pl.Categorical})
    result = generator(frame)
    assert result.drop("size", "count").equals(frame.drop("size", "count"))
    assert result.dtypes[:2] == [pl.Float32, pl.Float64]
    assert result["count"].null_count() == (generator is scaled_columns)


@pytest.mark.parametrize("library", [pd, pl])
def test_permuted_frames_keep_their_dtypes_and_values(library):
    frame = library.DataFrame(RECORDS)
    before, result = deepcopy(frame), permuted_columns(frame)
    assert frame.equals(before)
    assert list(result.dtypes) == list(frame.dtypes)
    for name in RECORDS:
        assert sorted(map(str, result[name])) == sorted(map(str, frame[name]))


def test_numbers_among_objects_are_found():
    rows = [[1, "a", True], [None, "b", False], [pd.NA, "c", True], [2.5, "d", True]]
    expected = [[100, "a", True], [250, "d", True]]
    assert scaled_columns(rows).tolist() == expected
    assert scaled_columns(pd.DataFrame(rows, dtype=object)).to_numpy().tolist() == expected


def test_smoothed_noise_has_the_filters_correlation_and_the_datas_range():
    images = np.random.default_rng(0).integers(10, 200, size=(30, 2, 48, 48), dtype=np.uint8)
    noise = smoothed_noise(images, sigma=1.5)
    np.testing.assert_allclose(noise.min(axis=(1, 2, 3)), 10)
    np.testing.assert_allclose(noise.max(axis=(1, 2, 3)), 199)
    z = stats.zscore(noise[..., 4:-4, 4:-4], axis=(2, 3))
    expected = pytest.approx(np.exp(-(2**2) / (4 * 1.5**2)), abs=0.04)  # at a lag of 2 pixels
    assert (z[..., 2:] * z[..., :-2]).mean() == expected
    assert (z[..., 2:, :] * z[..., :-2, :]).mean() == expected
    assert abs((z[:, 0] * z[:, 1]).mean()) < 0.05


def test_smoothed_noise_is_the_same_in_every_layout():
    expected = smoothed_noise(IMAGES)
    last = smoothed_noise(np.moveaxis(IMAGES, 1, -1), channels_last=True)
    flat = smoothed_noise(IMAGES.reshape(20, -1), image_shape=(3, 16, 12))
    np.testing.assert_allclose(np.moveaxis(last, -1, 1), expected)
    np.testing.assert_allclose(flat.reshape(IMAGES.shape), expected)
    np.testing.assert_allclose(smoothed_noise(IMAGES[:, 0]), smoothed_noise(IMAGES[:, :1])[:, 0])


def test_blank_images_become_noise_too():
    noise = smoothed_noise(np.stack([np.zeros((8, 8)), np.ones((8, 8))]))
    assert np.ptp(noise, axis=(1, 2)).tolist() == [1, 1]


@pytest.mark.parametrize("generator", TABULAR)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": X[0]}, "one row and one column"),
        ({"X": X[:0]}, "one row and one column"),
        ({"X": {1, 2}}, "got set"),
        ({"X": sparse.csr_array((10**4, 10**4))}, "100,000,000 cells"),
        ({"n_samples": 0}, "n_samples"),
        ({"random_state": "a"}, "random_state"),
        ({"columns": ["age"]}, "columns holds 'age'"),
        ({"columns": [4]}, "columns holds 4"),
        ({"columns": []}, "columns is empty"),
        ({"columns": [True, False, True, False]}, "mask"),
    ],
)
def test_bad_shared_arguments_are_named(generator, change, message):
    with pytest.raises(ValueError, match=message):
        generator(**{"X": X, **change})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: far_away(X, scale=np.nan), "scale"),
        (lambda: far_away([["a"], ["b"]]), "no numeric column"),
        (lambda: far_away(pd.DataFrame(RECORDS), columns=["name"]), "'name' is not numeric"),
        (lambda: uniform_noise(X, bounds=(1, 0)), "bounds"),
        (lambda: uniform_noise(X[:1]), "constant"),
        (lambda: scaled_columns(X, factor=1), "factor"),
        (lambda: scaled_columns(0 * X), "only zeros"),
        (lambda: permuted_columns(X[:, :1]), "same rows"),
        (lambda: smoothed_noise(X), "Pass image_shape"),
        (lambda: smoothed_noise(X, image_shape=(3, 3)), "4 values"),
        (lambda: smoothed_noise(np.moveaxis(IMAGES, 1, -1)), "channels_last=True"),
        (lambda: smoothed_noise(IMAGES, sigma=(2, 1)), "sigma"),
        (lambda: smoothed_noise(0 * IMAGES), "no range"),
        (lambda: smoothed_noise(np.where(IMAGES > 20, IMAGES, np.nan)), "finite"),
    ],
)
def test_bad_own_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
