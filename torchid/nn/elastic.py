"""An elastic map or principal graph as a layer, with its nodes as parameters."""

import math
from typing import Any, Self

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from torchid.elastic import Springs, elastic_energy, interpolate, make_springs, project
from torchid.elastic.maps import Lattice, custom_lattice, make_lattice
from torchid.inputs import as_tensor, check_choice, check_count, check_number
from torchid.memory import check_memory, chunks


class ElasticLayer(nn.Module):
    """Projects ``(..., features)`` on a mesh through trainable nodes; `energy` is its loss.

    The result is differentiable in the input and in the nodes; the choice of the nearest face is not. A fresh
    layer starts flat, with unit spread along the first features.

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
    output : {"coordinates", "projection"}, default="coordinates"
        Whether a call returns `transform` or `project`.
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
        check_choice(output, "output", ("coordinates", "projection"))
        self.output, dtype = output, dtype or torch.get_default_dtype()
        self.lattice = topology if isinstance(topology, Lattice) else make_lattice(topology, shape, border)
        size, n_axes = self.lattice.coordinates.shape
        n_bytes = 32 * size * check_count(n_features, "n_features")
        check_memory(n_bytes, f"A layer of {size:,} nodes", torch.device("cpu"))
        axes = torch.eye(max(3, n_axes), n_features, dtype=dtype)
        axes[2] /= 2  # A torus needs a tube thinner than its ring.
        self.nodes = nn.Parameter(self.lattice.start(axes))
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
        layer.spring_coefficients.copy_(
            make_springs(lattice.edges, lattice.stars, stretch, bend).coefficients
        )
        return layer.to(nodes.device)

    def forward(self, Z: Tensor) -> Tensor:
        """The result that ``output`` names.

        Parameters
        ----------
        Z : Tensor of shape (..., features)
            The points.
        """
        return self.transform(Z) if self.output == "coordinates" else self.project(Z)

    def transform(self, Z: Tensor) -> Tensor:
        """The ``(..., axes)`` map coordinates of the nearest points. They jump at a closed axis's seam.

        Parameters
        ----------
        Z : Tensor of shape (..., features)
            The points.
        """
        vertices, corners, weights = self._locate(Z)
        return self._like(Z, self.lattice.wrap(interpolate(self.chart.to(vertices), corners, weights)))

    def project(self, Z: Tensor) -> Tensor:
        """The ``(..., features)`` nearest points of the mesh.

        Parameters
        ----------
        Z : Tensor of shape (..., features)
            The points.
        """
        return self._like(Z, interpolate(*self._locate(Z)))

    def energy(self, Z: Tensor | None = None) -> Tensor:
        """The elastic energy on the points ``Z``, or without them that of the springs alone.

        Parameters
        ----------
        Z : Tensor of shape (..., features)
            The points.
        """
        springs = Springs(self.spring_index, self.spring_coefficients)
        if Z is None:
            return springs.energy(self.nodes)
        return elastic_energy(*self._widened(Z), springs, self.radius)

    def _widened(self, Z: Tensor) -> tuple[Tensor, Tensor]:
        """``(points, features)`` and the nodes, in at least float32."""
        if Z.shape[-1:] != self.nodes.shape[1:] or not Z.numel():
            raise ValueError(
                f"Z must have shape (..., {self.nodes.shape[1]}) and a point; got {tuple(Z.shape)}."
            )
        dtype = torch.float64 if torch.float64 in (Z.dtype, self.nodes.dtype) else torch.float32
        return Z.reshape(-1, Z.shape[-1]).to(dtype), self.nodes.to(dtype)

    def _locate(self, Z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        points, nodes = self._widened(Z)
        vertices = self.lattice.vertices(nodes)
        faces = [getattr(self, f"faces{order}") for order in range(len(self.lattice.faces))]
        faces = [face for face in faces if len(face)]
        if torch.compiler.is_compiling():
            return vertices, *project(points, vertices, faces)
        # Chunks keep the temporaries of each point and face in the cache; a compiler would unroll them.
        parts = chunks(len(points), 16 * sum(map(len, faces)), points.device)
        corners, weights = zip(*(project(points[part], vertices, faces) for part in parts), strict=True)
        return vertices, torch.cat(corners), torch.cat(weights)

    def _like(self, Z: Tensor, rows: Tensor) -> Tensor:
        rows = rows.view(*Z.shape[:-1], -1).to(torch.promote_types(Z.dtype, self.nodes.dtype))
        # A layer can't wait for the host to refuse a NaN or inf, but it must not hide one.
        return rows.where(Z.isfinite().all(-1, keepdim=True), math.nan)

    def extra_repr(self) -> str:
        """The settings, as printed."""
        return f"{self.nodes.shape[1]}, {self.lattice.topology} {self.lattice.shape}, output={self.output!r}"
