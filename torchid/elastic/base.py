"""What elastic maps and principal graphs share as estimators."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchid.base import Estimator
from torchid.distributed import Group, gather_rows, raise_on_all_ranks
from torchid.elastic.assignment import data_energy
from torchid.elastic.checks import check_weights
from torchid.elastic.data import Rows, ScaledData
from torchid.elastic.fitting import Fit
from torchid.elastic.imputation import Imputer
from torchid.elastic.locator import Locator
from torchid.elastic.projection import interpolate
from torchid.elastic.trimming import automatic_radius
from torchid.inputs import (
    ArrayLike,
    Device,
    Output,
    as_tensor,
    check_count,
    check_number,
    check_points,
    float_type,
    resolve_device,
)
from torchid.memory import check_memory, chunks

_NO_TRIMMING = 1e100  # a radius that reaches every point, and whose square still fits float64


class ElasticEstimator(Estimator):
    """Nodes that minimise the elastic energy, and the mesh through them onto which points project.

    Parameters
    ----------
    trimming_radius : float, "auto" or None
        Points farther than this from every node pull on none. ``"auto"`` picks a radius.
    drop_far_rows : bool
        Whether to leave out the rows that lie over five times as far from the mean as 95% of them do. A few
        of those would take over a least-squares fit.
    tol : float
        The last EM ends when a step lowers the energy by less than this share of it.
    max_iter : int
        The most steps of that EM.
    device : str, torch.device or None
        Where to compute; by default, where the data are.
    progress : bool or None
        Whether to show a progress bar; by default, only for a long fit in a terminal.

    Attributes
    ----------
    nodes_ : array of shape (nodes, features)
        The float64 positions in the data's space.
    edges_ : array of shape (edges, 2)
        Pairs of node indices.
    masses_ : array of shape (nodes,)
        The share of the weight that each node owns.
    trimmed_share_ : float
        The share of the weight that no node owns.
    energy_ : float
        The elastic energy, in the data's squared units.
    mse_ : float
        Its first term: the mean squared distance to the nearest node.
    energy_path_ : ndarray of shape (n_iter_ + 1,)
        The energy before and after each step of the last fit on all the rows.
    trimming_radius_ : float or None
        The radius used.
    residual_variances_ : array of shape (features,)
        Each feature's variance about the nearest node.
    far_rows_ : array of int
        The rows that were left out as far. The energy is that of the others.
    outlier_radius_ : float or None
        The distance from the fit at which those rows begin.
    notes_ : list of str
        What a reader of the fit should know, in plain sentences.
    converged_ : bool
        Whether that last fit met ``tol``.
    n_iter_ : int
        Its number of steps.
    """

    trimming_radius: float | str | None
    tol: float
    max_iter: int
    device: Device
    edges_: Any
    drop_far_rows: bool = True
    _radius_factor = 1.0

    _saved = (
        "nodes_ edges_ masses_ energy_ energy_path_ mse_ trimming_radius_ trimmed_share_ converged_ n_iter_ "
        "residual_variances_ far_rows_ outlier_radius_ notes_"
    )

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        if "nodes_" in state and "notes_" not in state:
            # Format 1 left out no rows, and weighed all features alike.
            nodes, output = as_tensor(state["nodes_"]), Output.like(state["nodes_"])
            variances = output(torch.full_like(nodes[0], state["mse_"] / nodes.shape[1]))
            added: dict[str, Any] = {
                "far_rows_": output(nodes[:0, 0].long()),
                "outlier_radius_": None,
                "notes_": [],
            }
            state = state | added | {"residual_variances_": variances}
        return super()._from_state(state)

    def fit(
        self,
        X: ArrayLike,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        process_group: Group = None,
    ) -> Self:
        """Fit the nodes to the rows of ``X``.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The data. NaN marks a missing value.
        y : None
            Ignored.
        sample_weight : array-like of shape (points,), optional
            A weight of 2 acts as a repeated row.
        process_group : torch.distributed.ProcessGroup, optional
            Each rank passes its own rows, and all get the fit of their union.

        Returns
        -------
        self
        """
        cloud = self._open(X, sample_weight, process_group)
        with torch.no_grad():
            self._fit(cloud, Output.like(X))
        return self

    def _open(self, X: ArrayLike, sample_weight: ArrayLike | None, group: Group) -> ScaledData:
        """Check the settings and the data of a new fit."""
        self._check_ranks(group)
        check_number(self.tol, "tol", allow_low=True)
        check_count(self.max_iter, "max_iter")
        if self._trims() and self.trimming_radius != "auto":
            check_number(self.trimming_radius, 'trimming_radius, unless None or "auto",')
        self.notes_: list[str] = []
        return self._cloud(X, sample_weight, group, reset=True)

    def _fit(self, cloud: ScaledData, output: Output) -> None:
        raise NotImplementedError

    def _trims(self) -> bool:
        return self.trimming_radius not in (None, math.inf)

    def _starts_in_span(self) -> bool:
        """Whether the nodes start, and so stay, in the span of the data."""
        raise NotImplementedError

    def _mesh(self, nodes: Tensor) -> tuple[Tensor, list[np.ndarray]]:
        """The vertices and faces to project on."""
        return nodes, [as_tensor(self.edges_).cpu().numpy()]

    def _points(self, X: ArrayLike) -> Tensor:
        check_is_fitted(self, "nodes_")
        points = check_points(X, allow_nan=True).detach()
        self._check_features(X, points, reset=False)
        return self._embed(points)

    def _embed(self, points: Tensor) -> Tensor:
        """Points of the data's space, in the space where the fit measures distances."""
        return points

    def _restore(self, points: Tensor) -> Tensor:
        """The inverse of `_embed`."""
        return points

    def _nodes(self, points: Tensor) -> Tensor:
        """The fitted nodes, on the device that computes for ``points``."""
        return as_tensor(self.nodes_).to(resolve_device(self.device, points), torch.float64)

    def _cloud(
        self, X: ArrayLike, sample_weight: ArrayLike | None, group: Group, *, reset: bool
    ) -> ScaledData:
        points = check_points(X, allow_nan=True, group=group)
        with raise_on_all_ranks(group):
            self._check_features(X, points, reset=reset)
            weights = check_weights(sample_weight, len(points))
            device = resolve_device(self.device, points)
        span = reset and self._starts_in_span()
        return ScaledData(self._embed(points), weights, device, group, span, self.drop_far_rows)

    def _radius(self, cloud: ScaledData, cells: Rows) -> float:
        """The trimming radius in the cloud's frame."""
        if self.trimming_radius is None:
            return math.inf
        if self.trimming_radius == "auto":
            return self._radius_factor * automatic_radius(cells)
        radius = float(self.trimming_radius) / cloud.scale
        return radius if radius < _NO_TRIMMING else math.inf

    def _keep(
        self, fit: Fit, cloud: ScaledData, radius: float, output: Output, faces: Sequence[np.ndarray] = ()
    ) -> None:
        """Store a fit in the data's units. `predict` measures distances to the ``faces``."""
        kept, unit = cloud.mass / cloud.total_mass, cloud.scale**2
        masses = fit.sums[:, cloud.n_features + 1] * kept
        if not masses[:-1].any():
            raise ValueError(
                f"No point has an owner: all are beyond trimming_radius={radius * cloud.scale:.3g}. "
                f'The points lie {cloud.scale:.3g} from their mean; use a larger radius, or "auto".'
            )
        nodes = cloud.decode(fit.nodes)
        self.nodes_, self.masses_ = output(nodes), output(masses[:-1])
        self.residual_variances_ = output(cloud.residual_variances(fit.nodes, fit.sums))
        self._keep_far_rows(cloud, nodes, faces, output)
        self.energy_path_ = np.array(fit.energies) * unit
        self.energy_ = fit.energies[-1] * unit
        self.mse_ = float(data_energy(fit.sums, fit.nodes, radius)) * unit
        self.trimming_radius_ = radius * cloud.scale if radius < math.inf else None
        self.trimmed_share_ = float(masses[-1]) + (1 - kept)
        self.converged_, self.n_iter_ = fit.converged, len(fit.energies) - 1
        if not fit.converged:
            message = (
                f"The energy was still falling after max_iter={self.max_iter} steps; raise max_iter or tol."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=4)

    def _keep_far_rows(
        self, cloud: ScaledData, nodes: Tensor, faces: Sequence[np.ndarray], output: Output
    ) -> None:
        far = cloud.far.nonzero()[:, 0]
        squared = (
            Locator(nodes, faces)(cloud.points[far.to(cloud.points.device)])[2] if len(far) else nodes[:0, 0]
        )
        squared = gather_rows(squared, cloud.group)
        self.far_rows_, self.outlier_radius_ = output(far), None
        self.notes_ = [note for note in self.notes_ if not note.startswith("Left out")]
        if len(squared):
            self.outlier_radius_ = 0.999 * math.sqrt(squared.min())
            self.notes_.append(
                f"Left out {len(squared):,} far row(s), listed in far_rows_. They lie "
                f"{self.outlier_radius_:.3g} or "
                f"more from the fit, and the others {cloud.scale:.3g} from their mean."
            )

    def _trimmed(self, squared: Tensor) -> Tensor:
        """Which of these squared distances are beyond the trimming radius, or as long as a far row's."""
        return squared.sqrt() > min(self.trimming_radius_ or math.inf, self.outlier_radius_ or math.inf)

    def _projections(self, points: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The float64 projections, in chunks."""
        vertices, faces = self._mesh(self._nodes(points))
        corners, weights, _ = Locator(vertices, faces)(points)
        for part in chunks(len(points), 24 * points.shape[1], vertices.device):
            yield part, interpolate(vertices, corners[part], weights[part])

    def _project(self, points: Tensor) -> Tensor:
        dtype = float_type(points.dtype)
        check_memory(points.numel() * dtype.itemsize, "The projections of X", points.device)
        result = torch.empty(points.shape, dtype=dtype, device=points.device)
        for part, nearest in self._projections(points):
            result[part] = nearest
        return result

    def _squared_distances(self, points: Tensor) -> Tensor:
        parts = self._projections(points)
        return torch.cat(
            [(points[part].to(nearest) - nearest).square_().nansum(1) for part, nearest in parts]
        )

    def project(self, X: ArrayLike) -> Any:
        """The nearest points of the fitted object, judged on the observed features.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.

        Returns
        -------
        array of shape (points, features)
        """
        return Output.like(X)(self._restore(self._project(self._points(X))))

    def impute(self, X: ArrayLike) -> Any:
        """A copy of ``X`` with each NaN replaced by its expected value, given the rest of its row.

        Each feature counts by its own noise, whatever its units. Where the observed ones settle the row's
        place, that is the value at its projection. Where they don't, it tends to the feature's mean.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.

        Returns
        -------
        array of shape (points, features)
        """
        points, given = self._points(X), check_points(X, allow_nan=True).detach()
        check_memory(8 * given.numel(), "A filled copy of X", given.device)
        nodes, filled = self._nodes(points), given[:].to(float_type(given.dtype), copy=True)
        rows = filled.isnan().any(1).nonzero()[:, 0]
        masses, variances = (
            as_tensor(values).to(nodes) for values in (self.masses_, self.residual_variances_)
        )
        expected = Imputer(nodes, *self._mesh(nodes), masses, variances)
        for part in chunks(len(rows), 48 * sum(nodes.shape), nodes.device):
            guess = self._restore(expected(points[rows[part]])).to(filled)
            filled[rows[part]] = filled[rows[part]].where(~filled[rows[part]].isnan(), guess)
        return Output.like(X)(filled)

    def nearest_node(self, X: ArrayLike) -> Any:
        """The index of each point's nearest node.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.

        Returns
        -------
        array of shape (points,)
        """
        points = self._points(X)
        return Output.like(X)(Locator(self._nodes(points), [])(points)[0][:, 0])

    def distance(self, X: ArrayLike) -> Any:
        """The distances to the projections, over the observed features.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.

        Returns
        -------
        array of shape (points,)
        """
        return Output.like(X)(self._squared_distances(self._points(X)).sqrt())

    def score(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """Minus the mean squared `distance`, so that higher is better.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The rows. NaN marks a missing value.
        y : None
            Ignored.
        sample_weight : array-like of shape (points,), optional
            The rows' weights.

        Returns
        -------
        float
        """
        squared = self._squared_distances(self._points(X)).cpu()
        weights = check_weights(sample_weight, len(squared))
        return -float(np.average(squared.numpy(), weights=None if weights is None else weights.cpu().numpy()))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
