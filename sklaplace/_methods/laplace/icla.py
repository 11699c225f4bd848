"""The identity curvature Laplace approximation (Zhdanov, Dereka and Kolesnikov, 2312.10464)."""

import math
from typing import Any

from sklaplace._base.classifier import GaussianClassifier
from sklaplace._base.estimator import Inference
from sklaplace._base.incremental import IncrementalEstimator
from sklaplace._base.shared_error import StandIn
from sklaplace._checks import check_option, check_positive_or
from sklaplace._likelihoods.categorical import Link
from sklaplace._methods.laplace.curvature import Curvature
from sklaplace._methods.laplace.estimators import fixed_prior
from sklaplace._methods.laplace.evidence import (
    Hyperparameters,
    identity_prior,
    log_evidence,
    maximize_evidence,
)
from sklaplace._methods.laplace.posterior import DIAGONAL_FISHER, IdentityPosterior, cache_key
from sklaplace._methods.laplace.structures import Flat
from sklaplace._network.layout import find_layout
from sklaplace._training.context import FitContext


class ICLAClassifier(IncrementalEstimator, GaussianClassifier):
    """A last-layer Laplace approximation that keeps the prior's covariance, I/λ.

    Every logit has variance (‖φ(x)‖² + 1)/λ, where φ is what the last layer receives. It is the
    cheapest posterior. At the paper's λ it gives up calibration for the detection of outliers.

    Parameters
    ----------
    estimator : skorch net, FrozenEstimator or None, default=None
        A net to clone and train, a frozen one to use as it is, or ``None`` for
        :class:`~sklaplace.nets.TabularNetClassifier`.
    prior_precision : float or {"auto", "marglik", "nll"}, default="auto"
        λ. ``"nll"`` minimises the out-of-sample negative log-likelihood, and ``"auto"`` does so
        while leaning to the evidence where the rows cannot tell. ``"marglik"`` is the paper's: it
        maximises the evidence, needs no held-out rows, and can leave probabilities far too flat.
    tuning_curvature : {"ef", "identity"}, default="ef"
        What stands for the curvature in the evidence: the diagonal empirical Fisher, which takes
        one pass over the data, or the identity, which takes none.
    link : {"auto", "probit", "centered_probit", "mc"}, default="auto"
        How the logits' Gaussian becomes probabilities. ``"auto"`` is ``"probit"``. Under
        ``prior_precision="auto"`` it also has intercepts, so that doubt keeps the classes' rates.
    n_mc_samples, ood_score, last_layer_name, class_weight, cv, random_state, memory, verbose
        As for :class:`LaplaceClassifier`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in the order of the probabilities.
    estimator_, net_ : object
        The fitted form of ``estimator``, and the skorch net in it.
    prior_precision_ : float
        The λ arrived at.
    log_marginal_likelihood_ : float
        The log evidence there. With ``tuning_curvature="identity"`` it leaves out the data's
        log-likelihood, which does not depend on λ and would take a pass over the data.
    link_ : str
        The link in use.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace import ICLAClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> ICLAClassifier().fit(X, y).predict(X[[0, 60, 120]])
    array([0, 1, 2])
    """

    _default_link: Link = "probit"

    def __init__(
        self,
        estimator: Any = None,
        *,
        prior_precision: float | str = "auto",
        tuning_curvature: str = "ef",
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
        self.prior_precision = prior_precision
        self.tuning_curvature = tuning_curvature
        self.link = link
        self.n_mc_samples = n_mc_samples
        self.ood_score = ood_score
        self.last_layer_name = last_layer_name
        self.class_weight = class_weight
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_positive_or("prior_precision", self.prior_precision, ("auto", "marglik", "nll"))
        check_option("tuning_curvature", self.tuning_curvature, ("ef", "identity"))

    def _inspect(self, context: FitContext) -> None:
        find_layout(context.network, "last_layer", context.sample)

    def _stand_in(self) -> StandIn:
        """Untuned, the identity needs no pass over the rows, and none is made."""
        found = super()._stand_in()
        return None if self.tuning_curvature == "identity" and found == "training rows" else found

    def _infer(self, context: FitContext) -> Inference:
        network, fisher = context.network, None
        likelihood = self._estimate_likelihood(context).model
        if self.tuning_curvature == "ef":
            key = cache_key(DIAGONAL_FISHER, likelihood)
            fisher = DIAGONAL_FISHER.curvature(context, likelihood, key)
            layout = fisher.structure.layout
        else:  # Not through the cache, whose key would read all the rows.
            layout = find_layout(network, "last_layer", context.sample)
        flat = Curvature(Flat(layout, network.device))
        posterior = IdentityPosterior(network, flat, likelihood, "flat", fisher)
        return self._conclude(context, posterior, self._tune(context, posterior))

    def _infer_more(self, context: FitContext) -> Inference:
        posterior: Any = self._model.posterior.update(context)
        if context.validation is not None or not self._keeps_prior():
            return self._conclude(context, posterior, self._tune(context, posterior))
        self._warn_if_tuned_on_few("the prior precision")
        return self._conclude(context, posterior, posterior.at)

    def _tune(self, context: FitContext, posterior: IdentityPosterior) -> Hyperparameters:
        if self.prior_precision == "nll":
            return posterior.tune(context)
        given, layout = fixed_prior(self.prior_precision), posterior.curvature.structure.layout
        if posterior.fisher is not None:
            at = maximize_evidence(posterior.fisher, prior=given)
        else:
            at = Hyperparameters(given or identity_prior(layout.size, layout.squared_norm))
        return posterior.tune(context, anchor=at.prior) if self.prior_precision == "auto" else at

    def _conclude(
        self, context: FitContext, posterior: IdentityPosterior, at: Hyperparameters
    ) -> Inference:
        """Set the fitted attributes, and return the posterior at ``at``."""
        layout = posterior.curvature.structure.layout
        self.prior_precision_ = at.prior
        self.log_marginal_likelihood_ = (
            log_evidence(posterior.fisher, at)
            if posterior.fisher is not None
            else -0.5 * (at.prior * layout.squared_norm + layout.size * math.log1p(1 / at.prior))
        )
        return Inference(context, posterior.with_hyperparameters(at, context), posterior.likelihood)
