"""Class weights reach training, the curvature and all tuning, exactly once."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.utils.class_weight import compute_sample_weight
from torch import nn

import sklaplace
from sklaplace import (
    DeepEnsembleClassifier,
    DeepKernelClassifier,
    DUQClassifier,
    LaplaceClassifier,
    MAPClassifier,
    ResidualGPClassifier,
    RGPRClassifier,
)
from sklaplace.nets import freeze
from tests.reference import DenseLaplace, diagonals
from tests.support import ALL, MLP, everything, make_data, make_net, quick_builtin

X, y = make_data(n=40)
NEW, NEW_Y = make_data(n=20, seed=1)
WEIGHT = {0: 2, 1: 8}  # Powers of two, so that no rounding differs.
ROW_WEIGHTS = compute_sample_weight(WEIGHT, y)
CLASSIFIERS = [
    kind
    for name in sklaplace.__all__
    if hasattr(kind := getattr(sklaplace, name), "predict") and is_classifier(kind())
]
SMALL = {"n_iterates": 3, "steps_per_iterate": 2, "n_estimators": 2, "n_inducing": 8, "max_iter": 2}


def small(kind, **params):
    model, params = kind(), SMALL | {"estimator": make_net(max_epochs=3), "memory": None} | params
    return model.set_params(**{key: params[key] for key in params.keys() & model.get_params()})


def builtin(**params):
    return quick_builtin(True).set_params(max_epochs=3, **params)


def assert_same(model, other):
    assert_allclose(everything(model, NEW), everything(other, NEW), rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_it_multiplies_sample_weight(kind):
    counts = 1 + np.arange(len(y)) % 3
    model = small(kind, class_weight=WEIGHT).fit(X, y, counts)
    assert_same(model, small(kind).fit(X, y, counts * ROW_WEIGHTS))


def test_balanced_is_scikit_learns_and_the_posterior_is_the_references():
    counts, labels = np.arange(len(y)) % 3, np.array(["a", "b", "c"])[y]
    model = small(LaplaceClassifier, class_weight="balanced", prior_precision=1.0)
    model.fit(X, labels, counts)
    factors = compute_sample_weight("balanced", y, indices=np.repeat(np.arange(len(y)), counts))
    dense = DenseLaplace(model.net_.module_, X, y, ALL, 1.0, weights=counts * factors)
    assert_allclose(model.predict_latent(NEW).variance, diagonals(dense.latent(NEW)[1]), 1e-7)


def rare(n, seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(n, 1))
    return rows, (rng.uniform(size=n) < expit(rows[:, 0] - 3)).astype(int)


def linear_net():
    options = {"batch_size": -1, "lr": 0.2, "max_epochs": 120}
    return make_net("one_logit", lambda: nn.Linear(1, 1, dtype=torch.float64), **options)


def test_weights_of_at_most_one_give_a_cautious_posterior():
    """The variance covers that of scikit-learn's estimate over new samples, and not by far."""
    weight, (rows, labels) = {0: 1 / 15}, rare(600, 0)
    regression = LogisticRegression(C=1e6, class_weight=weight)
    model = LaplaceClassifier(linear_net(), class_weight=weight, prior_precision=1e-6)
    mean, variance = model.fit(rows, labels).predict_latent([[1.0]])
    assert_allclose(mean[0], regression.fit(rows, labels).decision_function([[1.0]]), atol=0.02)
    logits = [regression.fit(*rare(600, seed)).decision_function([[1.0]]) for seed in range(100)]
    assert 1 < variance.item() / np.var(logits) < 3.5


def test_tuning_on_validation_rows_does_not_undo_it():
    """The process corrects the logits on X_val, and would learn that class 1 is rare."""
    (rows, labels), (X_val, y_val), (new, truth) = rare(500, 0), rare(500, 1), rare(4000, 2)
    model = ResidualGPClassifier(linear_net(), class_weight="balanced", n_inducing=8, max_iter=20)
    found = model.fit(rows, labels, X_val=X_val, y_val=y_val).predict_proba(new)[:, 1]
    balanced = np.average(found, weights=compute_sample_weight("balanced", truth))
    assert balanced == pytest.approx(0.5, abs=0.08)


def test_validation_rows_count_as_if_they_were_repeated():
    repeats = np.repeat(np.arange(len(NEW)), compute_sample_weight(WEIGHT, NEW_Y).astype(int))
    model = small(LaplaceClassifier, prior_precision="nll")
    plain = clone(model).fit(X, y, ROW_WEIGHTS, X_val=NEW[repeats], y_val=NEW_Y[repeats])
    model.set_params(class_weight=WEIGHT).fit(X, y, X_val=NEW, y_val=NEW_Y)
    assert_allclose(model.predict_proba(NEW), plain.predict_proba(NEW), atol=1e-5)


def test_wherever_it_is_set_it_counts_once_and_the_outermost_holds():
    other, data = {2: 5}, {"X": X, "y": y, "X_val": NEW, "y_val": NEW_Y}
    expected = RGPRClassifier(builtin(), class_weight=WEIGHT).fit(**data)
    base = LaplaceClassifier(builtin(), class_weight=WEIGHT).fit(**data)
    for model in (
        RGPRClassifier(base),
        RGPRClassifier(FrozenEstimator(pickle.loads(pickle.dumps(base)))),
        RGPRClassifier(builtin(class_weight=WEIGHT)),
        RGPRClassifier(FrozenEstimator(pickle.loads(pickle.dumps(base.net_)))),
        RGPRClassifier(LaplaceClassifier(builtin(class_weight=other), class_weight=WEIGHT)),
        RGPRClassifier(clone(base).set_params(class_weight=other), class_weight=WEIGHT),
    ):
        assert_same(model.fit(**data), expected)


def test_an_ensembles_members_get_it_once():
    expected = small(DeepEnsembleClassifier).fit(X, y, ROW_WEIGHTS)
    for own, members in ((None, WEIGHT), (WEIGHT, {2: 5})):
        member = small(MAPClassifier, class_weight=members)
        model = small(DeepEnsembleClassifier, estimator=member, class_weight=own)
        assert_same(model.fit(X, y), expected)


def test_a_builtin_net_has_it_by_itself_and_remembers_it_when_frozen():
    nets = [builtin(class_weight=WEIGHT), builtin()]
    for net, weights in zip(nets, (None, ROW_WEIGHTS), strict=True):
        torch.manual_seed(0)
        net.fit(X, y, weights)
    assert_array_equal(*(net.predict_proba(NEW) for net in nets))
    first, second = (LaplaceClassifier(FrozenEstimator(net)) for net in nets)
    assert_same(first.fit(X, y), second.fit(X, y, ROW_WEIGHTS))


def test_rows_in_parts_get_the_weights_that_the_frozen_net_was_trained_with():
    net = small(MAPClassifier, class_weight=WEIGHT).fit(X, y).net_
    model = LaplaceClassifier(FrozenEstimator(net), prior_precision=1.0)
    chunks = pytest.importorskip("dask.array").from_array(X, chunks=15)
    dense = DenseLaplace(net.module_, X, y, ALL, 1.0, weights=ROW_WEIGHTS)
    for fitted in (
        clone(model).fit(chunks, y),
        model.partial_fit(X[y != 1], y[y != 1]).partial_fit(X[y == 1], y[y == 1]),
    ):
        assert_allclose(fitted.predict_latent(NEW).variance, diagonals(dense.latent(NEW)[1]), 1e-7)
    with pytest.raises(
        ValueError, match="class_weight 'balanced' is not supported for partial_fit"
    ):
        model.set_params(class_weight="balanced").partial_fit(X, y)


@pytest.mark.parametrize(
    "kind", [k for k in CLASSIFIERS if k not in (DeepEnsembleClassifier, sklaplace.SVGPClassifier)]
)
def test_over_a_frozen_net_it_is_refused_unless_the_outputs_are_trained(kind):
    torch.manual_seed(0)
    model = small(kind, estimator=freeze(MLP()), class_weight={1: 30})
    if kind in (DUQClassifier, DeepKernelClassifier):
        assert model.fit(X, y).predict_proba(NEW)[:, 1].mean() > 0.55
    else:
        with pytest.raises(ValueError, match=r"not supported over a frozen model.*Threshold"):
            model.fit(X, y)


def test_so_it_is_over_a_frozen_base():
    base = FrozenEstimator(small(MAPClassifier).fit(X, y))
    with pytest.raises(ValueError, match="not supported over a frozen model"):
        RGPRClassifier(base, class_weight="balanced").fit(X, y)


def test_the_cache_tells_weights_apart(trainings, one_search):
    for weight, count in ((None, 1), ({1: 4}, 2), ({0: 1, 1: 4}, 2), ({2: 4}, 3), ({}, 3)):
        small(LaplaceClassifier, class_weight=weight, memory="auto").fit(X, y)
        assert len(trainings) == count


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ("balance", "must be None, 'balanced' or a dict"),
        ([1, 2, 3], "must be None, 'balanced' or a dict"),
        ({1: 0}, "drop its rows"),
        ({1: np.nan}, "positive, finite"),
        ({"1": 2}, r"keys \['1'\], which are not among the classes \[0, 1, 2\]"),
    ],
)
def test_bad_weights_are_refused_before_training(weight, message, trainings):
    with pytest.raises(ValueError, match=message):
        small(MAPClassifier, class_weight=weight).fit(X, y)
    assert not trainings


def test_a_fold_may_lack_a_class_if_all_have_a_weight():
    model = small(MAPClassifier, class_weight={0: 2, 1: 8, 2: 100}).fit(X[y < 2], y[y < 2])
    assert_same(model, small(MAPClassifier).fit(X[y < 2], y[y < 2], ROW_WEIGHTS[y < 2]))


def test_on_a_raw_table_the_probabilities_convert_back():
    def table(rows):
        return pd.DataFrame({"cost": [f"${v:.2f}" for v in rows[:, 0] + 9], "hue": "red"})

    (rows, labels), new = rare(1500, 0), rare(2000, 1)[0]
    model = RGPRClassifier(quick_builtin(True), class_weight={"fraud": 10})
    model.fit(table(rows), pd.Series(np.array(["ok", "fraud"])[labels], dtype="category"))
    found = model.predict_proba(table(new)) / [10, 1]
    assert np.abs(found[:, 0] / found.sum(1) - expit(new[:, 0] - 3)).mean() < 0.02


@pytest.mark.parametrize("model", [builtin(), *(kind() for kind in CLASSIFIERS)])
def test_one_that_was_saved_without_it_has_none(model):
    model = clone(model)
    del model.class_weight
    assert clone(pickle.loads(pickle.dumps(model))).get_params()["class_weight"] is None
