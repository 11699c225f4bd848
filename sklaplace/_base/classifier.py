"""What a Gaussian over logits gives a user."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from sklaplace._base.base_rates import keeping_base_rates
from sklaplace._base.class_intervals import ClassIntervalsMixin
from sklaplace._base.estimator import GaussianEstimator, Latent, Uncertainty
from sklaplace._base.latent import LatentMixin
from sklaplace._base.model import Model
from sklaplace._base.recalibration import RecalibratesClasses
from sklaplace._base.wrapper import prediction
from sklaplace._checks import check_count, check_option, is_auto
from sklaplace._data.fit_data import FitData
from sklaplace._data.partitions import by_partition
from sklaplace._likelihoods.base import LikelihoodEstimate
from sklaplace._likelihoods.categorical import Categorical, ClassDistribution, Link
from sklaplace._likelihoods.links import entropy, normal_draws
from sklaplace._scoring import ClassifierMixin
from sklaplace._training.context import FitContext
from sklaplace.nets import TabularNetClassifier

_LINKS = ("auto", "probit", "centered_probit", "mc")
SCORES = ("confidence", "entropy", "mutual_information", "variance")
_SIZES_OF_DOUBT = ("prior_precision", "covariance_scale")


class GaussianClassifier(
    ClassifierMixin, RecalibratesClasses, ClassIntervalsMixin, LatentMixin, GaussianEstimator
):
    """The likelihood and the predictions that all Gaussian classifiers share."""

    link: Any
    n_mc_samples: int
    ood_score: str
    classes_: np.ndarray

    _builtin_type = TabularNetClassifier
    _default_link: Link = "centered_probit"

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_option("link", self.link, _LINKS)
        check_count("n_mc_samples", self.n_mc_samples)
        check_option("ood_score", self.ood_score, SCORES)

    def _estimate_likelihood(self, context: FitContext) -> LikelihoodEstimate:
        link, network = self._default_link if self.link == "auto" else self.link, context.network
        draws = normal_draws(
            int(self.n_mc_samples), network.n_outputs, context.seed, network.device
        )
        return LikelihoodEstimate(Categorical(link, draws))

    def _keeps_rates(self) -> bool:
        """Tell whether the link has intercepts. A named link or setting asks for the textbook's."""
        tuned = any(is_auto(getattr(self, name, None)) for name in _SIZES_OF_DOUBT)
        return tuned and self.link == "auto"

    def _finish(self, model: Model, context: FitContext, data: FitData) -> Model:
        return keeping_base_rates(model, context) if self._keeps_rates() else model

    def _finish_more(self, model: Model, context: FitContext, data: FitData) -> Model:
        if self._keeps_rates() and context.validation is None:
            return replace(model, likelihood=self._model.likelihood)
        return self._finish(model, context, data)

    def _score_name(self) -> str:
        return self.ood_score

    @prediction
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithms of ``predict_proba``, which stay finite where it underflows."""
        view = self._model.likelihood.view
        return self._predictor.gather(X, view, lambda each: [each.log_probabilities()])[0]

    @by_partition
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return class probabilities, ``(n_samples, n_classes)``, in the order of ``classes_``."""
        logs = self.predict_log_proba(X)
        return np.exp(logs, out=logs)

    @by_partition
    def predict(self, X: Any) -> np.ndarray:
        """Return each row's most probable class."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    @prediction
    def predict_latent(self, X: Any) -> Latent:
        """Return the ``mean`` and ``variance`` of the logits, each ``(n_samples, n_logits)``."""
        return Latent(*self._predictor.latent(X))

    @prediction
    def predict_uncertainty(self, X: Any) -> Uncertainty:
        """Split each row's predictive entropy, in nats, into its two sources.

        ``total`` is the entropy of ``predict_proba``. Samples of the logits decide which share of
        it is ``epistemic`` (the mutual information) and which ``aleatoric`` (the expected entropy).
        """
        return Uncertainty(*self._predictor.gather(X, "joint", lambda each: each.uncertainty()[1:]))

    @prediction
    def score_samples(self, X: Any) -> np.ndarray:
        """Return how much each row is like the training data; higher is more alike.

        By ``ood_score``, that is the top probability, or minus one of: the entropy, the mutual
        information, and the logits' mean variance.
        """
        model, name = self._predictor, self._score_name()
        check_option("ood_score", name, SCORES)
        if name == "mutual_information":
            return -self.predict_uncertainty(X).epistemic
        if name == "variance":
            return model.gather(X, "marginal", lambda each: [-each.latent.variance.mean(1)])[0]

        def score(each: ClassDistribution) -> list[Tensor]:
            logs = each.log_probabilities()
            return [-entropy(logs) if name == "entropy" else logs.amax(1).exp()]

        return model.gather(X, self._model.likelihood.view, score)[0]
