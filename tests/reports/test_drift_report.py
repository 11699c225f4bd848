"""The drift report: what it finds and names, and its false alarms."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklaplace import NoveltyDetector
from sklaplace.diagnostics import drift_report
from sklaplace.plots import DriftReportDisplay


def table(n, seed, year=2020):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=n)
    return pd.DataFrame(
        {
            "a": a,
            "twin": a + 0.1 * rng.normal(size=n),
            "b": rng.normal(size=n),
            "price": [f"${value:,.2f}" for value in rng.lognormal(6, 1, n)],
            "dose": rng.choice([0.1, 0.2, 0.7], n),
            "age": np.where(rng.random(n) < 0.1, np.nan, rng.integers(18, 80, n)),
            "kind": rng.choice(list("xyz"), n, p=[0.6, 0.3, 0.1]),
            "town": [f"town {k}" for k in rng.integers(400, size=n)],
            "version": 1.0,
            "day": pd.Timestamp(year, 1, 1) + pd.to_timedelta(rng.integers(365, size=n), "D"),
        }
    )


@pytest.fixture(scope="module")
def detector():
    return NoveltyDetector().fit(table(1500, 0))


def findings(report):
    return {
        column: str(said)
        for column, said in zip(report.column, report.finding, strict=True)
        if said
    }


@pytest.mark.parametrize(
    ("column", "change", "finding"),
    [
        ("b", lambda x: x + 0.3, "higher"),
        ("b", lambda x: x * 1.3, "wider"),
        ("b", lambda x: x * 0.7, "narrower"),
        ("b", lambda x: x.mask(x.index < 15), "more gaps"),
        ("b", lambda x: x * np.nan, "more gaps"),
        (
            "age",
            lambda x: x.fillna(x.sample(frac=1, random_state=0).reset_index(drop=True)),
            "fewer gaps",
        ),
        ("price", lambda x: x.str.replace(r"[$,]", "", regex=True).astype(float) * 0.7, "lower"),
        ("kind", lambda x: x.mask(x.index < 100, "z"), "more 'z'"),
        ("kind", lambda x: x.mask(x.index < 15, "w"), "new value 'w'"),
        ("kind", lambda x: x.mask(x.index < 30, "n/a"), "more gaps"),
        ("kind", lambda x: x.mask(x.index < 30, x.index.astype(str) + "th"), "more rare values"),
        ("version", lambda x: x + 1, "higher"),
        ("day", lambda x: x.mask(x.index < 30), "more gaps"),
    ],
)
def test_a_change_is_found_and_named(detector, column, change, finding):
    batch = table(1000, 1)
    report = drift_report(detector, batch.assign(**{column: change(batch[column])}))
    assert findings(report) == {column: finding}
    assert report.column[0] == column
    assert report.p_value < 0.01
    assert (np.diff(report.shift) <= 0).all()
    assert finding in str(report).splitlines()[3]


def test_the_figures_are_the_column_s_own(detector):
    batch = table(1000, 1).assign(b=lambda X: X.b + 0.5)
    report = drift_report(detector, batch)
    before = table(1500, 0).b.mean()
    assert (report.training[0], report.batch[0]) == pytest.approx((before, batch.b.mean()))
    assert report.shift[0] == pytest.approx(batch.b.mean() - before, abs=0.03)
    assert report.flagged == np.mean(detector.predict(batch) == -1)
    assert repr(drift_report(pickle.loads(pickle.dumps(detector)), batch)) == repr(report)
    display = DriftReportDisplay.from_report(pickle.loads(pickle.dumps(report)))
    assert display.ax_.get_yticklabels()[0].get_text() == "b: higher"
    assert display.ax_.patches[0].get_width() == report.shift[0]


def test_another_form_of_the_same_rows_is_no_change(detector):
    batch = table(1000, 1)
    report = drift_report(detector, batch)
    assert report.p_value > 0.05
    other = batch.astype({"dose": "float32"}).assign(kind=batch.kind.str.upper())
    for rows in (other, pl.from_pandas(batch)):
        np.testing.assert_allclose(drift_report(detector, rows).shift, report.shift)
    assert not findings(drift_report(detector, table(1000, 1, year=2021)))
    assert drift_report(detector, batch[:1]).p_value > 0.05


def test_columns_that_no_longer_go_together_are_found_by_the_scores(detector):
    batch = table(300, 1).assign(twin=table(300, 2).twin)
    report = drift_report(detector, batch)
    assert not findings(report)
    assert report.p_value == report.novelty_p_value < 1e-6


def test_repeated_rows_count_as_often_as_they_occur():
    training, batch = np.random.default_rng(0).random((2, 1000, 3)) < 0.1
    detector = NoveltyDetector().fit(training)
    assert drift_report(detector, batch).p_value > 0.05
    batch[:100, 1] = True
    assert findings(drift_report(detector, sparse.csr_array(batch))) == {1: "higher"}


def test_a_pipeline_s_columns_keep_their_names():
    training, batch = (table(500, seed)[["a", "b"]] for seed in (0, 1))
    detector = make_pipeline(StandardScaler(), NoveltyDetector()).fit(training)
    assert findings(drift_report(detector, batch.assign(b=batch.b - 1))) == {"b": "lower"}
    named = NoveltyDetector().fit({"u": training.a.to_numpy(), "v": training.to_numpy()})
    report = drift_report(
        named, {"u": batch.a.to_numpy(), "v": batch.to_numpy() + np.array([0, 1])}
    )
    assert findings(report) == {"v[1]": "higher"}


def test_what_cannot_report_says_why(detector):
    batch = table(20, 1)
    with pytest.raises(TypeError, match="needs a NoveltyDetector"):
        drift_report(StandardScaler(), batch)
    with pytest.raises(NotFittedError):
        drift_report(NoveltyDetector(), batch)
    with pytest.raises(ValueError, match="kind"):
        drift_report(detector, batch.drop(columns="kind"))
    old = detector._copy()
    old._model = replace(old._model, census=None)
    with pytest.raises(ValueError, match="Fit it again"):
        drift_report(old, batch)


@pytest.mark.thorough
@pytest.mark.parametrize("size", [1, 5])
def test_false_alarms_come_at_the_stated_rate_after_few_training_rows(size):
    def rows(n, seed):
        X = table(n // size, seed).drop(columns=["price", "day"])
        X = X.iloc[np.arange(n) // size]
        return X.assign(b=X.b + np.random.default_rng(seed).normal(size=n) / 3)

    alarms, groups = [], np.arange(200) // size if size > 1 else None
    for seed in range(30):
        detector = NoveltyDetector(method="mahalanobis", cv=groups if groups is None else 2)
        detector.fit(rows(200, seed), groups=groups)
        for i, own in enumerate([None, np.arange(600) // size]):
            report = drift_report(detector, rows(600, 1000 + 2 * seed + i), groups=own)
            alarms.append(report.p_value <= 0.2)
    assert 0.01 < np.mean(alarms) < 0.26


def test_a_column_that_moves_to_one_new_value_is_higher_and_not_wider():
    rng = np.random.default_rng(0)
    X = np.c_[rng.choice([3, 4], 1000, p=[0.6, 0.4]), rng.normal(size=1000)]
    report = drift_report(NoveltyDetector().fit(X), np.c_[np.full(160, 5), X[:160, 1]])
    assert (report.measure[0], report.finding[0], report.batch[0]) == ("mean", "higher", 5)
