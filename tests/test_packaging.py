"""The wheel built from a git URL installs outside the checkout and runs. The dependencies are shared."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the project, so that building leaves nothing in the checkout."""
    shutil.copytree(
        ROOT / "torchid", tmp_path / "source/torchid", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All files"]):
        call("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}


def test_an_installed_copy_runs_analyze(source, tmp_path):
    pytest.importorskip("setuptools", "77")
    site = tmp_path / "site"
    call(*PIP, "install", *OFFLINE, "--target", site, git_url(source))
    assert files_in(site / "torchid") == files_in(source / "torchid")
    assert (site / "torchid/py.typed").exists()

    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert call(sys.executable, "-c", "import torchid; print(torchid.__file__)", **outside).startswith(
        str(site)
    )
    np.savetxt(
        tmp_path / "plane.txt", np.random.default_rng(0).uniform(size=(200, 2)) @ [[1, 0, 1], [0, 1, 2]]
    )
    call(site / "bin/torchid", "analyze", "plane.txt", "--out", "out", "--nodes", "5", **outside)
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (round(summary["dimension"]), summary["skipped"]) == (2, {})
    assert (tmp_path / "out/report.html").read_text("utf-8").count("<script") >= 2
