"""A GPU gives the CPU's results, and the same ones each time."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import is_classifier
from torch import nn

import sklaplace as sl
from tests.cuda.support import (
    DEVICE,
    MODELS,
    NEW,
    HostDraws,
    assert_alike,
    counting,
    data_for,
    device_of,
    every_kind,
    every_model,
    fitted,
    later_results,
    placed,
    results,
)
from tests.support import everything, make_data, quick_builtin
from tests.test_every_estimator import WRAPPERS

pytestmark = pytest.mark.cuda

#: On a GPU these add floats in any order, or raise under ``use_deterministic_algorithms``.
UNORDERED = ("cumsum", "index_add", "scatter_reduce", "put_", "histc", "kthvalue", "bincount")


@every_model
def test_every_method_agrees_with_the_cpu(name):
    models = [fitted(name, device, host_draws=True) for device in (DEVICE, "cpu")]
    assert list(map(device_of, models)) == [DEVICE, "cpu"]
    with HostDraws():
        found, expected = (results(model) | later_results(model) for model in models)
    assert_alike(found, expected, 1e-3)


def raw_table(n_rows, seed):
    """Return text, gaps and dates, with each of the first ten rows twice."""
    X = make_data(n=n_rows, seed=seed)[0]
    X[-10:] = X[:10]
    table = pd.DataFrame({"size": np.where(X[:, 2] > 1, np.nan, X[:, 0]), "age": X[:, 1]})
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta((99 * X[:, 3]).round(), "D")
    return table.assign(town=np.where(X[:, 2] > 0, "Ayr", "Bath"), day=days)


def assert_fits_agree(name, X, y, new, settings=(), **more):
    found = []
    for device in (DEVICE, "cpu"):
        with HostDraws():
            model = placed(name, device).set_params(**dict(settings)).fit(X, y, **more)
            found.append({"rows": everything(model, new)})
        assert device_of(model) == device
    assert_alike(*found, 1e-3)


@pytest.mark.parametrize("name", [name for name in MODELS if "builtin" in name or "SVGP" in name])
def test_a_raw_table_agrees_with_the_cpu(name):
    table = raw_table(150, 0)
    y = (table["age"] > 0) if is_classifier(MODELS[name]) else np.exp(table["age"])
    assert_fits_agree(name, table, y, raw_table(20, 1).assign(town=["Ayr", "Oz"] * 10))


@pytest.mark.parametrize("classes", [True, False])
def test_partners_agree_with_the_cpu(classes):
    table, found = raw_table(200, 0), []
    y = np.exp(table["age"] + (table["size"] > 0))
    for device in (DEVICE, "cpu"):
        net = quick_builtin(classes, partners=True).set_params(max_epochs=3, device=device)
        with HostDraws():
            model = (sl.RGPRClassifier if classes else sl.RGPRRegressor)(net, memory=None)
            model.fit(table, y > 2 if classes else y)
            found.append({"rows": everything(model, raw_table(20, 1))})
        assert device_of(model) == device
        assert model.net_.partners_.trees
    assert_alike(*found, 1e-3)


class Pictures(nn.Module):
    """It takes two inputs, and has a convolution, batch norm and an embedding."""

    def __init__(self, n_outputs):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(1, 3, 2), nn.BatchNorm1d(3), nn.Tanh(), nn.Flatten())
        self.kinds, self.last = nn.Embedding(3, 9), nn.Linear(9, n_outputs)
        self.double()

    def forward(self, picture, kind):
        return self.last(self.body(picture) + self.kinds(kind))


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_dict_of_inputs_with_weights_agrees_with_the_cpu(name):
    X, y = data_for(MODELS[name])
    rows, new = ({"picture": x[:, None], "kind": np.arange(len(x)) % 3} for x in (X, NEW))
    settings = {"estimator__module": Pictures}
    if is_classifier(MODELS[name]):
        settings["estimator__criterion__weight"] = torch.tensor([1.0, 2, 1]).double()
    assert_fits_agree(name, rows, y, new, settings, sample_weight=1 + np.arange(len(y)) % 2)


@every_model
def test_a_fit_repeats_under_deterministic_algorithms_and_leaves_the_generator_alone(name):
    model, state = placed(name, DEVICE), torch.cuda.get_rng_state(DEVICE)
    torch.use_deterministic_algorithms(True)
    try:
        found = results(model.fit(*data_for(model)))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(torch.cuda.get_rng_state(DEVICE), state)
    assert_alike(found, results(fitted(name)), 0)


@every_model
def test_no_operation_adds_in_any_order(name):
    model = placed(name, DEVICE)
    with counting() as counts:
        results(model.fit(*data_for(model)))
        later_results(model)
    assert counts
    assert not [key for key in counts if key.startswith(UNORDERED) and key.split()[1] != "Long"]


@every_kind
def test_the_default_device_is_not_used(name):
    if "builtin" not in name and "SVGP" not in name:
        pytest.skip("skorch itself builds a user's module on the default device.")
    model = placed(name, "cpu")
    with torch.device(DEVICE):
        found = results(model.fit(*data_for(model)))
    assert_alike(found, results(fitted(name, "cpu")), 0)


def test_rows_on_a_cluster_are_worked_on_the_gpu(chunked):
    X, y = make_data("one_target", 6000)
    net = sl.nets.freeze(fitted("MAPRegressor").net_.module_)
    models = [sl.RGPRRegressor(net).fit(rows, y) for rows in (chunked(X, (2500, 4)), X)]
    assert device_of(models[0]) == DEVICE
    assert_allclose(everything(models[0], chunked(NEW)), everything(models[1], NEW), rtol=1e-5)
