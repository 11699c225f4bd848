"""Choose which rows to label, twenty at a time, and compare that with choosing at random.

Each pick is the row whose label would remove the most variance from the whole pool. The covariance
is then conditioned on it, which needs no label, so a batch does not fill up with near copies.

Usage: python examples/active_learning.py [folder] [--quick] [--sets NAME ...]
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib import pyplot as plt
from sklearn.metrics import root_mean_squared_error

from sklaplace import RGPRRegressor
from sklaplace.datasets import UCI_NAMES, load_uci

FIRST, BATCH, MOST_POOL = 40, 20, 700


def choose(model: RGPRRegressor, pool: np.ndarray, size: int) -> list[int]:
    """Return the positions of the rows to label next."""
    noise = model.predict_uncertainty(pool).aleatoric
    covariance = model.predict(pool, return_cov=True)[1] - np.diag(noise)
    chosen: list[int] = []
    for _ in range(size):
        totals = covariance.diagonal() + noise
        gains = np.square(covariance).sum(axis=0) / totals
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        covariance -= np.outer(covariance[best], covariance[best]) / totals[best]
    return chosen


def errors(name: str, seed: int, counts: range, *, at_random: bool) -> list[float]:
    """Return the RMSE, on a quarter of the rows, after each of these counts of labels."""
    data, rng = load_uci(name), np.random.default_rng(seed)
    X, y, order = data.data, data.target, rng.permutation(len(data.target))
    test, rest = np.split(order, [len(order) // 4])
    labelled, pool = np.split(rest[:MOST_POOL], [FIRST])
    found = []
    for count in counts:
        model = RGPRRegressor(random_state=seed).fit(X[labelled], y[labelled])
        found.append(root_mean_squared_error(y[test], model.predict(X[test])))
        if count < counts[-1]:  # The pool is shuffled, so its first rows are a random choice.
            chosen = list(range(BATCH)) if at_random else choose(model, X[pool], BATCH)
            labelled, pool = np.append(labelled, pool[chosen]), np.delete(pool, chosen)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/plots"))
    parser.add_argument("--quick", action="store_true", help="one set, one seed and two batches")
    parser.add_argument("--sets", nargs="+", choices=UCI_NAMES, metavar="NAME")
    options = parser.parse_args()
    sets = options.sets or (["yacht"] if options.quick else ["concrete", "energy", "yacht"])
    seeds, budget = ([0], 80) if options.quick else (range(10, 18), 200)
    counts = range(FIRST, budget + 1, BATCH)

    figure = plt.figure(figsize=(3.4 * len(sets), 3.2), layout="constrained")
    for ax, name in zip(figure.subplots(1, len(sets), squeeze=False)[0], sets, strict=True):
        ours, random = (
            np.mean([errors(name, seed, counts, at_random=way) for seed in seeds], axis=0)
            for way in (False, True)
        )
        needed = next((n for n, e in zip(counts, ours, strict=True) if e <= random[-1]), None)
        print(
            f"{name}: from {budget} labels, an RMSE of {ours[-1]:.3g} against {random[-1]:.3g} at "
            f"random, which is {f'reached with {needed}' if needed else 'not reached'}"
        )
        ax.plot(counts, ours, "o-", label="By the posterior")
        ax.plot(counts, random, "o-", label="At random")
        ax.axhline(random[-1], color="k", linestyle=":")
        ax.set(title=name, xlabel="Labels")
    figure.axes[0].set_ylabel("Test RMSE")
    figure.axes[0].legend(frameon=False)
    options.folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.folder / "active-learning.png", dpi=90)


if __name__ == "__main__":
    main()
