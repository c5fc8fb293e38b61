"""The search of a mesh for layers: one custom op, so that a compiler need not see its varying shapes."""

import torch
from torch import Tensor

from torchid.neighbors import search


# Which faces are near enough to try is read on the host, which a CUDA graph can't hold.
@torch.library.custom_op("torchid::locate", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def locate(points: Tensor, vertices: Tensor, faces: list[Tensor]) -> tuple[Tensor, Tensor]:
    """``(points, corners)`` indices and weights of the nearest points of a mesh, the heaviest corner first.

    Without faces that is the nearest vertex. NaN and inf count as 0; the caller answers for them.
    """
    from torchid.elastic import Locator

    points, vertices = points.nan_to_num(0, 0, 0), vertices.nan_to_num(0, 0, 0)
    if not faces:
        return search(vertices, 1, queries=points)[1].contiguous(), points.new_ones(len(points), 1)
    with torch.autocast(points.device.type, enabled=False):
        corners, weights, _ = Locator(vertices.double(), [face.cpu().numpy() for face in faces])(points)
    weights, order = weights.to(points.dtype).sort(dim=1, descending=True, stable=True)
    return corners.gather(1, order), weights


@locate.register_fake
def _(points: Tensor, vertices: Tensor, faces: list[Tensor]) -> tuple[Tensor, Tensor]:
    shape = points.shape[0], len(faces) + 1
    return points.new_empty(shape, dtype=torch.int64), points.new_empty(shape)
