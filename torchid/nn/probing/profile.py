"""What is measured on a layer's cloud, and the profile of those measurements over a network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchid.dimension import Estimate, Scales, estimate
from torchid.nn.probing.reservoir import Sample
from torchid.numerics import PrincipalComponents, leading_axes
from torchid.state import Storable

_POINTS_PER_AXIS = 10


@dataclass
class LayerDimension(Storable):
    """The dimension of one layer's outputs under one pooling.

    Attributes
    ----------
    dimension : float
        That of `torchid.estimate`. For "sequence", the mean over the sequences.
    interval : tuple of float
        Its 95% interval.
    scales : Scales or None
        The dimension against scale; None for "sequence".
    plateau : bool or None
        Whether that curve is level.
    n_points, n_features : int
        The distinct points that were used, and their width.
    notes : list of str
        What to know before trusting the number.
    inputs : ndarray of shape (rows,)
        The position among all inputs of the one behind each row that was kept.
    per_sequence : ndarray of shape (rows,) or None
        Each input's dimension, for "sequence".
    whitened : Estimate or None
        The estimate after whitening.
    by_class : dict
        Each class's estimate.
    segments : Hidalgo or None
        A mixture fitted on the rows.

    Examples
    --------
    >>> import torch, torchid
    >>> result = torchid.probe(torch.nn.Linear(3, 16), torch.randn(500, 3))["output"]
    >>> round(result.dimension), result.n_points, result.n_features
    (3, 500, 16)
    """

    dimension: float
    interval: tuple[float, float]
    scales: Scales | None
    plateau: bool | None
    n_points: int
    n_features: int
    notes: list[str]
    inputs: np.ndarray
    per_sequence: np.ndarray | None = None
    whitened: Estimate | None = None
    by_class: dict[Any, Estimate] = field(default_factory=dict)
    segments: Any = None

    @property
    def finest(self) -> float:
        """The uncorrected estimate at the finest of the scales: TWO-NN's, unless ties spoil that one."""
        return self.dimension if self.scales is None else float(self.scales.dimensions[0])


@dataclass
class Profile(Storable):
    """The result of `probe`. ``profile[layer]`` or ``profile[layer, pooling]`` is a `LayerDimension`.

    Attributes
    ----------
    results : dict
        By pooling, then by layer in the order of the forward pass.
    skipped : dict
        Why each ``(layer, pooling)`` that has no result has none.

    Examples
    --------
    >>> import torch, torchid
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Linear(16, 2))
    >>> torchid.probe(model, torch.randn(500, 4)).to_frame().n_features.tolist()
    [16, 2]
    """

    results: dict[str, dict[str, LayerDimension]]
    skipped: dict[tuple[str, str], str]

    @property
    def dimensions(self) -> dict[str, float]:
        """Each layer's dimension under the first pooling."""
        return {layer: result.dimension for layer, result in next(iter(self.results.values())).items()}

    def __getitem__(self, key: str | tuple[str, str]) -> LayerDimension:
        layer, pooling = (key, next(iter(self.results))) if isinstance(key, str) else key
        return self.results[pooling][layer]

    def to_frame(self) -> Any:
        """A data frame with a row for each layer and pooling."""
        import pandas as pd

        return pd.DataFrame(
            {
                "layer": layer,
                "pooling": pooling,
                "dimension": result.dimension,
                "low": result.interval[0],
                "high": result.interval[1],
                "finest": result.finest,
                "plateau": result.plateau,
                **({} if result.whitened is None else {"whitened": float(result.whitened.dimension)}),
                **{f"class {label}": float(own.dimension) for label, own in result.by_class.items()},
                **({} if result.segments is None else {"segments": result.segments.n_components_}),
                "n_points": result.n_points,
                "n_features": result.n_features,
                "notes": " ".join(result.notes),
            }
            for pooling, layers in self.results.items()
            for layer, result in layers.items()
        )

    def plot(self, ax: Any = None) -> Any:
        """Draw the dimension against the depth, and return the Axes.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default in a new figure.
        """
        from torchid.plot.probe import plot_profile

        return plot_profile(self, ax)

    def __repr__(self) -> str:
        frame = self.to_frame()
        results = [result for layers in self.results.values() for result in layers.values()]
        frame["notes"] = ["; ".join(note.partition(":")[0] for note in result.notes) for result in results]
        lines = [frame.to_string(index=False, float_format="{:.3g}".format)]
        lines += [f"{layer} ({pooling}) was skipped: {why}" for (layer, pooling), why in self.skipped.items()]
        return "\n".join(lines)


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
    centred /= centred.abs().max()

    def scatter(vectors: Tensor | None) -> Tensor:
        return (centred.T @ (centred if vectors is None else centred @ vectors.to(centred))).cpu().double()

    return float(leading_axes(scatter, points.shape[1], 1)[0]) / float(centred.square().sum())


def measure(
    sample: Sample,
    seed: int,
    precision: float | None = None,
    classes: Sequence[Any] = (),
    segment: bool = False,
) -> LayerDimension:
    """Estimate a cloud's dimension; also whitened if its ``precision`` is given, by class, and by segment."""
    points = sample.points
    found = estimate(points, random_state=seed)
    result = LayerDimension(
        float(found.dimension),
        tuple(found.interval.tolist()),
        found.scales,
        bool(found.plateau),
        int(found.n_points),
        points.shape[1],
        list(found.notes),
        sample.inputs.cpu().numpy(),
    )
    # In a plane, one direction always holds half.
    if points.shape[1] > 1 and (share := _leading_share(points)) > np.clip(1.5 / result.dimension, 0.5, 0.8):
        result.notes.append(
            f"One direction dominates: it holds {share:.0%} of the variance. Compare the whitened estimate "
            "or, for texts, without the first token."
        )
    if precision is not None:
        result.whitened = estimate(whiten(points, precision), random_state=seed)
    for code, label in sorted(enumerate(classes), key=lambda pair: pair[1]):
        try:
            result.by_class[label] = estimate(points[sample.classes == code], random_state=seed)
        except ValueError as error:
            result.notes.append(f"Class {label} has no estimate: {error}")
    if segment:
        from torchid.mixture import Hidalgo

        try:
            result.segments = Hidalgo(random_state=seed).fit(points)
        except ValueError as error:
            result.notes.append(f"No segments: {error}")
    return result


def average(sample: Sample, n_features: int) -> LayerDimension:
    """The mean of the dimensions of single sequences."""
    from scipy.stats import t

    values = sample.points[:, 0].double().cpu().numpy()
    if len(values) < 2:
        raise ValueError(f"at least 2 sequences must be long enough for an estimate; {len(values)} are.")
    mean, reach = values.mean(), t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / math.sqrt(len(values))
    interval = (float(mean - reach), float(mean + reach))
    return LayerDimension(
        float(mean), interval, None, None, len(values), n_features, [], sample.inputs.cpu().numpy(), values
    )
