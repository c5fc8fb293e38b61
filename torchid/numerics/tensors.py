"""Small operations on tensors that torch lacks, or lacks on some device."""

import os

import torch
from torch import Tensor

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}
_MATH_MODES = {
    True: ("DNNL_DEFAULT_FPMATH_MODE", "ONEDNN_DEFAULT_FPMATH_MODE"),
    False: ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),
}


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


def quantile(values: Tensor, among: Tensor | None, q: float, interpolate: bool = False) -> Tensor:
    """``(..., 1)`` quantiles of the marked ``(..., rows)`` that are not NaN, in float64; NaN without any.

    Unless interpolated, each is the value at or below its place. Torch's own refuses over 2^24 rows.
    """
    values = values.double() if among is None else values.double().where(among, torch.nan)
    place = q * ((~values.isnan()).sum(-1, keepdim=True, dtype=torch.float64) - 1).clamp_min(0)
    ordered = values.sort(-1).values
    below = ordered.gather(-1, place.long())
    return below.lerp(ordered.gather(-1, place.ceil().long()), place.frac()) if interpolate else below


def tree_roots(parents: Tensor) -> Tensor:
    """Each node's root in a forest of ``(..., nodes)`` parents, in which a root is its own parent."""
    while not torch.equal(ancestors := parents.gather(-1, parents), parents):
        parents = ancestors
    return parents


def as_words(values: Tensor) -> Tensor:
    """The bits of any tensor as a flat run of integers, for hashing."""
    return values.detach().reshape(-1).contiguous().view(_WORDS[values.itemsize])


def full_float32(device: torch.device | None = None) -> bool:
    """Whether float32 matrix products on a device, by default the CPU, keep every bit of their factors.

    Besides torch's flags, the libraries' own variables can lower them to TF32 or bfloat16, so a product is
    also tried.
    """
    on_cpu = device is None or device.type == "cpu"
    flags = torch.backends.mkldnn.matmul if on_cpu else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    lowered = any(
        os.environ.get(name, "0").upper() not in ("", "0", "STRICT") for name in _MATH_MODES[on_cpu]
    )
    if lowered or flags.fp32_precision not in ("none", "ieee"):
        return False
    identity = torch.eye(64, dtype=torch.float32, device=device or "cpu")
    factor = torch.full_like(identity, 1 + 2**-23)
    # Autocast leaves `out` alone.
    return torch.equal(torch.mm(factor, identity, out=torch.empty_like(factor)), factor)
