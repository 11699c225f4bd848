"""Intervals for a regressor, and a search that prepares a classifier for unfamiliar rows.

The search trains one network per fold and one for the refit, however large the grid.
"""

import numpy as np
from sklearn.datasets import load_diabetes, load_digits
from sklearn.model_selection import GridSearchCV, train_test_split

from sklaplace import RGPRClassifier, RGPRRegressor, datasets, metrics, scorers
from sklaplace.model_selection import ClusterSplit, search_grid


def show(title: str, columns: dict[str, dict[str, float]]) -> None:
    print(f"\n{title}\n{'':32}{''.join(f'{name:>11}' for name in columns)}")
    for row in next(iter(columns.values())):
        print(f"{row:32}{''.join(f'{column[row]:11.3f}' for column in columns.values())}")


def diabetes() -> None:
    X, y = load_diabetes(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.4, random_state=0)
    model = RGPRRegressor().fit(X_train, y_train)  # It tunes itself.
    mean, std = model.predict(X_test, return_std=True)
    far = model.predict(datasets.far_away(X_train, scale=10), return_std=True)[1]

    def measures(near: np.ndarray, far: np.ndarray) -> dict[str, float]:
        intervals = metrics.gaussian_interval(mean, near)
        return {
            "NLL": metrics.gaussian_nll(y_test, mean, near),
            "Coverage of 90% intervals": metrics.interval_coverage(y_test, intervals),
            "Deviation on test rows": near.mean(),
            "Deviation ten times as far out": far.mean(),
        }

    # A plain network has no error bars. The usual stand-in is the spread of its training errors.
    spread = np.full_like(mean, np.sqrt(np.mean((model.predict(X_train) - y_train) ** 2)))
    show("Diabetes", {"plain net": measures(spread, spread), "default": measures(std, far)})


def digits() -> None:
    X, y = load_digits(return_X_y=True)
    # One style of writing each digit is kept back for the test.
    train, test = next(ClusterSplit(4, random_state=1).split(X, y))
    model = RGPRClassifier().fit(X[train], y[train])
    # fit tunes for rows like its own. The search holds out other styles, and tunes for those.
    search = GridSearchCV(model, search_grid(model), scoring=scorers.neg_nll, cv=ClusterSplit(3))
    search.fit(X[train], y[train])

    columns = {}
    for name, fitted in {"plain net": model.net_, "default": model, "searched": search}.items():
        proba, far = map(fitted.predict_proba, (X[test], datasets.far_away(X[train])))
        columns[name] = {
            "NLL": metrics.negative_log_likelihood(y[test], proba),
            "Accuracy": np.mean(proba.argmax(1) == y[test]),
            "Confidence": metrics.mean_confidence(proba),
            "Confidence far from the data": metrics.mean_confidence(far),
        }
    show("Digits, in styles that training did not see", columns)
    print(f"Chosen: {search.best_params_}")


if __name__ == "__main__":
    diabetes()
    digits()
