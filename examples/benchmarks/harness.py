"""What the benchmarks share: options, data, worker processes, saved results and printing."""

import argparse
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

OURS = "sklaplace"
OUR_ROWS = ["network", "laplace", "rgpr"]  # one fit gives all three
KEY = ["set", "split", "model"]

Task = tuple[str, int, str]  # set, split, model
Scores = dict[str, dict[str, float]]  # row name -> measure -> value


def parse_options(
    description: str | None, sets: list[str], quick_sets: list[str], peers: list[str]
) -> argparse.Namespace:
    """Read the command line."""
    models = [OURS, *peers]
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help=f"one split of {quick_sets}")
    parser.add_argument("--sets", nargs="+", choices=sets, metavar="SET", help=", ".join(sets))
    parser.add_argument("--splits", type=_positive, metavar="N", help="only the first N splits")
    parser.add_argument(
        "--models",
        nargs="*",
        choices=models,
        default=models,
        help="what to fit; name none to print saved results only",
    )
    parser.add_argument("--jobs", type=_positive, default=1, help="processes, one thread each")
    parser.add_argument(
        "--results", type=Path, metavar="FILE", help="append here, and skip what is already here"
    )
    options = parser.parse_args()
    options.sets = list(dict.fromkeys(options.sets or (quick_sets if options.quick else sets)))
    options.splits = options.splits or (1 if options.quick else sys.maxsize)
    return options


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def load_table(name: str, folder: str = "tables") -> pd.DataFrame:
    """Read ``FOLDER/NAME.csv.gz``, whose last column is ``target``, from ``SKLAPLACE_DATA``."""
    if not os.environ.get("SKLAPLACE_DATA"):
        raise FileNotFoundError(f"Set SKLAPLACE_DATA to a folder with {folder}/{name}.csv.gz.")
    return pd.read_csv(Path(os.environ["SKLAPLACE_DATA"], folder, f"{name}.csv.gz"))


def peer_preprocessor() -> Any:
    """Return imputation, one-hot encoding and scaling, for peers that need clean numbers."""
    from sklearn.compose import make_column_selector, make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    return make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )


@contextmanager
def stopwatch() -> Iterator[dict[str, float]]:
    """Yield a dictionary that holds the block's processor and wall seconds once it ends."""
    cost: dict[str, float] = {}
    cpu, wall = time.process_time(), time.perf_counter()
    yield cost
    cost.update(fit_seconds=time.process_time() - cpu, wall_seconds=time.perf_counter() - wall)


def peak_megabytes() -> float:
    """Return the most memory that this process has held, imports included."""
    if sys.platform == "win32":
        return float("nan")
    if sys.platform == "linux":  # Here, getrusage would count the parent process's peak too.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def run(
    evaluate: Callable[[str, int, str], Scores],
    n_splits: dict[str, int],
    options: argparse.Namespace,
    isolated: Collection[str] = (),
    our_rows: list[str] = OUR_ROWS,
    measure: str = "nll",
) -> pd.DataFrame:
    """Evaluate what is not yet saved, and return all results for the chosen sets and splits.

    Each fit on a set in ``isolated`` gets a fresh process, so that its peak memory is its own.
    Our model gives the ``our_rows``, and every row has the ``measure``.
    """
    records = _read(options.results)
    saved = {tuple(record[field] for field in KEY) for record in records}
    tasks = [
        (name, split, model)
        for split in range(min(options.splits, max(n_splits.values())))
        for name in options.sets
        for model in dict.fromkeys(options.models)
        if split < n_splits[name]
        and not {(name, split, row) for row in (our_rows if model == OURS else [model])} <= saved
    ]
    for variable in ("OMP", "OPENBLAS", "MKL"):
        os.environ[f"{variable}_NUM_THREADS"] = "1"
    for fresh in (False, True):
        batch = [task for task in tasks if (task[0] in isolated) == fresh]
        for (name, split, model), scores in _evaluate_all(evaluate, batch, options.jobs, fresh):
            new = [{"set": name, "split": split, "model": row, **scores[row]} for row in scores]
            records += new
            if options.results:
                with options.results.open("a") as file:
                    file.write("".join(json.dumps(record) + "\n" for record in new))
            if new:  # A peer may not suit the table.
                print(f"{name} {split} {model}: {measure} {new[-1][measure]:.3f}", file=sys.stderr)

    wanted = [r for r in records if r["set"] in options.sets and r["split"] < options.splits]
    if not wanted:
        raise SystemExit("There are no results for these sets.")
    results = pd.DataFrame(wanted).drop_duplicates(KEY, keep="last")
    if len(failed := results[results[measure].isna()]):  # a mean would skip them silently
        raise SystemExit(f"These fits have no {measure}:\n{failed[KEY]}")
    results["set"] = pd.Categorical(results["set"], options.sets)
    peers = sorted(set(results["model"]) - set(our_rows))
    results["model"] = pd.Categorical(results["model"], our_rows + peers)
    return results


def _read(path: Path | None) -> list[dict[str, Any]]:
    if path is None:
        return []
    path.touch()  # fail now rather than after the first fit
    return [json.loads(line) for line in path.read_text().splitlines() if line.strip()]


def _evaluate_all(
    evaluate: Callable[[str, int, str], Scores], tasks: Sequence[Task], jobs: int, fresh: bool
) -> Iterator[tuple[Task, Scores]]:
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs, context, max_tasks_per_child=1 if fresh else None)
    futures = {pool.submit(evaluate, *task): task for task in tasks}
    try:
        for future in as_completed(futures):
            if error := future.exception():
                raise RuntimeError(f"{futures[future]} failed") from error
            yield futures[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def summarize(results: pd.DataFrame, measure: str, how: str = "mean") -> pd.DataFrame:
    """Return a statistic over splits, with a row for each set and a column for each model."""
    return results.groupby(["set", "model"], observed=True)[measure].agg(how).unstack()


def paired(results: pd.DataFrame, measure: str, models: list[str]) -> pd.DataFrame:
    """Return each set's means over the splits that all of these models have been run on."""
    wide = results.pivot(index=["set", "split"], columns="model", values=measure)
    return wide.reindex(columns=models).dropna().groupby("set", observed=True).mean()


def show(title: str, table: pd.DataFrame, form: str = "{:.3f}") -> None:
    """Print a table as Markdown."""
    lines = [["", *map(str, table.columns)], ["---"] * (1 + table.shape[1])]
    for label, row in table.iterrows():
        cells = [v if isinstance(v, str) else "" if pd.isna(v) else form.format(v) for v in row]
        lines.append([str(label), *cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n## {title}\n")
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")


def show_nll(results: pd.DataFrame) -> None:
    """Print the mean NLL, its standard error and the number of splits behind it."""

    def cell(nll: pd.Series) -> str:
        error = f" ± {nll.sem():.3f}" if len(nll) > 1 else ""
        return f"{nll.mean():.3f}{error} ({len(nll)})"

    cells = results.groupby(["set", "model"], observed=True)["nll"].agg(cell).unstack()
    show("Test NLL ± standard error (splits)", cells)


def show_no_harm(results: pd.DataFrame) -> None:
    """Print what Laplace adds to its network's NLL, and what RGPR adds to Laplace's."""
    nll = paired(results, "nll", OUR_ROWS)
    if nll.empty:
        return
    harm = pd.DataFrame(
        {
            "laplace − network (at most 0.01)": nll["laplace"] - nll["network"],
            "rgpr − laplace (at most 0.02)": nll["rgpr"] - nll["laplace"],
        }
    )
    show(
        "No harm: differences in NLL", pd.concat([harm, harm.max().to_frame("worst").T]), "{:+.4f}"
    )


def show_cost(results: pd.DataFrame) -> None:
    """Print the processor seconds of a fit. Ours includes the network, Laplace and RGPR."""
    seconds = summarize(results, "fit_seconds").dropna(axis="columns", how="all")
    show("Processor seconds per fit", seconds, "{:.1f}")
