"""What a predictive distribution of regression targets gives a user."""

from typing import Any, ClassVar

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from sklaplace._base.estimator import GaussianEstimator, Latent, Uncertainty
from sklaplace._base.noise import estimate_noise, training_likelihood
from sklaplace._base.wrapper import prediction
from sklaplace._checks import (
    check_fraction,
    check_numbers_or,
)
from sklaplace._data.targets import Values
from sklaplace._likelihoods.base import Likelihood, LikelihoodEstimate
from sklaplace._likelihoods.distributions import Distribution, NormalDistribution
from sklaplace._training.problem import Problem
from sklaplace.nets import TabularNetRegressor


class DistributionRegressor(RegressorMixin):
    """The predictions of every regressor, from one model or from a mixture of several.

    With one target, flat or as a column, they are ``(n_samples,)``; with several,
    ``(n_samples, n_targets)``.
    """

    __metadata_request__predict: ClassVar = {"return_std": True}

    def _distribution(self, X: Any) -> Distribution:
        """Return the predictive distribution, in the targets' units."""
        raise NotImplementedError

    def _mean(self, X: Any) -> np.ndarray:
        """Return its mean, at less cost."""
        raise NotImplementedError

    def _latent(self, X: Any) -> Latent:
        """Return the noise-free target's moments."""
        raise NotImplementedError

    def _targets(self) -> Values:
        """Return what is known of the training targets."""
        raise NotImplementedError

    @prediction
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the predictive mean and, with ``return_std``, its standard deviation.

        The deviation includes the noise, and is in the target's units.
        """
        if not return_std:
            return _shaped(self._mean(X))
        distribution = self._distribution(X)
        return _shaped(distribution.mean()), _shaped(distribution.std())

    @prediction
    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Return the central interval that holds the target with probability ``coverage``.

        The result is ``(n_samples, 2)``, or ``(n_samples, n_targets, 2)``: lower ends, then upper.
        """
        check_fraction("coverage", coverage)
        return _shaped(np.stack(distribution_of(self, X).interval(coverage), axis=-1))

    @prediction
    def predict_latent(self, X: Any) -> Latent:
        """Return the noise-free target's ``mean`` and ``variance``: ``(n_samples, n_targets)``."""
        return self._latent(X)

    @prediction
    def predict_uncertainty(self, X: Any) -> Uncertainty:
        """Split the predictive variance into noise (``aleatoric``) and the rest (``epistemic``)."""
        aleatoric, epistemic = map(_shaped, self._distribution(X).variances())
        return Uncertainty(aleatoric + epistemic, aleatoric, epistemic)

    @prediction
    def score_samples(self, X: Any) -> np.ndarray:
        """Return how much each row is like the training data; higher is more alike.

        That is minus the latent standard deviation, as a share of the target's deviation in
        training, averaged over the targets.
        """
        return -(np.sqrt(self._latent(X).variance) / self._targets().deviation).mean(axis=1)


class GaussianRegressor(DistributionRegressor, GaussianEstimator):
    """The likelihood that all Gaussian regressors share, and their model's predictions."""

    noise: Any
    _builtin_type = TabularNetRegressor

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_numbers_or("noise", self.noise, ("auto", "constant", "heteroscedastic"), zero=False)

    def _estimate_likelihood(self, problem: Problem) -> LikelihoodEstimate:
        return estimate_noise(problem, self.noise)

    def _training_likelihood(self, problem: Problem) -> Likelihood:
        return training_likelihood(problem)

    def _distribution(self, X: Any) -> Distribution:
        return self._model.distribution(X)

    def _mean(self, X: Any) -> np.ndarray:
        outputs = self._model.posterior.means(self._model.trained.encode(X))
        return self._targets().decode(outputs.cpu().numpy())

    def _latent(self, X: Any) -> Latent:
        (mean, variance), targets = self._model.latent(X), self._targets()
        return Latent(targets.decode(mean), variance * targets.scale**2)

    def _targets(self) -> Values:
        return self._model.trained.targets

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def distribution_of(regressor: Any, X: Any) -> Distribution:
    """Return the model's distribution, or a Gaussian where a subclass has changed ``predict``."""
    own = regressor._distribution(X) if isinstance(regressor, DistributionRegressor) else None
    if own is not None and type(regressor).predict is DistributionRegressor.predict:
        return own
    mean, std = (
        np.reshape(part, (len(part), -1)) for part in regressor.predict(X, return_std=True)
    )
    if own is not None and np.array_equal([mean, std], [own.mean(), own.std()]):
        return own
    latent = 0 * std if own is None else np.minimum(own.variances()[1], std**2)
    return NormalDistribution(mean, std**2 - latent, latent)


def _shaped(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1] == 1 else values
