"""From the segments of a sample to a posterior on all the points."""

import math

import torch
from torch import Tensor

from torchid.distributed import gather_objects, gather_rows
from torchid.mixture.mcmc.sampler import Posterior, Sampler
from torchid.mixture.model import N_RATIOS, Model, segment_outflow
from torchid.mixture.selection.evidence import Score
from torchid.mixture.selection.regions import Region
from torchid.mixture.selection.search import SegmentSearch

SAMPLE_SIZE = 10_000
"""The search for segments sees at most this many random points."""


def sample_segments(
    sampler: Sampler, model: Model, count: int | str, most: int, min_difference: float
) -> tuple[Posterior, dict[int, Score]]:
    """The posterior of ``count`` components, or if ``"auto"`` of up to ``most``; and the search's scores."""
    data, group, n_points = sampler.data, sampler.group, len(sampler.data.statistics)
    least = 1
    if not isinstance(count, str):
        if count > n_points:
            raise ValueError(f"n_components={count} exceeds the {n_points} distinct points.")
        most = least = int(count) if sampler.informed else 1
    labels, scores = torch.zeros_like(data.neighbors[:, 0]), {1: Score(0.0, "no cut")}
    outflow: Tensor | None = None
    if most > 1:
        rows, points = data.sample(SAMPLE_SIZE, sampler.generator, group)
        groups = None if data.groups is None else data.groups[rows]
        whole = Region.whole(points, data.space, groups, max(data.reach, N_RATIOS + 1), sampler.generator)
        search = SegmentSearch(whole, min_difference)
        scores = search.choose(most)
        search.divide(least, -math.inf)
        # The first rank's findings count.
        found, scores = gather_rows(search.labels()[None], group)[0], gather_objects(scores, group)[0]
        if found.any():
            labels = found[data.nearest_in_sample(rows, points, group)]
            outflow = segment_outflow(found, whole.graph[1])
    n_found = int(labels.max()) + 1
    count = n_found if isinstance(count, str) else int(count)
    directed = model.weights is None and sampler.informed and count == n_found
    return sampler.start(model, count, labels, outflow=outflow if directed else None), scores
