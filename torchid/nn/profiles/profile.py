"""The results of a probe: one layer's, and the profile of a network."""

import functools
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from torchid.nn.profiles.halves import margin
from torchid.state import Storable


@dataclass
class LayerDimension(Storable):
    """The dimension of one layer's outputs under one pooling.

    Attributes
    ----------
    dimension : float
        The estimate. For the pooling "sequence", the mean over the sequences.
    interval : tuple of float
        The error bar: where the estimate on as many other inputs falls, about 95 times in 100. For "sequence"
        it is the 95% interval of the mean, and `torchid.estimate` gives its own. NaN without ``n_splits``.
    scales : Scales or None
        The dimension against scale, if the estimator has such a curve.
    plateau : bool or None
        Whether that curve is level at the scale that was used.
    n_points, n_features : int
        The distinct points that were used, and their width.
    notes : list of str
        What to know before trusting the number.
    inputs : ndarray of shape (rows,)
        In rising order, the place among all inputs of the one behind each row that was kept.
    per_sequence : ndarray of shape (rows,) or None
        Each input's dimension, for "sequence".
    whitened : LayerDimension or None
        The result after whitening.
    by_class : dict
        Each class's result.
    segments : Hidalgo or None
        A mixture fitted on the rows.
    estimator : str
        The estimator's name, such as "Gride(16, 32)".
    others : dict
        The results of the further estimators by name; by default that of "TwoNN".
    halves : ndarray of shape (splits, 2) or None
        The estimates on disjoint halves of the inputs, from which the error bar comes. Gride takes half its
        ranks there, which keeps its scale.
    activations : Tensor of shape (rows, features) or None
        The rows, if they were kept.
    positions : ndarray of shape (rows,) or None
        Each row's place among its input's points: 0, except for the pooling "tokens".
    labels : ndarray of shape (rows,) or None
        Each row's class, if the batches had one for each input.
    keys : ndarray of shape (rows,) or None
        A hash of each row's input, by which `Profile.compare` matches the rows of shuffled batches.

    Examples
    --------
    >>> import torch, torchid
    >>> result = torchid.probe(torch.nn.Linear(3, 16), torch.randn(600, 3))["output"]
    >>> result.estimator, round(result.dimension), round(result.others["TwoNN"].dimension)
    ('Gride(16, 32)', 3, 3)
    """

    dimension: float
    interval: tuple[float, float]
    scales: Any
    plateau: bool | None
    n_points: int
    n_features: int
    notes: list[str]
    inputs: np.ndarray
    per_sequence: np.ndarray | None = None
    whitened: Any = None
    by_class: dict[Any, Any] = field(default_factory=dict)
    segments: Any = None
    estimator: str = "estimate"
    others: dict[str, "LayerDimension"] = field(default_factory=dict)
    halves: np.ndarray | None = field(default=None, repr=False)
    activations: torch.Tensor | None = field(default=None, repr=False)
    positions: np.ndarray | None = field(default=None, repr=False)
    labels: np.ndarray | None = field(default=None, repr=False)
    keys: np.ndarray | None = field(default=None, repr=False)

    @property
    def finest(self) -> float:
        """The first point of ``scales``, normally ``Gride(1, 2)``.

        It fits every ratio, so on real layers it can lie far below `torchid.TwoNN`, which drops the largest.
        """
        return self.dimension if self.scales is None else float(self.scales.dimensions[0])

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        state.setdefault("estimator", "estimate" if state["per_sequence"] is None else "MLE(k=5)")
        return cls(**state)


@dataclass
class Profile(Storable):
    """The result of `probe`. ``profile[layer]`` or ``profile[layer, pooling]`` is a `LayerDimension`.

    Attributes
    ----------
    results : dict
        By pooling, then by layer in the order of the forward pass.
    skipped : dict
        Why each ``(layer, pooling)`` that has no result has none.
    metric : str
        The metric of the estimates, and of the comparisons of neighbours.

    Examples
    --------
    >>> import torch, torchid
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Linear(16, 2))
    >>> profile = torchid.probe(model, torch.randn(500, 4))
    >>> profile.peak, profile.to_frame().n_features.tolist()
    (['0'], [16, 2])
    >>> profile.compare(measure="cka").shape
    (2, 2)
    """

    results: dict[str, dict[str, LayerDimension]]
    skipped: dict[tuple[str, str], str]
    metric: str = "euclidean"

    @property
    def dimensions(self) -> dict[str, float]:
        """Each layer's dimension under the first pooling."""
        return {layer: result.dimension for layer, result in self._layers(None).items()}

    @property
    def peak(self) -> list[str]:
        """The highest layer under the first pooling, then any that the data can't set below it.

        Layers err alike on the same inputs, so their differences are surer than their error bars suggest.
        """
        layers = sorted(self._layers(None).items(), key=lambda pair: -pair[1].dimension)

        def level_with_top(result: LayerDimension) -> bool:
            top = layers[0][1]
            if top.halves is None or result.halves is None:
                return result is top or result.interval[1] >= top.interval[0]
            return bool(
                np.log(top.dimension / result.dimension) <= margin(np.log(top.halves / result.halves))
            )

        return [layer for layer, result in layers if level_with_top(result)]

    def __getitem__(self, key: str | tuple[str, str]) -> LayerDimension:
        layer, pooling = (key, None) if isinstance(key, str) else key
        return self._layers(pooling)[layer]

    def _layers(self, pooling: str | None) -> dict[str, LayerDimension]:
        return self.results[next(iter(self.results)) if pooling is None else pooling]

    def activations(self, pooling: str | None = None) -> dict[str, torch.Tensor]:
        """Each layer's ``(rows, features)`` sample, row for row the same inputs, in their order.

        Parameters
        ----------
        pooling : str, optional
            By default the first.
        """
        return self._take(pooling, self._common(pooling, "inputs"), "inputs")

    def compare(
        self,
        other: "Profile | None" = None,
        measure: str = "overlap",
        *,
        k: int | None = None,
        pooling: Any = None,
    ) -> Any:
        """A data frame that compares each layer (rows) with each layer of this or another profile (columns).

        Parameters
        ----------
        other : Profile, optional
            That of another model or checkpoint on the same inputs. The inputs that both kept are used.
        measure : {"overlap", "imbalance", "cka"}, default="overlap"
            As in `torchid.metrics.compare`.
        k : int, optional
            The neighbours to use: 30 for the overlap and 1 for the imbalance.
        pooling : str or pair of str, optional
            The pooling of both profiles, or of each; by default their first.
        """
        from torchid.metrics import compare

        mine, theirs = pooling if isinstance(pooling, tuple) else (pooling, pooling)
        if other is None and mine == theirs:
            return compare(self.activations(mine), None, measure, k=k, metric=self.metric)
        other = self if other is None else other
        if not isinstance(other, Profile):
            raise TypeError(f"other must be a Profile; got {other!r}. Name the measure with measure=.")
        by = (
            "keys"
            if _shuffled(*(next(iter(p._kept(x).values())) for p, x in ((self, mine), (other, theirs))))
            else "inputs"
        )
        rows = _intersection(
            [self._common(mine, by), other._common(theirs, by)],
            "tokens" in (self._name(mine), other._name(theirs)),
        )
        return compare(
            self._take(mine, rows, by), other._take(theirs, rows, by), measure, k=k, metric=self.metric
        )

    def label_overlap(self, labels: Any = None, k: int = 30, *, pooling: str | None = None) -> Any:
        """A series with each layer's `torchid.metrics.label_overlap`.

        Parameters
        ----------
        labels : array-like of shape (inputs,), optional
            A class for each input, in the order in which they ran; by default the batches' own labels.
        k : int, default=30
            The neighbours of each point.
        pooling : str, optional
            By default the first.
        """
        import pandas as pd

        from torchid.metrics import label_overlap

        given = (
            None
            if labels is None
            else np.array(labels.tolist() if hasattr(labels, "tolist") else labels, object)
        )
        scores = {}
        for layer, result in self._kept(pooling).items():
            if given is None and result.labels is None:
                raise ValueError("The batches had no class for each input: pass labels.")
            if given is not None and len(given) <= result.inputs[-1]:
                raise ValueError(
                    f"There are {len(given):,} labels for at least {result.inputs[-1] + 1:,} inputs."
                )
            own = result.labels if given is None else given[result.inputs]
            scores[layer] = label_overlap(result.activations, own, k, metric=self.metric)
        return pd.Series(scores, name="label overlap")

    def effective_rank(self, pooling: str | None = None) -> Any:
        """A series with each layer's `torchid.metrics.effective_rank`.

        Parameters
        ----------
        pooling : str, optional
            By default the first.
        """
        import pandas as pd

        from torchid.metrics import effective_rank

        ranks = {layer: effective_rank(result.activations) for layer, result in self._kept(pooling).items()}
        return pd.Series(ranks, name="effective rank")

    def _name(self, pooling: str | None) -> str:
        return next(iter(self.results)) if pooling is None else pooling

    def _kept(self, pooling: str | None) -> dict[str, LayerDimension]:
        layers = self._layers(pooling)
        if not layers or any(result.activations is None for result in layers.values()):
            raise ValueError(
                "This profile holds no activations: call probe with keep_activations=True, and a pooling "
                'other than "sequence".'
            )
        return layers

    def _common(self, pooling: str | None, by: str) -> np.ndarray:
        """The names of the rows that all layers have."""
        names = [_row_names(result, by) for result in self._kept(pooling).values()]
        return _intersection(names, self._name(pooling) == "tokens")

    def _take(self, pooling: str | None, rows: np.ndarray, by: str) -> dict[str, Any]:
        taken: dict[str, Any] = {}
        for layer, result in self._kept(pooling).items():
            places, points = np.intersect1d(_row_names(result, by), rows, True, True)[1], result.activations
            whole = np.array_equal(places, np.arange(len(result.inputs)))
            taken[layer] = points if whole or points is None else points[torch.from_numpy(places)]
        return taken

    def to_frame(self) -> Any:
        """A data frame with a row for each layer and pooling, and a column for each further estimator."""
        import pandas as pd

        return pd.DataFrame(
            {
                "layer": layer,
                "pooling": pooling,
                "estimator": result.estimator,
                "dimension": result.dimension,
                "low": result.interval[0],
                "high": result.interval[1],
                **{name: other.dimension for name, other in result.others.items()},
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

    def plot(self, ax: Any = None, label: str | None = None) -> Any:
        """Draw the dimension against the depth, and return the Axes.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default in a new figure.
        label : str, optional
            This profile's name in the legend, to draw several on one Axes.
        """
        from torchid.plot.probe import plot_profile

        return plot_profile(self, ax, label)

    def plot_comparison(
        self, other: "Profile | None" = None, measure: str = "overlap", ax: Any = None, **settings: Any
    ) -> Any:
        """Draw `compare` as a heat map, and return the Axes.

        Parameters
        ----------
        other, measure, settings : optional
            As for `compare`.
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default in a new figure.
        """
        from torchid.plot.probe import plot_comparison

        return plot_comparison(self.compare(other, measure, **settings), ax)

    def __repr__(self) -> str:
        frame = self.to_frame().drop(columns="finest")
        results = [result for layers in self.results.values() for result in layers.values()]
        frame["notes"] = ["; ".join(note.partition(":")[0] for note in result.notes) for result in results]
        lines = [frame.to_string(index=False, float_format="{:.3g}".format)]
        lines += [f"{layer} ({pooling}) was skipped: {why}" for (layer, pooling), why in self.skipped.items()]
        return "\n".join(lines)


def _row_names(result: Any, by: str) -> np.ndarray:
    """A number for each row that is the same wherever its input has the same content, or the same place."""
    return result.keys if by == "keys" else (result.inputs << 32) + result.positions


def _shuffled(first: Any, second: Any) -> bool:
    """Whether two results saw the same inputs in different orders. Other tokenizers give other keys."""
    _, mine, theirs = np.intersect1d(first.keys, second.keys, True, True)
    return bool((first.inputs[mine] != second.inputs[theirs]).any())


def _intersection(names: list[np.ndarray], tokens: bool) -> np.ndarray:
    common = functools.reduce(np.intersect1d, names)
    if tokens and any(len(own) != len(common) for own in names):
        raise ValueError(
            "These layers have different tokens or positions, so they match only if those are pooled."
        )
    if len(common) < 3:
        raise ValueError(f"These samples have only {len(common)} inputs in common; raise max_points.")
    return common
