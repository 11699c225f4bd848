"""Claims and costs of insurance policies, beside a GLM and LightGBM. All three know the exposure.

The measure for claims is the mean Poisson deviance of the test rows' counts. That for cost is the
Tweedie deviance, of power 1.5, of the cost a year, weighted by the years. Policies with no years in
force are left out. The GLM has splines on the two ages, and every other column as categories.
LightGBM stops early on a fifth of the training rows. Neither is tuned otherwise.

Usage: python examples/benchmarks/rates.py [--quick] [--splits N] [--results FILE]
"""

import numpy as np
import pandas as pd
from harness import OURS, Scores, load_table, parse_options, run, show, stopwatch, summarize
from sklearn.compose import make_column_transformer
from sklearn.linear_model import TweedieRegressor
from sklearn.metrics import mean_poisson_deviance, mean_tweedie_deviance
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, SplineTransformer

#: The table, its target, and how many rows train.
SETS = {
    "motorcycles-claims": ("motorcycles", "claims", 20_000),
    "motorcycles-cost": ("motorcycles", "cost", 20_000),
    "singapore-claims": ("singapore", "claims", 5_000),
}
N_SPLITS = 5


def glm(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame, power: float) -> np.ndarray:
    ages = [name for name in X if name.endswith("_age")]
    columns = make_column_transformer(
        (SplineTransformer(), ages),
        ("drop", ["years"]),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    # The deviance has the target's units to the power 2 − p, and so must the penalty.
    alpha = 0.01 * (y.sum() / X["years"].sum()) ** (2 - power)
    linear = TweedieRegressor(power=power, link="log", alpha=alpha, solver="newton-cholesky")
    model = make_pipeline(columns, linear)
    model.fit(X, y / X["years"], tweedieregressor__sample_weight=X["years"])
    return model.predict(X_test)


def boosting(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame, power: float) -> np.ndarray:
    import lightgbm

    def rows(table: pd.DataFrame) -> pd.DataFrame:
        return pd.get_dummies(table.drop(columns="years")).reindex(columns=names, fill_value=False)

    names = pd.get_dummies(X.drop(columns="years")).columns
    fit, stop = (
        lightgbm.Dataset(rows(part), y[part.index] / part["years"], weight=part["years"])
        for part in train_test_split(X, test_size=0.2, random_state=0)
    )
    settings = {"objective": "poisson" if power == 1 else "tweedie", "tweedie_variance_power": 1.5}
    settings |= {"learning_rate": 0.03, "num_leaves": 8, "min_data_in_leaf": 100}
    settings |= {"early_stopping_round": 50, "verbose": -1, "num_threads": 1}
    return lightgbm.train(settings, fit, 2000, [stop]).predict(rows(X_test))


#: Each returns the test rows' rates.
PEERS = {"glm": glm, "lightgbm": boosting}


def evaluate(name: str, split: int, model: str) -> Scores:
    source, target, n_train = SETS[name]
    table = load_table(source, "exposure").query("years > 0")
    X = table.drop(columns=["claims", "cost"], errors="ignore")
    X, X_test, y, y_test = train_test_split(
        X, table[target], train_size=n_train, random_state=split
    )
    years, power, more = X_test["years"], 1.0 if target == "claims" else 1.5, {}
    if model == OURS:
        from sklaplace import RGPRRegressor
        from sklaplace.nets import TabularNetRegressor

        with stopwatch() as cost:
            fitted = RGPRRegressor(TabularNetRegressor(exposure="years")).fit(X, y)
        rates, expected = fitted.predict(X_test) / years, fitted.predict_distribution(X_test).sf(0)
        more = {"with a claim": expected.sum() / (y_test > 0).sum()}
        if "zone" in X:
            totals, actual = (
                fitted.predict_total(X_test, by="zone"),
                y_test.groupby(X_test["zone"]).sum(),
            )
            more["zones covered"] = np.mean((totals.low <= actual) & (actual <= totals.high))
    else:
        with stopwatch() as cost:
            rates = PEERS[model](X, y, X_test, power)
    if target == "claims":
        deviance = mean_poisson_deviance(y_test, rates * years)
    else:
        deviance = mean_tweedie_deviance(y_test / years, rates, sample_weight=years, power=power)
    return {model: {"deviance": deviance, **more, **cost}}


def main() -> None:
    options = parse_options(__doc__, list(SETS), ["singapore-claims"], list(PEERS))
    results = run(evaluate, dict.fromkeys(SETS, N_SPLITS), options, (), [OURS], "deviance")
    first = summarize(results[results["split"] == 0], "deviance")
    for title, table in (
        ("split 0", first),
        ("mean of the splits", summarize(results, "deviance")),
    ):
        if set(PEERS) | {OURS} <= set(table):
            table["ours / best peer"] = table[OURS] / table[list(PEERS)].min(axis=1)
        show(f"Test deviance, {title}", table, "{:.4f}")
    ours = results[results["model"] == OURS].groupby("set", observed=True)
    checks = [name for name in ("with a claim", "zones covered") if name in results]
    if checks:
        show("Policies with a claim, predicted over actual; 90% intervals", ours[checks].mean())
    show("Processor seconds per fit", summarize(results, "fit_seconds"), "{:.1f}")


if __name__ == "__main__":
    main()
