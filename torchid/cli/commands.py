"""Running a command over its files. A file that fails does not stop the others."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from torchid.cli import output, terminal
from torchid.cli.findings import explain
from torchid.io import read
from torchid.progress import progress_bar

_READ_OPTIONS = "label columns exclude transpose key sep decimal header missing encoding".split()  # noqa: SIM905


def run(args: Namespace) -> int:
    """Analyse each file, print the results, and return the exit status."""
    many = len(args.files) > 1
    folders = output.folders(args.out, args.files)
    try:
        if args.out:
            output.check_targets([args.out, *folders], args.files, args.overwrite)
            args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        _complain(args.out, error)
        return 1

    summaries = []
    with progress_bar(len(args.files), "Files", None if many else False) as bar:
        for path, folder in zip(args.files, folders, strict=True):
            try:
                summaries.append(_run_one(path, folder, args))
            except Exception as error:
                summaries.append({"file": str(path), "error": _complain(path, error)})
            bar.update()
    if many and args.out:
        output.write_overview(args.out, summaries, terminal.overview(summaries))
    if args.json:
        print(output.to_json(summaries if many else summaries[0]))
    elif many:
        print(terminal.describe_many(summaries, args.out))
    elif "error" not in summaries[0]:
        print(terminal.describe(summaries[0], args.out))
    return int(any("error" in summary for summary in summaries))


def _run_one(path: Path, folder: Path | None, args: Namespace) -> dict[str, Any]:
    table = read(path, **{name: vars(args)[name] for name in _READ_OPTIONS})
    # Imported after reading, so that a fault in the file shows without the wait for torch.
    from torchid.cli import fitting, preparation, summary

    data = preparation.prepare(table, args)
    fits = fitting.fit(data, args)
    numbers, points = summary.summarize(path, data, fits, args)
    if folder is not None:
        from torchid.cli import figures, report

        images = figures.draw(data, fits, points)
        output.write_results(folder, numbers, points, report.render(numbers, images), images)
    return numbers


def _complain(path: Path, error: Exception) -> str:
    message = terminal.plain(explain(error))
    print(f"torchid: {terminal.plain(path)}: {message}", file=sys.stderr)
    return message
