"""Small operations on tensors that torch lacks, or lacks on some device."""

import torch
from torch import Tensor

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """``values[b, rows[b]]`` for ``(batch, n, ...)`` values and ``(batch, m)`` rows."""
    if len(values) == 1:
        return values[0].index_select(0, rows[0].to(values.device))[None]
    return values[torch.arange(len(values), device=values.device)[:, None], rows.to(values.device)]


def flagged_rows(flags: Tensor) -> Tensor:
    """``(batch, m)`` rows that include all flagged ones; a cloud with fewer is padded with its others."""
    if len(flags) == 1:
        return flags[0].nonzero().T
    return flags.argsort(dim=1, descending=True, stable=True)[:, : int(flags.sum(1).max())]


def median(values: Tensor, dim: int) -> Tensor:
    """The lower median along a kept ``dim``. Under deterministic algorithms CUDA refuses torch's own."""
    return values.kthvalue((values.shape[dim] + 1) // 2, dim, keepdim=True).values


def tree_roots(parents: Tensor) -> Tensor:
    """Each node's root in a forest of ``(..., nodes)`` parents, in which a root is its own parent."""
    while not torch.equal(ancestors := parents.gather(-1, parents), parents):
        parents = ancestors
    return parents


def as_words(values: Tensor) -> Tensor:
    """The bits of any tensor as a flat run of integers, for hashing."""
    return values.detach().reshape(-1).contiguous().view(_WORDS[values.itemsize])


def full_float32() -> bool:
    """Whether the user's settings leave float32 matrix products on the CPU at full precision."""
    return torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
