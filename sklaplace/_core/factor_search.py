"""Search for one positive number, where the loss may have several dips."""

import math
from collections.abc import Callable
from typing import SupportsFloat

import numpy as np
from scipy.optimize import minimize_scalar


def best_factor(loss: Callable[[float], SupportsFloat], low: float, high: float) -> float:
    """Return the factor between two limits at which a loss is least."""
    grid = np.linspace(math.log(low), math.log(high), 13)
    best = int(np.argmin([float(loss(math.exp(t))) for t in grid]))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    found = minimize_scalar(lambda t: float(loss(math.exp(t))), bounds=bounds, method="bounded")
    return math.exp(found.x)
