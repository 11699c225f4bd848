"""The Laplace approximation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from sklearn.frozen import FrozenEstimator

from sklaplace._base.classifier import GaussianClassifier
from sklaplace._base.estimator import Inference
from sklaplace._base.incremental import IncrementalEstimator
from sklaplace._base.regressor import GaussianRegressor
from sklaplace._checks import check_option, check_positive_or
from sklaplace._likelihoods.base import Likelihood, LikelihoodEstimate, Scorer
from sklaplace._methods.laplace.approximation import Approximation, choose
from sklaplace._methods.laplace.evidence import Hyperparameters, log_evidence, maximize_evidence
from sklaplace._methods.laplace.noise import covering_residuals, evidence_noise
from sklaplace._methods.laplace.posterior import LaplacePosterior, cache_key
from sklaplace._methods.laplace.structures import STRUCTURES
from sklaplace._methods.laplace.subsets import check_subset, require_builtin_layers
from sklaplace._training.context import FitContext


class _Laplace(IncrementalEstimator):
    subset_of_weights: Any
    hessian_structure: str
    curvature: Any
    prior_precision: Any
    last_layer_name: Any

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if isinstance(names := check_subset(self.subset_of_weights), tuple):
            require_builtin_layers(self._net(), names)
        check_option("hessian_structure", self.hessian_structure, ("auto", *STRUCTURES))
        check_option("curvature", self.curvature, ("ggn", "ef"))
        check_positive_or("prior_precision", self.prior_precision, ("auto", "marglik", "nll"))

    def _choose(self, context: FitContext) -> Approximation:
        settings = check_subset(self.subset_of_weights), self.hessian_structure, self.curvature
        return choose(context, *settings, growing=isinstance(self.estimator, FrozenEstimator))

    def _inspect(self, context: FitContext) -> None:
        named = self.last_layer_name is not None or self.hessian_structure != "auto"
        if named or self.subset_of_weights not in ("auto", "all"):
            self._choose(context)

    def _infer(self, context: FitContext) -> Inference:
        approximation = self._choose(context)
        likelihood, fit_noise, cross_validated = self._estimate_likelihood(context)
        key = cache_key(approximation, likelihood)
        posterior = LaplacePosterior(
            context.network,
            approximation.curvature(context, likelihood, key),
            likelihood,
            key,
            approximation,
            n_rows=len(context.training),
            fit_noise=fit_noise,
        )
        return self._conclude(context, posterior, self._tune(context, posterior, cross_validated))

    def _infer_more(self, context: FitContext) -> Inference:
        posterior: Any = self._model.posterior.update(context)
        if context.validation is not None or self._uses_evidence(posterior):
            return self._conclude(context, posterior, self._tune(context, posterior))
        given = fixed_prior(self.prior_precision)
        self._warn_if_tuned_on_few("the noise" if given else "the prior precision")
        at = replace(posterior.at, prior=given or posterior.at.prior)
        if not posterior.fit_noise:
            return self._conclude(context, posterior, at)
        # No target's noise is less than its mean squared error on all the rows so far.
        curvature, model = posterior.curvature, cast(Any, self._model)
        misfit = posterior.likelihood.level.new_tensor(curvature.misfit)
        levels = (misfit / curvature.count).clamp_min(at.noise)
        if model.noise.name != "flexible":  # A mixture has a size of its own.
            at = replace(at, noise=float(levels.min()))
        found = self._conclude(context, posterior, at)
        return found._replace(likelihood=posterior.likelihood.scaled(levels))

    def _retune(self, context: FitContext, posterior: Any, scorer: Scorer) -> Inference | None:
        if not isinstance(self.prior_precision, str) or self._uses_evidence(posterior):
            return None
        anchor = None
        if self.prior_precision == "auto":
            anchor = maximize_evidence(posterior.curvature, fit_noise=True).prior
        return self._describe(context, posterior.retuned(context, scorer, anchor))

    def _uses_evidence(self, posterior: LaplacePosterior) -> bool:
        """Tell whether no held-out rows are needed: the evidence decides, or nothing is open."""
        given = fixed_prior(self.prior_precision)
        return self.prior_precision == "marglik" or bool(given and not posterior.fit_noise)

    def _tune(
        self, context: FitContext, posterior: LaplacePosterior, local: Likelihood | None = None
    ) -> Hyperparameters:
        prior, fit_noise, anchor = fixed_prior(self.prior_precision), posterior.fit_noise, None
        if self._uses_evidence(posterior):
            return maximize_evidence(posterior.curvature, prior=prior, fit_noise=fit_noise)
        if self.prior_precision == "auto":
            anchor = maximize_evidence(posterior.curvature, fit_noise=fit_noise).prior
        at = posterior.tune(context, local, prior=prior, fit_noise=fit_noise, anchor=anchor)
        return covering_residuals(at, posterior, context) if fit_noise else at

    def _conclude(
        self, context: FitContext, posterior: LaplacePosterior, at: Hyperparameters
    ) -> Inference:
        return self._describe(context, posterior.with_hyperparameters(at, context))

    def _describe(self, context: FitContext, posterior: LaplacePosterior) -> Inference:
        """Set the fitted attributes, and return the posterior with the likelihood that it is at."""
        curvature, approximation, at = posterior.curvature, posterior.approximation, posterior.at
        subset = approximation.subset
        self.subset_of_weights_ = subset if isinstance(subset, str) else list(subset)
        self.hessian_structure_ = approximation.structure
        self.prior_precision_ = at.prior
        units = curvature.count * context.trained.targets.log_scale
        self.log_marginal_likelihood_ = log_evidence(curvature, at) - units
        return Inference(context, posterior, posterior.likelihood.scaled(at.noise))


def fixed_prior(prior_precision: Any) -> float | None:
    """Return the prior precision, or ``None`` if it is to be tuned."""
    return None if isinstance(prior_precision, str) else float(prior_precision)


class LaplaceClassifier(_Laplace, GaussianClassifier):
    """A neural network classifier with a Gaussian posterior around its trained weights.

    Parameters
    ----------
    estimator : skorch net, FrozenEstimator or None, default=None
        A net to clone and train, a frozen one to use as it is, or ``None`` for
        :class:`~sklaplace.nets.TabularNetClassifier`.
    subset_of_weights : {"auto", "last_layer", "all"} or list of str, default="auto"
        The weights under the posterior. ``"auto"`` takes all of them where that is cheap. A list
        names submodules, as ``named_modules()`` does, and takes every weight in them, with or
        without ``requires_grad``. A built-in net has ``"first"``, ``"second"`` and ``"last"``.
    hessian_structure : {"auto", "full", "lowrank", "kron", "diag"}, default="auto"
        The whole curvature, all of it within some hundreds of directions, a Kronecker product
        for each layer, or the diagonal. ``"auto"`` takes the first of these that is compact and
        suits the task, and keeps no training rows.
    curvature : {"ggn", "ef"}, default="ggn"
        The generalised Gauss-Newton matrix, or the empirical Fisher.
    prior_precision : float or {"auto", "marglik", "nll"}, default="auto"
        The precision of the weights' prior; the larger, the closer to the plain network.
        ``"marglik"`` maximises the evidence, and ``"nll"`` minimises the out-of-sample negative
        log-likelihood. ``"auto"`` is ``"nll"``, leaning to the evidence where the rows cannot tell.
    link : {"auto", "probit", "centered_probit", "mc"}, default="auto"
        How the logits' Gaussian becomes probabilities. ``"auto"`` is ``"centered_probit"``, which
        ignores variance that moves all logits together, as the softmax does. Under
        ``prior_precision="auto"`` it also has intercepts, so that doubt keeps the classes' rates.
    n_mc_samples : int, default=512
        Samples for ``link="mc"`` and for the mutual information.
    ood_score : {"confidence", "entropy", "mutual_information", "variance"}, default="confidence"
        What ``score_samples`` is based on.
    last_layer_name : str, default=None
        The submodule to take for the last layer, where none is found or another is wanted. It may
        be of any type. With it, ``subset_of_weights="auto"`` is ``"last_layer"``.
    class_weight : dict, "balanced" or None, default=None
        Multiplies ``sample_weight`` by class, in training and in all tuning, ``X_val`` included.
        ``"balanced"`` gives each class the same total. The probabilities are then those of a
        population with that mix of classes, not of yours. A weight counts as that many rows, so
        one above 1 narrows the posterior. Over a frozen net it must be ``None``.
    cv : int, splitter, list of splits or None, default=None
        How ``fit`` holds rows out for all its tuning: ``TimeSeriesSplit()`` for later dates, or
        :class:`~sklaplace.model_selection.ClusterSplit` for unfamiliar rows. An integer means that
        many shuffled folds, of whole ``groups`` if there are any. A built-in net still trains on
        all the rows; a net of your own trains once: on the last split, or on folds joined to
        leave out about a fifth of the rows.
    random_state : int, RandomState or None, default=0
        Seeds training and sampling. Without an integer, training is not cached.
    memory : "auto", path, joblib.Memory or None, default="auto"
        Where trained networks and their curvature are cached: in this process, on disk, or nowhere.
        ``"auto"`` reuses a net that has code of your own only within one search.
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
    subset_of_weights_, hessian_structure_, link_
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
        subset_of_weights: str | Sequence[str] = "auto",
        hessian_structure: str = "auto",
        curvature: str = "ggn",
        prior_precision: float | str = "auto",
        link: str = "auto",
        n_mc_samples: int = 512,
        ood_score: str = "confidence",
        last_layer_name: str | None = None,
        class_weight: Any = None,
        cv: Any = None,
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
        self.class_weight = class_weight
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose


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
    last_layer_name, cv, random_state, memory, verbose
        As for :class:`LaplaceClassifier`.
    distribution : {"auto", "normal", "flexible"}, default="auto"
        The noise's shape. ``"flexible"`` learns skew, tails and modes from the held-out errors.
        ``"auto"`` does so where a Gaussian does worse, unless ``noise`` is a number.
    target_bounds : "auto", None, (low, high) or list of pairs, default="auto"
        What the target cannot pass, with ``None`` for an open end: ``(0, None)`` for a cost.
        ``"auto"`` takes a bound only on evidence, and none if ``distribution="normal"``.
    drop_wild_targets : bool, default=True
        Leave out, with a warning, the rows whose target is a lone absurd value or a placeholder
        such as −9999. ``False`` here, or on any estimator inside this one, keeps every row.

    Attributes
    ----------
    estimator_, net_ : object
        The fitted form of ``estimator``, and the skorch net in it.
    noise_ : ndarray of shape (n_targets,)
        The noise's standard deviation. If it varies, its root mean square over the training rows
        or, under a mixture, over the held-out rows.
    noise_model_ : {"constant", "heteroscedastic"}
        Whether it does.
    prior_precision_, log_marginal_likelihood_ : float
        The prior precision arrived at, and the log evidence there, in the target's units.
    subset_of_weights_, hessian_structure_
        The settings in use.
    distribution_, target_bounds_
        The noise's shape (``"normal"``, ``"flexible"``, or ``"student"`` on few rows), and the
        bounds in force. Counts under ``PoissonNLLLoss`` get ``"poisson"``, or ``"negative
        binomial"`` if they are overdispersed.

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
        subset_of_weights: str | Sequence[str] = "auto",
        hessian_structure: str = "auto",
        curvature: str = "ggn",
        prior_precision: float | str = "auto",
        noise: Any = "auto",
        last_layer_name: str | None = None,
        distribution: str = "auto",
        target_bounds: Any = "auto",
        drop_wild_targets: bool = True,
        cv: Any = None,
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
        self.distribution = distribution
        self.target_bounds = target_bounds
        self.drop_wild_targets = drop_wild_targets
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _estimate_likelihood(self, context: FitContext) -> LikelihoodEstimate:
        constant = isinstance(self.noise, str) and self.noise != "heteroscedastic"
        if constant and self.prior_precision == "marglik" and not self._takes_counts(context):
            return LikelihoodEstimate(evidence_noise(context, self._choose(context)), True)
        return super()._estimate_likelihood(context)
