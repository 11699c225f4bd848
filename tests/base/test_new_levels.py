"""A regressor's interval for a category that training never saw."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from scipy.stats import t as student

from sklaplace import LaplaceRegressor, RGPRRegressor
from sklaplace.preprocessing._layout import Layout

NEW = pd.DataFrame({"shop": ["new"]})


def shops(seed, n_levels, noise, n=150):
    """Return a table of one column, whose levels' effects are standard normal."""
    rng = np.random.default_rng(seed)
    errors, codes = noise * rng.normal(size=n), rng.integers(n_levels, size=n)
    X = pd.DataFrame({"shop": [f"l{code}" for code in codes]})
    return X, errors + rng.normal(size=n_levels)[codes]


@pytest.mark.parametrize("n_levels", [3, 6, 12])
def test_without_noise_the_interval_is_students_for_one_more_level(n_levels):
    effects = np.random.default_rng(0).normal(size=n_levels)
    X = pd.DataFrame({"shop": [f"l{code}" for code in range(n_levels)] * 15})
    y = np.tile(effects, 15) + 0.01 * np.random.default_rng(1).normal(size=len(X))
    (low, high), spread = (
        RGPRRegressor().fit(X, y).predict_interval(NEW, 0.9)[0],
        effects.std(ddof=1),
    )
    half = student.ppf(0.95, n_levels - 1) * spread * np.sqrt(1 + 1 / n_levels)
    assert (high - low) / 2 == pytest.approx(half, rel=0.1)
    assert (high + low) / 2 == pytest.approx(effects.mean(), abs=0.25 * spread)


def test_it_covers_a_new_level_over_draws():
    ends = []
    for seed in range(20):
        X, y = shops(seed, 4 + seed % 5, noise=0.3, n=80)
        ends.append(LaplaceRegressor().fit(X, y).predict_interval(NEW, 0.9)[0])
    low, high = np.transpose(ends) / np.hypot(1, 0.3)
    assert np.mean(norm.cdf(high) - norm.cdf(low)) == pytest.approx(0.9, abs=0.05)
    assert np.mean(high - low) < 1.5 * 2 * norm.ppf(0.95)


@pytest.mark.parametrize("seed", [102, 135])
def test_a_loose_prior_does_not_reach_a_new_level(seed):
    """On these draws the few distinct rows leave the prior precision very low."""
    X, y = shops(seed, 4, noise=1)
    model = LaplaceRegressor().fit(X, y)
    counted = model.net_.encoder_.transform(NEW)[0, -2] * model._model.posterior.surprise_variance
    rest = model.predict_latent(NEW).variance - counted * model.net_.target_scale_**2
    assert 0 < rest.item() < 2 * model.predict_latent(X).variance.mean()


def test_known_levels_and_gaps_are_as_they_were(monkeypatch):
    X, y = shops(0, 4, noise=0.3)
    X = X.assign(size=np.random.default_rng(0).normal(size=len(X)))
    X.loc[:9, "shop"] = None
    rows = X[5:15].assign(size=[0, 1, np.nan, 50, -1] * 2)
    model = RGPRRegressor(memory=None).fit(X, y + X["size"])
    monkeypatch.setattr(Layout, "level_indicators", lambda self: {})
    plain = RGPRRegressor(memory=None).fit(X, y + X["size"])
    assert_array_equal(model.predict_interval(rows), plain.predict_interval(rows))


def test_a_far_value_still_counts_beside_a_new_level_and_a_minor_column_adds_little():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"shop": rng.choice(list("abc"), 300), "size": rng.normal(size=300)})
    model = RGPRRegressor().fit(X, X["size"] + 0.3 * rng.normal(size=300))
    rows = pd.DataFrame({"shop": ["a", "new", "new"], "size": [0, 0, 30]})
    known, new, far = model.predict(rows, return_std=True)[1]
    assert known < new < 1.3 * known
    assert far > 3 * new
    covariance = pickle.loads(pickle.dumps(model)).predict(rows, return_cov=True)[1]
    assert_allclose(np.diag(covariance) ** 0.5, [known, new, far], rtol=1e-5)
