"""Distances along the data: the neighbour graph of some points on the host, and its Isomap coordinates."""

import math

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import dijkstra, minimum_spanning_tree
from torch import Tensor

_LANDMARKS = 64


def neighbor_count(n_points: int) -> int:
    """Neighbours enough to keep a sample connected, which takes a multiple of the log of its size."""
    return min(n_points - 1, int(np.clip(1.3 * math.log2(n_points), 5, 15)))


def neighbor_graph(points: Tensor, k: int | None = None) -> scipy.sparse.csr_array:
    """The lengths from each of a few thousand points to its ``k`` nearest, symmetric and made connected."""
    size, points = len(points), points.cpu()
    lengths = torch.cdist(points, points).clamp_(min=1e-150).fill_diagonal_(math.inf)
    near, index = lengths.topk(min(k or neighbor_count(size), size - 1), largest=False)
    tails = np.arange(size).repeat(index.shape[1])
    graph = scipy.sparse.csr_array((near.numpy().ravel(), (tails, index.numpy().ravel())), (size, size))
    if scipy.sparse.csgraph.connected_components(graph, directed=False)[0] > 1:
        graph = graph.maximum(minimum_spanning_tree(lengths.numpy()))
    return graph.maximum(graph.T)


def isomap(points: Tensor, n_axes: int, k: int | None = None) -> Tensor:
    """``(points, axes)`` flat coordinates that keep the distances along the `neighbor_graph` to landmarks."""
    graph = neighbor_graph(points, k)
    landmarks, lengths = [int(points.square().sum(1).argmax())], []
    for _ in range(min(_LANDMARKS, len(points))):
        lengths.append(dijkstra(graph, indices=landmarks[-1]))
        landmarks.append(int(np.min(lengths, 0).argmax()))
    squares = torch.from_numpy(np.square(lengths))
    products = (squares - squares[:, landmarks[:-1]].mean(1, keepdim=True)) / -2
    products -= products.mean(0)
    values, vectors = torch.linalg.eigh(products[:, landmarks[:-1]])
    values, vectors = values.flip(0)[:n_axes], vectors.flip(1)[:, :n_axes]
    flat = products.mT @ vectors * torch.where(values > 1e-12 * values[0], values.rsqrt(), 0.0)
    return torch.nn.functional.pad(flat - flat.mean(0), (0, n_axes - flat.shape[1])).to(points.device)
