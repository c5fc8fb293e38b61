"""The result files. Each appears whole, and none is replaced unasked."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from torchid.cli.arguments import COMMANDS
from torchid.files import staged

_FIGURES = [f"{part}.png" for part in COMMANDS["analyze"][0]]
_RESULTS = ["report.html", "points.csv", "summary.json", "summary.csv", *_FIGURES]
# What a spreadsheet would run. A lone sign and a plain number are safe, and common as labels.
_FORMULA = r"^(?![-+]?[\d.]*$)(?=\s*[-+=@]|[\t\r])"


def folders(out: Path | None, files: Sequence[Path]) -> list[Any]:
    """Each file's folder for results: ``out`` itself, or for several files one of its own inside it."""
    if out is None or len(files) == 1:
        return [out] * len(files)
    names = [file.absolute().name.replace(".", "_") for file in files]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{i}-{name}" for i, name in enumerate(names, 1)]
    return [out / name for name in names]


def check_targets(folders: Sequence[Path], fit: Path | None, inputs: Sequence[Path], overwrite: bool) -> None:
    """Raise if a result would replace an input, under any of its names, or an earlier result unasked."""
    targets = [folder / name for folder in folders for name in _RESULTS]
    if fit is not None and (fit.is_dir() or fit.resolve() in map(Path.resolve, [*targets, *folders])):
        raise FileExistsError(f"{fit} is a folder or one of the results. Pass another --save.")
    taken = [path for path in (*targets, fit) if path is not None and path.exists()]
    sources = [status for given in inputs for status in _statuses(given)] if taken else []
    for path in taken:
        if any(os.path.samestat(path.stat(), source) for source in sources):
            raise FileExistsError(f"The results would replace the input {path}. Write them elsewhere.")
    if taken and not overwrite:
        raise FileExistsError(f"{taken[0]} exists. Pass --overwrite to replace it, or write elsewhere.")


def _statuses(given: Path) -> list[os.stat_result]:
    """The identities of the files that an input stands for."""
    if str(given) == "-":
        return [os.fstat(0)]
    # Cell Ranger's matrix is read with the lists beside it.
    folder = given if given.is_dir() else given.parent
    beside = (
        [*folder.glob("*.mtx*"), *folder.glob("*.tsv*")] if given.is_dir() or ".mtx" in given.suffixes else []
    )
    return [path.stat() for path in (given, *beside) if path.exists()]


def to_json(summary: Any) -> str:
    """Strict JSON: a value that is undefined is null, never NaN."""
    return json.dumps(json.loads(json.dumps(summary), parse_constant=lambda _: None), indent=2)


def write_results(
    folder: Path, summary: dict[str, Any], points: pd.DataFrame, page: str, figures: dict[str, bytes]
) -> None:
    """Write one file's results, and remove the figures of an earlier run that this one did not make."""
    folder.mkdir(exist_ok=True)
    with staged(folder) as stage:
        (stage / "summary.json").write_text(to_json(summary) + "\n", encoding="utf-8")
        (stage / "report.html").write_text(page, encoding="utf-8", errors="replace")
        _write_csv(points, stage / "points.csv")
        for part, image in figures.items():
            (stage / f"{part}.png").write_bytes(image)
        for name in _FIGURES:
            (folder / name).unlink(missing_ok=True)


def write_overview(folder: Path, summaries: list[dict[str, Any]], overview: pd.DataFrame) -> None:
    """Write the summaries of several files, and their table."""
    with staged(folder) as stage:
        (stage / "summary.json").write_text(to_json(summaries) + "\n", encoding="utf-8")
        _write_csv(overview, stage / "summary.csv")


def _write_csv(frame: pd.DataFrame, path: Path) -> None:
    text = frame.select_dtypes(exclude="number").astype("string[python]")
    quoted = {name: column.str.replace(_FORMULA, "'", regex=True) for name, column in text.items()}
    frame.assign(**quoted).to_csv(path, index=False, float_format="%.7g", errors="replace")
