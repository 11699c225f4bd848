"""A posterior over named submodules, against the dense reference."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from torch import nn

from sklaplace import LaplaceClassifier, LaplaceRegressor, RGPRClassifier
from sklaplace.nets import TabularNetClassifier, freeze
from tests.reference import DenseLaplace, diagonals
from tests.support import make_data, make_net, quick_builtin

X, y = make_data(n=25)
NEW = 2 * make_data(n=5, seed=1)[0]


class Nested(nn.Module):
    def __init__(self, n_outputs=3):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 5))
        self.body2, self.head, self.spare = (
            nn.Linear(5, 5),
            nn.Linear(5, n_outputs),
            nn.Linear(2, 2),
        )
        self.body[0].requires_grad_(False)
        self.double()

    def forward(self, x):
        return self.head(self.body2(self.body(x).tanh()).tanh())


def nested(n_outputs=3):
    torch.manual_seed(0)
    return Nested(n_outputs)


def weights_in(module, names):
    return [k for k, _ in module.named_parameters() if any(k.startswith(f"{n}.") for n in names)]


def assert_matches(model, dense, rows=NEW):
    assert_allclose(model.predict_latent(NEW).variance, diagonals(dense.latent(rows)[1]), 1e-7)
    assert_allclose(model.log_marginal_likelihood_, dense.evidence, 1e-7)


@pytest.mark.parametrize(
    ("names", "structure"),
    [
        (["body"], "full"),
        (["body.0"], "full"),
        (["body.1"], "diag"),
        (("head", "body"), "diag"),
        (["body.0", "head"], "kron"),
        (["body2", "body.3"], "auto"),
    ],
)
def test_the_posterior_is_over_those_weights_alone(names, structure):
    module, options = nested(), {"hessian_structure": structure, "prior_precision": 0.7}
    model = LaplaceClassifier(freeze(module), subset_of_weights=names, **options).fit(X, y)
    dense = DenseLaplace(module, X, y, weights_in(module, names), 0.7, model.hessian_structure_)
    assert_matches(model, dense)
    assert_matches(pickle.loads(pickle.dumps(model)), dense)
    assert model.subset_of_weights_ == list(names)


def test_a_weight_that_two_submodules_share_counts_once():
    module, names = nested(), ["body.3", "body2"]
    module.body2.weight = module.body[3].weight
    model = LaplaceClassifier(freeze(module), subset_of_weights=names, prior_precision=1.0)
    assert_matches(model.fit(X, y), DenseLaplace(module, X, y, weights_in(module, names), 1.0))


def test_a_regressor_takes_its_rows_in_parts():
    module, targets = nested(2), make_data("targets", 25)[1]
    options = {"prior_precision": 2.0, "noise": 0.5, "subset_of_weights": ["body"]}
    model = LaplaceRegressor(freeze(module), **options)
    model.partial_fit(X[:10], targets[:10]).partial_fit(X[10:], targets[10:])
    names = weights_in(module, ["body"])
    assert_matches(model, DenseLaplace(module, X, targets, names, 2.0, noise=0.5))
    with pytest.raises(ValueError, match="subset_of_weights has changed"):
        model.set_params(subset_of_weights=["head"]).partial_fit(X, targets)


def test_subsets_share_a_training_but_not_a_curvature(trainings, one_search):
    model = LaplaceClassifier(make_net(module=Nested, max_epochs=2), prior_precision=1.0)
    for names in (["body"], ["body2"], ["body"]):
        module = model.set_params(subset_of_weights=names).fit(X, y).net_.module_
        assert_matches(model, DenseLaplace(module, X, y, weights_in(module, names), 1.0))
    assert len(trainings) == 1


def test_a_builtin_net_has_names_too_and_rgpr_tunes_over_them():
    net = quick_builtin(True).set_params(max_epochs=3).fit(X, y)
    model = LaplaceClassifier(FrozenEstimator(net), subset_of_weights=["second"])
    model.set_params(prior_precision=1.0).fit(X, y)
    rows, new = map(net.encoder_.transform, (X, NEW))
    dense = DenseLaplace(net.module_, rows, y, weights_in(net.module_, ["second"]), 1.0)
    assert_matches(model, dense, new)

    table = pd.DataFrame(X, columns=list("abcd")).assign(hue=np.array(["red", "blue", None])[y])
    base = LaplaceClassifier(subset_of_weights=["first", "second.0"])
    assert_array_equal(RGPRClassifier(base).fit(table, y).predict(table), y)
    weighted = [k for k, part in net.module_.named_children() if list(part.parameters())]
    assert weighted == list(net._weighted_layers)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "one or more"),
        ("head", "or a list"),
        ([0], "or a list"),
        (["head", "head"], "'head' twice"),
        (["body.0", "body"], "'body.0' and also 'body', which holds it"),
        (["head", "tail"], r"got \['tail'\].*'body.3'"),
        (["body.2"], "submodules that have weights"),
        (["head.weight"], "submodules that have weights"),
        (["head", "spare"], "'spare', but the module's main output does not depend"),
    ],
)
def test_bad_names_are_refused_before_training(names, message, trainings):
    with pytest.raises(ValueError, match=message):
        LaplaceClassifier(make_net(module=Nested), subset_of_weights=names).fit(X, y)
    assert not trainings


def test_a_builtin_net_refuses_them_before_training_too(monkeypatch):
    monkeypatch.delattr(TabularNetClassifier, "fit")
    with pytest.raises(ValueError, match=r"\['fc'\].*\['first', 'second', 'last'\]"):
        LaplaceClassifier(subset_of_weights=["fc"]).fit(X, y)
