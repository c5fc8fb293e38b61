"""From the samples of all layers under one pooling to their results, with notes and further estimates."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchid.neighbors import find_neighborhood
from torchid.nn.profiles.estimators import Method
from torchid.nn.profiles.halves import CONFIDENCE
from torchid.nn.profiles.profile import LayerDimension
from torchid.nn.profiles.reservoir import NO_ROW, Sample
from torchid.numerics import PrincipalComponents, eigenvalues, smaller_gram

_POINTS_PER_AXIS = 10
# So many random rows show a direction that holds half of the variance.
_GLANCE_ROWS = 512


def whiten(points: Tensor, precision: float) -> Tensor:
    """The leading principal components of ``(points, features)``, each scaled to unit variance.

    Components no larger than rounding at the relative ``precision`` are dropped. So are those past one for
    every ten points: whitened in full, few points are all equally far apart.
    """
    centred = points.to(torch.float64, copy=True)
    rounding = (precision * centred.norm(dim=0).max()) ** 2
    centred -= centred.mean(0)
    components = PrincipalComponents.of(centred)
    n_axes = min(int((components.squares > rounding).sum()), components.rank, len(points) // _POINTS_PER_AXIS)
    return components.whitened(max(1, n_axes)).to(points.dtype)


def _leading_share(points: Tensor) -> float:
    """The share of the variance along the first principal axis."""
    centred = points - points.mean(0)
    centred /= centred.abs().max().clamp_min(torch.finfo(points.dtype).tiny)
    squares = eigenvalues(smaller_gram(centred).double())
    return float(squares[0] / squares.sum().clamp_min(1))


def _dominance_note(points: Tensor, dimension: float) -> list[str]:
    # In a plane, one direction always holds half.
    if points.shape[1] < 2 or (share := _leading_share(points[:_GLANCE_ROWS])) <= np.clip(
        1.5 / dimension, 0.5, 0.8
    ):
        return []
    return [
        f"One direction dominates: it holds {share:.0%} of the variance. Compare the whitened estimate "
        "or, for texts, without the first token."
    ]


def in_input_order(sample: Sample) -> Tensor:
    """The rows of a sample by input, and within one by position."""
    return (sample.inputs * (sample.positions.max() + 1) + sample.positions).argsort(stable=True)


def _without_repeats(samples: Mapping[str, Sample], metric: str) -> dict[str, Sample]:
    """The samples less the rows that every layer takes for repeats, so that all go on with the same rows."""
    repeats: Tensor | None = None
    for sample in samples.values():
        with suppress(ValueError):  # The layer's own estimate reports why it has none.
            kept = find_neighborhood(sample.points, 2, metric=metric).kept
            if kept is None:
                return dict(samples)
            repeats = sample.keys.cpu() if repeats is None else repeats
            merged = sample.keys[~torch.isin(sample.keys, sample.keys[kept.to(sample.keys.device)])]
            repeats = repeats[torch.isin(repeats, merged.cpu())]
    if repeats is None:
        return dict(samples)
    return {
        layer: one.take(~torch.isin(one.keys, repeats.to(one.keys.device))) for layer, one in samples.items()
    }


def measure(
    samples: Mapping[str, Sample],
    method: Method,
    precisions: Mapping[str, float] | None = None,
    classes: Sequence[Any] = (),
    by_class: bool = False,
) -> tuple[dict[str, LayerDimension], dict[str, str]]:
    """Each layer's result, and why the others have none. With ``precisions`` they are also whitened.

    The estimators get the rows in the order of their keys, so that the order of the inputs changes nothing.
    """
    used = _without_repeats(samples, method.metric) if method.estimators is None else samples
    results, failures, fixed = method.measure(used)
    for layer, result in results.items():
        sample = samples[layer]
        order = in_input_order(sample)
        result.inputs, result.positions, result.keys, codes = (
            column[order].cpu().numpy()
            for column in (sample.inputs, sample.positions, sample.keys, sample.classes)
        )
        result.labels = np.fromiter(classes, object)[codes] if (codes >= 0).all() else None
        if n_repeats := len(sample.keys) - len(used[layer].keys):
            result.notes.append(
                f"Repeats: {n_repeats:,} of {len(sample.keys):,} rows repeat another in every layer, "
                "and were left out."
            )
        sample = used[layer]
        result.notes += _dominance_note(sample.points, result.dimension)
        if precisions is not None:
            first = replace(fixed, estimators=dict([next(iter((fixed.estimators or {}).items()))]))
            whitened, failed, _ = first.measure(
                {layer: sample._replace(points=whiten(sample.points, precisions[layer]))}
            )
            result.whitened = whitened.get(layer)
            result.notes += [f"No whitened estimate: {why}" for why in failed.values()]
    if by_class:
        ordered = sorted(enumerate(classes), key=lambda pair: pair[1])
        parts = {
            (layer, label): used[layer].take(used[layer].classes == code)
            for layer in results
            for code, label in ordered
        }
        found, refused, _ = method.measure(parts)
        for (layer, label), own in found.items():
            results[layer].by_class[label] = own
        for (layer, label), why in refused.items():
            results[layer].notes.append(f"Class {label} has no estimate: {why}")
    return results, failures


def add_segments(result: LayerDimension, points: Tensor, method: Method) -> None:
    """Fit a `Hidalgo` on a result's rows."""
    from torchid.mixture import Hidalgo

    try:
        result.segments = Hidalgo(metric=method.metric, random_state=method.seed).fit(points)
    except ValueError as error:
        result.notes.append(f"No segments: {error}")


def average(sample: Sample, names: Sequence[str], n_features: int) -> LayerDimension:
    """The mean of single sequences' dimensions, of which the sample has a column for each estimator."""
    from scipy.special import stdtrit

    n_inputs, sample = len(sample.keys), sample.take(sample.keys != NO_ROW)
    values, inputs, keys = (column.cpu().numpy() for column in (sample.points, sample.inputs, sample.keys))
    distinct, results = values[np.unique(keys, return_index=True)[1]], {}
    for column, name in enumerate(names):
        own = distinct[:, column][np.isfinite(distinct[:, column])]
        if len(own) < 2:
            raise ValueError(f"at least 2 sequences must be long enough for {name}; {len(own)} are.")
        mean = float(own.mean())
        reach = float(stdtrit(len(own) - 1, (1 + CONFIDENCE) / 2) * own.std(ddof=1)) / math.sqrt(len(own))
        interval, per_sequence = (mean - reach, mean + reach), values[:, column]
        results[name] = LayerDimension(
            mean, interval, None, None, len(own), n_features, [], inputs, per_sequence, estimator=name
        )
    first = results.pop(names[0])
    first.others = results
    if n_inputs > len(inputs):
        first.notes.append(
            f"Left out: {n_inputs - len(inputs):,} inputs are too short for {names[0]}, or defeat it."
        )
    return first
