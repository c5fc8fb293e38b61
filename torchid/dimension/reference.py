"""The fitted rows, among which new rows find their neighbours."""

from dataclasses import dataclass
from typing import Any

import scipy.sparse
import torch
from torch import Tensor

from torchid.dimension.patches import Patches, safe_unit
from torchid.distributed import Group
from torchid.inputs import Device, as_tensor, resolve_device
from torchid.memory import budget
from torchid.neighbors import Neighborhood, Space, count_copies, knn
from torchid.sparse import SparseRows
from torchid.state import Storable


@dataclass(frozen=True, eq=False)
class Reference(Storable):
    """The rows that an estimator was fitted to, which its ``score_samples`` compares new rows with.

    Attributes
    ----------
    points : array of shape (points, features)
        A copy of the data. Data that exceed a quarter of the `torchid.memory_budget` are only referred to.
    mask : array of shape (points,), or None
        False on the rows that were masked or merged into others.
    space : Space
        The metric and the period.
    k : int
        The neighbours that the fit used.

    Examples
    --------
    >>> import torchid
    >>> torchid.MLE().fit(torchid.datasets.random_manifold(100)).reference_.k
    20
    """

    points: Any
    mask: Any
    space: Space
    k: int

    @classmethod
    def _of(cls, neighborhood: Neighborhood) -> "Reference":
        """The reference of one cloud."""
        points, mask = neighborhood.source.detach(), None
        if isinstance(points, SparseRows) or 4 * points.nbytes <= budget(points.device):
            points = points.clone()
        if (kept := neighborhood.kept) is not None:
            mask = torch.zeros(len(points), dtype=torch.bool, device=kept.device).index_fill_(0, kept, True)
        return cls(points, mask, neighborhood.space, neighborhood.distances.shape[-1])

    def _query(self, queries: Tensor, device: Device, group: Group) -> tuple[Tensor, Patches]:
        """Find the neighbours of new rows. A fitted row is not its own neighbour."""
        points, space = as_tensor(self.points), self.space
        device = resolve_device(device, queries)
        search = {"queries": queries, "period": space.period, "mask": self.mask, "device": device}
        found = knn(points, self.k + 1, space.metric, process_group=group, **search)
        lengths = space.to_lengths(found.distances.to(device, torch.float64))
        ranks = torch.arange(self.k, device=device) + count_copies(lengths).clamp_max(1)[:, None]
        lengths, members = lengths.gather(1, ranks), found.indices.to(device).gather(1, ranks)
        rows, unit = torch.arange(len(queries), device=device), safe_unit(lengths[:1, -1])
        if (
            isinstance(points, SparseRows)
            and isinstance(queries, SparseRows)
            and space.metric != "precomputed"
        ):
            # As rows of one matrix, each patch keeps only the columns that it uses.
            both = SparseRows(scipy.sparse.vstack([points.tocsr(), queries.tocsr()]))
            return lengths, Patches(both, space, rows + len(points), members, unit)
        return lengths, Patches(points, space, rows, members, unit, queries)
