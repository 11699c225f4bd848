"""Compare a batch of rows with a detector's training rows, without labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from sklaplace._checks import check_fraction
from sklaplace._data.cv import check_groups, group_codes
from sklaplace._data.pairing import paired
from sklaplace._data.partitions import computed
from sklaplace._methods.novelty.census import Tally, tallied
from sklaplace._methods.novelty.detector import NoveltyDetector, checked_rows
from sklaplace._reports import table
from sklaplace._reports.significance import shared_out
from sklaplace._reports.two_samples import Comparison, Measure, Samples, p_values_of
from sklaplace._unwrap import unwrap, walk
from sklaplace.preprocessing._categories import fingerprints
from sklaplace.preprocessing._values import Key, describe

#: The most categories that are tested one by one, and the rows that each needs in both samples
#: together. The others are tested as one.
_MOST_CATEGORIES, _LEAST_ROWS = 30, 5


class DriftReport(table.Report):
    """What :func:`drift_report` returns."""

    def __repr__(self) -> str:
        verdict = "differs" if self.p_value <= self.false_alarm_rate else "does not differ"
        shown, novelty = table.most_notable(self.column_p_value), self.novelty_p_value
        tested = "" if np.isnan(novelty) else f" (p-value {table.p_value(novelty)})"
        rows = [
            [
                str(self.column[j]),
                f"{self.shift[j]:.2f}",
                self.measure[j],
                *(self._figure(j, value) for value in (self.training[j], self.batch[j])),
                table.p_value(self.column_p_value[j]),
                self.finding[j],
            ]
            for j in shown
        ]
        header = ["column", "shift", "measure", "training", "batch", "p-value", "finding"]
        text = [
            f"The batch of {self.rows:,} rows {verdict} from the training rows by more than chance "
            f"(p-value {table.p_value(self.p_value)}).",
            f"The detector flags {self.flagged:.1%} of them, and {self.expected_flagged:.1%} of "
            f"ordinary rows{tested}.",
            *table.lines_of(header, rows, {"column", "measure", "finding"}),
        ]
        if len(shown) < len(self.column):
            text.append(f"... and {len(self.column) - len(shown):,} columns with larger p-values.")
        return "\n".join(text)

    def _figure(self, j: int, value: float) -> str:
        return f"{value:.1%}" if self.measure[j].startswith("share") else table.number(value)


def drift_report(
    detector: Any, X: Any, *, false_alarm_rate: float = 0.05, groups: Any = None
) -> DriftReport:
    """Say whether a batch differs from the training rows by more than chance, and in which columns.

    Each column is tested for a change in its level, its spread, its gaps and each category's share.
    Dates are tested only for gaps, since new rows are expected to be later. The detector's scores
    are tested too, which finds rows whose cells are ordinary but do not go together. The tests
    allow for chance in the training rows as well as in the batch, and count each row once.

    Parameters
    ----------
    detector : NoveltyDetector, or a pipeline that ends in one
        It must be fitted. The columns are those that reach the detector.
    X : array-like or data frame
        The batch, as ``detector.predict`` takes it.
    false_alarm_rate : float, default=0.05
        The chance that the report finds anything at all if nothing has changed.
    groups : array-like of shape (n_samples,), default=None
        Each row's patient, shop or other group. Without it, the rows are taken to be grouped as
        those of the detector's ``fit`` were.

    Returns
    -------
    report : Bunch
        It prints as a table. For the whole batch it has:

        - ``p_value``: the least of those below, all of which allow for the number of tests.
        - ``flagged``: the share of rows that the detector flags.
        - ``novelty_p_value``: for the rows being more novel than ordinary ones. It is NaN if the
          detector had ``cv`` or ``groups``: its ordinary scores are then no fair comparison.

        These arrays have an entry for each column, from the largest shift down:

        - ``column``: its name, or its position.
        - ``shift``: the size of its clearest change, in standard deviations. Numbers are compared
          by their ranks, so a shift of more than about two is understated.
        - ``measure``, ``training`` and ``batch``: what changed most clearly, from what, to what.
        - ``column_p_value``, and the ``finding`` in words if that is at most ``false_alarm_rate``.

    Examples
    --------
    >>> import numpy as np
    >>> from sklaplace import NoveltyDetector
    >>> training, batch = np.random.default_rng(0).normal(size=(2, 1000, 4))
    >>> report = drift_report(NoveltyDetector().fit(training), batch + [0, 0, 0.3, 0])
    >>> report.p_value < 0.001, int(report.column[0]), str(report.finding[0])
    (True, 2, 'higher')
    """
    check_fraction("false_alarm_rate", false_alarm_rate)
    X, groups = map(computed, paired(X, groups))
    final, X = unwrap(detector, X)
    fitted = _fitted(final)
    census, space = fitted.census, fitted.scorer.reader.space
    with final._working():
        scores, rows = final.score_samples(X), checked_rows(X, "X", fitted.named)
        labels = check_groups(groups, len(scores))
        own = None if labels is None else group_codes(labels)
        columns = {}
        for j, tally, keys in tallied(space, rows, census.tallies):
            samples = Samples(census.tallies[j].codes, tally.codes, census.groups, own)
            keys = keys + space.encoder._layout.vocabularies.get(j, ([],))[0]
            columns[j] = samples, list(_measures(samples, census.tallies[j], tally, keys))

    changes = _clearest_changes(list(columns.values()))
    novelty = np.nan
    if census.independent:
        novelty = _novelty(fitted.calibration.scores, scores, final.offset_, own)
    novelty, p_values = shared_out(novelty, changes.pop("p_value"))
    changes |= {"column_p_value": p_values}
    changes["finding"] = np.where(p_values <= false_alarm_rate, changes["finding"], "")
    changes = {
        "column": _names(detector, final, space.encoder.n_features_in_)[[*columns]]
    } | changes
    order = np.argsort(-changes["shift"], kind="stable")
    return DriftReport(
        {
            "rows": len(scores),
            "expected_flagged": final.false_alarm_rate_,
            "false_alarm_rate": false_alarm_rate,
        },
        p_value=float(np.nanmin([1, novelty, *p_values])),
        flagged=float(np.mean(scores < final.offset_)),
        novelty_p_value=novelty,
        **{name: values[order] for name, values in changes.items()},
    )


def _fitted(detector: Any) -> Any:
    if not isinstance(detector, NoveltyDetector):
        raise TypeError(
            f"drift_report needs a NoveltyDetector, or a pipeline that ends in one; got "
            f"{type(detector).__name__}. Fit NoveltyDetector() to the model's training rows."
        )
    check_is_fitted(detector)
    if detector._model.census is None:
        raise ValueError(
            "This detector was saved by an earlier release, which kept no record of the training "
            "rows' columns. Fit it again."
        )
    return detector._model


def _names(model: Any, detector: NoveltyDetector, n_columns: int) -> np.ndarray:
    """Return the names of the columns that reach the detector, or else their positions."""
    if hasattr(detector, "feature_names_in_"):
        return detector.feature_names_in_
    if (named := detector._model.named) is not None:
        return np.array(
            [
                f"{field.name}[{cell}]" if field.shape else field.name
                for field in named.fields.fields
                for cell in field.columns or range(field.size)
            ]
        )
    pipelines = [step for _, step in walk(model) if isinstance(step, Pipeline) and len(step) > 1]
    if pipelines and hasattr(pipelines[-1], "feature_names_in_"):
        try:
            return pipelines[-1][:-1].get_feature_names_out()
        except AttributeError:  # A step cannot name its outputs.
            pass
    return np.arange(n_columns)


def _measures(samples: Samples, before: Tally, now: Tally, keys: list[Key]) -> Iterator[Measure]:
    """Yield what can have changed in a column. ``keys`` are the categories that can be named."""
    pooled = samples.counts.sum(1)
    codes = np.arange(len(pooled))
    known, n_values = codes > 0, np.count_nonzero(pooled[1:])
    if pooled[0] or n_values < 2:
        yield Measure("share of gaps", ("fewer gaps", "more gaps"), 1.0 * ~known, codes >= 0)
    if n_values < 2:
        return
    if before.moments is not None and now.moments is not None:
        means, deviations = zip(before.moments, now.moments, strict=True)
        scores = samples.normal_scores(known)
        yield Measure("mean", ("lower", "higher"), scores, known, means)
        if n_values > 2:
            yield Measure("deviation", ("narrower", "wider"), scores**2, known, deviations)
        return
    # Choosing by both samples together, and breaking ties by hashes, favours neither.
    largest = 1 + np.lexsort((now.marks[: len(codes) - 1], -pooled[1:]))[:_MOST_CATEGORIES]
    largest = largest[pooled[largest] >= _LEAST_ROWS]
    names = dict(zip(fingerprints(keys).tolist(), keys, strict=True))
    others = known & ~np.isin(codes, largest)
    for code in largest[-1:] if len(largest) == n_values == 2 else largest:
        key = names.get(int(now.marks[code - 1]))
        name = "a rare value" if key is None else repr(describe(key)[:30])
        more = f"more {name}" if samples.counts[code, 0] else f"new value {name}"
        yield Measure(f"share of {name}", (f"less {name}", more), 1.0 * (codes == code), known)
    if pooled[others].any():
        findings = "fewer rare values", "more rare values"
        yield Measure("share of rare values", findings, 1.0 * others, known)


def _clearest_changes(columns: list[tuple[Samples, list[Measure]]]) -> dict[str, np.ndarray]:
    """Return each column's clearest change, with a p-value that allows for its other measures."""
    tests = [samples.compare(measure) for samples, measures in columns for measure in measures]
    p_values, lines, start = p_values_of(tests) if tests else np.empty(0), [], 0
    for _, measures in columns:
        own = slice(start, start := start + len(measures))
        best = np.lexsort((-np.abs([test.shift for test in tests[own]]), p_values[own]))[0]
        p_value = min(len(measures) * p_values[own][best], 1)
        if measures[best].name == "deviation" and _level_explains(*tests[own][best - 1 : best + 1]):
            best -= 1
        test, measure = tests[own][best], measures[best]
        finding = measure.findings[int(test.shift > 0)]
        lines.append((abs(test.shift), measure.name, *test.figures, p_value, finding))
    names = "shift", "measure", "training", "batch", "p_value", "finding"
    return {name: np.array([line[i] for line in lines]) for i, name in enumerate(names)}


def _level_explains(mean: Comparison, deviation: Comparison) -> bool:
    """Tell whether the mean square, which tests the spread, has changed mostly through the mean."""
    return abs(np.diff(mean.figures)[0]) ** 2 > abs(np.diff(np.square(deviation.figures))[0])


def _novelty(ordinary: np.ndarray, scores: np.ndarray, offset: float, groups: Any) -> float:
    """Return the p-value for more rows being flagged than is ordinary, or for lower scores."""
    values, codes = np.unique(np.concatenate([ordinary, scores]), return_inverse=True)
    samples = Samples(codes[: len(ordinary)], codes[len(ordinary) :], None, groups)
    every = np.ones(len(values), bool)
    both = 1.0 * (values < offset), -samples.normal_scores(every)
    tests = [samples.compare(Measure("", ("", ""), score, every)) for score in both]
    # Two tests of one side each come to the same as one of two sides.
    return float(np.where([test.shift > 0 for test in tests], p_values_of(tests), 1).min())
