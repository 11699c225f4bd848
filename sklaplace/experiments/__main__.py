"""Compare error bars on ordinary rows and on outliers, with and without RGPR.

    python -m sklaplace.experiments concrete yacht
    python -m sklaplace.experiments prices.csv --target price --drop id --csv out.csv --plot out.png

With no set named, it runs the four of the RGPR paper's Table 11. Boston, the paper's "housing", has
a column built on a racial assumption. It is here only because the paper reports it.
"""

import argparse
import codecs
import io
import re
import shlex
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from sklaplace._extras import import_extra
from sklaplace.datasets import UCI_NAMES
from sklaplace.experiments._dataset import Dataset
from sklaplace.experiments._files import SEPARATORS
from sklaplace.experiments._models import METHODS, Settings
from sklaplace.experiments._outliers import TRIALS, choose_methods, run
from sklaplace.experiments._published import ERROR_BARS
from sklaplace.experiments._report import draw, write_csv
from sklaplace.experiments._sources import load_source

_READ_AS = re.compile(r"TabularEncoder\(read_as=\{['\"](.*?)['\"]: '(.*?)'\}\)")
_SPELLINGS = {"σ": "sigma", "λ": "lambda", "²": "^2", "±": "+/-", "×": "x", "−": "-"}
_REMEDIES = {
    "standardize_target=True": "--standardize-target",
    "give the column a categorical dtype": "pass --read-as COLUMN=category",
    "give it a categorical dtype": "pass --read-as COLUMN=category",
    " or, if they are right, pass TabularEncoder(robust=False)": "",
    ", counting from 0": "",  # A file's rows have their own numbers.
}


def main(arguments: list[str] | None = None) -> None:
    """Run the command. Every source is read, and every output checked, before the first fit."""
    _spell_out_missing_characters()
    parser = _parser()
    options = parser.parse_args(arguments)
    options.trials = options.trials or (1 if options.quick else TRIALS)
    sources = options.sets or (["concrete"] if options.quick else list(ERROR_BARS))
    with _plain_messages(parser.prog):
        _check_outputs(options, sources)
        methods = choose_methods(options.methods)
        if (options.target or options.drop) and not any(Path(name).is_file() for name in sources):
            warnings.warn("--target and --drop are for files, and are ignored.", stacklevel=1)
    settings = Settings(methods, options.standardize_target, options.quick, options.cache)

    sets, reports = [], []
    for source in sources:
        with _plain_messages(source):
            sets.append(load_source(source, options))
            if not sets[-1].published:
                print(_summary(sets[-1]), flush=True)
    torch.set_num_threads(1)  # More only slow down networks this small.
    for source, data in zip(sources, sets, strict=True):
        with _plain_messages(source):
            reports.append(run(data, settings, 0, verbose=True))
            print(f"\n{_with_flags(str(reports[-1]))}", flush=True)
            if options.csv:  # After each set, so that an interruption loses only the last.
                write_csv(reports, options.csv)
            if options.plot:
                draw(reports, options.plot)


def _spell_out_missing_characters() -> None:
    """Keep output in an encoding such as Windows-1252 from failing on a character that it lacks."""

    def spell(error: Any) -> tuple[str, int]:
        lacking = error.object[error.start : error.end]
        return "".join(_SPELLINGS.get(it) or ascii(it)[1:-1] for it in lacking), error.end

    codecs.register_error("sklaplace.spell", spell)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.encoding.lower().startswith("utf"):
            stream.reconfigure(errors="sklaplace.spell")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m sklaplace.experiments",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sets", nargs="*", help=f"CSV files, or any of {', '.join(UCI_NAMES)}")
    add("--methods", nargs="+", choices=METHODS, help="default: all")
    add("--trials", type=_count, help=f"default: {TRIALS}; 1 with --quick")
    add("--quick", action="store_true", help="short training, and rough figures")
    add(
        "--standardize-target",
        action="store_true",
        help="give σ² and the figures in the target's standard deviations, not its own units",
    )
    add("--cache", default="auto", metavar="FOLDER", help="keep trained networks between runs")
    add("--csv", type=Path, metavar="FILE", help="write the figures")
    add("--plot", type=Path, metavar="FILE", help="draw them, as PNG, PDF or SVG")

    add = parser.add_argument_group("for a CSV file").add_argument
    add("--target", metavar="COLUMN", help="default: the last")
    add("--drop", nargs="+", action="extend", default=[], metavar="COLUMN")
    add(
        "--read-as",
        type=_reading,
        action="append",
        default=[],
        metavar="COLUMN=HOW",
        help="as TabularEncoder's read_as: zip=category, or 'sold=day first'",
    )
    add("--skip-rows", type=int, default=0, metavar="N", help="the rows above the table")
    add("--encoding", help="such as cp1251; default: UTF-8, UTF-16 or Windows-1252")
    add("--separator", choices=SEPARATORS, help="default: as the file shows")
    add("--decimal", choices=["point", "comma"], help="likewise")
    add("--header", action=argparse.BooleanOptionalAction, help="likewise")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1; got {text!r}")
    return int(text)


def _reading(text: str) -> tuple[str, str]:
    name, _, how = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"must be COLUMN=HOW, as in zip=category; got {text!r}")
    return name, how


def _check_outputs(options: argparse.Namespace, sources: list[str]) -> None:
    taken = {Path(source).resolve() for source in sources}
    for flag, path in {"--csv": options.csv, "--plot": options.plot}.items():
        if path is None:
            continue
        if path.resolve() in taken:
            raise ValueError(f"{flag} would overwrite {path}, which is in use. Name another file.")
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise ValueError(f"{flag} must name a file in a folder that exists; got {path}.")
        taken.add(path.resolve())
    if options.plot:
        canvas = import_extra("matplotlib.backend_bases", "experiments", "--plot").FigureCanvasBase
        if options.plot.suffix[1:].lower() not in canvas.get_supported_filetypes():
            raise ValueError(f"--plot must end in .png, .pdf or .svg; got {options.plot}.")


@contextmanager
def _plain_messages(source: str) -> Iterator[None]:
    """Show each warning once, and end on an error, in one line that names flags, not arguments."""
    seen = set()

    def show(message: Any, *details: Any, **more: Any) -> None:
        if (text := _with_flags(str(message))) not in seen:
            seen.add(text)
            tqdm.write(f"{source}: {text}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show
        try:
            yield
        except (ImportError, OSError, ValueError) as error:
            sys.exit(f"{source}: {_with_flags(str(error))}")


def _with_flags(text: str) -> str:
    text = _READ_AS.sub(lambda found: "--read-as " + shlex.quote("=".join(found.groups())), text)
    for words, flag in _REMEDIES.items():
        text = text.replace(words, flag)
    return text


def _summary(data: Dataset) -> str:
    columns = defaultdict(list)
    for name, reading in data.readings.items():
        columns[reading.replace(" from text", "")].append(name)
    lines = [f"  {', '.join(names)}: {reading}" for reading, names in columns.items()]
    return "\n".join([f"{data.name}: {len(data.y)} rows. Predicting {data.target!r} from", *lines])


if __name__ == "__main__":
    main()
