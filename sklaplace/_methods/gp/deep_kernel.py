"""Stochastic variational deep kernel learning: a sparse Gaussian process on a net's features."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from sklearn.frozen import FrozenEstimator
from torch import Tensor

from sklaplace._base.classifier import GaussianClassifier
from sklaplace._base.estimator import Inference
from sklaplace._base.regressor import GaussianRegressor
from sklaplace._checks import check_positive
from sklaplace._data.holdout import Holdout
from sklaplace._likelihoods.factor_search import best_factor
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._methods.gp.estimator import FittedGP
from sklaplace._methods.gp.fitting import ProcessData, gathered
from sklaplace._methods.gp.inference.points import FeaturePoints, locate
from sklaplace._methods.gp.inference.processes import Processes
from sklaplace._methods.gp.posterior import HeldOutLatent, Sample, tuning_size
from sklaplace._methods.gp.variational import VariationalEstimator, condition_on_all_rows
from sklaplace._network.layers import last_layers_if_any
from sklaplace._network.network import Network
from sklaplace._training.context import FitContext

_MOST_COMPONENT_ROWS = 1000


class _JointFit(NamedTuple):
    """The result of training net and process together. ``weights`` is empty for a fixed net."""

    network: Network
    weights: dict[str, Tensor]
    data: ProcessData
    posterior: Processes
    noise: Tensor | None


class _DeepKernel(VariationalEstimator):
    _learns_outputs = True

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_positive("net_learning_rate", self.net_learning_rate, zero=True)

    def _learn(self, context: FitContext, noise: Tensor | None) -> tuple[FittedGP, Sample]:
        sample, seed = Sample.of(context.training, None), context.seed
        points = _fit_points(context, sample)
        data = ProcessData.of(
            context, sample, *locate(points, context.network, sample.examples.rows)
        )
        final = self._train_jointly(context, points, data, noise, np.arange(len(data.z)))
        if context.validation is not None:
            left_out, sample = final.data.left_out(final.posterior, final.noise, seed)
            return FittedGP(points, final.posterior, left_out, final.weights), sample

        held_out = Sample.of(context.held_out, None).head(tuning_size(len(data.unit)))
        if data.splits() and context.trained.folds is not None:
            left_out, held_out = self._out_of_fold(context, points, data, noise, held_out)
            return FittedGP(points, final.posterior, left_out, final.weights), held_out
        left_out = _left_out(context, points, final, held_out)
        # Joint training learns the rows again. So each row's mean comes from a run without it.
        for fold in _folds(len(held_out.examples), len(data.z)) if final.weights else ():
            others = np.flatnonzero(~np.isin(sample.checksums, held_out.checksums[fold]))
            without_fold = self._train_jointly(context, points, data, noise, others)
            mean = _left_out(context, points, without_fold, held_out).latent.mean
            left_out.latent.mean[fold] = mean[fold]
        return FittedGP(points, final.posterior, left_out, final.weights), held_out

    def _out_of_fold(
        self,
        context: FitContext,
        points: FeaturePoints,
        data: ProcessData,
        noise: Tensor | None,
        held_out: Sample,
    ) -> tuple[HeldOutLatent, Sample]:
        """Predict each split's test rows from a joint training on its training rows alone."""
        whole, tested = (cast(Holdout, it.examples.holdout) for it in (data.sample, held_out))
        tests, parts = [], []
        for split in np.unique(tested.tester):
            some = data.take(np.flatnonzero(whole.trains[split]))
            joint = self._train_jointly(context, points, some, noise, np.arange(len(some.z)))
            means, z = locate(points, joint.network, held_out.examples.rows)
            mean, variance, _ = joint.posterior.moments(z + _held_out_shift(context, held_out, z))
            tests.append(np.flatnonzero(tested.tester == split))
            index = torch.tensor(tests[-1], device=z.device)
            parts.append(Gaussian((means + mean)[index], variance[index]))
        return gathered(held_out, tests, parts)

    def _train_jointly(
        self,
        context: FitContext,
        points: FeaturePoints,
        data: ProcessData,
        noise: Tensor | None,
        positions: np.ndarray,
    ) -> _JointFit:
        """Train the kernel and the net on some of the rows, and then condition on them all."""
        network, some = context.network, data.take(positions)
        weights = self._trainable_weights(network)

        def current_points(batch: np.ndarray) -> Tensor:
            return points(network, some.sample.examples.rows.take(batch).tensor(), weights)[1]

        if weights:
            group = {"params": list(weights.values()), "lr": float(self.net_learning_rate)}
            models = self._train_processes(some, noise, context.seed, current_points, [group])
            weights = {name: weight.detach() for name, weight in weights.items()}
            network = network.with_state(weights)
            data = replace(data, z=locate(points, network, data.sample.examples.rows)[1])
        else:
            models = self._train_processes(some, noise, context.seed)
        return _JointFit(network, weights, data, *condition_on_all_rows(data, models, context.seed))

    def _trainable_weights(self, network: Network) -> dict[str, Tensor]:
        """Return copies of the weights that train along with the process."""
        if isinstance(self.estimator, FrozenEstimator) or not self.net_learning_rate:
            return {}
        return {
            name: weight.detach().clone().requires_grad_()
            for name, weight in network.module.named_parameters()
            if name in network.trainable
        }


def _fit_points(context: FitContext, sample: Sample) -> FeaturePoints:
    layers = last_layers_if_any(context.network, context.sample)
    examples = sample.examples
    constant = examples.weights.new_zeros(context.network.n_outputs)
    if not context.classifier:
        constant = examples.average(examples.targets)
    few = sample.head(_MOST_COMPONENT_ROWS).examples
    return FeaturePoints.of(context.network, layers, few, constant)


def _folds(n_held_out: int, n_rows: int) -> list[slice]:
    """Split the held-out rows into folds that each leave at least half of the rows to train on."""
    if n_rows < 2:
        return []
    return [slice(None)] if 2 * n_held_out <= n_rows else [slice(0, None, 2), slice(1, None, 2)]


def _left_out(
    context: FitContext, points: FeaturePoints, joint: _JointFit, held_out: Sample
) -> HeldOutLatent:
    """Predict each row as if neither the process nor the net had trained on it.

    For the net, the row's features are shifted to match its held-out outputs.
    """
    means, z = locate(points, joint.network, held_out.examples.rows)
    data, posterior = replace(joint.data, sample=held_out, means=means, z=z), joint.posterior
    left_out, _ = data.left_out(posterior, joint.noise, context.seed)
    shift = (
        posterior.moments(z + _held_out_shift(context, held_out, z))[0] - posterior.moments(z)[0]
    )
    return replace(left_out, latent=replace(left_out.latent, mean=left_out.latent.mean + shift))


def _held_out_shift(context: FitContext, sample: Sample, z: Tensor) -> Tensor:
    """Regress the points on the outputs, and return their shift under the held-out outputs."""
    assert sample.outputs is not None
    examples = sample.examples
    in_sample = context.network.outputs(examples.rows)
    change = sample.outputs - in_sample
    if context.classifier and in_sample.shape[1] > 1:  # A shift of all the logits means nothing.
        in_sample, change = (v - v.mean(1, keepdim=True) for v in (in_sample, change))
    root = examples.weights.sqrt()[:, None]
    design, response = ((v - examples.average(v)) * root for v in (in_sample, z))
    return change @ torch.linalg.pinv(design, rtol=1e-3) @ response


class DeepKernelClassifier(_DeepKernel, GaussianClassifier):
    """A sparse variational Gaussian process classifier on the features of a neural network.

    The net is trained as usual. A Gaussian process then takes the place of its last layer, and the
    two are trained together, unless the net is frozen. Last, the logits are scaled to minimise the
    out-of-sample loss. Fitting needs GPyTorch; predicting does not.

    Parameters
    ----------
    estimator, link, n_mc_samples, ood_score, class_weight, cv, random_state, memory, verbose
        As for :class:`LaplaceClassifier`. Since the process makes the logits, ``class_weight`` also
        works over a frozen net.
    kernel, n_inducing, max_iter, batch_size, learning_rate
        As for :class:`SVGPClassifier`.
    net_learning_rate : float, default=1e-4
        Adam's, for the net's weights while they train with the process. At 0 they stay as they are.
        Otherwise, with no rows held out, that training runs up to twice more, to find its errors
        on rows that it has not seen.

    Attributes
    ----------
    estimator_, net_ : object
        The fitted form of ``estimator``, and the skorch net in it, before any joint training.
    classes_, n_inducing_, n_iter_, link_
        As for :class:`SVGPClassifier`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace import DeepKernelClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = DeepKernelClassifier(n_inducing=20, max_iter=30).fit(X, y)
    >>> model.predict(X[[0, 60, 120]])
    array([0, 1, 2])
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        kernel: str = "rbf",
        n_inducing: int = 64,
        max_iter: int = 200,
        batch_size: int = 256,
        learning_rate: float = 0.1,
        net_learning_rate: float = 1e-4,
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
        self.n_inducing = n_inducing
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.net_learning_rate = net_learning_rate
        self.link = link
        self.n_mc_samples = n_mc_samples
        self.ood_score = ood_score
        self.class_weight = class_weight
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _infer(self, context: FitContext) -> Inference:
        posterior: Any
        context, posterior, likelihood = super()._infer(context)
        held_out = posterior.held_out(context, likelihood)
        examples, local = held_out.examples, likelihood.of_held_out(context.network, held_out)

        def scaled(latent: Gaussian, factor: float) -> Gaussian:
            return Gaussian(factor * latent.mean, factor**2 * latent.covariance, latent.view)

        def loss(factor: float) -> Tensor:
            misfit = local.loss(scaled(held_out.latent, factor), examples.targets)
            # The prior holds the factor near 1 where a few rows are all classified rightly.
            return examples.weights @ misfit + 2 * np.log(factor) ** 2

        factor = best_factor(loss, 0.05, 4)
        processes = replace(posterior.processes, unit=factor * posterior.processes.unit)
        left_out = replace(posterior.left_out, latent=scaled(posterior.left_out.latent, factor))
        posterior = replace(posterior, processes=processes, left_out=left_out)
        return Inference(context, posterior.with_surprise(context), likelihood)


class DeepKernelRegressor(_DeepKernel, GaussianRegressor):
    """A sparse variational Gaussian process regressor on the features of a neural network.

    It is trained as :class:`DeepKernelClassifier` is, with one process for each target.

    Parameters
    ----------
    estimator, cv, random_state, memory, verbose
        As for :class:`LaplaceRegressor`.
    kernel, n_inducing, max_iter, batch_size, learning_rate, net_learning_rate
        As for :class:`DeepKernelClassifier`.
    noise : float, array of shape (n_targets,) or str, default="auto"
        As for :class:`SVGPRegressor`.
    distribution, target_bounds, drop_wild_targets
        As for :class:`LaplaceRegressor`.

    Attributes
    ----------
    estimator_, net_ : object
        The fitted form of ``estimator``, and the skorch net in it, before any joint training.
    noise_, noise_model_, n_inducing_, n_iter_
        As for :class:`SVGPRegressor`.
    distribution_, target_bounds_
        As for :class:`LaplaceRegressor`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklaplace import DeepKernelRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = DeepKernelRegressor(n_inducing=20, max_iter=30).fit(X[:300], y[:300])
    >>> low, high = model.predict_interval(X[300:], coverage=0.9).T
    >>> bool(((low <= y[300:]) & (y[300:] <= high)).mean() > 0.85)
    True
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        kernel: str = "rbf",
        n_inducing: int = 64,
        max_iter: int = 200,
        batch_size: int = 256,
        learning_rate: float = 0.1,
        net_learning_rate: float = 1e-4,
        noise: Any = "auto",
        distribution: str = "auto",
        target_bounds: Any = "auto",
        drop_wild_targets: bool = True,
        cv: Any = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.kernel = kernel
        self.n_inducing = n_inducing
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.net_learning_rate = net_learning_rate
        self.noise = noise
        self.distribution = distribution
        self.target_bounds = target_bounds
        self.drop_wild_targets = drop_wild_targets
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose
