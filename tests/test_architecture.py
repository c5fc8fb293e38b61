import ast
import subprocess
import sys
from pathlib import Path

import torchid

ROOT = Path(torchid.__file__).parent
# From the bottom, as in docs/architecture.md. Modules that are not named lie below all of these.
LAYERS = [
    ["neighbors"],
    ["elastic", "datasets"],
    ["dimension", "metrics"],
    ["mixture"],
    ["nn", "anndata", "storage"],
    ["plot"],
    ["cli"],
    ["__main__"],
]
HEIGHT = {part: height for height, parts in enumerate(LAYERS, 1) for part in parts}


def imported_parts(node):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ImportFrom):
            names = [f"{child.module}.{alias.name}" for alias in child.names]
        else:
            names = [alias.name for alias in child.names] if isinstance(child, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("torchid."))
        if not (isinstance(child, ast.FunctionDef) and child.name.startswith("plot")):
            yield from imported_parts(child)


def test_parts_import_only_from_below():
    edges = {
        (path.relative_to(ROOT).with_suffix("").parts[0], other)
        for path in [*ROOT.rglob("*.py"), *ROOT.glob("*/*.pyi")]
        for other in imported_parts(ast.parse(path.read_text("utf-8")))
    }
    assert ("dimension", "neighbors") in edges
    upward = {
        (part, other)
        for part, other in edges
        if part != other and HEIGHT.get(other, -1) >= HEIGHT.get(part, 0)
    }
    assert not upward


def test_import_is_lazy_and_every_name_works_without_faiss():
    script = """
import sys
sys.modules["faiss"] = None
import torchid
assert "torch" not in sys.modules
X = torchid.datasets.random_manifold(300, 3, 40, random_state=0)
assert round(float(torchid.estimate(X).dimension)) == round(float(torchid.nn.IntrinsicDimension()(X))) == 3
assert "sklearn" not in sys.modules
assert all(callable(getattr(torchid, name)) for name in torchid.__all__)
assert "matplotlib" not in sys.modules
X = torchid.datasets.random_manifold(3000, 3, 40, random_state=0)
assert torchid.knn(X, 2, "manhattan").distances.min() > torchid.knn(X, 2).distances.min() > 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT.parent)
