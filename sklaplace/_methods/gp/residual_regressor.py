"""A Gaussian process on the errors of a network, or of any scikit-learn regressor."""

import copy
import warnings
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from sklearn.base import is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet
from torch import Tensor

from sklaplace._base.estimator import thaw
from sklaplace._base.fit_data import Data
from sklaplace._base.problem import Problem
from sklaplace._base.regressor import GaussianRegressor
from sklaplace._checks import check_count
from sklaplace._data.rows import Rows
from sklaplace._methods.gp.fitting import Observed, fit_closed_form
from sklaplace._methods.gp.inference.kernels import Kernel
from sklaplace._methods.gp.inference.processes import Posterior
from sklaplace._methods.gp.residual import ResidualGP
from sklaplace._methods.gp.tabular import fit_encoder, stand_in, standardized
from sklaplace._training.cache import Cache, Memo
from sklaplace._training.regressors import Folds, cross_fit, deal_folds, predictions, split_folds
from sklaplace._training.supervision import Split

_MOST_EXACT = 2000
_AUTO_INDUCING = 512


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
        The cross-validation of a scikit-learn regressor. An integer means shuffled folds, which
        keep copies of a row together. A network takes no splits.
    n_inducing : int or "auto", default="auto"
        How many of the rows serve as inducing points. With no more rows than this, inference is
        exact. ``"auto"`` is exact up to 2,000 rows, and takes 512 points above.
    noise : float, array of shape (n_targets,) or str, default="auto"
        As for :class:`SVGPRegressor`.
    random_state, memory, verbose
        As for :class:`LaplaceClassifier`. They cover the training of any model.

    Attributes
    ----------
    estimator_ : object
        The fitted form of ``estimator``.
    net_ : skorch net
        The net in it, if it is one.
    noise_ : ndarray of shape (n_targets,)
        The noise's standard deviation; its root mean square over the training rows, if it varies.
    noise_model_ : {"constant", "heteroscedastic"}
        Whether it does.
    n_inducing_ : int
        How many rows each target's process keeps.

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

    _encoder: Any
    _model: Any

    def __init__(
        self,
        estimator: Any = None,
        *,
        kernel: Any = "rio",
        residuals: str = "out_of_sample",
        cv: Any = 5,
        n_inducing: int | str = "auto",
        noise: Any = "auto",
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
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if str(self.n_inducing) != "auto":
            check_count("n_inducing, if not 'auto',", self.n_inducing)
        cv, model = self.cv, thaw(self.estimator)
        splits = not isinstance(cv, str) and (hasattr(cv, "split") or isinstance(cv, Iterable))
        if not (splits or (isinstance(cv, Integral) and int(cv) > 1)):
            raise ValueError(
                f"cv must be an integer of at least 2, a splitter or a list of splits; got {cv!r}."
            )
        if splits and not _is_plain(model):
            raise ValueError(
                "cv splits the rows for a scikit-learn regressor, and a network is not "
                "cross-validated. Leave cv at its default, and pass the rows to hold out as X_val "
                "and y_val."
            )
        if _is_plain(model) and not _is_regressor(model):
            raise ValueError(
                "estimator must be a scikit-learn regressor, a skorch net, a FrozenEstimator of "
                f"either, or None; got {type(model).__name__}."
            )
        if _is_plain(model) and get_tags(model).input_tags.pairwise:
            raise ValueError(
                "estimator takes a precomputed kernel or distances, but the Gaussian process "
                "needs the rows themselves. Let the estimator compute them."
            )

    def _takes_raw(self) -> bool:
        return _is_plain(thaw(self.estimator)) or super()._takes_raw()

    def _build(self, data: Data, seed: int, cache: Cache | None, repeatable: bool) -> Problem:
        self._model = self._encoder = None
        if not _is_plain(thaw(self.estimator)):
            return super()._build(data, seed, cache, repeatable)
        cache = cache if repeatable else None
        self._encoder, self._targets = fit_encoder(data), standardized(data)
        unseen = self._train(data, seed, cache)
        k, device = data.y.shape[1], torch.device("cpu")
        self._adapter = stand_in(len(self._encoder._origin), k, device, given=True)
        problem = self._pose(data, self._rows(data.X), Split())
        if unseen is not None:  # The same rows, with the predictions of models that lacked them.
            tested = np.flatnonzero(~np.isnan(unseen[:, 0]))
            examples = problem.training.take(tested)
            numbers = examples.rows.tensor().numpy()
            numbers[:, :k] = self._targets.encode(unseen[tested])
            problem.held_out = replace(examples, rows=self._adapter.rows(numbers))
        problem.memo = Memo(cache, [problem.training, problem.held_out])
        return problem

    def _train(self, data: Data, seed: int, cache: Cache | None) -> np.ndarray | None:
        """Get the fitted scikit-learn model, and its out-of-fold predictions if they are needed."""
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
            # A copy, so that training the original further cannot put the process out of step.
            self.estimator_, self._model = self.estimator, copy.deepcopy(thaw(self.estimator))
            return None
        folds = self._folds(data, seed) if needed else []
        self._model, unseen = cross_fit(
            self.estimator, data.kept_rows(), data.y, data.weights, folds, seed=seed, cache=cache
        )
        self.estimator_ = self._model
        return unseen if needed else None

    def _folds(self, data: Data, seed: int) -> Folds:
        kept = np.arange(len(data.y)) if data.kept is None else data.kept
        if not isinstance(self.cv, Integral):
            return split_folds(self.cv, data.X, kept)
        inputs = self._encoder._encode(data.X)[0][kept]
        return deal_folds(np.hstack([inputs, data.y]), int(self.cv), seed)

    def _pose(self, data: Data, rows: Rows, split: Split) -> Problem:
        problem = super()._pose(data, rows, split)
        if self._encoder is not None:
            width = rows.data.shape[1]
            problem.inputs = torch.arange(width, device=rows.device) >= data.y.shape[1]
        return problem

    def _rows(self, X: Any, name: str = "X") -> Rows:
        self._require_fitted()
        if self._encoder is None:
            return super()._rows(X, name)
        inputs = self._encoder._encode(X)[0]
        outputs = predictions(self._model, X, len(self._targets.scale))
        return self._adapter.rows(np.hstack([self._targets.encode(outputs), inputs]))

    def _condition(
        self, data: Observed, kernel: Kernel, noise: Tensor | None, seed: int
    ) -> tuple[Posterior, Tensor | None]:
        n_points = self.n_inducing
        if isinstance(n_points, str):
            n_points = _MOST_EXACT if len(data.z) <= _MOST_EXACT else _AUTO_INDUCING
        return fit_closed_form(data, kernel, int(n_points), noise, seed)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if _is_plain(model := thaw(self.estimator)) and _is_regressor(model):
            inner = get_tags(model)
            tags.input_tags = replace(inner.input_tags, three_d_array=False)
            tags.target_tags.multi_output = inner.target_tags.multi_output
        return tags


def _is_plain(model: Any) -> bool:
    """Tell whether a model is neither a skorch net nor stands for the built-in one."""
    return model is not None and not isinstance(model, NeuralNet)


def _is_regressor(model: Any) -> bool:
    return (
        hasattr(model, "__sklearn_tags__") and not isinstance(model, type) and is_regressor(model)
    )
