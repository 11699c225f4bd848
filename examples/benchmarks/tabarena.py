"""The default model on split 0 of 20 TabArena tables, beside the systems that TabArena published.

$SKLAPLACE_DATA/tabarena has datasets.csv and results.csv, and a file for each table in data/ and in
splits/. The error is 1 − AUROC for two classes, the log loss for more, and the RMSE for values.

    python examples/benchmarks/tabarena.py --quick
"""

import os
from pathlib import Path

import harness
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

from sklaplace import RGPRClassifier, RGPRRegressor
from sklaplace.nets import TabularNetClassifier, TabularNetRegressor

QUICK_SETS = ["diabetes"]
ALONE, YARDSTICK = "alone", "CAT (default)"


def read(*parts: str) -> pd.DataFrame:
    """Read a file of the folder."""
    path = Path(os.environ["SKLAPLACE_DATA"], "tabarena", *parts)
    return pd.read_csv(path, float_precision="round_trip")


def error(task: str, model: RGPRClassifier | RGPRRegressor, X: pd.DataFrame, y: pd.Series) -> float:
    """Return TabArena's error."""
    if task == "regression":
        return root_mean_squared_error(y, model.predict(X))
    chances = model.predict_proba(X)
    if task == "binary":
        return 1 - roc_auc_score(y == model.classes_[1], chances[:, 1])
    return log_loss(y, chances, labels=model.classes_)


def evaluate(name: str, _: int, model: str) -> harness.Scores:
    """Fit the default, or the default over its network alone."""
    task = read("datasets.csv").set_index("dataset").loc[name, "problem_type"]
    X, test = read("data", f"{name}.csv.gz"), read("splits", f"{name}.csv.gz")["repeat0"] == 0
    y, values = X.pop("target"), task == "regression"
    net = (TabularNetRegressor if values else TabularNetClassifier)(partners=model != ALONE)
    with harness.stopwatch() as cost:
        fitted = (RGPRRegressor if values else RGPRClassifier)(net, memory=None)
        fitted.fit(X[~test], y[~test])
    row = ALONE if model == ALONE else "ours"
    return {row: {"error": error(task, fitted, X[test], y[test])} | cost}


def main() -> None:
    sets = read("datasets.csv")["dataset"].tolist()
    options = harness.parse_options(__doc__, sets, QUICK_SETS, [ALONE])
    splits = dict.fromkeys(sets, 1)
    results = harness.run(evaluate, splits, options, our_rows=["ours"], measure="error")
    ours, seconds = (harness.summarize(results, it) for it in ("error", "fit_seconds"))
    published = read("results.csv").pivot_table("value", "dataset", "system").loc[list(ours.index)]
    ratios = ours.div(published[YARDSTICK].to_numpy(), axis=0)
    harness.show("Error over default CatBoost's", ratios, "{:.3f}")

    rivals = np.exp(np.log(published.dropna(axis=1).div(published[YARDSTICK], axis=0)).mean())
    means = np.exp(np.log(ratios).mean())
    summary = {
        "geometric mean": means,
        "median": ratios.median(),
        f"place of {len(rivals) + 1}": means.map(lambda mean: 1 + (rivals < mean).sum()),
        "median seconds": seconds.median(),
    }
    harness.show("Over all tables (target: 0.965)", pd.DataFrame(summary), "{:.4g}")


if __name__ == "__main__":
    main()
