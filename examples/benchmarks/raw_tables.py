"""What it costs to leave a table as it came: respelt, or with a useless column or a wild cell.

Each table of $SKLAPLACE_DATA/tables and /field has at most 1,500 rows at random, of which each of
three splits holds out a third. "Respelt" goes through a file as a German spreadsheet saves it, with
stray case and spaces in a tenth of the text cells. "Identifier" adds a code and the row's number.
"Names" are drawn from a Zipf law, so that some are common and a quarter are new. The wild cell is
999,999,999, in the column of numbers that has the most values. Last come the time and the memory of
encoding ten times the rows.

    python examples/benchmarks/raw_tables.py --quick
"""

import io
import tracemalloc
import warnings

import harness
import numpy as np
import pandas as pd
from every_table import holds_classes

from sklaplace import RGPRClassifier, RGPRRegressor
from sklaplace.metrics import gaussian_nll
from sklaplace.preprocessing import TabularEncoder
from sklaplace.scorers import neg_nll

TABLES = [
    *("adult", "airfoil", "auto_mpg", "dry_bean", "german_credit", "glass", "heart", "letter"),
    *("pendigits", "penguins", "satimage", "segment", "titanic", "yeast"),
]
FIELD = [
    *("aggression", "ames", "bikes", "check_times", "churn", "computers", "diamonds", "exams"),
    *("flight_delays", "insurance", "loans", "medical_costs", "parkinsons", "rain"),
    *("remifentanil", "ridership", "visits", "wages", "working_hours"),
]
QUICK_SETS = ["penguins"]
FORMS = ["clean", "respelt", "identifier", "names", "wild cell"]
N_SPLITS = 3


def load(name: str) -> tuple[pd.DataFrame, pd.Series]:
    """Return a table's shuffled rows, with true dates, and its target."""
    table = harness.load_table(name, "tables" if name in TABLES else "field")
    table = table.sample(min(len(table), 1500), random_state=0).reset_index(drop=True)
    if "time" in table and pd.api.types.is_string_dtype(table["time"]):
        table["time"] = pd.to_datetime(table["time"])
    return table.drop(columns=["group", "target"], errors="ignore"), table["target"]


def respelt(X: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Write a table in a local spelling, and read it back with no options but the separator."""

    def spell(value: object) -> str:
        if isinstance(value, pd.Timestamp):
            return value.strftime("%d.%m.%Y %H:%M")
        if isinstance(value, float):
            return f"{value:,}".translate(str.maketrans(",.", ".,"))
        if isinstance(value, str) and rng.random() < 0.1:
            return str(rng.choice([value.upper(), value.title(), f" {value}", f"{value} "]))
        return str(value)

    text = X.astype(object).map(spell, na_action="ignore").to_csv(sep=";", index=False)
    return pd.read_csv(io.StringIO(text), sep=";")


def forms(X: pd.DataFrame, rng: np.random.Generator) -> list[pd.DataFrame]:
    """Return the table in each of ``FORMS``. The wild cell is in the first row."""
    wild, column = X.copy(), X.select_dtypes("number").nunique().idxmax()
    wild[column] = wild[column].astype(float).mask(wild.index == 0, 999_999_999)
    identifiers = [f"ID-{number:06d}" for number in rng.permutation(len(X))]
    names = [f"Name{number}" for number in rng.zipf(1.25, len(X))]
    return [
        X,
        respelt(X, rng),
        X.assign(code=identifiers, row=X.index),
        X.assign(surname=names),
        wild,
    ]


def network_nll(model: RGPRClassifier | RGPRRegressor, train: tuple, test: tuple) -> float:
    """Score the plain network; a regressor has its training RMSE for a deviation."""
    if isinstance(model, RGPRClassifier):
        return -neg_nll(model.net_, *test)
    deviation = np.sqrt(np.mean((model.net_.predict(train[0]).ravel() - train[1]) ** 2))
    mean = model.net_.predict(test[0]).ravel()
    return gaussian_nll(test[1], mean, np.full(len(mean), deviation))


def evaluate(name: str, split: int, _: str) -> harness.Scores:
    """Fit the default on each form of one split."""
    (clean, y), scores = load(name), {}
    test = (clean.index % N_SPLITS == split) & (clean.index > 0)
    kind = RGPRClassifier if holds_classes(y) else RGPRRegressor
    for form, X in zip(FORMS, forms(clean, np.random.default_rng(split)), strict=True):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = kind().fit(X[~test], y[~test])
            nll = -neg_nll(model, X[test], y[test])
        plain = network_nll(model, (X[~test], y[~test]), (X[test], y[test]))
        scores[form] = {"nll": nll, "over network": nll - plain, "warnings": len(caught)}
    return scores


def encoding_cost(n_rows: int) -> dict[str, float]:
    """Encode prices, dates, shops, identifiers and messages, all as text."""
    rng = np.random.default_rng(0)
    shops, words = rng.integers(n_rows // 10, size=n_rows), rng.zipf(1.3, (n_rows, 10))
    dates = pd.to_datetime(rng.integers(10**9, 2 * 10**9, n_rows), unit="s")
    X = pd.DataFrame(
        {
            "price": [f"${price:,.2f}" for price in rng.uniform(0, 1e5, n_rows)],
            "date": dates.strftime("%d/%m/%Y %H:%M"),
            "shop": [f"shop{shop}" for shop in shops],
            "id": [f"ID-{row}" for row in range(n_rows)],
            "message": [" ".join(f"w{word}" for word in row) for row in words],
        }
    )
    y = np.sin(shops) + (words == 3).any(axis=1) + rng.normal(size=n_rows)
    encoder = TabularEncoder(parse_text=True, calendar=True, robust=True, target_encoding=True)
    with harness.stopwatch() as cost:
        encoder.fit_transform(X, y)
    tracemalloc.start()
    encoder.fit_transform(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"seconds": cost["fit_seconds"], "peak MB": peak / 1e6}


def main() -> None:
    options = harness.parse_options(__doc__, TABLES + FIELD, QUICK_SETS, [])
    results = harness.run(evaluate, dict.fromkeys(options.sets, N_SPLITS), options, our_rows=FORMS)
    nll = harness.summarize(results, "nll")
    for title, table in [
        ("NLL over the clean table's (target: 0.02)", nll[FORMS[1:]].sub(nll["clean"], axis=0)),
        ("NLL over the plain network's (target: 0.02)", harness.summarize(results, "over network")),
    ]:
        harness.show(title, pd.concat([table, table.agg(["mean", "max"])]), "{:+.3f}")
    harness.show("Warnings", harness.summarize(results, "warnings", "sum"), "{:.0f}")
    sizes = [200, 2000] if options.quick else [10_000, 100_000]
    costs = pd.DataFrame([encoding_cost(n) for n in sizes], index=[f"{n:,} rows" for n in sizes])
    costs.loc["ratio"] = costs.iloc[1] / costs.iloc[0]
    harness.show("Encoding five columns of text (target: a ratio of 12)", costs, "{:.1f}")


if __name__ == "__main__":
    main()
