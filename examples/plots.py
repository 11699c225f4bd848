"""Draw sklaplace's displays into a folder, each alone and as a gallery.

Usage: python examples/plots.py [folder] [--quick]
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import pyplot as plt
from sklearn.datasets import load_diabetes, load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from skorch import NeuralNetClassifier
from torch import nn
from tqdm import tqdm

from sklaplace import LaplaceClassifier, RGPRClassifier, RGPRRegressor, plots, scorers
from sklaplace.nets import TabularNetRegressor

#: Draws on the given axes, or on a new figure, and returns the display.
Drawing = Callable[[Any], Any]


def compared(draw: Callable[..., Any], models: dict[str, Any], *data: Any) -> Drawing:
    def drawing(ax: Any) -> Any:
        for name, model in models.items():
            display = draw(model, *data, name=name, ax=ax)
            ax = display.ax_
        return display

    return drawing


def digits(quick: bool) -> dict[str, Drawing]:
    """Train a small network on the digits 0 to 6, and keep 7 to 9 as outliers."""
    X, y = load_digits(return_X_y=True)
    X = (X / 16).astype(np.float32)
    unseen = X[y >= 7]
    X_train, X_test, y_train, y_test = train_test_split(
        X[y < 7], y[y < 7], train_size=100, stratify=y[y < 7], random_state=0
    )
    torch.manual_seed(0)
    net = NeuralNetClassifier(
        nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 7)),
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        lr=0.03,
        max_epochs=60 if quick else 200,
        train_split=None,
        verbose=0,
    ).fit(X_train, y_train)
    laplace = LaplaceClassifier(FrozenEstimator(net)).fit(X_train, y_train)
    rgpr = RGPRClassifier(FrozenEstimator(laplace)).fit(X_train, y_train)
    both = {"Plain network": net, "RGPR": rgpr}

    def ray(ax: Any) -> Any:
        draw, rows = plots.RayDisplay.from_estimator, X_test[:100]
        ax = draw(net, rows, name="Plain network", ax=ax).ax_
        draw(
            laplace,
            rows,
            name="Laplace alone",
            ax=ax,
            color="#009E73",
            ls=":",
            marker="^",
            markevery=3,
        )
        return draw(rgpr, rows, name="RGPR", ax=ax)

    return {
        "reliability": compared(plots.ReliabilityDisplay.from_estimator, both, X_test, y_test),
        "detection": compared(plots.DetectionDisplay.from_estimator, both, X_test, unseen),
        "rejection": compared(plots.RejectionDisplay.from_estimator, both, X_test, y_test),
        "ray": ray,
        "embedding": lambda ax: plots.EmbeddingDisplay.from_estimator(
            rgpr, X_test, y_test, outliers=unseen[:150], ax=ax
        ),
    }


def diabetes(quick: bool) -> dict[str, Drawing]:
    """Search over two parameters of a regressor, and check the winner's intervals."""
    X, y = load_diabetes(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.5, random_state=0)
    priors, variances = [0.001, 0.1, 10, 1000], [0.001, 0.01, 0.1, 1]
    step = 2 if quick else 1
    search = GridSearchCV(
        make_pipeline(MinMaxScaler(), RGPRRegressor(small_net() if quick else None)),
        {
            "rgprregressor__prior_precision": priors[::step],
            "rgprregressor__kernel_variance": variances[::step],
        },
        scoring={"neg_nll": scorers.neg_nll},
        refit="neg_nll",
        cv=2 if quick else 3,
    ).fit(X_train, y_train)

    def coverage(ax: Any) -> Any:
        # A plain network has no error bars. The usual stand-in is its RMSE in training.
        spread = np.sqrt(np.mean((search.predict(X_train) - y_train) ** 2))
        plain = plots.CoverageDisplay.from_predictions(
            y_test, search.predict(X_test), spread, name="Training RMSE", ax=ax
        )
        return plots.CoverageDisplay.from_estimator(
            search, X_test, y_test, name="RGPR", ax=plain.ax_
        )

    return {
        "coverage": coverage,
        "search": lambda ax: plots.SearchDisplay.from_estimator(search, ax=ax),
    }


def small_net() -> TabularNetRegressor:
    return TabularNetRegressor(n_members=2, width=16, max_epochs=100)


def sine(quick: bool) -> dict[str, Drawing]:
    """Fit two stretches of a sine wave."""
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(-4, -1.5, 40), rng.uniform(1.5, 4, 40)]
    X, y = x[:, None], np.sin(x) + rng.normal(0, 0.15, len(x))
    model = RGPRRegressor(small_net() if quick else None).fit(X, y)
    return {
        "bands": lambda ax: plots.BandDisplay.from_estimator(
            model, X, y, name="RGPR", ax=ax, color="#D55E00"
        )
    }


def gallery(drawings: dict[str, Drawing]) -> Any:
    layout = [
        ["reliability", "coverage", "rejection"],
        ["detection", "detection", "ray"],
        ["bands", "search", "embedding"],
    ]
    figure = plt.figure(figsize=(14, 12), layout="constrained")
    for row, names in zip(figure.subfigures(3), layout, strict=True):
        widths = {name: names.count(name) for name in names}
        cells = row.subfigures(1, len(widths), width_ratios=list(widths.values()))
        for cell, name in zip(cells, widths, strict=True):
            cell.suptitle(type(drawings[name](cell.subplots())).__name__, weight="bold")
    return figure


def save(figure: Any, path: Path, dpi: int = 120) -> None:
    figure.savefig(path, dpi=dpi)
    plt.close(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/plots"))
    parser.add_argument("--quick", action="store_true", help="smaller networks, and no gallery")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)

    drawings = digits(options.quick) | diabetes(options.quick) | sine(options.quick)
    for name, drawing in tqdm(drawings.items(), "Drawing", disable=None):
        save(drawing(None).figure_, options.folder / f"{name}.png")
    if not options.quick:
        save(gallery(drawings), options.folder / "gallery.png", dpi=80)
    print(f"The pictures are in {options.folder}.")


if __name__ == "__main__":
    main()
