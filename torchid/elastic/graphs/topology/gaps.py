"""Where the data break off along an outline: which gaps part two pieces, and which ends close a loop."""

import numpy as np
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
# With this many other gaps, the data come in stages, and a gap is judged by those.
_STAGES = 3
_STAGE_STEP = 1.3
# A loop is this many standard deviations of the data wide, or its hole would be filled.
_HOLE = 4.0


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
    return ((away <= 0.25) * counts).sum(1), np.minimum(*sides) / 2


def find_gaps(outline: Outline) -> tuple[np.ndarray, np.ndarray]:
    """Which edges cross a gap, and the density there over that beside it."""
    edge, position = outline.places
    middle = np.bincount(edge, outline.cells.weights * (np.abs(position - 0.5) <= 0.25), len(outline.edges))
    # Most edges have as many cells in their middle as at their nodes, and need no closer look.
    tested = np.flatnonzero(middle < outline.masses[outline.edges].max(1) / 3)
    (found, expected), gaps, density = count_across(outline, tested), middle < 0, np.ones(len(middle))
    gaps[tested] = pdtr(found, _GAP_DENSITY * expected) < _GAP_LEVEL
    density[tested] = found / expected.clip(1e-12)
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
        around, previous = outline.paths
        leaves = [
            leaf for leaf in np.flatnonzero(outline.degree == 1) if outline.nodes[leaf].tobytes() not in tried
        ]
        direct = np.linalg.norm(outline.points[leaves, None] - outline.points, axis=2)
        direct[(around[leaves] <= _DETOUR * direct) | np.isinf(around[leaves])] = np.inf
        if not np.isfinite(direct).any():
            return outline
        row, target = np.unravel_index(direct.argmin(), direct.shape)
        leaf, loop = leaves[row], [target]
        tried.add(outline.nodes[leaf].tobytes())
        while loop[-1] != leaf:
            loop.append(previous[leaf, loop[-1]])
        closed = outline.with_edges(np.vstack([outline.edges, [leaf, target]]))
        on_loop = np.flatnonzero(np.isin(closed.edges, loop).all(1))
        found, expected = count_across(closed, on_loop[-1:])
        filled = pdtr(found[0] - 1, _GAP_DENSITY * expected[0]) > 1 - _GAP_LEVEL
        ahead = outline.alignment(leaf, outline.points[target]) > _AHEAD
        gaps, density = (values[on_loop] for values in find_gaps(closed))
        steps = closed.lengths[on_loop[:-1][gaps[:-1]]]
        staged = len(steps) >= _STAGES and closed.lengths[-1] <= _STAGE_STEP * steps.max()
        round_about = outline.nodes[loop]
        hole = np.linalg.norm(round_about - np.roll(round_about, len(loop) // 2, 0), axis=1).min()
        if (
            len(loop) < 6
            or hole < _HOLE * closed.spreads()[1]
            or not (staged or (not gaps[-1] and (filled or ahead)))
        ):
            continue
        if gaps.any() and not staged:
            closed = closed.with_edges(
                np.delete(closed.edges, on_loop[np.where(gaps, density, 2).argmin()], 0)
            )
        outline = without_light_twigs(closed, least_mass)


def without_light_twigs(outline: Outline, least_mass: float) -> Outline:
    """Remove the stubs that joining and cutting leave."""
    while twigs := outline.twigs():
        lightest = min(twigs, key=lambda twig: outline.masses[twig[1:-1]].sum() + outline.masses[twig[0]])
        if outline.masses[lightest[:-1]].sum() >= least_mass:
            break
        outline = outline.without_nodes(lightest[:-1])
    return outline
