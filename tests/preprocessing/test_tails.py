"""Wild cells and long tails in columns of numbers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import scale

from sklaplace.preprocessing import TabularEncoder

AGES = np.random.default_rng(0).integers(18, 90, 400).astype(float)


@pytest.mark.parametrize("wild", [999_999_999, 1e12, -999, 9999, 1e300])
def test_a_wild_cell_is_named_and_the_rest_scaled_without_it(wild):
    X = np.insert(AGES, 7, wild)[:, None]
    with pytest.warns(UserWarning, match="Column 0 has .* in row 7,"):
        encoder = TabularEncoder(robust=True).fit(X)
    assert_allclose(encoder.transform(X)[:, 0], np.insert(scale(AGES), 7, 0), atol=1e-12)
    assert_allclose(encoder.transform([[5000]])[0, 0], (5000 - AGES.mean()) / AGES.std())


def test_a_wild_date_is_shown_as_a_date():
    days = np.append(np.datetime64("2020-01-01") + np.arange(99), np.datetime64("1900-01-01"))
    with pytest.warns(UserWarning, match="has 1900-01-01"):
        TabularEncoder(robust=True).fit(days[:, None])


@pytest.mark.parametrize("n_rows", [30, 300, 3000])
def test_honest_tails_and_rare_flags_draw_no_warning(n_rows):
    rng = np.random.default_rng(0)
    size = n_rows, 20
    spiked = rng.lognormal(0, 1.5, size) * (rng.random(size) < 0.1)
    X = np.hstack(
        [rng.lognormal(0, 2, size), rng.standard_t(2, size), spiked, rng.random(size) < 0.01]
    )
    assert not any("wild" in said for said in TabularEncoder(robust=True).fit(X).readings_.values())


def test_a_long_tail_is_compressed_but_stays_linear_far_away():
    rng = np.random.default_rng(0)
    encoder = TabularEncoder(robust=True).fit(rng.lognormal(0, 2, (1000, 1)))
    assert encoder.transform(rng.lognormal(0, 2, (5000, 1)))[:, 0].max() < 8
    far = encoder.transform([[1e9], [2e9], [3e9]])[:, 0]
    assert far[0] > 1000
    assert_allclose(far[2] - far[1], far[1] - far[0])


def test_a_tail_that_the_target_follows_is_kept():
    X = np.random.default_rng(0).lognormal(0, 2, (1000, 1))
    assert_allclose(TabularEncoder(robust=True).fit_transform(X, 3 * X[:, 0])[:, :1], scale(X))


@pytest.mark.parametrize("share", [0.1, 0.5, 0.8])
@pytest.mark.parametrize("code", [-9999, -99, 999, 999.9, 65535])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_placeholder_is_a_gap_at_any_share(share, code, dtype):
    unknown = np.random.default_rng(1).random(400) < share
    X, clean = (np.where(unknown, it, AGES).astype(dtype)[:, None] for it in (code, np.nan))
    with pytest.warns(UserWarning, match="It is read as a gap"):
        encoded = TabularEncoder(robust=True).fit_transform(X)
    assert_allclose(encoded, TabularEncoder().fit_transform(clean))


def test_an_absurd_cell_does_not_hide_a_placeholder():
    values = np.r_[np.random.default_rng(0).normal(size=300), [-9999] * 30, 30_000]
    with pytest.warns(UserWarning, match="and 26 more"):
        encoded = TabularEncoder(robust=True).fit_transform(values[:, None])
    assert_allclose(encoded[:300, 0], scale(values[:300]))


def test_a_placeholder_for_a_date_is_a_gap_at_any_share():
    days = (np.datetime64("2020-01-01") + np.arange(99))[:, None]
    X, clean = (np.where(np.c_[0:99] % 2, days, np.datetime64(it)) for it in ("9999-12-31", "NaT"))
    with pytest.warns(UserWarning, match="has 9999-12-31"):
        encoded = TabularEncoder(robust=True).fit_transform(X)
    assert_allclose(encoded, TabularEncoder().fit_transform(clean))


@pytest.mark.parametrize(
    "values",
    [
        np.r_[AGES, [2500, 5000, 10_000] * 5],
        np.r_[AGES, [5000] * 8],
        np.r_[AGES, 99, 99, 99],
        np.tile([49, 99, 499, 999], 50),
        np.r_[np.zeros(400), [999] * 9],
        np.r_[np.linspace(-80, 80, 300), -99, -99],
    ],
)
def test_far_values_with_company_and_nines_among_their_like_are_data(values):
    assert not TabularEncoder(robust=True).fit(values[:, None])._layout.wild


@pytest.mark.parametrize("far", [9999, 123_456])
def test_a_lone_value_is_kept_if_the_target_follows_it_or_it_is_asked_for(far):
    X = np.append(AGES, far)[:, None]
    assert_allclose(TabularEncoder(robust=True).fit_transform(X, 2 * X[:, 0])[:, :1], scale(X))
    assert "wild" not in TabularEncoder(robust=True, read_as={0: "number"}).fit(X).readings_[0]


@pytest.mark.parametrize("size", [1, 1e3, 1e5])
def test_a_column_that_is_constant_up_to_rounding_is_a_constant(size):
    b = size * np.random.default_rng(0).normal(size=(400, 1))
    X = (b + 0.1) - b
    encoder = TabularEncoder().fit(X)
    assert abs(encoder.transform(X.astype(np.float32))).max() < 1e-6


@pytest.mark.parametrize("levels", [1e9 + np.arange(3), [48.8583, 48.8584], [1e-12, 4.7e-12]])
def test_a_few_close_levels_that_are_no_rounding_errors_are_kept(levels):
    X = np.tile(levels, 50)[:, None]
    assert_allclose(TabularEncoder().fit_transform(X)[:, :1], scale(X - X.min()), atol=1e-6)
