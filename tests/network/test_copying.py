"""Lazy, normalised and pruned layers fit, clone and pickle, although torch's own copies fail."""

import pickle
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from torch import nn
from torch.nn.utils import parametrizations, prune

import sklaplace as sl
from tests.reference import DenseLaplace, diagonals
from tests.support import everything, make_data, make_net

X, y = make_data(n=65)


def lazy():
    layers = nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(3)
    return nn.Sequential(*layers).double()


def changed_by(change):
    with warnings.catch_warnings(action="ignore"):  # The older weight_norm is deprecated.
        layers = [change(nn.Linear(a, b, dtype=torch.float64)) for a, b in ((4, 5), (5, 3))]
    return nn.Sequential(layers[0], nn.Tanh(), layers[1])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.last = nn.GRU(1, 4, batch_first=True).double(), nn.Linear(4, 3).double()
        for name in ("weight_ih_l0", "weight_hh_l0"):
            parametrizations.spectral_norm(self.rnn, name)

    def forward(self, x):
        return self.last(self.rnn(x[..., None])[0][:, -1])


MODULES = {
    "lazy": lazy,
    "spectral": partial(changed_by, parametrizations.spectral_norm),
    "spectral hook": partial(changed_by, nn.utils.spectral_norm),
    "weight": partial(changed_by, parametrizations.weight_norm),
    "weight hook": partial(changed_by, nn.utils.weight_norm),
    "pruned": partial(changed_by, partial(prune.l1_unstructured, name="weight", amount=0.3)),
    "recurrent": Recurrent,
}


def reloaded(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.filterwarnings("ignore:The net holds a module instance")
@pytest.mark.parametrize("instance", [False, True])
@pytest.mark.parametrize("name", MODULES)
def test_it_fits_clones_and_pickles(name, instance):
    module = MODULES[name]() if instance else MODULES[name]
    net = make_net(module=module, batch_size=32, max_epochs=3)  # The last batch has one row.
    model = clone(sl.RGPRClassifier(sl.LaplaceClassifier(net, subset_of_weights="last_layer")))
    model.fit(X, y)
    assert_allclose(model.predict_latent(X).mean, model.net_.forward(X), atol=1e-12)
    again = reloaded(reloaded(model))
    assert_array_equal(everything(again, X), everything(model, X))
    assert_array_equal(again.net_.predict_proba(X), model.net_.predict_proba(X))


@pytest.mark.filterwarnings("ignore:The net holds a module instance")
@pytest.mark.parametrize("name", ["lazy", "spectral"])
@pytest.mark.parametrize(
    "kind", [sl.DUQClassifier, partial(sl.DeepEnsembleClassifier, n_estimators=2)]
)
def test_methods_that_rebuild_the_module_take_it(kind, name):
    model = kind(make_net(module=MODULES[name](), max_epochs=20)).fit(X, y)
    assert reloaded(model).score(X, y) == model.score(X, y) > np.bincount(y).max() / len(y)


def test_the_posterior_is_over_the_weights_behind_the_norm():
    module = MODULES["spectral"]().eval()
    frozen = reloaded(sl.nets.freeze(module))
    model = sl.LaplaceClassifier(frozen, prior_precision=1.0).fit(X, y)
    dense = DenseLaplace(module, X, y, [name for name, _ in module.named_parameters()], 1.0)
    assert_allclose(model.predict_latent(X[:5]).variance, diagonals(dense.latent(X[:5])[1]))
    assert b"sklaplace" not in pickle.dumps(model._model.trained.network.module)
