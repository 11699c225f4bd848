"""What the default regressor costs at four sizes of diamonds, and how it does on a linear signal.

Times are processor seconds on one thread, the best of a few calls. Intervals, ``predict`` and the
bare network each take 10,000 rows. The linear signal is the sum of 100 standard normal columns,
with noise of 0.5, in five draws.

    python examples/benchmarks/default_cost.py --quick
"""

import argparse
import pickle
import time
import timeit
from collections.abc import Callable
from typing import Any

import harness
import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import RidgeCV
from sklearn.metrics import root_mean_squared_error
from threadpoolctl import threadpool_limits

from sklaplace import RGPRRegressor


def seconds(work: Callable[..., Any], *arguments: Any, calls: int = 2) -> float:
    return min(
        timeit.repeat(lambda: work(*arguments), timer=time.process_time, repeat=calls, number=1)
    )


def cost(table: pd.DataFrame, n_rows: int) -> dict[str, float]:
    """Fit on the first rows, and predict the last."""
    X, y, model = table.drop(columns="target"), table["target"], RGPRRegressor(memory=None)
    fit, new = seconds(model.fit, X[:n_rows], y[:n_rows], calls=1), X[-10_000:]
    intervals, network = seconds(model.predict_interval, new), seconds(model.net_.predict, new)
    return {
        "fit, s": fit,
        "saved, MB": len(pickle.dumps(model)) / 1e6,
        "intervals, s": intervals,
        "over the network": intervals / network,
        "predict over the network": seconds(model.predict, new) / network,
        "one row, ms": 1e3 * seconds(model.predict_interval, new[:1], calls=30),
    }


def linear_signal(n_rows: int, seed: int) -> dict[str, float]:
    """Return each model's RMSE on 2,000 new rows."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows + 2000, 100))
    y = X.sum(axis=1) + 0.5 * rng.normal(size=len(X))
    models = {"ours": RGPRRegressor(memory=None), "ridge": RidgeCV(np.logspace(-3, 4, 22))}
    return {
        name: root_mean_squared_error(
            y[n_rows:], it.fit(X[:n_rows], y[:n_rows]).predict(X[n_rows:])
        )
        for name, it in models.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="500 rows, and one draw")
    quick = parser.parse_args().quick
    torch.set_num_threads(1)
    with threadpool_limits(1):
        draws = range(1 if quick else 5)
        errors = {n: pd.DataFrame(linear_signal(n, i) for i in draws).mean() for n in (200, 500)}
        harness.show("RMSE on a linear signal (target: 1.1 of ridge's)", pd.DataFrame(errors).T)
        table = harness.load_table("diamonds", "field").sample(frac=1, random_state=0)
        costs = {n: cost(table, n) for n in ([500] if quick else [500, 1900, 5000, 40_000])}
    title = "Diamonds (targets: 10 MB; 8 times the network's time for intervals, 2 for predict)"
    harness.show(title, pd.DataFrame(costs).T, "{:.1f}")


if __name__ == "__main__":
    main()
