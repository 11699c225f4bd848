"""Many categories and free text, by their effect on the target."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sklaplace.preprocessing import TabularEncoder


def encoder():
    return TabularEncoder(target_encoding=True).set_output(transform="pandas")


def shops(n_shops=200, n_rows=600, seed=0):
    rng = np.random.default_rng(seed)
    shop = rng.integers(n_shops, size=n_rows)
    y = rng.normal(size=n_shops)[shop] + rng.normal(size=n_rows)
    return pd.DataFrame({"shop": [f"s{i}" for i in shop]}), y


def correlation(a, b):
    return np.corrcoef(a, b)[0, 1]


def test_effects_are_each_categorys_shrunken_mean():
    X, y = shops()
    effects = encoder().fit(X, y).transform(X)["shop:effect"]
    groups = pd.Series(y - y.mean()).groupby(X["shop"])
    assert correlation(effects, groups.transform("sum") / (groups.transform("size") + 1)) > 0.99


@pytest.mark.parametrize("copies", [1, 2])
def test_training_rows_look_no_easier_than_new_ones(copies):
    X, y = shops(1000, 4000)
    rows, fitted = np.tile(np.arange(2000), copies), encoder()
    own = correlation(fitted.fit_transform(X.iloc[rows], y[rows])["shop:effect"], y[rows])
    new = correlation(fitted.transform(X[2000:])["shop:effect"], y[2000:])
    assert 0.3 < own < new + 0.03
    assert correlation(fitted.transform(X[:2000])["shop:effect"], y[:2000]) > new + 0.2


def test_identifiers_and_text_without_an_effect_are_left_out():
    rng = np.random.default_rng(0)
    notes = [" ".join(f"w{word}" for word in row) for row in rng.integers(99, size=(300, 6))]
    X = pd.DataFrame({"x": rng.normal(size=300), "id": [f"r{i}" for i in range(300)], "n": notes})
    fitted = encoder().fit(X, X["x"] + rng.normal(size=300))
    encoded = fitted.transform(X.assign(id="new", n="never seen before at all"))
    assert encoded.columns.tolist() == ["x", "n_unseen_values", "n_unexpected_gaps"]
    assert not encoded.iloc[:, 1:].any(axis=None)


def test_words_count_in_any_case_and_among_new_ones():
    rng = np.random.default_rng(0)
    y = rng.random(300) < 0.5
    filler = [" ".join(f"w{word}" for word in row) for row in rng.integers(99, size=(300, 5))]
    X = pd.DataFrame({"m": np.char.add(np.where(y, "refund ", "thanks "), filler)})
    new = pd.DataFrame({"m": ["I want a REFUND!", "Thanks, all good", None]})
    bad, good, blank = encoder().fit(X, y).transform(new)["m:effect"]
    assert bad > blank + 0.5
    assert good < blank - 0.5


def test_the_order_of_rows_and_rows_of_no_weight_do_not_matter():
    X, y = shops()
    expected, order = encoder().fit_transform(X, y), np.random.default_rng(0).permutation(len(y))
    assert_allclose(encoder().fit_transform(X.iloc[order], y[order]).sort_index(), expected, 1e-5)
    twice, weights = pd.concat([X, X]), np.repeat([1, 0], len(y))
    weighted = encoder().fit(twice, np.r_[y, -y], sample_weight=weights)
    assert_allclose(weighted.transform(X), encoder().fit(X, y).transform(X))


def test_a_new_value_counts_by_how_rare_new_values_are():
    known = [f"c{i}" for i in range(5)] * 200
    counts = [
        encoder().fit(pd.DataFrame({"c": known + [f"u{i}" for i in range(singles)]}))
        for singles in (0, 25, 100)
    ]
    counts = [each.transform(pd.DataFrame({"c": ["new"]})).iloc[0, -2] for each in counts]
    assert_array_equal(np.round(counts, 2), [1, 0.76, 0])


def test_a_curve_in_another_column_hides_no_effect():
    X, y = shops(60, 900)
    X["x"] = np.random.default_rng(1).uniform(-2, 2, 900)
    assert "shop:effect" in encoder().fit_transform(X, y + 9 * X["x"] ** 2)


def test_recurring_categories_keep_their_outputs_for_effects_that_are_not_additive():
    X, _ = shops(36, 432)
    names = encoder().fit(X, np.random.default_rng(1).normal(size=432)).get_feature_names_out()
    assert sum("=" in name for name in names) == 32


@pytest.mark.parametrize(
    ("effect", "reading"),
    [
        (lambda i, x: 0, "identifiers, left out"),
        (lambda i, x: i / 200, "numbers"),
        (lambda i, x: 2 * np.sin(i), "numbers"),
        (lambda i, x: x * (i / 100 - 1.5), "numbers"),
    ],
)
def test_a_counter_is_kept_only_if_the_target_follows_it(effect, reading):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"i": rng.permutation(300), "x": rng.normal(size=300)})
    y = X["x"] + effect(X["i"], X["x"]) + rng.normal(size=300)
    assert encoder().fit(X, y).readings_ == {"i": reading, "x": "numbers"}


def test_whole_measurements_are_no_identifiers_unless_they_are_named_so():
    numbers = np.random.default_rng(0).integers(10**9, size=100)
    readings = encoder().fit(pd.DataFrame({"paid": numbers, "user_id": numbers})).readings_
    assert readings == {"paid": "numbers", "user_id": "identifiers, left out"}


@pytest.mark.parametrize("name", ["Unnamed: 0", "No", "Sr. No.", "row", "#", ""])
def test_the_index_of_a_sorted_table_is_named_and_left_out(name):
    X = pd.DataFrame({name: range(100), "x": np.random.default_rng(0).normal(size=100)})
    with pytest.warns(UserWarning, match="is named as an identifier, and is left out. Yet it"):
        assert encoder().fit(X, X.index < 50).readings_[name] == "identifiers, left out"
    kept = encoder().set_params(read_as={name: "number"}).fit(X, X.index < 50)
    assert kept.readings_[name] == "numbers"


@pytest.mark.parametrize(("name", "first"), [("year", 1960), ("week", 1), ("NO", 7)])
@pytest.mark.parametrize("seed", range(3))
def test_a_counter_with_a_late_jump_is_used(name, first, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({name: first + np.arange(60), "x": rng.normal(size=60)})
    y = X["x"] + rng.normal(size=60) + 6 * (X.index >= 56)
    assert encoder().fit(X, y).readings_[name] == "numbers"
