"""Analyse scikit-learn's handwritten digits with the command line: ``python examples/digits.py DIR``."""

import sys
from pathlib import Path

from sklearn.datasets import load_digits

from torchid.cli import main

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "demo")
folder.mkdir(parents=True, exist_ok=True)
table = folder / "digits.csv"
load_digits(as_frame=True).frame.rename(columns={"target": "digit"}).astype(int).to_csv(table, index=False)
sys.exit(main(["analyze", str(table), "--label", "digit", "--out", str(folder), "--overwrite"]))
