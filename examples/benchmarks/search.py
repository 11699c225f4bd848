"""What a search over ``search_grid`` gains or loses against the default, in test NLL.

Each table has at most 1,000 rows at random. The first split tests a random 30%, and the search
uses five shuffled folds. The second tests one of four clusters, and the search uses
``ClusterSplit()`` with another seed. A regressor's NLL is that of its density.

    python examples/benchmarks/search.py --quick
"""

import extrapolation
import harness
import numpy as np
import pandas as pd
from sklearn.model_selection import GridSearchCV, KFold, ShuffleSplit, StratifiedKFold

REGRESSION = ["boston", "concrete", "energy", "yacht", "airfoil", "auto_mpg", "insurance"]
CLASSES = ["pendigits", "segment", "satimage", "dry_bean", "titanic", "german_credit", "heart"]
QUICK_SETS = ["yacht"]
KINDS = ["at random", "a cluster"]
ROWS = ["default", "search"]


def load(name: str) -> tuple[pd.DataFrame, np.ndarray]:
    if name in REGRESSION:
        X, y = extrapolation.load(name)
        return X[:1000], y[:1000]
    table = harness.load_table(name).drop_duplicates()
    table = table.sample(min(len(table), 1000), random_state=0)
    return table.drop(columns="target"), table["target"].to_numpy(str)


def evaluate(name: str, split: int, model: str) -> harness.Scores:
    """Fit the default, search around it, and score both."""
    from sklaplace import RGPRClassifier, RGPRRegressor, scorers
    from sklaplace.model_selection import ClusterSplit, search_grid

    X, y = load(name)
    folds = (StratifiedKFold if name in CLASSES else KFold)(shuffle=True, random_state=0)
    outer, inner = [
        (ShuffleSplit(test_size=0.3, random_state=0), folds),
        (ClusterSplit(4, random_state=1), ClusterSplit()),
    ][split]
    train, test = list(outer.split(X, y))[1]
    default = RGPRClassifier() if name in CLASSES else RGPRRegressor(target_bounds=None)
    default.fit(X.iloc[train], y[train])
    search = GridSearchCV(default, search_grid(default), scoring=scorers.neg_nll, cv=inner)
    search.fit(X.iloc[train], y[train])
    return {
        row: {"nll": -scorers.neg_nll(fitted, X.iloc[test], y[test])}
        for row, fitted in zip(ROWS, (default, search), strict=True)
    }


def main() -> None:
    options = harness.parse_options(__doc__, REGRESSION + CLASSES, QUICK_SETS, [])
    results = harness.run(evaluate, dict.fromkeys(options.sets, 2), options, our_rows=ROWS)
    for split, own in results.groupby("split"):
        table = harness.summarize(own, "nll")
        table["change"] = table["search"] - table["default"]
        table.loc["mean"] = table.mean()
        harness.show(f"Test NLL, {KINDS[split]} (target: a change of at most +0.02)", table)


if __name__ == "__main__":
    main()
