"""Tune a classifier and a regressor with GridSearchCV, and compare each with its plain network.

Each search trains one network per fold and one for the refit, however large the grid.
"""

from collections.abc import Callable

import numpy as np
from sklearn.datasets import load_diabetes, load_digits
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from sklaplace import RGPRClassifier, RGPRRegressor, datasets, metrics, scorers, unwrap


def show(title: str, search: GridSearchCV, rows: dict[str, tuple[float, float]]) -> None:
    chosen = ", ".join(f"{k.split('__')[1]}={v:g}" for k, v in search.best_params_.items())
    print(f"\n{title}\nChosen: {chosen}\n{'':36}{'plain net':>10}{'sklaplace':>11}")
    for name, (plain, ours) in rows.items():
        print(f"{name:36}{plain:10.3f}{ours:11.3f}")


def digits() -> None:
    X, y = load_digits(return_X_y=True)
    known = y < 7
    X_train, X_test, y_train, y_test = train_test_split(
        X[known], y[known], test_size=0.4, stratify=y[known], random_state=0
    )
    search = GridSearchCV(
        Pipeline([("scale", MinMaxScaler()), ("model", RGPRClassifier())]),
        {"model__prior_precision": [1, 100, 10_000], "model__kernel_variance": [0.01, 0.1, 1]},
        # The unseen digits are kept for the test, so the search makes outliers of its own.
        scoring={"nll": scorers.neg_nll, "ood": scorers.ood_auroc(datasets.permuted_columns)},
        refit="nll",
        cv=3,
    ).fit(X_train, y_train)

    def both(rows: np.ndarray) -> list[np.ndarray]:
        model, scaled = unwrap(search, rows)
        return [model.net_.predict_proba(scaled), model.predict_proba(scaled)]

    columns = [
        {
            "Accuracy": np.mean(test.argmax(1) == y_test),
            "NLL": metrics.negative_log_likelihood(y_test, test),
            "Calibration error": metrics.expected_calibration_error(y_test, test),
            "AUROC against digits 7 to 9": metrics.ood_auroc_score(test.max(1), unseen.max(1)),
            "Confidence on digits 7 to 9": metrics.mean_confidence(unseen),
            "Confidence far from the data": metrics.mean_confidence(far),
        }
        for test, unseen, far in zip(
            both(X_test), both(X[~known]), both(datasets.far_away(X_train)), strict=True
        )
    ]
    rows = {name: (columns[0][name], columns[1][name]) for name in columns[0]}
    show("Digits 0 to 6, with 7 to 9 left out as outliers", search, rows)


def diabetes() -> None:
    X, y = load_diabetes(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.4, random_state=0)
    search = GridSearchCV(
        Pipeline([("scale", StandardScaler()), ("model", RGPRRegressor())]),
        {"model__prior_precision": [10, 100, 1000], "model__kernel_variance": [1e-3, 1e-2, 0.1]},
        scoring=scorers.neg_nll,
        cv=3,
    ).fit(X_train, y_train)

    # A plain network has no error bars. The usual stand-in is the spread of its training errors.
    spread = np.sqrt(np.mean((search.predict(X_train) - y_train) ** 2))
    model, scaled = unwrap(search, X_test)
    mean, ours = model.predict(scaled, return_std=True)
    deviations = np.full_like(mean, spread), ours
    far = model.predict(unwrap(search, datasets.far_away(X_train, scale=10))[1], return_std=True)[1]

    def pair(measure: Callable[[np.ndarray], float]) -> tuple[float, float]:
        return measure(deviations[0]), measure(deviations[1])

    rows = {
        "R²": pair(lambda _: model.score(scaled, y_test)),
        "NLL": pair(lambda std: metrics.gaussian_nll(y_test, mean, std)),
        "Coverage of 90% intervals": pair(
            lambda std: metrics.interval_coverage(y_test, metrics.gaussian_interval(mean, std))
        ),
        "Deviation on test rows": pair(np.mean),
        "Deviation ten times as far out": (spread, far.mean()),
    }
    show("Diabetes progression", search, rows)


if __name__ == "__main__":
    digits()
    diabetes()
