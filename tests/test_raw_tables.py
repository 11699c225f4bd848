"""The default estimators on tables as users have them."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from sklaplace import LaplaceRegressor, RGPRRegressor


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
