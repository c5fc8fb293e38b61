"""Where the data break off along an outline: its gaps, and the ends that close a loop."""

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import pdtr

from torchid.elastic.graphs.topology.outline import Outline

# The middle of a gap has under this share of the density on either side, at this level of significance.
_GAP_DENSITY, _GAP_LEVEL = 0.5, 0.01
# Under this share the gap is no mere thinning, and the edge across it is a bridge.
_BRIDGE_DENSITY = 0.15
# A link closes a loop if the way round is this many times as long.
_DETOUR = 3.0
# A link continues an end if it turns by less than 60 degrees.
_AHEAD = 0.5
# A loop with so many gaps is sampled in stages, and one more may be this many times as long as those.
_STAGES, _STAGE_STEP = 3, 1.3
# Such a loop is round: its hole is wider than a step by more than a square's diagonal is.
_STAGE_HOLE = 1.5
# Fewer nodes than this can't tell a hole from a fork.
_LOOP_NODES = 6
# A loop is this many standard deviations of the data wide, or its hole would be filled.
_HOLE = 4.0
# The body of the data reaches so many standard deviations from its middle.
_BODY = 2.5


def count_across(outline: Outline, tested: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cells beside the middle half of some edges, and how many the sparser side would put there."""
    (edge, position), between = outline.places, outline.paths[0]
    ends, lengths = outline.edges[edge], outline.lengths[edge]
    from_ends = between[outline.edges[tested].T]
    first, second = np.minimum(
        from_ends[..., ends[:, 0]] + position * lengths, from_ends[..., ends[:, 1]] + (1 - position) * lengths
    )
    # The distance from the edge's middle, in its lengths.
    away = np.minimum(first, second) / outline.lengths[tested, None] + 0.5
    away = np.where(edge == tested[:, None], np.abs(position - 0.5), away)
    counts, beside = outline.cells.weights * len(edge), (away > 0.25) & (away <= 1.25)
    sides = [((beside & side) * counts).sum(1) for side in (first < second, first >= second)]
    return ((away <= 0.25) * counts).sum(1).round(), np.minimum(*sides) / 2


def find_gaps(outline: Outline) -> tuple[np.ndarray, np.ndarray]:
    """Which edges cross a gap, and the density there over that beside it."""
    edge, position = outline.places
    middle = np.bincount(edge, outline.cells.weights * (np.abs(position - 0.5) <= 0.25), len(outline.edges))
    # Most edges have as many cells in their middle as at their nodes, and need no closer look.
    tested = np.flatnonzero(middle < outline.masses[outline.edges].max(1) / 3)
    (found, expected), gaps, density = count_across(outline, tested), middle < 0, np.ones(len(middle))
    gaps[tested] = pdtr(found, _GAP_DENSITY * expected) < _GAP_LEVEL
    density[tested] = (found + 0.25) / expected.clip(1e-12)
    return gaps, density


def find_bridges(outline: Outline) -> np.ndarray:
    """Which edges cross a gap that has few cells or none."""
    gaps, density = find_gaps(outline)
    return gaps & (density < _BRIDGE_DENSITY)


def close_loops(outline: Outline, least_mass: float) -> Outline:
    """Join each end that the data carry on to another part of its piece.

    A loop that has a gap is opened there instead.
    """
    tried: set[bytes] = set()
    while True:
        around, leaves = outline.paths[0], np.flatnonzero(outline.degree == 1)
        direct = cdist(outline.points[leaves], outline.points)
        direct[(around[leaves] <= _DETOUR * direct) | np.isinf(around[leaves])] = np.inf
        steps = cache(lambda outline=outline: np.where(find_gaps(outline)[0], outline.lengths, 0.0))
        for row in direct.min(1).argsort(kind="stable")[: np.isfinite(direct).any(1).sum()]:
            # Nodes are renumbered as the outline changes, but they don't move.
            if (name := outline.nodes[leaves[row]].tobytes()) not in tried:
                tried.add(name)
                if closed := _linked(outline, leaves[row], direct[row].argmin(), steps):
                    outline = without_stubs(closed, least_mass)
                    break
        else:
            return outline


def _linked(
    outline: Outline, leaf: int, target: int, gap_lengths: Callable[[], np.ndarray]
) -> Outline | None:
    """The outline with a link from a leaf, if the data run on there round a hole."""
    loop = [target]
    while loop[-1] != leaf:
        loop.append(outline.paths[1][leaf, loop[-1]])
    places, on_loop = outline.nodes[loop], np.append(np.isin(outline.edges, loop).all(1), True)
    hole = np.linalg.norm(places - np.roll(places, len(loop) // 2, 0), axis=1).min()
    if len(loop) < _LOOP_NODES or hole < _HOLE * outline.width:
        return None
    closed, steps = (
        outline.with_edges(np.vstack([outline.edges, [leaf, target]])),
        gap_lengths()[on_loop[:-1]],
    )
    if np.count_nonzero(steps) >= _STAGES and closed.lengths[-1] <= min(
        _STAGE_STEP * steps.max(), hole / _STAGE_HOLE
    ):
        return closed
    touching = np.linalg.norm(places[0] - places[-1]) < _HOLE * outline.width
    if not touching and outline.alignment(leaf, outline.points[target]) < _AHEAD:
        return None
    gaps, density = find_gaps(closed)
    if gaps[-1]:
        return None
    # An empty link at a fork is a short circuit, even where the rows are too few to prove it a gap.
    at_fork = (closed.degree[closed.edges] > 2).any(1) & (closed.lengths > _HOLE * outline.width)
    gaps[:-1] |= (at_fork & (density < _BRIDGE_DENSITY))[:-1]
    if (gaps := gaps & on_loop).any():
        return closed.with_edges(np.delete(closed.edges, np.where(gaps, density, np.inf).argmin(), 0))
    return closed


def without_stubs(outline: Outline, least_mass: float = 0.0) -> Outline:
    """Remove the twigs that don't leave the body of the data, or have less than some share of the weight."""
    width = outline.width
    while twigs := outline.twigs():
        reaches = [
            cdist(outline.nodes[twig[:-1]], np.delete(outline.nodes, twig[:-1], 0)).min(1).max()
            * (not least_mass or outline.masses[twig[:-1]].sum() >= least_mass)
            for twig in twigs
        ]
        if min(reaches) >= _BODY * width:
            break
        outline = outline.without_nodes(twigs[int(np.argmin(reaches))][:-1])
    return outline
