"""From the segments of a sample to a posterior on all the points."""

import math

import torch
from torch.nn.functional import one_hot

from torchid.distributed import gather_objects, gather_rows
from torchid.mixture.mcmc.graph import net_outflow
from torchid.mixture.mcmc.sampler import Posterior, Sampler
from torchid.mixture.model import N_RATIOS, Model, segment_outflow
from torchid.mixture.selection.evidence import Score
from torchid.mixture.selection.regions import Region
from torchid.mixture.selection.search import SegmentSearch

SAMPLE_SIZE = 10_000
"""The search for segments sees at most this many random points."""
ANCHOR = 0.5
"""The log prior for each point's label from the search, which saw the angles and not the ratios alone. It is
about one edge's worth: too little to hold a border in place, but enough to keep a segment from dissolving."""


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
    field = None
    if most > 1:
        rows, points = data.sample(SAMPLE_SIZE, sampler.generator, group)
        groups = None if data.groups is None else data.groups[rows]
        whole = Region.whole(points, data.space, groups, max(data.reach, N_RATIOS + 1), sampler.generator)
        search = SegmentSearch(whole, min_difference)
        scores = search.choose(most)
        search.divide(least, -math.inf)
        # The first rank's findings count.
        found, scores = gather_rows(search.labels()[None], group)[0], gather_objects(scores, group)[0]
        n_found = int(found.max()) + 1
        if n_found > 1:
            labels = found[data.nearest_in_sample(rows, points, group)]
        if n_found > 1 and model.weights is None and count in ("auto", n_found):
            outflow = gather_rows(segment_outflow(found, whole.graph[1])[None], group)[0]
            field = model.coupling * net_outflow(data.neighbors[:, : model.q])[:, None] * outflow.float()
            if scores.get(n_found) == max(scores.values()):
                field += ANCHOR * one_hot(labels, n_found)
    count = int(labels.max()) + 1 if isinstance(count, str) else int(count)
    return sampler.start(model, count, labels, field=field), scores
