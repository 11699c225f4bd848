"""Fit the default estimator on every table in $SKLAPLACE_DATA, as it is read, and name any failure.

A fifth of each table is held out: whole groups if its first column is ``group``, the last rows if
that is ``time``, and random rows otherwise. The constant predictor has the training rows' class
frequencies, or their mean and deviation. Boston has a column built on a racial assumption; it is
here as one more table that must fit.

    python examples/benchmarks/every_table.py --quick
"""

import argparse
import os
import sys
import traceback
from pathlib import Path

import harness
import numpy as np
import pandas as pd
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import GroupShuffleSplit, train_test_split

from sklaplace import RGPRClassifier, RGPRRegressor
from sklaplace.datasets import UCI_NAMES, load_uci
from sklaplace.metrics import gaussian_nll, interval_coverage
from sklaplace.scorers import neg_nll

FOLDERS = ["tables", "field", "more"]
QUICK_ROWS = 200
MOST_CLASSES = 30
HELD_OUT = 0.2
COLUMNS = ["task", "rows", "seconds", "NLL", "constant's NLL", "90% coverage"]


def find_tables(home: Path) -> list[str]:
    """Return the name of each table, with its folder."""
    names = [f"uci/{name}" for name in UCI_NAMES]
    for folder in FOLDERS:
        if not (paths := sorted(home.glob(f"{folder}/*.csv.gz"))):
            raise SystemExit(f"There are no tables in {home / folder}.")
        names += [f"{folder}/{path.name.removesuffix('.csv.gz')}" for path in paths]
    return names


def load(home: Path, name: str) -> pd.DataFrame:
    """Return a table whose last column is ``target``."""
    if not name.startswith("uci/"):
        return pd.read_csv(home / f"{name}.csv.gz")
    X, y = load_uci(Path(name).name, data_home=home, download_if_missing=False, return_X_y=True)
    return pd.DataFrame(X).add_prefix("x").assign(target=y)


def holds_classes(target: pd.Series) -> bool:
    """Take text, and a few distinct integers, for classes."""
    if pd.api.types.is_integer_dtype(target):
        return target.nunique() <= MOST_CLASSES
    return not pd.api.types.is_float_dtype(target)


def split(table: pd.DataFrame) -> list[pd.DataFrame]:
    """Return the training rows and the held-out ones, without any ``group`` column."""
    first = table.columns[0]
    if first == "group":
        splitter = GroupShuffleSplit(1, test_size=HELD_OUT, random_state=0)
        parts = next(splitter.split(table, groups=table["group"]))
        return [table.iloc[part, 1:] for part in parts]
    return train_test_split(table, test_size=HELD_OUT, shuffle=first != "time", random_state=0)


def evaluate(table: pd.DataFrame, most_rows: int | None) -> dict[str, str | float]:
    """Fit and score the default estimator. Raise if anything that it says is not finite."""
    classifier = holds_classes(table["target"])
    if most_rows and len(table) > most_rows:
        table = table.sample(most_rows, random_state=0).sort_index()
    (X, y), (X_test, y_test) = ((p.drop(columns="target"), p["target"]) for p in split(table))
    model = (RGPRClassifier if classifier else RGPRRegressor)(memory=None)
    with harness.stopwatch() as cost:
        model.fit(X, y)

    scores = {"seconds": cost["fit_seconds"], "NLL": -neg_nll(model, X_test, y_test)}
    if classifier:
        scores["constant's NLL"] = -neg_nll(DummyClassifier().fit(X, y), X_test, y_test)
    else:
        mean, std = (np.full(len(y_test), value) for value in (y.mean(), y.std()))
        scores["constant's NLL"] = gaussian_nll(y_test, mean, std)
        scores["90% coverage"] = interval_coverage(y_test, model.predict_interval(X_test, 0.9))
    results = scores | {
        "score_samples": model.score_samples(X_test),
        "predict_uncertainty": model.predict_uncertainty(X_test),
    }
    if bad := [name for name, values in results.items() if not np.isfinite(values).all()]:
        raise FloatingPointError(f"These are not finite: {', '.join(bad)}.")
    return {"task": "classes" if classifier else "values", "rows": f"{len(table):,}", **scores}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help=f"{QUICK_ROWS} rows of each table")
    options = parser.parse_args()
    if not os.environ.get("SKLAPLACE_DATA"):
        raise SystemExit(f"Set SKLAPLACE_DATA to a folder with uci/, {'/, '.join(FOLDERS)}/.")
    home = Path(os.environ["SKLAPLACE_DATA"])

    rows, failures = {}, []
    for name in find_tables(home):
        print(name, file=sys.stderr)
        try:
            rows[name] = evaluate(load(home, name), QUICK_ROWS if options.quick else None)
        except Exception as error:
            traceback.print_exc()
            failures.append(f"{name}: {error!r}")
    results = pd.DataFrame(rows.values(), index=list(rows), columns=COLUMNS)
    harness.show("The default estimator on held-out rows", results, "{:.2f}")
    if failures:
        raise SystemExit("\n".join(["These tables failed:", *failures]))


if __name__ == "__main__":
    main()
