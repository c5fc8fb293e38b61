import ast
import subprocess
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path

import torchid

ROOT = Path(torchid.__file__).parent
# From the bottom, as in docs/architecture.md. Modules that are not named lie below all of these.
LAYERS = [
    ["numerics"],
    ["neighbors"],
    ["elastic", "datasets"],
    ["dimension", "metrics"],
    ["mixture"],
    ["io"],
    ["nn", "storage"],
    ["plot"],
    ["anndata"],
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
        for path in ROOT.rglob("*.py")
        for other in imported_parts(ast.parse(path.read_text("utf-8")))
    }
    assert ("dimension", "neighbors") in edges
    upward = {
        (part, other)
        for part, other in edges
        if part != other and HEIGHT.get(other, -1) >= HEIGHT.get(part, 0)
    }
    assert not upward


def test_a_part_uses_another_only_through_its_exported_names():
    """Figures are the exception: users import each from its module."""
    reached = set()
    for path in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            steps = (node.module or "").split(".") if isinstance(node, ast.ImportFrom) else []
            if (
                steps[:1] == ["torchid"]
                and len(steps) > 1
                and steps[1] not in (path.relative_to(ROOT).parts[0], "plot")
            ):
                exported = getattr(import_module(f"torchid.{steps[1]}"), "__all__", None)
                names = steps[2:3] or [alias.name for alias in node.names]
                reached |= {
                    (path.name, steps[1], name) for name in names if exported and name not in exported
                }
    assert not reached


def test_no_class_name_means_two_things():
    trees = (ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py"))
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == ["Lattice"]


def test_first_use_from_several_threads():
    script = """
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
import torchid
names = "TwoNN Hidalgo PrincipalTree knn probe nn.ElasticLayer dimension.Gride metrics.qnp load".split()
with ThreadPoolExecutor(len(names)) as pool:
    assert all(pool.map(lambda name: callable(attrgetter(name)(torchid)), names))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT.parent, timeout=200)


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
