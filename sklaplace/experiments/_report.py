"""The outlier experiment's figures as text, as CSV and as a plot."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sklaplace._extras import import_extra
from sklaplace.experiments._models import COVERAGE
from sklaplace.experiments._trials import CLUSTER, FAR, INLIERS, KINDS, SPOILT, TAIL
from sklaplace.plots._canvas import COLORS, GREY, MARKERS, as_percent

#: Where a spreadsheet would start to read a value. Some split a line at semicolons or tabs.
_NOT_TEXT = re.compile(
    r"^(?=[\W\d_]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d)"
    r"|(?<=[;\t\r\n])(?=[\s\"]*[-+=@])",
    re.IGNORECASE,
)


@dataclass(frozen=True, repr=False, eq=False)
class OutlierReport:
    """What ``regression_outliers`` found. Print it to see the tables and the verdicts.

    Attributes
    ----------
    table : pandas.DataFrame
        One row for each ``method`` and each kind of ``rows``: ``"inliers"``, ``"far away"``,
        ``"tail"``, ``"cluster"`` or ``"spoilt cell"``. The figures are means over the trials:
        ``error_bar``, the epistemic standard deviation; ``rmse``; the ``coverage`` of 90%
        intervals; the ``auroc`` of the error bar in telling those rows from inliers; and
        ``paper_error_bar``. One that does not apply is NaN. ``data`` and ``target`` are names.
    verdicts : dict
        For each of the paper's two claims, the methods that fail it. Empty if there are doubts.
    doubts : list of str
        Why the claims cannot be judged on this table.
    readings : dict
        How each column was read.
    n_trials : int
        The number of splits.
    kernel_share : float
        The paper's σ² over the target's variance. The smaller, the less RGPR changes.
    standardized : bool
        Whether error bars and RMSEs are in standard deviations of the target.
    """

    table: Any
    verdicts: dict[str, list[str]]
    doubts: list[str]
    readings: dict[Any, str]
    n_trials: int
    kernel_share: float
    standardized: bool

    def __repr__(self) -> str:
        name, methods = self.table["data"].iloc[0], self.table["method"].unique()
        title = f"{name}: mean error bars over {self.n_trials} trial(s), in {self._unit}"
        verdicts = [
            f"{claim}: {'not for ' + ', '.join(failures) if failures else 'yes'}."
            for claim, failures in self.verdicts.items()
        ]
        if verdicts:
            verdicts.append(f"That is with σ² at {self.kernel_share:.1e} of the target's variance.")
        parts = [
            title,
            _markdown({method: self._error_bars(method) for method in methods}),
            "\n".join([*verdicts, *(f"No verdict. {doubt}" for doubt in self.doubts)]),
            f"Coverage of {COVERAGE:.0%} intervals, and the error bar's AUROC against inliers",
            _markdown({method: self._detection(method) for method in methods}),
        ]
        return "\n\n".join(filter(None, parts))

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write ``table``, in UTF-8 with a byte-order mark, as spreadsheets expect.

        A name that a spreadsheet could take for a formula, a number or a date gets an apostrophe
        before it.
        """
        write_csv([self], path)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Return a matplotlib figure of the error bars, coverage and AUROC; save it to ``path``."""
        return draw([self], path)

    @property
    def _unit(self) -> str:
        return "standard deviations of the target" if self.standardized else "the target's units"

    def _figure(self, method: str, kind: str, column: str) -> float:
        table = self.table
        return float(table[column][(table["method"] == method) & (table["rows"] == kind)].mean())

    def _error_bars(self, method: str) -> dict[str, str]:
        near, base = self._figure(method, INLIERS, "error_bar"), method.removesuffix("-RGPR")
        change = near / self._figure(base, INLIERS, "error_bar") - 1
        return {
            "RMSE": number(self._figure(method, INLIERS, "rmse")),
            "In": number(near),
            "Change": "" if base == method else f"{change:+.2%}",
            "Out": number(self._figure(method, FAR, "error_bar")),
            "Paper: in": number(self._figure(method, INLIERS, "paper_error_bar")),
            "Paper: out": number(self._figure(method, FAR, "paper_error_bar")),
        }

    def _detection(self, method: str) -> dict[str, str]:
        cells = {"Inliers": f"{self._figure(method, INLIERS, 'coverage'):.0%}"}
        for kind in (TAIL, CLUSTER, SPOILT):
            coverage, auroc = (self._figure(method, kind, key) for key in ("coverage", "auroc"))
            cells[kind.capitalize()] = "" if math.isnan(auroc) else f"{coverage:.0%}; {auroc:.2f}"
        return cells


def number(value: float) -> str:
    """Show three digits, or all those before the point; and nothing for NaN."""
    return "" if math.isnan(value) else f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def write_csv(reports: Iterable[OutlierReport], path: str | os.PathLike[str]) -> None:
    """Write the reports' tables one below the other."""
    pandas = import_extra("pandas", "experiments", "The experiments")
    table = pandas.concat([report.table for report in reports])
    for column in ("data", "target"):
        table[column] = [_NOT_TEXT.sub("'", text) for text in table[column]]
    table.to_csv(path, index=False, encoding="utf-8-sig", lineterminator="\r\n")


def draw(reports: Sequence[OutlierReport], path: str | os.PathLike[str] | None) -> Any:
    """Draw a row of three panels for each report."""
    figure = import_extra("matplotlib.figure", "experiments", "The plot").Figure(
        figsize=(11, 4 * len(reports)), layout="constrained"
    )
    for part, report in zip(
        figure.subfigures(len(reports), squeeze=False).flat, reports, strict=True
    ):
        table, methods = report.table, list(report.table["method"].unique())
        part.suptitle(f"{table['data'].iloc[0]}: {table['target'].iloc[0]}", parse_math=False)
        bars, coverage, auroc = part.subplots(1, 3, sharey=True)
        for kind, color, marker in zip(KINDS, COLORS, MARKERS, strict=False):
            if len(rows := table[table["rows"] == kind]):
                heights = rows["method"].map(methods.index) + (KINDS.index(kind) - 2) / 8
                for ax, column in {bars: "error_bar", coverage: "coverage", auroc: "auroc"}.items():
                    ax.plot(rows[column], heights, marker, color=color, label=kind, markersize=5)
        bars.set(xscale="log", xlabel=f"Error bar, in {report._unit}")
        bars.set(yticks=range(len(methods)), yticklabels=methods, ylim=(len(methods) - 0.5, -0.5))
        coverage.set(xlabel=f"Coverage of {COVERAGE:.0%} intervals", xlim=(-0.03, 1.03))
        auroc.set(xlabel="AUROC against inliers", xlim=(-0.03, 1.03))
        as_percent(coverage.xaxis)
        coverage.axvline(COVERAGE, color=GREY, linestyle="--", linewidth=1, zorder=1)
        auroc.axvline(0.5, color=GREY, linestyle="--", linewidth=1, zorder=1)
        for ax in (bars, coverage, auroc):
            for row in range(0, len(methods), 2):
                ax.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
        auroc.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    if path is not None:
        figure.savefig(path, dpi=150)
    return figure


def _markdown(rows: dict[str, dict[str, str]]) -> str:
    """Return a table of methods, without its empty columns."""
    names = [name for name in next(iter(rows.values())) if any(r[name] for r in rows.values())]
    lines = [
        ["Method", *names],
        *([key, *map(row.__getitem__, names)] for key, row in rows.items()),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        f"| {' | '.join([first.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])} |"
        for first, *cells in lines
    )
