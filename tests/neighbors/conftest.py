import logging
import math

import pytest

from torchid.neighbors.backends import chain, scanning, tiles


@pytest.fixture(
    params=["auto", "faiss", "kdtree", "torch", "low precision", "compiled tree", "compiled scan"]
)
def backend(request, device, monkeypatch):
    """Each back end, whatever the size of the job and the CPU. "low precision" is torch's 16-bit screen.

    Only "auto" takes the short cut for small clouds.
    """
    name = request.param
    if name != "auto":
        monkeypatch.setattr(chain, "_plain_product_is_faster", lambda *job: False)
    if name not in ("auto", "torch", "low precision") and device.type != "cpu":
        pytest.skip("a CPU back end")
    if name == "faiss":
        pytest.importorskip("faiss")
    if name.startswith("compiled"):
        from torchid.neighbors.compiled import proposer as compiled

        monkeypatch.setattr(chain, "_COMPILED_JOB", 0)
        monkeypatch.setattr(chain, "_FEWEST_QUERIES", 0)
        monkeypatch.setattr(chain, "_FEWEST_POINTS", 0)
        monkeypatch.setattr(chain, "_NEIGHBOR_PAIRS", 0)
        monkeypatch.setattr(compiled, "_FEW_FEATURES", 8 * (name == "compiled tree"))
        monkeypatch.setattr(compiled, "_WIDEST_TREE", 10**6 if name == "compiled tree" else 8)
        monkeypatch.setattr(compiled.BoxTree, "cost", lambda *job: 0 if name == "compiled tree" else math.inf)
        return "auto"
    monkeypatch.setattr(chain, "has_bfloat16", lambda: name == "low precision")
    if name == "low precision":
        monkeypatch.setattr(chain, "_SMALL_JOB", 0)
        return "torch"
    return name


@pytest.fixture
def small_cells(monkeypatch):
    """Prune, and split the columns, at sizes that brute force can check in full."""
    monkeypatch.setattr(scanning, "_CPU_BLOCK", 0)
    monkeypatch.setattr(scanning, "_CUDA_BLOCK", 0)
    monkeypatch.setattr(tiles, "cell_count", lambda n_points, *_: 12 * (n_points >= 300))


@pytest.fixture
def rounds(caplog):
    """Call it for what the search has told the user of each round so far."""
    caplog.set_level(logging.INFO, "torchid.neighbors")
    return lambda: caplog.messages
