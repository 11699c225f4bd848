"""What a Gaussian over regression outputs gives a user."""

from typing import Any, ClassVar

import numpy as np
from scipy.special import ndtri
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from sklaplace._base.estimator import GaussianEstimator, Latent, Uncertainty
from sklaplace._base.problem import Problem
from sklaplace._base.targets import Values
from sklaplace._checks import check_coverage, check_numbers_or
from sklaplace._data.partitions import by_partition
from sklaplace._likelihoods.noise import Noise
from sklaplace.nets import TabularNetRegressor


class GaussianRegressor(RegressorMixin, GaussianEstimator):
    """The predictions that all Gaussian regressors share.

    With one target, flat or as a column, they are ``(n_samples,)``; with several,
    ``(n_samples, n_targets)``.
    """

    noise: Any
    _likelihood: Noise
    _targets: Values
    _target_type = Values
    _builtin_type = TabularNetRegressor

    __metadata_request__predict: ClassVar = {"return_std": True}

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_numbers_or("noise", self.noise, ("auto", "constant", "heteroscedastic"), zero=False)

    def _start(self, problem: Problem) -> None:
        """Do nothing: the noise is fitted together with the method, which calls ``_set_noise``."""

    def _set_noise(self, noise: Noise, problem: Problem) -> None:
        self._likelihood = noise
        self.noise_model_ = "constant" if noise.shape is None else "heteroscedastic"
        network, training, variance = problem.network, problem.training, noise.level
        if noise.shape is not None:
            total = training.sum(lambda part: noise.at(network, part.rows).variance)
            variance = total / training.weights.sum()
        self.noise_ = variance.sqrt().cpu().numpy() * self._targets.scale

    def _parts(self, X: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the mean, the noise variance and the latent variance, in the outputs' units."""
        rows = self._rows(X)
        mean, variance = self._moments(rows)
        noise = self._likelihood.at(self._adapter.network, rows).variance
        return mean, noise.cpu().numpy(), variance

    def _in_target_units(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * self._targets.scale + self._targets.offset

    @by_partition
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the predictive mean and, with ``return_std``, its standard deviation.

        The deviation includes the noise, and is in the target's units.
        """
        if not return_std:
            rows = self._rows(X)
            with self._working():
                return _shaped(self._in_target_units(self._means(rows).cpu().numpy()))
        mean, noise, variance = self._parts(X)
        deviation = np.sqrt(noise + variance) * self._targets.scale
        return _shaped(self._in_target_units(mean)), _shaped(deviation)

    @by_partition
    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Return the central interval that holds the target with probability ``coverage``.

        The result is ``(n_samples, 2)``, or ``(n_samples, n_targets, 2)``: lower ends, then upper.
        """
        check_coverage(coverage)
        mean, deviation = self.predict(X, return_std=True)
        half = -ndtri((1 - coverage) / 2) * deviation
        return np.stack([mean - half, mean + half], axis=-1)

    @by_partition
    def predict_latent(self, X: Any) -> Latent:
        """Return the noise-free target's ``mean`` and ``variance``: ``(n_samples, n_targets)``."""
        mean, variance = self._moments(self._rows(X))
        return Latent(self._in_target_units(mean), variance * self._targets.scale**2)

    @by_partition
    def predict_uncertainty(self, X: Any) -> Uncertainty:
        """Split the predictive variance into noise (``aleatoric``) and the rest (``epistemic``)."""
        _, noise, variance = self._parts(X)
        aleatoric, epistemic = (_shaped(v * self._targets.scale**2) for v in (noise, variance))
        return Uncertainty(aleatoric + epistemic, aleatoric, epistemic)

    @by_partition
    def score_samples(self, X: Any) -> np.ndarray:
        """Return how much each row is like the training data; higher is more alike.

        That is minus the latent standard deviation, as a share of the target's deviation in
        training, averaged over the targets.
        """
        deviation = np.sqrt(self._moments(self._rows(X)).variance) * self._targets.scale
        return -(deviation / self._targets.deviation).mean(axis=1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _shaped(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1] == 1 else values
