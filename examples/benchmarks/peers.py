"""The peers that several benchmarks share. Each takes clean numbers: ``(X, y, X_test)``.

Those in ``QUANTILES`` return the test rows' quantiles at ``LEVELS``, and those in ``CLASSES`` their
probabilities, for the sorted labels. No setting is tuned.
"""

import importlib.util

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, train_test_split

LEVELS = np.arange(1, 20) / 20


def score_quantiles(y: np.ndarray, quantiles: np.ndarray) -> dict[str, float]:
    """Return the CRPS, as twice the mean pinball loss, and the central 90% interval's score."""
    errors = y[:, None] - quantiles
    pinball = np.maximum(LEVELS * errors, (LEVELS - 1) * errors)
    return {"crps": 2 * pinball.mean(), "interval": 20 * pinball[:, [0, -1]].sum(1).mean()}


def catboost_quantiles(X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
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


def catboost_classes(X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    """Average three classifiers, each stopped early on its own third of the rows."""
    from catboost import CatBoostClassifier

    quiet, found = {"verbose": False, "allow_writing_files": False, "thread_count": 1}, []
    y = np.unique(y, return_inverse=True)[1]  # It would sort labels such as "10" as numbers.
    for fit, stop in StratifiedKFold(3, shuffle=True, random_state=0).split(X, y):
        model = CatBoostClassifier(1000, 0.08, 5, random_seed=0, **quiet)
        model.fit(X[fit], y[fit], eval_set=(X[stop], y[stop]), early_stopping_rounds=50)
        found.append(model.predict_proba(X_test))
    return np.mean(found, axis=0)


def logistic(X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    return LogisticRegression(max_iter=1000).fit(X, y).predict_proba(X_test)


def realmlp(X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    from pytabkit import RealMLP_TD_Classifier

    options = {"val_metric_name": "cross_entropy", "use_ls": False, "n_threads": 1}
    return RealMLP_TD_Classifier(random_state=0, **options).fit(X, y).predict_proba(X_test)


QUANTILES = {"catboost": catboost_quantiles, "forest": forest, "ngboost": ngboost}
CLASSES = {"catboost": catboost_classes, "logistic": logistic}
if importlib.util.find_spec("pytabkit"):
    CLASSES["realmlp"] = realmlp
