"""Price a portfolio of motorcycle policies, from the file to each zone's total claims and cost.

Half of the policies train. The other half stand for next year's, whose totals are predicted with
90% intervals and then compared with what happened. The table is dataOhlsson of R's insuranceData,
from the Swedish insurer Wasa; docs/rates.md says how its columns are named here.

Usage: python examples/motorcycle_pricing.py [file] [--folder FOLDER] [--quick]
"""

import argparse
import os
from pathlib import Path

import pandas as pd
from matplotlib import pyplot as plt
from sklearn.model_selection import train_test_split

from sklaplace import RGPRRegressor
from sklaplace.nets import TabularNetRegressor

TARGETS = {"claims": "Number of claims", "cost": "Cost of claims, in thousands of kronor"}


def totals_by_zone(known: pd.DataFrame, new: pd.DataFrame, target: str) -> pd.DataFrame:
    """Fit one target, and return each zone's predicted and actual total over the new policies."""
    model = RGPRRegressor(TabularNetRegressor(exposure="years"))
    model.fit(known.drop(columns=[*TARGETS]), known[target])
    print(f"\n{target}: {model.distribution_}")
    totals = pd.DataFrame(model.predict_total(new.drop(columns=[*TARGETS]), by="zone"))
    totals = totals.set_index("group").rename_axis("zone")
    zones = new.groupby("zone")
    return totals.assign(
        actual=zones[target].sum(), per_year=totals["total"] / zones["years"].sum()
    )


def draw(results: dict[str, pd.DataFrame], path: Path) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for panel, (target, totals) in zip(panels, results.items(), strict=True):
        totals = totals / (1000 if target == "cost" else 1)
        zones, height = totals.index, totals["high"] - totals["low"]
        panel.bar(zones, height, 0.5, totals["low"], alpha=0.3, label="90% interval")
        panel.plot(zones, totals["total"], "_", markersize=24, label="Predicted")
        panel.plot(zones, totals["actual"], "k.", label="Actual")
        panel.set(
            title=TARGETS[target], xlabel="Zone, from the largest cities outwards", xticks=zones
        )
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    usual = Path(os.environ.get("SKLAPLACE_DATA", "."), "exposure", "motorcycles.csv.gz")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, default=usual)
    parser.add_argument("--folder", type=Path, default=Path("build/plots"))
    parser.add_argument("--quick", action="store_true", help="a tenth of the policies")
    options = parser.parse_args()
    if not options.file.is_file():
        parser.error(f"There is no {options.file}. Name the file, or set SKLAPLACE_DATA.")

    policies = pd.read_csv(options.file)
    impossible = (policies["years"] == 0) & (policies["claims"] > 0)
    print(f"Leaving out {impossible.sum()} policies with a claim but no time in force.")
    policies = policies[~impossible].sample(frac=0.1 if options.quick else 1, random_state=0)
    known, new = train_test_split(policies, test_size=0.5, random_state=0)

    results = {}
    for target in TARGETS:
        results[target] = totals_by_zone(known, new, target)
        print(results[target].round(3 if target == "claims" else 0))
    options.folder.mkdir(parents=True, exist_ok=True)
    draw(results, options.folder / "motorcycle-pricing.png")


if __name__ == "__main__":
    main()
