"""Intervals for totals, for sums of targets and for probabilities: coverage, width and cost.

"Width over need" is how many times too wide the intervals are: divided by it, they would cover
exactly 90%.

Usage: python examples/benchmarks/totals.py [simulations] [probabilities] [tables] [cost] [--quick]
"""

import argparse
import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import harness
import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import is_classifier
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import GroupShuffleSplit
from skorch import NeuralNetRegressor
from torch import nn, optim

from sklaplace import (
    DeepEnsembleRegressor,
    MAPRegressor,
    RGPRClassifier,
    RGPRRegressor,
    SVGPRegressor,
)
from sklaplace.datasets import load_uci

UCI = ["concrete", "kin8nm", "power", "protein"]
VALUES = ["ames", "diamonds", "flight_delays", "insurance", "medical_costs", "visits"]
CLASSES, GROUPED = ["churn", "loans"], ["exams", "parkinsons", "wages"]
SEEDS = {"simulations": 8, "probabilities": 3, "tables": 2}
SIMULATIONS = [
    *("gaussian", "lognormal", "rare claims", "Poisson net", "three classes", "new groups"),
    *("three targets", "three skewed targets", "MAP", "ensemble", "Gaussian process"),
]


def needs(found: Any, actual: np.ndarray) -> np.ndarray:
    """Return the share of each interval's reach that its actual total needs; over 1 is a miss."""
    errors = actual - found.total
    reach = np.where(errors > 0, found.high - found.total, found.total - found.low)
    return np.where(errors == 0, 0, abs(errors) / reach.clip(1e-300) - 1e-9).ravel()


def totals_need(model: Any, X: Any, y: np.ndarray, by: Any, least: int = 1, **options: Any) -> Any:
    """Return ``needs`` for the segments that have at ``least`` so many rows."""
    if is_classifier(model):
        y = (y[:, None] == model.classes_).astype(float)
    elif "target_weights" in options:
        y = y @ options["target_weights"]
    segments = pd.DataFrame(y).groupby(np.asarray(by))
    found = model.predict_total(X, by, **options)
    need = needs(found, segments.sum().to_numpy().reshape(found.total.shape))
    return need.reshape(len(found.total), -1)[segments.size() >= least].ravel()


def summary(need: list[np.ndarray]) -> dict[str, Any]:
    pooled = np.concatenate(need)
    covered, ratio = np.mean(pooled <= 1), 1 / np.quantile(pooled, 0.9)
    return {"totals": str(len(pooled)), "covered": f"{covered:.0%}", "width over need": ratio}


def columns(n: int, rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray]:
    """Return rows, with a curved function of four of their six numbers and of their zone."""
    X, zone = pd.DataFrame(rng.normal(size=(n, 6)), columns=list("abcdef")), rng.integers(8, size=n)
    effect = np.sin(1.5 * X.a) + X.b * X.c / 2 + abs(X.d) / 2 + zone / 7 - 0.9
    return X.assign(zone=np.array(list("ABCDEFGH"))[zone]), effect.to_numpy()


def draw_classes(p: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (rng.random((len(p), 1)) > p.cumsum(1)[:, :-1]).sum(1)


def targets(name: str, f: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    n, noise = len(f), rng.normal(size=len(f))
    if name == "lognormal":
        return np.exp(f / 2 + noise)
    if name == "rare claims":
        return (rng.random(n) < 0.1 * np.exp(f / 3)) * rng.gamma(2, size=n)
    if name == "Poisson net":
        return rng.poisson(np.exp(f / 2 + 0.5)).astype(np.float32)
    if name == "three classes":
        return draw_classes(softmax(np.outer(f, [-1, 0, 1]), axis=1), rng)
    if name == "new groups":
        return f + rng.normal(size=n)[np.arange(n) // 10] / 2 + noise / 2
    if name.endswith("targets"):
        y = np.outer(f, [1, 0.5, -0.5]) + 0.9 * noise[:, None] + 0.4 * rng.normal(size=(n, 3))
        return np.exp(0.7 * y) if "skewed" in name else y
    return f + 0.7 * noise


def log_rate() -> nn.Module:
    return nn.Sequential(nn.Linear(14, 32), nn.ReLU(), nn.Linear(32, 1))


def model_for(name: str, seed: int) -> Any:
    if name == "Poisson net":
        training = {"optimizer": optim.Adam, "lr": 0.01, "max_epochs": 30, "verbose": 0}
        net = NeuralNetRegressor(log_rate, criterion=nn.PoissonNLLLoss, **training)
        return RGPRRegressor(net, random_state=seed)
    kinds = {
        "three classes": RGPRClassifier,
        "MAP": MAPRegressor,
        "Gaussian process": SVGPRegressor,
    }
    if name == "ensemble":
        return DeepEnsembleRegressor(n_estimators=3, random_state=seed)
    return kinds.get(name, RGPRRegressor)(random_state=seed)


def simulate(name: str, seed: int, n: int) -> Iterator[tuple[str, np.ndarray]]:
    """Fit on n rows, and yield the ``needs`` of each kind of total over 2n more."""
    rng = np.random.default_rng(seed)
    table, f = columns(3 * n, rng)
    X, y, new = table, targets(name, f, rng), table[n:]
    if name == "Poisson net":
        X, y = pd.get_dummies(table).to_numpy(np.float32), y[:, None]
    groups, options = np.arange(3 * n) // 10, {}
    model = model_for(name, seed)
    model.fit(X[:n], y[:n], groups=groups[:n] if name == "new groups" else None)
    if name == "new groups":
        options = {"groups": groups[n:]}
    if name.endswith("targets"):
        options = {"target_weights": np.ones(3)}
        draws = model.predict_distribution(X[n : n + 200]).rvs(200, seed).sum(2)
        low, high = np.quantile(draws, [0.05, 0.95], axis=0)
        found = argparse.Namespace(total=draws.mean(0), low=low, high=high)
        yield "one row, by rvs", needs(found, y[n : n + 200].sum(1))
        yield "one row", totals_need(model, X[n:], y[n:], np.arange(2 * n), **options)
    fifths = [pd.qcut(new[column], 5, labels=False) for column in "ade"]
    kinds = {"ten rows": [groups[n:]], "segments": [new.zone, *fifths], "all": [0 * groups[n:]]}
    for kind, labels in kinds.items():
        for by in labels:
            yield kind, totals_need(model, X[n:], y[n:], by, **options)


def simulations(seeds: range, quick: bool) -> None:
    table: dict[str, dict[str, str]] = {}
    pooled: dict[str, list[np.ndarray]] = {}
    for name in SIMULATIONS[6:7] if quick else SIMULATIONS:
        own: dict[str, list[np.ndarray]] = {}
        for seed in seeds:
            for kind, need in simulate(name, seed, 100 if quick else 600):
                own.setdefault(kind, []).append(need)
                pooled.setdefault(kind, []).append(need)
        table[name] = {
            kind: summary(need)["covered"] for kind, need in own.items() if kind != "all"
        }
    table["all of these"] = {kind: summary(need)["covered"] for kind, need in pooled.items()}
    harness.show("90% intervals for totals cover (85% to 95%)", pd.DataFrame(table).T)


def known_probabilities(name: str, n: int, rng: np.random.Generator) -> tuple[Any, np.ndarray]:
    """Return rows and their true probabilities. For real rows, boosting's stand for the truth."""
    if name == "churn":
        table = harness.load_table(name, "field").sample(frac=1, random_state=rng)
        X, numbers = table.drop(columns="target"), pd.get_dummies(table.drop(columns="target"))
        truth = HistGradientBoostingClassifier(max_depth=3, max_iter=40, early_stopping=False)
        return X[:n], truth.fit(numbers, table.target).predict_proba(numbers)[:n]
    X, f = columns(n, rng)
    logits = {
        "linear": [0 * f, X.a + X.b / 2 - X.c / 3],
        "curved": [0 * f, 1.3 * f],
        "rare": [0 * f, f - 3],
        "four classes": [0 * f, f, X.a, X.e - X.b],
    }[name]
    return X, softmax(np.transpose(logits), axis=1)


def probabilities(seeds: range, quick: bool) -> None:
    table: dict[str, dict[str, str]] = {}
    for name in ["linear"] if quick else ["linear", "curved", "rare", "four classes", "churn"]:
        for n in [100] if quick else [300, 2000]:
            covered, widths = [], []
            for seed in seeds:
                X, p = known_probabilities(name, n + 1000, rng := np.random.default_rng(seed))
                model = RGPRClassifier(random_state=seed).fit(X[:n], draw_classes(p[:n], rng))
                low, high = np.moveaxis(model.predict_proba_interval(X[n:]), -1, 0)
                covered.append((low <= p[n:]) & (p[n:] <= high))
                widths.append(high - low)
            cell = f"{np.mean(covered):.0%} ({np.median(widths):.2f})"
            table.setdefault(name, {})[f"{n:,} rows"] = cell
    title = "90% intervals for probabilities cover (85% to 95%), with their median width"
    harness.show(title, pd.DataFrame(table).T)


def real_table(name: str, seed: int) -> Iterator[np.ndarray]:
    """Yield the ``needs`` of totals by each of six columns, or else those of the new groups."""
    if name in UCI:
        data = load_uci(name)
        table = pd.DataFrame(data.data).add_prefix("x").assign(target=data.target)
    else:
        table = harness.load_table(name, "field")
    X, y = table.drop(columns=["target", "group"], errors="ignore"), table.target.to_numpy()
    model = (RGPRClassifier if name in CLASSES else RGPRRegressor)(random_state=seed)
    if name in GROUPED:
        groups = table.group.to_numpy()
        train, new = next(
            GroupShuffleSplit(1, test_size=0.5, random_state=seed).split(X, y, groups)
        )
        model.fit(X.iloc[train], y[train], groups=groups[train])
        yield totals_need(model, X.iloc[new], y[new], groups[new])
        return
    rng = np.random.default_rng(seed)
    rows = rng.permutation(len(y))[:3000]
    train, new = np.split(rows, [len(rows) // 3])
    model.fit(X.iloc[train], y[train])
    for column in rng.permutation(X.columns)[:6]:
        values = X[column].iloc[new]
        if values.dtype.kind in "if" and values.nunique() > 15:
            values = pd.qcut(values, 5, labels=False, duplicates="drop")
        yield totals_need(model, X.iloc[new], y[new], values.factorize()[0], least=20)


def tables(seeds: range, quick: bool) -> None:
    names = UCI[:1] if quick else UCI + VALUES + CLASSES + GROUPED
    found = {name: [need for seed in seeds for need in real_table(name, seed)] for name in names}
    found["all but groups"] = [it for name in names if name not in GROUPED for it in found[name]]
    table = pd.DataFrame({name: summary(need) for name, need in found.items()}).T
    harness.show("Totals by segment (at least 85%, and under twice the need)", table, "{:.2f}")


def measure_cost(name: str, n: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    (X, f), new, by = columns(min(n, 600), rng), columns(n, rng)[0], rng.integers(50, size=n)
    model = model_for(name, 0).fit(X, targets(name, f, rng))
    start = time.process_time()
    model.predict_total(new, by)
    middle, megabytes = time.process_time(), harness.peak_megabytes()
    (model.predict_proba_interval if is_classifier(model) else model.predict_interval)(new)
    ratio = (middle - start) / (time.process_time() - middle)
    return {"seconds": middle - start, "over the rows' intervals": ratio, "peak MB": megabytes}


def cost(seeds: range, quick: bool) -> None:
    names, n = ["gaussian", "lognormal", "three classes", "MAP"], 100_000
    if quick:
        table = {"MAP": measure_cost("MAP", n := 200)}
    else:  # Each in a process of its own, for its peak memory.
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            table = {name: pool.submit(measure_cost, name, n).result() for name in names}
    title = f"{n:,} rows in 50 segments (at most 5 times the intervals' time, and 1,000 MB)"
    harness.show(title, pd.DataFrame(table).T, "{:.1f}")


def main() -> None:
    parts = {part.__name__: part for part in (simulations, probabilities, tables, cost)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--seeds", type=int, metavar="N", help="how many fits of each case")
    parser.add_argument("--quick", action="store_true", help="one small case of each")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    for name in options.parts or parts:
        count = 1 if options.quick else options.seeds or SEEDS.get(name, 1)
        parts[name](range(10, 10 + count), options.quick)  # Lower seeds served in development.


if __name__ == "__main__":
    main()
