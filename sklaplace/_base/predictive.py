"""The distribution that a regressor hands to its user."""

import warnings
from typing import Any

import numpy as np

from sklaplace._checks import as_array, check_count, check_fraction, make_rng, on_host
from sklaplace._data.time_units import in_ticks
from sklaplace._likelihoods.regression.copula import sample_together
from sklaplace._likelihoods.regression.distributions import Distribution
from sklaplace._likelihoods.regression.support import Support

#: What a value that cannot occur scores: the same as a class that was never seen.
_IMPOSSIBLE = float(np.log(np.finfo(float).eps))


class PredictiveDistribution:
    """One distribution for each row and target, in the target's units, with SciPy's names.

    It has the shape of ``predict(X)``, and arguments broadcast against that: ``cdf(y)`` takes one
    value a row, and ``ppf([[0.1], [0.9]])`` gives ``(2, n_samples)`` for a single target.
    """

    def __init__(
        self,
        inner: Distribution,
        n_targets: int,
        atoms: Support | None,
        unit: str | None,
        correlation: np.ndarray | None,
    ) -> None:
        self._inner, self._flat, self._atoms = inner, n_targets == 1, atoms
        self._unit, self._correlation = unit, correlation

    def mean(self) -> np.ndarray:
        """Return the means."""
        return self._out(self._inner.mean())

    def var(self) -> np.ndarray:
        """Return the variances."""
        return self._out(self._inner.var())

    def std(self) -> np.ndarray:
        """Return the standard deviations."""
        return self._out(self._inner.std())

    def cdf(self, y: Any) -> np.ndarray:
        """Return P(Y ≤ y)."""
        return self._out(self._inner.cdf(self._targets(y)))

    def sf(self, y: Any) -> np.ndarray:
        """Return P(Y > y), which stays accurate far into the upper tail."""
        return self._out(self._inner.sf(self._targets(y)))

    def pmf(self, y: Any) -> np.ndarray:
        """Return P(Y = y), which is zero except at a bound, and on a count's whole numbers."""
        return self._out(np.exp(self._inner.log_mass(self._targets(y))))

    def logpdf(self, y: Any) -> np.ndarray:
        """Return the log-density or, at a value that has mass, the logarithm of ``pmf``."""
        return self._out(self._inner.logpdf(self._targets(y)))

    def ppf(self, q: Any) -> np.ndarray:
        """Return the least value whose ``cdf`` reaches ``q``."""
        return self._out(self._inner.ppf(self._levels(q)))

    def isf(self, q: Any) -> np.ndarray:
        """Return the least value whose ``sf`` is at most ``q``."""
        return self._out(self._inner.isf(self._levels(q)))

    def interval(self, confidence: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper ends of the central intervals."""
        check_fraction("confidence", confidence)
        low, high = self._inner.interval(confidence)
        return self._out(low), self._out(high)

    def rvs(self, size: int | None = None, random_state: Any = None) -> np.ndarray:
        """Draw one target for each row, or ``size`` of them along a new first axis.

        A row's targets are drawn together, and correlate as their held-out errors did. Rows are
        drawn independently, although they share some error: for a sum, use ``predict_total``.
        """
        if size is not None:
            check_count("size", size)
        count, rng = size or 1, make_rng(random_state)
        if self._flat or self._correlation is None:
            draws = self._out(self._inner.sample(count, rng))
        else:
            draws = sample_together(self._inner, self._correlation, count, rng)
        return draws[0] if size is None else draws

    @property
    def _is_gaussian(self) -> bool:
        return self._inner.is_gaussian

    def _log_score(self, y: Any) -> np.ndarray:
        """Return the log-density, or the log-mass of ``y``'s cell among the training atoms.

        The cells depend on the training targets alone, so models that share those compare.
        """
        y, atoms = self._in(y), self._atoms
        score = self._inner.log_density(y)
        if atoms is not None:
            below, above = atoms.cell(y)
            # A pile at the upper end counts itself, and ``log_between`` leaves out its lower end.
            mass = self._inner.log_between(np.nextafter(below, -np.inf), above)
            score = np.where((below < above) & (y == atoms.snap(y)), mass, score)
        return self._out(np.where(score == -np.inf, _IMPOSSIBLE, score))

    def _levels(self, q: Any) -> np.ndarray:
        q = self._in(q)
        if not ((q >= 0) & (q <= 1)).all():
            raise ValueError("Quantile levels must lie between 0 and 1: write 0.9, not 90.")
        return q

    def _targets(self, y: Any) -> np.ndarray:
        if self._flat and np.shape(y)[1:] == (1,) and len(y) == len(self.mean()) > 1:
            warnings.warn(
                "y is a column with as many values as there are rows, so every value is tried on "
                "every row. For one value a row, pass np.ravel(y).",
                stacklevel=3,
            )
        return self._in(y)

    def _in(self, values: Any) -> np.ndarray:
        values = as_array(in_ticks(on_host(values), self._unit, "y"), np.float64)
        return values[..., None] if self._flat else values

    def _out(self, values: np.ndarray) -> np.ndarray:
        return values[..., 0] if self._flat else values
