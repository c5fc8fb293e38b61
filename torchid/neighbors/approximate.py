"""An approximate FAISS search, for data that pruning cannot help, and its measured recall."""

import math

import torch
from torch import Tensor

from torchid.neighbors.backends.rounding import Frame
from torchid.neighbors.cloud import Cloud
from torchid.neighbors.faiss_loading import load_faiss
from torchid.neighbors.select import keep_nearest

_LINKS = 24
_SAMPLE = 256
_TARGET_RECALL = 0.95
_MAX_EFFORT = 1024


def approximate(cloud: Cloud, queries: Tensor | None, k: int) -> tuple[Tensor, Tensor, float]:
    """``(1, queries, k)`` lengths and indices from an HNSW graph, and their recall.

    The search effort doubles until one sample of the queries reaches the target recall. Another sample
    measures the recall that is returned. The lengths are exact for the points that were found.
    """
    space = cloud.space
    plain = cloud.mask is None and cloud.group is None and len(cloud.points) == 1
    if not plain or cloud.device.type != "cpu" or not space.is_flat:
        raise ValueError(
            "exact=False takes one unmasked cloud in one CPU process, with euclidean or cosine distance."
        )
    points = space.prepare(cloud.points, cloud.device)
    asking = points if queries is None else space.prepare(queries.detach(), cloud.device)
    frame = Frame.around(points, asking, None)
    graph = load_faiss().IndexHNSWFlat(points.shape[-1], _LINKS)
    graph.add(frame.place(points)[0].numpy())

    def find(rows: Tensor) -> tuple[Tensor, Tensor]:
        starts = asking[:, rows]
        found = graph.search(frame.place(starts)[0].numpy(), k + 1)[1]
        indices = torch.from_numpy(found)[None]
        missing = (indices < 0) | (indices == rows[:, None] if queries is None else False)
        lengths = space.lengths(starts, points, indices.clamp_min_(0)).masked_fill(missing, math.inf)
        return keep_nearest(lengths.to(cloud.dtype), indices, k)

    def find_exactly(rows: Tensor) -> tuple[Tensor, Tensor]:
        return cloud.neighbors(k, rows[None]) if queries is None else cloud.nearest(queries[:, rows], k)

    def recall(lengths: Tensor, true_lengths: Tensor) -> float:
        return float((lengths <= true_lengths[..., -1:]).double().mean())

    order = torch.randperm(asking.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    tuning, measuring = order[:_SAMPLE], order[-_SAMPLE:]
    truth = find_exactly(tuning)[0]
    graph.hnsw.efSearch = max(16, k + 1)
    while recall(find(tuning)[0], truth) < _TARGET_RECALL and graph.hnsw.efSearch < _MAX_EFFORT:
        graph.hnsw.efSearch *= 2
    parts = [find(rows) for rows in torch.arange(asking.shape[1], device="cpu").split(2**16)]
    lengths, indices = (torch.cat(part, 1) for part in zip(*parts, strict=True))
    stranded = lengths[0, :, -1].isinf().nonzero()[:, 0]
    if len(stranded):
        lengths[:, stranded], indices[:, stranded] = find_exactly(stranded)
    return lengths, indices, recall(lengths[:, measuring], find_exactly(measuring)[0])
