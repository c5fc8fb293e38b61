"""`ElasticMap`: a grid of springs fitted to the data, as a screen to project them on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchid.distributed import gather_objects, rank
from torchid.elastic.base import ElasticEstimator
from torchid.elastic.checks import check_modulus, check_nodes
from torchid.elastic.data import Rows, ScaledData
from torchid.elastic.fitting import Fit, Problem
from torchid.elastic.locator import Locator
from torchid.elastic.maps.lattices import Lattice, make_lattice
from torchid.elastic.maps.sheet import Sheet
from torchid.elastic.maps.unrolling import completed, disorder, far_better, unroll, unrolled_start
from torchid.elastic.projection import interpolate
from torchid.elastic.summary import Sketch
from torchid.elastic.trimming import inlier_radius
from torchid.inputs import (
    ArrayLike,
    Device,
    Output,
    check_choice,
    check_count,
    check_number,
    check_points,
    float_type,
)
from torchid.memory import check_memory, chunks
from torchid.sampling import Seed, make_generator

Moduli = tuple[float, float]

# A finer grid starts from a coarser one, which settles sooner.
_COARSE_NODES = 256
_MAX_STIFFNESS = 1e12
# Nodes seek equal spacing, so a square grid would shear on a long, narrow sheet.
_SQUARE, _OBLONG = (10, 10), (20, 5)
# A wider rim of facets would cost time, and could cross other folds of the map.
_FACET_BORDER = 2
# Multiples of the final moduli, and of the final trimming radius, on the way to them.
_SOFTENING = (30.0, 5.0, 1.0)
_NARROWING = (4.0, 2.0, 1.4, 1.0)
_CELLS_PER_NODE, _MIN_CELLS = 6, 1024


class ElasticMap(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ElasticEstimator):
    """A principal curve, surface or volume with the topology of a grid.

    The map starts stiff on the principal axes and is softened in stages. If the data are a curled sheet it
    also starts along their geodesics, and keeps the better fit. The early stages run on a summary of the
    data, the last on every row. With the default solver nothing is random.

    Parameters
    ----------
    shape : int or tuple of int, optional
        Nodes along each axis. A line, ring or sphere has their product. By default it is ``(10, 10)``, or
        ``(20, 5)`` for a curled sheet that unrolls to more than twice its width.
    topology : str or Lattice, default="rectangle"
        ``"rectangle"``, ``"hexagonal"``, ``"line"``, ``"ring"``, ``"cylinder"``, ``"torus"``,
        ``"sphere"``, ``"cube"`` (a 3-D grid), or the result of `custom_lattice`.
    stiffness : float, default=1.0
        Larger is flatter. Its effect depends neither on ``shape`` nor on the data's units.
    schedule : list of (float, float), optional
        In place of ``stiffness``, one ``(lambda, mu)`` for each stage. ``mu`` multiplies a rib's ``|y_a
        + y_b - 2 y_centre|^2``.
    trimming_radius : float or "auto", optional
        Points farther than this from every node pull on none. ``"auto"`` picks one.
    border : int, optional
        How many grid steps the map runs on past each open side, so that points don't pile up there. By
        default a smooth map runs on for its own length, and any other for 2 steps.
    smooth : bool, default=True
        Whether a grid projects on the spline through its nodes, or on the flat facets between them, whose
        edges and corners collect points. A sphere and a custom lattice always have facets.
    init : array-like of shape (nodes, features), optional
        Starting positions, in place of the principal axes.
    solver : {"em", "gradient"}, default="em"
        Expectation-maximisation, or preconditioned steps on random batches.
    batch_size : int, default=1024
        The rows in a batch of the gradient solver.
    random_state : int or Generator, default=0
        Seeds those batches.
    tol : float, default=1e-4
        A stage ends when a step lowers the energy by less than this share of it.
    max_iter : int, default=300
        The most steps of a stage.
    device : str or torch.device, optional
        Where to compute; by default where the data are.
    progress : bool, optional
        Whether to show a progress bar; by default on a terminal, for long fits.

    Attributes
    ----------
    coordinates_ : array of shape (nodes, axes)
        The nodes' map coordinates: grid steps, or unit vectors on a sphere.
    lattice_ : Lattice
        The springs, and the mesh that points are projected on.
    schedule_ : list of (float, float)
        The ``(lambda, mu)`` of each stage.

    Examples
    --------
    >>> import torchid
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> emap = torchid.ElasticMap((5, 4)).fit(X)
    >>> emap.transform(X).shape, emap.nodes_.shape
    ((150, 2), (20, 4))
    """

    _saved = "coordinates_ lattice_ schedule_"

    def __init__(
        self,
        shape: int | tuple[int, ...] | None = None,
        *,
        topology: str | Lattice = "rectangle",
        stiffness: float = 1.0,
        schedule: Sequence[Moduli] | None = None,
        trimming_radius: float | str | None = None,
        border: int | None = None,
        smooth: bool = True,
        init: ArrayLike | None = None,
        solver: str = "em",
        batch_size: int = 1024,
        tol: float = 1e-4,
        max_iter: int = 300,
        random_state: Seed = 0,
        drop_far_rows: bool = True,
        device: Device = None,
        progress: bool | None = None,
    ) -> None:
        self.shape = shape
        self.topology = topology
        self.stiffness = stiffness
        self.schedule = schedule
        self.trimming_radius = trimming_radius
        self.border = border
        self.smooth = smooth
        self.init = init
        self.solver = solver
        self.batch_size = batch_size
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.drop_far_rows = drop_far_rows
        self.device = device
        self.progress = progress

    def _starts_in_span(self) -> bool:
        return self.init is None

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return super()._from_state({"smooth": False} | state)

    def _stages(self, lattice: Lattice, softness: float = 1.0) -> list[Moduli]:
        if self.schedule is None:
            stretch, bend = lattice.moduli(check_number(self.stiffness, "stiffness", high=_MAX_STIFFNESS))
            stretch, bend = stretch * softness, bend * softness
            return [(stretch * factor, bend / 4 * factor) for factor in _SOFTENING]
        if np.ndim(self.schedule) != 2 or np.shape(self.schedule)[1] != 2:
            raise ValueError(f"schedule must be a list of (lambda, mu) pairs; got {self.schedule!r}.")
        return [(check_modulus(edge, "lambda"), check_modulus(rib, "mu")) for edge, rib in self.schedule]

    def _levels(self, shape: int | tuple[int, ...], extents: np.ndarray | None = None) -> list[Lattice]:
        """The lattice, after the coarser ones that it starts from: stiffness means the same on any grid."""
        lattice = self.topology
        if not isinstance(lattice, Lattice):
            lattice = make_lattice(lattice, shape, _FACET_BORDER if self.border is None else self.border)
        levels = [lattice]
        scalable = self.schedule is None and self.init is None and lattice.topology != "custom"
        while scalable and levels[0].n_nodes > _COARSE_NODES:
            levels.insert(0, levels[0].halved())
        return [replace(level, extents=extents) for level in levels]

    def _unrolled_levels(self, flat: np.ndarray) -> tuple[list[Lattice], np.ndarray]:
        """The `_levels` for a sheet laid ``flat``, and that sheet with its longer axes along the grid's."""
        extents = np.ptp(flat, axis=0)
        default = _OBLONG if extents.max() > 2 * extents.min() else _SQUARE
        shape = default if self.shape is None else self.shape
        sides = np.ptp(self._levels(shape)[-1].coordinates, axis=0)
        order = np.argsort(-extents, kind="stable")[np.argsort(-sides, kind="stable").argsort()]
        return self._levels(shape, extents[order]), flat[:, order]

    def _fit(self, cloud: ScaledData, output: Output) -> None:
        check_choice(self.solver, "solver", ("em", "gradient"))
        batch_size = check_count(self.batch_size, "batch_size")
        levels = self._levels(_SQUARE if self.shape is None else self.shape)
        lattice, (size, n_axes) = levels[-1], levels[-1].coordinates.shape
        check_memory(120 * len(lattice.chart) * self.n_features_in_, f"A map of {size:,} nodes", cloud.device)
        by_em, n_cells = self.solver == "em", max(_MIN_CELLS, _CELLS_PER_NODE * levels[-2:][0].n_nodes)
        sketch = Sketch(cloud, n_cells, by_em and self.init is None, max(3, n_axes))
        if self.init is None:
            nodes = levels[0].start(sketch.axes)
        else:
            nodes = cloud.encode(check_nodes(self.init, "init", cloud.n_features, size))
        cells = sketch.cells
        radius = self._radius(cloud, cells)
        generator = make_generator(self.random_state, cloud.device)
        generator.manual_seed(generator.initial_seed() + rank(cloud.group))

        def pose(level: Lattice, moduli: Moduli, reach: float, rows: Rows) -> Problem:
            return Problem(rows, level.springs_with(moduli[0], 4 * moduli[1]), level.n_nodes, reach)

        def minimize(level: Lattice, moduli: Moduli, reach: float, nodes: Tensor, last: bool = False) -> Fit:
            problem = pose(level, moduli, reach, cells if by_em and not last else cloud)
            if by_em:
                return problem.relax(nodes, self.tol, self.max_iter, self.progress if last else False)
            return problem.descend(nodes, self.tol, self.max_iter, batch_size, generator)

        def soften(level: Lattice, nodes: Tensor, stages: list[Moduli]) -> Tensor:
            for moduli, reach in _path(stages, radius):
                nodes = minimize(level, moduli, reach, nodes).nodes
            return nodes

        nodes, softness = soften(levels[0], nodes, self._stages(levels[0])), 1.0
        can_unroll = self.init is None and not any(lattice.closed) and lattice.topology != "sphere"
        points = completed(cells, nodes)
        unrolled = unroll(points, cells.masses, sketch.axes[:n_axes]) if can_unroll else None
        # Ranks on different hardware could round their way to different choices, so all take the first's.
        if unrolled := gather_objects(unrolled, cloud.group)[0]:
            shaped, flat = self._unrolled_levels(unrolled[0])
            last = self._stages(shaped[0], unrolled[1])[-1:]
            rival = soften(
                shaped[0], unrolled_start(pose(shaped[0], last[0], math.inf, cells), shaped[0], flat), last
            )
            disorders = disorder(points, flat, shaped[0], rival), disorder(points, flat, levels[0], nodes)
            if gather_objects(far_better(*disorders), cloud.group)[0]:
                nodes, softness, levels, lattice = rival, unrolled[1], shaped, shaped[-1]
        stages = self._stages(lattice, softness)
        if self.trimming_radius == "auto":
            radius = max(radius, inlier_radius(cells, nodes))
        for coarse, fine in pairwise(levels):
            nodes = coarse.resample(nodes, fine)
            if fine is not lattice:
                nodes = minimize(fine, self._stages(fine, softness)[-1], radius, nodes).nodes
        fit = minimize(lattice, stages[-1], radius, sketch.leave(nodes), last=True)
        self._keep(fit, cloud, radius, output)
        self.lattice_, self.schedule_ = lattice, stages
        self.edges_ = output(torch.from_numpy(lattice.edges.copy()))
        self.coordinates_ = output(torch.from_numpy(lattice.coordinates.copy()))

    @property
    def _n_features_out(self) -> int:
        return self.lattice_.chart.shape[1]

    def _mesh(self, nodes: Tensor) -> tuple[Tensor, list[np.ndarray]]:
        return self.lattice_.vertices(nodes), self.lattice_.faces

    def _sheet(self, nodes: Tensor) -> Sheet | None:
        """The smooth surface to project on in place of the mesh, if the map has one."""
        if not self.smooth or not self.lattice_.closed:
            return None
        wide = self.border is None and not isinstance(self.topology, Lattice)
        return Sheet(self.lattice_, nodes, max(self.lattice_.shape) if wide else self.lattice_.border)

    def _projections(self, points: Tensor) -> Iterator[tuple[slice, Tensor]]:
        if (sheet := self._sheet(self._nodes(points))) is None:
            return super()._projections(points)
        places = sheet.locate(points)
        return (
            (part, sheet.at(places[part]))
            for part in chunks(len(points), 24 * points.shape[1], places.device)
        )

    def transform(self, X: ArrayLike) -> Any:
        """The ``(points, axes)`` map coordinates of the points' projections.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The data, with NaN for missing values.

        Returns
        -------
        array of shape (points, axes)
            The coordinates.
        """
        points = self._points(X)
        nodes = self._nodes(points)
        if sheet := self._sheet(nodes):
            places = sheet.locate(points)
        else:
            corners, weights, _ = Locator(*self._mesh(nodes))(points)
            places = interpolate(nodes.new_tensor(self.lattice_.chart), corners, weights)
        return Output.like(X)(self.lattice_.wrap(places.to(float_type(points.dtype))))

    def inverse_transform(self, X: ArrayLike) -> Any:
        """The ``(points, features)`` points of the map at ``(points, axes)`` coordinates.

        Closed axes wrap round. Coordinates outside the extended border go to the nearest point of it.

        Parameters
        ----------
        X : array-like of shape (points, axes)
            Map coordinates.

        Returns
        -------
        array of shape (points, features)
            Points in the data's space.
        """
        check_is_fitted(self, "nodes_")
        places, lattice = check_points(X).detach(), self.lattice_
        if places.shape[1] != (n_axes := self._n_features_out):
            raise ValueError(f"This map has {n_axes} coordinate(s); X has {places.shape[1]} columns.")
        if lattice.topology == "sphere" and not places.any(1).all():
            raise ValueError("Coordinates on a sphere are directions; X has a row of zeros.")
        nodes = self._nodes(places)
        check_memory(24 * len(places) * nodes.shape[1], "The points of the map", nodes.device)
        sheet = self._sheet(nodes)
        found = sheet.at(places.to(nodes)) if sheet else lattice.at(nodes, places.to(nodes))
        return Output.like(X)(found.to(float_type(places.dtype)))

    def plot(self, X: ArrayLike | None = None, labels: ArrayLike | None = None, **options: Any) -> Any:
        """The flat map with the points on it; see `torchid.plot.maps.flat_map`.

        Parameters
        ----------
        X : array-like of shape (points, features), optional
            The rows to draw.
        labels : array-like of shape (points,), optional
            Each row's class.
        **options
            The other arguments of `torchid.plot.maps.flat_map`.

        Returns
        -------
        matplotlib.axes.Axes
            The Axes drawn on.
        """
        from torchid.plot.maps import flat_map

        check_is_fitted(self, "nodes_")
        return flat_map(self, X, labels, **options)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _path(stages: list[Moduli], radius: float) -> list[tuple[Moduli, float]]:
    """The moduli and the trimming radius of each stage.

    A trimmed map can't feel distant points, so it first finds all the data but the far-out rows. It narrows
    its radius before the last softening, while it is still too stiff to chase the noise.
    """
    if radius == math.inf:
        return [(stage, radius) for stage in stages]
    narrowing = [(stages[-2:][0], radius * factor) for factor in _NARROWING]
    opening = [(stage, math.inf) for stage in stages[:-2] or stages[:1]]
    return [*opening, *narrowing, (stages[-1], radius)]
