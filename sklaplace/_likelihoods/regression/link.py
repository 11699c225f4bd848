"""The mean link: from a regression network's outputs to the means of its scaled targets."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._saving.tags import saved

_SHARP_KNEE = 1e-3
#: A rate is on a log link up to at most this many times its mean.
_HIGHEST_KNEE = 10


@saved("link.identity")
@dataclass(frozen=True, eq=False)
class MeanLink:
    """The identity, and the contract of other links. Targets are on the last axis."""

    def __call__(self, outputs: Tensor) -> Tensor:
        """Return the means."""
        return outputs

    def inverse(self, means: np.ndarray) -> np.ndarray:
        """Return the outputs that give these means."""
        return means

    def slope(self, outputs: Tensor) -> Tensor:
        """Return the derivative of each mean in its output."""
        return torch.ones_like(outputs)

    def variance(self, latent: Gaussian) -> Tensor:
        """Return how far the means vary, in mean square, under a Gaussian over the outputs."""
        return latent.variance

    def equivalent_variance(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """Return the variance of the outputs that would matter as much as this noise does."""
        return noise

    def step_to_total(
        self, outputs: Tensor, change: Tensor, weights: Tensor, total: Tensor
    ) -> Tensor:
        """Return each target's multiple of ``change`` at which its means have that total."""
        step = torch.zeros_like(total)
        for _ in range(12):  # A link is convex, so Newton's method converges.
            moved = outputs + step * change
            step -= (weights @ self(moved) - total) / (weights @ (self.slope(moved) * change))
        return step


class CurvedLink(MeanLink):
    """A link that keeps the means of the ``positive`` targets above zero."""

    positive: Any

    def variance(self, latent: Gaussian) -> Tensor:
        """Use the three-point Gauss-Hermite rule.

        The slope alone would make a row certain wherever its mean is near zero, however doubtful
        its output. This rule is exact for a line, and for a ramp when the variance is large.
        """
        step = math.sqrt(3) * latent.variance.sqrt()
        middle, above, below = self(latent.mean + torch.stack([0 * step, step, -step]))
        return ((above - middle).square() + (below - middle).square()) / 6


@saved("link.log")
@dataclass(frozen=True, eq=False)
class LogLink(CurvedLink):
    """mean = exp(output). Beyond any count, at the ``ceiling``, it goes on as a line."""

    ceiling: float = 80.0
    positive = True

    def __call__(self, outputs: Tensor) -> Tensor:
        return self.slope(outputs) * (1 + (outputs - self.ceiling).relu())

    def slope(self, outputs: Tensor) -> Tensor:
        return outputs.clamp_max(self.ceiling).exp()

    def equivalent_variance(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return (noise / self(outputs).square().clamp_min(1e-300)).clamp_max(1)


@saved("link.softplus")
@dataclass(frozen=True, eq=False)
class SoftplusLink(CurvedLink):
    """mean = ``knee`` · log(1 + exp(``shift`` + ``gain`` · output)), for the ``positive`` targets.

    Below the knee it is a log link, so effects multiply and errors are relative. Above it, it is
    linear, so means do not explode and RGPR's variance still grows as a power. The other targets
    keep the identity. Each attribute has one value a target.
    """

    positive: np.ndarray
    knee: np.ndarray
    shift: np.ndarray
    gain: np.ndarray

    @classmethod
    def of(
        cls, targets: np.ndarray, weights: np.ndarray, positive: np.ndarray, additive: np.ndarray
    ) -> "SoftplusLink":
        """Let outputs of zero give the targets' mean, and outputs of unit size their spread.

        The knee is the size-biased mean E[y²]/E[y], times the share of targets above zero, which
        puts it near the largest means. For an ``additive`` target it is next to zero instead, so
        that the link is a line which stops there.
        """
        y = np.where(positive, targets.clip(0), 1.0)
        mean, square, above = (np.average(v, axis=0, weights=weights) for v in (y, y**2, y > 0))
        knee = np.where(additive, _SHARP_KNEE * mean, above * square / mean)
        spread = np.where(additive, 1, mean * np.sqrt(np.log(square / mean**2).clip(0)))
        return cls._through(positive, mean, knee, spread)

    @classmethod
    def of_rates(
        cls, targets: np.ndarray, weights: np.ndarray, positive: np.ndarray, additive: np.ndarray
    ) -> "SoftplusLink":
        """Do the same for rates, whose spread may be nearly all noise, and so is capped."""
        y = np.where(positive, targets.clip(0), 1.0)
        mean, square = (np.average(v, axis=0, weights=weights) for v in (y, y**2))
        knee = mean * np.where(additive, _SHARP_KNEE, (square / mean**2).clip(max=_HIGHEST_KNEE))
        spread = np.where(additive, 1, mean * np.sqrt(np.log(square / mean**2).clip(0, 1)))
        return cls._through(positive, mean, knee, spread)

    @classmethod
    def _through(
        cls, positive: np.ndarray, mean: np.ndarray, knee: np.ndarray, spread: np.ndarray
    ) -> "SoftplusLink":
        """Return the link that has the value ``mean`` and the slope ``spread`` at zero."""
        slope = -np.expm1(-mean / knee)  # That of log(1 + exp(x)) where the link gives the mean.
        return cls(positive, knee, mean / knee + np.log(slope), spread / (knee * slope))

    def __call__(self, outputs: Tensor) -> Tensor:
        positive, knee, shift, gain = self._tensors(outputs)
        means = knee * F.softplus(torch.addcmul(shift, gain, outputs), threshold=40)
        return means if self.positive.all() else means.where(positive, outputs)

    def inverse(self, means: np.ndarray) -> np.ndarray:
        scaled = (means / self.knee).clip(1e-300)
        outputs = (scaled + np.log(-np.expm1(-scaled)) - self.shift) / self.gain.clip(1e-300)
        return np.where(self.positive, outputs, means)

    def slope(self, outputs: Tensor) -> Tensor:
        positive, knee, shift, gain = self._tensors(outputs)
        slopes = knee * gain * torch.addcmul(shift, gain, outputs).sigmoid()
        return slopes if self.positive.all() else slopes.where(positive, 1.0)

    def variance(self, latent: Gaussian) -> Tensor:
        """Take at least what the ramp under the softplus gives, which is exact for a Gaussian.

        The three points all miss the ramp once the output lies two deviations below the knee.
        """
        positive, knee, shift, gain = self._tensors(latent.mean)
        deviation = (gain * latent.variance.sqrt()).clamp_min(1e-150)
        z = (F.logsigmoid(torch.addcmul(shift, gain, latent.mean)) / deviation).clamp_min(-40)
        density = (-0.5 * z * z).exp() / math.sqrt(2 * math.pi)
        moment = (z * z + 1) * torch.special.erfc(-z / math.sqrt(2)) / 2 + z * density
        return super().variance(latent).maximum(positive * moment * (knee * deviation).square())

    def equivalent_variance(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """Divide the noise by the squared slope, counting at most the mean's square as noise.

        An error as large as a positive mean matters, however noisy the target is.
        """
        matters = noise.minimum(self(outputs).square()).where(self._tensors(outputs)[0], noise)
        return matters / self.slope(outputs).square().clamp_min(1e-300)

    def _tensors(self, like: Tensor) -> list[Tensor]:
        """Return the four attributes on the device of ``like``, copying them there only once."""
        if like.device not in self._on_device:
            arrays = self.positive, self.knee, self.shift, self.gain
            with torch.inference_mode(False):
                self._on_device[like.device] = [torch.tensor(a, device=like.device) for a in arrays]
        return self._on_device[like.device]

    @cached_property
    def _on_device(self) -> dict[torch.device, list[Tensor]]:
        return {}


IDENTITY = MeanLink()
