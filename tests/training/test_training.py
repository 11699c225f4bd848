"""Training a user's net."""

import pickle
import random
import signal
from copy import deepcopy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from skorch.callbacks import (
    Callback,
    Checkpoint,
    EarlyStopping,
    EpochScoring,
    Freezer,
    GradientNormClipping,
    InputShapeSetter,
    LRScheduler,
)
from skorch.dataset import Dataset, ValidSplit
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate

from sklaplace import LaplaceClassifier, LaplaceRegressor, RGPRClassifier
from sklaplace._training.seeding import seeded
from sklaplace._training.supervision import fit_supervised
from sklaplace._training.weighting import make_iterator, unweigh
from tests.support import MLP, N_OUTPUTS, frozen_net, make_data, make_net, quick_builtin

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


def test_early_stopping_is_no_interrupt(trainings, one_search):
    stopping = EarlyStopping(patience=2, load_best=True)
    net = make_net(callbacks=[stopping], train_split=ValidSplit(3), max_epochs=500, lr=0.1)
    for prior in (1.0, 2.0):
        model = LaplaceClassifier(net, prior_precision=prior).fit(X, y, np.arange(1, len(X) + 1))
        assert 2 < len(model.net_.history) < 500
    assert len(trainings) == 1


def give_up(self, net, **kwargs):
    raise KeyboardInterrupt


@pytest.mark.parametrize("hook", [name for name in dir(Callback) if name.startswith("on_")])
@pytest.mark.parametrize("method", [give_up, torch.no_grad()(lambda *a, **k: give_up(*a, **k))])
def test_a_subclass_of_early_stopping_may_stop_from_any_hook(hook, method):
    stopping = type("Stopping", (EarlyStopping,), {hook: method})("train_loss", patience=99)
    fit_supervised(net := make_net(callbacks=[stopping]), X, y, None)
    assert len(net.history) == {"on_train_begin": 0, "on_train_end": 8}.get(hook, 1)


def test_ctrl_c_is_raised_even_while_early_stopping_runs():
    class Unlucky(EarlyStopping):
        def on_epoch_end(self, net, **kwargs):
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for callbacks in ([Unlucky()], [EarlyStopping("train_loss"), Interrupt()]):
            with pytest.raises(KeyboardInterrupt):
                fit_supervised(make_net(callbacks=callbacks), X, y, None)
    finally:
        signal.signal(signal.SIGINT, before)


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


class Dropping(MLP):
    def __init__(self, n_outputs=3):
        super().__init__(n_outputs, 16, lambda: nn.Sequential(nn.ReLU(), nn.Dropout(0.2)), None)


class Flipped(Dataset):
    def transform(self, X, y):
        return X[::-1].copy(), y


def doubling(rows):
    x, y = default_collate(rows)
    return 2 * x, y


class Backwards(DataLoader):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class Restless(Dropping):
    def train(self, mode=True):
        self.last.bias.data += 0.01
        return super().train(mode)


class Peeking(Callback):
    def on_batch_end(self, net, **kwargs):
        net.module_.act1.eval()


class Meddling(Callback):
    """Changes the optimizer, or what it steps, in the middle of each pass."""

    def __init__(self, change):
        self.change = change

    def on_batch_end(self, net, training, **kwargs):
        if training and len(net.history[-1, "batches"]) == 2:
            self.change(net)


MEDDLINGS = {
    "freeze": lambda net: net.module_.first.requires_grad_(len(net.history) % 2 == 0),
    "reload": lambda net: net.optimizer_.load_state_dict(deepcopy(net.optimizer_.state_dict())),
    "forget": lambda net: net.optimizer_.state.clear(),
    "replace": lambda net: net.initialize_optimizer(),
    "scale": lambda net: net.optimizer_.state[net.module_.last.bias]["exp_avg"].mul_(3),
    "maximize": lambda net: net.optimizer_.param_groups[0].update(maximize=True),
    "hook": lambda net: net.optimizer_.register_step_post_hook(
        lambda *_: net.module_.last.bias.data.mul_(0.5)
    ),
}


def scores(net):
    return [{k: v for k, v in row.items() if k != "dur"} for row in net.history]


def assert_same_as_skorch(net, rows, targets):
    with seeded(0):
        theirs, after = clone(net).fit(rows, targets), torch.get_rng_state()
    with seeded(0):
        fit_supervised(ours := clone(net), rows, targets, None)
        assert torch.equal(torch.get_rng_state(), after)
    assert_close(ours.module_.state_dict(), theirs.module_.state_dict(), rtol=0, atol=0)
    assert scores(ours) == scores(theirs)
    assert vars(ours).keys() == vars(theirs).keys()
    assert repr(ours.optimizer_) == repr(theirs.optimizer_)
    states = [each.optimizer_.state_dict()["state"] for each in (ours, theirs)]
    assert_close(*states, rtol=0, atol=0)
    assert all(
        t.untyped_storage().nbytes() == t.nbytes for s in states[0].values() for t in s.values()
    )


@pytest.mark.parametrize("task", ["multiclass", "one_logit", "targets"])
@pytest.mark.parametrize("split", [None, ValidSplit(0.3)], ids=["all", "split"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_training_is_skorchs_bit_for_bit(task, split, shuffle):
    rows, targets = make_data(task)
    options = {"train_split": split, "iterator_train__shuffle": shuffle, "max_epochs": 3}
    net = make_net(task, Dropping, module__n_outputs=N_OUTPUTS[task], batch_size=16, **options)
    assert_same_as_skorch(
        net, rows.astype("f"), targets.astype(int if task == "multiclass" else "f")
    )


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": -1},
        {"iterator_train__drop_last": True, "iterator_valid__batch_size": 7},
        {"optimizer": torch.optim.AdamW, "optimizer__amsgrad": True},
        {"optimizer__weight_decay": 0.1, "optimizer__param_groups": [("last.*", {"lr": 0.1})]},
        {"optimizer": torch.optim.AdamW, "optimizer__weight_decay": 0.3},
        {"optimizer": torch.optim.SGD, "optimizer__momentum": 0.9},
        {"callbacks": [Freezer("first.*"), GradientNormClipping(0.1)]},
        {"dataset": Flipped},
        {"iterator_train": Backwards},
        {"iterator_train__collate_fn": doubling},
        {"iterator_train__sampler": [3, 1, 4, 1, 5]},
        {"module": Restless},
        {"callbacks": [Peeking()]},
        {"callbacks": [EarlyStopping(patience=1, threshold=0.5, load_best=True)]},
        {"callbacks": [EpochScoring("neg_log_loss", on_train=True)]},
        {"callbacks": [EpochScoring("neg_log_loss", use_caching=False)]},
        {"callbacks": [LRScheduler(OneCycleLR, max_lr=0.1, total_steps=9, step_every="batch")]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_settings_and_callbacks_do_what_they_do_in_skorch(options):
    common = {"module": Dropping, "train_split": ValidSplit(4), "batch_size": 16, "max_epochs": 3}
    assert_same_as_skorch(make_net(**{**common, **options}), X.astype("f"), y)


@pytest.mark.parametrize("change", MEDDLINGS.values(), ids=MEDDLINGS)
def test_a_callback_may_change_the_optimizer_in_a_pass(change):
    net = make_net(batch_size=15, max_epochs=3, callbacks=[Meddling(change)])
    assert_same_as_skorch(net, X, y)


def test_rows_are_fetched_in_batches(monkeypatch):
    rows = sparse.csr_matrix(X.astype("f"))
    net = make_net(module=Dropping, train_split=ValidSplit(4), batch_size=16)
    assert_same_as_skorch(net, rows, y)
    monkeypatch.delattr(Dataset, "__getitem__")
    fit_supervised(net, rows, y, None)
    assert len(net.history) == net.max_epochs


def test_workers_are_left_to_skorch():
    net, dataset = make_net(iterator_train__num_workers=1), Dataset(X, y)
    assert make_iterator(net, dataset, None, training=True).dataset is dataset


@pytest.mark.parametrize("fallback", [{}, {"iterator_train__collate_fn": default_collate}])
def test_weighted_sparse_rows_are_made_dense_by_the_batch(fallback, monkeypatch):
    weights, sizes, toarray = np.arange(1.0, len(X) + 1), [], sparse.csr_matrix.toarray
    options = {"train_split": ValidSplit(4), "batch_size": 16, "iterator_train__shuffle": True}
    options["callbacks"] = [EpochScoring("accuracy", use_caching=False)]
    dense, thin = make_net(**options), make_net(**options, **fallback)
    monkeypatch.setattr(
        sparse.csr_matrix, "toarray", lambda self: sizes.append(self.shape[0]) or toarray(self)
    )
    for net, rows in ((dense, X), (thin, sparse.csr_matrix(X))):
        with seeded(0):
            fit_supervised(net, rows, y, weights)
    assert max(sizes) <= 16
    assert_array_equal(thin.predict_proba(X), dense.predict_proba(X))
    assert scores(thin) == scores(dense)


def test_weights_follow_their_rows_through_a_split():
    weights = np.random.default_rng(0).uniform(0.1, 3, len(X))
    net = make_net(train_split=ValidSplit(0.3), iterator_train__shuffle=True, batch_size=-1, lr=0.0)
    split = fit_supervised(net, X, y, weights)
    losses = -np.log(net.predict_proba(X)[np.arange(len(X)), y]) * weights / weights.mean()
    assert_allclose(net.history[-1, "train_loss"], losses[split.train].mean())
    assert_allclose(net.history[-1, "valid_loss"], losses[split.held_out].mean())


def test_weights_that_cannot_reach_the_loss_are_refused():
    def copies(dataset, y):
        return Dataset(dataset.X[::-1], y[::-1]), None

    def stripping(rows):
        return default_collate([(unweigh(x)[0], label) for x, label in rows])

    for options in ({"train_split": copies}, {"iterator_train__collate_fn": stripping}):
        with pytest.raises(ValueError, match=r"sample_weight (cannot be matched|was lost)"):
            fit_supervised(make_net(**options), X, y, np.arange(1.0, len(X) + 1))


def test_a_checkpoint_holds_an_ordinary_net(tmp_path):
    class Cloning(Checkpoint):
        def on_batch_end(self, net, **kwargs):
            assert clone(net).get_params(deep=False).keys() == names

    saving = Checkpoint(dirname=str(tmp_path), f_pickle="net.pkl", load_best=True)
    net = make_net(train_split=ValidSplit(4), callbacks=[saving], lr=0.3)
    names = net.get_params(deep=False).keys()
    fit_supervised(net, X, y, np.arange(1.0, len(X) + 1))
    saved = pickle.loads((tmp_path / "net.pkl").read_bytes())
    assert vars(saved).keys() == vars(net).keys()
    assert_array_equal(saved.predict_proba(X), net.predict_proba(X))
    fit_supervised(clone(net).set_params(callbacks=[Cloning(dirname=str(tmp_path))]), X, y, None)
