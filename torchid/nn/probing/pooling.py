"""From a module's output to the points of a cloud."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_sequence, unpack_sequence

from torchid.inputs import check_choice, float_type

type Pooling = str | Callable[..., Tensor]
POOLINGS = ("auto", "mean", "first", "last", "flatten", "tokens", "sequence")


def named_poolings(pooling: Pooling | Iterable[Pooling]) -> dict[str, Pooling]:
    """The poolings by the names under which a profile holds their results."""
    named: dict[str, Pooling] = {}
    for one in [pooling] if isinstance(pooling, str) or callable(pooling) else pooling:
        if isinstance(one, str):
            check_choice(one, "pooling", POOLINGS)
            named[one] = one
        else:
            name = getattr(one, "__name__", "custom").strip("<>")
            named[f"{name} {len(named) + 1}" if name in named or name in POOLINGS else name] = one
    if not named:
        raise ValueError("pooling is empty.")
    return named


def activation(output: Any) -> Tensor | PackedSequence | None:
    """The first tensor with a batch axis in an output: the hidden state, in tuples and dicts of several."""
    if isinstance(output, PackedSequence):
        return output
    if isinstance(output, Tensor):
        return output if output.ndim else None
    if isinstance(output, Mapping) or hasattr(output, "__dataclass_fields__"):
        output = list((output if isinstance(output, Mapping) else vars(output)).values())
    found = map(activation, output) if isinstance(output, tuple | list) else ()
    return next((tensor for tensor in found if tensor is not None), None)


def is_ragged(values: Tensor | PackedSequence) -> bool:
    """Whether an activation knows the lengths of its sequences."""
    return isinstance(values, PackedSequence) or values.is_nested


def padded(values: Tensor | PackedSequence) -> tuple[Tensor, Tensor]:
    """A ragged activation as ``(inputs, tokens, features)``, and the mask of its real tokens."""
    rows = unpack_sequence(values) if isinstance(values, PackedSequence) else values.unbind()
    dense = pad_sequence(list(rows), batch_first=True)
    lengths = torch.tensor([len(row) for row in rows], device=dense.device)
    return dense, torch.arange(dense.shape[1], device=dense.device) < lengths[:, None]


def whole(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each input's values as one point, in the form that `pool` returns."""
    points = values.reshape(len(values), 1, -1).to(float_type(values.dtype), copy=True)
    return points, torch.ones_like(points[..., 0], dtype=torch.bool)


def pool(tokens: Tensor, mask: Tensor | None, pooling: str, skip: int) -> tuple[Tensor, Tensor]:
    """New ``(inputs, points, features)`` floats from ``(inputs, tokens, features)``, and which are real.

    The first ``skip`` real tokens are left out.
    """
    dtype = float_type(tokens.dtype)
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
    # Real tokens move to the front, so that a token's place is the same whatever the padding.
    order = (~mask).byte().argsort(dim=1, stable=True)
    tokens, mask = tokens.take_along_dim(order[..., None], 1).to(dtype), mask.gather(1, order)
    if pooling == "flatten":
        return tokens.where(mask[..., None], 0).flatten(1)[:, None], count > 0
    return tokens, mask
