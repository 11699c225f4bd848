"""Splitters whose test rows lie outside their training rows."""

import pickle
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.linear_model import Ridge
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV, cross_validate

from sklaplace.model_selection import ClusterSplit, TailSplit

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 4))
Y = 3 * X[:, 2] - 2 * X[:, 0] + 0.1 * RNG.normal(size=100)
BOTH = pytest.mark.parametrize("splitter", [TailSplit(), ClusterSplit(3)], ids=str)


def held_out(splitter, *data):
    return [test.tolist() for _, test in splitter.split(*data)]


def folds(splitter, *data):
    fold = np.full(len(data[0]), -1)
    for number, (train, test) in enumerate(splitter.split(*data)):
        assert sorted([*train, *test]) == list(range(len(fold)))
        fold[test] = number
    return fold


def tails(values, size=15):
    order = np.argsort(values)
    return [sorted(order[-size:]), sorted(order[:size])]


def test_the_tails_are_those_of_the_most_telling_columns():
    assert held_out(TailSplit(), X, Y) == tails(X[:, 2]) + tails(X[:, 0])
    assert held_out(TailSplit([3], side="low", test_size=0.3), X) == tails(X[:, 3], 30)[1:]


def test_for_labels_they_are_the_columns_that_part_the_classes():
    labels = np.array(["mid", "low", "high"])[(X[:, 3] < -0.5) + 2 * (X[:, 3] > 0.5)]
    assert held_out(TailSplit(), X, labels)[:2] == tails(X[:, 3])


@given(st.lists(st.integers(0, 6), min_size=2, max_size=30).filter(lambda v: len(set(v)) > 1))
def test_a_tail_lies_strictly_beyond_the_training_rows(values):
    column = np.array(values)
    (a, high), (b, low) = TailSplit(0).split(column[:, None])
    assert column[high].min() > column[a].max()
    assert column[low].max() < column[b].min()


def test_tails_of_prices_and_dates_as_text_with_gaps():
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(X[:, 1].argsort().argsort(), "D")
    table = pd.DataFrame({"price": [f"${1e4 + 1e3 * v:,.2f}" for v in X[:, 0]], "shop": "a"})
    table["day"] = days.strftime("%d/%m/%Y")
    table.loc[abs(X[:, 0]) < 0.1, "price"] = None
    assert held_out(TailSplit(["price", "day"]), table) == tails(X[:, 0]) + tails(X[:, 1])
    with pytest.raises(ValueError, match="'shop' has no tails"):
        held_out(TailSplit("shop"), table)


@pytest.mark.parametrize("groups", [None, np.arange(100) // 5])
def test_gaps_train_though_the_columns_mean_lies_in_its_tail(groups):
    column = np.r_[np.arange(1.0, 90), 1e5, [np.nan] * 10]
    _, test = next(TailSplit(0, side="high").split(column[:, None], groups=groups))
    assert test.tolist() == list(range(75, 90))


def blobs(n_blobs):
    blob = RNG.permutation(np.arange(30 * n_blobs) % n_blobs)
    centres = 30 * np.random.default_rng(1).normal(size=(n_blobs, 5))
    return centres[blob] + RNG.normal(size=(len(blob), 5)), blob


def test_a_fold_is_a_cluster_whatever_the_units_identifiers_or_a_wild_cell():
    rows, blob = blobs(4)
    table = pd.DataFrame(rows * [1, 1e6, 1e-6, 1, 1]).add_prefix("x").assign(id=range(len(blob)))
    table.iloc[5, 0] = 999_999_999
    assert adjusted_rand_score(np.delete(folds(ClusterSplit(4), table), 5), np.delete(blob, 5)) == 1


def test_each_class_gives_one_cluster_to_each_fold():
    rows, blob = blobs(6)
    labels = np.array(["a", "b"])[blob % 2]
    fold = folds(ClusterSplit(3), rows, labels)
    assert adjusted_rand_score(2 * fold + blob % 2, blob) == 1
    assert_array_equal(
        folds(ClusterSplit(3, stratify=False), rows, labels), folds(ClusterSplit(3), rows)
    )


def test_a_class_of_one_row_is_no_obstacle():
    assert set(folds(ClusterSplit(), X, ["rare"] + ["common"] * 99)) == set(range(5))


@BOTH
def test_groups_are_held_out_whole(splitter):
    groups = np.arange(100) % 20
    for train, test in splitter.split(X, Y, groups):
        assert not set(groups[train]) & set(groups[test])


@BOTH
@pytest.mark.parametrize(
    "form",
    [
        pd.DataFrame,
        pl.DataFrame,
        sparse.csr_array,
        np.ndarray.tolist,
        lambda X: X.reshape(-1, 2, 2),
    ],
)
def test_any_form_of_table_gives_the_same_splits(splitter, form):
    assert held_out(pickle.loads(pickle.dumps(splitter)), form(X), Y) == held_out(splitter, X, Y)


@BOTH
def test_they_serve_any_search(splitter):
    search = GridSearchCV(Ridge(), {"alpha": [0.01, 100]}, cv=splitter).fit(X, Y)
    assert (search.n_splits_, search.best_params_) == (splitter.get_n_splits(), {"alpha": 0.01})
    with config_context(enable_metadata_routing=True):
        groups = np.arange(100) % 20
        found = cross_validate(
            Ridge(), X, Y, cv=splitter, params={"groups": groups}, return_indices=True
        )
    assert [test.tolist() for test in found["indices"]["test"]] == held_out(splitter, X, Y, groups)


@pytest.mark.parametrize(
    ("splitter", "data", "message"),
    [
        (TailSplit(), (X,), "Pass y, or name the columns"),
        (TailSplit("age"), (X,), "holds 'age'"),
        (TailSplit(0, side="top"), (X,), "side must be"),
        (TailSplit(0, test_size=15), (X,), "test_size must be"),
        (TailSplit(), (X > 0, Y), "no column of numbers or dates with tails"),
        (ClusterSplit(1), (X,), "n_splits must be"),
        (ClusterSplit(), (X[[0, 1, 1, 0, 2, 2]],), "needs 5 different rows"),
        (ClusterSplit(stratify=True), (X,), "needs y"),
        (ClusterSplit(stratify="yes"), (X, Y), "stratify must be"),
    ],
)
def test_bad_input_is_refused(splitter, data, message):
    with pytest.raises(ValueError, match=message):
        held_out(splitter, *data)


@pytest.mark.parametrize("splitter", [TailSplit(), ClusterSplit(3)])
@pytest.mark.parametrize(
    "convert",
    [
        lambda cents: [Decimal(cent) / 100 for cent in cents],
        lambda cents: pd.Series([Fraction(cent, 100) for cent in cents]),
        lambda cents: pl.Series([Decimal(cent) / 100 for cent in cents]),
        lambda cents: np.array(cents, "m8[s]"),
        lambda cents: pd.Series(pd.to_timedelta(cents, "s"), dtype=object),
    ],
)
def test_decimals_and_durations_are_quantities(splitter, convert):
    rows = np.random.default_rng(0).normal(size=(90, 4))
    cents = (5000 + 900 * rows[:, 3] + 500 * rows[:, 2]).astype(int)
    expected = [test.tolist() for _, test in splitter.split(rows, cents / 100)]
    assert [test.tolist() for _, test in splitter.split(rows, convert(cents.tolist()))] == expected
