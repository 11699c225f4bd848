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
