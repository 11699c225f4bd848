"""NLL and coverage on rows beyond the training rows: a column's tail, or a whole cluster.

Each table has at most 1,500 rows at random, and a standardised target. The five splits hold out a
random 15%; the top 15% of the column most correlated with the target, and the bottom 15% of the
second; and the second and the third largest of six k-means clusters. The NLL is that of the
density: no bounds are taken, and a standardised target has no whole numbers. "map" is the same
network with Gaussian noise and no posterior. CatBoost predicts a Gaussian, with up to 600 trees,
stopped early on a sixth of the rows. The defaults were not developed on the last nine tables.

    python examples/benchmarks/extrapolation.py --quick
"""

from typing import Any

import harness
import numpy as np
import pandas as pd
from scipy.stats import norm
from sklearn.cluster import KMeans
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale
from unseen_tables import REGRESSION as UNSEEN

UCI = ["boston", "concrete", "energy", "kin8nm", "power", "protein", "yacht"]
FIELD = ["diamonds", "ames", "insurance"]
SETS = [*UCI, "airfoil", "auto_mpg", *FIELD, *UNSEEN]
QUICK_SETS = ["yacht"]
KINDS = ["at random", "a tail", "a tail", "a cluster", "a cluster"]
ROWS = ["map", "normal", "laplace", "auto"]


def load(name: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a table's rows and its standardised target."""
    from sklaplace.datasets import load_uci

    if name in UCI:
        uci = load_uci(name)
        table = pd.DataFrame(uci.data).add_prefix("x").assign(target=uci.target)
    else:
        folder = "more" if name in UNSEEN else "field" if name in FIELD else "tables"
        table = harness.load_table(name, folder)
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


def catboost(X: pd.DataFrame, y: np.ndarray, X_test: pd.DataFrame) -> Any:
    """Return the test rows' Gaussians."""
    from catboost import CatBoostRegressor

    preprocessor = harness.peer_preprocessor()
    fit, stop, y_fit, y_stop = train_test_split(
        preprocessor.fit_transform(X), y, test_size=1 / 6, random_state=0
    )
    quiet = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
    model = CatBoostRegressor(600, 0.05, loss_function="RMSEWithUncertainty", **quiet)
    model.fit(fit, y_fit, eval_set=(stop, y_stop), early_stopping_rounds=50)
    mean, variance = model.predict(preprocessor.transform(X_test)).T
    return norm(mean, np.sqrt(variance))


def evaluate(name: str, split: int, model: str) -> harness.Scores:
    """Score the peer, or our four models, which share one training."""
    from sklaplace import LaplaceRegressor, MAPRegressor, RGPRRegressor, metrics

    X, y = load(name)
    test = held_out(X, y, split)

    def score(found: Any) -> dict[str, float]:
        covered = abs(found.cdf(y[test]) - 0.5) < 0.45
        return {
            "nll": -found.logpdf(y[test]).mean(),
            "coverage": covered.mean(),
            "interval score": metrics.interval_score(y[test], np.column_stack(found.interval(0.9))),
        }

    if model == "catboost":
        return {model: score(catboost(X[~test], y[~test], X[test]))}
    models = {
        "map": MAPRegressor(distribution="normal", target_bounds=None),
        "normal": RGPRRegressor(distribution="normal", target_bounds=None),
        "laplace": LaplaceRegressor(target_bounds=None),
        "auto": RGPRRegressor(target_bounds=None),
    }
    return {
        row: score(ours.fit(X[~test], y[~test]).predict_distribution(X[test]))
        for row, ours in models.items()
    }


def main() -> None:
    options = harness.parse_options(__doc__, SETS, QUICK_SETS, ["catboost"])
    results = harness.run(evaluate, dict.fromkeys(SETS, len(KINDS)), options, our_rows=ROWS)
    results["kind"] = [KINDS[split] for split in results["split"]]
    for measure, title, form in [
        ("nll", "NLL (target: no worse than the Gaussian's)", "{:.2f}"),
        ("coverage", "Coverage of 90% intervals (target: 88% to 94%)", "{:.1%}"),
        ("interval score", "Interval score (target: on tails, 5% below Laplace's)", "{:.2f}"),
    ]:
        table = results.pivot_table(measure, "set", ["kind", "model"], observed=True)
        unseen = table.index.isin(UNSEEN)
        means = {"mean: development": table[~unseen].mean(), "mean: unseen": table[unseen].mean()}
        table = pd.concat([table, pd.DataFrame(means).T.dropna(how="all")])
        harness.show(title, table.set_axis(table.columns.map(": ".join), axis=1), form)


if __name__ == "__main__":
    main()
