"""A pass that runs out of memory goes on with smaller batches, and counts each row once."""

import pytest
import torch
from numpy.testing import assert_allclose

import sklaplace as sl
from sklaplace import nets
from sklaplace._methods.laplace.structures.full import Full
from tests.reference import DenseLaplace, diagonals
from tests.support import ALL, MLP, everything, make_data

X, y = make_data(n=70)


class Cramped(MLP):
    most = 9

    def forward(self, x):
        if len(x) > self.most:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda net: sl.RGPRClassifier(sl.LaplaceClassifier(net, hessian_structure="kron")),
        lambda net: sl.RGPRClassifier(sl.ICLAClassifier(net)),
    ],
)
def test_halving_changes_no_result(make):
    cramped, roomy = Cramped(), MLP()
    roomy.load_state_dict(cramped.state_dict())
    found, expected = (everything(make(nets.freeze(m)).fit(X, y), X) for m in (cramped, roomy))
    assert_allclose(found, expected, rtol=1e-5)


def test_a_sum_that_fails_half_way_counts_no_row_twice(monkeypatch):
    add, module = Full.add, MLP()

    def add_and_fail(self, blocks, weights):
        add(self, blocks, weights)
        if len(weights) > 20:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(Full, "add", add_and_fail)
    model = sl.LaplaceClassifier(nets.freeze(module), prior_precision=1.0).fit(X, y)
    expected = diagonals(DenseLaplace(module, X, y, ALL, 1.0).latent(X[:5])[1])
    assert_allclose(model.predict_latent(X[:5]).variance, expected)


def test_the_error_stands_if_one_row_does_not_fit(monkeypatch):
    model = sl.LaplaceClassifier(nets.freeze(Cramped()), prior_precision=1.0).fit(X, y)
    monkeypatch.setattr(Cramped, "most", 0)
    with pytest.raises(torch.OutOfMemoryError):
        model.predict_proba(X)
