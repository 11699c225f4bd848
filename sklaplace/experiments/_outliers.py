"""The RGPR paper's regression experiment, with outliers that could really occur beside its own."""

import importlib.util
import math
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from sklaplace._checks import check_count_or, check_option, check_verbose, is_auto, resolve_seed
from sklaplace._extras import import_extra
from sklaplace.experiments._dataset import Dataset, load_named, read_dataset
from sklaplace.experiments._models import BASES, KERNEL_VARIANCE, METHODS, Settings
from sklaplace.experiments._published import ERROR_BARS
from sklaplace.experiments._report import OutlierReport, number
from sklaplace.experiments._trials import FAR, INLIERS, KINDS, plan_trials, run_trial

TRIALS = 10
#: The paper's claims in numbers: RGPR widens inliers' error bars by no more than this share, and
#: brings the far-away ones at least this high.
_MOST_CHANGE, _LEAST_FAR = 0.05, 1900
#: A model has learnt something if its RMSE is below this share of the training mean's.
_LEARNT = 0.95
#: On fewer test rows, in all the trials, noise can pass for that.
_FEWEST_TESTED = 10
#: The deviations of a target for which the paper's σ² is neither overwhelming nor negligible.
_SMALLEST_TARGET, _LARGEST_TARGET = 0.5, 100


def regression_outliers(
    X: Any,
    y: Any = None,
    *,
    methods: Sequence[str] | None = None,
    n_trials: int | None = None,
    standardize_target: bool = False,
    read_as: Mapping[Any, str] | None = None,
    quick: bool = False,
    memory: Any = "auto",
    random_state: Any = 0,
    verbose: bool = True,
) -> OutlierReport:
    """Compare error bars on ordinary rows and on outliers, with and without RGPR.

    This is Table 11 of the RGPR paper (arXiv 2010.02709), for any table. Beside the paper's
    far-away points, the outliers are a column's held-out tail, a held-out cluster, and test rows
    with one number multiplied by ten. It needs the extra ``sklaplace[experiments]``.

    Parameters
    ----------
    X : table of shape (n, d), or str
        Raw rows, with text, dates and gaps, as a built-in network takes them; or one of
        ``datasets.UCI_NAMES``, which is then run on its standard splits.
    y : array-like of shape (n,), default=None
        The target, as numbers or as text that spells them. Rows without one, or with a wild
        one, are left out with a warning. A named set has its own.
    methods : list of {"LLL", "KFL", "SWAG", "SVGP", "default"}, default=None
        By default, all. The first four are the paper's: Laplace over the last layer and over all
        layers, and SWAG, on one hidden layer of 50; and a sparse Gaussian process. Each is run
        with and without RGPR, at σ² = 0.001. ``"default"`` is ``RGPRRegressor()``.
    n_trials : int, default=None
        How many splits to average over, each with a tenth of the rows to test: by default 10, or
        1 if ``quick``. The first four also hold out a tail each, and the first five a cluster.
    standardize_target : bool, default=False
        Take σ², and give the figures, in standard deviations of the target, not in its units.
    read_as : dict, default=None
        How to read some columns, or the target, as for ``TabularEncoder``.
    quick : bool, default=False
        Train the paper's methods for a fifth of the steps or less, for rough figures.
    memory : "auto", path, joblib.Memory or None, default="auto"
        A folder keeps the trained networks for later runs, and ``"auto"`` for this one.
    random_state : int, RandomState or None, default=0
        Seeds the splits of a table, the training and the outliers.
    verbose : bool, default=True
        Show a progress bar.

    Returns
    -------
    OutlierReport
        Print it, or take its ``table``.

    Warns
    -----
    UserWarning
        If a model predicts no better than the mean, or if the target's unit makes the paper's σ²
        meaningless. The report then has no verdicts.

    Examples
    --------
    >>> report = regression_outliers("concrete")  # doctest: +SKIP
    >>> report.to_csv("concrete.csv")  # doctest: +SKIP
    """
    check_verbose(verbose)
    settings = Settings(choose_methods(methods), standardize_target, quick, memory)
    n_trials = check_count_or("n_trials", n_trials, None) or (1 if quick else TRIALS)
    seed = resolve_seed(random_state)[0]
    if not isinstance(X, str):
        if y is None or isinstance(y, str):
            raise ValueError("A table needs its target's values: pass y, as in y=X.pop('price').")
        data = read_dataset(X, y, read_as, n_trials, seed)
    elif y is None and read_as is None:
        data = load_named(X, n_trials, progress=verbose)
    else:
        raise ValueError(
            f"X is the name {X!r}, and a named set takes neither y nor read_as. For a file, pass "
            "the table, or use `python -m sklaplace.experiments`."
        )
    return run(data, settings, seed, verbose=verbose)


def choose_methods(methods: Sequence[str] | None) -> list[str]:
    """Check the methods, and put them in order. By default, SVGP is run only if it can be."""
    chosen = (
        list(METHODS) if methods is None else [methods] if isinstance(methods, str) else methods
    )
    if not len(chosen):
        raise ValueError("methods is empty. Pass None for all of them.")
    for name in chosen:
        check_option("Each method", name, METHODS)
    if methods is None and not importlib.util.find_spec("gpytorch"):
        warnings.warn("SVGP is left out: it needs `pip install gpytorch`.", stacklevel=3)
        return [name for name in METHODS if name != "SVGP"]
    return [name for name in METHODS if name in chosen]


def run(data: Dataset, settings: Settings, seed: int, *, verbose: bool) -> OutlierReport:
    """Run every trial, average the figures, and judge the paper's claims if they can be judged."""
    pandas = import_extra("pandas", "experiments", "The experiments")
    doubts = _doubts_about_unit(data, settings)  # Before the wait, since the remedy is a rerun.
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=3)
    trials = plan_trials(data, seed)
    records: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:  # Three of the bases share a trained network.
        settings = replace(settings, memory=folder) if is_auto(settings.memory) else settings
        for trial in tqdm(trials, data.name, leave=False, unit="trial", disable=not verbose):
            records += run_trial(data, trial, settings)
    means = pandas.DataFrame(records).groupby(["rows", "method"], sort=False).mean()
    for doubt in _doubts_about_learning(data, means.loc[INLIERS]):
        warnings.warn(doubt, stacklevel=3)
        doubts.append(doubt)
    return OutlierReport(
        table=_table(data, means, with_paper=not settings.standardize_target),
        verdicts={} if doubts else _verdicts(means, settings),
        doubts=doubts,
        readings=data.readings,
        n_trials=len(data.splits),
        kernel_share=KERNEL_VARIANCE / (1 if settings.standardize_target else data.y.var()),
        standardized=bool(settings.standardize_target),
    )


def _table(data: Dataset, means: Any, *, with_paper: bool) -> Any:
    table = means.reindex(columns=["error_bar", "rmse", "coverage", "auroc"]).reset_index()
    table = table.sort_values("rows", key=lambda rows: rows.map(KINDS.index), kind="stable")
    published = ERROR_BARS.get(data.name, {}) if with_paper and data.published else {}
    paper = {
        (kind, method): value
        for method, values in published.items()
        for kind, value in zip((INLIERS, FAR), values, strict=True)
    }
    keys = zip(table["rows"], table["method"], strict=True)
    table["paper_error_bar"] = [paper.get(key, math.nan) for key in keys]
    table.insert(0, "data", data.name)
    table.insert(1, "target", data.target)
    return table.reset_index(drop=True)


def _doubts_about_unit(data: Dataset, settings: Settings) -> list[str]:
    deviation, fixed = data.y.std(), set(settings.methods) & set(BASES)
    if settings.standardize_target or not fixed or _SMALLEST_TARGET < deviation < _LARGEST_TARGET:
        return []
    return [
        f"The paper's σ² = {KERNEL_VARIANCE} is in the target's units, and means nothing beside "
        f"{data.target!r}, whose standard deviation is {number(deviation)}. For a verdict, pass "
        "standardize_target=True."
    ]


def _doubts_about_learning(data: Dataset, inliers: Any) -> list[str]:
    if (tested := len({row for _, test in data.splits for row in test})) < _FEWEST_TESTED:
        return [f"{tested} test rows cannot show that anything was learnt. Run more trials."]
    inliers = inliers[~inliers.index.str.endswith("-RGPR")]  # RGPR keeps its base's mean.
    learnt = inliers["squared_error"] < _LEARNT**2 * inliers["squared_error_of_mean"]
    if learnt.all():
        return []
    return [
        f"{', '.join(learnt.index[~learnt])} predicted {data.target!r} no better than its mean, to "
        f"within {1 - _LEARNT:.0%} of the RMSE, so the error bars say nothing about RGPR. Check "
        "the target and how the columns were read; the table may also be too small or too noisy."
    ]


def _verdicts(means: Any, settings: Settings) -> dict[str, list[str]]:
    if not (bases := [name for name in settings.methods if name in BASES]):
        return {}
    near, far = means.loc[INLIERS, "error_bar"], means.loc[FAR, "error_bar"]
    # With few inputs their kernel gives less than on the paper's tables, by no fault of RGPR.
    least = min(_LEAST_FAR, 100 * int(means["input_kernel"].min() / 100))
    pairs = [(base, f"{base}-RGPR") for base in bases]
    return {
        f"Inliers' error bars grow by at most {_MOST_CHANGE:.0%}": [
            rgpr for base, rgpr in pairs if not near[rgpr] <= (1 + _MOST_CHANGE) * near[base]
        ],
        f"Far-away error bars reach {least:,}": [
            rgpr for _, rgpr in pairs if not far[rgpr] >= least
        ],
    }
