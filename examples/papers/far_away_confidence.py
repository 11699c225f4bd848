"""Confidence on noise far from the images, with and without RGPR (the RGPR paper's Table 2).

    python examples/papers/far_away_confidence.py --cache lenets

The paper's table is for CIFAR-10 and SVHN, so its figures are not printed.
"""

import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np
from experiment import Results, show
from images import Task, fit, image_parser, make_net, prepare
from sklearn.frozen import FrozenEstimator
from tqdm import tqdm

import sklaplace
from sklaplace.metrics import mean_confidence

KERNEL_VARIANCE = 1e-10
N_POINTS, SCALE = 2000, 2000
#: The paper's link, and the one that its theorem is about.
SAMPLED, PROBIT = {"link": "mc", "n_mc_samples": 10}, {"link": "probit"}
COLUMNS = {
    "10 samples, α = 2,000": (SAMPLED, SCALE),
    "Probit, α = 2,000": (PROBIT, SCALE),
    "Probit, α = 1e6": (PROBIT, 1e6),
    "Probit, α = 1e12": (PROBIT, 1e12),
}


def make_bases(task: Task, options: Any, seed: int) -> dict[str, Any]:
    net, shared = make_net(task, options), {"random_state": seed, "memory": options.cache}
    steps, iterates = ({"max_iter": 10}, {"steps_per_iterate": 1}) if options.quick else ({}, {})
    bases = {
        "GP-DSCS": sklaplace.ResidualGPClassifier(net, kernel="dscs", **steps, **shared),
        "KFL": sklaplace.LaplaceClassifier(
            net, subset_of_weights="all", hessian_structure="kron", **shared
        ),
        "SWAG": sklaplace.SWAGClassifier(net, **iterates, **shared),
    }
    if importlib.util.find_spec("gpytorch"):
        bases["SVDKL"] = sklaplace.DeepKernelClassifier(net, **steps, **shared)
    return bases


def with_rgpr(name: str, base: Any, task: Task) -> Iterator[tuple[str, Any]]:
    """Yield the fitted base, then RGPR over it with the paper's σ² and with a tuned one."""
    yield name, fit(base, task)
    if name != "GP-DSCS":
        for label, variance in {"1e-10": KERNEL_VARIANCE, "tuned": "nll"}.items():
            model = sklaplace.RGPRClassifier(FrozenEstimator(base), kernel_variance=variance)
            yield f"{name}-RGPR, σ² {label}", fit(model, task)


def main(arguments: list[str] | None = None) -> None:
    options, task = prepare(image_parser(__doc__), arguments)
    if not importlib.util.find_spec("gpytorch"):
        print('SVDKL is left out: it needs GPyTorch, from pip install ".[gp]".')
    shape = (50 if options.quick else N_POINTS, *task.test.X.shape[1:])
    trials = [(seed, make_bases(task, options, seed)) for seed in range(options.trials)]
    jobs = [(seed, *item) for seed, bases in trials for item in bases.items()]
    results = Results()
    for seed, name, base in tqdm(jobs, unit="model", leave=False):
        noise = np.random.default_rng(seed).random(shape, dtype=np.float32)
        for link in (SAMPLED, PROBIT):
            scales = {column: scale for column, (its, scale) in COLUMNS.items() if its is link}
            for row, model in with_rgpr(name, base.set_params(**link), task):
                for column, scale in scales.items():
                    results.add(
                        row, {column: 100 * mean_confidence(model.predict_proba(scale * noise))}
                    )
    show(
        "Mean confidence in percent, on uniform noise times α; lower is better",
        ["Method", *COLUMNS],
        ([row, *(results.cell(row, key, error=True) for key in COLUMNS)] for row in results.rows),
    )
    votes = np.random.default_rng(0).multinomial(10, [1 / task.n_classes] * task.n_classes, 100_000)
    print(
        f"\nUniform is {100 / task.n_classes:.1f}. Ten samples, each sure of a random class, "
        f"give {10 * votes.max(axis=1).mean():.1f}."
    )


if __name__ == "__main__":
    main()
