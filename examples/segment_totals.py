"""A power plant's total output in each band of temperature, with an interval for each total.

Hours of one band are alike, so the model errs the same way on them, and that error does not
average out. The picture sets ``predict_total`` beside intervals that take the hours to be
independent.

Usage: python examples/segment_totals.py [folder] [--quick]
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib import pyplot as plt
from scipy.stats import norm
from sklearn.model_selection import train_test_split

from sklaplace import RGPRRegressor
from sklaplace.datasets import load_uci


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/plots"))
    parser.add_argument("--quick", action="store_true", help="fewer rows")
    options = parser.parse_args()

    data = load_uci("power")
    sizes = {"train_size": 100, "test_size": 500} if options.quick else {"train_size": 1000}
    X, X_new, y, y_new = train_test_split(data.data, data.target, random_state=0, **sizes)
    band = 2 * (X_new[:, 0].clip(4, 33) // 2)  # The first column is the temperature.

    model = RGPRRegressor().fit(X, y)
    found = model.predict_total(X_new, by=band)

    members = band == found.group[:, None]
    errors = members @ y_new - found.total
    naive = norm.ppf(0.95) * np.sqrt(members @ model.predict_uncertainty(X_new).total)
    intervals = {
        "predict_total": (found.low - found.total, found.high - found.total),
        "As if the hours were independent": (-naive, naive),
    }
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for width, (label, (low, high)) in zip([1.7, 0.8], intervals.items(), strict=True):
        held = np.sum((low <= errors) & (errors <= high))
        print(text := f"{label}: {held} of {len(errors)} totals are in their 90% intervals")
        axes.bar(found.group + 1, high - low, width, low, label=text.partition(" totals")[0])
    axes.plot(found.group + 1, errors, "k.", label="Actual total")
    axes.use_sticky_edges = False
    axes.set(xlabel="Temperature, °C", ylabel="Output less the predicted total, MWh")
    figure.legend(ncols=3, loc="outside upper center", frameon=False)
    options.folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.folder / "segment-totals.png", dpi=90)


if __name__ == "__main__":
    main()
