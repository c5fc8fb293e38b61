"""Whole commands, imports and report included. Run `python -m benchmarks.command [PATTERN]`."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import scipy.sparse


def counts(path):
    """30,000 cells on three arms, each of which raises 300 of 20,000 genes. 5% of the counts are not 0."""
    import anndata

    rng = np.random.default_rng(0)
    base, blocks = rng.normal(0, 1.5, 20_000), []
    for _ in range(30):
        logs, time, arm = (
            np.tile(base, (1000, 1)),
            rng.uniform(size=(1000, 1)),
            rng.integers(3, size=(1000, 1)),
        )
        logs[:, :900] += 3 * time * (np.arange(900) // 300 == arm)
        shares = np.exp(logs) / np.exp(logs).sum(1, keepdims=True)
        depths = rng.lognormal(np.log(1300), 0.5, (1000, 1))
        blocks.append(scipy.sparse.csr_matrix(rng.poisson(shares * depths), dtype=np.float32))
    anndata.AnnData(scipy.sparse.vstack(blocks)).write_h5ad(path)


def embeddings(path, n_rows=20_000, n_features=384):
    """Unit vectors in 40 topics, with a spectrum that falls slowly, as that of sentence embeddings does."""
    rng = np.random.default_rng(0)
    latent = 0.7 * rng.normal(size=(40, n_features))[rng.integers(40, size=n_rows)]
    latent += rng.normal(size=(n_rows, n_features))
    X = (
        latent
        / np.sqrt(5 + np.arange(n_features))
        @ np.linalg.qr(rng.normal(size=(n_features, n_features))).Q
    )
    np.save(path, (X / np.linalg.norm(X, axis=1, keepdims=True)).astype(np.float32))


def fork(path, n_rows):
    """A noisy Y in 100 features."""
    rng = np.random.default_rng(0)
    arms = np.eye(3, dtype=np.float32)[rng.integers(3, size=n_rows)] * rng.uniform(0, 9, (n_rows, 1))
    np.save(path, ((arms + rng.normal(0, 0.3, arms.shape)) @ rng.normal(size=(3, 100))).astype(np.float32))


# Title: (file, what writes it, or None for one of the public data).
JOBS = {
    "worm, 1,805 x 10,000 counts": ("worm_counts.h5ad", None),
    "30,000 x 20,000 sparse counts": ("counts.h5ad", counts),
    "20,000 x 384 embeddings": ("embeddings.npy", embeddings),
    "MiniLM, 10,000 x 384": ("minilm_sentences.npy", None),
    "a fork, 100,000 x 100": ("fork.npy", lambda path: fork(path, 100_000)),
}


def run(file, out):
    """The seconds and the peak bytes of `torchid analyze`."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "torchid", "analyze", file, "--out", out, "--overwrite"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The command failed on {file}.")
    return time.perf_counter() - start, 1024 * usage.ru_maxrss


def opening_seconds(report):
    """From opening the report in headless Chromium to the last view being drawn."""
    from selenium import webdriver
    from selenium.webdriver.support.ui import WebDriverWait

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1200,1000"
    options.arguments.extend(flags.split() + ["--no-sandbox"] * (os.geteuid() == 0))
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        # A reader's browser has finished starting.
        time.sleep(1)
        browser.get(report.as_uri())
        ready = WebDriverWait(browser, 60).until(
            lambda _: browser.execute_script("return document.body.dataset.ready")
        )
    return int(ready) / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the jobs whose title matches")
    parser.add_argument(
        "--keep", type=Path, help="keep the inputs and results in this folder, and reuse the inputs"
    )
    args = parser.parse_args()
    print(
        "| `torchid analyze --out` on | Time | Peak memory | The fits | Quality table | Report | Opens in |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).absolute()
        for title, (name, write) in JOBS.items():
            file, out = (
                Path(folder if write else os.environ.get("TORCHID_DATA", "")) / name,
                folder / Path(name).stem,
            )
            if not re.search(args.pattern, title) or not (write or file.exists()):
                continue
            if not file.exists():
                write(file)
            seconds, peak = run(file, out)
            parts = json.loads((out / "summary.json").read_text())["seconds"]
            fits = sum(parts.get(part, 0) for part in ("dimension", "segments", "map", "tree"))
            report = out / "report.html"
            cells = f"{seconds:.1f} s | {peak / 1e9:.2f} GB | {fits:.1f} s | {parts['quality']:.1f} s"
            cells += f" | {report.stat().st_size / 1e6:.1f} MB | {opening_seconds(report):.1f} s"
            print(f"| {title} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
