"""An interval for the sum of a target over a segment's rows, beside one that ignores covariance.

Rows of one segment are alike, so the model errs the same way on them, and that error does not
average out. The segments are eight k-means clusters of up to 1,000 new rows; 300 rows train.

Usage: python examples/segment_totals.py [folder] [--quick]
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib import pyplot as plt
from scipy.stats import norm
from sklearn.cluster import KMeans
from sklearn.preprocessing import scale

from sklaplace import RGPRRegressor
from sklaplace.datasets import load_uci

SETS = ["concrete", "energy", "kin8nm", "power", "protein", "wine"]
WIDTH = norm.ppf(0.95)  # Half of a 90% interval, in standard deviations.


def totals(name: str, seed: int) -> np.ndarray:
    """Return, for each segment, its total's error and two deviations: joint, and independent."""
    data = load_uci(name)
    train, new = np.split(np.random.default_rng(seed).permutation(len(data.target))[:1300], [300])
    model = RGPRRegressor(random_state=seed).fit(data.data[train], data.target[train])
    segments = KMeans(8, random_state=seed).fit_predict(scale(data.data[new]))
    found = []
    for segment in range(8):
        rows = new[segments == segment]
        mean, covariance = model.predict(data.data[rows], return_cov=True)
        error = data.target[rows].sum() - mean.sum()
        found.append([error, np.sqrt(covariance.sum()), np.sqrt(covariance.trace())])
    return np.array(found)


def draw(results: dict[str, np.ndarray], path: Path) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    first, places = next(iter(results)), np.arange(len(results))
    error, *deviations = results[first][:16].T
    for i, (label, deviation) in enumerate(zip(["Joint", "Independent"], deviations, strict=True)):
        left.bar(range(len(error)), 2 * WIDTH * deviation, 0.8 - 0.4 * i, -WIDTH * deviation)
        covered = [np.mean(abs(own[:, 0]) < WIDTH * own[:, 1 + i]) for own in results.values()]
        right.bar(places + 0.4 * i - 0.2, 100 * np.array(covered), 0.4, label=label)
    left.plot(error, "k.")
    left.set(title=f"90% intervals on {first}", xlabel="Segment", xticks=[])
    left.set_ylabel("True total less the predicted one")
    right.axhline(90, color="k", linestyle=":")
    right.set(title="Totals covered, %", xticks=places, xticklabels=results, ylim=(0, 115))
    right.legend(ncols=2, loc="upper center", frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/plots"))
    parser.add_argument("--quick", action="store_true", help="one set and one seed")
    options = parser.parse_args()
    sets, seeds = (SETS[:1], [0]) if options.quick else (SETS, range(10, 20))

    results = {name: np.vstack([totals(name, seed) for seed in seeds]) for name in sets}
    for name, own in {**results, "all": np.vstack([*results.values()])}.items():
        joint, independent = (abs(own[:, :1]) < WIDTH * own[:, 1:]).mean(axis=0)
        print(f"{name}: joint intervals cover {joint:.0%}, independent ones {independent:.0%}")
    options.folder.mkdir(parents=True, exist_ok=True)
    draw(results, options.folder / "segment-totals.png")


if __name__ == "__main__":
    main()
