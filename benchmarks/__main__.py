"""The benchmarks' command line."""

import argparse
import re
import sys
from pathlib import Path

from benchmarks import harness

SUITES = ["neighbors", "dimension", "mixture", "elastic", "trajectories", "nn", "representations"]


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Time torchid beside its peers."
    )
    parser.add_argument("suite", nargs="?", choices=SUITES, help="by default, all of them")
    parser.add_argument("pattern", nargs="?", default="", help="run only the jobs whose name matches")
    parser.add_argument("--out", type=Path, help="also append the Markdown rows to this file")
    parser.add_argument("--one-process", action="store_true", help="quicker, but without peak memory")
    args = parser.parse_args()

    all_agreed = True
    for suite in [args.suite] if args.suite else SUITES:
        print(f"\n### {suite}\n\n{harness.HEADER}", flush=True)
        for number, job in enumerate(harness.jobs(suite)):
            if re.search(args.pattern, job.name):
                rows, agreed = harness.run(suite, number, args.one_process)
                all_agreed &= agreed
                print(*rows, sep="\n", flush=True)
                if args.out:
                    with args.out.open("a") as file:
                        print(*rows, sep="\n", file=file)
    return 0 if all_agreed else 1


if __name__ == "__main__":
    sys.exit(main())
