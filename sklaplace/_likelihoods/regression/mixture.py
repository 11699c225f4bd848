"""Noise of any shape: a mixture of Gaussians that a small network gives each row."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from sklaplace._data.encoding import COUNTS, WITHOUT_COUNTS
from sklaplace._likelihoods.factor_search import best_factor
from sklaplace._likelihoods.regression.censored import censored_moments
from sklaplace._likelihoods.regression.distributions import NormalDistribution
from sklaplace._likelihoods.regression.mixture_network import Columns, MixtureNetwork
from sklaplace._likelihoods.regression.mixture_training import train
from sklaplace._likelihoods.regression.noise_model import (
    Components,
    Covariates,
    HeldOutTarget,
    NoiseModel,
)
from sklaplace._likelihoods.regression.support import Support
from sklaplace._saving.tags import saved


@saved("noise_model.mixture")
@dataclass(frozen=True)
class MixtureNoise(NoiseModel):
    """The network's mixture for the error, with the latent variance inside each component.

    The network learns the shape of whole held-out errors, which include the model's own. So its
    components' variances are multiplied by ``level``, which is tuned with the latent variance in
    place. The two then share the error between them, and neither counts it twice.

    Attributes
    ----------
    columns
        How the network reads the table, if it does.
    tail_weight, tail_width
        One more component stands for an error larger than any of the n seen. It has the weight
        1/n, and is so many times as wide as the mixture: five, or as many as the largest error.
    usual_means
        Towards a bound that no target reached, the end of all but 1% of the held-out means.
        Beyond it a row keeps the noise of that edge.
    most_tilt
        How far the mixture may be tilted to give the noise a mean of zero, in its own deviations.
        At zero, it keeps whatever bias the errors show.
    takeover
        The power in ``with_latent``.
    unseen_stretch
        Multiplies the noise of a row with a value that training never saw. The network reads that
        cell as blank, which would make the row look ordinary and often narrow its interval.
    deviation
        The noise's root mean square over the held-out rows.
    """

    network: MixtureNetwork
    columns: Columns | None
    level: float
    tail_weight: float
    tail_width: float
    usual_means: tuple[float, float]
    most_tilt: float = 1.0
    takeover: float = 4.0
    unseen_stretch: float = 1.2
    deviation: float = 0.0
    name = "flexible"

    @classmethod
    def learnt(
        cls, held_out: HeldOutTarget, seed: int, *, varying: bool, centred: bool
    ) -> "MixtureNoise":
        """Train the network. Unless it is ``varying``, all rows get the same mixture."""
        table, n_rows = held_out.covariates.table, len(held_out.y)
        columns = None if table is None else Columns.of(table[:, WITHOUT_COUNTS])
        features = _features(n_rows, columns, held_out.covariates)
        network = train(features, held_out, seed, varying=varying)
        mean = held_out.gaussian.loc
        centre, spread = _centre_and_spread(network(features, mean, held_out.fold))
        largest = np.max(abs(held_out.y - mean - centre[:, 0]) / spread[:, 0], initial=5.0)
        y, support = held_out.y, held_out.support
        low, high = np.quantile(mean, [0.01, 0.99]).tolist()
        low = low if -np.inf < support.low < y.min() else -np.inf
        high = high if y.max() < support.high < np.inf else np.inf
        noise = cls(
            network, columns, held_out.shrinkage**2, 1 / n_rows, float(largest), (low, high)
        )
        return noise if centred else replace(noise, most_tilt=0.0)

    @property
    def is_biased(self) -> bool:
        return not self.most_tilt

    def fit(self, held_out: HeldOutTarget) -> "MixtureNoise":
        crossed, gaussian = self.cross_validated(held_out), held_out.gaussian

        def loss(factor: float) -> float:
            mixture = with_latent(
                _scaled(crossed.noise, factor), gaussian.latent, crossed.inside, self.takeover
            )
            return -float(held_out.weights @ held_out.log_likelihood(mixture))

        factor = best_factor(loss, 1e-4, 10, n_grid=2, tolerance=1e-2)
        variance = _moments(_scaled(crossed.noise, factor), held_out.support)[1]
        deviation = float(np.average(variance, weights=held_out.weights)) ** 0.5
        return replace(self, level=self.level * factor, deviation=deviation)

    def predictive(
        self, gaussian: NormalDistribution, covariates: Covariates, support: Support
    ) -> Components:
        noise = self._noise(gaussian.loc, covariates, support)
        if self.columns is not None and covariates.table is not None:
            unseen = covariates.table[:, COUNTS].any(1, keepdims=True)
            noise = _stretched(noise, np.where(unseen, self.unseen_stretch, 1), support)
        return with_latent(noise, gaussian.latent, mass_inside(noise, support), self.takeover)

    def cross_validated(self, held_out: HeldOutTarget) -> "CrossValidatedMixture":
        gaussian = held_out.gaussian
        noise = self._noise(gaussian.loc, held_out.covariates, held_out.support, held_out.fold)
        return CrossValidatedMixture(
            noise, mass_inside(noise, held_out.support), self.takeover, gaussian.noise
        )

    def bias(self, mean: np.ndarray, covariates: Covariates, support: Support) -> np.ndarray:
        if not self.is_biased:
            return super().bias(mean, covariates, support)
        return _moments(self._noise(mean, covariates, support), support)[0] - mean

    def _noise(
        self,
        mean: np.ndarray,
        covariates: Covariates,
        support: Support,
        member: np.ndarray | None = None,
    ) -> Components:
        """Return the mixture with no latent variance: all the members', or each row's own."""
        features = _features(len(mean), self.columns, covariates)
        weights, errors, scale = fitted = self.network(features, mean, member)
        centre, spread = _centre_and_spread(fitted)
        # Centring the edge's noise on a mean that is far nearer to a bound would pile it up there.
        usual = mean.clip(*self.usual_means)
        mixture = Components(
            np.hstack([weights * (1 - self.tail_weight), np.full_like(centre, self.tail_weight)]),
            usual[:, None] + np.hstack([errors, centre]),
            np.hstack([scale, self.tail_width * spread]) * self.level**0.5,
        )
        if not self.is_biased:
            mixture = centred(mixture, usual, support, self.most_tilt)
        return mixture._replace(loc=mixture.loc + (mean - usual)[:, None])


@dataclass(frozen=True)
class CrossValidatedMixture(NoiseModel):
    """The held-out rows' ``noise``, each row's from the member that did not train on it.

    Its variances follow the Gaussian noise as tuning moves that from ``reference``.
    """

    noise: Components
    inside: np.ndarray
    takeover: float
    reference: np.ndarray
    name = "flexible"

    def fit(self, held_out: HeldOutTarget) -> "CrossValidatedMixture":
        """Do nothing: it serves only to score the rows."""
        return self

    def predictive(
        self, gaussian: NormalDistribution, covariates: Covariates, support: Support
    ) -> Components:
        factor = (gaussian.noise / self.reference)[:, None]
        return with_latent(_scaled(self.noise, factor), gaussian.latent, self.inside, self.takeover)


def with_latent(
    noise: Components, latent: np.ndarray, inside: np.ndarray | float, power: float
) -> Components:
    """Add the latent variance v to a mixture's own.

    A component of variance s² takes the share (p s²/s̄² + q)/(1 + q) of it. Here p is its mass
    ``inside`` the bounds, s̄² is the weighted mean of the s², and q = (v/s̄²)^``power``. While v is
    small the components grow in proportion, so a narrow peak stays narrow, and mass on a bound
    stays there. When it is large each takes all of it, and the result is the posterior's Gaussian.
    """
    squares, v = noise.scale**2, latent[:, None]
    within = (noise.weights * squares).sum(1, keepdims=True)
    q = (v / within).clip(max=1e30) ** power
    return noise._replace(scale=np.sqrt(squares + v * ((inside * squares / within + q) / (1 + q))))


def mass_inside(mixture: Components, support: Support) -> np.ndarray:
    """Return each component's chance of giving a target that is on neither bound."""
    low, high = support.low + support.whole / 2, support.high - support.whole / 2
    return ndtr((high - mixture.loc) / mixture.scale) - ndtr((low - mixture.loc) / mixture.scale)


def centred(mixture: Components, mean: np.ndarray, support: Support, most: float) -> Components:
    """Return the mixture nearest to this one, in KL divergence, whose targets have that ``mean``.

    That is its density times exp(θy), which is again a mixture of Gaussians. The wide components
    move most, as they decide the mean and the errors say least about them. θ is found by the secant
    method, and is at ``most`` so many times the reciprocal of the mixture's deviation.
    """
    (weights, loc, scale), (centre, spread) = mixture, _centre_and_spread(mixture)
    offsets, unit = loc - centre, spread[:, 0]
    logs, mean = np.log(weights.clip(1e-300)), mean.clip(support.low, support.high)

    def tilted(rows: np.ndarray, tilt: np.ndarray) -> Components:
        theta = (tilt / unit[rows])[:, None]
        shift = theta * scale[rows] ** 2
        exponents = logs[rows] + theta * (offsets[rows] + shift / 2)
        shares = np.exp(exponents - exponents.max(1, keepdims=True))
        return Components(shares / shares.sum(1, keepdims=True), loc[rows] + shift, scale[rows])

    every = rows = np.arange(len(mean))
    tilts, (found, variance) = np.zeros(len(mean)), _moments(mixture, support)
    tilt, excess, slope = tilts.copy(), found - mean, variance / unit
    low, high = tilt - 2 * most, tilt + 2 * most  # Wider than the limit, so that it can be reached.
    for _ in range(30):
        low, high = np.where(excess < 0, tilt, low), np.where(excess > 0, tilt, high)
        with np.errstate(all="ignore"):
            guess = (tilt - excess / slope).clip(-most, most)
        # After an overshoot the secant is so steep that it would stall far from the root.
        stalled = (abs(guess - tilt) < 1e-3) & (abs(excess) > 1e-2 * unit[rows])
        guess = np.where(
            (low < guess) & (guess < high) & ~stalled, guess, ((low + high) / 2).clip(-most, most)
        )
        going = (abs(guess - tilt) > 1e-5) & (excess != 0)
        tilts[rows] = np.where(excess != 0, guess, tilt)
        if not going.any():
            break
        rows, before, tilt, last, low, high = (
            part[going] for part in (rows, tilt, guess, excess, low, high)
        )
        excess = _moments(tilted(rows, tilt), support)[0] - mean[rows]
        slope = (excess - last) / (tilt - before)
    return tilted(every, tilts)


def _centre_and_spread(mixture: Components) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's mean and deviation before any clipping, as columns."""
    weights, loc, scale = mixture
    centre = (weights * loc).sum(1, keepdims=True)
    return centre, np.sqrt((weights * ((loc - centre) ** 2 + scale**2)).sum(1, keepdims=True))


def _moments(mixture: Components, support: Support) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's mean and variance, once it is clipped and rounded."""
    means, variances = censored_moments(mixture.loc, mixture.scale, support)
    mean = (mixture.weights * means).sum(1)
    return mean, (mixture.weights * (variances + (means - mean[:, None]) ** 2)).sum(1)


def _scaled(mixture: Components, factor: np.ndarray | float) -> Components:
    """Multiply the components' variances."""
    return mixture._replace(scale=mixture.scale * np.sqrt(factor))


def _stretched(mixture: Components, factor: np.ndarray, support: Support) -> Components:
    """Stretch a mixture about its peak: the precision-weighted mean of its components."""
    weights, loc, scale = mixture
    precision = weights * (scale.min(1, keepdims=True) / scale) ** 2
    peak = np.average(loc, 1, precision, keepdims=True).clip(support.low, support.high)
    return Components(weights, loc + (factor - 1) * (loc - peak), factor * scale)


def _features(n_rows: int, columns: Columns | None, covariates: Covariates) -> np.ndarray:
    table, ratio = covariates
    parts = [
        np.empty((n_rows, 0))
        if columns is None or table is None
        else columns(table[:, WITHOUT_COUNTS])
    ]
    return np.column_stack(parts if ratio is None else [*parts, np.log(ratio) / 2])
