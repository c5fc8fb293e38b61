"""The commands and their options."""

import codecs
import re
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from torchid import __version__

# Command: (the parts that it runs, its line of help).
COMMANDS = {
    "analyze": (("dimension", "segments", "map", "tree"), "everything below, with one report"),
    "estimate": (("dimension",), "the intrinsic dimension, with its interval and its curve over scales"),
    "segment": (("segments",), "the regions of the data that differ in dimension"),
    "map": (("map",), "an elastic map: two coordinates for each point, scored against PCA"),
    "tree": (("tree",), "a principal tree: branches, pseudotime and a metro map"),
}
_FILES = "delimited text (gzipped or not), .npy, .npz, .pt, .parquet, .xlsx, .safetensors or .h5ad"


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
        command.set_defaults(root=None)
        command.add_argument("files", nargs="+", type=Path, metavar="FILE", help=_FILES)
        _add_output(command.add_argument_group("output").add_argument)
        _add_input(command.add_argument_group("input").add_argument)
        _add_analysis(command.add_argument_group("analysis").add_argument, parts)
    return parser


def _add_output(add: Callable[..., object]) -> None:
    add("--out", "-o", type=Path, metavar="DIR", help="write report.html, points.csv and summary.json here")
    add("--overwrite", action="store_true", help="replace the results that DIR holds")
    add("--json", action="store_true", help="print JSON instead of text")


def _add_input(add: Callable[..., object]) -> None:
    columns = "names, positions from 1, ranges (3:10) or patterns ('gene*'), with commas between"
    add("--label", metavar="COLUMN", help="the classes to colour by (default: the first column of classes)")
    add("--columns", action="append", default=[], metavar="LIST", help=f"the features: {columns}")
    add("--exclude", action="append", default=[], metavar="LIST", help="columns to leave out, likewise")
    add("--transpose", action="store_true", help="the file has a column, not a row, for each point")
    add("--standardize", action="store_true", help="scale each feature to mean 0 and variance 1")
    add("--key", metavar="NAME", help="the array, sheet or matrix to read from a file that has several")
    add("--missing", action="append", default=[], metavar="TEXT", help="read such cells as gaps, like NA")
    add("--header", action=BooleanOptionalAction, help="whether a first row of numbers names the columns")
    add("--sep", type=_separator, metavar="CHAR", help="the separator, or tab or space (default: found)")
    add("--decimal", choices=".,", metavar="MARK", help="the decimal mark, . or , (default: found)")
    add("--encoding", type=_encoding, help="of a text file (default: UTF-8)")


def _add_analysis(add: Callable[..., object], parts: tuple[str, ...]) -> None:
    if "segments" in parts:
        add("--segments", type=_at_least(1), metavar="K", help="the number of segments (default: chosen)")
    if "map" in parts:
        add("--grid", type=_grid, metavar="RxC", help="the map's nodes (default: 10x10)")
        add("--stiffness", type=float, help="larger gives a flatter map (default: 1)")
    if "tree" in parts:
        add("--nodes", type=_at_least(2), metavar="M", help="the tree's nodes (default: up to 30)")
        add("--branching-penalty", type=float, metavar="A", help="the cost of a fork")
        add("--root", metavar="CLASS", help="start pseudotime at this class of the labels (default: a leaf)")
    add("--device", type=_device, help="cpu, cuda or cuda:N (default: cuda when present)")
    add("--seed", type=_at_least(0), default=0, help="the same seed gives the same results (default: 0)")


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
        name = codecs.lookup(text).name
    except LookupError as error:
        raise ArgumentTypeError(str(error)) from None
    return "utf-8-sig" if name == "utf-8" else name


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise ArgumentTypeError(f"expected cpu, cuda or cuda:N, not {text!r}")
    return text
