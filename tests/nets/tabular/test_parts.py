import numpy as np
import pytest
import torch

from sklaplace._data.duplicates import Duplicates, row_hashes
from sklaplace._data.splits import equal_folds
from sklaplace._network.adam import Adam, cooling
from sklaplace.nets._tabular.decay import WeightDecay
from sklaplace.nets._tabular.embedding import embed
from sklaplace.nets._tabular.members import Members
from sklaplace.nets._tabular.schedule import TrainingSchedule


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


def test_folds_are_disjoint_and_stratified():
    labels = torch.tensor([0] * 10 + [1] * 40)
    folds = equal_folds(
        labels, Duplicates.find(np.arange(len(labels), dtype=np.uint64), labels.numpy()), 5
    )
    assert folds.flatten().sort().values.tolist() == list(range(50))
    assert (labels[folds] == 0).sum(dim=1).tolist() == [2] * 5


@pytest.mark.parametrize(
    ("losses", "elastic", "n_steps"),
    [
        (lambda step: [1.0], True, 1000),
        (lambda step: [1.0], False, 3000),
        (lambda step: [1 + (step < 250)], True, 1500),
        (lambda step: [1 + 0.1 * (step % 100 == 0)], True, 3000),
        (lambda step: [1.0, step**-0.1], True, 3000),
    ],
)
def test_training_is_cut_short_only_if_no_held_out_loss_moves(losses, elastic, n_steps):
    schedule = TrainingSchedule(3000, elastic=elastic)
    for step in range(1, 3000):
        if schedule.looks_after(step):
            schedule.note(step, torch.tensor(losses(step)))
    assert schedule.n_steps == n_steps
    assert cooling(round(0.29 * n_steps), schedule.n_steps) == 1
    assert cooling(n_steps, schedule.n_steps) == 0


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
    members = Members(embed(X, y, np.zeros(d, bool), 0, torch.device("cpu")), n_folds, 1, 1, 1)
    members.parameters.zero_()
    theta, gap = members.first.weight.detach()[:, 0], members.first.weight.grad[:, 0]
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
        decay.update(members.gradient / n_folds)
    assert decay.precision[0].item() == pytest.approx(best, rel=0.35)


def test_a_resampled_rows_copies_share_its_fold():
    source = np.random.default_rng(0).permutation(np.repeat(np.arange(100), 3))
    labels = source % 2
    folds = equal_folds(torch.tensor(labels), Duplicates.find(row_hashes(source), labels), 5)
    assert sorted(folds.flatten().tolist()) == list(range(300))
    assert [len(set(source[fold])) for fold in folds.numpy()] == [20] * 5
    assert [labels[fold].sum() for fold in folds.numpy()] == [30] * 5
