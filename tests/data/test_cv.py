"""From ``cv`` and ``groups`` to the rows that are held out."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import stats
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneGroupOut,
    ShuffleSplit,
    TimeSeriesSplit,
)

from sklaplace._data.cv import check_groups, find_holdout
from sklaplace._data.holdout import Holdout

N = 120
GROUPS = np.arange(N) % 30


def find(cv=None, groups=None, weights=None, n=N):
    weights = np.ones(n) if weights is None else weights
    return find_holdout(cv, np.zeros((n, 1)), np.zeros(n), check_groups(groups, n), weights, 0)


@given(st.lists(st.integers(0, 25), min_size=2, max_size=80).filter(lambda g: len(set(g)) > 1))
def test_every_row_is_tested_once_and_never_beside_its_group(labels):
    groups = np.array(labels)
    holdout = find(groups=groups, n=len(groups))
    splits = holdout.splits()
    assert sorted(np.concatenate([test for _, test in splits])) == list(range(len(groups)))
    assert all(not set(groups[train]) & set(groups[test]) for train, test in splits)
    assert np.ptp([len(test) for _, test in splits]) <= np.bincount(groups).max()
    assert all(not np.ptp(holdout.blocks(5)[groups == label]) for label in set(labels))


@pytest.mark.parametrize(
    "form",
    [
        lambda g: [f"patient {29 - label}" for label in g],
        lambda g: pd.Series(g.astype(str), index=np.arange(N)[::-1], dtype="category"),
        lambda g: pd.DataFrame({"id": g + 0.5}),
        lambda g: pl.Series(g),
        lambda g: np.datetime64("2020-01-01") + g,
        lambda g: pd.Series([label if label % 2 else f"x{label}" for label in g]),
    ],
)
def test_the_groups_names_do_not_matter(form):
    assert_array_equal(find(groups=form(GROUPS)).tester, find(groups=GROUPS).tester)


def test_a_splitters_splits_are_kept_without_the_rows_of_no_weight():
    weights = (np.arange(N) % 7 > 0) * 1.0
    wanted = GroupKFold(4).split(GROUPS, groups=GROUPS)
    for found, given_split in zip(
        find(GroupKFold(4), GROUPS, weights).splits(), wanted, strict=True
    ):
        for own, rows in zip(found, given_split, strict=True):
            assert_array_equal(own, rows[weights[rows] > 0])


def test_the_first_splits_in_time_are_dropped():
    splits = find(TimeSeriesSplit(5, gap=2)).splits()
    assert [(a[-1], b[0], b[-1]) for a, b in splits] == [(57, 60, 79), (77, 80, 99), (97, 100, 119)]


def test_many_splits_are_merged_or_thinned():
    splits = find(LeaveOneGroupOut(), GROUPS).splits()
    assert [set(GROUPS[test]) for _, test in splits] == [{g, g + 10, g + 20} for g in range(10)]
    assert all(len(train) + len(test) == N for train, test in splits)
    assert all(a.max() < b.min() for a, b in find(TimeSeriesSplit(59)).splits())
    assert {len(train) for train, _ in find(ShuffleSplit(50, random_state=0)).splits()} == {108}


def test_a_gain_is_confirmed_as_by_a_t_test_on_the_groups():
    holdout, rng, verdicts = find(groups=GROUPS), np.random.default_rng(0), set()
    for shift in np.linspace(0, 0.7, 30):
        gains = shift + rng.normal(size=30)[GROUPS] + 0.1 * rng.normal(size=N)
        p = stats.ttest_1samp(np.bincount(GROUPS, gains), 0, alternative="greater").pvalue
        assert holdout.confirms(gains) == (p < 0.05)
        verdicts.add(p < 0.05)
    assert len(verdicts) == 2


def test_rows_of_unknown_groups_are_cut_into_runs():
    assert Holdout.unsplit(30).take(np.arange(3)).blocks(3).tolist() == [0, 1, 2]
    order = np.random.default_rng(0).permutation(30)
    blocks = Holdout.unsplit(30).take(order).blocks(5)[order.argsort()]
    assert not np.ptp(blocks.reshape(10, 3), axis=1).any()
    assert np.bincount(blocks).tolist() == [6] * 5


def test_one_group_cannot_be_held_out():
    with pytest.warns(UserWarning, match="only one group"):
        assert find(groups=np.ones(N)) is None


@pytest.mark.parametrize(
    ("cv", "groups", "message"),
    [
        (1, None, "cv must be"),
        (0.2, None, "cv must be"),
        ("time", None, "cv must be"),
        (KFold, None, "cv must be"),
        (GroupKFold(), None, "metadata routing or pass step__groups"),
        (GroupKFold(40), GROUPS, "cv cannot split the rows"),
        ([([0, 1], [500])], None, "do not fit these 120 rows"),
        ([([0, 1], [1, 2])], None, "must be disjoint"),
        ([], None, "no split"),
        (None, "patient", "Pass a column itself"),
        (None, GROUPS[1:], "each of the 120 rows"),
        (None, ["a", np.nan] + ["b"] * 118, "groups has a missing .* row 1,"),
    ],
)
def test_bad_input_is_refused(cv, groups, message):
    with pytest.raises(ValueError, match=message):
        find(cv, groups)


def test_rows_that_err_alike_count_as_their_groups():
    rng, groups = np.random.default_rng(0), np.arange(2000) % 40
    holdout = find(groups=groups, n=2000)
    assert holdout.effective_count(rng.normal(size=40)[groups]) == 40
    assert holdout.effective_count(rng.standard_cauchy(size=2000)) > 1200
