"""What comes from one Dask frame stays paired, in whatever order its rows come out."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import sklaplace as sl
from sklaplace import scorers
from sklaplace._data import rows
from sklaplace._data.fit_data import FitData
from sklaplace._data.pairing import paired
from tests.support import frozen_net, make_data, make_net, quick_builtin

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

X, y = make_data("one_target", 200)
COLUMNS = list("abcd")
TABLE = pd.DataFrame(X, columns=COLUMNS).assign(
    key=np.random.default_rng(0).permutation(200),
    y=y,
    weight=1 + abs(X[:, 0]),
    tie=lambda t: t.key % 9,
)
NET = frozen_net("one_target", X, y)
MODEL = sl.LaplaceRegressor(NET, prior_precision="marglik", distribution="normal")


def parts(table=TABLE, count=4):
    return dd.from_pandas(table, npartitions=count)


REORDERED = {
    "merge": lambda: parts(TABLE[["key", "tie", *COLUMNS]]).merge(
        parts(TABLE[["key", "y", "weight"]], 3), on="key"
    ),
    "shuffle": lambda: parts().shuffle("key"),
    "sort": lambda: parts().sort_values("tie"),
    "index": lambda: parts().set_index("tie"),
    "sample": lambda: parts().map_partitions(lambda t: t.sample(frac=1).reset_index(drop=True)),
}


@pytest.mark.parametrize("how", REORDERED)
def test_a_frozen_net_is_fitted_and_scored_on_paired_rows(how, monkeypatch):
    expected = clone(MODEL).fit(TABLE[COLUMNS], y, TABLE.weight)
    monkeypatch.setattr(rows, "MOST_GATHERED", 100)
    frame = REORDERED[how]()
    arguments = frame[COLUMNS], frame.y, frame.weight
    found = clone(MODEL).fit(*arguments)
    assert_allclose(found.log_marginal_likelihood_, expected.log_marginal_likelihood_)
    assert_allclose(found.score(*arguments), expected.score(TABLE[COLUMNS], y, TABLE.weight))
    nll = scorers.neg_nll(expected, TABLE[COLUMNS], y, TABLE.weight)
    assert_allclose(scorers.neg_nll(found, *arguments), nll)


@pytest.mark.parametrize("how", REORDERED)
def test_groups_and_validation_rows_are_paired_too(how):
    frame = REORDERED[how]()
    train, valid = frame[frame.key < 150], frame[frame.key >= 150]
    data = FitData.checked(
        MODEL,
        train[["key", "a"]],
        train.y,
        train.weight,
        groups=train.key,
        X_val=valid[["key"]],
        y_val=valid.y,
        groups_val=valid.key,
    ).loaded()
    for table, targets, groups in (
        (data.X, data.y, data.groups),
        (data.X_val, data.y_val, data.groups_val),
    ):
        assert_array_equal(groups, table.key)
        assert_array_equal(targets, TABLE.set_index("key").loc[groups, ["y"]])
    assert_array_equal(data.weights, 1 + abs(data.X.a))


def test_a_net_and_a_detector_train_on_paired_rows():
    frame, net = REORDERED["merge"](), make_net("one_target", max_epochs=30)
    trained = sl.MAPRegressor(net).fit(frame[COLUMNS], frame.y)
    detector = sl.NoveltyDetector(net, false_alarm_rate=0.1).fit(frame[COLUMNS], frame.y)
    assert trained.score(TABLE[COLUMNS], y) > 0.6
    assert detector.estimator_.score(TABLE[COLUMNS], y) > 0.6


def test_shuffled_arrays_are_paired():
    both = da.from_array(np.c_[X, y], (50, 5)).map_blocks(
        lambda block: np.random.default_rng().permutation(block), dtype=float
    )
    found, expected = clone(MODEL).fit(both[:, :4], both[:, 4]), clone(MODEL).fit(X, y)
    assert_allclose(found.log_marginal_likelihood_, expected.log_marginal_likelihood_)


@pytest.mark.parametrize(
    "taken",
    [
        lambda frame: (frame[COLUMNS].to_dask_array(lengths=True), frame.y.values),
        lambda frame: (frame[COLUMNS], frame.y.compute()),
        lambda frame: (frame[COLUMNS].compute(), frame.y),
    ],
)
def test_parts_of_two_runs_are_refused_with_a_remedy_that_works(taken):
    frame = REORDERED["merge"]()
    with pytest.raises(ValueError, match=r"cannot be matched.*frame\.persist\(\)"):
        clone(MODEL).fit(*taken(frame))
    found, expected = clone(MODEL).fit(*taken(frame.persist())), clone(MODEL).fit(X, y)
    assert_allclose(found.log_marginal_likelihood_, expected.log_marginal_likelihood_)


def test_a_unique_index_fixes_the_order():
    frame, targets = parts().set_index("key"), TABLE.sort_values("key").y.to_numpy()
    found, expected = clone(MODEL).fit(frame[COLUMNS], targets), clone(MODEL).fit(X, y)
    assert_allclose(found.log_marginal_likelihood_, expected.log_marginal_likelihood_)
    with pytest.raises(ValueError, match="cannot be matched"):
        clone(MODEL).fit(parts().set_index("tie")[COLUMNS], targets)


def test_rows_in_a_steady_order_are_not_held_in_memory():
    frame, array = parts(), da.from_array(X, 50)[np.arange(200)[::-1]]
    for given in ((frame[COLUMNS], frame.y), (array, array[:, 0]), (array, y)):
        assert all(a is b for a, b in zip(paired(*given), given, strict=True))


def test_a_dict_of_columns_is_paired():
    frame = REORDERED["merge"]()
    rows, targets = paired({"key": frame.key, "a": frame.a}, frame.y)
    expected = TABLE.set_index("key").loc[rows["key"].compute()]
    assert_array_equal([rows["a"].compute(), targets.compute()], [expected.a, expected.y])


def test_a_builtin_net_trains_on_paired_rows():
    frame = REORDERED["merge"]()
    net = quick_builtin(False).fit(frame[COLUMNS], frame.y, frame.weight)
    assert net.score(TABLE[COLUMNS], y) > 0.6
