"""A bounded random sample of a stream of rows, chosen by their content.

Each row has a pseudo-random key, and the sample is the rows with the lowest keys. So it depends neither on
the order of the stream nor on how it is cut into batches or shards, and a repeated key counts once.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchid.numerics import as_words

NO_ROW = 2**63 - 1
"""The key of a row that is to be left out."""

_WITHOUT_FLOAT64 = ("mps",)
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def portable(values: Tensor) -> Tensor:
    """The values, moved to the CPU if their device can't compute estimates."""
    return values.cpu() if values.device.type in _WITHOUT_FLOAT64 else values


def scramble(values: Tensor) -> Tensor:
    """SplitMix64: well-spread int64 keys from any integers."""
    values = (values + 1) * _GOLDEN
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        values = (values ^ (values >> shift) & (2 ** (64 - shift) - 1)) * multiplier
    return values ^ (values >> 31) & (2**33 - 1)


def fingerprints(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """``(rows,)`` hashes of the bits of ``(rows, ...)``, or of just the ``(rows, tokens)`` in a mask."""
    n_tokens = 1 if mask is None else mask.shape[1]
    words = as_words(values)
    words = words.view(len(values), n_tokens, len(words) // max(1, len(values) * n_tokens))
    tokens = (words * scramble(torch.arange(words.shape[-1], device=values.device))).sum(-1)
    if mask is None:
        return scramble(tokens[:, 0])
    return scramble((scramble(scramble(tokens) + mask.cumsum(1)) * mask).sum(1))


def row_cost(points: Tensor) -> int:
    """Peak bytes per unit of capacity: a `Reservoir` holds 1.5 rows, and thinning copies them once more."""
    return 3 * (points.shape[1] * points.itemsize + 32)


class Sample(NamedTuple):
    """``(rows, features)`` points; and for each its key, input, position in that, and class or -1."""

    points: Tensor
    keys: Tensor
    inputs: Tensor
    positions: Tensor
    classes: Tensor

    def take(self, rows: Tensor | slice) -> "Sample":
        return Sample(*(column[rows] for column in self))

    def to(self, device: torch.device | str) -> "Sample":
        return Sample(*(column.to(device) for column in self))


class Reservoir:
    """Holds at most one and a half times ``capacity`` rows between calls. The capacity may be lowered."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.overflowed = False
        self.parts: list[Sample] = []
        self._n_held = 0

    def add(self, rows: Sample) -> None:
        """Take ownership of some rows."""
        if self.parts and rows.points.shape[1] != self.parts[0].points.shape[1]:
            raise ValueError(
                f"The width changed between batches, from {self.parts[0].points.shape[1]} to "
                f"{rows.points.shape[1]} features."
            )
        self.parts.append(rows)
        self._n_held += len(rows.keys)
        self.trim()

    def trim(self) -> None:
        """Drop what can't be in the sample, once there is enough of it."""
        if self._n_held > math.ceil(1.5 * self.capacity):
            self.sample()

    def held(self) -> Sample:
        """All rows that have not been dropped yet, repeats included."""
        return Sample(*map(torch.cat, zip(*self.parts, strict=True)))

    def sample(self) -> Sample:
        """The rows with the lowest distinct keys, in the order of those."""
        held = self.held()
        self.parts.clear()
        keys, order = held.keys.sort(stable=True)
        order = order[(keys != NO_ROW) & (keys.diff(prepend=keys[:1] - 1) != 0)]
        self.overflowed |= len(order) > self.capacity
        self.parts.append(held.take(order[: self.capacity]))
        self._n_held = len(self.parts[0].keys)
        return self.parts[0]
