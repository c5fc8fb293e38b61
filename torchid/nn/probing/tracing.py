"""Follows each tensor of a forward pass, to learn its feature axes and the argument that it came from.

An operation with weights says where the features are: last for a linear map, second for a convolution. Views
move them as the strides show, and other operations keep them.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_MAKES_FEATURES = {-1: re.compile("(bi)?linear|embedding|addmm"), 1: re.compile(r"conv(_transpose)?\dd")}
# These only tell the layout of what no operation with weights has touched yet.
_EXPECTS_FEATURES = {
    -1: re.compile("(layer|rms)_norm|matmul"),
    1: re.compile(r"(batch|group|instance)_norm|interpolate|\w*pool\dd\w*|pixel_(un)?shuffle"),
}


class Trace(NamedTuple):
    """A tensor's feature axes, and the argument that it was computed from; each empty if unknown."""

    features: tuple[int, ...] = ()
    origin: str | None = None


class Tracer(TorchFunctionMode):
    """While it is entered and not ``paused``, ``tracer[tensor]`` comes to hold each tensor's `Trace`."""

    def __init__(self) -> None:
        super().__init__()
        self._traces = WeakIdKeyDictionary()
        self.paused = False

    def __getitem__(self, tensor: Tensor) -> Trace:
        return self._traces.get(tensor, Trace())

    def name(self, arguments: Mapping[str, Any]) -> None:
        """Make the model's arguments the origins of what is computed from them. A mask is no origin."""
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                self._traces[value] = Trace(self[value].features, None if name.endswith("mask") else name)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in () if self.paused else _dense([result]):
            operands = list(_dense([*args, *(kwargs or {}).values()]))
            # The first operand is the stream that the others add to: a sum's residual, attention's queries.
            origin = next(filter(None, (self[operand].origin for operand in operands)), None)
            self._traces[tensor] = Trace(self._features(function.__name__, operands, tensor), origin)
        return result

    def _features(self, operation: str, operands: list[Tensor], result: Tensor) -> tuple[int, ...]:
        def by_name(rules: dict[int, re.Pattern[str]]) -> tuple[int, ...]:
            return tuple(axis % result.ndim for axis, rule in rules.items() if rule.fullmatch(operation))

        inherited = (_moved(self[x].features, x, result, operation) for x in operands if self[x].features)
        return by_name(_MAKES_FEATURES) or next(filter(None, inherited), by_name(_EXPECTS_FEATURES))


def _dense(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _dense(value)
        elif (
            isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested and value.ndim
        ):
            yield value


def _moved(features: tuple[int, ...], source: Tensor, result: Tensor, operation: str) -> tuple[int, ...]:
    """The axes of ``result`` that hold the ``features`` of ``source``."""
    if result is source:
        return features if max(features) < result.ndim else ()
    strides: Sequence[int] | None = None
    if _is_view(result, source):
        strides = source.stride()
    elif operation in ("reshape", "flatten"):
        strides = [math.prod(source.shape[axis + 1 :]) for axis in range(source.ndim)]
    if strides is not None and (result.shape, result.stride()) != (source.shape, source.stride()):
        spans = [(strides[axis], strides[axis] * source.shape[axis]) for axis in features]
        return tuple(
            axis
            for axis, (size, step) in enumerate(zip(result.shape, result.stride(), strict=True))
            if size > 1 and any(first <= step and step * size <= end for first, end in spans)
        )
    if result.ndim == source.ndim:
        changed = {axis for axis in range(source.ndim) if result.shape[axis] != source.shape[axis]}
        if changed <= set(features) or changed.isdisjoint(features):
            return features
    fitting = [axis for axis, size in enumerate(result.shape) if size == source.shape[features[0]]]
    return tuple(fitting) if len(fitting) == len(features) == 1 else ()


def _is_view(result: Tensor, source: Tensor) -> bool:
    # Inference mode records no bases, and a tensor subclass has no storage of its own.
    root = source if source._base is None else source._base
    return result._base is root or result.untyped_storage() is source.untyped_storage()
