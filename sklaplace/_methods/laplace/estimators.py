"""The Laplace approximation."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from sklaplace._base.classifier import GaussianClassifier
from sklaplace._base.noise import evidence_noise, resolve_noise
from sklaplace._base.problem import Problem
from sklaplace._base.regressor import GaussianRegressor
from sklaplace._checks import check_option, check_positive_or
from sklaplace._likelihoods.base import Likelihood, LikelihoodModel
from sklaplace._likelihoods.noise import Noise
from sklaplace._methods.laplace.approximation import Approximation, choose
from sklaplace._methods.laplace.evidence import Hyperparameters, log_evidence, maximize_evidence
from sklaplace._methods.laplace.linearized import LinearizedEstimator
from sklaplace._methods.laplace.structures import STRUCTURES


class _Laplace(LinearizedEstimator):
    subset_of_weights: str
    hessian_structure: str
    curvature: Any

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_option("subset_of_weights", self.subset_of_weights, ("auto", "last_layer", "all"))
        check_option("hessian_structure", self.hessian_structure, ("auto", *STRUCTURES))
        check_option("curvature", self.curvature, ("ggn", "ef"))
        check_positive_or("prior_precision", self.prior_precision, ("auto", "marglik", "nll"))

    def _choose(self, problem: Problem) -> Approximation:
        return choose(problem, self.subset_of_weights, self.hessian_structure, self.curvature)

    def _inspect(self, problem: Problem) -> None:
        named = self.last_layer_name is not None
        if named or self.subset_of_weights == "last_layer" or self.hessian_structure != "auto":
            self._choose(problem)

    def _approximate(
        self,
        problem: Problem,
        approximation: Approximation,
        model: LikelihoodModel,
        *,
        fit_noise: bool = False,
        likelihood: Likelihood | None = None,
    ) -> Hyperparameters:
        """Fit the posterior under ``model``, whose noise may still have its size to be found."""
        self._n_rows = len(problem.training)
        key = approximation.key(model)
        self._hold(approximation.curvature(problem, model, key), key, model)
        at = self._find_hyperparameters(problem, fit_noise, likelihood)
        self._adopt(approximation, at)
        self._measure_surprise(problem)
        return at

    def _add_curvature(self, problem: Problem, *, fit_noise: bool = False) -> Hyperparameters:
        """Add rows under the likelihood that the curvature already holds."""
        self._n_rows += len(problem.training)
        approximation = Approximation(
            self.subset_of_weights_, self.hessian_structure_, self.curvature
        )
        approximation, self._curvature = approximation.extend(
            problem, self._folded, self._curvature, self._n_rows, self.hessian_structure == "auto"
        )
        if problem.held_out is None and not self._by_evidence(fit_noise):
            self._note_kept("the noise" if self._fixed_prior() else "the prior precision")
            at = replace(self._hyperparameters, prior=self._fixed_prior() or self.prior_precision_)
        else:
            at = self._find_hyperparameters(problem, fit_noise, None)
        self._adopt(approximation, at)
        self._measure_surprise(problem, self._outputs)
        return at

    def _by_evidence(self, fit_noise: bool) -> bool:
        return self.prior_precision == "marglik" or bool(self._fixed_prior() and not fit_noise)

    def _find_hyperparameters(
        self, problem: Problem, fit_noise: bool, likelihood: Likelihood | None
    ) -> Hyperparameters:
        prior, anchor = self._fixed_prior(), None
        if self._by_evidence(fit_noise):
            return maximize_evidence(self._curvature, prior=prior, fit_noise=fit_noise)
        if self.prior_precision == "auto":
            anchor = maximize_evidence(self._curvature, fit_noise=fit_noise).prior
        return self._tune(
            problem, likelihood=likelihood, prior=prior, fit_noise=fit_noise, anchor=anchor
        )

    def _adopt(self, approximation: Approximation, at: Hyperparameters) -> None:
        self._settle(at)
        self.subset_of_weights_ = approximation.subset
        self.hessian_structure_ = approximation.structure
        self.log_marginal_likelihood_ = log_evidence(self._curvature, at)


class LaplaceClassifier(_Laplace, GaussianClassifier):
    """A neural network classifier with a Gaussian posterior around its trained weights.

    Parameters
    ----------
    estimator : skorch net, FrozenEstimator or None, default=None
        A net to clone and train, a frozen one to use as it is, or ``None`` for
        :class:`~sklaplace.nets.TabularNetClassifier`.
    subset_of_weights : {"auto", "last_layer", "all"}, default="auto"
        The weights under the posterior. ``"auto"`` takes all of them where that is cheap.
    hessian_structure : {"auto", "full", "kron", "diag"}, default="auto"
        The whole curvature, a Kronecker product for each layer, or the diagonal. ``"auto"`` takes
        the first of these that is cheap.
    curvature : {"ggn", "ef"}, default="ggn"
        The generalised Gauss-Newton matrix, or the empirical Fisher.
    prior_precision : float or {"auto", "marglik", "nll"}, default="auto"
        The precision of the weights' prior; the larger, the closer to the plain network.
        ``"marglik"`` maximises the evidence, and ``"nll"`` minimises the out-of-sample negative
        log-likelihood. ``"auto"`` is ``"nll"``, leaning to the evidence where the rows cannot tell.
    link : {"auto", "probit", "centered_probit", "mc"}, default="auto"
        How the logits' Gaussian becomes probabilities. ``"auto"`` is ``"centered_probit"``, which
        ignores variance that moves all logits together, as the softmax does.
    n_mc_samples : int, default=512
        Samples for ``link="mc"`` and for the mutual information.
    ood_score : {"confidence", "entropy", "mutual_information", "variance"}, default="confidence"
        What ``score_samples`` is based on.
    last_layer_name : str, default=None
        The submodule to take for the last layer, where none is found or another is wanted. It may
        be of any type. With it, ``subset_of_weights="auto"`` is ``"last_layer"``.
    random_state : int, RandomState or None, default=0
        Seeds training and sampling. Without an integer, training is not cached.
    memory : "auto", path, joblib.Memory or None, default="auto"
        Where trained networks and their curvature are cached: in this process, on disk, or nowhere.
    verbose : int, default=0
        Whether long work shows progress bars: training, the curvature and large predictions.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in the order of the probabilities.
    estimator_, net_ : object
        The fitted form of ``estimator``, and the skorch net in it.
    prior_precision_, log_marginal_likelihood_ : float
        The prior precision arrived at, and the log evidence there.
    subset_of_weights_, hessian_structure_, link_ : str
        The settings in use.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace import LaplaceClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = LaplaceClassifier().fit(X, y)
    >>> model.predict_proba(X[[0, 60, 120]]).argmax(axis=1)
    array([0, 1, 2])
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        subset_of_weights: str = "auto",
        hessian_structure: str = "auto",
        curvature: str = "ggn",
        prior_precision: float | str = "auto",
        link: str = "auto",
        n_mc_samples: int = 512,
        ood_score: str = "confidence",
        last_layer_name: str | None = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.subset_of_weights = subset_of_weights
        self.hessian_structure = hessian_structure
        self.curvature = curvature
        self.prior_precision = prior_precision
        self.link = link
        self.n_mc_samples = n_mc_samples
        self.ood_score = ood_score
        self.last_layer_name = last_layer_name
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _infer(self, problem: Problem) -> None:
        self._approximate(problem, self._choose(problem), self._likelihood)

    def _extend(self, problem: Problem) -> None:
        self._add_curvature(problem)


class LaplaceRegressor(_Laplace, GaussianRegressor):
    """A neural network regressor with a Gaussian posterior around its trained weights.

    Parameters
    ----------
    estimator : skorch net, FrozenEstimator or None, default=None
        A net to clone and train, a frozen one to use as it is, or ``None`` for
        :class:`~sklaplace.nets.TabularNetRegressor`.
    subset_of_weights, hessian_structure, curvature, prior_precision
        As for :class:`LaplaceClassifier`.
    noise : float, array of shape (n_targets,) or str, default="auto"
        The noise's standard deviation, in the target's units; or how to estimate it, from the
        out-of-sample errors: ``"constant"``, ``"heteroscedastic"`` (varying with the input), or
        ``"auto"``, which lets it vary if that clearly predicts the errors better. With
        ``prior_precision="marglik"``, its size maximises the evidence instead, and ``"auto"`` is
        ``"constant"``.
    last_layer_name, random_state, memory, verbose
        As for :class:`LaplaceClassifier`.

    Attributes
    ----------
    estimator_, net_ : object
        The fitted form of ``estimator``, and the skorch net in it.
    noise_ : ndarray of shape (n_targets,)
        The noise's standard deviation; its root mean square over the training rows, if it varies.
    noise_model_ : {"constant", "heteroscedastic"}
        Whether it does.
    prior_precision_, log_marginal_likelihood_ : float
        The prior precision arrived at, and the log evidence there, in the target's units.
    subset_of_weights_, hessian_structure_ : str
        The settings in use.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklaplace import LaplaceRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = LaplaceRegressor().fit(X[:300], y[:300])
    >>> low, high = model.predict_interval(X[300:], coverage=0.9).T
    >>> bool(((low <= y[300:]) & (y[300:] <= high)).mean() > 0.85)
    True
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        subset_of_weights: str = "auto",
        hessian_structure: str = "auto",
        curvature: str = "ggn",
        prior_precision: float | str = "auto",
        noise: Any = "auto",
        last_layer_name: str | None = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.subset_of_weights = subset_of_weights
        self.hessian_structure = hessian_structure
        self.curvature = curvature
        self.prior_precision = prior_precision
        self.noise = noise
        self.last_layer_name = last_layer_name
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _infer(self, problem: Problem) -> None:
        approximation, scale = self._choose(problem), self._targets.scale
        estimated, likelihood = isinstance(self.noise, str), None
        if estimated and self.prior_precision == "marglik" and self.noise != "heteroscedastic":
            noise = evidence_noise(problem, approximation)
        else:
            noise, likelihood = resolve_noise(problem, self.noise, scale)
        at = self._approximate(
            problem, approximation, noise, fit_noise=estimated, likelihood=likelihood
        )
        self._set_noise(noise.scaled(at.noise), problem)
        self._evidence_to_target_units()

    def _extend(self, problem: Problem) -> None:
        count, earlier = self._curvature.count, self.noise_**2 / self._hyperparameters.noise
        at = self._add_curvature(problem, fit_noise=isinstance(self.noise, str))
        self._set_noise(cast(Noise, self._folded).scaled(at.noise), problem)
        share = count / self._curvature.count
        self.noise_ = np.sqrt(share * at.noise * earlier + (1 - share) * self.noise_**2)
        self._evidence_to_target_units()

    def _evidence_to_target_units(self) -> None:
        logs = float(np.log(self._targets.scale).sum())
        self.log_marginal_likelihood_ -= self._curvature.count * logs
