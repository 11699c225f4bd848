"""Batches are sized by the device's free memory, and no result depends on their size."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.overrides import TorchFunctionMode

import sklaplace as sl
from sklaplace import nets
from sklaplace._data import rows
from sklaplace._likelihoods import links
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._network.logits import find_readout
from tests.cuda.support import DEVICE, assert_alike, data_for, every_kind, fitted, placed, results
from tests.support import MLP, everything, make_data

pytestmark = pytest.mark.cuda
GIB = 2**30


def set_memory(monkeypatch, free, kept=0):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: kept + GIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: GIB)
    monkeypatch.setattr(rows, "total_memory", lambda device="cpu": 128 * GIB)


@pytest.mark.parametrize(
    ("free", "kept", "per_row", "expected"),
    [
        (8 * GIB, 0, 2_000_000, 128),  # ResNet-18 on CIFAR.
        (7 * GIB, 0, 2_000_000, 64),
        (GIB, 7 * GIB, 2_000_000, 128),
        (2**20, 0, 2_000_000, 1),
        (2**20, 0, 1000, 32),
        (70 * GIB, 0, 1000, 16384),
    ],
)
def test_the_size_follows_the_free_memory(free, kept, per_row, expected, monkeypatch):
    set_memory(monkeypatch, free, kept)
    table = rows.Rows(np.zeros((20_000, 1)), torch.float32, torch.device(DEVICE))
    assert next(table.map(lambda part, x: len(x), per_row)) == expected
    assert table.consume(lambda batches: len(next(batches)[1]), per_row) == expected


def test_a_heavy_network_gets_many_rows_a_batch(monkeypatch):
    module = nn.Sequential(nn.Linear(4, 1), nn.Linear(1, 2**20), nn.Linear(2**20, 3, bias=False))
    X, y = make_data(n=16)
    model = sl.ICLAClassifier(nets.freeze(module, device=DEVICE), prior_precision=1.0).fit(X, y)
    sizes, first = [], model._model.trained.network.module[0]
    first.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    set_memory(monkeypatch, 8 * GIB)
    model.predict_proba(X)
    assert sizes == [16]


@every_kind
def test_results_do_not_depend_on_the_free_memory(name, monkeypatch):
    expected = results(fitted(name))
    set_memory(monkeypatch, 2**14)
    assert_alike(results(fitted(name)), expected, 1e-6)
    model = placed(name, DEVICE)
    again = results(model.fit(*data_for(model)))
    # Rounding turns the eigenvectors of equal eigenvalues, and so gives a seed other draws.
    assert_alike(again | {"draws": 0}, expected | {"draws": 0}, 1e-3)


def test_many_classes_are_decomposed_on_the_host():
    seen = []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.linalg.eigh:
                seen.append(args[0].device.type)
            return func(*args, **kwargs or {})

    for k in (32, 33):
        root = torch.tensor(np.random.default_rng(0).normal(size=(3, k, k)))
        mean, covariance, draws = root[:, 0], root @ root.mT, links.normal_draws(64, k, 0, "cpu")
        with Noting():
            there = Gaussian(mean.to(DEVICE), covariance.to(DEVICE), "joint")
            found = links.monte_carlo(there, draws.to(DEVICE))[0]
        expected = links.monte_carlo(Gaussian(mean, covariance, "joint"), draws)[0]
        assert_allclose(found.cpu(), expected, atol=1e-8)
    assert seen == ["cuda", "cpu"]


class TenBits(MLP):
    """Like TF32, which only some kernels use: here those for more than four rows."""

    def forward(self, x):
        logits = super().forward(x) / 100 + 3.0009
        return logits + (logits.half().float() - logits).detach() * (len(x) > 4)


def test_tf32s_rounding_is_not_taken_for_dependence_between_rows():
    X, y = make_data()
    torch.manual_seed(0)
    module = TenBits(dtype=torch.float32)
    model = sl.MAPClassifier(nets.freeze(module, device=DEVICE)).fit(X, y)
    expected = module(torch.tensor(X).float()).softmax(1).detach()
    assert_allclose(everything(model, X)[:, :3], expected, atol=1e-3)


def test_logits_are_found_although_two_passes_round_differently():
    logits, factors = torch.linspace(-9, 9, 24, device=DEVICE).sin() * 4, iter([1, 1.001, 1.002])
    readout = find_readout(lambda: (logits.reshape(8, 3) * next(factors)).softmax(1), 8)
    assert (readout.kind, readout.source) == ("probabilities", "squash")
