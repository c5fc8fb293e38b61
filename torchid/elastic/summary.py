"""Small descriptions of a cloud: its principal axes, and cells that stand in for its points.

Both come from weighted sums and the values of the rows. So they don't depend on the order of the rows, on
how ranks share them, or on whether a row is repeated or weighted, and they turn and scale with the data.
"""

import math

import torch
from torch import Tensor

from torchid.distributed import all_reduce_sum, gather_rows
from torchid.elastic.assignment import closeness, dual, product, widen
from torchid.elastic.data import Rows, ScaledData
from torchid.numerics import PrincipalComponents, leading_axes, smaller_gram

_FILLS, _FILL_TOL = 50, 1e-2
_MIN_SPAN_FEATURES = 200
# Rows of unit variance whose products with a vector differ by less are copies.
_ROUNDING = 1e-12
# A point put in the wrong one of two close cells does no harm, so cells need less resolution than nodes.
_SLACK, _PROBES = 30.0, 64


class Sketch:
    """What the early stages of a fit run on: at most ``n_cells`` ``cells``, and principal ``axes`` times
    their spreads.

    With ``span``, cells of many more features than there are cells are held in their own span, with their
    gaps filled; `leave` brings nodes back to the cloud's frame.
    """

    def __init__(
        self, cloud: Rows, n_cells: int, span: bool, n_axes: int = 3, remote_share: float = 0.5
    ) -> None:
        axes, spreads = principal_axes(cloud, n_axes)
        self.cells, self.axes = summarize(cloud, axes, n_cells, remote_share), axes * spreads[:, None]
        self._span: PrincipalComponents | None = None
        size = cloud.n_features
        wide = size >= _MIN_SPAN_FEATURES and 2 * self.cells.n_rows <= cloud.width
        if span and wide:
            rows = self.cells.take(slice(None))
            values, squares, observed = rows[:, :size], rows[:, size], rows[:, size + 2 :]
            if observed.numel():
                filled = fill_gaps(values, observed)
                # A gap at f adds f^2 to the mean square of its cell.
                squares = squares + ((filled - values).square() / (1 - observed).clamp(min=1e-12)).sum(1)
                values = filled
            self._span = PrincipalComponents.of(values)
            rows = torch.column_stack([self._span.scores(self._span.rank), squares, rows[:, size + 1]])
            self.cells = Rows(rows, self.cells.weights, rows.shape[1] - 2)
            self.axes = self._span.transform(self.axes)

    def enter(self, points: Tensor) -> Tensor:
        """Points of the cloud's frame, among the cells."""
        return points if self._span is None else self._span.transform(points.nan_to_num(0.0))

    def leave(self, nodes: Tensor) -> Tensor:
        """The inverse of `enter`."""
        return nodes if self._span is None else self._span.inverse_transform(nodes.to(self.axes.device))


def fill_gaps(values: Tensor, observed: Tensor) -> Tensor:
    """Centred ``(rows, features)`` values with 0 in their gaps, completed from the rows that they resemble.

    Each round refills the gaps from the matrix with its principal components shrunk by ``v / (v + mean v)``,
    for their variances v. Momentum speeds up whole blocks of gaps, which fill slowly.
    """
    filled, ahead, gaps = values, values, 1 - observed
    for step in range(_FILLS):
        gram = smaller_gram(ahead)
        ridge = gram.diagonal().mean() * torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
        shrink = torch.linalg.solve(gram + ridge, gram)
        guess = shrink @ ahead if len(gram) == len(ahead) else ahead @ shrink
        previous, filled = filled, torch.addcmul(values, gaps, guess)
        if filled.dist(ahead) <= _FILL_TOL * gram.trace().sqrt():
            break
        ahead = filled.lerp(previous, -step / (step + 3))
    return filled


def least_cells(trimmed: bool) -> int:
    """How many cells a few nodes need. Trimming needs more, to tell dense regions from noise."""
    return 1024 if trimmed else 256


def principal_axes(cloud: Rows, n_axes: int) -> tuple[Tensor, Tensor]:
    """Unit ``(axes, features)`` directions, each towards the heavier tail, and their standard deviations.

    Gaps count as the mean. Axes beyond the number of features are zero.
    """
    size = cloud.n_features

    def moment(factor: slice | Tensor) -> Tensor:
        """The mean of x times some columns of the wide row, or times its product with some vectors."""
        columns = factor.stop - factor.start if isinstance(factor, slice) else factor.shape[1]
        result = torch.zeros(size, columns, dtype=torch.float64, device=cloud.device)
        for rows, weights in cloud.blocks():
            right = rows[:, factor] if isinstance(factor, slice) else rows[:, :size] @ factor
            result += rows[:, :size].mT @ (right if weights is None else right * weights)
        return (all_reduce_sum(result, cloud.group) / cloud.mass).cpu()

    variances, axes = leading_axes(
        lambda vectors: moment(slice(0, size) if vectors is None else vectors.to(cloud.device)), size, n_axes
    )
    skew = moment(slice(size, size + 1))
    # Symmetric data have no heavier tail: a fixed direction then settles the sign.
    skew = skew[:, 0] + 1e-9 * torch.arange(1.0, size + 1, device="cpu").sqrt()
    axes = torch.where(axes @ skew[:, None] < 0, -axes, axes)
    spare = n_axes - len(axes)
    pad = torch.nn.functional.pad
    spreads = pad(variances.clamp(min=0).sqrt(), (0, spare))
    return pad(axes, (0, 0, 0, spare)).to(cloud.device), spreads.to(cloud.device)


def principal_scores(cloud: ScaledData, n_axes: int) -> tuple[Tensor, Tensor, Tensor]:
    """``(points, axes)`` scores in the data's units, NaN for far-out rows; then the `principal_axes`."""
    axes, spreads = principal_axes(cloud, n_axes)
    scores = axes.new_full((len(cloud.points), n_axes), math.nan)
    parts = [rows[:, : cloud.n_features] @ axes.mT for rows, _ in cloud.blocks()]
    scores[slice(None) if cloud.kept is None else cloud.kept] = torch.cat(parts) * cloud.scale
    return scores, axes, spreads


def summarize(cloud: Rows, axes: Tensor, n_cells: int, remote_share: float = 0.5) -> Rows:
    """At most ``n_cells`` weighted mean rows, the same on every rank: the Voronoi cells of a sample of rows.

    The energy on the cells is the energy on the points if each cell's points share an owner. Part of the
    sample is uniform. The ``remote_share`` is drawn by squared distance from that part, so that rare, remote
    groups get cells of their own. In place of a random number each row has a hash of its distance to a
    landmark that the principal ``axes`` place.
    """
    size = cloud.n_features
    mixture = axes.new_tensor([[(k + math.e) ** -0.5 for k in range(len(axes))]])
    landmark = dual(mixture @ axes, cloud.width)[0]
    uniform = _sample(cloud, landmark, int(n_cells * (1 - remote_share)))
    nearest = closeness(widen(uniform[:_PROBES]), uniform).topk(min(2, len(uniform)), dim=0).values[-1]
    dtype = cloud.precision(n_cells, -_SLACK * float(nearest.median()))
    seeds = [uniform]
    if remote_share:
        seeds.append(_sample(cloud, landmark, n_cells - len(uniform), dual(uniform, cloud.width).to(dtype)))
    sums = cloud.sums(torch.cat(seeds), dtype=dtype)
    sums = sums[sums[:, size + 1] > 0]
    masses = sums[:, size + 1, None]
    return Rows(sums / masses, masses, size)


def _sample(cloud: Rows, landmark: Tensor, count: int, duals: Tensor | None = None) -> Tensor:
    """The ``count`` distinct points of least hash, or least hash per squared distance from ``duals``."""

    def least(fingerprints: Tensor, priorities: Tensor) -> Tensor:
        ordered, order = fingerprints.sort()
        distinct = order[(ordered.diff(prepend=ordered[:1] - 1) > _ROUNDING) & (priorities[order] < math.inf)]
        return distinct[priorities[distinct].argsort(stable=True)[:count]]

    # Rows that mirror each other share a hash, so copies are told by a direction that no symmetry keeps.
    generic = torch.arange(1, cloud.width + 1, device=cloud.device).double().square().sin()
    probes, keys = torch.stack([generic, landmark]), landmark.new_empty(2, cloud.n_rows)
    (fingerprints, priorities), start = keys, 0
    for rows, _ in cloud.blocks(0 if duals is None else len(duals)):
        part, start = slice(start, start + len(rows)), start + len(rows)
        keys[:, part] = probes @ rows.mT
        priorities[part].mul_(math.pi * 2**14).remainder_(1.0)
        if duals is not None:
            squared = -product(duals, rows.to(duals.dtype)).amax(0)
            apart = squared > 1e-13 * (1 + rows[:, cloud.n_features])
            priorities[part] = torch.where(apart, priorities[part] / squared, math.inf)
    if cloud.weights is not None:
        priorities.masked_fill_(cloud.weights[:, 0] == 0, math.inf)
    # Sorting all the rows is only needed where most are repeats.
    chosen = priorities.topk(min(8 * count, cloud.n_rows), largest=False, sorted=False).indices
    if len(chosen := chosen[least(*keys[:, chosen])]) < count and 8 * count < cloud.n_rows:
        chosen = least(fingerprints, priorities)
    points = cloud.take(chosen)[:, : cloud.n_features]
    if cloud.group is None:
        return points
    return gather_rows(points, cloud.group)[least(*gather_rows(keys[:, chosen].mT, cloud.group).mT)]
