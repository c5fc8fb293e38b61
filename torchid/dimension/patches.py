"""The geometry inside neighbourhoods: inner products and spectra of a point's offsets to its neighbours.

Everything is float64, which TF32 and autocast leave alone, and comes from differences or from distances, so
that an offset of the data costs no precision.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchid.memory import check_memory, chunks
from torchid.neighbors import Neighborhood, Space
from torchid.numerics import centred, eigenvalues, smaller_gram, sparse_gram
from torchid.sparse import SparseRows, used_columns, used_width

_SAFE_DECADES = 30


def safe_unit(radius: Tensor) -> float:
    """A unit in which the fourth powers of offsets of about this radius stay inside float64."""
    size = float(radius.sum())
    return size if size and abs(math.log10(size)) > _SAFE_DECADES else 1.0


@dataclass(frozen=True)
class Patches:
    """``(patches,)`` centres with ``(patches, k)`` members each, as rows of the flattened ``source``.

    Offsets are measured in ``unit``, which differs from 1 only where their powers would leave float64.
    With ``queries``, the centres are rows of those instead.
    """

    source: Tensor
    space: Space
    centres: Tensor
    members: Tensor
    unit: float = 1.0
    queries: Tensor | None = None

    @classmethod
    def of(cls, neighborhood: Neighborhood) -> "Patches":
        """The neighbourhood of every query, cloud after cloud."""
        members, n_rows = neighborhood.indices, neighborhood.source.shape[-2]
        centres = (
            torch.arange(members.shape[-2], device=members.device)
            if neighborhood.rows is None
            else neighborhood.rows
        )
        if neighborhood.kept is not None:
            centres, members = neighborhood.kept[centres], neighborhood.kept[members]
        starts = n_rows * torch.arange(neighborhood.n_points.numel(), device=members.device)[:, None]
        members = members.reshape(len(starts), -1) + starts
        source = neighborhood.source.detach().flatten(0, -2)
        unit = safe_unit(neighborhood.distances[..., -1][neighborhood.valid][:1])
        return cls(
            source,
            neighborhood.space,
            (centres + starts).flatten(),
            members.view(-1, neighborhood.indices.shape[-1]),
            unit,
        )

    def some(self, rows: Tensor | slice, k: int | None = None) -> "Patches":
        """The patches in ``rows``, with their first ``k`` members."""
        return replace(self, centres=self.centres[rows], members=self.members[rows, :k])

    def map(self, function: Callable[["Patches"], Tensor], size: int | None = None) -> Tensor:
        """``function`` of a few patches at a time, each of ``size`` bytes, joined along the first axis."""
        k, device = self.members.shape[1], self.members.device
        width = 0 if self.space.metric == "precomputed" else self.width(k + 1)
        size = size or 8 * k * (3 * k + 2 * width)
        check_memory(2 * size, f"The geometry of {k:,} neighbours", device)
        # Small results kept between the large temporaries would stop the allocator from reusing their memory.
        joined = torch.empty(0, device=device)
        for part in chunks(len(self.centres), size, device):
            values = function(self.some(part))
            if not part.start:
                joined = values.new_empty(len(self.centres), *values.shape[1:])
            joined[part] = values
        return joined

    def data(self, rows: Tensor, rotate: bool = False) -> Tensor:
        """``(patches, n, features)`` points of ``(patches, n)`` rows, or their distances if precomputed."""
        at = rows.to(self.source.device)
        if self.space.metric == "precomputed":
            return self.source[at[:, :, None], at[:, None] % self.source.shape[1]].to(rows.device)
        points = self.source.index_select(0, at.flatten()).view(*rows.shape, -1)
        if self._drops_columns:
            # Enough columns stay for a spectrum to be as long as that of the dense patch.
            points, least = used_columns(points, rotate), min(points.shape[1:])
            points = torch.nn.functional.pad(points, (0, max(0, least - points.shape[-1])))
        return points.to(rows.device)

    @property
    def _drops_columns(self) -> bool:
        """Whether `data` leaves out the columns in which all of a sparse patch's rows are 0."""
        plain = self.queries is None and self.space.period is None and self._has_coordinates()
        return plain and isinstance(self.source, SparseRows)

    def width(self, n_rows: int) -> int:
        """About how many columns `data` gives for patches of ``n_rows``."""
        return used_width(self.source, n_rows) if self._drops_columns else self.source.shape[1]

    def _has_coordinates(self) -> bool:
        return self.space.metric not in ("precomputed", "hamming")

    def _starts(self) -> Tensor:
        """``(patches, 1, features)`` rows of the centres."""
        rows = self.source if self.queries is None else self.queries
        return rows.index_select(0, self.centres.to(rows.device))[:, None].to(self.members.device)

    def _offsets(self) -> Tensor:
        if self._drops_columns:
            rows = self.data(torch.cat([self.centres[:, None], self.members], 1), rotate=True).tensor_split(
                [1], 1
            )
        else:
            rows = self._starts(), self.data(self.members)
        start, ends = (self.space.prepare(part, self.members.device).double() for part in rows)
        offsets = ends.sub_(start)
        if self.space.period is not None:
            sides = self.space.sides(offsets)
            offsets -= (offsets / sides).round() * sides.nan_to_num(posinf=0.0)
        return offsets if self.unit == 1 else offsets / self.unit

    def gram(self) -> Tensor:
        """``(patches, k, k)`` inner products of the offsets from each centre to its members."""
        if self._has_coordinates():
            offsets = self._offsets()
            return offsets @ offsets.mT
        data = self.data(self.members).double()
        if self.space.metric == "precomputed":
            rows = self.source if self.queries is None else self.queries
            at = self.centres[:, None].to(rows.device), self.members.to(rows.device) % rows.shape[1]
            radial, among = ((x.to(data) / self.unit).square() for x in (rows[at][:, None], data))
        else:
            # A Hamming distance is the squared Euclidean distance between one-hot codes.
            radial, among = torch.cdist(self._starts().double(), data, 0), torch.cdist(data, data, 0)
        return (radial + radial.mT - among) / 2

    def spectrum(self) -> Tensor:
        """``(patches, at most k)`` eigenvalues, largest first, of the members' scatter about their mean."""
        if not self._has_coordinates():
            return eigenvalues(centred(self.gram()))
        if self._drops_columns and len(self.members) == 1 and self.members.shape[1] < self.source.shape[1]:
            # A patch that comes alone may be too large to make dense.
            rows = self.source[self.members[0]].tocsr() / self.unit  # type: ignore[attr-defined]
            return eigenvalues(sparse_gram(rows, self.space.metric == "cosine")).to(self.members.device)[None]
        offsets = self._offsets()
        return eigenvalues(smaller_gram(offsets.sub_(offsets.mean(1, keepdim=True))))
