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
    assert bad > blank + 0.5 and good < blank - 0.5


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
