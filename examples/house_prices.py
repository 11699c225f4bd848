"""The README's picture: intervals for houses that are larger than any in training.

The table is the Ames housing data (De Cock), as read_csv leaves it, from field/ames.csv.gz under
SKLAPLACE_DATA. The largest 15% of the houses are held out, and a random fifth of the others. The
peer is scikit-learn's gradient boosting, fitted for the interval's two quantiles, and widened by
conformal prediction until it covers 90% of the ordinary houses in a quarter of the training rows.

Usage: python examples/house_prices.py [folder] [--quick]
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import train_test_split

from sklaplace import RGPRRegressor
from sklaplace.metrics import interval_coverage
from sklaplace.model_selection import TailSplit

AREA = "Gr_Liv_Area"
BLUE, RED = "#0072B2", "#D55E00"


def boosting_intervals(X: pd.DataFrame, y: pd.Series, X_new: pd.DataFrame) -> np.ndarray:
    """Return 90% intervals by conformalised quantile regression."""
    text = dict.fromkeys(X.select_dtypes(exclude="number"), "category")
    X, X_new = X.astype(text), X_new.astype(text)
    X_fit, X_val, y_fit, y_val = train_test_split(X, y, random_state=0)
    models = [
        HistGradientBoostingRegressor(loss="quantile", quantile=level).fit(X_fit, y_fit)
        for level in (0.05, 0.95)
    ]
    low, high = (model.predict(X_val) for model in models)
    margin = np.quantile(np.maximum(low - y_val, y_val - high), 0.9, method="higher")
    return np.transpose([model.predict(X_new) for model in models]) + np.array([-margin, margin])


def draw(ax: Any, name: str, area: Any, price: Any, intervals: np.ndarray, edge: float) -> None:
    """Draw each house's interval and price, in thousands, and print the coverage on each side."""
    missed = (price < intervals[:, 0]) | (price > intervals[:, 1])
    ax.axvspan(edge, 10_000, color="0.94", zorder=0)
    ax.vlines(area, *intervals.T / 1000, color=BLUE, alpha=0.3, lw=1, label="90% interval")
    ax.plot(area[~missed], price[~missed] / 1000, ".", color="0.15", ms=2, label="Price, inside")
    ax.plot(area[missed], price[missed] / 1000, "x", color=RED, ms=3.5, label="Price, outside")
    sides = {"Familiar\nsizes": area <= edge, "Larger than any\nin training": area > edge}
    for (side, rows), x, align in zip(sides.items(), (-60, 60), ("right", "left"), strict=True):
        covered = interval_coverage(price[rows], intervals[rows])
        ax.text(edge + x, 880, f"{side}:\n{covered:.0%} covered", ha=align, va="top")
        width = np.median(np.diff(intervals[rows]))
        print(f"{name}, {' '.join(side.lower().split())}: {covered:.1%}, ${width:,.0f} wide")
    ax.set(title=name, xlabel="Living area, square feet", xlim=(300, 5800), ylim=(0, 900))
    ax.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/plots"))
    parser.add_argument("--quick", action="store_true", help="train on 300 houses")
    options = parser.parse_args()
    if not (path := Path(os.environ.get("SKLAPLACE_DATA", ""), "field/ames.csv.gz")).is_file():
        sys.exit("Set SKLAPLACE_DATA to a folder that holds field/ames.csv.gz.")

    X = pd.read_csv(path)
    y, edge = X.pop("target"), X[AREA].quantile(0.85)
    train, test = train_test_split(X.index[X[AREA] <= edge], test_size=0.2, random_state=0)
    train, test = train[: 300 if options.quick else None], test.union(X.index[X[AREA] > edge])
    X_train, y_train, X_test = X.loc[train], y[train], X.loc[test]
    models = {
        "RGPRRegressor()": RGPRRegressor(),
        "Told to expect larger ones, by TailSplit": RGPRRegressor(cv=TailSplit(AREA, side="high")),
    }
    intervals = {"Gradient boosting, conformal": boosting_intervals(X_train, y_train, X_test)}
    for name, model in models.items():
        intervals[name] = model.fit(X_train, y_train).predict_interval(X_test)

    figure, axes = plt.subplots(1, 3, figsize=(12, 3.9), sharey=True, layout="constrained")
    for ax, (name, found) in zip(axes, intervals.items(), strict=True):
        draw(ax, name, X_test[AREA].to_numpy(), y[test].to_numpy(), found, edge)
    axes[0].set_ylabel("Sale price, $1,000")
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    options.folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.folder / "readme.png", dpi=110)


if __name__ == "__main__":
    main()
