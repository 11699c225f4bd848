"""NLL on a new style of each known class, and what guarding against it costs on ordinary rows.

Each table has at most 2,400 rows at random. Each class is cut into four k-means clusters, and the
second largest of every class is held out as "shifted", then the third. "Near" is a random quarter
of the rest. "clusters" is RGPR under ``cv=ClusterSplit()``, which finds clusters of its own.

    python examples/benchmarks/shifted_classes.py --quick
"""

from typing import Any

import harness
import numpy as np
from sklearn.cluster import KMeans
from sklearn.preprocessing import scale

SETS = ["pendigits", "segment", "satimage", "dry_bean", "letter", "yeast"]
QUICK_SETS = ["yeast"]
ROWS = ["laplace", "rgpr", "clusters"]


def load(name: str, split: int, seed: int = 0) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the rows and labels that train, those that are near, and those that are shifted."""
    table = harness.load_table(name).drop_duplicates()
    table = table.sample(min(len(table), 2400), random_state=seed)
    y, X = table.pop("target").to_numpy(str), table.to_numpy(float)
    points, shifted = scale(X), np.zeros(len(y), bool)
    for label in np.unique(y):
        own = np.flatnonzero(y == label)
        cluster = KMeans(4, n_init=3, random_state=seed).fit_predict(points[own])
        shifted[own] = cluster == np.argsort(-np.bincount(cluster), kind="stable")[split + 1]
    near = ~shifted & (np.random.default_rng(seed).random(len(y)) < 0.25)
    masks = {"train": ~shifted & ~near, "near": near, "shifted": shifted}
    return {part: (X[mask], y[mask]) for part, mask in masks.items()}


def score(model: Any, parts: dict[str, tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    from sklaplace import metrics, scorers

    X, y = parts["shifted"]
    proba = model.predict_proba(X)
    return {
        "near": -scorers.neg_nll(model, *parts["near"]),
        "nll": -scorers.neg_nll(model, X, y),
        "confidence": metrics.mean_confidence(proba),
        "accuracy": np.mean(model.classes_[proba.argmax(1)] == y),
    }


def evaluate(name: str, split: int, model: str) -> harness.Scores:
    """Fit the default, which holds its Laplace base, and the same under ``ClusterSplit``."""
    from sklaplace import RGPRClassifier
    from sklaplace.model_selection import ClusterSplit

    parts = load(name, split)
    default, clusters = (
        RGPRClassifier(cv=cv).fit(*parts["train"]) for cv in (None, ClusterSplit())
    )
    models = default.estimator_, default, clusters
    return {row: score(fitted, parts) for row, fitted in zip(ROWS, models, strict=True)}


def main() -> None:
    options = harness.parse_options(__doc__, SETS, QUICK_SETS, [])
    results = harness.run(evaluate, dict.fromkeys(SETS, 2), options, our_rows=ROWS)
    for measure, title in [
        ("nll", "Shifted rows: NLL (target: 8% below Laplace's, and 15% under clusters)"),
        ("near", "Near rows: NLL (target: RGPR at most 0.01 above Laplace)"),
        ("confidence", "Shifted rows: mean confidence"),
        ("accuracy", "Shifted rows: accuracy"),
    ]:
        table = harness.summarize(results, measure)
        table.loc["mean"] = table.mean()
        harness.show(title, table)


if __name__ == "__main__":
    main()
