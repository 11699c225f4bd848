"""ICLA against three last-layer curvatures (the ICLA supplement's Tables 1 to 3), and class
separability under the Fisher penalty and SAM.

The comparison is made on a LeNet, and on a net with batch norm and global pooling.

    python examples/papers/icla.py --cache lenets

The paper's tables are for CIFAR and ImageNet, so its figures are not printed.
"""

import time
from functools import partial
from typing import Any

import numpy as np
import torch
from experiment import Results, show
from images import Task, add_outliers, image_parser, make_net, pooled_net, prepare
from measures import CALIBRATION, calibration, detection
from sklearn.frozen import FrozenEstimator
from tqdm import tqdm

from sklaplace import ICLAClassifier, LaplaceClassifier, MAPClassifier
from sklaplace.diagnostics import curvature_spectrum, mean_class_cosine_similarity
from sklaplace.nets import SAM, FisherPenalty

_LLLA = partial(
    LaplaceClassifier, subset_of_weights="last_layer", prior_precision="marglik", link="probit"
)
METHODS = {
    "MAP": MAPClassifier,
    "LLLA (GGN)": partial(_LLLA, hessian_structure="diag"),
    "LLLA (EF)": partial(_LLLA, hessian_structure="diag", curvature="ef"),
    "LLLA (K-FAC)": partial(_LLLA, hessian_structure="kron"),
    "ICLA": partial(ICLAClassifier, prior_precision="marglik"),
    "ICLA (identity)": partial(
        ICLAClassifier, prior_precision="marglik", tuning_curvature="identity"
    ),
}
PRIOR_PRECISIONS = (0.01, 1, 3, 5, 7, 100)


def make_nets(task: Task, options: Any) -> dict[str, Any]:
    sam = {"optimizer": SAM, "optimizer__base": torch.optim.Adam, "optimizer__adaptive": True}
    return {
        "LeNet": make_net(task, options),
        "LeNet, Fisher penalty": make_net(task, options, FisherPenalty()),
        "LeNet, SAM": make_net(task, options, **sam),
        "Pooled net": make_net(task, options, module=pooled_net),
    }


def auroc(model: Any, task: Task) -> dict[str, float]:
    inliers = model.score_samples(task.test.X)
    scores = {name: model.score_samples(X) for name, X in task.outliers.items()}
    return {name: detection(inliers, outliers)["AUROC"] for name, outliers in scores.items()}


def compare(frozen: Any, task: Task, options: Any, methods: Results, priors: Results) -> None:
    """Record each method's cost, calibration and detection, and ICLA's at each λ."""
    # Processor time is deaf to other programs, but also to a GPU.
    clock = time.process_time if options.device == "cpu" else time.perf_counter
    batch, n_batches = (
        np.resize(task.test.X, (64, *task.test.X.shape[1:])),
        5 if options.quick else 100,
    )
    for name, kind in METHODS.items():
        start = clock()
        model = kind(frozen, memory=None).fit(*task.train)
        figures = {"fit": clock() - start} | calibration(model, task.test) | auroc(model, task)
        start = clock()
        for _ in range(n_batches):
            model.predict_proba(batch)
        figures["predict"] = (clock() - start) * 1000 / n_batches
        if hasattr(model, "prior_precision_"):
            figures["λ"] = model.prior_precision_
        methods.add(name, figures)
    for prior in PRIOR_PRECISIONS:
        model = ICLAClassifier(frozen, prior_precision=prior, tuning_curvature="identity")
        priors.add(f"{prior:g}", auroc(model.fit(*task.train), task))


def separability(plain: Any, task: Task) -> dict[str, float]:
    """Return how the net separates the classes, its Fisher matrix, and each method's mean AUROC."""
    spectrum = curvature_spectrum(plain, *task.train, hessian_structure="kron")
    figures = {
        "accuracy": 100 * plain.score(*task.test),
        "MCCS": mean_class_cosine_similarity(plain, *task.test),
        "Fisher trace": spectrum.sum() / len(task.train.y),
        "top ten's share": spectrum[:10].sum() / spectrum.sum(),
    }
    for name in list(METHODS)[:-1]:
        model = METHODS[name](FrozenEstimator(plain.net_)).fit(*task.train)
        figures[name] = np.mean(list(auroc(model, task).values()))
    return figures


def feature_norms(plain: Any, task: Task) -> dict[str, float]:
    """Return each set's mean feature norm over the test images'. ICLA doubts the larger ones."""
    features, device = plain.net_.module_[:-1].eval(), plain.net_.device

    @torch.no_grad()
    def mean_norm(X: np.ndarray) -> float:
        batches = torch.as_tensor(X).split(256)
        return (
            torch.cat([features(batch.to(device)).norm(dim=1) for batch in batches]).mean().item()
        )

    usual = mean_norm(task.test.X)
    return {name: mean_norm(X) / usual for name, X in task.outliers.items()}


def table(title: str, first: str, results: Results, columns: dict[str, str], error: bool) -> None:
    cell = partial(results.cell, error=error)
    rows = ([row, *(cell(row, *column) for column in columns.items())] for row in results.rows)
    show(title, [first, *columns], rows)


def main(arguments: list[str] | None = None) -> None:
    parser = image_parser(__doc__)
    add_outliers(parser)
    options, task = prepare(parser, arguments)
    nets, trainings, norms = make_nets(task, options), Results(), Results()
    compared = {name: (Results(), Results()) for name in ("LeNet", "Pooled net")}
    jobs = [(seed, name) for seed in range(options.trials) for name in nets]
    for seed, name in tqdm(jobs, unit="network", leave=False):
        plain = MAPClassifier(nets[name], random_state=seed, memory=options.cache).fit(*task.train)
        if name in compared:
            compare(FrozenEstimator(plain.net_), task, options, *compared[name])
        trainings.add(name, separability(plain, task))
        norms.add(name, feature_norms(plain, task))

    outliers = dict.fromkeys(task.outliers, ".1f")
    for name, (methods, priors) in compared.items():
        cost = "seconds to fit over the trained net, and to predict 1,000 batches of 64 (Table 1)"
        table(f"{name}: {cost}", "Method", methods, {"fit": ".3f", "predict": ".2f"}, False)
        columns = {"λ": ".1f", **outliers}
        table(f"{name}: AUROC, with λ from the evidence", "Method", methods, columns, True)
        table(f"{name}: ICLA's AUROC at each λ (Table 2)", "λ", priors, outliers, True)
        table(f"{name}: calibration (Table 3)", "Method", methods, CALIBRATION, False)
    title = "The outliers' feature norm, over the test images'"
    table(title, "Training", norms, dict.fromkeys(task.outliers, ".2f"), True)
    shape = {"accuracy": ".1f", "MCCS": ".3f", "Fisher trace": ".1f", "top ten's share": ".2f"}
    table("Separability, and the last layer's curvature", "Training", trainings, shape, True)
    scores = dict.fromkeys(list(METHODS)[:-1], ".1f")
    table("Mean AUROC over the sets of outliers", "Training", trainings, scores, True)


if __name__ == "__main__":
    main()
