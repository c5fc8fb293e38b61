"""An elastic map or principal graph as a layer, with its nodes as parameters."""

import math
from typing import Any, Self

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn
from torch.nn.functional import embedding

from torchid.elastic import Springs, interpolate
from torchid.elastic.maps import Lattice, custom_lattice, make_lattice
from torchid.inputs import as_tensor, check_choice, check_count, check_number
from torchid.memory import check_memory
from torchid.nn.locating import locate

_OUTPUTS = {"coordinates": "transform", "projection": "project", "node": "quantize", "code": "nearest_node"}
# Keeps the weights of a face that has all but collapsed from following rounding errors.
_RIDGE = 1e-6


class ElasticLayer(nn.Module):
    """Projects ``(..., features)`` on a mesh through trainable nodes; `energy` is its loss.

    The result is differentiable in the input and in the nodes; the choice of the nearest face is not. A fresh
    layer starts flat, with unit spread in every feature, as after a normalisation layer.

    Parameters
    ----------
    n_features : int
        The width of the input.
    shape : int or tuple of int, default=(10, 10)
        The nodes along each axis.
    topology : str or Lattice, default="rectangle"
        As for `torchid.ElasticMap`. For a graph, pass a `custom_lattice` of its edges.
    stiffness : float, default=1.0
        Scales the springs' energy.
    trimming_radius : float, optional
        A point farther than this from its node adds only the radius's square to the energy.
    border : int, default=2
        How many rings of faces continue the map beyond its open sides.
    output : {"coordinates", "projection", "node", "code"}, default="coordinates"
        Whether a call returns `transform`, `project`, `quantize` or `nearest_node`.
    dtype : torch.dtype, optional
        That of the nodes; by default torch's.

    Attributes
    ----------
    nodes : Parameter of shape (nodes, features)
        The nodes' positions.

    Examples
    --------
    >>> import torch, torchid
    >>> layer, codes = torchid.nn.ElasticLayer(8, (5, 5)), torch.randn(32, 8)
    >>> layer(codes).shape
    torch.Size([32, 2])
    >>> layer.energy(codes).backward()
    """

    chart: Tensor
    spring_index: Tensor
    spring_coefficients: Tensor

    def __init__(
        self,
        n_features: int,
        shape: int | tuple[int, ...] = (10, 10),
        *,
        topology: str | Lattice = "rectangle",
        stiffness: float = 1.0,
        trimming_radius: float | None = None,
        border: int = 2,
        output: str = "coordinates",
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice(output, "output", _OUTPUTS)
        self.output, dtype = output, dtype or torch.get_default_dtype()
        self.lattice = topology if isinstance(topology, Lattice) else make_lattice(topology, shape, border)
        size, n_axes = self.lattice.coordinates.shape
        n_bytes = 32 * size * check_count(n_features, "n_features")
        check_memory(n_bytes, f"A layer of {size:,} nodes", torch.device("cpu"))
        # Along a few features alone, the map would ask a normalised input for no spread in the others.
        # A network grants that by shrinking them below the epsilon, where running statistics fail.
        waves = torch.arange(max(3, n_axes))[:, None] * (torch.arange(n_features, dtype=dtype) + 0.5)
        axes = nn.functional.normalize((waves * math.pi / n_features).cos(), dim=1, eps=1e-3)
        axes[2] /= 2  # A torus needs a tube thinner than its ring.
        nodes = self.lattice.start(axes)
        self.nodes = nn.Parameter(nodes / nodes.std(0, correction=0).clamp_min(1e-6))
        self.radius = (
            math.inf if trimming_radius is None else check_number(trimming_radius, "trimming_radius")
        )
        springs = self.lattice.springs(check_number(stiffness, "stiffness", allow_low=True))
        self.register_buffer("spring_index", springs.index)
        self.register_buffer("spring_coefficients", springs.coefficients.to(dtype))
        self.register_buffer("chart", torch.tensor(self.lattice.chart, dtype=dtype))
        for order, faces in enumerate(self.lattice.faces):
            self.register_buffer(f"faces{order}", torch.tensor(faces))

    @classmethod
    def from_estimator(
        cls, fitted: Any, output: str = "coordinates", dtype: torch.dtype | None = None
    ) -> Self:
        """A copy of a fitted map or graph, with its springs and trimming radius, on the device of its nodes.

        A graph's coordinates are those of its metro map, and those of `PrincipalPoints` the nodes' numbers.
        A map's sheet is its flat facets, as with ``ElasticMap(smooth=False)``.

        Parameters
        ----------
        fitted : ElasticMap, PrincipalPoints or a principal graph
            What to copy.
        output, dtype : optional
            As for the class.
        """
        check_is_fitted(fitted, "nodes_")
        nodes = as_tensor(fitted.nodes_)
        if hasattr(fitted, "lattice_"):
            lattice, (stretch, rib) = fitted.lattice_, fitted.schedule_[-1]
            bend = 4 * rib
        elif hasattr(fitted, "metro_layout"):
            lattice = custom_lattice(fitted.metro_layout(), fitted.edges_)
            stretch, bend = fitted.stretch, fitted.bend
        else:
            lattice, stretch, bend = custom_lattice(torch.arange(len(nodes))[:, None], fitted.edges_), 0, 0
        radius = fitted.trimming_radius_
        layer = cls(nodes.shape[1], topology=lattice, trimming_radius=radius, output=output, dtype=dtype)
        layer.nodes.detach().copy_(nodes)
        layer.spring_coefficients.copy_(lattice.springs_with(stretch, bend).coefficients)
        return layer.to(nodes.device)

    def forward(self, Z: Tensor) -> Tensor:
        """The result that ``output`` names.

        Parameters
        ----------
        Z : Tensor of shape (..., features)
            The points.
        """
        return getattr(self, _OUTPUTS[self.output])(Z)

    def transform(self, Z: Tensor) -> Tensor:
        """The ``(..., axes)`` map coordinates of the nearest points. They jump at a closed axis's seam.

        Parameters
        ----------
        Z : Tensor of shape (..., features)
            The points.
        """
        corners, weights, _ = self._locate(Z)
        return self._like(Z, self.lattice.wrap(interpolate(self.chart.to(weights), corners, weights)))

    def project(self, Z: Tensor) -> Tensor:
        """The ``(..., features)`` nearest points of the mesh.

        Parameters
        ----------
        Z : Tensor of shape (..., features)
            The points.
        """
        return self._like(Z, self._locate(Z)[2])

    def nearest_node(self, Z: Tensor) -> Tensor:
        """The ``(...)`` numbers of the nearest nodes, as discrete codes; -1 for a row with NaN or inf.

        Parameters
        ----------
        Z : Tensor of shape (..., features)
            The points.
        """
        return _owners(*self._widened(Z)).view(Z.shape[:-1]).where(Z.isfinite().all(-1), -1)

    def quantize(self, Z: Tensor) -> Tensor:
        """The ``(..., features)`` nearest nodes. The gradient passes straight through to ``Z``.

        As in a VQ-VAE, the nodes learn from the loss alone: add `energy`.

        Parameters
        ----------
        Z : Tensor of shape (..., features)
            The points.
        """
        points, nodes = self._widened(Z)
        return self._like(Z, nodes.detach()[_owners(points, nodes)] + (points - points.detach()))

    def energy(self, Z: Tensor | None = None) -> Tensor:
        """The elastic energy on the points ``Z``, or without them that of the springs alone.

        Parameters
        ----------
        Z : Tensor of shape (..., features)
            The points.
        """
        strain = Springs(self.spring_index, self.spring_coefficients).energy(self.nodes)
        if Z is None:
            return strain
        points, nodes = self._widened(Z)
        squared = (points - embedding(_owners(points, nodes), nodes)).square().sum(-1)
        return squared.clamp(max=self.radius**2).mean() + strain

    def _widened(self, Z: Tensor) -> tuple[Tensor, Tensor]:
        """``(points, features)`` and the nodes, in at least float32."""
        if Z.shape[-1:] != self.nodes.shape[1:] or not Z.numel():
            raise ValueError(
                f"Z must have shape (..., {self.nodes.shape[1]}) and a point; got {tuple(Z.shape)}."
            )
        dtype = torch.float64 if torch.float64 in (Z.dtype, self.nodes.dtype) else torch.float32
        return Z.reshape(-1, Z.shape[-1]).to(dtype), self.nodes.to(dtype)

    def _locate(self, Z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The nearest points of the mesh: their corners and weights, and their positions."""
        points, nodes = self._widened(Z)
        vertices = self.lattice.vertices(nodes)
        faces = [getattr(self, f"faces{order}") for order in range(len(self.lattice.faces))]
        corners, weights = locate(points.detach(), vertices.detach(), [face for face in faces if len(face)])
        first = embedding(corners[:, 0], vertices)
        if corners.shape[1] == 1:
            return corners, weights, first
        # A least-squares step within the face changes no weight that is right, and gives them their gradient.
        edges = [embedding(corner, vertices) - first for corner in corners.unbind(1)[1:]]
        shares = weights[:, 1:]
        residual = points - _along(first, edges, shares)
        gram = torch.stack([(a * b).sum(1) for a in edges for b in edges], 1).unflatten(1, (len(edges), -1))
        lengths = gram.detach().diagonal(0, 1, 2)
        free = (shares > 0) & (lengths > 0)
        gram = gram * (free[:, None] & free[..., None]) + torch.diag_embed((_RIDGE * lengths).where(free, 1))
        slopes = torch.stack([(edge * residual).sum(1) for edge in edges], 1) * free
        shares = shares + _solve(gram, slopes)
        return corners, torch.cat([1 - shares.sum(1, keepdim=True), shares], 1), _along(first, edges, shares)

    def _like(self, Z: Tensor, rows: Tensor) -> Tensor:
        rows = rows.view(*Z.shape[:-1], -1).to(torch.promote_types(Z.dtype, self.nodes.dtype))
        # A layer can't wait for the host to refuse a NaN or inf, but it must not hide one.
        return rows.where(Z.isfinite().all(-1, keepdim=True), math.nan)

    def extra_repr(self) -> str:
        """The settings, as printed."""
        return f"{self.nodes.shape[1]}, {self.lattice.topology} {self.lattice.shape}, output={self.output!r}"


def _owners(points: Tensor, nodes: Tensor) -> Tensor:
    return locate(points.detach(), nodes.detach(), [])[0][:, 0]


def _along(start: Tensor, edges: list[Tensor], shares: Tensor) -> Tensor:
    for edge, share in zip(edges, shares.unbind(1), strict=True):
        start = torch.addcmul(start, edge, share[:, None])
    return start


def _solve(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Gauss-Jordan on tiny positive definite systems. It is elementwise, so autocast leaves it alone."""
    system = torch.cat([matrices, vectors[..., None]], 2)
    for row, unit in enumerate(torch.eye(vectors.shape[1], dtype=torch.bool, device=system.device)):
        pivot = system[:, row] / system[:, row, row, None]
        system = pivot[:, None].where(unit[:, None], system - system[..., row, None] * pivot[:, None])
    return system[..., -1]
