"""Error bars near the data and far from it, with and without RGPR (the RGPR paper's Table 11).

    python examples/papers/uci_outliers.py
    python examples/papers/uci_outliers.py yacht power --standardize-target
    python examples/papers/uci_outliers.py prices.csv --target price --drop id

Boston, the paper's "housing", has a column built on a racial assumption. It is here only because
the paper reports it.
"""

import argparse
import importlib.util
import math
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import published
import torch
from experiment import Results, make_parser, show
from sklearn.feature_selection import VarianceThreshold
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetRegressor
from spreadsheet import SEPARATORS, read_table
from torch import nn
from tqdm import tqdm

from sklaplace import LaplaceRegressor, RGPRRegressor, SVGPRegressor, SWAGRegressor
from sklaplace.datasets import UCI_NAMES, load_uci

TRIALS = 10
KERNEL_VARIANCE = 0.001
N_OUTLIERS, SCALE = 1000, 2000
FEWEST_ROWS = 20
#: The paper's claims in numbers: RGPR widens inliers' error bars by no more than this share, and
#: brings the far-away ones at least this high.
MOST_CHANGE, LEAST_FAR = 0.05, 1900


class Data(NamedTuple):
    name: str
    X: np.ndarray
    y: np.ndarray
    splits: list[tuple[np.ndarray, np.ndarray]]


def load(source: str, options: argparse.Namespace) -> Data:
    """Return a UCI set with its standard splits, or a user's file with random ones."""
    name = {"housing": "boston"}.get(source, source)
    if name in UCI_NAMES:
        data = load_uci(name, progress=True)
        return Data(name, data.data, data.target, data.splits[: options.trials])
    if not Path(source).is_file():
        raise ValueError(f"This is neither a file nor one of {', '.join(UCI_NAMES)}.")
    X, y, features, target, notes = read_table(
        source,
        target=options.target,
        drop=options.drop,
        separator=options.separator,
        decimal={"point": ".", "comma": ",", None: None}[options.decimal],
        header=options.header,
    )
    if gaps := np.isnan(X).sum():
        notes.append(f"{gaps} empty cell(s) get their column's mean over the training rows.")
    summary = f"{source}: {len(y)} rows. Predicting {target!r} from {', '.join(features)}."
    print(summary, *notes, sep="\n  ")
    if len(y) < FEWEST_ROWS:
        raise ValueError(f"It takes at least {FEWEST_ROWS} rows to train and test.")
    splits = list(ShuffleSplit(options.trials, test_size=0.1, random_state=0).split(X))
    if any(np.ptp(y[train]) == 0 for train, _ in splits):
        raise ValueError(f"{target!r} hardly ever varies. Name another column with --target.")
    if not all((np.fmax.reduce(X[train]) > np.fmin.reduce(X[train])).any() for train, _ in splits):
        raise ValueError(f"The columns {features} hardly ever vary, so they predict nothing.")
    return Data(source, X, y, splits)


def one_hidden_layer(n_inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(n_inputs, 50), nn.ReLU(), nn.Linear(50, 1))


def make_bases(shape: tuple[int, ...], quick: bool, **shared: Any) -> dict[str, Any]:
    """Return the four methods. The cache gives the first three one trained network."""
    net = NeuralNetRegressor(
        partial(one_hidden_layer, shape[1]),
        optimizer=torch.optim.Adam,
        optimizer__weight_decay=1e-3,
        lr=3e-3,
        batch_size=128,
        max_epochs=math.ceil((300 if quick else 1500) / math.ceil(shape[0] / 128)),
        iterator_train__shuffle=True,
        train_split=None,
        verbose=0,
    )
    shared["noise"] = "constant"
    bases = {
        "LLL": LaplaceRegressor(net, subset_of_weights="last_layer", **shared),
        "KFL": LaplaceRegressor(net, subset_of_weights="all", hessian_structure="kron", **shared),
        "SWAG": SWAGRegressor(net, steps_per_iterate=5 if quick else 20, **shared),
    }
    if importlib.util.find_spec("gpytorch"):
        steps = 30 if quick else 300
        bases["SVGP"] = SVGPRegressor(n_inducing=50, max_iter=steps, device="cpu", **shared)
    return bases


def trial(data: Data, seed: int, options: argparse.Namespace) -> Iterator[tuple[str, dict]]:
    """Yield each method's figures on one split."""
    train, test = data.splits[seed]
    scaler = make_pipeline(VarianceThreshold(), SimpleImputer(), StandardScaler())
    X, X_test = scaler.fit_transform(data.X[train]), scaler.transform(data.X[test])
    far = SCALE * np.random.default_rng(seed).standard_normal((N_OUTLIERS, X.shape[1]))
    # Training always sees a standardised target. σ² and the figures are in the chosen unit.
    deviation = data.y[train].std()
    y = (data.y - data.y[train].mean()) / deviation
    unit = 1.0 if options.standardize_target else deviation

    bases = make_bases(X.shape, options.quick, random_state=seed, memory=options.cache)
    for name, base in bases.items():
        base.fit(X, y[train])
        rgpr = RGPRRegressor(FrozenEstimator(base), kernel_variance=KERNEL_VARIANCE / unit**2)
        for row, model in {name: base, f"{name}-RGPR": rgpr.fit(X, y[train])}.items():
            figures = {
                "in": np.sqrt(model.predict_latent(X_test).variance).mean(),
                "out": np.sqrt(model.predict_latent(far).variance).mean(),
                "RMSE": np.sqrt(np.mean((model.predict(X_test) - y[test]) ** 2)),
            }
            yield row, {column: unit * value for column, value in figures.items()}


def report(data: Data, results: Results, standardized: bool) -> None:
    """Print one set's table, and whether the paper's two claims hold on it."""
    changes = {
        row: results.mean(row, "in") / results.mean(row.removesuffix("-RGPR"), "in") - 1
        for row in results.rows
        if row.endswith("-RGPR")
    }
    paper = {} if standardized else published.ERROR_BARS.get(data.name, {})

    def cells(row: str) -> list[str]:
        near, far, error = (number(results.mean(row, key)) for key in ("in", "out", "RMSE"))
        change = f"{changes[row]:+.2%}" if row in changes else ""
        return [row, error, near, change, far, *map(number, paper.get(row, ()))]

    unit = "standard deviations of the target" if standardized else "the target's units"
    show(
        f"{data.name}: mean error bars over {len(data.splits)} trial(s), in {unit}",
        ["Method", "RMSE", "In", "Change", "Out", *(["Paper: in", "Paper: out"] if paper else [])],
        map(cells, results.rows),
    )
    wider = [row for row, change in changes.items() if change > MOST_CHANGE]
    short = [row for row in changes if results.mean(row, "out") < LEAST_FAR]
    print(f"\nInliers' error bars grow by at most {MOST_CHANGE:.0%}: {verdict(wider)}.")
    print(f"Far-away error bars reach {LEAST_FAR:,}: {verdict(short)}.")
    if not standardized and not 0.5 < data.y.std() < 100:
        print(
            f"σ² = {KERNEL_VARIANCE} is out of proportion to a target whose standard deviation is "
            f"{number(data.y.std())}. Try --standardize-target."
        )


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def verdict(failures: list[str]) -> str:
    return f"not for {', '.join(failures)}" if failures else "yes"


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__, TRIALS)
    parser.add_argument("sets", nargs="*", help=f"CSV files, or any of {', '.join(UCI_NAMES)}")
    parser.add_argument(
        "--standardize-target",
        action="store_true",
        help="give σ² and the figures in the target's standard deviations, not its own units",
    )
    file = parser.add_argument_group("for a CSV file")
    file.add_argument("--target", metavar="COLUMN", help="default: the last")
    file.add_argument("--drop", nargs="+", action="extend", default=[], metavar="COLUMN")
    file.add_argument("--separator", choices=SEPARATORS, help="default: as the file shows")
    file.add_argument("--decimal", choices=["point", "comma"], help="likewise")
    file.add_argument("--header", action=argparse.BooleanOptionalAction, help="likewise")
    options = parser.parse_args(arguments)
    options.trials = options.trials or (1 if options.quick else TRIALS)

    sets = []
    for source in options.sets or (["concrete"] if options.quick else published.ERROR_BARS):
        try:
            sets.append(load(source, options))
        except (OSError, ValueError) as error:
            sys.exit(f"{source}: {error}")
    if not importlib.util.find_spec("gpytorch"):
        print('SVGP is left out: it needs GPyTorch, from pip install ".[gp]".')
    torch.set_num_threads(1)  # More only slow down networks this small.
    for data in sets:
        results = Results()
        for seed in tqdm(range(len(data.splits)), desc=data.name, unit="trial", leave=False):
            for row, figures in trial(data, seed, options):
                results.add(row, figures)
        report(data, results, options.standardize_target)


if __name__ == "__main__":
    main()
