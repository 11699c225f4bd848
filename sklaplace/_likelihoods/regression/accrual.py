"""How one target accrues over an exposure: its noise, and the distribution that follows.

A target over the exposure t, at the rate r, has the mean μ = t·r. Its variance has two parts. One
is that of a sum of independent periods, and grows as t. The other is that of the row's own rate,
which persists from one period to the next, and so grows as t². The model's doubt is of that kind.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.optimize import minimize

from sklaplace._likelihoods.negative_binomial import NegativeBinomial
from sklaplace._likelihoods.regression.compound import CompoundGamma
from sklaplace._likelihoods.regression.distributions import Distribution, NormalDistribution
from sklaplace._saving.tags import saved

Family = Literal["counts", "amounts", "normal"]

#: The nats, over all the held-out rows, that a further part of the variance must gain.
_LEAST_GAIN = 2.0
#: Each parameter's range. It is searched on a log scale.
_RANGES = {
    "dispersion": (1e-12, 1e12),
    "heterogeneity": (1e-12, 1e3),
    "power": (0.05, 2.0),
    "shape": (1e-6, 100.0),
}
#: Where events are few, these priors decide: the median, and the deviation of the logarithm.
_PRIORS = {"power": (1.5, 0.5), "shape": (1.0, 2.0)}


class Exposed(NamedTuple):
    """Rows of one target: the rate's mean and variance in the model's eyes, and the exposure."""

    rate: np.ndarray
    doubt: np.ndarray
    exposure: np.ndarray


class Observed(NamedTuple):
    """Held-out rows with their targets. ``shrinkage`` is that of a ``HeldOut``."""

    rows: Exposed
    y: np.ndarray
    weights: np.ndarray
    shrinkage: float


@saved("accrual")
@dataclass(frozen=True)
class Accrual:
    """One target's noise, in its own units.

    With u = r / ``usual_rate``, the variance is t · ``dispersion`` · ``usual_rate`` · u^``power``
    + ``heterogeneity`` · μ². Counts have Poisson's variance μ as well. A ``signed`` target has
    u = 1 throughout, as its rate may be zero while it is still noisy.

    Attributes
    ----------
    family
        ``"counts"`` are Poisson or negative binomial. ``"amounts"`` are a number of events, each
        of a gamma size with that ``shape``.
    constant
        Whether the ``power`` is held at zero, so that the noise does not grow with the rate.
    """

    family: Family
    signed: bool
    constant: bool
    usual_rate: float
    dispersion: float = 0.0
    heterogeneity: float = 0.0
    power: float = 1.0
    shape: float = 1.0

    @property
    def name(self) -> str:
        """What ``distribution_`` calls it."""
        if self.family == "counts":
            return "negative binomial" if self.dispersion or self.heterogeneity else "poisson"
        return "compound poisson" if self.family == "amounts" else "normal"

    def variances(self, rate: Any, exposure: Any) -> tuple[Any, Any]:
        """Return the noise of the independent periods, and that which persists. Tensors will do."""
        level = 1 + 0 * rate if self.signed else (rate / self.usual_rate).clip(1e-12)
        usual = exposure * self.usual_rate
        dispersion = self.dispersion + (self.family == "counts")
        return dispersion * usual * level**self.power, self.heterogeneity * (usual * level) ** 2

    def predictive(self, rows: Exposed, shrinkage: float = 1.0) -> Distribution:
        """Return flat distributions. With a ``shrinkage``, they are as wide as a lone member's."""
        rate = rows.rate if self.family == "normal" else rows.rate.clip(1e-12 * self.usual_rate)
        mean, (periods, persistent) = rate * rows.exposure, self.variances(rate, rows.exposure)
        persistent = persistent + rows.doubt * rows.exposure**2
        persistent += (periods + persistent) * (shrinkage**-2 - 1)
        if self.family == "normal":
            return NormalDistribution(mean, periods, persistent)
        if self.family == "counts":
            return NegativeBinomial(mean, (periods - mean).clip(0) + persistent)
        scale = periods / mean / (1 + self.shape)
        size, shape = scale * self.shape, np.full_like(mean, self.shape)
        return CompoundGamma(mean / size, persistent / size**2, shape, scale)

    def fitted(self, seen: Observed) -> "Accrual":
        """Return the most likely noise of its family, with those parts that earn their place."""
        errors = (seen.y - seen.rows.rate * seen.rows.exposure) ** 2
        power = 1.0 if self.family == "counts" else 0.0 if self.constant else _PRIORS["power"][0]
        unit = replace(self, family="normal", dispersion=1.0, heterogeneity=1.0, power=power)
        # Each part starts at the size at which it alone would account for the squared errors.
        dispersion, heterogeneity = (
            (seen.weights @ errors) / (seen.weights @ part)
            for part in unit.variances(seen.rows.rate, seen.rows.exposure)
        )
        none = replace(self, dispersion=0.0, heterogeneity=0.0, power=power, shape=1.0)
        free = {"dispersion": dispersion}
        if self.family != "counts" and not self.constant:
            free["power"] = power
        if self.family == "amounts":
            free["shape"] = 1.0
        tries = [none._most_likely(seen, free)]
        lasting = {"heterogeneity": min(heterogeneity, 1) / 4}
        both = {name: getattr(tries[0], name) for name in free} | lasting
        tries.append(none._most_likely(seen, both | {"dispersion": both["dispersion"] / 2}))
        if self.family == "counts":
            tries += [none, none._most_likely(seen, lasting)]
        return min(
            tries,
            key=lambda it: (
                it._loss(seen) + _LEAST_GAIN * sum(map(bool, (it.dispersion, it.heterogeneity)))
            ),
        )

    def log_likelihood(self, seen: Observed) -> np.ndarray:
        """Return each held-out row's."""
        return self.predictive(seen.rows, seen.shrinkage).logpdf(seen.y)

    def _loss(self, seen: Observed) -> float:
        return -float(seen.weights @ self.log_likelihood(seen))

    def _most_likely(self, seen: Observed, start: dict[str, float]) -> "Accrual":
        """Move the parameters that have a ``start`` to their posterior mode."""
        bounds = np.log([_RANGES[name] for name in start])
        # The dispersion has the target's units, so its range is about its start.
        bounds[[name == "dispersion" for name in start]] += np.log(start.get("dispersion") or 1)
        medians, widths = np.array([_PRIORS.get(name, (1, np.inf)) for name in start]).T

        def at(logs: np.ndarray) -> "Accrual":
            return replace(self, **dict(zip(start, np.exp(logs).tolist(), strict=True)))

        def objective(logs: np.ndarray) -> float:
            prior = (((logs - np.log(medians)) / widths) ** 2).sum() / 2
            return float(np.arcsinh((at(logs)._loss(seen) + prior) / len(seen.y)))

        first = np.log(np.array([*start.values()]).clip(1e-300)).clip(*bounds.T)
        options = {"ftol": 1e-7, "gtol": 1e-6, "eps": 1e-5, "maxiter": 50}
        return at(minimize(objective, first, bounds=bounds, options=options).x)


def choose_accrual(blank: Accrual, seen: Observed, whole: bool, *, normal: bool) -> Accrual:
    """Fit the family that suits a target. ``whole`` numbers may be counts, or rounded amounts."""
    if normal or blank.signed:
        return replace(blank, family="normal").fitted(seen)
    amounts = replace(blank, family="amounts").fitted(seen)
    if not whole:
        return amounts
    counts = replace(blank, family="counts").fitted(seen)
    of_amounts, of_counts = (
        it.predictive(seen.rows, seen.shrinkage).log_between(seen.y - 0.5, seen.y + 0.5).clip(-700)
        for it in (amounts, counts)
    )
    # Events of one size are counts too, so amounts must earn their three further parameters.
    return amounts if seen.weights @ (of_amounts - of_counts) > 3 * _LEAST_GAIN else counts
