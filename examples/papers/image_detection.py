"""Outlier detection, calibration and data shift with a LeNet (the RGPR paper's Tables 3 to 10).

python examples/papers/image_detection.py --cache lenets
python examples/papers/image_detection.py --images cifar10.npz --outliers svhn.npz --device cuda
"""

import importlib.util
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import published
from experiment import Results, show
from images import Images, Task, add_outliers, conform, fit, image_parser, make_net, prepare
from measures import CALIBRATION, calibration, detection
from scipy.ndimage import rotate
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.frozen import FrozenEstimator
from tqdm import tqdm

import sklaplace
from sklaplace.datasets import smoothed_noise
from sklaplace.nets import ACET, OutlierExposure

METHODS = [
    *("MAP", "Temperature", "Ensemble", "GP-DSCS"),
    *("LLL", "LLL-RGPR-LL", "LLL-RGPR-OOD", "LLL-RGPR-photos", "KFL", "SWAG", "SVDKL", "ICLA"),
    *("DUQ", "OE", "ACET", "Mahalanobis", "NECO", "Detector"),
]
NEEDS = {"SVDKL": "gpytorch", "LLL-RGPR-photos": "PIL", "OE": "PIL"}
ANGLES, DEVIATIONS = (15, 30, 60, 90), (0.2, 0.4, 0.8)
MOST_SHIFTED = 1000


def photos(X: np.ndarray) -> np.ndarray:
    """Return patches of scikit-learn's two photographs, as many as ``X`` has, and of its shape."""
    cut = partial(extract_patches_2d, patch_size=(64, 64), random_state=0)
    count = min(len(X), 2000) // 2
    patches = np.concatenate([cut(one, max_patches=count) for one in load_sample_images().images])
    return conform(np.moveaxis(patches, 3, 1).astype(np.float32) / 255, X.shape[1:])


def make_methods(task: Task, options: Any, seed: int) -> dict[str, Callable[[], Any]]:
    """Return what fits each method. Those that can share a trained LeNet do, through the cache."""
    shared, quick = {"random_state": seed, "memory": options.cache}, options.quick
    lenet = partial(make_net, task, options)
    noise = partial(smoothed_noise, n_samples=len(task.val.y))

    def method(kind: Any, net: Any = None, **settings: Any) -> Callable[[], Any]:
        return lambda: fit(kind(lenet() if net is None else net, **shared, **settings), task)

    plain = cache(method(sklaplace.MAPClassifier))
    laplace = partial(method, sklaplace.LaplaceClassifier, hessian_structure="kron")
    last_layer = cache(laplace(subset_of_weights="last_layer"))

    def temperature() -> Any:
        rows = np.arange(len(task.val.y))  # One fold, since a rare class may not fill five.
        frozen, folds = FrozenEstimator(plain()), [(rows, rows)]
        return CalibratedClassifierCV(frozen, method="temperature", cv=folds).fit(*task.val)

    def rgpr(**settings: Any) -> Any:
        return fit(sklaplace.RGPRClassifier(FrozenEstimator(last_layer()), **settings), task)

    def detector(kind: str) -> Any:
        return fit(sklaplace.NoveltyDetector(FrozenEstimator(plain()), method=kind), task)

    steps = {"max_iter": 10} if quick else {}
    return {
        "MAP": plain,
        "Temperature": temperature,
        "Ensemble": method(sklaplace.DeepEnsembleClassifier, n_estimators=2 if quick else 5),
        "GP-DSCS": method(sklaplace.ResidualGPClassifier, kernel="dscs", **steps),
        "LLL": last_layer,
        "LLL-RGPR-LL": partial(rgpr, kernel_variance="nll"),
        "LLL-RGPR-OOD": partial(rgpr, kernel_variance="ood", outliers=noise),
        "LLL-RGPR-photos": partial(rgpr, kernel_variance="ood", outliers=photos),
        "KFL": laplace(subset_of_weights="all"),
        "SWAG": method(sklaplace.SWAGClassifier, **({"steps_per_iterate": 1} if quick else {})),
        "SVDKL": method(sklaplace.DeepKernelClassifier, **steps),
        "ICLA": method(sklaplace.ICLAClassifier, prior_precision="marglik"),
        "DUQ": method(sklaplace.DUQClassifier, lenet(head=False)),
        "OE": method(sklaplace.MAPClassifier, lenet(OutlierExposure(photos))),
        "ACET": method(sklaplace.MAPClassifier, lenet(ACET(noise, n_steps=1 if quick else 5))),
        "Mahalanobis": partial(detector, "mahalanobis"),
        "NECO": partial(detector, "neco"),
        "Detector": partial(detector, "auto"),
    }


def shifts(task: Task, quick: bool) -> Iterator[tuple[str, Images]]:
    """Yield test images turned ever further, then ever noisier, then those from other sources."""
    X, y = (array[:MOST_SHIFTED] for array in task.test)
    for angle in ANGLES[1:2] if quick else ANGLES:
        yield f"{angle}°", Images(rotate(X, angle, axes=(2, 3), reshape=False, order=1), y)
    noise = np.random.default_rng(1).standard_normal(X.shape, dtype=np.float32)
    for deviation in DEVIATIONS[1:2] if quick else DEVIATIONS:
        yield f"noise {deviation}", Images(np.clip(X + deviation * noise, 0, 1), y)
    yield from task.shifted.items()


def measure(model: Any, task: Task, shifted: dict[str, Images]) -> dict[tuple[str, str], float]:
    """Return the figures by set and measure."""
    classifier = hasattr(model, "predict_proba")

    def read(X: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
        """Return the scores, which are the top probabilities unless the method has its own."""
        if not classifier:
            return model.score_samples(X), {}
        top = model.predict_proba(X).max(axis=1)
        own = isinstance(model, sklaplace.DUQClassifier)
        return model.score_samples(X) if own else top, {"MMC": 100 * top.mean()}

    sets, inliers = {}, read(task.test.X)[0]
    for name, X in task.outliers.items():
        scores, confidence = read(X)
        sets[name] = detection(inliers, scores) | confidence
    if classifier:
        sets |= {name: calibration(model, images) for name, images in shifted.items()}
        sets["all shifts"] = {k: np.mean([sets[s][k] for s in shifted]) for k in CALIBRATION}
        sets["test"] = calibration(model, task.test)
    return {(name, key): value for name, figures in sets.items() for key, value in figures.items()}


def report(results: Results, task: Task, shifted: list[str], paper: dict) -> None:
    def table(title: str, columns: dict[str, tuple[str, str]]) -> None:
        def cell(row: str, column: tuple[str, str]) -> str:
            text = results.cell(
                row, column, CALIBRATION.get(column[1], ".1f"), error=column[1] == "AUROC"
            )
            theirs = paper.get(column, {}).get(row)
            return text if theirs is None else f"{text} ({theirs})"

        rows = ([row, *(cell(row, column) for column in columns.values())] for row in results.rows)
        show(title, ["Method", *columns], rows)

    if paper:
        print("In brackets, the paper's figures, for 100 epochs on all of MNIST.")
    table("Test images (Tables 5 and 6)", {key: ("test", key) for key in CALIBRATION})
    for name in task.outliers:
        columns = {key: (name, key) for key in ("MMC", "FPR@95", "AUROC", "AUPRC")}
        table(f"Outliers: {name} (Tables 4, 7 and 8)", columns)
    table("Mean over the shifts (Table 3)", {key: ("all shifts", key) for key in CALIBRATION})
    for key in ("accuracy", "ECE"):
        table(f"Each shift: {key}", {name: (name, key) for name in shifted})


def report_variances(variances: Results, n_layers: int, paper: dict) -> None:
    def rows() -> Iterator[list[str]]:
        for row in variances.rows:
            yield [
                row,
                *(f"{np.median(variances.values(row, j)):.1e}" for j in range(n_layers + 1)),
            ]
            if row in paper:
                yield [f"{row}, paper", *(f"{value:.1e}" for value in paper[row])]

    layers = [f"Layer {j + 1}" for j in range(n_layers)]
    show("Tuned kernel variances, as medians (Table 9)", ["Method", "Input", *layers], rows())


def main(arguments: list[str] | None = None) -> None:
    parser = image_parser(__doc__)
    add_outliers(parser)
    parser.add_argument(
        "--shifted", type=Path, nargs="+", default=[], metavar="NPZ", help="X and y, same classes"
    )
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=METHODS,
        default=METHODS,
        metavar="M",
        help=" ".join(METHODS),
    )
    options, task = prepare(parser, arguments)
    names = list(dict.fromkeys(options.methods))
    for name, package in NEEDS.items():
        if name in names and not importlib.util.find_spec(package):
            print(f'{name} is left out: it needs {package}, from pip install ".[gp,plot]".')
            names.remove(name)

    shifted, results, variances = dict(shifts(task, options.quick)), Results(), Results()
    n_layers = 0
    with tqdm(total=options.trials * len(names), unit="model", leave=False) as bar:
        for seed in range(options.trials):
            methods = make_methods(task, options, seed)
            for name in names:
                bar.set_description(name)
                model = methods[name]()
                results.add(name, measure(model, task, shifted))
                if isinstance(model, sklaplace.RGPRClassifier):
                    variances.add(name, dict(enumerate(model.kernel_variance_)))
                    n_layers = len(model.layers_)
                bar.update()
    report(results, task, list(shifted), {} if options.images else published.MNIST)
    if variances.rows:
        report_variances(variances, n_layers, {} if options.images else published.KERNEL_VARIANCES)


if __name__ == "__main__":
    main()
