"""From a latent Gaussian and a mixture for the noise to the predictive distribution."""

from dataclasses import dataclass

import numpy as np

from sklaplace._data.encoding import WITHOUT_COUNTS
from sklaplace._data.targets import Values
from sklaplace._likelihoods.censored import CensoredMixture, censored_moments
from sklaplace._likelihoods.distributions import NormalDistribution
from sklaplace._likelihoods.flexible.features import Columns
from sklaplace._likelihoods.flexible.network import Components, MixtureNetwork
from sklaplace._likelihoods.noise import LogLinear
from sklaplace._likelihoods.support import Support
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved

_TAIL_WIDTH, _MOST_TILTED = 5.0, 10.0


@saved("flexible.widening")
@dataclass(frozen=True)
class Widening:
    """How a mixture that was fitted to held-out errors takes in the latent variance v.

    Those errors already hold the model's ordinary error, so adding all of v would count it twice.
    Nothing is added until v reaches u, which is ``threshold`` times the mixture's variance. From
    there it is v − u²/v, and so all of v far from the data.

    Attributes
    ----------
    factor
        The final network's errors over the held-out ones. It shrinks the mixture first, towards its
        narrow components: a spike is where it is, however well the mean is known.
    tail
        The weight of one more, wide component, for an error larger than any that was seen.
    """

    factor: float
    threshold: float
    tail: float

    def errors(self, fitted: Components) -> Components:
        """Return the mixture for the errors of an ordinary row."""
        weights, loc, scale = fitted
        centre, variance = _moments(fitted)
        sharpness = weights / scale**2
        peak = (sharpness * loc).sum(1, keepdims=True) / sharpness.sum(1, keepdims=True)
        return Components(
            np.hstack([weights * (1 - self.tail), np.full_like(centre, self.tail)]),
            self.factor * np.hstack([loc, centre]) + (1 - self.factor) * peak,
            self.factor * np.hstack([scale, _TAIL_WIDTH * np.sqrt(variance)]),
        )

    def widened(
        self, errors: Components, noise: np.ndarray, latent: np.ndarray
    ) -> tuple[Components, np.ndarray]:
        """Add the latent variance, and return the epistemic share of the total.

        While little is added, each component grows in proportion, so that a spike stays a spike.
        """
        (weights, loc, scale), variance = errors, variance_of(errors)
        usual = np.minimum(self.threshold * variance, latent)
        added = latent - usual * (usual / np.where(latent > 0, latent, 1))
        squares, within = scale**2, (weights * scale**2).sum(1)
        grown = added[:, None] * ((squares + added[:, None]) / (within + added)[:, None])
        # The model's ordinary error blurs every component, so it cannot exceed the narrow ones.
        ordinary = latent / (latent + noise) / (weights / squares).sum(1)
        share = (added + ordinary) / (added + variance)
        return Components(weights, loc, np.sqrt(squares + grown)), share


@saved("flexible.noise")
@dataclass(frozen=True)
class FlexibleNoise:
    """One target's noise, in its own units.

    Attributes
    ----------
    tilt
        Moves weight to the higher components, or the lower, so that predictions add up.
    deviation
        The noise's root mean square over the held-out rows.
    reads_columns
        Whether it takes the table's columns, where the ``Shape`` has them.
    """

    network: MixtureNetwork
    widening: Widening
    tilt: float
    deviation: float
    reads_columns: bool = True

    @property
    def varies(self) -> bool:
        """Whether it depends on the row."""
        return self.network.warp.low < self.network.warp.high or len(self.network.centre) > 1

    def components(
        self, features: np.ndarray, normal: NormalDistribution, support: Support
    ) -> tuple[Components, np.ndarray]:
        """Return the target's mixture, and the epistemic share of its variance."""
        errors = self.widening.errors(self.network(features, normal.loc))
        weights = tilted(errors.weights, self.tilt * heights(errors, normal.loc, support))
        (_, loc, scale), share = self.widening.widened(
            errors._replace(weights=weights), normal.noise, normal.latent
        )
        return Components(weights, normal.loc[:, None] + loc, scale), share


@saved("flexible.shape")
@dataclass(frozen=True)
class Shape:
    """What replaces a regressor's Gaussian prediction, where that does not suit the targets.

    Attributes
    ----------
    noises
        For each target, its noise, or ``None`` where that is Gaussian.
    columns, noise_ratio
        What the noises read beside the predicted mean, if anything: the encoded table, and the
        Gaussian noise's variance over its usual level.
    """

    support: Support
    noises: tuple[FlexibleNoise | None, ...]
    columns: Columns | None
    noise_ratio: LogLinear | None

    @staticmethod
    def gaussian(support: Support) -> "Shape":
        """Return the shape that keeps every target's Gaussian, within a support."""
        return Shape(support, (None,) * len(support.low), None, None)

    @property
    def layer_names(self) -> tuple[str, ...]:
        """The activations that ``predictive`` reads."""
        return () if self.noise_ratio is None else self.noise_ratio.features.layer_names

    @property
    def memory_per_row(self) -> int:
        """Roughly how many numbers ``predictive`` holds for each row."""
        return 600 + 200 * len(self.noises)

    def predictive(
        self, batch: Batch, normal: NormalDistribution, units: Values
    ) -> CensoredMixture:
        """Return a batch's distribution, in the targets' units, given its Gaussian one."""
        normal = in_units(normal, units)
        table = (
            None
            if self.columns is None
            else self.columns(batch.rows.array(batch.part)[:, WITHOUT_COUNTS])
        )
        ratio = None if self.noise_ratio is None else self.noise_ratio.of_batch(batch).cpu().numpy()
        found = []
        for j, noise in enumerate(self.noises):
            own = one_target(normal, j)
            if noise is None:
                loc, scale = own.loc[:, None], own.std()[:, None]
                found.append((Components(1 + 0 * loc, loc, scale), own.latent / scale[:, 0] ** 2))
            else:
                columns = table if noise.reads_columns else None
                features = noise_inputs(len(own.loc), columns, ratio, j)
                found.append(noise.components(features, own, self.support[j]))
        size = max(mixture.weights.shape[1] for mixture, _ in found)
        weights, loc, scale = np.stack([_padded(mixture, size) for mixture, _ in found], axis=2)
        shares = np.column_stack([share for _, share in found])
        return CensoredMixture(weights, loc, scale, shares, self.support)


def in_units(normal: NormalDistribution, units: Values) -> NormalDistribution:
    """Go from the outputs' units to the targets'."""
    square = units.scale**2
    return NormalDistribution(
        units.decode(normal.loc), normal.noise * square, normal.latent * square
    )


def one_target(normal: NormalDistribution, j: int) -> NormalDistribution:
    """Return one target's Gaussians, as flat arrays."""
    return NormalDistribution(normal.loc[:, j], normal.noise[:, j], normal.latent[:, j])


def noise_inputs(n: int, table: np.ndarray | None, ratio: np.ndarray | None, j: int) -> np.ndarray:
    """Return the features of target ``j``'s mixture network."""
    parts = [np.empty((n, 0)) if table is None else table]
    return np.column_stack(parts if ratio is None else [*parts, np.log(ratio[:, j]) / 2])


def heights(errors: Components, predicted: np.ndarray, support: Support) -> np.ndarray:
    """Return how far each component's mean lies above its mixture's, in standard deviations."""
    bounds = Support(support.low, support.high, np.array(False))
    means, _ = censored_moments(predicted[:, None] + errors.loc, errors.scale, bounds)
    above = means - (errors.weights * means).sum(1, keepdims=True)
    return (above / np.sqrt(_moments(errors)[1])).clip(-_MOST_TILTED, _MOST_TILTED)


def tilted(weights: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """Multiply weights by exp(``logs``), and make them sum to 1 again."""
    weights = weights * np.exp(logs)
    return weights / weights.sum(1, keepdims=True)


def variance_of(mixture: Components) -> np.ndarray:
    """Return each row's variance, before any clipping or rounding."""
    return _moments(mixture)[1][:, 0]


def _moments(mixture: Components) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance, as columns."""
    weights, loc, scale = mixture
    mean = (weights * loc).sum(1, keepdims=True)
    return mean, (weights * (scale**2 + (loc - mean) ** 2)).sum(1, keepdims=True)


def _padded(mixture: Components, size: int) -> np.ndarray:
    """Split a lone Gaussian into equal components, to stand beside a larger mixture."""
    n_copies = size // mixture.weights.shape[1]
    return np.tile(mixture._replace(weights=mixture.weights / n_copies), n_copies)
