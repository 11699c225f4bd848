"""Time the default models on one raw record, side by side with CatBoost, on one thread.

The targets are twice CatBoost's time for ``predict``, and three times for ``predict_interval``.
CatBoost takes no dicts. To be read by name, its record goes through a data frame, whose making is
timed too. It is also timed on a frame that is already made, and on a list in the columns' order.

    python examples/benchmarks/serving.py [--quick]
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

import harness
import numpy as np
import pandas as pd
import torch
from catboost import CatBoostClassifier, CatBoostRegressor

from sklaplace import RGPRClassifier, RGPRRegressor

REGRESSION, CLASSIFICATION = ["insurance", "diamonds", "bikes", "ames"], ["churn", "loans"]


def milliseconds(calls: dict[str, Callable[[int], Any]], n_rows: int) -> dict[str, float]:
    """Return each call's median processor time. They take turns, so that all meet the same load."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for rows in np.array_split(np.arange(n_rows), n_rows // 10):
        for name, call in calls.items():
            for row in rows:
                start = time.process_time()
                call(row)
                times[name].append(time.process_time() - start)
    return {name: 1e3 * float(np.median(own)) for name, own in times.items()}


def measure(name: str, n_training: int, n_timed: int, n_trees: int) -> dict[str, float]:
    X = harness.load_table(name, "field").sample(frac=1, random_state=0)[: n_timed + n_training]
    y, classes = X.pop("target"), name in CLASSIFICATION
    ours = (RGPRClassifier if classes else RGPRRegressor)().fit(X[n_timed:], y[n_timed:])
    text = list(X.select_dtypes(exclude=["number", "bool"]))
    filled = X.fillna(dict.fromkeys(text, ""))  # CatBoost refuses a gap in text.
    peer = (CatBoostClassifier if classes else CatBoostRegressor)(
        n_trees, cat_features=text, verbose=False, allow_writing_files=False, thread_count=1
    ).fit(filled[n_timed:], y[n_timed:])

    records, theirs = (table[:n_timed].to_dict("records") for table in (X, filled))
    frames = [filled[row : row + 1] for row in range(n_timed)]
    predict = peer.predict_proba if classes else peer.predict
    calls = {
        "CatBoost": lambda i: predict(pd.DataFrame([theirs[i]]), thread_count=1),
        "on a frame": lambda i: predict(frames[i], thread_count=1),
        "on a list": lambda i: predict(list(theirs[i].values()), thread_count=1),
        "predict": lambda i: (ours.predict_proba if classes else ours.predict)([records[i]]),
    }
    if not classes:
        calls["interval"] = lambda i: ours.predict_interval([records[i]])
    return milliseconds(calls, n_timed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    names = REGRESSION[:1] if quick else REGRESSION + CLASSIFICATION
    sizes = (100, 10, 10) if quick else (1500, 200, 500)
    results = pd.DataFrame({name: measure(name, *sizes) for name in names}).T
    harness.show(
        "Milliseconds for one record. A classifier's are for predict_proba", results, "{:.2f}"
    )
    ratios = results[["predict", "interval"]].div(results["CatBoost"], axis=0)
    harness.show("Over CatBoost's time (at most 2, and 3)", ratios, "{:.1f}")
