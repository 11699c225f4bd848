import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, pdist

from sklaplace._methods.novelty.neighbors import Neighborhood, nearest
from sklaplace._methods.novelty.scatter import MAX_WIDTH, folded


def cloud(n, seed, width=6):
    """Two clusters, one five times as wide as the other."""
    rng = np.random.default_rng(seed)
    wide = rng.random((n, 1)) < 0.5
    return rng.normal(size=(n, width)) * np.where(wide, 5, 1) + 40 * wide


def dense_logs(x, rows, local):
    spacing = np.sort(cdist(rows, rows))[:, 1:11].mean(1)
    low, typical, high = np.quantile(spacing, [0.02, 0.5, 0.95])
    distances = cdist(x, rows) / (spacing.clip(low, high) if local else typical)
    if x is rows:
        np.fill_diagonal(distances, np.inf)
    return np.log(np.hypot(np.sort(distances)[:, :3], 0.1).mean(1))


def test_nearest_is_exact():
    x, rows = cloud(50, 0), cloud(300, 1)
    distances, positions = nearest(torch.tensor(x), torch.tensor(rows), 4)
    np.testing.assert_allclose(distances, np.sort(cdist(x, rows))[:, :4])
    np.testing.assert_array_equal(positions, np.argsort(cdist(x, rows))[:, :4])


@pytest.mark.parametrize("local", [False, True])
def test_few_rows_give_the_exact_score(local):
    x, rows = cloud(50, 0), cloud(8, 1)
    own = dense_logs(rows, rows, local)
    expected = (dense_logs(x, rows, local) - own.mean()) / max(own.std(ddof=1), 0.1)
    found = Neighborhood.of(torch.tensor(rows), local=local)(torch.tensor(x))
    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("n_rows", [101, 1500])
def test_the_shortcuts_stay_close_to_the_exact_distance(n_rows, local):
    x, rows = cloud(500, 0), cloud(n_rows, 1)
    index = Neighborhood.of(torch.tensor(rows), local=local)
    logs = index(torch.tensor(x)).numpy() * index.deviation + index.mean
    errors = logs - dense_logs(x, rows, local)
    assert errors.min() > -1e-9
    assert errors.mean() < 0.025
    assert np.quantile(errors, 0.99) < 0.2
    assert index.mean == pytest.approx(dense_logs(rows, rows, local).mean(), abs=0.025)


@pytest.mark.parametrize("n_rows", [2, 5, 101, 1500])
def test_a_common_row_is_all_three_neighbours(n_rows):
    rows = torch.tensor(cloud(n_rows, 1))
    rows[1] = -50
    plain = Neighborhood.of(rows, local=True)
    index = Neighborhood.of(rows, local=True, common=torch.arange(n_rows) == 1)
    assert float(index(rows[1:2])) * index.deviation + index.mean == pytest.approx(np.log(0.1))
    if n_rows > 100:
        np.testing.assert_allclose(index(rows[2:]), plain(rows[2:]), atol=1e-9)


def test_ties_on_a_grid_do_not_depend_on_the_other_rows():
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.indices((3,) * 6).reshape(6, -1).T / 3)
    index = Neighborhood.of(torch.tensor(rows), local=True)
    x = torch.tensor(rng.integers(5, size=(200, 6)) / 6)
    np.testing.assert_allclose(torch.cat([index(row[None]) for row in x]), index(x), atol=1e-9)


@pytest.mark.parametrize("n_rows", [1, 2, 4, 9, 700])
def test_identical_rows_still_order_distances(n_rows):
    index = Neighborhood.of(torch.zeros(n_rows, 2, dtype=torch.float64), local=True)
    scores = index(torch.tensor([[0, 0], [1, 0], [1e30, 0]], dtype=torch.float64))
    assert scores.isfinite().all()
    assert (scores.diff() > 0).all()


def test_folding_keeps_distances():
    rows = np.random.default_rng(0).random((20, 5 * MAX_WIDTH + 3))
    short = folded(torch.tensor(rows))
    assert short.shape == (20, MAX_WIDTH)
    np.testing.assert_allclose(pdist(short), pdist(rows), rtol=0.1)
