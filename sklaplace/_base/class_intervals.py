"""Intervals for a classifier's probabilities, and for the counts of its classes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit, ndtri
from scipy.stats import pearson3
from sklearn.utils import Bunch
from sklearn.utils.metaestimators import available_if

from sklaplace._base.segments import Segments
from sklaplace._base.shared_error import Sources, crossed
from sklaplace._base.totals import disagreement
from sklaplace._base.wrapper import prediction
from sklaplace._checks import check_fraction
from sklaplace._likelihoods.shared_error import summing_matrix


class ClassIntervalsMixin:
    """For one Gaussian classifier, or for an ensemble of them."""

    _models: Callable[[], list[Any]]
    _correction: Any
    _working: Any

    def _member_logs(self, X: Any) -> np.ndarray:
        """Return the log-probabilities of each of ``_models``, ``(models, n, classes)``."""
        members: Any = getattr(self, "estimators_", [self])
        return np.array([member.predict_log_proba(X) for member in members])

    @available_if(lambda self: self._has_latent())
    @prediction
    def predict_proba_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Return where each row's true probability of each class lies, with chance ``coverage``.

        It tells a probability of 30% that is well known from one that is a guess. The interval
        always holds ``predict_proba``, and nears (0, 1) on rows that are unlike any in training.

        Returns
        -------
        ndarray of shape (n_samples, n_classes, 2)
            Lower ends, then upper, with the classes in the order of ``classes_``.
        """
        check_fraction("coverage", coverage)
        logs, models = self._member_logs(X), self._models()
        variance = sum(Sources.of(model, X).log_odds_variance() for model in models) / len(models)
        if correction := self._correction:
            variance = variance * max(correction.power, 1) ** 2 + correction.variance
        reach = ndtri((1 + coverage) / 2) * np.sqrt(variance + _log_odds(logs).var(0))
        mean = np.minimum(np.logaddexp.reduce(logs) - np.log(len(logs)), 0)
        centre, p = _log_odds(mean), np.exp(mean)
        ends = np.minimum(expit(centre - reach), p), np.maximum(expit(centre + reach), p)
        return np.stack(ends, axis=-1)

    @available_if(lambda self: self._has_latent())
    def predict_total(
        self, X: Any, by: Any = None, coverage: float = 0.9, *, groups: Any = None
    ) -> Bunch:
        """Return how many of the rows to expect in each class, overall or by segment.

        The interval holds the actual count with probability ``coverage``. It allows for chance in
        each row, and for the error that similar rows share, which does not average out.

        Parameters
        ----------
        X : rows, as for ``predict``
        by : column name or position, array-like of shape (n_samples,), or None, default=None
            Each row's segment. With ``None``, all the rows make one, called ``"all"``.
        coverage : float, default=0.9
        groups : as for ``by``, default=None
            For a model that was fitted with ``groups``: each row's new group, whose rows share an
            effect. With ``None``, each segment is taken to be one group.

        Returns
        -------
        Bunch
            ``group`` has the segments' labels, sorted. ``total``, ``low`` and ``high`` are
            ``(n_segments, n_classes)``. ``total`` is the sum of ``predict_proba``, and the ends are
            whole numbers, which belong to the interval.
        """
        check_fraction("coverage", coverage)
        segments = Segments.checked(self, X, by, groups)
        with self._working():
            each = np.exp(self._member_logs(segments.X))
            p, adder = each.mean(0), summing_matrix(segments.codes)
            between = np.column_stack([disagreement(own, adder) for own in each.transpose(2, 0, 1)])
            where = segments.codes, segments.groups
            for model in self._models():
                errors = Sources.of(model, segments.X).of_classes(p)
                for j, own in enumerate(between.T):
                    own += errors.between_rows(np.array([j]), np.ones(1), *where, coverage) / len(
                        each
                    )
            if correction := self._correction:
                slopes = (p * (1 - p)).T[..., None]
                between += correction.variance * np.transpose([crossed(adder, it) for it in slopes])
        return Bunch(group=segments.labels, **_counts(p, adder, between, coverage))


def _log_odds(logs: np.ndarray) -> np.ndarray:
    """Return each class's log-odds against the rest, which stay finite where p rounds to 1."""
    top = logs == logs.max(-1, keepdims=True)
    top &= top.cumsum(-1) == 1
    others = np.logaddexp.reduce(np.where(top, -np.inf, logs), axis=-1, keepdims=True)
    rest = np.where(top, others, np.log1p(-np.exp(np.where(top, -1, logs))))
    return (logs - rest).clip(-1e6, 1e6)


def _counts(p: np.ndarray, adder: Any, between: np.ndarray, coverage: float) -> dict[str, Any]:
    """Return the counts' means and ends, from a shifted gamma with their first three moments.

    The third is a beta-binomial's, for the same variance.
    """
    total, own, sizes = adder @ p, adder @ (p * (1 - p)), adder.sum(axis=1)[:, None]
    variance = (own + between).clip(1e-100)
    correlation = between / (own * (sizes - 1)).clip(1e-100)
    growth = (1 + correlation * (2 * sizes - 1)) / (1 + correlation)
    skewness = (adder @ (p * (1 - p) * (1 - 2 * p))) / own.clip(1e-100) * growth / np.sqrt(variance)
    levels = np.array([1 - coverage, 1 + coverage])[:, None, None] / 2
    ends = pearson3.ppf(levels, skewness.clip(-1e3, 1e3), total, np.sqrt(variance))
    low, high = ends.round().clip(0, sizes) + 0.0
    return {"total": total, "low": low, "high": high}
