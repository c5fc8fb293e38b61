"""Whether an answer may depend on the units of the columns."""

import torch
from torch import Tensor

from torchid.inputs import float_type
from torchid.memory import budget
from torchid.neighbors import Space
from torchid.sparse import SparseRows

# A column this many times narrower than their root mean square can hide among the neighbours' distances.
_NARROW = 4
# A spread within this many rounding steps is a constant's.
_ROUNDING = 16
_MOST_ROWS, _FEWEST_ROWS = 4096, 64


def standardized_sample(points: Tensor, space: Space, rows: Tensor) -> Tensor | None:
    """The first of ``rows`` with columns of unit variance; None if their spreads are alike or unitless."""
    if space not in (Space("euclidean"), Space("manhattan")) or isinstance(points, SparseRows):
        return None
    rows, dtype = rows[:_MOST_ROWS], float_type(points.dtype)
    rows = rows[: max(budget(rows.device) // (4 * dtype.itemsize * points.shape[1]), _FEWEST_ROWS)]
    sample = points.detach()[rows.to(points.device)].to(rows.device, dtype)
    sizes = torch.maximum(sample.amax(0), -sample.amin(0)).clamp_min(torch.finfo(dtype).tiny)
    relative = sample.div_(sizes).std(0)
    spreads = relative.double() * (sizes.double() / sizes.max())
    varies = (relative > _ROUNDING * torch.finfo(dtype).eps) & (
        spreads > _ROUNDING * torch.finfo(torch.float64).eps
    )
    spreads = spreads[varies]
    if len(spreads) < 2 or _NARROW * spreads.min() > spreads.square().mean().sqrt():
        return None
    return sample[:, varies].div_(relative[varies])
