"""The false-alarm rate on new rows, where the training rows recur."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.model_selection import RepeatedKFold, ShuffleSplit, TimeSeriesSplit

from sklaplace import NoveltyDetector
from sklaplace._methods.novelty.training import Training


def measurements(rng, n):
    return rng.normal(size=(n, 4))


def answers(rng, n, n_columns=10):
    """Return columns of three levels, which go together."""
    kind, own = rng.integers(3, size=(n, 1)), rng.integers(3, size=(n, n_columns))
    return np.where(rng.random(own.shape) < 0.75, kind, own)


def words(rng, n):
    return pd.DataFrame(rng.choice(list("abc"), (n, 9))).add_prefix("q")


def ages(rng, n):
    return rng.normal(40, 20, (n, 1)).round()


def joined(rng, n):
    return rng.permutation(np.arange(n).repeat(rng.integers(1, 6, n)))


def oversampled(rng, n):
    return np.r_[np.arange(n), rng.integers(n // 10, size=2 * n)]


def doubled(rng, n):
    return np.tile(np.arange(n), 2)


def rate(make, positions, n_draws=8, **params):
    rates = []
    for rng in map(np.random.default_rng, range(n_draws)):
        rows, at = make(rng, 400), positions(rng, 400)
        detector = NoveltyDetector(**params).fit(getattr(rows, "iloc", rows)[at])
        rates.append(np.mean(detector.predict(make(rng, 1000)) < 0))
    return np.mean(rates)


@pytest.mark.parametrize(
    ("make", "positions"),
    [(measurements, joined), (measurements, oversampled), (words, joined), (answers, joined)],
)
def test_the_rate_holds_for_new_rows_in_spite_of_copies(make, positions):
    assert 0.015 < rate(make, positions) < 0.07


def test_it_holds_where_a_table_of_few_possible_rows_is_doubled():
    assert rate(lambda rng, n: rng.integers(3, size=(n, 5)), doubled) < 0.07


def test_it_holds_under_folds():
    assert rate(measurements, joined, n_draws=4, cv=3) == pytest.approx(0.05, abs=0.02)


@pytest.mark.parametrize(
    "cv",
    [
        ShuffleSplit(3, test_size=0.2, random_state=0),
        RepeatedKFold(n_splits=3, n_repeats=2, random_state=0),
    ],
)
def test_it_holds_roughly_under_other_shuffled_splits(cv):
    assert 0.02 < rate(measurements, joined, n_draws=4, cv=cv) < 0.1  # Split apart, it is 0.27.


def numbered(rows, form):
    return pd.DataFrame(rows).add_prefix("x").assign(id=[form(i) for i in range(len(rows))])


@pytest.mark.parametrize("form", [int, "order {}".format])
def test_copies_are_found_behind_identifiers_and_answers_that_recur_are_not(form):
    rng = np.random.default_rng(0)
    X = measurements(rng, 500)[joined(rng, 500)]
    assert NoveltyDetector().fit(numbered(X, form)).n_calibration_rows_ == 99
    assert NoveltyDetector().fit(numbered(answers(rng, 1000), form)).n_calibration_rows_ == 199


def test_it_holds_under_a_model():
    rng = np.random.default_rng(0)
    X, at = measurements(rng, 500), joined(rng, 500)
    detector = NoveltyDetector().fit(X[at], X[at, 0] > 0)
    assert detector.n_calibration_rows_ == 99
    assert np.mean(detector.predict(measurements(rng, 2000)) < 0) < 0.1


@pytest.mark.parametrize("form", [pl.DataFrame, sparse.csr_array, lambda X: X.reshape(-1, 2, 2)])
def test_copies_count_once_in_any_container(form):
    rng = np.random.default_rng(0)
    X = measurements(rng, 200)[joined(rng, 200)]
    assert NoveltyDetector().fit(form(X)).n_calibration_rows_ == 39


def test_a_copy_of_weight_zero_does_not_stand_for_the_others():
    X = measurements(np.random.default_rng(0), 200)
    weights = np.repeat([0, 1, 1], 200)
    found = NoveltyDetector().fit(np.r_[X, X, X], sample_weight=weights)
    assert found.offset_ == pytest.approx(NoveltyDetector().fit(X).offset_)


def test_a_common_row_among_copies_is_never_flagged():
    rng = np.random.default_rng(0)
    X = np.r_[measurements(rng, 200)[joined(rng, 200)], np.full((200, 4), -30)]
    assert all(NoveltyDetector(random_state=i).fit(X).predict(X[-1:]) > 0 for i in range(12))


@pytest.mark.parametrize(
    ("make", "cv"),
    [
        (measurements, None),
        (words, None),
        (ages, None),
        (answers, None),
        (answers, 3),
        (lambda rng, n: answers(rng, n, 3), None),
        (lambda rng, n: np.eye(3)[answers(rng, n, 6)].reshape(n, -1), None),
        (lambda rng, n: rng.poisson(0.3, (n, 12)), None),
        (lambda rng, n: measurements(rng, n) * (rng.random((n, 1)) < 0.7), None),
        (lambda rng, n: measurements(rng, n // 2).repeat(2, axis=0), TimeSeriesSplit(3)),
    ],
)
def test_rows_that_recur_by_chance_or_in_time_are_split_as_any_others(make, cv, monkeypatch):
    X, new = np.split(np.arange(1500), [1000])
    rows = make(np.random.default_rng(0), 1500)
    X, new = (getattr(rows, "iloc", rows)[at] for at in (X, new))
    found = NoveltyDetector(cv=cv).fit(X).p_values(new)
    monkeypatch.setattr(Training, "leaders", lambda self: np.arange(1000))
    assert_array_equal(found, NoveltyDetector(cv=cv).fit(X).p_values(new))


def test_the_rate_holds_on_a_discrete_table():
    assert rate(answers, lambda rng, n: np.arange(n)) == pytest.approx(0.05, abs=0.02)
