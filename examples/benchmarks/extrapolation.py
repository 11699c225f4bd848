"""NLL and coverage on rows beyond the training rows: a column's tail, or a whole cluster.

Each table has at most 1,500 rows at random, and a standardised target. The five splits hold out a
random 15%; the top 15% of the column most correlated with the target, and the bottom 15% of the
second; and the second and the third largest of six k-means clusters. The NLL is that of the
density: no bounds are taken, and a standardised target has no whole numbers.

    python examples/benchmarks/extrapolation.py --quick
"""

import harness
import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.preprocessing import scale

UCI = ["boston", "concrete", "energy", "kin8nm", "power", "protein", "yacht"]
FIELD = ["diamonds", "ames", "insurance"]
SETS = [*UCI, "airfoil", "auto_mpg", *FIELD]
QUICK_SETS = ["yacht"]
KINDS = ["at random", "a tail", "a tail", "a cluster", "a cluster"]
ROWS = ["normal", "auto"]


def load(name: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a table's rows and its standardised target."""
    from sklaplace.datasets import load_uci

    if name in UCI:
        uci = load_uci(name)
        table = pd.DataFrame(uci.data).add_prefix("x").assign(target=uci.target)
    else:
        table = harness.load_table(name, "field" if name in FIELD else "tables")
    table = table.sample(min(len(table), 1500), random_state=0)
    return table.drop(columns="target"), scale(table["target"].to_numpy(float))


def held_out(X: pd.DataFrame, y: np.ndarray, split: int) -> np.ndarray:
    """Return the mask of a split's test rows."""
    numbers = X.select_dtypes("number")
    numbers = scale(numbers.fillna(numbers.median()).loc[:, numbers.nunique() > 2])
    if KINDS[split] == "a cluster":
        labels = KMeans(6, n_init=3, random_state=0).fit_predict(numbers)
        return labels == np.argsort(-np.bincount(labels), kind="stable")[split - 2]
    first, second = numbers.T[np.argsort(-abs(y @ numbers))[:2]]
    order = np.argsort([np.arange(len(y)), -first, second][split], kind="stable")
    return np.isin(np.arange(len(y)), order[: round(0.15 * len(y))])


def evaluate(name: str, split: int, model: str) -> harness.Scores:
    """Fit the default and its Gaussian form, which share one training, and score them."""
    from sklaplace import RGPRRegressor

    X, y = load(name)
    test, rows = held_out(X, y, split), {}
    for row in ROWS:
        fitted = RGPRRegressor(distribution=row, target_bounds=None).fit(X[~test], y[~test])
        found = fitted.predict_distribution(X[test])
        covered = abs(found.cdf(y[test]) - 0.5) < 0.45
        rows[row] = {"nll": -found.logpdf(y[test]).mean(), "coverage": covered.mean()}
    return rows


def main() -> None:
    options = harness.parse_options(__doc__, SETS, QUICK_SETS, [])
    results = harness.run(evaluate, dict.fromkeys(SETS, len(KINDS)), options, our_rows=ROWS)
    results["kind"] = [KINDS[split] for split in results["split"]]
    for measure, title, form in [
        ("nll", "NLL (target: no worse than the Gaussian's)", "{:.2f}"),
        ("coverage", "Coverage of 90% intervals (target: 88% to 94%)", "{:.0%}"),
    ]:
        table = results.pivot_table(measure, "set", ["kind", "model"], observed=True)
        table.loc["mean"] = table.mean()
        harness.show(title, table.set_axis(table.columns.map(": ".join), axis=1), form)


if __name__ == "__main__":
    main()
