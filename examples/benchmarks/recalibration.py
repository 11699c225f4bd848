"""Recalibrating on a stream, beside boosting under MAPIE's adaptive conformal intervals.

timed      Each table of $SKLAPLACE_DATA/field is fitted on its first half. The rest comes in 25
           steps, and each step is predicted before its labels are given.
unchanged  The same on shuffled tables, where there is nothing to follow.
classes    One class's rate triples, and 500 labels arrive in one call or in twenty.

Boosting is scikit-learn's, with the time as a number. It trains on three quarters of the first
half, and takes its errors from the last quarter. MAPIE adapts its level row by row, and its errors
are then replaced by the latest. It is run at several step sizes, with and without that replacement,
and the best interval score counts. An infinite interval is cut to the range of the targets.

    python examples/benchmarks/recalibration.py [timed] [unchanged] [classes] [--quick]
"""

import argparse
import copy
import itertools
import warnings
from typing import Any

import harness
import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

from sklaplace import RGPRClassifier, RGPRRegressor, metrics, scorers

TIMED = ["computers", "ridership", "bikes"]
UNCHANGED = ["insurance", "visits", "medical_costs", "rain", "computers"]
CLASSES = ["churn", "loans"]
STEP_SIZES = [0.001, 0.005, 0.02]
N_STEPS = 25


def load(name: str, *, quick: bool, shuffled: bool = False) -> tuple[pd.DataFrame, np.ndarray]:
    table = harness.load_table(name, "field")
    table = table.sample(500 if quick else len(table), random_state=0)
    table = table if shuffled else table.sort_index()
    return table.drop(columns="target"), table["target"].to_numpy()


def halves(n_rows: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the training rows, and those of each step."""
    first, rest = np.split(np.arange(n_rows), [n_rows // 2])
    return first, np.array_split(rest, N_STEPS)


def judged(y: np.ndarray, intervals: np.ndarray) -> dict[str, float]:
    """Return the coverage and the interval score of 90% intervals."""
    return {
        "coverage": metrics.interval_coverage(y, intervals),
        "score": metrics.interval_score(y, intervals),
    }


class Recorded:
    """Boosting's predictions by row number, as MAPIE asks for them one row at a time."""

    fitted_ = True

    def __init__(self, predictions: np.ndarray) -> None:
        self.predictions = predictions

    def fit(self, X: Any, y: Any) -> "Recorded":
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.predictions[np.asarray(X, int)[:, 0]]


def adaptive_conformal(X: pd.DataFrame, y: np.ndarray, step_sizes: list[float]) -> dict[str, float]:
    """Return the best of MAPIE's results."""
    from mapie.regression import TimeSeriesRegressor

    first, steps = halves(len(y))
    train, aside = np.split(first, [3 * len(first) // 4])
    if not pd.api.types.is_numeric_dtype(X["time"]):
        time = pd.to_datetime(X["time"])
        days = (time - time.min()) / pd.Timedelta(days=1)
        X = X.assign(time=days, hour=time.dt.hour, weekday=time.dt.weekday, day=time.dt.dayofyear)
    numbers = harness.peer_preprocessor().fit(X.iloc[train]).transform(X)
    boosting = HistGradientBoostingRegressor(random_state=0).fit(numbers[train], y[train])
    recorded, results = Recorded(boosting.predict(numbers)), []
    for gamma, replaces in itertools.product(step_sizes, (True, False)):
        mapie = TimeSeriesRegressor(recorded, method="aci", cv="prefit")
        mapie.fit(aside[:, None], y[aside])
        found = []
        for rows in steps:
            asked = {"confidence_level": 0.9, "allow_infinite_bounds": True}
            found.append(mapie.predict(rows[:, None], **asked)[1][..., 0])
            mapie.adapt_conformal_inference(rows[:, None], y[rows], gamma, confidence_level=0.9)
            if replaces:
                mapie.update(rows[:, None], y[rows])
        results.append(judged(y[len(first) :], np.vstack(found).clip(y.min(), y.max())))
    return min(results, key=lambda result: result["score"])


def timed(name: str, *, quick: bool) -> dict[str, Any]:
    X, y = load(name, quick=quick)
    (first, steps), found = halves(len(y)), []
    model = RGPRRegressor().fit(X.iloc[first], y[first])
    before = judged(y[len(first) :], model.predict_interval(X.iloc[len(first) :]))
    for rows in steps:
        found.append(model.predict_interval(X.iloc[rows]))
        model.recalibrate(X.iloc[rows], y[rows])
    ours = judged(y[len(first) :], np.vstack(found))
    with warnings.catch_warnings(action="ignore"):
        peer = adaptive_conformal(X, y, STEP_SIZES[1:2] if quick else STEP_SIZES)
    results = {"as fitted": before, "recalibrated": ours, "MAPIE": peer}
    return {
        **{f"coverage, {k}": f"{v['coverage']:.1%}" for k, v in results.items()},
        **{f"score, {k}": v["score"] for k, v in results.items()},
        "over MAPIE's": f"{ours['score'] / peer['score']:.2f}",
    }


def unchanged(name: str, *, quick: bool) -> dict[str, Any]:
    X, y = load(name, quick=quick, shuffled=True)
    (first, steps), crps = halves(len(y)), np.zeros(2)
    fitted = RGPRRegressor().fit(X.iloc[first], y[first])
    model = copy.copy(fitted)
    for rows in steps:
        crps -= [scorers.neg_crps(it, X.iloc[rows], y[rows]) / N_STEPS for it in (fitted, model)]
        model.recalibrate(X.iloc[rows], y[rows])
    return {"as fitted": crps[0], "recalibrated": crps[1], "cost": f"{crps[1] / crps[0] - 1:+.2%}"}


def classes(name: str, *, quick: bool) -> dict[str, Any]:
    """Draw the labels from the second half, and judge on all of it, weighted to the new rate."""
    X, y = load(name, quick=quick, shuffled=True)
    half, rng = len(y) // 2, np.random.default_rng(0)
    fitted, X, y = RGPRClassifier().fit(X[:half], y[:half]), X[half:], y[half:]
    rare = int(np.mean(y == fitted.classes_[1]) < 0.5)
    rate = np.mean(is_rare := y == fitted.classes_[rare])
    chances = np.where(is_rare, 3, (1 - 3 * rate) / (1 - rate)) / len(y)

    def error(model: Any) -> float:
        return chances @ model.predict_proba(X)[:, rare] / (3 * rate) - 1

    result = {"new rate": f"{3 * rate:.1%}", "as fitted": f"{error(fitted):+.0%}"}
    for n_calls in (1, 20):
        errors = []
        for _ in range(1 if quick else 40):
            model = copy.copy(fitted)
            for rows in np.split(rng.choice(len(y), 500, p=chances), n_calls):
                model.recalibrate(X.iloc[rows], y[rows])
            errors.append(error(model))
        result[f"{n_calls} call(s), mean"] = f"{np.mean(errors):+.1%}"
        result[f"{n_calls} call(s), within 15%"] = f"{np.mean(np.abs(errors) < 0.15):.0%}"
    return result


PARTS = {
    "timed": (timed, TIMED, "90% intervals (targets: 87% to 93%, and at most 0.90 of MAPIE's)"),
    "unchanged": (unchanged, UNCHANGED, "CRPS where nothing changes (target: under +1%)"),
    "classes": (classes, CLASSES, "Error of the mean probability (target: within 15%)"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--quick", action="store_true", help="500 rows of one table in each part")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"There is no part {unknown.pop()!r}.")
    for part in options.parts or PARTS:
        run, names, title = PARTS[part]
        found = {name: run(name, quick=options.quick) for name in names[: options.quick or None]}
        harness.show(title, pd.DataFrame(found).T, "{:.4g}")


if __name__ == "__main__":
    main()
