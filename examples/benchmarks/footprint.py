"""Peak memory and time for very many rows and very many classes: the last part of speed.py."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import harness
import numpy as np
import pandas as pd
import torch
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNetClassifier
from torch import nn

from sklaplace import (
    ICLAClassifier,
    LaplaceClassifier,
    LaplaceRegressor,
    RGPRClassifier,
    RGPRRegressor,
    nets,
)

LAST = partial(LaplaceClassifier, subset_of_weights="last_layer", memory=None)
MODELS = {
    "kron": partial(LAST, hessian_structure="kron"),
    "diag": partial(LAST, hessian_structure="diag"),
    "ICLA": partial(ICLAClassifier, prior_precision="marglik", memory=None),
    "RGPR over kron": lambda net: RGPRClassifier(LAST(net, hessian_structure="kron")),
}


def perceptron(*widths: int) -> nn.Module:
    """Return linear layers of these widths, with ReLUs between them."""
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def measure(model: str, path: Path, widths: tuple[int, ...]) -> dict[str, float]:
    """Fit on a memory map and predict it. Imports, data and results do not count as memory."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    net = NeuralNetClassifier(
        perceptron(*widths), criterion=nn.CrossEntropyLoss, classes=np.arange(widths[-1])
    ).initialize()
    imports = harness.peak_megabytes()
    X = np.load(path, mmap_mode="r")
    y = np.random.default_rng(0).integers(widths[-1], size=len(X))
    estimator = MODELS[model](FrozenEstimator(net))
    with harness.stopwatch() as cost:
        estimator.fit(X, y)
        fitting = harness.peak_megabytes()
        results = estimator.predict_proba(X)
    peak = max(fitting, harness.peak_megabytes() - results.nbytes / 1e6)
    return {"seconds": cost["fit_seconds"], "MB": peak - imports - (X.nbytes + y.nbytes) / 1e6}


def measure_draws(structure: str, path: Path, widths: tuple[int, ...]) -> dict[str, float]:
    """Draw ten functions over all the rows, under RGPR over all of a regressor's weights."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    imports, X = harness.peak_megabytes(), np.load(path, mmap_mode="r")
    base = LaplaceRegressor(nets.freeze(perceptron(*widths)), subset_of_weights="all")
    base.set_params(hessian_structure=structure, prior_precision=1.0, noise=1.0)
    model = RGPRRegressor(base, kernel_variance=0.01).fit(X[:1000], X[:1000, 0])
    with harness.stopwatch() as cost:
        draws = model.sample_latent(X, 10, random_state=0)
    peak = harness.peak_megabytes() - imports - (X.nbytes + draws.nbytes) / 1e6
    return {"seconds": cost["fit_seconds"], "MB": peak}


def in_new_process(model: str, n_rows: int, widths: tuple[int, ...], work: Any = measure) -> Any:
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        path = Path(folder, "rows.npy")
        np.save(path, np.random.default_rng(0).standard_normal((n_rows, widths[0]), np.float32))
        return pool.submit(work, model, path, widths).result()


def show(quick: bool) -> None:
    """Print the tables."""
    sizes = [2000] if quick else [100_000, 1_000_000]
    rows = {
        f"{model}, {n:,} rows": in_new_process(model, n, (100, 128, 128, 10))
        for model in ["kron", "RGPR over kron"][quick:]
        for n in sizes
    }
    title = "100 columns (targets: 11 times the time for 10 times the rows; under 500 MB)"
    harness.show(title, pd.DataFrame(rows).T, "{:.1f}")
    n = 1000 if quick else 10_000
    classes = {
        model: in_new_process(model, n, (512, 512, 1000))
        for model in (["ICLA"] if quick else ["kron", "diag", "ICLA"])
    }
    title = f"1,000 classes, 512 features, {n:,} rows (target: under 1,000 MB)"
    harness.show(title, pd.DataFrame(classes).T, "{:.1f}")
    draws = {
        f"{structure}, {n:,} rows": in_new_process(structure, n, (20, 128, 128, 1), measure_draws)
        for structure in ["kron", "lowrank"][quick:]
        for n in ([2000] if quick else [10_000, 100_000])
    }
    title = "Ten joint draws under RGPR (target: memory at most linear in the rows)"
    harness.show(title, pd.DataFrame(draws).T, "{:.1f}")
