"""Neighbour lists that are mended, not searched anew, as rows are masked."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchid.distributed import gather_objects, gather_rows
from torchid.neighbors.cloud import Cloud
from torchid.numerics import flagged_rows


def joined(cloud: Cloud, values: Tensor) -> Tensor:
    """``(batch, rows, ...)`` values of all ranks."""
    return values if cloud.group is None else gather_rows(values.transpose(0, 1), cloud.group).transpose(0, 1)


class NeighborLists:
    """The ``(batch, rows, k)`` lengths and indices of this rank's rows, or of a ``sample`` of them.

    The first ``exact`` of each row hold for the present mask. The methods take and return the rows of all
    ranks, so that every rank reaches the same decisions.
    """

    def __init__(self, cloud: Cloud, lengths: Tensor, indices: Tensor, sample: Tensor | None = None) -> None:
        self.cloud, self.lengths, self.indices, self.sample = cloud, lengths, indices, sample
        self.everyone, self.exact = cloud.everyone, lengths.shape[-1]

    def joined(self, values: Tensor) -> Tensor:
        """``(batch, rows, ...)`` values of all ranks."""
        return joined(self.cloud, values)

    def present(self) -> Tensor:
        """``(batch, points)``, false on masked rows."""
        return self.joined(self.cloud.present(self.everyone))

    @property
    def rows(self) -> Tensor:
        """This rank's listed ``(batch, rows)``."""
        return self.everyone if self.sample is None else self.sample

    def refresh(self, k: int) -> None:
        """Make the first ``k`` neighbours of the listed rows exact."""
        if k > self.exact and self.sample is not None:
            (self.lengths, self.indices), self.exact = self.cloud.neighbors(k, self.sample), k
        elif k > self.exact:
            self.complete(k)

    def current(self, k: int) -> tuple[Tensor, ...]:
        """The listed rows, which of them are not masked, and their ``k`` lengths and indices."""
        self.refresh(k)
        values = self.cloud.numbered(self.rows), self.cloud.present(self.rows)
        return tuple(map(self.joined, (*values, self.lengths[..., :k], self.indices[..., :k])))

    def complete(self, k: int, spare: int = 0) -> None:
        """List ``k`` neighbours of every row, and some ``spare`` ones where that takes a search."""
        if self.sample is not None or self.lengths.shape[-1] < k:
            self.lengths, self.indices = self.cloud.neighbors(k + spare)
            self.sample, self.exact = None, k + spare
        elif k > self.exact:
            gone = ~self.present().gather(1, self.indices.flatten(1)).view_as(self.indices)
            self.lengths, order = self.lengths.masked_fill(gone, math.inf).sort(stable=True)
            self.indices, self.exact = self.indices.gather(-1, order), k
            stale = flagged_rows(self.cloud.present(self.everyone) & self.lengths[..., k - 1].isinf())
            if any(gather_objects(stale.numel(), self.cloud.group)):
                width = self.lengths.shape[-1]
                lengths, indices = self.cloud.neighbors(min(k + spare, width), stale)
                at = torch.arange(len(stale), device=stale.device)[:, None], stale
                missing = (0, width - lengths.shape[-1])
                self.lengths[at], self.indices[at] = (
                    pad(lengths, missing, value=math.inf),
                    pad(indices, missing),
                )

    def own(self, values: Tensor) -> Tensor:
        """This rank's part of ``(batch, points)`` values."""
        return values[:, self.cloud.offset : self.cloud.offset + self.everyone.shape[1]]

    def drop(self, rows: Tensor) -> bool:
        """Mask the marked ``(batch, points)``. Returns whether there were any."""
        if not bool(rows.any()):
            return False
        self.cloud, self.exact = self.cloud.restricted(self.own(self.present() & ~rows)), 0
        return True

    def restart(self, cloud: Cloud) -> None:
        """Forget the lists, for a cloud in which other points can be found."""
        self.cloud, self.exact, self.lengths = cloud, 0, self.lengths[..., :0]

    def leave_out(self, rows: Tensor) -> None:
        """Take these rows out of one cloud's sample."""
        assert self.sample is not None
        stay = ~torch.isin(self.cloud.numbered(self.sample[0]), rows)
        self.sample, self.lengths, self.indices = (
            x[:, stay] for x in (self.sample, self.lengths, self.indices)
        )

    def of_clouds(self, chosen: Tensor) -> "NeighborLists":
        """The lists of the marked clouds of a batch."""
        if bool(chosen.all()):
            return self
        cloud, mask = self.cloud, self.present()[chosen]
        some = Cloud(
            cloud.points[chosen.to(cloud.points.device)], cloud.space, mask, cloud.device, cloud.backend
        )
        return NeighborLists(
            some, self.lengths[chosen, :, : self.exact], self.indices[chosen, :, : self.exact]
        )

    def narrow(self, sample: Tensor) -> None:
        """Keep the lists of ``(1, rows)`` alone."""
        self.sample, self.lengths, self.indices = (
            sample,
            self.lengths[:, sample[0]],
            self.indices[:, sample[0]],
        )
