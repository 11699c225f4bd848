import pickle
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.stats import norm
from sklearn import config_context
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score, cross_validate
from sklearn.neighbors import KernelDensity, KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

from sklaplace import metrics
from sklaplace.datasets import far_away, uniform_noise
from sklaplace.scorers import (
    neg_brier,
    neg_crps,
    neg_ece,
    neg_fpr95,
    neg_interval_score,
    neg_nll,
    ood_auprc,
    ood_auroc,
)

rng = np.random.default_rng(0)
X = rng.normal(1, 2, size=(60, 2))
TARGET = X[:, 0] - X[:, 1] + rng.normal(size=60)
LABELS = np.array(["low", "mid", "high"])[np.digitize(TARGET, [-2, 2])]
OUTLIERS = rng.normal(1, 5, size=(60, 2))
WEIGHTS = rng.uniform(0.1, 3, 60)
CV = KFold(3)


class Fixed:
    """A classifier of no library, which gives every row the same probabilities."""

    def __init__(self, classes, proba):
        self.classes_, self.proba = classes, proba

    def predict_proba(self, X):
        return np.tile(self.proba, (len(X), 1))


def auroc(inliers, outliers):
    return (inliers[:, None] > outliers).mean()


def test_classifier_scores():
    model = LogisticRegression().fit(X, LABELS)
    proba = model.predict_proba(X)
    squares = (proba - (LABELS[:, None] == model.classes_)) ** 2
    assert neg_nll(model, X, LABELS) == pytest.approx(-log_loss(LABELS, proba))
    assert neg_brier(model, X, LABELS) == pytest.approx(-squares.sum(axis=1).mean())
    assert neg_ece(model, X, LABELS) == -metrics.expected_calibration_error(LABELS, proba)


@pytest.mark.parametrize("y", [TARGET, TARGET[:, None], np.c_[TARGET, 5 * TARGET]])
def test_regressor_scores(y):
    model = GaussianProcessRegressor(alpha=0.5, optimizer=None, normalize_y=True).fit(X, y)
    mean, std = model.predict(X, return_std=True)
    assert neg_nll(model, X, y) == pytest.approx(norm.logpdf(y.squeeze(), mean, std).mean())
    assert neg_crps(model, X, y) == -metrics.gaussian_crps(y, mean, std)
    spread = [model.predict(Z, return_std=True)[1].reshape(60, -1).mean(1) for Z in (X, OUTLIERS)]
    assert ood_auroc(OUTLIERS)(model, X) == pytest.approx(auroc(-spread[0], -spread[1]))


class Gives:
    """A regressor of no library, which predicts a given distribution, or else unit Gaussians."""

    def __init__(self, distribution):
        self.distribution = distribution

    def predict_distribution(self, X):
        if self.distribution is NotImplemented:
            raise NotImplementedError
        return self.distribution

    def predict(self, X, return_std):
        return np.zeros(len(X)), np.ones(len(X))


def integrated_crps(cdf, y, low, high):
    """Integrate on either side of one target, by the midpoint rule on a fine grid."""
    middles = (np.arange(200_000) + 0.5) / 200_000
    below = np.mean(cdf(low + (y - low) * middles) ** 2) * (y - low)
    return below + np.mean((1 - cdf(y + (high - y) * middles)) ** 2) * (high - y)


def two_modes():
    def cdf(t):
        return 0.3 * norm.cdf(t, -5, 0.5) + 0.7 * norm.cdf(t, 5, 1)

    grid = np.linspace(-10, 12, 5000)
    return SimpleNamespace(cdf=cdf, ppf=lambda q: np.interp(q, cdf(grid), grid))


def mostly_zero():
    return SimpleNamespace(
        cdf=lambda t: norm.cdf(t, -1) * (t >= 0), ppf=lambda q: np.maximum(norm.ppf(q, -1), 0)
    )


@pytest.mark.parametrize(
    ("law", "targets"),
    [
        (norm(1, 2), [1, -2.5, 40]),
        (stats.lognorm(1.5), [-1, 0.2, 3, 90]),
        (stats.t(2), [0, 25]),
        (stats.poisson(0.3), [0, 1, 9]),
        (stats.poisson(4), [0, 4, 4.5]),
        (stats.nbinom(2, 0.1), [0, 15, 70]),
        (two_modes(), [-5, 0, 5.5]),
        (mostly_zero(), [0, 0.7]),
    ],
)
def test_the_crps_of_any_shape_matches_integration_in_every_row(law, targets):
    row = SimpleNamespace(cdf=lambda t: law.cdf(t + np.zeros(1)), ppf=law.ppf)
    for y in targets:
        expected = integrated_crps(law.cdf, y, -100, 1000)
        assert -neg_crps(Gives(row), X[:1], [y]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("shape", [(60,), (60, 1), (30, 2)])
def test_a_scipy_distribution_is_scored_as_it_is(shape):
    y, weights = np.exp(TARGET / 3).reshape(shape), WEIGHTS[: shape[0]]
    law = stats.gamma(2, scale=WEIGHTS.reshape(shape))
    arguments = Gives(law), X[: len(y)], y.squeeze(), weights
    assert neg_nll(*arguments) == pytest.approx(np.average(law.logpdf(y), 0, weights).mean())
    ends = np.stack(law.interval(0.9), axis=-1)
    expected = metrics.interval_score(y, ends, sample_weight=weights)
    assert neg_interval_score(*arguments) == pytest.approx(-expected)

    scale = WEIGHTS.reshape(shape)
    expected = metrics.gaussian_crps(y, np.ones(shape), scale, sample_weight=weights)
    assert neg_crps(Gives(norm(1, scale)), *arguments[1:]) == pytest.approx(-expected, rel=1e-5)


def test_a_discrete_scipy_distribution_is_scored_by_its_mass():
    law, y = stats.poisson(WEIGHTS), np.arange(60) % 4
    assert neg_nll(Gives(law), X, y) == pytest.approx(law.logpmf(y).mean())


@pytest.mark.parametrize("unreadable", [None, NotImplemented, {"loc": 0}, np.ones(60), norm(5)])
def test_a_distribution_that_cannot_be_read_gives_way_to_the_deviation(unreadable):
    model, mean = Gives(unreadable), np.zeros(60)
    assert neg_nll(model, X, TARGET) == -metrics.gaussian_nll(TARGET, mean, 1)
    assert neg_crps(model, X, TARGET) == -metrics.gaussian_crps(TARGET, mean, 1)
    expected = metrics.interval_score(TARGET, np.transpose(norm.interval(0.9, mean)))
    assert neg_interval_score(model, X, TARGET) == pytest.approx(-expected)


@pytest.mark.parametrize("scorer", [neg_nll, neg_crps, neg_interval_score])
def test_bad_targets_and_weights_are_named_for_a_distribution_too(scorer):
    model, scorer = Gives(norm(TARGET)), pickle.loads(pickle.dumps(scorer))
    for y, weights, message in [
        (TARGET * np.nan, None, "y_true holds NaN"),
        (LABELS, None, "real numbers"),
        (TARGET[:1], None, "never broadcast"),
        (X, None, "never broadcast"),
        (TARGET, -WEIGHTS, "must not be negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            scorer(model, X, y, weights)


def test_a_regressor_with_predict_proba_is_still_a_regressor():
    class LikeSkorch(BayesianRidge):
        predict_proba = BayesianRidge.predict

    scores = [neg_nll(m().fit(X, TARGET), X, TARGET) for m in (LikeSkorch, BayesianRidge)]
    assert scores[0] == scores[1]


def test_unsorted_classes_and_a_fold_that_lacks_some():
    model = Fixed([7, 2, 5], [0.6, 0.3, 0.1])
    assert neg_nll(model, X[:2], pd.Series([2, 2], index=[1, 0])) == pytest.approx(np.log(0.3))


def test_a_class_unseen_in_training_has_probability_zero():
    model, y = Fixed(["a", "c"], [0.8, 0.2]), ["a", "b"]
    assert neg_nll(model, X[:2], y) == pytest.approx((np.log(0.8) - 52 * np.log(2)) / 2)
    assert neg_brier(model, X[:2], y) == pytest.approx(-(0.08 + 1.68) / 2)
    assert neg_ece(model, X[:2], y) == pytest.approx(-0.3)


@pytest.mark.parametrize("scorer", [neg_nll, neg_brier, neg_ece])
def test_rare_and_lone_classes(scorer):
    y = np.r_[["rare"] * 2, LABELS[2:]]
    scores = cross_val_score(LogisticRegression(), X, y, scoring=scorer, cv=KFold(5))
    assert np.isfinite(scores).all()
    ones = np.ones(60)
    assert scorer(DummyClassifier().fit(X, ones), X, ones) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize(
    ("final", "y", "scorers"),
    [
        (LogisticRegression(), LABELS, [neg_nll, neg_brier, neg_ece]),
        (BayesianRidge(), TARGET, [neg_nll, neg_crps, neg_interval_score]),
    ],
)
def test_scorers_reach_through_wrappers(final, y, scorers, routing):
    scale = StandardScaler().fit(X).transform
    bare = clone(final).fit(scale(X), y)
    with config_context(enable_metadata_routing=routing):
        nested = make_pipeline("passthrough", StandardScaler(), make_pipeline(clone(final)))
        search = GridSearchCV(nested, {}, scoring=neg_nll, cv=CV).fit(X, y)
        for model in (search, FrozenEstimator(search), search.best_estimator_):
            for scorer in scorers:
                assert scorer(model, X, y) == scorer(bare, scale(X), y)
            assert ood_auroc(OUTLIERS)(model, X) == ood_auroc(scale(OUTLIERS))(bare, scale(X))


def test_score_samples_comes_before_the_top_probability():
    class Both(LogisticRegression):
        def score_samples(self, X):
            return X[:, 0]

    plain, both = LogisticRegression().fit(X, LABELS), Both().fit(X, LABELS)
    top = [plain.predict_proba(rows).max(axis=1) for rows in (X, OUTLIERS)]
    assert ood_auroc(OUTLIERS)(plain, X) == pytest.approx(auroc(*top))
    assert ood_auroc(OUTLIERS)(both, X) == pytest.approx(auroc(X[:, 0], OUTLIERS[:, 0]))
    assert ood_auprc(OUTLIERS)(plain, X) == metrics.ood_auprc_score(*top)
    assert neg_fpr95(OUTLIERS)(plain, X) == -metrics.fpr_at_tpr(*top)


def test_outliers_as_long_as_X_are_not_sliced_and_need_no_y():
    scores = cross_val_score(KernelDensity(), X, scoring=ood_auroc(OUTLIERS), cv=CV)
    for score, (train, test) in zip(scores, CV.split(X), strict=True):
        density = KernelDensity().fit(X[train]).score_samples
        assert score == pytest.approx(auroc(density(X[test]), density(OUTLIERS)))


def test_a_generator_gets_each_folds_raw_rows():
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "kind": LABELS})
    encode = make_column_transformer((OneHotEncoder(), ["kind"]), remainder=StandardScaler())
    seen = []

    def generator(rows):
        seen.append(rows)
        return far_away(rows)

    model = make_pipeline(encode, BayesianRidge())
    scores = cross_val_score(model, frame, TARGET, scoring=ood_auroc(generator), cv=CV)
    assert scores.min() == 1
    pd.testing.assert_frame_equal(pd.concat(seen), frame)


def test_steps_and_generators_that_write_in_place_spoil_nothing():
    def shift(rows):
        rows += 100
        return rows

    model = make_pipeline(StandardScaler(copy=False), KernelDensity()).fit(X.copy())
    scorer = ood_auroc(OUTLIERS.copy())
    assert scorer(model, X.copy()) == scorer(model, X.copy())
    assert ood_auroc(shift)(model, X.copy()) == 1


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("several", [False, True])
def test_a_search_passes_its_weights_to_the_scorers(routing, several):
    model = BayesianRidge()
    scoring = {"score": neg_nll, "ood": ood_auroc(OUTLIERS)} if several else neg_nll
    with config_context(enable_metadata_routing=routing):
        if routing:
            model.set_fit_request(sample_weight=True)
        search = GridSearchCV(model, {}, scoring=scoring, cv=CV, refit=False)
        results = search.fit(X, TARGET, sample_weight=WEIGHTS).cv_results_
    train, test = next(CV.split(X))
    fitted = BayesianRidge().fit(X[train], TARGET[train], WEIGHTS[train])
    mean, std = fitted.predict(X[test], return_std=True)
    nll = np.average(norm.logpdf(TARGET[test], mean, std), weights=WEIGHTS[test])
    assert results["split0_test_score"][0] == pytest.approx(nll)
    if several:
        wins = std[:, None] < fitted.predict(OUTLIERS, return_std=True)[1]
        expected = np.average(wins.mean(axis=1), weights=WEIGHTS[test])
        assert results["split0_test_ood"][0] == pytest.approx(expected)


def test_requests_for_weights_are_set_on_a_copy():
    def run(scorer, **params):
        model = LogisticRegression().set_fit_request(sample_weight=True)
        params["sample_weight"] = WEIGHTS
        return cross_val_score(model, X, LABELS, scoring=scorer, params=params, cv=CV).tolist()

    with config_context(enable_metadata_routing=True):
        ignoring = neg_brier.set_score_request(sample_weight=False)
        aliased = pickle.loads(pickle.dumps(neg_brier.set_score_request(sample_weight="w")))
        assert run(aliased, w=np.ones(60)) == run(ignoring)
        assert run(aliased, w=WEIGHTS) == run(neg_brier) != run(ignoring)
        with pytest.raises(UnsetMetadataPassedError):
            run(neg_brier.set_score_request(sample_weight=None))


@pytest.mark.thorough
def test_scorers_pickle_and_run_in_other_processes():
    scoring = {
        "nll": neg_nll,
        "ece": neg_ece,
        "rows": ood_auprc(OUTLIERS),
        "generator": neg_fpr95(partial(uniform_noise, n_samples=30)),
    }
    run = partial(cross_validate, LogisticRegression(), X, LABELS, cv=CV)
    serial, parallel = (
        run(scoring=scoring),
        run(scoring=pickle.loads(pickle.dumps(scoring)), n_jobs=2),
    )
    for name in scoring:
        np.testing.assert_allclose(serial[f"test_{name}"], parallel[f"test_{name}"])


def test_repr():
    shown = repr([neg_nll, ood_auroc(OUTLIERS), neg_fpr95(far_away), ood_auprc({"x": X[:5]})])
    assert shown == "[neg_nll, ood_auroc(<60 rows>), neg_fpr95(far_away), ood_auprc(<5 rows>)]"


class SwallowsKeywords(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        return self

    def predict(self, X, **params):
        return np.ones(len(X))


@pytest.mark.parametrize("scorer", [neg_nll, neg_crps, neg_interval_score, ood_auroc(OUTLIERS)])
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Ridge(), r"return_std=True\), which Ridge does not offer"),
        (SwallowsKeywords(), "does not offer"),
        (TransformedTargetRegressor(BayesianRidge()), "cannot carry. Remove it"),
    ],
)
def test_a_regressor_without_a_deviation(scorer, model, message):
    with pytest.raises(TypeError, match=message):
        scorer(clone(model).fit(X, TARGET), X[:2], TARGET[:2])


def test_the_wrong_kind_of_model():
    with pytest.raises(TypeError, match="neg_crps is for regressors"):
        neg_crps(LogisticRegression().fit(X, LABELS), X, LABELS)
    with pytest.raises(TypeError, match="predict_proba, which LinearSVC"):
        neg_ece(LinearSVC().fit(X, LABELS), X, LABELS)
    two_targets = np.c_[LABELS, LABELS]
    with pytest.raises(ValueError, match="several targets"):
        neg_nll(KNeighborsClassifier().fit(X, two_targets), X, two_targets)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: neg_nll(Fixed([0, 1], [0.5, 0.5]), X), "y is None"),
        (lambda: neg_nll(Fixed([0, 1], [0.5, 0.5]), X[:1], ["1"]), "type that it was trained on"),
        (lambda: neg_nll(Fixed([0, 1], [0.5, 0.5]), X[:1], [0.3]), "type that it was trained on"),
        (lambda: neg_nll(Fixed([0, 1, 2], [0.5, 0.5]), X[:1], [0]), "has 3 classes_"),
        (lambda: ood_auroc(X)(Fixed([0, 1], [3.0, -1.0]), X), "not logits"),
        (lambda: ood_auroc(lambda rows: None)(Fixed([0], [1.0]), X), "returned no rows"),
        (lambda: ood_auroc(None), "takes outlier rows"),
        (lambda: ood_auroc("far_away"), "takes outlier rows"),
        (lambda: ood_auroc(X[:0]), "not empty"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
