"""Fitting a user's estimators, or the default, on the clouds of all layers."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchid import dimension
from torchid.dimension import estimate
from torchid.dimension.ratios import gride, line_fit
from torchid.inputs import check_count
from torchid.neighbors import Neighbors, Space
from torchid.nn.profiles.halves import SharedSearch, margin, search_width, split_sides
from torchid.nn.profiles.profile import LayerDimension
from torchid.nn.profiles.reservoir import Sample
from torchid.sampling import Seed, make_generator

Key = TypeVar("Key")

# The default's widest rank. Wider ones are steadier still, but read ever lower on curved data.
_WIDEST_RANK = 32
# Nor does its neighbourhood hold more than one in this many points.
_POINTS_PER_RANK = 16
# A curve that changes by less than this share at each doubling of the rank is level.
_LEVEL = 0.06
# Between samples of a real network's inputs, the differences of such slopes vary by up to this much.
_SLOPE_NOISE = 0.12
_SEQUENCE_K = 5
_NOT_DISTANCES = "A layer's outputs are points, so metric='precomputed' does not apply."


def named_estimators(estimator: Any) -> dict[str, Any]:
    """One estimator, or a list or dict of them, by name."""
    if isinstance(estimator, Mapping):
        pairs = list(estimator.items())
    else:
        pairs = [(None, one) for one in (estimator if isinstance(estimator, list | tuple) else [estimator])]
    named: dict[str, Any] = {}
    for name, one in pairs:
        one = one() if isinstance(one, type) else one
        if not callable(one) and not isinstance(one, dimension.DimensionEstimator):
            raise TypeError(
                "estimator must be an estimator of dimension such as torchid.TwoNN(), torchid.estimate, a "
                f"function of the points, or a list or dict of these; got {one!r}."
            )
        if getattr(one, "metric", None) == "precomputed":
            raise ValueError(_NOT_DISTANCES)
        name = str(name or getattr(one, "__name__", " ".join(repr(one).split()).removesuffix("()")))
        named[f"{name} {len(named) + 1}" if name in named else name] = one
    if not named:
        raise ValueError("estimator is empty.")
    return named


def _configured(estimator: Any, metric: str, **settings: Any) -> Any:
    """A fresh copy. The probe's metric applies unless the estimator has another, or none."""
    own = estimator.get_params(deep=False)
    return type(estimator)(
        **own | settings | ({"metric": metric} if own.get("metric") == "euclidean" else {})
    )


@dataclass(frozen=True)
class Method:
    """How to estimate: with these estimators by name, or for None by default."""

    estimators: dict[str, Any] | None
    metric: str
    n_splits: int
    seed: int

    @classmethod
    def checked(cls, estimator: Any, metric: str, n_splits: int, random_state: Seed) -> "Method":
        """The method of a user's settings."""
        if Space.checked(metric, None, 1).metric == "precomputed":
            raise ValueError(_NOT_DISTANCES)
        estimators = None if estimator is None else named_estimators(estimator)
        seed = make_generator(random_state, torch.device("cpu")).initial_seed()
        return cls(estimators, metric, check_count(n_splits, "n_splits", 0), seed)

    def fit(self, estimator: Any, points: Tensor) -> float:
        """One dimension, from a search of the estimator's own."""
        if estimator is estimate:
            return float(estimate(points, metric=self.metric, random_state=self.seed).dimension)
        if callable(estimator):
            found = estimator(points)
            return float(getattr(found, "dimension", found))
        return float(_configured(estimator, self.metric).fit(points).dimension_)

    @property
    def for_sequences(self) -> dict[str, Any]:
        """The estimators of single sequences, which are too short for the default."""
        return self.estimators or named_estimators(dimension.MLE(k=_SEQUENCE_K))

    def per_cloud(self, clouds: Tensor, mask: Tensor) -> Tensor:
        """``(clouds, estimators)`` dimensions of a masked batch; NaN where there is none."""
        found = clouds.new_full((len(clouds), len(self.for_sequences)), math.nan, dtype=torch.float64)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Clouds? .* too few")
            for column, estimator in enumerate(self.for_sequences.values()):
                if not callable(estimator):
                    with suppress(ValueError):
                        found[:, column] = (
                            _configured(estimator, self.metric).fit(clouds, mask=mask).dimension_
                        )
                        continue
                # One by one, a cloud that defeats the estimator spares the others.
                for row, (cloud, real) in enumerate(zip(clouds, mask, strict=True)):
                    with suppress(ValueError):
                        found[row, column] = self.fit(estimator, cloud[real])
        return found

    def shares_search(self, estimator: Any) -> bool:
        """Whether the estimator needs neighbours in the probe's own space."""
        on_neighbors = isinstance(estimator, dimension.NeighborEstimator)
        return on_neighbors and estimator.metric in ("euclidean", self.metric) and estimator.period is None

    def measure(
        self, samples: Mapping[Key, Sample]
    ) -> tuple[dict[Key, LayerDimension], dict[Key, str], "Method"]:
        """Each cloud's result, why the others have none, and this method with the default's rank fixed."""
        clouds, failures = {key: _Cloud(sample, self) for key, sample in samples.items()}, {}

        def each(function: Callable[[_Cloud], Any]) -> dict[Key, Any]:
            results = {}
            for key in list(clouds):
                try:
                    results[key] = function(clouds[key])
                except ValueError as error:
                    failures[key] = str(error)
                    del clouds[key]
            return results

        fixed = self
        if self.estimators is None:
            rank = level_rank(each(_Cloud.curve).values())
            # Repeats were left out for all layers at once; merged in each, the profile would jump.
            pair = {
                f"Gride({rank // 2}, {rank})": dimension.Gride(rank // 2, rank, merge_repeats=False),
                "TwoNN": dimension.TwoNN(merge_repeats=False),
            }
            fixed = replace(self, estimators=pair)
        return each(lambda cloud: cloud.measure(fixed.estimators or {})), failures, fixed


def _slope(curve: Mapping[int, float], rank: int) -> float:
    """The mean change of the log dimension over the doublings on either side of a rank."""
    values = [curve[near] for near in (rank // 2, rank, 2 * rank) if near in curve]
    return float(np.abs(np.diff(np.log(values))).mean()) if len(values) > 1 and rank in curve else math.inf


def _as_curve(scales: Any) -> dict[int, float]:
    return dict(zip(scales.ranks.tolist(), scales.dimensions.tolist(), strict=True))


def _widest_rank(n_points: float) -> int:
    return min(_WIDEST_RANK, 2 ** max(1, int(math.log2(n_points / _POINTS_PER_RANK))))


def level_rank(clouds: Iterable[tuple[int, Mapping[int, float]]]) -> int:
    """The widest rank at which the clouds' curves are as level as at any, from their sizes and curves.

    The very flattest is a matter of chance on real layers, and every layer would jump with the choice.
    """
    measured = list(clouds) or [(_POINTS_PER_RANK, {})]
    widest = _widest_rank(float(np.median([size for size, _ in measured])))
    ranks = [2**power for power in range(1, widest.bit_length())]
    slopes = {rank: np.median([_slope(curve, rank) for _, curve in measured]) for rank in ranks}
    return max(rank for rank in ranks if slopes[rank] <= min(slopes.values()) + _SLOPE_NOISE)


class _Cloud:
    """One sample, and the search that serves its estimators and their halves."""

    def __init__(self, sample: Sample, method: Method) -> None:
        self._sample, self._method = sample, method
        self._searches: dict[bool, SharedSearch] = {}

    def _search(self, merge_repeats: bool) -> SharedSearch:
        method = self._method
        if merge_repeats not in self._searches:
            shared = filter(method.shares_search, (method.estimators or {}).values())
            needs = [(one.n_neighbors_needed, _last_rank(_for_halves(one))) for one in shared]
            whole, half = map(max, zip(*needs or [(2 * _WIDEST_RANK, _WIDEST_RANK // 2)], strict=True))
            k = max(whole, search_width(half)) if method.n_splits else whole
            self._searches[merge_repeats] = SharedSearch(self._sample.points, k, method.metric, merge_repeats)
        return self._searches[merge_repeats]

    @cached_property
    def _sides(self) -> Tensor:
        return split_sides(self._sample, self._method.n_splits)

    def curve(self) -> tuple[int, dict[int, float]]:
        """The number of distinct points, and Gride's dimension at each rank."""
        neighbors = self._search(False).neighbors
        rank = _widest_rank(len(neighbors.indices))
        return len(neighbors.indices), _as_curve(
            self._fit_shared(dimension.Gride(rank // 2, rank), neighbors).scales_
        )

    def measure(self, estimators: dict[str, Any]) -> LayerDimension:
        """The first estimator's result, which holds the others'."""
        (name, first), *others = estimators.items()
        result = self._result(name, first)
        for name, estimator in others:
            try:
                result.others[name] = self._result(name, estimator)
            except ValueError as error:
                result.notes.append(f"No {name} estimate: {error}")
        return result

    def _fit_shared(self, estimator: Any, neighbors: Neighbors | Tensor) -> Any:
        return _configured(estimator, self._method.metric, merge_repeats=False).fit(neighbors)

    def _result(self, name: str, estimator: Any) -> LayerDimension:
        method, points = self._method, self._sample.points
        result = LayerDimension(
            math.nan, (math.nan, math.nan), None, None, len(points), points.shape[1], [], np.empty(0, int)
        )
        result.estimator = name
        if estimator is estimate:
            found = estimate(points, metric=method.metric, random_state=method.seed)
            result.dimension, result.interval = float(found.dimension), tuple(found.interval.tolist())
            result.scales, result.plateau = found.scales, bool(found.plateau)
            result.n_points, result.notes = int(found.n_points), list(found.notes)
            return result
        if method.shares_search(estimator):
            search = self._search(estimator.merge_repeats)
            fitted = self._fit_shared(estimator, search.neighbors)
            result.dimension, result.n_points = float(fitted.dimension_), len(search.lengths)
            result.scales, result.notes = getattr(fitted, "scales_", None), list(search.notes)
            if isinstance(estimator, dimension.Gride):
                slope = _slope(_as_curve(result.scales), _last_rank(estimator))
                result.plateau = None if slope == math.inf else slope <= _LEVEL
        else:
            result.dimension = method.fit(estimator, points)
        if method.n_splits:
            try:
                result.halves = self._halves(_for_halves(estimator))
                reach = math.exp(margin(np.log(result.halves)))
                result.interval = result.dimension / reach, result.dimension * reach
            except ValueError as error:
                result.notes.append(f"No error bar: on half of the points, {error}")
        return result

    def _halves(self, estimator: Any) -> np.ndarray:
        """``(splits, 2)`` dimensions."""
        if not self._method.shares_search(estimator):
            points = self._sample.points
            found = [
                [self._method.fit(estimator, points[half]) for half in (side, ~side)] for side in self._sides
            ]
        else:
            search, formula = self._search(estimator.merge_repeats), _ratio_formula(estimator)
            if formula is not None:
                found = formula[1](*search.ratios_in_halves(self._sides, formula[0])).tolist()
            else:
                pairs = (search.halves(side, _last_rank(estimator)) for side in self._sides)
                found = [
                    [float(self._fit_shared(estimator, half).dimension_) for half in pair] for pair in pairs
                ]
        if not (np.isfinite(found) & (np.array(found) > 0)).all():
            raise ValueError("there are too few for this estimator.")
        return np.array(found)


def _for_halves(estimator: Any) -> Any:
    """The estimator for half of the points. There Gride needs half its ranks to see the same scale.

    At its own ranks it would look past the small clusters that decide how much it varies on real texts.
    """
    if isinstance(estimator, dimension.Gride) and estimator.n1 % 2 == _last_rank(estimator) % 2 == 0:
        return _configured(estimator, "euclidean", n1=estimator.n1 // 2, n2=_last_rank(estimator) // 2)
    return estimator


def _last_rank(estimator: Any) -> int:
    """The neighbours behind ``dimension_``. Gride asks for more, to draw its curve."""
    if isinstance(estimator, dimension.Gride):
        return estimator.n2 or 2 * estimator.n1
    return estimator.n_neighbors_needed


def _ratio_formula(estimator: Any) -> tuple[tuple[int, int], Callable[[Tensor, Tensor], Tensor]] | None:
    """For an estimator that is a formula in one ratio of distances: their ranks, and the formula.

    It serves all halves at once, which spares the default a fit for each.
    """
    if isinstance(estimator, dimension.Gride):
        ranks = estimator.n1, _last_rank(estimator)
        return ranks, lambda ratios, mask: gride(ratios, *ranks, mask)
    plain = isinstance(estimator, dimension.TwoNN) and (estimator.method, estimator.discard_fraction) == (
        "fit",
        None,
    )
    return ((1, 2), line_fit) if plain else None
