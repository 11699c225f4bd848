"""What every estimator's predictions mean, and what they must not depend on."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.base import clone, is_classifier

from sklaplace import (
    ICLAClassifier,
    LaplaceClassifier,
    LaplaceRegressor,
    RGPRClassifier,
    RGPRRegressor,
)
from tests import reference
from tests.support import ALL, everything, frozen_net, make_data, make_net, quick_builtin

NEW = 2 * make_data(n=20, seed=1)[0]
MODELS = {
    "probit": ("multiclass", LaplaceClassifier(make_net(), link="probit")),
    "mc": ("multiclass", LaplaceClassifier(make_net(), link="mc", hessian_structure="kron")),
    "icla": ("one_logit", ICLAClassifier(make_net("one_logit"), prior_precision="nll")),
    "rgpr mc": ("binary", RGPRClassifier(LaplaceClassifier(make_net("binary"), link="mc"))),
    "rgpr builtin": ("multiclass", RGPRClassifier(quick_builtin(True))),
    "noise": ("targets", LaplaceRegressor(make_net("targets"), noise="heteroscedastic")),
    "rgpr regressor": ("one_target", RGPRRegressor(quick_builtin(False))),
}
every_model = pytest.mark.parametrize("name", MODELS)


@functools.cache
def fitted(name):
    task, model = MODELS[name]
    return clone(model).fit(*make_data(task))


@every_model
@given(order=st.lists(st.integers(0, len(NEW) - 1), min_size=1, max_size=30))
def test_a_row_does_not_depend_on_the_others(name, order):
    model = fitted(name)
    assert_allclose(everything(model, NEW[order]), everything(model, NEW)[order], atol=1e-7)


@every_model
@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e3, 1e30])
def test_results_stay_in_range(name, scale):
    model = fitted(name)
    total, aleatoric, epistemic = model.predict_uncertainty(scale * NEW)
    assert np.isfinite(everything(model, scale * NEW)).all()
    assert min(aleatoric.min(), epistemic.min(), model.predict_latent(scale * NEW)[1].min()) >= 0
    assert_allclose(aleatoric + epistemic, total)
    if is_classifier(model):
        probabilities = model.predict_proba(scale * NEW)
        assert probabilities.dtype == np.float64
        assert_allclose(probabilities.sum(1), 1, rtol=1e-12)
        assert_allclose(total, stats.entropy(probabilities, axis=1), atol=1e-12)
    else:
        assert_allclose(total, model.predict(scale * NEW, return_std=True)[1] ** 2)


@every_model
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_torchs_modes_change_nothing(name, context):
    task, model = MODELS[name]
    model = clone(model)
    model.set_params(**{key: None for key in model.get_params() if key.endswith("memory")})
    with context():
        result = everything(model.fit(*make_data(task)), NEW)
    assert_allclose(result, everything(fitted(name), NEW))


def test_the_split_of_entropy_matches_plain_sampling():
    X, y = make_data()
    net = frozen_net("multiclass", X, y)
    model = LaplaceClassifier(net, prior_precision=0.5, link="mc", n_mc_samples=4096).fit(X, y)
    mean, covariance = reference.DenseLaplace(net.module_, X, y, ALL, 0.5).latent(NEW[:5])
    samples = reference.sampled_probabilities(mean, covariance)
    total, aleatoric = (
        stats.entropy(samples.mean(1), axis=1),
        stats.entropy(samples, axis=2).mean(1),
    )
    assert_allclose(
        model.predict_uncertainty(NEW[:5]), (total, aleatoric, total - aleatoric), atol=0.01
    )
    scores = {
        "confidence": samples.mean(1).max(1),
        "entropy": -total,
        "mutual_information": aleatoric - total,
        "variance": -reference.diagonals(covariance).mean(1),
    }
    for score, expected in scores.items():
        assert_allclose(
            model.set_params(ood_score=score).score_samples(NEW[:5]), expected, atol=0.01
        )


@pytest.mark.parametrize(("name", "shape"), [("rgpr regressor", (20,)), ("noise", (20, 2))])
def test_a_regressors_intervals_and_scores(name, shape):
    model, y = fitted(name), make_data(MODELS[name][0])[1]
    mean, deviation = model.predict(NEW, return_std=True)
    assert mean.shape == deviation.shape == shape
    assert_allclose(model.predict(NEW), mean)
    expected = np.stack(stats.norm(mean, deviation).interval(0.8), axis=-1)
    assert_allclose(model.predict_interval(NEW, coverage=0.8), expected)
    latent = model.predict_latent(NEW)
    assert_allclose(latent.mean.reshape(shape), mean)
    assert_allclose(model.score_samples(NEW), -(np.sqrt(latent.variance) / y.std(0)).mean(1))


@pytest.mark.parametrize(("factor", "offset"), [(1, 1e6), (1e-6, 0)])
def test_the_builtin_network_follows_the_targets_units(factor, offset):
    X, y = make_data("one_target")
    base = fitted("rgpr regressor")
    model = clone(base).fit(X, factor * y + offset)
    mean, deviation = base.predict(NEW, return_std=True)
    other_mean, other_deviation = model.predict(NEW, return_std=True)
    assert_allclose((other_mean - offset) / factor, mean, atol=1e-2)
    assert_allclose(other_deviation / factor, deviation, rtol=1e-2)
    shifted = base.log_marginal_likelihood_ - len(X) * np.log(factor)
    assert_allclose(model.log_marginal_likelihood_, shifted, rtol=1e-2)


@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
@pytest.mark.parametrize("task", ["multiclass", "one_target"])
def test_variance_falls_as_the_prior_tightens(task, structure):
    X, y = make_data(task, 15)
    model = LaplaceClassifier() if task == "multiclass" else LaplaceRegressor(noise=0.5)
    model.set_params(estimator=make_net(task), hessian_structure=structure)
    variances = [
        model.set_params(prior_precision=prior).fit(X, y).predict_latent(NEW).variance
        for prior in (1e-12, 1e-4, 1, 1e4, 1e12)
    ]
    assert np.isfinite(everything(model, NEW)).all()
    assert np.isfinite(variances).all()
    assert (np.diff(variances, axis=0) < 0).all()
