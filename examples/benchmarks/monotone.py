"""The error with and without ``monotonic_cst``, where the truth is monotone or is thought to be.

Simulations have 1,000 training rows, and are scored against the noise-free truth: by the root mean
squared error, of the probabilities where there are classes. Real tables come from $SKLAPLACE_DATA:
at most 3,000 rows at random, in three shuffled folds, scored by the root mean squared error or the
log loss. "Falls" is the share of 100 test rows whose prediction somewhere moves the wrong way as a
constrained column runs through its range.

    python examples/benchmarks/monotone.py --quick
"""

from typing import Any

import harness
import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold

#: Each truth rises with a and falls with b. It is free in c and d, and two more columns are noise.
TRUTHS = {
    "line": lambda a, b, c, d: a - 0.5 * b + 0.5 * c,
    "convex": lambda a, b, c, d: np.exp(0.7 * a) + np.exp(-0.5 * b) + np.sin(2 * c),
    "concave": lambda a, b, c, d: np.log(a + 2.05) - np.exp(0.5 * b) + 0.3 * c**2,
    "s_shape": lambda a, b, c, d: 2 * expit(4 * (a - b)) + 0.3 * c * d,
    "steps": lambda a, b, c, d: 1.0 * (a > -1) + (a > 0.5) - (b > 0) + 0.5 * abs(c),
    "interaction": lambda a, b, c, d: a * expit(3 * c) + 0.2 * (a + 2) * (2 - b) + np.cos(2 * d),
    "weak": lambda a, b, c, d: 0.1 * a + np.sin(2 * c) + 0.5 * c * d,
}
SIMULATIONS = [*TRUTHS, *(f"{name}_classes" for name in ("line", "s_shape", "interaction"))]
#: Each table's folder, and the constraints that someone who knows the field would set.
TABLES: dict[str, tuple[str, dict[str, int]]] = {
    "auto_mpg": ("tables", {"displacement": -1, "horsepower": -1, "weight": -1}),
    "diamonds": ("field", {"carat": 1}),
    "computers": ("field", {"speed": 1, "hd": 1, "ram": 1, "screen": 1}),
    "insurance": ("field", {"age": 1, "bmi": 1}),
    "heart": ("tables", {"trestbps": 1, "chol": 1, "oldpeak": 1, "thalach": -1}),
    "adult": ("tables", {"education_num": 1, "hours_per_week": 1}),
}
ROWS = {harness.OURS: ["free", "constrained"], "boosting": ["boosting", "boosting, constrained"]}
N_SPLITS = 3


def simulate(name: str, seed: int) -> tuple[Any, ...]:
    """Return training rows and targets, and test rows with their true means."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(-2, 2, (4000, 6)), columns=list("abcdef"))
    truth = TRUTHS[name.removesuffix("_classes")](*X.to_numpy().T[:4])
    truth = (truth - truth.mean()) / truth.std()
    y = truth + 0.5 * rng.normal(size=len(X))
    if name.endswith("_classes"):
        truth = expit(2 * truth)
        y = rng.random(len(X)) < truth
    return X[:1000], y[:1000], X[1000:], truth[1000:]


def load(name: str, fold: int) -> tuple[Any, ...]:
    """Return a fold's training rows and targets, and its test rows and targets."""
    table = harness.load_table(name, TABLES[name][0])
    table = table.sample(min(len(table), 3000), random_state=0)
    X, y = table.drop(columns="target"), table["target"].to_numpy()
    y = y == np.unique(y)[1] if len(np.unique(y)) == 2 else y.astype(float)
    train, test = list(KFold(N_SPLITS, shuffle=True, random_state=0).split(X))[fold]
    return X.iloc[train], y[train], X.iloc[test], y[test]


def share_that_falls(predict: Any, X: pd.DataFrame, constraints: dict[str, int]) -> float:
    rows, wrong = X[:100], False
    for column, sign in constraints.items():
        values = np.linspace(X[column].min(), X[column].max(), 30)
        swept = pd.concat([rows.assign(**{column: value}) for value in values])
        means = predict(swept).reshape(len(values), -1)
        wrong |= (sign * np.diff(means, axis=0) < -1e-9 * means.std()).any(axis=0)
    return float(np.mean(wrong))


def make(model: str, constraints: dict[str, int] | None, *, classes: bool) -> Any:
    """Return an unfitted net, or scikit-learn's boosting."""
    if model == harness.OURS:
        from sklaplace.nets import TabularNetClassifier, TabularNetRegressor

        return (TabularNetClassifier if classes else TabularNetRegressor)(monotonic_cst=constraints)
    kind = HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor
    options = {"max_leaf_nodes": 12, "max_iter": 300, "early_stopping": True, "random_state": 0}
    return kind(monotonic_cst=constraints, **options)


def evaluate(name: str, split: int, model: str) -> harness.Scores:
    """Fit a model without the constraints and one with them, from the same seed."""
    import torch

    X, y, X_test, y_test = (load if name in TABLES else simulate)(name, split)
    constraints = TABLES[name][1] if name in TABLES else {"a": 1, "b": -1}
    classes, rows = y.dtype == bool, {}
    if model != harness.OURS:
        both = pd.get_dummies(pd.concat([X, X_test]))
        X, X_test = both[: len(X)], both[len(X) :]
    for row, asked in zip(ROWS[model], (None, constraints), strict=True):
        torch.manual_seed(split)
        with harness.stopwatch() as cost:
            fit = make(model, asked, classes=classes).fit(X, y)

        def predict(X: pd.DataFrame, fit: Any = fit) -> np.ndarray:
            return fit.predict_proba(X)[:, 1] if classes else fit.predict(X)

        means, labels = predict(X_test), y_test.dtype == bool
        error = log_loss(y_test, means) if labels else np.sqrt(np.mean((means - y_test) ** 2))
        rows[row] = {"error": error, "falls": share_that_falls(predict, X_test, constraints)} | cost
    return rows


def main() -> None:
    sets = [*SIMULATIONS, *TABLES]
    options = harness.parse_options(__doc__, sets, ["s_shape"], ["boosting"])
    splits = dict.fromkeys(sets, N_SPLITS)
    results = harness.run(evaluate, splits, options, our_rows=ROWS[harness.OURS], measure="error")
    table = harness.summarize(results, "error")
    for model, (free, constrained) in ROWS.items():
        if free in table:
            table[f"{model}'s ratio"] = table[constrained] / table[free]
    for title, names in {"simulations": SIMULATIONS, "real tables": list(TABLES)}.items():
        if len(own := table[table.index.isin(names)]):
            mean = np.exp(np.log(own.filter(like="ratio")).mean()).to_frame("geometric mean").T
            title = f"Error on {title} (target: a ratio of at most 1 where the truth is monotone)"
            harness.show(title, pd.concat([own, mean]), "{:.4g}")
    harness.show("Falls", harness.summarize(results, "falls"), "{:.0%}")
    harness.show_cost(results)


if __name__ == "__main__":
    main()
