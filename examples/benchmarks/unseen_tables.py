"""The default models beside CatBoost and others, on 27 tables that they were not developed on.

Each table is $SKLAPLACE_DATA/more/NAME.csv.gz, in three shuffled folds. Those of classes are
stratified, without any class of under five rows, and scored by the NLL. The others are scored by
the CRPS of 19 quantiles. RealMLP runs if pytabkit is installed.

    python examples/benchmarks/unseen_tables.py --quick
"""

from typing import Any

import harness
import numpy as np
import pandas as pd
import peers
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, StratifiedKFold

CLASSIFICATION = [
    *("anneal", "arrhythmia", "autos", "balance_scale", "breast_w", "car", "colic"),
    *("cylinder_bands", "diabetes", "ecoli", "ionosphere", "kr_vs_kp", "nursery"),
    *("primary_tumor", "sonar", "splice", "tic_tac_toe", "vote"),
]
REGRESSION = [
    *("ailerons", "bodyfat", "cholesterol", "cpu", "elevators"),
    *("fishcatch", "house8l", "pol", "triazines"),
]
QUICK_SETS = ["vote", "fishcatch"]
PEERS = ["catboost", "realmlp", "forest", "ngboost"]
N_FOLDS, LEAST_CLASS = 3, 5


def load(name: str, fold: int) -> tuple[pd.DataFrame, np.ndarray, pd.DataFrame, np.ndarray]:
    """Return a fold's training rows and targets, and its test rows and targets."""
    table, classes = harness.load_table(name, "more"), name in CLASSIFICATION
    if classes:
        table = table[table.groupby("target")["target"].transform("size") >= LEAST_CLASS]
    X, y = table.drop(columns="target"), table["target"].to_numpy(str if classes else float)
    folds = (StratifiedKFold if classes else KFold)(N_FOLDS, shuffle=True, random_state=0)
    train, test = list(folds.split(X, y))[fold]
    return X.iloc[train], y[train], X.iloc[test], y[test]


def ours(X: pd.DataFrame, y: np.ndarray, X_test: pd.DataFrame) -> tuple[np.ndarray, Any]:
    """Return the default's probabilities or quantiles, and the cost of its fit."""
    from sklaplace import RGPRClassifier, RGPRRegressor

    classes = y.dtype.kind == "U"
    with harness.stopwatch() as cost:
        model = (RGPRClassifier if classes else RGPRRegressor)(memory=None).fit(X, y)
    if classes:
        return model.predict_proba(X_test), cost
    return model.predict_quantiles(X_test, peers.LEVELS), cost


def loss(y: np.ndarray, found: np.ndarray) -> float:
    """Return the NLL of probabilities, or the CRPS of quantiles."""
    return log_loss(y, found) if y.dtype.kind == "U" else peers.score_quantiles(y, found)["crps"]


def evaluate(name: str, fold: int, model: str) -> harness.Scores:
    """Fit one model on one fold, and score it."""
    X, y, X_test, y_test = load(name, fold)
    if model == harness.OURS:
        found, cost = ours(X, y, X_test)
        return {"ours": {"loss": loss(y_test, found)} | cost}
    peer = (peers.CLASSES if name in CLASSIFICATION else peers.QUANTILES).get(model)
    if peer is None:
        return {}
    preprocessor = harness.peer_preprocessor()
    with harness.stopwatch() as cost:
        found = peer(preprocessor.fit_transform(X), y, preprocessor.transform(X_test))
    return {model: {"loss": loss(y_test, found)} | cost}


def show_ratios(title: str, results: pd.DataFrame, measure: str, *, best: bool = False) -> None:
    """Print the means, and ours over each peer's or the ``best`` one's, on the folds they share."""
    if results.empty:
        return
    results = results.astype({"model": str})
    table = harness.summarize(results, measure)
    others = [name for name in table if name != "ours"]
    rivals = {"best peer": others} if best else {name: [name] for name in others}
    for label, names in rivals.items() if "ours" in table and others else ():
        means = harness.paired(results, measure, ["ours", *names])
        table[f"ours / {label}"] = means["ours"] / means[names].min(axis="columns")
    table.loc["geometric mean"] = np.exp(np.log(table.filter(like="/")).mean())
    harness.show(title, table, "{:.4g}")


def main() -> None:
    sets = CLASSIFICATION + REGRESSION
    options = harness.parse_options(__doc__, sets, QUICK_SETS, PEERS)
    splits = dict.fromkeys(sets, N_FOLDS)
    results = harness.run(evaluate, splits, options, our_rows=["ours"], measure="loss")
    classes, values = (results[results["set"].isin(part)] for part in (CLASSIFICATION, REGRESSION))
    show_ratios("Classes: NLL (target: 0.92 of each peer's)", classes, "loss")
    show_ratios("Values: CRPS (target: 0.92 of the best peer's)", values, "loss", best=True)
    show_ratios("Classes: processor seconds (target: CatBoost's)", classes, "fit_seconds")
    show_ratios("Values: processor seconds (target: CatBoost's)", values, "fit_seconds")


if __name__ == "__main__":
    main()
