"""A GPU gives the CPU's results, and the same ones each time."""

import pytest
import torch
from numpy.testing import assert_allclose

import sklaplace as sl
from tests.cuda.support import (
    DEVICE,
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
from tests.support import everything, make_data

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


def test_rows_on_a_cluster_are_worked_on_the_gpu():
    chunked = pytest.importorskip("dask.array").from_array
    X, y = make_data("one_target", 6000)
    net = sl.nets.freeze(fitted("MAPRegressor").net_.module_)
    models = [sl.RGPRRegressor(net).fit(rows, y) for rows in (chunked(X, (2500, 4)), X)]
    assert device_of(models[0]) == DEVICE
    assert_allclose(everything(models[0], chunked(NEW)), everything(models[1], NEW), rtol=1e-5)
