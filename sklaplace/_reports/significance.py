"""P-values for sums of independent discrete terms, which is what both reports test."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize.elementwise import find_root
from scipy.special import ndtr, ndtri

from sklaplace._data.rows import slices

#: The chance given to an outcome that was predicted to be impossible.
_LEAST_CHANCE = np.finfo(float).eps
#: Nearer to the mean than this many deviations, the saddlepoint's formula loses its digits.
_NEAR_MEAN, _ROUNDING = 1e-3, 1e-9
#: The fewest and the most draws of each sum, and between those, the terms that are drawn in all.
_N_DRAWS, _MOST_DRAWN = (200, 2000), 1e7


@dataclass(frozen=True)
class Sums:
    """Sums of terms, each of which takes one of a few values by chance.

    Attributes
    ----------
    values, chances
        ``(n_terms, n_outcomes)``: what a term can be, and how likely that is if nothing is wrong.
    counts
        Of the same shape: how often each outcome occurred. A row stands for that many terms.
    owner
        The sum that each row is part of, numbered from 0.
    """

    values: np.ndarray
    chances: np.ndarray
    counts: np.ndarray
    owner: np.ndarray

    def errors(self) -> np.ndarray:
        """Return how much each row's terms exceed what was expected of them."""
        return (self._centered() * self.counts).sum(1)

    def variances(self) -> np.ndarray:
        """Return the variance of each sum."""
        return self._total(self.counts.sum(1) * (self.chances * self._centered() ** 2).sum(1))

    def tails(self) -> np.ndarray:
        """Return the chance that each sum lies so far from its mean, on the side where it does.

        This is the saddlepoint approximation r*, with Daniels's second continuity correction. It
        holds for a few rare events, where a normal one is far too small, but not for long tails.
        """
        tilted = _Tilted.of(self)
        far, tilt, steps = tilted.far, tilted.tilts[tilted.far], tilted.steps[tilted.far]
        value, _, variance = tilted.cumulants(tilt, far)
        root, half = np.sqrt(2 * (tilt * tilted.starts[far] - value)), tilt * steps / 2
        log_width = half + np.log(-np.expm1(-2 * half) / steps) + np.log(variance) / 2
        tails = np.full(len(tilted.tilts), 0.5)
        tails[far] = ndtr(-root - (log_width - np.log(root)) / root)
        return tails.clip(max=0.5)

    def sampled_tails(self) -> np.ndarray:
        """Return the same chances for terms of any sizes, each of which must be a row of its own.

        Sums are drawn from the distribution that is tilted towards the one observed, and weighted
        back. The observed sum counts as one draw, so a tail is never taken for empty (Harrison).
        """
        tilted, rng = _Tilted.of(self), np.random.default_rng(0)
        (n_terms, _), n_sums = self.values.shape, len(tilted.tilts)
        n_draws = int(np.clip(_MOST_DRAWN / n_terms, *_N_DRAWS))
        sums = np.zeros((n_sums, n_draws))
        for part in slices(n_terms, 4 * n_draws):
            chances = tilted.chances(tilted.tilts, part)[0]
            outcomes = np.zeros((len(chances), n_draws), np.uint8)
            levels = rng.random(outcomes.shape)
            for passed in chances.cumsum(1).T[:-1]:
                outcomes += levels > passed[:, None]
            terms = np.take_along_axis(tilted.values[part], outcomes, 1)
            np.add.at(sums, self.owner[part], terms)
        tilts, excess = tilted.tilts, tilted.starts + tilted.steps / 2
        beyond = sums - excess[:, None]
        weights = (beyond > -_ROUNDING) * np.exp(-tilts[:, None] * beyond.clip(0))
        bound = np.exp(tilted.cumulants(tilts, np.arange(n_sums))[0] - tilts * excess)
        return (bound * (1 + weights.sum(1)) / (1 + n_draws)).clip(max=0.5)

    def _centered(self) -> np.ndarray:
        shifted = self.values - self.values[:, :1]  # A constant term then comes to exactly zero.
        return shifted - (self.chances * shifted).sum(1, keepdims=True)

    def _total(self, terms: np.ndarray) -> np.ndarray:
        return np.bincount(self.owner, terms)


@dataclass(frozen=True)
class _Tilted:
    """Sums with each outcome's chance multiplied by exp(tilt × value), and so moved to their tails.

    Attributes
    ----------
    values
        Centred, in deviations of their sum, and mirrored if it was below its mean.
    steps, starts
        The most that one term's next value takes off the observed sum. The tail starts half of
        that below it.
    """

    values: np.ndarray
    log_chances: np.ndarray
    copies: np.ndarray
    owner: np.ndarray
    steps: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, sums: Sums) -> "_Tilted":
        excess, copies, owner = sums._total(sums.errors()), sums.counts.sum(1), sums.owner
        chances = np.where(sums.counts > 0, sums.chances.clip(_LEAST_CHANCE), sums.chances)
        values = sums._centered() * (chances > 0) * np.where(excess < 0, -1, 1)[owner, None]
        deviations = np.sqrt(sums._total(copies * (chances * values**2).sum(1)))
        deviations[deviations == 0] = 1
        values /= deviations[owner, None]

        highest = values.max(1, where=sums.counts > 0, initial=-np.inf, keepdims=True)
        below = values.max(1, where=(chances > 0) & (values < highest), initial=-np.inf)
        steps, lowered = np.zeros(len(excess)), below > -np.inf
        np.maximum.at(steps, owner[lowered], highest[lowered, 0] - below[lowered])
        with np.errstate(divide="ignore"):
            logs = np.log(chances)
        return cls(values, logs, copies, owner, steps, abs(excess) / deviations - steps / 2)

    @cached_property
    def far(self) -> np.ndarray:
        """The sums that need a tilt."""
        return np.flatnonzero((self.starts > _NEAR_MEAN) & (self.steps > 0))

    @cached_property
    def tilts(self) -> np.ndarray:
        """The tilts that move each sum's mean to the start of its tail: the saddlepoints."""

        def surplus(tilt: np.ndarray, which: np.ndarray) -> np.ndarray:
            return self.cumulants(tilt, which)[1] - self.starts[which]

        tilts, far = np.zeros(len(self.starts)), self.far
        if len(far):
            high = self.starts[far].clip(max=4)
            while (short := surplus(high, far) < 0).any():
                high[short] *= 4
            options = {"args": (far,), "tolerances": {"xrtol": 1e-6}}
            tilts[far] = find_root(surplus, (tilts[far], high), **options).x
        return tilts

    def chances(self, tilts: np.ndarray, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return some terms' tilted chances, and the logarithms of what normalised them."""
        logs = self.log_chances[rows] + tilts[self.owner[rows], None] * self.values[rows]
        chances = np.exp(logs - (top := logs.max(1, keepdims=True)))
        mass = chances.sum(1, keepdims=True)
        return chances / mass, (top + np.log(mass))[:, 0]

    def cumulants(self, tilt: np.ndarray, which: np.ndarray) -> list[np.ndarray]:
        """Return some sums' cumulant generating functions, and their first two derivatives."""
        tilts, rows = np.zeros(len(self.starts)), np.isin(self.owner, which)
        tilts[which] = tilt
        (chances, log_mass), values = self.chances(tilts, rows), self.values[rows]
        mean = (chances * values).sum(1)
        variance = (chances * (values - mean[:, None]) ** 2).sum(1)
        return [
            np.bincount(self.owner[rows], self.copies[rows] * part, len(tilts))[which]
            for part in (log_mass, mean, variance)
        ]


def two_sided(tails: np.ndarray, inflation: Any) -> np.ndarray:
    """Return p-values for sums whose variance is ``inflation`` times that of independent terms."""
    return 2 * ndtr(ndtri(tails) / np.sqrt(inflation))


def design_effect(by_groups: np.ndarray, independent: np.ndarray) -> np.ndarray:
    """Return how many times the variance between groups exceeds that of independent rows."""
    ratio = np.divide(by_groups, independent, out=np.ones(len(by_groups)), where=independent > 0)
    return ratio.clip(1)


def shared_out(whole: float, parts: np.ndarray) -> tuple[float, np.ndarray]:
    """Adjust p-values so that the chance of any false alarm is the level that they are held to.

    Half of that chance goes to the test of the whole, and the parts share the other half.
    """
    return float(np.minimum(2 * whole, 1)), np.minimum(2 * len(parts) * parts, 1.0)
