"""A Gaussian process on a model's residuals: Blight and Ott's method, RIO and GP-DSCS."""

import copy
import warnings
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from sklearn.base import clone, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process import kernels
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet
from torch import Tensor

from sklaplace._bridge.adapter import sample_of
from sklaplace._bridge.cache import Cache, Memo
from sklaplace._bridge.regressors import Folds, cross_fit, deal_folds, predictions, split_folds
from sklaplace._bridge.sklearn_kernel import SklearnKernel
from sklaplace._bridge.supervision import Split
from sklaplace._core.anatomy import code_columns
from sklaplace._core.gp.kernels import Kernel, Part, Sum
from sklaplace._core.gp.points import InputPoints, Scaling, locate
from sklaplace._core.gp.posterior import Posterior
from sklaplace._core.gp.schedule import Schedule
from sklaplace._core.links import log_softmax
from sklaplace._core.rows import Rows, batch_size
from sklaplace._core.spline import fit_spline_features
from sklaplace._estimators.base import thaw
from sklaplace._estimators.classification import GaussianClassifier
from sklaplace._estimators.data import Data
from sklaplace._estimators.gp.base import Learnt, ProcessEstimator, require_room
from sklaplace._estimators.gp.fitting import Observed, fit_closed_form, fit_softmax, require_batches
from sklaplace._estimators.gp.sample import Sample
from sklaplace._estimators.gp.tabular import fit_encoder, stand_in, standardized
from sklaplace._estimators.out_of_sample import out_of_sample
from sklaplace._estimators.parameters import check_count, check_option
from sklaplace._estimators.problem import Problem
from sklaplace._estimators.regression import GaussianRegressor
from sklaplace.nets._arithmetic import steady_arithmetic

_KERNELS = ("rio", "rbf", "matern", "dscs")
_MOST_EXACT = 2000
_AUTO_INDUCING = 512
_BATCH_SIZE = 256
_LEARNING_RATE = 0.1


class _ResidualGP(ProcessEstimator):
    kernel: Any
    residuals: str

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_option("residuals", self.residuals, ("out_of_sample", "training"))
        if not isinstance(self.kernel, kernels.Kernel):
            if not (isinstance(self.kernel, str) and self.kernel in _KERNELS):
                raise ValueError(
                    f"kernel must be one of {', '.join(map(repr, _KERNELS))}, or a scikit-learn "
                    f"kernel; got {self.kernel!r}."
                )
            return
        parts = [self.kernel, *self.kernel.get_params().values()]
        if any(isinstance(part, kernels.WhiteKernel) for part in parts):
            raise ValueError("Take the WhiteKernel out of kernel: the likelihood has the noise.")

    def _condition(
        self, data: Observed, kernel: Kernel, noise: Tensor | None, seed: int
    ) -> tuple[Posterior, Tensor | None]:
        """Return the posterior, and a regression's noise variances."""
        raise NotImplementedError

    def _learn(self, problem: Problem, noise: Tensor | None) -> tuple[Learnt, Sample]:
        sample, numeric = self._sample(problem), self._numeric(problem)

        def learn(read_outputs: bool) -> tuple[Learnt, Sample]:
            points, data = self._observe(problem, sample, numeric, read_outputs)
            kernel = self._kernel(int(numeric.sum()), data.z.shape[1])
            posterior, level = self._condition(data, kernel, noise, problem.seed)
            left_out, rows = data.left_out(posterior, level, problem.seed)
            return Learnt(points, posterior, left_out), rows

        found = learn(self.kernel == "rio")
        estimated = sample.outputs is not None and problem.out_of_fold is None
        if self.kernel == "rio" and estimated and bool(numeric.any()) and _leaks(problem, *found):
            return learn(False)
        return found

    def _sample(self, problem: Problem) -> Sample:
        """Return the rows whose residuals are modelled."""
        if self.residuals == "out_of_sample":
            if problem.held_out is not None:
                return Sample.of(problem.held_out, problem.inputs)
            if problem.inputs is None:  # Or else it is a frozen regressor, which was warned of.
                return Sample.of(out_of_sample(problem), None)
        return Sample.of(problem.training, problem.inputs)

    def _observe(
        self, problem: Problem, sample: Sample, numeric: Tensor, read_outputs: bool
    ) -> tuple[InputPoints, Observed]:
        network, examples, d = problem.network, sample.examples, int(numeric.sum())
        what = f"A kernel on {len(examples):,} rows of {d:,} numbers"
        remedy = "Pass fewer rows as X_val, or use a deep kernel estimator"
        require_room(numeric.device, 4 * len(examples) * d, what, remedy)

        outputs = network.outputs(examples.rows) if sample.outputs is None else sample.outputs
        points = InputPoints(numeric)
        if not self._takes_raw():  # An encoded table is on one scale already.
            found = fit_spline_features(network, problem.training, (), numeric)
            points = replace(points, inputs=Scaling(found.means[0], found.scales[0]))
        if read_outputs:
            points = replace(points, outputs=Scaling.of(outputs, examples.weights))
        means, z = locate(points, network, examples.rows, outputs)
        return points, Observed.of(problem, sample, means, z)

    def _numeric(self, problem: Problem) -> Tensor:
        """Mark the units of a row that the kernel reads."""
        if problem.inputs is not None:
            numeric = problem.inputs.clone()
        else:
            size = min(256, max(2, batch_size(problem.network.numbers_per_row)))
            numeric = ~code_columns(problem.network, sample_of(problem.training.rows, size))
        if self._takes_raw() and not isinstance(self.kernel, str):
            numeric[-2:] = False  # A user's length scales are for the columns, not the two counts.
        if self.kernel != "rio" and not bool(numeric.any()):
            raise ValueError(
                "Every column of X is a code that an embedding looks up, so the kernel has nothing "
                "to read. Use kernel='rio', which also reads the outputs."
            )
        return numeric

    def _kernel(self, n_inputs: int, width: int) -> Kernel:
        if not isinstance(self.kernel, str):
            return SklearnKernel(clone(self.kernel))
        if self.kernel != "rio":
            return Sum((Part(self.kernel, 0, width),))  # type: ignore[arg-type]
        parts = Part("rbf", 0, n_inputs), Part("rbf", n_inputs, width)
        return Sum(tuple(part for part in parts if part.last > part.first))


def _leaks(problem: Problem, learnt: Learnt, sample: Sample) -> bool:
    """Tell whether the process has read the targets out of leave-one-out estimates.

    Those lean away from their own targets, and far, if the net is far from trained. A process that
    exploits this does better on rows "left out" than on the same rows as it will really see them.
    """
    examples = sample.examples
    means, z = locate(learnt.points, problem.network, examples.rows)

    def misfit(mean: Tensor) -> float:
        if problem.classifier:
            losses = -log_softmax(mean).gather(1, examples.targets[:, None])
        else:
            losses = ((examples.targets - mean) / learnt.posterior.unit).square()
        return float(examples.average(losses).sum())

    return misfit(means + learnt.posterior.moments(z)[0]) > misfit(learnt.left_out.latent.mean)


class ResidualGPClassifier(_ResidualGP, GaussianClassifier):
    """A Gaussian process classifier whose prior mean is a neural network's logits.

    The process corrects the logits, and gives them a variance. It is fitted variationally,
    without GPyTorch.

    Parameters
    ----------
    estimator : skorch net, FrozenEstimator or None, default=None
        A net to clone and train, a frozen one to use as it is, or ``None`` for
        :class:`~sklaplace.nets.TabularNetClassifier`.
    kernel, residuals
        As for :class:`ResidualGPRegressor`.
    n_inducing : int, default=64
        How many of the rows serve as inducing points.
    max_iter : int, default=200
        The number of steps in which the kernel is tuned.
    link, n_mc_samples, ood_score, random_state, memory, verbose
        As for :class:`LaplaceClassifier`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in the order of the probabilities.
    estimator_, net_ : object
        The fitted form of ``estimator``, and the skorch net in it.
    n_inducing_, n_iter_ : int
        The inducing points in use, and the steps taken.
    link_ : str
        The link in use.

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
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_count("n_inducing", self.n_inducing)
        check_count("max_iter", self.max_iter)

    def _inspect(self, problem: Problem) -> None:
        k = problem.network.n_outputs
        require_batches(problem.training.weights, self.n_inducing, _BATCH_SIZE, k)

    def _infer(self, problem: Problem) -> None:
        super()._infer(problem)
        self.n_iter_ = int(self.max_iter)

    def _condition(
        self, data: Observed, kernel: Kernel, noise: Tensor | None, seed: int
    ) -> tuple[Posterior, Tensor | None]:
        schedule = Schedule(int(self.max_iter), _BATCH_SIZE, _LEARNING_RATE, seed)
        with steady_arithmetic():
            return fit_softmax(data, kernel, int(self.n_inducing), schedule), None


class ResidualGPRegressor(_ResidualGP, GaussianRegressor):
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
