"""What the image experiments share: their options, the images, and the networks."""

import argparse
import os
import sys
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from experiment import make_parser, positive
from sklearn.model_selection import train_test_split
from skorch import NeuralNetClassifier
from skorch.callbacks import LRScheduler
from torch import nn

TRIALS, EPOCHS = 3, 10
QUICK_EPOCHS, QUICK_IMAGES = 3, 300
#: The most images of one set that are tested or tuned on.
MOST_IMAGES = 2000


class Images(NamedTuple):
    """Images of shape (n, channels, height, width) from 0 to 1, and their labels."""

    X: np.ndarray
    y: Any


class Task(NamedTuple):
    name: str
    train: Images
    val: Images
    test: Images
    outliers: dict[str, np.ndarray]
    shifted: dict[str, Images]
    n_classes: int


def image_parser(description: str | None) -> argparse.ArgumentParser:
    parser = make_parser(description, TRIALS)
    parser.add_argument(
        "--images",
        type=Path,
        metavar="NPZ",
        help="your own arrays X and y; default: images/mnist.npz under SKLAPLACE_DATA",
    )
    parser.add_argument("--epochs", type=positive, help=f"default: {EPOCHS}")
    parser.add_argument("--device", type=_device, default="cpu", help="such as cuda or cuda:1")
    parser.set_defaults(outliers=[], shifted=[])
    return parser


def add_outliers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--outliers", type=Path, nargs="+", metavar="NPZ", default=[], help="each with an array X"
    )


def _device(name: str) -> str:
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise argparse.ArgumentTypeError(f"PyTorch cannot use {name!r} here: {reason}") from None
    return name


def prepare(parser: argparse.ArgumentParser, arguments: list[str] | None) -> tuple[Any, Task]:
    """Return the options and the images, or exit with the reason."""
    options = parser.parse_args(arguments)
    options.trials = options.trials or (1 if options.quick else TRIALS)
    options.epochs = options.epochs or (QUICK_EPOCHS if options.quick else EPOCHS)
    try:
        task = _load(options)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    print(
        f"{task.name}: {len(task.train.y):,} images train, {len(task.val.y):,} tune and "
        f"{len(task.test.y):,} test; {options.epochs} epochs, {options.trials} trial(s)."
    )
    return options, task


def _load(options: argparse.Namespace) -> Task:
    folder = Path(os.environ.get("SKLAPLACE_DATA", "."), "images")
    path = options.images or folder / "mnist.npz"
    if not options.images and not path.exists():
        raise ValueError(
            f"There is no {path}. Set SKLAPLACE_DATA to a folder that holds images/mnist.npz, or "
            "pass --images with a file from numpy.savez(file, X=images, y=labels)."
        )
    X, y = read(path, QUICK_IMAGES if options.quick else None, labelled=True)
    classes, counts = np.unique(y, return_counts=True)
    if len(classes) < 2 or counts.min() < 5:
        raise ValueError(
            f"{path}: it takes two classes or more, of five images each, but of the {len(y)} in "
            f"use, {counts.min()} have the label {classes[counts.argmin()]}."
        )
    if min(X.shape[2:]) < 4:
        raise ValueError(f"{path}: images of {X.shape[2:]} are too small to pool twice.")
    size = max(len(classes), min(len(y) // 5, MOST_IMAGES))
    split = partial(train_test_split, test_size=size, random_state=0)
    X, X_test, y, y_test = split(X, y, stratify=y)
    X, X_val, y, y_val = split(X, y, stratify=y)

    outlier_files = {str(file): file for file in options.outliers}
    shifted = {str(file): read(file, size, X.shape[1:], labelled=True) for file in options.shifted}
    if not options.images:
        others = {"notMNIST": folder / "notmnist.npz", "Fashion": folder / "fashion900.npz"}
        outlier_files = outlier_files or {k: file for k, file in others.items() if file.exists()}
        if not shifted and (folder / "usps.npz").exists():
            # Its digits fill the frame, whereas MNIST's are 20 pixels in a frame of 28.
            digits, labels = read(folder / "usps.npz", size, (1, 20, 20), labelled=True)
            shifted["USPS"] = Images(np.pad(digits, [(0, 0), (0, 0), (4, 4), (4, 4)]), labels)
    for name, images in shifted.items():
        if unknown := set(images.y.tolist()) - set(classes.tolist()):
            raise ValueError(f"{name} has labels that {path} lacks: {sorted(unknown)[:10]}.")
    outliers = {name: read(file, size, X.shape[1:]).X for name, file in outlier_files.items()}
    outliers["uniform noise"] = np.random.default_rng(0).random(X_test.shape, dtype=np.float32)
    parts = Images(X, y), Images(X_val, y_val), Images(X_test, y_test)
    name = str(options.images or "MNIST")
    return Task(name, *parts, outliers, shifted, len(classes))


def read(path: Path, most: int | None, shape: Any = None, *, labelled: bool = False) -> Images:
    """Read at most ``most`` images, drawn at random, and bring them to ``shape``."""
    wanted = ["X", "y"] if labelled else ["X"]
    if path.is_file() and not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is no .npz file. Make one by numpy.savez(file, X=..., y=...).")
    with np.load(path) as arrays:
        if not set(wanted) <= set(arrays):
            raise ValueError(f"{path} must hold arrays named {wanted}; it has {list(arrays)}.")
        X, y = arrays["X"], arrays["y"].squeeze() if labelled else None
    if X.ndim == 3:
        X = X[:, None]
    elif X.ndim == 4 and X.shape[3] <= 4 < X.shape[1]:
        X = np.moveaxis(X, 3, 1)
    if X.ndim != 4 or not X.size:
        raise ValueError(
            f"{path}: X has shape {X.shape}. It must be (n, height, width), or have its channels "
            "second or last. Reshape flattened images."
        )
    if y is not None and y.shape != (len(X),):
        raise ValueError(f"{path}: y must have one label for each of {len(X)} images: {y.shape}.")
    low, high = X.min(), X.max()
    if not (low >= 0 and (high <= 1 or (X.dtype.kind in "iu" and high <= 255))):
        raise ValueError(
            f"{path}: the pixels run from {low} to {high}. They must be integers from 0 to 255, "
            "or floats from 0 to 1, since the noise is made in that range."
        )
    chosen = np.random.default_rng(0).permutation(len(X))[:most]
    X = np.ascontiguousarray(X[chosen], dtype=np.float32) / (255 if high > 1 else 1)
    return Images(X if shape is None else conform(X, shape), None if y is None else y[chosen])


def conform(X: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize the images, by way of grey if they have another number of channels."""
    if X.shape[1] != shape[0]:
        X = X.mean(axis=1, keepdims=True).repeat(shape[0], axis=1)
    resized = nn.functional.interpolate(torch.tensor(X), shape[1:], mode="bilinear", antialias=True)
    return resized.clamp(0, 1).numpy()


def lenet(shape: tuple[int, ...], n_classes: int | None) -> nn.Module:
    """Return two convolutions and a hidden layer of 120; without classes, the features alone."""
    padding = 0 if min(shape[1:]) >= 24 else 2
    height, width = (size // 4 - (0 if padding else 3) for size in shape[1:])
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 6, 5, padding=padding), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5, padding=padding), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * height * width, 120), nn.ReLU()),
        *([nn.Linear(120, n_classes)] if n_classes else []),
    )


def pooled_net(shape: tuple[int, ...], n_classes: int) -> nn.Module:
    """Return three convolutions with batch norm, and global pooling, as a ResNet has."""

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *(*block(shape[0], 16), nn.MaxPool2d(2), *block(16, 32), nn.MaxPool2d(2), *block(32, 64)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, n_classes)),
    )


def make_net(
    task: Task,
    options: Any,
    *penalties: Any,
    module: Any = lenet,
    head: bool = True,
    **settings: Any,
) -> NeuralNetClassifier:
    """Return a net, untrained, with the RGPR paper's recipe in fewer epochs."""
    milestones = [max(1, round(share * options.epochs)) for share in (0.5, 0.75, 0.9)]
    schedule = [] if options.quick else [LRScheduler("MultiStepLR", milestones=milestones)]
    return NeuralNetClassifier(
        partial(module, task.train.X.shape[1:], task.n_classes if head else None),
        criterion=nn.CrossEntropyLoss,
        optimizer__weight_decay=5e-4,
        lr=3e-3 if options.quick else 1e-3,
        batch_size=32,
        max_epochs=options.epochs,
        iterator_train__shuffle=True,
        train_split=None,
        callbacks=[*penalties, *schedule],
        device=options.device,
        verbose=0,
        **{"optimizer": torch.optim.Adam, **settings},
    )


def fit(model: Any, task: Task) -> Any:
    """Fit on the training images, and tune on the validation images."""
    return model.fit(*task.train, X_val=task.val.X, y_val=task.val.y)
