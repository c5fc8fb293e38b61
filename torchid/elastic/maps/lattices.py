"""The topologies of elastic maps: nodes, springs, and the mesh that points are projected on."""

import math
from dataclasses import dataclass
from itertools import permutations, zip_longest

import numpy as np
import torch
from scipy.spatial import ConvexHull
from torch import Tensor

from torchid.elastic.checks import check_indices
from torchid.elastic.energy import Springs, make_springs, primitive_stars
from torchid.elastic.locator import Locator
from torchid.elastic.projection import all_faces, interpolate
from torchid.inputs import ArrayLike, check_choice, check_count, check_points
from torchid.memory import check_memory, chunk_rows
from torchid.state import Storable

# For each topology: which axes close on themselves, and its length, area or volume for `Lattice.moduli`.
# A closed or thin object has to bend just to follow the data, so it counts as larger, which makes it softer.
_GRIDS = {
    "line": ((False,), 5.0),
    "ring": ((True,), 10.0),
    "rectangle": ((False, False), 1.0),
    "hexagonal": ((False, False), 1.0),
    "cylinder": ((False, True), 50.0),
    "torus": ((True, True), 100.0),
    "cube": ((False, False, False), 1.0),
    "sphere": ((), 12.0),
}
# The moduli of the first and second derivatives at a stiffness of 1.
_STRETCH, _BEND = 1e-4, 1.5e-3
_SHORTEST_STEP = 0.05  # of the longest, which keeps the springs' matrix well conditioned


@dataclass
class Lattice(Storable):
    """The springs between a map's nodes, and a mesh with map coordinates at its vertices.

    The mesh of a grid is the grid cut open at its seams, whose nodes then appear twice, with ``border`` more
    rings of vertices on each open side. Any other mesh has the nodes themselves as its vertices.

    Attributes
    ----------
    topology : str
        Its name, or ``"custom"``.
    shape : tuple of int
        Nodes along each axis.
    border : int
        The rings of the mesh outside each open side.
    coordinates : ndarray of shape (nodes, axes)
        The nodes' map coordinates.
    edges : ndarray of shape (edges, 2)
        Node indices.
    stars : ndarray of shape (stars, 1 + leaves)
        A centre, then its leaves, padded with -1.
    chart : ndarray of shape (vertices, axes)
        The map coordinates of the mesh's vertices.
    faces : list of ndarray
        The mesh's edges, then its triangles and tetrahedra, as vertex indices.
    extents : ndarray of shape (axes,) or None
        The size, along each axis, of the sheet that the map unrolled. Its shorter springs are stiffer.

    Examples
    --------
    >>> from torchid.elastic.maps import make_lattice
    >>> lattice = make_lattice("cylinder", (3, 4))
    >>> lattice.n_nodes, lattice.closed
    (12, (False, True))
    """

    topology: str
    shape: tuple[int, ...]
    border: int
    coordinates: np.ndarray
    edges: np.ndarray
    stars: np.ndarray
    chart: np.ndarray
    faces: list[np.ndarray]
    extents: np.ndarray | None = None

    @property
    def n_nodes(self) -> int:
        return len(self.coordinates)

    @property
    def closed(self) -> tuple[bool, ...]:
        """For each axis of a grid, whether it closes on itself."""
        return _GRIDS[self.topology][0] if self.topology in _GRIDS else ()

    def moduli(self, stiffness: float) -> tuple[float, float]:
        """The edges' lambda and the stars' mu.

        They make the springs' energy ``stiffness`` times fixed multiples of the mean squared first and second
        derivatives of the map, whatever the number of nodes that sample it.

        Parameters
        ----------
        stiffness : float
            As for `torchid.ElasticMap`.
        """
        dimension = max(1, len(self.faces))
        volume = _GRIDS.get(self.topology, _GRIDS["line" if dimension == 1 else "rectangle"])[1]
        cells = len(self.faces[-1]) / math.factorial(dimension)
        if self.closed:
            cells = float(np.prod(np.add(self.shape, self.closed) - 1))
        spacing = (volume / max(1, cells)) ** (1 / dimension)
        stretch = stiffness * _STRETCH / (max(1, len(self.edges)) * spacing**2)
        return stretch, stiffness * _BEND * 4 / (max(1, len(self.stars)) * spacing**4)

    def springs(self, stiffness: float) -> Springs:
        """The edges and stars with the `moduli` of a stiffness.

        Parameters
        ----------
        stiffness : float
            As for `torchid.ElasticMap`.
        """
        return self.springs_with(*self.moduli(stiffness))

    def springs_with(self, stretch: float, bend: float) -> Springs:
        """The edges and stars with these moduli, which hold for those along the longest grid step.

        Parameters
        ----------
        stretch, bend : float
            The edges' lambda and the stars' mu.
        """
        index, coefficients = make_springs(self.edges, self.stars, stretch, bend)
        if self.extents is not None:
            # Derivatives are per unit of the sheet's own length. Otherwise a long, narrow map would crumple.
            steps = self.extents / np.ptp(self.coordinates, axis=0).clip(1e-300)
            spans = np.subtract(*self.coordinates[index[:, :2].numpy().T]) ** 2
            shares = (spans @ (steps / steps.max()) ** 2 / spans.sum(1).clip(1e-300)).clip(_SHORTEST_STEP**2)
            shares[: len(self.edges)] **= 0.5
            coefficients = coefficients / torch.from_numpy(shares)[:, None]
        return Springs(index, coefficients)

    def start(self, axes: Tensor) -> Tensor:
        """``(nodes, features)`` about the origin, from 3 or more principal axes times their spreads.

        Parameters
        ----------
        axes : Tensor of shape (3 or more, features)
            The axes to lay the nodes along.
        """
        place = self.coordinates
        if any(self.closed):
            angles = 2 * np.pi * place / self.shape
            circle = np.column_stack([np.cos(angles[:, -1]), np.sin(angles[:, -1])])
            if self.topology == "cylinder":
                # The circle takes the two axes of most nearly equal spread.
                spreads = axes.norm(dim=1).tolist()
                along = 0 if spreads[0] * spreads[2] > spreads[1] ** 2 else 2
                place = np.insert(circle, along, place[:, 0], axis=1)
            elif self.topology == "torus":
                tube = float(axes[2].norm() / axes[0].norm())
                place = np.column_stack([circle * (1 + tube * np.cos(angles[:, :1])), np.sin(angles[:, 0])])
            else:
                place = circle
        place = (place - place.mean(0)) / place.std(0).clip(1e-300)
        return torch.from_numpy(place).to(axes) @ axes[: place.shape[1]]

    def vertices(self, nodes: Tensor) -> Tensor:
        """The mesh's ``(vertices, features)`` positions. Each ring continues the last step outwards.

        Parameters
        ----------
        nodes : Tensor of shape (nodes, features)
            The positions of this lattice's nodes.
        """
        grid = nodes.reshape(*self.shape, -1)
        for axis, closed in enumerate(self.closed):
            layers = list(grid.unbind(axis))
            # Hexagonal rows alternate in offset, so a row continues from two rows back.
            back = 2 if self.topology == "hexagonal" and axis == 0 else 1
            for _ in range(0 if closed else self.border):
                before = layers[back - 1] + layers[0] - layers[back]
                layers = [before, *layers, layers[-back] + layers[-1] - layers[-1 - back]]
            grid = torch.stack(layers + layers[:1] if closed else layers, axis)
        return grid.flatten(0, -2)

    def wrap(self, coordinates: Tensor) -> Tensor:
        """``(points, axes)`` coordinates in standard form: modulo each closed axis, or on the sphere.

        Parameters
        ----------
        coordinates : Tensor of shape (points, axes)
            Map coordinates.
        """
        if self.topology == "sphere":
            return torch.nn.functional.normalize(coordinates, dim=-1)
        columns = zip_longest(coordinates.unbind(-1), self.shape, self.closed)
        return torch.stack([column % size if closed else column for column, size, closed in columns], -1)

    def at(self, nodes: Tensor, coordinates: Tensor) -> Tensor:
        """The ``(points, features)`` points of the map at ``(points, axes)`` coordinates.

        Parameters
        ----------
        nodes : Tensor of shape (nodes, features)
            The positions of this lattice's nodes.
        coordinates : Tensor of shape (points, axes)
            Map coordinates.
        """
        coordinates = self.wrap(coordinates)
        if self.topology == "sphere":
            # The chart is a polyhedron: follow each direction out to the first face that it meets.
            planes = torch.from_numpy(ConvexHull(self.chart).equations).to(coordinates)
            normals = planes[:, :3] / -planes[:, 3:]
            parts = coordinates.split(chunk_rows(8 * len(planes), coordinates.device))
            coordinates = torch.cat([part / (part @ normals.mT).amax(1, True) for part in parts])
        corners, weights, _ = Locator(coordinates.new_tensor(self.chart), self.faces)(coordinates)
        return interpolate(self.vertices(nodes), corners, weights)

    def rimless(self) -> "Lattice":
        """The same lattice without a border."""
        return make_lattice(self.topology, self.shape) if self.border else self

    def halved(self) -> "Lattice":
        """The same topology with half as many nodes along each axis."""
        return make_lattice(self.topology, tuple(max(min(size, 4), size // 2) for size in self.shape))

    def resample(self, nodes: Tensor, other: "Lattice") -> Tensor:
        """The nodes of ``other``, a lattice of the same topology, spread over this map.

        Parameters
        ----------
        nodes : Tensor of shape (nodes, features)
            The positions of this lattice's nodes.
        other : Lattice
            The lattice to place.
        """
        mine, theirs = (np.where(x.closed or 0, x.shape, x.coordinates.max(0)) for x in (self, other))
        return self.at(nodes, torch.from_numpy(other.coordinates * (mine / theirs)).to(nodes))


def make_lattice(topology: str, shape: int | tuple[int, ...], border: int = 0) -> Lattice:
    """A named topology. A line, ring or sphere has ``prod(shape)`` nodes; a single size serves every axis."""
    check_choice(topology, "topology", _GRIDS)
    sizes = [check_count(size, "Each size in shape") for size in (shape if np.ndim(shape) else [shape])]  # type: ignore[union-attr]
    border, closed = check_count(border, "border", 0), _GRIDS[topology][0] or (True,)
    sizes = [math.prod(sizes)] if len(closed) == 1 else sizes * len(closed) if len(sizes) == 1 else sizes
    least = [4 if topology == "sphere" else 3 if wraps or topology == "hexagonal" else 2 for wraps in closed]
    if len(sizes) != len(closed) or any(size < bound for size, bound in zip(sizes, least, strict=True)):
        raise ValueError(f"A {topology} needs a shape of {len(least)} size(s), at least {least}; got {shape}")
    band = 2 * math.prod(sizes) // max(sizes)
    n_bytes = math.prod(size + 2 * border for size in sizes) * (32 * band + 2000)
    check_memory(n_bytes, f"A {topology} of shape {shape}", torch.device("cpu"))
    return _sphere(sizes[0]) if topology == "sphere" else _grid(topology, tuple(sizes), border)


def _grid(topology: str, shape: tuple[int, ...], border: int) -> Lattice:
    closed, hexagonal = np.array(_GRIDS[topology][0]), topology == "hexagonal"

    def cells(sizes: ArrayLike) -> np.ndarray:
        return np.indices(sizes).reshape(len(shape), -1).T

    def place(index: np.ndarray) -> np.ndarray:
        if hexagonal:
            return np.column_stack([index[:, 0] * math.sqrt(0.75), index[:, 1] + index[:, 0] % 2 / 2])
        return index.astype(np.float64)

    index, edges, stars = cells(shape), [], []
    steps = list(np.eye(len(shape), dtype=np.int64))
    if hexagonal:
        down = steps[0] + index[:, :1] % 2 * steps[1]
        steps = [steps[1], down, down - steps[1]]
    for step in steps:
        target = index + step
        inside = (closed | ((target >= 0) & (target < shape))).all(1)
        following = np.where(inside, np.ravel_multi_index(tuple(target.T), shape, mode="wrap"), -1)
        edges.append(np.column_stack([np.arange(len(index)), following])[inside])
        ribs = np.column_stack([edges[-1][:, ::-1], following[edges[-1][:, 1]]])
        stars.append(ribs[ribs[:, 2] >= 0])

    # A cell is cut into one simplex for each order of the axes. Odd hexagonal rows take the other diagonal.
    margin = np.where(closed, 0, border)
    sizes = np.array(shape) + 2 * margin + closed
    staircase = np.tri(len(shape) + 1, len(shape), -1, dtype=np.int64)
    offsets = np.array([staircase[:, order] for order in permutations(range(len(shape)))])
    origins = cells(sizes - 1)[:, None, None]
    if hexagonal:
        offsets = np.where((origins[..., :1] - border) % 2 == 0, np.abs(offsets - [0, 1]), offsets)
    simplices = np.ravel_multi_index(tuple(np.moveaxis(origins + offsets, -1, 0)), tuple(sizes))
    faces, chart = all_faces(simplices.reshape(-1, len(shape) + 1)), place(cells(sizes) - margin)
    return Lattice(topology, shape, border, place(index), np.vstack(edges), np.vstack(stars), chart, faces)


def _sphere(n_nodes: int) -> Lattice:
    """A Fibonacci spiral, triangulated. Each node is the centre of a star of all its neighbours."""
    turn = np.arange(n_nodes)
    height, angle = 1 - (2 * turn + 1) / n_nodes, np.pi * (3 - math.sqrt(5)) * turn
    width = np.sqrt(1 - height**2)
    place = np.column_stack([width * np.cos(angle), width * np.sin(angle), height])
    faces = all_faces(ConvexHull(place).simplices.astype(np.int64))
    return Lattice("sphere", (n_nodes,), 0, place, faces[0], primitive_stars(faces[0], n_nodes), place, faces)


def custom_lattice(
    coordinates: ArrayLike,
    edges: ArrayLike,
    ribs: ArrayLike | None = None,
    simplices: ArrayLike | None = None,
) -> Lattice:
    """A topology of your own, for ``ElasticMap(topology=...)``.

    Parameters
    ----------
    coordinates : array-like of shape (nodes, axes)
        Map coordinates. The fit starts with them along the principal axes.
    edges : array-like of shape (edges, 2)
        Node indices.
    ribs : array-like of shape (ribs, 3), optional
        Node indices, the middle node first. By default every node of degree 2 or more is a star of all
        its neighbours.
    simplices : array-like of shape (triangles, 3) or (tetrahedra, 4), optional
        Node indices of the faces to project on, if not the edges.

    Returns
    -------
    Lattice
        The topology.

    Examples
    --------
    >>> from torchid.elastic.maps import custom_lattice
    >>> custom_lattice([[0], [1], [2]], edges=[[0, 1], [1, 2]]).stars.tolist()
    [[1, 0, 2]]
    """
    place = check_points(coordinates, name="coordinates").cpu().double().numpy()
    size, pairs = len(place), check_indices(edges, "edges", len(place), 2)
    stars = primitive_stars(pairs, size) if ribs is None else check_indices(ribs, "ribs", size, 3)
    if simplices is not None:
        simplices = check_indices(simplices, "simplices", size, 4 if np.shape(simplices)[-1] == 4 else 3)
    faces = all_faces(pairs if simplices is None else simplices)
    return Lattice("custom", (size,), 0, place, pairs, stars, place, faces)
