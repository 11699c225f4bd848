"""Intervals for a regressor's totals: its rows' own distributions, and their shared error."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sklaplace._base.recalibrated import RecalibratedRegression
from sklaplace._base.regression_model import Regression, RegressionModel
from sklaplace._base.segments import Segments
from sklaplace._base.shared_error import Sources, crossed, target_root
from sklaplace._checks import on_host
from sklaplace._data.rows import slices
from sklaplace._data.tables import take_rows
from sklaplace._likelihoods.regression import sums
from sklaplace._likelihoods.regression.distributions import Distribution
from sklaplace._likelihoods.regression.support import Support
from sklaplace._likelihoods.shared_error import summing_matrix


class _Quantity(NamedTuple):
    """What is added up over the rows: a weighted sum of some ``targets``, or just one."""

    targets: np.ndarray
    weights: np.ndarray

    def of(self, values: np.ndarray) -> np.ndarray:
        return values[..., self.targets] @ self.weights

    def by_sign(self, positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
        """Take each target's values from the array that goes with its weight's sign."""
        return np.where(self.weights > 0, positive[..., self.targets], negative[..., self.targets])

    def togetherness(self, own: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Place each row's ``own`` variance between that of independent targets, 0, and 1.

        At 1 they err as one, which a lone target does.
        """
        sizes = np.sqrt(variance[:, self.targets]) * abs(self.weights)
        apart, as_one = (sizes**2).sum(1), sizes.sum(1) ** 2
        gap = as_one - apart
        return np.divide(own - apart, gap, out=np.ones_like(own), where=gap > 0).clip(0, 1)


def target_totals(
    model: Regression,
    members: Sequence[RegressionModel],
    segments: Segments,
    coverage: float,
    target_weights: Any,
) -> list[np.ndarray]:
    """Return ``(3, segments)`` totals and ends for each target, or for their weighted sum."""
    X, adder, support = segments.X, summing_matrix(segments.codes), members[0].noise.limits
    quantities = _quantities(target_weights, len(support.low))
    mean, aleatoric, epistemic = model.predict_variances(X)
    variance = aleatoric + epistemic
    of_rows, between = _variances(members, variance, epistemic, quantities, segments, coverage)
    if isinstance(model, RecalibratedRegression):
        level = model.correction.level_deviation(variance)
        between += [crossed(adder, level[:, it.targets] * it.weights) for it in quantities]

    gaussian = model.predict_distribution(take_rows(X, np.zeros(1, int))).is_gaussian
    distribution = model.predict_distribution(X) if support.bounded.any() else None
    found = []
    for quantity, own, extra in zip(quantities, of_rows, between, strict=True):
        total, independent = adder @ quantity.of(mean), adder @ own
        together = quantity.togetherness(own, variance)
        shape = np.broadcast_to(sums.NORMAL, (len(total), len(sums.NORMAL)))
        if not gaussian:
            noise = _noise_shape(model, segments, quantity, own, together)
            shape = sums.added(noise, shape, extra / (independent + extra).clip(1e-300))
        levels = (1 - coverage) / 2, (1 + coverage) / 2
        ends = total + np.sqrt(independent + extra) * [sums.quantile(shape, q) for q in levels]
        ends = _on_support(ends, distribution, support, quantity, together, adder, levels[0])
        found.append(np.vstack([total, ends]))
    if target_weights is None:
        _use_own_intervals(found, model, segments, coverage)
    return found


def disagreement(means: np.ndarray, adder: Any) -> np.ndarray:
    """Return what ``(members, n)`` means add to a total's variance, beyond their rows' own."""
    return ((adder @ means.T).var(1) - adder @ means.var(0)).clip(0)


def _quantities(target_weights: Any, k: int) -> list[_Quantity]:
    if target_weights is None:
        return [_Quantity(np.array([j]), np.ones(1)) for j in range(k)]
    weights = np.asarray(on_host(target_weights))
    numbers = weights.shape == (k,) and weights.dtype.kind in "biuf"
    if not (numbers and np.isfinite(weights).all() and weights.any()):
        raise ValueError(
            f"target_weights must be {k} finite number(s), one for each target and not all zero; "
            f"got {target_weights!r}. For the plain sum of the targets, pass ones."
        )
    return [_Quantity(np.flatnonzero(weights), weights[weights != 0].astype(float))]


def _variances(
    members: Sequence[RegressionModel],
    variance: np.ndarray,
    epistemic: np.ndarray,
    quantities: list[_Quantity],
    segments: Segments,
    coverage: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each quantity's variance in each row, and what covariance adds in each segment.

    An ensemble is a mixture, so it has its members' average, and their disagreement as well.
    """
    of_rows = np.zeros((len(quantities), len(variance)))
    between = np.zeros((len(quantities), len(segments.labels)))
    for member in members:
        errors = Sources.of(member, segments.X).of_targets(variance, epistemic)
        for i, (targets, weights) in enumerate(quantities):
            root = target_root(errors.sources.shared, targets)
            of_rows[i] += ((np.sqrt(variance[:, targets]) * weights @ root) ** 2).sum(1)
            where = segments.codes, segments.groups
            between[i] += errors.between_rows(targets, weights, *where, coverage)
    of_rows, between = of_rows / len(members), between / len(members)
    if len(members) > 1:
        means = np.array([member.predict(segments.X) for member in members])
        between += [disagreement(it.of(means), summing_matrix(segments.codes)) for it in quantities]
    return of_rows, between


def _noise_shape(
    model: Regression,
    segments: Segments,
    quantity: _Quantity,
    variances: np.ndarray,
    together: np.ndarray,
) -> np.ndarray:
    """Return the shape that each segment's total would have, were its rows independent."""
    rows = sums.delegates(variances, segments.codes)
    totals = np.bincount(segments.codes, variances).clip(1e-300)
    shapes = []
    for part in slices(len(rows), sums.N_DELEGATES * len(sums.LEVELS) * 4):
        distinct, places = np.unique(rows[part].ravel(), return_inverse=True)
        found = model.predict_distribution(take_rows(segments.X, distinct))
        quantiles = found.ppf(sums.LEVELS[:, None, None])
        terms = quantity.by_sign(quantiles, quantiles[::-1]) * quantity.weights
        own = sums.shape_of_row(terms.T, together[distinct])
        shares = variances[rows[part]] / totals[part, None]
        shapes.append(sums.shape_of_sum(rows[part], own[places.reshape(shares.shape)], shares))
    return np.concatenate(shapes)


def _on_support(
    ends: np.ndarray,
    distribution: Distribution | None,
    support: Support,
    quantity: _Quantity,
    together: np.ndarray,
    adder: Any,
    tail: float,
) -> np.ndarray:
    """Move the ends to values that the total can take.

    An end lies on a bound if all the rows do with a chance of at least ``tail``, as when none of a
    few policies has a claim.
    """
    if support.whole[quantity.targets].all() and not (quantity.weights % 1).any():
        ends = ends.round()
    sizes, limits = adder.sum(axis=1), np.array([support.low, support.high])
    bounds = quantity.by_sign(limits, limits[::-1])
    for end, own in zip(ends, bounds, strict=True):
        if distribution is not None and np.isfinite(own).all():
            at = np.zeros(len(support.low))
            at[quantity.targets] = own
            logs = distribution.log_mass(at)[:, quantity.targets].clip(-700)
            logs = together * logs.min(1) + (1 - together) * logs.sum(1)
            np.copyto(end, sizes * (own @ quantity.weights), where=adder @ logs >= np.log(tail))
    return ends.clip(*np.outer(bounds @ quantity.weights, sizes)) + 0.0


def _use_own_intervals(
    found: list[np.ndarray], model: Regression, segments: Segments, coverage: float
) -> None:
    """Give each segment of a single row that row's own interval, which needs no approximation."""
    rows = np.flatnonzero(np.bincount(segments.codes)[segments.codes] == 1)
    if len(rows):
        ends = np.array(model.predict_distribution(take_rows(segments.X, rows)).interval(coverage))
        for j, own in enumerate(found):
            own[1:, segments.codes[rows]] = ends[..., j]
