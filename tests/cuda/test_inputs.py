"""What users of a GPU pass: tensors on it, wrapped modules, mixed precision, and "auto"."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from torch import nn

import sklaplace as sl
from sklaplace import datasets, diagnostics, metrics, plots, scorers
from sklaplace.model_selection import ClusterSplit, TailSplit
from tests.cuda.support import (
    DEVICE,
    NEW,
    HostDraws,
    assert_alike,
    builtin,
    counting,
    data_for,
    device_of,
    every_kind,
    fitted,
    placed,
    results,
)
from tests.support import MLP, everything, make_data
from tests.test_every_estimator import WRAPPERS

pytestmark = pytest.mark.cuda


def on_gpu(values):
    tensor = torch.tensor(values, device=DEVICE)
    return tensor.requires_grad_(tensor.is_floating_point())


@every_kind
@pytest.mark.filterwarnings("ignore:The model was fitted with groups of at most")
def test_tensors_are_the_same_as_arrays(name):
    X, y = data_for(placed(name, DEVICE), 80)
    more = {"sample_weight": np.arange(60) % 3, "groups": np.arange(60) // 2}
    given = {"X": X[:60], "y": y[:60], "X_val": X[60:], "y_val": y[60:], **more}
    given["groups_val"] = 100 + np.arange(20)
    expected = placed(name, DEVICE).fit(**given)
    found = placed(name, DEVICE).fit(**{key: on_gpu(values) for key, values in given.items()})
    assert_alike(results(found, on_gpu(NEW)), results(expected), 0)
    tensors = on_gpu(X), on_gpu(y), on_gpu(np.arange(80.0))
    assert found.score(*tensors) == expected.score(X, y, np.arange(80.0))
    if hasattr(found, "partial_fit"):
        found.partial_fit(*tensors[:2])
        assert_array_equal(everything(found, NEW), everything(expected.partial_fit(X, y), NEW))


@pytest.mark.parametrize("classifier", [True, False])
def test_a_builtin_net_takes_tensors(classifier):
    net, found = builtin(classifier, device=DEVICE), []
    X, y = data_for(net)
    for form in (np.asarray, on_gpu):
        torch.manual_seed(0)
        net.fit(form(X), form(y), sample_weight=form(np.arange(60.0)), groups=form(np.arange(60)))
        found.append([*net.predict(form(NEW)), net.score(form(X), form(y))])
    assert_array_equal(*found)


def test_levels_targets_and_splits_can_be_tensors():
    model, found = placed("LaplaceRegressor", DEVICE), []
    (X, y), levels = data_for(model), np.linspace(0.1, 0.9, 60)
    for form in (np.asarray, on_gpu):
        model.set_params(cv=[(form(np.arange(40)), form(np.arange(40, 60)))]).fit(X, y)
        each = model.predict_distribution(form(X))
        quantiles = model.predict_quantiles(X[:1], form(levels))[0]
        found.append([each.logpdf(form(y)), each.cdf(form(y)), each.ppf(form(levels)), quantiles])
    assert_array_equal(*found)


def first_split(splitter, *arrays):
    return next(splitter.split(*arrays))[1]


TOOLS = {
    "nll": lambda model, X, y: scorers.neg_nll(model, X, y, sample_weight=X[:, 0] ** 2),
    "ood": lambda model, X, y: scorers.ood_auroc(3 * X)(model, X, y),
    "made outliers": lambda model, X, y: scorers.ood_auroc(datasets.far_away)(model, X, y),
    "tuning": lambda model, X, y: everything(clone(model).set_params(outliers=9 * X).fit(X, y), X),
    "detector": lambda model, X, y: everything(
        sl.NoveltyDetector(model, false_alarm_rate=0.2).fit(X, y), X
    ),
    "encoder": lambda model, X, y: sl.TabularEncoder().fit(X, y).transform(X),
    "metric": lambda model, X, y: metrics.gaussian_nll(y, X[:, 0], X[:, 1] ** 2),
    "clusters": lambda model, X, y: first_split(ClusterSplit(2, random_state=0), X, y),
    "tails": lambda model, X, y: first_split(TailSplit(), X, y),
    "lists": lambda model, X, y: everything(clone(model).fit(list(X), list(y)), list(X)),
    "ridge": lambda model, X, y: everything(
        sl.ResidualGPRegressor(Ridge()).fit(X, X[:, 0] ** 2), X
    ),
    "spectrum": lambda model, X, y: diagnostics.curvature_spectrum(model.estimator_, X, y),
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("name", ["RGPRClassifier", "RGPRRegressor builtin"])
def test_the_tools_around_a_model_take_tensors(name, tool):
    model = fitted(name)
    X, y = data_for(model)
    assert_allclose(TOOLS[tool](model, on_gpu(X), on_gpu(y)), TOOLS[tool](model, X, y), rtol=1e-12)


PLOTS = {
    "RGPRClassifier": ["Reliability", "Rejection", "Embedding", "Detection", "Ray"],
    "RGPRRegressor builtin": ["Band", "Coverage", "PIT", "Rejection", "Embedding"],
}


@pytest.mark.parametrize(
    ("name", "plot"), [(k, plot) for k, all_ in PLOTS.items() for plot in all_]
)
def test_plots_take_tensors(name, plot):
    figure = pytest.importorskip("matplotlib.figure").Figure
    model, drawn = fitted(name), []
    X, y = data_for(model)
    given = {"Detection": (X, 3 * X), "Ray": (X,)}.get(plot, (X, y))
    options = {"column": 0} if plot == "Band" else {}
    for arrays in (given, map(on_gpu, given)):
        ax = figure().subplots()
        getattr(plots, f"{plot}Display").from_estimator(model, *arrays, ax=ax, **options)
        drawn.append(ax.dataLim.extents)
    assert np.isfinite(drawn).all()
    assert_allclose(*drawn)


def test_half_precision_outputs_can_be_scored():
    logits = torch.randn(50, 7, generator=torch.Generator().manual_seed(0))
    labels, p = torch.arange(50) % 7, logits.to(DEVICE, torch.bfloat16).softmax(1)
    found = metrics.negative_log_likelihood(labels.to(DEVICE), p)
    assert found == pytest.approx(float(nn.functional.cross_entropy(logits, labels)), rel=1e-2)


@every_kind
def test_autocast_changes_nothing(name):
    models = [placed(name, DEVICE), placed(name, DEVICE)]
    if "estimator__module__n_outputs" in models[0].get_params():  # It leaves doubles alone.
        models = [model.set_params(estimator__module__dtype=torch.float32) for model in models]
    with torch.autocast("cuda"), torch.autocast("cpu"):
        found = results(models[0].fit(*data_for(models[0])))
    assert_alike(found, results(models[1].fit(*data_for(models[1]))), 0)


def parallel(n_outputs, inside):
    module, ids = MLP(n_outputs), [torch.device(DEVICE).index]
    if inside:
        module.second = nn.DataParallel(module.second, ids)
    return module if inside else nn.DataParallel(module, ids)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
def test_data_parallel_changes_nothing(name, inside):
    model = placed(name, DEVICE).set_params(estimator__module=parallel)
    model.set_params(estimator__module__inside=inside)
    with HostDraws():
        model.fit(*data_for(model))
    assert_alike(results(model), results(fitted(name, host_draws=True)), 1e-7)


def test_a_frozen_net_over_several_gpus_runs_on_one():
    trained, (X, y) = fitted("MAPClassifier").net_, make_data()
    net = copy.deepcopy(trained)
    net.module_ = nn.DataParallel(net.module_, [*range(torch.cuda.device_count())][::-1])
    models = [sl.RGPRClassifier(FrozenEstimator(each)).fit(X, y) for each in (net, trained)]
    assert_alike(*map(results, models), 1e-9)
    assert len(net.module_.device_ids) == torch.cuda.device_count()


@pytest.mark.parametrize("kind", [sl.MAPClassifier, sl.DUQClassifier, sl.SVGPClassifier])
def test_auto_takes_the_gpu_from_ten_thousand_rows(kind):
    small = {"n_inducing": 4, "max_iter": 1, "batch_size": 5000}
    net = sl.nets.TabularNetClassifier(max_epochs=1, width=4)
    model, (X, y) = kind(**small) if kind is sl.SVGPClassifier else kind(net), make_data(n=10_000)
    assert device_of(model.fit(X, y)) == "cuda:0"
    assert model.score(X, y) > 0.5
    assert device_of(model.fit(X[1:], y[1:])) == "cpu"


def test_auto_takes_the_gpu_from_a_million_cells():
    X, net = np.random.default_rng(0).integers(2, size=(2000, 500)), builtin(True)
    assert net.fit(X, X[:, 0]).module_.last.weight.is_cuda
    assert net.fit(X.tolist(), X[:, 0]).module_.last.weight.is_cuda
    assert not net.fit(X[:, 1:], X[:, 1]).module_.last.weight.is_cuda


@pytest.mark.parametrize(
    "name", ["RGPRRegressor builtin", "DUQClassifier builtin", "SVGPRegressor"]
)
def test_a_small_table_does_not_touch_the_gpu(name, monkeypatch):
    model = placed(name, "auto")
    monkeypatch.delattr(
        torch.cuda, "get_rng_state"
    )  # It would start CUDA, which a fork cannot use.
    with counting() as counts:
        results(model.fit(*data_for(model)))
    assert not counts
