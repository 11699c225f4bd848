import numpy as np
import pytest
import torch

from sklaplace._data.duplicates import Duplicates, row_hashes
from sklaplace._data.splits import equal_folds
from sklaplace._network.adam import Adam
from sklaplace.nets._tabular.decay import WeightDecay
from sklaplace.nets._tabular.embedding import PiecewiseLinearEncoding
from sklaplace.nets._tabular.losses import GaussianLoss
from sklaplace.nets._tabular.members import Members
from sklaplace.nets._tabular.module import AveragedMembers


def test_adam_matches_torch():
    torch.manual_seed(0)
    ours = torch.randn(2, dtype=torch.float64)
    theirs = [value.clone().requires_grad_() for value in ours]
    adam = Adam(ours, torch.tensor([1.0, 3.0]))
    groups = [{"params": [p], "lr": lr} for p, lr in zip(theirs, (0.1, 0.3), strict=True)]
    reference = torch.optim.Adam(groups, betas=(0.9, 0.98))
    for gradient in torch.randn(20, 2, dtype=torch.float64):
        adam.step(gradient, 0.1)
        theirs[0].grad, theirs[1].grad = gradient
        reference.step()
    torch.testing.assert_close(ours, torch.stack(theirs).detach(), atol=1e-6, rtol=0)


def test_ramps_interpolate_between_quantiles():
    column = np.arange(9.0)[:, None]
    embedding = PiecewiseLinearEncoding(column, np.array([True]), 4)
    new = np.linspace(-3, 12, 31)
    embedded = embedding(torch.tensor(new[:, None])).numpy()
    assert np.array_equal(embedded[:, 0], new)
    for i in range(4):
        ramp = [np.interp(x, [2 * i, 2 * i + 2], [0, 1]) for x in (new, column)]
        np.testing.assert_allclose(embedded[:, 1 + i], ramp[0] - ramp[1].mean(), atol=1e-12)


def test_only_numbers_with_several_values_get_ramps_and_their_count_is_bounded():
    rng = np.random.default_rng(0)
    mostly_zero = np.r_[np.zeros(900), rng.random(100)]
    inputs = np.column_stack([mostly_zero > 0, np.ones(1000), mostly_zero, mostly_zero])
    embedding = PiecewiseLinearEncoding(inputs, np.array([True, True, True, False]), 8)
    assert embedding.column.tolist() == [2] * 8
    for d, expected in [(100, 200), (300, 0)]:
        wide = PiecewiseLinearEncoding(rng.normal(size=(20, d)), np.ones(d, dtype=bool), 8)
        assert len(wide.column) == expected


def test_exported_module_is_the_mean_of_the_members():
    torch.manual_seed(0)
    inputs = torch.randn(30, 2, dtype=torch.float64)
    embedding = PiecewiseLinearEncoding(inputs.numpy(), np.ones(2, dtype=bool), 3)
    members = Members(
        4, 5, 3, torch.ones(2, dtype=torch.bool), embedding.column, embedding.column > 0
    )
    members.parameters.data.normal_()
    layers = [(w.detach().double(), b.detach().double()) for w, b in members.layers()]
    expected = members(embedding(inputs).float()).mean(dim=0)
    found = AveragedMembers(embedding, *layers)(inputs).float()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)


def test_folds_are_disjoint_and_stratified():
    labels = torch.tensor([0] * 10 + [1] * 40)
    folds = equal_folds(
        labels, Duplicates.find(np.arange(len(labels), dtype=np.uint64), labels.numpy()), 5
    )
    assert folds.flatten().sort().values.tolist() == list(range(50))
    assert (labels[folds] == 0).sum(dim=1).tolist() == [2] * 5


def test_the_gap_and_the_training_loss_pull_the_mean_alike():
    torch.manual_seed(0)
    loss, outputs = GaussianLoss(2), torch.randn(3, 7, 4, requires_grad=True)
    arguments = outputs, torch.randn(3, 7, 2), torch.tensor([0.5, 2.0])
    (whole,) = torch.autograd.grad(loss.training_loss(*arguments).sum(), outputs)
    (part,) = torch.autograd.grad(loss.fit_loss(*arguments).sum(), outputs)
    torch.testing.assert_close(part[..., :2], whole[..., :2])
    assert not part[..., 2:].any()


def test_decay_finds_the_evidence_maximiser_of_a_linear_model():
    rng = np.random.default_rng(0)
    n, d, n_folds = 1000, 200, 10
    X = rng.normal(size=(n, d))
    y = X @ rng.normal(size=d) / np.sqrt(100) + rng.normal(size=n)
    grid = np.geomspace(10, 1000, 200)[:, None]
    spectrum, basis = np.linalg.eigh(X.T @ X)
    evidence = (basis.T @ X.T @ y) ** 2 / (spectrum + grid) - np.log1p(spectrum / grid)
    best = grid[evidence.sum(axis=1).argmax(), 0]

    # The members' first d weights serve as a ridge regression's, solved exactly at each step.
    members = Members(
        n_folds, 1, 1, torch.ones(d, dtype=torch.bool), torch.arange(0), torch.arange(0) > 0
    )
    theta, gap = members.parameters.data.zero_(), torch.zeros_like(members.parameters)
    decay = WeightDecay(members, n, factor=1.0)
    for _ in range(25):
        for fold in range(n_folds):
            held = np.arange(n) % n_folds == fold
            A, b = X[~held], y[~held]
            ridge = len(A) * decay.strength[0].item() * np.eye(d)
            w = np.linalg.solve(A.T @ A + ridge, A.T @ b)
            gradients = X * (X @ w - y)[:, None]
            theta[fold, :d] = torch.tensor(w)
            gap[fold, :d] = torch.tensor(gradients[held].mean(0) - gradients[~held].mean(0))
        decay.update(gap / n_folds)
    assert decay.precision[0].item() == pytest.approx(best, rel=0.35)


def test_a_resampled_rows_copies_share_its_fold():
    source = np.random.default_rng(0).permutation(np.repeat(np.arange(100), 3))
    labels = source % 2
    folds = equal_folds(torch.tensor(labels), Duplicates.find(row_hashes(source), labels), 5)
    assert sorted(folds.flatten().tolist()) == list(range(300))
    assert [len(set(source[fold])) for fold in folds.numpy()] == [20] * 5
    assert [labels[fold].sum() for fold in folds.numpy()] == [30] * 5
