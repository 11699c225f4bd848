"""The models that the outlier experiment compares."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.feature_selection import VarianceThreshold
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetRegressor
from torch import nn

from sklaplace._methods.gp.svgp import SVGPRegressor
from sklaplace._methods.laplace.estimators import LaplaceRegressor
from sklaplace._methods.rgpr.estimators import RGPRRegressor
from sklaplace._methods.rgpr.kernel import spline_variance
from sklaplace._methods.swag.estimators import SWAGRegressor
from sklaplace.datasets import far_away
from sklaplace.experiments._dataset import Dataset
from sklaplace.metrics import interval_coverage
from sklaplace.nets import TabularNetRegressor
from sklaplace.preprocessing import TabularEncoder

#: The paper's four bases, each of which is run with and without RGPR, and ``RGPRRegressor()``.
BASES, DEFAULT = ("LLL", "KFL", "SWAG", "SVGP"), "default"
METHODS = (*BASES, DEFAULT)
KERNEL_VARIANCE = 0.001
N_FAR, SCALE = 1000, 2000
COVERAGE = 0.9


@dataclass(frozen=True)
class Settings:
    """The arguments of ``regression_outliers`` that shape a fit."""

    methods: Sequence[str]
    standardize_target: bool
    quick: bool
    memory: Any


@dataclass(frozen=True)
class Fitted:
    """A model, and what stands between it and a raw table.

    Attributes
    ----------
    encoder
        Turns raw rows into the model's inputs, unless the model takes them as they are.
    offset, scale
        A target is ``offset + scale * prediction``.
    far
        The model's inputs for the far-away points, if there are any.
    """

    name: str
    model: Any
    encoder: Any
    offset: float
    scale: float
    far: Any

    def inputs(self, X: Any) -> Any:
        """Return raw rows as the model takes them."""
        return X if self.encoder is None else self.encoder.transform(X)

    def error_bars(self, inputs: Any) -> np.ndarray:
        """Return the epistemic standard deviations, without the noise, in the target's units."""
        return np.asarray(self.scale * np.sqrt(self.model.predict_uncertainty(inputs).epistemic))

    def errors(self, inputs: Any, y: np.ndarray) -> dict[str, float]:
        """Return the root mean squared error, and the share of targets that intervals cover."""
        mean = self.offset + self.scale * self.model.predict(inputs)
        intervals = self.offset + self.scale * self.model.predict_interval(inputs, COVERAGE)
        return {
            "rmse": np.sqrt(np.mean((mean - y) ** 2)),
            "coverage": interval_coverage(y, intervals),
        }


def fit_models(data: Dataset, train: np.ndarray, settings: Settings, seed: int) -> Iterator[Fitted]:
    """Fit the chosen methods on some rows."""
    X, y = data.X.iloc[train], data.y[train]
    if bases := [name for name in settings.methods if name in BASES]:
        # As in the paper, the inputs are standardised and no long tail is compressed.
        encoder = TabularEncoder(
            parse_text=True, calendar=True, target_encoding=True, read_as=data.read_as
        )
        encoder = make_pipeline(encoder, VarianceThreshold(), StandardScaler())
        encoder.set_output(transform="default")
        inputs, targets = encoder.fit_transform(X, y), (y - y.mean()) / y.std()
        far = SCALE * np.random.default_rng(seed).standard_normal((N_FAR, inputs.shape[1]))
        variance = KERNEL_VARIANCE / (1.0 if settings.standardize_target else y.var())
        for name in bases:
            base = _base(name, inputs.shape, settings, seed).fit(inputs, targets)
            rgpr = RGPRRegressor(FrozenEstimator(base), kernel_variance=variance)
            for row, model in {name: base, f"{name}-RGPR": rgpr.fit(inputs, targets)}.items():
                yield Fitted(row, model, encoder, y.mean(), y.std(), far)
    if DEFAULT in settings.methods:
        net = TabularNetRegressor(encoder=TabularEncoder(read_as=data.read_as))
        model = RGPRRegressor(net, random_state=seed, memory=settings.memory).fit(X, y)
        points = {"scale": SCALE, "n_samples": N_FAR, "random_state": seed}
        rows = far_away(X, columns=data.graded, **points) if data.graded else None
        yield Fitted(DEFAULT, model, None, 0.0, 1.0, rows)


def input_kernel_error_bar(far: np.ndarray) -> float:
    """Return the mean error bar that RGPR's kernel on standardised inputs gives by itself."""
    return float((KERNEL_VARIANCE * spline_variance(torch.from_numpy(far))).sqrt().mean())


def one_hidden_layer(n_inputs: int) -> nn.Module:
    """Return the paper's network."""
    return nn.Sequential(nn.Linear(n_inputs, 50), nn.ReLU(), nn.Linear(50, 1))


def _base(name: str, shape: tuple[int, ...], settings: Settings, seed: int) -> Any:
    shared: dict[str, Any] = {"noise": "constant", "distribution": "normal"}
    shared |= {"random_state": seed, "memory": settings.memory}
    quick = settings.quick
    if name == "SVGP":
        return SVGPRegressor(n_inducing=50, max_iter=30 if quick else 300, device="cpu", **shared)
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
    if name == "SWAG":
        return SWAGRegressor(net, steps_per_iterate=5 if quick else 20, **shared)
    if name == "KFL":
        return LaplaceRegressor(net, subset_of_weights="all", hessian_structure="kron", **shared)
    return LaplaceRegressor(net, subset_of_weights="last_layer", **shared)
