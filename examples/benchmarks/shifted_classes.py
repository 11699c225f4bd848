"""NLL on a new style of each known class, and what guarding against it costs on ordinary rows.

Each table has at most 2,400 rows at random. Each class of at least 20 rows is cut into four k-means
clusters, and the second largest of every class is held out as "shifted", then the third. "Near" is
a random quarter of the rest. "clusters" is RGPR under ``cv=ClusterSplit()``, which finds clusters
of its own; it runs on the first six tables, which are those that the defaults were developed on.

    python examples/benchmarks/shifted_classes.py --quick
"""

from typing import Any

import harness
import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from unseen_tables import CLASSIFICATION as UNSEEN

DEVELOPMENT = ["pendigits", "segment", "satimage", "dry_bean", "letter", "yeast"]
SETS = DEVELOPMENT + UNSEEN
QUICK_SETS = ["yeast"]
ROWS = ["network", "laplace", "rgpr", "icla"]
Parts = dict[str, tuple[pd.DataFrame, np.ndarray]]


def load(name: str, split: int, seed: int = 0) -> Parts:
    """Return the rows and labels that train, those that are near, and those that are shifted."""
    table = harness.load_table(name, "more" if name in UNSEEN else "tables").drop_duplicates()
    table = table.sample(min(len(table), 2400), random_state=seed)
    y, X = table.pop("target").to_numpy(str), table
    points, shifted = harness.peer_preprocessor().fit_transform(X), np.zeros(len(y), bool)
    labels, counts = np.unique(y, return_counts=True)
    for label in labels[counts >= 20]:
        own = np.flatnonzero(y == label)
        cluster = KMeans(4, n_init=3, random_state=seed).fit_predict(points[own])
        shifted[own] = cluster == np.argsort(-np.bincount(cluster), kind="stable")[split + 1]
    near = ~shifted & (np.random.default_rng(seed).random(len(y)) < 0.25)
    near &= np.isin(y, y[~shifted & ~near])
    masks = {"train": ~shifted & ~near, "near": near, "shifted": shifted}
    return {part: (X[mask], y[mask]) for part, mask in masks.items()}


def score(model: Any, parts: Parts) -> dict[str, float]:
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
    """Fit the default, which holds its Laplace base, and the others."""
    from sklaplace import ICLAClassifier, MAPClassifier, RGPRClassifier
    from sklaplace.model_selection import ClusterSplit

    parts = load(name, split)
    models = {"network": MAPClassifier(), "rgpr": RGPRClassifier(), "icla": ICLAClassifier()}
    if name in DEVELOPMENT:
        models["clusters"] = RGPRClassifier(cv=ClusterSplit())
    models = {row: each.fit(*parts["train"]) for row, each in models.items()}
    models["laplace"] = models["rgpr"].estimator_
    return {row: score(fitted, parts) for row, fitted in models.items()}


def main() -> None:
    options = harness.parse_options(__doc__, SETS, QUICK_SETS, [])
    results = harness.run(evaluate, dict.fromkeys(SETS, 2), options, our_rows=ROWS)
    for measure, title in [
        ("nll", "Shifted rows: NLL (target: RGPR's 8% below the network's)"),
        ("near", "Near rows: NLL (target: at most 1.02 of the network's, and for ICLA 1.1)"),
        ("confidence", "Shifted rows: mean confidence"),
        ("accuracy", "Shifted rows: accuracy"),
    ]:
        table = harness.summarize(results, measure)
        logs, means = np.log(table.div(table["network"], axis=0)), {}
        for group, names in {"development": DEVELOPMENT, "unseen": UNSEEN}.items():
            own = table.index.isin(names)
            means[f"{group}: mean"] = table[own].mean()
            means[f"{group}: over the network's, geometric mean"] = np.exp(logs[own].mean())
            means[f"{group}: over the network's, median"] = np.exp(logs[own].median())
        harness.show(title, pd.concat([table, pd.DataFrame(means).T.dropna(how="all")]))


if __name__ == "__main__":
    main()
