"""Permutation tests of whether a batch's codes are distributed as those of training were."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from sklaplace._reports.significance import Sums, two_sided

#: The largest shift that is reported. Two samples of one value each are infinitely far apart.
_MOST_DEVIATIONS = 4


class Measure(NamedTuple):
    """A ``score`` for each code, whose mean over the ``counted`` codes is what is compared.

    ``findings`` are the words for a fall and for a rise. Any ``figures`` are shown for the means.
    """

    name: str
    findings: tuple[str, str]
    score: np.ndarray
    counted: np.ndarray
    figures: tuple[float, float] | None = None


class Comparison(NamedTuple):
    """The distinct centred ``scores``, and their ``counts`` in the two samples.

    ``inflation`` is the design effect of any groups, and ``shift`` the standardised difference.
    """

    scores: np.ndarray
    counts: np.ndarray
    inflation: float
    shift: float
    figures: tuple[float, ...]


@dataclass(frozen=True)
class Samples:
    """The codes of one column's cells in training and in the batch, and any of the rows' groups."""

    training: np.ndarray
    batch: np.ndarray
    training_groups: np.ndarray | None = None
    batch_groups: np.ndarray | None = None

    @cached_property
    def counts(self) -> np.ndarray:
        """How often each code occurs: ``(n_codes, 2)``, for training and for the batch."""
        size = int(max(self.training.max(), self.batch.max())) + 1
        return np.transpose([np.bincount(c, minlength=size) for c in (self.training, self.batch)])

    def normal_scores(self, counted: np.ndarray) -> np.ndarray:
        """Return the normal quantile of each code's middle rank, in the two samples together."""
        pooled = self.counts.sum(1) * counted
        ranks = (pooled.cumsum() - pooled / 2) / max(pooled.sum(), 1)
        return ndtri(np.where(pooled > 0, ranks, 0.5))

    def compare(self, measure: Measure) -> Comparison:
        """Compare the mean scores of the two samples."""
        counts = self.counts * measure.counted[:, None]
        sizes, occurs = counts.sum(0), counts.any(1)
        means = measure.score @ counts / sizes.clip(1)
        figures = measure.figures or tuple(means)
        if not (sizes.all() and np.ptp(measure.score[occurs]) > 0):
            return Comparison(np.zeros(1), np.ones((1, 2)), 1.0, 0.0, figures)
        variances = ((measure.score[:, None] - means) ** 2 * counts).sum(0) / sizes
        difference = means[1] - means[0]
        deviation = max(np.sqrt(variances.mean()), abs(difference) / _MOST_DEVIATIONS)
        score = (measure.score - means @ sizes / sizes.sum()) * measure.counted
        scores, position = np.unique(score[occurs], return_inverse=True)
        merged = np.transpose([np.bincount(position, own) for own in counts[occurs].T])
        inflation = self._design_effect(score, counts)
        return Comparison(scores, merged, inflation, difference / deviation, figures)

    def _design_effect(self, score: np.ndarray, counts: np.ndarray) -> float:
        """Return how many times groups multiply the variance of the difference of the means.

        A batch without groups of its own gets the effect that they had in training.
        """
        squares, effects = score**2 @ counts, np.ones(2)
        pairs = (self.training, self.training_groups), (self.batch, self.batch_groups)
        for i, (codes, groups) in enumerate(pairs):
            if groups is not None and squares[i] > 0:
                effects[i:] = np.square(np.bincount(groups, score[codes])).sum() / squares[i]
        return max(float(np.average(effects, weights=squares / counts.sum(0) ** 2)), 1.0)


def p_values_of(tests: list[Comparison]) -> np.ndarray:
    """Return two-sided p-values, for each row having been as likely as any to be in the batch."""
    owner = np.repeat(np.arange(len(tests)), [len(test.scores) for test in tests])
    shares = np.array([test.counts.sum(0) / test.counts.sum() for test in tests])
    values = np.outer(np.concatenate([test.scores for test in tests]), [0, 1])
    sums = Sums(values, shares[owner], np.concatenate([test.counts for test in tests]), owner)
    return two_sided(sums.tails(), [test.inflation for test in tests])
