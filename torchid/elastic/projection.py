"""The nearest point of a mesh of edges, triangles and tetrahedra.

A mesh is its ``(vertices, features)`` positions and a list of faces by dimension: ``(edges, 2)`` vertex
indices, then ``(triangles, 3)``, and so on. A point of it is some ``corners`` and their barycentric ``weights``.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from torchid.elastic.assignment import closeness, dual, screening_type, strongest, widen
from torchid.elastic.cloud import refuse_blank_rows
from torchid.elastic.energy import grouped
from torchid.memory import chunks


def all_faces(simplices: np.ndarray) -> list[np.ndarray]:
    """The distinct edges, triangles... of ``(simplices, corners)`` vertex indices."""
    simplices, size = np.sort(simplices, 1), simplices.shape[1]
    return [
        np.unique(simplices[:, list(combinations(range(size), k))].reshape(-1, k), axis=0)
        for k in range(2, size + 1)
    ]


def interpolate(values: Tensor, corners: Tensor, weights: Tensor) -> Tensor:
    """``(vertices, columns)`` values at points of the mesh: ``(points, columns)``."""
    result = values[corners[:, 0]] * weights[:, :1]
    for k in range(1, corners.shape[1]):
        result = torch.addcmul(result, values[corners[:, k]], weights[:, k, None])
    return result


def _nearest_on_face(distances: Sequence[Tensor], sides: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """A point's squared distance to a face, and the weights of the corners after the first.

    The arguments are the squared distances to the corners, and the squared sides in `combinations` order. A
    foot that falls outside is pulled into the face, where a face of lower dimension will beat it.
    """
    size = len(distances) - 1
    side = dict(zip(combinations(range(-1, size), 2), sides, strict=True))
    gram = {(i, i): side[-1, i] for i in range(size)}
    gram |= {(i, j): (side[-1, i] + side[-1, j] - side[i, j]) / 2 for i, j in combinations(range(size), 2)}
    products = [(distances[0] - distances[i + 1] + side[-1, i]) / 2 for i in range(size)]
    # Gaussian elimination, unrolled so that it is elementwise. The floor on pivots serves flat faces.
    upper, weights = dict(gram), list(products)
    for i in range(size):
        upper[i, i] = upper[i, i].clamp(min=1e-18)
        for j in range(i + 1, size):
            ratio = upper[i, j] / upper[i, i]
            weights[j] = torch.addcmul(weights[j], ratio, weights[i], value=-1)
            upper |= {
                (j, k): torch.addcmul(upper[j, k], ratio, upper[i, k], value=-1) for k in range(j, size)
            }
    for i in reversed(range(size)):
        for j in range(i + 1, size):
            weights[i] = torch.addcmul(weights[i], upper[i, j], weights[j], value=-1)
        weights[i] = (weights[i] / upper[i, i]).clamp(0, 1)
    if size > 1:
        excess = sum(weights[1:], weights[0]).clamp(min=1)
        weights = [weight / excess for weight in weights]
    squared = distances[0]
    for i in range(size):
        slope = torch.addcmul(products[i], gram[i, i], weights[i], value=-0.5)
        for j in range(i + 1, size):
            slope = torch.addcmul(slope, gram[i, j], weights[j], value=-1)
        squared = torch.addcmul(squared, slope, weights[i], value=-2)
    return squared, weights


class _Best:
    """The nearest point of the mesh found so far for each of some points, starting from a vertex."""

    def __init__(self, squared: Tensor, vertex: Tensor, n_corners: int) -> None:
        self.squared = squared
        self.corners = [vertex] * n_corners
        self.weights = [torch.zeros_like(squared)] * (n_corners - 1)

    def offer(self, squared: Tensor, corners: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        """Faces come in order of dimension, so the corners beyond theirs still have no weight."""
        better = squared <= self.squared
        self.squared = torch.where(better, squared, self.squared)
        for held, offered in ((self.corners, corners), (self.weights, weights)):
            held[: len(offered)] = [
                torch.where(better, new, old) for new, old in zip(offered, held, strict=False)
            ]

    def result(self) -> tuple[Tensor, Tensor]:
        first = torch.ones_like(self.squared) - sum(self.weights)
        return torch.stack(self.corners, 1), torch.stack([first, *self.weights], 1)


def _sides(vertices: Tensor, corners: Sequence[Tensor]) -> list[Tensor]:
    return [(vertices[a] - vertices[b]).square().sum(-1) for a, b in combinations(corners, 2)]


def project(points: Tensor, vertices: Tensor, faces: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """``(points, corners)`` indices and weights of the nearest points, by trying every face.

    Shapes are fixed and the weights are differentiable, which suits a layer. `Locator` suits large data.
    """
    dtype, vertices = points.dtype, vertices.double()
    centre = vertices.detach().mean(0)
    scale = (vertices.detach() - centre).norm().clamp(min=1e-150)
    points, vertices = (points - centre) / scale, (vertices - centre) / scale
    distances = -closeness(widen(points.detach()), vertices.detach())
    vertex = distances.argmin(0)
    best = _Best(torch.full_like(distances[0], torch.inf), vertex, len(faces) + 1)
    for face in faces:
        sides = [side[:, None] for side in _sides(vertices.detach(), face.unbind(1))]
        chosen = face[_nearest_on_face([distances[c] for c in face.unbind(1)], sides)[0].argmin(0)].unbind(1)
        exact = [(points - vertices[corner]).square().sum(-1) for corner in chosen]
        squared, weights = _nearest_on_face(exact, _sides(vertices, chosen))
        best.offer(squared.detach(), chosen, weights)
    corners, barycentric = best.result()
    return corners, barycentric.to(dtype)


class Locator:
    """The same nearest points as `project`, for data of any size and with gaps, from a few faces each.

    A face whose enclosing ball has radius R is no nearer than ``d^2 - R^2``, for d the distance to its nearest
    corner. So after the faces about the most promising vertex, only those of the vertices that pass this
    bound need a look.
    """

    def __init__(self, vertices: Tensor, faces: Sequence[np.ndarray]) -> None:
        self.centre = vertices.double().mean(0)
        self.scale = float((vertices - self.centre).norm(dim=1).max()) or 1.0
        self.vertices = (vertices - self.centre) / self.scale
        self.faces = [face for face in faces if len(face)]
        self.reach = self.vertices.new_zeros(len(vertices))
        # For each dimension, the faces about each vertex: their other corners, and their sides as edge numbers.
        self.fans: list[tuple[list[Tensor], list[Tensor]]] = []
        self.resolution = 1.0
        if self.faces:
            self._index_faces()

    def _index_faces(self) -> None:
        size, device = len(self.vertices), self.vertices.device
        # The last edge has no length. It pads the fans, as faces that are a single vertex.
        keys = np.append(np.unique(np.sort(self.faces[0], 1) @ [size, 1]), size * size - 1)
        self.ends = torch.from_numpy(np.stack(divmod(keys, size))).to(device)
        self.lengths = torch.cat([squares.sum(1) for squares in self._edge_squares()])
        self.resolution = float(self.lengths[:-1].median())
        for face in self.faces:
            n_corners = face.shape[1]
            turned = np.concatenate([np.roll(face, k, 1) for k in range(n_corners)])
            table = grouped(turned[:, 0], np.arange(len(turned)), size)
            corners = np.where(table >= 0, turned.T[:, table], np.arange(size)[:, None])
            sides = [
                np.where(a == b, len(keys) - 1, keys.searchsorted(np.minimum(a, b) * size + np.maximum(a, b)))
                for a, b in combinations(corners, 2)
            ]
            others, edges = (
                list(torch.from_numpy(np.array(part)).to(device)) for part in (corners[1:], sides)
            )
            self.fans.append((others, edges))
            # Jung's theorem bounds the enclosing ball by the longest side.
            longest = self.lengths[torch.cat(edges, 1)].amax(1)
            self.reach = torch.maximum(self.reach, longest * (n_corners - 1) / (2 * n_corners))

    def _edge_squares(self) -> Iterator[Tensor]:
        for part in chunks(self.ends.shape[1], 24 * self.vertices.shape[1], self.vertices.device):
            yield (self.vertices[self.ends[0, part]] - self.vertices[self.ends[1, part]]).square_()

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """``(points, corners)`` indices and weights, and the ``(points,)`` squared distances."""
        device, (size, n_features) = self.vertices.device, self.vertices.shape
        dtype = screening_type(points, device, points.numel() * size, self.resolution)
        duals: dict[int, Tensor] = {}
        empty = self.vertices.new_zeros(0, len(self.fans) + 1, dtype=dtype)
        results = [(empty[:, 0], empty.long(), empty)]
        for part in chunks(len(points), 2 * size + 8 * n_features + 200 * len(self.fans) ** 2, device):
            values = (points[part].detach().to(device).double() - self.centre).div_(self.scale).to(dtype)
            missing = bool(values.sum().isnan())
            rows, lengths = widen(values, missing), self.lengths if self.fans else self.reach
            if missing:
                observed = (~refuse_blank_rows(values, part.start)).double()
                if self.fans:
                    lengths = torch.cat([observed @ squares.mT for squares in self._edge_squares()], 1)
            if (width := rows.shape[1]) not in duals:
                duals[width] = dual(self.vertices, width)
                duals[width][:, n_features + 1] += self.reach
            results.append(self._search(duals[width].to(dtype) @ rows.mT, lengths.to(dtype)))
        squared, corners, weights = (torch.cat(parts) for parts in zip(*results, strict=True))
        return corners, weights.double(), squared.double().clamp(min=0) * self.scale**2

    def _search(self, bounds: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The nearest points, from ``(vertices, points)`` values of ``reach - distance^2``."""
        every, first = torch.arange(bounds.shape[1], device=bounds.device), strongest(bounds)[1]
        squared, corners, weights = self._about(first, every, bounds, lengths)
        if not self.fans:
            return squared, corners, weights
        passed = bounds > -squared
        passed[first, every] = False
        vertex, point = passed.nonzero().unbind(1)
        for part in chunks(len(point), 200 * len(self.fans) ** 3, bounds.device):
            which = point[part]
            found, found_corners, found_weights = self._about(vertex[part], which, bounds, lengths)
            least = squared.scatter_reduce(0, which, found, "amin")
            wins = ((found == least[which]) & (found < squared[which])).nonzero()[:, 0]
            winner = torch.full_like(every, -1).scatter_reduce_(0, which[wins], wins, "amax")
            moved = (winner >= 0).nonzero()[:, 0]
            squared, corners[moved], weights[moved] = (
                least,
                found_corners[winner[moved]],
                found_weights[winner[moved]],
            )
        return squared, corners, weights

    def _about(
        self, vertex: Tensor, point: Tensor, bounds: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The nearest point on the faces about each ``vertex`` to the matching ``point``."""
        reach, column = self.reach.to(bounds.dtype), point[:, None]

        def distance(corner: Tensor) -> Tensor:
            return reach.take(corner) - bounds.take(column.add(corner, alpha=bounds.shape[1]))

        to_vertex = distance(vertex[:, None])
        best = _Best(to_vertex[:, 0], vertex, len(self.fans) + 1)
        for others, edges in self.fans:
            corners = [table.index_select(0, vertex) for table in others]
            if lengths.ndim == 1:
                sides = [lengths[table].index_select(0, vertex) for table in edges]
            else:
                sides = [lengths[column, table[vertex]] for table in edges]
            squared, weights = _nearest_on_face([to_vertex, *map(distance, corners)], sides)
            squared, face = squared.min(1, keepdim=True)
            picked = [values.gather(1, face)[:, 0] for values in (*corners, *weights)]
            best.offer(squared[:, 0], [vertex, *picked[: len(corners)]], picked[len(corners) :])
        return best.squared, *best.result()
