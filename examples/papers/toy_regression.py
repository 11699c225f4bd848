"""Error bars around a curve, with and without RGPR (the RGPR paper's Figure 7).

    python examples/papers/toy_regression.py --figure toy.png

The paper does not give its toy data, so these are two noisy stretches of a sine.
"""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
import torch
from experiment import make_parser, show
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNetRegressor
from torch import nn
from tqdm import tqdm

from sklaplace import LaplaceRegressor, MAPRegressor, RGPRRegressor
from sklaplace.plots import BandDisplay

POSITIONS = (0, 1, 10, 100, 1e4, 1e6)


def module() -> nn.Module:
    return nn.Sequential(nn.Linear(1, 50), nn.ReLU(), nn.Linear(50, 1))


def fit_models(X: np.ndarray, y: np.ndarray, steps: int) -> dict[str, Any]:
    net = NeuralNetRegressor(
        module,
        optimizer=torch.optim.Adam,
        optimizer__weight_decay=1e-4,
        lr=0.01,
        max_epochs=steps,
        train_split=None,
        verbose=0,
    )
    laplace = LaplaceRegressor(net, subset_of_weights="all", noise="constant")
    models = {
        "MAP": MAPRegressor(net, noise="constant"),
        "Laplace": laplace,
        "Laplace-RGPR, σ² = 0.001": RGPRRegressor(FrozenEstimator(laplace), kernel_variance=0.001),
        "Laplace-RGPR, σ² = 0.1": RGPRRegressor(FrozenEstimator(laplace), kernel_variance=0.1),
    }
    return {
        name: model.fit(X, y) for name, model in tqdm(models.items(), unit="model", leave=False)
    }


def draw(models: dict[str, Any], X: np.ndarray, y: np.ndarray, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 6.5), layout="constrained")
    axes = figure.subplots(2, 2, sharex=True, sharey=True)
    for ax, (name, model) in zip(axes.flat, models.items(), strict=True):
        grid = np.linspace(-5, 5, 400)
        BandDisplay.from_estimator(model, X, y, grid=grid, coverage=0.68, name="Mean", ax=ax)
        ax.set(title=name, ylim=(-8, 8))
        ax.label_outer()
    figure.savefig(path, dpi=100)


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--figure", type=Path, metavar="FILE", help="draw the bands into this file")
    options = parser.parse_args(arguments)
    if options.figure and not importlib.util.find_spec("matplotlib"):
        parser.error('--figure needs matplotlib, from pip install ".[plot]".')
    if options.figure and not options.figure.parent.is_dir():
        parser.error(f"--figure: there is no folder {options.figure.parent}.")

    torch.set_num_threads(1)  # More only slow down a network this small.
    rng = np.random.default_rng(0)
    X = rng.uniform(0.5, 1.5, (100, 1)) * rng.choice([-1, 1], (100, 1))
    y = np.sin(3 * X[:, 0]) + 0.1 * rng.standard_normal(len(X))
    models = fit_models(X, y, 200 if options.quick else 1500)

    def cells(name: str) -> list[str]:
        bars = models[name].predict(np.reshape(POSITIONS, (-1, 1)), return_std=True)[1]
        power = np.log(bars[-1] / bars[-2]) / np.log(POSITIONS[-1] / POSITIONS[-2])
        return [name, *(f"{bar:.3g}" for bar in bars), f"{power:.2f}"]

    title = "Predictive standard deviations, and the power of x at which they end up growing"
    show(title, ["Method", *(f"x = {x:g}" for x in POSITIONS), "Power"], map(cells, models))
    if options.figure:
        draw(models, X, y, options.figure)


if __name__ == "__main__":
    main()
