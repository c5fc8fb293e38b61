"""From a user's batches to a model's arguments."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from torchid.inputs import as_tensor
from torchid.nn.probing.masks import MASK_NAMES, stack_of, token_masks

_LABELS = ("labels", "label", "y", "target")
_MASKS = ("attention_mask", "mask")
_PER_TOKEN: tuple[str, ...] = ("input_ids", "inputs_embeds", "token_type_ids", "attention_mask")
_PER_TOKEN += tuple(f"decoder_{name}" for name in _PER_TOKEN)
_NO_LABEL = -100  # what Hugging Face pads labels with


@dataclass(frozen=True)
class Call:
    """The arguments of one forward pass, and the labels and masks that came with them but are not passed."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Any = None
    unused: dict[str, Any] = field(default_factory=dict)


def as_batches(data: Any, batch_size: int, token_lists: bool) -> Iterable[Any]:
    """An iterable of batches as it is; a whole data set, as an array, dict or tuple, cut into batches.

    With ``token_lists``, a list of lists of integers is a data set of texts too.
    """
    if isinstance(data, torch.utils.data.Dataset):
        return torch.utils.data.DataLoader(data, batch_size)
    if isinstance(data, Mapping):
        columns = [_cut(values, batch_size) for values in data.values()]
        return [dict(zip(data, parts, strict=True)) for parts in zip(*columns, strict=True)]
    if hasattr(data, "shape") or (token_lists and _is_ids(data)):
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


def _is_ids(values: Any) -> bool:
    """Whether this is a list with a list of token ids for each text."""
    lists = isinstance(values, list | tuple) and values and all(isinstance(row, list) for row in values)
    return bool(lists) and any(values) and all(isinstance(row[0], Integral) for row in values if row)


def required_arguments(function: Callable[..., Any]) -> list[str]:
    """The names of the positional parameters that have no default."""
    positional = (p for p in inspect.signature(function).parameters.values() if p.kind < p.VAR_POSITIONAL)
    return [p.name for p in positional if p.default is p.empty]


def _is_mask(values: Any, tokens: Any) -> bool:
    fits = getattr(values, "ndim", 0) == 2 and values.shape == np.shape(tokens)[:2]
    return fits and bool(((values == 0) | (values == 1)).all())


class Caller:
    """Turns batches into calls of one model, by what its ``forward`` takes."""

    def __init__(self, model: nn.Module) -> None:
        # A PEFT wrapper passes on whatever its base model takes.
        self._base: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
        self._parameters = dict(inspect.signature(self._base.forward).parameters)
        self._required = required_arguments(self._base.forward)
        self._positional = [name for name, p in self._parameters.items() if p.kind < p.VAR_POSITIONAL]
        self._config = getattr(self._base, "config", None)
        kinds = {type(module) for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)}
        self._counts_positions = any("position_ids" in inspect.signature(k.forward).parameters for k in kinds)
        floats = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
        self._dtype = floats[0].dtype if floats else None
        # Offloaded weights wait on the meta device, and their hooks fetch the inputs.
        self._device = next((parameter.device for parameter in floats if not parameter.is_meta), None)

    def named(self, args: Iterable[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """All arguments by name."""
        names = dict(enumerate(self._positional))
        return {names.get(place, str(place)): value for place, value in enumerate(args)} | dict(kwargs)

    def unpack(self, batch: Any) -> Call:
        """Tell the model's inputs from the labels."""
        if isinstance(batch, Mapping):
            return self._unpack_dict(batch)
        if _is_ids(batch):
            return self._unpack_dict({"input_ids": batch})
        if not isinstance(batch, tuple | list):
            return Call((batch,), {})
        if isinstance(batch[0], Mapping) or _is_ids(batch[0]):
            call = self.unpack(batch[0])
            return replace(call, labels=batch[1]) if len(batch) > 1 else call
        n_inputs = max(1, len(self._required))
        args, rest = tuple(batch[:n_inputs]), list(batch[n_inputs:])
        optional = [name for name in _MASKS if name in self._parameters and name not in self._required]
        kwargs = {optional[0]: rest.pop(0)} if optional and rest and _is_mask(rest[0], batch[0]) else {}
        return Call(args, kwargs, rest[0] if rest else None)

    def _unpack_dict(self, given: Mapping[str, Any]) -> Call:
        batch, names, required = self._padded(given), self._parameters, self._required
        labels = next((batch[name] for name in _LABELS if name in batch and name not in required), None)
        inputs = {name: value for name, value in batch.items() if name in required or name not in _LABELS}
        masks = {name: batch[name] for stack in MASK_NAMES.values() for name in stack if name in batch}
        if "decoder_input_ids" in names and getattr(labels, "ndim", 0) == 2:
            inputs |= self._decoder_inputs(as_tensor(labels), inputs)
        arrays = {name: value for name, value in inputs.items() if hasattr(value, "shape")}
        if any(name in names for name in inputs.keys() - masks.keys()):
            takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in names.values())
            accepted = {*names, *(_PER_TOKEN if takes_any else ())}
            return Call(
                (), {name: value for name, value in inputs.items() if name in accepted}, labels, masks
            )
        if not required:
            return Call((), arrays, labels, masks)
        # A mask that the batch brought may be meant for a model that takes the whole dict.
        own = [value for name, value in arrays.items() if name in given and name not in names]
        passed = {name: mask for name, mask in masks.items() if name in names}
        return Call((own[0] if len(own) == 1 else dict(batch),), passed, labels, masks)

    def _padded(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The batch with its lists of token ids as padded tensors, and with their masks."""
        padded, token = dict(batch), getattr(self._config, "pad_token_id", None) or 0
        for name, rows in batch.items():
            if (name in _PER_TOKEN or name == "labels") and _is_ids(rows):
                fill = _NO_LABEL if name == "labels" else token * name.endswith("input_ids")
                padded[name] = pad_sequence(
                    [torch.tensor(row, dtype=torch.int64) for row in rows], True, fill
                )
                if name.endswith("input_ids"):
                    lengths = torch.tensor(list(map(len, rows)))
                    real = torch.arange(padded[name].shape[1]) < lengths[:, None]
                    padded.setdefault(name.replace("input_ids", "attention_mask"), real.long())
        return padded

    def _decoder_inputs(self, labels: Tensor, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """What an encoder-decoder makes of its labels: each token's predecessor, and a mask."""
        pad, end, start = (
            getattr(self._config, f"{name}_token_id", None) for name in ("pad", "eos", "decoder_start")
        )
        real = (labels != _NO_LABEL) & (labels != (_NO_LABEL if pad in (None, end) else pad))
        if "decoder_input_ids" in inputs or "decoder_inputs_embeds" in inputs:
            # Labels may also leave out a prompt, so only their trailing gap is padding.
            shape = inputs.get("decoder_input_ids", inputs.get("decoder_inputs_embeds")).shape[:2]
            trailing = {"decoder_attention_mask": (real.flip(1).cumsum(1).flip(1) > 0).long()}
            return trailing if shape == labels.shape and "decoder_attention_mask" not in inputs else {}
        if "decoder_attention_mask" in inputs:
            real = as_tensor(inputs["decoder_attention_mask"]) != 0
        labels, real = (
            values.gather(1, _padding_last(real)) for values in (labels.where(real, pad or 0), real)
        )
        if hasattr(self._base, "prepare_decoder_input_ids_from_labels"):
            ids = self._base.prepare_decoder_input_ids_from_labels(labels=labels)
        else:
            ids = nn.functional.pad(labels, (1, -1), value=(pad or 0) if start is None else start)
        return {"decoder_input_ids": ids, "decoder_attention_mask": real.long()}

    def prepared(self, call: Call) -> Call:
        """The call with copies of its arrays, on the model's device and, if floats, in its dtype."""
        call = Call(tuple(map(self._moved, call.args)), self._moved(call.kwargs), call.labels, call.unused)
        named = self.named(call.args, call.kwargs)
        if not self._counts_positions or any(name.endswith("position_ids") for name in named):
            return call
        # Such a model would count left padding as positions, so that a text's states depended on its batch.
        for name, mask in token_masks(named).items():
            if MASK_NAMES[stack_of(name)][0] in named and named[name].shape[:2] == mask.shape:
                rows = torch.arange(len(mask), device=mask.device)[:, None]
                named[name] = named[name][rows, _padding_last(mask)]
        args = tuple(named.values())[: len(call.args)]
        return replace(call, args=args, kwargs={name: named[name] for name in call.kwargs})

    def _moved(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._moved(item) for name, item in value.items()}
        if not isinstance(value, Tensor | np.ndarray) and not hasattr(value, "columns"):
            return value
        value = value if isinstance(value, Tensor) else as_tensor(value)
        dtype = self._dtype if value.is_floating_point() else None
        # A copy, since a first layer may work in place.
        return value.to(self._device or value.device, dtype or value.dtype, copy=True)


def _padding_last(mask: Tensor) -> Tensor:
    """``(inputs, tokens)`` positions that move each row's leading padding to its end."""
    n_tokens = mask.shape[1]
    return (torch.arange(n_tokens, device=mask.device) + mask.byte().argmax(1, True)) % n_tokens


def map_columns(batch: Any, function: Callable[[Any, str], Any], name: str = "") -> Any:
    """The batch with ``function(column, name)`` for each of its arrays and of its lists of single inputs."""
    if isinstance(batch, Mapping):
        entries = {key: map_columns(value, function, str(key)) for key, value in batch.items()}
        return entries if isinstance(batch, dict) else type(batch)(entries)  # type: ignore[call-arg]
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return replace(batch, **map_columns(vars(batch), function))
    if isinstance(batch, list | tuple) and batch:
        arrays = [item for item in batch if getattr(item, "ndim", 0)]
        ragged = len({item.ndim for item in arrays}) == 1 and len(set(map(len, arrays))) > 1
        nested = arrays or any(isinstance(item, list | tuple | Mapping) for item in batch)
        if (isinstance(batch, list) and ragged) or _is_ids(batch) or not nested:
            return function(batch, name)
        return getattr(batch, "_make", type(batch))([map_columns(item, function) for item in batch])
    return function(batch, name) if isinstance(batch, Tensor | np.ndarray) and batch.ndim else batch
