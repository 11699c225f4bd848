"""CRPS, interval score and calibration on costs, counts, zeros and long tails, beside three peers.

Each table is $SKLAPLACE_DATA/field/NAME.csv.gz: at most 3,000 rows at random, in three shuffled
folds. The CRPS is twice the mean pinball loss at 0.05, 0.10, ..., 0.95, and the interval score is
that of the central 90%. Coverage is that of the randomised PIT, which allows for atoms.

    python examples/benchmarks/shapes.py --quick
"""

from typing import Any

import harness
import numpy as np
import pandas as pd
import peers
from sklearn.model_selection import KFold

SETS = [
    *("diamonds", "ames", "check_times", "insurance", "visits"),
    *("medical_costs", "rain", "flight_delays", "working_hours"),
]
QUICK_SETS = ["insurance"]
PEERS = ["catboost", "forest", "ngboost"]
N_FOLDS = 3


def load(name: str, fold: int) -> tuple[pd.DataFrame, np.ndarray, pd.DataFrame, np.ndarray]:
    """Return a fold's training rows and targets, and its test rows and targets."""
    table = harness.load_table(name, "field")
    table = table.sample(min(len(table), 3000), random_state=0)
    X, y = table.drop(columns="target"), table["target"].to_numpy(float)
    train, test = list(KFold(N_FOLDS, shuffle=True, random_state=0).split(X))[fold]
    return X.iloc[train], y[train], X.iloc[test], y[test]


def ours(X: pd.DataFrame, y: np.ndarray, X_test: pd.DataFrame, y_test: np.ndarray) -> Any:
    """Fit the default, and its Gaussian form beside it, which shares nothing with it."""
    from sklaplace import RGPRRegressor

    rows = {}
    for name in ("normal", "auto"):
        with harness.stopwatch() as cost:
            model = RGPRRegressor(distribution=name, memory=None).fit(X, y)
        distribution = model.predict_distribution(X_test)
        shares = np.random.default_rng(0).random(len(y_test))
        pit = distribution.cdf(y_test) - shares * distribution.pmf(y_test)
        errors = model.predict(X_test) - y_test
        rows[name] = (
            peers.score_quantiles(y_test, model.predict_quantiles(X_test, peers.LEVELS)) | cost
        )
        rows[name] |= {f"{c}%": np.mean(abs(pit - 0.5) < c / 200) for c in (50, 90, 99)}
        rows[name] |= {
            "negative ends": np.mean(distribution.ppf(0.005) < 0),
            "bias": errors.mean() / y_test.mean(),
            "its error": errors.std() / (N_FOLDS * len(errors)) ** 0.5 / y_test.mean(),
        }
    return rows


def evaluate(name: str, fold: int, model: str) -> harness.Scores:
    """Fit one model on one fold, and score it."""
    X, y, X_test, y_test = load(name, fold)
    if model == harness.OURS:
        return ours(X, y, X_test, y_test)
    preprocessor, peer = harness.peer_preprocessor(), peers.QUANTILES[model]
    with harness.stopwatch() as cost:
        quantiles = peer(preprocessor.fit_transform(X), y, preprocessor.transform(X_test))
    return {model: peers.score_quantiles(y_test, quantiles) | cost}


def show_against_peers(results: pd.DataFrame, measure: str, title: str) -> None:
    table = harness.summarize(results, measure)
    if others := [name for name in PEERS if name in table]:
        ratios = table.filter(["normal", "auto"]).div(table[others].min(axis=1), axis=0)
        table = table.join(ratios.add_suffix(" / best peer"))
        table.loc["geometric mean"] = np.exp(np.log(table.filter(like="/")).mean())
    harness.show(title, table, "{:.4g}")


def main() -> None:
    options = harness.parse_options(__doc__, SETS, QUICK_SETS, PEERS)
    splits = dict.fromkeys(SETS, N_FOLDS)
    results = harness.run(evaluate, splits, options, our_rows=["normal", "auto"], measure="crps")
    show_against_peers(results, "crps", "CRPS (target: 0.93, and no table above 1.01)")
    show_against_peers(results, "interval", "Interval score (target: 0.91)")
    if len(own := results[results["model"] == "auto"]):
        measures = ["50%", "90%", "99%", "negative ends", "bias", "its error"]
        table = own.groupby("set", observed=True)[measures].mean()
        harness.show("Coverage, and the mean prediction over the mean target", table, "{:.1%}")
    harness.show_cost(results)


if __name__ == "__main__":
    main()
