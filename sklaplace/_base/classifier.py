"""What a Gaussian over logits gives a user."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin

from sklaplace._base.estimator import GaussianEstimator, Latent, Uncertainty
from sklaplace._base.problem import Problem
from sklaplace._base.targets import Labels
from sklaplace._checks import check_count, check_option
from sklaplace._data.partitions import by_partition
from sklaplace._data.rows import Rows
from sklaplace._likelihoods.base import Categorical, Link
from sklaplace._likelihoods.links import entropy, normal_draws
from sklaplace.nets import TabularNetClassifier

_LINKS = ("auto", "probit", "centered_probit", "mc")
_SCORES = ("confidence", "entropy", "mutual_information", "variance")


class GaussianClassifier(ClassifierMixin, GaussianEstimator):
    """The predictions that all Gaussian classifiers share."""

    link: Any
    n_mc_samples: int
    ood_score: str
    _likelihood: Categorical
    _target_type = Labels
    _builtin_type = TabularNetClassifier
    _default_link: Link = "centered_probit"

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_option("link", self.link, _LINKS)
        check_count("n_mc_samples", self.n_mc_samples)
        check_option("ood_score", self.ood_score, _SCORES)

    def _start(self, problem: Problem) -> None:
        self.classes_ = self._targets.classes
        self.link_: Link = self._default_link if self.link == "auto" else self.link
        size, device = problem.network.n_outputs, self._adapter.device
        draws = normal_draws(int(self.n_mc_samples), size, problem.seed, device)
        self._likelihood = Categorical(self.link_, draws)

    def _score_name(self) -> str:
        return self.ood_score

    @by_partition
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithms of ``predict_proba``, which stay finite where it underflows."""
        rows = self._rows(X)
        return self._collect(rows, self._likelihood.view, self._likelihood.log_probabilities)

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

    @by_partition
    def predict_latent(self, X: Any) -> Latent:
        """Return the ``mean`` and ``variance`` of the logits, each ``(n_samples, n_logits)``."""
        return self._moments(self._rows(X))

    @by_partition
    def predict_uncertainty(self, X: Any) -> Uncertainty:
        """Split each row's predictive entropy, in nats, into its two sources.

        ``total`` is the entropy of ``predict_proba``. Samples of the logits decide which share of
        it is ``epistemic`` (the mutual information) and which ``aleatoric`` (the expected entropy).
        """
        return self._uncertainty(self._rows(X))

    def _entropy(self, rows: Rows) -> np.ndarray:
        likelihood = self._likelihood
        return self._collect(
            rows, likelihood.view, lambda latent: entropy(likelihood.log_probabilities(latent))
        )

    def _uncertainty(self, rows: Rows) -> Uncertainty:
        total = self._entropy(rows)
        epistemic = total * self._collect(rows, "joint", self._likelihood.epistemic_share)
        return Uncertainty(total, total - epistemic, epistemic)

    @by_partition
    def score_samples(self, X: Any) -> np.ndarray:
        """Return how much each row is like the training data; higher is more alike.

        By ``ood_score``, that is the top probability, or minus one of: the entropy, the mutual
        information, and the logits' mean variance.
        """
        rows, name = self._rows(X), self._score_name()
        check_option("ood_score", name, _SCORES)
        if name == "entropy":
            return -self._entropy(rows)
        if name == "mutual_information":
            return -self._uncertainty(rows).epistemic
        if name == "variance":
            return self._collect(rows, "marginal", lambda latent: -latent.variance.mean(1))
        likelihood = self._likelihood
        return self._collect(
            rows, likelihood.view, lambda latent: likelihood.log_probabilities(latent).amax(1).exp()
        )
