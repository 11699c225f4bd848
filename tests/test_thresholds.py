"""All that looks inside a model sees through a decision threshold, and labels still follow it."""

from functools import cache, partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import FixedThresholdClassifier as Fixed
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklaplace import LaplaceClassifier, NoveltyDetector, diagnostics, plots, scorers, unwrap
from sklaplace.datasets import far_away
from sklaplace.model_selection import search_grid
from tests.support import make_data, make_net

X, CODES = make_data("binary", 120)
X, y = 5 + 3 * X, np.array(["no", "yes"])[CODES]
NEW, FAR = 5 + 3 * make_data(n=40, seed=1)[0], far_away(X, scale=3)
OURS = LaplaceClassifier(make_net("binary"), ood_score="variance")
Tuned = partial(TunedThresholdClassifierCV, cv=2, thresholds=5)


def scaled(model):
    return make_pipeline(StandardScaler(), model)


WRAPPERS = {
    "tuned": lambda m: Tuned(scaled(m)).fit(X, y),
    "fixed": lambda m: scaled(Fixed(m, threshold=0.9)).fit(X, y),
    "in a search": lambda m: GridSearchCV(Tuned(scaled(m)), {}, cv=2).fit(X, y),
    "over a search": lambda m: Fixed(GridSearchCV(scaled(m), {}, cv=2), threshold=0.9).fit(X, y),
    "frozen": lambda m: FrozenEstimator(Fixed(scaled(m), threshold=0.9).fit(X, y)),
    "over a frozen one": lambda m: Tuned(FrozenEstimator(scaled(m).fit(X, y))).fit(X, y),
    "prefit": lambda m: Tuned(scaled(m).fit(X, y), cv="prefit", refit=False).fit(X, y),
    "never fitted": lambda m: Fixed(scaled(m).fit(X, y), threshold=0.9),
}


@cache
def fitted(name=None):
    return scaled(clone(OURS)).fit(X, y) if name is None else WRAPPERS[name](clone(OURS))


@pytest.fixture
def ax():
    return pytest.importorskip("matplotlib.figure").Figure().subplots()


@pytest.mark.parametrize("name", WRAPPERS)
def test_unwrap_scorers_and_diagnostics_reach_the_fitted_estimator(name):
    model, plain = fitted(name), fitted()
    estimator, rows = unwrap(model, NEW)
    assert type(estimator) is LaplaceClassifier
    assert_array_equal(estimator.predict_proba(rows), model.predict_proba(NEW))
    assert_allclose(scorers.neg_nll(model, X, y), -log_loss(y, plain.predict_proba(X)))
    scores = np.r_[plain.score_samples(X), plain.score_samples(FAR)]
    assert_allclose(scorers.ood_auroc(FAR)(model, X), roc_auc_score(np.repeat([1, 0], 120), scores))
    assert_allclose(*map(diagnostics.curvature_spectrum, (model, plain)))
    assert_allclose(*(diagnostics.mean_class_cosine_similarity(m, X, y) for m in (model, plain)))


@pytest.mark.parametrize("wrapper", [Fixed, Tuned])
def test_unfitted(wrapper):
    with pytest.raises(NotFittedError):
        unwrap(wrapper(LogisticRegression()), X)


@pytest.mark.parametrize("name", ["tuned", "fixed"])
def test_the_grid_sets_the_estimator_under_the_threshold(name):
    ((key, values),) = search_grid(fitted(name)).items()
    assert [values] == list(search_grid(fitted()).values())
    model = clone(fitted(name)).set_params(**{key: values[1]}).fit(X, y)
    assert unwrap(model, X)[0].prior_precision_ == values[1]


@pytest.mark.parametrize("name", ["fixed", "over a search", "frozen", "never fitted"])
def test_rejection_judges_the_labels_that_the_threshold_gives(name, ax):
    positive = fitted().predict_proba(X)[:, 1]
    says_yes = positive >= 0.9
    assert (says_yes != (positive >= 0.5)).any()
    wrong = (says_yes != CODES)[np.argsort(-np.where(says_yes, positive, 1 - positive))]
    display = plots.RejectionDisplay.from_estimator(fitted(name), X, y, ax=ax)
    assert_allclose(display.error, [wrong[: 120 - i].mean() for i in range(len(display.error))])


def test_rejection_survives_a_step_that_writes_to_its_rows(ax):
    model = Fixed(make_pipeline(StandardScaler(copy=False), LogisticRegression()), threshold=0.9)
    model.fit(X.copy(), y)
    display = plots.RejectionDisplay.from_estimator(model, X.copy(), y, ax=ax)
    wrong, positive = model.predict(X.copy()) != y, model.predict_proba(X.copy())[:, 1]
    surest = np.argsort(np.where(positive >= 0.9, positive, 1 - positive))[60:]
    assert_allclose(display.error[[0, 60]], [wrong.mean(), wrong[surest].mean()])


def test_a_tuned_threshold_is_not_taken_for_a_search(ax):
    search = GridSearchCV(
        LogisticRegression(), {"C": [0.01, 1], "fit_intercept": [True, False]}, cv=2
    )
    model = Tuned(search, store_cv_results=True).fit(X, y)
    ours, theirs = (plots.SearchDisplay.from_estimator(m, ax=ax) for m in (model, model.estimator_))
    assert_array_equal(ours.scores, theirs.scores)
    with pytest.raises(ValueError, match="needs a fitted search"):
        plots.SearchDisplay.from_estimator(model.set_params(estimator=OURS).fit(X, y), ax=ax)


@pytest.mark.parametrize("method", ["auto", "model"])
@pytest.mark.parametrize("wrapper", [Fixed, Tuned])
def test_a_threshold_does_not_change_what_is_novel(wrapper, method):
    ours, plain = (
        NoveltyDetector(model, method=method, false_alarm_rate=0.2).fit(X, y)
        for model in (wrapper(scaled(OURS)), scaled(OURS))
    )
    assert ours.layer_ == plain.layer_
    ours.estimator_.fit(NEW, y[:40])  # The detector keeps the model that it was calibrated on.
    assert_allclose(ours.decision_function(FAR), plain.decision_function(FAR))


def test_nor_does_a_frozen_one_without_labels():
    ours, plain = (
        NoveltyDetector(FrozenEstimator(fitted(name)), method="mahalanobis", false_alarm_rate=0.2)
        for name in ("fixed", None)
    )
    assert_allclose(*(each.fit(X, X_val=NEW).decision_function(FAR) for each in (ours, plain)))
