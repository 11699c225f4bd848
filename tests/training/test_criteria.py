"""A user's criterion says what the outputs mean. None of torch's losses is silently misread."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier
from skorch import NeuralNetRegressor
from torch import nn
from torch.nn import functional as F

import sklaplace as sl
from tests.support import MLP, QUICK, frozen_net, make_data, make_net

X, LABELS = make_data()
BINARY = make_data("binary")[1]
COUNTS = np.random.default_rng(0).poisson(np.exp(1 + X[:, 0] / 2))
#: Those that need no arguments to be built.
LOSSES = [
    name
    for name in dir(nn)
    if name.endswith("Loss") and not name.startswith(("Adaptive", "LinearCrossEntropy"))
]


class Ending(MLP):
    def __init__(self, end, n_outputs):
        super().__init__(n_outputs)
        self.end = end

    def forward(self, x):
        return self.end(super().forward(x))


ENDS = {
    "logits": (nn.Identity(), 3),
    "softmax": (nn.Softmax(1), 3),
    "log softmax": (nn.LogSoftmax(1), 3),
    "one logit": (nn.Identity(), 1),
    "sigmoid": (nn.Sigmoid(), 1),
}


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, outputs, targets):
        return 2 * self.inner(outputs, targets)


class ByHand(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, outputs, targets):
        return self.formula(outputs, targets).mean()


def classifier_net(end, **options):
    layer, k = ENDS[end]
    return make_net(
        "multiclass" if k > 1 else "one_logit",
        lambda: Ending(layer, k),
        predict_nonlinearity=None,
        **options,
    )


def accepts(kind, net, y):
    """Try a net with its first weights, so that only the check can fail."""
    try:
        kind(FrozenEstimator(net.initialize())).fit(X, y)
    except ValueError as error:
        if "nets.freeze(net.module_)" not in str(error):
            raise
        return False
    return True


SQUARED = {"softmax", "sigmoid"}
RIGHT = {
    "CrossEntropyLoss": {"logits", "log softmax"},
    "NLLLoss": {"softmax"},  # NeuralNetClassifier takes the logarithm first.
    "KLDivLoss": {"log softmax"},
    "BCEWithLogitsLoss": {"one logit"},
    **dict.fromkeys(("BCELoss", "MSELoss", "HuberLoss", "SmoothL1Loss"), SQUARED),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_of_a_classifier_is_understood_or_refused(name):
    found = {
        end
        for end, (_, k) in ENDS.items()
        if accepts(
            sl.MAPClassifier,
            classifier_net(end, criterion=getattr(nn, name)),
            LABELS if k > 1 else BINARY,
        )
    }
    assert found == RIGHT.get(name, set())


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_of_a_regressor_is_understood_or_refused(name):
    net = make_net("one_target", criterion=getattr(nn, name), predict_nonlinearity=None)
    right = name in ("MSELoss", "L1Loss", "HuberLoss", "SmoothL1Loss", "PoissonNLLLoss")
    assert accepts(sl.MAPRegressor, net, COUNTS) == right


@pytest.mark.parametrize(
    ("criterion", "right"),
    [
        (Wrapped(nn.NLLLoss()), {"log softmax"}),
        (Wrapped(nn.CrossEntropyLoss()), {"logits", "log softmax"}),
        (Wrapped(nn.MultiMarginLoss()), set()),
        (Wrapped(nn.AdaptiveLogSoftmaxWithLoss(3, 3, [1], 1.0).double()), set()),
        (ByHand(lambda f, y: F.nll_loss(f.log_softmax(1), y)), {"logits", "log softmax"}),
        (ByHand(lambda f, y: F.nll_loss(f.log(), y)), {"softmax"}),
    ],
)
def test_a_wrapped_loss_is_checked_too(criterion, right):
    nets = {end: classifier_net(end, criterion=criterion) for end in list(ENDS)[:3]}
    assert {end for end, net in nets.items() if accepts(sl.MAPClassifier, net, LABELS)} == right


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_hides_nothing():
    criterion = torch.jit.script(nn.NLLLoss())
    assert not accepts(sl.MAPClassifier, classifier_net("logits", criterion=criterion), LABELS)
    assert accepts(sl.MAPClassifier, classifier_net("log softmax", criterion=criterion), LABELS)


def test_a_focal_loss_is_trusted():
    focal = ByHand(lambda f, y: F.nll_loss((1 - f.softmax(1)) ** 2 * f.log_softmax(1), y))
    assert accepts(sl.MAPClassifier, classifier_net("logits", criterion=focal), LABELS)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Importing torch's compiler.
def test_compiling_hides_nothing(trainings):
    options = {"criterion": nn.NLLLoss, "compile": True, "compile__backend": "eager"}
    # skorch takes no logarithm before a compiled NLLLoss, so a softmax is as wrong as logits.
    for end in ("logits", "softmax"):
        with pytest.raises(ValueError, match=r"NLLLoss .* expects log-prob.*CrossEntropyLoss"):
            sl.MAPClassifier(classifier_net(end, **options)).fit(X, LABELS)
    assert not trainings
    assert accepts(sl.MAPClassifier, classifier_net("log softmax", **options), LABELS)
    net = make_net("one_target", **options | {"criterion": nn.PoissonNLLLoss}).initialize()
    model = sl.MAPRegressor(FrozenEstimator(net)).fit(X, COUNTS)
    assert_allclose(model.predict(X), np.exp(net.predict(X)[:, 0]))


class OwnLoss(NeuralNetRegressor):
    def get_loss(self, y_pred, y_true, X=None, training=False):
        self.history.record_batch("largest", float(y_pred.detach().max()))
        return F.poisson_nll_loss(y_pred, y_true)


@pytest.mark.parametrize(
    "net",
    [
        make_net("one_target", criterion=nn.PoissonNLLLoss, criterion__full=True),
        make_net("one_target", criterion=nn.PoissonNLLLoss, predict_nonlinearity=torch.exp),
        make_net("one_target", criterion=nn.PoissonNLLLoss, module__dtype=torch.float32),
        make_net("one_target", criterion=Wrapped(nn.PoissonNLLLoss(reduction="sum"))),
        make_net("one_target", criterion=ByHand(lambda f, y: f.exp() - y * f)),
        make_net(
            "one_target", criterion=ByHand(lambda f, y: F.poisson_nll_loss(f.exp(), y, False))
        ),
        OwnLoss(MLP, module__n_outputs=1, **QUICK),
    ],
)
@pytest.mark.parametrize("y", [COUNTS, COUNTS.clip(0, 1), COUNTS * 300], ids=["few", "one", "many"])
def test_poissons_loss_is_known_in_any_form(net, y):
    model = sl.MAPRegressor(net).fit(X, y)
    module = model.net_.module_
    logs = module(torch.tensor(X).to(module.first.weight)).detach()[:, 0]
    assert_allclose(model.predict(X), logs.exp(), rtol=1e-5)
    assert model.distribution_ in ("poisson", "negative binomial")


@pytest.mark.parametrize(
    "formula",
    [
        lambda f, y: (f - y.log1p()) ** 2,
        lambda f, y: (f - (y - 3) / 2) ** 2,
        lambda f, y: y * (-f).exp() + f,  # Gamma.
        lambda f, y: y * (-f / 2).exp() + (f / 2).exp(),  # Tweedie.
        lambda f, y: F.poisson_nll_loss(F.softplus(f) / 10, y, log_input=False),
    ],
)
def test_a_link_inside_the_loss_is_refused_before_training(formula, trainings):
    with pytest.raises(ValueError, match=r"Move any link.*into the module's forward"):
        sl.LaplaceRegressor(make_net("one_target", criterion=ByHand(formula))).fit(X, COUNTS)
    assert not trainings


@pytest.mark.parametrize(
    ("end", "criterion"),
    [
        (nn.Identity(), ByHand(lambda f, y: torch.maximum(0.9 * (y - f), 0.1 * (f - y)))),
        (nn.Identity(), ByHand(lambda f, y: ((f - y).abs() - 0.5).relu())),
        (nn.Identity(), ByHand(lambda f, y: F.gaussian_nll_loss(f, y, torch.ones_like(f)))),
        (nn.Sigmoid(), nn.BCELoss()),
    ],
)
def test_a_loss_that_is_least_at_the_target_is_read_as_it_is(end, criterion):
    shares = COUNTS / COUNTS.max()
    options = {"criterion": criterion, "predict_nonlinearity": None}
    net = frozen_net("one_target", X, shares, lambda: Ending(end, 1), **options)
    assert_allclose(sl.MAPRegressor(net).fit(X, shares).predict(X), net.predict(X)[:, 0])


def test_negative_counts_are_refused_before_training(trainings):
    with pytest.raises(ValueError, match="for counts and rates, but y has -1"):
        sl.MAPRegressor(make_net("one_target", criterion=nn.PoissonNLLLoss)).fit(X, COUNTS - 1)
    assert not trainings


def test_trying_a_loss_leaves_a_frozen_net_as_it_was():
    class Counting(nn.MSELoss):
        calls = 0

        def forward(self, outputs, targets):
            self.calls += 1
            return super().forward(outputs, targets)

    net = frozen_net("one_target", X, COUNTS, criterion=Counting)
    before = net.criterion_.calls, net.history.to_list()
    sl.MAPRegressor(net).fit(X, COUNTS)
    assert (net.criterion_.calls, net.history.to_list()) == before


@pytest.mark.parametrize("kind", [sl.LaplaceClassifier, sl.DeepEnsembleClassifier])
def test_a_nets_threshold_is_refused_with_a_remedy_that_works(kind, trainings):
    with pytest.raises(ValueError, match=r"FixedThresholdClassifier\(\.\.\., threshold=0.1\)"):
        kind(make_net("one_logit", threshold=0.1)).fit(X, BINARY)
    assert not trainings
    model = FixedThresholdClassifier(kind(make_net("one_logit")), threshold=0.1).fit(X, BINARY)
    assert_array_equal(model.predict(X), model.predict_proba(X)[:, 1] >= 0.1)


def test_targets_whose_squares_vanish_in_single_precision_are_not_refused():
    net = make_net("one_target", module__dtype=torch.float32)
    assert accepts(sl.MAPRegressor, net, 1e-30 * COUNTS)
