"""Forward hooks that pool each layer's outputs into samples, under one memory budget."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchid.memory import budget
from torchid.nn.probing.batches import Call
from torchid.nn.probing.pooling import Pooling, activation, batch_first, pool
from torchid.nn.probing.reservoir import NO_ROW, Reservoir, Sample, fingerprints, row_cost, scramble

_FEWEST_POINTS = 50


@dataclass
class Stream:
    """One layer under one pooling: its sample, the relative rounding of its outputs, and their last axis."""

    reservoir: Reservoir
    precision: float
    width: int


class Recorder:
    """Call `start` before each forward pass, and `record` from the hooks.

    A point's key is a hash of the input that it came from, so a repeated input counts once however its
    activations were rounded, and every layer keeps the same inputs.
    """

    def __init__(
        self, model: nn.Module, poolings: dict[str, Pooling], skip: int, max_points: int, seed: int
    ) -> None:
        self.streams: dict[tuple[str, str], Stream] = {}
        self.failures: dict[tuple[str, str], str] = {}
        self.classes: dict[Any, int] = {}
        self._poolings, self._skip, self._capacity, self._seed = poolings, skip, max_points, seed
        convolutions = (m for m in model.modules() if isinstance(m, nn.Conv1d | nn.ConvTranspose1d))
        self._channels = {module.out_channels for module in convolutions}
        self._row_bytes = 0
        self._n_seen: Counter[tuple[str, str]] = Counter()

    def start(self, call: Call, by_content: bool, by_class: bool) -> None:
        """Begin a batch. ``by_content`` says that ``call`` is all that the model will see of it."""
        self._calls: Counter[str] = Counter()
        self._mask = call.mask
        self._keys = _input_keys(call) if by_content else None
        self._codes = None
        if by_class:
            labels = call.labels.tolist() if hasattr(call.labels, "tolist") else call.labels
            if labels is None or any(isinstance(label, list) for label in labels):
                raise ValueError(
                    'by_class needs one label per input in each batch, as (inputs, labels) or "labels".'
                )
            self._codes = torch.tensor(
                [self.classes.setdefault(label, len(self.classes)) for label in labels]
            )

    def record(self, name: str, module: nn.Module, _: Any, output: Any) -> None:
        """A forward hook, once ``name`` is bound. Later calls in one pass are the layers "name#2", ..."""
        self._calls[name] += 1
        layer = name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"
        if (values := activation(output)) is None:
            self.failures |= {(layer, pooling): "its output holds no tensor." for pooling in self._poolings}
            return
        values, mask = batch_first(values, module, self._mask)
        is_map = values.ndim > 3 or (values.ndim == 3 and mask is None and values.shape[1] in self._channels)
        for title, pooling in self._poolings.items():
            if (layer, title) in self.failures:
                continue
            try:
                rows = self._rows((layer, title), *pool(values, mask, pooling, self._skip, is_map))
                if (layer, title) not in self.streams:
                    self._open((layer, title), rows.points, values, is_map)
                self.streams[layer, title].reservoir.add(rows)
            except ValueError as error:
                self.failures[layer, title] = str(error)
                self.streams.pop((layer, title), None)

    def _rows(self, stream: tuple[str, str], points: Tensor, real: Tensor) -> Sample:
        (n_inputs, n_each), device = real.shape, points.device
        inputs = torch.arange(self._n_seen[stream], self._n_seen[stream] + n_inputs, device=device)
        self._n_seen[stream] += n_inputs
        keys = scramble(inputs) if self._keys is None or len(self._keys) != n_inputs else self._keys
        keys = scramble((keys.to(device) ^ self._seed)[:, None] + torch.arange(n_each, device=device))
        classes = torch.full_like(inputs, -1) if self._codes is None else self._codes.to(device)
        if len(classes) != n_inputs:
            raise ValueError(f"it has {n_inputs} rows for {len(classes)} labels.")
        columns = keys.where(real, NO_ROW), inputs[:, None], classes[:, None]
        return Sample(points.flatten(0, 1), *(column.expand_as(real).flatten() for column in columns))

    def _open(self, stream: tuple[str, str], points: Tensor, values: Tensor, is_map: bool) -> None:
        """Add a stream, and lower everyone's capacity to make room for it."""
        self._row_bytes += row_cost(points)
        room = budget(points.device) // self._row_bytes
        if room < min(_FEWEST_POINTS, self._capacity):
            raise MemoryError(
                f"Keeping {_FEWEST_POINTS} points of the layers up to {stream[0]!r} would need "
                f"{_FEWEST_POINTS * self._row_bytes / 1e6:,.1f} MB, over the memory budget of "
                f"{budget(points.device) / 1e6:,.1f} MB. Probe fewer layers, or pool them."
            )
        self._capacity = min(self._capacity, room)
        for other in self.streams.values():
            other.reservoir.capacity = self._capacity
            other.reservoir.trim()
        precision = torch.finfo(values.dtype if values.is_floating_point() else points.dtype).eps
        self.streams[stream] = Stream(Reservoir(self._capacity), precision, values.shape[1 if is_map else -1])


def _input_keys(call: Call) -> Tensor | None:
    """A hash of each input, padding aside; None unless the arguments are tensors with one row per input."""
    arguments = [*call.args, *call.kwargs.values()]
    values = [value for value in arguments if not isinstance(value, int | float | None)]
    dense = all(isinstance(x, Tensor) and x.ndim and x.layout == torch.strided for x in values)
    if not dense or len({len(value) for value in values}) != 1:
        return None
    mask = call.mask
    keys = torch.zeros(len(values[0]), dtype=torch.int64, device=values[0].device)
    for value in values:
        keys = scramble(keys) + fingerprints(
            value, mask if mask is not None and value.shape[:2] == mask.shape else None
        )
    return keys
