"""The smooth sheet through the nodes of a grid, and the nearest point of it.

Flat facets meet in ridges, and each ridge is nearest to a whole wedge of space: in many dimensions, to most
of it. A quadratic spline has no ridges. It has a patch about each node, and runs on straight past the grid.
"""

import math
from functools import reduce

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.linalg import splu
from torch import Tensor

from torchid.elastic.locator import FARTHEST, Locator
from torchid.elastic.maps.lattices import Lattice
from torchid.elastic.projection import interpolate
from torchid.memory import chunks

# The three B-splines of a patch (columns) as polynomials (rows: 1, t, t^2) in the offset from its node.
_SPLINES = np.array([[1, 6, 1], [-4, 0, 4], [4, -8, 4]]) / 8
# In grid steps: the first move that a point may make, and the move after which it counts as settled.
_TRUST, _SETTLED = 0.5, 1e-5
_MOST_STEPS = 60


class Sheet:
    """The spline through the ``(nodes, features)`` of a grid, up to ``border`` steps past its open sides."""

    def __init__(self, lattice: Lattice, nodes: Tensor, border: float) -> None:
        self.grid, device = lattice.rimless(), nodes.device
        self.locator = Locator(self.grid.vertices(nodes), self.grid.faces)
        shape, closed, n_axes = np.array(lattice.shape), np.array(lattice.closed), len(lattice.shape)
        self.shape, self.closed = (
            nodes.new_tensor(shape)[:, None],
            torch.tensor(closed, device=device)[:, None],
        )
        # Hexagonal rows lie closer together, and a quarter of a step to either side of a square grid.
        hexagonal = lattice.topology == "hexagonal"
        self.unit = nodes.new_tensor([math.sqrt(0.75), 1] if hexagonal else 1)
        self.shift = nodes.new_tensor([0, 0.25] if hexagonal else 0)
        self.low = (nodes.new_tensor(np.where(closed, -np.inf, -border)) - self.shift)[:, None]
        self.high = self.shape - 1 - self.low

        corners, window = (np.indices(sizes).reshape(n_axes, -1) for sizes in (lattice.shape, (3,) * n_axes))
        windows = np.ravel_multi_index(tuple(corners[:, :, None] + window[:, None]), tuple(shape + 2))
        self.windows = torch.from_numpy(windows).to(device)
        self.splines = nodes.new_tensor(reduce(np.kron, [_SPLINES] * n_axes))
        # From the coefficients of a polynomial, and from products of two, to those of degree 4 on each axis.
        powers = np.eye(5**n_axes)[:, np.ravel_multi_index(tuple(window), [5] * n_axes)]
        pairs = np.ravel_multi_index(tuple(window[:, :, None] + window[:, None]), [5] * n_axes)
        self.linear = nodes.new_tensor(powers) @ self.splines
        self.quadratic = nodes.new_tensor(np.eye(5**n_axes)[:, pairs.ravel()])

        patch, weights = (x.cpu().numpy() for x in self._weights(nodes.new_tensor(lattice.coordinates)))
        rows = np.arange(len(nodes)).repeat(weights.shape[1])
        padding = reduce(scipy.sparse.kron, map(_padding, shape, closed))
        at_nodes = scipy.sparse.csr_array((weights.ravel(), (rows, windows[patch].ravel())), padding.T.shape)
        values = ((nodes - self.locator.centre) / self.locator.scale).cpu().numpy()
        controls = padding @ splu((at_nodes @ padding).tocsc()).solve(values)
        self.controls = torch.from_numpy(controls).to(device)

    def _patches(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """The patch of each of ``(axes, points)`` places, and their offsets from its node."""
        nearest = places.round()
        nearest = torch.where(self.closed, nearest, nearest.clamp(min=0).minimum(self.shape - 1))
        index = (nearest % self.shape).long()
        patch = index[0]
        for axis in range(1, len(index)):
            patch = patch * self.grid.shape[axis] + index[axis]
        return patch, places - nearest

    def _weights(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        places = ((coordinates - self.shift) / self.unit).mT
        patch, offsets = self._patches(places.clamp(self.low, self.high))
        powers = [torch.stack([torch.ones_like(t), t, t * t], 1) for t in offsets]
        return patch, reduce(lambda a, b: (a[:, :, None] * b[:, None]).flatten(1), powers) @ self.splines

    def at(self, coordinates: Tensor) -> Tensor:
        """The ``(points, features)`` points of the sheet at ``(points, axes)`` map coordinates."""
        patch, weights = self._weights(coordinates)
        return (
            interpolate(self.controls, self.windows[patch], weights) * self.locator.scale
            + self.locator.centre
        )

    def _squares(self, patch: Tensor, observed: Tensor | None = None) -> Tensor:
        """The ``(coefficients, patches)`` of the sheet's squared length, over the ``observed`` features."""
        results = []
        for part in chunks(len(patch), 24 * len(self.splines) * self.controls.shape[1], patch.device):
            terms = self.splines @ self.controls[self.windows[patch[part]]]
            terms = terms if observed is None else terms * observed[part, None]
            results.append(self.quadratic @ (terms @ terms.mT).flatten(1).mT)
        return torch.cat(results, 1)

    def locate(self, points: Tensor) -> Tensor:
        """The ``(points, axes)`` coordinates of the points' projections.

        A point starts from the nearest facet inside the grid and descends along the sheet, so the border
        never takes a point from another fold that it happens to cross.
        """
        corners, weights, _ = self.locator(points)
        starts = (interpolate(weights.new_tensor(self.grid.chart), corners, weights) - self.shift) / self.unit
        table = self._squares(torch.arange(len(self.windows), device=starts.device))
        row_bytes = 8 * (len(self.controls) + 2 * points.shape[1] + 4 * len(table))
        for part in chunks(len(points), row_bytes, starts.device, least=4096):
            values = (points[part].to(starts) - self.locator.centre).div_(self.locator.scale)
            starts[part] = self._descend(starts[part].mT, values.clamp_(-FARTHEST, FARTHEST), table).mT
        return starts * self.unit + self.shift

    def _descend(self, places: Tensor, values: Tensor, table: Tensor) -> Tensor:
        """Newton's method in a trust region. On a patch the squared distance is a polynomial."""
        observed = ~values.isnan() if bool(values.sum().isnan()) else None
        # Past the border the sheet magnifies these products' errors, so float32 would not do.
        products = (values if observed is None else values.nan_to_num(0.0)) @ self.controls.mT

        def measure(places: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            patch, offsets = self._patches(places)
            squares = table[:, patch] if observed is None else self._squares(patch, observed[rows])
            near = products.take(self.windows[patch].add_(rows[:, None], alpha=products.shape[1]))
            value, gradient, hessian = _derivatives(squares.addmm_(self.linear, near.mT, alpha=-2), offsets)
            pinned = torch.where(gradient > 0, places <= self.low, places >= self.high)
            return value, _newton_step(gradient, hessian, pinned)

        rows, places = torch.arange(len(values), device=values.device), places.clamp(self.low, self.high)
        result, (value, step) = places.clone(), measure(places, rows)
        trust = torch.full_like(value, _TRUST)
        for _ in range(_MOST_STEPS):
            length = step.abs().amax(0)
            trial = torch.addcmul(places, step, (trust / length).clamp(max=1)).clamp(self.low, self.high)
            length = length.minimum(trust)
            moving = length > _SETTLED
            result[:, rows] = torch.where(moving, places, trial)
            kept = moving.nonzero()[:, 0]
            if not len(kept):
                break
            rows, places, trial, value, step, length = (
                x[..., kept] for x in (rows, places, trial, value, step, length)
            )
            new_value, new_step = measure(trial, rows)
            better = new_value <= value
            places, step = trial.where(better, places), new_step.where(better, step)
            value, trust = new_value.where(better, value), torch.where(better, 2 * length, length / 4)
        return result


def _padding(size: int, closed: bool) -> scipy.sparse.csr_array:
    """Adds a control point at each end of an axis: round the seam, or on in a straight line."""
    inner = scipy.sparse.eye_array(size, format="csr")
    if closed:
        return scipy.sparse.vstack([inner[[-1]], inner, inner[[0]]])
    return scipy.sparse.vstack([2 * inner[[0]] - inner[[1]], inner, 2 * inner[[-1]] - inner[[-2]]])


def _derivatives(coefficients: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, list[list[Tensor]]]:
    """The value, gradient and Hessian of ``(5^axes, points)`` polynomials, by Horner's rule on each axis."""
    n_axes = len(offsets)
    terms = coefficients.view(*[5] * n_axes, -1)
    for t in offsets:
        value, slope, bend = torch.addcmul(terms[3], terms[4], t), terms[4], terms.new_zeros(())
        for term in (terms[2], terms[1], terms[0]):
            bend = torch.addcmul(slope, bend, t)
            slope = torch.addcmul(value, slope, t)
            value = torch.addcmul(term, value, t)
        terms = torch.stack([value, slope, 2 * bend], -2)
    orders = np.eye(n_axes, dtype=int)
    gradient = torch.stack([terms[tuple(order.tolist())] for order in orders])
    return terms[(0,) * n_axes], gradient, [[terms[tuple((a + b).tolist())] for b in orders] for a in orders]


def _newton_step(gradient: Tensor, hessian: list[list[Tensor]], pinned: Tensor) -> Tensor:
    """The ``(axes, points)`` step, with none along ``pinned`` axes. Positive pivots make it go downhill."""
    n_axes, step = len(gradient), list(-gradient)
    floor = 1e-9 * sum(hessian[i][i].abs() for i in range(n_axes)) + 1e-18
    for i in range(n_axes):
        hessian[i][i] = hessian[i][i].abs().add_(floor).masked_fill_(pinned[i], math.inf)
        for j in range(i + 1, n_axes):
            ratio = hessian[i][j] / hessian[i][i]
            step[j] = step[j] - ratio * step[i]
            hessian[j][j:] = [a - ratio * b for a, b in zip(hessian[j][j:], hessian[i][j:], strict=True)]
    for i in reversed(range(n_axes)):
        step[i] = (step[i] - sum(hessian[i][j] * step[j] for j in range(i + 1, n_axes))) / hessian[i][i]
    return torch.stack(step)
