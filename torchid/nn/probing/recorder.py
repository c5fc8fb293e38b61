"""Keeps a sample of each layer's points, under one memory budget."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchid.memory import budget
from torchid.nn.probing.pooling import Pooling
from torchid.nn.profiles.reservoir import (
    NO_ROW,
    Reservoir,
    Sample,
    fingerprints,
    portable,
    row_cost,
    scramble,
)

_FEWEST_POINTS = 50


@dataclass
class Stream:
    """One layer under one pooling: its sample, the relative rounding of its outputs, and their width."""

    reservoir: Reservoir
    precision: float
    width: int


class Recorder:
    """Call `start` before each forward pass, and `add` from the hooks.

    A point's key is a hash of the input that it came from, so a repeated input counts once however its
    activations were rounded, and every layer keeps the same inputs. For the pooling "sequence",
    ``per_cloud`` turns a masked batch of clouds into ``(inputs, estimators)`` dimensions, and all are kept.
    """

    def __init__(
        self,
        poolings: dict[str, Pooling],
        per_cloud: Callable[[Tensor, Tensor], Tensor],
        by_class: bool,
        max_points: int,
        seed: int,
    ) -> None:
        self.poolings = poolings
        self.streams: dict[tuple[str, str], Stream] = {}
        self.failures: dict[tuple[str, str], str] = {}
        self.notes: dict[str, str] = {}
        self.classes: dict[Any, int] = {}
        self._per_cloud, self._by_class, self._capacity, self._seed = per_cloud, by_class, max_points, seed
        self._row_bytes = 0
        self._n_seen: Counter[tuple[str, str]] = Counter()

    def start(self, keys: Tensor | None, labels: Any) -> None:
        """Begin a batch, with a hash of each input if their content is known."""
        self._keys, self._codes = keys, None
        one_each = isinstance(labels, list | tuple) or getattr(labels, "ndim", 0) == 1
        labels = labels.tolist() if one_each and hasattr(labels, "tolist") else labels
        if self._by_class and (not one_each or any(isinstance(label, list) for label in labels)):
            raise ValueError(
                'by_class needs one label per input in each batch, as (inputs, labels) or "labels".'
            )
        if self._by_class or (one_each and all(isinstance(label, int | str) for label in labels)):
            self._codes = torch.tensor(
                [self.classes.setdefault(label, len(self.classes)) for label in labels]
            )

    def add(self, layer: str, title: str, points: Tensor, real: Tensor, precision: float) -> None:
        """Take ``(inputs, points, features)``, of which the ``real`` ones count."""
        stream, width = (layer, title), points.shape[-1]
        if title == "sequence":
            points = self._per_cloud(points, real)[:, None]
            real = points[..., 0].isfinite()
        rows = self._rows(stream, points, real)
        if stream not in self.streams:
            capacity = sys.maxsize if title == "sequence" else self._make_room(layer, rows.points)
            self.streams[stream] = Stream(Reservoir(capacity), precision, width)
        self.streams[stream].reservoir.add(rows)

    def fail(self, layer: str, title: str, reason: str) -> None:
        """Give up one layer under one pooling."""
        self.failures[layer, title] = reason
        self.streams.pop((layer, title), None)

    def _rows(self, stream: tuple[str, str], points: Tensor, real: Tensor) -> Sample:
        (n_inputs, n_each), device = real.shape, points.device
        inputs = torch.arange(self._n_seen[stream], self._n_seen[stream] + n_inputs, device=device)
        self._n_seen[stream] += n_inputs
        positions = torch.arange(n_each, device=device)
        keys = scramble(inputs) if self._keys is None or len(self._keys) != n_inputs else self._keys
        keys = scramble((keys.to(device) ^ self._seed)[:, None] + positions)
        classes = torch.full_like(inputs, -1)
        if self._codes is not None and len(self._codes) == n_inputs:
            classes = self._codes.to(device)
        elif self._codes is not None and self._by_class:
            raise ValueError(f"it has {n_inputs} rows for {len(self._codes)} labels.")
        columns = keys.where(real, NO_ROW), inputs[:, None], positions, classes[:, None]
        return Sample(points.flatten(0, 1), *(column.expand_as(real).flatten() for column in columns))

    def _make_room(self, layer: str, points: Tensor) -> int:
        """Lower everyone's capacity for one more stream, and return it."""
        self._row_bytes += row_cost(points)
        room = budget(points.device) // self._row_bytes
        if room < min(_FEWEST_POINTS, self._capacity):
            raise MemoryError(
                f"Keeping {_FEWEST_POINTS} points of the layers up to {layer!r} would need "
                f"{_FEWEST_POINTS * self._row_bytes / 1e6:,.1f} MB, over the memory budget of "
                f"{budget(points.device) / 1e6:,.1f} MB. Probe fewer layers, or pool them."
            )
        self._capacity = min(self._capacity, room)
        for (_, title), other in self.streams.items():
            if title != "sequence":
                other.reservoir.capacity = self._capacity
                other.reservoir.trim()
        return self._capacity


def input_keys(arguments: Mapping[str, Any], masks: Mapping[str, Tensor]) -> Tensor | None:
    """A hash of each input, padding aside; None unless the arguments are tensors with one row per input."""
    values = {name: x for name, x in arguments.items() if not isinstance(x, int | float | None)}
    dense = all(isinstance(x, Tensor) and x.ndim and x.layout == torch.strided for x in values.values())
    if not dense or len({len(value) for value in values.values()}) != 1:
        return None
    keys: Any = 0
    for name, value in values.items():
        value, mask = portable(value), masks.get(name)
        hashes = fingerprints(
            value, mask.to(value.device) if mask is not None and value.shape[:2] == mask.shape else None
        )
        keys = scramble(keys + torch.zeros_like(hashes)) + hashes
    return keys
