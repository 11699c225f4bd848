"""The built-in nets' history, callbacks, learning rate, threads and saved parameters."""

import copy
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from skorch import callbacks
from skorch.exceptions import NotInitializedError

from sklaplace import RGPRClassifier
from sklaplace._network.adam import Adam
from sklaplace.nets import TabularNetClassifier, TabularNetRegressor

QUICK = {"max_epochs": 12, "n_members": 2, "width": 8}
RNG = np.random.default_rng(0)
X = pd.DataFrame({"size": RNG.normal(size=120), "shop": RNG.choice(["a", "b", "c"], 120)})
VALUES = 100 + 10 * X["size"] + 5 * (X["shop"] == "a") + RNG.normal(size=120)
LABELS = np.where(VALUES > 101, "dear", "cheap")
NOISE, COINS = RNG.normal(size=(120, 30)), RNG.choice(["heads", "tails"], 120)


def fit(net, rows=X, y=LABELS):
    torch.manual_seed(0)
    return net.fit(rows, y)


@pytest.fixture(params=[(TabularNetClassifier, LABELS), (TabularNetRegressor, VALUES)])
def case(request):
    return request.param[0](**QUICK), request.param[1]


@pytest.fixture
def rates(monkeypatch):
    seen, step = [], Adam.step
    monkeypatch.setattr(
        Adam, "step", lambda self, g, rate: seen.append(rate) or step(self, g, rate)
    )
    return seen


def test_the_history_has_each_epoch_of_the_last_fit_and_is_saved(case):
    net, y = case
    assert net.history == []
    history = fit(fit(net, X, y), X, y).history
    assert history[:, "epoch"] == list(range(1, 13))
    losses = np.array(history[:, ["train_loss", "valid_loss"]])
    assert (losses[-1] < losses[0] / 2).all()
    best = np.minimum.accumulate(losses[:, 1]) == losses[:, 1]
    assert history[:, "valid_loss_best"] == best.tolist()
    assert pickle.loads(pickle.dumps(net)).history[:, "valid_loss"] == history[:, "valid_loss"]


def test_validation_scores_are_out_of_sample():
    scores = [
        callbacks.EpochScoring("accuracy", name="seen", on_train=True),
        callbacks.EpochScoring("accuracy", name="unseen"),
        callbacks.EpochScoring("neg_log_loss", name="log"),
    ]
    net = fit(TabularNetClassifier(max_epochs=10, callbacks=scores), NOISE, COINS)
    assert np.mean(net.history[:, "seen"]) > np.mean(net.history[:, "unseen"]) + 0.03
    assert_allclose(net.history[:, "log"], -np.array(net.history[:, "valid_loss"]), rtol=1e-5)


def test_callbacks_that_only_look_change_nothing_and_can_predict(case):
    class Watch(callbacks.Callback):
        def on_epoch_end(self, net, **kwargs):
            net.history.record("score", net.score(X, y))

    (net, y), lines = case, []
    watched = clone(net).set_params(callbacks=[Watch(), callbacks.PrintLog(sink=lines.append)])
    assert_array_equal(fit(watched, X, y).forward(X), fit(net, X, y).forward(X))
    assert watched.history[-1, "score"] > 0.8
    assert len(lines) == 14
    assert "valid_loss" in lines[0]
    assert watched.module_.state_dict().keys() == net.module_.state_dict().keys()


@pytest.mark.parametrize("way", ["early stopping", "checkpoint"])
def test_the_best_epoch_is_brought_back_for_the_refit(way, tmp_path):
    given = [callbacks.EarlyStopping(patience=4, threshold=0, load_best=way != "checkpoint")]
    if way == "checkpoint":
        given.append(callbacks.Checkpoint(dirname=tmp_path, f_history=None, load_best=True))
    net = fit(TabularNetClassifier(max_epochs=200, callbacks=given), NOISE, COINS)
    losses = net.history[:, "valid_loss"]
    assert len(losses) == np.argmin(losses) + 5
    rows, logits = net._out_of_fold.positions, net._out_of_fold.outputs
    truth = torch.tensor(1 * (COINS[rows] == "tails"))
    found = torch.nn.functional.cross_entropy(torch.tensor(logits), truth)
    assert float(found) == pytest.approx(min(losses), abs=0.001)
    assert losses[-1] > min(losses) + 0.004


def test_lr_is_the_peak_and_a_scheduler_replaces_the_fall(rates):
    fit(TabularNetClassifier(**QUICK, lr=0.01))
    assert max(rates) == 0.01
    assert rates[23] < 0.001
    rates.clear()
    halving = callbacks.LRScheduler("StepLR", step_size=4, gamma=0.5)
    net = fit(TabularNetClassifier(**QUICK, lr=0.01, callbacks=[halving]))
    expected = np.repeat([0.01, 0.005, 0.0025], 4)
    assert_allclose(net.history[:, "event_lr"], expected)
    assert_allclose(rates[3:24:2], expected[1:])


def test_a_search_reaches_lr_and_a_callback_through_an_estimator():
    net = TabularNetClassifier(**QUICK, callbacks=[("stop", callbacks.EarlyStopping())])
    grid = {"estimator__lr": [1e-5, 0.05], "estimator__callbacks__stop__patience": [3]}
    search = GridSearchCV(RGPRClassifier(net), grid, scoring="neg_log_loss", cv=2).fit(X, LABELS)
    assert search.best_params_["estimator__lr"] == 0.05
    assert search.best_estimator_.net_.callbacks_[0][1].patience == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"callbacks": [callbacks.GradientNormClipping(1)]}, "each step's gradients"),
        ({"callbacks": [callbacks.Freezer("first.*")]}, "builds and starts its own"),
        ({"callbacks": [callbacks.ProgressBar()]}, "verbose=1"),
        ({"callbacks": [callbacks.LRScheduler(step_every="batch")]}, "step_every='epoch'"),
        ({"callbacks": [callbacks.EpochScoring("r2", use_caching=False)]}, "use_caching=True"),
        ({"callbacks": [callbacks.BatchScoring("r2", use_caching=False)]}, "use_caching=True"),
        ({"callbacks": [callbacks.EarlyStopping]}, "callback objects"),
        ({"lr": -1}, "lr must"),
        ({"n_jobs": 0}, "n_jobs must"),
    ],
)
def test_what_would_not_work_is_refused(settings, message):
    net = TabularNetClassifier(**settings)
    with pytest.raises(ValueError, match=message):
        fit(net)
    assert not [name for name in vars(net) if name.endswith("_")]


def test_callbacks_need_rows_to_hold_out():
    net = TabularNetRegressor(callbacks=[callbacks.EarlyStopping()])
    with pytest.raises(ValueError, match="4 rows are too few"):
        fit(net, X[:4], VALUES[:4])


def test_a_net_with_callbacks_can_be_saved_during_and_after_training(tmp_path):
    skops = pytest.importorskip("skops.io")
    saving = callbacks.Checkpoint(dirname=tmp_path, f_pickle="net.pkl")
    RGPRClassifier(TabularNetClassifier(**QUICK, callbacks=[saving])).fit(X, LABELS)
    assert pickle.loads((tmp_path / "net.pkl").read_bytes()).score(X, LABELS) > 0.8
    net = fit(
        TabularNetClassifier(**QUICK, callbacks=[callbacks.LRScheduler("StepLR", step_size=9)])
    )
    saved = skops.dumps(net)
    twin = skops.loads(saved, trusted=skops.get_untrusted_types(data=saved))
    assert_array_equal(twin.predict_proba(X), net.predict_proba(X))


def test_a_change_to_one_net_does_not_reach_the_file_of_its_copy():
    net = fit(TabularNetRegressor(**QUICK), X, VALUES)
    twin, state = copy.deepcopy(net), net.__getstate__()
    net.module_.scale_outputs(2.0)
    assert_array_equal(pickle.loads(pickle.dumps(twin)).predict(X), twin.predict(X))
    assert state


def test_n_jobs_sets_the_threads_for_the_training_alone(monkeypatch):
    seen, step, before = set(), Adam.step, torch.get_num_threads()
    monkeypatch.setattr(
        Adam, "step", lambda *args: seen.add(torch.get_num_threads()) or step(*args)
    )
    assert fit(TabularNetClassifier(**QUICK, n_jobs=3)).score(X, LABELS) > 0.9
    assert (seen, torch.get_num_threads()) == ({3}, before)


def test_saved_parameters_make_an_unfitted_net_predict_raw_rows(case, tmp_path):
    net, y = case
    files = {"f_params": tmp_path / "net.pt", "f_history": tmp_path / "history.json"}
    with pytest.raises(NotInitializedError):
        net.save_params(**files)
    fit(net, X, y).save_params(**files)
    for other in (type(net)().initialize(), fit(clone(net), NOISE, y)):
        other.load_params(**files)
        assert_array_equal(other.predict(X), net.predict(X))
        assert other.history == net.history
    assert torch.equal(torch.load(files["f_params"])["last.weight"], net.module_.last.weight)


def test_the_wrong_file_is_refused():
    net, own, bare = fit(TabularNetClassifier(**QUICK)), io.BytesIO(), io.BytesIO()
    net.save_params(own)
    torch.save(net.module_.state_dict(), bare)
    with pytest.raises(ValueError, match="holds a TabularNetClassifier"):
        TabularNetRegressor().load_params(io.BytesIO(own.getvalue()))
    with pytest.raises(ValueError, match="not how the columns are read"):
        net.load_params(io.BytesIO(bare.getvalue()))
    with pytest.raises(ValueError, match="skops"):
        net.save_params(own, use_safetensors=True)
