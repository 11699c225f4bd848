"""CRPS, interval score and calibration on costs, counts, zeros and long tails, beside three peers.

Each table is $SKLAPLACE_DATA/field/NAME.csv.gz: at most 3,000 rows at random, in three shuffled
folds. The CRPS is twice the mean pinball loss at 0.05, 0.10, ..., 0.95, and the interval score is
that of the central 90%. Coverage is that of the randomised PIT, which allows for atoms.

    python examples/benchmarks/shapes.py --quick
"""

import sys
from typing import Any

import harness
import numpy as np
import pandas as pd
from sklearn.model_selection import KFold, train_test_split

SETS = [
    *("diamonds", "ames", "check_times", "insurance", "visits"),
    *("medical_costs", "rain", "flight_delays", "working_hours"),
]
QUICK_SETS = ["insurance"]
PEERS = ["catboost", "forest", "ngboost"]
LEVELS = np.arange(1, 20) / 20
N_FOLDS = 3


def load(name: str, fold: int) -> tuple[pd.DataFrame, np.ndarray, pd.DataFrame, np.ndarray]:
    """Return a fold's training rows and targets, and its test rows and targets."""
    table = harness.load_table(name, "field")
    table = table.sample(min(len(table), 3000), random_state=0)
    X, y = table.drop(columns="target"), table["target"].to_numpy(float)
    train, test = list(KFold(N_FOLDS, shuffle=True, random_state=0).split(X))[fold]
    return X.iloc[train], y[train], X.iloc[test], y[test]


def score(y: np.ndarray, quantiles: np.ndarray) -> dict[str, float]:
    """Score quantiles at ``LEVELS``."""
    errors = y[:, None] - quantiles
    pinball = np.maximum(LEVELS * errors, (LEVELS - 1) * errors)
    return {"crps": 2 * pinball.mean(), "interval": 20 * pinball[:, [0, -1]].sum(1).mean()}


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
        rows[name] = score(y_test, model.predict_quantiles(X_test, LEVELS)) | cost
        rows[name] |= {f"{c}%": np.mean(abs(pit - 0.5) < c / 200) for c in (50, 90, 99)}
        rows[name] |= {
            "negative ends": np.mean(distribution.ppf(0.005) < 0),
            "bias": errors.mean() / y_test.mean(),
            "its error": errors.std() / (N_FOLDS * len(errors)) ** 0.5 / y_test.mean(),
        }
    return rows


def catboost(X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    from catboost import CatBoostRegressor

    loss = "MultiQuantile:alpha=" + ",".join(f"{level:g}" for level in LEVELS)
    quiet = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
    model = CatBoostRegressor(1000, 0.08, loss_function=loss, random_seed=0, **quiet)
    X_fit, X_val, y_fit, y_val = train_test_split(X, y, test_size=0.15, random_state=0)
    model.fit(X_fit, y_fit, eval_set=(X_val, y_val), early_stopping_rounds=50)
    return np.sort(model.predict(X_test), axis=1)


def forest(X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    from quantile_forest import RandomForestQuantileRegressor

    model = RandomForestQuantileRegressor(
        200, min_samples_leaf=5, max_samples_leaf=None, max_features=0.5, random_state=0
    )
    return model.fit(X, y).predict(X_test, quantiles=LEVELS.tolist(), weighted_leaves=True)


def ngboost(X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    from ngboost import NGBRegressor
    from scipy.stats import norm

    model = NGBRegressor(n_estimators=2000, random_state=0, verbose=False)
    X_fit, X_val, y_fit, y_val = train_test_split(X, y, test_size=0.2, random_state=0)
    model.fit(X_fit, y_fit, X_val=X_val, Y_val=y_val, early_stopping_rounds=50)
    normal = model.pred_dist(X_test, max_iter=model.best_val_loss_itr + 1)
    return norm.ppf(LEVELS, normal.loc[:, None], normal.scale[:, None])


def evaluate(name: str, fold: int, model: str) -> harness.Scores:
    """Fit one model on one fold, and score it."""
    X, y, X_test, y_test = load(name, fold)
    if model == harness.OURS:
        return ours(X, y, X_test, y_test)
    preprocessor, peer = harness.peer_preprocessor(), getattr(sys.modules[__name__], model)
    with harness.stopwatch() as cost:
        quantiles = peer(preprocessor.fit_transform(X), y, preprocessor.transform(X_test))
    return {model: score(y_test, quantiles) | cost}


def show_against_peers(results: pd.DataFrame, measure: str, title: str) -> None:
    table = harness.summarize(results, measure)
    if peers := [name for name in PEERS if name in table]:
        ratios = table.filter(["normal", "auto"]).div(table[peers].min(axis=1), axis=0)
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
