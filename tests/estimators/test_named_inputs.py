"""Modules that take a dict of inputs, return one, or end in a layer of their own."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import cross_val_predict
from skorch.helper import SliceDict
from torch import nn

from sklaplace import ICLAClassifier, LaplaceClassifier, RGPRClassifier
from tests.reference import DenseLaplace, diagonals, jacobians
from tests.support import MLP, everything, frozen_net, make_data, make_net

X, y = make_data()
CODES = (X[:, 3] > 0) + 2 * (X[:, 2] > 0)
NAMED = {"numbers": X[:, :2], "code": CODES, "known": X[:, 1] > -1}
JOINED = np.c_[X[:, :2], CODES, NAMED["known"]]


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body = nn.Embedding(4, 2, dtype=torch.float64), MLP()

    def forward(self, numbers, code, known):
        return self.body(torch.cat([numbers.where(known[:, None], 0), self.table(code)], 1))


class Joined(Named):
    def forward(self, x):
        return super().forward(x[:, :2], x[:, 2].long(), x[:, 3].bool())


@pytest.mark.parametrize("weights", [None, np.arange(60) % 3])
@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_a_dict_gives_what_one_array_does(subset, weights):
    def fit(module, rows):
        base = LaplaceClassifier(make_net(module=module), subset_of_weights=subset)
        return RGPRClassifier(base).fit(rows, y, weights)

    reordered = {name: torch.tensor(NAMED[name]) for name in sorted(NAMED, reverse=True)}
    expected = everything(fit(Joined, JOINED), JOINED)
    assert_allclose(everything(fit(Named, NAMED), reordered), expected, rtol=1e-4, atol=1e-8)


def test_cross_validation_and_validation_rows():
    rows, model = SliceDict(**NAMED), LaplaceClassifier(make_net(module=Named))
    joined = LaplaceClassifier(make_net(module=Joined))
    ours = cross_val_predict(model, rows, y, cv=2, method="predict_proba")
    assert_allclose(ours, cross_val_predict(joined, JOINED, y, cv=2, method="predict_proba"), 1e-5)
    model.fit(rows[:40], y[:40], X_val=rows[40:], y_val=y[40:])
    joined.fit(JOINED[:40], y[:40], X_val=JOINED[40:], y_val=y[40:])
    assert_allclose(model.prior_precision_, joined.prior_precision_, rtol=1e-5)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (JOINED, "X is not a dict"),
        (NAMED | {"code": CODES[:5]}, "one length"),
        (NAMED | {"code": CODES + 0.5}, r"X\['code'\] held integers"),
        (NAMED | {"numbers": X}, "same inputs"),
        (NAMED | {"numbers": np.full((60, 2), np.nan)}, r"X\['numbers'\] contains NaN"),
        (NAMED | {"code": CODES.astype(str)}, "array of numbers"),
    ],
)
def test_other_inputs_are_refused(rows, message):
    model = ICLAClassifier(make_net(module=Named)).fit(NAMED, y)
    with pytest.raises(ValueError, match=message):
        model.predict(rows)


class Reporting(MLP):
    def forward(self, x):
        return {"input": x, "logits": super().forward(x)}


def test_logits_are_found_in_a_returned_dict():
    plain, reporting = frozen_net("multiclass", X, y), make_net(module=Reporting).initialize()
    reporting.module_.load_state_dict(plain.module_.state_dict())
    models = [RGPRClassifier(net).fit(X, y) for net in (plain, FrozenEstimator(reporting))]
    assert_allclose(*(everything(model, X) for model in models))


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.directions = nn.Parameter(torch.randn(3, 3, dtype=torch.float64))

    def forward(self, x):
        return 4 * x @ nn.functional.normalize(self.directions).T


def with_cosine_head():
    return nn.Sequential(MLP(), Cosine())


def test_the_last_layer_can_be_named():
    net = frozen_net("multiclass", X, y, with_cosine_head)
    with pytest.raises(ValueError, match="Name it with last_layer_name"):
        ICLAClassifier(net).fit(X, y)
    with pytest.raises(ValueError, match=r"last_layer_name must .* got 'head'.*'1'\]"):
        ICLAClassifier(net, last_layer_name="head").fit(X, y)
    icla = ICLAClassifier(net, last_layer_name="1", prior_precision=2.0).fit(X, y)
    J = jacobians(net.module_, X[:5], ["1.directions"])[1]
    assert_allclose(icla.predict_latent(X[:5]).variance, (J**2).sum(2) / 2)
    for name, weights in (("1", ["1.directions"]), ("0.last", ["0.last.weight", "0.last.bias"])):
        model = LaplaceClassifier(net, last_layer_name=name, prior_precision=2.0).fit(X, y)
        mean, covariance = DenseLaplace(net.module_, X, y, weights, 2.0).latent(X[:5])
        assert_allclose(model.predict_latent(X[:5]), (mean, diagonals(covariance)), rtol=1e-6)
