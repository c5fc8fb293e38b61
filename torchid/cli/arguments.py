"""The commands and their options."""

import codecs
import math
import re
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from torchid import __version__

# Command: (the parts that it fits, its line of help).
COMMANDS = {
    "analyze": (("dimension", "segments", "map", "tree"), "the next four, with one report"),
    "estimate": (("dimension",), "the intrinsic dimension, with its interval and its curve over scales"),
    "segment": (("segments",), "the regions of the data that differ in dimension"),
    "map": (("map",), "an elastic map: two coordinates for each point, scored against PCA"),
    "tree": (("tree",), "the trajectory, if there is one: branches, lineages, pseudotime and a metro map"),
    "apply": ((), "place other data in the segments, map and tree that --save wrote"),
}
_FILES = (
    "text, JSON, Excel, Parquet, Feather, NumPy, torch, MATLAB, HDF5, .fvecs, .mtx, .h5ad or a 10x folder; "
    "compressed or not; - is standard input"
)
_METRICS = ("euclidean", "cosine", "manhattan", "hamming", "precomputed")


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"torchid: {message} (see {self.prog} --help)\n")


def make_parser() -> ArgumentParser:
    """The parser of the whole program."""
    parser = _Parser(
        prog="torchid",
        description="The geometry of a data file: its intrinsic dimension, segments, map and tree.",
        epilog="Start with: torchid analyze FILE --out DIR",
    )
    parser.add_argument("--version", action="version", version=f"torchid {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (parts, text) in COMMANDS.items():
        command = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        command.set_defaults(root=[], fit=None, save=None, groups=None)
        if not parts:
            command.add_argument("fit", type=Path, metavar="FIT", help="a file that --save wrote")
        command.add_argument("files", nargs="+", type=Path, metavar="FILE", help=_FILES)
        _add_output(command.add_argument_group("output").add_argument, parts)
        _add_input(command.add_argument_group("input").add_argument)
        _add_analysis(command.add_argument_group("analysis").add_argument, parts)
    commands.add_parser("doctor", help="check this machine's devices against brute force, and time them")
    return parser


def parse(argv: Sequence[str] | None) -> Namespace:
    """The checked arguments."""
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.command in COMMANDS and args.save and len(args.files) > 1:
        parser.error("--save takes the fit of one file")
    return args


def _add_output(add: Callable[..., object], parts: tuple[str, ...]) -> None:
    add("--out", "-o", type=Path, metavar="DIR", help="write report.html, points.csv and summary.json here")
    if set(parts) - {"dimension"}:
        add("--save", type=Path, metavar="FIT", help="write the fit to this file, for torchid apply")
    add("--overwrite", action="store_true", help="replace earlier results")
    add("--json", action="store_true", help="print JSON instead of text")
    add("--traceback", action="store_true", help="show where an error arose")


def _add_input(add: Callable[..., object]) -> None:
    columns = "names, positions from 1, ranges (3:10) or patterns ('gene*'), with commas between"
    add("--label", metavar="COLUMN", help="the classes to colour by (default: the first column of classes)")
    add("--metadata", type=Path, metavar="FILE", help="a sample sheet, joined to the points by name")
    add("--columns", action="append", default=[], metavar="LIST", help=f"the features: {columns}")
    add("--exclude", action="append", default=[], metavar="LIST", help="columns to leave out, likewise")
    add("--transpose", action="store_true", help="the file has a column, not a row, for each point")
    add("--key", metavar="NAME", help="the array, sheet or matrix to read from a file that has several")
    add("--format", metavar="ENDING", help="the format, such as npy, if the file's ending does not tell")
    add("--missing", action="append", default=[], metavar="TEXT", help="read such cells as gaps, like NA")
    add("--header", action=BooleanOptionalAction, help="whether a first row of numbers names the columns")
    add("--sep", type=_separator, metavar="CHAR", help="the separator, or tab or space (default: found)")
    add("--decimal", choices=".,", metavar="MARK", help="the decimal mark, . or , (default: found)")
    add("--encoding", type=_encoding, help="of a text file (default: Unicode or Windows-1252)")


def _add_analysis(add: Callable[..., object], parts: tuple[str, ...]) -> None:
    if parts:
        counts = "normalise, log and reduce raw counts (default: those of single-cell files)"
        add("--counts", action=BooleanOptionalAction, help=counts)
        add("--standardize", action="store_true", help="scale each feature to mean 0 and variance 1")
        add("--metric", choices=_METRICS, metavar="NAME", help=f"the distance: {', '.join(_METRICS)}")
        add(
            "--period",
            type=_periods,
            metavar="P",
            help="of all features, as 2pi or 360, or of each: 2pi,none",
        )
    if {"dimension", "segments"} & set(parts):
        add("--groups", metavar="COLUMN", help="rows of one group, such as a subject, are never neighbours")
        repeats = "take repeats and neighbours in time as independent rows"
        add("--no-merge-repeats", dest="merge_repeats", action="store_false", default=None, help=repeats)
    if "segments" in parts:
        add("--segments", type=_at_least(1), metavar="K", help="the number of segments (default: chosen)")
    if "map" in parts:
        add("--grid", type=_grid, metavar="RxC", help="the map's nodes, as 10x10")
        add("--stiffness", type=float, metavar="S", help="above 1 for a flatter map")
    if "tree" in parts:
        add("--nodes", type=_at_least(2), metavar="M", help="the graph's nodes (default: chosen)")
        penalty = "fit a tree with this cost of a fork, whether the data support one or not"
        add("--branching-penalty", type=float, metavar="A", help=penalty)
        add("--root", action="append", default=[], metavar="CLASS", help="a class or point where time starts")
    add("--device", type=_device, help="cpu, cuda or cuda:N (default: cuda when present)")
    add("--seed", type=_at_least(0), default=0, help="the same seed gives the same results (default: 0)")


def _periods(text: str) -> list[float]:
    periods = []
    for item in text.lower().split(","):
        factor, pi, rest = item.strip().replace("none", "inf").partition("pi")
        try:
            periods.append(float(factor.removesuffix("*") or ("1" if pi else "")) * (math.pi if pi else 1))
        except ValueError:
            periods.append(0)
        if rest or not periods[-1] > 0:
            raise ArgumentTypeError(f"expected a positive number, a multiple of pi, or none, not {item!r}")
    return periods


def _at_least(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise ArgumentTypeError(f"expected a whole number of at least {minimum}, not {text!r}")
        return int(text)

    return parse


def _grid(text: str) -> tuple[int, int]:
    rows, _, columns = text.lower().partition("x")
    return _at_least(2)(rows), _at_least(2)(columns or rows)


def _separator(text: str) -> str:
    text = {"tab": "\t", r"\t": "\t", "space": " "}.get(text, text)
    if len(text) != 1 or text in '"\r\n':
        raise ArgumentTypeError(f"expected one character, tab or space, not {text!r}")
    return text


def _encoding(text: str) -> str:
    try:
        return codecs.lookup(text).name
    except LookupError as error:
        raise ArgumentTypeError(str(error)) from None


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise ArgumentTypeError(f"expected cpu, cuda or cuda:N, not {text!r}")
    return text
