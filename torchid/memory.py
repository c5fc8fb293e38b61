"""The working-memory budget, chunks that respect it, and early refusal of what cannot fit."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch

_CPU_BUDGET = 512 * 2**20
# A chunk this small stays in cache, and the allocator reuses it instead of faulting in new pages.
_CPU_CHUNK = 4 * 2**20
_CUDA_CHUNK = 2**30
_CGROUP = Path("/sys/fs/cgroup")

_budget: ContextVar[int | None] = ContextVar("torchid_memory_budget", default=None)


@contextmanager
def memory_budget(n_bytes: int) -> Iterator[None]:
    """Limit torchid's working memory, on any device, inside a ``with`` block.

    The budget covers temporaries and working copies of the data, not the input or the results. Data whose
    working copies exceed it are streamed in chunks.

    Parameters
    ----------
    n_bytes : int
        The budget, at least 65,536.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(500)
    >>> with torchid.memory_budget(1_000_000):
    ...     torchid.knn(X, 2).indices.shape
    torch.Size([500, 2])
    """
    if n_bytes < 2**16:
        raise ValueError(f"The memory budget is in bytes and must be at least 65,536; got {n_bytes}.")
    token = _budget.set(int(n_bytes))
    try:
        yield
    finally:
        _budget.reset(token)


def capacity(device: torch.device) -> int:
    """Bytes that this process could hold on the device at most."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    physical = _physical_memory()
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return physical if limit == resource.RLIM_INFINITY else min(physical, limit)


@functools.cache
def _physical_memory() -> int:
    """The machine's memory, or less under a container's limit."""
    limits = (_CGROUP / name for name in ("memory.max", "memory/memory.limit_in_bytes"))
    sizes = [text for path in limits if path.exists() and (text := path.read_text().strip()).isdecimal()]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *map(int, sizes)])


def budget(device: torch.device) -> int:
    """Bytes of working memory: the user's budget, or else a quarter of the device."""
    return _budget.get() or max(_CPU_BUDGET, capacity(device) // 4)


def chunk_rows(row_bytes: int, device: torch.device, least: int = 1) -> int:
    """How many rows to handle at once when each needs ``row_bytes`` of temporaries.

    If the budget allows, they are at ``least`` that many: enough to pay for reading a product's other factor.
    """
    size = max(_CPU_CHUNK if device.type == "cpu" else _CUDA_CHUNK, least * row_bytes)
    return max(1, min(size, budget(device) // 4) // max(1, row_bytes))


def chunks(n_rows: int, row_bytes: int, device: torch.device, least: int = 1) -> list[slice]:
    """Slices that cover ``range(n_rows)``, each of at most `chunk_rows` rows."""
    step = chunk_rows(row_bytes, device, least)
    return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


def check_memory(n_bytes: int, what: str, device: torch.device) -> None:
    """Refuse, before allocating it, a result that the device cannot hold."""
    available = capacity(device)
    if n_bytes > available:
        raise MemoryError(
            f"{what} would need {n_bytes / 1e9:,.1f} GB, but {device} has {available / 1e9:,.1f} GB."
        )
