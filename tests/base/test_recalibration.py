"""``recalibrate`` follows new labels. Most nets here are the truth before the change."""

import copy
import functools
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from torch import nn

from sklaplace import (
    DeepEnsembleRegressor,
    LaplaceClassifier,
    LaplaceRegressor,
    RGPRClassifier,
    RGPRRegressor,
    nets,
    scorers,
)
from sklaplace.diagnostics import calibration_report
from tests.support import assert_drawn_from, everything, make_net, quick_builtin

SLOPES = np.array([[1.0, -0.5], [0.3, 1.0], [-1.0, 0.0]])


def linear(k, bias=0.0):
    module = nn.Linear(2, k, dtype=torch.float64)
    weights = {"weight": torch.tensor(SLOPES[:k]), "bias": torch.zeros(k) + torch.tensor(bias)}
    module.load_state_dict(weights)
    return module


def rows(n, seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, 2)), rng


def amounts(n, seed, shift=0.0, slope=1.0, noise=1.0):
    X, rng = rows(n, seed)
    return X, shift + slope * X @ SLOPES[0] + noise * rng.normal(0, 0.5, n)


def labels(n, seed, bias, power=1.0):
    X, rng = rows(n, seed)
    logits = power * X @ SLOPES[: len(bias)].T + bias
    return X, (logits + rng.gumbel(size=logits.shape)).argmax(1)


@functools.cache
def _regressor():
    return LaplaceRegressor(nets.freeze(linear(1)), distribution="normal").fit(*amounts(2000, 0))


@functools.cache
def _classifier(bias):
    model = LaplaceClassifier(nets.freeze(linear(len(bias), bias)), prior_precision=1.0)
    return model.fit(*labels(3000, 0, bias))


def regressor():
    return copy.copy(_regressor())


def classifier(bias):
    return copy.copy(_classifier(bias))


def covered(model, X, y, coverage=0.9):
    low, high = np.moveaxis(model.predict_interval(X, coverage), -1, 0)
    return ((low <= y) & (y <= high)).mean(0)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("shift", "slope", "noise"),
    [(10, 1, 1), (0, 1, 3), (0, 1, 0.1), (-1, 1.5, 2), (1e6, 1, 1), (0, 1, 1e4)],
)
def test_one_call_finds_the_level_and_the_width(shift, slope, noise):
    model = regressor().recalibrate(*amounts(1000, 1, shift, slope, noise))
    X, y = amounts(4000, 2, shift, slope, noise)
    mean, std = model.predict(X, return_std=True)
    assert np.sqrt(np.mean((mean - shift - slope * X @ SLOPES[0]) ** 2)) < 0.06 * noise
    assert_allclose(std, 0.5 * noise, rtol=0.08)
    assert_allclose([covered(model, X, y, level) for level in (0.5, 0.9)], [0.5, 0.9], atol=0.035)


def test_few_rows_are_trusted_little():
    moves = [
        regressor().recalibrate(*amounts(n, 1, 2)).predict([[0, 0]])[0] for n in (1, 3, 10, 30, 300)
    ]
    assert moves[0] == moves[1] == 0 < moves[2] < 1 < moves[3] < 1.8 < moves[4] < 2.1


@pytest.mark.thorough
@pytest.mark.parametrize("size", [1, 50, 250])
def test_recent_rows_count_for_more(size):
    model, (X, y) = regressor().recalibrate(*amounts(3000, 1, 2)), amounts(250, 2, -2)
    for start in range(0, len(y), size):
        model.recalibrate(X[start : start + size], y[start : start + size])
    assert_allclose(model.predict([[0, 0]]), -2, atol=0.15)


@pytest.mark.parametrize("size", [5, 100])
def test_rows_that_have_not_changed_cost_next_to_nothing(size):
    model, test = regressor(), amounts(4000, 1)
    before, after = scorers.neg_crps(model, *test), []
    for step in range(30):
        model.recalibrate(*amounts(size, step + 2))
        after.append(scorers.neg_crps(model, *test))
    assert np.mean(after) / before < 1.005


def test_a_wild_target_does_not_undo_a_correction():
    X, y = amounts(500, 1, 0.3)
    model = regressor().recalibrate(X, y).recalibrate(X[:1], [1e12])
    assert_allclose(np.ravel(model.predict([[0, 0]], return_std=True)), [0.3, 0.5], atol=0.06)


STREAMS = {
    "jumps back and forth": lambda step, rng: {"shift": 5 * (-1) ** step},
    "wanders": lambda step, rng: {"shift": rng.normal(0, 2)},
    "runs away": lambda step, rng: {"shift": step**2 / 10},
    "has bursts of noise": lambda step, rng: {"noise": 20 if step % 5 == 0 else 1},
}


@pytest.mark.thorough
@pytest.mark.parametrize("stream", STREAMS)
def test_long_run_coverage_is_nominal_whatever_the_data_do(stream):
    model, rng, found = regressor(), np.random.default_rng(0), []
    for step in range(300):
        X, y = amounts(100, step + 1, **STREAMS[stream](step, rng))
        found.append(covered(model, X, y))
        model.recalibrate(X, y)
    assert_allclose(np.mean(found), 0.9, atol=0.025)
    assert_allclose(np.mean(found[100:]), 0.9, atol=0.01)


def test_all_predictions_tell_one_story():
    model, (X, y) = (
        regressor().recalibrate(*amounts(200, 1, 3, 1.5, 2)),
        amounts(2000, 2, 3, 1.5, 2),
    )
    few = X[:5]
    (mean, std), found = model.predict(few, return_std=True), model.predict_distribution(few)
    latent, parts = model.predict_latent(few), model.predict_uncertainty(few)
    covariance = model.predict(few, return_cov=True)[1]
    assert_allclose([found.mean(), latent.mean[:, 0], model.predict(few)], [mean] * 3)
    assert_allclose([found.var(), parts.total, np.diag(covariance)], [std**2] * 3)
    assert_allclose(latent.variance[:, 0], parts.epistemic)
    assert_allclose(model.predict_quantiles(few, [0.05, 0.95]), model.predict_interval(few))
    assert_drawn_from(
        model.sample_latent(few, 5000, 0), latent.mean, covariance - np.diag(parts.aleatoric)
    )
    assert_allclose(scorers.neg_nll(model, X, y), model.predict_distribution(X).logpdf(y).mean())
    assert calibration_report(model, X, y).overall.finding == ""
    assert calibration_report(regressor(), X, y).overall.finding != ""
    assert_array_equal(model.score_samples(few), regressor().score_samples(few))


@pytest.mark.thorough
def test_totals_allow_for_the_error_of_the_correction():
    hits = []
    for seed in range(60):
        X, y = amounts(2000, seed + 100, 3)
        found = regressor().recalibrate(*amounts(200, seed + 1, 3)).predict_total(X)
        hits.append(found.low[0] <= y.sum() <= found.high[0])
    assert 0.8 < np.mean(hits) < 1


def test_weights_count_rows_and_their_order_is_ignored():
    X, y = amounts(100, 1, 1, 1, 2)
    counts = np.arange(100) % 4
    repeated = np.repeat(np.arange(100), counts)[::-1]
    weighted = regressor().recalibrate(X, y, sample_weight=counts)
    assert_allclose(
        everything(weighted, X),
        everything(regressor().recalibrate(X[repeated], y[repeated]), X),
        1e-3,
        1e-3,
    )


def test_targets_are_corrected_each_by_itself():
    def draw(n, seed, shift=0, noise=1):
        X, rng = rows(n, seed)
        return X, X @ SLOPES[:2].T + shift + noise * rng.normal(0, 0.5, (n, 2))

    model, change = LaplaceRegressor(nets.freeze(linear(2))).fit(*draw(1000, 0)), ([0, 4], [3, 1])
    X, y = draw(3000, 2, *map(np.array, change))
    model.recalibrate(*draw(1000, 1, *map(np.array, change)))
    assert_allclose((y - model.predict(X)).mean(0), 0, atol=0.1)
    assert_allclose(covered(model, X, y), 0.9, atol=0.03)


def costs(n, seed, frequency=0.3, severity=1.0):
    X, rng = rows(n, seed)
    return X, (rng.random(n) < frequency) * severity * rng.gamma(2, np.exp(X[:, 0] / 2))


def counts(n, seed, factor=1.0, shape=1e9):
    X, rng = rows(n, seed)
    return X, rng.poisson(factor * np.exp(X @ SLOPES[0]) * rng.gamma(shape, 1 / shape, n)) * 1.0


def claims(n, seed, factor=1.0, severity=None):
    X, rng = rows(n, seed)
    years = rng.integers(0, 4, n) / 2
    events = rng.poisson(factor * years * 0.3 * np.exp(X[:, 0] / 2))
    y = events * 1.0 if severity is None else rng.gamma(2 * events, severity)
    return pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "years": years}), y


def claim_costs(n, seed, factor=1.0, severity=1.0):
    return claims(n, seed, factor, severity)


@functools.cache
def _shaped(draw, kind="built-in"):
    net = quick_builtin(False).set_params(
        exposure="years" if draw in (claims, claim_costs) else None
    )
    if kind == "poisson":
        own = make_net("one_target", linear(1), criterion=nn.PoissonNLLLoss).initialize()
        net = FrozenEstimator(own)
    model = LaplaceRegressor(net, memory=None)
    return (DeepEnsembleRegressor(model, n_estimators=2) if kind == "ensemble" else model).fit(
        *draw(800, 0)
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("draw", "kind", "change"),
    [
        pytest.param(costs, "built-in", (0.3, 3), marks=pytest.mark.thorough),
        (costs, "built-in", (0.8, 1)),
        pytest.param(costs, "built-in", (0.1, 1), marks=pytest.mark.thorough),
        pytest.param(counts, "built-in", (3,), marks=pytest.mark.thorough),
        (counts, "poisson", (3,)),
        (counts, "poisson", (1, 1)),
        (claims, "built-in", (3,)),
        pytest.param(claim_costs, "built-in", (3, 1), marks=pytest.mark.thorough),
        (claim_costs, "built-in", (1, 3)),
        pytest.param(costs, "ensemble", (0.6, 2), marks=pytest.mark.thorough),
    ],
)
def test_counts_and_costs_keep_their_support_and_get_their_total_and_zeros(draw, kind, change):
    before, (X, y) = _shaped(draw, kind), draw(3000, 2, *change)
    model = copy.copy(before).recalibrate(*draw(3000, 1, *change))
    found, mean = model.predict_distribution(X), model.predict(X)
    assert_allclose([mean.mean(), found.mean().mean()], draw(10**5, 3, *change)[1].mean(), 0.12)
    assert_allclose(found.pmf(0).mean(), np.mean(y == 0), atol=0.035)
    ranks = found.cdf(y) - np.random.default_rng(0).random(len(y)) * found.pmf(y)
    assert_allclose([np.mean(ranks < 0.05), np.mean(ranks > 0.95)], 0.05, atol=0.03)
    alike = X.assign(years=1.0) if isinstance(X, pd.DataFrame) else X  # Rates keep their order.
    assert (np.diff(model.predict(alike)[before.predict(alike).argsort()]) >= 0).all()

    draws = found.rvs(4, 0)
    assert draws.min() == 0
    assert (draws == draws.round()).all() == (y == y.round()).all()
    assert_allclose(np.mean(draws == 0), found.pmf(0).mean(), atol=0.015)
    assert abs(draws.mean() - found.mean().mean()) < 4 * draws.std() / np.sqrt(draws.size)
    assert_allclose(found.cdf(y) + found.sf(y), 1)
    assert np.isfinite(found.logpdf(y)).all()
    # Next to a bound, the fitted model's latent variance can exceed that of its rounded target.
    agreed = np.isclose(before.predict(X, return_std=True)[1], before.predict_distribution(X).std())
    assert agreed.mean() > 0.95
    assert_allclose(model.predict(X, return_std=True)[1][agreed], found.std()[agreed], 1e-4)
    assert_allclose(model.predict_total(X).total, mean.sum())


@pytest.mark.parametrize("fee", [1, 10])
def test_a_flat_fee_on_a_target_that_stops_at_zero_is_not_taken_for_a_factor(fee):
    def draw(n, seed, fee=0):
        X, y = amounts(n, seed)
        return X, fee + np.exp(y / 2)

    model, (X, y) = LaplaceRegressor(quick_builtin(False)).fit(*draw(500, 0)), draw(2000, 2, fee)
    before = model.predict(X)
    assert model.target_bounds_ == (0, None)
    mean = model.recalibrate(*draw(500, 1, fee)).predict(X)
    assert_allclose([mean.mean(), model.predict_distribution(X).mean().mean()], y.mean(), 0.04)
    assert np.mean((y - mean) ** 2) < 1.7 * np.mean((y - before - fee) ** 2)
    assert_allclose(covered(model, X, y), 0.9, atol=0.03)
    assert (np.diff(mean[before.argsort()]) >= 0).all()


def test_bounds_that_were_found_give_way_and_those_that_were_given_do_not():
    model, (X, y) = copy.copy(_shaped(costs)), amounts(2000, 1, -3)
    model.recalibrate(X[:1000], y[:1000])
    assert (model.target_bounds_, _shaped(costs).target_bounds_) == ((None, None), (0, None))
    assert covered(model, X[1000:], y[1000:]) > 0.85

    model = clone(regressor()).set_params(target_bounds=(-9, 9)).fit(*amounts(200, 0))
    with pytest.raises(ValueError, match="outside target_bounds"):
        model.recalibrate(*amounts(100, 1, 9))
    model.recalibrate(*amounts(100, 1, 4))
    assert model.predict([[8, 0]]) == model.predict_interval([[8, 0]])[0, 1] == 9


@pytest.mark.parametrize("wrap", [RGPRRegressor, lambda it: RGPRRegressor(FrozenEstimator(it))])
def test_bounds_that_were_given_to_a_base_hold_too(wrap):
    base = clone(regressor()).set_params(target_bounds=(-9, 9)).fit(*amounts(200, 0))
    with pytest.raises(ValueError, match="outside target_bounds"):
        wrap(base).fit(*amounts(200, 0)).recalibrate(*amounts(100, 1, 9))


def test_one_stray_label_breaks_no_bound_but_a_run_of_them_does():
    model, X = copy.copy(_shaped(costs)).recalibrate(*costs(500, 1, 0.3, 3)), rows(100, 2)[0]
    before = model.predict(X), model.predict_interval(X)
    model.recalibrate(X[:1], [-0.5])
    assert_allclose(model.predict(X), before[0], 0.1)
    assert_allclose(model.predict_interval(X), before[1], 0.1)
    for row in X[1:7]:
        model.recalibrate([row], [-0.5])
    assert model.target_bounds_ == (None, None)


def test_a_bound_that_gives_way_leaves_the_other_targets_correction():
    def draw(n, seed, shift=0):
        X, y = costs(n, seed)
        return X, np.c_[y, amounts(n, seed)[1]] + shift

    model = LaplaceRegressor(quick_builtin(False), memory=None).fit(*draw(300, 0))
    X, y = draw(10, 2, np.array([-5, 3]))
    before = model.recalibrate(*draw(300, 1, np.array([0, 3]))).predict(X)[:, 1]
    assert model.target_bounds_[0] == (0, None)
    assert model.recalibrate(X, y).target_bounds_[0] == (None, None)
    assert_allclose(model.predict(X)[:, 1], before, atol=0.2)


def test_a_target_that_runs_against_the_model_never_turns_it_round():
    model = regressor().recalibrate(*amounts(1000, 1, 2, -1))
    assert (np.diff(model.predict(np.outer(np.linspace(-3, 3, 9), SLOPES[0]))) >= -1e-12).all()
    assert_allclose(covered(model, *amounts(2000, 2, 2, -1)), 0.9, atol=0.03)

    model = classifier((0.0, 0.0)).recalibrate(*labels(1000, 1, (0.0, 0.0), -1))
    X = rows(50, 2)[0]
    order = classifier((0.0, 0.0)).predict_proba(X)[:, 1].argsort()
    assert (np.diff(model.predict_proba(X[order])[:, 1]) > 0).all()
    assert_allclose(model.predict_proba(X), 0.5, atol=0.05)


@pytest.mark.parametrize("size", [500, 25])
@pytest.mark.parametrize("bias", [(0.0, -3.5), (0.0, 0.0, -3.0)])
def test_a_rate_that_triples_is_found_from_500_labels(bias, size):
    pool, known = labels(100_000, 1, bias)
    rare = known == len(bias) - 1
    chances = np.where(rare, 3, (1 - 3 * rare.mean()) / (1 - rare.mean())) / len(rare)
    rng, errors = np.random.default_rng(0), []
    for _ in range(5):
        model, picked = classifier(bias), rng.choice(len(pool), 5500, p=chances)
        for part in np.split(picked[:500], 500 // size):
            model.recalibrate(pool[part], known[part])
        found = model.predict_proba(pool[picked[500:]])[:, -1].mean()
        errors.append(found / (3 * rare.mean()) - 1)
    assert np.mean(np.abs(errors)) < 0.12


def test_many_labels_give_what_logistic_regression_on_the_logits_does():
    model, (X, y) = classifier((0.0, 0.0)), labels(5000, 1, (0.0, 1.0), 0.4)
    logits = np.diff(model.predict_log_proba(X))
    expected = LogisticRegression(C=np.inf).fit(logits, y).predict_proba(logits)
    assert_allclose(model.recalibrate(X, y).predict_proba(X), expected, atol=2e-3)


def test_a_classifiers_predictions_tell_one_story():
    bias, X = (1.0, 0.0, -1.0), rows(3000, 2)[0]
    model = classifier((0.0, 0.0, 0.0)).recalibrate(*labels(3000, 1, bias, 2))
    p, truth = model.predict_proba(X), softmax(2 * X @ SLOPES.T + bias, 1)
    assert abs(p - truth).mean() < 0.015
    assert_array_equal(model.predict(X), p.argmax(1))
    assert_allclose(model.score_samples(X), p.max(1))
    assert_allclose(model.predict_uncertainty(X).total, -(p * np.log(p)).sum(1))
    assert_allclose(softmax(model.predict_latent(X).mean, 1), p, atol=0.01)
    draws, latent = model.sample_latent(X[:5], 4000, 0), model.predict_latent(X[:5])
    assert_allclose(draws.mean(0), latent.mean, atol=0.1 * np.sqrt(latent.variance.max()))
    assert_allclose(draws.var(0), latent.variance, rtol=0.1)
    low, high = np.moveaxis(model.predict_proba_interval(X), -1, 0)
    assert np.mean((low <= truth) & (truth <= high)) > 0.85


@pytest.mark.thorough
def test_counts_of_classes_allow_for_the_error_of_the_correction():
    hits = []
    for seed in range(40):
        X, y = labels(4000, seed + 100, (0.0, 1.5))
        model = classifier((0.0, 0.0)).recalibrate(*labels(200, seed + 1, (0.0, 1.5)))
        found = model.predict_total(X)
        hits.append(found.low[0, 1] <= y.sum() <= found.high[0, 1])
    assert np.mean(hits) > 0.75


def test_class_weights_are_not_undone():
    bias = (0.0, -2.0)
    model = LaplaceClassifier(quick_builtin(True), class_weight="balanced", memory=None)
    X, before = rows(2000, 2)[0], copy.copy(model.fit(*labels(1500, 0, bias)))
    model.recalibrate(*labels(2000, 1, bias))
    assert_allclose(model.predict_proba(X).mean(0), before.predict_proba(X).mean(0), atol=0.04)


def test_the_state_has_a_fixed_size():
    model = regressor().recalibrate(*amounts(10, 1, 1))
    size = len(pickle.dumps(model))
    assert abs(len(pickle.dumps(model.recalibrate(*amounts(5000, 2, 1)))) - size) < 50


@pytest.mark.thorough
def test_partial_fit_keeps_it_and_so_does_rgpr_over_the_frozen_model():
    model = regressor().recalibrate(*amounts(500, 1, 3))
    wrapper = RGPRRegressor(FrozenEstimator(model)).fit(*amounts(2000, 0))
    assert wrapper.predict([[0, 0]]) == model.predict([[0, 0]])
    assert_allclose(covered(wrapper, *amounts(2000, 2, 3)), 0.9, atol=0.03)
    assert wrapper.set_params(estimator=model).fit(*amounts(200, 0)).predict([[0, 0]]) == 0
    assert_allclose(model.partial_fit(*amounts(100, 2)).predict([[0, 0]]), 3, atol=0.1)

    model, X = classifier((0.0, 0.0)).recalibrate(*labels(500, 1, (0.0, 2.0))), rows(50, 2)[0]
    wrapper = RGPRClassifier(FrozenEstimator(model)).fit(*labels(3000, 0, (0.0, 0.0)))
    assert_allclose(wrapper.predict_proba(X).mean(0), model.predict_proba(X).mean(0), atol=0.03)


@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (regressor, lambda X, y: (X, None), "y is None"),
        (regressor, lambda X, y: (X, y[1:]), "20 rows, but y has 19"),
        (regressor, lambda X, y: (X[:0], y[:0]), "0 sample|no rows"),
        (regressor, lambda X, y: (X[:, :1], y), "features"),
        (regressor, lambda X, y: (X, np.c_[y, y]), "2 target"),
        (regressor, lambda X, y: (X, y * np.nan), "missing|NaN"),
        (regressor, lambda X, y: (X, y, -np.ones(20)), "(?i)negative"),
        (regressor, lambda X, y: (X, y, np.zeros(20)), "zero"),
        (lambda: classifier((0.0, 0.0)), lambda X, y: (X, np.arange(20) % 3), "not among the cl"),
        (lambda: _shaped(counts, "poisson"), lambda X, y: (X, abs(y)), "counts or amounts"),
        (lambda: _shaped(claims), lambda X, y: (claims(20, 0)[0], np.ones(20)), "no exposure"),
    ],
)
def test_bad_input_is_refused(make, change, message):
    model = make()
    before = dict(vars(model))
    with pytest.raises(ValueError, match=message):
        model.recalibrate(*change(*amounts(20, 1)))
    assert vars(model).keys() == before.keys()
    assert all(vars(model)[name] is value for name, value in before.items())


def test_it_needs_a_fit():
    with pytest.raises(NotFittedError):
        LaplaceRegressor().recalibrate(*amounts(20, 1))
