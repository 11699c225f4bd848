"""A model seen through its correction. Every prediction of a recalibrated estimator starts here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sklaplace._base.model import Model
from sklaplace._base.rates import RateModel
from sklaplace._base.regression_model import Pair, Regression, RegressionModel
from sklaplace._likelihoods.categorical import ClassDistribution
from sklaplace._likelihoods.gaussian import View
from sklaplace._likelihoods.links import entropy
from sklaplace._likelihoods.recalibration.classes import ClassCorrection
from sklaplace._likelihoods.recalibration.targets import Forecast, TargetCorrection
from sklaplace._likelihoods.regression.distributions import Distribution


class _Moments(NamedTuple):
    """Some rows' means, before and after the correction, and the parts of their variance.

    The model's own deviations are multiplied by ``gain``. ``level`` is the deviation of the error
    in the correction itself, which all rows share.
    """

    before: np.ndarray
    mean: np.ndarray
    aleatoric: np.ndarray
    epistemic: np.ndarray
    gain: np.ndarray
    level: np.ndarray


@dataclass(frozen=True)
class RecalibratedRegression(Regression):
    """``model`` may be an ensemble. ``first`` is its first member, or else the model itself."""

    model: Regression
    first: RegressionModel
    correction: TargetCorrection

    def forecast(self, X: Any, means: np.ndarray | None = None) -> Forecast:
        """Return what the model says before the correction, given any ``means`` already known.

        A user's own net may have a bias that the distribution allows for, but ``predict`` does not.
        """
        found = self.model.predict_distribution(X)
        if not self.first.trained.encoding.raw:
            means = found.mean()
        return Forecast(found, self.model.predict(X) if means is None else means, self._exposure(X))

    def predict(self, X: Any) -> np.ndarray:
        return self._corrected(self.model.predict(X), self._exposure(X))

    def predict_distribution(self, X: Any) -> Distribution:
        return self.correction.distribution(self.forecast(X))

    def predict_latent(self, X: Any) -> Pair:
        found = self._moments(X)
        return found.mean, found.epistemic

    def standardized_latent(self, X: Any) -> Pair:
        """Return the model's: new labels do not change which rows are like the training rows."""
        return self.model.standardized_latent(X)

    def predict_variances(self, X: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        found = self._moments(X)
        return found.mean, found.aleatoric, found.epistemic

    def latent_covariance(self, X: Any) -> np.ndarray:
        found, covariance = self._moments(X), self.model.latent_covariance(X)
        for own, gain, level in zip(covariance, found.gain.T, found.level.T, strict=True):
            own *= gain
            own *= gain[:, None]
            own += np.outer(level, level)
        return covariance

    def sample_latent(self, X: Any, count: int, rng: np.random.Generator) -> np.ndarray:
        found, draws = self._moments(X), self.model.sample_latent(X, count, rng)
        draws -= found.before
        draws *= found.gain
        for draw in draws:
            draw += found.mean + found.level * rng.standard_normal(draw.shape[1])
        limits = self.first.noise.limits
        return draws.clip(limits.low, limits.high, out=draws)

    def _exposure(self, X: Any) -> np.ndarray:
        return self.first._exposure(X) if isinstance(self.first, RateModel) else np.ones((1, 1))

    def _corrected(self, means: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        """Move no mean past a bound. That of a user's own net may be there already."""
        limits = self.first.noise.limits
        ends = np.minimum(limits.low, means), np.maximum(limits.high, means)
        return self.correction.means(means, exposure).clip(*ends)

    def _moments(self, X: Any) -> _Moments:
        """Take the variance from the corrected distribution, and divide it into its parts."""
        correction, (means, aleatoric, epistemic) = self.correction, self.model.predict_variances(X)
        forecast = self.forecast(X, means)
        total, plain = (
            it.distribution(forecast).var() for it in (correction, correction.without_width())
        )
        # Counts and spikes do not take all of the width, so measure how much they took.
        factor = correction.factor(forecast.centre, forecast.exposure)
        square = factor**2 * total / np.where(plain > 0, plain, np.inf)
        total = total + square * (aleatoric + epistemic - forecast.distribution.var()).clip(0)
        shared = correction.level_deviation(total) ** 2
        own = np.minimum(square * epistemic, total - shared)
        gain = np.sqrt(own / np.where(epistemic > 0, epistemic, np.inf))
        mean, noise = self._corrected(means, forecast.exposure), total - shared - own
        return _Moments(means, mean, noise, own + shared, gain, np.sqrt(shared))


@dataclass(frozen=True)
class RecalibratedClassifier:
    """It has those of a ``Model``'s methods that a classifier predicts with."""

    model: Model
    correction: ClassCorrection

    def gather(self, X: Any, view: View, read: Callable[[Any], Sequence[Tensor]]) -> list[Any]:
        """Let ``read`` see corrected distributions."""
        return self.model.gather(X, view, lambda each: read(_Classes(each, self.correction)))

    def latent(self, X: Any) -> list[np.ndarray]:
        """Return the mean and the variance of the logits."""
        mean, variance = self.model.latent(X)
        return [self.correction.logits(mean), self.correction.power**2 * variance]

    def means(self, X: Any) -> np.ndarray:
        """Return those means alone."""
        return self.correction.logits(self.model.means(X))

    def deviations(self, X: Any, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the logits less their means."""
        draws = self.model.deviations(X, count, rng)
        return np.multiply(draws, self.correction.power, out=draws)


@dataclass(frozen=True)
class _Classes:
    """A ``ClassDistribution``, corrected. Each part of the entropy keeps its share."""

    before: ClassDistribution
    correction: ClassCorrection

    @property
    def latent(self) -> Any:
        latent, power = self.before.latent, self.correction.power
        mean = latent.mean.new_tensor(self.correction.logits(latent.mean.cpu().numpy()))
        return type(latent)(mean, power**2 * latent.covariance, latent.view)

    def log_probabilities(self) -> Tensor:
        return self._corrected(self.before.log_probabilities())

    def uncertainty(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        logs, before, _, epistemic = self.before.uncertainty()
        logs, share = self._corrected(logs), epistemic / before.clamp_min(1e-300)
        total = entropy(logs)
        return logs, total, total - total * share, total * share

    def _corrected(self, logs: Tensor) -> Tensor:
        return logs.new_tensor(self.correction(logs.cpu().numpy()))
