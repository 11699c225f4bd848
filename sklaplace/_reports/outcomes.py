"""Each row's prediction and target, as figures to add up and as outcomes with known chances."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr
from scipy.stats import norm

from sklaplace._checks import is_integer
from sklaplace._predictions import Forecast, aligned_probabilities, forecast, mean_and_std
from sklaplace.metrics._targets import as_targets
from sklaplace.metrics._validation import check_labels

#: The quantiles that cut a distribution into cells. They reach far, for the sake of rare claims.
_LEVELS = ndtr(np.sinh(np.linspace(-2.4, 2.4, 31)))


class Check(NamedTuple):
    """A random quantity for each row: its ``values``, their ``chances``, and its ``outcome``.

    ``findings`` say what it means if the sum over rows is too low, and if it is too high.
    """

    values: np.ndarray
    chances: np.ndarray
    outcome: np.ndarray
    findings: tuple[str, str]

    @classmethod
    def of_event(cls, chance: np.ndarray, happened: np.ndarray, *findings: str) -> "Check":
        chances = np.column_stack([1 - chance, chance]).clip(0, 1)
        low, high = findings
        return cls(
            np.tile([0.0, 1.0], (len(chance), 1)), chances, happened.astype(int), (low, high)
        )


@dataclass(frozen=True)
class Outcomes:
    """For each row: what was ``predicted``, what was ``actual``, and the prediction's ``score``.

    A classifier's first two have a column for each of its ``classes``. A regressor has one column,
    and the check of its ``amounts``. ``covered`` says whether the interval, or the likeliest class,
    held the target, and ``promised`` how likely that was.
    """

    predicted: np.ndarray
    actual: np.ndarray
    covered: np.ndarray
    promised: np.ndarray
    score: np.ndarray
    classes: np.ndarray | None = None
    amounts: Check | None = None

    @classmethod
    def of_classifier(cls, estimator: Any, X: Any, y: Any) -> "Outcomes":
        codes, proba = aligned_probabilities(estimator, X, y)
        known = check_labels(estimator.classes_, "classes_")
        classes = np.array(known + sorted(set(check_labels(y, "y")) - set(known)))
        proba = proba[:, : len(classes)].astype(np.float64)
        actual = codes[:, None] == np.arange(len(classes))
        score = -np.log(proba[actual].clip(np.finfo(float).eps))
        return cls(proba, actual, proba.argmax(1) == codes, proba.max(1), score, classes)

    @classmethod
    def of_regressor(
        cls, estimator: Any, X: Any, y: Any, coverage: float, target: int | None
    ) -> "Outcomes":
        if predicted := forecast(estimator, X, "cdf"):
            mean = estimator.predict(X)
        else:
            mean, std = mean_and_std(estimator, X, "calibration_report needs ")
            predicted = Forecast(norm(mean, np.maximum(std, 1e-300)), np.shape(mean))
        truth = as_targets(y, "y")
        j = _position(target, truth.shape[1])
        score = predicted.crps(truth)[:, j]

        quantiles = predicted.quantiles([*_LEVELS, (1 - coverage) / 2, (1 + coverage) / 2])
        edges, (low, high) = np.sort(quantiles[..., :-2]), np.moveaxis(quantiles[..., -2:], -1, 0)
        below, mass = predicted.cdf_and_mass(low)
        promised = predicted.cdf(high) - below + mass
        covered = (low <= truth) & (truth <= high)

        # A cell counts as its upper edge, which is exact for a count or a pile at a bound.
        chances = np.diff(predicted.cdf(np.moveaxis(edges, -1, 0))[..., j].T, prepend=0, append=1)
        edges, truth = edges[:, j], truth[:, [j]]
        step = np.diff(edges).max(1)  # A value that was thought certain has no step of its own.
        values = np.column_stack([edges, edges[:, -1] + np.where(step > 0, step, np.ptp(truth))])
        findings = "predicts too much", "predicts too little"
        amounts = Check(values, chances.clip(0), (truth > edges).sum(1), findings)
        mean = as_targets(mean, "predict(X)")[:, [j]]
        return cls(mean, truth, covered[:, j], promised[:, j], score, amounts=amounts)

    def checks(self) -> Iterator[Check]:
        """Yield a check for each column of ``predicted``, and then that of ``covered``."""
        if self.amounts is not None:
            yield self.amounts
            findings = "intervals cover too little", "intervals cover too much"
        else:
            for j, name in enumerate(np.asarray(self.classes).tolist()):
                findings = f"predicts {name!r} too often", f"predicts {name!r} too seldom"
                yield Check.of_event(self.predicted[:, j], self.actual[:, j], *findings)
            findings = "overconfident", "underconfident"
        yield Check.of_event(self.promised, self.covered, *findings)


def _position(target: Any, count: int) -> int:
    if target is None and count == 1:
        return 0
    if not (is_integer(target) and 0 <= target < count):
        raise ValueError(
            f"There are {count} target(s), and a report is on one. Pass its position as target, "
            f"from 0 to {count - 1}; got {target!r}."
        )
    return int(target)
