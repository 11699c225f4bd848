"""The likelihood of a network whose outputs are rates, and its targets' distribution.

Its examples have rates for targets, y/t, and count t / ``usual`` times. Under a variance that is
in proportion to t, that is the same fit as a GLM's with the offset log t.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sklaplace._data.examples import Examples
from sklaplace._data.rows import Rows
from sklaplace._data.targets import Values
from sklaplace._likelihoods.base import LikelihoodModel
from sklaplace._likelihoods.gaussian import Gaussian
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._likelihoods.regression.accrual import Accrual, Exposed, Observed
from sklaplace._likelihoods.regression.censored import censored_moments
from sklaplace._likelihoods.regression.distributions import Distribution
from sklaplace._likelihoods.regression.link import MeanLink
from sklaplace._likelihoods.regression.normal import Normal
from sklaplace._likelihoods.regression.support import Support
from sklaplace._network.network import Network
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved


@saved("likelihood.rates")
@dataclass(frozen=True)
class Rates(LikelihoodModel):
    """Each target accrues at the rate that ``link`` and ``units`` make of the network's output.

    The curvature is that of the quasi-likelihood: a Gaussian with the accrual's variance.

    Attributes
    ----------
    usual
        The exposure of an example of weight one.
    typical
        The mean exposure of the row that a moment of the total exposure falls in: Σt² / Σt. The
        noise that persists has that much time to add up.
    """

    accruals: tuple[Accrual, ...]
    link: MeanLink
    units: Values
    usual: float
    typical: float

    @property
    def name(self) -> str:
        """What ``distribution_`` calls it. Of several, amounts come first and the normal last."""
        names = [it.name for it in self.accruals]
        return min(names, key=("compound poisson", "negative binomial", "poisson", "normal").index)

    @property
    def support(self) -> Support:
        """The values that the targets can take."""
        families = np.array([it.family for it in self.accruals])
        low = np.where(families == "normal", -np.inf, 0.0)
        return Support(low, np.full(len(low), np.inf), families == "counts")

    def at(self, network: Network, rows: Rows) -> Normal:
        return self._normal(network.outputs(rows))

    def of_batch(self, batch: Batch) -> Normal:
        return self._normal(batch.recording.outputs().double())

    def of_held_out(self, network: Network, held_out: HeldOut) -> Normal:
        variance = self._normal(held_out.outputs).variance
        return HeldOutRates(variance, self.link, rates=self, held_out=held_out)

    def is_proportional(self, n_outputs: int) -> bool:
        return n_outputs == 1

    def attributes(self, targets: Any) -> dict[str, Any]:
        variances = [sum(it.variances(np.array(it.usual_rate), 1.0)) for it in self.accruals]
        varies = any(it.power for it in self.accruals)
        return {
            "noise_": np.sqrt(variances),
            "noise_model_": "heteroscedastic" if varies else "constant",
        }

    def exposed(
        self, rates: np.ndarray, variances: np.ndarray, exposure: np.ndarray
    ) -> list[Exposed]:
        """Return each target's rows, from ``(n, k)`` Gaussians that are clipped like any mean.

        A rate that cannot be negative is taken to be at least its deviation. Or else great doubt
        would pile all the mass at zero, and the intervals of the strangest rows would be empty.
        """
        bounds = self.support.continuous()
        with np.errstate(over="ignore"):
            doubt = censored_moments(rates, np.sqrt(variances).clip(1e-100), bounds)[1]
        rates = np.where(bounds.bounded, np.maximum(rates, np.sqrt(doubt)), rates)
        return [Exposed(rates[:, j], doubt[:, j], exposure) for j in range(rates.shape[1])]

    def observed(self, held_out: HeldOut) -> list[Observed]:
        """Return each target's held-out rows, in its own units and over their own exposures."""
        examples, latent, units = held_out.examples, held_out.latent, self.units
        parts = self.link(latent.mean), self.link.variance(latent), examples.targets
        rates, variances, y = torch.stack(parts).cpu().numpy()
        exposure = exposure_of(examples)
        rows = self.exposed(units.decode(rates), variances * units.scale**2, exposure)
        y, weights = units.decode(y) * exposure[:, None], examples.weights.cpu().numpy()
        y = np.where(np.isclose(y, y.round(), 1e-12, 0), y.round(), y)  # Undo the division's error.
        weights = weights * self.usual / exposure
        weights = weights / min(weights.mean(), 1)  # However small its weight, a row is one.
        shrinkage = np.broadcast_to(held_out.shrinkage, len(rows)).tolist()
        return [Observed(own, y[:, j], weights, shrinkage[j]) for j, own in enumerate(rows)]

    def standardized_errors(
        self, held_out: HeldOut
    ) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray], np.ndarray]:
        """Return errors over deviations, the targets and means, and weights without exposure."""
        seen = self.observed(held_out)
        found = [it.predictive(own.rows) for it, own in zip(self.accruals, seen, strict=True)]
        parts = [(own.y, it.mean(), it.std()) for it, own in zip(found, seen, strict=True)]
        y, mean, std = np.stack(parts, axis=-1)
        return (y - mean) / std, (y, mean), seen[0].weights

    def information(self, exposure: np.ndarray) -> np.ndarray:
        """Return what rows tell of a usual rate, beside a row of the usual exposure: ``(n, k)``."""

        def precision(accrual: Accrual, exposure: Any) -> Any:
            periods, persistent = accrual.variances(np.array(accrual.usual_rate), 1.0)
            return exposure / (periods + persistent * exposure)

        return np.column_stack(
            [precision(it, exposure) / precision(it, self.usual) for it in self.accruals]
        )

    def _normal(self, outputs: Tensor) -> Normal:
        offset, scale = map(outputs.new_tensor, (self.units.offset, self.units.scale))
        rates = offset + scale * self.link(outputs)
        each = [
            torch.add(*it.variances(rates[:, j], self.typical))
            for j, it in enumerate(self.accruals)
        ]
        return Normal(torch.stack(each, 1) / (self.typical * self.usual * scale**2), self.link)


def exposure_of(examples: Examples) -> np.ndarray:
    """Return the exposures of examples that have them."""
    assert examples.exposure is not None
    return examples.exposure.cpu().numpy()


@dataclass(frozen=True, kw_only=True)
class HeldOutRates(Normal):
    """The held-out rows' likelihood under the distribution that a user gets."""

    rates: Rates
    held_out: HeldOut

    def loss(self, latent: Gaussian, targets: Tensor) -> Tensor:
        """Return it for a weight of one, as a row's weight has its exposure in it."""
        seen = self.rates.observed(replace(self.held_out, latent=latent))
        logs = sum(map(Accrual.log_likelihood, self.rates.accruals, seen))
        return -targets.new_tensor(logs * self.rates.usual / seen[0].rows.exposure)


@dataclass(frozen=True)
class Accrued(Distribution):
    """Each target's flat distribution, side by side. The ``idle`` rows are zero for certain."""

    targets: Sequence[Distribution]
    idle: np.ndarray

    def mean(self) -> np.ndarray:
        return self._joined([it.mean() for it in self.targets], 0)

    def var(self) -> np.ndarray:
        return self._joined([it.var() for it in self.targets], 0)

    def cdf(self, y: Any) -> np.ndarray:
        return self._ask("cdf", y, np.greater_equal(y, 0))

    def sf(self, y: Any) -> np.ndarray:
        return self._ask("sf", y, np.less(y, 0))

    def ppf(self, q: Any) -> np.ndarray:
        return self._ask("ppf", q, 0)

    def isf(self, q: Any) -> np.ndarray:
        return self._ask("isf", q, 0)

    def log_density(self, y: Any) -> np.ndarray:
        """Return it, or for an idle row the log-mass, as there is nothing else to score."""
        return self._ask("log_density", y, _log_point(y))

    def log_mass(self, y: Any) -> np.ndarray:
        return self._ask("log_mass", y, _log_point(y))

    def logpdf(self, y: Any) -> np.ndarray:
        return self._ask("logpdf", y, _log_point(y))

    def sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return self._joined([it.sample(size, rng) for it in self.targets], 0)

    def _ask(self, method: str, values: Any, of_idle: Any) -> np.ndarray:
        shape = np.broadcast_shapes(np.shape(values), (len(self.idle), len(self.targets)))
        columns = np.moveaxis(np.broadcast_to(values, shape), -1, 0)
        pairs = zip(self.targets, columns, strict=True)
        return self._joined([getattr(it, method)(own) for it, own in pairs], of_idle)

    def _joined(self, columns: list[np.ndarray], of_idle: Any) -> np.ndarray:
        return np.where(self.idle[:, None], of_idle, np.stack(columns, -1))


def _log_point(y: Any) -> np.ndarray:
    return np.where(np.equal(y, 0), 0.0, -np.inf)
