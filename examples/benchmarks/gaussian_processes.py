"""Test NLL, coverage or accuracy, and cost of the Gaussian processes beside the Laplace default.

Sets and splits are those of regression.py and classification.py. "sklaplace" is the Laplace
default, and "forest" is a residual GP over a random forest, for regression only.

    python examples/benchmarks/gaussian_processes.py --splits 2
"""

from typing import Any

import classification
import harness
import regression
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline

SETS = ["concrete", "yacht", "auto_mpg", "power", "titanic", "heart", "glass", "segment"]
FAMILIES = {"svgp": "SVGP", "deep_kernel": "DeepKernel", "residual": "ResidualGP"}


def build(model: str, task: str) -> Any:
    """Return an unfitted model at its defaults."""
    import sklaplace

    if model == "forest":
        forest = make_pipeline(sklaplace.TabularEncoder(), RandomForestRegressor())
        return sklaplace.ResidualGPRegressor(forest, memory=None)
    return getattr(sklaplace, FAMILIES.get(model, "Laplace") + task)(memory=None)


def evaluate(name: str, split: int, model: str) -> harness.Scores:
    """Fit one model on one split, and score it."""
    regressing = name in regression.SETS
    X, y, train, test = (regression if regressing else classification).load(name, split)
    estimator = build(model, "Regressor" if regressing else "Classifier")
    with harness.stopwatch() as cost:
        estimator.fit(X.iloc[train], y[train])
    X, y = X.iloc[test], y[test]
    if regressing:
        scores = regression.score(y, *estimator.predict(X, return_std=True))
    else:
        nll = log_loss(y, estimator.predict_proba(X), labels=estimator.classes_)
        scores = {"nll": nll, "accuracy": estimator.score(X, y)}
    return {"laplace" if model == harness.OURS else model: scores | cost}


def main() -> None:
    options = harness.parse_options(__doc__, SETS, ["yacht", "heart"], [*FAMILIES, "forest"])
    sets, models = options.sets, options.models
    for task, measure in ((regression, "coverage"), (classification, "accuracy")):
        options.sets = [name for name in sets if name in task.SETS]
        options.models = [model for model in models if task is regression or model != "forest"]
        if options.sets:
            results = harness.run(evaluate, dict.fromkeys(SETS, 5), options)
            harness.show_nll(results)
            harness.show(measure.title(), harness.summarize(results, measure), "{:.1%}")
            harness.show_cost(results)


if __name__ == "__main__":
    main()
