"""Which back ends propose for a given job, from the fastest to the most exact."""

from collections.abc import Callable, Container
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchid.neighbors.backends.gram import Gram
from torchid.neighbors.backends.integers import Coding, IntegerProposer
from torchid.neighbors.backends.proposal import Direct, Proposer, SciPyTree
from torchid.neighbors.backends.scanning import Scan, faiss_scan, torch_scan
from torchid.neighbors.backends.tiles import Tiles
from torchid.neighbors.fused import card_scan
from torchid.neighbors.space import Space
from torchid.numerics import full_float32

BACKENDS = ("auto", "faiss", "kdtree", "torch")

# A job's work is its pairs times their features, with 32 more for selecting. Below the first amount, one
# plain product is done before rounded tables are set up. The second takes torch about a tenth of a second:
# smaller jobs never load the compiled kernels.
_SMALL_JOB, _COMPILED_JOB = 2e8, 4e9
# The kernels prepare every point, which few queries don't repay; beside one plain product, nor do few points.
# They also measure and sort several points for each neighbour, which costs as much as this many pairs with
# this many more features.
_FEWEST_QUERIES, _FEWEST_POINTS, _MOST_NEIGHBORS = 256, 2500, 512
_NEIGHBOR_PAIRS, _NEIGHBOR_FEATURES = 40, 200
# Up to this many points, pruning by cells can't repay setting up tiles.
_UNPRUNED_POINTS = 10_000
# Without matrix products, a Manhattan distance costs torch this many times more.
_MANHATTAN_WORK = 16
# bfloat16 holds every whole number up to this one.
_BFLOAT16_WHOLE = 256
# Manhattan and Hamming distances are ranked through a column for each value, up to these many.
_MAX_LEVELS = {"manhattan": 5, "hamming": 32}


class Backend(NamedTuple):
    """A link of the chain. ``bind`` takes the points and their mask.

    ``spares(k)`` is how many candidates beyond the k neighbours its rounding calls for.
    """

    name: str
    bind: Callable[[Tensor, Tensor | None], Proposer]
    spares: Callable[[int], int] = lambda k: 0


def backend_chain(
    points: Tensor, queries: Tensor, k: int, space: Space, backend: str, built: Container[str] = ()
) -> list[Backend]:
    """The back ends to try in turn on the rows that the earlier ones could not certify.

    The choice follows from the shapes, the metric, the hardware and which back ends are ``built`` already.
    """
    (n_clouds, n_points, n_features), n_queries = points.shape, queries.shape[1]
    one_on_cpu = n_clouds == 1 and points.is_cpu
    if backend in ("faiss", "kdtree") and not one_on_cpu:
        raise ValueError(f"backend={backend!r} takes one cloud on the CPU; use 'auto' or 'torch'.")
    if backend == "kdtree" and space.metric in ("hamming", "precomputed"):
        raise ValueError(f"backend='kdtree' does not support metric={space.metric!r}.")
    direct = Backend("direct", partial(Direct, space=space))
    tree = Backend("tree", lambda points, _: SciPyTree(points, space))
    if backend == "kdtree":
        return [tree]
    if space.metric == "precomputed":
        return [direct]
    if space.order < 2 and (ranking := integer_ranking(points, queries, space, _MAX_LEVELS[space.metric])):
        return [ranking]
    if space.metric == "hamming":
        return [direct]

    work = n_clouds * n_points * n_queries * (n_features + 32) * (_MANHATTAN_WORK if space.order == 1 else 1)
    chain = [*(_products(points, k, space, backend, work) if space.order == 2 else []), direct]
    if backend == "auto" and one_on_cpu:
        if few := "tree" in built or _few_features(points, n_queries, k, space):
            chain = [tree]
        large = work > _COMPILED_JOB and n_queries >= _FEWEST_QUERIES
        large &= max(n_points, n_queries) >= _FEWEST_POINTS or not space.is_flat
        spares = (n_features > 8) + n_features // 1000
        listing = n_queries * (k + spares) * _NEIGHBOR_PAIRS * (n_features + _NEIGHBOR_FEATURES)
        repaid = "compiled" in built or (large and (few or work > listing))
        if repaid and k <= _MOST_NEIGHBORS and (space.order == 2 or space.period is None):
            return [
                Backend("compiled", lambda points, _: _compiled(points, space), lambda k: spares + k // 64),
                *chain,
            ]
    return chain


def _compiled(points: Tensor, space: Space) -> Proposer:
    from torchid.neighbors.compiled import Compiled

    return Compiled(points, space)


def _few_features(points: Tensor, n_queries: int, k: int, space: Space) -> bool:
    """Whether SciPy's tree beats torch whatever the data's own dimension."""
    _, n_points, n_features = points.shape
    if not space.is_flat:
        return n_features <= 10
    most = 3 if n_points < 2000 else 5 if n_points < 500_000 else 8
    return n_queries >= _FEWEST_QUERIES and n_features <= most and n_points > 1024 + 12 * k


def _products(points: Tensor, k: int, space: Space, backend: str, work: float) -> list[Backend]:
    """Matrix products in each precision that the device has."""

    def tiles(dtype: torch.dtype, scan: Scan = torch_scan) -> Backend:
        bind = partial(Tiles, dtype=dtype, scan=scan, space=space)
        return Backend(f"tiles {dtype}", bind, lambda k: k // 2 + 6 if dtype.itemsize == 2 else k // 16 + 1)

    if backend == "faiss":
        return [tiles(torch.float32, faiss_scan), tiles(torch.float64)]
    finer = [tiles(torch.float32), tiles(torch.float64)]
    if not points.is_cpu:
        scan = card_scan(points.device) if work > _COMPILED_JOB else torch_scan
        return [tiles(torch.float16, scan), *finer]
    halved = work > _SMALL_JOB and has_bfloat16()
    if space.is_flat and _plain_product_is_faster(points, k, work, halved):
        return [Backend("gram", Gram, lambda k: k // 16 + 1 + points.shape[2] // 1000), finer[-1]]
    return [tiles(torch.bfloat16), *finer] if halved else finer


def _plain_product_is_faster(points: Tensor, k: int, work: float, halved: bool) -> bool:
    """Rounding to bfloat16 pays on many or long rows, the later the more spares it would need."""
    _, n_points, n_features = points.shape
    few = n_points <= min(1024 + 12 * k, 4096) and n_points * n_features <= 2**18 + 2**11 * k
    return (
        few or work <= _SMALL_JOB or (not halved and (work <= _COMPILED_JOB or n_points <= _UNPRUNED_POINTS))
    )


def has_bfloat16() -> bool:
    """Whether torch multiplies bfloat16 by this CPU's own instructions."""
    # The second test is oneDNN's, which its own variables can hold to an older instruction set.
    return bool(torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def integer_ranking(points: Tensor, queries: Tensor, space: Space, max_levels: int) -> Backend | None:
    """The back end for whole numbers, if these are such, in the fastest dtype that keeps them exact."""
    coding = Coding.of(points, queries, space, max_levels)
    if coding is None:
        return None
    # Products of whole numbers up to 1,024 are exact in float16, and so in TF32.
    dtype = torch.float16
    if points.is_cpu:
        dtype = torch.float32 if full_float32() else torch.float64
        dtype = torch.bfloat16 if coding.largest <= _BFLOAT16_WHOLE and has_bfloat16() else dtype
    return Backend("integers", partial(IntegerProposer, coding=coding, dtype=dtype))
