"""``monotonic_cst``: the promise on dense sweeps, what can still be learnt, and the errors."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy.optimize import lsq_linear
from scipy.special import expit
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.tree import DecisionTreeRegressor
from skorch.callbacks import EarlyStopping

import sklaplace
from sklaplace.nets import SAM, FisherPenalty, TabularNetClassifier, TabularNetRegressor
from sklaplace.nets._tabular import ridge
from sklaplace.nets._tabular.embedding import embed
from sklaplace.nets._tabular.members import Members
from sklaplace.nets._tabular.monotone import Monotone
from sklaplace.nets._tabular.trees import in_order
from sklaplace.preprocessing import TabularEncoder

QUICK = {"max_epochs": 12, "n_members": 2, "width": 8}
SIGNS = {"up": 1, "down": -1}
FAR = np.logspace(0.5, 12, 24)
#: Dense within the training range, and then out to a trillion on both sides.
SWEEP = np.unique(np.r_[-FAR, np.linspace(-3, 3, 121).round(2), FAR])


def table(seed, n=300):
    """Return rows, and a signal that goes against the constraints in places and has a spike."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(-2, 2, (n, 3)), columns=["up", "down", "free"])
    X["up"] = np.where(rng.random(n) < 0.1, 0.5, X["up"].round(2))
    X["kind"] = rng.choice(["p", "q", "r"], n)
    signal = X.up + np.sin(4 * X.up) - 3 * (X.up == 0.5) + X.down * X.free - (X.down > 0)
    signal += 2 * (X.free > 1) + (X.kind == "p") * X.up + rng.normal(size=n) * expit(X.free)
    X.loc[rng.random(n) < 0.05, "down"] = np.nan
    return X, signal.to_numpy()


def fitted(kind, X, y, monotonic_cst=SIGNS, **params):
    torch.manual_seed(0)
    return kind(monotonic_cst=monotonic_cst, **QUICK | params).fit(X, y)


def sweep(predict, rows, column, values):
    """Return the predictions as ``(values, rows, outputs)``."""
    swept = rows.iloc[np.tile(np.arange(len(rows)), len(values))].reset_index(drop=True)
    swept[column] = pd.Series(values).repeat(len(rows)).reset_index(drop=True)
    return predict(swept).reshape(len(values), len(rows), -1)


def assert_rises(paths):
    assert (np.diff(paths, axis=0) >= -1e-11 * (1 + abs(paths[1:]) + abs(paths[:-1]))).all()
    assert (paths[-1] > paths[0]).any()


def assert_monotone(predict, X):
    """Sweep some training rows, and the same with their other columns far away or unfamiliar."""
    rng, rows = np.random.default_rng(0), X[:8]
    far = rows.assign(
        **{name: rows[name] * 10 ** rng.uniform(0, 3, 8) for name in ("up", "down", "free")}
    )
    rows = pd.concat([rows, far, rows[:2].assign(kind="new", free=np.nan)])
    for column, sign in SIGNS.items():
        assert_rises(sign * sweep(predict, rows, column, SWEEP))


def logit_of(net):
    return lambda X: np.diff(net.forward(X).numpy(), axis=1)


TARGETS = {
    "real": lambda signal: signal,
    "positive": lambda signal: np.exp(signal / 2) * (signal > -2),
    "two": lambda signal: np.column_stack([signal, np.exp(signal / 3)]),
    "classes": lambda signal: np.where(signal > 0, "yes", "no"),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in (1, 2, 3))]
)
def test_it_holds_for_every_row_and_far_beyond_the_range(seed, target, monkeypatch):
    def evenly(loss, means, least_gain=0):  # So that the ridge and both kinds of tree take part.
        return np.full(len(means), 1 / len(means))

    monkeypatch.setattr("sklaplace.nets._tabular.partnership.earned_shares", evenly)
    X, signal = table(seed)
    classes = target == "classes"
    net = fitted(
        TabularNetClassifier if classes else TabularNetRegressor, X, TARGETS[target](signal)
    )
    assert len(net.partners_.trees) == 2
    assert len(net.module_.second) == (2 if classes else 3)
    assert_monotone(logit_of(net) if classes else net.predict, X)
    if classes:
        assert_monotone(lambda rows: net.predict_proba(rows)[:, 1], X)
    else:
        np.testing.assert_allclose(net.predict(X).sum(0), TARGETS[target](signal).sum(0))


def test_the_trees_offset_is_bounded():
    X, signal = table(0)
    net = fitted(TabularNetRegressor, X, signal)
    offsets = sweep(lambda rows: net.partners_(net._encode(rows)), X[:8], "up", SWEEP)
    assert 0 < abs(offsets).max() < 10


@pytest.mark.parametrize(
    "name",
    ["RGPR", *(pytest.param(it, marks=pytest.mark.thorough) for it in ("MAP", "DeepEnsemble"))],
)
def test_regressors_around_the_net_keep_it_piles_included(name):
    X, signal = table(1, 200)
    net = TabularNetRegressor(monotonic_cst=SIGNS, **QUICK)
    options = {"n_estimators": 2} if name == "DeepEnsemble" else {}
    model = getattr(sklaplace, f"{name}Regressor")(net, **options).fit(X, signal.clip(-1.5, 2.5))
    assert_monotone(model.predict, X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


def test_a_posterior_keeps_the_logits_mean_and_the_decision():
    X, signal = table(2, 200)
    net = TabularNetClassifier(monotonic_cst=SIGNS, **QUICK)
    plain, model = (
        kind(net).fit(X, signal > 0) for kind in (sklaplace.MAPClassifier, sklaplace.RGPRClassifier)
    )
    assert_monotone(lambda rows: plain.predict_proba(rows)[:, 1], X)
    assert_monotone(lambda rows: np.diff(model.predict_latent(rows).mean, axis=1), X)
    assert_rises(1.0 * sweep(model.predict, X[:20], "up", SWEEP[abs(SWEEP) < 1e4]))


@pytest.mark.thorough
def test_an_ensembles_probabilities_keep_it():
    X, signal = table(2, 200)
    net = TabularNetClassifier(monotonic_cst=SIGNS, **QUICK)
    model = sklaplace.DeepEnsembleClassifier(net, n_estimators=2).fit(X, signal > 0)
    assert_monotone(lambda rows: model.predict_proba(rows)[:, 1], X)


def test_it_holds_under_other_ways_of_training():
    X, signal = table(3, 150)
    callbacks = [FisherPenalty(), EarlyStopping(patience=2, load_best=True)]
    net = fitted(TabularNetRegressor, X, signal, optimizer=SAM, callbacks=callbacks, max_epochs=5)
    assert_monotone(net.predict, X)


def test_it_holds_under_an_exposure_which_itself_takes_none():
    (X, signal), rng = table(0), np.random.default_rng(1)
    X.insert(0, "years", rng.uniform(0.1, 2, len(X)))
    y = rng.poisson(X.years * np.exp(signal / 3))
    net = TabularNetRegressor(exposure="years", monotonic_cst=SIGNS, **QUICK)
    assert_monotone(sklaplace.LaplaceRegressor(net).fit(X, y).predict, X)
    with pytest.raises(ValueError, match="constrains the exposure"):
        net.set_params(monotonic_cst={"years": -1}).fit(X, y)


def test_rows_that_recur_are_not_recalled(monkeypatch):
    monkeypatch.setattr("sklaplace.nets._tabular.recall._LEAST_GAIN", -np.inf)
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"up": rng.integers(0, 12, 400), "free": rng.integers(0, 6, 400)})
    y = X.up / 4 + rng.normal(size=(12, 6))[X.up, X.free] + 0.05 * rng.normal(size=400)
    assert fitted(TabularNetRegressor, X, y, None).partners_.recall is not None
    net = fitted(TabularNetRegressor, X, y, {"up": 1})
    assert_rises(sweep(net.predict, X[:20], "up", np.arange(-2, 14, 0.5)))


LEVELS = ["none", "low", "Low", "unknown", "high", "never seen", "top"]
DAYS = pd.date_range("2020-01-01", periods=800)
GRADES = pd.Series(LEVELS, dtype=pd.CategoricalDtype(LEVELS, ordered=True))
#: For each kind of column: its training values in order, and the values to sweep.
COLUMNS = {
    "dates": (DAYS, pd.date_range("2019-10-01", periods=1100)),
    "dates as text": (DAYS.strftime("%Y-%m-%d"),) * 2,
    "ordered levels": (GRADES[GRADES != "never seen"], GRADES),
    "two levels": (GRADES[:2],) * 2,
    "booleans": ([False, True],) * 2,
    "row numbers": (np.arange(300), np.arange(-50, 400)),
    "limits": (
        ["<1", *map(str, range(1, 30)), ">30"],
        ["<1", *map(str, range(1, 30)), ">30", "31"],
    ),
    "codes": ([f"{i:03}" for i in range(40)],) * 2,
    "a long tail": (np.exp(np.linspace(-2, 2, 300) ** 3), np.r_[-FAR[::-1], 0, 1, FAR]),
    "seldom not zero": (np.r_[np.zeros(290), 1:11], np.arange(-5, 30)),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_it_holds_however_a_column_is_read(name):
    values, swept = map(pd.Series, COLUMNS[name])
    rng, at = np.random.default_rng(0), np.arange(300) * len(values) // 300
    X = pd.DataFrame({"x": values.iloc[at].reset_index(drop=True), "z": rng.normal(size=300)})
    y = 6 * at / len(values) + X.z + 2 * (at % 7 == 3) + rng.normal(size=len(values))[at]
    net = fitted(TabularNetRegressor, X, y, {"x": 1})
    assert sum(it.startswith("x") for it in net.encoder_.get_feature_names_out()) == 1
    assert_rises(sweep(net.predict, X[::40], "x", swept))


def test_a_placeholder_keeps_its_place_in_the_order_and_is_doubted():
    X, signal = table(0)
    X.loc[:14, "up"] = -999
    model = sklaplace.LaplaceRegressor(TabularNetRegressor(monotonic_cst=SIGNS, **QUICK))
    with pytest.warns(UserWarning, match="Training reads it as a gap .* monotonic_cst"):
        model.fit(X, signal)
    assert_rises(sweep(model.predict, X[:20], "up", np.sort(np.r_[SWEEP, -1000, -999, -998])))
    at_end, coded = (X[:20].assign(up=value) for value in (-2, -999))
    np.testing.assert_allclose(model.predict(coded), model.predict(at_end))
    assert (model.predict_latent(coded).variance > 10 * model.predict_latent(at_end).variance).all()


def test_ordered_levels_need_none_of_the_encoders_switches_and_may_come_from_polars():
    rng = np.random.default_rng(0)
    at, levels = rng.integers(0, 4, 120), ["d", "b", "c", "a"]
    X = pl.DataFrame({"x": pl.Series(np.array(levels)[at], dtype=pl.Enum(levels))})
    encoder = TabularEncoder(parse_text=False, target_encoding=False)
    net = fitted(TabularNetRegressor, X, np.array([3, 1, 2, 0])[at], [-1], encoder=encoder)
    assert_rises(-net.predict(pl.DataFrame({"x": pl.Series(levels, dtype=pl.Enum(levels))})))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "truth",
    [
        lambda a, b, c: np.exp(a) + np.exp(b) + c,
        lambda a, b, c: -np.exp(-(a + b) / 2) + c**2,
        lambda a, b, c: expit(3 * (a + b)),
        lambda a, b, c: a * expit(3 * c) + b * expit(-3 * c),
        lambda a, b, c: np.minimum(a, b) + np.sin(2 * c),
        lambda a, b, c: (a + 2) * (b + 2),
    ],
    ids=["convex", "concave", "S", "slopes that vary", "minimum", "product"],
)
def test_the_network_alone_learns_every_shape(truth):
    X = np.random.default_rng(0).uniform(-2, 2, (2000, 3))
    y = truth(*X.T)
    torch.manual_seed(0)
    net = TabularNetRegressor(monotonic_cst=[1, 1, 0], partners=False).fit(X[:1000], y[:1000])
    assert net.score(X[1000:], y[1000:]) > 0.99


@pytest.mark.thorough
def test_every_spelling_gives_one_fit_and_zeros_give_the_free_one():
    X, signal = table(0, 60)

    def means(monotonic_cst):
        return fitted(TabularNetRegressor, X, signal, monotonic_cst, max_epochs=2).predict(X)

    named, free = means(SIGNS), means(None)
    assert not np.allclose(named, free)
    by_label = pd.Series({"kind": 0, "free": 0, "down": -1, "up": 1})
    for same in ({0: 1, -3: -1, "kind": 0}, np.array([1.0, -1, 0, 0]), by_label):
        np.testing.assert_array_equal(means(same), named)
    for same in ({}, {"kind": 0}, np.zeros(4)):
        np.testing.assert_array_equal(means(same), free)
    assert clone(TabularNetClassifier(monotonic_cst=SIGNS)).monotonic_cst == SIGNS


@pytest.mark.parametrize(
    ("monotonic_cst", "message"),
    [
        ({"kind": 1}, "column 'kind', which is read as categories with no order"),
        ({"upp": 1}, "monotonic_cst holds 'upp', but X has"),
        ({4: 1}, "monotonic_cst holds 4"),
        ({"up": 2}, "got 2 for column 'up'"),
        ({"up": "increasing"}, "got 'increasing' for column 'up'"),
        ({"up": 1, 0: -1}, "column 'up' twice"),
        ([1, 0], "each of the 4 columns"),
        ("up", "must be a dict"),
        ([1, 0, np.nan, 0], "got nan for column 'free'"),
    ],
)
def test_bad_constraints_are_refused(monotonic_cst, message):
    with pytest.raises(ValueError, match=message):
        fitted(TabularNetRegressor, *table(0, 40), monotonic_cst)


def test_three_classes_are_refused():
    with pytest.raises(ValueError, match="needs two classes, and y has 3"):
        fitted(TabularNetClassifier, table(0, 60)[0], np.arange(60) % 3)


@pytest.mark.parametrize(
    "name",
    [it for it in sklaplace.__all__ if it.startswith(("SWAG", "Residual", "DeepKernel", "DUQ"))],
)
def test_methods_that_move_the_mean_refuse(name):
    (X, signal), classes = table(0, 60), name.endswith("Classifier")
    y = signal > 0 if classes else signal
    net = fitted(TabularNetClassifier if classes else TabularNetRegressor, X, y, max_epochs=1)
    for given in (clone(net), FrozenEstimator(net)):
        with pytest.raises(ValueError, match=f"{name} changes .* cannot keep monotonic_cst"):
            getattr(sklaplace, name)(given).fit(X, y)


@pytest.fixture
def members():
    """Return members with large weights at random, their rows as they take them, and raw."""
    torch.manual_seed(0)
    X = np.random.default_rng(0).normal(size=(50, 3))
    embedded = embed(X, X[:, :1], np.ones(3, bool), 6, torch.device("cpu"))
    members = Members(embedded, 3, 7, 2, 1, Monotone(np.array([1, -1, 0]), np.ones(1)))
    members.parameters.normal_()
    members.keep_monotone()
    return members, embedded.inputs.expand(3, -1, -1), X


def test_the_backward_pass_is_autograds(members):
    members, rows, _ = members
    outputs = members(rows)
    seed = torch.randn_like(outputs)
    expected = torch.cat(
        [it.flatten() for it in torch.autograd.grad(outputs, members.tensors, seed)]
    )
    torch.testing.assert_close(members.backward(seed.clone()), expected, rtol=1e-3, atol=1e-2)


def test_any_weights_merge_into_the_same_monotone_function(members):
    members, rows, X = members
    module = members.merged(3).requires_grad_(False)
    expected = members(rows)[:, 0].mean(0).detach().double()
    torch.testing.assert_close(module(torch.tensor(X))[:, 0], expected, rtol=1e-4, atol=1e-3)
    for column, sign in enumerate((1, -1)):
        paths = sweep(lambda it: module(torch.tensor(it.values)), pd.DataFrame(X), column, SWEEP)
        assert_rises(sign * paths.numpy())


@pytest.mark.parametrize("shape", [(60, 5), (12, 20)])
def test_the_ridge_is_the_best_that_keeps_the_signs(shape, monkeypatch):
    monkeypatch.setattr(ridge, "_PENALTIES", np.array([2.0]))
    rng, (n, d) = np.random.default_rng(0), shape
    X, signs = rng.normal(size=shape) + rng.normal(size=(n, 1)), np.r_[1, -1, -1, 1, [0] * (d - 4)]
    y, folds = X.sum(axis=1, keepdims=True), [(np.arange(n) > 2, np.arange(3))]
    slope = ridge._fit_ridge(X, y, np.ones(n), folds, signs).slope[:, 0]
    design = np.vstack([X - X.mean(0), np.sqrt(2) * np.eye(d)])
    bounds = np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf)
    best = lsq_linear(design, np.r_[y[:, 0] - y.mean(), np.zeros(d)], bounds, "bvls")
    assert best.active_mask.any()
    np.testing.assert_allclose(slope, best.x, atol=1e-8)


def test_any_trees_values_are_put_in_order_and_ordered_ones_stay():
    rng = np.random.default_rng(0)
    X, signs = rng.uniform(-3, 3, (300, 3)), np.array([1, -1, 0])
    tree = DecisionTreeRegressor(random_state=0).fit(X, X[:, 0] - X[:, 1] + rng.normal(size=300))
    values = in_order(tree.tree_, rng.normal(size=(tree.tree_.node_count, 2)), signs)
    for column in (0, 1):
        paths = sweep(lambda it: values[tree.apply(it.values)], pd.DataFrame(X), column, SWEEP)
        assert_rises(signs[column] * paths)
    own = tree.set_params(monotonic_cst=signs).fit(X, X[:, 0] + rng.normal(size=300)).tree_
    np.testing.assert_allclose(in_order(own, own.value[..., 0], signs), own.value[..., 0])
