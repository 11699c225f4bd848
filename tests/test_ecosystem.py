"""The estimators inside scikit-learn's meta-estimators and inspection tools, and MAPIE."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import ensemble
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.model_selection import (
    HalvingGridSearchCV,
    KFold,
    RandomizedSearchCV,
    TunedThresholdClassifierCV,
    cross_val_predict,
    cross_validate,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from sklaplace import ICLAClassifier, LaplaceClassifier, RGPRClassifier, RGPRRegressor, scorers
from tests.support import make_data, make_net, quick_builtin

X, y = make_data(n=90)
Y = make_data("one_target", 90)[1]
LABELS = np.array(["ant", "bee", "cow"])[y]
NEW = make_data(n=10, seed=1)[0]
FOLDS = list(KFold(3).split(X))
CLASSIFIER, REGRESSOR = RGPRClassifier(make_net()), RGPRRegressor(make_net("one_target"))


@pytest.mark.parametrize("builtin", [False, True])
def test_a_column_transformer_whose_width_differs_between_folds(builtin):
    frame = pd.DataFrame(X[:, :2], columns=["a", "b"]).assign(kind=np.where(X[:, 2] > 0, "u", "v"))
    if builtin:
        frame.loc[0, "kind"] = "rare"
    steps = (StandardScaler(), ["a", "b"]), (OneHotEncoder(handle_unknown="ignore"), ["kind"])
    encoder = make_column_transformer(*steps)
    model = RGPRRegressor(quick_builtin(False)) if builtin else REGRESSOR
    found = cross_validate(
        make_pipeline(encoder, model), frame, Y, cv=FOLDS, scoring=scorers.neg_nll
    )
    for score, (train, test) in zip(found["test_score"], FOLDS, strict=True):
        fitted = clone(model).fit(encoder.fit_transform(frame.iloc[train]), Y[train])
        normal = stats.norm(*fitted.predict(encoder.transform(frame.iloc[test]), return_std=True))
        assert_allclose(score, normal.logpdf(Y[test]).mean())


def test_cross_val_predict():
    found = cross_val_predict(CLASSIFIER, X, LABELS, cv=FOLDS, method="predict_proba")
    for train, test in FOLDS:
        assert_allclose(
            found[test], clone(CLASSIFIER).fit(X[train], y[train]).predict_proba(X[test])
        )


@pytest.mark.parametrize(
    "make",
    [
        lambda model, grid, **options: RandomizedSearchCV(model, grid, n_iter=2, **options),
        lambda model, grid, **options: HalvingGridSearchCV(
            model, grid, min_resources=60, **options
        ),
    ],
)
def test_other_searches_reject_a_ruinous_setting(make):
    options = {"scoring": scorers.neg_nll, "cv": 2, "random_state": 0}
    search = make(REGRESSOR, {"kernel_variance": [1e4, 1e-3]}, **options).fit(X, Y)
    assert search.best_params_ == {"kernel_variance": 1e-3}


@pytest.mark.parametrize("method", ["temperature", "sigmoid", "isotonic"])
def test_calibration_mends_an_underconfident_model(method):
    (X_cal, y_cal), (X_test, y_test) = (make_data(n=600, seed=seed) for seed in (1, 2))
    model = ICLAClassifier(make_net(max_epochs=40), prior_precision=0.01).fit(X, y)
    calibrated = CalibratedClassifierCV(FrozenEstimator(model), method=method).fit(X_cal, y_cal)
    after, before = (log_loss(y_test, each.predict_proba(X_test)) for each in (calibrated, model))
    assert after < before


def test_a_tuned_threshold():
    labels = np.where(y == 0, "yes", "no")
    model = LaplaceClassifier(make_net("one_logit", max_epochs=30))
    tuned = TunedThresholdClassifierCV(model, cv=2).fit(X, labels)
    above = tuned.estimator_.predict_proba(X)[:, 1] >= tuned.best_threshold_
    assert_array_equal(tuned.predict(X), np.where(above, "yes", "no"))
    assert balanced_accuracy_score(labels, tuned.predict(X)) > 0.7


def test_voting():
    members = [("ours", CLASSIFIER), ("linear", LogisticRegression())]
    voted = ensemble.VotingClassifier(members, voting="soft").fit(X, LABELS).predict_proba(NEW)
    alone = [clone(member).fit(X, LABELS).predict_proba(NEW) for _, member in members]
    assert_allclose(voted, np.mean(alone, axis=0))


def test_stacking():
    stack = ensemble.StackingRegressor([("ours", REGRESSOR)], Ridge(), cv=FOLDS).fit(X, Y)
    top = Ridge().fit(cross_val_predict(REGRESSOR, X, Y, cv=FOLDS)[:, None], Y)
    assert_allclose(
        stack.predict(NEW), top.predict(clone(REGRESSOR).fit(X, Y).predict(NEW)[:, None])
    )


def test_bagging_with_a_class_that_some_bags_lack():
    labels = np.where(np.arange(90) == 0, "ant", np.where(y == 0, "bee", "cow"))
    bag = ensemble.BaggingClassifier(LaplaceClassifier(make_net()), 4, max_samples=0.5)
    bag.set_params(random_state=0).fit(X, labels)
    assert {len(member.classes_) for member in bag.estimators_} == {2, 3}
    expected = np.zeros((10, 3))
    for member in bag.estimators_:
        expected[:, member.classes_] += member.predict_proba(NEW) / 4
    assert_allclose(bag.predict_proba(NEW), expected)


def test_inspection_of_a_raw_frame():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(d=np.where(X[:, 3] > 0, "u", "v"))
    model = RGPRRegressor(quick_builtin(False)).fit(frame, Y)
    found = permutation_importance(model, frame, Y, scoring=scorers.neg_nll, random_state=0)
    assert list(found.importances_mean.argsort()[2:]) == [1, 0]  # Y is a + sin 2b.
    for column in ("a", "d"):
        curve = partial_dependence(
            model, frame, [column], categorical_features=["d"], grid_resolution=3
        )
        expected = [model.predict(frame.assign(**{column: v})).mean() for v in curve.grid_values[0]]
        assert_allclose(curve.average[0], expected)


def test_a_transformed_target_cannot_carry_a_deviation():
    model = TransformedTargetRegressor(REGRESSOR, transformer=StandardScaler()).fit(X, Y)
    with pytest.raises(AttributeError, match="tuple"):
        model.predict(NEW, return_std=True)


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_mapie_scales_its_intervals_by_our_deviation(in_pipeline):
    regression = pytest.importorskip("mapie.regression")
    score = pytest.importorskip("mapie.conformity_scores").StdConformityScore()
    model = clone(make_pipeline(StandardScaler(), REGRESSOR) if in_pipeline else REGRESSOR).fit(
        X, Y
    )
    X_cal, Y_cal = make_data("one_target", 99, seed=2)
    conformal = regression.SplitConformalRegressor(model, 0.9, conformity_score=score, prefit=True)
    intervals = conformal.conformalize(X_cal, Y_cal).predict_interval(NEW)[1][..., 0]
    mean, deviation = model.predict(X_cal, return_std=True)
    factor = np.sort(np.abs(Y_cal - mean) / deviation)[89]
    mean, deviation = model.predict(NEW, return_std=True)
    assert_allclose(intervals, np.c_[mean - factor * deviation, mean + factor * deviation])
