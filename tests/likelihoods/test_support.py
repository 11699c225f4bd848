"""Bounds and whole numbers are taken on evidence alone."""

import numpy as np
import pytest

from sklaplace._likelihoods.regression.support import Support

N, OPEN = 600, (-np.inf, np.inf)
TARGETS = {
    "mostly zero": (lambda r: r.exponential(size=N) * (r.random(N) < 0.3), (0, np.inf), False),
    "long tail": (lambda r: r.lognormal(size=N), (0, np.inf), False),
    "counts": (lambda r: r.poisson(2.0, N), (0, np.inf), True),
    "capped": (lambda r: r.normal(40, 8, N).clip(max=50), (-np.inf, 50), False),
    "a share": (lambda r: r.normal(0.5, 0.4, N).clip(0, 1), (0, 1), False),
    "happens to be positive": (lambda r: r.normal(10, 2, N), OPEN, False),
    "evenly positive": (lambda r: r.uniform(0, 5, N), OPEN, False),
    "positive with one outlier": (lambda r: np.r_[r.normal(10, 2, N), 900], OPEN, False),
    "skewed through zero": (lambda r: r.lognormal(size=N) - 1, OPEN, False),
    "rounded": (lambda r: r.normal(70, 10, N).round(), OPEN, True),
    "a design's repeats": (lambda r: np.repeat(r.normal(size=40), 12), OPEN, False),
    "evenly whole": (lambda r: r.integers(20, 60, N), OPEN, True),
    "years": (lambda r: r.integers(2015, 2024, N), OPEN, True),
    "a bell of whole numbers": (
        lambda r: np.repeat(range(4, 9), [32, 100, 300, 100, 32]),
        OPEN,
        True,
    ),
    "ratings": (lambda r: r.integers(1, 6, N), (1, 5), True),
    "losses": (lambda r: -r.lognormal(size=N), (-np.inf, 0), False),
    "one refund": (lambda r: np.r_[-20, np.zeros(400), r.lognormal(size=200)], (0, np.inf), False),
    "a design's steps": (lambda r: np.arange(N), OPEN, False),
}


@pytest.mark.parametrize("name", TARGETS)
def test_what_is_taken_from_a_target(name):
    draw, bounds, whole = TARGETS[name]
    y = draw(np.random.default_rng(0)).astype(float)[:, None]
    found = Support.of_atoms(y).with_natural_zero(y)
    assert (found.low[0], found.high[0], found.whole[0]) == (*bounds, whole)


def test_weights_count_as_rows():
    y = np.r_[np.random.default_rng(0).normal(size=N).clip(max=2.2), 3, 3, 3][:, None]
    assert Support.of_atoms(y).high == np.inf
    assert Support.of_atoms(y, np.where(y[:, 0] == 3, 20, 1)).high == 3
