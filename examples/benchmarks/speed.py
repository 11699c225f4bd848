"""Time and memory, as ratios to laplace-torch, to the bare forward pass and to stock skorch.

The network is a float32 32-128-128-10 ReLU classifier, on 20,000 synthetic rows. Work goes through
the public API, validation included, and everything is timed in one process, on one thread.

    python examples/benchmarks/speed.py --quick
"""

import argparse
import importlib.util
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import footprint
import harness
import numpy as np
import pandas as pd
import torch
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from skorch import NeuralNetClassifier
from threadpoolctl import threadpool_limits
from torch import nn
from tqdm.auto import tqdm

from sklaplace import ICLAClassifier, LaplaceClassifier, RGPRClassifier, RGPRRegressor, scorers
from sklaplace.datasets import load_uci

POSTERIORS = [
    *(("last_layer", structure) for structure in ("diag", "kron", "full")),
    *(("all", structure) for structure in ("kron", "diag")),
]
NO_PASS = {"prior_precision": "marglik", "tuning_curvature": "identity", "memory": None}


class Bench:
    """A trained network, its rows, and a clock."""

    def __init__(self, quick: bool, device: str) -> None:
        self.quick, self.device = quick, device
        rng = np.random.default_rng(0)
        self.X = rng.normal(size=(1000 if quick else 20_000, 32)).astype(np.float32)
        scores = self.X @ rng.normal(size=(32, 10))
        self.y = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
        torch.manual_seed(0)
        self.net = self.untrained().fit(self.X, self.y)
        self.net.module_.eval()

    def untrained(self) -> NeuralNetClassifier:
        return NeuralNetClassifier(
            partial(footprint.perceptron, 32, 128, 128, 10),
            criterion=nn.CrossEntropyLoss,
            optimizer=torch.optim.Adam,
            lr=1e-3,
            max_epochs=5,
            train_split=None,
            iterator_train__shuffle=True,
            device=self.device,
            verbose=0,
        )

    def laplace(self, subset: str, structure: str) -> LaplaceClassifier:
        return LaplaceClassifier(
            FrozenEstimator(self.net),
            subset_of_weights=subset,
            hessian_structure=structure,
            prior_precision="marglik",
            memory=None,
        )

    def seconds(self, *works: Callable[[], Any], repeats: int = 1) -> list[float]:
        """Return the least time of each piece of work. They take turns, so they share any load."""
        clock = time.process_time if self.device == "cpu" else time.perf_counter
        times = np.empty((min(repeats, 2) if self.quick else repeats, len(works)))
        for row in times:
            for position, work in enumerate(works):
                start = clock()
                work()
                if self.device != "cpu":
                    torch.cuda.synchronize()
                row[position] = clock() - start
        return times.min(axis=0).tolist()


def peer_seconds(bench: Bench, subset: str, structure: str) -> tuple[float, float]:
    """Return laplace-torch's time to fit, tune and predict, and its variances' gap from ours.

    It gets its best case: a loader that slices tensors, and the faster setting of
    ``diagonal_output``. Over all weights it is slow enough to be timed on some rows, and scaled.
    """
    from laplace import Laplace

    class Slices(list):
        def __init__(self, count: int, size: int) -> None:
            X, y = (torch.tensor(a[:count], device=bench.device) for a in (bench.X, bench.y))
            super().__init__(zip(X.split(size), y.split(size), strict=True))
            self.dataset = X

    n = len(bench.X)
    few = n // 50 if subset == "all" else n // 10 if bench.quick else n
    size = 20 if subset == "all" else 1000
    rows = Slices(few, size)
    training = Slices(n, 1000) if structure == "kron" else rows
    peer = Laplace(bench.net.module_, "classification", subset, structure)

    def predict(diagonal: bool) -> None:
        for X, _ in rows:
            peer(X, diagonal_output=diagonal)

    (fit,) = bench.seconds(lambda: peer.fit(training))
    tune, *predictions = bench.seconds(
        lambda: peer.optimize_prior_precision(method="marglik", prior_structure="scalar"),
        partial(predict, True),
        partial(predict, False),
    )
    total = fit * n / len(training.dataset) + tune + min(predictions) * n / few
    if structure == "kron":  # It keeps the bias in a block of its own.
        return total, np.nan
    ours = bench.laplace(subset, structure).set_params(prior_precision=peer.prior_precision.item())
    latent = ours.fit(bench.X[:few], bench.y[:few]).predict_latent(bench.X[:20])
    covariance = peer._glm_predictive_distribution(rows.dataset[:20])[1]
    theirs = covariance.diagonal(dim1=1, dim2=2).cpu().numpy()
    return total, float(np.abs(theirs / latent.variance - 1).max())


def posteriors(bench: Bench) -> None:
    """Fit, tune by the evidence and predict, beside laplace-torch if it is installed."""
    table = {}
    for subset, structure in tqdm(POSTERIORS, leave=False, disable=None):
        model = bench.laplace(subset, structure)
        fit, predict = bench.seconds(
            partial(model.fit, bench.X, bench.y), partial(model.predict_proba, bench.X), repeats=3
        )
        row = table[f"{subset}, {structure}"] = {"fit and tune": fit, "predict": predict}
        if importlib.util.find_spec("laplace"):
            total, gap = peer_seconds(bench, subset, structure)
            row |= {"laplace-torch": total, "ratio": total / (fit + predict), "variance gap": gap}
    title = "Seconds (target: a ratio of at least 20; for full, 25)"
    harness.show(title, pd.DataFrame(table).T, "{:.3g}")


def predictions(bench: Bench) -> None:
    """Time ``predict_proba`` against the bare forward pass, and on one row against skorch's."""
    kron, frozen = bench.laplace("last_layer", "kron"), FrozenEstimator(bench.net)
    models = {
        "last_layer, kron (at most 3)": kron,
        "ICLA (at most 1.5)": ICLAClassifier(frozen, memory=None),
        "RGPR over the first (at most 2 more)": RGPRClassifier(kron, kernel_variance=1e-3),
        "all, kron": bench.laplace("all", "kron"),
    }
    X = torch.tensor(bench.X, device=bench.device)

    @torch.no_grad()
    def forward(size: int) -> None:
        for batch in X.split(size):
            bench.net.module_(batch)

    def one_by_one(model: Any) -> None:
        for row in bench.X[:50, None]:
            model.predict_proba(row)

    table = {}
    for name, model in models.items():
        model.fit(bench.X, bench.y)
        whole, batched, ours, row, skorch_row = bench.seconds(
            *(partial(forward, size) for size in (len(X), 1024)),
            partial(model.predict_proba, bench.X),
            *(partial(one_by_one, each) for each in (model, bench.net)),
            repeats=3 if name == "all, kron" else 20,
        )
        table[name] = {
            "forward passes": ours / whole,
            "forward passes in batches of 1,024": ours / batched,
            "one row, over skorch's (at most 1)": row / skorch_row,
        }
    harness.show("The cost of predict_proba", pd.DataFrame(table).T, "{:.2f}")


def set_up(bench: Bench) -> None:
    """Count the rows that ICLA sends through the network when its curvature is the identity."""
    seen: list[int] = []
    hook = bench.net.module_.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    model = ICLAClassifier(FrozenEstimator(bench.net), **NO_PASS)
    table = {}
    for n in (len(bench.X) // 100, len(bench.X)):
        fit = partial(model.fit, bench.X[:n], bench.y[:n])
        (seconds,) = bench.seconds(fit, repeats=5)
        seen.clear()
        fit()
        table[f"{n:,} rows"] = {"rows run": sum(seen), "milliseconds": 1000 * seconds}
    hook.remove()
    harness.show("ICLA's set-up (target: one batch, 128 rows)", pd.DataFrame(table).T, "{:.0f}")


def search(bench: Bench) -> None:
    """Time a search over post-hoc parameters against the six trainings that it needs."""
    concrete, size = load_uci("concrete"), 2 if bench.quick else 5
    X, y = (a[: 100 if bench.quick else None] for a in (concrete.data, concrete.target))
    grid = {
        "prior_precision": np.logspace(0, 4, size),
        "kernel_variance": np.logspace(-6, -2, size),
    }

    def six_fits() -> None:
        for _ in range(6):
            RGPRRegressor(memory=None).fit(X, y)

    finder = GridSearchCV(RGPRRegressor(), grid, scoring=scorers.neg_nll, cv=5)
    fits, searching = bench.seconds(six_fits, partial(finder.fit, X, y))
    row = {"six fits": fits, "search": searching, "ratio (at most 1.5)": searching / fits}
    harness.show(f"A {size} × {size} search, seconds", pd.DataFrame({"concrete": row}).T, "{:.2f}")


def training(bench: Bench) -> None:
    """Time five epochs under skorch, and a whole fit of the estimator that adds least to them."""
    model = ICLAClassifier(bench.untrained(), **NO_PASS)
    stock, ours = bench.seconds(
        lambda: bench.untrained().fit(bench.X, bench.y),
        lambda: model.fit(bench.X, bench.y),
        repeats=5,
    )
    row = {"skorch": stock, "sklaplace": ours, "ratio (at least 1.5)": stock / ours}
    harness.show("Training, seconds", pd.DataFrame({"five epochs": row}).T, "{:.2f}")


def memory(bench: Bench) -> None:
    """Measure many rows and many classes, each in a process of its own."""
    footprint.show(bench.quick)


def main() -> None:
    parts = {
        part.__name__: part for part in (posteriors, predictions, set_up, search, training, memory)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="few rows: a check, not a measurement")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--device", default="cpu", help="where the 32-128-128-10 network runs")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        bench = Bench(options.quick, options.device)
        for name in options.parts:
            parts[name](bench)


if __name__ == "__main__":
    main()
