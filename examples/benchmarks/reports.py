"""How often the calibration and drift reports raise false alarms, and what changes they find.

Each trial fits anew and reports on fresh rows from the same source, so that chance in the training
rows counts. A fitted model's findings need not be false, so the true distribution is tried too.
Both reports are held to a false-alarm rate of 5%.

    python examples/benchmarks/reports.py [drift] [calibration] [--quick]
"""

import argparse
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from sklaplace import NoveltyDetector, RGPRClassifier, RGPRRegressor
from sklaplace.diagnostics import calibration_report, drift_report

CHANGES = {
    "none": ("", lambda x: x),
    "mean by 0.3 deviations": ("x0", lambda x: x + 0.3),
    "spread by a quarter": ("x0", lambda x: 1.25 * x),
    "3% new gaps": ("x1", lambda x: x.mask(x.index % 33 == 0)),
    "2% of a new category": ("kind", lambda x: x.mask(x.index % 50 == 0, "new")),
}
TARGETS = {
    "Gaussian": lambda f: stats.norm(f),
    "skewed": lambda f: stats.lognorm(0.8, 0, np.exp(f / 2)),
    "counts": lambda f: stats.poisson(np.exp(f / 2 - 1)),
    "classes": lambda f: stats.bernoulli(stats.logistic.cdf(f - 1.5)),
}


class Truth:
    """The distribution that the targets are drawn from, as a model."""

    def __init__(self, name: str) -> None:
        self.name = name

    def predict_distribution(self, X: np.ndarray) -> Any:
        return TARGETS[self.name](X[:, 0] + np.sin(2 * X[:, 1]))

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.predict_distribution(X).mean()

    def sample(self, n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        X = rng.normal(size=(n, 4))
        return X, self.predict_distribution(X).rvs(random_state=rng)


def table(n: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return ten columns: Gaussian, skewed, whole, with gaps, and of few or many categories."""
    X = pd.DataFrame(rng.normal(size=(n, 5)), columns=[f"x{j}" for j in range(5)])
    return X.assign(
        amount=rng.lognormal(0, 1.5, n),
        claims=rng.poisson(0.1, n),
        age=np.where(rng.random(n) < 0.1, np.nan, rng.integers(18, 80, n)),
        kind=rng.choice(list("abcd"), n, p=[0.6, 0.3, 0.09, 0.01]),
        town=[f"town{k}" for k in rng.zipf(1.5, n) % 500],
    )


def drift(n_trials: int, rng: np.random.Generator) -> None:
    for n_training in (300, 3000):
        named = {name: [] for name in CHANGES}
        for _ in range(n_trials):
            detector, batch = NoveltyDetector().fit(table(n_training, rng)), table(1000, rng)
            for name, (column, change) in CHANGES.items():
                changed = batch.assign(**{column: change(batch[column])}) if column else batch
                report = drift_report(detector, changed)
                found = column in report.column[report.finding != ""]
                named[name].append(found if column else report.p_value <= 0.05)
        print(f"Drift in 1,000 rows, after {n_training} training rows:")
        for name, hits in named.items():
            print(f"  {name:24} {np.mean(hits):6.1%} of {n_trials}")


def calibration(n_fits: int, n_batches: int, names: list[str], rng: np.random.Generator) -> None:
    def has_finding(model: Any, X: np.ndarray, y: np.ndarray, **options: int) -> bool:
        by = np.digitize(X[:, 0], np.linspace(-1.6, 1.6, 9))
        report = calibration_report(model, X, y, by, **options)
        return min(report.overall.p_value, *report.p_value) <= 0.05

    print("Reports with a finding, on 1,000 rows in 10 segments, after 1,000 training rows:")
    for name in names:
        truth, fitted, exact = Truth(name), [], []
        for _ in range(n_fits):
            model = (RGPRClassifier if name == "classes" else RGPRRegressor)(memory=None)
            model.fit(*truth.sample(1000, rng))
            for batch in (truth.sample(1000, rng) for _ in range(n_batches)):
                fitted.append(has_finding(model, *batch))
                exact.append(has_finding(model, *batch, n_training_rows=10**9))
        true = [has_finding(truth, *truth.sample(1000, rng)) for _ in range(5 * len(fitted))]
        print(
            f"  {name:9} true distribution {np.mean(true):5.1%} of {len(true)}; default model "
            f"{np.mean(fitted):5.1%} of {len(fitted)}, or {np.mean(exact):5.1%} if taken as exact"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["drift", "calibration"])
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    if "drift" in arguments.parts:
        drift(1 if arguments.quick else 100, np.random.default_rng(0))
    if "calibration" in arguments.parts:
        sizes = (1, 1, ["classes"]) if arguments.quick else (10, 4, list(TARGETS))
        calibration(*sizes, np.random.default_rng(0))
