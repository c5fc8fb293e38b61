"""The manual's code and the offline examples run, its links lead somewhere, and its reference is complete."""

import inspect
import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch

import torchid
from tests.public import NAMES, resolve
from torchid.cli.arguments import COMMANDS, make_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A block that can't run here is opened with ```python title="needs ...".
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
WITH_CODE = [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))]
# Left out: those that download a model, and the one that torchrun must start.
EXAMPLES = [
    path
    for path in sorted(ROOT.glob("examples/*.py"))
    if not re.search(r"^from transformers |torchrun ", path.read_text("utf-8"), re.MULTILINE)
]


def name_of(path):
    return path.name


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An empty working folder. Figures and the global seed are put back afterwards."""
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield tmp_path
    plt.close("all")


@pytest.mark.parametrize("page", WITH_CODE, ids=name_of)
def test_the_code_of_a_page_runs_from_top_to_bottom(page, scratch, request):
    text, names = page.read_text("utf-8"), {"__name__": "__main__"}
    if any("TORCHID_DATA" in block for block in BLOCK.findall(text)):
        request.getfixturevalue("data_dir")
    if "import anndata" in text:
        pytest.importorskip("anndata")
    for block in BLOCK.finditer(text):
        # The blank lines make a traceback give the page's own line numbers.
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), names)


@pytest.mark.parametrize("example", EXAMPLES, ids=name_of)
def test_an_example_runs_without_arguments(example, scratch, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(example)])
    try:
        runpy.run_path(example, run_name="__main__")
    except SystemExit as stop:
        assert not stop.code  # noqa: PT017
    assert capsys.readouterr().out or any(scratch.iterdir())


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("part", ["anndata", "datasets", "metrics", "nn"])
def test_the_reference_has_every_public_name(part):
    found = getattr(torchid, part)
    defined = [name for name, value in vars(found).items() if inspect.getmodule(value) is found]
    names = getattr(found, "__all__", None) or [name for name in defined if name[0] != "_"]
    listed = list(map(resolve, NAMES))
    assert [name for name in names if getattr(found, name) not in listed] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_is_documented(command, capsys):
    with pytest.raises(SystemExit):
        make_parser().parse_args([command, "--help"])
    options = set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) - {"--help"}
    assert options <= set(re.findall(r"--[a-z-]+", (ROOT / "docs/cli.md").read_text("utf-8")))
