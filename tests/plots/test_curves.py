"""Reliability, coverage, detection and rejection: what is on the axes, against plain loops."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest, mannwhitneyu, norm
from sklearn.calibration import calibration_curve
from sklearn.compose import make_column_transformer
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from sklaplace import LaplaceRegressor, metrics, scorers
from sklaplace.datasets import far_away
from sklaplace.plots import CoverageDisplay, DetectionDisplay, RejectionDisplay, ReliabilityDisplay
from tests.support import frozen_net, make_data

close = np.testing.assert_allclose


def probabilities(n=300):
    rng = np.random.default_rng(0)
    proba = rng.dirichlet([0.5] * 3, n)
    return np.array([rng.choice(3, p=row) for row in proba]), proba


@pytest.fixture(scope="module")
def searched():
    """A search over a pipeline that takes a raw frame, and labels that are strings."""
    X, y = make_data(n=150)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(kind=["u", "v", "w"] * 50)
    labels = np.array(["no", "maybe", "yes"])[y]
    encode = make_column_transformer((OneHotEncoder(), ["kind"]), remainder=StandardScaler())
    model = make_pipeline(encode, LogisticRegression())
    search = GridSearchCV(model, {"logisticregression__C": [1]}, cv=2).fit(frame, labels)
    return search, frame, labels


def test_reliability_is_the_calibration_curve_of_the_top_label(ax):
    y, proba = probabilities()
    display = ReliabilityDisplay.from_predictions(y, proba, n_bins=8, ax=ax)
    right, top = proba.argmax(1) == y, proba.max(1)
    accuracy, confidence = calibration_curve(right, top, n_bins=8)
    close(display.line_.get_xydata(), np.c_[confidence, accuracy])
    counts = np.histogram(top, np.linspace(0, 1, 9))[0]
    counts = counts[counts > 0]
    close(display.counts_ax_.lines[0].get_ydata(), counts)
    for bar, share, n in zip(ax.collections[0].get_segments(), accuracy, counts, strict=True):
        expected = binomtest(round(share * n), n).proportion_ci(method="wilson")
        close(bar[:, 1], expected, atol=1e-12)


@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
def test_the_drawn_bins_add_up_to_the_ece(ax, strategy):
    y, proba = probabilities()
    edge = np.float32([[0.6, 0.4, 0], [0.1, 0.1, 0.8], [1, 0, 0]])
    proba = np.r_[proba[9:].astype(np.float32), edge, edge, edge]
    options = {"n_bins": 5, "strategy": strategy, "sample_weight": np.arange(300) % 4}
    display = ReliabilityDisplay.from_predictions(y, proba, ax=ax, **options)
    gaps = np.abs(np.subtract(*display.line_.get_data()))
    ece = metrics.expected_calibration_error(y, proba, **options)
    close(np.average(gaps, weights=display.counts), ece)
    assert display.line_.get_label() == f"ECE {ece:.3f}"


def test_reliability_of_a_search_counts_an_unseen_class_as_the_scorer_does(ax, searched):
    search, frame, labels = searched
    labels = np.where(np.arange(150) < 20, "other", labels)
    display = ReliabilityDisplay.from_estimator(search, frame, labels, ax=ax)
    close(display.ece, -scorers.neg_ece(search, frame, labels))
    close(np.average(display.accuracy, weights=display.counts), search.score(frame, labels))
    assert display.name == "LogisticRegression"


def test_coverage_counts_the_targets_inside_each_interval(ax):
    X, y = make_data("one_target")
    model = make_pipeline(StandardScaler(), BayesianRidge()).fit(X, y)
    weights = np.arange(60) % 3
    display = CoverageDisplay.from_estimator(model, X, y, sample_weight=weights, ax=ax)
    mean, std = model.predict(X, return_std=True)
    levels, observed = display.line_.get_data()
    needed = 2 * norm.cdf(np.abs(y - mean) / std) - 1
    close(observed, [np.average(needed <= level, weights=weights) for level in levels])
    close(display.calibration_error, np.abs(observed - levels).mean())


def test_one_of_several_targets_is_shown_and_must_be_named(ax):
    X, y = make_data("targets")
    model = LaplaceRegressor(frozen_net("targets", X, y), prior_precision=1.0).fit(X, y)
    low, high = model.predict_interval(X, coverage=0.5)[:, 1].T
    display = CoverageDisplay.from_estimator(model, X, y, coverage=0.5, target=1, ax=ax)
    close(display.observed, np.mean((low <= y[:, 1]) & (y[:, 1] <= high)))

    mean, std = (values[:, 1] for values in model.predict(X, return_std=True))
    for reject_by, doubt in [("uncertainty", std), ("score", -model.score_samples(X))]:
        display = RejectionDisplay.from_estimator(model, X, y, target=1, reject_by=reject_by, ax=ax)
        half = np.argsort(doubt)[:30]
        close(display.error[30], np.sqrt(np.mean((mean - y[:, 1])[half] ** 2)))
    with pytest.raises(ValueError, match="2 target"):
        CoverageDisplay.from_estimator(model, X, y, ax=ax)


def test_the_roc_curve_and_histograms_follow_from_the_scores(ax):
    rng = np.random.default_rng(0)
    inliers, outliers = rng.normal(1, 1, 80).round(1), rng.normal(0, 1, 50).round(1)
    display = DetectionDisplay.from_predictions(inliers, outliers, ax=ax)
    fpr, tpr = display.line_.get_data()
    thresholds = np.arange(-60, 60) / 10
    possible = np.array([[np.mean(outliers >= t), np.mean(inliers >= t)] for t in thresholds])
    assert all(np.isclose(possible, point).all(1).any() for point in zip(fpr, tpr, strict=True))
    auroc = mannwhitneyu(inliers, outliers).statistic / (80 * 50)
    close([np.trapezoid(tpr, fpr), display.auroc], auroc)
    close(display.fpr95, possible[possible[:, 1] >= 0.95, 0].min())
    for bars, scores, sign in zip(ax.patches, (inliers, outliers), (1, -1), strict=True):
        shares, edges, _ = bars.get_data()
        inside = [np.mean((a <= scores) & (scores < b)) for a, b in itertools.pairwise(edges)]
        close(sign * shares, inside)
    assert ax.get_xscale() == "linear"


@pytest.mark.parametrize(
    ("inliers", "outliers", "scale"),
    [
        ([-0.1, -0.2, -0.3], [-1e4, -1e9, -np.inf], "symlog"),
        ([1.0, 1.0], [1.0], "linear"),
        ([np.inf], [-np.inf], "linear"),
        ([0.0, 0.0], [0.0, -1e300], "linear"),
    ],
)
def test_every_score_is_in_a_bin(ax, inliers, outliers, scale):
    DetectionDisplay.from_predictions(inliers, outliers, ax=ax)
    close([bars.get_data().values.sum() for bars in ax.patches], [1, -1])
    assert ax.get_xscale() == scale


def test_models_on_one_axes_are_counted_in_the_same_bins(ax):
    groups = [[5.1, 5.2, 5.9], [5.0, 5.5], [7.0, 9.0], [4.0, 5.15]]
    DetectionDisplay.from_predictions(*groups[:2], ax=ax)
    DetectionDisplay.from_predictions(*groups[2:], ax=ax)
    for bars, scores in zip(ax.patches, groups, strict=True):
        shares, edges, _ = bars.get_data()
        close(edges, np.linspace(4, 9, 26))
        close(np.abs(shares), np.histogram(scores, edges)[0] / len(scores))
    close(ax.get_xlim(), [3.75, 9.25])


def test_detection_agrees_with_the_scorer(ax, searched):
    search, frame, _ = searched
    weights = np.arange(150) % 3
    forest = IsolationForest(n_estimators=5, random_state=0).fit(frame[["a", "b"]])
    for model, X in [(search, frame), (forest, frame[["a", "b"]])]:
        display = DetectionDisplay.from_estimator(model, X, far_away, inlier_weight=weights, ax=ax)
        expected = scorers.ood_auroc(far_away)(model, X, sample_weight=weights)
        close([display.auroc, np.trapezoid(display.tpr, display.fpr)], expected)


@pytest.mark.parametrize(("metric", "power"), [("rmse", 2), ("mae", 1)])
def test_rejection_is_the_error_of_the_rows_kept(ax, metric, power):
    truth, predicted, scores = np.random.default_rng(0).normal(size=(3, 40))
    display = RejectionDisplay.from_predictions(truth, predicted, scores, metric=metric, ax=ax)
    losses = np.abs(truth - predicted) ** power
    close(display.line_.get_xdata(), np.arange(39) / 40, atol=1e-15)
    for drawn, order in [(display.line_.get_ydata(), scores), (display.best_error, -losses)]:
        close(drawn**power, [losses[np.argsort(order)[k:]].mean() for k in range(39)])


def test_tied_rows_are_rejected_as_if_in_every_order(ax):
    wrong, scores = np.array([1, 0, 0, 1, 0]), np.array([1, 1, 1, 2, 2])
    display = RejectionDisplay.from_predictions([0] * 5, wrong, scores, metric="error_rate", ax=ax)
    orders = [
        list(p) for p in itertools.permutations(range(5)) if (scores[list(p)] == scores).all()
    ]
    close(display.error, [np.mean([wrong[o[k:]].mean() for o in orders]) for k in range(5)])


def test_weights_reject_as_repeated_rows_do(ax):
    rows, weights = np.random.default_rng(0).normal(size=(3, 20)), np.arange(20) % 3
    weighted = RejectionDisplay.from_predictions(*rows, metric="mae", sample_weight=weights, ax=ax)
    repeated = RejectionDisplay.from_predictions(*rows.repeat(weights, 1), metric="mae", ax=ax)
    for name in ("error", "best_error"):
        expected = np.interp(weighted.rejected, repeated.rejected, getattr(repeated, name))
        close(getattr(weighted, name), expected)


def test_rejection_starts_at_the_error_of_predict(ax, searched):
    search, frame, labels = searched
    display = RejectionDisplay.from_estimator(search, frame, labels, ax=ax)
    surest = np.argsort(search.predict_proba(frame).max(1))[75:]
    close(display.error[75], 1 - search.score(frame.iloc[surest], labels[surest]))
    X, y = make_data("binary")
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.95).fit(X, y)
    close(
        RejectionDisplay.from_estimator(model, X, y, ax=ax).error[0], np.mean(model.predict(X) != y)
    )


def test_the_wrong_kind_of_model_or_input_is_named(ax):
    X, y = make_data("one_target")
    ridge = Ridge().fit(X, y)
    with pytest.raises(TypeError, match="use CoverageDisplay"):
        ReliabilityDisplay.from_estimator(ridge, X, y, ax=ax)
    with pytest.raises(TypeError, match=r"CoverageDisplay needs predict.*Ridge"):
        CoverageDisplay.from_estimator(ridge, X, y, ax=ax)
    with pytest.raises(ValueError, match=r"coverage=0\.9"):
        CoverageDisplay.from_predictions(y, y, 1.0, coverage=[0.5, 90], ax=ax)
    with pytest.raises(ValueError, match="outliers must be rows"):
        DetectionDisplay.from_estimator(ridge, X, [], ax=ax)
    with pytest.raises(ValueError, match="For Ridge, metric must be"):
        RejectionDisplay.from_estimator(ridge, X, y, metric="error_rate", ax=ax)
    for truth, predicted in [(y, y), (["0", "1"], [0, 1])]:
        with pytest.raises(ValueError, match="labels of one type"):
            RejectionDisplay.from_predictions(truth, predicted, y, metric="error_rate", ax=ax)
    with pytest.raises(ValueError, match="scores has 3 values for 60 rows"):
        RejectionDisplay.from_predictions(y, y, y[:3], metric="mae", ax=ax)
    assert not ax.lines
