"""Which back ends propose for a given job, from the fastest to the most exact."""

import functools
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from torchid.memory import budget
from torchid.neighbors.backends.gram import Gram
from torchid.neighbors.backends.integers import Coding, IntegerProposer
from torchid.neighbors.backends.proposal import Direct, FaissManhattan, Proposer, Tree
from torchid.neighbors.backends.scanning import Scan, faiss_scan, symmetry_pays, torch_scan
from torchid.neighbors.backends.screen import Products
from torchid.neighbors.backends.tiles import Tiles
from torchid.neighbors.differences import faiss_is_safe
from torchid.neighbors.space import Space
from torchid.numerics import full_float32

BACKENDS = ("auto", "faiss", "kdtree", "torch")

BackendFactory = Callable[[Tensor, Tensor | None], Proposer]
"""Binds a back end to points and their mask."""

# Below this many multiply-adds, float32 is done before a cheaper precision has been set up.
_SMALL_JOB = 2e8
# bfloat16 holds every whole number up to this one.
_BFLOAT16_WHOLE = 256
_FEW_LEVELS, _MAX_LEVELS = 5, 32
_SPARSE_SQUARE = 32
_PROBES, _PROBE_RANK = 16, 32


def backend_chain(
    points: Tensor, queries: Tensor, k: int, space: Space, backend: str
) -> list[BackendFactory]:
    """The back ends to try in turn on the rows that the earlier ones could not certify."""
    (n_clouds, n_points, n_features), n_queries = points.shape, queries.shape[1]
    one_on_cpu = n_clouds == 1 and points.device.type == "cpu"
    direct = functools.partial(Direct, space=space)
    has_tree = space.metric not in ("hamming", "precomputed")
    if backend in ("faiss", "kdtree") and not one_on_cpu:
        raise ValueError(f"backend={backend!r} takes one cloud on the CPU; use 'auto' or 'torch'.")
    if backend == "kdtree" and not has_tree:
        raise ValueError(f"backend='kdtree' does not support metric={space.metric!r}.")
    large = n_clouds * n_points * n_queries * (n_features + 32) > _SMALL_JOB
    if space.is_flat and backend in ("auto", "torch") and _gram_is_faster(points, k, large):
        return [
            Gram,
            functools.partial(Tiles, dtype=torch.float64, scan=torch_scan, embed=space.unroll),
            direct,
        ]
    if backend == "kdtree" or (
        backend == "auto" and one_on_cpu and has_tree and _tree_is_faster(points, queries, k, space)
    ):
        return [functools.partial(Tree, space=space)]

    if backend == "auto" and (coding := _sparse_coding(points, queries, space, large)):
        return [ranking(coding, points.device, large)]
    if space.metric == "hamming" and (one_hot := _one_hot_tiles(points)):
        tiles = one_hot
    elif space.order == 2 and space.metric != "precomputed":
        tiles = functools.partial(Tiles, embed=space.unroll)
    else:
        manhattan = space == Space("manhattan") and one_on_cpu and backend != "torch"
        return (
            [FaissManhattan, direct]
            if manhattan and (backend == "faiss" or (large and faiss_is_safe()))
            else [direct]
        )
    # FAISS cannot use the symmetry that halves torch's work on wide data.
    halved = n_queries == n_points and symmetry_pays(points, k + 3)
    screens = _screens(points.device, backend, large, n_clouds == 1 and not halved)
    if space.period is not None:
        # Unrolling the box is itself only as exact as float64, which that screen's bound would not cover.
        screens = [screen for screen in screens if screen[0] != torch.float64]
    return [*(functools.partial(tiles, dtype=dtype, scan=scan) for dtype, scan in screens), direct]


def ranking(coding: Coding, device: torch.device, large: bool = True) -> BackendFactory:
    """The back end for whole numbers, in the fastest dtype that keeps their products exact."""
    dtype = _screens(device, "torch", large and coding.largest <= _BFLOAT16_WHOLE, False)[0][0]
    return functools.partial(IntegerProposer, coding=coding, dtype=dtype)


def _sparse_coding(points: Tensor, queries: Tensor, space: Space, large: bool) -> Coding | None:
    """The coding of whole numbers that tie so often that a screen would be wasted on them."""
    if space.order == 1:
        return Coding.of(points, queries, space, _FEW_LEVELS)
    # A GPU would stall on the test, which most data fail; and among very many points pruning may gain more.
    wide = points.is_cpu and large and points.shape[1] <= 50_000 and points.shape[2] >= 128
    coding = Coding.of(points, queries, space, _FEW_LEVELS) if wide else None
    return coding if coding is not None and coding.largest <= _SPARSE_SQUARE else None


def _one_hot_tiles(points: Tensor) -> Callable[..., Tiles] | None:
    """Hamming distance as a squared Euclidean one between one-hot codes, if the data have few levels.

    A level that the sample missed is coded as zeros, which can only shorten distances, as a floor may.
    """
    levels = points[:, :: max(1, points.shape[1] // 256)].unique()
    # Of two levels one code is enough, and a difference then counts once instead of twice.
    levels, weight = (levels[:1], 1) if len(levels) <= 2 else (levels, 2)
    if len(levels) > _MAX_LEVELS or 16 * points.numel() * len(levels) > budget(points.device):
        return None
    return functools.partial(
        Tiles,
        embed=lambda rows: (rows[..., None] == levels).flatten(-2).float(),
        floor=lambda lengths: lengths.square() / (weight * points.shape[-1]),
    )


def _gram_is_faster(points: Tensor, k: int, large: bool) -> bool:
    """Rounding pays on many or long rows, the later the more spare candidates it would need."""
    _, n_points, n_features = points.shape
    few = n_points <= min(1024 + 12 * k, 4096) and n_points * n_features <= 2**18 + 2**11 * k
    # Its products on a GPU are in float64, at which many cards are slow.
    return few and (points.is_cpu or not large)


def _tree_is_faster(points: Tensor, queries: Tensor, k: int, space: Space) -> bool:
    """A tree's cost grows with the dimension at the scale of the neighbours, which probe queries tell."""
    (_, n_points, n_features), n_queries = points.shape, queries.shape[1]
    if n_features <= 10 and (space.order == 1 or space.period is not None):
        return True
    if n_queries >= 256 and n_features <= (3 if n_points < 2000 else 5 if n_points < 500_000 else 8):
        return True
    if n_features > 128 or min(n_points, n_queries) < max(4096, n_points / 16):
        return False
    probes = queries[0, :: n_queries // _PROBES]
    lengths = torch.cdist(probes, points[0], compute_mode="donot_use_mm_for_euclid_dist")
    lengths = lengths.topk(_PROBE_RANK + 1, largest=False).values[:, 1:]
    dimensions = (_PROBE_RANK - 2) / (lengths[:, -1:] / lengths).log().sum(1)
    # Near-copies and overflow tell nothing, and a tree on the wrong data is by far the worse mistake.
    dimensions = dimensions.where(dimensions > 0.5, math.inf)
    # Microseconds per query, fitted on smooth manifolds; only their ratio matters.
    by_tree = 0.011 * n_features * math.sqrt(k) * float((1.75**dimensions).mean())
    return by_tree < 0.6 * n_points**0.25 + 0.05 * k


def _screens(
    device: torch.device, backend: str, large: bool, suits_faiss: bool
) -> list[tuple[torch.dtype, Scan]]:
    exact: list[tuple[torch.dtype, Scan]] = [(torch.float64, torch_scan)]
    if device.type != "cpu":
        # Neither dtype is touched by the user's TF32 setting.
        return [(torch.float16, torch_scan), *exact]
    if backend == "faiss":
        return [(torch.float32, faiss_scan), *exact]
    if full_float32():
        exact.insert(0, (torch.float32, torch_scan))
    if large and _seconds(torch.bfloat16, torch_scan) < 0.7 * _seconds(torch.float32, torch_scan):
        # Its sums are float32 already, so what defeats it mostly defeats float32 too.
        return [(torch.bfloat16, torch_scan), exact[-1]]
    raced = large and suits_faiss and backend == "auto" and faiss_is_safe()
    if raced and _seconds(torch.float32, faiss_scan) < 1.2 * _seconds(torch.float32, torch_scan):
        return [(torch.float32, faiss_scan), exact[-1]]
    return exact


@functools.cache
def _seconds(dtype: torch.dtype, scan: Scan) -> float:
    """The time of one tile on this CPU. Flags don't tell it: they depend on the libraries' kernels too."""
    generator = torch.Generator().manual_seed(0)
    table = torch.rand(1, 1024, 256, generator=generator, device="cpu").to(dtype)
    times, product = [], Products()
    for _ in range(4):
        start = time.perf_counter()
        scan(table[:, :512], table, 1, product)
        times.append(time.perf_counter() - start)
    return min(times)
