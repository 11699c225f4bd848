"""The calibration report: its figures, what it finds, and its false alarms."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.linear_model import BayesianRidge, LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline

from sklaplace import RGPRRegressor, metrics
from sklaplace.diagnostics import calibration_report
from sklaplace.nets import TabularNetRegressor
from sklaplace.plots import CalibrationReportDisplay


class Known:
    """Predicts the true distribution, whose parameter is the first column."""

    def __init__(self, family):
        self.family = family

    def predict_distribution(self, X):
        return self.family(X[:, 0])

    def predict(self, X):
        return self.family(X[:, 0]).mean()


class Chances:
    """Its rows are its probabilities."""

    classes_ = np.array(["a", "b", "c"])

    def predict_proba(self, X):
        return X


def labels(proba, rng):
    return Chances.classes_[(rng.random((len(proba), 1)) > proba.cumsum(1)[:, :2]).sum(1)]


def has_finding(report):
    return bool(report.overall.finding or any(report.finding))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_a_regressor_s_figures_are_those_of_its_predictions(rng):
    X, by, w = rng.normal(size=(300, 1)), rng.choice(["b", "a"], 300), rng.random(300)
    y, a = X[:, 0] + rng.normal(size=300), by == "a"
    report = calibration_report(Known(stats.norm), X, y, by, coverage=0.8, sample_weight=w)
    assert report.group.tolist() == ["a", "b"]
    assert report.rows.tolist() == [a.sum(), 300 - a.sum()]
    mean, y_a, w_a = X[a, 0], y[a], w[a]
    assert (report.predicted[0], report.actual[0]) == pytest.approx((w_a @ mean, w_a @ y_a))
    assert report.standard_error[0] == pytest.approx(np.sqrt(w_a @ w_a), rel=0.02)
    inside = abs(y_a - mean) < stats.norm.ppf(0.9)
    assert report.coverage[0] == pytest.approx(np.average(inside, weights=w_a))
    np.testing.assert_allclose(report.expected_coverage, 0.8)
    crps = metrics.gaussian_crps(y_a, mean, 1.0, sample_weight=w_a)
    assert report.score[0] == pytest.approx(crps, rel=1e-4)
    assert report.overall.actual == pytest.approx(w @ y)


def test_a_total_of_counts_has_the_poisson_s_p_value():
    X, y = np.full((200, 1), 0.01), 2 * (np.arange(200) < 4)
    report = calibration_report(Known(stats.poisson), X, y)
    assert report.p_value[0] == pytest.approx(2 * 2 * stats.poisson.sf(7, 2), rel=0.15)
    assert report.expected_coverage[0] == pytest.approx(np.exp(-0.01))


def test_each_fault_is_named_in_its_own_segment(rng):
    X, by = rng.normal(size=(2500, 1)), np.arange(2500) % 5
    noise = np.array([1, 1, 1, 1.5, 0.6])[by] * rng.normal(size=2500)
    y = X[:, 0] + np.array([0, 0.25, -0.25, 0, 0])[by] + noise
    report = calibration_report(Known(stats.norm), X, y, by)
    assert report.finding.tolist() == [
        "",
        "predicts too little",
        "predicts too much",
        "intervals cover too little",
        "intervals cover too much",
    ]
    assert "intervals cover too much" in str(report).splitlines()[6]
    assert repr(pickle.loads(pickle.dumps(report))) == repr(report)
    assert len(pd.DataFrame(report)) == 5


def test_a_classifier_s_figures_and_faults(rng):
    proba, by = rng.dirichlet([1, 1, 1], 3000), np.arange(3000) % 3
    truth = np.where(
        by[:, None] == 1, proba * [1, 1, 2.5], np.where(by[:, None] == 2, proba**0.3, proba)
    )
    y = labels(truth / truth.sum(1, keepdims=True), rng)
    report = calibration_report(Chances(), proba, y, by)
    assert report.finding.tolist() == ["", "predicts 'c' too seldom", "overconfident"]
    np.testing.assert_allclose(report.predicted[1], proba[by == 1].sum(0))
    np.testing.assert_array_equal(report.actual, pd.crosstab(by, y))
    assert report.overall.score == pytest.approx(log_loss(y, proba))
    assert report.overall.coverage == np.mean(Chances.classes_[proba.argmax(1)] == y)
    y[0] = "z"
    assert calibration_report(Chances(), proba[:50], y[:50]).finding == "predicts 'z' too seldom"


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_by_names_a_column_that_the_pipeline_drops(frame, rng):
    X = frame({"x": rng.normal(size=600), "shop": np.tile(["n", "s"], 300)})
    y = rng.logistic(size=600) < np.asarray(X["x"]) + np.tile([-1, 1], 300)
    model = make_pipeline(make_column_transformer(("passthrough", ["x"])), LogisticRegression())
    report = calibration_report(model.fit(X, y), X, y, by="shop")
    assert report.finding.tolist() == ["predicts True too often", "predicts True too seldom"]
    assert not report.overall.finding


def test_our_regressor_knows_its_training_rows_and_reports_on_one_target(rng):
    X = rng.normal(size=(600, 2))
    y = X + 0.5 * rng.normal(size=X.shape)
    model = RGPRRegressor(TabularNetRegressor(max_epochs=20, partners=False), distribution="normal")
    model.fit(X[:200], y[:200])
    X, y = X[200:], y[200:] + np.array([0, 1])
    first, second = (calibration_report(model, X, y, target=j) for j in (0, 1))
    assert (first.finding[0], second.finding[0]) == ("", "predicts too little")
    assert second.predicted[0] == pytest.approx(model.predict(X)[:, 1].sum())
    low, high = model.predict_interval(X)[:, 0].T
    assert first.coverage[0] == np.mean((low <= y[:, 0]) & (y[:, 0] <= high))
    exact = calibration_report(model, X, y, target=0, n_training_rows=10**9)
    assert first.standard_error == pytest.approx(np.sqrt(1 + 400 / 200) * exact.standard_error)
    with pytest.raises(ValueError, match="Pass its position as target"):
        calibration_report(model, X, y)


def test_many_segments_are_cut_to_the_worst_and_drawn(rng):
    X, by = rng.normal(size=(1000, 1)), np.arange(1000) % 50
    y = X[:, 0] + rng.normal(size=1000) + 2 * (by == 47)
    display = CalibrationReportDisplay.from_estimator(Known(stats.norm), X, y, by)
    assert "... and 30 groups" in str(display.report)
    names = [label.get_text() for label in display.ax_.get_yticklabels()]
    (bar,) = display.ax_.containers[0]
    assert names[round(bar.get_center()[1])] == "47"
    assert bar.get_width() == pytest.approx((y - X[:, 0])[by == 47].sum() / 20**0.5, rel=0.02)


def test_bad_arguments_are_refused(rng):
    X, y = rng.normal(size=(9, 1)), rng.normal(size=9)
    with pytest.raises(ValueError, match="X has 9 rows, but y has 8"):
        calibration_report(Known(stats.norm), X, y[1:])
    with pytest.raises(ValueError, match="by"):
        calibration_report(Known(stats.norm), X, y, by=[1, 2])
    with pytest.raises(ValueError, match="NaN"):
        calibration_report(Known(stats.norm), X, y * np.nan)
    with pytest.raises(TypeError, match="return_std"):
        calibration_report(LinearRegression().fit(X, y), X, y)
    with pytest.raises(TypeError, match="what calibration_report returns"):
        CalibrationReportDisplay.from_report({})


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["skewed", "rare counts", "classes", "groups", "fitted"])
def test_false_alarms_come_at_the_stated_rate(case, rng):
    def report():
        X, by = rng.uniform(0.2, 1, (200, 1)), np.arange(200) % 8
        options = {"by": by, "false_alarm_rate": 0.2}
        if case == "classes":
            proba = rng.dirichlet([5, 2, 0.1], 200)
            return calibration_report(Chances(), proba, labels(proba, rng), **options)
        if case == "groups":
            y = X[:, 0] + (rng.normal(size=40).repeat(5) + rng.normal(size=200) / 3) * 0.9**0.5
            options |= {"groups": np.arange(200) // 5, "by": np.arange(200) // 100}
            return calibration_report(Known(stats.norm), X, y, **options)
        if case == "fitted":
            y = 5 * X[:, 0] + rng.normal(size=200)
            model = BayesianRidge().fit(X[:40], y[:40])
            return calibration_report(
                model, X[40:], y[40:], false_alarm_rate=0.2, n_training_rows=40
            )
        skewed = case == "skewed"
        model = Known(lambda x: stats.lognorm(1.5, 0, x) if skewed else stats.poisson(x / 10))
        y = model.predict_distribution(X).rvs(random_state=rng)
        return calibration_report(model, X, y, **options)

    assert 0.02 < np.mean([has_finding(report()) for _ in range(120)]) < 0.26
