"""What every Gaussian process promises, alone and under RGPR."""

import functools
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GroupKFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVR
from sklearn.utils.estimator_checks import parametrize_with_checks

from sklaplace import (
    DeepKernelClassifier,
    DeepKernelRegressor,
    ResidualGPClassifier,
    ResidualGPRegressor,
    RGPRClassifier,
    RGPRRegressor,
    SVGPClassifier,
    SVGPRegressor,
)
from sklaplace._methods.gp import variational
from sklaplace.datasets import load_uci
from sklaplace.metrics import gaussian_nll
from tests.support import everything, make_data, make_net, quick_builtin

SMALL = {"n_inducing": 10, "max_iter": 2}
RAW = {
    "svgp classifier": SVGPClassifier(**SMALL),
    "svgp regressor": SVGPRegressor(**SMALL),
    "deep classifier": DeepKernelClassifier(quick_builtin(True), **SMALL),
    "deep regressor": DeepKernelRegressor(quick_builtin(False), **SMALL),
    "residual classifier": ResidualGPClassifier(quick_builtin(True), **SMALL),
    "residual regressor": ResidualGPRegressor(quick_builtin(False)),
}
MODELS = RAW | {
    "deep over a net": DeepKernelClassifier(make_net(), link="mc", **SMALL),
    "dscs over a net": ResidualGPClassifier(make_net(), kernel="dscs", **SMALL),
    "rio over a net": ResidualGPRegressor(make_net("targets"), noise="heteroscedastic"),
    "rio over ridge": ResidualGPRegressor(Ridge(tol=1e-14)),
}
every_model = pytest.mark.parametrize("name", MODELS)
X, NEW = make_data()[0], make_data(n=12, seed=1)[0]
STOCHASTIC = "Repeating a row changes the batches and folds of training; weighting it does not."


def target_of(model):
    return make_data("multiclass" if is_classifier(model) else "targets")[1]


@functools.cache
def fitted(name):
    return clone(MODELS[name]).fit(X, target_of(MODELS[name]))


def as_frame(rows):
    return pd.DataFrame(rows, columns=list("abcd")).assign(d=np.where(rows[:, 3] > 0, "u", "v"))


def trains_a_net(model):
    return isinstance(model.estimator, type(quick_builtin(is_classifier(model))))


def hurried(model):
    return clone(model).set_params(estimator__max_epochs=5) if trains_a_net(model) else model


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:Column .* 'inf' in row")  # The ridge then refuses it.
@parametrize_with_checks(
    [
        *(hurried(model) for name, model in RAW.items() if name != "residual regressor"),
        MODELS["rio over ridge"],
    ],
    expected_failed_checks=lambda model: {
        f"check_sample_weight_equivalence_on_{kind}_data": STOCHASTIC
        for kind in ("dense", "sparse")
        if trains_a_net(model)
    },
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@every_model
@pytest.mark.parametrize("frozen", [False, True], ids=["cloned", "frozen"])
def test_rgpr_keeps_the_mean_and_repairs_the_variance(name, frozen):
    base = fitted(name)
    kind = RGPRClassifier if is_classifier(base) else RGPRRegressor
    model = kind(FrozenEstimator(base) if frozen else base).fit(X, target_of(base))
    ours, theirs = model.predict_latent(NEW), base.predict_latent(NEW)
    assert_array_equal(ours.mean, theirs.mean)
    assert (ours.variance > theirs.variance).all()
    near, far = (model.predict_latent(scale * NEW).variance for scale in (1e8, 1e9))
    assert_allclose(far / near, 1000, rtol=0.01)
    if is_classifier(base):
        assert_allclose(
            model.predict_proba(1e20 * NEW), 1 / 3, atol=0.05 * (base.link_ == "mc") + 1e-3
        )


@pytest.mark.parametrize("name", [*RAW, "pipeline"])
def test_an_unseen_category_or_a_new_gap_raises_the_variance(name):
    encode = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["d"]))
    model = clone(RAW.get(name, ResidualGPRegressor(make_pipeline(encode, Ridge()))))
    signal = 2 * X[:, 0] + 4 * (X[:, 3] > 0) + 0.3 * X[:, 1]  # Both columns matter.
    model.fit(as_frame(X), signal > 2 if is_classifier(model) else signal)
    new = as_frame(NEW).assign(a=X[:, 0].mean())
    usual = model.predict_latent(new).variance
    for strange in (new.assign(d="w"), new.assign(a=np.nan)):
        assert (model.predict_latent(strange).variance > 1.2 * usual).all()
    with pytest.raises(ValueError, match="same order"):
        model.predict(new[list("bacd")])


@pytest.fixture
def without_gpytorch(monkeypatch):
    monkeypatch.delitem(sys.modules, "sklaplace._methods.gp.inference.training", raising=False)
    monkeypatch.setitem(sys.modules, "gpytorch", None)


@every_model
def test_a_saved_model_holds_nothing_of_gpytorch(name, request):
    saved = pickle.dumps(fitted(name))
    request.getfixturevalue("without_gpytorch")
    assert not any(word in saved for word in (b"gpytorch", b"linear_operator", b"gp.training"))
    assert_array_equal(everything(pickle.loads(saved), NEW), everything(fitted(name), NEW))


@pytest.mark.thorough
def test_the_package_imports_without_gpytorch():
    code = "import sys; sys.modules['gpytorch'] = None; import sklaplace; print(sklaplace.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "sklaplace"


@pytest.mark.parametrize("name", RAW)
def test_without_gpytorch_fit_says_what_to_install(name, without_gpytorch):
    model = clone(RAW[name]).set_params(memory=None)
    if name.startswith("residual"):
        assert model.fit(X, target_of(model)).score(X, target_of(model)) > 0.4
    else:
        with pytest.raises(ModuleNotFoundError, match=r"sklaplace\[gp\]"):
            model.fit(X, target_of(model))


@pytest.mark.parametrize("name", [name for name in MODELS if "svgp" in name or "over" in name])
def test_a_fit_repeats_and_uses_no_global_state(name):
    model, state = clone(MODELS[name]).set_params(memory=None), torch.get_rng_state()
    expected = everything(model.fit(X, target_of(model)), NEW)
    assert_array_equal(everything(model.fit(X, target_of(model)), NEW), expected)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["svgp regressor", "rio over ridge"])
def test_the_order_of_rows_and_the_targets_units_do_not_matter(name):
    y, (mean, std) = target_of(MODELS[name]), fitted(name).predict(NEW, return_std=True)
    for offset, scale in ((1e6, 1), (0, 1e-6)):
        model = clone(MODELS[name]).fit(X[::-1], offset + scale * y[::-1])
        found = model.predict(NEW, return_std=True)
        assert_allclose([(found[0] - offset) / scale, found[1] / scale], [mean, std], atol=1e-3)


@pytest.mark.parametrize("name", ["svgp regressor", "deep regressor", "rio over ridge"])
def test_constant_columns_and_targets_give_finite_results(name):
    model = clone(MODELS[name]).fit(X, np.full(len(X), 7.0))
    assert_allclose(model.predict(NEW, return_std=True), [[7] * 12, [0] * 12], atol=0.01)
    y = target_of(model)[:, 0]
    std = model.fit(np.ones_like(X), y).predict(np.ones((1, 4)), return_std=True)[1]
    assert std == pytest.approx(y.std(), rel=0.2)


def test_the_cache_spares_training_and_is_never_stale(monkeypatch, tmp_path):
    calls, finish = [], variational.condition_sparsely
    monkeypatch.setattr(variational, "condition_sparsely", lambda *a: calls.append(1) or finish(*a))
    y, model = make_data("one_target")[1], SVGPRegressor(noise=0.5, memory=tmp_path, **SMALL)
    for variance in (0.1, 1.0):
        RGPRRegressor(model, kernel_variance=variance).fit(X, y)
    assert len(calls) == 1
    assert_allclose(model.fit(X, 2 * y).noise_, [0.5])  # The standardised targets are the same.
    model.set_params(kernel="rbf").fit(X, 2 * y)
    assert len(calls) == 3


def test_a_frozen_regressor_needs_rows_that_it_has_not_seen():
    rows, y = make_data("one_target", 400)
    frozen = FrozenEstimator(KNeighborsRegressor(1).fit(rows[:100], y[:100]))
    with pytest.warns(UserWarning, match="X_val"):
        ResidualGPRegressor(frozen).fit(rows[:100], y[:100])
    model = ResidualGPRegressor(frozen)
    model.fit(rows[:100], y[:100], X_val=rows[100:200], y_val=y[100:200])
    low, high = model.predict_interval(rows[200:]).T
    assert 0.82 < np.mean((low < y[200:]) & (y[200:] < high)) < 0.97


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (SVGPRegressor(kernel="dscs"), "kernel"),
        (SVGPRegressor(n_inducing=0), "n_inducing"),
        (SVGPClassifier(learning_rate=np.nan), "learning_rate"),
        (SVGPClassifier(device="tpu"), "device"),
        (DeepKernelRegressor(net_learning_rate=-1), "net_learning_rate"),
        (DeepKernelRegressor(Ridge()), "skorch net"),
        (ResidualGPClassifier(max_iter=0), "max_iter"),
        (ResidualGPRegressor(kernel=RBF() + WhiteKernel()), "WhiteKernel"),
        (ResidualGPRegressor(LogisticRegression()), "regressor"),
        (ResidualGPRegressor(SVR(kernel="precomputed")), "rows themselves"),
        (ResidualGPRegressor(FrozenEstimator(Ridge())), "not fitted"),
        (ResidualGPRegressor(cv=GroupKFold()), "Pass fit.*groups="),
        (ResidualGPRegressor(Ridge(), cv=GroupKFold()), "Pass fit.*groups="),
        (ResidualGPRegressor(Ridge(), cv=1), "cv must"),
        (ResidualGPRegressor(Ridge(), cv=[([0, 1], [1, 2])]), "disjoint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_parameters_are_named(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, target_of(model))


def test_work_that_cannot_fit_is_refused(monkeypatch):
    with pytest.raises(MemoryError, match="TruncatedSVD"):
        SVGPRegressor().fit(sparse.csr_array((10**5, 10**7)), np.arange(10**5))
    for module in ("fitting", "residual"):
        monkeypatch.setattr(f"sklaplace._methods.gp.{module}.total_memory", lambda device: 10**5)
    for model in (SVGPClassifier(), ResidualGPClassifier(make_net()), MODELS["rio over ridge"]):
        with pytest.raises(MemoryError, match="n_inducing="):
            clone(model).set_params(memory=None).fit(X, target_of(model))


def test_the_default_residual_process_repairs_a_linear_model_on_a_real_table(data_home):
    uci = load_uci("yacht")
    (train, test), rows, y = uci.splits[0], uci.data, uci.target
    ridge = Ridge().fit(rows[train], y[train])
    alone = gaussian_nll(y[test], ridge.predict(rows[test]), np.full(len(test), 9.0))
    model = ResidualGPRegressor(ridge).fit(rows[train], y[train])
    assert gaussian_nll(y[test], *model.predict(rows[test], return_std=True)) < alone - 1.5


@pytest.mark.parametrize("name", ["svgp regressor", "residual regressor", "rio over ridge"])
def test_rgpr_averages_over_a_raw_tables_own_columns(name):
    base, y = fitted(name), target_of(MODELS[name])
    model = RGPRRegressor(FrozenEstimator(base), kernel_variance=0.5, layers=[]).fit(X, y)
    added = model.predict_latent(NEW).variance - base.predict_latent(NEW).variance
    cubes = np.abs((NEW - X.mean(axis=0)) / X.std(axis=0)) ** 3
    assert_allclose(added, 0.5 * np.outer(cubes.mean(axis=1) / 3, y.var(axis=0)), rtol=1e-5)
