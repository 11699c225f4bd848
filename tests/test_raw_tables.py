"""The default estimators on tables as users have them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from sklaplace import LaplaceRegressor, RGPRClassifier, RGPRRegressor

#: Each makes a column from standard normal numbers.
KINDS = {
    "floats": lambda z: 1e3 * z,
    "integers": lambda z: np.round(3 * z).astype(int),
    "nullable integers": lambda z: pd.array(np.round(3 * z), dtype="Int64"),
    "booleans": lambda z: z > 0,
    "text": lambda z: [f"word {round(value)}" for value in z],
    "identifiers": lambda z: [f"id {value}" for value in z],
    "categoricals": lambda z: pd.Categorical(np.round(z).astype(int)),
    "dates": lambda z: pd.Timestamp("2020-01-01") + pd.to_timedelta(np.round(99 * z), unit="D"),
    "durations": lambda z: pd.to_timedelta(np.round(99 * z), unit="s"),
    "constant": lambda z: np.full(len(z), 7.0),
    "constant text": lambda z: ["same"] * len(z),
    "missing": lambda z: np.full(len(z), np.nan),
}
N_NEW_ROWS = 10


def mixed_table(columns, width, n_rows, seed):
    """Repeat pairs of a kind and a share of gaps up to a width. Return a noisy signal too."""
    rng = np.random.default_rng(seed)
    z, table = rng.normal(size=(width, n_rows)), {}
    for position in range(width):
        kind, gaps = columns[position % len(columns)]
        column = pd.Series(KINDS[kind](z[position]))
        table[f"{kind} {position}"] = column.mask(rng.random(n_rows) < gaps)
    return pd.DataFrame(table), z[0] + np.exp(z[0]) * rng.normal(size=n_rows) / 3


def test_a_table_with_no_numeric_column_gets_each_categorys_mean_and_noise():
    rng = np.random.default_rng(0)
    prices = {"flat": 100.0, "house": 300.0, "villa": 900.0}
    X = pd.DataFrame({"kind": rng.choice(list(prices), 300), "garden": rng.random(300) < 0.5})
    y = X["kind"].map(prices) * (1 + 0.1 * rng.normal(size=300))
    model = RGPRRegressor().fit(X, y)
    mean, std = model.predict(pd.DataFrame({"kind": list(prices), "garden": True}), return_std=True)
    assert model.noise_model_ == "heteroscedastic"
    assert_allclose(mean, list(prices.values()), rtol=0.05)
    assert_allclose(std, 0.1 * mean, rtol=0.5)


def test_a_table_too_wide_for_the_piecewise_linear_encoding_is_fitted():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 129))
    y = 5 * X[:, 0] + rng.normal(size=100)
    assert RGPRRegressor(LaplaceRegressor(noise="heteroscedastic")).fit(X, y).score(X, y) > 0.8


@pytest.mark.thorough
@pytest.mark.parametrize("estimator", [RGPRClassifier, RGPRRegressor])
@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(
    columns=st.lists(
        st.tuples(st.sampled_from(list(KINDS)), st.sampled_from([0, 0.2, 0.9])), min_size=1
    ),
    width=st.integers(1, 12) | st.integers(120, 140),
    n_rows=st.integers(8, 60),
    seed=st.integers(0, 99),
)
@example(columns=[(kind, gaps) for kind in KINDS for gaps in (0, 0.2)], width=24, n_rows=40, seed=0)
@example(columns=[("floats", 0)], width=130, n_rows=30, seed=0)
@example(columns=[("text", 0.2)], width=1, n_rows=30, seed=0)
@example(columns=[("missing", 0)], width=1, n_rows=30, seed=0)
def test_any_mix_of_columns_gives_valid_predictions(estimator, columns, width, n_rows, seed):
    X, y = mixed_table(columns, width, n_rows + N_NEW_ROWS, seed)
    y = y[:n_rows]
    if estimator is RGPRClassifier:
        y = y.argsort().argsort() * (2 + seed % 2) // n_rows
    model = estimator(memory=None).fit(X[:n_rows], y)
    assert np.isfinite(model.score_samples(X)).all()
    assert np.isfinite(model.predict_uncertainty(X)).all()
    if estimator is RGPRClassifier:
        probabilities = model.predict_proba(X)
        assert probabilities.shape == (len(X), len(set(y)))
        assert (probabilities >= 0).all()
        assert_allclose(probabilities.sum(1), 1)
    else:
        mean, std = model.predict(X, return_std=True)
        low, high = model.predict_interval(X).T
        assert mean.shape == std.shape == (len(X),)
        assert np.isfinite([mean, std, low, high]).all()
        assert ((std > 0) & (low < mean) & (mean < high)).all()
