"""Training a user's net."""

import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from skorch.callbacks import Callback, EarlyStopping, InputShapeSetter
from skorch.dataset import ValidSplit
from torch import nn

from sklaplace import LaplaceClassifier, LaplaceRegressor, RGPRClassifier
from tests.support import MLP, frozen_net, make_data, make_net, quick_builtin

X, y = make_data()


def random_states():
    numpy_state = np.random.get_state()  # noqa: NPY002
    return (
        torch.get_rng_state().tolist(),
        numpy_state[1].tolist(),
        numpy_state[2],
        random.getstate(),
    )


@pytest.mark.parametrize(
    "net",
    [make_net(train_split=ValidSplit(0.2), iterator_train__shuffle=True), quick_builtin(True)],
    ids=["own", "builtin"],
)
def test_the_seed_decides_and_global_state_is_untouched(net):
    before = random_states()
    first, again, other = (
        RGPRClassifier(net, random_state=seed, memory=None).fit(X, y).predict_proba(X)
        for seed in (3, 3, 4)
    )
    assert random_states() == before
    assert_array_equal(first, again)
    assert np.abs(first - other).max() > 1e-3
    assert not net.initialized_


@pytest.mark.parametrize("task", ["multiclass", "one_logit", "targets"])
def test_weights_reach_the_loss(task):
    rows, targets = make_data(task)
    counts = np.random.default_rng(0).integers(4, size=len(rows))
    kind = LaplaceRegressor if task == "targets" else LaplaceClassifier
    model = kind(make_net(task, batch_size=-1, optimizer=torch.optim.SGD, lr=0.3))
    weighted = model.fit(rows, targets, counts).net_.predict_proba(rows)
    assert (
        clone(model.net_).get_params(deep=False).keys() == model.estimator.get_params(False).keys()
    )
    repeated = model.fit(rows.repeat(counts, 0), targets.repeat(counts, 0)).net_.predict_proba(rows)
    assert_allclose(weighted, repeated)


def test_a_loss_that_cannot_be_weighted_is_refused():
    class Total(nn.Module):
        def forward(self, output, target):
            return nn.functional.cross_entropy(output, target)

    with pytest.raises(ValueError, match="sample_weight needs a loss for each row"):
        LaplaceClassifier(make_net(criterion=Total)).fit(X, y, np.arange(len(X)))


class Interrupt(Callback):
    def on_epoch_end(self, net, **kwargs):
        raise KeyboardInterrupt


def test_an_interrupt_is_raised_and_nothing_is_kept(trainings):
    model = LaplaceClassifier(make_net(callbacks=[Interrupt()]))
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            model.fit(X, y)
    assert len(trainings) == 2
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_early_stopping_is_no_interrupt(trainings):
    stopping = EarlyStopping(patience=2, load_best=True)
    net = make_net(callbacks=[stopping], train_split=ValidSplit(3), max_epochs=500, lr=0.1)
    for prior in (1.0, 2.0):
        model = LaplaceClassifier(net, prior_precision=prior).fit(X, y, np.arange(1, len(X) + 1))
        assert 2 < len(model.net_.history) < 500
    assert len(trainings) == 1


@pytest.mark.parametrize("max_epochs", [4, 50])
def test_divergence_is_an_error(max_epochs):
    options = {"optimizer": torch.optim.SGD, "lr": 30.0, "module__activation": nn.Identity}
    with pytest.raises(ValueError, match=r"diverged.*lr=30"):
        LaplaceRegressor(make_net("one_target", max_epochs=max_epochs, **options)).fit(X, y)


def test_batch_norm_trains_with_a_last_batch_of_one_row():
    net = make_net(module__activation=lambda: nn.BatchNorm1d(5).double(), batch_size=59)
    model = LaplaceClassifier(net).fit(X, y)
    assert model.net_.module_.act1.num_batches_tracked == net.max_epochs


def test_modules_that_size_themselves():
    def build(input_dim=1):
        return nn.Sequential(nn.Linear(input_dim, 5), nn.ReLU(), nn.LazyLinear(3))

    for options in ({"callbacks": [InputShapeSetter()]}, {"module__input_dim": 4}):
        model = LaplaceClassifier(make_net(module=build, **options), prior_precision=1e12).fit(X, y)
        assert_allclose(model.predict_proba(X), model.net_.predict_proba(X.astype("f")), atol=1e-6)


def test_carried_over_weights_get_a_warning():
    module = MLP()
    weight = module.first.weight.clone()
    with pytest.warns(UserWarning, match="module instance.*carried over"):
        LaplaceClassifier(make_net(module=module)).fit(X, y)
    assert torch.equal(module.first.weight, weight)


def test_a_trained_net_that_is_not_frozen_gets_a_warning():
    model = LaplaceClassifier(frozen_net("multiclass", X, y).estimator)
    with pytest.warns(UserWarning, match="FrozenEstimator"):
        model.fit(X, y)
    with pytest.warns(UserWarning, match="FrozenEstimator"):
        clone(model)


def test_a_split_that_hides_its_rows_gets_a_warning():
    def halves(dataset, y):
        return type(dataset)(dataset.X[:30], y[:30]), type(dataset)(dataset.X[30:], y[30:])

    with pytest.warns(UserWarning, match="train_split does not say which rows"):
        LaplaceClassifier(make_net(train_split=halves)).fit(X, y)
