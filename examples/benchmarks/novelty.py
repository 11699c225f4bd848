"""NoveltyDetector's methods beside nearest neighbours, isolation forest and local outlier factor.

Duplicate rows are dropped from each table, at most 6,000 are kept, and 75% of those train.

  classes  every table of tables/ and more/ that has three classes of 30 rows, without the second,
           third and fourth largest of those in turn
  faults   23 tables, with one cell of each test row spoilt; and the false alarms on the clean rows
  images   a small convolutional net on MNIST, against notMNIST and Fashion-MNIST
  speed    scoring 100,000 rows

The data are read from $SKLAPLACE_DATA.

    python examples/benchmarks/novelty.py --quick
"""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import harness
import numpy as np
import pandas as pd
import torch
import unseen_tables
from sklearn.ensemble import IsolationForest
from sklearn.model_selection import train_test_split
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import FunctionTransformer
from skorch import NeuralNetClassifier
from threadpoolctl import threadpool_limits
from torch import nn

from sklaplace import LaplaceClassifier, NoveltyDetector
from sklaplace.datasets import UCI_NAMES, load_uci, scaled_columns
from sklaplace.metrics import ood_auroc_score

CLASSIFICATION = [
    *("pendigits", "segment", "satimage", "dry_bean", "letter", "yeast", "glass"),
    *("adult", "titanic", "penguins", "german_credit", "heart"),
]
REGRESSION = ["airfoil", "auto_mpg", *UCI_NAMES]
QUICK = ["glass", "penguins", "auto_mpg"]
METHODS = ["auto", "knn", "mahalanobis", "neco", "model"]
MAX_ROWS = 6000
MAX_OUTLIERS = 500
LEAST_CLASS = 30

Score = Callable[[Any], np.ndarray]


def load(name: str) -> pd.DataFrame:
    """Return a table whose last column is ``target``."""
    if name in UCI_NAMES:
        data = load_uci(name)
        table = pd.DataFrame(data.data).add_prefix("x").assign(target=data.target)
    else:
        table = harness.load_table(
            name, "more" if name in unseen_tables.CLASSIFICATION else "tables"
        )
    table = table.drop_duplicates()
    return table.sample(MAX_ROWS, random_state=0) if len(table) > MAX_ROWS else table


def task_of(name: str) -> str:
    return "classification" if name in CLASSIFICATION else "regression"


def split(table: pd.DataFrame, name: str) -> list[Any]:
    """Return the training and the test rows, and then the targets of each."""
    X, y = table.drop(columns="target"), table["target"]
    stratify = y if name in CLASSIFICATION else None
    return train_test_split(X, y, test_size=0.25, stratify=stratify, random_state=0)


def peers(X: Any, preprocessor: Any) -> dict[str, Score]:
    """Fit the peers to all the training rows. Neighbours score by the mean of five distances."""
    rows, encode = preprocessor.fit_transform(X), preprocessor.transform
    neighbors = NearestNeighbors(n_neighbors=5).fit(rows)
    forest = IsolationForest(random_state=0).fit(rows)
    factor = LocalOutlierFactor(novelty=True).fit(rows)
    return {
        "neighbours": lambda X: -neighbors.kneighbors(encode(X))[0].mean(axis=1),
        "forest": lambda X: forest.score_samples(encode(X)),
        "LOF": lambda X: factor.score_samples(encode(X)),
    }


def detectors(X: Any, y: Any, **settings: Any) -> dict[str, NoveltyDetector]:
    """Fit each method, over one training of the model, and ``"auto"`` without a model."""
    fitted = {method: NoveltyDetector(method=method, **settings).fit(X, y) for method in METHODS}
    return fitted | {"auto, no y": NoveltyDetector().fit(X)}


def aurocs(
    ours: dict[str, NoveltyDetector],
    theirs: dict[str, Score],
    inliers: Any,
    outliers: dict[str, Any],
) -> pd.DataFrame:
    """Return a row for each set of outliers, and a column for each detector."""
    results = {}
    for name, score in ({name: d.score_samples for name, d in ours.items()} | theirs).items():
        usual = score(inliers)
        results[name] = {kind: ood_auroc_score(usual, score(X)) for kind, X in outliers.items()}
    return pd.DataFrame(results)


def with_mean(table: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([table, table.mean().to_frame("mean").T])


def unseen_classes(sets: list[str], quick: bool, memory: str) -> None:
    results = {}
    names = [name for name in sets if name in CLASSIFICATION]
    for name in names if quick else names + unseen_tables.CLASSIFICATION:
        table, runs = load(name), []
        counts = table["target"].value_counts()
        if len(labels := counts.index[counts >= LEAST_CLASS]) < 3:
            continue
        for label in labels[1 : 2 if quick else 4]:
            unseen = table["target"] == label
            outliers = table[unseen].drop(columns="target").sample(frac=1, random_state=0)
            X, X_test, y, _ = split(table[~unseen], name)
            ours, theirs = (
                detectors(X, y, task="classification", memory=memory),
                peers(X, harness.peer_preprocessor()),
            )
            runs.append(aurocs(ours, theirs, X_test, {label: outliers[:MAX_OUTLIERS]}))
        results[name] = pd.concat(runs).mean()
    table = pd.DataFrame(results).T
    table["auto − neighbours"] = table["auto"] - table["neighbours"]
    title = "Unseen classes: AUROC (target: auto 0.04 above neighbours, and nowhere 0.03 below)"
    harness.show(title, with_mean(table))


def spoilt(X: pd.DataFrame, training: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield copies of the rows in which one cell, drawn afresh for each row, has a fault."""
    rng = np.random.default_rng(0)
    numeric = list(X.select_dtypes("number"))
    X = X.astype({name: float if name in numeric else object for name in X})

    def cells(columns: list[str]) -> pd.DataFrame:
        usable = X.notna() & X.columns.isin(columns)
        draws = usable * rng.random(X.shape)
        return usable & draws.eq(draws.max(axis="columns"), axis="index")

    yield "scaled by 100", scaled_columns(X, factor=100)
    deviations = training[numeric].std()
    shifts = cells(deviations.index[deviations > 1e-9])[numeric] * 6 * deviations
    shifted = X[numeric] + shifts.mul(rng.choice([-1, 1], len(X)), axis="index")
    yield "shifted by 6 deviations", X.assign(**shifted)
    if text := [name for name in X if name not in numeric]:
        yield "unseen category", X.mask(cells(text), "never seen")
    yield "newly missing", X.mask(cells(training.columns[training.notna().all()]))


def blame(detector: NoveltyDetector, clean: pd.DataFrame, rows: pd.DataFrame) -> float:
    """Return the share of the flagged rows in which ``explain`` puts the spoilt column first."""
    changed = (rows.to_numpy() != clean.to_numpy()) & clean.notna().to_numpy()
    first = changed[np.arange(len(rows)), detector.explain(rows).argmax(axis=1)]
    return first[detector.predict(rows) < 0].mean()


def faults(sets: list[str], quick: bool, memory: str) -> None:
    results, alarms, blamed = {}, {}, {}
    for name in sets:
        task = task_of(name)
        X, X_test, y, _ = split(load(name), name)
        ours, theirs = (
            detectors(X, y, task=task, memory=memory),
            peers(X, harness.peer_preprocessor()),
        )
        clean = X_test[:MAX_OUTLIERS]
        outliers = dict(spoilt(clean, X))
        results[task, name] = aurocs(ours, theirs, X_test, outliers)
        blamed[name] = {kind: blame(ours["auto"], clean, rows) for kind, rows in outliers.items()}
        alarms[name] = {method: np.mean(d.predict(X_test) < 0) for method, d in ours.items()}
    table = pd.concat(results, names=["task", "set", "fault"])
    means = table.groupby(["fault", "task"], sort=False).mean().sort_index()
    harness.show(
        "Faults: mean AUROC (target: auto 0.95)", means.set_axis(means.index.map(", ".join))
    )
    harness.show("Faults: AUROC of auto", table["auto"].droplevel("task").unstack())
    means = pd.DataFrame(blamed).mean(axis="columns").to_frame("mean")
    harness.show("Flagged rows whose spoilt column comes first in explain", means, "{:.1%}")
    title = "False alarms at a rate of 0.05 (target: a mean of 4% to 6%)"
    harness.show(title, with_mean(pd.DataFrame(alarms).T), "{:.1%}")


def small_convnet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def images(sets: list[str], quick: bool, memory: str) -> None:
    def read(name: str) -> tuple[np.ndarray, np.ndarray]:
        with np.load(Path(os.environ["SKLAPLACE_DATA"], "images", f"{name}.npz")) as data:
            order = np.random.default_rng(0).permutation(len(data["y"]))[: 800 if quick else None]
            return data["X"][order, None].astype(np.float32) / 255, data["y"][order]

    X, X_test, y, _ = train_test_split(*read("mnist"), test_size=0.25, random_state=0)
    net = NeuralNetClassifier(
        small_convnet,
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        lr=0.003,
        max_epochs=8,
        train_split=None,
        iterator_train__shuffle=True,
        verbose=0,
    )
    ours = detectors(
        X, y, estimator=LaplaceClassifier(net, subset_of_weights="last_layer", memory=memory)
    )
    theirs = peers(X, FunctionTransformer(lambda X: X.reshape(len(X), -1)))
    outliers = {"notMNIST": read("notmnist")[0][:2500], "Fashion": read("fashion900")[0]}
    harness.show("MNIST: AUROC (target: auto 0.98)", aurocs(ours, theirs, X_test, outliers))


def speed(sets: list[str], quick: bool, memory: str) -> None:
    results, n_rows = {}, 10_000 if quick else 100_000
    for name in sets:
        X, X_test, y, _ = split(load(name), name)
        rows = X_test.sample(n_rows, replace=True, random_state=0)
        scores = {
            "auto": NoveltyDetector(task=task_of(name), memory=memory).fit(X, y).score_samples,
            "auto, no y": NoveltyDetector().fit(X).score_samples,
            "neighbours": peers(X, harness.peer_preprocessor())["neighbours"],
        }
        seconds = dict.fromkeys(scores, np.inf)
        for method in 2 * list(scores):
            with harness.stopwatch() as cost:
                scores[method](rows)
            seconds[method] = min(seconds[method], cost["fit_seconds"])
        results[f"{name}, {len(X):,} × {X.shape[1]}"] = seconds
    table = with_mean(pd.DataFrame(results).T)
    table["auto / neighbours"] = table["auto"] / table["neighbours"]
    title = f"Processor seconds to score {n_rows:,} rows, best of two (target: a ratio of 1)"
    harness.show(title, table, "{:.2f}")


def main() -> None:
    parts = {"classes": unseen_classes, "faults": faults, "images": images, "speed": speed}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help=f"{QUICK}, and few images")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--memory", metavar="FOLDER", help="keep the trained networks here")
    options = parser.parse_args()
    sets = QUICK if options.quick else CLASSIFICATION + REGRESSION
    with threadpool_limits(1), tempfile.TemporaryDirectory() as scratch:
        torch.set_num_threads(1)
        for part in options.parts:
            parts[part](sets, options.quick, options.memory or scratch)


if __name__ == "__main__":
    main()
