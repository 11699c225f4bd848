"""Coverage and CRPS on new groups and on later dates, beside peers under split conformal too.

Each table is $SKLAPLACE_DATA/field/NAME.csv.gz, cut to 3,000 rows at random. Grouped tables have
three folds of whole groups, and the group is no input. Timed ones train up to the 70% point and
test to 85%, then train to 85% and test the rest; the time is an input, as a number. Our model gets
``groups``, or ``cv=TimeSeriesSplit()``; "untold" is the same without either.

A conformal peer trains without a quarter of the groups, or of the latest rows, and each of its
quantiles is then moved by that quantile of its errors there. A tempered classifier is scaled on
such groups. RealMLP runs if pytabkit is installed.

    python examples/benchmarks/groups_and_time.py --quick
"""

from typing import Any, NamedTuple

import harness
import numpy as np
import pandas as pd
import peers
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, GroupShuffleSplit, TimeSeriesSplit

GROUPED = ["parkinsons", "wages", "remifentanil", "exams", "aggression"]
TIMED = ["bikes", "computers", "ridership"]
CLASSES = ["aggression"]
QUICK_SETS = ["exams"]
PEERS = ["catboost", "forest", "logistic", "realmlp", "detector"]
ROWS = ["untold", "ours"]


class Part(NamedTuple):
    """Some rows of a table. A timed table has no groups."""

    X: pd.DataFrame
    y: np.ndarray
    groups: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Part":
        groups = None if self.groups is None else self.groups[rows]
        return Part(self.X.iloc[rows], self.y[rows], groups)


def load(name: str, split: int) -> tuple[Part, Part]:
    """Return a split's training and test rows, in the table's order."""
    table = harness.load_table(name, "field")
    table = table.sample(min(len(table), 3000), random_state=0).sort_index()
    y = table.pop("target").to_numpy(str if name in CLASSES else float)
    if name in GROUPED:
        groups = table.pop("group").to_numpy()
        folds = GroupKFold(3, shuffle=True, random_state=0).split(table, groups=groups)
        train, test = list(folds)[split]
        return Part(table, y, groups).take(train), Part(table, y, groups).take(test)
    if not pd.api.types.is_numeric_dtype(table["time"]):
        table["time"] = (pd.to_datetime(table["time"]) - pd.Timestamp(0)) / pd.Timedelta(days=1)
    time, whole = table["time"], Part(table, y, None)
    start, end = time.quantile([0.7, 0.85, 1][split : split + 2])
    train, test = time <= start, (start < time) & (time <= end)
    return whole.take(np.flatnonzero(train)), whole.take(np.flatnonzero(test))


def set_aside(part: Part) -> tuple[Part, Part]:
    """Return three quarters of the rows, and other groups or later rows to calibrate on."""
    if part.groups is None:
        first, rest = np.split(np.arange(len(part.y)), [3 * len(part.y) // 4])
    else:
        splitter = GroupShuffleSplit(1, test_size=0.25, random_state=0)
        first, rest = next(splitter.split(part.X, groups=part.groups))
    return part.take(first), part.take(rest)


def score(y: np.ndarray, found: np.ndarray) -> dict[str, float]:
    """Score class probabilities by their NLL, or quantiles by their CRPS."""
    if y.dtype.kind == "U":
        return {"loss": log_loss(y, found)}
    covered = (found[:, 0] <= y) & (y <= found[:, -1])
    return {"loss": peers.score_quantiles(y, found)["crps"], "coverage": covered.mean()}


def fit_ours(kind: type, train: Part, *, told: bool) -> Any:
    if told and train.groups is None:
        return kind(cv=TimeSeriesSplit(), memory=None).fit(train.X, train.y)
    return kind(memory=None).fit(train.X, train.y, groups=train.groups if told else None)


def ours(train: Part, test: Part) -> harness.Scores:
    from sklaplace import RGPRClassifier, RGPRRegressor

    rows, classes = {}, train.y.dtype.kind == "U"
    for row in ROWS:
        with harness.stopwatch() as cost:
            model = fit_ours(
                RGPRClassifier if classes else RGPRRegressor, train, told=row == "ours"
            )
        if classes:
            rows[row] = score(test.y, model.predict_proba(test.X)) | cost
        else:
            rows[row] = score(test.y, model.predict_quantiles(test.X, peers.LEVELS)) | cost
    return rows


def false_alarms(train: Part, test: Part) -> harness.Scores:
    from sklaplace import NoveltyDetector

    rows = {}
    for row in ("detector, untold", "detector"):
        with harness.stopwatch() as cost:
            detector = fit_ours(NoveltyDetector, train, told=row == "detector")
        rows[row] = {"loss": np.mean(detector.predict(test.X) == -1)} | cost
    return rows


def peer(name: str, train: Part, test: Part) -> harness.Scores:
    """Score a peer as it is, and calibrated on rows that are held out as the test rows are."""
    classes = train.y.dtype.kind == "U"
    model = (peers.CLASSES if classes else peers.QUANTILES).get(name)
    if model is None:
        return {}

    def predict(part: Part, X: pd.DataFrame) -> np.ndarray:
        preprocessor = harness.peer_preprocessor()
        return model(preprocessor.fit_transform(part.X), part.y, preprocessor.transform(X))

    first, aside = set_aside(train)
    known, new = np.split(predict(first, pd.concat([aside.X, test.X])), [len(aside.y)])
    if classes:
        power = minimize_scalar(
            lambda t: log_loss(aside.y, softmax(t * np.log(known), axis=1)), bounds=(0.05, 5)
        ).x
        calibrated = softmax(power * np.log(new), axis=1)
    else:
        errors = zip(aside.y - known.T, peers.LEVELS, strict=True)
        calibrated = np.sort(new + [np.quantile(*pair, method="weibull") for pair in errors], 1)
    plain = score(test.y, predict(train, test.X))
    return {name: plain, f"{name}, calibrated": score(test.y, calibrated)}


def evaluate(name: str, split: int, model: str) -> harness.Scores:
    """Fit one model on one split, and score it."""
    parts = load(name, split)
    if model == "detector":
        return false_alarms(*parts)
    return ours(*parts) if model == harness.OURS else peer(model, *parts)


def main() -> None:
    options = harness.parse_options(__doc__, GROUPED + TIMED, QUICK_SETS, PEERS)
    splits = dict.fromkeys(GROUPED, 3) | dict.fromkeys(TIMED, 2)
    results = harness.run(evaluate, splits, options, our_rows=ROWS, measure="loss")
    losses = harness.summarize(results, "loss")
    alarms = losses.filter(like="detector")
    losses = losses.drop(columns=alarms.columns)
    if "ours" in losses and not (peers := losses.drop(columns=ROWS)).empty:
        ratios = losses["ours"] / peers.min(axis=1)
        losses["ours / best peer"] = ratios
        mean = np.exp(np.log(ratios.drop(CLASSES, errors="ignore")).mean())
        losses.loc["geometric mean", "ours / best peer"] = mean
    harness.show("CRPS, or NLL (target: 0.92, and no table above 1.05)", losses, "{:.4g}")
    if "coverage" in results:
        coverage = harness.summarize(results, "coverage").dropna(axis="columns", how="all")
        harness.show("Coverage of 90% intervals (target: 86% to 95%)", coverage, "{:.1%}")
    if not alarms.empty:
        alarms.loc["grouped"] = alarms[alarms.index.isin(GROUPED)].mean()
        harness.show("False alarms at a rate of 5% (target: 3% to 8%, grouped)", alarms, "{:.1%}")
    if "fit_seconds" in results:
        harness.show_cost(results)


if __name__ == "__main__":
    main()
