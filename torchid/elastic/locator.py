"""Exact projection of large data on a mesh, from a few faces for each point."""

import math
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from torchid.elastic.assignment import dual, product, screening_type, strongest, widen
from torchid.elastic.data import refuse_blank_rows
from torchid.elastic.energy import grouped
from torchid.elastic.projection import Nearest, nearest_on_face
from torchid.memory import chunks
from torchid.neighbors import search

_GROUP = 8
FARTHEST = 1e15  # in sizes of the mesh; no product overflows
Found = tuple[Tensor, Tensor, Tensor]


class Locator:
    """The nearest points of a mesh, for data of any size and with missing values.

    A face whose enclosing ball has radius R is no nearer than ``d^2 - R^2``, for d the distance to its
    nearest corner. So only the faces about the few vertices for which that is below the squared distance to
    some vertex need a look. Without faces it finds the nearest vertex.
    """

    def __init__(self, vertices: Tensor, faces: Sequence[np.ndarray]) -> None:
        self.centre = vertices[0] + (vertices - vertices[0]).mean(0)  # exact in a constant column
        self.scale = float((vertices - self.centre).norm(dim=1).max()) or 1.0
        self.vertices = (vertices - self.centre) / self.scale
        # For each vertex, the largest R^2 of its faces.
        self.reach = self.vertices.new_zeros(len(vertices))
        # For each dimension, (slots, fan, vertices) tables of the faces about each vertex: their other
        # corners, and their sides as edge numbers.
        self.fans: list[tuple[Tensor, Tensor]] = []
        self.lengths = self.reach
        if len(faces) and len(faces[0]):
            self._index_faces(faces)

    def _index_faces(self, faces: Sequence[np.ndarray]) -> None:
        size, device = len(self.vertices), self.vertices.device
        # The last edge has no length. It pads the fans, as faces that are a single vertex.
        keys = np.append(np.unique(np.sort(faces[0], 1) @ [size, 1]), size * size - 1)
        self.ends = torch.from_numpy(np.stack(divmod(keys, size))).to(device)
        parts = chunks(len(keys), 24 * self.vertices.shape[1], device)
        self.lengths = torch.cat([self._squares(part).sum(1) for part in parts])
        for face in faces:
            turned = np.concatenate([np.roll(face, k, 1) for k in range(face.shape[1])])
            table = grouped(turned[:, 0], np.arange(len(turned)), size).T
            corners = np.where(table >= 0, turned.T[:, table], np.arange(size))
            sides = [
                np.where(a == b, len(keys) - 1, keys.searchsorted(np.minimum(a, b) * size + np.maximum(a, b)))
                for a, b in combinations(corners, 2)
            ]
            others, edges = (torch.tensor(np.array(part), device=device) for part in (corners[1:], sides))
            self.fans.append((others.contiguous(), edges.contiguous()))
            self.reach = torch.maximum(self.reach, _enclosing(self.lengths[edges]).amax(0))

    def _squares(self, edges: slice) -> Tensor:
        return (self.vertices[self.ends[0, edges]] - self.vertices[self.ends[1, edges]]).square_()

    @cached_property
    def _all_squares(self) -> Tensor:
        return self._squares(slice(None))

    def _precision(self, points: Tensor) -> torch.dtype:
        """The type in which to multiply these points with the vertices."""
        job = self.vertices.device, points.numel() * len(self.vertices)
        if points.dtype != torch.float32 or screening_type(*job, math.inf) == torch.float64:
            return torch.float64
        spacing = self.lengths.median() if self.fans else search(self.vertices, 1)[0].min().square()
        return screening_type(*job, float(spacing))

    def __call__(self, points: Tensor) -> Found:
        """``(points, corners)`` indices and weights, and the ``(points,)`` squared distances."""
        device, (size, n_features) = self.vertices.device, self.vertices.shape
        dtype = self._precision(points)
        # A float32 centre is rounded, so the vertices move to match it.
        centre = self.centre.to(dtype)
        vertices = self.vertices + (self.centre - centre) / self.scale
        # Copies of the last vertex fill the last group. With no reach at all, they never pass the bound.
        vertices = torch.cat([vertices, vertices[-1:].expand(-size % _GROUP, -1)])
        reach = torch.cat([self.reach, self.reach.new_full((-size % _GROUP,), -torch.inf)]).to(dtype)
        duals = cache(lambda width: dual(vertices, width).to(dtype))
        sides = [self.lengths[edges].to(dtype) for _, edges in self.fans]
        empty = reach.new_zeros(0, len(self.fans) + 1)
        results = [(empty.long(), empty, empty[:, 0])]
        for part in chunks(len(points), dtype.itemsize * (size // 4 + 2 * n_features + 25), device):
            values = (points[part].detach().to(device, dtype) - centre).div_(self.scale)
            values.clamp_(-FARTHEST, FARTHEST)
            missing = bool(values.sum().isnan())
            rows, lengths = widen(values, missing), None
            if missing:
                observed = (~refuse_blank_rows(values, part.start)).double()
                lengths = (self._all_squares @ observed.mT).to(dtype) if self.fans else None
            # A point's own square shifts all its distances alike, and far away would swamp their differences.
            square = rows[:, n_features].clone()
            rows[:, n_features] = 0
            corners, weights, rest = self._search(product(duals(rows.shape[1]), rows), reach, sides, lengths)
            results.append((corners, weights, square + rest))
        corners, weights, squared = (torch.cat(parts) for parts in zip(*results, strict=True))
        return corners, weights.double(), squared.double().clamp(min=0) * self.scale**2

    def _search(self, scores: Tensor, reach: Tensor, sides: list[Tensor], lengths: Tensor | None) -> Found:
        """The nearest points, from minus the ``(vertices, points)`` squared distances, each column shifted.

        Incomplete points have their own ``(edges, points)`` squared ``lengths``, in place of the ``sides``.
        """
        if not self.fans:
            best, first = strongest(scores[: len(self.vertices)])
            return first[:, None], torch.ones_like(best)[:, None], -best
        width = scores.shape[1]
        vertices, points, bounds = _promising(scores, reach)
        nearest = Nearest(scores.new_full((width,), torch.inf), points.new_zeros(width), len(sides) + 1)
        for (others, edges), common in zip(self.fans, sides, strict=True):
            if len(others) > 1:  # the nearest point of the smaller faces rules out more pairs
                kept = (bounds.add(nearest.squared.take(points)) >= 0).nonzero()[:, 0]
                vertices, points, bounds = (values.take(kept) for values in (vertices, points, bounds))
            for part in chunks(len(points), 4 * common[..., 0].numel(), scores.device):
                vertex, point = vertices[part], points[part]
                corners = _columns(others, vertex)
                own = _columns(common, vertex) if lengths is None else lengths[_columns(edges, vertex), point]
                to_corners = [scores.take(point.add(at, alpha=width)).neg_() for at in (vertex, *corners)]
                squared, weights = nearest_on_face(to_corners, own.unbind())
                closest, face = strongest(squared.neg_())
                best = scores.new_full((width,), -torch.inf).scatter_reduce_(0, point, closest, "amax")
                wins = torch.arange(len(point), device=point.device) * (closest == best.take(point))
                pair = point.new_zeros(width).scatter_reduce_(0, point, wins, "amax")
                slot = pair.add(face.take(pair), alpha=len(point))
                found = [vertex.take(pair), *(corner.take(slot) for corner in corners)]
                nearest.offer(-best, found, [weight.take(slot) for weight in weights])
        return *nearest.result(), nearest.squared


def _columns(table: Tensor, index: Tensor) -> Tensor:
    return table.gather(2, index.expand(*table.shape[:2], -1))


def _enclosing(sides: Tensor) -> Tensor:
    """A bound on the squared radius of a face's enclosing ball, from its ``(sides, ...)`` squared sides."""
    longest = sides.amax(0)
    if len(sides) != 3:
        return longest * (1 / 4 if len(sides) == 1 else 3 / 8)  # Jung's theorem
    a, b, c = sides
    circumscribed = a * b * c / (4 * a * b - (a + b - c).square()).clamp(min=1e-300)
    return torch.where(2 * longest >= a + b + c, longest / 4, torch.minimum(circumscribed, longest / 3))


def _promising(scores: Tensor, reach: Tensor) -> Found:
    """The pairs that pass the bound: their vertices, points, and ``reach - distance^2``.

    Most groups of vertices fail as a whole, so the scores are read once, for the groups' maxima.
    """
    width = scores.shape[1]
    tops = scores.view(-1, _GROUP, width).amax(1)
    best = tops.amax(0)
    group, point = (tops.add_(reach.view(-1, _GROUP).amax(1, keepdim=True)) >= best).nonzero().unbind(1)
    vertex = torch.arange(_GROUP, device=scores.device)[:, None].add(group, alpha=_GROUP)
    bounds = scores.take(point.add(vertex, alpha=width)).add_(reach.take(vertex))
    member, pair = (bounds >= best.take(point)).nonzero().unbind(1)
    slot = pair.add(member, alpha=len(point))
    return vertex.take(slot), point.take(pair), bounds.take(slot)
