"""Users' own networks, in the shapes that they come in."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNet, NeuralNetClassifier
from skorch.dataset import Dataset
from torch import nn

from sklaplace import (
    ICLAClassifier,
    LaplaceClassifier,
    LaplaceRegressor,
    RGPRClassifier,
    SWAGClassifier,
)
from tests.reference import DenseLaplace, diagonals, spline_variance
from tests.support import ALL, MLP, QUICK, frozen_net, make_data, make_net

X, y = make_data(n=24)


def module_from(forward, **parts):
    """Return a function that builds a float64 module from its forward and its parts' makers."""

    class Custom(nn.Module):
        def __init__(self):
            super().__init__()
            for name, make in parts.items():
                setattr(self, name, make())
            self.double()

    Custom.forward = forward
    return Custom


def linear(*shape, **options):
    return lambda: nn.Linear(*shape, **options)


def tied():
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 3)).double()
    module[2].weight = module[0].weight
    return module


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(2 * x)


def sequence(*makers):
    return lambda: nn.Sequential(*(make() for make in makers)).double()


# Each is a module, and the names of its last layers.
MODULES = {
    "norms and dropout": (
        sequence(
            linear(4, 5),
            lambda: nn.BatchNorm1d(5),
            lambda: nn.ReLU(inplace=True),
            nn.Dropout,
            lambda: nn.LayerNorm(5),
            linear(5, 3, bias=False),
        ),
        ["5"],
    ),
    "in place": (sequence(linear(4, 5), lambda: nn.ReLU(inplace=True), linear(5, 3)), ["2"]),
    "head declared first, tuple output": (
        module_from(
            lambda m, x: (m.head(h := F.relu(m.body(x))), m.extra(h)),
            head=linear(5, 3),
            body=linear(4, 5),
            extra=linear(5, 2),
        ),
        ["head"],
    ),
    "shared layer": (
        module_from(
            lambda m, x: m.head(m.a(m.a(x).tanh()).tanh()), a=linear(4, 4), head=linear(4, 3)
        ),
        ["head"],
    ),
    "tied weights": (tied, ["3"]),
    "overridden layer": (sequence(lambda: Doubled(4, 5), nn.Tanh, lambda: Doubled(5, 3)), ["2"]),
    "weight norm": (
        sequence(
            linear(4, 5), nn.Tanh, lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 3))
        ),
        ["2"],
    ),
    "two heads and a temperature": (
        module_from(
            lambda m, x: torch.cat([m.a(h := m.body(x).tanh()), m.b(h)], 1) / m.t,
            body=linear(4, 5),
            a=linear(5, 1),
            b=linear(5, 2),
            t=lambda: nn.Parameter(torch.tensor(2.0)),
        ),
        ["a", "b"],
    ),
    "an activation after the last layer": (
        sequence(linear(4, 5), nn.Tanh, linear(5, 3), lambda: nn.ELU(inplace=True)),
        ["2"],
    ),
    "convolutions": (
        sequence(
            lambda: nn.Unflatten(1, (1, 2, 2)),
            lambda: nn.Conv2d(1, 2, 3, padding="same"),
            nn.Tanh,
            lambda: nn.Conv2d(2, 2, 1, groups=2),
            lambda: nn.Conv2d(2, 2, 2, padding=1, padding_mode="reflect"),
            lambda: nn.Flatten(2),
            lambda: nn.Conv1d(2, 3, 3, stride=2, dilation=2),
            nn.Flatten,
            linear(9, 3),
        ),
        ["8"],
    ),
    "a recurrent layer, time first": (
        module_from(
            lambda m, x: m.head(m.rnn(m.embed(x.T[..., None]))[0][-1]),
            embed=linear(1, 2),
            rnn=lambda: nn.GRU(2, 3),
            head=linear(3, 3),
        ),
        ["head"],
    ),
    "attention": (
        module_from(
            lambda m, x: m.head(m.block(x.reshape(-1, 2, 2).repeat(1, 1, 2)).mean(1)),
            block=lambda: nn.TransformerEncoderLayer(4, 2, 4, batch_first=True),
            head=linear(4, 3),
        ),
        ["head"],
    ),
}


def frozen_as_built(module):
    torch.manual_seed(0)
    return FrozenEstimator(make_net(module=module).initialize())


@pytest.mark.parametrize("structure", ["full", "diag", "kron"])
@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("name", MODULES)
def test_any_architecture_matches_the_reference(name, subset, structure):
    module, last = MODULES[name]
    net = frozen_as_built(module)
    names = [
        n for n, _ in net.module_.named_parameters() if subset == "all" or n.split(".")[0] in last
    ]
    # With so tight a prior the curvature drops out, which checks kron's Jacobians and bases.
    prior = 1e9 if structure == "kron" else 0.5
    model = LaplaceClassifier(
        net, subset_of_weights=subset, hessian_structure=structure, prior_precision=prior
    ).fit(X, y)
    dense = DenseLaplace(net.module_, X, y, names, prior, structure.replace("kron", "diag"))
    mean, covariance = dense.latent(2 * X[:5])
    assert_allclose(model.predict_latent(2 * X[:5]), (mean, diagonals(covariance)), rtol=1e-5)


@pytest.mark.parametrize("name", MODULES)
def test_any_architecture_works_at_the_defaults(name):
    net = frozen_as_built(MODULES[name][0])
    model = RGPRClassifier(net).fit(X, y)
    again = RGPRClassifier(net, layers=model.layers_).fit(X, y)
    assert model.layers_
    assert_array_equal(model.predict_proba(X), again.predict_proba(X))
    assert_allclose(model.predict_proba(1e20 * X), 1 / 3, atol=1e-4)


def test_a_convolutions_kronecker_factors():
    module = sequence(
        lambda: nn.Unflatten(1, (1, 4)),
        lambda: nn.Conv1d(1, 2, 2),
        nn.Tanh,
        nn.Flatten,
        lambda: nn.Linear(6, 1).requires_grad_(False),
    )
    net = FrozenEstimator(make_net("one_target", module).initialize())
    model = LaplaceRegressor(net, hessian_structure="kron", prior_precision=0.5, noise=1.0)
    with torch.no_grad():
        slopes = 1 - net.module_[:3](torch.tensor(X)).square()
        g = (slopes * net.module_[4].weight.reshape(2, 3)).numpy().transpose(0, 2, 1)
    a = np.stack([X[:, :3], X[:, 1:], np.ones((len(X), 3))], axis=2)
    H = np.kron(np.einsum("nto,ntp->op", g, g) / len(X), np.einsum("nti,ntj->ij", a, a) / 3)
    J = np.einsum("nto,nti->noi", g, a).reshape(len(X), -1)
    expected = np.diag(J @ np.linalg.solve(H + 0.5 * np.eye(6), J.T))
    assert_allclose(model.fit(X, y).predict_latent(X).variance[:, 0], expected)


def ending(function, n_outputs=3):
    class Ending(MLP):
        def __init__(self):
            super().__init__(n_outputs)

        def forward(self, x):
            return function(super().forward(x))

    return Ending


@pytest.mark.parametrize(
    ("function", "criterion"),
    [
        (lambda z: z, nn.CrossEntropyLoss),
        (nn.Softmax(dim=1), nn.NLLLoss),
        (nn.LogSoftmax(dim=1), nn.CrossEntropyLoss),
        (lambda z: F.softmax(z, dim=-1), nn.NLLLoss),
        (lambda z: z.log_softmax(1).exp(), nn.NLLLoss),
        (lambda z: z.exp() / z.exp().sum(1, keepdim=True), nn.NLLLoss),
    ],
)
def test_logits_are_recovered_from_behind_a_softmax(function, criterion):
    model = LaplaceClassifier(make_net(module=ending(function), criterion=criterion))
    latent = model.set_params(prior_precision=1.0).fit(X, y).predict_latent(X)
    bare = MLP()
    bare.load_state_dict(model.net_.module_.state_dict())
    mean, covariance = DenseLaplace(bare, X, y, ALL, 1.0).latent(X)
    assert_allclose(latent, (mean, diagonals(covariance)))
    model.set_params(prior_precision=1e12).fit(X, y)
    assert_allclose(model.predict_proba(X), model.net_.predict_proba(X), atol=1e-9)


def test_a_plain_skorch_net_with_log_softmax_or_sigmoid():
    net = NeuralNet(ending(nn.LogSoftmax(dim=1)), nn.NLLLoss, train_split=None, **QUICK)
    model = LaplaceClassifier(net, prior_precision=1e12).fit(X, y)
    assert_allclose(model.predict_log_proba(X), model.net_.predict(X), atol=1e-9)
    net = NeuralNet(ending(torch.sigmoid, 1), nn.BCELoss, train_split=None, **QUICK)
    model = LaplaceClassifier(net, prior_precision=1e12).fit(X, y > 0)
    assert_allclose(model.predict_proba(X), model.net_.predict(X)[..., 0], atol=1e-9)


@pytest.mark.parametrize(
    ("module", "criterion", "message"),
    [
        (MLP, nn.NLLLoss, "returns logits, but NLLLoss.*CrossEntropyLoss"),
        (
            ending(nn.Softmax(dim=1)),
            nn.CrossEntropyLoss,
            "probabilities, but Cross.*softmax removed",
        ),
        (ending(nn.LogSoftmax(dim=1)), nn.NLLLoss, "returns log-probabilities, but NLLLoss"),
        (ending(lambda z: z.softmax(1) / 2 + 1 / 6), nn.NLLLoss, "logits cannot be recovered"),
        (ending(lambda z: F.dropout(z)), nn.CrossEntropyLoss, "is random, or depends"),
        (ending(lambda z: z - z.mean(0)), nn.CrossEntropyLoss, "depends on the other rows"),
        (ending(lambda z: {"logits": z}), nn.CrossEntropyLoss, "returned dict"),
        (ending(lambda z: z.T), nn.CrossEntropyLoss, r"must return \(rows,\) or"),
        (ending(lambda z: z, 2), nn.CrossEntropyLoss, "3 classes, but the module has only 2"),
    ],
)
def test_a_net_that_would_mislead_is_refused_before_training(module, criterion, message, trainings):
    with pytest.raises(ValueError, match=message):
        LaplaceClassifier(make_net(module=module, criterion=criterion)).fit(X, y)
    assert not trainings


def test_a_dataset_that_changes_the_rows_is_refused():
    class Rescaling(Dataset):
        def transform(self, X, y):
            return super().transform(10 * X, y)

    with pytest.raises(ValueError, match="predictions are not those of its module"):
        LaplaceClassifier(make_net(dataset=Rescaling)).fit(X, y)


def test_a_module_with_no_last_layer_names_the_setting_that_serves():
    module = module_from(lambda m, x: x @ m.w, w=lambda: nn.Parameter(torch.ones(4, 3)))
    with pytest.raises(ValueError, match=r"'w'.*subset_of_weights='all'"):
        ICLAClassifier(make_net(module=module)).fit(X, y)
    assert LaplaceClassifier(make_net(module=module)).fit(X, y).subset_of_weights_ == "all"


def test_hidden_layers_are_the_activations_however_they_are_applied():
    module = module_from(
        lambda m, x: m.head(m.act(m.c(m.act(m.b(m.drop(F.elu(m.a(x.flatten(1))))))))),
        a=linear(4, 5),
        drop=nn.Dropout,
        b=linear(5, 5),
        c=linear(5, 5),
        act=nn.Tanh,
        head=linear(5, 3),
    )
    net = frozen_as_built(module)
    model = RGPRClassifier(net, kernel_variance=[0, 0, 1, 0], prior_precision=1e15).fit(X, y)
    assert model.layers_ == ["drop", "c:input", "head:input"]
    with torch.no_grad():
        hidden = net.module_.b(F.elu(net.module_.a(torch.tensor(X)))).tanh().numpy()
    assert_allclose(model.predict_latent(X).variance[:, 0], spline_variance(hidden, hidden))


def test_codes_are_left_out_of_the_inputs_kernel():
    mixed = np.c_[y * 2 + 1, X[:, 1:]]
    module = module_from(
        lambda m, x: m.head(torch.cat([m.embed(x[:, 0].long()), x[:, 1:]], 1)),
        embed=lambda: nn.Embedding(6, 2),
        head=linear(5, 3),
    )
    model = RGPRClassifier(
        make_net(module=module), kernel_variance=1, layers=[], prior_precision=1e15
    )
    variance = model.fit(mixed, y).predict_latent(mixed).variance[:, 0]
    assert_allclose(variance, spline_variance(X[:, 1:], X[:, 1:]))


def test_integer_tokens_stay_integers():
    tokens = np.random.default_rng(0).integers(6, size=(24, 3))
    net = make_net(module=sequence(lambda: nn.Embedding(6, 2), nn.Flatten, linear(6, 3)))
    model = RGPRClassifier(net, prior_precision=1.0, layers=[]).fit(tokens, y)
    names = ["0.weight", "2.weight", "2.bias"]
    covariance = DenseLaplace(model.net_.module_, tokens, y, names, 1.0).latent(tokens)[1]
    assert_allclose(model.predict_latent(tokens).variance, diagonals(covariance))
    with pytest.raises(ValueError, match="integer codes, but X has fractional"):
        model.predict(tokens + 0.5)


def test_images_go_in_as_they_are():
    images = X.reshape(-1, 1, 2, 2)
    net = make_net(module=sequence(lambda: nn.Conv2d(1, 3, 2), nn.ReLU, nn.Flatten, linear(3, 3)))
    model = RGPRClassifier(net, kernel_variance=[1, 0], prior_precision=1e15).fit(images, y)
    assert_allclose(model.predict_latent(images).variance[:, 0], spline_variance(X, X))
    with pytest.raises(ValueError, match=r"rows of shape \(1, 4, 1\)"):
        model.predict(X.reshape(-1, 1, 4, 1))


def test_a_frozen_net_is_neither_changed_nor_followed():
    net = frozen_net("multiclass", X, y, MODULES["norms and dropout"][0])
    module = net.module_.train()
    state, grads = copy.deepcopy(module.state_dict()), [p.grad.clone() for p in module.parameters()]
    model = RGPRClassifier(net).fit(X, y)
    before = model.predict_proba(X)

    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close([p.grad for p in module.parameters()], grads, rtol=0, atol=0)
    assert all(part.training and not part._forward_hooks for part in module.modules())
    assert all(p.requires_grad for p in module.parameters())
    assert model.net_ is net.estimator

    net.estimator.partial_fit(X, y)
    assert_array_equal(model.predict_proba(X), before)
    assert_array_equal(
        RGPRClassifier(net).fit(X, y).predict_proba(X),
        RGPRClassifier(net, memory=None).fit(X, y).predict_proba(X),
    )


@pytest.mark.parametrize(
    ("classes", "labels", "expected"),
    [
        (None, [0, 2, 2], [0, 1, 2]),
        (None, ["b", "c", "a"], ["a", "b", "c"]),
        (["z", "x", "y"], ["x", "z", "z"], ["z", "x", "y"]),
        (None, ["a", "b", "b"], "have no known classes"),
        (None, [1, 2, 3], "have no known classes"),
        ([0, 1, 2], [1, 2, 3], r"stand for \[0, 1, 2\]"),
    ],
)
def test_a_frozen_nets_outputs_map_to_labels(classes, labels, expected):
    net = NeuralNetClassifier(MLP, criterion=nn.CrossEntropyLoss, classes=classes).initialize()
    model = LaplaceClassifier(FrozenEstimator(net), prior_precision=1e12)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            model.fit(X, np.array(labels)[y])
    else:
        predicted = model.fit(X, np.array(labels)[y]).predict(X)
        assert_array_equal(predicted, np.array(expected)[net.predict(X)])
        assert_array_equal(model.classes_, sorted(expected))


class OnMetal(nn.Parameter):
    device = torch.device("mps")


def test_mps_is_refused_before_training_with_a_remedy(trainings):
    def module():
        layer = nn.Linear(4, 3)
        layer.weight = OnMetal(layer.weight.data)
        return layer

    X, y = make_data()
    with pytest.raises(ValueError, match=r"'mps', which lacks the float64.*nets\.freeze"):
        LaplaceClassifier(make_net(module=module)).fit(X, y)
    assert not trainings


@pytest.mark.parametrize("kind", [LaplaceClassifier, SWAGClassifier])
def test_data_parallel_is_its_module(kind):
    X, y = make_data()
    nets = make_net(module=lambda: nn.DataParallel(MLP())), make_net()
    if torch.cuda.is_available():
        pytest.skip("DataParallel would move the module. tests/cuda has this case.")
    found, expected = (kind(net).fit(X, y).predict_latent(X) for net in nets)
    np.testing.assert_allclose(found, expected)
