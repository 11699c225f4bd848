"""Means add up and stand by themselves, and every method reports one latent variance."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import sklaplace as sl
from sklaplace import scorers
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._likelihoods.regression.link import SoftplusLink
from sklaplace._methods.laplace.posterior import LinearizedPosterior
from sklaplace.nets import TabularNetRegressor
from tests.support import frozen_net, quick_builtin

N_ROWS = {"rare counts": 4000, "claims": 1500, "lognormal": 400, "prices": 800, "delays": 800}


def draw(kind, n=None, seed=0):
    """Return rows, their targets and their true means. ``fee`` is zero throughout."""
    rng, n = np.random.default_rng(seed), n or N_ROWS[kind]
    X = pd.DataFrame(rng.normal(size=(n, 3)), columns=["a", "b", "idle"])
    X = X.assign(region=rng.choice(["north", "south", "west"], n), fee=0.0)
    a, b, z = X["a"].to_numpy(), X["b"].to_numpy(), rng.normal(size=n)
    size, level = np.exp(z - 0.5), np.exp(a / 2 - 1 / 8)
    prices, claimed = np.exp(8 + 2 * a + b / 2), rng.random(n) < 0.1 * level
    return X, *{
        "rare counts": (rng.poisson(0.01 * level).astype(float), 0.01 * level),
        "claims": (1000 * claimed * size, 100 * level),
        "lognormal": (level * size, level),
        "prices": (prices * np.exp(0.2 * z - 0.02), prices),
        "delays": (5 * a + 20 * size - 15, 5 * a + 5),
    }[kind]


@cache
def fitted(kind):
    return sl.RGPRRegressor().fit(*draw(kind)[:2])


@pytest.mark.thorough
@pytest.mark.parametrize("kind", N_ROWS)
def test_the_training_rows_means_add_up_and_are_the_networks_own(kind):
    model, (X, y, _) = fitted(kind), draw(kind)
    assert model.predict(X).sum() == pytest.approx(y.sum(), rel=1e-3)
    assert_allclose(model.predict(X), model.net_.predict(X)[:, 0])
    assert (model.predict(X).min() > 0) == (kind != "delays")


@pytest.mark.parametrize("kind", N_ROWS)
def test_the_distribution_has_that_mean_on_ordinary_rows(kind):
    model, X = fitted(kind), draw(kind, 1000, seed=1)[0]
    found, mean = model.predict_distribution(X), model.predict(X)
    assert found.mean().sum() == pytest.approx(mean.sum(), rel=0.03)
    assert np.quantile(abs(found.mean() - mean) / found.std(), 0.9) < 0.03


@pytest.mark.parametrize("kind", ["rare counts", "claims", "lognormal"])
def test_the_latent_deviation_is_of_the_size_of_the_means_error(kind):
    X, _, truth = draw(kind, 1000, seed=1)
    mean, variance = fitted(kind).predict_latent(X)
    assert 0.25 < np.median(abs(mean[:, 0] - truth) / variance[:, 0] ** 0.5) / 0.674 < 1.5


def test_weighted_totals_add_up_for_each_of_several_targets():
    X, claims, _ = draw("claims", 400)
    Y, weights = np.c_[claims, draw("delays", 400)[1]], 1 + np.arange(400) % 3
    net = quick_builtin(False).fit(X, Y, sample_weight=weights)
    assert_allclose(weights @ net.predict(X), weights @ Y)


def test_predict_never_reads_the_posteriors_variance(monkeypatch):
    model, X = fitted("claims"), draw("claims", 20, seed=1)[0]
    expected = model.predict(X, return_std=True)[0]
    monkeypatch.setattr(LinearizedPosterior, "marginals", None)
    assert_array_equal(model.predict(X), expected)


@pytest.mark.filterwarnings("ignore:.*(unseen|never|gap|missing)")
@pytest.mark.parametrize(
    ("kind", "change", "tolerance"),
    [
        ("claims", {"idle": np.nan}, 0.1),
        ("claims", {"region": "east"}, 0.1),
        ("lognormal", {"fee": 250.0}, 1e-9),
        ("lognormal", {"fee": 4000.0}, 1e-9),
    ],
)
def test_doubt_widens_the_interval_and_leaves_the_mean(kind, change, tolerance):
    model, X = fitted(kind), draw(kind, 300, seed=1)[0]
    changed = X.assign(**change)
    assert model.predict(changed).mean() == pytest.approx(model.predict(X).mean(), rel=tolerance)
    before, after = (np.diff(model.predict_interval(it)).mean() for it in (X, changed))
    assert after > before


def test_cheap_items_get_the_intervals_of_a_fit_on_the_logarithm():
    X, y, truth = draw("prices", 2000, seed=1)
    cheap, (X_fit, y_fit, _) = truth < np.quantile(truth, 0.25), draw("prices")
    ours = fitted("prices").predict_interval(X[cheap])
    of_logs = np.exp(sl.RGPRRegressor().fit(X_fit, np.log(y_fit)).predict_interval(X[cheap]))
    assert np.diff(ours).mean() / np.diff(of_logs).mean() == pytest.approx(1, abs=0.2)
    assert np.mean((ours[:, 0] <= y[cheap]) & (y[cheap] <= ours[:, 1])) > 0.86


def test_a_skewed_target_that_is_a_sum_stays_a_line():
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(1600, 3))
    truth = 2 + 2 * X[:, 0] + X[:, 1]
    y = truth[:600] + 0.3 * rng.normal(size=600)
    ours, line = (it.fit(X[:600], y) for it in (sl.MAPRegressor(), LinearRegression()))
    assert ours.target_bounds_ == (0, None)
    errors = [np.sqrt(np.mean((it.predict(X[600:]) - truth[600:]) ** 2)) for it in (ours, line)]
    assert errors[0] < errors[1] + 0.1
    assert ours.net_.predict([[-50.0, -50.0, 0.0]]) >= 0


def test_far_away_means_grow_no_faster_than_a_line_and_doubt_grows_both_ways():
    model, row = fitted("prices"), draw("prices", 1)[0]
    rows = pd.concat([row.assign(a=a) for a in (1e3, 1e4, -1e3, -1e4)])
    mean, variance = (part[:, 0] for part in model.predict_latent(rows))
    assert mean[1] < 11 * mean[0]
    assert (variance[[1, 3]] > 100 * variance[[0, 2]]).all()


@pytest.mark.parametrize("kind", ["delays", "lognormal"])
def test_the_score_is_the_latent_deviation_on_the_links_scale(kind):
    model, X, y = fitted(kind), draw(kind, 300, seed=1)[0], draw(kind)[1]
    mean, variance = (part[:, 0] for part in model.predict_latent(X))
    if kind == "delays":
        assert_allclose(model.score_samples(X), -(variance**0.5) / y.std())
    else:
        link = model.net_.module_.link
        knee = link.knee * model.net_.target_scale_
        slope = link.gain * knee * -np.expm1(-mean / knee)
        assert_allclose(np.median(model.score_samples(X) * slope / variance**0.5), -1, rtol=0.1)


@pytest.mark.parametrize("shift", [-4, -8])
def test_rows_far_cheaper_than_any_in_training_are_covered_and_score_low(shift):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(900, 3)) + np.outer(np.arange(900) >= 600, [shift, 0, 0])
    y = np.exp(1 + X[:, 0] + 0.3 * X[:, 1] + 0.4 * rng.normal(size=900))
    model = sl.RGPRRegressor().fit(X[:300], y[:300])
    low, high = model.predict_interval(X[600:]).T
    assert np.mean((low <= y[600:]) & (y[600:] <= high)) > 0.85
    assert roc_auc_score(np.arange(600) < 300, model.score_samples(X[300:])) > 0.9


@pytest.mark.parametrize("sign", [1, -1])
def test_a_shortfall_on_large_rows_is_not_spread_over_the_small_ones(sign):
    """Profits take either sign, so they get no link."""
    (X, y, _), (new, _, truth) = draw("prices", 300), draw("prices", 1000, seed=1)
    unit, small = np.exp(8), truth < np.quantile(truth, 0.25)
    model = sl.RGPRRegressor().fit(X, sign * (y / unit - 1))
    assert model.predict(X).sum() == pytest.approx(sign * (y / unit - 1).sum())
    assert np.median(abs(model.predict(new) - sign * (truth / unit - 1))[small]) < 0.35


def test_swags_mean_weights_keep_the_total():
    X, y, _ = draw("claims", 300)
    model = sl.SWAGRegressor(quick_builtin(False), n_iterates=5).fit(X, y)
    assert model.predict(X).sum() == pytest.approx(y.sum())


def test_one_huge_error_does_not_widen_every_interval():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1300, 3))
    y = X[:, 0] + 0.3 * rng.standard_t(1.5, 1300)
    assert abs(y[:300]).max() > 20
    model = sl.LaplaceRegressor().fit(X[:300], y[:300])
    assert model.distribution_ == "flexible"
    assert np.median(np.diff(model.predict_interval(X[300:]))) < 1.5 * 0.6 * stats.t.ppf(0.95, 1.5)


def one_story(model, X, tolerance):
    (mean, variance), parts = model.predict_latent(X), model.predict_uncertainty(X)
    covariance, std = model.predict(X, return_cov=True)[1], model.predict(X, return_std=True)[1]
    assert_allclose(mean[:, 0], model.predict(X))
    assert_allclose(variance[:, 0], parts.epistemic)
    assert_allclose([np.diag(covariance), parts.total], [std**2] * 2)
    draws, shared = model.sample_latent(X, 1000, 0)[..., 0], covariance - np.diag(parts.aleatoric)
    assert draws.min() >= 0
    assert_allclose(draws.std(0), variance[:, 0] ** 0.5, rtol=tolerance)
    assert draws.sum(1).std() == pytest.approx(shared.sum() ** 0.5, rel=tolerance / 2)
    return draws


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["lognormal", "claims", "rare counts"])
def test_every_method_tells_of_one_latent_variance(kind):
    model, X = fitted(kind), draw(kind, 300 if kind == "lognormal" else 50, seed=1)[0]
    draws = one_story(model, X, 0.14)
    if kind == "lognormal":  # The others' doubt is large enough for the bound to move the draws.
        assert draws.sum(1).mean() == pytest.approx(model.predict(X).sum(), rel=0.02)


@pytest.mark.parametrize("build", ["own net", "frozen built-in", "ensemble", "process", "swag"])
def test_other_estimators_do_so_too(build):
    (X, y, _), net = draw("lognormal", 200), quick_builtin(False)
    X, new = (it[["a", "b", "idle", "fee"]].to_numpy() for it in (X, draw("lognormal", 30, 1)[0]))
    model = {
        "own net": lambda: sl.RGPRRegressor(frozen_net("one_target", X, y)),
        "frozen built-in": lambda: sl.RGPRRegressor(FrozenEstimator(net.fit(X, y))),
        "ensemble": lambda: sl.DeepEnsembleRegressor(sl.LaplaceRegressor(net), n_estimators=2),
        "process": lambda: sl.RGPRRegressor(sl.ResidualGPRegressor(net, n_inducing=32)),
        "swag": lambda: sl.SWAGRegressor(net, n_iterates=5),
    }[build]().fit(X, y)
    assert model.distribution_ == "flexible"
    one_story(model, new, 0.2)


@pytest.mark.thorough
def test_draws_far_from_the_data_have_the_covariance_of_clipped_gaussians():
    X = draw("lognormal", 40, seed=1)[0]
    one_story(fitted("lognormal"), X.assign(a=30 * X["a"], b=30 * X["b"]), 0.2)


def test_the_prior_is_tuned_under_the_distribution_that_is_predicted():
    """A Gaussian would put the rare large errors down to the weights, and blur the peak."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 3))
    y = 2 * X[:, 0] + np.where(
        rng.random(3000) < 0.1, rng.normal(0, 5, 3000), 0.1 * rng.normal(size=3000)
    )
    net = TabularNetRegressor(n_members=3, width=16)
    gaussian = sl.LaplaceRegressor(net, distribution="normal").fit(X[:600], y[:600])
    tuned, borrowed = (
        sl.LaplaceRegressor(net, prior_precision=prior).fit(X[:600], y[:600])
        for prior in ("nll", gaussian.prior_precision_)
    )
    assert tuned.prior_precision_ > 2 * borrowed.prior_precision_
    assert scorers.neg_nll(tuned, X[600:], y[600:]) > scorers.neg_nll(borrowed, X[600:], y[600:])


@pytest.mark.thorough
def test_motorcycles_claims_add_up(data_home):
    table = pd.read_csv(data_home / "exposure" / "motorcycles.csv.gz").query("years > 0")
    X, _ = train_test_split(table.drop(columns="cost"), train_size=20_000, random_state=0)
    y = X.pop("claims")
    model = sl.RGPRRegressor().fit(X, y)
    totals = model.predict(X).sum(), model.predict_distribution(X).mean().sum()
    assert_allclose(totals, y.sum(), rtol=0.03)


@pytest.mark.parametrize(
    ("power", "spread", "expected"), [(1.5, 2, 1.5), (2, 2, 1.75), (1, 2, 1.25), (2, 0.5, 1.25)]
)
def test_the_deviances_power_follows_the_noise_where_means_differ_widely(power, spread, expected):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1.7, 1.7, (2000, 1))
    mean = np.exp(6 + spread * X[:, 0])
    shape = 10 * (mean / 400) ** (2 - power)
    y = rng.gamma(shape, mean / shape)
    found = quick_builtin(False).fit(X, y).noise_module_.power
    assert found.item() == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(("mean", "deviation"), [(-100.0, 34.0), (-1e4, 5e3), (-30.0, 15.0)])
def test_the_variance_far_below_the_knee_matches_quadrature(mean, deviation):
    link = SoftplusLink(np.array([True]), *np.array([[2.0], [0.5], [1.5]]))
    z = np.linspace(-10, 10, 200_001)
    means = 2 * np.logaddexp(0, 0.5 + 1.5 * (mean + deviation * z))
    expected = np.trapezoid(stats.norm.pdf(z) * (means - means[len(z) // 2]) ** 2, z)
    latent = Gaussian(*torch.tensor([[[mean]], [[deviation**2]]], dtype=torch.float64))
    assert link.variance(latent).item() == pytest.approx(expected, rel=0.05)
