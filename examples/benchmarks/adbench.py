"""NoveltyDetector beside nearest neighbours and others, on 17 of ADBench's classical tables.

The protocol is one-class: a detector learns from half of the normal rows, without labels, and ranks
the other half against all the anomalies. There are five such splits of each table. The peers get
standardised columns, and ours gets the table as it is.

Each table is $SKLAPLACE_DATA/adbench/data/NAME.csv.gz, with a target of 1 for an anomaly. The file
of that name in adbench/splits has a column for each split, with 1 for a test row.

    python examples/benchmarks/adbench.py --quick
"""

import harness
import numpy as np
import pandas as pd
from novelty import peers, with_mean
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

from sklaplace import NoveltyDetector

SETS = [
    *("annthyroid", "breastw", "Cardiotocography", "glass", "InternetAds", "Ionosphere"),
    *("letter", "mammography", "musk", "pendigits", "Pima", "satimage-2", "Stamps", "vowels"),
    *("WBC", "Wilt", "yeast"),
]
QUICK_SETS = ["glass", "WBC"]
N_SPLITS = 5


def load(name: str, split: int) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
    """Return a split's training rows, its test rows, and which of those are anomalies."""
    table = harness.load_table(name, "adbench/data")
    test = harness.load_table(name, "adbench/splits").iloc[:, split] == 1
    X = table.drop(columns="target")
    return X[~test], X[test], table["target"][test].to_numpy() == 1


def evaluate(name: str, split: int, model: str) -> harness.Scores:
    """Fit our detector, or all the peers, on one split, and score it."""
    X, X_test, anomalous = load(name, split)
    if model != harness.OURS:
        scores = peers(X, StandardScaler())
        return {peer: {"auroc": roc_auc_score(anomalous, -f(X_test))} for peer, f in scores.items()}
    with harness.stopwatch() as cost:
        detector = NoveltyDetector().fit(X)
    decisions = detector.decision_function(X_test)
    auroc, alarms = roc_auc_score(anomalous, -decisions), np.mean(decisions[~anomalous] < 0)
    return {"ours": {"auroc": auroc, "false_alarms": alarms} | cost}


def main() -> None:
    options = harness.parse_options(__doc__, SETS, QUICK_SETS, ["neighbours"])
    splits = dict.fromkeys(SETS, N_SPLITS)
    results = harness.run(evaluate, splits, options, our_rows=["ours"], measure="auroc")
    table = harness.summarize(results, "auroc")
    table.columns = list(table.columns)
    if {"ours", "neighbours"} <= set(table):
        table["ours − neighbours"] = table["ours"] - table["neighbours"]
    title = "AUROC (target: a mean 0.015 above neighbours, and nowhere 0.04 below)"
    harness.show(title, with_mean(table))
    if "false_alarms" in results:
        alarms = harness.summarize(results, "false_alarms")[["ours"]]
        harness.show("False alarms at a rate of 0.05", with_mean(alarms), "{:.1%}")
        harness.show_cost(results)


if __name__ == "__main__":
    main()
