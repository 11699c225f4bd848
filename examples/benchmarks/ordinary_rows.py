"""What a classifier's doubt costs on ordinary rows: its NLL over that of its own network.

The tables and their three folds are those of unseen_tables.py. All the models share one training.

    python examples/benchmarks/ordinary_rows.py --quick
"""

import harness
import numpy as np
from unseen_tables import CLASSIFICATION, N_FOLDS, load, loss

ROWS = ["network", "laplace", "rgpr", "icla"]


def evaluate(name: str, fold: int, model: str) -> harness.Scores:
    """Score the four models on one fold."""
    from sklaplace import ICLAClassifier, RGPRClassifier

    X, y, X_test, y_test = load(name, fold)
    rgpr = RGPRClassifier().fit(X, y)
    models = rgpr.net_, rgpr.estimator_, rgpr, ICLAClassifier().fit(X, y)
    losses = (loss(y_test, each.predict_proba(X_test)) for each in models)
    return {row: {"nll": value} for row, value in zip(ROWS, losses, strict=True)}


def main() -> None:
    options = harness.parse_options(__doc__, CLASSIFICATION, ["vote"], [])
    results = harness.run(evaluate, dict.fromkeys(CLASSIFICATION, N_FOLDS), options, our_rows=ROWS)
    nll = harness.summarize(results, "nll")
    table = nll.div(nll["network"], axis=0)
    table.loc["geometric mean"], table.loc["median"] = np.exp(np.log(table).mean()), table.median()
    title = "The network's NLL, and the others' over it (target: RGPR at most 1.02, and ICLA 1.1)"
    harness.show(title, table.assign(network=nll["network"]), "{:.4f}")


if __name__ == "__main__":
    main()
