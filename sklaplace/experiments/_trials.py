"""One trial: fit on ordinary rows, and measure the error bars on each kind of outlier."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sklaplace._data.rows import working_on
from sklaplace.datasets import scaled_columns
from sklaplace.experiments._dataset import FEWEST_ROWS, Dataset
from sklaplace.experiments._models import Fitted, Settings, fit_models, input_kernel_error_bar
from sklaplace.metrics import ood_auroc_score
from sklaplace.model_selection import ClusterSplit, TailSplit

KINDS = INLIERS, FAR, TAIL, CLUSTER, SPOILT = (
    "inliers",
    "far away",
    "tail",
    "cluster",
    "spoilt cell",
)
#: A spoilt cell has its decimal point one place to the right.
_SPOILING_FACTOR = 10


@dataclass(frozen=True)
class Trial:
    """Positions of training rows, of test rows like them, and of ``outliers`` of one ``kind``.

    A trial of the kind ``INLIERS`` holds out no outliers: it makes far-away and spoilt ones.
    """

    kind: str
    seed: int
    train: np.ndarray
    test: np.ndarray
    outliers: np.ndarray = field(default_factory=lambda: np.empty(0, int))


def plan_trials(data: Dataset, seed: int) -> list[Trial]:
    """Return a trial for each split, and one for each tail and cluster while splits last."""
    trials = [Trial(INLIERS, (seed + i) % 2**32, *split) for i, split in enumerate(data.splits)]
    used = [j for j, reading in enumerate(data.readings.values()) if _is_used(reading)]
    splitters = {TAIL: TailSplit(), CLUSTER: ClusterSplit(stratify=False, random_state=seed)}
    beyond = []
    for kind, splitter in splitters.items():
        try:
            held_out = [rows for _, rows in splitter.split(data.X.iloc[:, used], data.y)]
        except ValueError:  # No column has tails, or too few rows differ.
            held_out = []
        held_out = [rows for rows in held_out if 2 * len(rows) < len(data.y)]
        found = [
            Trial(kind, t.seed, _without(t.train, rows), _without(t.test, rows), rows)
            for t, rows in zip(trials, held_out, strict=False)
        ]
        if not (found := [trial for trial in found if _can_run(data, trial, used)]):
            warnings.warn(
                f"No {kind} is held out: the table has too few rows, or too few different values.",
                stacklevel=4,
            )
        beyond += found
    return trials + beyond


def run_trial(data: Dataset, trial: Trial, settings: Settings) -> Iterator[dict[str, Any]]:
    """Yield the figures of each method on each kind of row."""
    with working_on(data.rows[trial.train]):
        models = list(fit_models(data, trial.train, settings, trial.seed))
    unit = data.y[trial.train].std() if settings.standardize_target else 1.0
    for model in models:
        for figures in _measure(data, trial, model):
            sizes = {key: figures[key] / unit for key in ("error_bar", "rmse") if key in figures}
            yield {"method": model.name} | figures | sizes


def _measure(data: Dataset, trial: Trial, model: Fitted) -> Iterator[dict[str, Any]]:
    X, y = data.X.iloc[trial.test], data.y[trial.test]
    inliers = model.inputs(X)
    usual = model.error_bars(inliers)

    def figures(kind: str, inputs: Any, y: np.ndarray | None) -> dict[str, Any]:
        bars = model.error_bars(inputs)
        found = {"rows": kind, "error_bar": bars.mean(), "auroc": ood_auroc_score(-usual, -bars)}
        return found if y is None else found | model.errors(inputs, y)

    if trial.kind != INLIERS:
        rows = trial.outliers
        yield figures(trial.kind, model.inputs(data.X.iloc[rows]), data.y[rows])
        return
    errors = model.errors(inliers, y)
    of_the_mean = np.mean((y - data.y[trial.train].mean()) ** 2)
    squares = {"squared_error": errors["rmse"] ** 2, "squared_error_of_mean": of_the_mean}
    yield {"rows": INLIERS, "error_bar": usual.mean()} | errors | squares
    if model.far is not None:
        encoded = model.encoder is not None
        floor = {"input_kernel": input_kernel_error_bar(model.far)} if encoded else {}
        yield figures(FAR, model.far, None) | floor
    if (usable := np.nan_to_num(X.iloc[:, data.graded].to_numpy(float)).any(axis=1)).any():
        spoilt = scaled_columns(
            X[usable], factor=_SPOILING_FACTOR, columns=data.graded, random_state=trial.seed
        )
        yield figures(SPOILT, model.inputs(spoilt), y[usable])


def _is_used(reading: str) -> bool:
    return not reading.endswith(("left out", "dropped"))


def _without(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    return rows[~np.isin(rows, others)]


def _can_run(data: Dataset, trial: Trial, used: list[int]) -> bool:
    if 2 * len(trial.train) < FEWEST_ROWS or not len(trial.test):
        return False
    return bool(np.ptp(data.y[trial.train])) and data.X.iloc[trial.train, used].nunique().max() > 1
