"""Sparse variational Gaussian processes on the columns of a table."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sklaplace._base.classifier import GaussianClassifier
from sklaplace._base.regressor import GaussianRegressor
from sklaplace._data.fit_data import FitData
from sklaplace._methods.gp.estimator import FittedGP
from sklaplace._methods.gp.fitting import ProcessData
from sklaplace._methods.gp.inference.points import InputPoints, locate
from sklaplace._methods.gp.inference.processes import Processes
from sklaplace._methods.gp.posterior import Sample
from sklaplace._methods.gp.tabular import fit_encoding, prior_mean_network
from sklaplace._methods.gp.variational import VariationalEstimator, condition_on_all_rows
from sklaplace._network.device import resolve_device
from sklaplace._training.cache import Memo
from sklaplace._training.context import FitContext
from sklaplace._training.fitting import Request
from sklaplace._training.trained import TrainedNetwork


class _SVGP(VariationalEstimator):
    # Not a parameter. It gives the tags of a built-in net, which takes raw tables.
    estimator = None

    def _check_parameters(self) -> None:
        super()._check_parameters()
        resolve_device(self.device)

    def _train(self, data: FitData, request: Request) -> FitContext:
        encoding, targets = fit_encoding(data), data.targets()
        targets.require_trainable()
        if data.classifier:
            n_outputs = 1 if len(targets.classes) == 2 else len(targets.classes)
        else:
            targets, n_outputs = targets.standardized(), data.y.shape[1]
        device = resolve_device(self.device, data.X)
        data = data.with_rows(encoding.of_training(data.X))
        network = prior_mean_network(data.X.shape[1], n_outputs, device, given=False)
        context = FitContext.of(TrainedNetwork(encoding, network, targets), data)
        self._inspect(context)
        memo = Memo(request.training_cache, [context.training, context.validation])
        return replace(context, memo=memo, seed=request.seed)

    def _learn(self, context: FitContext, noise: Tensor | None) -> tuple[FittedGP, Sample]:
        sample, seed = Sample.of(context.training, None), context.seed
        points = InputPoints(torch.ones_like(context.sample[0], dtype=torch.bool))
        means, z = locate(points, context.network, sample.examples.rows)
        data = ProcessData.of(context, sample, means, z)

        def fit(some: ProcessData) -> tuple[Processes, Tensor | None]:
            return condition_on_all_rows(some, self._train_processes(some, noise, seed), seed)

        posterior, level = fit(data)
        if context.validation is None and data.splits():
            left_out, sample = data.out_of_fold(lambda some: fit(some)[0])
        else:
            left_out, sample = data.left_out(posterior, level, seed)
        return FittedGP(points, posterior, left_out), sample


class SVGPClassifier(_SVGP, GaussianClassifier):
    """A sparse variational Gaussian process classifier for raw tables.

    Each logit is a Gaussian process on the columns of :class:`TabularEncoder`. They share a kernel
    and inducing points, and two classes have one logit. Fitting needs GPyTorch, but predicting
    does not.

    Parameters
    ----------
    kernel : {"matern", "rbf"}, default="matern"
        Matérn 5/2 or the squared exponential, with a length scale for each encoded column.
    n_inducing : int, default=128
        The number of inducing points. They start at training rows, and are fitted. With no more
        rows than this, the rows are the points.
    max_iter : int, default=300
        The number of training steps.
    batch_size : int, default=256
        The rows in each step.
    learning_rate : float, default=0.1
        Adam's, for the logarithms of the kernel's parameters and of the noise.
    link, n_mc_samples, ood_score, class_weight, cv, random_state, verbose
        As for :class:`LaplaceClassifier`. Only RGPR on top tunes on what ``cv`` holds out.
    device : str or torch.device, default="auto"
        ``"cpu"`` or a CUDA device. ``"auto"`` takes CUDA, if there is one, for a table of at
        least 10,000 rows or a million cells.
    memory : "auto", path, joblib.Memory or None, default="auto"
        Where fitted processes are cached: in this process, on disk, or nowhere.

    Attributes
    ----------
    classes_, link_
        As for :class:`LaplaceClassifier`.
    n_inducing_, n_iter_ : int
        The inducing points in use, and the steps taken.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace import SVGPClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = SVGPClassifier(n_inducing=20, max_iter=30).fit(X, y)
    >>> model.predict(X[[0, 60, 120]])
    array([0, 1, 2])
    >>> model.predict_proba(100 * X[:1]).round(2)
    array([[0.33, 0.33, 0.33]])
    """

    def __init__(
        self,
        *,
        kernel: str = "matern",
        n_inducing: int = 128,
        max_iter: int = 300,
        batch_size: int = 256,
        learning_rate: float = 0.1,
        link: str = "auto",
        n_mc_samples: int = 512,
        ood_score: str = "confidence",
        device: Any = "auto",
        class_weight: Any = None,
        cv: Any = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.kernel = kernel
        self.n_inducing = n_inducing
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.link = link
        self.n_mc_samples = n_mc_samples
        self.ood_score = ood_score
        self.device = device
        self.class_weight = class_weight
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose


class SVGPRegressor(_SVGP, GaussianRegressor):
    """A sparse variational Gaussian process regressor for raw tables.

    Each standardised target is a Gaussian process of its own on the columns of
    :class:`TabularEncoder`. Fitting needs GPyTorch; predicting does not.

    Parameters
    ----------
    kernel, n_inducing, max_iter, batch_size, learning_rate, device, cv, random_state, memory
        As for :class:`SVGPClassifier`.
    verbose
        As for :class:`SVGPClassifier`.
    noise : float, array of shape (n_targets,) or str, default="auto"
        The noise's standard deviation, in the target's units; or how to estimate it from the
        errors on ``X_val``, or else on rows left out in turn: ``"constant"``,
        ``"heteroscedastic"``, or ``"auto"``, which lets it vary if that is clearly better.
    distribution, target_bounds, drop_wild_targets
        As for :class:`LaplaceRegressor`.

    Attributes
    ----------
    noise_, noise_model_
        As for :class:`LaplaceRegressor`.
    n_inducing_, n_iter_ : int
        The inducing points of each target, and the steps taken.
    distribution_, target_bounds_
        As for :class:`LaplaceRegressor`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklaplace import SVGPRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = SVGPRegressor(n_inducing=50, max_iter=30).fit(X[:300], y[:300])
    >>> low, high = model.predict_interval(X[300:], coverage=0.9).T
    >>> bool(((low <= y[300:]) & (y[300:] <= high)).mean() > 0.85)
    True
    """

    def __init__(
        self,
        *,
        kernel: str = "matern",
        n_inducing: int = 128,
        max_iter: int = 300,
        batch_size: int = 256,
        learning_rate: float = 0.1,
        noise: Any = "auto",
        device: Any = "auto",
        distribution: str = "auto",
        target_bounds: Any = "auto",
        drop_wild_targets: bool = True,
        cv: Any = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.kernel = kernel
        self.n_inducing = n_inducing
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.noise = noise
        self.device = device
        self.distribution = distribution
        self.target_bounds = target_bounds
        self.drop_wild_targets = drop_wild_targets
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose
