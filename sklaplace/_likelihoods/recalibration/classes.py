"""The correction of a classifier: the classes' base rates, and its confidence."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_softmax

from sklaplace._likelihoods.recalibration.tracker import Scores, Tracker
from sklaplace._saving.tags import saved

#: The least factor on the log-probabilities. Above zero, it keeps the order of the rows.
_LEAST_POWER = 0.01
_MOST_STEPS, _TOLERANCE = 100, 1e-4


@saved("recalibration.classes")
@dataclass(frozen=True)
class ClassCorrection:
    """Probabilities p become softmax(``power`` · log p + ``intercepts``). It never changes.

    Attributes
    ----------
    variance
        That of each class's log-odds, from the chance in the rows that set its intercept.
    doubt
        The largest of those over that of one row.
    """

    intercepts: np.ndarray
    power: float
    variance: np.ndarray
    doubt: float
    tracker: Tracker

    @classmethod
    def none(cls, n_classes: int) -> "ClassCorrection":
        """Return the one that changes nothing."""
        return cls(np.zeros(n_classes), 1.0, np.zeros(n_classes), 0.0, Tracker.empty(1, n_classes))

    def __call__(self, logs: np.ndarray) -> np.ndarray:
        """Correct log-probabilities, along the last axis."""
        return log_softmax(self.power * logs + self.intercepts, axis=-1)

    def logits(self, logits: np.ndarray) -> np.ndarray:
        """Correct logits. A single one is the second class's."""
        shift = self.intercepts if logits.shape[-1] > 1 else np.diff(self.intercepts)
        return self.power * logits + shift

    def following(
        self, logs: np.ndarray, labels: np.ndarray, weights: np.ndarray, factors: np.ndarray
    ) -> "ClassCorrection":
        """Return it after these rows, given ``(members, n, classes)`` uncorrected ``logs``.

        A row counts ``weights`` times, and its loss is multiplied by its class's ``factors``.
        """
        new, happened = self, labels[:, None] == np.arange(len(self.intercepts))
        for _ in range(_MOST_STEPS):
            tracker = self.tracker.joined(new._scores(logs, happened, factors[:, None]), weights)
            found = tracker.estimate()
            power = max(1 + found.slope[0], _LEAST_POWER)
            steps = np.append(found.offset[0] - new.intercepts, power - new.power)
            steps /= max(abs(steps).max(), 1)  # The loss is nearly quadratic only so far.
            power = new.power + float(steps[-1])
            new = replace(new, intercepts=new.intercepts + steps[:-1], power=power)
            if abs(steps).max() < _TOLERANCE:
                break
        variance, doubt = 4 * found.variance[0], float(found.doubt.max())
        return replace(new, variance=variance, doubt=doubt, tracker=tracker)

    def _scores(self, logs: np.ndarray, happened: np.ndarray, factors: np.ndarray) -> Scores:
        """Treat each class as a regression of its own, so that the state is linear in the classes.

        The softmax's curvature is at most twice its diagonal, and is just that for two classes.
        """
        p, logs = np.exp(self(logs)).mean(0), logs.mean(0).clip(-30)
        variance = p * (1 - p) + 1e-12
        x = logs - np.average(logs, 1, variance, keepdims=True)
        at = self.intercepts + (self.power - 1) * x
        parts = at, factors * (happened - p), 2 * factors * variance, factors**2 * variance, x
        return Scores(*(part[:, None] for part in parts)).tempered()
