"""Search for one positive number, where the loss may have several dips."""

import math
from collections.abc import Callable
from typing import SupportsFloat

import numpy as np
from scipy.optimize import minimize_scalar


def best_factor(
    loss: Callable[[float], SupportsFloat],
    low: float,
    high: float,
    n_grid: int = 13,
    tolerance: float = 1e-5,
) -> float:
    """Minimise on a logarithmic grid, then around its best point, to a relative tolerance."""
    grid = np.linspace(math.log(low), math.log(high), n_grid)
    best = int(np.argmin([float(loss(math.exp(t))) for t in grid])) if n_grid > 2 else 0
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, n_grid - 1)]
    found = minimize_scalar(
        lambda t: float(loss(math.exp(t))), bounds=bounds, options={"xatol": tolerance}
    )
    return math.exp(found.x)
