"""The default models beside early-stopped boosting, on all the rows of five large tables.

A random fifth of each table in $SKLAPLACE_DATA is the test. The peer is scikit-learn's histogram
boosting, with native categories and up to 1,000 trees. Classes are scored by the NLL, and values by
the CRPS of 19 quantiles, for which the peer is fitted 19 times; "one fit" is its time for the
median alone.

    python examples/benchmarks/large_tables.py --quick
"""

import harness
import numpy as np
import pandas as pd
import peers
import unseen_tables
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import train_test_split

CLASSIFICATION = ["adult", "letter"]
SETS = [*CLASSIFICATION, "diamonds", "protein", "flight_delays"]
QUICK_SETS = ["first_diamonds"]
SETTINGS = {"max_iter": 1000, "early_stopping": True, "random_state": 0}


def load(name: str) -> list:
    """Return the training and the test rows, and then the targets of each."""
    from sklaplace.datasets import load_uci

    if name == "protein":
        uci = load_uci(name)
        table = pd.DataFrame(uci.data).add_prefix("x").assign(target=uci.target)
    elif name in QUICK_SETS:
        table = harness.load_table("diamonds", "field")[:500]
    else:
        table = harness.load_table(name, "tables" if name in CLASSIFICATION else "field")
    y = table.pop("target").to_numpy(str if name in CLASSIFICATION else float)
    table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
    return train_test_split(table, y, test_size=0.2, random_state=0)


def evaluate(name: str, split: int, model: str) -> harness.Scores:
    """Fit one model, and score it."""
    X, X_test, y, y_test = load(name)
    if model == harness.OURS:
        found, cost = unseen_tables.ours(X, y, X_test)
        return {"ours": {"loss": unseen_tables.loss(y_test, found)} | cost}
    if name in CLASSIFICATION:
        with harness.stopwatch() as cost:
            booster = HistGradientBoostingClassifier(**SETTINGS).fit(X, y)
        found, seconds = booster.predict_proba(X_test), [cost["fit_seconds"]]
    else:
        quantiles, seconds = [], []
        for level in peers.LEVELS:
            booster = HistGradientBoostingRegressor(loss="quantile", quantile=level, **SETTINGS)
            with harness.stopwatch() as cost:
                booster.fit(X, y)
            quantiles.append(booster.predict(X_test))
            seconds.append(cost["fit_seconds"])
        found = np.sort(np.column_stack(quantiles), axis=1)
    costs = {"fit_seconds": sum(seconds), "one fit": seconds[len(seconds) // 2]}
    return {model: {"loss": unseen_tables.loss(y_test, found)} | costs}


def main() -> None:
    options = harness.parse_options(__doc__, SETS, QUICK_SETS, ["boosting"])
    splits = dict.fromkeys(options.sets, 1)
    results = harness.run(evaluate, splits, options, our_rows=["ours"], measure="loss")
    unseen_tables.show_ratios("NLL or CRPS (target: boosting's)", results, "loss")
    if "one fit" in results:
        once = results.dropna(subset="one fit")
        results = pd.concat([results, once.assign(model="one fit", fit_seconds=once["one fit"])])
    title = "Processor seconds (target: 8 times boosting's)"
    unseen_tables.show_ratios(title, results, "fit_seconds")


if __name__ == "__main__":
    main()
