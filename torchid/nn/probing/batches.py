"""From a user's batches to a model's arguments."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchid.inputs import as_tensor

_LABELS = ("labels", "label", "y", "target")
_MASKS = ("attention_mask", "mask")
_PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "attention_mask")


@dataclass(frozen=True)
class Call:
    """The arguments of one forward pass, and the labels and ``(inputs, tokens)`` mask that came with them."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Any = None
    mask: Tensor | None = None


def as_batches(data: Any, batch_size: int) -> Iterable[Any]:
    """An iterable of batches as it is; a whole data set, as an array, dict or tuple, cut into batches."""
    if isinstance(data, torch.utils.data.Dataset):
        return torch.utils.data.DataLoader(data, batch_size)
    if isinstance(data, Mapping):
        columns = [_cut(values, batch_size) for values in data.values()]
        return [dict(zip(data, parts, strict=True)) for parts in zip(*columns, strict=True)]
    if hasattr(data, "shape"):
        return _cut(data, batch_size)
    if not isinstance(data, tuple) or not all(hasattr(part, "shape") for part in data):
        return data
    # Parts that are alike are batches, as from Tensor.split; others are inputs with their labels or mask.
    if len({part.ndim for part in data}) > 1 or (
        len(data) == 2 and _is_mask(data[1], data[0]) and not _is_mask(data[0], data[1])
    ):
        if len({len(part) for part in data}) > 1:
            raise ValueError(f"The inputs and labels differ in length: {[len(part) for part in data]}.")
        return list(zip(*(_cut(part, batch_size) for part in data), strict=True))
    return data


def _cut(values: Any, size: int) -> list[Any]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def required_arguments(function: Callable[..., Any]) -> list[str]:
    """The names of the positional parameters that have no default."""
    positional = (p for p in inspect.signature(function).parameters.values() if p.kind < p.VAR_POSITIONAL)
    return [p.name for p in positional if p.default is p.empty]


def unpack(batch: Any, model: nn.Module) -> Call:
    """Tell the model's inputs from the labels, by what its ``forward`` takes."""
    if isinstance(batch, Mapping):
        return _unpack_dict(batch, model)
    if not isinstance(batch, tuple | list):
        return Call((batch,), {})
    if isinstance(batch[0], Mapping):
        call = _unpack_dict(batch[0], model)
        return replace(call, labels=batch[1]) if len(batch) > 1 else call
    names, required = inspect.signature(model.forward).parameters, required_arguments(model.forward)
    n_inputs = max(1, len(required))
    args, rest = tuple(batch[:n_inputs]), list(batch[n_inputs:])
    optional = [name for name in _MASKS if name in names and name not in required]
    kwargs = {optional[0]: rest.pop(0)} if optional and rest and _is_mask(rest[0], batch[0]) else {}
    mask = _mask(dict(zip(required, args, strict=False)) | kwargs)
    return Call(args, kwargs, rest[0] if rest else None, mask)


def _unpack_dict(batch: Mapping[str, Any], model: nn.Module) -> Call:
    names, required = dict(inspect.signature(model.forward).parameters), required_arguments(model.forward)
    labels = next((batch[name] for name in _LABELS if name in batch and name not in required), None)
    inputs = {name: value for name, value in batch.items() if name in required or name not in _LABELS}
    arrays = {name: value for name, value in inputs.items() if hasattr(value, "shape")}
    args: tuple[Any, ...] = ()
    if any(name in names for name in inputs):
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in names.values())
        accepted = {*names, *(_PER_TOKEN if takes_any else ())}
        kwargs = {name: value for name, value in inputs.items() if name in accepted}
    elif required:
        args, kwargs = (next(iter(arrays.values())) if len(arrays) == 1 else dict(batch),), {}
    else:
        kwargs = arrays
    return Call(args, kwargs, labels, _mask(batch))


def _mask(values: Mapping[str, Any]) -> Tensor | None:
    for name in (*_MASKS, "src_key_padding_mask"):
        if getattr(values.get(name), "ndim", 0) == 2:
            mask = as_tensor(values[name])
            return mask != 0 if name in _MASKS else mask == 0
    return None


def _is_mask(values: Any, tokens: Any) -> bool:
    fits = getattr(values, "shape", ()) == np.shape(tokens)[:2] and values.ndim == 2
    return fits and bool(((values == 0) | (values == 1)).all())


def prepared(call: Call, model: nn.Module) -> Call:
    """The call with copies of its arrays, on the model's device and, if floats, in its dtype."""
    like = next((parameter for parameter in model.parameters() if parameter.is_floating_point()), None)

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: moved(item) for name, item in value.items()}
        if not isinstance(value, Tensor | np.ndarray) and not hasattr(value, "columns"):
            return value
        value = value if isinstance(value, Tensor) else as_tensor(value)
        # A copy, since a first layer may work in place.
        if like is None:
            return value.clone()
        return value.to(like.device, like.dtype if value.is_floating_point() else value.dtype, copy=True)

    args, kwargs, mask = tuple(map(moved, call.args)), moved(call.kwargs), moved(call.mask)
    names = list(inspect.signature(model.forward).parameters)
    if mask is not None and "attention_mask" in kwargs and "position_ids" in set(names) - set(kwargs):
        # Such a model would count left padding as positions, so that a text's states depended on its batch.
        rows = torch.arange(len(mask), device=mask.device)[:, None]
        places = (~mask).byte().argsort(dim=1, stable=True)
        args, kwargs, mask = (), dict(zip(names, args, strict=False)) | kwargs, mask[rows, places]
        kwargs |= {name: kwargs[name][rows, places] for name in _PER_TOKEN if name in kwargs}
    return Call(args, kwargs, call.labels, mask)
