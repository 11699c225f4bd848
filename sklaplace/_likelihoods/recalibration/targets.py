"""The correction of a regressor: each target's level, its width, and its share of zeros."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sklaplace._likelihoods.recalibration.moves import Move, ZeroModified, moved
from sklaplace._likelihoods.recalibration.tracker import Scores, Tracker
from sklaplace._likelihoods.regression.distributions import Distribution
from sklaplace._saving.tags import saved

#: The integrator steers the share of targets in the two tails to this.
_MISSES = 0.1
#: How far it moves the log width for each row's excess of misses, and at most for a call's.
_GAIN, _MOST_GAIN = 0.005, 0.5
#: For the level, a target counts as lying no further out than this quantile.
_FAR = 1e-5
#: ψ = (2u − 1)⁶ of a uniform u has this mean and variance. For a Gaussian that is too narrow, its
#: mean rises at this slope in the log of the ratio.
_PSI_MEAN, _PSI_VARIANCE, _PSI_SLOPE = 1 / 7, 1 / 13 - 1 / 49, 0.323
#: Skewed errors feign a ``power`` more often than a level, so it needs so many times the χ².
_CAUTION = 2
_LOG_WIDTHS, _LEAST_FACTOR, _MOST_ODDS = (-10.0, 40.0), 1e-6, 15.0
_MOST_STEPS, _TOLERANCE = 100, 1e-3


class Forecast(NamedTuple):
    """What the model says of some rows before any correction.

    Attributes
    ----------
    centre
        ``(n, k)``: the means that the level is measured from.
    exposure
        ``(n, 1)``: how many times an offset counts in each row.
    """

    distribution: Distribution
    centre: np.ndarray
    exposure: np.ndarray


@saved("recalibration.targets")
@dataclass(frozen=True)
class TargetCorrection:
    """It never changes. Each array has one value a target.

    Attributes
    ----------
    positive
        Whether the target stops at zero. Its means m are then multiplied by 1 + ``slope``, and by
        m / ``origin`` to the ``power``, which is at least −1.
    origin, offset, slope
        Other means m become m + ``offset`` + ``slope`` · (m − ``origin``).
    reach
        How far that ratio's logarithm is followed. The factor is constant beyond.
    log_width, integral
        Their sum is the log of the factor on the errors. The first follows the recent errors about
        the corrected means, and the second adds up the excess misses of the intervals as issued.
    log_odds
        What is added to the log-odds that a ``positive`` target is zero.
    doubt
        The variance of the level, over that of one row.
    trackers
        Those of the level, the width and the zeros.
    strays
        ``(2, k)``: about how many recent targets lay beyond the model's lower and upper bounds.
    """

    positive: np.ndarray
    origin: np.ndarray
    offset: np.ndarray
    slope: np.ndarray
    log_width: np.ndarray
    integral: np.ndarray
    log_odds: np.ndarray
    doubt: np.ndarray
    trackers: tuple[Tracker, ...]
    strays: Any = 0.0
    power: Any = 0.0
    reach: float = 3.0

    @classmethod
    def none(cls, positive: np.ndarray, origin: np.ndarray) -> "TargetCorrection":
        """Return the one that changes nothing."""
        zero, trackers = np.zeros(len(origin)), (Tracker.empty(len(origin)),) * 3
        return cls(positive, origin, zero, zero, zero, zero, zero, zero, trackers)

    def for_targets(self, positive: np.ndarray) -> "TargetCorrection":
        """Start afresh on any target that no longer stops at zero, and keep the others'."""
        kept = positive == self.positive
        learnt = "offset", "slope", "power", "log_width", "integral", "log_odds", "doubt"
        return replace(
            self,
            positive=positive,
            trackers=tuple(replace(it, sums=it.sums * kept[:, None]) for it in self.trackers),
            **{name: getattr(self, name) * kept for name in learnt},
        )

    @property
    def width(self) -> np.ndarray:
        """The factor on the errors, beside that of a ``positive`` target's level."""
        return np.exp((self.log_width + self.integral).clip(*_LOG_WIDTHS))

    def factor(self, means: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        """Return what multiplies a ``positive`` target in each row, and one for any other."""
        bend = np.exp(self.power * self._log_ratio(means, exposure))
        return np.where(self.positive, (1 + self.slope) * bend, 1)

    def _log_ratio(self, means: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        logs = np.log(means.clip(1e-300)) - np.log((exposure * self.origin).clip(1e-300))
        return logs.clip(-self.reach, self.reach)

    def without_width(self) -> "TargetCorrection":
        """Return the same at a width of one."""
        return replace(self, log_width=0 * self.log_width, integral=0 * self.integral)

    def level_deviation(self, variance: np.ndarray) -> np.ndarray:
        """Return the deviation of its own error in rows of this variance, of which it is part."""
        return np.sqrt(variance * self.doubt / (1 + self.doubt))

    def means(self, means: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        """Correct means. The result never falls as they rise."""
        line = means * (1 + self.slope) + exposure * (self.offset - self.slope * self.origin)
        return np.where(self.positive, means * self.factor(means, exposure), line)

    def distribution(self, forecast: Forecast) -> Distribution:
        """Correct a distribution. Where zeros become rarer, the other values shrink to match."""
        _, centre, exposure = forecast
        shift = np.where(self.positive, 0, self.means(centre, exposure) - centre)
        move = Move(*np.broadcast_arrays(centre, shift, self.factor(centre, exposure), self.width))
        found = moved(forecast.distribution, move)
        if not self.log_odds.any():
            return found
        zero, changed = np.zeros(1), self.log_odds != 0
        above = found.sf(zero).clip(1e-100, 1 - 1e-9)
        wanted = above / (above + (1 - above) * np.exp(self.log_odds))
        smaller = np.where(changed, above / wanted, 1)
        found = moved(forecast.distribution, move._replace(factor=move.factor * smaller))
        return ZeroModified(found, np.where(changed, wanted / found.sf(zero).clip(1e-100), 1))

    def following(
        self, forecast: Forecast, y: np.ndarray, weights: np.ndarray, spread: np.ndarray
    ) -> "TargetCorrection":
        """Return it after these rows. ``spread`` is the targets' deviation in training.

        The rows' scores depend on the correction, so it is found by repeated steps.
        """
        new = replace(self, integral=np.zeros_like(self.integral))
        now = new.distribution(forecast)
        for _ in range(_MOST_STEPS):
            log_odds, mean, std = new.log_odds, now.mean(), now.std().clip(1e-150)
            new = new._with_level(self.trackers[0], forecast, now, y, weights, spread)
            new = new._with_shape(self.trackers[1:], new.distribution(forecast), y, weights)
            now = new.distribution(forecast)
            changes = (now.mean() - mean) / std, now.std() / std - 1, new.log_odds - log_odds
            if max(abs(np.atleast_2d(it)).mean(0).max() for it in changes) < _TOLERANCE:
                break
        integral = self.integral + self._excess_misses(forecast, y, weights)
        return replace(new, integral=integral.clip(*np.subtract.outer(_LOG_WIDTHS, new.log_width)))

    def _excess_misses(self, forecast: Forecast, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the integrator's step. The first rows' misses are the fit's, and do not count."""
        gain = min(_GAIN * min(weights.sum(), self.trackers[0].counts[-1, 0]), _MOST_GAIN)
        low, high = _ranks(self.distribution(forecast), y)
        inside = np.diff(np.clip([low, high], _MISSES / 2, 1 - _MISSES / 2), axis=0)[0]
        return gain * (1 - np.average(inside / (high - low), 0, weights) - _MISSES)

    def _with_level(
        self,
        earlier: Tracker,
        forecast: Forecast,
        now: Distribution,
        y: np.ndarray,
        weights: np.ndarray,
        spread: np.ndarray,
    ) -> "TargetCorrection":
        """Take a step of least squares, in which a row counts for less the less is known of it."""
        base, centre, exposure = forecast
        mean, ratio = self.means(centre, exposure), self._log_ratio(centre, exposure)
        bend = np.exp(self.power * ratio)
        unit = np.where(self.positive, centre.clip(0) * bend, exposure)
        # A row that the model is all but sure of must not outweigh all the others.
        floor = 0.1 * unit * np.where(self.positive, 1, spread)
        weight = unit / (base.var() * bend**2 + floor**2).clip(1e-300)
        x = np.where(self.positive, (1 + self.slope) * ratio, centre / exposure - self.origin)
        at = np.where(self.positive, self.slope + self.power * x, self.offset + self.slope * x)
        errors = y.clip(*now.interval(1 - 2 * _FAR)) - mean
        parts = at, weight * errors, weight * unit, weight**2 * now.var(), x
        tracker = earlier.joined(Scores(*(part[..., None] for part in parts)), weights)

        found = tracker.estimate(np.where(self.positive, _CAUTION, 1)[:, None])
        offset = found.offset[:, 0]
        return replace(
            self,
            offset=np.where(self.positive, 0, offset),
            slope=np.where(self.positive, offset.clip(_LEAST_FACTOR - 1), found.slope),
            power=found.slope.clip(self.power - 0.5, self.power + 0.5) * self.positive,
            doubt=found.doubt[:, 0],
            trackers=(tracker, *self.trackers[1:]),
        )

    def _with_shape(
        self, earlier: tuple[Tracker, ...], now: Distribution, y: np.ndarray, weights: np.ndarray
    ) -> "TargetCorrection":
        """Take a step towards uniform ranks in the tails, and towards the right number of zeros."""
        low, high = (2 * rank - 1 for rank in _ranks(now, y))
        psi = np.mean([low**j * high ** (6 - j) for j in range(7)], 0)  # Between the two.
        ranks = Scores(
            self.log_width[:, None], (psi - _PSI_MEAN)[..., None], _PSI_SLOPE, _PSI_VARIANCE
        )
        chance = (now.cdf(np.zeros(1)) * self.positive)[..., None]
        score, variance = ((y == 0) & self.positive)[..., None] - chance, chance * (1 - chance)
        zeros = Scores(self.log_odds[:, None], score, variance, variance).tempered()

        trackers = earlier[0].joined(ranks, weights), earlier[1].joined(zeros, weights)
        log_width, log_odds = (tracker.estimate().offset[:, 0] for tracker in trackers)
        log_odds = log_odds.clip(self.log_odds - 1, self.log_odds + 1)
        return replace(
            self,
            log_width=log_width.clip(*_LOG_WIDTHS),
            log_odds=log_odds.clip(-_MOST_ODDS, _MOST_ODDS),
            trackers=(self.trackers[0], *trackers),
        )


def _ranks(distribution: Distribution, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return P(Y < y) and P(Y ≤ y), kept apart so that one may average between them."""
    high = distribution.cdf(y)
    return high - np.exp(distribution.log_mass(y)).clip(1e-9), high
