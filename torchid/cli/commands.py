"""Running a command over its files. A file that fails does not stop the others."""

import inspect
from argparse import Namespace
from pathlib import Path
from typing import Any

from torchid.cli import output, terminal
from torchid.cli.errors import complain
from torchid.io import read
from torchid.progress import progress_bar


def run(args: Namespace) -> int:
    """Analyse each file, print the results, and return the exit status."""
    many = len(args.files) > 1
    folders = output.folders(args.out, args.files)
    try:
        inputs = [path for path in (*args.files, args.metadata, args.fit) if path is not None]
        output.check_targets([args.out, *folders] if args.out else [], args.save, inputs, args.overwrite)
        for folder in filter(None, (args.out, args.save and args.save.parent)):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        complain(args.out or args.save, error, args.traceback)
        return 1

    summaries = []
    with progress_bar(len(args.files), "Files", None if many else False) as bar:
        for path, folder in zip(args.files, folders, strict=True):
            try:
                summaries.append(_run_one(path, folder, args))
            except Exception as error:
                summaries.append({"file": str(path), "error": complain(path, error, args.traceback)})
            bar.update()
    if many and args.out:
        output.write_overview(args.out, summaries, terminal.overview(summaries))
    if args.json:
        print(output.to_json(summaries if many else summaries[0]))
    elif many:
        print(terminal.describe_many(summaries, args.out))
    elif "error" not in summaries[0]:
        print(terminal.describe(summaries[0], args.out))
    return int(any("error" in summary or summary["failed"] for summary in summaries))


def _run_one(path: Path, folder: Path | None, args: Namespace) -> dict[str, Any]:
    table = read(path, **{name: vars(args)[name] for name in inspect.getfullargspec(read).kwonlyargs})
    # Imported after reading, so that a fault in the file shows without the wait for torch.
    from torchid.cli import fitting, preparation, saving, summary

    recipe, fits = saving.load_fits(args.fit, args.device) if args.fit else (None, None)
    data = preparation.prepare(table, args, recipe)
    del table
    fits = fits or fitting.fit(data, args)
    if args.save:
        saving.save_fits(args.save, path, data, fits)
    fitting.assess(data, args, fits)
    for part, error in fits.failed.items():
        complain(f"{path}: {part}", error, args.traceback)
    numbers, points = summary.summarize(path, data, fits, args)
    if folder is not None:
        from torchid.cli import figures, report

        page, images = report.render(numbers, data, fits, points), {}
        try:
            images = figures.draw(data, fits, points)
        except Exception as error:  # The numbers are worth having without their figures.
            numbers["failed"]["figures"] = complain(f"{path}: figures", error, args.traceback)
        output.write_results(folder, numbers, points, page, images)
    return numbers
