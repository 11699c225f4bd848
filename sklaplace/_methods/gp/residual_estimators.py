"""Gaussian processes that correct a regressor's predictions, or a network's logits."""

import copy
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.base import is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet
from torch import Tensor

from sklaplace._base.classifier import GaussianClassifier
from sklaplace._base.regressor import GaussianRegressor
from sklaplace._checks import check_count, check_count_or, is_integer
from sklaplace._data.cv import N_FOLDS, check_splitter
from sklaplace._data.exposures import has_exposure
from sklaplace._data.fit_data import FitData
from sklaplace._data.holdout import Folds
from sklaplace._data.rows import working_on
from sklaplace._data.splits import group_folds
from sklaplace._methods.gp.fitting import ProcessData, fit_closed_form, fit_softmax, require_batches
from sklaplace._methods.gp.inference.kernels import Kernel
from sklaplace._methods.gp.inference.processes import Processes
from sklaplace._methods.gp.inference.stochastic import Schedule
from sklaplace._methods.gp.residual import ResidualGP
from sklaplace._methods.gp.tabular import RegressorEncoding, fit_encoding, prior_mean_network
from sklaplace._training.arithmetic import steady_arithmetic
from sklaplace._training.cache import Memo
from sklaplace._training.context import FitContext
from sklaplace._training.fitting import Request
from sklaplace._training.regressors import cross_fit
from sklaplace._training.trained import TrainedNetwork
from sklaplace._unwrap import thaw

_MOST_EXACT = 2000
_AUTO_INDUCING = 512
_BATCH_SIZE = 256
_LEARNING_RATE = 0.1


class ResidualGPRegressor(ResidualGP, GaussianRegressor):
    """Any regressor, plus a Gaussian process on its residuals.

    The process corrects the model's predictions, and gives them a variance. It sees the residuals
    of rows that the model did not train on, so the intervals hold even if the model overfits. It is
    fitted in closed form, without GPyTorch.

    Parameters
    ----------
    estimator : regressor, skorch net, FrozenEstimator of either, or None, default=None
        A model to clone and train, a frozen one to use as it is, or ``None`` for
        :class:`~sklaplace.nets.TabularNetRegressor`. A scikit-learn regressor gets ``X`` as it is,
        and the kernel gets it through :class:`TabularEncoder`.
    kernel : {"rio", "rbf", "matern", "dscs"} or scikit-learn kernel, default="rio"
        ``"rio"`` is an RBF kernel on the inputs plus one on the model's outputs. The others read
        the standardised inputs alone, as in Blight and Ott's method. ``"dscs"`` is the double-sided
        cubic spline. A scikit-learn kernel is tuned within its bounds, on residuals of unit size.
    residuals : {"out_of_sample", "training"}, default="out_of_sample"
        Which residuals the process sees. ``"out_of_sample"`` takes those of ``X_val``; or else of
        cross-validation, for a scikit-learn regressor; or else of the rows that a net held out, or
        its leave-one-out estimates. ``"training"`` takes those of ``X`` under the final model.
    cv : int, splitter or list of splits, default=5
        As for :class:`LaplaceClassifier`, but an integer counts only for a scikit-learn regressor.
        Its shuffled folds keep a group, or else the copies of a row, together.
    n_inducing : int or "auto", default="auto"
        How many of the rows serve as inducing points. With no more rows than this, inference is
        exact. ``"auto"`` is exact up to 2,000 rows, and takes 512 points above.
    noise : float, array of shape (n_targets,) or str, default="auto"
        As for :class:`SVGPRegressor`.
    random_state, memory, verbose
        As for :class:`LaplaceClassifier`. They cover the training of any model.
    distribution, target_bounds, drop_wild_targets
        As for :class:`LaplaceRegressor`.

    Attributes
    ----------
    estimator_ : object
        The fitted form of ``estimator``.
    net_ : skorch net
        The net in it, if it is one.
    noise_, noise_model_
        As for :class:`LaplaceRegressor`.
    n_inducing_ : int
        How many rows each target's process keeps.
    distribution_, target_bounds_
        As for :class:`LaplaceRegressor`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> from sklaplace import ResidualGPRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = ResidualGPRegressor(DecisionTreeRegressor()).fit(X[:300], y[:300])
    >>> low, high = model.predict_interval(X[300:], coverage=0.9).T
    >>> bool(((low <= y[300:]) & (y[300:] <= high)).mean() > 0.85)
    True
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        kernel: Any = "rio",
        residuals: str = "out_of_sample",
        cv: Any = 5,
        n_inducing: int | str = "auto",
        noise: Any = "auto",
        distribution: str = "auto",
        target_bounds: Any = "auto",
        drop_wild_targets: bool = True,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.kernel = kernel
        self.residuals = residuals
        self.cv = cv
        self.n_inducing = n_inducing
        self.noise = noise
        self.distribution = distribution
        self.target_bounds = target_bounds
        self.drop_wild_targets = drop_wild_targets
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_count_or("n_inducing", self.n_inducing, "auto")
        check_splitter(self.cv)
        model = thaw(self.estimator)
        if _is_non_net(model) and not _is_regressor(model):
            raise ValueError(
                "estimator must be a scikit-learn regressor, a skorch net, a FrozenEstimator of "
                f"either, or None; got {type(model).__name__}."
            )
        if _is_non_net(model) and has_exposure(model):
            raise ValueError(
                f"The {type(model).__name__} holds a net with an exposure, which the Gaussian "
                "process would take for an ordinary column. Pass the TabularNetRegressor itself "
                "as estimator, and put any preprocessing before this estimator."
            )
        if _is_non_net(model) and get_tags(model).input_tags.pairwise:
            raise ValueError(
                "estimator takes a precomputed kernel or distances, but the Gaussian process "
                "needs the rows themselves. Let the estimator compute them."
            )

    def _split(self, data: FitData, seed: int, cv: Any) -> FitData:
        regressor = _is_non_net(thaw(self.estimator))
        if regressor and isinstance(self.estimator, FrozenEstimator) and data.X_val is None:
            return data  # That has a warning of its own.
        # An integer is for a regressor, whose folds without groups are drawn once X is encoded.
        counts = regressor and data.groups is not None
        return super()._split(data, seed, None if is_integer(cv) and not counts else cv)

    def _train(self, data: FitData, request: Request) -> FitContext:
        if not _is_non_net(thaw(self.estimator)):
            return super()._train(data, request)
        table, targets, k = fit_encoding(data), data.targets().standardized(), data.y.shape[1]
        encoded = table.of_training(data.X)
        model, out_of_fold = self._train_regressor(data, encoded, request)
        encoding = RegressorEncoding(table.encoder, model, targets)
        data = data.with_rows(encoding.with_predictions(data.X, encoded))
        network = prior_mean_network(data.X.shape[1], k, torch.device("cpu"), given=True)
        context = FitContext.of(TrainedNetwork(encoding, network, targets), data)
        if out_of_fold is not None:  # The same rows, as predicted by models that lacked them.
            tested = np.flatnonzero(~np.isnan(out_of_fold[:, 0]))
            examples = context.training.take(tested)
            numbers = examples.rows.array()
            numbers[:, :k] = targets.encode(out_of_fold[tested])
            context = replace(context, validation=replace(examples, rows=network.rows(numbers)))
        memo = Memo(request.training_cache, [context.training, context.validation])
        return replace(context, memo=memo, seed=request.seed)

    def _train_regressor(
        self, data: FitData, encoded: np.ndarray, request: Request
    ) -> tuple[Any, np.ndarray | None]:
        """Return the fitted scikit-learn model, and its out-of-fold predictions if needed."""
        needed = self.residuals == "out_of_sample" and data.X_val is None
        if isinstance(self.estimator, FrozenEstimator):
            check_is_fitted(self.estimator, msg="estimator is frozen but not fitted. Fit it first.")
            if needed:
                warnings.warn(
                    "A frozen model cannot be cross-validated, so the Gaussian process sees its "
                    "residuals on X. If it was trained on X, the intervals will be too narrow: "
                    "pass rows that it has not seen as X_val and y_val. If it was not, set "
                    "residuals='training'.",
                    stacklevel=2,
                )
            self.estimator_ = self.estimator
            # A copy, so that training the original further cannot put the process out of step.
            return copy.deepcopy(thaw(self.estimator)), None
        seed, cache, rows = request.seed, request.training_cache, data.positive()
        folds = self._folds(data, encoded, seed) if needed else []
        with working_on(data.kept):
            self.estimator_, out_of_fold = cross_fit(
                self.estimator, rows.X, rows.y, rows.weights, folds, seed=seed, cache=cache
            )
        return self.estimator_, out_of_fold if needed else None

    def _folds(self, data: FitData, encoded: np.ndarray, seed: int) -> Folds:
        """Return splits of the rows of positive weight: the user's, or else shuffled folds."""
        kept = np.arange(len(data.y)) if data.kept is None else data.kept
        if data.holdout is not None:
            return data.holdout.take(kept).splits()
        table = np.column_stack([encoded, data.y])[kept]
        copies = np.unique(table, axis=0, return_inverse=True)[1].ravel()
        if not copies.any():
            raise ValueError(
                "Out-of-sample residuals need at least two different rows; got n_samples=1 "
                "after merging equal ones. Pass more rows, or X_val and y_val."
            )
        return group_folds(copies, int(self.cv or N_FOLDS), seed)

    def _condition(
        self, data: ProcessData, kernel: Kernel, noise: Tensor | None, seed: int
    ) -> tuple[Processes, Tensor | None]:
        n_points = self.n_inducing
        if isinstance(n_points, str):
            n_points = _MOST_EXACT if len(data.z) <= _MOST_EXACT else _AUTO_INDUCING
        return fit_closed_form(data, kernel, int(n_points), noise, seed)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if _is_non_net(model := thaw(self.estimator)) and _is_regressor(model):
            inner = get_tags(model)
            tags.input_tags = replace(inner.input_tags, three_d_array=False)
            tags.target_tags.multi_output = inner.target_tags.multi_output
        return tags


def _is_non_net(model: Any) -> bool:
    """Tell whether a model is neither a skorch net nor stands for the built-in one."""
    return model is not None and not isinstance(model, NeuralNet)


def _is_regressor(model: Any) -> bool:
    return (
        hasattr(model, "__sklearn_tags__") and not isinstance(model, type) and is_regressor(model)
    )


class ResidualGPClassifier(ResidualGP, GaussianClassifier):
    """A Gaussian process classifier whose prior mean is a neural network's logits.

    The process corrects the logits, and gives them a variance. It is fitted variationally,
    without GPyTorch.

    Parameters
    ----------
    estimator, link, n_mc_samples, ood_score, class_weight, cv, random_state, memory, verbose
        As for :class:`LaplaceClassifier`.
    kernel, residuals
        As for :class:`ResidualGPRegressor`.
    n_inducing : int, default=64
        How many of the rows serve as inducing points.
    max_iter : int, default=200
        The number of steps in which the kernel is tuned.

    Attributes
    ----------
    classes_, estimator_, net_, link_
        As for :class:`LaplaceClassifier`.
    n_inducing_, n_iter_ : int
        The inducing points in use, and the steps taken.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace import ResidualGPClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = ResidualGPClassifier(kernel="dscs", max_iter=30).fit(X, y)
    >>> model.predict(X[[0, 60, 120]])
    array([0, 1, 2])
    >>> model.predict_proba(1e12 * X[:1]).round(2)
    array([[0.33, 0.33, 0.33]])
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        kernel: Any = "rio",
        residuals: str = "out_of_sample",
        n_inducing: int = 64,
        max_iter: int = 200,
        link: str = "auto",
        n_mc_samples: int = 512,
        ood_score: str = "confidence",
        class_weight: Any = None,
        cv: Any = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.kernel = kernel
        self.residuals = residuals
        self.n_inducing = n_inducing
        self.max_iter = max_iter
        self.link = link
        self.n_mc_samples = n_mc_samples
        self.ood_score = ood_score
        self.class_weight = class_weight
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_count("n_inducing", self.n_inducing)
        check_count("max_iter", self.max_iter)

    def _inspect(self, context: FitContext) -> None:
        k = context.network.n_outputs
        require_batches(context.training.weights, self.n_inducing, _BATCH_SIZE, k)

    def _condition(
        self, data: ProcessData, kernel: Kernel, noise: Tensor | None, seed: int
    ) -> tuple[Processes, Tensor | None]:
        schedule = Schedule(int(self.max_iter), _BATCH_SIZE, _LEARNING_RATE, seed)
        with steady_arithmetic():
            return fit_softmax(data, kernel, int(self.n_inducing), schedule), None
