"""The architecture, its hand-written gradients and its inputs, against autograd and NumPy."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from sklaplace.nets import TabularNetClassifier, TabularNetRegressor
from sklaplace.nets._tabular.embedding import COARSE, FINE, PLAIN, SPIKE, embed
from sklaplace.nets._tabular.losses import CrossEntropy, GaussianLoss
from sklaplace.nets._tabular.members import Members
from sklaplace.nets._tabular.spikes import find_spikes

CPU = torch.device("cpu")


def with_a_code(n=1500, seed=0):
    """Return whole numbers up to 99, of which 37 alone means something else."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.integers(100, size=n), rng.normal(size=n)])
    return X, X[:, 0] / 50 + 3 * (X[:, 0] == 37) + 0.2 * rng.normal(size=n)


@pytest.fixture
def built():
    torch.manual_seed(0)
    X, y = with_a_code()
    X = (X - X.mean(0)) / X.std(0)
    embedded = embed(X, y[:, None], np.ones(2, dtype=bool), 6, CPU)
    assert set(embedded.kind.tolist()) == {PLAIN, COARSE, FINE, SPIKE}
    members = Members(embedded, 4, 5, 3, 2)
    members.parameters.normal_(std=0.5)
    return torch.tensor(X), embedded, members


def test_the_backward_pass_matches_autograd(built):
    _, embedded, members = built
    rows, mask = embedded.inputs[torch.randint(1500, (4, 300))], torch.rand(4, 5, 300)
    outputs = members(rows, lambda: mask)
    slope = torch.randn_like(outputs)
    expected = torch.autograd.grad(outputs, members.tensors, slope)
    expected = torch.cat([part.flatten() for part in expected])
    assert_close(members.backward(slope), expected, atol=1e-3, rtol=1e-4)


def test_the_merged_module_is_the_mean_of_the_members(built):
    X, embedded, members = built
    outputs = members(embedded.inputs.expand(4, -1, -1))
    assert_close(members.merged(3)(X).float(), outputs[:3, :2].mean(0).T, atol=1e-4, rtol=1e-4)
    pieces = embedded.module(X).float().expand(4, -1, -1)
    assert_close(members(pieces, on_axes=False), outputs, atol=1e-4, rtol=1e-4)
    whole = members.merged(4)
    assert_close(whole.first_members(2).features(X), whole.features(X)[:, :10])


def test_the_losses_gradients_match_autograd():
    torch.manual_seed(0)
    outputs, level = torch.randn(3, 4, 7, requires_grad=True), torch.tensor([0.5, 2.0])
    labels, values = torch.randint(4, (3, 7)), torch.randn(3, 7, 2)
    (expected,) = torch.autograd.grad(F.cross_entropy(outputs, labels, reduction="sum"), outputs)
    assert_close(CrossEntropy(4).gradient(outputs.detach(), labels, level), expected)

    v = 4 * torch.tanh(outputs[:, 2:] / 4)
    nll = ((outputs[:, :2] - values.mT) ** 2 / level[:, None] / v.exp() + v) / 2
    (expected,) = torch.autograd.grad((nll * (v.detach() / 4).exp()).sum(), outputs)
    assert_close(GaussianLoss(2).gradient(outputs.detach(), values, level), expected)


def test_pieces_interpolate_between_quantiles():
    column, new = np.arange(9.0)[:, None], np.linspace(-3, 12, 31)
    module = embed(column, column, np.array([True]), 4, CPU).module
    embedded = module(torch.tensor(new[:, None])).numpy()
    assert np.array_equal(embedded[:, 0], new)
    for i in range(4):
        ramp = [np.interp(x, [2 * i, 2 * i + 2], [0, 1]) for x in (new, column)]
        np.testing.assert_allclose(embedded[:, 1 + i], ramp[0] - ramp[1].mean(), atol=1e-12)


def test_only_numbers_with_several_values_get_pieces_and_their_count_is_bounded():
    def columns(inputs, numeric):
        return embed(inputs, rng.normal(size=(len(inputs), 1)), numeric, 8, CPU).module.column

    rng = np.random.default_rng(0)
    mostly_zero = np.r_[np.zeros(900), rng.random(100)]
    inputs = np.column_stack([mostly_zero > 0, np.ones(1000), mostly_zero, mostly_zero])
    assert columns(inputs, np.array([True, True, True, False])).tolist() == [2] * 8
    for d, expected in [(100, 200), (300, 0)]:
        assert len(columns(rng.normal(size=(20, d)), np.ones(d, dtype=bool))) == expected


def test_a_code_is_a_spike_but_a_smooth_curve_noise_and_a_wild_target_have_none():
    X, y = with_a_code(6000)
    x, knots, rng = X[:, 0], np.linspace(0, 99, 9), np.random.default_rng(1)

    def spikes(targets):
        return [spike.value for spike in find_spikes(x, knots, targets)]

    assert spikes(y[:, None]) == [37]
    assert spikes(np.where(x == 37, 2, rng.integers(2, size=6000))) == [37]
    assert spikes(np.sin(x / 15)[:, None]) == []
    assert spikes(rng.normal(size=(6000, 1))) == []
    assert spikes(np.r_[1e4, rng.normal(size=5999)][:, None]) == []
    assert spikes((rng.random(6000) < 0.002).astype(int)) == []


def test_a_code_is_learnt_and_leaves_its_neighbours_alone():
    torch.manual_seed(0)
    found = TabularNetRegressor().fit(*with_a_code()).predict([[36, 0], [37, 0], [38, 0]])
    np.testing.assert_allclose(found, [0.72, 3.74, 0.76], atol=0.3)


def test_an_exact_rule_gets_bold_probabilities():
    X = np.random.default_rng(0).integers(2, size=(1500, 8)).astype(bool)
    y = (X[:, 0] & X[:, 1]) | (X[:, 2] ^ X[:, 3])
    torch.manual_seed(0)
    found = TabularNetClassifier().fit(X[:500], y[:500]).predict_proba(X[500:])
    assert -np.log(found[np.arange(1000), y[500:] * 1]).mean() < 1e-3
