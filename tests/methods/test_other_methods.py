"""What the plain network, SWAG, ensembles and DUQ have in common with the other estimators."""

import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils.estimator_checks import parametrize_with_checks

from sklaplace import (
    DeepEnsembleClassifier,
    DeepEnsembleRegressor,
    DUQClassifier,
    MAPClassifier,
    MAPRegressor,
    RGPRClassifier,
    RGPRRegressor,
    SWAGClassifier,
    SWAGRegressor,
    scorers,
)
from sklaplace.nets import TabularNetClassifier
from tests.support import make_data, make_net, quick_builtin
from tests.test_sklearn_checks import STOCHASTIC

NEW = 2 * make_data(n=20, seed=1)[0]
SHORT = {"n_iterates": 3, "steps_per_iterate": 2}
BUILTIN = {
    "map classifier": MAPClassifier(quick_builtin(True)),
    "map regressor": MAPRegressor(quick_builtin(False)),
    "swag classifier": SWAGClassifier(quick_builtin(True), **SHORT),
    "swag regressor": SWAGRegressor(quick_builtin(False), **SHORT),
    "ensemble classifier": DeepEnsembleClassifier(quick_builtin(True), n_estimators=2),
    "ensemble regressor": DeepEnsembleRegressor(quick_builtin(False), n_estimators=2),
    "duq": DUQClassifier(TabularNetClassifier(max_epochs=20, width=8)),
}
OWN = {
    "own map": MAPRegressor(make_net("one_target"), noise="heteroscedastic"),
    "own swag": SWAGClassifier(make_net(), link="mc", **SHORT),
    "own duq": DUQClassifier(make_net()),
}
MODELS = BUILTIN | OWN
GAUSSIAN = [name for name in MODELS if "map" in name or "swag" in name]


def data_for(model):
    return make_data("multiclass" if is_classifier(model) else "one_target")


@functools.cache
def fitted(name):
    return clone(MODELS[name]).fit(*data_for(MODELS[name]))


def briefly(model):
    epochs = 4 if isinstance(model, DUQClassifier) else 10
    return clone(model).set_params(estimator__max_epochs=epochs)


@pytest.mark.thorough
@parametrize_with_checks(
    [briefly(model) for model in BUILTIN.values()],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": STOCHASTIC
        for kind in ("dense", "sparse")
    },
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", ["map regressor", "swag regressor", "ensemble regressor"])
def test_the_builtin_network_follows_the_targets_units(name):
    X, y = make_data("one_target")
    mean, deviation = clone(MODELS[name]).fit(X, 1e6 + 1e-3 * y).predict(NEW, return_std=True)
    expected = fitted(name).predict(NEW, return_std=True)
    assert_allclose(((mean - 1e6) * 1e3, deviation * 1e3), expected, atol=0.01)


@pytest.mark.parametrize("name", [name for name in BUILTIN if "map" not in name])
def test_an_unseen_category_or_a_new_gap_raises_the_uncertainty(name):
    X = data_for(MODELS[name])[0]
    frame = pd.DataFrame(X, columns=list("abcd")).assign(e=np.resize(["u", "v"], len(X)))
    signal = 2 * frame["d"] + 4 * (frame["e"] == "u") + 0.3 * frame["a"]  # Both columns matter.
    model = clone(MODELS[name])
    model.fit(frame, signal > 2 if is_classifier(model) else signal)
    usual = frame.assign(d=frame["d"].median())
    for odd in (usual.assign(e="w"), usual.assign(d=np.nan)):
        if name == "duq":
            assert np.mean(model.score_samples(odd) < model.score_samples(usual)) > 0.9
        else:
            before, after = (model.predict_latent(rows).variance for rows in (usual, odd))
            assert (after > before).all()
    with pytest.raises(ValueError, match="'e' is where 'a' was"):
        model.predict(frame[list("edcba")])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", GAUSSIAN)
def test_rgpr_keeps_the_mean_and_grows_the_variance_cubically(name, frozen):
    base = fitted(name)
    kind = RGPRClassifier if is_classifier(base) else RGPRRegressor
    model = kind(FrozenEstimator(base) if frozen else base).fit(*data_for(base))
    own, repaired = base.predict_latent(NEW), model.predict_latent(NEW)
    assert_allclose(repaired.mean, own.mean, rtol=1e-12)
    assert (repaired.variance > own.variance).all()
    near, far = (model.predict_latent(scale * NEW).variance for scale in (1e14, 1e15))
    assert_allclose(far / near, 1000, rtol=1e-3)
    if is_classifier(base):
        assert base.predict_proba(1e20 * NEW).max() > 0.6
        tolerance = 0.05 if base.link_ == "mc" else 1e-4
        assert_allclose(model.predict_proba(1e20 * NEW), 1 / 3, atol=tolerance)


@pytest.mark.parametrize("name", BUILTIN)
def test_a_real_table_with_strings_and_gaps(name, data_home):
    model = clone(MODELS[name])
    path = data_home / "tables" / f"{'penguins' if is_classifier(model) else 'auto_mpg'}.csv.gz"
    table = pd.read_csv(path).sample(frac=1, random_state=0)
    X, y = table.drop(columns="target"), table["target"]
    model.fit(X[:200], y[:200])
    assert model.score(X[200:], y[200:]) > (0.95 if is_classifier(model) else 0.8)
    if is_classifier(model):
        assert scorers.neg_nll(model, X[200:], y[200:]) > -0.2
    else:
        low, high = model.predict_interval(X[200:]).T
        assert y[200:].between(low, high).mean() == pytest.approx(0.9, abs=0.06)
