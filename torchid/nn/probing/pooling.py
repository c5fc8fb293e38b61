"""From a module's output to the points of a cloud."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_sequence, unpack_sequence

from torchid.inputs import float_type
from torchid.nn.dimension import IntrinsicDimension
from torchid.nn.probing.batches import required_arguments

Pooling: TypeAlias = str | Callable[..., Tensor]
POOLINGS = ("auto", "mean", "first", "last", "flatten", "tokens", "sequence")
SEQUENCE_K = 5

_TOKENS_FIRST = (
    nn.TransformerEncoder,
    nn.TransformerDecoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
)


def activation(output: Any) -> Tensor | PackedSequence | None:
    """The first tensor with a batch axis in an output: the hidden state, in tuples and dicts of several."""
    if isinstance(output, PackedSequence):
        return output
    if isinstance(output, Tensor):
        return output.detach() if output.ndim else None
    if isinstance(output, Mapping) or hasattr(output, "__dataclass_fields__"):
        output = list((output if isinstance(output, Mapping) else vars(output)).values())
    found = map(activation, output) if isinstance(output, tuple | list) else ()
    return next((tensor for tensor in found if tensor is not None), None)


def batch_first(
    values: Tensor | PackedSequence, module: nn.Module, mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """A dense activation with its inputs along the first axis, and the mask of its tokens if it has those."""
    if isinstance(values, PackedSequence) or values.is_nested:
        rows = unpack_sequence(values) if isinstance(values, PackedSequence) else values.unbind()
        values = pad_sequence(list(rows), batch_first=True)
        lengths = torch.tensor([len(row) for row in rows], device=values.device)
        return values, torch.arange(values.shape[1], device=values.device) < lengths[:, None]
    parts = module.modules() if isinstance(module, _TOKENS_FIRST) else [module]
    if values.ndim == 3 and any(getattr(part, "batch_first", True) is False for part in parts):
        values = values.transpose(0, 1)
    if mask is None or values.ndim != 3 or values.shape[:2] != mask.shape:
        return values, None
    return values, mask.to(values.device)


def pool(
    values: Tensor, mask: Tensor | None, pooling: Pooling, skip: int, channels_first: bool
) -> tuple[Tensor, Tensor]:
    """New ``(inputs, points, features)`` floats, and which ``(inputs, points)`` are real.

    The positions of a feature map count as its tokens. "sequence" gives each input's dimension as its one
    feature.
    """
    dtype = float_type(values.dtype)
    if callable(pooling):
        values = pooling(*(values, mask)[: max(1, len(required_arguments(pooling)))])
        pooling, mask, skip, dtype = "flatten", None, 0, float_type(values.dtype)
    elif values.ndim == 1:
        raise ValueError("its output has one axis, not (inputs, features). Is each batch a single input?")
    if values.ndim <= 2 or (pooling == "flatten" and mask is None and (channels_first or not skip)):
        if pooling == "sequence":
            raise ValueError(f"its output of shape {tuple(values.shape)} has no tokens.")
        points = values.reshape(len(values), 1, -1).to(dtype, copy=True)
        return points, torch.ones_like(points[..., 0], dtype=torch.bool)

    tokens = values.flatten(2).mT if channels_first else values
    if channels_first:
        skip = 0
    elif pooling == "auto" and (mask is not None or tokens.shape[1] > 1):
        # In a causal model the first token can be thousands of times larger than the rest.
        skip = max(skip, 1)
    if mask is None:
        mask = torch.ones_like(tokens[..., 0], dtype=torch.bool)
    place = mask.cumsum(1)
    mask = mask & (place > skip)
    count = mask.sum(1, keepdim=True)
    if pooling in ("auto", "mean"):
        total = tokens.where(mask[..., None], 0).sum(1, True, dtype=dtype)
        return total / count[..., None].clamp_min(1), count > 0
    if pooling in ("first", "last"):
        chosen = (mask if pooling == "first" else place * mask).long().argmax(1)
        return tokens[torch.arange(len(tokens), device=tokens.device), chosen, None].to(dtype), count > 0
    if pooling == "sequence":
        dimensions, long = tokens.new_zeros(len(tokens), dtype=dtype), count[:, 0] > SEQUENCE_K
        if bool(long.any()):
            dimensions[long] = IntrinsicDimension(SEQUENCE_K)(tokens[long], mask[long])
        return dimensions[:, None, None], long[:, None]
    # Real tokens move to the front, so that a token's place is the same whatever the padding.
    order = (~mask).byte().argsort(dim=1, stable=True)
    tokens, mask = tokens.take_along_dim(order[..., None], 1).to(dtype), mask.gather(1, order)
    if pooling == "tokens":
        return tokens, mask
    return tokens.where(mask[..., None], 0).flatten(1)[:, None], count > 0
