"""Kernels for the lengths of chosen pairs, from their coordinate differences.

Each takes ``(m, features)`` starts, ``(n, features)`` targets, and ``(m, k)`` ends, which are rows of the
targets. A length depends on its two rows alone, so chunks, shards and back ends all give the same bits.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torchid.memory import chunks
from torchid.neighbors.faiss_loading import faiss_is_safe, load_faiss

# The error of a float32 sum grows with the number of its terms, so long rows are summed in runs.
_RUN, _SHORTEST_RUN = 512, 64
# Outside these lengths, float32 squares underflow or overflow.
_LEAST, _MOST = 1e-14, 1e18

Norm = Callable[[Tensor], Tensor]


def gathered(norm: Norm, starts: Tensor, targets: Tensor, ends: Tensor) -> Tensor:
    """``norm`` of the differences, on any device and with a gradient."""
    (n_starts, k), n_features = ends.shape, targets.shape[1]
    parts = chunks(n_starts, 2 * starts.itemsize * n_features * k, targets.device)
    if starts.requires_grad or targets.requires_grad:
        return torch.cat([norm(targets[ends[rows]] - starts[rows, None]).to(targets) for rows in parts])
    lengths = targets.new_empty(n_starts, k)
    near = targets.new_empty(parts[0].stop * k if parts else 0, n_features)
    for rows in parts:
        named = ends[rows].flatten()
        some = torch.index_select(targets, 0, named, out=near[: len(named)]).view(-1, k, n_features)
        lengths[rows] = norm(some.to(starts.dtype).sub_(starts[rows, None]))
    return lengths


def euclidean32(exact: Norm, starts: Tensor, targets: Tensor, ends: Tensor) -> Tensor:
    """Lengths summed in float32 on the CPU, good to 4e-6. Those beyond its range come from ``exact``."""
    if (run := _even_run(targets.shape[1])) and faiss_is_safe():
        lengths = _fused(starts, targets, ends, run)
    else:
        lengths = gathered(_norm_in_runs, starts, targets, ends)
    least, most = map(float, lengths.aminmax()) if lengths.numel() else (1, 1)
    if least < _LEAST or most > _MOST:
        pairs = ((lengths < _LEAST) | (lengths > _MOST)).nonzero()
        for part in chunks(len(pairs), 8 * targets.shape[1], targets.device):
            rows, ranks = pairs[part].unbind(1)
            differences = targets.index_select(0, ends[rows, ranks]).sub_(starts.index_select(0, rows))
            lengths[rows, ranks] = exact(differences).float()
    return lengths


@functools.cache
def _even_run(n_features: int) -> int | None:
    """The longest run into which a row divides evenly."""
    runs = range(min(n_features, 2 * _RUN), min(n_features, _SHORTEST_RUN) - 1, -1)
    return next((run for run in runs if n_features % run == 0), None)


def _fused(starts: Tensor, targets: Tensor, ends: Tensor, run: int) -> Tensor:
    """FAISS reads each pair once and stores no differences, which is five to ten times faster."""
    faiss, n_runs = load_faiss(), targets.shape[1] // run
    if n_runs > 1:
        ends = torch.arange(n_runs, device="cpu")[:, None].add(ends[:, None], alpha=n_runs)
    squares = starts.new_empty(ends.shape)
    # The list keeps the arrays alive while FAISS holds their addresses.
    arrays = [values.contiguous().numpy() for values in (squares, starts, targets, ends)]
    kernel = faiss.fvec_L2sqr_by_idx
    # Imported before torch, FAISS has threads of its own, which would hang a forked DataLoader worker.
    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(torch.get_num_threads())
    try:
        kernel(*map(faiss.swig_ptr, arrays), run, len(starts) * n_runs, ends.shape[-1])
    finally:
        faiss.omp_set_num_threads(threads)
    return squares.sqrt_() if n_runs == 1 else squares.sum(1, dtype=torch.float64).sqrt_().float()


def _norm_in_runs(differences: Tensor) -> Tensor:
    if (whole := differences.shape[-1] // _RUN * _RUN) > _RUN:
        runs = torch.linalg.vector_norm(differences[..., :whole].unflatten(-1, (-1, _RUN)), dim=-1)
        differences = torch.cat([runs, differences[..., whole:]], -1)
    return torch.linalg.vector_norm(differences, dim=-1)
