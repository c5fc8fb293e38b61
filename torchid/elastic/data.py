"""The data of an elastic fit: centred, scaled to unit variance, and held or streamed as wide rows."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchid.distributed import Group, all_reduce_sum, gather_objects, raise_on_all_ranks
from torchid.elastic.assignment import (
    add_by_owner,
    assign,
    data_energy,
    dual,
    product,
    screening_type,
    widen,
)
from torchid.memory import budget, chunks
from torchid.numerics import PrincipalComponents, outlier_radius

_SPAN_ROWS = 2000
# Each round of leaving out far rows moves the mean, which may bare rows that are less far.
_OUTLIER_ROUNDS = 8
_CENTRINGS = 4
# No feature is taken to be known better than to this share of its variance.
_LEAST_RESIDUAL = 1e-3
# However thin a trajectory is, rows within the RMS distance of the data from it are not far.
_RESOLUTION = 1.0


class Rows:
    """Weighted wide rows in memory. ``weights`` of ``None`` are all 1."""

    group: Group = None

    def __init__(self, rows: Tensor, weights: Tensor | None, n_features: int) -> None:
        self.rows: Tensor | None = rows
        self.weights, self.n_features, self.device = weights, n_features, rows.device
        self.n_rows, self.width = rows.shape
        self.mass = 1.0 if weights is not None else float(len(rows))

    @property
    def masses(self) -> Tensor:
        """The ``(rows,)`` weights of cells."""
        assert self.weights is not None
        return self.weights[:, 0]

    def take(self, part: slice | Tensor) -> Tensor:
        """Some of the wide rows."""
        assert self.rows is not None
        return self.rows[part]

    def blocks(self, n_nodes: int = 0) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Wide rows and their ``(rows, 1)`` weights, in chunks that leave room for scores against nodes."""
        for part in chunks(self.n_rows, 4 * n_nodes + 8 * self.width, self.device, least=min(n_nodes, 256)):
            yield self.take(part), None if self.weights is None else self.weights[part]

    def precision(self, n_nodes: int, resolution: float) -> torch.dtype:
        """The type in which to look for owners."""
        return torch.float64

    def sums(self, nodes: Tensor, radius: float = math.inf, dtype: torch.dtype = torch.float64) -> Tensor:
        """``(nodes + 1, width)``: each node's share of the mean wide row, then the trimmed points' share."""
        duals = dual(nodes, self.width).to(dtype)
        sums = nodes.new_zeros(len(nodes) + 1, self.width)
        for rows, weights in self.blocks(len(nodes)):
            owner = assign(product(duals, rows.to(dtype)), radius)[1]
            add_by_owner(sums, rows if weights is None else rows * weights, owner)
        return all_reduce_sum(sums, self.group) / self.mass

    def precision_for(self, nodes: Tensor, sums: Tensor) -> torch.dtype:
        """The `precision` that resolves the distances from the nodes to the rows in their ``sums``."""
        reach = nodes.square().sum(1).max().clamp(min=1)
        return self.precision(len(nodes), float(data_energy(sums, nodes, math.inf) / reach))

    def checked_sums(self, nodes: Tensor, radius: float) -> Tensor:
        """`sums` in the coarser precision, unless they show that it did not do."""
        sums = self.sums(nodes, radius, dtype := self.precision(len(nodes), math.inf))
        did = dtype in (torch.float64, self.precision_for(nodes, sums))
        # Ranks on different devices may differ in that, but must all sum again or not at all.
        return sums if all(gather_objects(did, self.group)) else self.sums(nodes, radius)


class ScaledData(Rows):
    """Validated points, with NaN for gaps, in a frame where their mean is 0 and their total variance is 1.

    Wide rows that fit the memory budget are made once. Otherwise ``points`` stay where they are, on disk or
    on the host, and each pass streams them. With ``span``, complete data of far more features than points are
    held as coordinates in their own span. Under a process group ``points`` are this rank's shard.

    With ``drop_far``, rows beyond the `outlier_radius` of the mean are left out: ``far`` marks them, and
    ``kept`` lists the others.
    """

    def __init__(
        self,
        points: Tensor,
        weights: Tensor | None = None,
        device: torch.device | None = None,
        group: Group = None,
        span: bool = False,
        drop_far: bool = False,
    ) -> None:
        self.points, self.device, self.group = points.detach(), device or points.device, group
        self.n_rows, self.n_features = points.shape
        self.weights = None if weights is None else weights.to(self.device, torch.float64)[:, None]
        self.centre = torch.zeros(self.n_features, dtype=torch.float64, device=self.device)
        self.rows = None
        self.kept: Tensor | None = None
        self.far = torch.zeros(self.n_rows, dtype=torch.bool, device=self.device)
        self._span: PrincipalComponents | None = None
        self._set_frame()
        self.total_mass = self.mass
        if drop_far:
            self._drop_far_rows()
        wide = self.n_rows <= min(_SPAN_ROWS, self.n_features / 2)
        if (
            span
            and wide
            and group is None
            and not self.missing
            and 16 * points.numel() <= budget(self.device)
        ):
            self._span = PrincipalComponents.of(self.encode(self._read(slice(None))))
            self.rows, self.n_features = widen(self._span.scores(self._span.rank)), self._span.rank
        self.width = self.n_features * (1 + self.missing) + 2
        if self.rows is None and 8 * self.n_rows * self.width <= budget(self.device) // 2:
            rows = self.centre.new_empty(self.n_rows, self.width)
            for part in chunks(self.n_rows, 24 * self.width, self.device):
                rows[part] = self.take(part)
            self.rows = rows

    def _read(self, part: slice | Tensor) -> Tensor:
        index = part if self.kept is None else self.kept[part]
        return self.points[index if isinstance(index, slice) else index.to(self.points.device)]

    def _drop_far_rows(self) -> None:
        weights = None if self.weights is None else self.weights[:, 0]
        for _ in range(_OUTLIER_ROUNDS):
            sizes = distances_from(self.points, self.centre)
            self.far = sizes > outlier_radius(sizes, weights, self.group)
            kept = (~self.far).nonzero()[:, 0]
            if not any(gather_objects(len(kept) != self.n_rows, self.group)):
                break
            self.kept, self.n_rows = kept, len(kept)
            self.weights = None if weights is None else weights[kept, None]
            self._set_frame()

    def ignore_far_from(self, nodes: Tensor) -> None:
        """Give no weight to the rows beyond the `outlier_radius` of their nearest node. The frame stays."""
        duals = dual(nodes, self.width).to(self.precision(len(nodes), _RESOLUTION))
        parts = [product(duals, rows.to(duals.dtype)).amax(0) for rows, _ in self.blocks(len(nodes))]
        sizes = torch.cat([nodes[:0, 0], *parts]).neg_().clamp_(min=0).sqrt_()
        weights = torch.ones_like(sizes) if self.weights is None else self.weights[:, 0]
        far = sizes > outlier_radius(sizes, weights, self.group).clamp(min=_RESOLUTION)
        if lost := float(all_reduce_sum(weights @ far.double(), self.group)):
            self.far[slice(None) if self.kept is None else self.kept] = far
            self.weights, self.mass = (weights * ~far)[:, None], self.mass - lost

    def _set_frame(self) -> None:
        """Find the mean, the RMS distance from it and the total weight.

        Squares about a distant centre cancel, so the pass is then repeated about the mean that it found.
        """
        self.centre = torch.zeros_like(self.centre)
        for _ in range(_CENTRINGS):
            moments, counts = self.centre.new_zeros(3, self.n_features), self.centre.new_zeros(3)
            with raise_on_all_ranks(self.group):
                for part in chunks(self.n_rows, 24 * self.n_features, self.device):
                    offsets = self._read(part).to(self.device, torch.float64) - self.centre
                    weights = (
                        offsets.new_ones(len(offsets)) if self.weights is None else self.weights[part, 0]
                    )
                    if offsets.sum().isnan():
                        moments[2] += weights @ refuse_blank_rows(offsets, part.start).double()
                        counts[1] += 1
                        offsets.nan_to_num_(0.0)
                    moments[0] += weights @ offsets
                    moments[1] += weights @ offsets.square_()
                    counts[0] += weights.sum()
            counts[2] = self.n_rows
            self.mass, n_gaps, n_points = all_reduce_sum(counts, self.group).tolist()
            sums, squares, lost = all_reduce_sum(moments, self.group)
            if not 0 < self.mass < math.inf:
                raise ValueError(f"sample_weight must have a finite sum above zero; it is {self.mass:g}.")
            observed = self.mass - lost
            if bool((unseen := observed <= 1e-12 * self.mass).any()):
                raise ValueError(f"X has no observed value in column {int(unseen.byte().argmax())}.")
            shift = sums / observed
            self.centre, self.variances = (
                self.centre + shift,
                (squares / observed - shift.square()).clamp(min=0),
            )
            spread = float(self.variances @ observed)
            if not float(squares.sum()) > 100 * spread:
                break
        self.missing, self.n_points, self.scale = n_gaps > 0, int(n_points), math.sqrt(spread / self.mass)
        if not math.isfinite(self.scale):
            raise ValueError("The squared distances in X overflow float64: rescale it.")
        if not self.scale:
            raise ValueError(
                f"X has {self.n_points} sample(s) but only 1 distinct row, or distances whose squares "
                "underflow float64; at least 2 distinct rows are needed."
            )

    def encode(self, points: Tensor) -> Tensor:
        """Points of the data's space, centred and scaled."""
        return (points.to(self.device).double() - self.centre).div_(self.scale)

    def enter(self, points: Tensor) -> Tensor:
        """Points of the data's space in this frame, also if that is the data's span."""
        encoded = self.encode(points)
        return encoded if self._span is None else self._span.transform(encoded)

    def residual_variances(self, nodes: Tensor, sums: Tensor) -> Tensor:
        """Each feature's variance about the nodes, in the data's units, from the ``sums`` that those own."""
        size, lift = self.n_features, (lambda x: x) if self._span is None else self._span.inverse_transform
        seen = sums[:, size + 2 :] if self.missing else sums[:, size + 1, None]
        nodes, pulls = lift(nodes), lift(sums[:-1, :size])
        explained = (nodes * (2 * pulls - seen[:-1] * nodes)).sum(0) / seen.sum(0) * self.scale**2
        return torch.maximum(self.variances - explained, _LEAST_RESIDUAL * self.variances)

    def decode(self, nodes: Tensor) -> Tensor:
        """Nodes of this frame, in the data's space."""
        nodes = nodes if self._span is None else self._span.inverse_transform(nodes)
        return nodes * self.scale + self.centre

    def take(self, part: slice | Tensor) -> Tensor:
        return widen(self.encode(self._read(part)), self.missing) if self.rows is None else self.rows[part]

    def precision(self, n_nodes: int, resolution: float) -> torch.dtype:
        return screening_type(self.device, self.n_points * n_nodes * self.width, resolution)


def distances_from(points: Tensor, centre: Tensor) -> Tensor:
    """Each row's ``(points,)`` distance from ``centre``, over its observed features."""
    parts = chunks(len(points), 24 * len(centre), centre.device) or [slice(0)]
    return torch.cat([(points[part].to(centre) - centre).nan_to_num_(0.0).norm(dim=1) for part in parts])


def refuse_blank_rows(points: Tensor, first_row: int) -> Tensor:
    """The mask of the gaps in ``(points, features)``, after checking that each row has a value."""
    gaps = points.isnan()
    if bool((blank := gaps.all(1)).any()):
        raise ValueError(f"X has only NaN in row {first_row + int(blank.byte().argmax())}.")
    return gaps
