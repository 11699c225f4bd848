"""A classifier's doubt keeps the classes' rates near the data, and loses them far from it."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.datasets import make_classification
from sklearn.metrics import log_loss

from sklaplace import ICLAClassifier, LaplaceClassifier, MAPClassifier, RGPRClassifier, metrics
from sklaplace._likelihoods.base_rates import class_totals, intercepts_for
from sklaplace.model_selection import search_grid
from tests import reference
from tests.support import make_data, make_net


def test_the_intercepts_maximise_the_penalised_likelihood():
    rng = np.random.default_rng(0)
    logits, y = 2 * rng.normal(size=(300, 4)), rng.choice(4, 300, p=[0.7, 0.2, 0.09, 0.01])
    weights = rng.uniform(0.5, 1.5, 300)

    def loss(b):
        return b @ b / 8 - weights @ log_softmax(logits + b, 1)[np.arange(300), y]

    own, shares = torch.tensor(logits), torch.tensor(weights)
    found = intercepts_for(class_totals(torch.tensor(y), shares, 4), shares, own.add).numpy()
    expected = minimize(loss, np.zeros(4)).x
    assert_allclose(log_softmax(found), log_softmax(expected), atol=0.05)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "slope", [1, *(pytest.param(slope, marks=pytest.mark.thorough) for slope in (0, 2))]
)
def test_a_class_of_one_percent_keeps_its_rate(slope):
    rng = np.random.default_rng(slope)
    X = rng.normal(size=(14_000, 6))
    risk = slope * (X[:, 0] + X[:, 1]) + rng.logistic(size=len(X))
    y = risk > np.quantile(risk, 0.99)
    model, icla = (kind().fit(X[:4000], y[:4000]) for kind in (RGPRClassifier, ICLAClassifier))
    # Where the columns tell, they also tell that new rows are riskier than the training rows were.
    low, high = sorted([y[:4000].mean(), (y[4000:] if slope else y[:4000]).mean()])
    for each in (model.net_, model.estimator_, model, icla):
        assert 0.9 * low < each.predict_proba(X[4000:])[:, 1].mean() < 1.1 * high
    assert_allclose(model.predict_proba(1e14 * X[:5]), 0.5, atol=0.01)


@pytest.mark.thorough
@pytest.mark.parametrize("task", ["binary", "one_logit"])
def test_doubt_keeps_the_rate_of_an_own_net(task):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 4))
    y = (X[:, 0] + rng.logistic(size=8000) > 3.5).astype(int)
    net = make_net(task, max_epochs=20)
    kept, textbook = (
        RGPRClassifier(LaplaceClassifier(net, link=link)).fit(X[:2000], y[:2000])
        for link in ("auto", "centered_probit")
    )
    own = MAPClassifier(net).fit(X[:2000], y[:2000]).predict_proba(X[2000:])[:, 1].mean()
    assert textbook.predict_proba(X[2000:])[:, 1].mean() > 1.05 * own
    assert kept.predict_proba(X[2000:])[:, 1].mean() == pytest.approx(own, rel=0.02)
    # Doubt that the user asks for is not made up for, or no row would be positive.
    wary = kept.set_params(kernel_variance=100).fit(X[:2000], y[:2000])
    assert_array_equal(wary.predict(X), wary.estimator_.predict(X))


def test_held_out_rows_of_another_mix_do_not_move_the_rates():
    (X, y), (X_val, y_val) = make_data(n=300), make_data(n=300, seed=1)
    options = {"X_val": X_val[y_val > 0], "y_val": y_val[y_val > 0]}
    model, plain = (
        kind(make_net()).fit(X, y, **options) for kind in (RGPRClassifier, MAPClassifier)
    )
    assert_allclose(model.predict_proba(X).mean(0), plain.predict_proba(X).mean(0), atol=0.02)


@pytest.mark.parametrize("settings", [{"link": "centered_probit"}, {"prior_precision": "nll"}])
def test_a_named_setting_gives_the_textbook_probabilities(settings):
    X, y = make_data()
    model = LaplaceClassifier(make_net(), subset_of_weights="all", hessian_structure="full")
    model.set_params(**settings).fit(X, y)
    names = [name for name, _ in model.net_.module_.named_parameters()]
    dense = reference.DenseLaplace(model.net_.module_, X, y, names, model.prior_precision_)
    assert_allclose(model.predict_proba(X), reference.probit(*dense.latent(X), True), atol=1e-8)


def test_icla_is_calibrated_by_default_and_its_grid_reaches_that_far():
    X, y = make_classification(
        1500, 12, n_informative=10, n_classes=8, n_clusters_per_class=1, class_sep=2, random_state=0
    )
    X, (train, test) = X / X.std(0), (slice(870), slice(870, None))
    plain, tuned, papers = (
        model.fit(X[train], y[train])
        for model in (MAPClassifier(), ICLAClassifier(), ICLAClassifier(prior_precision="marglik"))
    )

    def loss(model):
        return log_loss(y[test], model.predict_proba(X[test]))

    assert loss(tuned) < 1.1 * loss(plain) < loss(papers)
    assert metrics.expected_calibration_error(y[test], tuned.predict_proba(X[test])) < 0.05
    numbers = search_grid(papers)["prior_precision"][1:]
    fits = (ICLAClassifier(prior_precision=it).fit(X[train], y[train]) for it in numbers)
    assert min(map(loss, fits)) < 1.1 * loss(plain)
