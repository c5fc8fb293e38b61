"""Exact projection of large data on a mesh, from a few faces for each point."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from torchid.elastic.assignment import dual, screening_type, strongest, tiled_product, widen
from torchid.elastic.cloud import even_chunks, refuse_blank_rows
from torchid.elastic.energy import grouped
from torchid.elastic.projection import Nearest, nearest_on_face
from torchid.memory import chunks

_GROUP = 8
Found = tuple[Tensor, Tensor, Tensor]


class Locator:
    """The same nearest points as `projection.project`, for data of any size and with gaps.

    A face whose enclosing ball has radius R is no nearer than ``d^2 - R^2``, for d the distance to its
    nearest corner. So only the faces about the few vertices for which that is below the squared distance to
    some vertex need a look. Without faces it finds the nearest vertex.
    """

    def __init__(self, vertices: Tensor, faces: Sequence[np.ndarray]) -> None:
        self.centre = vertices.double().mean(0)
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
        self.lengths = torch.cat([squares.sum(1) for squares in self._edge_squares()])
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

    def _edge_squares(self) -> Iterator[Tensor]:
        for part in chunks(self.ends.shape[1], 24 * self.vertices.shape[1], self.vertices.device):
            yield (self.vertices[self.ends[0, part]] - self.vertices[self.ends[1, part]]).square_()

    def __call__(self, points: Tensor) -> Found:
        """``(points, corners)`` indices and weights, and the ``(points,)`` squared distances."""
        device, (size, n_features) = self.vertices.device, self.vertices.shape
        dtype = torch.float64
        if self.fans and points.dtype == torch.float32:
            dtype = screening_type(device, points.numel() * size, float(self.lengths.median()))
        # A float32 centre is rounded, so the vertices move to match it.
        centre, duals = self.centre.to(dtype), {}
        reach = torch.cat([self.reach, self.reach.new_zeros(-size % _GROUP)]).to(dtype)
        vertices = self.vertices + (self.centre - centre) / self.scale
        sides = [self.lengths[edges].to(dtype) for _, edges in self.fans]
        empty = reach.new_zeros(0, len(self.fans) + 1)
        results = [(empty.long(), empty, empty[:, 0])]
        for part in even_chunks(len(points), dtype.itemsize * (size // 2 + 2 * n_features + 50), device):
            values = (points[part].detach().to(device, dtype) - centre).div_(self.scale)
            missing = bool(values.sum().isnan())
            rows, lengths = widen(values, missing), None
            if missing:
                observed = (~refuse_blank_rows(values, part.start)).double()
                if self.fans:
                    lengths = torch.cat([squares @ observed.mT for squares in self._edge_squares()]).to(dtype)
            if missing not in duals:
                duals[missing] = rows.new_zeros(len(reach), rows.shape[1])
                duals[missing][:size] = dual(vertices, rows.shape[1])
                duals[missing][:, n_features + 1] += reach
                duals[missing][size:, n_features + 1] = torch.finfo(
                    dtype
                ).min  # these only fill the last group
            results.append(self._search(tiled_product(duals[missing], rows), reach, sides, lengths))
        corners, weights, squared = (torch.cat(parts) for parts in zip(*results, strict=True))
        return corners, weights.double(), squared.double().clamp(min=0) * self.scale**2

    def _search(self, bounds: Tensor, reach: Tensor, sides: list[Tensor], lengths: Tensor | None) -> Found:
        """The nearest points, from ``(tiles, vertices, points)`` values of ``reach - distance^2``.

        Points with gaps have their own ``(edges, points)`` squared ``lengths``, in place of the ``sides``.
        """
        if not self.fans:
            best, first = strongest(bounds)
            return first.view(-1, 1), torch.ones_like(best).view(-1, 1), -best.flatten()
        (tiles, _, width), found = bounds.shape, []
        vertices, points, pairs = _promising(bounds, reach)
        for part in chunks(len(pairs), 8 * sum(side[..., 0].numel() for side in sides), bounds.device):
            vertex = vertices[part]
            to_vertex = reach.take(vertex) - bounds.take(pairs[part])
            origin, nearest = pairs[part].sub(vertex, alpha=width), Nearest(to_vertex, vertex, len(sides) + 1)
            for (others, edges), common in zip(self.fans, sides, strict=True):
                corners = _columns(others, vertex)
                own = (
                    _columns(common, vertex)
                    if lengths is None
                    else lengths[_columns(edges, vertex), points[part]]
                )
                to_corners = reach.take(corners) - bounds.take(origin.add(corners, alpha=width))
                squared, weights = nearest_on_face([to_vertex, *to_corners], own.unbind())
                closest, face = strongest(squared.neg_())
                picked = [values.gather(0, face[None])[0] for values in (*corners, *weights)]
                nearest.offer(-closest, [vertex, *picked[: len(corners)]], picked[len(corners) :])
            found.append((*nearest.result(), nearest.squared))
        corners, barycentric, squared = (torch.cat(parts) for parts in zip(*found, strict=True))
        least = squared.new_empty(tiles * width).scatter_reduce_(
            0, points, squared, "amin", include_self=False
        )
        wins = torch.arange(len(pairs), device=pairs.device) * (squared == least.take(points))
        winner = pairs.new_zeros(len(least)).scatter_reduce_(0, points, wins, "amax")
        return corners.index_select(0, winner), barycentric.index_select(0, winner), least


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


def _promising(bounds: Tensor, reach: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The pairs that pass the bound: their vertices, points, and flat positions in ``bounds``.

    Most groups of vertices fail as a whole, so the scores are read once, for the groups' maxima.
    """
    tiles, size, width = bounds.shape
    device, n_groups = bounds.device, size // _GROUP
    members = torch.arange(_GROUP, device=device)[:, None]
    tops = bounds.view(tiles, n_groups, _GROUP, width).amax(2)
    best, group = strongest(tops)
    floor = best - reach.view(n_groups, _GROUP).amax(1).take(group)
    tile, group, column = (tops >= floor[:, None]).nonzero().unbind(1)
    point, vertex = column.add(tile, alpha=width), members.add(group, alpha=_GROUP)
    flat = column.add(tile, alpha=size * width).add(vertex, alpha=width)
    values = bounds.take(flat)
    nearest = floor.flatten().scatter_reduce(0, point, (values - reach.take(vertex)).amax(0), "amax")
    kept = (values >= nearest.take(point)).flatten().nonzero()[:, 0]
    return vertex.take(kept), point.expand_as(vertex).flatten().take(kept), flat.take(kept)
