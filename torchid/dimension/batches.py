"""Clouds of unequal sizes: measuring those of like size together, and NaN for those that are too short."""

import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchid.dimension.scales import Scales
from torchid.inputs import ArrayLike, as_tensor, refuse_containers
from torchid.neighbors import TooFewPointsError
from torchid.sparse import SparseRows

Results = dict[str, Any]
Measure = Callable[..., Results]

_PER_ROW = ("dimension_pw_", "log_ratios_", "valid_")
_RAGGED = (*_PER_ROW, "explained_variance_", "scales_")
# Clouds within a third of an octave are padded to one size, which adds at most 60% to their search.
_CLASSES_PER_OCTAVE = 3


def as_clouds(X: ArrayLike) -> list[Tensor] | None:
    """The items of a list of ``(points, features)`` clouds as tensors; None if ``X`` is anything else."""
    if not (isinstance(X, list | tuple) and X and any(_is_matrix(item) for item in X[:2])):
        return None
    refuse_containers(X)
    clouds = [as_tensor(item, f"Cloud {index}") for index, item in enumerate(X)]
    for index, cloud in enumerate(clouds):
        if cloud.ndim != 2:
            raise ValueError(f"Cloud {index} must have shape (points, features); got {tuple(cloud.shape)}.")
    return clouds


def _is_matrix(item: Any) -> bool:
    return (1 + np.ndim(item[0]) if isinstance(item, list | tuple) and item else np.ndim(item)) == 2


def check_enough_rows(name: str, counts: Tensor, least: int) -> None:
    """Raise `TooFewPointsError` if any of the clouds' ``(batch,)`` numbers of rows is below ``least``."""
    if (short := counts < least).any():
        error = TooFewPointsError(f"{name} needs at least {least} rows; got n_samples={int(counts.min())}.")
        error.short = short
        raise error


def warn_too_short(name: str, clouds: Sequence[int]) -> None:
    """Name the clouds of a batch that get NaN."""
    listed = ", ".join(map(str, clouds[:10])) + (f" and {len(clouds) - 10:,} more" * (len(clouds) > 10))
    subject = f"Clouds {listed} have" if len(clouds) > 1 else f"Cloud {listed} has"
    warnings.warn(f"{subject} too few distinct rows for {name}, which gives NaN there.", stacklevel=5)


class SubBatch(NamedTuple):
    """Some clouds of a batch: their numbers in it, their points, and arguments with a value for each row."""

    members: np.ndarray
    points: Tensor
    per_row: dict[str, Any]

    def select(self, chosen: np.ndarray) -> "SubBatch":
        """The clouds at these positions."""
        per_row = {name: values[chosen] for name, values in self.per_row.items()}
        return SubBatch(self.members[chosen], self.points[chosen], per_row)

    def split(self, keys: Iterable[Hashable]) -> list["SubBatch"]:
        """A sub-batch for each value among the clouds' ``keys``."""
        return [self.select(members) for members in _grouped(keys)]


def whole_batch(points: Tensor, per_row: dict[str, Any]) -> SubBatch:
    """``(..., points, features)`` with one batch axis."""
    flat = points.reshape(-1, *points.shape[-2:])
    values = {name: _indexable(rows) for name, rows in per_row.items()}
    for name, rows in values.items():
        if rows.shape != points.shape[:-1]:
            raise ValueError(f"{name} must have shape {tuple(points.shape[:-1])}; got {rows.shape}.")
    return SubBatch(
        np.arange(len(flat)), flat, {name: x.reshape(flat.shape[:2]) for name, x in values.items()}
    )


def like_sizes(clouds: list[Tensor], per_row: dict[str, Any], pad_above: float) -> Iterator[SubBatch]:
    """The clouds that are not empty, stacked. Those of over ``pad_above`` rows may be padded and masked."""
    for name, values in per_row.items():
        if [len(rows) for rows in values] != list(map(len, clouds)):
            raise ValueError(
                f"For a list of clouds, {name} must be a list with a value for each of their rows."
            )

    def key(cloud: Tensor) -> Hashable:
        padded = len(cloud) > pad_above and not per_row
        size = int(_CLASSES_PER_OCTAVE * math.log2(len(cloud))) if padded else len(cloud)
        # Sparse clouds stay apart, because stacking would make them dense.
        return (
            isinstance(cloud, SparseRows) and id(cloud),
            padded,
            size,
            cloud.shape[1],
            cloud.dtype,
            cloud.device,
        )

    for members in _grouped(map(key, clouds)):
        alike, sizes = [clouds[i] for i in members], [len(clouds[i]) for i in members]
        points = alike[0][None] if len(alike) == 1 else pad_sequence(alike, True)
        values = {name: np.stack([_indexable(rows[i]) for i in members]) for name, rows in per_row.items()}
        if min(sizes) < max(sizes):
            values["mask"] = np.arange(max(sizes)) < np.array(sizes)[:, None]
        if max(sizes):
            yield SubBatch(members, points, values)


def _indexable(values: ArrayLike) -> np.ndarray:
    return values.cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)


def _grouped(keys: Iterable[Hashable]) -> list[np.ndarray]:
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return list(map(np.array, groups.values()))


def measure_each(
    name: str, measure: Measure, batches: Iterable[SubBatch], shape: tuple[int, ...], sizes: list[int] | None
) -> Results:
    """``measure(points, **per_row)`` on each sub-batch, joined as for one batch of this ``shape``.

    Given the clouds' ``sizes``, results for each row are lists with an array for each cloud.
    """
    parts, refusal = [], ValueError("X is empty: none of its clouds has a row.")
    for batch in batches:
        while len(batch.members):
            try:
                parts.append((batch.members, measure(batch.points, **batch.per_row)))
                break
            except TooFewPointsError as error:
                batch, refusal = batch.select(~error.short.cpu().numpy()), error
            except ValueError:
                _raise_for_first_failure(measure, batch)
                raise
    if not parts:
        raise refusal
    n_clouds = math.prod(shape)
    if len(short := np.setdiff1d(range(n_clouds), np.concatenate([members for members, _ in parts]))):
        warn_too_short(name, short.tolist())

    def joined(values: list[Any]) -> Any:
        first = values[0]
        if isinstance(first, Tensor):
            whole = first.new_full((n_clouds, *first.shape[1:]), math.nan if first.is_floating_point() else 0)
            for (members, _), part in zip(parts, values, strict=True):
                whole[members] = part.to(whole)
            return whole.view(shape + first.shape[1:])
        if isinstance(first, Scales):
            columns = (
                [getattr(part, key) for part in values] for key in ("radii", "dimensions", "intervals")
            )
            return Scales(first.ranks, *map(joined, columns))
        return list(itertools.chain(*values)) if isinstance(first, list) else first

    def listed(key: str, sizes: list[int]) -> list[Any]:
        first = parts[0][1][key]
        blank = math.nan if isinstance(first, Tensor) and first.is_floating_point() else 0
        found = [first.new_full((size,), blank) if key in _PER_ROW else None for size in sizes]
        for members, results in parts:
            for place, member in enumerate(members):
                found[member] = _of_cloud(results[key], place, sizes[member])
        return found

    return {
        key: listed(key, sizes)
        if sizes is not None and key in _RAGGED
        else joined([results[key] for _, results in parts])
        for key in parts[0][1]
    }


def _of_cloud(value: Tensor | Scales, place: int, n_rows: int) -> Tensor | Scales:
    if isinstance(value, Scales):
        return Scales(value.ranks, value.radii[place], value.dimensions[place], value.intervals[place])
    return value[place, :n_rows]


def _raise_for_first_failure(measure: Measure, batch: SubBatch) -> None:
    """A sub-batch's error counts clouds in its own way, so find the cloud and give its true number."""
    for place, member in enumerate(batch.members):
        try:
            measure(batch.points[place], **{name: rows[place] for name, rows in batch.per_row.items()})
        except TooFewPointsError:
            continue
        except ValueError as error:
            raise type(error)(f"In cloud {member}: {error}") from None
