"""Test NLL of the default classifiers and of three scikit-learn peers, on twelve tables.

Duplicate rows are dropped, at most 10,000 rows are kept at random, and there are five
stratified folds. The tables are read from $SKLAPLACE_DATA/tables/NAME.csv.gz.

    python examples/benchmarks/classification.py --quick
"""

import warnings
from typing import Any

import harness
import numpy as np
import pandas as pd
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss
from sklearn.model_selection import StratifiedKFold
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

SETS = [
    *("pendigits", "segment", "satimage", "dry_bean", "letter", "yeast"),
    *("glass", "adult", "titanic", "penguins", "german_credit", "heart"),
]
QUICK_SETS = ["glass", "penguins", "heart"]
PEERS = ["boosting", "logistic", "mlp"]
N_FOLDS = 5
MAX_ROWS = 10_000


def load(name: str, split: int) -> tuple[pd.DataFrame, np.ndarray, np.ndarray, np.ndarray]:
    """Return a table's inputs and labels, and the positions of a fold's training and test rows."""
    table = harness.load_table(name).drop_duplicates()
    if len(table) > MAX_ROWS:
        table = table.sample(MAX_ROWS, random_state=0)
    X, y = table.drop(columns="target"), table["target"].to_numpy()
    train, test = list(StratifiedKFold(N_FOLDS, shuffle=True, random_state=0).split(X, y))[split]
    return X, y, train, test


def build(model: str) -> Any:
    """Return an unfitted model."""
    if model == harness.OURS:
        from sklaplace import RGPRClassifier

        return RGPRClassifier(memory=None)
    if model == "boosting":
        # The mean of three calibrated models: yeast's smallest class is too small for five.
        booster = HistGradientBoostingClassifier(random_state=0)
        folds = StratifiedKFold(3, shuffle=True, random_state=0)
        return CalibratedClassifierCV(booster, method="temperature", cv=folds)
    peers = {"logistic": LogisticRegression(max_iter=1000), "mlp": MLPClassifier(random_state=0)}
    return make_pipeline(harness.peer_preprocessor(), peers[model])


def evaluate(name: str, split: int, model: str) -> harness.Scores:
    """Fit one model on one fold, and score it."""
    X, y, train, test = load(name, split)
    if model == "boosting":
        X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    estimator = build(model)
    with harness.stopwatch() as cost, warnings.catch_warnings():
        if model == "mlp":
            warnings.simplefilter("ignore", ConvergenceWarning)
        estimator.fit(X.iloc[train], y[train])

    def score(fitted: Any) -> dict[str, float]:
        proba, classes = fitted.predict_proba(X.iloc[test]), np.asarray(fitted.classes_)
        return {
            "nll": log_loss(y[test], proba, labels=classes),
            "accuracy": accuracy_score(y[test], classes[proba.argmax(axis=1)]),
        }

    if model != harness.OURS:
        return {model: score(estimator) | cost}
    return {
        "network": score(estimator.net_),
        "laplace": score(estimator.estimator_),
        "rgpr": score(estimator) | cost,
    }


def show_ratios(results: pd.DataFrame) -> None:
    """Print our NLL over the peers', table by table and as a geometric mean."""
    ratios = {}
    for title, peers in (("boosting", ["boosting"]), ("best peer", PEERS)):
        for ours in ("laplace", "rgpr"):
            nll = harness.paired(results, "nll", [ours, *peers])
            if not nll.empty:
                ratios[f"{ours} / {title}"] = nll[ours] / nll[peers].min(axis="columns")
    if ratios:
        table = pd.DataFrame(ratios)
        mean = np.exp(np.log(table).mean()).to_frame("geometric mean").T
        title = "NLL ratios on shared folds (targets: 0.90 of boosting, 1.0 of the best peer)"
        harness.show(title, pd.concat([table, mean]))


def main() -> None:
    options = harness.parse_options(__doc__, SETS, QUICK_SETS, PEERS)
    results = harness.run(evaluate, dict.fromkeys(SETS, N_FOLDS), options)
    harness.show_nll(results)
    harness.show("Accuracy", harness.summarize(results, "accuracy"), "{:.1%}")
    show_ratios(results)
    harness.show_no_harm(results)
    harness.show_cost(results)


if __name__ == "__main__":
    main()
