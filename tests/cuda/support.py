"""Every estimator on a chosen device, and everything that it can be asked."""

import copy
import functools
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from sklearn.base import clone, is_classifier
from sklearn.model_selection import KFold
from skorch.callbacks import EpochScoring
from torch import nn
from torch.overrides import TorchFunctionMode

import sklaplace as sl
from sklaplace import diagnostics, nets
from sklaplace.datasets import far_away
from tests.support import everything, make_data, make_net, quick_builtin
from tests.test_every_estimator import CASES, make

#: The last one, since a tensor that is put on plain "cuda" then lands on the wrong one.
DEVICE = f"cuda:{max(torch.cuda.device_count() - 1, 0)}"
NEW = 2 * make_data(n=6, seed=1)[0]
NEW[:, 3] = abs(NEW[:, 3])  # Some models take it for an exposure.


def builtin(classifier, **params):
    return quick_builtin(classifier).set_params(max_epochs=3, **params)


def own(task, **params):
    return make_net(task, max_epochs=3, **params)


FEW = {"n_inducing": 8, "max_iter": 2}
PENALTIES = [nets.FisherPenalty(), nets.OutlierExposure(far_away), nets.ACET(n_steps=1)]
#: Settings that run other code than the defaults do.
VARIANTS = {
    **{
        f"{subset} {structure} {kind.__name__}": kind(
            own(task), subset_of_weights=subset, hessian_structure=structure
        )
        for kind, task in (
            (sl.LaplaceClassifier, "multiclass"),
            (sl.LaplaceRegressor, "one_target"),
        )
        for subset, structure in (
            *(("all", structure) for structure in ("full", "lowrank", "kron", "diag")),
            ("last_layer", "kron"),
        )
    },
    "wide kron": sl.LaplaceClassifier(
        own("multiclass", module__width=150), hessian_structure="kron"
    ),
    "named weights": sl.LaplaceClassifier(own("multiclass"), subset_of_weights=["second"]),
    "mc link": sl.RGPRClassifier(sl.LaplaceClassifier(own("multiclass"), link="mc")),
    "evidence": sl.LaplaceRegressor(own("one_target"), prior_precision="marglik"),
    "class weights": sl.LaplaceClassifier(builtin(True), class_weight="balanced", cv=3),
    "tuned on outliers": sl.RGPRRegressor(builtin(False), outliers=far_away),
    "varying noise": sl.LaplaceRegressor(own("one_target"), noise="heteroscedastic"),
    "flexible noise": sl.LaplaceRegressor(builtin(False), distribution="flexible"),
    "student": sl.LaplaceRegressor(builtin(False), noise="heteroscedastic", distribution="auto"),
    "monotone": sl.RGPRRegressor(builtin(False, monotonic_cst={0: 1, 1: -1}, partners=True)),
    "scored epochs": sl.MAPClassifier(builtin(True, callbacks=[EpochScoring("accuracy")])),
    "deep kernel with cv": sl.DeepKernelRegressor(builtin(False), cv=KFold(3), **FEW),
    "bounds": sl.MAPRegressor(own("one_target"), target_bounds=(-9, 9)),
    "costs": sl.RGPRRegressor(builtin(False), target_bounds=(0, None)),
    "costs under swag": sl.SWAGRegressor(builtin(False), target_bounds=(0, None), n_iterates=3),
    "exposure": sl.RGPRRegressor(builtin(False, exposure=3)),
    "exposure under swag": sl.SWAGRegressor(builtin(False, exposure=3), n_iterates=3),
    "counts": sl.RGPRRegressor(own("one_target", criterion=nn.PoissonNLLLoss), outliers=far_away),
    "counts under swag": sl.SWAGRegressor(
        own("one_target", criterion=nn.PoissonNLLLoss), n_iterates=3
    ),
    "dscs": sl.ResidualGPClassifier(own("multiclass"), kernel="dscs", **FEW),
    "minibatches": sl.SVGPClassifier(batch_size=16, **FEW),
    "penalties": sl.MAPClassifier(builtin(True, callbacks=PENALTIES, optimizer=nets.SAM)),
    "own penalties": sl.MAPClassifier(own("multiclass", callbacks=PENALTIES)),
    "own sam": sl.MAPClassifier(own("multiclass", optimizer=nets.SAM)),
    **{
        f"novelty {method}": sl.NoveltyDetector(
            sl.LaplaceClassifier(own("multiclass")), method=method, false_alarm_rate=0.2
        )
        for method in ("auto", "knn", "mahalanobis", "neco", "model")
    },
}
MODELS = {f"{name}{' builtin' * ours}": make(name, ours) for name, ours in CASES} | VARIANTS
every_model = pytest.mark.parametrize("name", MODELS)
every_kind = pytest.mark.parametrize("name", [f"{n}{' builtin' * ours}" for n, ours in CASES])


def placed(name, device):
    """Return an unfitted model with all its parts on a device, and no cache."""
    model = clone(MODELS[name])
    settings = {"device": device, "memory": None}
    ends = {key: key.rpartition("__")[2] for key in model.get_params()}
    return model.set_params(**{key: settings[end] for key, end in ends.items() if end in settings})


def data_for(model, n=60):
    classes = is_classifier(model) or isinstance(model, sl.NoveltyDetector)
    X, y = make_data("multiclass" if classes else "one_target", n)
    if model.get_params().get("estimator__criterion") is nn.PoissonNLLLoss:
        return X, np.exp(y).round()
    if model.get_params().get("estimator__exposure") is not None:
        return np.c_[X[:, :3], np.exp(X[:, 3])], np.exp(y) * (y > -1)
    costs = getattr(model, "target_bounds", None) == (0, None)  # These take the mean link.
    return X, np.exp(y) if costs else y


class HostDraws(TorchFunctionMode):
    """Leaves to the CPU what devices do differently: random numbers, and eigenvectors' signs."""

    MAKERS = frozenset({"rand", "randn", "randint", "randperm"})
    FILLERS = frozenset({"normal_", "exponential_", "kaiming_uniform_"})
    MAPS = frozenset({"randn_like", "multinomial", "linalg_eigh", "linalg_svd", "linalg_qr"})

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in self.MAKERS and kwargs.get("device") is not None:
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if name in self.FILLERS:
            tensor = args[0] if args else kwargs.pop("tensor")
            blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            return tensor.detach().copy_(func(blank, *args[1:], **kwargs))
        if name in self.MAPS:
            found, device = func(args[0].cpu(), *args[1:], **kwargs), args[0].device
            many = isinstance(found, tuple)
            return type(found)([part.to(device) for part in found]) if many else found.to(device)
        return func(*args, **kwargs)


@functools.cache
def fitted(name, device=DEVICE, host_draws=False):
    model = placed(name, device)
    with HostDraws() if host_draws else nullcontext():
        return model.fit(*data_for(model))


def results(model, rows=NEW):
    """Return the result of every method that takes rows, by name."""
    found = {"rows": everything(model, rows)}
    if hasattr(model, "sample_latent"):
        found["draws"] = model.sample_latent(rows, 2, 0)
        found["explanation"] = model.explain_uncertainty(rows[:2])
    if hasattr(model, "predict_total") and model._models()[0].shared_error:
        totals = model.predict_total(rows)
        found["totals"] = np.r_[totals.total, totals.low, totals.high]
        if hasattr(model, "predict_proba"):
            found["probability"] = model.predict_proba_interval(rows)
    if hasattr(model, "predict_interval"):
        found["covariance"] = model.predict(rows, return_cov=True)[1]
        found["interval"] = model.predict_interval(rows)
        found["quantiles"] = model.predict_quantiles(rows, [0.1, 0.5])
        found["density"] = model.predict_distribution(rows).logpdf(1.0)
    return found


def later_results(model):
    """Return what diagnostics say, and what the model does after more rows."""
    found, (X, y) = {}, data_for(model)
    if hasattr(model, "partial_fit"):
        found["updated"] = everything(copy.deepcopy(model).partial_fit(X + 1, y), NEW)
    if hasattr(model, "recalibrate"):
        changed = y[np.arange(len(y)) % 2 * np.arange(len(y))]  # Half of them become the first.
        found["recalibrated"] = everything(copy.copy(model).recalibrate(X, changed), NEW)
    if isinstance(model, sl.LaplaceClassifier):
        found["similarity"] = diagnostics.mean_class_cosine_similarity(model, X, y)
        found["spectrum"] = diagnostics.curvature_spectrum(model)
    return found


def assert_alike(found, expected, tolerance):
    """Compare results, to a share of the largest value in each column."""
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        size = np.abs(np.atleast_1d(values)).max(axis=0) + 1e-6
        gaps = (np.asarray(found[key]) - np.asarray(values)) / size
        np.testing.assert_allclose(gaps, 0, atol=tolerance, equal_nan=False, err_msg=key)


def device_of(model):
    """Return the device of a fitted model's network."""
    while not hasattr(getattr(model, "_model", None), "trained") and not hasattr(model, "net_"):
        model = model.estimators_[0] if hasattr(model, "estimators_") else model.estimator_
    if hasattr(model, "net_"):
        return str(next(model.net_.module_.parameters()).device)
    return str(model._model.trained.network.device)


@contextmanager
def counting():
    """Count each operation on the device, by name and dtype. Only the emulator can."""
    if "fakecuda" not in sys.modules:
        pytest.skip("needs the emulated device")
    found = Counter()
    sys.modules["fakecuda"].counts()
    yield found
    found.update(sys.modules["fakecuda"].counts())


def waits(counts):
    """Return how many of the counted operations make the host wait for the device."""
    return sys.modules["fakecuda"].syncs(counts)
