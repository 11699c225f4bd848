"""How often ``explain_uncertainty`` names the one spoilt cell of a row first.

The defaults are fitted on up to 1,000 rows of each table in ``more/``. In each of 100 other rows,
or a third of a small table, one cell of a random column is spoilt in one of five ways.

    python examples/benchmarks/spoilt_cells.py --quick
"""

from typing import Any

import harness
import numpy as np
import pandas as pd
import unseen_tables

from sklaplace import RGPRClassifier, RGPRRegressor

WAYS = ["times 1,000", "times 10", "6 deviations out", "a new category", "a new gap"]


def spoilt(way: str, column: pd.Series, value: Any, rng: np.random.Generator) -> Any:
    """Return what a cell of a training ``column`` becomes, or ``None`` if the way does not suit."""
    if way == "a new gap":
        return np.nan if column.notna().all() and pd.notna(value) else None
    numeric = column.dtype.kind in "fi"
    if way == "a new category":
        return None if numeric else "never seen"
    if not (numeric and column.nunique() > 5):
        return None
    if way == "6 deviations out":
        return column.mean() + rng.choice([-6, 6]) * column.std()
    return value * (10 if way == "times 10" else 1000) if abs(value) > 0 else None


def evaluate(name: str, split: int, model: str) -> harness.Scores:
    table = harness.load_table(name, "more").sample(frac=1, random_state=split)[:1100]
    y, n_new, rng = table.pop("target"), min(100, len(table) // 3), np.random.default_rng(split)
    kind = RGPRRegressor if name in unseen_tables.REGRESSION else RGPRClassifier
    known, fitted = table[n_new:], kind().fit(table[n_new:], y[n_new:])
    scores = {}
    for way in WAYS:
        rows, truth = [], []
        for row in table[:n_new].to_dict("records"):
            for column in rng.permutation(table.columns):
                if (value := spoilt(way, known[column], row[column], rng)) is not None:
                    rows.append(row | {column: value})
                    truth.append(column)
                    break
        if rows:
            named = table.columns[fitted.explain_uncertainty(pd.DataFrame(rows)).argmax(axis=1)]
            scores[way] = float(np.mean(named == truth))
    return {"rgpr": scores | {"mean": float(np.mean([*scores.values()]))}}


def main() -> None:
    sets = [*unseen_tables.CLASSIFICATION, *unseen_tables.REGRESSION]
    options = harness.parse_options(__doc__, sets, ["autos"], [])
    results = harness.run(evaluate, dict.fromkeys(sets, 1), options, (), ["rgpr"], "mean")
    table = results.set_index("set").reindex(columns=[*WAYS, "mean"])
    table = pd.concat([table, table.agg(["mean", "min"])])
    harness.show("Rows whose spoilt cell is named first (target: 90%)", table, "{:.0%}")


if __name__ == "__main__":
    main()
