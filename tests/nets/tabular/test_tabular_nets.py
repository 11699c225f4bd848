import copy
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, log_softmax
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks
from skorch import NeuralNet
from skorch.exceptions import DeviceWarning

from sklaplace import _progress as progress
from sklaplace._network.adam import Adam
from sklaplace.nets import TabularNetClassifier, TabularNetRegressor

QUICK = {"max_epochs": 30, "n_members": 2, "width": 8}


def fit(net, X, y, seed=0, **params):
    torch.manual_seed(seed)
    return net.fit(X, y, **params)


def table(n=60, d=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, X[:, 0] + 0.1 * rng.normal(size=n)


@pytest.fixture(params=[TabularNetClassifier, TabularNetRegressor])
def case(request):
    X, y = table()
    if request.param is TabularNetClassifier:
        y = np.where(y > 0, "yes", "no")
    return request.param(**QUICK), X, y


class SeededClassifier(TabularNetClassifier):
    def fit(self, X, y, sample_weight=None):
        torch.manual_seed(0)
        return super().fit(X, y, sample_weight)


class SeededRegressor(TabularNetRegressor):
    def fit(self, X, y, sample_weight=None):
        torch.manual_seed(0)
        return super().fit(X, y, sample_weight)


@pytest.mark.thorough
@parametrize_with_checks(
    [SeededClassifier(max_epochs=15, width=16), SeededRegressor(max_epochs=15, width=16)],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": "training is stochastic"
        for kind in ("dense", "sparse")
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_probabilities_approach_the_true_ones():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 8))
    truth = expit(2 * X[:, 0] * X[:, 1] + X[:, 2])
    y = rng.random(3000) < truth
    net = fit(TabularNetClassifier(), X[:800], y[:800])
    assert np.abs(net.predict_proba(X[800:])[:, 1] - truth[800:]).mean() < 0.07


def test_random_labels_are_not_learnt():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1300, 10)), rng.integers(2, size=1300)
    net = fit(TabularNetClassifier(), X[:300], y[:300])
    assert np.abs(net.predict_proba(X[300:]) - 0.5).mean() < 0.06
    rows, logits = net._out_of_fold.positions, net._out_of_fold.outputs
    loss = -log_softmax(logits, axis=1)[np.arange(len(rows)), y[rows]].mean()
    assert loss == pytest.approx(np.log(2), abs=0.03)


def test_mean_and_noise_approach_the_true_ones():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, size=(3000, 3))
    mean, deviation = np.sin(2 * X[:, 0]) + (X[:, 1] > 0), 0.2 * np.exp(X[:, 2] / 2)
    y = mean + deviation * rng.normal(size=3000)
    net = fit(TabularNetRegressor(), X[:1000], y[:1000])
    assert np.sqrt(np.mean((net.predict(X[1000:]) - mean[1000:]) ** 2)) < 0.15
    log_variance = net.noise_module_(torch.tensor(net._encode(X))).detach().numpy()[:, 0]
    found = np.exp(log_variance / 2) * net.target_scale_
    assert np.median(np.abs(np.log(found / deviation))) < 0.2

    folds = net._out_of_fold
    errors = net.target_offset_ + net.target_scale_ * folds.outputs[:, 0] - y[folds.positions]
    errors *= folds.shrinkage
    assert errors.std() == pytest.approx((net.predict(X[1000:]) - y[1000:]).std(), rel=0.15)
    squares = (errors / net.target_scale_) ** 2 / np.exp(folds.log_variance[:, 0])
    assert squares.mean() == pytest.approx(1)


def test_weights_set_the_weighted_mean_and_frequency():
    X, y = np.zeros((200, 1)), np.arange(200) % 2
    weights = 1 + 3.0 * y
    regressor = fit(TabularNetRegressor(), X, y, sample_weight=weights)
    classifier = fit(TabularNetClassifier(), X, y, sample_weight=weights)
    assert regressor.predict(X[:1]) == pytest.approx([0.8], abs=0.02)
    assert classifier.predict_proba(X[:1])[0] == pytest.approx([0.2, 0.8], abs=0.02)


def test_rows_of_weight_zero_are_dropped(case):
    net, X, y = case
    kept = np.arange(len(X)) % 3 > 0
    spoilt = np.where(kept[:, None], X, 1e200)
    weighted = fit(clone(net), spoilt, y, sample_weight=kept)
    dropped = fit(net, X[kept], y[kept])
    torch.testing.assert_close(weighted.forward(X), dropped.forward(X))
    assert np.array_equal(
        weighted._out_of_fold.positions, np.flatnonzero(kept)[dropped._out_of_fold.positions]
    )


@pytest.mark.parametrize(("offset", "scale"), [(1e6, 1), (0, 1e-6), (0, 1e200)])
def test_predictions_follow_the_units_of_the_target(offset, scale):
    X, y = table()
    plain = fit(TabularNetRegressor(**QUICK), X, y).predict(X)
    moved = fit(TabularNetRegressor(**QUICK), X, offset + scale * y).predict(X)
    np.testing.assert_allclose((moved - offset) / scale, plain, atol=1e-3)


def test_several_targets_with_a_constant_one():
    X, y = table(150)
    Y = np.column_stack([y, np.full(150, 3e-7), 1e4 * X[:, 1]])
    predicted = fit(TabularNetRegressor(), X, Y).predict(X)
    assert (predicted[:, 1] == 3e-7).all()
    assert ((predicted - Y).std(axis=0) <= 0.2 * Y.std(axis=0)).all()


@pytest.mark.parametrize("shape", [(2, 1), (5, 2), (6, 400)])
def test_tiny_and_wide_tables(case, shape):
    X = np.random.default_rng(0).normal(size=shape)
    assert fit(case[0], X, np.arange(shape[0]) % 2).forward(X).isfinite().all()


def test_raw_frame_and_columns_that_training_never_saw():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"hue": rng.choice(["red", "blue"], 80), "size": rng.normal(size=80)})
    frame["constant"] = 7.0
    with config_context(transform_output="pandas"):
        net = fit(TabularNetClassifier(**QUICK), frame, frame["hue"] == "red")
        assert net.score(frame, frame["hue"] == "red") == 1
    dead = np.flatnonzero(~net._encode(frame).any(axis=0))
    assert len(dead) == 3
    assert not net.module_.first.weight[:, dead].any()
    assert net.feature_names_in_.tolist() == ["hue", "size", "constant"]


def test_module_is_linear_far_away_and_its_rows_are_independent(case):
    net = fit(*case)
    rows = torch.tensor(net._encode(case[1]))
    torch.testing.assert_close(net.module_(rows)[:1], net.module_(rows[:1]))
    slope = net.module_(1e8 * rows) / 1e8
    torch.testing.assert_close(net.module_(1e30 * rows) / 1e30, slope, atol=1e-6, rtol=1e-5)
    assert slope.abs().max() > 1e-3


def test_overflow_names_the_rows(case):
    net, X, y = case
    fit(net, X, y).module_.first.weight.data *= 1e20
    with pytest.raises(ValueError, match=r"overflows.*\[1\]"):
        net.predict(X[:2] * [[1], [1e300]])


def test_result_depends_on_the_seed_and_not_on_threads(case):
    net, X, y = case
    first = fit(clone(net), X, y).forward(X)
    torch.set_num_threads(2)
    try:
        with torch.no_grad():
            fit(net, X, y)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert torch.equal(net.forward(X), first)
    assert not torch.equal(fit(net, X, y, seed=1).forward(X), first)
    assert torch.tensor(1e-30) * 1e-10 > 0  # Denormal numbers are back.


def test_the_default_dtype_changes_nothing(case):
    net, X, y = case
    expected = fit(net.set_params(device="cpu"), X, y).forward(X)
    torch.set_default_dtype(torch.float64)
    try:
        found = fit(net, X, y).forward(X)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(found, expected)


def test_parameters_survive_fitting_and_copying(case):
    net, X, y = case
    expected = QUICK | {"verbose": 0, "device": "auto", "callbacks": None, "optimizer": None}
    expected |= {
        "optimizer__rho": "auto",
        "optimizer__adaptive": False,
        "encoder": None,
        "cv": None,
        "lr": "auto",
        "partners": True,
        "monotonic_cst": None,
        "n_jobs": None,
    }
    if isinstance(net, TabularNetClassifier):
        expected["class_weight"] = None
    else:
        expected |= {"drop_wild_targets": True, "exposure": None}
    fit(net, X, y)
    assert isinstance(net, NeuralNet)
    assert net.get_params() == clone(net).get_params() == expected
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert twin.get_params() == expected
        assert torch.equal(twin.forward(X), net.forward(X))
    with pytest.raises(NotFittedError):
        clone(net).predict(X)
    search = GridSearchCV(net, {"width": [3]}, cv=2).fit(X, y)
    n_members = 2 + isinstance(net, TabularNetRegressor)  # Ridge joins them on this linear table.
    assert search.best_estimator_.module_.last.in_features == n_members * 3


def test_a_net_saved_on_an_absent_gpu_loads_on_the_cpu(case, monkeypatch):
    net = fit(*case)
    monkeypatch.setattr("sklaplace._saving.plain._gpu_name", lambda device: "cuda:99")
    with pytest.warns(DeviceWarning, match="CPU"):
        loaded = pickle.loads(pickle.dumps(net))
    assert torch.equal(loaded.forward(case[1]), net.forward(case[1]))


@pytest.mark.parametrize(
    ("name", "value"),
    [("width", 0), ("n_members", 1.5), ("max_epochs", "x"), ("device", "x"), ("device", "cuda:99")],
)
def test_bad_parameters_are_named(case, name, value):
    net, X, y = case
    with pytest.raises(ValueError, match=name):
        net.set_params(**{name: value}).fit(X, y)


def test_skorch_settings_are_refused_and_not_ignored(case):
    net = case[0]
    for name in ("train_split", "batch_size", "optimizer__weight_decay", "module__width"):
        with pytest.raises(TypeError, match=name):
            type(net)(**{name: None})
        with pytest.raises(ValueError, match="Invalid parameter"):
            net.set_params(**{name: None})
    assert not hasattr(net, "partial_fit")
    with pytest.raises(NotImplementedError, match="call fit"):
        net.fit_loop(*case[1:])


def test_interruption_and_divergence_leave_the_net_as_it_was(case, monkeypatch):
    net, X, y = case
    before = fit(net, X, y).forward(X)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Adam, "step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        net.fit(X[:, :2], y)
    monkeypatch.setattr(Adam, "step", lambda self, *_: self._parameters.fill_(torch.nan))
    with pytest.raises(ValueError, match="diverged"):
        net.fit(X[:, :2], y)
    assert torch.equal(net.forward(X), before)


def test_silent_unless_verbose(case, capsys, monkeypatch):
    monkeypatch.setattr(progress, "tqdm", partial(progress.tqdm, mininterval=0, miniters=1))
    net, X, y = case
    fit(net, X, y)
    assert capsys.readouterr() == ("", "")
    fit(net.set_params(verbose=1), X, y)
    assert "38/38" in capsys.readouterr().err


def test_a_dask_frame_is_the_same_as_an_array(case):
    net, X, y = case
    frame = pytest.importorskip("dask.dataframe").from_array(X, chunksize=50)
    assert torch.equal(fit(clone(net), frame, y).forward(X), fit(net, X, y).forward(X))
