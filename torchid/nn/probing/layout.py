"""Which axes of an output hold the inputs, the tokens or positions, and the features.

The axis of the inputs is found by experiment. The model runs on the inputs ``(a, b)`` and then on
``(b, b, a)``: the axis that grows by half is theirs, and the values show how it is shared with any windows
or tokens that were folded into it.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchid.nn.probing.batches import map_columns

_FIRST_TRIAL, _SECOND_TRIAL = [0, 1], [1, 1, 0]
# An input's output may move by this share of its norm, and a few roundings, when the batch size changes.
_KERNEL_NOISE = 0.01
_TRANSFORMERS = (
    nn.TransformerEncoder,
    nn.TransformerDecoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
    nn.Transformer,
)
_ADVICE = 'Name its axes with layout=, as in layout="tbc" or "bhwc"'

Run = Callable[[Any, Callable[[str, Tensor], None]], None]
"""Runs the model on a batch, and calls back with each layer's name and output."""


class InputAxis(NamedTuple):
    """The axis of the inputs. Each input has ``fold`` entries along it, ``interleaved`` or side by side."""

    axis: int
    fold: int = 1
    interleaved: bool = False

    def first(self, values: Tensor, n_inputs: int) -> Tensor:
        """``(inputs, fold, other axes...)``. ``n_inputs`` matters only if there is a fold."""
        values = values.movedim(self.axis, 0)
        if self.fold == 1:
            return values[:, None]
        if len(values) % n_inputs:
            raise ValueError(f"its {len(values)} rows can't be shared among {n_inputs} inputs. {_ADVICE}.")
        if self.interleaved:
            return values.unflatten(0, (-1, n_inputs)).transpose(0, 1)
        return values.unflatten(0, (n_inputs, -1))


class Layout(NamedTuple):
    """The axis of the inputs and those of the features, which are empty if unknown."""

    inputs: InputAxis
    features: tuple[int, ...]

    def tokens(self, values: Tensor, n_inputs: int) -> tuple[Tensor, bool]:
        """``(inputs, positions, features)``, and whether they are a sequence and not a feature map."""
        others = [axis for axis in range(values.ndim) if axis != self.inputs.axis]
        features = [place + 2 for place, axis in enumerate(others) if axis in self.features]
        arranged = self.inputs.first(values, n_inputs)
        if not features and len(others) > 2 and arranged[0, 0].squeeze().ndim > 1:
            raise ValueError(f"the features of its {tuple(values.shape)} output can't be told. {_ADVICE}.")
        if not features:
            features = [len(others) + 1 if len(others) <= 2 else 2 + _longest(arranged.shape[2:])]
        positions = [axis for axis in range(1, arranged.ndim) if axis not in features]
        is_sequence = len(positions) - (self.inputs.fold == 1) == 1 and positions[-1] < features[0]
        width = math.prod(arranged.shape[axis] for axis in features)
        return arranged.permute(0, *positions, *features).reshape(len(arranged), -1, width), is_sequence


def _longest(sizes: tuple[int, ...]) -> int:
    return sizes.index(max(sizes))


def parse_layout(letters: Any) -> Layout:
    """A layout such as "bhwc": b marks the inputs, c the features, and any other letter a position."""
    if not isinstance(letters, str) or letters.lower().count("b") != 1 or "c" not in letters.lower():
        raise ValueError(
            'A layout has a letter for each axis: one "b" for the inputs, "c" for the features, and any '
            f'other for tokens or positions, as in "tbc" or "bhwc"; got {letters!r}.'
        )
    features = tuple(axis for axis, letter in enumerate(letters.lower()) if letter == "c")
    return Layout(InputAxis(letters.lower().index("b")), features)


def declared_axis(module: nn.Module, values: Tensor) -> int | None:
    """The axis of the inputs, if the module is one of torch's own that have ``batch_first``."""
    parts = module.modules() if isinstance(module, _TRANSFORMERS) else [module]
    flags = [part.batch_first for part in parts if isinstance(part, nn.MultiheadAttention | nn.RNNBase)]
    return int(not flags[0]) if flags and values.ndim == 3 else None


class Trials:
    """What the two small passes on a first batch showed.

    Attributes
    ----------
    axis : int
        The axis of the inputs in the batch itself.
    found : dict
        Each layer's `InputAxis`, or why it has none. It is empty if the batch could not be cut.
    """

    def __init__(self, run: Run | None = None, batch: Any = None) -> None:
        self.axis = 0
        self.found: dict[str, InputAxis | str] = {}
        if run is not None:
            self.found, independent = _try_axis(run, batch, 0)
            if not independent:
                # A batch of (tokens, inputs) gives itself away: its rows affect each other's outputs.
                found, independent = _try_axis(run, batch, 1)
                self.axis, self.found = (1, found) if independent else (0, self.found)

    def input_axis(
        self, layer: str, values: Tensor, features: tuple[int, ...], sizes: Collection[int]
    ) -> InputAxis:
        """That of a layer's first output, whose arguments hold one of ``sizes`` inputs."""
        found = self.found.get(layer)
        if isinstance(found, InputAxis):
            if found.fold == 1 or values.shape[found.axis] / found.fold in sizes:
                return found
            found = "its rows are no fixed number for each input"
        if found is None:
            fitting = [
                axis for axis, size in enumerate(values.shape) if size in sizes and axis not in features
            ]
            if values.ndim == 2 or len(fitting) == 1:
                return InputAxis(0 if values.ndim == 2 else fitting[0])
            found = "the model could not be tried on a part of a batch, and the sizes leave it open"
        raise ValueError(
            f"no axis of its {tuple(values.shape)} output is sure to be the inputs': {found}. {_ADVICE}."
        )


def columns(batch: Any) -> list[Any]:
    """The arrays, and lists of single inputs, in a batch."""
    found: list[Any] = []
    map_columns(batch, lambda column, _: found.append(column) or column)  # type: ignore[func-returns-value]
    return found


def _take(batch: Any, rows: list[int], axis: int) -> Any:
    """A batch of some of the inputs, which lie along ``axis`` of its first column."""
    first = columns(batch)[0]
    n_inputs = first.shape[axis] if axis else len(first)
    rows = [row % n_inputs for row in rows]

    def taken(column: Any, name: str) -> Any:
        if isinstance(column, list | tuple):
            return type(column)(column[row] for row in rows) if len(column) == n_inputs else column
        if axis and column.shape[:2] == first.shape[:2] and not name.endswith("mask"):
            return column[:, rows]
        if len(column) == n_inputs:
            return column[rows]
        if len(column) > 1 and "int" in str(column.dtype):
            # Such as a graph's edges. An index past the rows that are left would end a CUDA context.
            raise ValueError("The batch holds indices that are not per input.")
        return column

    return map_columns(batch, taken)


def _try_axis(run: Run, batch: Any, axis: int) -> tuple[dict[str, InputAxis | str], bool]:
    """Each layer's result, and whether all those with an axis treat the inputs independently."""
    pairs: dict[str, Tensor] = {}
    found: dict[str, InputAxis | str] = {}
    independent = []

    def compare(layer: str, triple: Tensor) -> None:
        if layer in pairs:
            found[layer], agrees = _compare(pairs.pop(layer), triple)
            independent.extend([agrees] if isinstance(found[layer], InputAxis) else [])

    try:
        run(_take(batch, _FIRST_TRIAL, axis), lambda layer, pair: pairs.update({layer: pair.clone()}))
        run(_take(batch, _SECOND_TRIAL, axis), compare)
    except Exception:  # The user's code, on a batch that we made; a true fault shows again on the real one.
        return {}, False
    return (found, all(independent)) if independent else ({}, False)


def _compare(pair: Tensor, triple: Tensor) -> tuple[InputAxis | str, bool]:
    grown = [
        axis for axis, sizes in enumerate(zip(pair.shape, triple.shape, strict=False)) if len(set(sizes)) > 1
    ]
    if pair.ndim != triple.ndim or len(grown) != 1 or 3 * pair.shape[grown[0]] != 2 * triple.shape[grown[0]]:
        return f"it is {tuple(pair.shape)} for 2 inputs and {tuple(triple.shape)} for 3", False
    axis, fold = grown[0], pair.shape[grown[0]] // 2
    rounding = torch.finfo(pair.dtype).eps if pair.is_floating_point() else 0
    pair, triple = pair.float().nan_to_num(0, 0, 0), triple.float().nan_to_num(0, 0, 0)

    def mismatch(inputs: InputAxis) -> float:
        return float((inputs.first(pair, 2)[_SECOND_TRIAL] - inputs.first(triple, 3)).norm())

    best = min(InputAxis(axis, fold), InputAxis(axis, fold, fold > 1), key=mismatch)
    agrees = mismatch(best) <= (_KERNEL_NOISE + 4 * rounding) * float(triple.norm())
    return best if agrees or fold == 1 else "its rows are in no order that goes by input", agrees
