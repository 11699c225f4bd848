"""A frozen net that was trained on scaled targets."""

import numpy as np
import pytest
import torch

from sklaplace import RGPRRegressor, nets

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(300, 2)), RNG.normal(size=300)


def fit(y):
    module = torch.nn.Linear(2, 1, dtype=torch.float64)
    module.load_state_dict({"weight": torch.tensor([[1.0, 0.0]]), "bias": torch.zeros(1)})
    return RGPRRegressor(nets.freeze(module), distribution="normal").fit(X, y)


@pytest.mark.parametrize(("mean", "deviation"), [(13_000, 12_000), (3.5, 1), (0, 0.01)])
def test_other_units_are_named(mean, deviation):
    with pytest.warns(UserWarning, match="follow y, but on another scale"):
        fit(mean + deviation * (X[:, 0] + 0.5 * NOISE))


@pytest.mark.parametrize(
    "y", [X[:, 0] + 5 * NOISE, 1 + X[:, 0] + NOISE, 5 * X[:, 0] + NOISE, 50 * NOISE]
)
def test_noisy_biased_undertrained_and_unlearnt_targets_pass_in_silence(y):
    np.testing.assert_allclose(fit(y).predict(X), X[:, 0])
