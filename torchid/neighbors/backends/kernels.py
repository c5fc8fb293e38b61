"""The CPU's compiled inner loops. Each runs on one thread, without the GIL, and allocates nothing.

Both searches *screen* pairs by a lower bound on their distance, measure those that pass from their
differences, and keep each query's best as *keys*, worst first. A key is a float64 whose upper half holds the
bits of a float32 distance (squared unless Manhattan) and whose lower half holds the point's index.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from torchid.neighbors.backends.simd import (
    LANES,
    ROWS,
    close_pairs,
    insert,
    lowest_bit,
    next_nearest,
    panel_distances,
)

KEY_OFFSET = 1 << 52
"""Added to a key's bits, so that none is a subnormal number, which the CPU may be set to read as 0."""
# Columns that stay in the second-level cache while the rows pass over them, in bytes.
_TILE = 2**17


class ScreenedRows(NamedTuple):
    """Points or queries, in the order of the search. Row i is ``coordinates[order[i]]``.

    Two rows at a distance r are at most ``gain * r + slack`` apart in ``screened``, with the slack of either.
    """

    coordinates: np.ndarray
    order: np.ndarray
    screened: np.ndarray
    gain: float
    slack: np.ndarray


def _compiled(function: Callable[..., Any]) -> Any:
    options = {
        "nogil": True,
        "fastmath": {"reassoc", "contract", "nsz", "nnan"},
        "error_model": "numpy",
        "_nrt": False,
    }
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written.
        return numba.njit(**options)(function)


_inline = numba.njit(
    forceinline=True, fastmath={"reassoc", "contract", "nsz", "nnan"}, error_model="numpy", _nrt=False
)


@_inline
def _measure(queries: np.ndarray, i: int, points: np.ndarray, j: int) -> np.float32:
    total = np.float32(0)
    for feature in range(points.shape[1]):
        difference = queries[np.uint64(i), feature] - points[np.uint64(j), feature]
        total += difference * difference
    return total


@_inline
def _key(distance: np.float32, index: int) -> np.float64:
    return np.int64((np.int64(np.float32(distance).view(np.int32)) << 32) + index + KEY_OFFSET).view(
        np.float64
    )


@_inline
def _worst(keys: np.ndarray, i: int) -> np.float32:
    return np.int32((np.float64(keys[i, 0]).view(np.int64) - KEY_OFFSET) >> 32).view(np.float32)


@_inline
def _limit(rows: ScreenedRows, keys: np.ndarray, i: int) -> float:
    """The screened square from which no point is better than row i's worst. Nothing is better than a copy."""
    worst = np.float64(_worst(keys, i))
    return (rows.gain * math.sqrt(worst) + rows.slack[i]) ** 2 if worst else 0.0


@_inline
def _scan_offer(
    rows: ScreenedRows, terms: np.ndarray, keys: np.ndarray, i: int, distance: np.float32, index: int
) -> None:
    key = _key(distance, index)
    if key < keys[i, 0]:
        insert((keys, i, key))
        limit = _limit(rows, keys, i)
        terms[1, i] = np.int32(min(limit / 2 + 1, 2.0**31 - 1)) if limit else -2


@_compiled
def scan(
    queries: ScreenedRows,
    query_terms: np.ndarray,
    points: ScreenedRows,
    point_terms: np.ndarray,
    panels: np.ndarray,
    keys: np.ndarray,
    blocks: np.ndarray,
    symmetric: bool,
) -> None:
    """Screen all pairs of each block (first row, last row, first point, last point) by int16 products.

    If ``symmetric`` the queries are the points, and each product serves both of its points.
    """
    step = max(1, _TILE // (4 * LANES * panels.shape[1])) * LANES
    for block in range(len(blocks)):
        top, bottom, left, right = blocks[block, 0], blocks[block, 1], blocks[block, 2], blocks[block, 3]
        for start in range(left, right, step):
            stop = min(start + step, right)
            for first in range(top, bottom, ROWS):
                begin = max(start, first) if symmetric else start
                for panel in range(begin // LANES, (stop + LANES - 1) // LANES):
                    pairs = close_pairs((queries.screened, query_terms, first, panels, point_terms, panel))
                    while pairs:
                        bit = lowest_bit((pairs,))
                        pairs &= pairs - np.uint64(1)
                        i, j = first + bit // LANES, panel * LANES + bit % LANES
                        if i >= bottom or j >= right or (symmetric and j < i):
                            continue
                        query, point = queries.order[i], points.order[j]
                        distance = _measure(queries.coordinates, query, points.coordinates, point)
                        _scan_offer(queries, query_terms, keys, i, distance, point)
                        if symmetric and j > i:
                            _scan_offer(queries, query_terms, keys, j, distance, query)


@_compiled
def descend(
    queries: ScreenedRows,
    points: ScreenedRows,
    lows: np.ndarray,
    highs: np.ndarray,
    levels: np.ndarray,
    keys: np.ndarray,
    rows: np.ndarray,
    projected: bool,
    manhattan: bool,
    scratch: np.ndarray,
) -> int:
    """Search the tree for each of the rows, nearest box first. Returns the number of panels read.

    ``lows`` holds the points' panels, then from ``levels[1]`` on the lower corners of the boxes around each
    of those, then of the boxes around 16 boxes, and so on. ``highs`` holds the boxes' upper corners.
    """
    root, n_read, boxes = len(levels) - 1, 0, lows[levels[1] :]
    for i in rows:
        level, node, limit = root, 0, np.float32(np.inf)
        while level <= root:
            at, n_read = levels[level] - levels[1] + node, n_read + 1
            near = panel_distances((queries.screened, i, boxes, highs, at, manhattan, limit, scratch, level))
            scratch[level, LANES] = 0
            if level == 1:
                # Once the nearest leaf has tightened the limit, sorting the others costs more than it saves.
                lane = next_nearest((scratch, 1, 0)) % LANES
                while near:
                    if scratch[1, lane] < np.float32(limit).view(np.int32):
                        leaf, n_read = node * LANES + lane, n_read + 1
                        found = panel_distances(
                            (queries.screened, i, lows, None, leaf, manhattan, limit, scratch, 0)
                        )
                        if found:
                            limit = _offer_leaf(queries, points, keys, i, leaf, found, projected, scratch)
                    near &= ~(1 << lane)
                    lane = lowest_bit((near | 1 << LANES,))
                level, node = 2, node // LANES
            while level <= root:
                key = next_nearest((scratch, level, np.int64(scratch[level, LANES])))
                if key & -LANES < np.float32(limit).view(np.int32):
                    scratch[level, LANES] = key + 1
                    level, node = level - 1, node * LANES + key % LANES
                    break
                level, node = level + 1, node // LANES
    return n_read


@_inline
def _offer_leaf(
    queries: ScreenedRows,
    points: ScreenedRows,
    keys: np.ndarray,
    i: int,
    leaf: int,
    found: int,
    projected: bool,
    scratch: np.ndarray,
) -> np.float32:
    """Offer row i the points of a leaf whose bits are set in ``found``. Returns its new limit."""
    while found:
        lane = lowest_bit((found,))
        found &= found - 1
        point, distance = (
            points.order[np.uint64(leaf * LANES + lane)],
            np.int32(scratch[0, lane]).view(np.float32),
        )
        if projected:
            distance = _measure(queries.coordinates, queries.order[i], points.coordinates, point)
        insert((keys, i, _key(distance, point)))
    return np.float32(_limit(queries, keys, i)) if projected else _worst(keys, i)


@_compiled
def split(
    coordinates: np.ndarray, entries: np.ndarray, start: int, stop: int, size: int, smallest: int
) -> None:
    """Put ``entries[start:stop]``, whose lower halves name rows, in the order of a k-d tree's leaves.

    Each run of ``size`` is halved along its widest feature, and so on down to runs of ``smallest``.
    """
    while size > smallest:
        for low in range(start, stop - size // 2, size):
            high = min(low + size, stop)
            feature = _widest(coordinates, entries, low, high)
            for place in range(low, high):
                row = entries[np.uint64(place)] & 0xFFFFFFFF
                bits = np.int64(np.float32(coordinates[np.uint64(row), feature]).view(np.int32))
                entries[np.uint64(place)] = ((bits ^ ((bits >> 31) & 0x7FFFFFFF)) << 32) | row
            _select(entries, low, high, low + size // 2)
        size //= 2


@_inline
def _widest(coordinates: np.ndarray, entries: np.ndarray, low: int, high: int) -> int:
    """The feature along which a sample of the run varies most."""
    best, widest, step = 0, np.float32(-1), max(2, (high - low) // 32)
    for feature in range(coordinates.shape[1]):
        spread = np.float32(0)
        for place in range(low, (low + high) // 2, step):
            one, other = entries[place] & 0xFFFFFFFF, entries[high - 1 - place + low] & 0xFFFFFFFF
            spread += abs(coordinates[np.uint64(one), feature] - coordinates[np.uint64(other), feature])
        if spread > widest:
            best, widest = feature, spread
    return best


@_inline
def _select(entries: np.ndarray, low: int, high: int, rank: int) -> None:
    """Quickselect of distinct entries, whose partition has no branch to guess."""
    while low < rank < high:
        # Of two distinct entries the lesser leaves neither side empty, and so does a median of three.
        a, b = entries[low], entries[high - 1]
        pivot = min(a, b) if high - low == 2 else max(min(a, b), min(max(a, b), entries[(low + high) // 2]))
        middle = low
        for place in range(low, high):
            entry = entries[np.uint64(place)]
            entries[np.uint64(place)] = entries[np.uint64(middle)]
            entries[np.uint64(middle)] = entry
            middle += entry <= pivot
        low, high = (middle, high) if middle <= rank else (low, middle)
