"""The working-memory budget, chunks that respect it, and early refusal of what cannot fit."""

import functools
import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import psutil
import torch

# Below this, chunks would be too small to make headway, and the system can usually find as much.
_LEAST_FREE = 2**26
# Asking what is free takes as long as a small fit.
_REFRESH_SECONDS = 0.2
# A chunk this small stays in cache, and the allocator reuses it instead of faulting in new pages.
_CPU_CHUNK = 4 * 2**20
_CUDA_CHUNK = 2**30
_CGROUP, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_budget: ContextVar[int | None] = ContextVar("torchid_memory_budget", default=None)
_default_budgets: dict[torch.device, tuple[float, int]] = {}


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
        return _physical_memory()
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return _physical_memory() if limit == resource.RLIM_INFINITY else min(_physical_memory(), limit)


@functools.cache
def _physical_memory() -> int:
    """The machine's memory, or less under the limit of a container or of a job scheduler."""
    limits = []
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, own = line.split(":", 2)
        if controllers in ("", "memory"):
            # Slurm sets its limit on an ancestor of the task's own group.
            name, path = "memory.limit_in_bytes" if controllers else "memory.max", Path(own.lstrip("/"))
            limits += [_CGROUP / controllers / folder / name for folder in (path, *path.parents)]
    sizes = [text for path in limits if path.exists() and (text := path.read_text().strip()).isdecimal()]
    return min([psutil.virtual_memory().total, *map(int, sizes)])


def _free(device: torch.device) -> int:
    """Bytes that this process could still take."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    used = psutil.Process().memory_info()
    # The pages of a mapped file give way to anything else.
    return min(psutil.virtual_memory().available, _physical_memory() - used.rss + getattr(used, "shared", 0))


def budget(device: torch.device) -> int:
    """Bytes of working memory: the user's; or a quarter of the device, within half of what is free."""
    if chosen := _budget.get():
        return chosen
    expiry, size = _default_budgets.get(device, (0.0, 0))
    if time.monotonic() > expiry and not (
        size and device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    ):
        # A power of two keeps the chunks, and so the order of sums, the same from one fit to the next.
        size = min(capacity(device) // 4, 2 ** (max(_free(device), _LEAST_FREE).bit_length() - 2))
        _default_budgets[device] = time.monotonic() + _REFRESH_SECONDS, size
    return size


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


def empty_like(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """``like.new_empty``. On the CPU, NumPy gives it huge pages, which fault in several times faster."""
    dtype = dtype or like.dtype
    if not like.is_cpu or (n_bytes := math.prod(shape) * dtype.itemsize) < _CPU_CHUNK:
        return like.new_empty(shape, dtype=dtype)
    return torch.from_numpy(np.empty(n_bytes, np.uint8)).view(dtype).view(*shape)


def check_memory(n_bytes: int, what: str, device: torch.device) -> None:
    """Refuse, before allocating it, a result that the device cannot hold."""
    available = capacity(device)
    if n_bytes > available:
        raise MemoryError(
            f"{what} would need {n_bytes / 1e9:,.1f} GB, but {device} has {available / 1e9:,.1f} GB."
        )
