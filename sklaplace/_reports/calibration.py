"""Compare what a model predicted with what happened, overall and by segment."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils import Bunch

from sklaplace._base.segments import segments_by
from sklaplace._checks import check_count, check_fraction, check_weights
from sklaplace._data.cv import check_groups, group_codes
from sklaplace._data.pairing import paired
from sklaplace._data.partitions import computed
from sklaplace._data.tables import count_rows
from sklaplace._predictions import gives_probabilities, labelled
from sklaplace._reports import table
from sklaplace._reports.outcomes import Check, Outcomes
from sklaplace._reports.significance import Sums, design_effect, shared_out, two_sided


class CalibrationReport(table.Report):
    """What :func:`calibration_report` returns."""

    def __repr__(self) -> str:
        lines = shown_lines(self)
        names = ["coverage", "expected", "CRPS"]
        if self.classes is not None:
            names = ["accuracy", "confidence", "log loss"]
        of_class = [] if self.classes is None else ["class"]
        header = ["group", "rows", *of_class, "predicted", "actual", *names, "p-value", "finding"]
        text = table.lines_of(header, list(map(self._cells, lines)), {"group", "class", "finding"})
        if (hidden := len(self.group) + 1 - len(lines)) > 0 and len(lines) > 1:
            text.append(f"... and {hidden:,} groups with larger p-values.")
        some = any(line.finding for line in lines)
        verdict = "A finding is a gap that" if some else "No gap"
        rate = f"{100 * self.false_alarm_rate:g}%"
        return "\n".join(
            [*text, f"{verdict} is more than chance, at a false-alarm rate of {rate}."]
        )

    def _cells(self, line: Bunch) -> list[str]:
        totals, of_class = [line.predicted, line.actual], []
        if self.classes is not None:
            j = shown_class(line)
            totals, of_class = [total[j] for total in totals], [str(self.classes[j])]
        return [
            str(line.group),
            f"{line.rows:,}",
            *of_class,
            *map(table.number, totals),
            f"{line.coverage:.1%}",
            f"{line.expected_coverage:.1%}",
            table.number(line.score),
            table.p_value(line.p_value),
            line.finding,
        ]


def shown_lines(report: CalibrationReport) -> list[Bunch]:
    """Return the line for all the rows, and those of the segments that there is room for."""
    if len(report.group) == 1:
        return [report.overall]
    shown = table.most_notable(report.unadjusted_p_value)
    return [report.overall, *(Bunch(**{k: v[i] for k, v in report.items()}) for i in shown)]


def shown_class(line: Bunch) -> int:
    """Return the second of two classes, or the one of several whose count is furthest off."""
    gaps = abs(line.actual - line.predicted) / (line.standard_error + 1)
    return 1 if len(gaps) == 2 else int(gaps.argmax())


def calibration_report(
    model: Any,
    X: Any,
    y: Any,
    by: Any = None,
    *,
    coverage: float = 0.9,
    false_alarm_rate: float = 0.05,
    sample_weight: Any = None,
    groups: Any = None,
    target: int | None = None,
    n_training_rows: int | None = None,
) -> CalibrationReport:
    """Compare predictions with what happened, and say which gaps are more than chance.

    Two things are tested, overall and in each segment: the total against the predicted one, and
    how often intervals cover against how often they should. For a classifier these are each class's
    count, and the accuracy against the confidence. Chance is taken from the predicted distributions
    themselves, so counts, zeros and long tails need no special care.

    Parameters
    ----------
    model : estimator, pipeline or search
        Anything fitted that has ``predict_proba`` or ``predict_distribution``, or whose ``predict``
        takes ``return_std``.
    X, y : array-like
        Rows that it was not trained on, and their targets or labels.
    by : column name or array-like of shape (n_samples,), default=None
        Each row's segment, as for ``predict_total``. It must not depend on ``y``.
    coverage : float, default=0.9
        That of the regressor's intervals.
    false_alarm_rate : float, default=0.05
        The chance that the report has any finding at all if the model is calibrated.
    sample_weight : array-like of shape (n_samples,), default=None
        Multiplies each row's part in the totals and the averages. A heavy row is still one draw.
    groups : array-like of shape (n_samples,), default=None
        Each row's patient, shop or day, if such rows share their errors.
    target : int, default=None
        The position of the target to report on, if there are several.
    n_training_rows : int, default=None
        No model is more exact than its training rows, so a gap that they could not have shown is
        no finding. sklaplace's Gaussian estimators know the number. Others are otherwise taken to
        be exact.

    Returns
    -------
    report : Bunch
        It prints as a table. These arrays have an entry for each segment, in sorted order:

        - ``group`` and ``rows``.
        - ``predicted`` and ``actual`` totals, and the ``standard_error`` of their difference. For a
          classifier they have a column for each of ``report.classes``.
        - ``coverage`` and ``expected_coverage``: the share of targets inside their intervals, and
          the share predicted, which is higher for counts. For a classifier, how often the likeliest
          class was right, and its mean probability.
        - ``score``: the mean CRPS, or the log loss. Lower is better.
        - ``p_value``, which allows for the number of segments, and ``unadjusted_p_value``.
        - ``finding``: what is wrong, in words, if ``p_value`` is at most ``false_alarm_rate``.

        ``report.overall`` has the same for all the rows together.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.linear_model import BayesianRidge
    >>> X, noise = np.split(np.random.default_rng(0).normal(size=(2000, 2)), 2, axis=1)
    >>> y = (X + noise).ravel()
    >>> model, shop = BayesianRidge().fit(X[:1600], y[:1600]), np.tile(["a", "b"], 200)
    >>> report = calibration_report(model, X[1600:], y[1600:] + 0.5 * (shop == "b"), by=shop)
    >>> report.finding.tolist()
    ['', 'predicts too little']
    """
    check_fraction("coverage", coverage)
    check_fraction("false_alarm_rate", false_alarm_rate)
    X, y, sample_weight, groups, by = map(computed, paired(X, y, sample_weight, groups, by))
    if (n_rows := count_rows(X)) != count_rows(y):
        raise ValueError(f"X has {n_rows} rows, but y has {count_rows(y)}.")
    labels, codes = segments_by(X, by)
    weights, groups = check_weights(sample_weight, n_rows), check_groups(groups, n_rows)
    estimator, X, y, _ = labelled(model, X, y, weights)
    if gives_probabilities(estimator):
        outcomes = Outcomes.of_classifier(estimator, X, y)
    else:
        outcomes = Outcomes.of_regressor(estimator, X, y, coverage, target)

    if n_training_rows is not None:
        check_count("n_training_rows", n_training_rows)
    n_effective = weights.sum() ** 2 / (weights @ weights)
    inflation = 1 + n_effective / (n_training_rows or _rows_learnt_from(estimator))
    batch = _Batch(outcomes, weights, None if groups is None else group_codes(groups), inflation)
    whole = batch.summary(np.array(["all"]), np.zeros(n_rows, int))
    parts = whole if by is None else batch.summary(labels, codes)
    if len(parts.group) > 1:
        adjusted = shared_out(whole.unadjusted_p_value[0], parts.unadjusted_p_value)
        whole.p_value, parts.p_value = np.array(adjusted[:1]), adjusted[1]
    for lines in (whole, parts):
        lines.finding = np.where(lines.p_value <= false_alarm_rate, lines.finding, "")
    facts = {
        "overall": Bunch(**{name: values[0] for name, values in whole.items()}),
        "classes": outcomes.classes,
        "false_alarm_rate": false_alarm_rate,
    }
    return CalibrationReport(facts, **parts)


def _rows_learnt_from(estimator: Any) -> float:
    """Return the number of training rows, or infinity if the estimator does not record it.

    A correction from few rows has an error of its own, which makes them count as fewer.
    """
    models = estimator._models() if hasattr(estimator, "_models") else [None]
    n_rows = getattr(getattr(models[0], "typical", None), "n_rows", 0) or np.inf
    doubt = np.max(getattr(getattr(estimator, "_correction", None), "doubt", 0))
    return 1 / (1 / n_rows + doubt) if doubt else n_rows


@dataclass(frozen=True)
class _Batch:
    """The rows' outcomes, weights and any groups.

    A model's error is shared by the rows, and is about that of a mean over its m training rows. So
    a sum over n rows has ``inflation`` = 1 + n / m times the variance that their noise gives it.
    """

    outcomes: Outcomes
    weights: np.ndarray
    groups: np.ndarray | None
    inflation: float

    def summary(self, labels: np.ndarray, codes: np.ndarray) -> Bunch:
        """Return the report's columns for some segments, with the likeliest finding for each."""
        outcomes = self.outcomes

        def total(values: np.ndarray) -> np.ndarray:
            return np.bincount(codes, self.weights * values)

        def mean(values: np.ndarray) -> np.ndarray:
            with np.errstate(invalid="ignore"):  # A segment may have no weight.
                return total(values) / total(np.ones(len(codes)))

        *tests, of_coverage = (self._test(check, codes) for check in outcomes.checks())
        # Few events say little about how alike a group's rows are, so the largest effect counts.
        effects = np.max([test.design_effect for test in (*tests, of_coverage)], axis=0)
        inflation = self.inflation * effects
        totals = {
            "predicted": list(map(total, outcomes.predicted.T)),
            "actual": list(map(total, outcomes.actual.T)),
            "standard_error": [np.sqrt(test.variance * inflation) for test in tests],
        }
        if len(tests) == 2:  # One class's count is the other's, mirrored.
            del tests[0]
        tests.append(of_coverage)
        p_values = two_sided(np.array([test.tail for test in tests]), inflation)
        least = p_values.argmin(0), np.arange(len(labels))
        p_value = np.minimum(len(tests) * p_values[least], 1)
        return Bunch(
            group=labels,
            rows=np.bincount(codes, self.weights > 0).astype(int),
            **{k: v[0] if outcomes.classes is None else np.transpose(v) for k, v in totals.items()},
            coverage=mean(outcomes.covered),
            expected_coverage=mean(outcomes.promised),
            score=mean(outcomes.score),
            p_value=p_value,
            unadjusted_p_value=p_value,
            finding=np.array([test.finding for test in tests])[least],
        )

    def _test(self, check: Check, codes: np.ndarray) -> Bunch:
        counts = check.outcome[:, None] == np.arange(check.values.shape[1])
        sums = Sums(self.weights[:, None] * check.values, check.chances, counts, codes)
        errors, variances, effect = sums.errors(), sums.variances(), np.ones(codes.max() + 1)
        if self.groups is not None:
            cells, cell = np.unique([codes, self.groups], axis=1, return_inverse=True)
            by_groups = np.bincount(cells[0], np.bincount(cell.ravel(), errors) ** 2)
            effect = design_effect(by_groups, variances)
        events = check.values.shape[1] == 2 and not np.ptp(self.weights)
        return Bunch(
            tail=sums.tails() if events else sums.sampled_tails(),
            variance=variances,
            design_effect=effect,
            finding=np.array(check.findings)[(np.bincount(codes, errors) > 0).astype(int)],
        )
