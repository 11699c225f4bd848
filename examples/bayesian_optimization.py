"""Minimise the Branin function in 40 evaluations, each where the expected improvement is largest.

Its least value is 0.398. The first eight points are a Latin hypercube. Each later one is the best
of 2,000 random candidates, under our default or under scikit-learn's Gaussian process.

Usage: python examples/bayesian_optimization.py [folder] [--quick]
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib import pyplot as plt
from scipy.stats import norm, qmc
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

from sklaplace import RGPRRegressor

#: From the points so far and their values, to the mean and the deviation at some candidates.
Surrogate = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def branin(points: np.ndarray) -> np.ndarray:
    """Return its values, with its usual domain scaled to the unit square."""
    a, b = 15 * points[..., 0] - 5, 15 * points[..., 1]
    valley = b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def network(X: np.ndarray, y: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # A positive target would be learnt on a log link, where doubt is skewed. The formula for the
    # expected improvement needs it Gaussian, so the values are centred, as they are for the GP.
    mean, variance = RGPRRegressor().fit(X, y - y.mean()).predict_latent(candidates)
    return y.mean() + mean[:, 0], np.sqrt(variance[:, 0])


def process(X: np.ndarray, y: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    kernel = 1.0 * Matern([0.3, 0.3], length_scale_bounds=(0.05, 10), nu=2.5)
    model = GaussianProcessRegressor(kernel, alpha=1e-6, normalize_y=True)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model.fit(X, y).predict(candidates, return_std=True)


def minimize(surrogate: Surrogate, budget: int, seed: int) -> np.ndarray:
    """Return the points that were evaluated, in order."""
    rng = np.random.default_rng(seed)
    X = qmc.LatinHypercube(2, rng=rng).random(8)
    while len(X) < budget:
        y, candidates = branin(X), rng.random((2000, 2))
        mean, deviation = surrogate(X, y, candidates)
        z = (y.min() - mean) / deviation
        improvement = deviation * (z * norm.cdf(z) + norm.pdf(z))
        X = np.vstack([X, candidates[improvement.argmax()]])
    return X


def draw(runs: dict[str, np.ndarray], path: Path) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
    grid = np.stack(np.meshgrid(*2 * [np.linspace(0, 1, 100)]), axis=-1)
    left.contourf(grid[..., 0], grid[..., 1], np.log(branin(grid)), 12, cmap="Greys_r", alpha=0.6)
    points = runs["RGPRRegressor"][0]
    dots = left.scatter(*points.T, c=1 + np.arange(len(points)), cmap="plasma")
    figure.colorbar(dots, label="Evaluation")
    left.set(title="One run of RGPRRegressor", xticks=[], yticks=[])
    for name, points in runs.items():
        best = np.minimum.accumulate(branin(points), axis=1)
        low, median, high = np.quantile(best, [0.25, 0.5, 0.75], axis=0)
        right.semilogy(steps := 1 + np.arange(len(median)), median, label=name)
        right.fill_between(steps, low, high, alpha=0.2)
    right.set(title="The best value so far: median and quartiles", xlabel="Evaluations")
    right.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/plots"))
    parser.add_argument("--quick", action="store_true", help="one seed and 12 evaluations")
    options = parser.parse_args()
    seeds, budget = ([0], 12) if options.quick else (range(10, 30), 40)

    runs = {
        name: np.array([minimize(surrogate, budget, seed) for seed in seeds])
        for name, surrogate in {"RGPRRegressor": network, "Gaussian process": process}.items()
    }
    runs["At random"] = np.random.default_rng(0).random((len(seeds), budget, 2))
    for name, points in runs.items():
        best = branin(points).min(axis=1)
        print(f"{name}: a median best of {np.median(best):.2f}, and {best.max():.2f} at worst")
    options.folder.mkdir(parents=True, exist_ok=True)
    draw(runs, options.folder / "bayesian-optimization.png")


if __name__ == "__main__":
    main()
