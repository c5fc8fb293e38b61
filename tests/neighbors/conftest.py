import pytest
import torch

from torchid.neighbors.backends import chain as backends, scanning, tiles


@pytest.fixture(params=["auto", "faiss", "kdtree", "torch", "low precision"])
def backend(request, device, monkeypatch):
    """Each back end. "low precision" is torch's 16-bit screen, whatever the size of the job and the CPU.

    Only "auto" takes the short cut for small clouds.
    """
    if request.param != "auto":
        monkeypatch.setattr(backends, "_gram_is_faster", lambda *job: False)
    if request.param in ("faiss", "kdtree") and device.type != "cpu":
        pytest.skip("a CPU back end")
    if request.param == "faiss":
        pytest.importorskip("faiss")
    if request.param != "low precision":
        return request.param
    monkeypatch.setattr(backends, "_SMALL_JOB", 0)
    monkeypatch.setattr(backends, "_seconds", lambda dtype, scan: torch.finfo(dtype).bits)
    return "torch"


@pytest.fixture
def small_cells(monkeypatch):
    """Prune, and split the columns, at sizes that brute force can check in full."""
    monkeypatch.setattr(scanning, "_CPU_BLOCK", 0)
    monkeypatch.setattr(scanning, "_CUDA_BLOCK", 0)
    monkeypatch.setattr(tiles, "cell_count", lambda n_points, *_: 12 * (n_points >= 300))
