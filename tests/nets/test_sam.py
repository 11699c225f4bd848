import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from skorch.callbacks import LRScheduler
from torch import nn
from torch.testing import assert_close

from sklaplace.nets import SAM, TabularNetClassifier
from sklaplace.nets._tabular.trainer import Trainer
from tests.support import make_data, make_net, quick_builtin

X, y = make_data()


def fit(net, rows=X):
    torch.manual_seed(0)
    return net.fit(rows, y)


def noisy_norm():
    return nn.Sequential(nn.BatchNorm1d(5, momentum=None).double(), nn.Dropout(0.3), nn.ReLU())


@pytest.mark.parametrize(("adaptive", "rho"), [(False, 0.05), (True, 0.5)])
def test_steps_match_a_hand_computation(adaptive, rho):
    A, b = X[:10], X[10:20, 0]
    w, velocity = np.array([1.0, -2.0, 0.5, 3.0]), 0
    parts = [torch.tensor(w[:3], requires_grad=True), torch.tensor(w[3:], requires_grad=True)]
    unused = torch.ones(1, requires_grad=True)
    groups = [{"params": [parts[0], unused]}, {"params": parts[1:], "lr": 0.02}]
    optimizer = SAM(groups, adaptive=adaptive, lr=0.01, momentum=0.9, weight_decay=0.1)

    def closure():
        loss = (torch.tensor(A) @ torch.cat(parts) - torch.tensor(b)).square().sum() / 2
        loss.backward()
        return loss

    for _ in range(3):
        assert_allclose(optimizer.step(closure).item(), np.sum((A @ w - b) ** 2) / 2)
        slope, scale = A.T @ (A @ w - b), np.abs(w) if adaptive else 1
        worst = w + rho * scale**2 * slope / np.linalg.norm(scale * slope)
        velocity = 0.9 * velocity + A.T @ (A @ worst - b) + 0.1 * w
        w = w - np.array([0.01, 0.01, 0.01, 0.02]) * velocity
        assert_allclose(torch.cat(parts).detach(), w)
    assert unused.item() == 1


def test_without_a_radius_it_is_its_base_under_dropout_batch_norm_and_a_schedule():
    policy = torch.optim.lr_scheduler.OneCycleLR
    schedule = LRScheduler(policy, max_lr=0.1, total_steps=24, step_every="batch")
    plain = make_net(module__activation=noisy_norm, batch_size=20, callbacks=[schedule])
    sharp = clone(plain).set_params(optimizer=SAM, optimizer__base=torch.optim.Adam)
    sharp.set_params(optimizer__rho=0.0)
    assert_close(fit(sharp).module_.state_dict(), fit(plain).module_.state_dict(), rtol=0, atol=0)


def test_batch_norm_sees_only_the_first_pass():
    options = {"module__activation": noisy_norm, "batch_size": 20, "lr": 0.0}
    sharp = fit(make_net(optimizer=SAM, optimizer__rho=2.0, **options))
    plain = fit(make_net(**options))
    assert_close(sharp.module_.state_dict(), plain.module_.state_dict(), rtol=0, atol=0)
    assert not nn.modules.module._global_forward_pre_hooks


def test_training_resumes_from_a_copy_or_from_saved_parameters(tmp_path):
    net = fit(make_net(optimizer=SAM, optimizer__base=torch.optim.Adam))
    files = {"f_params": tmp_path / "module", "f_optimizer": tmp_path / "optimizer"}
    net.save_params(**files)
    loaded = clone(net).initialize()
    loaded.load_params(**files)
    nets = [net, loaded, pickle.loads(pickle.dumps(net)), copy.deepcopy(net)]
    unchanged = copy.deepcopy(net).set_params(lr=0.1).partial_fit(X, y).predict_proba(X)
    first, *others = (
        each.set_params(lr=0.1, optimizer__rho=0.3).partial_fit(X, y).predict_proba(X)
        for each in nets
    )
    assert_array_equal(others, [first] * 3)
    assert np.abs(first - unchanged).max() > 1e-3


def test_an_interrupted_step_leaves_the_weights_in_place():
    w = torch.ones(2, requires_grad=True)

    def closure():
        if w[0] != 1:
            raise KeyboardInterrupt
        w.sum().backward()

    with pytest.raises(KeyboardInterrupt):
        SAM([w], lr=0.1).step(closure)
    assert w.tolist() == [1, 1]


def test_a_zero_gradient_moves_nothing():
    w = torch.zeros(2, requires_grad=True)
    SAM([w], lr=0.1, adaptive=True).step(lambda: w.square().sum().backward())
    assert w.tolist() == [0, 0]


@pytest.mark.parametrize("adaptive", [False, True])
def test_each_built_in_member_takes_its_own_step(adaptive, monkeypatch):
    seen, gradient = [], Trainer._gradient

    def recording(self, batch):
        by_member = self.members.member_index.argsort(stable=True).view(self.members.n_members, -1)
        at, state = self.members.parameters[by_member].numpy(), torch.get_rng_state()
        result = gradient(self, batch)
        seen.append((at, result[by_member].numpy(), state))
        return result

    monkeypatch.setattr(Trainer, "_gradient", recording)
    options = {"optimizer__rho": 0.3, "optimizer__adaptive": adaptive, "max_epochs": 5}
    fit(quick_builtin(True).set_params(optimizer=SAM, **options))
    assert len(seen) == 2 * (5 + 2)
    for (w, slope, first), (worst, _, second) in zip(seen[::2], seen[1::2], strict=True):
        scale = np.abs(w) if adaptive else 1
        length = np.linalg.norm(scale * slope, axis=1, keepdims=True) + 1e-30
        assert_allclose(worst, w + 0.3 * scale**2 * slope / length, atol=1e-5)
        assert torch.equal(first, second)


def test_a_tiny_radius_gives_the_built_in_net_its_usual_result():
    sharp = quick_builtin(True).set_params(optimizer=SAM, optimizer__rho=1e-7)
    assert_allclose(
        fit(sharp).predict_proba(X), fit(quick_builtin(True)).predict_proba(X), atol=1e-3
    )


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (make_net(optimizer=SAM, optimizer__rho=-1), "rho.*at least 0"),
        (make_net(optimizer=SAM, optimizer__adaptive="yes"), "adaptive must be"),
        (make_net(optimizer=SAM, optimizer__base="adam"), "base must be"),
        (make_net(optimizer=SAM, optimizer__base=torch.optim.LBFGS), "cannot work over LBFGS"),
        (make_net(optimizer=SAM, optimizer__base=torch.optim.Adadelta), "its own rho"),
        (TabularNetClassifier(optimizer=SAM, optimizer__rho=np.nan), "rho.*at least 0"),
        (TabularNetClassifier(optimizer=torch.optim.SGD), "None or the class"),
        (TabularNetClassifier(optimizer__rho=0.1), "need optimizer=SAM"),
    ],
)
def test_bad_settings_are_refused(net, message):
    with pytest.raises(ValueError, match=message):
        fit(net)


def test_a_step_needs_a_closure():
    with pytest.raises(ValueError, match=r"step\(closure\)"):
        SAM([torch.ones(1, requires_grad=True)]).step()
